"""Kills pytest during updates, and checks that each baseline is the old or the new one, and no process is left.

    python benchmarks/kills.py [KILLS]

Half of the signals come at a random moment, and half the moment that a baseline is being written.
"""

import collections
import hashlib
import json
import random
import signal
import subprocess
import sys
import time

import commands
import planted
import psutil
import script

MODELS = script.size(3, tiny=1)
# The first records the baselines. The second shows how long an update takes.
WHOLE_RUNS = script.size(2, tiny=1)
FLAGS = ("--ort-model=models", f"--ort-threads={script.size(2, tiny=1)}", "--ort-update", "--ort-max-time=0.01")
LONGEST_S = 120


def digests(project):
    """Raises if a file isn't whole."""
    files = [json.loads((project / f"baselines/models/{index}.onnx.json").read_text()) for index in range(MODELS)]
    return [next(iter(file["cases"].values()))["recipe"]["model"]["digest"] for file in files]


def strays(project):
    return [
        process
        for process in psutil.process_iter(["cwd", "status"])
        if process.info["cwd"] == str(project) and process.info["status"] != psutil.STATUS_ZOMBIE
    ]


def start(project):
    return subprocess.Popen(
        [sys.executable, "-m", "pytest", *FLAGS],
        cwd=project,
        env=commands.environment(project) | {"TMPDIR": str(project)},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def write_models(project, version):
    """Their digests."""
    paths = [planted.write(project / f"models/{index}.onnx", "tiny", 4, [version, index]) for index in range(MODELS)]
    return [hashlib.sha256(path.read_bytes()).hexdigest() for path in paths]


def wait_until_written(draft, run):
    """It spins, since a draft is there only for a moment."""
    deadline = time.monotonic() + LONGEST_S
    while not draft.exists() and run.poll() is None and time.monotonic() < deadline:
        pass


def count_outcomes(project, kills):
    for version in range(WHOLE_RUNS):
        write_models(project, version)
        began = time.monotonic()
        start(project).wait(LONGEST_S)
        usual_s = time.monotonic() - began

    generator = random.Random(0)
    counts = collections.Counter()
    for trial in range(kills):
        new = write_models(project, WHOLE_RUNS + trial)
        old = digests(project)
        draft = project / f"baselines/models/.{generator.randrange(MODELS)}.onnx.json.tmp"
        draft.unlink(missing_ok=True)

        run = start(project)
        if trial % 2:
            time.sleep(generator.uniform(0, usual_s))
        else:
            wait_until_written(draft, run)
        counts["signalled while running"] += run.poll() is None
        run.send_signal(signal.SIGKILL if trial % 4 < 2 else signal.SIGINT)
        run.wait(LONGEST_S)

        time.sleep(0.3)
        counts["stray processes"] += len(strays(project))
        for was, now, wanted in zip(old, digests(project), new, strict=True):
            counts[{was: "old", wanted: "new"}.get(now, "NEITHER")] += 1
    return counts


def main(arguments):
    with script.temporary_folder() as folder:
        print(dict(count_outcomes(commands.new_project(folder), arguments.kills)))


if __name__ == "__main__":
    parser = script.Parser(__doc__)
    parser.add_argument("kills", nargs="?", type=int, default=100)
    parser.run(main, tiny=["1"])
