"""Remembers which experts a model was using when it closed, so that its next pool starts with them."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from ..checkpoint.writer import PRIVATE, write_file
from ..support.folders import cache_folder
from .eviction import Residents


def record_of(model: Path) -> Path:
    digest = hashlib.sha256(bytes(model.resolve())).hexdigest()
    return cache_folder("experts") / f"{digest[:24]}.json"


def read_rankings(record: Path, layers: int, experts: int) -> list[list[int]]:
    """Each layer's experts, best first. With no record that fits the model, they come in the order of their numbers."""
    in_order = [list(range(experts))] * layers
    with suppress(OSError, ValueError, TypeError, KeyError):
        rankings = [[int(expert) for expert in layer] for layer in json.loads(record.read_bytes())["layers"]]
        if [sorted(ranking) for ranking in rankings] == in_order:
            return rankings
    return in_order


def write_rankings(record: Path, residents: list[Residents]) -> None:
    with suppress(OSError):  # the next start is then only slower
        record.parent.mkdir(parents=True, exist_ok=True)
        write_file(record, json.dumps({"layers": [layer.ranked() for layer in residents]}), PRIVATE)
