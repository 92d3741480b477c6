"""A file against itself, on every metric. It exits 1 unless each ratio is 1, within what its trials can tell.

python benchmarks/itself.py [TRIALS]
"""

import math
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import commands
import onnx
import planted

from pytest_ortperf.domain.metrics import GATEABLE
from pytest_ortperf.domain.statistics import Score, moderated_interval

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests import decoders

# The limits are wide, so that each trial takes the fewest pairs. Those are where a bias shows most.
EVERY_METRIC = [
    f"--ort-tolerance={metric}=90%" for metric in GATEABLE if metric not in ("first_token", "tokens", "feed")
]
# With some thirty ratios, one of them would leave a narrower interval by chance.
CONFIDENCE = 0.999


def write_models(folder):
    planted.write_product(folder / "product.onnx", rows=32, width=768)
    planted.write(folder / "layers.onnx", "matrix", 8, 0)
    onnx.save(decoders.plain(), folder / "decoder.onnx")


def main(trials):
    logs = defaultdict(list)
    with tempfile.TemporaryDirectory() as temporary:
        project = commands.new_project(Path(temporary))
        write_models(project)
        for source in project.glob("*.onnx"):
            for index in range(trials):
                shutil.copy(source, project / f"models/{source.stem}-{index}.onnx")
        commands.ours(project, [1], "--ort-method=replay")
        # What is gated changes the steps that a side takes, so both ways are tried.
        for label, flags in (("by default", []), ("all gated", EVERY_METRIC)):
            for case in commands.ours(project, [1], "--ort-method=replay", *flags)[0]:
                for metric, compared in case["comparisons"].items():
                    logs[label, Path(case["model"]).stem.split("-")[0], metric].append(math.log(compared["ratio"]))
    biased = 0
    for key, values in sorted(logs.items()):
        students = moderated_interval([Score(value, 1) for value in values], (1 - CONFIDENCE) / 2, prior_freedom=0)
        ratio, low, high = map(math.exp, students)
        biased += not low <= 1 <= high
        below = statistics.fmean(value < 0 for value in values)
        mark = "" if low <= 1 <= high else "  BIASED"
        print(f"{', '.join(key)}: {ratio:.3f} ({low:.3f} to {high:.3f}); {below:.0%} of trials below 1{mark}")
    return bool(biased)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 30))
