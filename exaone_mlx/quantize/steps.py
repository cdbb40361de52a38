"""The shards of a conversion, in the order in which they are written."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from ..checkpoint.files import MTP_FILE
from ..checkpoint.writer import Shard
from ..config import Config
from .calibrate import Calibrator
from .plan import Unit, block_units, mtp_units, table_units
from .report import Report


@dataclass(frozen=True)
class Step:
    file: str
    prefix: str  # of the names of its unquantized tensors
    units: list[Unit]
    calibrate: Callable[[Calibrator, Shard], Report | None]


def conversion_steps(config: Config, mtp: bool, end_of_thinking: int | None) -> list[Step]:
    """The embedding, each layer, the MTP layer if there is one, and the head."""
    count = len(config.layers) + 2
    files = (f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1))
    embedding, head = table_units(config)

    steps = [Step(next(files), embedding.name, [embedding], Calibrator.embedding)]
    for index, spec in enumerate(config.layers):
        path = f"model.layers.{index}"
        units = block_units(config, spec, path)
        steps.append(Step(next(files), f"{path}.", units, partial(Calibrator.layer, index=index)))
    if mtp:
        steps.append(Step(MTP_FILE, "mtp.", mtp_units(config), Calibrator.mtp))
    units = [] if config.tied_head else [head]
    steps.append(Step(next(files), "model.norm.", units, partial(Calibrator.head, end_of_thinking=end_of_thinking)))
    return steps
