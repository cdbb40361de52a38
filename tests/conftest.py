import os

import pytest

import exaone_mlx
from tests import checkpoints
from tests.naive import Naive

pytest.register_assert_rewrite("tests.clients", "tests.contexts", "tests.processes")

# Equal tokens need true float32; MLX would otherwise use TF32 on GPUs that have it.
os.environ["MLX_ENABLE_TF32"] = "0"


@pytest.fixture(scope="session", autouse=True)
def own_kernel_verdicts(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def demo():
    with exaone_mlx.load() as llm:
        yield llm


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def second_folder(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("second"), checkpoints.SECOND)


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    with exaone_mlx.load(tiny_folder, prompt_cache_bytes=0) as llm:
        yield llm


@pytest.fixture(scope="session")
def naive(tiny_folder):
    return Naive(tiny_folder)


@pytest.fixture(scope="session")
def converted_demo(tmp_path_factory):
    return exaone_mlx.convert(None, tmp_path_factory.mktemp("converted") / "demo")
