"""The flags that commands share, and mlx-lm's."""

import argparse
import re
from importlib import import_module
from unittest import mock

import pytest

from exaone_mlx import InputError
from exaone_mlx.cli import flags
from exaone_mlx.cli.main import main
from exaone_mlx.settings import Settings


def mlx_lm_command_lines():
    """Each flag of mlx-lm's three commands, with its default or some other value."""
    theirs = {"generate": import_module("mlx_lm.generate"), "chat": import_module("mlx_lm.chat")}
    parsers = {command: module.setup_arg_parser() for command, module in theirs.items()}
    stop_at_parsing = mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit)
    with stop_at_parsing as parse, pytest.raises(SystemExit):
        import_module("mlx_lm.server").main()
    parsers["serve"] = parse.call_args.args[0]
    for command, parser in parsers.items():
        for action in parser._actions[1:]:  # after --help
            other = "{}" if action.dest == "chat_template_config" else "8"
            value = other if action.default in (None, ()) else str(action.default)
            for flag in action.option_strings:
                yield command, [flag] if action.nargs == 0 else [flag, value]


def test_every_flag_of_mlx_lm_is_taken_or_refused_with_advice():
    parsers = {command: argparse.ArgumentParser(allow_abbrev=False) for command in ("generate", "chat", "serve")}
    for command, parser in parsers.items():
        import_module(f"exaone_mlx.cli.{command}").add_arguments(parser)
    refused = set()
    for command, arguments in mlx_lm_command_lines():
        try:
            parsers[command].parse_args(arguments)
        except InputError as error:
            assert re.fullmatch(rf"mlx-lm's {arguments[0]} is not supported; .+", str(error))
            refused.add(arguments[0])
    assert {"--draft-model", "--image", "--max-kv-size"} <= refused
    assert not {"--xtc-probability", "--min-tokens-to-keep", "--chat-template"} & refused  # their defaults ask nothing


@pytest.mark.parametrize("command", ["generate", "chat", "batch", "serve"])
def test_mlx_lms_flags_are_alike_in_every_command(command, caplog):
    with pytest.raises(SystemExit, match="--xtc-probability is not supported; .*--temp"):
        main([command, "--verbose", "F", "--trust-remote-code", "--xtc-probability", "0.5"])
    assert "--trust-remote-code has no effect" in caplog.text


def test_each_setting_has_a_flag_whose_help_gives_its_default():
    parser = argparse.ArgumentParser()
    import_module("exaone_mlx.cli.serve").add_arguments(parser)
    helps = {action.dest: action.help for action in parser._actions}
    assert vars(Settings()).keys() - helps.keys() == {"read_ahead"}
    for name, default in vars(Settings()).items():
        if default not in (None, True):
            assert helps[name].endswith(f"(default: {default})")
    assert Settings.from_keywords(flags.settings(parser.parse_args([]))) == Settings()
