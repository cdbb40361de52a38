"""The file of saved settings: how it is read, what wins over it, its mistakes, and saving to it."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from exaone_mlx import InputError
from exaone_mlx.bench.timing import open_url, server
from exaone_mlx.cli.main import main, parse_command
from exaone_mlx.cli.saved_settings import save_settings
from tools.rigs.servers import ROOT

FIRST = ROOT / "tests/fixtures/first_config.toml"


def changed_by_file(settings_file, content, *command):
    settings_file.unlink(missing_ok=True)
    defaults = vars(parse_command(*command))
    settings_file.write_bytes(content)
    return {name: value for name, value in vars(parse_command(*command)).items() if value != defaults[name]}


@pytest.mark.parametrize("start, ending", [(b"", b"\n"), (b"\xef\xbb\xbf", b"\r\n")])
def test_the_first_format_reads_as_it_always_has(settings_file, start, ending):
    content = start + FIRST.read_bytes().replace(b"\n", ending)
    settings = {
        "model": "mlx-community/K-EXAONE-236B-A23B-6bit",
        "drafter": "LGAI-EXAONE/K-EXAONE-236B-A23B",
        "revision": "main",
        "kv_bits": 8,
        "prompt_cache_dir": str(Path.home() / "캐시"),
        "prompt_cache_bytes": "0",
        "memory_limit": "120GB",
        "stream_experts": False,
    }
    options = {"top_p": 1.0, "max_tokens": 2**31 - 1, "num_draft_tokens": "auto"}
    options["template_args"] = {"preserve_thinking": True}
    chat = {"temperature": 1.0, "thinking": True, "markdown": False, "verbose": False, "stop": ["one", "two"]}
    chat["system_prompt"] = "한국어로 답하세요.\nBe brief."
    serve = {"temperature": 0.7, "thinking": False, "host": "localhost", "port": 8081, "api_key": "secret"}
    assert changed_by_file(settings_file, content, "chat") == settings | options | chat
    assert changed_by_file(settings_file, content, "serve") == settings | options | serve
    assert changed_by_file(settings_file, content, "score", "text") == settings
    assert changed_by_file(settings_file, content, "convert") == {"fit": "128GB"}
    assert changed_by_file(settings_file, content, "bench") == changed_by_file(settings_file, content, "doctor") == {}


def test_flags_win(settings_file, monkeypatch):
    shutil.copy(FIRST, settings_file)
    chat = parse_command("chat", "--temp", "0", "--stop", "three", "--markdown", "--no-think", "--verbose")
    assert (chat.temperature, chat.stop, chat.markdown, chat.thinking, chat.verbose) == (
        0,
        ["three"],
        True,
        False,
        True,
    )
    assert parse_command("serve", "--port", "8080").port == 8080  # though that is the default
    assert parse_command("serve", "--think").thinking is True
    assert parse_command("chat", "--load", "chat.json").system_prompt is None
    monkeypatch.setenv("EXAONE_MLX_API_KEY", "other")
    assert parse_command("serve").api_key == "other"


def test_an_adapter_stays_with_its_model(settings_file, tmp_path):
    settings_file.write_text(f'model = "{tmp_path}"\nadapter-path = "/tuned"\n[serve]\nmodel = "other/model"')
    assert parse_command("chat", "--model", f"{os.path.relpath(tmp_path)}/").adapter_path == "/tuned"
    assert parse_command("chat", "--model", "other/model").adapter_path is None
    assert parse_command("serve").adapter_path is None
    assert parse_command("serve", "--model", str(tmp_path)).adapter_path == "/tuned"


@pytest.mark.parametrize("trained", ["drafter.safetensors", "lora/adapters.drafter.safetensors"])
def test_lgs_saved_drafter_gives_way_to_a_trained_one(settings_file, tmp_path, trained):
    original = "LGAI-EXAONE/K-EXAONE-236B-A23B"
    (tmp_path / "lora").mkdir()
    (tmp_path / "lora/adapters.safetensors").touch()
    settings = f'model = "{tmp_path}"\nadapter-path = "{tmp_path}/lora"\n'
    settings_file.write_text(f'{settings}drafter = "{original}"')
    assert parse_command("chat").drafter == original
    (tmp_path / trained).touch()
    assert parse_command("chat").drafter is parse_command("train-drafter").drafter is None
    assert parse_command("chat", "--drafter", original).drafter == original
    settings_file.write_text(f'{settings}drafter = "/own.safetensors"')
    assert parse_command("chat").drafter == "/own.safetensors"


def test_a_model_that_is_named_wins_over_a_saved_server(settings_file):
    settings_file.write_text('url = "http://127.0.0.1:8081/v1"')
    assert parse_command("chat").url == "http://127.0.0.1:8081"
    assert parse_command("chat", "--model", "other/model").url is None


@pytest.mark.parametrize(
    "saved, flags",
    [
        ("no-server = true", ["--url", "http://127.0.0.1:8081"]),
        ("resume = true", ["--prompt", "Hello"]),
        ('load = "/chat.json"', ["--prompt-file", "question.txt"]),
    ],
)
def test_a_saved_value_gives_way_to_a_flag_that_it_contradicts(settings_file, saved, flags):
    assert changed_by_file(settings_file, saved.encode(), "generate")
    assert not changed_by_file(settings_file, saved.encode(), "generate", *flags)


def test_the_saved_cache_on_disk_gives_way_to_no_history_and_to_several_ranks(settings_file, monkeypatch):
    settings_file.write_text('prompt-cache-dir = "/prompts"\n[chat]\nno-history = true')
    assert parse_command("chat").prompt_cache_dir is parse_command("generate", "--no-history").prompt_cache_dir is None
    assert parse_command("chat", "--history").prompt_cache_dir == parse_command("serve").prompt_cache_dir == "/prompts"
    assert parse_command("chat", "--prompt-cache-dir", "/named").prompt_cache_dir == "/named"
    assert not parse_command("generate").history and parse_command("generate", "--history").history
    monkeypatch.setenv("MLX_RANK", "0")
    assert parse_command("serve").prompt_cache_dir is None


def test_a_model_that_has_gone_does_not_stop_a_command_that_names_another(settings_file):
    settings_file.write_text('model = "/gone"')
    assert parse_command("chat", "--model", "other/model").model == "other/model"


@pytest.mark.parametrize(
    ("mistake", "said"),
    [
        ("tmep = 0.7", "tmep: no such flag .*did you mean temp"),
        ("[sevre]\nport = 1", "sevre: no such command; did you mean serve"),
        ("[[serve]]", "serve: is a command, so it must be a table"),
        ("chat.port = 1", "port: no such flag in exaone-mlx chat"),
        ("help = true", "help: no such flag"),
        ("temp = 0,7", "Expected newline"),
        ("model = “a/b”", "Invalid value.*straight quotes"),
        ('system-prompt = """never\nclosed', "Unterminated"),
        ("seed = 2", "Cannot overwrite"),
        ("top_k = 2", "top_k: top-k already sets this"),
        ('temp = "warm"', "temp: 'warm' is not a number"),
        ("max-tokens = 32.768", "max-tokens: '32.768' is not a token limit"),
        ("max-tokens = 0", "max-tokens: .*at least 1"),
        ("top-p = 7", "top-p: .*from 0 to 1"),
        ("kv-bits = 5", "kv-bits: must be one of 4, 8"),
        ("memory-limit = 128", "memory-limit: .*needs a unit"),
        ('no-think = "false"', "no-think: must be true or false"),
        ('verbose = "no"', "verbose: must be true or false"),
        ("system-prompt = 3.10", "system-prompt: must be in quotes"),
        ('stop = [\n"a",\n1]', "stop: must be in quotes"),
        ('model = ["a/b"]', "model: takes one value"),
        ('model = "K-EXAONE-mlx"', "model: a saved path must start with"),
        ('prompt-cache-dir = "$HOME/cache"', "prompt-cache-dir: a saved path must start with"),
        ('model = "/gone"', "model: /gone is neither"),
        ('draft-model = "a/b"', "draft-model: .*not supported"),
    ],
)
def test_a_mistake_is_named_with_its_line(settings_file, mistake, said):
    settings_file.write_text(f'# temp\nseed = 1\ntop-k = 1\nregex = """\ntop-p = 1\n"""\n\n{mistake}\n')
    with pytest.raises(SystemExit, match=f"^error: {re.escape(str(settings_file))}, line 8: {said}"):
        main(["chat"])


