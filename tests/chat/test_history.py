"""Whatever a client keeps in its history is accepted, continued and counted."""

import json

import pytest

from exaone_mlx import ContextError, InputError
from exaone_mlx.chat.messages import left_out
from exaone_mlx.chat.prompter import MAX_COUNTED_TOKENS, Prompter
from exaone_mlx.checkpoint.hub.download import download
from tests.support.processes import run
from tests.support.replies import GO
from tools.demo.conversations import user
from tools.models.checkpoints import SHORT_CONTEXT

IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def shown(prompter, messages, **options):
    return prompter.tokenizer.decode(prompter.prepare(messages, options).request.prompt)


@pytest.mark.parametrize("role", ["user", "tool"])
@pytest.mark.parametrize("part", [IMAGE, {"type": "tool_reference", "tool_name": "AAAA"}])
def test_an_unreadable_part_becomes_a_line(demo, role, part):
    prompt = shown(demo.prompter, [{"role": role, "content": [{"type": "text", "text": "look"}, part]}])
    assert f"look\n{left_out(part['type'])}" in prompt and "AAAA" not in prompt


def test_a_tools_data_is_not_taken_for_parts(demo):
    listing = [{"type": "file", "name": "a.txt"}, {"type": "directory", "name": "src"}]
    assert json.dumps(listing) in shown(demo.prompter, [{"role": "tool", "content": listing}])


def test_a_lone_surrogate_is_replaced(demo):
    call = {"name": "f", "arguments": '{"s": "\\ud83d"}'}
    messages = [user("done \ud83d"), {"role": "assistant", "tool_calls": [call]}]
    assert shown(demo.prompter, messages, tools=[{"name": "f", "description": "\udc00"}]).count("\ufffd") == 3


@pytest.mark.parametrize("arguments", ['{"path": "no', "[1, 2]"])
def test_arguments_that_are_not_an_object_stay_as_they_were(demo, second_folder, arguments):
    messages = [*GO, {"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]}]
    for prompter in (demo.prompter, Prompter(download(second_folder))):
        assert arguments in shown(prompter, messages)


def test_continuing_an_answer(demo):
    messages = [user("Which one is bigger, 3.9 vs 3.12?"), {"role": "assistant", "content": "3.9 is bigger than"}]
    result = demo.chat(messages, continue_final_message=True, temperature=0)
    assert (result.reasoning, result.text) == ("", " 3.12.")
    flags = ["-p", messages[0]["content"], "--continue-final-message", "3.9 is", "--regex", "a"]
    assert "regex holds for a whole answer" in run("generate.py", *flags).stderr


@pytest.mark.parametrize(
    ("final", "ending", "thinking"),
    [
        ({"reasoning_content": "So"}, "<think>\nSo", True),
        ({"content": "<think>\nSo"}, "<think>\nSo", True),
        ({"reasoning_content": "So", "content": "a "}, "<think>\nSo\n</think>\n\na ", False),
        ({"content": "the tag <think>"}, "<think>\n\n</think>\n\nthe tag <think>", False),
    ],
)
def test_where_a_continued_message_leaves_off(demo, final, ending, thinking):
    prepared = demo.prompter.prepare([*GO, {"role": "assistant", **final}], {"continue_final_message": True})
    assert demo.tokenizer.decode(prepared.request.prompt).endswith(f"<|assistant|>\n{ending}")
    assert prepared.request.prompt.count(demo.tokenizer.control["<think>"]) == 1
    assert prepared.parser().thinking == thinking


def test_only_the_assistants_message_can_be_continued(demo):
    with pytest.raises(InputError, match="assistant's"):
        demo.chat(GO, continue_final_message=True)


def test_a_prompt_beyond_the_context_is_counted_and_refused(tiny_folder):
    prompter = Prompter(download(tiny_folder))
    messages = [user("1" * 5000)]
    count = prompter.count_tokens(messages, {})
    assert count == 4999 + len(prompter.prepare([user("1")], {}).request.prompt)
    with pytest.raises(ContextError) as refusal:
        prompter.prepare(messages, {})
    assert (refusal.value.prompt_tokens, refusal.value.context_length) == (count, 4096)
    assert "memory" not in str(refusal.value)
    prompter.context = 1000
    with pytest.raises(ContextError, match="holds 1000.*4096.*memory.*--kv-bits 8"):
        prompter.prepare(messages, {})
    assert prompter.count_tokens("1" * 600_000, {}) == 600_000
    with pytest.raises(ContextError, match="over"):
        prompter.count_tokens("1" * 2 * MAX_COUNTED_TOKENS, {})


@pytest.mark.parametrize("messages", [[user("a")] * 500_000, [user("<" * 10**7)]], ids=["many", "long"])
def test_a_huge_conversation_is_refused_before_it_is_rendered(demo, monkeypatch, messages):
    monkeypatch.setattr(demo.prompter.template, "render", None)
    with pytest.raises(ContextError, match="over"):
        demo.chat(messages)


def test_a_result_tells_the_context_from_max_tokens(short):
    prompt = [100] * (SHORT_CONTEXT - 6)
    by_context, by_limit = (short.generate(prompt, max_tokens=limit, ignore_eos=True) for limit in (7, 6))
    assert (by_context.finish_reason, by_context.context_full) == ("length", True)
    assert (by_limit.finish_reason, by_limit.context_full) == ("length", False)


def test_a_mistyped_option_gets_a_hint(demo):
    with pytest.raises(InputError, match="temp; did you mean temperature"):
        demo.chat(GO, temp=0)
