// A prompt and its answer, as it streams. Text only ever enters the page as text nodes.

import { picture, userMessage } from "./images.js";
import { tokenElement } from "./probability.js";

function element(className, ...children) {
  const div = Object.assign(document.createElement("div"), { className });
  div.append(...children);
  return div;
}

function tokensOf({ logprobs }) {
  if (!logprobs) return [];
  return logprobs.content ?? logprobs.tokens.map((token, at) => ({ token, logprob: logprobs.token_logprobs[at] }));
}

export class Turn {
  #reasoning = element("reasoning");
  #text = element("text");
  #figures = element("figures");
  #unshown = []; // tokens whose text has not arrived: part of a character, or held back
  #sent = performance.now();
  #first = null;

  /** The fields are what a reload keeps. A token is a pair of its text and its logprob. */
  constructor({ mode, prompt, images = [], reasoningTokens = [], textTokens = [], figures = "", notes = [] }) {
    Object.assign(this, { mode, prompt, images, reasoningTokens, textTokens, figures, notes });
    const chat = mode === "chat";
    if (!chat) this.#text.append(Object.assign(tokenElement([prompt, null]), { className: "given" }));
    for (const token of reasoningTokens) this.#reasoning.append(tokenElement(token));
    for (const token of textTokens) this.#text.append(tokenElement(token));
    const answer = element(`answer ${chat ? "assistant" : "completion"}`, this.#reasoning, this.#text, this.#figures);
    Object.assign(answer, { tabIndex: 0, role: "group", ariaLabel: "Answer. The arrow keys give each token's probability." });
    this.element = element("turn", ...(chat ? [element("user", ...images.map(picture), prompt)] : []), answer);
    this.#showFigures();
  }

  toJSON() {
    return { ...this, element: undefined };
  }

  get isEmpty() {
    return !this.reasoningTokens.length && !this.textTokens.length;
  }

  get messages() {
    const content = this.textTokens.map(([text]) => text).join("");
    return [userMessage(this.prompt, this.images), { role: "assistant", content }];
  }

  add({ choices: [choice], usage }, contextLength) {
    if (!choice) return;
    this.#unshown.push(...tokensOf(choice));
    this.#show(this.#reasoning, this.reasoningTokens, choice.delta?.reasoning ?? "");
    this.#show(this.#text, this.textTokens, choice.text ?? choice.delta.content ?? "");
    if (usage.completion_tokens) this.#measure(usage.completion_tokens);
    if (choice.finish_reason !== "length") return;
    this.note(usage.total_tokens === contextLength ? "filled the context" : "reached max tokens");
  }

  note(text) {
    this.notes.push(text);
    this.#showFigures();
  }

  /** Text that is no one token's, such as a character made of several, takes their joint probability. */
  #show(parent, tokens, text) {
    const append = (...token) => {
      tokens.push(token);
      parent.append(tokenElement(token));
    };
    let joint = null;
    while (text && this.#unshown.length) {
      const { token, logprob } = this.#unshown.shift();
      const at = token ? text.indexOf(token) : -1;
      if (at < 0) {
        joint = (joint ?? 0) + logprob;
        continue;
      }
      if (at) append(text.slice(0, at), joint);
      append(token, logprob);
      [text, joint] = [text.slice(at + token.length), null];
    }
    if (text) append(text, joint);
  }

  #measure(count) {
    const now = performance.now();
    this.#first ??= { time: now, count };
    const figures = [`${Math.round(this.#first.time - this.#sent)} ms to first token`];
    const seconds = (now - this.#first.time) / 1000;
    if (seconds) figures.push(`${((count - this.#first.count) / seconds).toFixed(1)} tokens/s`);
    figures.push(count === 1 ? "1 token" : `${count} tokens`);
    this.figures = figures.join(" · ");
    this.#showFigures();
  }

  #showFigures() {
    this.#figures.textContent = [this.figures || "Waiting for the first token…", ...this.notes].join(" · ");
  }
}
