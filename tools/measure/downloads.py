"""How well a conversion from the Hub overlaps downloading and computing: python -m tools.measure.downloads SOURCE

It converts the folder SOURCE where it is, and then from a mock Hub on loopback, with redirects, latency and a cap on
bandwidth. The cap is set so that the download alone takes each of the given multiples of the first conversion's time.
The mock needs a core of its own. On a busy machine use a small source, with --pause to stand for a GPU's work.
"""

import argparse
import filecmp
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from exaone_mlx.support.units import table
from tools.rigs.mock_hub import REPO, MockHub

MOST_TIME, MOST_BYTES = 1.2, 1.01


# A process of its own, so that the mock Hub does not share its interpreter.
CONVERSION = """
import sys, time
from exaone_mlx import convert
source, output, calibration, pause = sys.argv[1:]
started = time.monotonic()
convert(source, output, calibration=calibration == "True", progress=lambda done, _: done and time.sleep(float(pause)))
print(time.monotonic() - started)
"""


def timed_conversion(source: str | Path, output: Path, args: argparse.Namespace, environment: dict[str, str]) -> float:
    command = [sys.executable, "-c", CONVERSION, *map(str, (source, output, args.calibration, args.pause))]
    return float(subprocess.check_output(command, env=os.environ | environment))


def same_weights(a: Path, b: Path) -> bool:
    return all(filecmp.cmp(file, b / file.name, shallow=False) for file in a.glob("*.safetensors"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--multiples", type=float, nargs="+", default=[0.5, 1, 2])
    parser.add_argument("--latency", type=float, default=0.05, help="seconds, for each request")
    parser.add_argument("--pause", type=float, default=0, help="seconds to add to each shard's work")
    parser.add_argument("--no-calibration", dest="calibration", action="store_false")
    args = parser.parse_args()
    size = sum(file.stat().st_size for file in args.source.iterdir())

    rows, met = [], True
    with tempfile.TemporaryDirectory() as scratch:
        local, remote, home = (Path(scratch) / name for name in ("local", "remote", "home"))
        computing = timed_conversion(args.source, local, args, {})
        for multiple in args.multiples:
            downloading = multiple * computing
            hub = MockHub({"a" * 40: args.source}, latency=args.latency, bandwidth=size / downloading)
            with hub.serving():
                seconds = timed_conversion(REPO, remote, args, hub.environment(home))
            time_ratio = seconds / max(computing, downloading)
            bytes_ratio = hub.counts["bytes"] / size
            same = same_weights(local, remote)
            met = met and same and time_ratio <= MOST_TIME and bytes_ratio <= MOST_BYTES
            times = [f"{value:.1f} s" for value in (computing, downloading, seconds)]
            requests = [str(hub.counts["resolved"]), str(hub.counts["reads"])]
            rows.append([*times, f"{time_ratio:.2f}x", f"{bytes_ratio:.4f}x", *requests, "yes" if same else "NO"])
            shutil.rmtree(remote)

    header = ["Computing", "Downloading", "Both", "Of the longer", "Fetched", "Resolved", "CDN reads", "Same bytes"]
    print(table(header, rows))
    if not met:
        sys.exit(f"The targets are the same bytes, {MOST_TIME}x the longer time and {MOST_BYTES}x the source.")


if __name__ == "__main__":
    main()
