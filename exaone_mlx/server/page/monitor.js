// The server's live state: asking for it, and showing it.

import { getHealth, getStatus, KeyError } from "./api.js";
import { byId, element } from "./dom.js";
import { bytes, count, percent } from "./format.js";

const POLL_MILLISECONDS = 1000;

export class Monitor {
  #listeners;
  #previous = null; // the last sample, from which the speed follows
  #locked = false; // a wrong key is not tried again, since each refusal is a line in the server's log
  #health = 200; // as last seen while locked
  #down = false;
  #waiting = false;

  /** `listeners` has onStatus(status), onLocked() and onBack(). */
  constructor(listeners) {
    this.#listeners = listeners;
    setInterval(() => this.#poll(), POLL_MILLISECONDS);
  }

  /** A server that has been away or loading, or that the hidden page has not watched, may now want no key. */
  async #poll() {
    if (document.hidden) this.#locked = false;
    if (document.hidden || this.#waiting) return;
    if (!this.#locked || (await this.#hasHealthChanged())) this.refresh();
  }

  async #hasHealthChanged() {
    const before = this.#health;
    this.#health = await getHealth();
    return this.#health !== before;
  }

  /** Returns the error, if there was one. */
  async refresh() {
    this.#waiting = true;
    try {
      const status = await getStatus();
      if (this.#down) this.#listeners.onBack();
      this.#locked = this.#down = false;
      showStatus(status, this.#speed(status.tokens.generated));
      this.#listeners.onStatus(status);
      return null;
    } catch (error) {
      this.#locked = error instanceof KeyError;
      this.#down = true;
      this.#previous = null;
      showCondition("down", this.#locked ? "Needs a key" : "Offline");
      showFigures({ State: this.#locked ? "Needs a key" : "Cannot be reached" });
      if (this.#locked) this.#listeners.onLocked();
      return error;
    } finally {
      this.#waiting = false;
    }
  }

  #speed(generated) {
    const previous = this.#previous;
    const now = performance.now();
    this.#previous = { generated, at: now };
    if (!previous) return 0;
    return (1000 * Math.max(0, generated - previous.generated)) / (now - previous.at);
  }
}

function showStatus(status, speed) {
  const { state, loading, prefill, tokens } = status;
  if (state === "loading") showCondition("busy", `Loading the model ${loading.total ? percent(loading.processed, loading.total) : ""}`);
  else if (!status.alive) showCondition("down", state === "unloaded" ? "Could not load the model" : "Engine stopped");
  else if (state === "unloading") showCondition("busy", "Unloading the model");
  else if (state === "unloaded") showCondition("", "Unloaded · a message loads the model");
  else if (prefill.total) showCondition("busy", `Reading the prompt ${percent(prefill.processed, prefill.total)}`);
  else if (status.active_replies) showCondition("busy", "Generating");
  else showCondition("ready", "Ready");

  byId("problem").textContent = status.problem ?? "";
  showFigures({
    "Active replies": count(status.active_replies),
    "Tokens a second": status.active_replies ? speed.toFixed(1) : "–",
    "Context length": status.context_length ? count(status.context_length) : "–",
    "Memory in use": bytes(status.memory_bytes),
    "Prompt tokens": count(tokens.prompt),
    "Tokens generated": count(tokens.generated),
    "Cached prompt tokens": percent(tokens.cached, tokens.prompt),
    "Drafts accepted": percent(tokens.accepted, tokens.drafted),
  });
}

function showCondition(className, textContent) {
  Object.assign(byId("condition"), { className, textContent });
}

function showFigures(figures) {
  const list = byId("figures");
  const entries = Object.entries(figures);
  if (list.textContent === entries.flat().join("")) return; // so that a selection in it lasts
  const figure = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value));
  list.replaceChildren(...entries.map(figure));
}
