"""What each coding agent must be told of a server. `launch` runs the agents with this, and the page shows it.

None of it holds the API key: each agent reads that from a variable.
"""

import json
import shlex
from typing import NamedTuple

from ..config import Json
from .access import KEY_VARIABLE

PROVIDER = "exaone"
MAX_OUTPUT_TOKENS = 8192


class Target(NamedTuple):
    url: str
    model: str
    context: int
    needs_key: bool

    @property
    def output_limit(self) -> int:
        """An agent keeps this much of the context free for a reply."""
        return min(MAX_OUTPUT_TOKENS, self.context // 4)


def codex_settings(server: Target) -> list[str]:
    """Lines of TOML, for Codex's config.toml or its --config flag."""
    provider = {"name": "exaone-mlx", "base_url": f"{server.url}/v1", "wire_api": "responses"}
    if server.needs_key:
        provider["env_key"] = KEY_VARIABLE
    settings = {
        "model": server.model,
        "model_provider": PROVIDER,
        "model_context_window": server.context,
        "model_auto_compact_token_limit": server.context * 2 // 3,  # Codex's estimate of the tokens can be far too low
        **{f"model_providers.{PROVIDER}.{name}": value for name, value in provider.items()},
    }
    return [f"{name} = {json.dumps(value, ensure_ascii=False)}" for name, value in settings.items()]


def claude_variables(server: Target) -> dict[str, str]:
    """All but ANTHROPIC_AUTH_TOKEN, which holds the key."""
    return {
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_MODEL": server.model,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(server.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(server.output_limit),
        "CLAUDE_CODE_PROVIDER_MANAGED_BY_HOST": "1",  # or an address in its settings.json would win over this one
    }


def opencode_settings(server: Target) -> Json:
    model = f"{PROVIDER}/{server.model}"
    options = {"baseURL": f"{server.url}/v1", "apiKey": f"{{env:{KEY_VARIABLE}}}" if server.needs_key else "none"}
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "exaone-mlx",
        "options": options | {"timeout": False},  # a long prompt can take many minutes
        "models": {server.model: {"limit": {"context": server.context, "output": server.output_limit}}},
    }
    return {
        "provider": {PROVIDER: provider},
        "enabled_providers": [PROVIDER],
        "model": model,
        "small_model": model,  # for titles
        # What it keeps beside a summary. It counts four characters as a token, so this can be four times as much.
        "compaction": {"preserve_recent_tokens": server.context // 16},
    }


def settings_to_copy(server: Target) -> list[Json]:
    """For the page: each agent's settings as text, and the place where they go."""
    key = f'"${KEY_VARIABLE}"' if server.needs_key else "none"
    variables = [f"{name}={shlex.quote(value)}" for name, value in claude_variables(server).items()]
    opencode = json.dumps(opencode_settings(server), indent=2, ensure_ascii=False)
    return [
        {"name": "Codex", "place": "top of ~/.codex/config.toml", "text": "\n".join(codex_settings(server))},
        {
            "name": "Claude Code",
            "place": "shell",
            "text": " \\\n".join([*variables, f"ANTHROPIC_AUTH_TOKEN={key}", "claude"]),
        },
        {"name": "OpenCode", "place": "opencode.json", "text": opencode},
    ]
