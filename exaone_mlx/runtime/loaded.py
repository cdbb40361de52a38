"""A model that is open: its files and tokenizer, and the engine that runs until it is closed."""

import weakref
from functools import partial
from pathlib import Path
from typing import Self

from ..chat.prompter import Prompter
from ..checkpoint.adapter import Adapter
from ..checkpoint.drafter import DrafterFile
from ..checkpoint.files import DEMO, Files, Folder
from ..checkpoint.hub.download import download, local_path
from ..settings import Settings
from ..streaming.experts import reader_of
from ..streaming.reader import Traffic
from ..support.process import launched_rank, raise_open_file_limit
from .drafter import locate_drafter
from .startup import LoadProgress, start_engine
from .worker import Worker


class LoadedModel:
    """A checkpoint whose engine is running. The engine stops when the model is closed, or else at exit."""

    def __init__(self, model: str | Path | None, settings: Settings, start: bool = True) -> None:
        """Without `start`, the caller calls `open` and `start` itself, and may do so again after `close`."""
        raise_open_file_limit()
        path = local_path(model)
        self.source, self.settings = model, settings
        self.is_demo = path == DEMO
        self.name = _name_of(path) if path else str(model)  # a Hugging Face id
        self.expert_traffic: Traffic | None = None
        self.progress = LoadProgress()
        self._stop_engine: weakref.finalize | None = None
        if start:
            self.open()
            self.start()

    def open(self) -> None:
        """Download the checkpoint if need be, and read all of it but the weights."""
        must_fit = launched_rank() is None  # several Macs may hold what one cannot
        folder = download(self.source, self.settings.revision, must_fit, partial(_check_additions, self.settings))
        self.prompter = Prompter(folder)
        self.folder, self.config, self.tokenizer = folder, folder.config, self.prompter.tokenizer

    def start(self) -> None:
        """Load the weights, and run the engine."""
        settings = self.settings.with_adapters_drafter()
        self.worker = Worker(partial(start_engine, self.folder, self.tokenizer, settings, self.progress))
        if self.worker.ranks and self.worker.ranks.rank:
            # Only rank 0 runs the caller's program; the others serve it until it ends.
            self.worker.thread.join()
            raise SystemExit(0)
        # What this machine can hold: the model's context, or less if memory is short.
        self.context_length = self.worker.engine.context_length
        self.prompter.context = self.context_length
        reader = reader_of(self.worker.engine.model)  # None unless experts are streamed
        self.expert_traffic = reader.traffic if reader else None
        self._stop_engine = weakref.finalize(self, self.worker.close)

    def close(self) -> None:
        if self._stop_engine:
            self._stop_engine()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_running(self) -> bool:
        return bool(self._stop_engine and self._stop_engine.alive)

    @property
    def running_sequences(self) -> int:
        return len(self.worker.engine.running)

    def wait_until_idle(self) -> None:
        """Block until every request, and all prefetching, has finished."""
        self.worker.wait_until_idle()


def _name_of(path: Path) -> str:
    return "demo" if path == DEMO else Folder(path).title


def _check_additions(settings: Settings, model: Files) -> None:
    """A mistyped drafter or adapter is reported before the model's download, and not hours later."""
    if settings.adapter_path:
        Adapter(settings.adapter_path)
    if settings.drafter:
        DrafterFile(locate_drafter(settings.drafter, model)).record.check_fits(str(settings.drafter), model)
