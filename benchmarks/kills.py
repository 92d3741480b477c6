"""Kills pytest during updates, and checks that each baseline is the old or the new one, and no process is left.

    python benchmarks/kills.py

Half of the signals come at a random moment, and half the moment that a baseline is being written.
"""

import collections
import hashlib
import json
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import commands
import planted
import psutil

KILLS, MODELS = 100, 3
COMMAND = [
    sys.executable,
    "-m",
    "pytest",
    "--ort-model=models",
    "--ort-threads=2",
    "--ort-update",
    "--ort-max-time=0.01",
]


def digests(project):
    """Raises if a file isn't whole."""
    files = [json.loads((project / f"baselines/models/{index}.onnx.json").read_text()) for index in range(MODELS)]
    return [next(iter(file["cases"].values()))["recipe"]["model"]["digest"] for file in files]


def strays(project):
    found = []
    for process in psutil.process_iter(["cwd", "status"]):
        if process.info["cwd"] == str(project) and process.info["status"] != psutil.STATUS_ZOMBIE:
            found.append(process)
    return found


def start(project):
    return subprocess.Popen(
        COMMAND,
        cwd=project,
        env=commands.environment(project) | {"TMPDIR": str(project)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def main(project):
    generator, counts, usual_s = random.Random(0), collections.Counter(), 0
    for trial in range(-2, KILLS):
        paths = [
            planted.write(project / f"models/{index}.onnx", "tiny", 4, [trial + 2, index]) for index in range(MODELS)
        ]
        began = time.monotonic()
        if trial < 0:
            start(project).wait(120)
            usual_s = time.monotonic() - began
            continue
        old, new = digests(project), [hashlib.sha256(path.read_bytes()).hexdigest() for path in paths]
        draft = project / f"baselines/models/.{generator.randrange(MODELS)}.onnx.json.tmp"
        draft.unlink(missing_ok=True)
        run = start(project)
        if trial % 2:
            time.sleep(generator.uniform(0, usual_s))
        while trial % 2 == 0 and not draft.exists() and run.poll() is None and time.monotonic() - began < 120:
            pass
        counts["signalled while running"] += run.poll() is None
        run.send_signal(signal.SIGKILL if trial % 4 < 2 else signal.SIGINT)
        run.wait(120)
        time.sleep(0.3)
        counts["stray processes"] += len(strays(project))
        for was, now, wanted in zip(old, digests(project), new, strict=True):
            counts["old" if now == was else "new" if now == wanted else "NEITHER"] += 1
    print(dict(counts))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(commands.new_project(Path(temporary)))