def test_a_command_runs_with_what_is_saved(settings_file, tiny_folder, capsys):
    save_settings({"model": tiny_folder, "max_tokens": 3})
    settings_file.write_text(settings_file.read_text() + "[generate]\njson = true\n")
    with open(os.devnull) as empty, pytest.MonkeyPatch.context() as patch:
        patch.setattr("sys.stdin", empty)
        main(["generate", "-p", "Hello"])
    out, err = capsys.readouterr()
    assert len(json.loads(out)["tokens"]) == 3 and "demo" not in err


def test_the_benchmarks_server_ignores_the_file(settings_file):
    settings_file.write_text('served-model-name = "saved"')
    with server(["-m", "exaone_mlx", "serve"]) as url, open_url(f"{url}/v1/models") as response:
        assert json.load(response)["data"][0]["id"] == "demo"


def test_saving_keeps_the_rest_of_the_file(settings_file, tmp_path):
    before = '# Mine\nmodel = "a/b"  # the big one\ntop_p = 0.5\ndrafter = "c/d"\n\n[serve]\nport = 1  # free\n'
    (tmp_path / "dotfile").write_text(before)
    settings_file.symlink_to(tmp_path / "dotfile")
    save_settings({"model": Path('/모델 "1"'), "top-p": 0.9, "drafter": None, "revision": None, "kv_bits": 8})
    after = '# Mine\nmodel = "/모델 \\"1\\""  # the big one\ntop_p = 0.9\nkv-bits = 8\n\n[serve]\nport = 1  # free\n'
    assert settings_file.is_symlink() and settings_file.read_text() == after
    assert settings_file.stat().st_mode & 0o777 == 0o600


def test_saving_leaves_a_damaged_file_as_it_is(settings_file):
    settings_file.write_text("temp = 0,7\n")
    with pytest.raises(InputError, match="line 1"):
        save_settings({"model": "a/b"})
    assert settings_file.read_text() == "temp = 0,7\n"
