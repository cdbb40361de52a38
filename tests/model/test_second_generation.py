"""K-EXAONE 2.0: windows and clamps by layer, two end-of-turn ids, XML-like tool calls."""

import shutil

import mlx.core as mx
import mlx_lm
import numpy as np
import openai
import pytest

from exaone_mlx import ToolCall, convert, load
from tests.support.conversions import little_bundled_text
from tests.support.naive import Naive
from tests.support.real_models import TEMPLATE_2_0
from tools.demo.conversations import user
from tools.models.checkpoints import tokens
from tools.rigs.servers import serving

PROMPT = tokens(60)
PROPERTIES = {"n": {"type": "integer", "minimum": 1, "maximum": 9}, "s": {"type": "string", "enum": ["20"]}}
TOOL = {"name": "f", "parameters": {"type": "object", "properties": PROPERTIES, "required": ["n", "s"]}}


@pytest.fixture(scope="module")
def llm(second_folder):
    with load(second_folder, prefill_step_size=25) as llm:
        yield llm


def test_logits_and_replies_match_the_naive_model(llm, second_folder):
    reference = Naive(second_folder)
    expected = reference.logits(PROMPT)
    assert np.abs(np.array(llm.logits(PROMPT)) - expected).max() < 1e-4
    prompts = [PROMPT, PROMPT[:22], PROMPT[:5]]
    replies = [reference.generate(prompt, 16, seed=1) for prompt in prompts]
    for depth in (0, 3):
        assert [r.tokens for r in llm.generate_batch(prompts, max_tokens=16, seed=1, num_draft_tokens=depth)] == replies
    for change in (
        {"swiglu_limits": [0] * 5},
        {"sliding_windows": [0, 8, 8, 8, 0]},
        {"sliding_windows": [0, 24, 24, 24, 0]},
    ):
        altered = Naive(second_folder)
        altered.config |= change
        assert np.abs(altered.logits(PROMPT) - expected).max() > 0.05


@pytest.mark.parametrize("options", [{"quantize": False}, {"q_bits": 8}])
def test_mlx_lm_runs_it_rightly_or_not_at_all(second_folder, tmp_path, options):
    with little_bundled_text():
        converted = convert(second_folder, tmp_path / "out", **options)
    with pytest.raises(ValueError, match="trust_remote_code"):
        mlx_lm.load(str(converted.path))
    model, tokenizer = mlx_lm.load(str(converted.path), trust_remote_code=True)
    cache = model.make_cache()
    logits = mx.concatenate([model(mx.array([piece]), cache)[0] for piece in (PROMPT[:30], PROMPT[30:59], PROMPT[59:])])
    prompts = [PROMPT, PROMPT[:7]]
    with load(converted.path) as ours:
        assert mx.abs(logits - ours.logits(PROMPT)).max().item() < 1e-3
        replies = [tokenizer.decode(r.tokens) for r in ours.generate_batch(prompts, max_tokens=30, temperature=0)]
    assert [text.strip() for text in mlx_lm.batch_generate(model, tokenizer, prompts, max_tokens=30).texts] == [
        r.strip() for r in replies
    ]
    if converted.report:
        assert converted.report.kl < 3e-3
    else:
        assert np.abs(np.array(logits) - Naive(second_folder).logits(PROMPT)).max() < 1e-4


@pytest.mark.parametrize("end", [2, 53])
def test_either_token_ends_the_turn(llm, end):
    result = llm.generate(PROMPT, logit_bias={end: 100})
    assert (result.tokens, result.text, result.finish_reason) == ([end], "", "stop")


@pytest.mark.parametrize("real_template", [False, True])
def test_tool_calls_round_trip_through_the_template(second_folder, tmp_path, real_template):
    shutil.copytree(second_folder, tmp_path, dirs_exist_ok=True)
    if real_template:
        (tmp_path / "chat_template.jinja").write_text(TEMPLATE_2_0)
    with load(tmp_path) as llm:
        options = {"tools": [TOOL], "thinking": False}
        result = llm.chat([user("go")], tool_choice="required", parallel_tool_calls=False, seed=1, **options)
        (call,) = result.tool_calls
        assert call in [ToolCall("f", {"n": n, "s": "20"}) for n in range(1, 10)] and type(call.arguments["n"]) is int
        following = llm.prepare(
            [user("go"), result.message, {"role": "tool", "content": "ok"}], **options
        ).request.prompt
        assert llm.tokenizer.decode(result.tokens) in llm.tokenizer.decode(following)


def test_a_free_string_argument_can_be_enforced(llm):
    from llguidance import LLMatcher

    tool = {
        "name": "f",
        "parameters": {"properties": {"s": {"type": "string"}, "n": {"type": "integer"}}, "required": ["s"]},
    }
    grammar = llm.prepare([user("go")], tools=[tool], tool_choice="required", thinking=False).request.grammar
    for body, allowed in (("<parameter=s>\na\n<b>\n</parameter>\n", True), ("<parameter=n>\n1\n</parameter>\n", False)):
        matcher = LLMatcher(llm.tokenizer.grammar_vocabulary, grammar, log_level=0)
        assert (
            matcher.consume_tokens(llm.tokenizer.encode(f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"))
            == allowed
        )


def test_typed_calls_on_every_protocol(second_folder):
    with serving("--model", second_folder, "--no-think") as server:
        client, options = (
            openai.OpenAI(base_url=f"{server.url}/v1", api_key="none"),
            {"model": "m", "tool_choice": "required"},
        )
        chat = client.chat.completions.create(
            messages=[user("go")], tools=[{"type": "function", "function": TOOL}], **options
        )
        response = client.responses.create(input="go", tools=[{"type": "function", **TOOL}], **options)
        tools = [{"name": "f", "input_schema": TOOL["parameters"]}]
        _, message = server.call(
            "/v1/messages", {"messages": [user("go")], "tools": tools, "tool_choice": {"type": "any"}}
        )
    assert '"s": "20"' in chat.choices[0].message.tool_calls[0].function.arguments
    assert '"s": "20"' in response.output[0].arguments and message["content"][0]["input"]["s"] == "20"
