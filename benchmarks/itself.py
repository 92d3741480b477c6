"""A file against itself, on every metric. It exits 1 unless each ratio is 1, within what its trials can tell.

python benchmarks/itself.py [TRIALS]
"""

import math
import shutil
import statistics
from collections import defaultdict
from pathlib import Path

import commands
import onnx
import planted
import script

from pytest_ortperf.domain.metrics import GATEABLE
from pytest_ortperf.domain.statistics import Score, moderated_interval
from tests import decoders

# The limits are wide, so that each trial takes the fewest pairs. Those are where a bias shows most.
EVERY_METRIC = [
    f"--ort-tolerance={metric}=90%" for metric in GATEABLE if metric not in ("first_token", "tokens", "feed")
]
# What is gated changes the steps that a side takes, so both ways are tried.
WAYS = script.size({"by default": [], "all gated": EVERY_METRIC}, tiny={"by default": []})
# With some thirty ratios, one of them would leave a narrower interval by chance.
CONFIDENCE = 0.999
# A few trials give an interval so wide that its end would overflow.
LARGEST_LOG = 20


def write_models(folder):
    planted.write_product(folder / "product.onnx", rows=32, width=768)
    planted.write(folder / "layers.onnx", "matrix", 8, 0)
    onnx.save(decoders.plain(), folder / "decoder.onnx")


def measure(project, trials):
    """The log of each trial's ratio, by way, model and metric."""
    write_models(project)
    for name in script.size(("product", "layers", "decoder"), tiny=["layers"]):
        for index in range(trials):
            shutil.copy(project / f"{name}.onnx", project / f"models/{name}-{index}.onnx")
    commands.gate_models(project, [1], "--ort-method=replay")

    logs = defaultdict(list)
    for way, flags in WAYS.items():
        cases, _ = commands.gate_models(project, [1], "--ort-method=replay", *flags)
        for case in cases:
            name = Path(case["model"]).stem.split("-")[0]
            for metric, compared in case["comparisons"].items():
                logs[way, name, metric].append(math.log(compared["ratio"]))
    return logs


def main(arguments):
    with script.temporary_folder() as folder:
        logs = measure(commands.new_project(folder), arguments.trials)
    status = 0
    for key, values in sorted(logs.items()):
        interval = moderated_interval([Score(value, 1) for value in values], (1 - CONFIDENCE) / 2, prior_freedom=0)
        ratio, low, high = (math.exp(min(log, LARGEST_LOG)) for log in interval)
        below = statistics.fmean(value < 0 for value in values)
        is_biased = not low <= 1 <= high
        mark = "  BIASED" if is_biased else ""
        print(f"{', '.join(key)}: {ratio:.3f} ({low:.3f} to {high:.3f}); {below:.0%} of trials below 1{mark}")
        if is_biased and not script.IS_TINY:
            status = 1
    return status


if __name__ == "__main__":
    parser = script.Parser(__doc__)
    parser.add_argument("trials", nargs="?", type=int, default=30, help="at least 2")
    parser.run(main, tiny=["2"])
