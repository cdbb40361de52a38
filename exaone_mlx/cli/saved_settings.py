"""The user's defaults for the commands, in one TOML file whose keys are the long flags' names.

The commands' own parsers say which keys exist and what they take, so a new flag can be saved with no change here.
"""

import argparse
import difflib
import json
import os
import re
import tomllib
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import ExaoneError, InputError, require
from ..server.access import KEY_VARIABLE
from ..support.process import launched_rank
from ..support.textfile import read_text

# The keys above the first table are for these commands. To `convert`, `bench` and `doctor`, --model means other things.
SHARING_COMMANDS = ("generate", "serve", "batch", "score", "train-drafter", "chat")
OF_THE_MODEL = ("drafter", "adapter_path", "revision", "served_model_name")  # these do not carry over to another model
# A flag, and the saved values that give way to it besides its own.
DISPLACES = {
    "ignore_chat_template": ("system_prompt",),
    "load": ("system_prompt", "thinking"),  # a saved chat has its own
    "resume": ("system_prompt", "thinking"),
    "model": ("url",),  # or that server's model would answer
    "url": ("server",),
    "prompt": ("load", "resume"),
    "prompt_file": ("load", "resume"),
    "json_schema": ("regex", "choice"),
    "regex": ("json_schema", "choice"),
    "choice": ("json_schema", "regex"),
}

Parsers = Callable[[str], argparse.ArgumentParser]  # gives a command's parser


class Saved(NamedTuple):
    keys: tuple[str, ...]  # its table, if it is in one, and its key
    value: Any


def settings_path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser() / "exaone-mlx" / "config.toml"


def save_settings(values: Mapping[str, Any]) -> Path:
    """Sets keys above the first table, and keeps the rest of the file as it is. None removes a key."""
    import tomlkit

    from ..checkpoint.writer import PRIVATE, write_file

    file = SettingsFile()
    document = tomlkit.parse(file.text)
    spellings = {_hyphenated(key): key for key in document}
    for name, value in values.items():
        key = spellings.get(_hyphenated(name), _hyphenated(name))
        if value is None:
            document.pop(key, None)
        else:
            document[key] = str(value) if isinstance(value, Path) else value
    target = file.path.resolve()  # a link into the user's dotfiles stays a link
    target.parent.mkdir(parents=True, exist_ok=True)
    write_file(target, tomlkit.dumps(document), PRIVATE)  # it may hold the API key
    return file.path


class SettingsFile:
    def __init__(self) -> None:
        self.path = settings_path()
        self.text = read_text(self.path) if os.path.lexists(self.path) else ""
        try:
            self.content = tomllib.loads(self.text)
        except tomllib.TOMLDecodeError as error:
            reason, _, place = str(error).rpartition(" (at ")
            line = re.match(r"line (\d+)", place)
            number = int(line[1]) if line else self._line_of(())
            example = 'a line is like temp = 0.7 or model = "~/K-EXAONE-mlx", with straight quotes'
            raise InputError(f"{self.path}, line {number}: {reason}; {example}") from None

    def table(self, command: str) -> list[Saved]:
        return [Saved((command, key), value) for key, value in self.content.get(command, {}).items()]

    def mistake(self, keys: tuple[str, ...], problem: object) -> InputError:
        return InputError(f"{self.path}, line {self._line_of(keys)}: {keys[-1]}: {problem}")

    def _line_of(self, keys: tuple[str, ...]) -> int:
        """Where a key's statement starts, or with no key the unfinished one. TOML's parsers keep no line numbers."""
        lines, start = self.text.split("\n"), 1
        for end in range(1, len(lines) + 1):
            with suppress(tomllib.TOMLDecodeError):
                table = tomllib.loads("\n".join(lines[:end]))
                for key in keys[:-1]:
                    table = table.get(key, {})
                if keys and keys[-1] in table:
                    break
                start = end + 1
        return start


