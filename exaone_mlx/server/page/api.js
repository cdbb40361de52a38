// Requests to the server that the page came from.

import * as storage from "./storage.js";

const TIMEOUT_MILLISECONDS = 10_000;
const WRONG_KEY = "The API key is missing or wrong.";
const UNREACHABLE = "The server cannot be reached. Check that it is still running.";
const CUT_OFF = "The connection to the server was lost before the reply ended.";

let key = storage.load("key", "");

export class KeyError extends Error {}
export class ConnectionError extends Error {}

export function setKey(value) {
  key = value;
  storage.save("key", key);
}

export async function getStatus() {
  const response = await request("status", { signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS) });
  return response.json();
}

/** The status code, or null if none came. Needs no key, so it leaves no refusal in the server's log. */
export function getHealth() {
  const answer = fetch("health", { cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS) });
  return answer.then((response) => response.status).catch(() => null);
}

export async function getAgents(url) {
  const signal = AbortSignal.timeout(TIMEOUT_MILLISECONDS);
  const response = await request(`agents?${new URLSearchParams({ url })}`, { signal });
  return (await response.json()).agents;
}

export async function parseMarkdown(text, state) {
  const options = { method: "POST", body: JSON.stringify({ text, state }) };
  const response = await request("markdown", { ...options, signal: AbortSignal.timeout(TIMEOUT_MILLISECONDS) });
  return response.json();
}

/** Closes the reasoning of the running reply that has this id. */
export function endReasoning(id) {
  return request("v1/chat/completions/control", { method: "POST", body: JSON.stringify({ id, action: "reasoning_end" }) });
}

/** Yields the chunks of a chat completion. Aborting `signal` closes the connection, which cancels the reply. */
export async function* streamChat(fields, signal) {
  const body = JSON.stringify({ ...fields, stream: true, stream_options: { include_usage: true } });
  const response = await request("v1/chat/completions", { method: "POST", body, signal });
  for await (const line of linesOf(response)) {
    if (!line.startsWith("data: ")) continue;
    const data = line.slice("data: ".length);
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new Error(explain(chunk.error));
    yield chunk;
  }
  throw new Error(CUT_OFF);
}

async function request(path, options) {
  const headers = new Headers({ "Content-Type": "application/json" });
  try {
    if (key) headers.set("Authorization", `Bearer ${key}`);
  } catch {
    throw new KeyError(WRONG_KEY); // it has characters that no header can hold, such as Hangul
  }
  const response = await fetch(path, { ...options, headers, cache: "no-store" }).catch(() => {
    throw new ConnectionError(UNREACHABLE);
  });
  if (response.ok) return response;
  if (response.status === 401) throw new KeyError(WRONG_KEY);
  const answer = await response.json().catch(() => null); // a proxy's error is not JSON
  throw new Error(explain(answer?.error ?? { message: `status ${response.status}` }));
}

function explain(error) {
  if (error.code === "context_length_exceeded") {
    return "This does not fit in the context. Shorten the message, or start a new chat.";
  }
  return `The server could not answer: ${error.message}`;
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => {
      throw new Error(CUT_OFF);
    });
    if (done) return;
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    yield* lines;
  }
}
