"""exaone-mlx setup: chooses a model for this Mac, gets it, and saves it as the default."""

import argparse
import sys
from dataclasses import replace
from os.path import expanduser, realpath
from pathlib import Path
from typing import Any

from ..checkpoint.drafter import ORIGINALS
from ..checkpoint.files import DRAFTER_FILE, MTP_PREFIX, UNFINISHED, Folder
from ..checkpoint.hub.download import open_checkpoint
from ..checkpoint.hub.remote import cache_of
from ..checkpoint.writer import check_disk
from ..converter.conversion import convert
from ..converter.publish import COMMERCIAL_USE
from ..converter.sizes import ORIGINAL, READY_MADE, Choice, advise_on_236b
from ..errors import CapacityError, InputError, require
from ..llm import load
from ..machine import memory
from ..settings import Settings
from ..support.folders import cache_folder
from ..support.units import format_bytes, format_duration
from .convert import conversion_progress
from .display import Printer, show
from .running import running_servers
from .saved_settings import OF_THE_MODEL, SettingsFile, save_settings

MODELS_FOLDER = "~/Models"
NAME_PREFIX = f"{Path(ORIGINAL).name}-MLX-"  # of the folders that setup makes
ASSUMED_MEGABITS = 250
QUESTION = "Which one is bigger, 3.9 vs 3.12?"
ANSWER_TOKENS = 200  # on a 64 GB Mac, a projected minute or two


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    folder_help = f"where to put the model (default: as last time, or {MODELS_FOLDER}); or a model that you have"
    add("--folder", metavar="DIR", help=folder_help)
    add("--yes", "-y", action="store_true", help="ask nothing, and take what is recommended")


def run(args: argparse.Namespace) -> None:
    saved = _saved_paths()
    saved_model = Path(expanduser(saved.get("model", "")))
    is_from_setup = saved_model.name.startswith(NAME_PREFIX) and _is_finished(saved_model)
    folder = Path(expanduser(args.folder or (saved_model.parent if is_from_setup else MODELS_FOLDER))).absolute()
    require(not folder.is_file(), f"--folder {folder} is a file")
    is_unfinished = (folder / UNFINISHED).exists()
    require(not is_unfinished, f"{folder} is an unfinished conversion; repeat the command that began it")

    # 1. Choose, say what will happen, and ask. Nothing is asked once the hours of work have begun.
    choice = None if _is_finished(folder) else _choose_size(folder, saved_model, args)
    path = _place_of(choice, folder) if choice else folder
    _announce(choice, path)
    prompt_cache = saved.get("prompt_cache_dir") or _offer_prompt_cache(args.yes)
    if not _agrees("Go on?", args.yes):
        print("Nothing was changed.")
        return

    # 2. Get the model. Loading downloads what is not converted: a ready-made model, and a drafter.
    drafter: str | None
    if choice and choice.keywords is None:
        model, drafter = READY_MADE, ORIGINAL
    else:
        if choice and not _is_finished(path):
            _convert(choice, path)
        model, drafter = str(path), _drafter_for(Folder(path))

    # 3. Only a model that loads becomes the default.
    with load(model, drafter=drafter, prompt_cache_dir=prompt_cache) as llm:
        settings: dict[str, Any] = {"model": model, "prompt_cache_dir": prompt_cache}
        if "model" not in saved or realpath(saved_model) != realpath(model):
            settings |= dict.fromkeys(OF_THE_MODEL) | {"drafter": drafter}
        elif "drafter" not in saved:
            settings["drafter"] = drafter
        print(f"\nSaved as the default in {save_settings(settings)}.\n\n> {QUESTION}")
        question = [{"role": "user", "content": QUESTION}]
        show(llm.stream(question, thinking=False, temperature=0, max_tokens=ANSWER_TOKENS), Printer(sys.stdout))
        if llm.expert_traffic or llm.context_length < llm.config.context_length:
            _advise_sysctl()
    for server in running_servers():
        if server.setup.get("model") not in (model, realpath(model)):
            print(f"\nYour server at {server.url} keeps its own model until you start it again.")
    print("\nNext: `exaone-mlx chat`, or `exaone-mlx serve` for the web page and the APIs.")


def _saved_paths() -> dict[str, str]:
    """As they are written. Reading them as a command does would refuse a model whose folder has gone."""
    return {key.replace("-", "_"): value for key, value in SettingsFile().content.items() if isinstance(value, str)}


