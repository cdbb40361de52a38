"""What calibration learns from, and what it measures, against the numpy model."""

from collections import defaultdict
from types import SimpleNamespace
from unittest import mock

import mlx.core as mx
import numpy as np
import pytest

from exaone_mlx import convert
from exaone_mlx.converter import corpus, tensors
from exaone_mlx.converter.plan import Plan
from exaone_mlx.converter.rounding import FullFeedback, Inputs, round_to_nearest, round_with_feedback
from exaone_mlx.model.linear import Format
from tests.support.conversions import weights
from tests.support.naive import Naive
from tools.models import checkpoints
from tools.models.checkpoints import TINY, WINDOW, tokens

CALIBRATION = [[1023, 1024, *tokens(88, 1)], tokens(60, 2)]
HELD_OUT = [tokens(40, 3), tokens(25, 4)]
# One dense layer and one of experts.
CONFIG = {key: value for key, value in TINY.items() if key not in ("is_moe_layer", "sliding_window_pattern")} | {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention"] * 2,
    "sliding_windows": [WINDOW] * 2,
    "mlp_layer_types": ["dense", "sparse"],
}
LAYER = "model.layers.1"


class Watched(Naive):
    """Keeps the input of every matrix and norm, by name."""

    def __init__(self, folder, documents):
        super().__init__(folder)
        self.seen = defaultdict(list)
        for document in documents:
            hidden = self.hidden(document)
            self.linear(hidden, "lm_head")
            self.mtp(np.roll(document, -1), hidden)
        self.inputs = {name: np.concatenate(arrays) for name, arrays in self.seen.items()}

    def linear(self, x, name):
        self.seen[name].append(x)
        return super().linear(x, name)

    def norm(self, x, name):
        if x.ndim == 2:
            self.seen[name].append(x)
        return super().norm(x, name)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("source"), CONFIG)


@pytest.fixture(scope="module")
def model(source):
    return Watched(source, CALIBRATION)


@pytest.fixture(scope="module")
def conversion(source, tmp_path_factory):
    return convert_with(HELD_OUT, source, tmp_path_factory.mktemp("converted") / "out")


def convert_with(held_out_text, source, out):
    """Also gives what rounding was told of each matrix's inputs, and the sensitivities that the plan was told."""
    with (
        mock.patch.object(corpus, "bundled", lambda _, held_out: list(held_out_text if held_out else CALIBRATION)),
        mock.patch.object(tensors, "PIECE_WEIGHTS", 1024 * CONFIG["hidden_size"]),  # the embedding has two pieces
        mock.patch.object(Inputs, "from_moments", wraps=Inputs.from_moments) as moments,
        mock.patch.object(Inputs, "from_samples", wraps=Inputs.from_samples) as samples,
        mock.patch.object(Plan, "decide", autospec=True, side_effect=Plan.decide) as decide,
    ):
        report = convert(source, out).report
    return SimpleNamespace(
        path=out,
        report=report,
        moments=[np.array(call.args[0]) for call in moments.call_args_list],
        mean_squares=[np.array(call.args[1]) for call in samples.call_args_list],
        sensitivities=decide.call_args.args[0].measured,
    )


def is_among(expected, arrays):
    return any(array.shape == expected.shape and np.allclose(array, expected, 1e-3, 1e-4) for array in arrays)


def routing_scores(model):
    """[tokens, experts], and 0 where an expert was not chosen."""
    scores = 1 / (1 + np.exp(-model.linear(model.inputs[f"{LAYER}.mlp.gate"], f"{LAYER}.mlp.gate")))
    ranking = scores + model.w[f"{LAYER}.mlp.e_score_correction_bias"]
    scores *= ranking >= np.sort(ranking)[:, [-CONFIG["num_experts_per_tok"]]]
    return scores * CONFIG["routed_scaling_factor"] / scores.sum(-1, keepdims=True)


def test_the_held_out_text_changes_the_report_and_nothing_else(source, conversion, tmp_path):
    other = convert_with([tokens(200, 5)], source, tmp_path / "out")
    assert weights(other.path) == weights(conversion.path) and other.sensitivities == conversion.sensitivities
    assert (conversion.report.tokens, other.report.tokens) == (65, 200)


def test_each_matrix_is_rounded_for_its_inputs_in_the_original_model(model, conversion):
    names = [name for name in model.inputs if name.endswith(("proj", "fc", "head")) and ".experts." not in name]
    assert len(names) == 3 * 7 + 2
    for name in names:
        x = model.inputs[name]
        assert is_among(x.T @ x / len(x), conversion.moments), name


