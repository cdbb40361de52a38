"""A GPU for the tests: the real one, or else the emulator."""

import shutil
from collections import Counter

import mlx.core as mx

from exaone_mlx.kernels import language, trial
from exaone_mlx.kernels.trial import Timing

REAL = language.backend()
LANGUAGES = [REAL] if REAL else ["metal", "cuda"]
KERNELS = {path.stem for path in language.SOURCE.glob("*.kernel")}


def emulate(monkeypatch, name="metal"):
    """The emulator computes at once, so nothing may be traced: the caller turns mx.compile off."""
    if REAL:
        return
    from tools import emulator
    from tools.emulator import cuda

    class AlsoThroughNVRTC(cuda.CudaKernel):
        def specialise(self, *signature):
            cuda.compile_kernel(self.name, self.input_names, self.output_names, self.source, self.header, *signature)
            return super().specialise(*signature)

    monkeypatch.setattr(language, "backend", lambda: name)
    monkeypatch.setattr(mx.fast, "metal_kernel", emulator.metal_kernel)
    monkeypatch.setattr(mx.fast, "cuda_kernel", AlsoThroughNVRTC)


def fix_races(monkeypatch, wins=lambda challenger, rows: True):
    """Kernels are still checked, but their speed, which the emulator cannot show, is given."""

    def race(stock, challenger, examples):
        rows = len(examples[0][0])
        return Timing(rows, stock=2.0, challenger=1.0 if wins(challenger[0], rows) else 3.0)

    monkeypatch.setattr(trial, "race", race)


def count_launches(monkeypatch):
    launches, launch = Counter(), language.Kernel.__call__

    def counted(kernel, **arguments):
        launches[kernel.name] += 1
        return launch(kernel, **arguments)

    monkeypatch.setattr(language.Kernel, "__call__", counted)
    return launches


def plant(monkeypatch, folder, file, right, wrong):
    """Kernels are built from a copy of their source, with one mistake in it."""
    source = shutil.copytree(language.SOURCE, folder / "source")
    text = (source / file).read_text()
    assert right in text
    (source / file).write_text(text.replace(right, wrong, 1))
    monkeypatch.setattr(language, "SOURCE", source)
    monkeypatch.setattr(language, "_build", language.cache(language._build.__wrapped__))
