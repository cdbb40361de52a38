"""Whatever a message says reaches the model, or the message is refused by the key that holds it."""

import json

import pytest

from exaone_mlx import InputError
from exaone_mlx.cli.chat import saved

ASK = {"role": "user", "content": "Well?"}
CALL = {"name": "f", "arguments": {"a": "hello"}}


def prompt_of(llm, message):
    """After the last user message, since the template drops the reasoning before it."""
    return llm.tokenizer.decode(llm.prepare([ASK, message]).request.prompt)


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
def test_text_under_a_key_that_is_not_read_is_refused(demo, role):
    for key, message in (
        ("text", {"text": "hello"}),
        ("Content", {"Content": "hello"}),
        ("contnet", {"contnet": "hello", "content": None}),
        ("parts", {"content": "", "parts": [{"text": "hello"}]}),
        ("output", {"content": [], "output": 0}),
    ):
        with pytest.raises(InputError, match=rf'messages\[1\] has "{key}".*"content"'):
            demo.chat([ASK, {"role": role} | message])


def test_so_is_a_part_or_a_call_with_such_a_key(demo):
    for key, message in (
        ("content", {"content": [{"type": "text", "content": "hello"}]}),
        ("value", {"content": [{"type": "markdown", "value": "hello"}]}),
        ("text", {"text": "hello", "tool_calls": [CALL]}),
        ("args", {"tool_calls": [{"name": "f", "args": {"a": "hello"}}]}),
    ):
        with pytest.raises(InputError, match=rf'messages\[1\].* has "{key}"'):
            demo.chat([ASK, {"role": "assistant"} | message])
    with pytest.raises(InputError, match='no "content"'):
        demo.chat([{"role": "user"}])
    with pytest.raises(InputError, match=r"messages\[0\].tools"):
        demo.chat([{"role": "system", "content": "a", "tools": [{"name": "f"}]}, ASK])


def test_the_spellings_of_other_servers_are_read(demo):
    for message, ours in (
        ({"refusal": "hello"}, {"content": "hello"}),
        ({"content": [{"type": "markdown", "text": "hello"}]}, {"content": "hello"}),
        ({"thinking": "hello"}, {"reasoning_content": "hello"}),
        ({"content": [{"type": "thinking", "thinking": "hello"}, "a"]}, {"reasoning": "hello", "content": "a"}),
        ({"content": [{"type": "reasoning", "text": "hello"}]}, {"reasoning": "hello"}),
        ({"function_call": CALL}, {"tool_calls": [CALL]}),
    ):
        prompt = prompt_of(demo, {"role": "assistant"} | message)
        assert "hello" in prompt and prompt == prompt_of(demo, {"role": "assistant"} | ours)


def test_the_model_is_told_of_images_beside_the_content(demo):
    assert "look\n[image left out" in prompt_of(demo, {"role": "user", "content": "look", "images": ["AAAA"]})


def test_a_clients_own_notes_pass(demo):
    notes = {"id": "1", "created_at": "today", "provider_specific_fields": {"a": 1}}
    for message in (
        {"role": "user", "content": "hello", "parts": [{"type": "text", "text": "hello"}]},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "assistant", "content": ""},
        {"role": "tool", "content": ""},
    ):
        assert prompt_of(demo, message | notes) == prompt_of(demo, message)


def test_loading_a_chat_names_the_key(tmp_path):
    path = tmp_path / "chat.json"
    path.write_text(json.dumps([{"role": "user", "text": "hello"}]))
    with pytest.raises(InputError, match=r'chat.json: messages\[0\] has "text"'):
        saved.load(path)
