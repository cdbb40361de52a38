// Earlier chats: keeping the one that is shown, and the list from which one is continued or deleted.

import * as archive from "./archive.js";
import { button, byId, element } from "./dom.js";
import { moment } from "./format.js";
import * as notice from "./notice.js";
import * as storage from "./storage.js";

const TITLE_CHARACTERS = 100;
const NOT_KEPT = "This chat could not be saved, because the browser's storage is full or blocked.";

export class ChatHistory {
  #dialog = byId("history");
  #page;
  #shown = storage.load("shown", { id: archive.newId(), changes: 1, keptChanges: 0 });
  #hasFailed = false; // the last attempt to keep the chat

  /** `page` has contents(), which gives the { system, turns } that it shows, and show({ system, turns }). */
  constructor(page) {
    this.#page = page;
    byId("new-chat").addEventListener("click", () => this.#switchTo());
    byId("show-history").addEventListener("click", () => this.#showList());
    this.#dialog.addEventListener("click", ({ target }) => target === this.#dialog && this.#dialog.close());
  }

  /** What the tab stores, to know its chat after a reload. */
  toJSON() {
    return this.#shown;
  }

  /** Only a chat that has changed is written, or an idle tab would bring back one that was deleted in another. */
  noteChange() {
    this.#shown.changes += 1;
  }

  async keep() {
    const shown = this.#shown;
    const { id, changes, keptChanges } = shown;
    if (changes === keptChanges) return;
    const contents = this.#page.contents();
    if (!contents.turns.length) return;
    try {
      shown.id = await archive.keep({ id, ...contents });
      shown.keptChanges = changes;
      this.#hasFailed = false;
    } catch {
      this.#hasFailed = true;
      notice.show(NOT_KEPT, false);
    }
  }

  /** With no `chat`, starts a new one. */
  #switchTo(chat) {
    if (this.#hasFailed && !confirm(`${NOT_KEPT} Leave it anyway?`)) return;
    this.#dialog.close();
    this.#show(chat);
  }

  #show(chat) {
    this.#shown = { id: chat?.id ?? archive.newId(), changes: 0, keptChanges: 0 };
    this.#hasFailed = false;
    this.#page.show(chat ?? { turns: [] });
  }

  async #delete(chat) {
    if (!confirm(`Delete “${titleOf(chat)}” for good?`)) return;
    await archive.remove(chat.id);
    if (chat.id === this.#shown.id) this.#show();
    await this.#showList();
  }

  async #showList() {
    await this.keep();
    const chats = await archive.list().catch(() => []);
    if (byId("show-history").disabled) return; // a message was sent meanwhile
    byId("chats").replaceChildren(...chats.map((chat) => this.#row(chat)));
    if (!this.#dialog.open) this.#dialog.showModal();
  }

  #row(chat) {
    const title = element("span", {}, titleOf(chat));
    const open = element("button", { type: "button", className: "open" }, title, element("time", {}, moment(chat.updated)));
    open.onclick = () => this.#switchTo(chat);
    open.ariaCurrent = chat.id === this.#shown.id;
    const remove = button("Delete", () => this.#delete(chat));
    remove.ariaLabel = `Delete ${titleOf(chat)}`;
    return element("li", {}, open, remove);
  }
}

function titleOf(chat) {
  return (chat.turns[0]?.question ?? "").trim().slice(0, TITLE_CHARACTERS).toWellFormed();
}