def _choose_size(folder: Path, saved_model: Path, args: argparse.Namespace) -> Choice:
    advice = advise_on_236b()
    require(advice.choices, advice.lines()[0], CapacityError)
    if args.folder:  # a ready-made model would go to the Hub's cache instead
        advice = replace(advice, choices=[choice for choice in advice.choices if choice.keywords is not None])
    print(*advice.lines(), "", sep="\n")

    numbered = {str(number): choice for number, choice in enumerate(advice.choices, 1)}
    places = {number: _place_of(choice, folder) for number, choice in numbered.items()}
    begun = [number for number, place in places.items() if place.exists()]
    saved_place = cache_of(READY_MADE) if saved_model == Path(READY_MADE) else saved_model
    stopped = [number for number in begun if (places[number] / UNFINISHED).exists()]
    in_use = [number for number in begun if places[number] == saved_place]
    default = [*stopped, *in_use, *begun, "1"][0]
    if begun:
        print(f"Size {default} is on this Mac already, in whole or in part.")
    return numbered[_ask(f"Which size? [{default}]", list(numbered), default, args.yes)]


def _place_of(choice: Choice, folder: Path) -> Path:
    """The same on every run, so that a stopped one is found again."""
    if choice.keywords is None:
        return cache_of(READY_MADE)
    return folder / f"{NAME_PREFIX}{choice.summary.bits_per_weight:.1f}bit"


def _is_finished(path: Path) -> bool:
    return (path / "config.json").is_file() and not (path / UNFINISHED).exists()


def _announce(choice: Choice | None, path: Path) -> None:
    if choice is None or _is_finished(path):
        drafter = _drafter_for(Folder(path))
        missing = f"only its drafter (1 GB) from {drafter}" if drafter else "nothing"
        print(f"The model in {path} is ready, so this downloads {missing}.")
        return

    if choice.keywords is None:
        download = disk = open_checkpoint(READY_MADE).download_size
        work = f"{READY_MADE} into {path}, and its drafter (1 GB)"
    else:
        plan = convert(ORIGINAL, path, dry_run=True, **choice.keywords)
        download, disk = plan.download, plan.disk_needed
        work = f"{ORIGINAL} with its drafter into {path}, converting it on the way, which takes at least an hour"
    if not path.exists():
        _require_disk(path, disk)
    seconds = 8 * download / (ASSUMED_MEGABITS * 1e6)
    at_most = "up to " if path.exists() else ""
    print(f"This downloads {work}.")
    print(f"That is {at_most}{format_bytes(download)}, or {format_duration(seconds)} at {ASSUMED_MEGABITS} Mbit/s.")
    print(f"It needs {format_bytes(disk)} of disk. If it is stopped, the same command resumes it.")
    print(f"The weights are under LG's K-EXAONE licence. {COMMERCIAL_USE}")
    if choice.sysctl:
        _advise_sysctl()
    print()


def _require_disk(path: Path, needed: int) -> None:
    try:
        check_disk(path, needed)
    except CapacityError as error:
        raise CapacityError(f"{error}. Or name another disk with --folder") from None


def _advise_sysctl() -> None:
    if command := memory.command_to_raise_limit():
        lines = memory.wired_limit_settings(memory.physical_memory())
        print(f"\nThe model is faster, or has a longer context, once you let the GPU have more memory:\n  {command}")
        print(f"To keep that across restarts:\n  printf '%s\\n' {lines} | sudo tee -a /etc/sysctl.conf")


def _offer_prompt_cache(yes: bool) -> Path | None:
    folder = cache_folder("prompts").absolute()
    print(
        "A cache on disk spares a chat or an agent from computing its long prompt again after a restart.\n"
        f"It keeps up to {Settings.prompt_cache_dir_bytes} of your prompts in {folder}, which only you can read."
    )
    return folder if _agrees("Use it?", yes) else None


def _convert(choice: Choice, path: Path) -> None:
    with conversion_progress() as progress:
        report = convert(ORIGINAL, path, progress=progress, **choice.keywords or {}).report
    if report:
        print(f"Converted. Does its reasoning end? {report.verdict}")


def _drafter_for(model: Folder) -> str | None:
    """The checkpoint to take the MTP layer from, if the model has none."""
    if DRAFTER_FILE in model.sizes or model.entries_under(MTP_PREFIX):
        return None
    return ORIGINALS.get((len(model.config.layers), model.config.experts))


def _agrees(question: str, yes: bool) -> bool:
    return _ask(f"{question} [Y/n]", ["y", "yes", "n", "no"], "y", yes).startswith("y")


def _ask(question: str, answers: list[str], default: str, yes: bool) -> str:
    if yes:
        print(question, default)
        return default
    while True:
        try:
            answer = input(f"{question} ").strip().lower() or default
        except EOFError:
            raise InputError("setup has questions, and no input; give --yes to take what is recommended") from None
        if answer in answers:
            return answer
        print(f"Answer {', '.join(answers[:-1])} or {answers[-1]}.")
