"""Verdicts on a host that other CI jobs keep busy (crowd.py).

    python benchmarks/busy.py results.jsonl

Each batch is a project of fresh models, run at one and two threads. Results are appended as they come,
so a run that was stopped goes on from its last whole batch.
"""

import argparse
import collections
import json
import os
import statistics
import tempfile
from pathlib import Path

import commands
import crowd
import planted

THREADS = (1, 2)
MODELS = 10
# Calls of the last family outlast the time for which the scheduler lets a process keep its core.
FAMILIES = (*((name, 1) for name in planted.FAMILIES), ("convolution", 3))
OTHER_LOAD = ("gate", "install", "install")
# row: what runs beside the recording, layers (40 is the baseline), batches
ROWS = {
    "unchanged, recorded idle": ((), None, 8),
    "unchanged, recorded under another load": (OTHER_LOAD, None, 7),
    "same cost": ((), 40, 5),
    "+25%": ((), 50, 5),
}


def batch(folder, row, seed):
    recording_load, layers, _ = ROWS[row]

    def plant(layers, variant):
        for index in range(MODELS):
            family, times = FAMILIES[index % len(FAMILIES)]
            path = folder / f"models/{family}{times}-{index}.onnx"
            planted.write(path, family, layers * times, [*seed, index, variant])

    plant(planted.BASE, 0)
    with crowd.running(recording_load):
        # A replay needs no stored times, and recording them would only lengthen the benchmark.
        commands.ours(folder, THREADS, *["--ort-method=replay"] * bool(layers))
    if layers:
        plant(layers, 1)
    with crowd.running():
        cases, seconds = commands.ours(folder, THREADS)
        load = os.getloadavg()[0]
    for case in cases:
        kept = {key: case[key] for key in ("model", "threads", "verdict", "ratio", "message")}
        yield kept | {"row": row, "seed": seed, "load": load, "seconds": seconds / len(cases)}


def show(results):
    for row in ROWS:
        for threads in THREADS:
            if own := [one for one in results if (one["row"], int(one["threads"])) == (row, threads)]:
                verdicts = collections.Counter(one["verdict"] for one in own)
                load, seconds = (statistics.median(one[key] for one in own) for key in ("load", "seconds"))
                print(f"{row}, {threads} threads: {dict(verdicts)}; load average {load:.1f}, {seconds:.1f} s a case")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--seed", type=int, default=1000, help="seeds below 1000 are for tuning")
    parser.add_argument("--rows", nargs="+", default=list(ROWS), choices=ROWS, metavar="ROW")
    parser.add_argument("--batches", type=int, default=100, help="at most, for each row")
    arguments = parser.parse_args()
    done = [one["seed"] for one in commands.read_results(arguments.results)]
    for number, (row, (_, _, batches)) in enumerate(ROWS.items()):
        for index in range(min(batches, arguments.batches) if row in arguments.rows else 0):
            if (seed := [arguments.seed, number, index]) not in done:
                with tempfile.TemporaryDirectory() as folder:
                    results = list(batch(commands.new_project(Path(folder)), row, seed))
                with arguments.results.open("a") as file:
                    file.writelines(json.dumps(one) + "\n" for one in results)
    show(commands.read_results(arguments.results))


if __name__ == "__main__":
    main()
