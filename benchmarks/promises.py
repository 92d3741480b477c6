"""Whether best.py keeps the tuner's promise. It exits 1 if a gain that was reported isn't there.

    python benchmarks/promises.py [MODEL ...]

Each model is tuned twice: freely, and with IO binding forced. Then best.py's own `run` and a plain default session take
turns in fresh processes, on inputs that are other arrays in every call.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import commands
import planted
import psutil

ROUNDS = 15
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
saved = dict(zip((one.name for one in session.get_inputs()), np.load("ortperf-result/inputs.npz").values()))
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
    command = [sys.executable, "-m", "pytest_ortperf.cli", "tune", str(model), "-s", "1", *flags]
    text = subprocess.check_output(command, cwd=project, text=True, timeout=commands.TIMEOUT_S)
    entries = json.loads((project / "ortperf-result/latencies.json").read_text())
    pick = next(entry["configuration"] for entry in entries if entry.get("recommended"))
    promised = re.search(r"(\S+)% \[\S+, (\S+)\]", text)
    orders = [("best", "defaults"), ("defaults", "best")] * 3
    ratio = statistics.median(one_pair(project, order) for order in orders)
    kept = not promised or ratio <= (1 + float(promised[2]) / 100) * SLACK
    reported = promised[0] if promised else "no gain"
    print(
        f"{model.name}, {pick}: reported {reported}; measured {ratio - 1:+.1%}{'' if kept else '  BROKEN'}", flush=True
    )
    return kept


if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory() as temporary:
        folder = commands.new_project(Path(temporary))
        models = [Path(path).resolve() for path in sys.argv[1:]]
        models = models or [planted.write(folder / f"{name}.onnx", name, 8, 0) for name in ("tiny", "branches")]
        kept = [is_kept(folder, model, flags) for model in models for flags in ([], ["--option=io_binding=true"])]
    sys.exit(not all(kept))
