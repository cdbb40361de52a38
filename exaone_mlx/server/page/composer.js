// The box that messages are typed in.

import { byId } from "./dom.js";

const IME_KEY_CODE = 229;
const TOUCH_SCREEN = matchMedia("(pointer: coarse)"); // its keyboard has no Shift+Enter, so Enter adds a line

/** Safari ends a composition before the keydown that ended it, so there only the key code tells. */
export function belongsToInputMethod(event) {
  return event.isComposing || event.keyCode === IME_KEY_CODE;
}

export class Composer {
  #form = byId("composer");
  #field = byId("message");
  #send = byId("send");
  #stop = byId("stop");
  #answerNow = byId("answer-now");
  #running = false;

  constructor({ onSend, onStop, onAnswerNow }) {
    this.#stop.addEventListener("click", onStop);
    this.#answerNow.addEventListener("click", async () => {
      this.focus();
      this.#answerNow.disabled = true;
      if (!(await onAnswerNow())) this.#answerNow.disabled = false;
    });
    this.#field.addEventListener("input", () => this.#fit());
    this.#field.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || TOUCH_SCREEN.matches || belongsToInputMethod(event)) return;
      event.preventDefault();
      this.#form.requestSubmit();
    });
    this.#form.addEventListener("submit", (event) => {
      event.preventDefault();
      const text = this.text;
      if (this.#running || !text.trim()) return;
      this.text = "";
      onSend(text);
    });
  }

  get text() {
    return this.#field.value;
  }

  set text(value) {
    this.#field.value = value;
    this.#fit();
  }

  /** Puts a message back, ahead of anything that has been typed since. */
  giveBack(message) {
    this.text = this.text ? `${message}\n\n${this.text}` : message;
    this.focus();
  }

  /** Undoes `giveBack`, unless the message has been changed since. */
  takeBack(message) {
    if (this.text === message || this.text.startsWith(`${message}\n\n`)) this.text = this.text.slice(message.length + 2);
  }

  focus() {
    this.#field.focus();
  }

  setRunning(running) {
    if (running || document.activeElement === this.#stop) this.focus(); // the button that was pressed is about to go
    this.#running = running;
    this.#send.hidden = running;
    this.#stop.hidden = !running;
  }

  /** Whether the running reply has reasoning that can be closed. */
  setReasoning(reasoning) {
    if (this.#answerNow.hidden === !reasoning) return;
    if (document.activeElement === this.#answerNow) this.focus();
    this.#answerNow.hidden = !reasoning;
    this.#answerNow.disabled = false;
  }

  #fit() {
    this.#field.style.height = "auto";
    if (this.text) this.#field.style.height = `${this.#field.scrollHeight}px`;
  }
}
