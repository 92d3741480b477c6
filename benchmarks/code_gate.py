"""How often the gate is right about a user's code, and what it costs, beside pytest-benchmark.

    python benchmarks/code_gate.py verdicts results.jsonl
    python benchmarks/code_gate.py speed

Each batch is a new git project. Results are appended as they come, so a run that was stopped goes on from its last
whole batch.
"""

import contextlib
import itertools
import math
import re
import statistics
from collections import defaultdict
from pathlib import Path

import commands
import minilm
import neighbour
import pipelines
import script

# The parts of work that each row's pipelines do.
ROWS = script.size({"costs nothing": pipelines.BASE, "+10%": pipelines.SLOWER}, tiny={"+10%": pipelines.SLOWER})
EACH_IN_A_BATCH = script.size(3, tiny=1)
WITH_THE_NEIGHBOUR = script.size((False, True), tiny=(True,))


@contextlib.contextmanager
def project(tests, seed):
    """Yields its folder, and a function that edits every pipeline in it."""
    with script.temporary_folder() as folder:

        def edit(parts, number):
            for index, pipeline in enumerate(tests):
                pipelines.write(folder, pipeline, index, parts, seed * 100 + index, number)

        (folder / "pyproject.toml").touch()
        minilm.add_to(folder)
        edit(pipelines.BASE, 0)
        commands.commit(folder)
        commands.gate(folder, "--ort-code")  # the baseline shows that the downloaded model stays the same
        commands.commit(folder)
        yield folder, edit


def batch(seed, only):
    with project(list(only) * EACH_IN_A_BATCH, seed) as (folder, edit):
        commands.pytest(folder, *commands.PLAIN, "--benchmark-save=old")
        for number, (row, parts) in enumerate(ROWS.items(), 1):
            edit(parts, number)
            cases, _ = commands.gate(folder, "--ort-code", "--ort-against=git:HEAD")
            done, _ = commands.pytest(folder, *commands.PLAIN, *commands.PEER_COMPARISON)
            failed = re.findall(r"(test_\w+) .* - Field '(\w+)' has failed", done.stderr + done.stdout)
            for case in cases:
                name = case["id"].partition("::")[2]
                assert case["method"] == "replay", case
                yield {
                    "row": row,
                    "pipeline": name.split("_")[1],
                    "pairs": case["metrics"]["pairs"],
                    **{key: case[key] for key in ("verdict", "failed", "ratio", "ratio_low", "ratio_high")},
                    **{f"peer_{field}": (name, field) in failed for field in ("median", "min")},
                }


def verdicts(arguments):
    done = {(row["neighbour"], row["seed"]) for row in commands.read_results(arguments.results)}
    batches = math.ceil(arguments.trials / (EACH_IN_A_BATCH * len(arguments.only)))
    for seed, busy in itertools.product(range(arguments.seed, arguments.seed + batches), WITH_THE_NEIGHBOUR):
        if (busy, seed) in done:
            continue
        with neighbour.running(busy):
            rows = list(batch(seed, arguments.only))
        commands.append_results(arguments.results, [row | {"neighbour": busy, "seed": seed} for row in rows])
    show(commands.read_results(arguments.results))


def show(results):
    print("| row | neighbour | pipeline | fails | inconclusive | peer: median | peer: min | change | pairs |")
    for row, busy, pipeline in itertools.product(ROWS, (False, True), (*pipelines.SOURCES, "all")):
        trials = [
            trial
            for trial in results
            if (trial["row"], trial["neighbour"]) == (row, busy) and pipeline in ("all", trial["pipeline"])
        ]
        if not trials:
            continue
        counts = [
            sum(trial["failed"] for trial in trials),
            sum(trial["verdict"] == "inconclusive" for trial in trials),
            sum(trial["peer_median"] for trial in trials),
            sum(trial["peer_min"] for trial in trials),
        ]
        cells = " | ".join(f"{count}/{len(trials)}" for count in counts)
        change = statistics.median(trial["ratio"] for trial in trials) - 1
        pairs = statistics.fmean(trial["pairs"] for trial in trials)
        print(f"| {row} | {busy} | {pipeline} | {cells} | {change:+.1%} | {pairs:.1f} |")


def speed(arguments):
    """Whole commands on one MiniLM test, each over a plain run just before it."""
    rows = script.size({"unchanged": None, **ROWS}, tiny={"unchanged": None})
    runs = defaultdict(list)
    with project(["minilm"], 0) as (folder, edit):
        for number in range(1, arguments.rounds + 1):
            for row, parts in rows.items():
                if parts:
                    edit(parts, number)
                else:
                    edit(pipelines.BASE, 0)
                plain_s = commands.plain_seconds(folder)
                (case,), seconds = commands.gate(folder, "--ort-code")
                assert case["method"] == ("replay" if parts else "stored"), case
                runs[row].append((seconds, plain_s))
    for row in runs:
        commands.show_ratios(row, runs[row])


if __name__ == "__main__":
    parser = script.Parser(__doc__)
    parts = parser.add_subparsers(required=True)

    part = parts.add_parser("verdicts")
    part.add_argument("results", type=Path)
    part.add_argument("--trials", type=int, default=100, help="at least, for each row, idle and with the neighbour")
    part.add_argument("--seed", type=int, default=1000, help="seeds below 1000 are for tuning")
    part.add_argument("--only", nargs="+", default=list(pipelines.SOURCES), choices=pipelines.SOURCES)
    part.set_defaults(run=verdicts)

    part = parts.add_parser("speed")
    part.add_argument("--rounds", type=int, default=9)
    part.set_defaults(run=speed)

    parser.run(
        lambda arguments: arguments.run(arguments),
        tiny=["verdicts results.jsonl --trials 1 --only python", "speed --rounds 1"],
    )
