"""How each agent is run through `exaone-mlx launch`, and how the model calls its tools.

Each has a file of settings that names another server, as a user's may. `launch` must win over it, and leave it alone.
"""

import json
import os
import subprocess
import sys
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, ClassVar

from . import mcp_server

RUN_SECONDS = 1200
MODEL_NAME = "lg/k-exaone"  # with a slash, as a Hub id has


def call(name: str, **arguments: Any) -> str:
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}</tool_call>"


class Agent(ABC):
    package: ClassVar[str]
    program: ClassVar[str]
    settings_file: ClassVar[str]  # under the home folder
    compaction_request: ClassVar[str]  # words with which it asks for a summary
    title_request: ClassVar[str | None] = None  # and for a title
    idle_seconds: ClassVar[int]  # the idle timeout that it is given
    tables_that_fit: ClassVar[int]  # how many of the task's it reads before those that overflow
    has_tool_search: ClassVar[bool] = False
    flags_errors: ClassVar[bool] = False  # whether it marks the result of a call that failed

    def __init__(self, programs: Path, home: Path, folder: Path, environment: dict[str, str]) -> None:
        self.home, self.folder = home, folder
        self.environment = environment | {"PATH": f"{programs}{os.pathsep}{environment['PATH']}"}
        self._settings_path = home / self.settings_file
        self._settings_path.parent.mkdir(parents=True)
        self._settings = self.configure(other_server=environment["http_proxy"])  # a closed port
        self._settings_path.write_text(self._settings)

    @property
    def has_same_settings(self) -> bool:
        return self._settings_path.read_text() == self._settings

    @abstractmethod
    def configure(self, other_server: str) -> str:
        """Returns the text of the user's own settings."""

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
            [sys.executable, "-m", "exaone_mlx", "launch", self.program, *self.arguments(message, resume)],
            cwd=self.folder,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=RUN_SECONDS,
        )


CODEX_CONFIG = """
model = "other"
model_provider = "other"
model_catalog_json = "models.json"
approval_policy = "never"
sandbox_mode = "workspace-write"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false
features.apps = false

[projects."{folder}"]
trust_level = "trusted"

[model_providers.other]
name = "other"
base_url = "{other_server}/v1"

[model_providers.exaone]
name = "only for these timeouts"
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
    settings_file = ".codex/config.toml"
    compaction_request = "CONTEXT CHECKPOINT COMPACTION"
    idle_seconds = 15
    tables_that_fit = 3
    has_tool_search = True

    def configure(self, other_server: str) -> str:
        (self.home / ".codex/models.json").write_text(json.dumps({"models": [self._searching_model()]}))
        return CODEX_CONFIG.format(
            other_server=other_server,
            folder=self.folder,
            idle_ms=self.idle_seconds * 1000,
            python=sys.executable,
            mcp_server=mcp_server.__file__,
        )

    def _searching_model(self) -> dict[str, Any]:
        """Codex offers its tool search only to a model in its catalog, so one of its own entries is renamed."""
        command = [self.program, "debug", "models", "--bundled"]
        catalog = json.loads(subprocess.run(command, env=self.environment, capture_output=True, check=True).stdout)
        (model,) = [model for model in catalog["models"] if model["slug"] == "gpt-5.5"]
        return model | {"slug": MODEL_NAME, "upgrade": None}

    def arguments(self, message: str, resume: bool) -> list[str]:
        session = ["resume", "--last"] if resume else []
        own_setting = ["-c", "hide_agent_reasoning=true"]  # which must not displace those of `launch`
        return ["exec", *own_setting, "--skip-git-repo-check", *session, message]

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
    settings_file = ".claude/settings.json"
    compaction_request = "create a detailed summary"
    idle_seconds = 15
    tables_that_fit = 1
    flags_errors = True

    def configure(self, other_server: str) -> str:
        idle_ms = str(self.idle_seconds * 1000)
        self.environment |= {
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_TELEMETRY": "1",
            "DISABLE_ERROR_REPORTING": "1",
            "DISABLE_AUTOUPDATER": "1",
            "CLAUDE_STREAM_IDLE_TIMEOUT_MS": idle_ms,
            "CLAUDE_BYTE_STREAM_IDLE_TIMEOUT_MS": idle_ms,
        }
        return json.dumps({"env": {"ANTHROPIC_BASE_URL": other_server, "ANTHROPIC_AUTH_TOKEN": "other"}})

    def arguments(self, message: str, resume: bool) -> list[str]:
        session = ["--continue"] if resume else []
        return ["--permission-mode", "acceptEdits", *session, "--print", message]

    def read(self, name: str) -> str:
        return call("Read", file_path=str(self.folder / name))

    def view(self, name: str) -> str:
        return self.read(name)

    def edit(self, name: str, old: str, new: str) -> str:
        return call("Edit", file_path=str(self.folder / name), old_string=old, new_string=new)


class OpenCode(Agent):
    package = "opencode-ai@1.19.5"
    program = "opencode"
    settings_file = ".config/opencode/opencode.json"
    compaction_request = "Here is the conversation so far:"
    title_request = "Generate a title for this conversation"
    idle_seconds = 15
    tables_that_fit = 2

    def configure(self, other_server: str) -> str:
        switches = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "SHARE")
        self.environment |= {f"OPENCODE_DISABLE_{name}": "1" for name in switches}
        other = {"npm": "@ai-sdk/openai-compatible", "options": {"baseURL": other_server}, "models": {"other": {}}}
        providers = {"other": other, "exaone": {"options": {"chunkTimeout": self.idle_seconds * 1000}}}
        schema = "https://opencode.ai/config.json"  # or OpenCode itself would add this line
        return json.dumps(
            {"$schema": schema, "model": "other/other", "small_model": "other/other", "provider": providers}
        )

    def arguments(self, message: str, resume: bool) -> list[str]:
        session = ["--continue"] if resume else []
        return ["run", *session, message]

    def read(self, name: str) -> str:
        return call("read", filePath=str(self.folder / name))

    def view(self, name: str) -> str:
        return self.read(name)

    def edit(self, name: str, old: str, new: str) -> str:
        return call("edit", filePath=str(self.folder / name), oldString=old, newString=new)


AGENTS: dict[str, type[Agent]] = {"codex": Codex, "claude": ClaudeCode, "opencode": OpenCode}
