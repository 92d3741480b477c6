"""How good the tuner's pick is, and how soon it comes, beside 20 calls each and the lowest mean.

    python benchmarks/tuner.py [minilm] [minilm-int8] [squeezenet] [branches]

The truth is a long paired run of every candidate, and then many more heats of the best: see truth.py.
Those heats are spread between the tuner's runs, so that both meet the same changes in the machine's speed.
"""

import contextlib
import shutil
import statistics
import time

import commands
import minilm
import planted
import script
import truth

from pytest_ortperf.measure.sides import Side
from pytest_ortperf.measure.subjects import lease

RUNS = script.size(10, tiny=2)
NAIVE_RUNS = script.size(3, tiny=1)
SWEEPS = script.size(2, tiny=1)  # after each of the first runs; the finals follow the others
FINALS_BETWEEN_RUNS = script.size(6, tiny=2)
TUNER_FLAGS = script.size([], tiny=["--threads=1"])
MODEL = "models/model.onnx"
MODELS = {
    "minilm": lambda path: minilm.write(minilm.FLOAT, path),
    "minilm-int8": lambda path: minilm.write(minilm.INT8, path),
    "squeezenet": lambda path: shutil.copy(planted.SQUEEZENET, path),
    "branches": lambda path: planted.write(path, "branches", 40, 0),
}


def lowest_mean(machine, measurer, candidates):
    """The simple search: its pick, and the seconds that it took."""
    began = time.perf_counter()
    means = {}
    for candidate in candidates:
        subject = measurer.subject(candidate)
        with lease(machine.leases, subject) as cores, Side(machine.launcher, subject, cores) as side:
            side.load()
            side.first_calls()
            means[candidate] = statistics.fmean(side.run(20).times_ns)
    return min(means, key=means.get), time.perf_counter() - began


def measure(name, project):
    MODELS[name](project / MODEL)
    picks = []
    naive_picks = []
    with contextlib.chdir(project), truth.sweeping(MODEL) as sweep:
        candidates = list(sweep.space.everything())
        for run in range(RUNS):
            tuned = commands.tune(project, MODEL, *TUNER_FLAGS)
            picks.append((sweep.candidate(MODEL, tuned.pick), tuned.seconds))
            if run < NAIVE_RUNS:
                naive_picks.append(lowest_mean(sweep.machine, sweep.measurer, candidates))
            if run < SWEEPS:
                sweep.sweep()
            else:
                sweep.finals([pick for pick, _ in (*picks, *naive_picks)], FINALS_BETWEEN_RUNS)

    print(f"{name}: {len(sweep.ranking.ranked())} candidates; the best is {sweep.best().name}")
    for label, runs in (("tuner", picks), ("20 calls each", naive_picks)):
        gaps = sorted(sweep.gap(pick) for pick, _ in runs)
        within = sum(gap <= 0.03 for gap in gaps)
        seconds = statistics.median(seconds for _, seconds in runs)
        figures = f"within 3% in {within} of {len(gaps)}, worst {gaps[-1]:+.1%}; {seconds:.1f} s"
        print(f"  {label}: {figures}", [f"{gap:+.1%}" for gap in gaps], flush=True)


def main(arguments):
    for name in arguments.models:
        with script.temporary_folder() as folder:
            measure(name, commands.new_project(folder))


if __name__ == "__main__":
    parser = script.Parser(__doc__)
    parser.add_names("models", MODELS)
    parser.run(main, tiny=["minilm"])
