// Markdown that arrives in pieces. A finished line is rendered once, and only the unfinished one is rendered again.

import { Blocks } from "./blocks.js";
import { element } from "./dom.js";

// A longer line is shown in pieces, which bounds the work of a frame. The Copy buttons still give it whole.
const MAX_LINE_LENGTH = 4000;

export class MarkdownView {
  node = element("div", { className: "markdown" });
  #blocks = new Blocks(this.node);
  #unfinished = "";
  #continued = false; // whether the unfinished text is the rest of a line that was cut
  #undoUnfinished = null;
  #frame = null;

  /** The text is shown at the next frame, with whatever else has come by then. */
  append(text) {
    this.#unfinished += text;
    this.#frame ??= requestAnimationFrame(() => this.flush());
  }

  flush() {
    cancelAnimationFrame(this.#frame);
    this.#frame = null;
    this.#undoUnfinished?.();

    const lines = this.#unfinished.split(/\r?\n/);
    const last = lines.pop();
    for (const line of lines) {
      this.#blocks.addLine(this.#cutToLength(line), this.#continued);
      this.#continued = false;
    }
    this.#unfinished = this.#cutToLength(last);
    this.#undoUnfinished = this.#unfinished ? this.#blocks.addLine(this.#unfinished, this.#continued) : null;
  }

  /** Renders all but the last piece of a long line, and returns that piece. */
  #cutToLength(line) {
    while (line.length > MAX_LINE_LENGTH) {
      const end = breakPoint(line.slice(0, MAX_LINE_LENGTH));
      this.#blocks.addLine(line.slice(0, end), this.#continued);
      this.#continued = true;
      line = line.slice(end);
    }
    return line;
  }
}

/** After the last space, if there is one, and never inside a surrogate pair. */
function breakPoint(text) {
  const space = text.lastIndexOf(" ");
  if (space >= 0) return space + 1;
  return /[\ud800-\udbff]$/.test(text) ? text.length - 1 : text.length;
}
