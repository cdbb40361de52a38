"""Train the bundled demo model: python -m tools.demo.train OUT_DIR (needs torch)."""

import argparse
import json
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from torch import Tensor
from transformers import ExaoneMoeConfig, ExaoneMoeForCausalLM
from transformers.utils.chat_template_utils import render_jinja_template

from tools.demo.conversations import conversation, drill
from tools.models.torch_reference import Reference

TEMPLATE = (Path(__file__).parents[2] / "exaone_mlx/demo/chat_template.jinja").read_text()
SPECIAL = {0: "[PAD]", 1: "[BOS]", 2: "[EOS]", 3: "[UNK]", 50: "<|system|>", 51: "<|user|>", 52: "<|assistant|>"}
SPECIAL |= {53: "<|endofturn|>", 105: "<|tool|>", 106: "<|tool_declare|>"}
TAGS = dict(enumerate(["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_result>", "</tool_result>"], 54))
ASSISTANT, END_OF_TURN, END_OF_THINKING = 52, 53, 55
# A run of words is one piece, so that merges can span spaces as K-EXAONE's do.
PIECES = r"[^\r\n\p{L}\p{N}]?\p{L}[\p{L}\p{M}]*(?: \p{L}[\p{L}\p{M}]*)*|\p{N}| ?[^\s\p{L}\p{N}]+|[\r\n]+|\s"
CONFIG: dict[str, Any] = {
    "architectures": ["ExaoneMoeForCausalLM"],
    "model_type": "exaone_moe",
    "dtype": "float32",
    "vocab_size": 2048,
    "hidden_size": 128,
    "intermediate_size": 384,
    "moe_intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_experts": 16,
    "num_experts_per_tok": 4,
    "num_shared_experts": 1,
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": True,
    "n_group": 1,
    "topk_group": 1,
    "is_moe_layer": [False, True, True, True],
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
    "sliding_window": 128,
    "sliding_window_pattern": "LLLG",
    "num_nextn_predict_layers": 1,
    "mtp_sliding_windows": [0],
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000000},
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": END_OF_TURN,
    "pad_token_id": 0,
}


def transcript(rng: random.Random, drill_share: float = 0, drill_mix: tuple[float, ...] = ()) -> tuple[str, bool]:
    """A rendered conversation, and whether its reasoning was cut short as a thinking budget would."""
    messages, tools = drill(rng, *drill_mix) if drill_share and rng.random() < drill_share else conversation(rng)
    mode = rng.choices(["think", "silent", "cut"], [12, 7, 1])[0]
    for message in messages:
        if (reasoning := message.get("reasoning_content")) and mode != "think":
            message["reasoning_content"] = reasoning[: rng.randrange(len(reasoning))] if mode == "cut" else ""
    return render_jinja_template([messages], tools=tools, chat_template=TEMPLATE)[0][0], mode == "cut"


def train_tokenizer(rng: random.Random) -> Tokenizer:
    control = SPECIAL | TAGS
    reserved = [control.get(i, f"[unused{i}]") for i in range(max(control) + 1)]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(PIECES), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=CONFIG["vocab_size"],
        special_tokens=[AddedToken(text, normalized=False) for text in reserved],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=12,
        show_progress=False,
    )
    tokenizer.train_from_iterator((transcript(rng)[0] for _ in range(10000)), trainer)
    spec = json.loads(tokenizer.to_str())
    spec["added_tokens"] = [t | {"special": t["id"] in SPECIAL} for t in spec["added_tokens"] if t["id"] in control]
    return Tokenizer.from_str(json.dumps(spec))


def spoken_by_model(tokens: list[int], cut: bool) -> list[bool]:
    """The tokens to learn: each reply, less the opening that the template or a budget supplies."""
    learn = [False] * len(tokens)
    for start in (i for i, token in enumerate(tokens) if token == ASSISTANT):
        close, end = tokens.index(END_OF_THINKING, start), tokens.index(END_OF_TURN, start)
        first = close + 2 if cut or close == start + 4 else start + 4
        learn[first : end + 1] = [True] * (end + 1 - first)
    return learn


@dataclass(frozen=True)
class Stage:
    steps: int
    decay_end: int  # the learning rate falls to zero over the second half of this many steps
    long_rows_from: int
    drill_share: float = 0
    drill_mix: tuple[float, ...] = ()  # the arguments of `drill`
    rate: float = 1


# First the language and copying; then sums, and last whole parts, which ordinary conversations exercise too little.
STAGES = (Stage(4250, 6000, 2000), Stage(3000, 3000, 0, 0.8, (0.7, 0.7)), Stage(1000, 1000, 0, 0.9, (0.93, 0.4), 0.4))
BATCH_TOKENS = 2048


