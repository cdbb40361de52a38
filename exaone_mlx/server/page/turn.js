// One question and its reply: what they say, and how they look.

import { copyButton } from "./clipboard.js";
import { button, element } from "./dom.js";
import { MarkdownView } from "./markdown.js";

export class Turn {
  reasoning = "";
  answer = "";
  note = "Interrupted"; // stands if the page is reloaded before the reply ends
  #reasoningView = new MarkdownView();
  #answerView = new MarkdownView();
  #summary = element("summary", {}, "Thinking…");
  #fold = element("details", { className: "reasoning", hidden: true }, this.#summary, this.#reasoningView.node);
  #noteView = element("span", { className: "note" });

  constructor(question, { onRetry, onEdit }) {
    this.question = question;
    this.#answerView.node.classList.add("answer");
    const lastOnly = element("span", { className: "last-only" }, button("Retry", onRetry), button("Edit", onEdit));
    this.node = element(
      "article",
      { className: "turn running" },
      element("div", { className: "question" }, question),
      this.#fold,
      this.#answerView.node,
      element("footer", {}, copyButton(() => this.answer), lastOnly, this.#noteView),
    );
  }

  static fromJSON({ question, reasoning, answer, note }, actions) {
    const turn = new Turn(question, actions);
    turn.append(reasoning, answer);
    turn.finish(note);
    return turn;
  }

  toJSON() {
    const { question, reasoning, answer, note } = this;
    return { question, reasoning, answer, note };
  }

  get isEmpty() {
    return !this.reasoning && !this.answer;
  }

  /** The chat template decides whether the model sees its earlier reasoning. */
  get messages() {
    return [
      { role: "user", content: this.question },
      { role: "assistant", content: this.answer, reasoning_content: this.reasoning },
    ];
  }

  append(reasoning, answer) {
    if (reasoning) {
      if (!this.reasoning) this.#fold.hidden = false;
      this.reasoning += reasoning;
      this.#reasoningView.append(reasoning);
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
    this.#reasoningView.flush();
    this.#answerView.flush();
    this.node.classList.remove("running");
  }
}
