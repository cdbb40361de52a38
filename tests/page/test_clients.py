"""The settings that the page offers are for this server, and they work."""

import json
import tomllib

from tests.page.driver import ANSWER, KEY, clipboard
from tests.support.processes import run


def copied(page, client):
    fold = page.locator("#clients details", has=page.get_by_text(client, exact=True))
    fold.locator("summary").click()
    fold.get_by_role("button").click()
    return clipboard(page)


def test_the_agents_settings_are_for_this_server(page, server):
    context = server.call("/status")[1]["context_length"]
    codex = tomllib.loads(copied(page, "Codex"))
    assert (codex["model"], codex["model_context_window"]) == ("demo", context)
    assert codex["model_providers"]["exaone"]["base_url"] == f"{server.url}/v1"
    assert f"ANTHROPIC_BASE_URL={server.url} " in copied(page, "Claude Code")
    assert json.loads(copied(page, "OpenCode"))["provider"]["exaone"]["options"]["baseURL"] == f"{server.url}/v1"


def test_with_a_key_the_settings_name_its_variable_and_the_programs_run(tab, locked_server):
    tab.goto(locked_server.url)
    tab.fill("#key", KEY)
    tab.press("#key", "Enter")
    assert tomllib.loads(copied(tab, "Codex"))["model_providers"]["exaone"]["env_key"] == "EXAONE_MLX_API_KEY"
    assert 'ANTHROPIC_AUTH_TOKEN="$EXAONE_MLX_API_KEY"' in copied(tab, "Claude Code")
    for client in ("OpenAI SDK", "Anthropic SDK"):
        assert run("-c", copied(tab, client), EXAONE_MLX_API_KEY=KEY).stdout == f"{ANSWER}\n"
    assert KEY not in tab.content()
