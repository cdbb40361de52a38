"""A conversion's files other than its shards."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import mlx.core as mx

from ..checkpoint.files import INDEX, Files
from ..checkpoint.writer import (
    MODEL_FILE,
    MODEL_FILE_SOURCE,
    TOKENIZER_CONFIG,
    output_config,
    with_plain_tokenizer,
    write_file,
)
from ..config import Json
from ..model.linear import Format
from . import card, licence
from .recipe import Recipe
from .report import Report

COPIED = ("tokenizer", "special_tokens_map", "added_tokens", "vocab.", "merges.", "chat_template", "generation_config")
REPORT_FILE = "quality.json"
CARD_FILE = "README.md"
WRITTEN = ("config.json", INDEX, MODEL_FILE, REPORT_FILE, CARD_FILE)
Copies = dict[str, bytes | Json]


def copied_files(files: Files) -> list[str]:
    return [file for file in files.sizes if file.startswith(COPIED)] + licence.files_of(files)


def read_copies(files: Files) -> Copies:
    names = copied_files(files)
    copies: Copies = dict(zip(names, files.read_each(files.read_bytes, names), strict=True))
    if TOKENIZER_CONFIG in copies:
        copies[TOKENIZER_CONFIG] = with_plain_tokenizer(files, TOKENIZER_CONFIG)
    return copies


def write_index(output: Path, shards: Sequence[Files]) -> None:
    entries = {name: entry for shard in shards for name, entry in shard.entries.items()}
    weight_map = {name: entry.file for name, entry in sorted(entries.items())}
    total_size = sum(entry.nbytes for entry in entries.values())
    write_file(output / INDEX, {"metadata": {"total_size": total_size}, "weight_map": weight_map})


def write_the_rest(
    output: Path, files: Files, copies: Copies, recipe: Recipe, dtype: mx.Dtype, report: Report | None
) -> None:
    """config.json is written last, so that no loader takes a partial folder."""
    for file, content in copies.items():
        write_file(output / file, content)

    formats: dict[str, Format] = {}
    for unit in recipe.units:
        if format := recipe.plan.decided[unit.name]:
            formats |= dict.fromkeys(unit.paths, format)
    config = output_config(with_plain_tokenizer(files, "config.json"), files.config, dtype, formats)
    custom_code = "model_file" in config
    if custom_code:
        write_file(output / MODEL_FILE, MODEL_FILE_SOURCE)
    if report:
        write_file(output / REPORT_FILE, asdict(report))
    write_file(output / CARD_FILE, card.model_card(files, recipe.summary(), report, custom_code))
    write_file(output / "config.json", config)
