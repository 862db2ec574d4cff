// Watches the server: whether it is well, and which model it has.

import { ConnectionError, fetchJson } from "./client.js";

const POLL_MS = 700; // a restart that is quicker than this needs no notice
const PATIENCE_MS = 15000;

/** Other errors say nothing of the server's health: a proxy may hide a route. */
const asOutage = (error) => (error instanceof ConnectionError || error?.status === 503 ? error : null);

export class Monitor {
  key = ""; // in memory only: browsers write even sessionStorage to disk, to restore closed tabs
  model = null;
  trouble = "";
  keyRefused = false;
  #onChange;
  #timer;
  #latest = 0;
  #modelIsStale = true; // asking at every poll would fill the server's log, which leaves out /health
  #modelTrouble = "";

  constructor(onChange) {
    this.#onChange = onChange;
    document.addEventListener("visibilitychange", () => this.check());
    window.addEventListener("focus", () => this.check());
  }

  check() {
    this.#modelIsStale = true;
    this.#poll();
  }

  async #poll() {
    clearTimeout(this.#timer);
    const poll = ++this.#latest;
    const signal = AbortSignal.timeout(PATIENCE_MS);
    const outage = await fetchJson({ path: "health" }, "", signal).then(() => null, asOutage);
    const found = !outage && this.#modelIsStale ? await this.#findModel(signal) : null;
    if (poll !== this.#latest) return;
    if (found) {
      this.model = found.model ?? this.model;
      this.keyRefused = found.error?.status === 401;
      this.#modelTrouble = found.error ? this.#describe(found.error) : "";
    }
    this.#modelIsStale = Boolean(outage ?? asOutage(found?.error));
    if (outage) this.keyRefused = false;
    this.trouble = outage ? this.#describe(outage) : this.#modelTrouble;
    if (!document.hidden) this.#timer = setTimeout(() => this.#poll(), POLL_MS);
    this.#onChange();
  }

  async #findModel(signal) {
    const get = (path) => fetchJson({ path }, this.key, signal);
    try {
      const cards = (await get("v1/models")).data;
      const [card] = cards;
      const known = card.id === this.model?.id && card.created === this.model.created;
      const chats = known ? this.model.chats : Boolean((await get("tokenizer_info")).chat_template);
      // Other cards with the first one's root are only more names for it.
      const names = cards.filter((other) => other === card || other.root !== card.root).map(({ id }) => id);
      return { model: { ...card, chats, names } };
    } catch (error) {
      return { error };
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
