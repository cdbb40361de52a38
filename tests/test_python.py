"""The Python API as programs use it: from an event loop, with pydantic, and with mistakes."""

import asyncio
import json
import re
import threading
import time
from collections.abc import Callable
from typing import Literal

import pydantic
import pytest

from exaone_mlx import ContextError, Done, InputError, Text, load
from exaone_mlx.engine.scheduler import Scheduler
from exaone_mlx.server.fields import common_options
from tests.support.processes import run
from tools.demo.conversations import user
from tools.models.checkpoints import tokens
from tools.rigs.servers import ROOT

GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
ENDLESS = {"max_tokens": 4000, "ignore_eos": True}


def test_async_calls_give_what_the_others_give(tiny):
    async def main():
        streamed = [event async for event in tiny.stream("a b", **GREEDY)]
        return streamed, *await asyncio.gather(tiny.agenerate("a b", **GREEDY), tiny.achat([user("a")], **GREEDY))

    streamed, generated, answered = asyncio.run(main())
    assert generated.tokens == streamed[-1].result.tokens == tiny.generate("a b", **GREEDY).tokens
    assert "".join(event.text for event in streamed if isinstance(event, Text)) == generated.text
    assert answered.tokens == tiny.chat([user("a")], **GREEDY).tokens


@pytest.mark.parametrize("where", ["call", "wait", "body"])
def test_cancelling_the_task_stops_the_reply(tiny, monkeypatch, where):
    reasons, kept, submit = [], [], tiny.worker.submit

    def spied(request, listener):
        return submit(request, lambda update: (reasons.append(update.finish_reason), listener(update)))

    async def use():
        if where == "call":
            await tiny.agenerate("a", **ENDLESS)
        kept.append(tiny.stream("a", **ENDLESS))
        async for _ in kept[0]:
            if where == "body":
                await asyncio.Event().wait()

    async def main():
        task = asyncio.create_task(use())
        while len(reasons) < 3:
            await asyncio.sleep(0.001)
        task.cancel()
        await asyncio.wait([task])
        await asyncio.to_thread(tiny.wait_until_idle)
        assert task.cancelled() and reasons[-1] == "cancelled"

    monkeypatch.setattr(tiny.worker, "submit", spied)
    asyncio.run(main())


def test_the_loop_runs_on_while_a_prompt_is_prepared(tiny, monkeypatch):
    loop_ran, prepare = threading.Event(), tiny.prompter.prepare

    def slow(*arguments):
        assert loop_ran.wait(30)
        return prepare(*arguments)

    async def main():
        messages = [user("a")]
        kept, cancelled = tiny.stream(messages, **GREEDY), tiny.stream("a", **ENDLESS)
        messages[0]["content"] = "too late"
        cancelled.cancel()
        loop_ran.set()
        return [event async for event in kept][-1].result, [event async for event in cancelled][-1].result

    monkeypatch.setattr(tiny.prompter, "prepare", slow)
    kept, cancelled = asyncio.run(main())
    assert kept.tokens == tiny.chat([user("a")], **GREEDY).tokens and cancelled.finish_reason == "cancelled"


def test_plain_calls_and_errors_within_a_loop_as_in_a_notebook(tiny):
    async def main():
        assert isinstance(list(tiny.stream("a", **GREEDY))[-1], Done)
        with pytest.raises(ContextError):
            await tiny.agenerate(tokens(5000))
        with pytest.raises(InputError, match="did you mean temperature"):
            await tiny.achat([user("a")], temp=0)

    asyncio.run(main())


class Step(pydantic.BaseModel):
    direction: Literal["up", "down"]


class Route(pydantic.BaseModel):
    steps: list[Step] = pydantic.Field(min_length=1, max_length=2)


def test_a_pydantic_model_as_the_schema(tiny):
    def ask(schema, **options):
        return tiny.chat([user("Go")], json_schema=schema, thinking=False, seed=0, **{"max_tokens": 99} | options)

    result = ask(Route)
    assert isinstance(result.parsed, Route) and isinstance(result.parsed.steps[0], Step)
    assert result.parsed.model_dump() == json.loads(result.text)
    assert ask({"const": [1, "a"]}).parsed == [1, "a"]
    assert ask(Route, max_tokens=2).parsed is None and tiny.generate("a", max_tokens=1).parsed is None
    assert json.loads(json.dumps(result.as_dict()))["text"] == result.text
    with pytest.raises(InputError, match="the class of a pydantic model"):
        ask(result.parsed)
    with pytest.raises(InputError, match="Odd has no JSON schema"):
        ask(pydantic.create_model("Odd", call=(Callable, ...)))


def test_errors_say_which_prompt_or_name_is_wrong(tiny):
    with pytest.raises(ContextError, match=r"^prompts\[2\]: the prompt has 5000") as caught:
        tiny.generate_batch(["a", "b", tokens(5000)])
    assert caught.value.prompt_tokens == 5000
    with pytest.raises(InputError, match="^top_p"):
        tiny.generate_batch(["a"], top_p=2)
    with pytest.raises(InputError, match="did you mean kv_bits"):
        load(kv_bit=8)


def test_empty_formats_in_a_request_are_not_dropped(tiny):
    with pytest.raises(InputError, match="at least one string"):
        tiny.generate("a", **common_options({"choice": []}, chat=False))
    with pytest.raises(InputError, match="regex must be a string that is not empty"):
        tiny.generate("a", **common_options({"guided_regex": ""}, chat=False))


def test_the_converter_is_imported_at_its_first_use():
    program = """
import sys, exaone_mlx
print(any(name.startswith(("exaone_mlx.quantize", "pydantic")) for name in sys.modules))
from exaone_mlx import add_mtp, convert
print(convert.__name__)"""
    assert run("-c", program).stdout == "False\nconvert\n"


def test_the_manuals_examples(capsys):
    _, *examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    for example in examples:
        exec(compile(example, "python.md", "exec", dont_inherit=True), {"__name__": "__main__"})
    answer = re.escape("3.9 is bigger than 3.12.")
    assert re.fullmatch(rf"{answer}\n{answer}[\d.e+]+ -[\d.]+\nbigger='3\.\d+'\n", capsys.readouterr().out)


def test_a_replys_times_are_the_engines_however_late_it_is_read(demo):
    before = time.perf_counter()
    stream = demo.stream([{"role": "user", "content": "Which one is bigger, 3.9 vs 3.12?"}], temperature=0)
    demo.wait_until_idle()
    engine_seconds = time.perf_counter() - before
    time.sleep(0.05)
    (result,) = stream.results()
    assert 0 < result.stats.time_to_first_token < result.stats.total_time <= engine_seconds


def test_a_long_line_of_callers_costs_each_no_more_than_a_short_one(tiny, monkeypatch):
    looked_at, first_ready = [], Scheduler._first_ready
    monkeypatch.setattr(Scheduler, "_first_ready", lambda *args: looked_at.append(1) or first_ready(*args))

    async def call(count):
        await asyncio.gather(*(tiny.agenerate([1, 2], max_tokens=1) for _ in range(count)))

    asyncio.run(call(400))
    assert 400 <= len(looked_at) < 400 * 4
