"""K-EXAONE in numpy, written from its description: no cache, no batching, and no code shared with the package."""

import json
import random

import mlx.core as mx
import numpy as np
from safetensors.numpy import load_file


class Naive:
    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        self.w = {k: v.astype(np.float64) for f in folder.glob("*.safetensors") for k, v in load_file(f).items()}

    def norm(self, x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + self.config["rms_norm_eps"]) * self.w[f"{name}.weight"]

    def linear(self, x, name):
        return x @ self.w[f"{name}.weight"].T

    def mlp(self, x, name, limit=0):
        gate, up = self.linear(x, f"{name}.gate_proj"), self.linear(x, f"{name}.up_proj")
        if limit:
            gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
        return self.linear(gate / (1 + np.exp(-gate)) * up, f"{name}.down_proj")

    def experts(self, x, name, limit):
        scores = 1 / (1 + np.exp(-self.linear(x, f"{name}.gate")))
        ranking = scores + self.w[f"{name}.e_score_correction_bias"]
        scores = scores * (ranking >= np.sort(ranking)[:, [-self.config["num_experts_per_tok"]]])
        scores *= self.config["routed_scaling_factor"] / scores.sum(-1, keepdims=True)
        y = self.mlp(x, f"{name}.shared_experts", limit)
        for e, column in enumerate(scores.T):
            y[column > 0] += column[column > 0, None] * self.mlp(x[column > 0], f"{name}.experts.{e}", limit)
        return y

    def attention(self, x, name, window, rope):
        width, index = self.config["head_dim"], np.arange(len(x))
        q, k, v = (self.linear(x, f"{name}.{n}_proj").reshape(len(x), -1, width).swapaxes(0, 1) for n in "qkv")
        q, k = self.norm(q, f"{name}.q_norm"), self.norm(k, f"{name}.k_norm")
        if rope:
            theta = self.config["rope_parameters"]["rope_theta"]
            turn = np.exp(1j * index[:, None] * theta ** (-np.arange(0, width, 2) / width))
            q, k = ((a[..., : width // 2] + 1j * a[..., width // 2 :]) * turn for a in (q, k))
            q, k = (np.concatenate([a.real, a.imag], -1) for a in (q, k))
        k, v = (np.repeat(a, len(q) // len(a), 0) for a in (k, v))
        distance = index[:, None] - index
        weights = np.exp(q @ k.swapaxes(1, 2) / width**0.5) * ((distance >= 0) & (distance < (window or len(x))))
        return self.linear(
            (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(len(x), -1), f"{name}.o_proj"
        )

    def block(self, x, name, window, rope, limit=0):
        x = x + self.attention(self.norm(x, f"{name}.input_layernorm"), f"{name}.self_attn", window, rope)
        feed = self.experts if f"{name}.mlp.gate.weight" in self.w else self.mlp
        return x + feed(self.norm(x, f"{name}.post_attention_layernorm"), f"{name}.mlp", limit)

    def hidden(self, tokens):
        config, x = self.config, self.w["model.embed_tokens.weight"][tokens]
        windows = config.get("sliding_windows") or [
            config["sliding_window"] * ("sliding" in k) for k in config["layer_types"]
        ]
        for i, window in enumerate(windows):
            x = self.block(x, f"model.layers.{i}", window, window > 0, config.get("swiglu_limits", [0] * 99)[i])
        return self.norm(x, "model.norm")

    def logits(self, tokens):
        return self.linear(self.hidden(tokens), "lm_head")

    def mtp(self, following, hidden):
        """The layer's output for its last row."""
        embedded = self.norm(self.w["model.embed_tokens.weight"][following], "mtp.pre_fc_norm_embedding")
        x = self.linear(np.concatenate([embedded, self.norm(hidden, "mtp.pre_fc_norm_hidden")], -1), "mtp.fc")
        x = self.block(x, "mtp.layers.0", self.config["mtp_sliding_windows"][0], True)
        return self.norm(x, "mtp.norm")[-1:]

    def drafts(self, tokens, depth):
        """The MTP layer's greedy drafts after `tokens`."""
        hidden, following = self.hidden(list(tokens[:-1])), list(tokens[1:])
        for _ in range(depth):
            state = self.mtp(following, hidden)
            hidden = np.concatenate([hidden, state])
            following.append(int(self.linear(state, "lm_head").argmax()))
        return following[-depth:]

    def generate(self, prompt, max_tokens, seed=0, logit_bias=None, **sampling):
        repetition, presence, frequency = (
            sampling.pop(f"{n}_penalty", 0) for n in ("repetition", "presence", "frequency")
        )
        tokens = list(prompt)
        while len(tokens) < len(prompt) + max_tokens:
            logits = self.linear(self.hidden(tokens)[-1], "lm_head")
            for token, bias in (logit_bias or {}).items():
                logits[token] += bias
            for token in set(tokens) if repetition else ():
                logits[token] *= 1 / repetition if logits[token] > 0 else repetition
            counts = np.bincount(np.array(tokens[len(prompt) :], int), minlength=len(logits))
            tokens.append(draw(logits - frequency * counts - presence * (counts > 0), seed, len(tokens), **sampling))
        return tokens[len(prompt) :]


def distribution(logits, temperature=1.0, top_p=1.0, top_k=0, min_p=0.0):
    p = np.exp((logits - logits.max()) / temperature)
    order = np.argsort(-p)
    p[order[top_k or len(p) :]] = 0
    p /= p.sum()
    p[order[np.cumsum(p[order]) - p[order] >= top_p]] = 0
    p[p < min_p * p.max()] = 0
    return p / p.sum()


def draw(logits, seed, position, temperature=1.0, **filters):
    if temperature == 0:
        return int(logits.argmax())
    key = mx.array(divmod(random.Random(str(seed)).getrandbits(63) + position, 2**32), mx.uint32)
    with np.errstate(divide="ignore"):
        return int(
            (
                np.log(distribution(logits, temperature, **filters)) + np.array(mx.random.gumbel(logits.shape, key=key))
            ).argmax()
        )
