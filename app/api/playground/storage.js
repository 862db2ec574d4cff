// Keeps the page's state through a reload. Each tab has its own.

const NAME = `tailrace:${location.pathname}`;

export function load() {
  try {
    return JSON.parse(sessionStorage.getItem(NAME)) ?? {};
  } catch {
    return {}; // the browser may forbid storage
  }
}

/** If there is no room for the tokens' probabilities, the text is kept without them. */
export function save(state) {
  const textOnly = (name, value) => (name.endsWith("Tokens") ? [[value.map(([text]) => text).join(""), null]] : value);
  return [undefined, textOnly].some((replacer) => {
    try {
      sessionStorage.setItem(NAME, JSON.stringify(state, replacer));
      return true;
    } catch {
      return false;
    }
  });
}
