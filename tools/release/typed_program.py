"""A user's program, for mypy and never run. Each `type: ignore` marks a mistake that mypy must find."""

from pathlib import Path
from typing import assert_type

from pydantic import BaseModel

from exaone_mlx import LLM, Result, Score, convert, load


class Answer(BaseModel):
    bigger: float


async def use(llm: LLM) -> None:
    messages = [{"role": "user", "content": "Which one is bigger, 3.9 vs 3.12?"}]
    assert_type(llm.chat(messages, json_schema=Answer, temperature=0), Result)
    assert_type(await llm.achat(messages, num_draft_tokens="auto"), Result)
    assert_type(llm.score("text", window=512), Score)
    async for event in llm.stream(messages, max_tokens=5):
        if event.type == "text":
            assert_type(event.text, str)
        elif event.type == "done":
            assert_type(event.result, Result)

    llm.chat(messages, temp=0)  # type: ignore[call-arg]
    llm.chat(messages, json_schema=int)  # type: ignore[arg-type]
    await llm.agenerate("text", max_tokens="many")  # type: ignore[arg-type]


def set_up() -> None:
    assert_type(load("folder", kv_bits=8, memory_limit="96GB"), LLM)
    load(kv_bit=8)  # type: ignore[call-arg]
    load(kv_bits="8")  # type: ignore[arg-type]
    assert_type(convert("folder", "out").path, Path)
