"""Prompts are those that LG's templates render."""

import random
import shutil

import pytest

from exaone_mlx.chat.prompter import Prompter
from exaone_mlx.checkpoint.files import DEMO, Folder
from tests.support.real_models import TEMPLATE_2_0, TEMPLATE_236B
from tools.demo.conversations import conversation, user

TOOL = {"type": "function", "function": {"name": "찾기", "parameters": {"type": "object"}}}
CALLS = [{"name": "찾기", "arguments": {"q": "<강>", "near": ["산"]}}, {"name": "찾기", "arguments": {}}]
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    user("Hello"),
    {"role": "assistant", "content": " Hi. ", "reasoning_content": "Earlier."},
    user("Find it."),
    {"role": "assistant", "content": "Wait.", "reasoning_content": " Later. ", "tool_calls": CALLS},
    {"role": "tool", "content": "one"},
    {"role": "tool", "content": "two"},
]
DECLARED = """<|tool_declare|>
# Tools
<tool>{"type": "function", "function": {"name": "찾기", "parameters": {"type": "object"}}}</tool>
<|endofturn|>
"""
TURNS = """<|system|>
Be brief.<|endofturn|>
<|user|>
Hello<|endofturn|>
<|assistant|>
<think>
{earlier}
</think>

Hi.<|endofturn|>
<|user|>
Find it.<|endofturn|>
<|assistant|>
<think>
Later.
</think>

Wait.
{calls}<|endofturn|>
<|tool|>
<tool_result>one</tool_result>
<tool_result>two</tool_result><|endofturn|>
<|assistant|>
<think>
"""
JSON_CALLS = """<tool_call>{"name": "찾기", "arguments": {"q": "<강>", "near": ["산"]}}</tool_call>
<tool_call>{"name": "찾기", "arguments": {}}</tool_call>"""
XML_CALLS = """<tool_call>
<function=찾기>
<parameter=q>
<강>
</parameter>
<parameter=near>
["산"]
</parameter>
</function>
</tool_call>
<tool_call>
<function=찾기>
</function>
</tool_call>"""


@pytest.fixture
def prompter_with(tmp_path):
    def make(template):
        shutil.copytree(DEMO, tmp_path, dirs_exist_ok=True)
        (tmp_path / "chat_template.jinja").write_text(template, encoding="utf-8")
        return Prompter(Folder(tmp_path))

    return make


def rendered(prompter, messages, **options):
    return prompter.tokenizer.decode(prompter.prepare(messages, options).request.prompt)


@pytest.mark.parametrize(("thinking", "ending"), [(True, ""), (False, "\n</think>\n\n")])
def test_the_first_generations_prompt(demo, prompter_with, thinking, ending):
    expected = DECLARED + TURNS.format(earlier="", calls=JSON_CALLS) + ending
    for prompter in (demo.prompter, prompter_with(TEMPLATE_236B)):
        assert rendered(prompter, MESSAGES, tools=[TOOL], thinking=thinking) == expected


@pytest.mark.parametrize(("preserve", "earlier"), [(False, ""), (True, "Earlier.")])
def test_the_second_generations_prompt(prompter_with, preserve, earlier):
    prompt = rendered(prompter_with(TEMPLATE_2_0), MESSAGES, template_args={"preserve_thinking": preserve})
    assert prompt == TURNS.format(earlier=earlier, calls=XML_CALLS)


def test_the_demo_template_renders_like_the_real_one(demo, prompter_with):
    rng, real = random.Random(0), prompter_with(TEMPLATE_236B)
    for i in range(100):
        messages, tools = conversation(rng)
        options = {"tools": tools, "thinking": i % 2 == 0}
        ours, theirs = (prompter.prepare(messages[:-1], options).request.prompt for prompter in (demo.prompter, real))
        assert ours == theirs
