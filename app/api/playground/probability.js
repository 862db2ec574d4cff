// Shows a token's probability: as a shade, and as a figure on pointing, tapping or the arrow keys.

const BANDS = [0.1, 0.3, 0.6, 0.9];

function percent(logprob) {
  const value = 100 * Math.exp(logprob);
  if (value > 99.9) return ">99.9%";
  return `${value < 1 ? value.toPrecision(2) : value.toFixed(1)}%`;
}

export function tokenElement([text, logprob]) {
  const span = Object.assign(document.createElement("span"), { textContent: text });
  if (logprob === null) return span;
  span.className = `token p${BANDS.filter((band) => Math.exp(logprob) >= band).length}`;
  span.dataset.logprob = logprob;
  return span;
}

export function inspectTokens(transcript, tip) {
  let selected = null;

  function select(token) {
    selected?.classList.remove("selected");
    selected = token;
    selected?.classList.add("selected");
    tip.textContent = token ? `${JSON.stringify(token.textContent)} ${percent(Number(token.dataset.logprob))}` : "";
    place();
  }

  function place() {
    if (!selected) return;
    const box = [...selected.getClientRects()].at(-1); // a token's leading space may end the line before
    const view = transcript.getBoundingClientRect();
    if (!box || box.bottom < view.top || box.top > view.bottom) return select(null);
    tip.style.left = `${Math.max(4, Math.min(box.left, view.right - tip.offsetWidth - 4))}px`;
    tip.style.top = `${box.top - tip.offsetHeight - 4}px`;
  }

  function step(answer, key) {
    const tokens = [...answer.querySelectorAll(".token")];
    const at = tokens.indexOf(selected);
    const to = { ArrowLeft: Math.max(at - 1, 0), ArrowRight: at + 1, Home: 0, End: tokens.length - 1 }[key];
    if (to === undefined || !tokens[to]) return false;
    tokens[to].scrollIntoView({ block: "nearest" });
    select(tokens[to]);
    return true;
  }

  const pointAt = (event) => select(event.target.closest(".token"));
  transcript.addEventListener("click", pointAt);
  transcript.addEventListener("pointermove", (event) => event.pointerType === "mouse" && pointAt(event));
  transcript.addEventListener("pointerleave", (event) => event.pointerType === "mouse" && select(null));
  transcript.addEventListener("focusin", ({ target }) => {
    if (target.matches(".answer:focus-visible")) step(target, "Home");
  });
  transcript.addEventListener("keydown", (event) => {
    if (event.target.matches(".answer") && !event.altKey && step(event.target, event.key)) event.preventDefault();
  });
  transcript.addEventListener("focusout", () => select(null));
  transcript.addEventListener("scroll", place);
  new ResizeObserver(place).observe(transcript);
  new MutationObserver(() => select(null)).observe(transcript, { childList: true });
}
