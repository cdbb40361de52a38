// Joins the parts of the page.

import { KeyError, setKey } from "./api.js";
import { Chat } from "./chat.js";
import { showClients } from "./clients.js";
import { belongsToInputMethod, Composer } from "./composer.js";
import { byId } from "./dom.js";
import { Monitor } from "./monitor.js";
import * as notice from "./notice.js";
import { Follower } from "./scroll.js";
import * as storage from "./storage.js";

let thinking = storage.load("thinking", null); // null leaves it to the server, until the user chooses

const follower = new Follower(byId("scroller"), byId("turns"));
const monitor = new Monitor({ onStatus: showServer, onLocked: askForKey });
const composer = new Composer({ onSend: (text) => chat.ask(text), onStop: () => chat.stop() });
const chat = new Chat({
  options: () => ({ system: byId("system").value, thinking }),
  giveBack: (question) => composer.giveBack(question),
  onStart() {
    notice.clear();
    setRunning(true, "Replying");
    follower.follow();
  },
  onEnd: (note) => setRunning(false, `The reply has ended. ${note}`),
  onError(error) {
    notice.showError(error.message);
    if (error instanceof KeyError) monitor.refresh();
  },
});

function setRunning(running, announcement) {
  composer.setRunning(running);
  byId("new-chat").disabled = running;
  byId("announcer").textContent = announcement;
}

function showServer(status) {
  document.title = `${status.model} · exaone-mlx`;
  byId("model").textContent = status.model;
  byId("demo-note").hidden = !status.is_demo;
  byId("thinking").checked = thinking ?? status.thinking;
  byId("key-form").hidden = true;
  showClients(status);
}

function askForKey() {
  byId("key-form").hidden = false;
  if (!composer.text) byId("key").focus(); // or the rest of a message that is being typed would go there
}

async function tryKey(event) {
  event.preventDefault();
  setKey(byId("key").value.trim());
  const error = await monitor.refresh();
  if (error) return notice.showError(error.message);
  byId("key").value = "";
  notice.clear();
  composer.focus();
}

function showPanel(shown) {
  document.body.classList.toggle("panel-shown", shown);
  byId("toggle-panel").setAttribute("aria-expanded", shown);
}

function startNewChat() {
  const previous = chat.turns.map((turn) => turn.toJSON());
  chat.show([]);
  if (previous.length) notice.offerUndo("Started a new chat.", () => chat.show(previous));
  showPanel(false);
  composer.focus();
}

/** Returns whether everything fitted. */
function save() {
  const saved = [
    storage.save("draft", composer.text),
    storage.save("system", byId("system").value),
    storage.save("thinking", thinking),
    storage.save("turns", chat.turns),
  ];
  return saved.every(Boolean);
}

byId("key-form").addEventListener("submit", tryKey);
byId("new-chat").addEventListener("click", startNewChat);
byId("thinking").addEventListener("change", ({ target }) => (thinking = target.checked));
byId("toggle-panel").addEventListener("click", () => showPanel(!document.body.classList.contains("panel-shown")));
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !belongsToInputMethod(event)) chat.stop();
});

// The chat is saved only as the user leaves, so that no turn pays for the ones before it.
document.addEventListener("visibilitychange", save);
window.addEventListener("beforeunload", (event) => {
  if (!save()) event.preventDefault(); // the browser then asks first
});

chat.show(storage.load("turns", []));
composer.text = storage.load("draft", "");
byId("system").value = storage.load("system", "");
monitor.refresh();
