"""`exaone-mlx bench`."""

import json

import pytest

from exaone_mlx import InputError
from exaone_mlx.bench import agent, agent_task, projection, scale, suite
from exaone_mlx.checkpoint.files import DEMO
from exaone_mlx.cli.main import main
from exaone_mlx.cli.running import running_servers
from exaone_mlx.machine import memory
from exaone_mlx.server.access import KEY_VARIABLE
from tests.support.processes import run


def test_bench_runs_both_engines(monkeypatch, capsys):
    monkeypatch.setitem(scale.SCALE_WIDTH, "vocab_size", 2048)  # the head is most of a model of two layers
    only = ["quantized, auto at 0.8", "depth 1, acceptance 0.8"]
    arguments = ["--layers", 2, "--repeats", 1, "--max-tokens", 24, "--json", "--only", *only]
    main(["bench", *map(str, arguments)])
    report = json.loads(capsys.readouterr().out)
    assert [row["name"] for row in report["measured"]] == only
    assert all(row["baseline"]["engine"] == "mlx-lm" and row["speedup"] > 0 for row in report["measured"])
    assert report["measured"][1]["acceptance_by_position"][0] > 0.4


def test_bench_on_a_model_with_real_prompts():
    only = ["auto, Korean", "start to end", "MTP window"]
    arguments = ["--model", DEMO, "--mtp-variants", "--repeats", 1, "--max-tokens", 12, "--only", *only]
    rows = [line.split("|")[1:-1] for line in run("-m", "exaone_mlx", "bench", *arguments).stdout.splitlines()]
    command, korean, variant = ([cell.strip() for cell in row] for row in rows[4:])
    assert command[0] == "command, start to end" and command[3].endswith("x mlx-lm")
    assert korean[0] == "auto, Korean" and korean[3].endswith("x mlx-lm")
    assert variant[0] == "depth 3, MTP window 128, RoPE" and len(variant[5].split()) == 3


def test_an_agents_task_is_replayed_for_both_servers(tmp_path, monkeypatch, capsys):
    lines = [f'value_{i} = "{i * i}"\n' for i in range(40)]
    agent_task.git(tmp_path, "init")
    for line in (0, 10, 30):
        lines[line] = "changed = True\n"
        (tmp_path / "한 file.py").write_text("".join(lines))
        agent_task.git(tmp_path, "add", ".")
        agent_task.git(tmp_path, "-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "-m", f"Edit {line}")
    for name in ("SYSTEM_PROMPT", "REASONING", "ANSWER", "MAX_COMMAND_OUTPUT"):
        monkeypatch.setattr(agent_task, name, 40)
    monkeypatch.setitem(scale.NARROW_WIDTH, "vocab_size", 2048)
    monkeypatch.setattr(scale, "retrain_tokenizer", lambda *_: None)  # which takes seconds
    monkeypatch.setenv(KEY_VARIABLE, "the key of the user's own server")
    ask = agent._ask

    def ask_a_server_that_no_chat_finds(url, *arguments):
        assert url not in [server.url for server in running_servers()]
        return ask(url, *arguments)

    monkeypatch.setattr(agent, "_ask", ask_a_server_that_no_chat_finds)

    main(["bench", "--only", "agent", "--repository", str(tmp_path), "--json"])
    report = json.loads(capsys.readouterr().out)
    ours, theirs = report["agent"]
    assert ours["requests"] == 10 and ours["context"] == theirs["context"]
    assert theirs["passes"]["prose"] + theirs["passes"]["calls"] == theirs["generated"]
    assert ours["passes"]["calls"] < theirs["passes"]["calls"] / 2
    assert ours["rows"]["prefill"] < theirs["rows"]["prefill"]
    assert "| mlx-lm, 6 bits" in suite.markdown(report)


def test_an_agents_task_needs_a_repository(tmp_path):
    with pytest.raises(InputError, match="git cannot read --repository"):
        agent_task.conversation(tmp_path, 1)


def test_an_agents_task_needs_an_edit_to_make_again(tmp_path):
    (tmp_path / "new.py").write_text("added = True\n")
    agent_task.git(tmp_path, "init")
    agent_task.git(tmp_path, "add", ".")
    agent_task.git(tmp_path, "-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "-m", "Add a file")
    with pytest.raises(InputError, match="changes an existing source file"):
        agent_task.conversation(tmp_path, 1)


def test_an_agents_task_is_refused_if_mlx_lm_could_not_hold_the_model(monkeypatch):
    monkeypatch.setattr(memory, "device_memory", lambda: 2**20)
    with pytest.raises(SystemExit, match="compares with mlx-lm.*streamed experts"):
        main(["bench", "--only", "agent", "--model", str(DEMO)])


def test_the_projection_gives_mlx_lms_published_speeds():
    passes = projection.mlx_lm_passes(cached=0, prompt=512, reply=1024)
    prefill, *steps = map(projection.mlx_lm_seconds, passes)
    assert (512 / prefill, 1024 / sum(steps)) == pytest.approx((318, 28.2), rel=0.01)
