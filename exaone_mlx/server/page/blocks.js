// The blocks of Markdown, built a line at a time: paragraphs, headings, lists, quotes, tables and code.

import { copyButton } from "./clipboard.js";
import { element } from "./dom.js";
import { inlineNodes } from "./inline.js";

// Lines go into groups, and the browser skips the groups that are out of view, so late frames cost no more.
const GROUP_LINES = 64;

const FENCE = /^(?<indent>\s*)(?<marks>`{3,}|~{3,})(?<language>[^`]*)$/;
const HEADING = /^(?<marks>#{1,6}) +(?<text>.*)$/;
const RULE = /^ {0,3}(?:-{3,}|\*{3,}|_{3,})\s*$/;
const ITEM = /^(?<indent>\s*)(?:[-*+]|(?<number>\d{1,9})[.)]) +(?<text>.*)$/;
const QUOTE = /^ {0,3}> ?(?<text>.*)$/;
const DIVIDER_CELL = /^:?-+:?$/;

export class Blocks {
  #root;
  #state = {
    group: null,
    groupLines: 0,
    lists: [], // those that are open, outermost first
    open: null, // the block that the next line may continue: a paragraph, quote, table or code
  };
  #undoSteps = [];

  constructor(root) {
    this.#root = root;
  }

  /** Returns a function that takes the line back. `continued` marks a later piece of a line that was cut. */
  addLine(text, continued) {
    const before = this.#state;
    const steps = [];
    this.#undoSteps = steps;
    this.#state = { ...before, groupLines: before.groupLines + 1 };
    if (before.open?.kind === "code") this.#addCode(text, continued);
    else if (continued) this.#addText("p", text, this.#state.lists.at(-1)?.item ?? this.#group());
    else this.#addProse(text);
    return () => {
      steps.reverse().forEach((step) => step());
      this.#state = before;
    };
  }

  #addProse(line) {
    const state = this.#state;
    if (!line.trim()) {
      state.open = null;
      return;
    }
    if (state.open?.kind === "table" && line.includes("|")) return this.#addRow(line);
    if (state.open?.kind === "p" && isDivider(line, state.open.lastText)) return this.#startTable(line);
    const item = ITEM.exec(line);
    if (item) return this.#addItem(item.groups);

    const parent = this.#parentAt(line.search(/\S/));
    const fence = FENCE.exec(line);
    if (fence) return this.#startCode(fence.groups, parent);
    const quote = QUOTE.exec(line);
    if (quote) return this.#addText("blockquote", quote.groups.text, parent);
    const heading = HEADING.exec(line);
    if (heading) return this.#addHeading(heading.groups, parent);
    if (RULE.test(line)) return this.#addClosed(element("hr"), parent);
    this.#addText("p", state.lists.length ? line.trimStart() : line, parent);
  }

  #append(parent, node) {
    parent.append(node);
    this.#undoSteps.push(() => node.remove());
    return node;
  }

  #group() {
    const state = this.#state;
    if (!state.group || state.groupLines > GROUP_LINES) {
      state.group = this.#append(this.#root, element("div", { className: "group" }));
      state.groupLines = 0;
    }
    return state.group;
  }

  /** Closes the lists that a line with this indent has left, and returns what it belongs in. */
  #parentAt(indent) {
    const state = this.#state;
    state.lists = state.lists.filter((list) => list.indent < indent);
    return state.lists.at(-1)?.item ?? this.#group();
  }

  #addClosed(node, parent) {
    this.#append(parent, node);
    this.#state.open = null;
  }

  #addHeading({ marks, text }, parent) {
    const level = Math.min(marks.length + 1, 6); // the page has the h1
    this.#addClosed(element(`h${level}`, {}, ...inlineNodes(text)), parent);
  }

  #addText(kind, text, parent) {
    const { open } = this.#state;
    const continues = open?.kind === kind && open.node.parentNode === parent;
    const node = continues ? open.node : this.#append(parent, element(kind));
    const lastLine = this.#append(node, element("span", { className: "line" }, ...inlineNodes(text)));
    this.#state.open = { kind, node, lastLine, lastText: text };
  }

  #addItem({ indent, number, text }) {
    const state = this.#state;
    const tag = number ? "ol" : "ul";
    const sibling = state.lists.find((list) => list.indent >= indent.length)?.node;
    const parent = this.#parentAt(indent.length);
    const continues = sibling?.localName === tag && sibling.parentNode === parent;
    const node = continues ? sibling : this.#append(parent, element(tag));
    const item = this.#append(node, element("li", number ? { value: Number(number) } : {}));
    state.lists = [...state.lists, { indent: indent.length, node, item }];
    this.#addText("p", text, item);
  }

  /** Only the divider shows that the line before it was a table's header. */
  #startTable(divider) {
    const { node, lastLine, lastText } = this.#state.open;
    lastLine.remove();
    this.#undoSteps.push(() => node.append(lastLine));
    this.#openTable(lastText, cellsOf(divider).map(alignmentOf), node.parentNode);
  }

  #openTable(header, alignments, parent) {
    const body = element("tbody");
    const table = element("table", {}, element("thead", {}, tableRow("th", header, alignments)), body);
    this.#append(parent, element("div", { className: "table" }, table));
    this.#state.open = { kind: "table", header, alignments, body };
  }

  #addRow(line) {
    const { header, alignments, body } = this.#state.open;
    // Each new row has the browser measure all the others, so a long table goes on under its header again.
    if (body.rows.length >= GROUP_LINES) this.#openTable(header, alignments, this.#group());
    this.#append(this.#state.open.body, tableRow("td", line, alignments));
  }

  #startCode({ indent, marks, language }, parent) {
    const source = [];
    const node = element("pre");
    const copy = copyButton(() => source.join("").slice("\n".length));
    const caption = element("figcaption", {}, element("span", {}, language.trim()), copy);
    this.#append(parent, element("figure", { className: "code" }, caption, node));
    this.#state.open = { kind: "code", marks, indent: new RegExp(`^\\s{0,${indent.length}}`), node, source };
  }

  #addCode(line, continued) {
    const { marks, indent, node, source } = this.#state.open;
    const fence = FENCE.exec(line)?.groups;
    if (!continued && fence?.marks.startsWith(marks) && !fence.language.trim()) {
      this.#state.open = null;
      return;
    }
    if (source.length % GROUP_LINES === 0) this.#append(node, element("span", { className: "group" }));
    const text = continued ? line : line.replace(indent, "");
    this.#append(node.lastChild, element("span", { className: "line" }, text || "\n"));
    source.push(continued ? text : `\n${text}`);
    this.#undoSteps.push(() => source.pop());
  }
}

function cellsOf(line) {
  const inner = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.trim());
}

function isDivider(line, header) {
  if (!line.includes("|") || !header.includes("|")) return false;
  return cellsOf(line).every((cell) => DIVIDER_CELL.test(cell));
}

function alignmentOf(dividerCell) {
  if (!dividerCell.endsWith(":")) return "left";
  return dividerCell.startsWith(":") ? "center" : "right";
}

function tableRow(tag, line, alignments) {
  const cell = (text, column) => element(tag, { className: alignments[column] ?? "left" }, ...inlineNodes(text));
  return element("tr", {}, ...cellsOf(line).map(cell));
}
