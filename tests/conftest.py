import gc
import os
import pickle
import shutil
import sys

import pytest
from filelock import FileLock
from threadpoolctl import threadpool_limits

import exaone_mlx
from tests.support import cpu_compiler
from tests.support.conversions import a_quarter_of_the_bundled_text
from tests.support.naive import Naive
from tools.models import checkpoints

pytest.register_assert_rewrite("tests.support.clients", "tests.support.contexts")

# Equal tokens need true float32; MLX would otherwise use TF32 on GPUs that have it.
os.environ["MLX_ENABLE_TF32"] = "0"
WORKER = os.environ.get("PYTEST_XDIST_WORKER")


def pytest_collection_finish():
    threadpool_limits(1)  # the numpy model's matrices are too small to share, so other threads would only spin
    gc.freeze()  # or every full collection walks the API clients' and transformers' modules again


@pytest.fixture(scope="session", autouse=True)
def own_cpu_kernels(pytestconfig):
    if sys.platform == "linux" and shutil.which("g++"):
        cpu_compiler.keep_kernels_in(pytestconfig.cache.mkdir(WORKER or "main"))


@pytest.fixture(scope="session", autouse=True)
def own_kernel_verdicts(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def no_saved_settings(tmp_path_factory):
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("config"))


@pytest.fixture
def settings_file(tmp_path, monkeypatch):
    """Where this test's saved settings go. The file is not there yet."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    (tmp_path / "config/exaone-mlx").mkdir(parents=True)
    return tmp_path / "config/exaone-mlx/config.toml"


@pytest.fixture(autouse=True)
def shared_models_end_idle(request):
    """Or one would still be reading ahead while the next test counts calls or measures memory."""
    models = [request.getfixturevalue(name) for name in ("demo", "tiny", "short") if name in request.fixturenames]
    yield
    for llm in models:
        llm.wait_until_idle()


@pytest.fixture(scope="session")
def demo():
    with exaone_mlx.load() as llm:
        yield llm


@pytest.fixture
def scripted(demo, monkeypatch):
    from tests.support.scripted import Scripted

    server = Scripted(demo)
    monkeypatch.setattr(demo, "prepare", server.prepare)
    return server


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def second_folder(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("second"), checkpoints.SECOND)


@pytest.fixture(scope="session")
def short_folder(tmp_path_factory):
    """The tiny model, with a context that is soon filled."""
    config = checkpoints.TINY | {"max_position_embeddings": checkpoints.SHORT_CONTEXT}
    return checkpoints.write(tmp_path_factory.mktemp("short"), config)


@pytest.fixture(scope="session")
def short(short_folder):
    with exaone_mlx.load(short_folder) as llm:
        yield llm


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    with exaone_mlx.load(tiny_folder, prompt_cache_bytes=0) as llm:
        yield llm


@pytest.fixture(scope="session")
def naive(tiny_folder):
    return Naive(tiny_folder)


@pytest.fixture(scope="session")
def converted_demo(tmp_path_factory):
    """A conversion with default options, made once for all workers."""
    own = tmp_path_factory.getbasetemp()
    common = own.parent if WORKER else own
    result = common / "converted.pickle"
    with FileLock(common / "converted.lock"):
        if not result.exists():
            with a_quarter_of_the_bundled_text():
                result.write_bytes(pickle.dumps(exaone_mlx.convert(None, common / "converted/demo")))
    return pickle.loads(result.read_bytes())
