"""Each kernel against the stock operations. The emulator runs every launch in both thread orders."""

import mlx.core as mx
import numpy as np
import pytest

from exaone_mlx.config import Config, LayerSpec
from exaone_mlx.converter.plan import BITS, GROUP_ERROR
from exaone_mlx.kernels.fused import ROW_COUNTS, FusedAddNorm, FusedExperts, FusedQKNorm, FusedRouter
from exaone_mlx.kernels.trial import try_kernel
from exaone_mlx.model.attention import AddNorm, QKNorm
from exaone_mlx.model.linear import Format
from exaone_mlx.model.moe import Router, StockExperts
from exaone_mlx.model.synthetic import RandomWeights, raw_config
from tests.kernels import device

pytestmark = pytest.mark.usefixtures("gpu")
in_each_language = pytest.mark.parametrize("gpu", device.LANGUAGES, indirect=True)
emulator_only = pytest.mark.skipif(bool(device.REAL), reason="only the emulator can see this")

TOLERANCE = {mx.float32: 1e-5, mx.float16: 1.5e-3, mx.bfloat16: 1.2e-2}
FIVE_BITS = Format(5, 128)
# Rows of 36 packs, which is not a whole number for each lane, and of 12, which leaves lanes idle.
ODD = {"hidden_size": 1152, "moe_intermediate_size": 384, "num_experts": 25, "num_experts_per_tok": 3}
SMALL = {"hidden_size": 128, "moe_intermediate_size": 128, "num_experts": 25, "num_experts_per_tok": 3}


def config_of(changes):
    return Config.parse(raw_config(changes))


def experts_of(changes, dtype=mx.bfloat16, gate_up=FIVE_BITS, down=FIVE_BITS, clamp=0.0):
    weights = RandomWeights(dtype, lambda path: down if path.endswith("down_proj") else gate_up)
    stock = StockExperts(config_of(changes), weights, "experts", clamp)
    weights.materialize(stock)
    return FusedExperts(stock)


def router_of(changes):
    return FusedRouter(Router(config_of(changes), RandomWeights(mx.float32), "gate"))


def add_norm_of(changes, dtype=mx.bfloat16):
    return FusedAddNorm(AddNorm(config_of(changes), RandomWeights(dtype), "norm"))


def qk_norm_of(changes, dtype=mx.bfloat16, rope=True, window=None):
    return FusedQKNorm(QKNorm(config_of(changes), LayerSpec(window, rope, False), RandomWeights(dtype), "attention"))


def example(fused, rows, dtype=mx.bfloat16):
    return fused.example(rows, dtype, np.random.default_rng(rows))


def routed(fused, rows, common, dtype=mx.bfloat16):
    """Inputs whose rows have `common` experts in common, each in other slots, and no others while experts last."""
    config, rng = fused.stock.config, np.random.default_rng(rows)
    own = config.experts_per_token - common
    experts = np.arange(config.experts, dtype=np.uint32)[::-1]
    chosen = [rng.permutation([*experts[:common], *others]) for others in np.resize(experts[common:], (rows, own))]
    x, _, *rest = example(fused, rows, dtype)
    return [x, mx.array(np.array(chosen)), *rest]


def assert_matches(fused, inputs):
    dtype = inputs[0].dtype
    actual = fused.launch(*inputs)
    expected = fused.stock(*(x.astype(mx.float32) if x.dtype == dtype else x for x in inputs))
    pairs = zip(actual, expected, strict=True) if isinstance(actual, list) else [(actual, expected)]
    for ours, reference in pairs:
        assert (ours.shape, ours.dtype) == (reference.shape, dtype)
        errors = mx.abs(ours - reference).max(axis=-1) / mx.abs(reference).max(axis=-1)
        assert mx.all(errors < TOLERANCE[dtype]), errors.max().item()


@pytest.mark.parametrize("group_size", GROUP_ERROR)
@pytest.mark.parametrize("bits", BITS)
def test_experts_in_every_format(bits, group_size):
    fused = experts_of(ODD, mx.float32, Format(bits, group_size), Format(bits, group_size))
    assert_matches(fused, routed(fused, 3, common=1, dtype=mx.float32))