def test_an_expert_is_rounded_for_its_own_tokens_by_their_scores_and_for_128_of_its_layers(model, conversion):
    x = model.inputs[f"{LAYER}.mlp.gate"]
    for expert, scores in enumerate(routing_scores(model).T):
        name, own_count = f"{LAYER}.mlp.experts.{expert}", np.count_nonzero(scores)
        model.mlp(x, name)
        activations = model.seen[f"{name}.down_proj"][-1]
        for inputs, borrowed in ((x, x), (activations, activations[:128])):
            own = np.average(inputs**2, axis=0, weights=scores**2)
            expected = (own_count * own + 128 * np.mean(borrowed**2, axis=0)) / (own_count + 128)
            assert is_among(expected, conversion.mean_squares), name


def relative_error(model, name, scores, residual):
    """For each token: the squared error of `name` at 4 bits, over the squares of its residual and its output."""
    x, exact = model.inputs[name], model.w[f"{name}.weight"]
    rounded = np.array(mx.dequantize(*mx.quantize(mx.array(exact, mx.float32), 64, 4), 64, 4))
    error, output = (np.square(scores * (x @ matrix.T)).sum(-1) for matrix in (rounded - exact, exact))
    return error / (np.square(residual).sum(-1) + output)


@pytest.mark.parametrize(
    ("matrix", "norm"),
    [("self_attn.o_proj", "input_layernorm"), ("mlp.shared_experts.down_proj", "post_attention_layernorm")],
)
def test_a_sensitivity_is_the_error_that_4_bits_add_to_the_hidden_state(model, conversion, matrix, norm):
    errors = relative_error(model, f"{LAYER}.{matrix}", 1, model.inputs[f"{LAYER}.{norm}"])
    assert conversion.sensitivities[f"{LAYER}.{matrix}"] == pytest.approx(errors.mean(), rel=0.01)


def test_the_experts_sensitivity_is_the_sum_of_their_errors(model, conversion):
    shared = model.mlp(model.inputs[f"{LAYER}.mlp.gate"], f"{LAYER}.mlp.shared_experts")
    residual, total = model.inputs[f"{LAYER}.post_attention_layernorm"] + shared, 0
    for expert, scores in enumerate(routing_scores(model).T):
        name, rows = f"{LAYER}.mlp.experts.{expert}.down_proj", scores > 0
        total += relative_error(model, name, scores[rows, None], residual[rows]).sum()
    measured = conversion.sensitivities[f"{LAYER}.mlp.switch_mlp.down_proj"]
    assert measured == pytest.approx(total / len(residual), rel=0.01)


@pytest.mark.parametrize(("bits", "optimum"), [(2, 0.1188), (3, 0.03744), (4, 0.01154)])
def test_fitted_grids_beat_the_best_single_grid_for_normal_weights_of_any_size(bits, optimum):
    """The optimum is from Max, "Quantizing for minimum distortion" (1960). Inputs are white, so feedback is idle."""
    normal = mx.random.normal((200, 128), key=mx.random.key(0))
    white, format = Inputs.from_moments(mx.eye(128), 1000, 0.25), Format(bits, 64)

    def error(packed, spread=1):
        return mx.square(tensors.restored(packed) / spread - normal).mean().item()

    small, large = (error(round_with_feedback(x * normal, white, format, mx.float32), x) for x in (0.02, 50))
    assert small == pytest.approx(large, rel=1e-3)
    assert small < 0.93 * min(optimum, error(round_to_nearest(normal, format, mx.float32)))


def test_full_feedback_shifts_each_column_by_least_squares():
    rng = np.random.default_rng(0)
    x, errors = rng.normal(size=(40, 12)) @ rng.normal(size=(12, 12)), rng.normal(size=(12, 5))
    moments = x.T @ x / 40 + np.eye(12)
    feedback = FullFeedback.of(mx.array(moments), mx.array(np.diag(moments).copy()))
    carried = feedback.start(5)
    for column in reversed(range(12)):
        free, rounded, block = slice(0, column + 1), slice(column + 1, None), slice(column, column + 1)
        best = np.linalg.solve(moments[free, free], moments[free, rounded] @ errors[rounded])
        np.testing.assert_allclose(feedback.shift(carried, block), best[block], atol=1e-3)
        carried = feedback.carry(carried, block, mx.array(errors[block]))
