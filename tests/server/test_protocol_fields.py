"""The fields of the Responses and Messages APIs: one that would change a reply is used, or refused by name."""

import pytest

from tests.support.replies import json_call
from tests.support.scripted import REASONING
from tools.demo.conversations import user

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
FAILED, UNFINISHED = "[the tool call failed]\n", "[the tool call did not finish]\n"
TEXT_BLOCKS = [{"type": "text", "text": "walrus"}]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"is_error": True, "content": "walrus"}, FAILED + "walrus"),
        ({"is_error": True, "content": TEXT_BLOCKS}, FAILED + "walrus"),
        ({"is_error": True}, FAILED),
        ({"status": "failed", "content": "walrus"}, FAILED + "walrus"),
        ({"status": "running", "content": "walrus"}, "[the tool call is still running]\nwalrus"),
        ({"is_error": False, "content": "walrus"}, "walrus"),
    ],
)
def test_the_model_is_told_how_a_tool_use_ended(scripted, fields, expected):
    scripted.message(messages=[user("a"), user([{"type": "tool_result", "tool_use_id": "1"} | fields])])
    assert f"<tool_result>{expected}".strip() in scripted.prompt


@pytest.mark.parametrize(
    ("kind", "status", "output", "expected"),
    [
        ("apply_patch_call", "failed", "walrus", FAILED + "walrus"),
        ("function_call", "incomplete", [{"type": "input_text", "text": "walrus"}], UNFINISHED + "walrus"),
        ("shell_call", "incomplete", [{"stdout": "a"}], UNFINISHED + '[{"stdout": "a"}]'),
        ("function_call", "completed", "walrus", "walrus"),
    ],
)
def test_the_model_is_told_how_a_call_ended(scripted, kind, status, output, expected):
    scripted.respond(input=[user("a"), {"type": f"{kind}_output", "status": status, "output": output}])
    assert f"<tool_result>{expected}" in scripted.prompt


@pytest.mark.parametrize("stream", [False, True])
def test_max_tokens_0_only_fills_the_prefix_cache(scripted, stream):
    system = f"{stream} " + "Answer in Korean. " * 50
    warm = scripted.message(stream, system=system, messages=[user("warm up")], max_tokens=0)
    assert (warm.content, warm.stop_reason, warm.usage.output_tokens) == ([], "max_tokens", 0)
    usage = scripted.message(system=system, messages=[user("Which bird?")]).usage
    assert (
        usage.cache_read_input_tokens >= len(scripted.llm.tokenizer.encode(system)) > warm.usage.cache_read_input_tokens
    )


def test_prewarm_only_fills_the_prefix_cache(scripted):
    warm = scripted.respond(input="Count the herons. " * 20, prompt_cache_options={"prewarm": True})
    assert (warm.output, warm.status, warm.usage.output_tokens) == ([], "completed", 0)
    usage = scripted.respond(input="Count the herons. " * 20).usage
    assert usage.input_tokens_details.cached_tokens >= usage.input_tokens - 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("display", "shown"), [("omitted", ""), ("summarized", REASONING)])
def test_reasoning_returns_to_the_model_whether_or_not_it_is_shown(scripted, stream, display, shown):
    fields = {"thinking": {"type": "adaptive", "display": display}, "tools": [{"name": "f", "input_schema": {}}]}
    scripted.reply = json_call("f", {})
    thinking, call = scripted.message(stream, messages=[user("a")], **fields).content
    assert thinking.thinking.strip() == shown
    result = user([{"type": "tool_result", "tool_use_id": call.id, "content": "7"}])
    scripted.message(messages=[user("a"), {"role": "assistant", "content": [thinking, call]}, result], **fields)
    assert REASONING in scripted.prompt


def test_system_turns_clear_and_set_the_effort(scripted):
    def passing(text):
        return {"role": "system", "content": text, "clear_at": "next_user_message"}

    effort = {"role": "system", "output_config": {"effort": "low"}}
    messages = [user("a"), passing("walrus"), effort, user("b"), passing("heron")]
    scripted.message(messages=messages, output_config={"effort": "medium"})
    assert "heron" in scripted.prompt and "walrus" not in scripted.prompt
    assert scripted.options["thinking_budget"] == 2048


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        (RESPONSES, {"conversation": "conv_1"}, "conversation"),
        (RESPONSES, {"prompt": {"id": "a"}}, "prompt"),
        (RESPONSES, {"background": True}, "background"),
        (RESPONSES, {"context_management": [{"type": "compaction"}]}, "context_management"),
        (RESPONSES, {"moderation": {"model": "a"}}, "moderation"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "logprobs"),
        (RESPONSES, {"reasoning": {"mode": "pro"}}, "reasoning.mode"),
        (RESPONSES, {"reasoning": {"experimental": {"persistent": {}}}}, "reasoning.experimental"),
        (RESPONSES, {"tools": [{"type": "shell"}], "max_tool_calls": 1}, "max_tool_calls"),
        (RESPONSES, {"tool_choice": {"type": "file_search"}}, "file_search"),
        (RESPONSES, {"input": [{"type": "configuration_update"}, user("a")]}, "configuration_update"),
        (RESPONSES, {"input": [{"role": "user", "text": "a"}]}, 'input[0] has "text"'),
        (RESPONSES, {"input": [{"role": "system"}]}, 'input[0] has no "content"'),
        (MESSAGES, {"messages": [user([{"type": "text", "content": "a"}])]}, 'has no "text"'),
        (MESSAGES, {"compaction": {"type": "summarize"}}, "compaction"),
        (MESSAGES, {"container": "a"}, "container"),
        (MESSAGES, {"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        (MESSAGES, {"thread": {"type": "create"}}, "thread"),
        (MESSAGES, {"resumption": {"type": "enabled"}}, "resumption"),
        (MESSAGES, {"output_config": {"task_budget": {"total": 1}}}, "task_budget"),
        (MESSAGES, {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}}, "clear_tool_uses"),
        (MESSAGES, {"messages": [{"role": "system", "content": [{"type": "tool_removal"}]}]}, "tool_removal"),
        (MESSAGES, {"messages": [user([{"type": "thinking", "signature": "omitted:?"}])]}, "signature"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_implemented_is_refused_by_name(scripted, path, fields, name):
    body = {"input": "a"} if path == RESPONSES else {"messages": [user("a")]}
    assert name in scripted.refusal(path, body | fields)
