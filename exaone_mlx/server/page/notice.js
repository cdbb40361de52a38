// The line above the composer, for errors and for undoing.

import { byId } from "./dom.js";

export function showError(message) {
  show("error", message, "Dismiss", () => {});
}

export function offerUndo(message, undo) {
  show("offer", message, "Undo", undo);
}

export function clear() {
  byId("notice").hidden = true;
}

function show(className, message, label, action) {
  Object.assign(byId("notice"), { className, hidden: false });
  byId("notice-text").textContent = message;
  byId("notice-action").textContent = label;
  byId("notice-action").onclick = () => {
    clear();
    action();
    byId("message").focus();
  };
}
