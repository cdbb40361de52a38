// The conversation: asking, stopping, retrying, and what becomes of a question that fails.

import { streamChat } from "./api.js";
import { byId, element } from "./dom.js";
import { count } from "./format.js";
import { Turn } from "./turn.js";

const GROUP_TURNS = 16; // the browser skips a whole group when it is out of view

export class Chat {
  turns = [];
  #list = byId("turns");
  #running = null; // the AbortController of the reply that is streaming
  #page;
  #actions = { onRetry: () => this.#retry(), onEdit: () => this.#edit() };

  /** `page` has options(), giveBack(question), onStart(), onEnd(note) and onError(error). */
  constructor(page) {
    this.#page = page;
  }

  get isRunning() {
    return this.#running !== null;
  }

  /** Shows turns that were saved, in place of the present ones. */
  show(savedTurns) {
    this.turns = [];
    this.#list.replaceChildren();
    for (const saved of savedTurns) this.#push(Turn.fromJSON(saved, this.#actions));
  }

  async ask(question) {
    const answered = await this.#reply(question);
    if (!answered) this.#page.giveBack(question);
  }

  stop() {
    this.#running?.abort();
  }

  async #retry() {
    if (this.isRunning) return;
    const previous = this.#pop();
    const answered = await this.#reply(previous.question);
    if (!answered) this.#push(previous);
  }

  #edit() {
    if (!this.isRunning) this.#page.giveBack(this.#pop().question);
  }

  /** Adds a turn and streams its reply. If not a word comes, it removes the turn again and returns false. */
  async #reply(question) {
    const { system, thinking } = this.#page.options();
    const messages = [...this.turns.flatMap((turn) => turn.messages), { role: "user", content: question }];
    if (system.trim()) messages.unshift({ role: "system", content: system });

    const turn = new Turn(question, this.#actions);
    this.#push(turn);
    this.#running = new AbortController();
    const { signal } = this.#running;
    this.#page.onStart();
    let answered = true;
    try {
      turn.finish(await receive(streamChat({ messages, thinking }, signal), turn));
    } catch (error) {
      turn.finish(signal.aborted ? "Stopped" : "Interrupted");
      answered = !turn.isEmpty;
      if (!answered) this.#pop();
      if (!signal.aborted) this.#page.onError(error);
    }
    this.#running = null;
    this.#page.onEnd(turn.note);
    return answered;
  }

  #push(turn) {
    if (this.turns.length % GROUP_TURNS === 0) this.#list.append(element("div", { className: "group" }));
    this.turns.push(turn);
    this.#list.lastChild.append(turn.node);
  }

  #pop() {
    const turn = this.turns.pop();
    turn.node.remove();
    if (!this.#list.lastChild.hasChildNodes()) this.#list.lastChild.remove();
    return turn;
  }
}

/** Passes a reply's chunks to its turn, and returns the note that goes under it. */
async function receive(chunks, turn) {
  const notes = [];
  let firstTextAt = null;
  for await (const { choices, usage } of chunks) {
    for (const { delta, finish_reason } of choices) {
      turn.append(delta.reasoning_content, delta.content);
      if (!turn.isEmpty) firstTextAt ??= performance.now();
      if (finish_reason === "length") notes.push("Cut short by the token limit or a full context");
    }
    if (usage) {
      notes.push(`${count(usage.completion_tokens)} tokens`);
      const seconds = (performance.now() - (firstTextAt ?? performance.now())) / 1000;
      if (seconds >= 1) notes.push(`${(usage.completion_tokens / seconds).toFixed(1)} tok/s`); // less is mostly noise
      notes.push(`${count(usage.total_tokens)} in context`);
    }
  }
  return notes.join(" · ");
}
