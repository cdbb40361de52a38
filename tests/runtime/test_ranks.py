"""Several ranks on loopback."""

import json
import signal

import pytest

from exaone_mlx import convert, load
from exaone_mlx.checkpoint.loader import weight_bytes
from tests.support.clients import CHAT, ENDLESS, TEXT, answer_now, post
from tests.support.processes import PATIENT, launch, ranks, run
from tools.demo.conversations import user
from tools.models import checkpoints
from tools.models.checkpoints import SECOND, tensors_of
from tools.rigs.servers import Server

PROMPT = "The quick brown fox jumps over the lazy dog, and the river keeps the morning light. " * 2


@pytest.fixture(scope="module")
def quantized(second_folder, tmp_path_factory):
    return convert(second_folder, tmp_path_factory.mktemp("ranks") / "out", calibration=False, macs=4).path


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("model", ["second_folder", "quantized"])
def test_the_server_gives_one_ranks_tokens(request, tmp_path, model, count):
    folder = request.getfixturevalue(model)
    with (
        load(folder) as alone,
        ranks(tmp_path, [[*PATIENT, "-m", "exaone_mlx", "serve", "--model", folder, "--port", 0]] * count) as processes,
    ):
        server = Server(processes[0], tmp_path / "0.log")
        model = alone.worker.engine.model
        replicated = sum(map(weight_bytes, (model.embedding, model.head, model.mtp.fc)))
        sliced = weight_bytes(model) - replicated
        assert server.metric("memory_bytes") < 1.1 * (replicated + sliced / count)
        assert server.call("/unload", {})[0] == 409 and server.call("/status")[1]["idle_unload_seconds"] is None
        post(server, ENDLESS | {"max_tokens": 3000}).close()
        for options in ({"temperature": 0, "num_draft_tokens": 3}, {"seed": 1}, {"seed": 2, "num_draft_tokens": 0}):
            prompts = [PROMPT, PROMPT[:20]]
            _, body = server.call(TEXT, {"prompt": prompts, "max_tokens": 20, **options})
            assert [c["text"] for c in body["choices"]] == [
                r.text for r in alone.generate_batch(prompts, max_tokens=20, **options)
            ]
        assert body["usage"]["prompt_tokens_details"]["cached_tokens"] > 0
        options = {"max_tokens": 12, "seed": 1, "thinking_budget": 3}
        message = server.call(CHAT, {"messages": [user(PROMPT)], **options})[1]["choices"][0]["message"]
        assert message["content"] == alone.chat([user(PROMPT)], **options).text
        assert '"content": "Z"' in answer_now(server, CHAT)[1]
        assert server.metric('tokens_total{kind="accepted"}') > 0
        choices = [f"{PROMPT[:40]} yes", f"{PROMPT[:40]} or no"]
        _, body = server.call(TEXT, {"prompt": choices, "echo": True, "logprobs": 1, "max_tokens": 0})
        for text, choice in zip(choices, body["choices"], strict=True):
            tolerance = 1e-4 if model.dtype.size == 4 else 0.1
            assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(alone.score(text).logprobs, abs=tolerance)
        processes[0].send_signal(signal.SIGTERM)
        assert [process.wait(120) for process in processes] == [0] * count
    assert not any((tmp_path / f"{rank}.log").read_text() for rank in range(1, count))


@pytest.mark.parametrize(
    ("count", "model", "sampling"), [(2, "second_folder", ["--temp", 0]), (4, "quantized", ["--seed", 1])]
)
def test_generate_under_mlx_launch(request, count, model, sampling):
    arguments = [
        "generate.py",
        "--model",
        request.getfixturevalue(model),
        "-p",
        PROMPT,
        "-m",
        24,
        "--json",
        "--num-draft-tokens",
        2,
        *sampling,
    ]
    together = json.loads(launch(count, *PATIENT, *arguments).stdout)
    assert together["tokens"] == json.loads(run(*arguments).stdout)["tokens"] and together["stats"]["drafted"]


def test_two_reductions_a_layer(tmp_path, second_folder):
    script = f"""
import mlx.core as mx
from exaone_mlx import load
calls, all_sum = [], mx.distributed.all_sum
mx.distributed.all_sum = lambda x, **options: calls.append(x.ndim) or all_sum(x, **options)
load({str(second_folder)!r}).logits([200] * 5)
print(calls.count(2))"""
    with ranks(tmp_path, [["-c", script]] * 2) as processes:
        assert [process.wait(120) for process in processes] == [0, 0]
    assert (tmp_path / "0.log").read_text() == f"{2 * SECOND['num_hidden_layers']}\n"


@pytest.mark.parametrize(
    ("fault", "message"),
    [("three", "counts that work are 1, 2, 4"), ("other", "different checkpoints"), ("hole", "lacks model.layers.3")],
)
def test_refused_at_start(second_folder, tmp_path, fault, message):
    holed = {name: value for name, value in tensors_of(second_folder).items() if "layers.3." not in name}
    folders = {
        "three": [second_folder] * 3,
        "other": [second_folder, checkpoints.write(tmp_path / "other", SECOND, seed=1)],
        "hole": [checkpoints.write(tmp_path / "hole", SECOND, holed)] * 2,
    }[fault]
    with ranks(tmp_path, [["generate.py", "--model", folder, "-p", "a"] for folder in folders]) as processes:
        assert all(process.wait(120) == 1 for process in processes)
    assert message in (tmp_path / "0.log").read_text()


def test_different_chips_are_refused(second_folder, tmp_path):
    program = """
import os, sys, mlx.core as mx
from exaone_mlx.cli.main import main
chip = mx.device_info() | {"device_name": f"Apple M{2 + int(os.environ['MLX_RANK'])} Ultra"}
mx.device_info = lambda: chip
main(sys.argv[1:])"""
    with ranks(tmp_path, [["-c", program, "generate", "--model", second_folder, "-p", "a"]] * 2) as processes:
        assert all(process.wait(120) == 1 for process in processes)
    assert "different chips, systems or MLX versions (this is Apple M2 Ultra" in (tmp_path / "0.log").read_text()


@pytest.mark.parametrize(
    ("victim", "how", "busy"), [(1, signal.SIGKILL, True), (0, signal.SIGKILL, False), (1, signal.SIGSTOP, False)]
)
def test_when_a_rank_dies_the_other_exits_with_an_error(second_folder, tmp_path, victim, how, busy):
    command = ["-m", "exaone_mlx", "serve", "--model", second_folder, "--port", 0]
    with ranks(tmp_path, [command] * 2, EXAONE_MLX_RANK_TIMEOUT="5") as processes:
        server = Server(processes[0], tmp_path / "0.log")
        with post(server, ENDLESS | {"max_tokens": 3000 if busy else 1, "stream": True}) as connection:
            connection.recv(100)
            processes[victim].send_signal(how)
            assert processes[1 - victim].wait(120) == 1
    assert "is stopping" in (tmp_path / f"{1 - victim}.log").read_text()
