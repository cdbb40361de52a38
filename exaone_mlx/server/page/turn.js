// One question and its reply: what they say, and how they look.

import { copyButton } from "./clipboard.js";
import { button, element } from "./dom.js";
import { MarkdownView } from "./markdown.js";

export const INTERRUPTED = "Interrupted";

export class Turn {
  reasoning = "";
  answer = "";
  note = INTERRUPTED; // stands if the page is reloaded before the reply ends
  #reasoningView = new MarkdownView();
  #answerView = new MarkdownView();
  #summary = element("summary", {}, "Thinking…");
  #fold = element("details", { className: "reasoning", hidden: true }, this.#summary, this.#reasoningView.node);
  #noteView = element("span", { className: "note" });
  #editButton;
  #undrawnReasoning = "";

  /** `others` are the saved turns that Retry or Edit replaced with this one, oldest first. */
  constructor(question, others, { onRetry, onEdit, onSwitch }) {
    this.question = question;
    this.others = others;
    this.#answerView.node.classList.add("answer");
    this.#editButton = button("Edit", onEdit);
    const lastOnly = element("span", { className: "last-only" }, button("Retry", onRetry), this.#editButton);
    if (others.length) lastOnly.append(button(`Other reply (${others.length})`, onSwitch));
    this.#fold.addEventListener("toggle", () => this.#drawReasoning());
    this.node = element(
      "article",
      { className: "turn running" },
      element("div", { className: "question" }, question),
      this.#fold,
      this.#answerView.node,
      element("footer", {}, copyButton(() => (this.answer.trim() ? this.answer : this.reasoning)), lastOnly, this.#noteView),
    );
  }

  static fromJSON({ question, reasoning, answer, note, others = [] }, actions) {
    const turn = new Turn(question, others, actions);
    turn.append(reasoning, answer);
    turn.#answerView.showPlain();
    turn.finish(note);
    return turn;
  }

  toJSON() {
    const { question, reasoning, answer, note, others } = this;
    return { question, reasoning, answer, note, others };
  }

  /** This turn after those that it replaced, as they are saved. */
  get versions() {
    const { others, ...own } = this.toJSON();
    return [...others, own];
  }

  /** Whether the next message replaces this turn. */
  get isBeingEdited() {
    return this.node.classList.contains("editing");
  }

  set isBeingEdited(editing) {
    this.node.classList.toggle("editing", editing);
    this.#editButton.textContent = editing ? "Cancel edit" : "Edit";
    this.#noteView.textContent = editing ? "Your next message replaces this one" : this.note;
  }

  get isEmpty() {
    return !this.reasoning && !this.answer;
  }

  /** The chat template decides whether the model sees its earlier reasoning. */
  get messages() {
    const question = { role: "user", content: this.question };
    if (!this.answer.trim()) return [question]; // an empty answer would teach the model to give one
    return [question, { role: "assistant", content: this.answer, reasoning_content: this.reasoning }];
  }

  append(reasoning, answer) {
    if (reasoning) {
      if (!this.reasoning) this.#fold.hidden = false;
      this.reasoning += reasoning;
      this.#undrawnReasoning += reasoning;
      this.#drawReasoning();
    }
    if (answer) {
      if (!this.answer) this.#summary.textContent = "Reasoning";
      this.answer += answer;
      this.#answerView.append(answer);
    }
  }

  finish(note) {
    this.note = note;
    this.#noteView.textContent = note;
    this.#summary.textContent = "Reasoning";
    this.node.classList.remove("running");
  }

  /** Most reasoning is never unfolded, so it is parsed only then. */
  #drawReasoning() {
    if (!this.#fold.open) return;
    this.#reasoningView.append(this.#undrawnReasoning);
    this.#undrawnReasoning = "";
  }
}
