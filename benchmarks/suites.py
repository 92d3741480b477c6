"""Whole runs of fifty models, idle and on a busy runner: harmless ones, and ones that are twice as slow.

    python benchmarks/suites.py results.jsonl

A busy runner has three such runs at once, each with its own lock folder, beside two test runs and an install. Results
are appended as they come, so a run that was stopped goes on where it was.
"""

import argparse
import os
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import commands
import crowd
import planted
import script


class Row(NamedTuple):
    layers: int
    """The baseline has 40."""
    is_busy: bool
    runs: int
    flags: Sequence[str]


MODELS = script.size(40, tiny=1)
ON_TWO_THREADS_TOO = script.size(10, tiny=0)
AT_ONCE = 3
FULL_ROWS = {
    "harmless, idle": Row(40, False, 10, []),
    "harmless, busy": Row(40, True, 10, ["--ort-max-time=3"]),
    "twice as slow, idle": Row(80, False, 1, ["--ort-max-time=0.01"]),
    "twice as slow, busy": Row(80, True, 2, ["--ort-max-time=0.01"]),
}
ROWS = script.size(FULL_ROWS, tiny={"harmless, busy": Row(40, True, 1, [])})


def plant(folder, seed, layers, variant):
    for index in range(MODELS):
        family = planted.FAMILIES[index % len(planted.FAMILIES)]
        suffix = "-both" if index < ON_TWO_THREADS_TOO else ""
        planted.write(folder / f"models/{family}-{index}{suffix}.onnx", family, layers, [*seed, index, variant])


def run(name, seed):
    row = ROWS[name]
    with script.temporary_folder() as folder:
        commands.new_project(folder)
        plant(folder, seed, planted.BASE, 0)
        commands.commit(folder)
        plant(folder, seed, row.layers, 1)
        cases, seconds = commands.gate_models(folder, (1, 2), "--ort-against=git:HEAD", "-k", "t1 or both", *row.flags)
    assert len(cases) == MODELS + ON_TWO_THREADS_TOO
    kept = [{key: case[key] for key in ("model", "threads", "verdict", "ratio")} for case in cases]
    return {"row": name, "seed": seed, "seconds": seconds, "load": os.getloadavg()[0], "cases": kept}


def runs_to_do(arguments, busy):
    """The row and the seed of each."""
    done = [result["seed"] for result in commands.read_results(arguments.results)]
    for number, (name, row) in enumerate(ROWS.items()):
        for index in range(row.runs):
            seed = [arguments.seed, number, index]
            if row.is_busy == busy and seed not in done:
                yield name, seed


def show(results):
    for name in ROWS:
        runs = [result for result in results if result["row"] == name]
        if not runs:
            continue
        failing = sum("regressed" in commands.tally(result["cases"]) for result in runs)
        load = statistics.median(result["load"] for result in runs)
        seconds = statistics.median(result["seconds"] for result in runs)
        print(f"{name}: {failing} of {len(runs)} runs failed; load average {load:.1f}, {seconds:.0f} s a run")
        for threads in ("1", "2"):
            cases = [case for result in runs for case in result["cases"] if str(case["threads"]) == threads]
            print(f"  {threads} threads: {commands.tally(cases)}")


def main(arguments):
    for busy in (False, True) if arguments.busy is None else (arguments.busy,):
        jobs = ("tests", "tests", "install") if busy else ()
        with crowd.running(jobs), ThreadPoolExecutor(AT_ONCE if busy else 1) as pool:
            for result in pool.map(lambda wanted: run(*wanted), runs_to_do(arguments, busy)):
                commands.append_results(arguments.results, [result])
    show(commands.read_results(arguments.results))


if __name__ == "__main__":
    parser = script.Parser(__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--seed", type=int, default=1000, help="seeds below 1000 are for tuning")
    parser.add_argument("--busy", action=argparse.BooleanOptionalAction, help="only the busy rows, or only the others")
    parser.run(main, tiny=["results.jsonl"])
