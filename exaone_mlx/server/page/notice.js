// The line above the composer, for errors.

import { byId } from "./dom.js";

let showsOutage = false;

/** An outage is a server that cannot be reached, or that wants a key. Its notice goes when the server is back. */
export function show(message, isOutage) {
  showsOutage = isOutage;
  byId("notice").hidden = false;
  byId("notice-text").textContent = message;
}

export function clear() {
  byId("notice").hidden = true;
}

export function clearOutage() {
  if (showsOutage) clear();
}

byId("dismiss").addEventListener("click", () => {
  clear();
  byId("message").focus();
});