@in_each_language
@pytest.mark.parametrize(
    ("dtype", "gate_up", "down", "changes"),
    [
        (mx.bfloat16, Format(5, 128), Format(6, 64), ODD),
        (mx.float16, Format(3, 32), Format(8, 32), ODD | {"moe_intermediate_size": 32, "num_shared_experts": 0}),
        (mx.float32, Format(2, 64), Format(4, 128), SMALL),
    ],
)
def test_experts_with_none_some_and_all_in_common(dtype, gate_up, down, changes):
    fused = experts_of(changes, dtype, gate_up, down, clamp=0.7)
    for rows in (1, 2, 3, 4, 9):
        for common in (0, 1, 3):
            assert_matches(fused, routed(fused, rows, common, dtype))


@in_each_language
def test_experts_in_the_longest_pass():
    fused = experts_of(SMALL)
    assert_matches(fused, routed(fused, max(ROW_COUNTS), common=1))


@pytest.fixture(scope="module")
def real_experts():
    return experts_of({"num_experts": 32}, down=Format(6, 64))


@pytest.mark.parametrize(("rows", "common"), [(1, 0), (2, 3), (4, 0), (4, 3), (8, 8)])
def test_experts_at_the_real_width(real_experts, rows, common):
    assert_matches(real_experts, routed(real_experts, rows, common))


