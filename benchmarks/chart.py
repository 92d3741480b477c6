"""Draws the results of accuracy.py.

python benchmarks/chart.py results.jsonl docs/accuracy.png
"""

import random
import sys
from pathlib import Path

import accuracy
import commands
from matplotlib.figure import Figure

JUDGES = {
    "failed": ("pytest-ortperf", "#2563c9"),
    "peer_min": ("pytest-benchmark, min:5%", "#8c94a3"),
    "peer_median": ("pytest-benchmark, median:5%", "#c5cad3"),
}
VERDICTS = {"regressed": "#c62f2f", "inconclusive": "#e0a100", "ok": "#1a7f4b"}


def draw_failures(axes, results):
    groups = [(row, busy) for row in accuracy.WITH_PEER for busy in (False, True)]
    for offset, (key, (label, colour)) in enumerate(JUDGES.items(), -1):
        trials = [[one[key] for one in results if (one["row"], one["neighbour"]) == group] for group in groups]
        shares = [100 * sum(failed) / len(failed) for failed in trials]
        bars = axes.bar([at + offset * 0.28 for at in range(len(groups))], shares, 0.27, label=label, color=colour)
        axes.bar_label(bars, fmt="%.3g", fontsize=8)
    axes.set_xticks(range(len(groups)), [f"{row},\n{'neighbour' if busy else 'idle'}" for row, busy in groups])
    axes.set(title="How often the gate fails", ylabel="% of trials")
    axes.legend(frameon=False, loc="upper left", fontsize=8)


def draw_ratios(axes, results):
    rows = [row for row in ("same cost", "+2.5%", "+10%") if any(one["row"] == row for one in results)]
    jitter = random.Random(0)
    for verdict, colour in VERDICTS.items():
        own = [one for one in results if one["row"] in rows and one["verdict"].replace("improved", "ok") == verdict]
        places = [rows.index(one["row"]) + jitter.uniform(-0.3, 0.3) for one in own]
        axes.scatter(places, [100 * (one["ratio"] - 1) for one in own], 6, colour, label=verdict, linewidths=0)
    axes.axhline(5, color="black", linestyle=":", linewidth=1, label="tolerance")
    axes.set_xticks(range(len(rows)), rows)
    axes.set(title="What pytest-ortperf measured in each trial", ylabel="change, %")
    axes.legend(frameon=False, loc="upper left", fontsize=8, markerscale=2)


if __name__ == "__main__":
    figure = Figure(figsize=(11, 4), layout="constrained")
    for draw, axes in zip((draw_failures, draw_ratios), figure.subplots(1, 2), strict=True):
        axes.spines[["top", "right"]].set_visible(False)
        draw(axes, commands.read_results(Path(sys.argv[1])))
    figure.savefig(sys.argv[2], dpi=110)
