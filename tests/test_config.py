import mlx.core as mx
import pytest

from exaone_mlx import CheckpointError
from exaone_mlx.checkpoint.files import Entry, Files
from exaone_mlx.checkpoint.loader import StoredWeights, build_model, placeholder_layout, weight_bytes
from exaone_mlx.config import Config, LayerSpec
from exaone_mlx.model.synthetic import REAL_WIDTH, raw_config
from tests.support.real_models import CONFIG_2_0, CONFIG_236B, CONFIG_236B_AT_FIRST, FIRST_GENERATION, SECOND_GENERATION
from tools.models.checkpoints import TINY, tensor_shapes


def without(*names):
    return {key: value for key, value in TINY.items() if key not in names}


@pytest.mark.parametrize(
    "spelling",
    [
        without("is_moe_layer"),
        without("mlp_layer_types"),
        without("is_moe_layer", "mlp_layer_types") | {"first_k_dense_replace": 1},
        without("layer_types"),
        without("layer_types") | {"sliding_window_pattern": 4},
        without("sliding_window", "layer_types") | {"sliding_windows": [16, 16, 16, 0]},
        without("rope_parameters") | {"rope_theta": 1e6, "rope_scaling": None},
    ],
)
def test_every_spelling_describes_the_same_model(spelling):
    config = Config.parse(spelling)
    assert config == Config.parse(TINY)
    assert config.layers == (LayerSpec(16, True, False), *[LayerSpec(16, True, True)] * 2, LayerSpec(None, False, True))


def test_head_dim_is_derived():
    assert Config.parse(without("head_dim")).head_dim == 16


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4, "rope_theta": 1e6}}, "yarn"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"scoring_func": "softmax"}, "scoring_func"),
        ({"model_type": "llama"}, "model_type"),
        ({"layer_types": ["chunked_attention"] * 4}, "chunked_attention"),
        ({"sliding_windows": [16, 0, 16, 0]}, "disagree"),
        ({"swiglu_limits": [7.0]}, "swiglu_limits"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_experts": "8"}, "num_experts"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(change, named):
    with pytest.raises(CheckpointError, match=named):
        Config.parse(TINY | change)


class Headers(Files):
    name = "headers"
    read_range = version = None

    def __init__(self, config, shapes):
        self.raw_config = config
        self.entries = {
            name: Entry("", "F32" if name.endswith("bias") else "BF16", shape, 0) for name, shape in shapes.items()
        }


@pytest.mark.parametrize(
    ("spelling", "model"),
    [(CONFIG_236B, FIRST_GENERATION), (CONFIG_236B_AT_FIRST, FIRST_GENERATION), (CONFIG_2_0, SECOND_GENERATION)],
    ids=["236B", "236B at first", "2.0"],
)
def test_real_checkpoints_map_with_nothing_left_over(spelling, model):
    files, before = Headers(spelling, tensor_shapes(model.config)), mx.get_active_memory()
    assert len(files.entries) == model.tensors
    assert sum(entry.nbytes for entry in files.entries.values()) == model.nbytes
    weights = StoredWeights(placeholder_layout(files), mx.bfloat16, lazy=True)
    built = build_model(files.config, weights)
    assert built.mtp and not weights.unused
    assert weight_bytes(built) == pytest.approx(model.nbytes, rel=1e-3)
    assert mx.get_active_memory() - before < 2**26
    if model is SECOND_GENERATION:
        assert [layer.window for layer in files.config.layers[:3]] + [files.config.mtp.window] == [None, 4096, 128, 128]
        assert [i for i, layer in enumerate(files.config.layers) if layer.clamp == 7] == list(range(62, 78))


def test_the_planners_built_in_shape_is_the_real_one():
    assert Config.parse(raw_config(REAL_WIDTH)) == Config.parse(CONFIG_236B) == Config.parse(CONFIG_236B_AT_FIRST)
