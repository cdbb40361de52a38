"""How each agent is configured and run, and how the model calls its tools."""

import json
import subprocess
import sys
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from . import mcp_server

RUN_SECONDS = 1200


def call(name: str, **arguments: Any) -> str:
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}</tool_call>"


class Agent(ABC):
    package: ClassVar[str]
    program: ClassVar[str]
    compaction_request: ClassVar[str]  # words with which it asks for a summary
    idle_seconds: ClassVar[int]  # the idle timeout that it is given
    tables_that_fit: ClassVar[int]  # how many of the task's it reads before those that overflow
    has_tool_search: ClassVar[bool] = False
    flags_errors: ClassVar[bool] = False  # whether it marks the result of a call that failed

    def __init__(self, programs: Path, home: Path, folder: Path, environment: dict[str, str]) -> None:
        self.executable = programs / self.program
        self.home, self.folder, self.environment = home, folder, environment

    @abstractmethod
    def configure(self, url: str, context: int) -> None: ...

    @abstractmethod
    def arguments(self, message: str, resume: bool) -> list[str]: ...

    @abstractmethod
    def read(self, name: str) -> str: ...

    @abstractmethod
    def view(self, name: str) -> str: ...

    @abstractmethod
    def edit(self, name: str, old: str, new: str) -> str: ...

    def say(self, message: str, resume: bool) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [self.executable, *self.arguments(message, resume)],
            cwd=self.folder,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=RUN_SECONDS,
        )


CODEX_CONFIG = """
model = "k-exaone"
model_provider = "exaone"
model_catalog_json = "models.json"
model_context_window = {context}
model_auto_compact_token_limit = {compact_at}
approval_policy = "never"
sandbox_mode = "workspace-write"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false
features.apps = false

[model_providers.exaone]
name = "exaone-mlx"
base_url = "{url}/v1"
wire_api = "responses"
stream_idle_timeout_ms = {idle_ms}
stream_max_retries = 0

[mcp_servers.vault]
command = "{python}"
args = ["{mcp_server}"]
required = true
"""


class Codex(Agent):
    package = "@openai/codex@0.177.4"
    program = "codex"
    compaction_request = "CONTEXT CHECKPOINT COMPACTION"
    idle_seconds = 15
    tables_that_fit = 3
    has_tool_search = True

    def configure(self, url: str, context: int) -> None:
        folder = self.home / ".codex"
        folder.mkdir()
        config = CODEX_CONFIG.format(
            url=url,
            context=context,
            compact_at=context * 2 // 3,
            idle_ms=self.idle_seconds * 1000,
            python=sys.executable,
            mcp_server=mcp_server.__file__,
        )
        (folder / "config.toml").write_text(config)
        (folder / "models.json").write_text(json.dumps({"models": [self._searching_model()]}))

    def _searching_model(self) -> dict[str, Any]:
        """Codex offers its tool search only to a model in its catalog, so one of its own entries is renamed."""
        command = [self.executable, "debug", "models", "--bundled"]
        catalog = json.loads(subprocess.run(command, env=self.environment, capture_output=True, check=True).stdout)
        (model,) = [model for model in catalog["models"] if model["slug"] == "gpt-5.5"]
        return model | {"slug": "k-exaone", "upgrade": None}

    def arguments(self, message: str, resume: bool) -> list[str]:
        session = ["resume", "--last"] if resume else []
        return ["exec", "--skip-git-repo-check", *session, message]

    def read(self, name: str) -> str:
        return call("exec_command", cmd=f"cat {name}", login=False)

    def view(self, name: str) -> str:
        return call("view_image", path=str(self.folder / name))

    def edit(self, name: str, old: str, new: str) -> str:
        patch = f"*** Begin Patch\n*** Update File: {name}\n@@\n-{old}\n+{new}\n*** End Patch"
        return call("exec_command", cmd=f"apply_patch <<'EOF'\n{patch}\nEOF", login=False)


class ClaudeCode(Agent):
    package = "@anthropic-ai/claude-code@2.1.358"
    program = "claude"
    compaction_request = "create a detailed summary"
    idle_seconds = 15
    tables_that_fit = 1
    flags_errors = True

    def configure(self, url: str, context: int) -> None:
        idle_ms = str(self.idle_seconds * 1000)
        self.environment |= {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_AUTH_TOKEN": "none",
            "ANTHROPIC_MODEL": "k-exaone",
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(context),
            "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "8192",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_TELEMETRY": "1",
            "DISABLE_ERROR_REPORTING": "1",
            "DISABLE_AUTOUPDATER": "1",
            "CLAUDE_STREAM_IDLE_TIMEOUT_MS": idle_ms,
            "CLAUDE_BYTE_STREAM_IDLE_TIMEOUT_MS": idle_ms,
        }

    def arguments(self, message: str, resume: bool) -> list[str]:
        session = ["--continue"] if resume else []
        return ["--permission-mode", "acceptEdits", *session, "--print", message]

    def read(self, name: str) -> str:
        return call("Read", file_path=str(self.folder / name))

    def view(self, name: str) -> str:
        return self.read(name)

    def edit(self, name: str, old: str, new: str) -> str:
        return call("Edit", file_path=str(self.folder / name), old_string=old, new_string=new)


AGENTS: dict[str, type[Agent]] = {"codex": Codex, "claude": ClaudeCode}
