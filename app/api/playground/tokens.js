// Shows an answer as it streams. Text only ever enters the page as text nodes.

const BANDS = [0.1, 0.3, 0.6, 0.9];

export function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function tokensOf({ logprobs }) {
  if (!logprobs) return [];
  return logprobs.content ?? logprobs.tokens.map((token, at) => ({ token, logprob: logprobs.token_logprobs[at] }));
}

function coloured(text, logprob) {
  const probability = Math.exp(logprob);
  const span = element("span", `token p${BANDS.filter((band) => probability >= band).length}`, text);
  span.title = `${(100 * probability).toFixed(1)}%`;
  return span;
}

export class Answer {
  content = "";
  #reasoning = element("div", "reasoning");
  #text = element("div", "text");
  #figures = element("div", "figures", "Waiting for the first token…");
  #unshown = []; // tokens whose text has not arrived: part of a character, or held back
  #sent = performance.now();
  #first = null;

  /** `given` is the prompt that a raw completion continues. */
  constructor(given) {
    this.element = element("div", given === undefined ? "turn assistant" : "turn completion");
    if (given) this.#text.append(element("span", "given", given));
    this.element.append(this.#reasoning, this.#text, this.#figures);
  }

  add({ choices: [choice], usage }) {
    if (!choice) return;
    const content = choice.text ?? choice.delta.content ?? "";
    this.content += content;
    this.#unshown.push(...tokensOf(choice));
    this.#show(this.#reasoning, choice.delta?.reasoning ?? "");
    this.#show(this.#text, content);
    this.#measure(usage.completion_tokens);
    if (choice.finish_reason === "length") this.note("reached max tokens");
  }

  note(text) {
    this.#figures.textContent = this.#first ? `${this.#figures.textContent} · ${text}` : text;
  }

  /** Text that is no one token's, such as a character made of several, takes their joint probability. */
  #show(parent, text) {
    let joint = 0;
    while (text && this.#unshown.length) {
      const { token, logprob } = this.#unshown.shift();
      const at = token ? text.indexOf(token) : -1;
      if (at < 0) {
        joint += logprob;
        continue;
      }
      if (at) parent.append(coloured(text.slice(0, at), joint));
      parent.append(coloured(token, logprob));
      [text, joint] = [text.slice(at + token.length), 0];
    }
    if (text) parent.append(coloured(text, joint));
  }

  #measure(count) {
    const now = performance.now();
    this.#first ??= { time: now, count };
    const figures = [`${Math.round(this.#first.time - this.#sent)} ms to first token`];
    const seconds = (now - this.#first.time) / 1000;
    if (seconds) figures.push(`${((count - this.#first.count) / seconds).toFixed(1)} tokens/s`);
    figures.push(count === 1 ? "1 token" : `${count} tokens`);
    this.#figures.textContent = figures.join(" · ");
  }
}
