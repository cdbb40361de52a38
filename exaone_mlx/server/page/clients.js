// Settings for other clients, filled in for this server. They name the variable that holds the key, never the key.

import { copyButton } from "./clipboard.js";
import { byId, element } from "./dom.js";

const KEY_VARIABLE = "EXAONE_MLX_API_KEY";
const CLIENTS = [
  { name: "Codex", place: "~/.codex/config.toml", settings: codex },
  { name: "Claude Code", place: "shell", settings: claudeCode },
  { name: "OpenAI SDK", place: "python", settings: openaiSdk },
  { name: "Anthropic SDK", place: "python", settings: anthropicSdk },
];

const quoted = JSON.stringify; // a JSON string is also one in TOML and in Python
let shownFor = null;

export function showClients(status) {
  if (!status.context_length) return; // the model's first load decides it
  const server = {
    address: new URL(".", location.href).href.replace(/\/$/, ""),
    model: status.model,
    context: status.context_length,
    needsKey: status.needs_key,
  };
  if (shownFor === JSON.stringify(server)) return;
  shownFor = JSON.stringify(server);
  byId("key-note").hidden = !server.needsKey;
  byId("clients").replaceChildren(...CLIENTS.map((client) => fold(client, client.settings(server))));
}

function fold({ name, place }, text) {
  const caption = element("figcaption", {}, element("span", {}, place), copyButton(() => text));
  const figure = element("figure", { className: "code" }, caption, element("pre", {}, text));
  return element("details", {}, element("summary", {}, name), figure);
}

function codex({ address, model, context, needsKey }) {
  const settings = `model = ${quoted(model)}
model_provider = "exaone"
model_context_window = ${context}
model_auto_compact_token_limit = ${Math.floor((2 * context) / 3)}

[model_providers.exaone]
name = "exaone-mlx"
base_url = "${address}/v1"
wire_api = "responses"`;
  return needsKey ? `${settings}\nenv_key = "${KEY_VARIABLE}"` : settings;
}

function claudeCode({ address, model, context, needsKey }) {
  return [
    `ANTHROPIC_BASE_URL=${shellWord(address)}`,
    `ANTHROPIC_AUTH_TOKEN=${needsKey ? `"$${KEY_VARIABLE}"` : "none"}`,
    `ANTHROPIC_MODEL=${shellWord(model)}`,
    `CLAUDE_CODE_MAX_CONTEXT_TOKENS=${context}`,
    `CLAUDE_CODE_MAX_OUTPUT_TOKENS=${Math.min(8192, Math.floor(context / 4))}`,
    "claude",
  ].join(" \\\n");
}

function openaiSdk({ address, model, needsKey }) {
  return `${pythonClient("openai", "OpenAI", `${address}/v1`, needsKey)}
reply = client.chat.completions.create(
    model=${quoted(model)},
    messages=[{"role": "user", "content": "Which one is bigger, 3.9 vs 3.12?"}],
)
print(reply.choices[0].message.content)`;
}

function anthropicSdk({ address, model, needsKey }) {
  return `${pythonClient("anthropic", "Anthropic", address, needsKey)}
reply = client.messages.create(
    model=${quoted(model)},
    messages=[{"role": "user", "content": "Which one is bigger, 3.9 vs 3.12?"}],
    max_tokens=1000,
)
print(reply.content[0].text)`;
}

function pythonClient(module, className, address, needsKey) {
  const client = `from ${module} import ${className}

client = ${className}(
    base_url="${address}",
    api_key=${needsKey ? `os.environ["${KEY_VARIABLE}"]` : '"none"'},
)`;
  return needsKey ? `import os\n${client}` : client;
}

function shellWord(text) {
  return /^[\w./:-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`;
}