def parse_over_saved(
    command: str, arguments: list[str], commands: Collection[str], parsers: Parsers
) -> argparse.Namespace:
    """A command's arguments: its flags, over its table, over the keys above the first table, over its defaults."""
    file, parser = SettingsFile(), parsers(command)
    shared = _converted(file, _shared_keys(file, command, _flags_of(parser), commands, parsers), parser)
    own = _converted(file, file.table(command), parser)
    if command == "generate":  # with no prompt it is a chat, which must not keep a history that the user turned off
        of_history = [entry for entry in file.table("chat") if entry.keys[-1].endswith("history")]
        shared |= _converted(file, of_history, parser)

    # argparse gives no default to a name that is there already, so a name that is still None had no flag.
    args = parser.parse_args(arguments, argparse.Namespace(**dict.fromkeys(shared | own)))
    given = {name: value for name, value in vars(args).items() if value is not None}
    over_shared = {name: entry.value for name, entry in own.items()} | given
    saved = _left_by(over_shared, shared, shared.get("model")) | _left_by(given, own, (shared | own).get("model"))
    if os.environ.get(KEY_VARIABLE):
        saved.pop("api_key", None)
    # The cache on disk would keep the words of a chat that has no history, and several ranks cannot use it.
    keeps_history = ({name: entry.value for name, entry in saved.items()} | given).get("history", True)
    if not keeps_history or launched_rank() is not None:
        saved.pop("prompt_cache_dir", None)
    for name in (shared | own).keys() - given.keys():
        setattr(args, name, _checked(file, name, saved[name]) if name in saved else parser.get_default(name))
    if "drafter" in saved and "drafter" not in given and _has_a_better_drafter(args):
        args.drafter = None
    return args


def _has_a_better_drafter(args: argparse.Namespace) -> bool:
    """`setup` saves LG's drafter for a model that has none. One that was trained later must win over it."""
    from ..checkpoint.adapter import drafter_file
    from ..checkpoint.drafter import ORIGINALS
    from ..checkpoint.files import DRAFTER_FILE

    trained = [Path(args.model, DRAFTER_FILE)] if args.model else []
    if adapter := getattr(args, "adapter_path", None):
        trained.append(drafter_file(adapter))
    return args.drafter in ORIGINALS.values() and any(os.path.isfile(os.path.expanduser(path)) for path in trained)


def add_opposite_switches(parser: argparse.ArgumentParser) -> None:
    """So that a flag can win over a saved switch: --think undoes --no-think, and --no-json undoes --json."""
    flags = _flags_of(parser)
    for name, action in flags.items():
        opposite = name.removeprefix("no-") if name.startswith("no-") else f"no-{name}"
        if _is_switch(action) and opposite not in flags:
            hidden: dict[str, Any] = {"default": argparse.SUPPRESS, "help": argparse.SUPPRESS}
            parser.add_argument(
                f"--{opposite}", dest=action.dest, action="store_const", const=not action.const, **hidden
            )


