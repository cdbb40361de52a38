"""The published K-EXAONE checkpoints, described from facts: their configs' spellings, sizes and chat templates."""

from typing import NamedTuple

# Every release has these, and the last few change nothing that is computed.
COMMON = {
    "model_type": "exaone_moe",
    "dtype": "bfloat16",
    "vocab_size": 153_600,
    "max_position_embeddings": 2**18,
    "hidden_size": 6144,
    "intermediate_size": 3 * 6144,
    "moe_intermediate_size": 2048,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "num_experts_per_tok": 8,
    "num_shared_experts": 1,
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "n_group": 1,
    "topk_group": 1,
    "eos_token_id": 53,
    "bos_token_id": 1,
    "pad_token_id": 0,
    "tokenizer_class": "GPT2Tokenizer",
    "attention_dropout": 0.0,
    "initializer_range": 0.02,
    "use_cache": True,
}
THETA = 10**6
FOUR_WINDOWS = [128, 128, 128, 0]


def layer_types(windows):
    return ["sliding_attention" if window else "full_attention" for window in windows]


def layers(windows, dense, mtp_window):
    """Layers as transformers 5 spells them."""
    return {
        "architectures": ["ExaoneMoeForCausalLM"],
        "num_hidden_layers": len(windows),
        "sliding_windows": windows,
        "layer_types": layer_types(windows),
        "mlp_layer_types": ["dense"] * dense + ["sparse"] * (len(windows) - dense),
        "rope_parameters": {"rope_type": "default", "rope_theta": THETA},
        "num_nextn_predict_layers": 1,
        "mtp_sliding_windows": [mtp_window],
        "mtp_layer_types": layer_types([mtp_window]),
    }


_236B = COMMON | {
    "num_hidden_layers": 48,
    "num_experts": 128,
    "is_moe_layer": [layer > 0 for layer in range(48)],
    "layer_types": layer_types(12 * FOUR_WINDOWS),
    "sliding_window": 128,
    "sliding_window_pattern": "LLLG",
}
CONFIG_236B = _236B | layers(12 * FOUR_WINDOWS, dense=1, mtp_window=0) | {"first_k_dense_replace": 1}
# The first upload, of December 2025, says nothing of the MTP layer that it has.
CONFIG_236B_AT_FIRST = _236B | {
    "architectures": ["ExaoneMoEForCausalLM"],
    "first_last_k_dense_replace": 1,
    "topk_method": "noaux_tc",
    "rope_theta": THETA,
    "rope_scaling": None,
}
CONFIG_2_0 = COMMON | layers([0, 4096, *19 * FOUR_WINDOWS], dense=2, mtp_window=128)
CONFIG_2_0 |= {
    "num_experts": 256,
    "topk_method": "noaux_tc",
    "swiglu_limits": [0.0] * 62 + [7.0] * 16,
    "mtp_num_speculative_steps": 4,
    "mtp_loss_scaling_factor": 0.05,
}


class Published(NamedTuple):
    config: dict
    tensors: int
    nbytes: int


FIRST_GENERATION = Published(CONFIG_236B, tensors=18_688, nbytes=474_199_351_296)
SECOND_GENERATION = Published(CONFIG_2_0, tensors=59_396, nbytes=1_498_715_008_512)

# Stand-ins for LG's templates. Unlike the demo's, they ask of Jinja what LG's do (macros, `continue`, a reversed slice,
# string methods, `safe`, `ensure_ascii`), and look for `</think>` in an answer.
_TURNS = r"""
{%- macro turn(role, text) %}{{ "<|%s|>\n%s<|endofturn|>\n" % (role, text) }}{% endmacro %}
{%- macro as_text(value) %}{{ value if value is string else value | tojson(ensure_ascii=False) | safe }}{% endmacro %}
{%- macro answer(message, shows_reasoning) %}
    {%- set text, reasoning = message.content or "", message.reasoning_content or "" %}
    {%- if not reasoning and "</think>" in text %}
        {%- set reasoning, text = text.split("</think>")[0].lstrip("<think>"), text.split("</think>")[-1] %}
    {%- endif %}
    {{- "<think>\n%s\n</think>\n\n" % (reasoning.strip() if shows_reasoning else "") ~ text.strip() }}
    {%- for each in message.tool_calls or [] %}
        {{- "\n" if text.strip() or not loop.first }}{{ spell(each.function or each) }}
    {%- endfor %}
{%- endmacro %}
{%- if tools %}
    {%- set listed %}{% for tool in tools %}{{ "<tool>%s</tool>\n" % as_text(tool) }}{% endfor %}{% endset %}
    {{- turn("tool_declare", declaration(listed)) }}
{%- endif %}
{%- set roles = messages | map(attribute="role") | list %}
{%- set after_last_question = roles | length - (roles[::-1].index("user") if "user" in roles else 0) %}
{%- for message in messages %}
    {%- if message.role in ("system", "user") %}
        {{- turn(message.role, message.content) }}
        {%- continue %}
    {%- endif %}
    {%- if message.role == "assistant" %}
        {{- turn("assistant", answer(message, keeps_all_reasoning or loop.index0 >= after_last_question)) }}
    {%- elif message.role == "tool" %}
        {{- "\n" if not loop.first and loop.previtem.role == "tool" else "<|tool|>\n" }}
        {{- "<tool_result>%s</tool_result>" % as_text(message.content) }}
        {{- "<|endofturn|>\n" if loop.last or loop.nextitem.role != "tool" }}
    {%- else %}
        {{- raise_exception("no such role: " ~ message.role) }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- "<|assistant|>\n<think>\n" }}{{ "\n</think>\n\n" if enable_thinking is false }}
{%- endif %}
"""
_JSON_CALLS = r"""
{%- set keeps_all_reasoning = false %}
{%- macro declaration(listed) %}{{ "# Tools\n" ~ listed }}{% endmacro %}
{%- macro spell(f) %}
    {{- '<tool_call>{"name": "%s", "arguments": %s}</tool_call>' % (f.name, as_text(f.arguments)) }}
{%- endmacro %}
"""
# 2.0 declares its tools with some words of advice, and then an example of a call. The words here are our own.
_XML_CALLS = r"""
{%- set keeps_all_reasoning = preserve_thinking is true %}
{%- macro declaration(listed) %}
    {{- "# Tools\nCall one like the example.\n\n" ~ listed ~ "\n" ~ spell({"name": "example", "arguments": {"a": 1}}) }}
{%- endmacro %}
{%- macro spell(f) %}
    {{- "<tool_call>\n<function=%s>\n" % f.name }}
    {%- for name, value in f.arguments.items() %}
        {{- "<parameter=%s>\n%s\n</parameter>\n" % (name, as_text(value)) }}
    {%- endfor %}
    {{- "</function>\n</tool_call>" }}
{%- endmacro %}
"""
TEMPLATE_236B = _JSON_CALLS + _TURNS
TEMPLATE_2_0 = _XML_CALLS + _TURNS