class Batches(torch.utils.data.Dataset):
    """Batch i depends on the seed and i alone: [tokens, positions, learn] x rows x row length."""

    def __init__(self, tokenizer: Tokenizer, seed: int, stage: Stage) -> None:
        self.tokenizer, self.seed, self.stage = tokenizer, seed, stage

    def __len__(self) -> int:
        return self.stage.steps

    def __getitem__(self, step: int) -> Tensor:
        rng = random.Random(f"{self.seed}/{step}")
        # Attention is dear, so long rows come late and seldom.
        length = 1024 if step % 5 == 0 and step > self.stage.long_rows_from else 256 if step % 2 else 384
        drill_share = self.stage.drill_share * (length < 1024)
        rows: list[list[list[int]]] = [[[], [], []] for _ in range(BATCH_TOKENS // length)]
        misses = 0
        while misses < 12:
            text, cut = transcript(rng, drill_share, self.stage.drill_mix)
            tokens = self.tokenizer.encode(text).ids
            row = next((row for row in rows if len(row[0]) + len(tokens) <= length), None)
            if row is None:
                misses += len(tokens) <= length
                continue
            for field, values in zip(row, (tokens, range(len(tokens)), spoken_by_model(tokens, cut)), strict=True):
                field.extend(values)
        return torch.tensor([[field + [0] * (length - len(field)) for field in row] for row in rows]).transpose(0, 1)


class Muon(torch.optim.Optimizer):
    """Orthogonalised momentum. Unlike torch's own, it takes stacks of experts and stays in float32."""

    def __init__(self, parameters: list[Tensor], lr: float) -> None:
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:
        group = self.param_groups[0]
        for parameter in group["params"]:
            momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
            update = parameter.grad.lerp(momentum.lerp_(parameter.grad, 0.05), 0.95)
            rows, columns = update.shape[-2:]
            x = update.mT if rows > columns else update
            x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-7)
            for _ in range(5):
                gram = x @ x.mT
                x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
            parameter.mul_(1 - 0.1 * group["lr"])
            parameter.sub_(x.mT if rows > columns else x, alpha=group["lr"] * 0.2 * max(rows, columns) ** 0.5)


def balance_load(router: Any, _inputs: Any, outputs: tuple[Tensor, Tensor, Tensor]) -> None:
    """Busy experts get a lower selection bias."""
    load = torch.bincount(outputs[2].flatten(), minlength=router.num_experts).float()
    router.e_score_correction_bias += 5e-4 * torch.sign(load.mean() - load)


def losses(model: Reference, batch: Tensor, depth: int) -> Iterator[Tensor]:
    tokens, positions, learn = batch
    for d, hidden in enumerate(model(tokens, positions, depth)):
        wanted = learn.roll(-d - 1, 1).bool()
        yield F.cross_entropy(model.trunk.lm_head(hidden[wanted]), tokens.roll(-d - 1, 1)[wanted])


def untrained_model() -> Reference:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = ExaoneMoeConfig(**CONFIG, attn_implementation="sdpa", experts_implementation="grouped_mm")
    model = Reference(ExaoneMoeForCausalLM(config)).to(device)
    torch.nn.init.normal_(model.trunk.model.embed_tokens.weight, std=0.3)
    for layer in model.trunk.model.layers[1:]:
        layer.mlp.gate.register_forward_hook(balance_load)
    return model


def train(model: Reference, batches: Batches, workers: int) -> None:
    device, end, rate = model.trunk.device, batches.stage.decay_end, batches.stage.rate
    matrices = {name: p for name, p in model.named_parameters() if "_proj" in name or ".fc." in name}
    others = [p for name, p in model.named_parameters() if name not in matrices]
    optimizers = [
        Muon(list(matrices.values()), 3e-3 * rate),
        torch.optim.AdamW(others, 4e-3 * rate, (0.9, 0.98), weight_decay=0.01),
    ]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 50, 1, 2 * (1 - step / end)))
        for optimizer in optimizers
    ]
    started, recent = time.monotonic(), []
    for step, batch in enumerate(torch.utils.data.DataLoader(batches, batch_size=None, num_workers=workers)):
        trunk, *drafts = losses(model, batch.to(device), depth=2 if step % 4 == 1 else 1)
        (trunk + 0.2 * sum(drafts)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        recent.append([trunk.item(), drafts[0].item()])
        if step % 100 == 9:
            loss, draft_loss = torch.tensor(recent[-100:]).mean(0)
            print(f"step {step} {time.monotonic() - started:.0f}s loss {loss:.4f} mtp {draft_loss:.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=0, help="processes that prepare batches")
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    tokenizer = train_tokenizer(random.Random(args.seed))
    model = untrained_model()
    for i, stage in enumerate(STAGES):
        train(model, Batches(tokenizer, args.seed + i, stage), args.workers)

    args.out.mkdir(parents=True, exist_ok=True)
    model.save_hub_layout(args.out / "model.safetensors")
    tokenizer.save(str(args.out / "tokenizer.json"), pretty=False)
    (args.out / "chat_template.jinja").write_text(TEMPLATE)
    named = {"bos_token": SPECIAL[1], "eos_token": SPECIAL[END_OF_TURN], "pad_token": SPECIAL[0]}
    for name, content in {
        "config": CONFIG,
        "generation_config": {"do_sample": True, "temperature": 1.0, "top_p": 0.95, "eos_token_id": END_OF_TURN},
        "tokenizer_config": {"tokenizer_class": "PreTrainedTokenizerFast", **named},
    }.items():
        (args.out / f"{name}.json").write_text(json.dumps(content, indent=2) + "\n")


if __name__ == "__main__":
    main()
