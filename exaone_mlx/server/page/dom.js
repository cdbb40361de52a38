// Making elements. A string child always becomes a text node, so nothing here can parse HTML.

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export function button(label, onclick) {
  return element("button", { type: "button", className: "quiet", onclick }, label);
}

export function byId(id) {
  return document.getElementById(id);
}
