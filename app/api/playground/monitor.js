// Watches the server: whether it is well, and which model it has.

import { ConnectionError, fetchJson } from "./client.js";

const IDLE_POLL_MS = 2000;
const BUSY_POLL_MS = 400; // a small model's workers restart in about a second
const PATIENCE_MS = 15000;

export class Monitor {
  key = ""; // in memory only: browsers write even sessionStorage to disk, to restore closed tabs
  model = null;
  trouble = "";
  keyRefused = false;
  busy = false; // whether somebody is waiting for an answer
  #onChange;
  #timer;
  #latest = 0;

  constructor(onChange) {
    this.#onChange = onChange;
    document.addEventListener("visibilitychange", () => this.check());
  }

  /** A routine check does not offer a refused key again, or look for a new model in mid-answer. */
  async check(routine = false) {
    clearTimeout(this.#timer);
    if (routine && document.hidden) return;
    const turn = ++this.#latest;
    const found = await this.#look(routine && (this.keyRefused || this.busy));
    if (turn !== this.#latest) return;
    Object.assign(this, found);
    this.#timer = setTimeout(() => this.check(true), this.busy ? BUSY_POLL_MS : IDLE_POLL_MS);
    this.#onChange();
  }

  async #look(skipModel) {
    const signal = AbortSignal.timeout(PATIENCE_MS);
    const get = (path, key = this.key) => fetchJson({ path }, key, signal);
    try {
      await get("health", "").catch((error) => {
        if (error instanceof ConnectionError || error.status === 503) throw error; // a proxy may hide the route
      });
      if (skipModel) return this.keyRefused ? {} : { trouble: "" };
      const [card] = (await get("v1/models")).data;
      const same = card.id === this.model?.id && card.created === this.model.created;
      const model = same ? this.model : { ...card, chats: Boolean((await get("tokenizer_info")).chat_template) };
      return { model, trouble: "", keyRefused: false };
    } catch (error) {
      return { trouble: this.#describe(error), keyRefused: error.status === 401 };
    }
  }

  #describe(error) {
    if (error instanceof ConnectionError) {
      return "The server cannot be reached, and may have stopped. This page reconnects when it is back.";
    }
    if (error.status === 401) return this.key ? "The server refused this API key." : "This server needs an API key.";
    return error.message.includes("restarting") ? `${error.message} Answers go on afterwards.` : error.message;
  }
}
