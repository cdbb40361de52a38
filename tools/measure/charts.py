"""Draws the manual's charts from the figures beside them: python -m tools.measure.charts (needs matplotlib)."""

import json
from pathlib import Path

from matplotlib import pyplot, rcParams

FIGURES = Path(__file__).parents[2] / "docs/figures"
COLOURS = {"exaone-mlx": "#a50034", "mlx-lm": "#666666", "llama.cpp": "#1f6fb2"}


def speed() -> None:
    measured = json.loads((FIGURES / "speed.json").read_text())["measured"]
    rows = [row for row in measured if row["target"] or row["name"].startswith("quantized")]
    rows = [row for row in reversed(rows) if row["baseline"]["engine"] == "mlx-lm"]
    figure, axes = pyplot.subplots(figsize=(7, 5), layout="constrained")
    names = [row["name"] for row in rows]
    axes.bar_label(axes.barh(names, [row["speedup"] for row in rows], color=COLOURS["exaone-mlx"]), fmt=" %.2fx")
    axes.axvline(1, color=COLOURS["mlx-lm"])
    axes.margins(x=0.12)
    axes.set_xlabel("Speed over mlx-lm's, measured on the scale model on a CPU")
    figure.savefig(FIGURES / "speed.svg", metadata={"Date": None})


def quality() -> None:
    rows = sorted(map(json.loads, (FIGURES / "quality.jsonl").read_text().splitlines()), key=lambda row: row["bpw"])
    figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    for engine, colour in COLOURS.items():
        own = [row for row in rows if row["engine"] == engine]
        line = [row for row in own if engine != "mlx-lm" or row["name"].isdigit()]
        axes.plot([row["bpw"] for row in line], [row["kl"] for row in line], color=colour, label=engine)
        axes.scatter([row["bpw"] for row in own], [row["kl"] for row in own], color=colour)
        for row in own:
            name = f"{row['name']}-bit" if row["name"].isdigit() else row["name"]
            axes.annotate(name, (row["bpw"], row["kl"]), (5, 3), textcoords="offset points", fontsize=8)
    axes.margins(x=0.1)
    axes.set(xlabel="Bits per weight", ylabel="KL from the original (nats a token)", yscale="log")
    axes.legend()
    figure.savefig(FIGURES / "quality.svg", metadata={"Date": None})


if __name__ == "__main__":
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "exaone-mlx"})
    speed()
    quality()