@pytest.mark.parametrize("ranks", [2, 8])
def test_experts_at_a_ranks_width(ranks):
    fused = experts_of({"num_experts": 13, "moe_intermediate_size": 2048 // ranks}, clamp=7.0)
    assert_matches(fused, routed(fused, 2, common=3))


@emulator_only
def test_four_rows_read_each_distinct_expert_once(real_experts):
    from tools.emulator import counting_reads

    inputs = routed(real_experts, 4, common=7)
    with counting_reads() as reads:
        real_experts.launch(*inputs)
    stacks = (real_experts.stock.gate_up, real_experts.stock.down)
    assert len(np.unique(np.array(inputs[1]))) == 11
    assert reads["weights"] == 11 * sum(stack.arrays[0][0].nbytes for stack in stacks)


@emulator_only
@pytest.mark.parametrize("rows", [2, 16, 32])
def test_a_pass_reads_each_distinct_expert_once_however_many_rows_chose_it(rows):
    from tools.emulator import counting_reads

    fused = experts_of(SMALL | {"num_experts": 128, "num_experts_per_tok": 8})
    inputs = example(fused, rows)
    _, sharers = np.unique(np.array(inputs[1]), return_counts=True)
    assert (sharers.min(), sharers.max()) == (1, rows)
    with counting_reads() as reads:
        fused(*inputs)
    stacks = (fused.stock.gate_up, fused.stock.down)
    assert reads["weights"] == len(sharers) * sum(stack.arrays[0][0].nbytes for stack in stacks)


@pytest.mark.parametrize("rows", [2, 4, 19])
def test_a_rows_output_does_not_depend_on_its_company(rows):
    fused = experts_of(ODD, down=Format(6, 64))
    inputs = routed(fused, rows, common=2)
    alone = [fused.launch(*(x[row : row + 1] for x in inputs)) for row in range(rows)]
    assert mx.array_equal(fused.launch(*inputs), mx.concatenate(alone))


def test_a_nan_is_not_clamped_away():
    fused = experts_of(ODD, down=Format(6, 64), clamp=0.7)
    x, *rest = routed(fused, 2, common=1)
    x[0, 5] = mx.nan
    damaged, sound = mx.isnan(fused.launch(x, *rest))
    assert damaged.all() and not sound.any()


@in_each_language
@pytest.mark.parametrize(
    "changes", [{}, {"num_experts": 256}, {"num_experts": 300, "hidden_size": 100}, ODD | {"norm_topk_prob": False}]
)
def test_router(changes):
    fused = router_of(changes)
    for rows in (1, 3, 9):
        (x,) = example(fused, rows)
        ours, stock = (
            [dict(zip(*row)) for row in zip(chosen.tolist(), scores.tolist())]
            for chosen, scores in (fused.launch(x), fused.stock(x))
        )
        assert ours == [pytest.approx(row, rel=1e-5) for row in stock]


@pytest.mark.parametrize("value", [0.0, mx.nan])
def test_router_with_ties_and_nans(value):
    fused = router_of({})
    fused.stock.bias = mx.zeros_like(fused.stock.bias)
    chosen, scores = fused.launch(mx.full((1, 6144), value, mx.bfloat16))
    assert sorted(chosen[0].tolist()) == list(range(120, 128))
    assert scores[0].tolist() == pytest.approx([2.5 / 8 + value] * 8, nan_ok=True)


@in_each_language
@pytest.mark.parametrize(("hidden", "dtype"), [(6144, mx.bfloat16), (1000, mx.float16), (40, mx.float32)])
def test_add_and_norm(hidden, dtype):
    fused = add_norm_of({"hidden_size": hidden}, dtype)
    for rows in (1, 5, 32):
        assert_matches(fused, example(fused, rows, dtype))
    stream, update = example(fused, 2, dtype)
    assert_matches(fused, [stream / 500, update / 500])  # where eps counts


@in_each_language
@pytest.mark.parametrize(("rope", "window"), [(True, None), (False, None), (True, 128)])
@pytest.mark.parametrize(
    ("changes", "dtype"),
    [({}, mx.bfloat16), ({"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 80}, mx.float32)],
)
def test_qk_norm(changes, dtype, rope, window):
    fused = qk_norm_of(changes, dtype, rope, window)
    for rows in (1, 3, 32):
        assert_matches(fused, example(fused, rows, dtype))  # at positions all through the context


MAKERS = {
    "experts": lambda: experts_of(SMALL, clamp=0.7),
    "router": lambda: router_of(SMALL | {"num_experts": 70}),
    "add_norm": lambda: add_norm_of(SMALL),
    "qk_norm": lambda: qk_norm_of({"num_attention_heads": 2, "num_key_value_heads": 1}, window=4),
}
DIFFERS = "differs from the stock operations"


def unsafe(*case):
    return pytest.param(*case, marks=emulator_only)


@pytest.mark.parametrize(
    ("kind", "file", "right", "wrong", "fault"),
    [
        ("experts", "experts.h", "words[word + 1] << (32 - shift)", "0u", DIFFERS),
        ("experts", "experts.h", "from_lane(own_start, HELD + s)", "from_lane(own_start, s)", DIFFERS),
        unsafe("experts", "experts.h", "!= pair / TOP_K", "!= 0", "failed to run"),
        ("experts", "gate_up.kernel", "if (up < -limit) up = -limit;", "", DIFFERS),
        ("experts", "down.kernel", "scores[pair]", "scores[pair % TOP_K]", DIFFERS),
        ("router", "router_select.kernel", " + bias[expert]", "", DIFFERS),
        ("add_norm", "add_norm.kernel", " * float(weight[column])", "", DIFFERS),
        ("add_norm", "add_norm.kernel", "constexpr int EACH", "constexpr innt EACH", "failed to run"),
        ("qk_norm", "qk_norm.kernel", "positions[row]", "positions[0]", DIFFERS),
        ("qk_norm", "qk_norm.kernel", "= past_values[i]", "= past_keys[i]", DIFFERS),
        unsafe("router", "router_select.kernel", "sync_group();", "", "failed to run"),
        unsafe("experts", "down.kernel", "thread_id < rows * OUTPUTS", "thread_id <= rows * OUTPUTS", "failed to run"),
        unsafe("qk_norm", "qk_norm.kernel", "const IN_DEVICE T* source", "const T* source", "failed to run"),
    ],
)
def test_planted_faults_are_caught(monkeypatch, tmp_path, kind, file, right, wrong, fault):
    device.fix_races(monkeypatch)
    assert try_kernel([MAKERS[kind]()], mx.bfloat16).row_counts == list(ROW_COUNTS)
    device.plant(monkeypatch, tmp_path, file, right, wrong)
    outcome = try_kernel([MAKERS[kind]()], mx.bfloat16)
    assert outcome.fault and fault in outcome.fault and not outcome.row_counts
