"""`launch`, with programs that print what they were given. `python -m tools.agents` runs the real ones."""

import json
import os
import subprocess
import sys
import tomllib

import pytest

from tests.support.processes import run
from tools.rigs.servers import serving

KEY, NAME = "the-users-own-key", '엑사원/"best" $HOME 😀'
PRINTER = f"""#!{sys.executable}
import json, os, sys
print(json.dumps([sys.argv[1:], dict(os.environ)]))
sys.exit(7)
"""


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    programs = tmp_path_factory.mktemp("programs")
    for name in ("codex", "claude", "opencode"):
        (programs / name).write_text(PRINTER)
        (programs / name).chmod(0o700)
    return {"PATH": f"{programs}:{os.environ['PATH']}", "XDG_CACHE_HOME": str(tmp_path_factory.mktemp("cache"))}


@pytest.fixture(scope="module")
def server(places, short_folder):
    with serving("--model", short_folder, "--api-key", KEY, "--served-model-name", NAME, **places) as server:
        server.context = server.call("/status", x_api_key=KEY)[1]["context_length"]
        yield server


def launched(*arguments, **environment):
    done = run("-m", "exaone_mlx", "launch", *arguments, **environment)
    assert done.returncode == 7, done.stderr
    return json.loads(done.stdout)


def test_codex(server, places):
    own = ["exec", "--help", "--", "--url"]
    arguments, environment = launched("codex", *own, **places)
    assert arguments[-4:] == own
    settings = tomllib.loads("\n".join(argument.removeprefix("--config=") for argument in arguments[:-4]))
    provider = settings["model_providers"][settings["model_provider"]]
    assert (settings["model"], settings["model_context_window"]) == (NAME, server.context)
    assert provider["base_url"] == f"{server.url}/v1"
    key = environment[provider["env_key"]]
    assert server.call("/status", x_api_key=key)[0] == 200 and key not in str(arguments)


def test_claude_code_loses_the_variables_of_other_providers(server, places):
    others = {"ANTHROPIC_API_KEY": "paid", "CLAUDE_CODE_USE_BEDROCK": "1"}
    arguments, environment = launched("claude", "-p", "Hello", **places, **others)
    assert arguments == ["-p", "Hello"] and not others.keys() & environment.keys()
    assert (environment["ANTHROPIC_BASE_URL"], environment["ANTHROPIC_MODEL"]) == (server.url, NAME)
    assert environment["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == str(server.context)
    assert environment["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] == str(server.context // 4)
    assert server.call("/status", x_api_key=environment["ANTHROPIC_AUTH_TOKEN"])[0] == 200


def test_opencode_with_a_server_that_is_known_only_by_its_address(server, places, tmp_path):
    elsewhere = places | {"XDG_CACHE_HOME": str(tmp_path), "EXAONE_MLX_API_KEY": KEY}
    _, environment = launched("--url", f"{server.url}/v1", "opencode", **elsewhere)
    settings = json.loads(environment["OPENCODE_CONFIG_CONTENT"])
    provider = settings["provider"]["exaone"]
    assert settings["model"] == settings["small_model"] == f"exaone/{NAME}"
    assert provider["models"][NAME]["limit"] == {"context": server.context, "output": server.context // 4}
    assert (provider["options"]["baseURL"], environment["EXAONE_MLX_API_KEY"]) == (f"{server.url}/v1", KEY)


def test_the_settings_that_the_page_offers_are_those_of_launch(server, places):
    codex, claude, opencode = (
        agent["text"] for agent in server.call(f"/agents?url={server.url}", x_api_key=KEY)[1]["agents"]
    )
    assert launched("codex", **places)[0] == [f"--config={line}" for line in codex.split("\n")]
    assert json.loads(launched("opencode", **places)[1]["OPENCODE_CONFIG_CONTENT"]) == json.loads(opencode)
    pasted = subprocess.run(claude, shell=True, capture_output=True, env=places | {"EXAONE_MLX_API_KEY": KEY})
    variables = {
        name: value for name, value in json.loads(pasted.stdout)[1].items() if name.startswith(("ANTH", "CLAUDE"))
    }
    assert variables.pop("ANTHROPIC_AUTH_TOKEN") == KEY and KEY not in codex + claude + opencode
    assert variables["ANTHROPIC_MODEL"] == NAME and variables.items() <= launched("claude", **places)[1].items()


def test_what_is_missing_is_named(places, tmp_path):
    no_server = run("-m", "exaone_mlx", "launch", "codex", **places | {"XDG_CACHE_HOME": str(tmp_path)})
    assert no_server.returncode == 1 and "`exaone-mlx serve` starts one" in no_server.stderr
    no_client = run("-m", "exaone_mlx", "launch", "codex", **places | {"PATH": str(tmp_path)})
    assert no_client.returncode == 1 and "npm install -g @openai/codex" in no_client.stderr
