// What survives a reload. It belongs to this tab, and goes when the tab is closed. archive.js has what lasts longer.

const PREFIX = "exaone-mlx:";

export function load(name, fallback) {
  try {
    return JSON.parse(sessionStorage.getItem(PREFIX + name)) ?? fallback;
  } catch {
    return fallback; // the user has blocked storage
  }
}

/** Returns false if storage is blocked or full. */
export function save(name, value) {
  try {
    sessionStorage.setItem(PREFIX + name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}
