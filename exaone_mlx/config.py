"""Every spelling of config.json, read into one frozen description per layer."""

from dataclasses import dataclass
from typing import Any

from .errors import CheckpointError, require

Json = dict[str, Any]

# Settings that would change the arithmetic, and the values of each that are implemented.
IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "model_type": ("exaone_moe",),
    "hidden_act": ("silu",),
    "scoring_func": ("sigmoid",),
    "topk_method": ("noaux_tc",),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "rope_type": ("default",),
    "partial_rotary_factor": (1,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "swiglu_limit": (0,),
    "num_nextn_predict_layers": (0, 1),
    "quantize_activations": (False,),
}


@dataclass(frozen=True)
class LayerSpec:
    window: int | None  # how many tokens a query sees, itself included; None is all of them
    rope: bool
    sparse: bool
    clamp: float = 0.0  # the SwiGLU limit; 0 is off


@dataclass(frozen=True)
class Config:
    vocab_size: int
    hidden_size: int
    dense_width: int
    expert_width: int
    heads: int
    kv_heads: int
    head_dim: int
    experts: int
    experts_per_token: int
    shared_experts: int
    expert_groups: int
    groups_per_token: int
    normalize_routing: bool
    routing_scale: float
    norm_eps: float
    rope_theta: float
    context_length: int
    tied_head: bool
    layers: tuple[LayerSpec, ...]
    mtp: LayerSpec  # how the MTP layer runs; only the tensors tell whether there is one

    @classmethod
    def parse(cls, raw: Json) -> "Config":
        raw = {key: value for key, value in raw.items() if value is not None}
        try:
            return _parse(raw)
        except KeyError as error:
            raise CheckpointError(f"config.json lacks {error}") from None
        except (TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
            raise CheckpointError(f"config.json has an invalid value: {error}") from None

    @property
    def windows(self) -> set[int]:
        return {layer.window for layer in self.layers if layer.window}


def _require(condition: object, problem: str) -> None:
    require(condition, f"config.json: {problem}", CheckpointError)


def _parse(raw: Json) -> Config:
    settings = raw | _rope_settings(raw)
    for name, allowed in IMPLEMENTED.items():
        value = settings.get(name)
        _require(value is None or value in allowed, f"{name}={value!r} is not implemented")

    def count(name: str, default: int | None = None) -> int:
        value = raw[name] if default is None else raw.get(name, default)
        _require(type(value) is int and value > 0, f"{name} must be a positive integer")
        return value

    layers = _layers(raw, count("num_hidden_layers"))
    return Config(
        vocab_size=count("vocab_size"),
        hidden_size=count("hidden_size"),
        dense_width=count("intermediate_size"),
        expert_width=count("moe_intermediate_size"),
        heads=count("num_attention_heads"),
        kv_heads=count("num_key_value_heads", raw["num_attention_heads"]),
        head_dim=count("head_dim", raw["hidden_size"] // raw["num_attention_heads"]),
        experts=count("num_experts"),
        experts_per_token=count("num_experts_per_tok"),
        shared_experts=int(raw.get("num_shared_experts", 1)),
        expert_groups=count("n_group", 1),
        groups_per_token=count("topk_group", 1),
        normalize_routing=bool(raw.get("norm_topk_prob", True)),
        routing_scale=float(raw.get("routed_scaling_factor", 2.5)),
        norm_eps=float(raw.get("rms_norm_eps", 1e-5)),
        rope_theta=float(settings["rope_theta"]),
        context_length=count("max_position_embeddings"),
        tied_head=bool(raw.get("tie_word_embeddings", False)),
        layers=layers,
        mtp=_mtp_layer(raw),
    )


def _layers(raw: Json, depth: int) -> tuple[LayerSpec, ...]:
    windows = _windows(raw, depth)
    # Global layers have no position encoding, unless the model has no windows at all.
    hybrid = any(windows) or "sliding_window" in raw
    clamps = _per_layer(raw, "swiglu_limits", depth) or [0.0] * depth
    layers = []
    for window, sparse, clamp in zip(windows, _sparse_layers(raw, depth), clamps, strict=True):
        rope = bool(window) or not hybrid
        layer = LayerSpec(window or None, rope, sparse, float(clamp or 0))
        _require(layer.sparse or not layer.clamp, "swiglu_limits on a dense layer is not implemented")
        layers.append(layer)
    return tuple(layers)


def _mtp_layer(raw: Json) -> LayerSpec:
    windows = raw.get("mtp_sliding_windows") or [0]
    return LayerSpec(window=windows[0] or None, rope=True, sparse=False)


def _rope_settings(raw: Json) -> Json:
    settings: Json = {}
    for key in ("rope_scaling", "rope_parameters"):
        given = raw.get(key, {})
        kind = given.get("rope_type", given.get("type", "default"))
        _require(kind == "default", f"{key} of type {kind!r} is not implemented")
        unknown = given.keys() - {"rope_type", "type", "rope_theta", "partial_rotary_factor"}
        _require(not unknown, f"{key} with {sorted(unknown)} is not implemented")
        settings |= given
    return settings


def _per_layer(raw: Json, name: str, depth: int, allowed: tuple[str, ...] = ()) -> list[Any]:
    """Empty if the setting is absent."""
    if name not in raw:
        return []
    values = raw[name]
    _require(len(values) == depth, f"{name} has {len(values)} entries for {depth} layers")
    if allowed:
        for value in values:
            _require(value in allowed, f"{name} entry {value!r} is not implemented")
    return values


def _windows(raw: Json, depth: int) -> list[int]:
    """Each layer's window, or 0."""
    kinds = _per_layer(raw, "layer_types", depth, ("sliding_attention", "full_attention"))
    sliding = [kind == "sliding_attention" for kind in kinds]
    if windows := _per_layer(raw, "sliding_windows", depth):
        agree = not kinds or sliding == [bool(window) for window in windows]
        _require(agree, "sliding_windows and layer_types disagree")
        return [int(window or 0) for window in windows]
    if not kinds:
        pattern = _window_pattern(raw)
        sliding = [pattern[i % len(pattern)] == "L" for i in range(depth)]
    return [int(raw["sliding_window"]) if local else 0 for local in sliding]


def _window_pattern(raw: Json) -> str:
    """It repeats over the layers. L is a local layer, and G a global one."""
    if "sliding_window" not in raw:
        return "G"
    pattern = raw.get("sliding_window_pattern", 4)
    if isinstance(pattern, int):
        pattern = "L" * (pattern - 1) + "G"
    _require(set(pattern) <= {"L", "G"}, f"sliding_window_pattern={pattern!r} is not implemented")
    return pattern


def _sparse_layers(raw: Json, depth: int) -> list[bool]:
    kinds = _per_layer(raw, "mlp_layer_types", depth, ("dense", "sparse"))
    by_kind = [kind == "sparse" for kind in kinds]
    by_flag = [bool(flag) for flag in _per_layer(raw, "is_moe_layer", depth)]
    if by_kind and by_flag:
        _require(by_kind == by_flag, "mlp_layer_types and is_moe_layer disagree")
    return by_kind or by_flag or [i >= raw.get("first_k_dense_replace", 1) for i in range(depth)]
