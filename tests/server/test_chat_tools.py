"""Custom tools and `allowed_tools` on chat completions, and counting a prompt's tokens, with OpenAI's client."""

import openai
import pytest

from tests.support.questions import DICE, ROLL
from tools.demo.conversations import user
from tools.rigs.servers import serving

GRAMMAR = {"syntax": "regex", "definition": "[0-9]+"}
CUSTOM = {"type": "custom", "custom": {"name": "roll_dice", "format": {"type": "grammar", "grammar": GRAMMAR}}}
OTHER = {"type": "function", "function": {"name": "other", "parameters": {"type": "object", "properties": {}}}}


@pytest.fixture(scope="module")
def client():
    with serving("--temp", 0, "--no-think", "--max-tokens", 60) as server:
        yield openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def ask(client, *history, **fields):
    return client.chat.completions.create(model="m", messages=[user(ROLL), *history], **fields)


def allowed(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}


def called(response):
    return {call.function.name for call in response.choices[0].message.tool_calls or []}


def test_a_custom_tool_is_called_as_one_and_taken_back(client):
    message = ask(client, tools=[CUSTOM]).choices[0].message
    call = message.tool_calls[0]
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "roll_dice", "20")
    deltas = [chunk.choices[0].delta.to_dict() for chunk in ask(client, tools=[CUSTOM], stream=True)]
    assert next(delta for delta in deltas if "tool_calls" in delta)["tool_calls"][0]["custom"] == call.custom.to_dict()

    # The Responses API shows the model the same conversation.
    history = [{"role": "assistant", "tool_calls": [call.to_dict()]}, {"role": "tool", "content": "7"}]
    items = [
        user(ROLL),
        {"type": "custom_tool_call", "call_id": "1", "name": "roll_dice", "input": "20"},
        {"type": "custom_tool_call_output", "call_id": "1", "output": "7"},
    ]
    tool = {"type": "custom", "name": "roll_dice", "format": {"type": "grammar", **GRAMMAR}}
    count = client.responses.input_tokens.count(model="m", input=items, tools=[tool])
    assert count.object == "response.input_tokens"
    assert count.input_tokens == ask(client, *history, tools=[CUSTOM], max_tokens=1).usage.prompt_tokens


def test_a_custom_tool_can_be_chosen(client):
    choice = {"type": "custom", "custom": {"name": "roll_dice"}}
    message = ask(client, tools=[OTHER, CUSTOM], tool_choice=choice).choices[0].message
    assert message.tool_calls[0].custom.name == "roll_dice"


def test_only_allowed_tools_are_called(client):
    tools = [DICE, OTHER]
    assert called(ask(client, tools=tools, tool_choice=allowed("auto", DICE))) == {"roll_dice"}
    assert called(ask(client, tools=tools, tool_choice=allowed("required", OTHER))) == {"other"}
    assert called(ask(client, tools=tools, tool_choice=allowed("auto", OTHER))) <= {"other"}
    assert not called(ask(client, tools=tools, tool_choice=allowed("auto")))
    usage = ask(client, tools=tools, tool_choice=allowed("auto", OTHER), max_tokens=1).usage
    assert usage.prompt_tokens == ask(client, tools=tools, max_tokens=1).usage.prompt_tokens
    for choice in (allowed("auto", OTHER), allowed("sometimes", DICE), allowed("required")):
        with pytest.raises(openai.BadRequestError, match="tool_choice"):
            ask(client, tools=[DICE], tool_choice=choice)


def test_minus_one_lifts_the_servers_default_limit(client):
    fields = {"model": "m", "prompt": "1" * 10, "extra_body": {"regex": "(1 ){80}"}}
    assert client.completions.create(**fields).choices[0].finish_reason == "length"
    assert client.completions.create(**fields, max_tokens=-1).choices[0].text == "1 " * 80
