"""`item_reference` and `previous_response_id`: the model sees what they name, or the request is refused."""

import tracemalloc

import pytest

from exaone_mlx.server import responses_history
from tests.support.replies import json_call
from tests.support.scripted import REASONING
from tools.demo.conversations import user

RESPONSES = "/v1/responses"
TOOLS = [{"type": "function", "name": "f", "parameters": {"type": "object"}, "strict": False}]
QUICK = {"reasoning": {"effort": "none"}}


@pytest.mark.parametrize("stream", [False, True])
def test_every_way_to_name_a_reply_gives_the_same_prompt(scripted, stream):
    scripted.reply = "A heron.\n" + json_call("f", {"a": 1})
    first = scripted.respond(stream, input="Which bird?", tools=TOOLS, instructions="Not inherited.")
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call"]
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "7"}

    scripted.reply = "Yes."
    scripted.respond(input=[user("Which bird?"), *(item.to_dict() for item in first.output), result], tools=TOOLS)
    whole = scripted.prompt
    assert REASONING in whole and "A heron." in whole
    for spelling in ({"type": "item_reference"}, {"type": None}, {}):
        references = [spelling | {"id": item.id} for item in first.output]
        scripted.respond(input=[user("Which bird?"), *references, result], tools=TOOLS, store=False)
        assert scripted.prompt == whole
    second = scripted.respond(previous_response_id=first.id, input=[result], tools=TOOLS)
    assert scripted.prompt == whole and second.previous_response_id == first.id


def test_a_chain_can_branch(scripted):
    root = scripted.respond(input="walrus", **QUICK)
    branches = {word: scripted.respond(previous_response_id=root.id, input=word, **QUICK) for word in ("otter", "lynx")}
    for word, branch in branches.items():
        scripted.respond(previous_response_id=branch.id, input="ibis", **QUICK)
        assert [seen for seen in ("walrus", "otter", "lynx") if seen in scripted.prompt] == ["walrus", word]
        assert scripted.prompt.count("Yes.") == 2


def test_an_id_that_is_not_kept_is_refused_by_name(scripted):
    unstored, stored = (scripted.respond(input="a", store=store, **QUICK) for store in (False, True))
    for id in ("resp_1", unstored.id, stored.output[0].id):
        assert f"previous_response_id {id}" in scripted.refusal(RESPONSES, {"input": "a", "previous_response_id": id})
    for id in ("msg_1", unstored.output[0].id, stored.id):
        body = {"input": [{"type": "item_reference", "id": id}, user("a")], "stream": True}
        assert f"item_reference {id}" in scripted.refusal(RESPONSES, body)


def test_an_evicted_conversation_is_refused_and_one_in_use_stays(scripted, monkeypatch):
    monkeypatch.setattr(responses_history, "STORE_BYTES", 8000)
    idle, in_use = (scripted.respond(input=word, **QUICK) for word in ("otter", "walrus"))
    for i in range(6):
        scripted.respond(input=str(i), **QUICK)
        scripted.respond(previous_response_id=in_use.id, input="a", store=False, **QUICK)
        assert "walrus" in scripted.prompt
    assert "not found" in scripted.refusal(RESPONSES, {"input": "a", "previous_response_id": idle.id})


@pytest.mark.parametrize("resends", [False, True])
def test_a_conversation_is_kept_once(scripted, monkeypatch, resends):
    """There is room for the turns once, and a third of what a copy of each request would need."""
    turns, text = 12, "walrus " * 100
    monkeypatch.setattr(responses_history, "STORE_BYTES", turns * (len(text) + 2500))
    responses, history = [], []
    for i in range(turns):
        history.append(user(f"{i} {text}"))
        chained = {"input": history[-1:], "previous_response_id": responses[-1].id if responses else None}
        responses.append(scripted.respond(**{"input": history} if resends else chained, **QUICK))
        history.append({"type": "item_reference", "id": responses[-1].output[0].id})
    for i, response in enumerate(responses):
        scripted.respond(previous_response_id=response.id, input="a", store=False, **QUICK)
        assert scripted.prompt.count(text.strip()) == i + 1


@pytest.mark.parametrize("size", [1, 10_000])
def test_the_store_holds_no_more_than_its_bytes(monkeypatch, size):
    monkeypatch.setattr(responses_history, "STORE_BYTES", 2**20)
    store = responses_history.Store()
    tracemalloc.start()
    for i in range(4000):
        store.keep(f"previous_response_id {i:029}", None, [user(f"{i}" + "한" * size)])
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 2**19 < held < 2**20


def test_references_cannot_make_an_input_larger_than_a_body(scripted, monkeypatch):
    reference = {"type": "item_reference", "id": scripted.respond(input="a", **QUICK).output[0].id}
    monkeypatch.setattr(responses_history, "MAX_BODY_BYTES", 1000)
    assert "stored input is larger" in scripted.refusal(RESPONSES, {"input": [reference] * 100})
