"""The settings that the page offers are those of the manual, and they work."""

import re
import shlex
import tomllib

from tests.page.driver import ANSWER, KEY, clipboard
from tests.support.processes import run
from tools.rigs.servers import ROOT

MANUAL = (ROOT / "docs/serving.md").read_text()


def copied(page, client):
    fold = page.locator("#clients details", has=page.get_by_text(client, exact=True))
    fold.locator("summary").click()
    fold.get_by_role("button").click()
    return clipboard(page)


def words(command):
    return shlex.split(command.replace("\\\n", ""))


def test_the_agents_settings_are_those_of_the_manual(page, server):
    context = server.call("/v1/models")[1]["data"][0]["context_length"]
    ours = {"8080": server.port, "k-exaone": "demo", "65536": context, "43690": context * 2 // 3}
    manual = re.sub("|".join(ours), lambda match: str(ours[match[0]]), MANUAL)
    codex = re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1]
    claude_code = re.search(r"```sh\n(ANTHROPIC_BASE_URL.*?)```", manual, re.DOTALL)[1]
    assert tomllib.loads(copied(page, "Codex")) == tomllib.loads(codex)
    assert words(copied(page, "Claude Code")) == words(claude_code)


def test_with_a_key_the_settings_name_its_variable_and_the_programs_run(tab, locked_server):
    tab.goto(locked_server.url)
    tab.fill("#key", KEY)
    tab.press("#key", "Enter")
    assert tomllib.loads(copied(tab, "Codex"))["model_providers"]["exaone"]["env_key"] == "EXAONE_MLX_API_KEY"
    assert 'ANTHROPIC_AUTH_TOKEN="$EXAONE_MLX_API_KEY"' in copied(tab, "Claude Code")
    for client in ("OpenAI SDK", "Anthropic SDK"):
        assert run("-c", copied(tab, client), EXAONE_MLX_API_KEY=KEY).stdout == f"{ANSWER}\n"
    assert KEY not in tab.content()


def test_an_awkward_model_name_is_quoted(tab, server):
    name = '엑사원\'s "best" $HOME'
    status = server.call("/status")[1] | {"model": name}
    tab.route("**/status", lambda route: route.fulfill(json=status))
    tab.goto(server.url)
    assert tomllib.loads(copied(tab, "Codex"))["model"] == name
    assert f"ANTHROPIC_MODEL={name}" in words(copied(tab, "Claude Code"))


def test_claude_codes_output_limit_leaves_room_in_a_small_context(tab, server):
    status = server.call("/status")[1] | {"context_length": 4096}
    tab.route("**/status", lambda route: route.fulfill(json=status))
    tab.goto(server.url)
    assert "CLAUDE_CODE_MAX_OUTPUT_TOKENS=1024" in words(copied(tab, "Claude Code"))