def _flags_of(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    actions = [action for action in parser._actions if action.dest not in ("help", "version")]
    return {flag[2:]: action for action in actions for flag in action.option_strings if flag.startswith("--")}


def _is_switch(action: argparse.Action) -> bool:
    return action.nargs == 0 and isinstance(action.const, bool)


def _hyphenated(key: str) -> str:
    return key.replace("_", "-")


def _unknown(what: str, key: str, known: Collection[str]) -> str:
    similar = difflib.get_close_matches(_hyphenated(key).lower(), known, n=1)
    return f"no such {what}; did you mean {similar[0]}?" if similar else f"no such {what}"


def _shared_keys(
    file: SettingsFile, command: str, flags: Collection[str], commands: Collection[str], parsers: Parsers
) -> list[Saved]:
    """The keys above the first table that this command takes. Each of the others must be another command's."""
    shared = []
    for key, value in file.content.items():
        name = _hyphenated(key)
        if key in commands:
            if not isinstance(value, dict):
                raise file.mistake((key,), f"is a command, so it must be a table: [{key}]")
        elif command not in SHARING_COMMANDS and not isinstance(value, dict):
            continue
        elif command in SHARING_COMMANDS and name in flags:
            shared.append(Saved((key,), value))
        elif not any(name in _flags_of(parsers(other)) for other in SHARING_COMMANDS):
            if isinstance(value, dict):
                raise file.mistake((key,), _unknown("command", key, commands))
            known = {flag for other in SHARING_COMMANDS for flag in _flags_of(parsers(other))}
            raise file.mistake((key,), _unknown("flag in a command that runs a model", key, known))
    return shared


def _converted(file: SettingsFile, table: list[Saved], parser: argparse.ArgumentParser) -> dict[str, Saved]:
    """One table's values as the parser would give them, by their names in its result."""
    flags = _flags_of(parser)
    converted: dict[str, Saved] = {}
    for keys, value in table:
        name, parsed = _hyphenated(keys[-1]), argparse.Namespace()
        try:
            require(name in flags, _unknown(f"flag in {parser.prog}", name, flags))
            action = flags[name]
            if action.dest in converted:
                raise InputError(f"{converted[action.dest].keys[-1]} already sets this")
            if _is_switch(action):
                require(isinstance(value, bool), "must be true or false, with no quotes")
                setattr(parsed, action.dest, action.const if value else not action.const)
            else:
                action(parser, parsed, _argument(action, value), f"--{name}")
        except (InputError, argparse.ArgumentTypeError) as error:
            raise file.mistake(keys, error) from None
        converted |= {dest: Saved(keys, result) for dest, result in vars(parsed).items()}
    return converted


def _argument(action: argparse.Action, value: Any) -> Any:
    if action.nargs == 0:
        return None
    if action.nargs in ("+", "*"):
        return [_one_argument(action, item) for item in (value if isinstance(value, list) else [value])]
    return _one_argument(action, value)


def _one_argument(action: argparse.Action, value: Any) -> Any:
    convert: Any = action.type or str
    if action.metavar == "JSON" and isinstance(value, dict | list):
        value = json.dumps(value, default=str)
    require(not isinstance(value, dict | list), "takes one value, not a list or a table")
    require(action.metavar != "BOOL" or isinstance(value, bool), "must be true or false, with no quotes")
    text = str(value)
    names_a_source = action.dest in ("model", "drafter", "hf_path")
    if names_a_source or action.metavar in ("FILE", "DIR", "PATH") or convert is Path:
        # A relative path would name another place in each folder that a command is run from.
        text = os.path.expanduser(text)
        is_hub_id = names_a_source and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text)
        require(is_hub_id or os.path.isabs(text), "a saved path must start with / or ~/")
    try:
        argument = convert(text)
    except ValueError:
        kind = {int: "a whole number", float: "a number"}.get(convert, f"a {convert.__name__.replace('_', ' ')}")
        raise InputError(f"{text!r} is not {kind}") from None
    # Text must have been written as text, since TOML reads 3.10 as 3.1.
    require(isinstance(value, str) or not isinstance(argument, str) or action.metavar == "SIZE", "must be in quotes")
    choices = action.choices or [argument]
    require(argument in choices, f"must be one of {', '.join(map(str, choices))}")
    return argument


def _left_by(winners: Mapping[str, Any], table: dict[str, Saved], model: Saved | None) -> dict[str, Saved]:
    """The values of a table that do not give way to `winners`. `model` is the one that the table was written for."""
    displaced = {name for winner, names in DISPLACES.items() if winners.get(winner) for name in names}
    if model and "model" in winners and os.path.realpath(winners["model"]) != os.path.realpath(model.value):
        displaced.update(OF_THE_MODEL)
    return {name: entry for name, entry in table.items() if name not in displaced}


def _checked(file: SettingsFile, name: str, entry: Saved) -> Any:
    """The command would find the same mistake later, but could not say that it is in the file."""
    from .flags import check_value

    try:
        check_value(name, entry.value)
    except ExaoneError as error:
        raise file.mistake(entry.keys, error) from None
    return entry.value
