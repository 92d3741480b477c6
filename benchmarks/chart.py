"""Draws the results of accuracy.py, for its `--chart`."""

import random

from matplotlib.figure import Figure

ROWS = ("same cost", "+2.5%", "+10%")
JUDGES = {
    "failed": ("pytest-ortperf", "#2563c9"),
    "peer_min": ("pytest-benchmark, min:5%", "#8c94a3"),
    "peer_median": ("pytest-benchmark, median:5%", "#c5cad3"),
}
VERDICTS = {"regressed": "#c62f2f", "inconclusive": "#e0a100", "ok": "#1a7f4b"}


def draw(results, path):
    figure = Figure(figsize=(11, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    draw_failures(left, [trial for trial in results if "peer_min" in trial])
    draw_ratios(right, results)
    figure.savefig(path, dpi=110)


def draw_failures(axes, results):
    tried = {(trial["row"], trial["neighbour"]) for trial in results}
    groups = [(row, busy) for row in ROWS for busy in (False, True) if (row, busy) in tried]
    for offset, (key, (label, colour)) in enumerate(JUDGES.items(), -1):
        failures = [
            [trial[key] for trial in results if (trial["row"], trial["neighbour"]) == group] for group in groups
        ]
        shares = [100 * sum(failed) / len(failed) for failed in failures]
        bars = axes.bar([at + offset * 0.28 for at in range(len(groups))], shares, 0.27, label=label, color=colour)
        axes.bar_label(bars, fmt="%.3g", fontsize=8)
    axes.set_xticks(range(len(groups)), [f"{row},\n{'neighbour' if busy else 'idle'}" for row, busy in groups])
    axes.set(title="How often the gate fails", ylabel="% of trials")
    axes.legend(frameon=False, loc="upper left", fontsize=8)


def draw_ratios(axes, results):
    rows = [row for row in ROWS if any(trial["row"] == row for trial in results)]
    jitter = random.Random(0)
    for verdict, colour in VERDICTS.items():
        shown = [trial for trial in results if trial["row"] in rows]
        trials = [trial for trial in shown if trial["verdict"].replace("improved", "ok") == verdict]
        places = [rows.index(trial["row"]) + jitter.uniform(-0.3, 0.3) for trial in trials]
        axes.scatter(places, [100 * (trial["ratio"] - 1) for trial in trials], 6, colour, label=verdict, linewidths=0)
    axes.axhline(5, color="black", linestyle=":", linewidth=1, label="tolerance")
    axes.set_xticks(range(len(rows)), rows)
    axes.set(title="What pytest-ortperf measured in each trial", ylabel="change, %")
    axes.legend(frameon=False, loc="upper left", fontsize=8, markerscale=2)
