"""Whatever a client keeps in its history reaches the model, as text or as a line that says what was left out."""

import pytest

from exaone_mlx.chat.messages import left_out
from exaone_mlx.server.anthropic import MessagesExchange
from exaone_mlx.server.completions import ChatExchange
from exaone_mlx.server.responses import ResponsesExchange

BYTES = "QUJDREVGRw=="
USER = {"role": "user", "content": "Hello"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BYTES}}
PLAIN_TEXT = {"type": "text", "media_type": "text/plain", "data": "walrus"}
TEXT_BLOCKS = [{"type": "text", "text": "walrus"}]
FUNCTION = {"type": "function", "name": "create_event", "parameters": {"type": "object"}}


@pytest.fixture
def shown(demo):
    def prompt_of(protocol, **body):
        exchange = protocol(body, demo)
        prompt = demo.tokenizer.decode(demo.prepare(exchange.prompts[0], **exchange.options).request.prompt)
        assert BYTES not in prompt
        return prompt

    return prompt_of


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        (IMAGE, left_out("image")),
        ({"type": "tool_reference", "tool_name": "Read"}, "The tool Read can be called."),
        ({"type": "text", "text": "done \ud83d"}, "done \ufffd"),
        ({"type": "document", "title": "Notes", "source": PLAIN_TEXT}, "Notes\nwalrus"),
        ({"type": "document", "source": {"type": "content", "content": [*TEXT_BLOCKS, IMAGE]}}, "walrus\n[image"),
        ({"type": "document", "source": {"type": "base64", "data": BYTES}}, left_out("document")),
        ({"type": "search_result", "title": "Seals", "source": "wiki", "content": TEXT_BLOCKS}, "Seals\nwiki\nwalrus"),
        ({"type": "compaction", "content": "So far, walruses."}, "So far, walruses."),
        ({"type": "server_tool_use", "id": "1", "name": "web_search", "input": {}}, left_out("server_tool_use")),
        ({"type": "web_search_tool_result", "tool_use_id": "1", "content": []}, left_out("web_search_tool_result")),
        ({"type": "not_invented_yet"}, left_out("not_invented_yet")),
    ],
    ids=lambda value: value["type"] if isinstance(value, dict) else "",
)
def test_anthropic_blocks(shown, block, expected):
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "Read", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [block]}
    assert f"<tool_result>{expected}" in shown(
        MessagesExchange, messages=[USER, call, {"role": "user", "content": [result]}]
    )
    for role in ("user", "assistant"):
        assert expected in shown(MessagesExchange, messages=[USER, {"role": role, "content": [block]}, USER])


@pytest.mark.parametrize(
    ("item", "expected"),
    [
        ({"role": "user", "content": [{"type": "input_image", "image_url": BYTES}]}, left_out("input_image")),
        ({"role": "assistant", "content": [{"type": "refusal", "refusal": "I cannot."}]}, "I cannot."),
        ({"type": "function_call", "name": "f", "arguments": '{"path": "no'}, '"arguments": {"path": "no'),
        ({"type": "function_call_output", "output": "done \ud83d"}, "<tool_result>done \ufffd"),
        ({"type": "function_call_output", "output": [{"type": "input_image", "image_url": BYTES}]}, "[input_image"),
        ({"type": "tool_search_call", "arguments": {"query": "a"}}, '"tool_search", "arguments": {"query": "a"}'),
        ({"type": "tool_search_output", "call_id": None, "tools": [FUNCTION]}, '<tool_result>{"found": ["create_e'),
        ({"type": "additional_tools", "role": "developer", "tools": [FUNCTION]}, '"function": {"name": "create_event"'),
        ({"type": "local_shell_call", "action": {"command": ["ls"]}}, '"local_shell", "arguments": {"command": ["ls"]'),
        ({"type": "shell_call_output", "output": [{"stdout": "a.txt"}]}, '<tool_result>[{"stdout": "a.txt"}]'),
        ({"type": "apply_patch_call", "operation": {"path": "a"}}, '"apply_patch", "arguments": {"path": "a"}'),
        ({"type": "apply_patch_call_output", "status": "failed"}, "<tool_result>[the tool call failed]"),
        ({"type": "current_time_reminder", "current_time": "2026-01-01T00:00:00Z"}, "2026-01-01T00:00:00Z"),
        ({"type": "computer_call_output", "output": {"image_url": BYTES}}, left_out("computer_screenshot")),
        ({"type": "agent_message", "content": [{"type": "input_text", "text": "walrus"}]}, "<|user|>\nwalrus"),
        ({"type": "image_generation_call", "result": BYTES}, left_out("image_generation_call")),
        ({"type": "web_search_call", "action": {"type": "search"}}, left_out("web_search_call")),
        ({"type": "compaction", "encrypted_content": BYTES}, left_out("compaction")),
        ({"type": "not_invented_yet"}, left_out("not_invented_yet")),
    ],
    ids=lambda value: value.get("type", "message") if isinstance(value, dict) else "",
)
def test_responses_items(shown, item, expected):
    assert expected in shown(ResponsesExchange, input=[USER, item, USER])


def test_chat_messages(shown):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"path": "no'}}
    parts = [{"type": "text", "text": "done \ud83d"}, {"type": "image_url", "image_url": {"url": BYTES}}]
    messages = [USER, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": parts}]
    prompt = shown(ChatExchange, messages=messages)
    assert '{"path": "no' in prompt and f"done \ufffd\n{left_out('image_url')}" in prompt
