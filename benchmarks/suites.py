"""Whole runs of fifty models, idle and on a busy runner: harmless ones, and ones that are twice as slow.

    python benchmarks/suites.py results.jsonl

A busy runner has three such runs at once, each with its own lock folder, beside two test runs and an install. Results
are appended as they come, so a run that was stopped goes on where it was.
"""

import argparse
import collections
import json
import os
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import commands
import crowd
import planted

MODELS, ON_TWO_THREADS_TOO = 40, 10
AT_ONCE = 3
# row: layers (40 is the baseline), whether it is busy, runs, and flags
ROWS = {
    "harmless, idle": (40, False, 10, []),
    "harmless, busy": (40, True, 10, ["--ort-max-time=3"]),
    "twice as slow, idle": (80, False, 1, ["--ort-max-time=0.01"]),
    "twice as slow, busy": (80, True, 2, ["--ort-max-time=0.01"]),
}


def run(row, seed):
    layers, _, _, flags = ROWS[row]
    with tempfile.TemporaryDirectory() as name:
        folder = commands.new_project(Path(name))
        for variant, count in enumerate((planted.BASE, layers)):
            for index in range(MODELS):
                family, both = planted.FAMILIES[index % len(planted.FAMILIES)], "-both" * (index < ON_TWO_THREADS_TOO)
                planted.write(folder / f"models/{family}-{index}{both}.onnx", family, count, [*seed, index, variant])
            if variant == 0:
                commands.commit(folder)
        cases, seconds = commands.ours(folder, (1, 2), "--ort-against=git:HEAD", "-k", "t1 or both", *flags)
    assert len(cases) == MODELS + ON_TWO_THREADS_TOO
    kept = [{key: case[key] for key in ("model", "threads", "verdict", "ratio")} for case in cases]
    return {"row": row, "seed": seed, "seconds": seconds, "load": os.getloadavg()[0], "cases": kept}


def show(results):
    for row in ROWS:
        if runs := [one for one in results if one["row"] == row]:
            failing = sum(any(case["verdict"] == "regressed" for case in one["cases"]) for one in runs)
            load, seconds = (statistics.median(one[key] for one in runs) for key in ("load", "seconds"))
            print(f"{row}: {failing} of {len(runs)} runs failed; load average {load:.1f}, {seconds:.0f} s a run")
            for threads in ("1", "2"):
                cases = [case for one in runs for case in one["cases"] if str(case["threads"]) == threads]
                print(f"  {threads} threads: {dict(collections.Counter(case['verdict'] for case in cases))}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--seed", type=int, default=1000, help="seeds below 1000 are for tuning")
    parser.add_argument("--busy", action=argparse.BooleanOptionalAction, help="only the busy rows, or only the others")
    arguments = parser.parse_args()
    done = [one["seed"] for one in commands.read_results(arguments.results)]
    for busy in (False, True) if arguments.busy is None else (arguments.busy,):
        wanted = [
            (row, seed)
            for number, (row, (_, is_busy, runs, _)) in enumerate(ROWS.items())
            for index in range(runs)
            if is_busy == busy and (seed := [arguments.seed, number, index]) not in done
        ]
        with crowd.running(("tests", "tests", "install") * busy), ThreadPoolExecutor(AT_ONCE if busy else 1) as pool:
            for result in pool.map(lambda one: run(*one), wanted):
                with arguments.results.open("a") as file:
                    print(json.dumps(result), file=file)
    show(commands.read_results(arguments.results))


if __name__ == "__main__":
    main()
