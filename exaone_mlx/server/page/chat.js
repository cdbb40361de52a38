// The conversation: asking, stopping, retrying, and what becomes of a question that fails.

import { endReasoning, streamChat } from "./api.js";
import { byId, element } from "./dom.js";
import { count } from "./format.js";
import { INTERRUPTED, Turn } from "./turn.js";

const GROUP_TURNS = 16; // the browser skips a whole group when it is out of view

export class Chat {
  turns = [];
  #list = byId("turns");
  #running = null; // the AbortController of the reply that is streaming
  #replyId; // the server's id for that reply
  #page;
  #actions = { onRetry: () => this.#retry(), onEdit: () => this.#edit(), onSwitch: () => this.#switch() };

  /**
   * `page` has options(), giveBack(question), takeBack(question), onStart(), onChunk(turn), onEnd(note),
   * onSwitch() and onError(error).
   */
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
    const last = this.turns.at(-1);
    if (last?.isEmpty && last.note === INTERRUPTED) this.#withdraw(); // the page was left before a word had come
  }

  ask(question) {
    this.#reply(question, this.turns.at(-1)?.isBeingEdited ? this.#pop().versions : []);
  }

  stop() {
    this.#running?.abort();
  }

  /** Returns whether the server was told. */
  async answerNow() {
    try {
      await endReasoning(this.#replyId);
      return true;
    } catch (error) {
      this.#page.onError(error);
      return false;
    }
  }

  #retry() {
    if (this.isRunning) return;
    const previous = this.#pop();
    this.#reply(previous.question, previous.versions);
  }

  /** Starts an edit, or cancels it. The turn stays until a message is sent in its place. */
  #edit() {
    if (this.isRunning) return;
    const last = this.turns.at(-1);
    last.isBeingEdited = !last.isBeingEdited;
    if (last.isBeingEdited) this.#page.giveBack(last.question);
    else this.#page.takeBack(last.question);
  }

  /** Shows the version of the last turn that came before the one shown, going round. */
  #switch() {
    if (this.isRunning) return;
    const others = this.#pop().versions;
    others.unshift(others.pop());
    this.#pushLastOf(others);
    this.turns.at(-1).node.querySelector(".last-only").lastChild.focus();
    this.#page.onSwitch();
  }

  #pushLastOf(versions) {
    this.#push(Turn.fromJSON({ ...versions.at(-1), others: versions.slice(0, -1) }, this.#actions));
  }

  /** Takes away the last turn, which got no reply, and brings back the turn that it replaced. */
  #withdraw() {
    const { question, others } = this.#pop();
    if (others.length) this.#pushLastOf(others);
    if (question === others.at(-1)?.question) return;
    if (others.length) this.turns.at(-1).isBeingEdited = true;
    this.#page.giveBack(question);
  }

  /** Adds a turn and streams its reply. */
  async #reply(question, replaced) {
    const { system, thinking } = this.#page.options();
    const messages = [...this.turns.flatMap((turn) => turn.messages), { role: "user", content: question }];
    if (system.trim()) messages.unshift({ role: "system", content: system });

    const turn = new Turn(question, replaced, this.#actions);
    this.#push(turn);
    this.#running = new AbortController();
    const { signal } = this.#running;
    this.#page.onStart();
    try {
      turn.finish(await this.#receive(streamChat({ messages, thinking }, signal), turn));
    } catch (error) {
      turn.finish(signal.aborted ? "Stopped" : INTERRUPTED);
      if (turn.isEmpty) this.#withdraw();
      if (!signal.aborted) this.#page.onError(error);
    }
    this.#running = null;
    this.#page.onEnd(turn.note);
  }

  /** Passes a reply's chunks to its turn, and returns the note that goes under it. */
  async #receive(chunks, turn) {
    const notes = [];
    let firstTextAt = null;
    for await (const { id, choices, usage } of chunks) {
      for (const { delta, finish_reason, loop_ended } of choices) {
        turn.append(delta.reasoning_content, delta.content);
        if (!turn.isEmpty) firstTextAt ??= performance.now();
        if (loop_ended) notes.push("The reasoning only repeated itself, so it was ended");
        if (finish_reason === "length") notes.push("Cut short by the token limit or a full context");
      }
      this.#replyId = id;
      this.#page.onChunk(turn);
      if (usage) {
        notes.push(`${count(usage.completion_tokens)} tokens`);
        const seconds = (performance.now() - (firstTextAt ?? performance.now())) / 1000;
        // A speed over less than a second is mostly noise.
        if (seconds >= 1) notes.push(`${(usage.completion_tokens / seconds).toFixed(1)} tok/s`);
        notes.push(`${count(usage.total_tokens)} in context`);
      }
    }
    return notes.join(" · ");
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
