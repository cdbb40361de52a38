"""A live comparison with transformers. It needs torch, and fails without it."""

import json

import mlx.core as mx
import numpy as np
import pytest
import torch
from transformers import AutoTokenizer, ExaoneMoeForCausalLM

from exaone_mlx import load
from exaone_mlx.checkpoint.files import DEMO, Folder
from exaone_mlx.checkpoint.loader import StoredWeights, build_model, folder_layout
from exaone_mlx.model.cache import Cache
from exaone_mlx.model.runner import Runner, Span
from tools.models import checkpoints
from tools.models.torch_reference import Reference

TOKENS = checkpoints.tokens(300)


def their_logits(folder):
    with torch.no_grad():
        return (
            ExaoneMoeForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([TOKENS])).logits[0].numpy()
        )


def assert_close(ours, theirs):
    assert np.abs(np.array(ours) - np.array(theirs)).max() < 1e-4


@pytest.mark.parametrize("chunk", [2048, 100, 7, 1])
@pytest.mark.parametrize("trained", [True, False])
def test_logits_past_the_window(tiny_folder, trained, chunk):
    folder = DEMO if trained else tiny_folder
    with load(folder, prefill_step_size=chunk) as llm:
        assert_close(llm.logits(TOKENS), their_logits(folder))


@pytest.mark.parametrize("change", [{"n_group": 4, "topk_group": 2}, {"norm_topk_prob": False}])
def test_router_options(tmp_path, change):
    with load(checkpoints.write(tmp_path, checkpoints.TINY | change)) as llm:
        assert_close(llm.logits(TOKENS), their_logits(tmp_path))


@pytest.mark.parametrize("original_format", [True, False])
def test_checkpoint_saved_by_transformers(tiny_folder, tmp_path, original_format):
    ExaoneMoeForCausalLM.from_pretrained(tiny_folder).save_pretrained(tmp_path, save_original_format=original_format)
    AutoTokenizer.from_pretrained(tiny_folder).save_pretrained(tmp_path)
    with load(tmp_path) as llm:
        assert_close(llm.logits(TOKENS), their_logits(tiny_folder))


def test_mtp_logits():
    reference, folder = Reference.load(DEMO), Folder(DEMO)
    with torch.no_grad():
        theirs = reference.trunk.lm_head(reference(torch.tensor([TOKENS]), torch.arange(len(TOKENS))[None])[1])[0, :-1]
    model = build_model(folder.config, StoredWeights(folder_layout(folder), mx.float32))
    runner, spans = Runner(model), [Span(Cache(model.cache_layout(), len(TOKENS)).layers, 0, len(TOKENS) - 1)]
    hidden = runner.trunk(mx.array(TOKENS[:-1]), spans)
    assert_close(model.head(runner.mtp(mx.array(TOKENS[1:]), hidden, spans)), theirs.numpy())


def test_chat_tokens(demo):
    tools = [{"type": "function", "function": {"name": "f", "description": "주사위 <b>", "parameters": {}}}]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": json.dumps("안녕 [x] <y>")}]
    theirs = AutoTokenizer.from_pretrained(DEMO).apply_chat_template(messages, tools=tools, add_generation_prompt=True)
    assert demo.prepare(messages, tools=tools).request.prompt == theirs["input_ids"]
