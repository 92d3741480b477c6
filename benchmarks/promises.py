"""Whether best.py keeps the tuner's promise. It exits 1 if a gain that was reported isn't there.

    python benchmarks/promises.py [MODEL ...]

Each model is tuned twice: freely, and with IO binding forced. Then best.py's own `run` and a plain default session take
turns in fresh processes, on inputs that are other arrays in every call.
"""

import re
import statistics
import subprocess
import sys
from pathlib import Path

import commands
import planted
import psutil
import script

ROUNDS = script.size(15, tiny=2)
ORDERS = script.size([("best", "defaults"), ("defaults", "best")] * 3, tiny=[("best", "defaults")])
FAMILIES = script.size(("tiny", "branches"), tiny=["tiny"])
FORCED = ["--option=io_binding=true"]
TUNINGS = script.size(([], FORCED), tiny=[FORCED])
# A promise is broken if the measured ratio is this much above the worse end of the reported interval.
SLACK = 1.05
TIMING = """
import itertools, sys, time
sys.path.insert(0, "ortperf-result")
import best, numpy as np, onnxruntime as ort
if sys.argv[1] == "best":
    session, run = best.create_session(), best.run
else:
    session, run = ort.InferenceSession(best.MODEL), lambda session, feed: session.run(None, feed)
saved = dict(zip((value.name for value in session.get_inputs()), np.load("ortperf-result/inputs.npz").values()))
feeds = itertools.cycle([{name: array.copy() for name, array in saved.items()} for _ in range(8)])
for _ in sys.stdin:
    times, end = [], time.perf_counter() + 0.02
    while time.perf_counter() < end or len(times) < 3:
        feed, start = next(feeds), time.perf_counter()
        run(session, feed)
        times.append(time.perf_counter() - start)
    print(np.median(times), flush=True)
"""


def one_pair(project, order):
    """The time of best.py over that of the defaults."""
    options = {"cwd": project, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    sides = {name: subprocess.Popen([sys.executable, "-c", TIMING, name], **options) for name in order}
    times = {name: [] for name in sides}
    try:
        for name in list(sides) * ROUNDS:
            psutil.Process(sides[name].pid).resume()
            sides[name].stdin.write("go\n")
            times[name].append(float(sides[name].stdout.readline()))
            psutil.Process(sides[name].pid).suspend()  # its threads would spin
    finally:
        for side in sides.values():
            side.kill()
            side.wait()
    return statistics.median(best / plain for best, plain in zip(times["best"][1:], times["defaults"][1:], strict=True))


def is_kept(project, model, flags):
    tuned = commands.tune(project, model, "-s", "1", *flags)
    ratio = statistics.median(one_pair(project, order) for order in ORDERS)
    promised = re.search(r"\S+% \[\S+, (\S+)\]", tuned.output)
    if promised:
        reported = promised[0]
        kept = ratio <= (1 + float(promised[1]) / 100) * SLACK
    else:
        reported = "no gain"
        kept = True
    mark = "" if kept else "  BROKEN"
    print(f"{model.name}, {tuned.pick}: reported {reported}; measured {ratio - 1:+.1%}{mark}", flush=True)
    return kept


def main(arguments):
    with script.temporary_folder() as folder:
        commands.new_project(folder)
        models = [path.resolve() for path in arguments.models]
        if not models:
            models = [planted.write(folder / f"{family}.onnx", family, 8, 0) for family in FAMILIES]
        kept = [is_kept(folder, model, flags) for model in models for flags in TUNINGS]
    return 0 if all(kept) or script.IS_TINY else 1


if __name__ == "__main__":
    parser = script.Parser(__doc__)
    parser.add_argument("models", nargs="*", type=Path)
    parser.run(main, tiny=[""])
