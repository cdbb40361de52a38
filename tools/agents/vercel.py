"""Three turns through the Vercel AI SDK, which by default sends each earlier reply as an `item_reference`."""

import subprocess
from pathlib import Path

from .clients import RUN_SECONDS, call
from .scripted_server import Step, Turn

PACKAGES = ["ai@6.0.347", "@ai-sdk/openai@3.0.141"]
# Nothing but the server's address is set. The second turn is streamed, and the model calls the SDK's shell tool.
PROGRAM = """
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText } from "ai";

const openai = createOpenAI({ baseURL: process.argv[1] + "/v1", apiKey: "none" });
const outcome = { type: "exit", exitCode: 0 };
const execute = ({ action }) => ({ output: action.commands.map((c) => ({ stdout: `ran ${c}`, stderr: "", outcome })) });
const options = { model: openai("k-exaone"), tools: { shell: openai.tools.shell({ execute }) } };
const messages = [];
for (const [question, ask] of [["First?", generateText], ["Second?", streamText], ["Third?", generateText]]) {
  messages.push({ role: "user", content: question });
  const result = await ask({ ...options, messages, stopWhen: stepCountIs(2) });
  console.log(await result.text);
  const steps = await result.steps;
  messages.push(...steps.at(-1).response.messages);
  console.log(JSON.stringify(steps.at(-1).request.body.input));
}
"""
REPLIES = ["The first word is walrus.", "The second word is heron.", "The third word is otter."]
STEPS = [
    Step("the first turn", REPLIES[0]),
    Step("a shell call, streamed", call("shell", commands=["cat word"])),
    Step("the second turn, streamed", REPLIES[1]),
    Step("the third turn", REPLIES[2]),
]


def converse(packages: Path, url: str, environment: dict[str, str]) -> subprocess.CompletedProcess[str]:
    command = ["node", "--input-type=module", "--eval", PROGRAM, url]
    return subprocess.run(command, cwd=packages, env=environment, capture_output=True, text=True, timeout=RUN_SECONDS)


def checks(turns: list[Turn], output: str) -> dict[str, bool]:
    history = turns[-1].prompt if turns else ""
    return {
        "asked for each step once": [turn.step for turn in turns] == [step.name for step in STEPS],
        "got each reply": all(reply in output.splitlines() for reply in REPLIES),
        "sent references": '"item_reference"' in output,
        "the model saw its earlier replies": REPLIES[0] in history and REPLIES[1] in history,
        "the model saw its call and the result": '["cat word"]' in history and "ran cat word" in history,
        "nothing was left out": "left out" not in history,
    }
