// The chats that this browser keeps, in IndexedDB. A chat is { id, system, turns, updated }, and its turns are as saved.

const STORE = "chats";

export function newId() {
  return `${Date.now()}-${Math.random()}`; // browsers withhold randomUUID from plain HTTP
}

/** The latest comes first. */
export async function list() {
  const all = await transaction("readonly", (store) => store.getAll());
  return all.result.sort((a, b) => b.updated - a.updated);
}

export function remove(id) {
  return transaction("readwrite", (store) => store.delete(id));
}

/** Returns the chat's id. That is a new one if another tab has continued the chat in its own way, so that both last. */
export async function keep({ id, system, turns }) {
  await transaction("readwrite", (store) => {
    store.get(id).onsuccess = ({ target }) => {
      const kept = target.result?.turns ?? [];
      const isNew = !holds(kept, turns);
      if (!holds(turns, kept)) {
        if (!isNew) return;
        id = newId();
      }
      if (isNew || target.result) store.put({ id, system, turns, updated: Date.now() });
    };
  });
  return id;
}

/** Whether `turns` has every word of the replies in `earlier`. */
function holds(turns, earlier) {
  const versions = (turn) => (turn ? [...(turn.others ?? []), turn] : []);
  const continues = (version, old) =>
    version.question === old.question &&
    version.reasoning.startsWith(old.reasoning) &&
    version.answer.startsWith(old.answer);
  return earlier.every((turn, index) => {
    const replies = versions(turn).filter((old) => old.reasoning || old.answer);
    return replies.every((old) => versions(turns[index]).some((version) => continues(version, old)));
  });
}

/** Gives what `work` returned, once all of its requests have been committed. */
function transaction(mode, work) {
  return new Promise((resolve, reject) => {
    const opening = indexedDB.open("exaone-mlx");
    opening.onupgradeneeded = () => opening.result.createObjectStore(STORE, { keyPath: "id" });
    opening.onerror = () => reject(opening.error);
    opening.onsuccess = () => {
      const running = opening.result.transaction(STORE, mode);
      const result = work(running.objectStore(STORE));
      running.oncomplete = () => resolve(result);
      running.onabort = () => reject(running.error);
      opening.result.close(); // waits for the transaction
    };
  });
}
