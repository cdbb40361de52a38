"""Collected tokens and hidden states, one file for each reply or passage."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from ..checkpoint.writer import PRIVATE, write_file

STATE_TYPE = np.float16  # after the final norm, values are well within its range


@dataclass(frozen=True)
class Example:
    """Row p has token p, and the trunk's output there. The rows before `first` are context only."""

    number: int
    rows: int
    first: int  # the first row from which the engine would draft
    position: int  # of row 0: the start of a long prompt is not kept
    seed: int
    held_out: bool
    language: str
    thinking: bool

    @property
    def drafted_rows(self) -> int:
        """The last row has no later state to be compared with."""
        return self.rows - 1 - self.first


class Examples:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.all: list[Example] = []
        self.nbytes = 0
        for path in sorted(folder.glob("*.states")):
            with safe_open(path, "numpy") as file:
                self.all.append(Example(**json.loads(file.metadata()["example"])))
            self.nbytes += path.stat().st_size

    @property
    def training(self) -> list[Example]:
        return sorted((example for example in self.all if not example.held_out), key=lambda example: example.number)

    @property
    def held_out(self) -> list[Example]:
        return sorted((example for example in self.all if example.held_out), key=lambda example: example.number)

    def add(self, example: Example, tokens: list[int], states: np.ndarray) -> None:
        content = save(
            {"tokens": np.array(tokens, np.int32), "states": states}, {"example": json.dumps(asdict(example))}
        )
        write_file(self._path(example), content, PRIVATE)
        self.all.append(example)
        self.nbytes += len(content)

    def discard(self) -> None:
        while self.all:
            self._path(self.all.pop()).unlink()
        self.nbytes = 0

    def read(self, example: Example, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        """Tokens and states."""
        with safe_open(self._path(example), "numpy") as file:
            return file.get_slice("tokens")[rows], file.get_slice("states")[rows]

    def _path(self, example: Example) -> Path:
        return self._folder / f"{example.number:08}.states"
