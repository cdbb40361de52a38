// Joins the parts of the page.

import { ConnectionError, KeyError, setKey } from "./api.js";
import { Chat } from "./chat.js";
import { showClients } from "./clients.js";
import { belongsToInputMethod, Composer } from "./composer.js";
import { byId } from "./dom.js";
import { ChatHistory } from "./history.js";
import { drawWaiting } from "./markdown.js";
import { Monitor } from "./monitor.js";
import * as notice from "./notice.js";
import { Follower } from "./scroll.js";
import * as storage from "./storage.js";

let thinking = storage.load("thinking", null); // null leaves it to the server, until the user chooses
let thinksFirst = false; // whether the running reply does
let typedSystem = storage.load("typed-system", storage.load("system", "")); // for new chats; an earlier chat has its own

const follower = new Follower(byId("scroller"), byId("turns"));
const monitor = new Monitor({ onStatus: showServer, onLocked: askForKey, onBack: notice.clearOutage });
const composer = new Composer({
  onSend: (text) => chat.ask(text),
  onStop: () => chat.stop(),
  onAnswerNow: () => chat.answerNow(),
});
const chat = new Chat({
  options: () => ({ system: byId("system").value, thinking }),
  giveBack: (question) => composer.giveBack(question),
  takeBack: (question) => composer.takeBack(question),
  onStart() {
    notice.clear();
    thinksFirst = byId("thinking").checked;
    setRunning(true, "Replying");
    showPanel(false);
    follower.follow();
  },
  onChunk(turn) {
    chatHistory.noteChange();
    composer.setReasoning(thinksFirst && !turn.answer);
  },
  onEnd(note) {
    setRunning(false, `The reply has ended. ${note}`);
    keepChange();
  },
  onSwitch: keepChange,
  onError(error) {
    const isOutage = error instanceof KeyError || error instanceof ConnectionError;
    notice.show(error.message, isOutage);
    if (isOutage) monitor.refresh();
  },
});

const chatHistory = new ChatHistory({
  contents: () => ({ system: byId("system").value, turns: chat.turns.map((turn) => turn.toJSON()) }),
  show({ system, turns }) {
    chat.show(turns);
    byId("system").value = system ?? typedSystem;
    follower.follow();
    showPanel(false);
    composer.focus();
  },
});

function keepChange() {
  chatHistory.noteChange();
  chatHistory.keep();
}

function setRunning(running, announcement) {
  composer.setRunning(running);
  composer.setReasoning(false);
  byId("new-chat").disabled = running;
  byId("show-history").disabled = running;
  byId("announcer").textContent = announcement;
}

function showServer(status) {
  document.title = `${status.model} · exaone-mlx`;
  byId("model").textContent = status.model;
  byId("demo-note").hidden = !status.is_demo;
  byId("thinking").checked = thinking ?? status.thinking;
  byId("key-form").hidden = true;
  showClients(status);
  drawWaiting();
}

function askForKey() {
  byId("key-form").hidden = false;
  if (!composer.text) byId("key").focus(); // or the rest of a message that is being typed would go there
}

async function tryKey(event) {
  event.preventDefault();
  setKey(byId("key").value.trim());
  byId("key").value = "";
  const error = await monitor.refresh();
  if (error) return notice.show(error.message, true);
  notice.clear();
  composer.focus();
}

function showPanel(shown) {
  document.body.classList.toggle("panel-shown", shown);
  byId("toggle-panel").setAttribute("aria-expanded", shown);
}

/** Returns whether everything fitted. */
function save() {
  const saved = [
    storage.save("draft", composer.text),
    storage.save("system", byId("system").value),
    storage.save("typed-system", typedSystem),
    storage.save("thinking", thinking),
    storage.save("turns", chat.turns),
    storage.save("editing", chat.turns.at(-1)?.isBeingEdited ?? false),
    storage.save("shown", chatHistory),
  ];
  return saved.every(Boolean);
}

byId("key-form").addEventListener("submit", tryKey);
byId("system").addEventListener("input", ({ target }) => (typedSystem = target.value));
byId("thinking").addEventListener("change", ({ target }) => (thinking = target.checked));
byId("toggle-panel").addEventListener("click", () => showPanel(!document.body.classList.contains("panel-shown")));
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape" && !belongsToInputMethod(event)) chat.stop();
});

// The first click of a double click may put another button under the pointer, such as Stop in place of Send.
for (const type of ["mousedown", "click"]) {
  const ignoreRepeat = (event) => {
    if (event.detail < 2 || !event.target.closest("button")) return;
    event.preventDefault();
    event.stopPropagation();
  };
  document.addEventListener(type, ignoreRepeat, { capture: true });
}

// The tab's own state is saved only as the user leaves. A reply that is still running is then kept as far as it has come.
document.addEventListener("visibilitychange", () => {
  save();
  chatHistory.keep();
});
window.addEventListener("beforeunload", (event) => {
  if (!save()) event.preventDefault(); // the browser then asks first
});

composer.text = storage.load("draft", "");
chat.show(storage.load("turns", []));
if (storage.load("editing", false) && chat.turns.length) chat.turns.at(-1).isBeingEdited = true;
byId("system").value = storage.load("system", "");
chatHistory.keep();
monitor.refresh();
