// Settings for other clients, filled in for this server. They name the variable that holds the key, never the key.

import { getAgents } from "./api.js";
import { copyButton } from "./clipboard.js";
import { byId, element } from "./dom.js";

const KEY_VARIABLE = "EXAONE_MLX_API_KEY";

const quoted = JSON.stringify; // a JSON string is also one in Python
let shownFor = null;

export async function showClients(status) {
  if (!status.context_length) return; // the model's first load decides it
  const server = {
    address: new URL(".", location.href).href.replace(/\/$/, ""),
    model: status.model,
    context: status.context_length,
    needsKey: status.needs_key,
  };
  if (shownFor === JSON.stringify(server)) return;
  shownFor = JSON.stringify(server);
  const agents = await getAgents(server.address).catch(() => null); // the same that `launch` gives them
  if (!agents) {
    shownFor = null; // the next status tries again
    return;
  }
  const sdks = [
    { name: "OpenAI SDK", place: "python", text: openaiSdk(server) },
    { name: "Anthropic SDK", place: "python", text: anthropicSdk(server) },
  ];
  byId("key-note").hidden = !server.needsKey;
  byId("clients").replaceChildren(...[...agents, ...sdks].map(fold));
}

function fold({ name, place, text }) {
  const caption = element("figcaption", {}, element("span", {}, place), copyButton(() => text));
  const figure = element("figure", { className: "code" }, caption, element("pre", {}, text));
  return element("details", {}, element("summary", {}, name), figure);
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
