"""K-EXAONE in torch: transformers' trunk plus an MTP block. It shares no code with exaone_mlx."""

import copy
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import ExaoneMoeConfig, ExaoneMoeForCausalLM
from transformers.models.exaone_moe.modeling_exaone_moe import ExaoneMoeDecoderLayer, ExaoneMoeRMSNorm


class MTP(nn.Module):
    def __init__(self, config: ExaoneMoeConfig) -> None:
        super().__init__()
        width, eps = config.hidden_size, config.rms_norm_eps
        block = copy.deepcopy(config)
        # transformers applies RoPE only to sliding layers; the mask alone decides the span.
        block.layer_types, block.mlp_layer_types = ["sliding_attention"], ["dense"]
        self.pre_fc_norm_embedding = ExaoneMoeRMSNorm(width, eps)
        self.pre_fc_norm_hidden = ExaoneMoeRMSNorm(width, eps)
        self.fc = nn.Linear(2 * width, width, bias=False)
        self.layers = nn.ModuleList([ExaoneMoeDecoderLayer(block, 0)])
        self.norm = ExaoneMoeRMSNorm(width, eps)

    def forward(self, embedded: Tensor, hidden: Tensor, mask: Tensor, rotary: tuple[Tensor, Tensor]) -> Tensor:
        x = self.fc(torch.cat([self.pre_fc_norm_embedding(embedded), self.pre_fc_norm_hidden(hidden)], -1))
        return self.norm(self.layers[0](x, attention_mask=mask, position_embeddings=rotary))


class Reference(nn.Module):
    def __init__(self, trunk: ExaoneMoeForCausalLM) -> None:
        super().__init__()
        self.trunk, self.mtp = trunk, MTP(trunk.config)

    @classmethod
    def load(cls, folder: Path) -> "Reference":
        model = cls(ExaoneMoeForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="sdpa"))
        tensors = load_file(folder / "model.safetensors")
        model.mtp.load_state_dict({k.removeprefix("mtp."): v for k, v in tensors.items() if k.startswith("mtp.")})
        return model.eval()

    def forward(self, tokens: Tensor, positions: Tensor, depth: int = 1) -> list[Tensor]:
        """Final hidden states at each draft depth d = 0..depth: row p predicts token p + d + 1.

        A row may pack several texts; `positions` restarts at 0 for each.
        """
        index = torch.arange(tokens.shape[1], device=tokens.device)
        distance = index[:, None] - index[None, :]
        causal = ((distance >= 0) & (distance <= positions[:, :, None]))[:, None]
        masks = {"full_attention": causal, "sliding_attention": causal & (distance < self.trunk.config.sliding_window)}
        model = self.trunk.model
        hidden = [model(tokens, attention_mask=masks, position_ids=positions, use_cache=False).last_hidden_state]
        rotary = model.rotary_emb(hidden[0], positions)
        for d in range(1, depth + 1):
            hidden.append(self.mtp(model.embed_tokens(tokens.roll(-d, 1)), hidden[-1], causal, rotary))
        return hidden

    def save_hub_layout(self, file: Path) -> None:
        """Experts one by one, and the router's bias under `mlp`, as LG publishes them."""
        tensors = {f"mtp.{name}": value for name, value in self.mtp.state_dict().items()}
        for name, value in self.trunk.state_dict().items():
            stem, _, last = name.rpartition(".")
            if last == "gate_up_proj":
                for e, expert in enumerate(value):
                    tensors[f"{stem}.{e}.gate_proj.weight"], tensors[f"{stem}.{e}.up_proj.weight"] = expert.chunk(2)
            elif last == "down_proj":
                tensors |= {f"{stem}.{e}.down_proj.weight": expert for e, expert in enumerate(value)}
            else:
                tensors[name.replace("gate.e_score", "e_score")] = value
        save_file({k: v.float().cpu().clone() for k, v in tensors.items()}, file, {"format": "pt"})
