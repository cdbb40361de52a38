// Markdown that arrives in pieces. The server parses it, and only the lines that are still open are drawn again.

import { parseMarkdown } from "./api.js";
import { Blocks } from "./blocks.js";
import { element } from "./dom.js";

const UPDATE_MILLISECONDS = 50; // each update takes a little of the server's time from the model
const ONE_REQUEST = /^.{0,4000}/su;

const waiting = []; // views with text to parse. The last goes first, so a reloaded chat is drawn from its end
let drawing = false;

/** Draws the views that wait, until a request fails. Their text is then shown plain, until the next call. */
export async function drawWaiting() {
  if (drawing) return;
  drawing = true;
  while (waiting.length) {
    const view = waiting.pop();
    try {
      await view.draw();
    } catch {
      waiting.unshift(view); // behind the others, in case only this text is refused
      waiting.forEach((each) => each.showPlain());
      break;
    }
  }
  drawing = false;
}

export class MarkdownView {
  #lines = element("div");
  #plain = element("p", { className: "plain" });
  node = element("div", { className: "markdown" }, this.#lines, this.#plain);
  #blocks = new Blocks(this.#lines);
  #unparsed = "";
  #state; // the server's, from the last parse
  #undoOpenLines = null;
  #timer = null;

  append(text) {
    if (!text) return;
    this.#unparsed += text;
    this.node.ariaBusy = true;
    this.#timer ??= setTimeout(() => {
      this.#timer = null;
      if (!waiting.includes(this)) waiting.push(this);
      drawWaiting();
    }, UPDATE_MILLISECONDS);
  }

  /** Shows the text that has not been parsed, as the model wrote it. */
  showPlain() {
    if (this.#plain.textContent !== this.#unparsed) this.#plain.textContent = this.#unparsed;
  }

  async draw() {
    const [text] = this.#unparsed.match(ONE_REQUEST);
    const { finished, open, state } = await parseMarkdown(text.toWellFormed(), this.#state);
    this.#unparsed = this.#unparsed.slice(text.length);
    this.#state = state;
    this.#undoOpenLines?.();
    this.#blocks.add(finished);
    this.#undoOpenLines = this.#blocks.add(open);
    if (this.#plain.firstChild) this.#plain.textContent = "";
    if (!this.#unparsed) this.node.ariaBusy = false;
    else if (this.#timer === null && !waiting.includes(this)) waiting.push(this);
  }
}
