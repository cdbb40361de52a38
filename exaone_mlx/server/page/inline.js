// The Markdown within one line, as DOM nodes. Whatever is not matched here, HTML included, stays text.
//
// Underscores never mark emphasis, and formulas are passed over: __init__ and \(a*b*c\) must read as they were written.

import { element } from "./dom.js";

const MARKUP = new RegExp(
  [
    /(?<!`)(?<ticks>`{1,3})(?!`)(?<code>.+?)(?<!`)\k<ticks>(?!`)/,
    /(?<formula>\\\(.{1,200}?\\\)|\$\$.{1,200}?\$\$)/,
    /\\(?<escaped>[*`|])/,
    /!?\[(?<label>[^[\]]*)\]\((?<address>https?:\/\/(?:[^\s()]|\([^\s()]*\))+)\)/,
    /\*\*\*(?<both>[^\s*](?:[^*]*[^\s*])?)\*\*\*/,
    /(?<![\w*])\*\*(?=[^\s*])(?<strong>(?:[^*]|\*(?!\*))+?\*?)(?<!\s)\*\*(?!\*)/,
    /(?<![\w*)])\*(?<emphasis>[^\s*](?:[^*]*[^\s*])?)\*(?![\w*])/,
    /~~(?<struck>[^\s~](?:[^~]*[^\s~])?)~~/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

export function inlineNodes(text) {
  const nodes = [];
  let position = 0;
  for (const match of text.matchAll(MARKUP)) {
    nodes.push(text.slice(position, match.index), nodeFor(match.groups));
    position = match.index + match[0].length;
  }
  nodes.push(text.slice(position));
  return nodes;
}

function nodeFor({ code, formula, escaped, label, address, both, strong, emphasis, struck }) {
  if (code) return element("code", {}, code);
  if (address) return link(label, address);
  if (both) return element("strong", {}, element("em", {}, ...inlineNodes(both)));
  if (strong) return element("strong", {}, ...inlineNodes(strong));
  if (emphasis) return element("em", {}, ...inlineNodes(emphasis));
  if (struck) return element("del", {}, ...inlineNodes(struck));
  return formula ?? escaped;
}

/** An image is a link too: loading it would tell its host whatever the model put in the address. */
function link(label, address) {
  const properties = { href: address, title: address, target: "_blank", rel: "noopener noreferrer" };
  return element("a", properties, ...(label ? inlineNodes(label) : [address]));
}
