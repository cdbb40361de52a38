// Turns the lines that the server has parsed into DOM nodes. The model's text only ever becomes text nodes.

import { copyButton } from "./clipboard.js";
import { element } from "./dom.js";

// Lines go into groups, and the browser skips the groups that are out of view, so late frames cost no more.
const GROUP_LINES = 64;
const MATHML = "http://www.w3.org/1998/Math/MathML";

export class Blocks {
  #root;
  #state = {
    group: null,
    groupLines: 0,
    parents: [], // the open quotations and list items, outermost first
    code: null, // the last code block
    table: null, // the last table
  };
  #undoSteps = [];

  constructor(root) {
    this.#root = root;
  }

  /** Returns a function that takes the lines back. */
  add(lines) {
    const before = this.#state;
    const steps = [];
    this.#undoSteps = steps;
    this.#state = { ...before };
    for (const line of lines) this.#addLine(line);
    return () => {
      steps.reverse().forEach((step) => step());
      this.#state = before;
    };
  }

  #addLine(line) {
    this.#state.groupLines += 1;
    switch (line.kind) {
      case "text":
        return this.#place(line, element("p", {}, ...line.spans.map(spanNode)));
      case "heading": // the page has the h1
        return this.#place(line, element(`h${Math.min(line.level + 1, 6)}`, {}, ...line.spans.map(spanNode)));
      case "rule":
        return this.#place(line, element("hr"));
      case "fence":
        return this.#startCode(line);
      case "code":
        return this.#addCode(line);
      case "header":
        return this.#startTable(line, line);
      case "row":
        return this.#addRow(line);
    }
  }

  #append(parent, node) {
    parent.append(node);
    this.#undoSteps.push(() => node.remove());
    return node;
  }

  /** Puts `node` inside the line's quotations and list items, and opens those that are new. */
  #place({ parents, kept, gap }, node) {
    const state = this.#state;
    if (!state.group || state.groupLines > GROUP_LINES) {
      state.group = this.#append(this.#root, element("div", { className: "group" }));
      state.groupLines = 0;
      state.parents = [];
    }
    state.parents = state.parents.slice(0, kept);
    const added = [];
    for (const marker of parents.slice(state.parents.length)) {
      const parent = this.#openParent(marker, state.parents.at(-1) ?? state.group);
      if (state.parents.length < kept) parent.className = "continued"; // from the group before
      state.parents.push(parent);
      added.push(parent);
    }
    this.#append(state.parents.at(-1) ?? state.group, node);
    if (gap) (added[0] ?? node).classList.add("gap");
  }

  #openParent(marker, outer) {
    if (marker === ">") return this.#append(outer, element("blockquote"));
    const tag = marker === "•" ? "ul" : "ol";
    const list = outer.lastChild?.localName === tag ? outer.lastChild : this.#append(outer, element(tag));
    return this.#append(list, element("li", tag === "ol" ? { value: parseInt(marker) } : {}));
  }

  #startTable(header, line) {
    const body = element("tbody");
    const table = element("table", {}, element("thead", {}, tableRow("th", header)), body);
    this.#place(line, element("div", { className: "table" }, table));
    this.#state.table = { header, body };
  }

  #addRow(line) {
    const { header, body } = this.#state.table;
    // Each new row has the browser measure all the others, so a long table goes on under its header again.
    if (body.rows.length >= GROUP_LINES) this.#startTable(header, line);
    this.#append(this.#state.table.body, tableRow("td", line));
  }

  #startCode(line) {
    const source = [];
    const node = element("pre");
    const copy = copyButton(() => source.join("").slice("\n".length));
    const caption = element("figcaption", {}, element("span", {}, line.text.replace(/^[`~]+/, "")), copy);
    this.#place(line, element("figure", { className: "code" }, caption, node));
    this.#state.code = { node, source };
  }

  #addCode({ text, joined }) {
    const { node, source } = this.#state.code;
    if (source.length % GROUP_LINES === 0) this.#append(node, element("span", { className: "group" }));
    this.#append(node.lastChild, element("span", { className: "line" }, text || "\n"));
    source.push(joined ? text : `\n${text}`);
    this.#undoSteps.push(() => source.pop());
  }
}

function tableRow(tag, { cells, alignments }) {
  const cell = (spans, column) => element(tag, { className: alignments[column] ?? "left" }, ...spans.map(spanNode));
  return element("tr", {}, ...cells.map(cell));
}

/** An image is a link too: loading it would tell its host whatever the model put in the address. */
function spanNode({ text, styles, link, math, display }) {
  let node = text;
  if (math) node = element("span", { className: display ? "formula display" : "formula", title: text }, mathNode(math));
  for (const style of styles.toReversed()) node = element(style, {}, node);
  return link ? element("a", { href: link, title: link, target: "_blank", rel: "noopener noreferrer" }, node) : node;
}

function mathNode({ tag, attributes, text, children }) {
  const node = document.createElementNS(MATHML, tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") node.style.cssText = value; // the page's policy forbids the attribute
    else node.setAttribute(name, value);
  }
  node.append(text, ...children.map(mathNode));
  return node;
}
