// Buttons that copy.

import { button, element } from "./dom.js";

const FEEDBACK_MILLISECONDS = 1500;

export function copyButton(getText) {
  const node = button("Copy", async () => {
    try {
      await copy(getText());
      node.textContent = "Copied";
    } catch {
      node.textContent = "Could not copy";
    }
    node.focus();
    setTimeout(() => (node.textContent = "Copy"), FEEDBACK_MILLISECONDS);
  });
  return node;
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Browsers withhold that API from plain HTTP, which is how another machine reaches this server.
  const field = element("textarea", { className: "unseen", value: text });
  document.body.append(field);
  field.select();
  const copied = document.execCommand("copy");
  field.remove();
  if (!copied) throw new Error("the browser refused");
}
