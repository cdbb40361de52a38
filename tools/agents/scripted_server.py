"""`exaone-mlx serve`, with replies from a script: python -m tools.agents.scripted_server FLAGS

The file $AGENT_SCRIPT holds the script. Each reply is forced by a grammar that allows only its tokens, so prefill,
decoding, parsing and prefix reuse are all real. Each prompt is appended to the file $AGENT_RECORD.
"""

import json
import os
import sys
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from exaone_mlx.chat.prompter import Prepared, Prompt
from exaone_mlx.cli.main import main
from exaone_mlx.errors import ContextError
from exaone_mlx.llm import LLM
from exaone_mlx.runtime.events import Job
from exaone_mlx.server import service

REASONING = "The next step is clear.\n</think>\n\n"


@dataclass(frozen=True)
class Step:
    name: str
    reply: str
    silence: float = 0  # seconds for which the engine stalls first


@dataclass(frozen=True)
class Turn:
    """What the server was asked."""

    step: str  # a step's name, "overflow", "compaction" or "title"
    prompt: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0


def record(turn: Turn) -> None:
    with open(os.environ["AGENT_RECORD"], "a") as file:
        print(json.dumps(asdict(turn)), file=file)


def install(script: dict[str, Any]) -> None:
    steps = (Step(**step) for step in script["steps"])
    prepare, start = LLM.prepare, Job.__init__

    def prepare_and_record(llm: LLM, prompt: Prompt, **options: Any) -> Prepared:
        try:
            return prepare(llm, prompt, **options)
        except ContextError:
            record(Turn("overflow"))
            raise

    def start_scripted(job: Job, llm: LLM, prepared: Prepared, deliver: Any) -> None:
        request = prepared.request
        prompt = llm.tokenizer.decode(request.prompt)
        since_last_reply = prompt.split("<|assistant|>")[-2]
        if "compaction_request" in script and script["compaction_request"] in since_last_reply:
            step = Step("compaction", f"<summary>{script['summary']}</summary>")  # Claude Code insists on the tags
        elif script.get("title_request") and script["title_request"] in since_last_reply:
            step = Step("title", "A greeting")
        else:
            step = next(steps, Step("unscripted", "I have nothing to add."))
        thinking = prompt.endswith("<think>\n")
        tokens = llm.tokenizer.encode(REASONING + step.reply if thinking else step.reply)
        grammar = "start: " + " ".join(f"<[{token}]>" for token in tokens)
        first = True

        def deliver_and_record(job: Job, update: Any) -> None:
            nonlocal first
            if first and not isinstance(update, Exception):
                first = False
                record(Turn(step.name, prompt, len(request.prompt), update.cached))
                time.sleep(step.silence)  # on the engine's thread, like a slow pass
            deliver(job, update)

        start(job, llm, replace(prepared, request=replace(request, grammar=grammar)), deliver_and_record)

    LLM.prepare, Job.__init__ = prepare_and_record, start_scripted
    if not script.get("keep_alive", True):
        service.KEEP_ALIVE_SECONDS = 3600


if __name__ == "__main__":
    install(json.loads(Path(os.environ["AGENT_SCRIPT"]).read_text()))
    main(["serve", *sys.argv[1:]])
