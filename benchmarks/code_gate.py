"""How often the gate is right about a user's code, and what it costs, beside pytest-benchmark.

    python benchmarks/code_gate.py verdicts results.jsonl
    python benchmarks/code_gate.py speed

Each batch is a new git project. Results are appended as they come, so a run that was stopped goes on from its last
whole batch.
"""

import argparse
import contextlib
import json
import re
import statistics
import tempfile
from pathlib import Path

import commands
import neighbour
import pipelines

ROWS = {"costs nothing": pipelines.BASE, "+10%": pipelines.SLOWER}
EACH_IN_A_BATCH = 3
PLAIN = ("-p", "no:ortperf")


@contextlib.contextmanager
def project(tests, seed):
    """Yields its folder, and a function that edits every pipeline in it."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)

        def edit(parts, number):
            for index, pipeline in enumerate(tests):
                pipelines.write(folder, pipeline, index, parts, seed * 100 + index, number)

        (folder / "pyproject.toml").touch()
        pipelines.add_minilm(folder)
        edit(pipelines.BASE, 0)
        commands.commit(folder)
        commands.pytest(folder, "--ort-code")  # the baseline shows that the downloaded model stays the same
        commands.commit(folder)
        yield folder, edit


def ours(folder, *flags):
    _, seconds = commands.pytest(folder, "--ort-code", "--ort-json=report.json", *flags)
    return commands.measured_cases(folder), seconds


def batch(seed, only):
    with project(list(only) * EACH_IN_A_BATCH, seed) as (folder, edit):
        commands.pytest(folder, *PLAIN, "--benchmark-save=old")
        for number, (row, parts) in enumerate(ROWS.items(), 1):
            edit(parts, number)
            cases, _ = ours(folder, "--ort-against=git:HEAD")
            done, _ = commands.pytest(folder, *PLAIN, *commands.PEER_COMPARISON)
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
    batches = -(-arguments.trials // (EACH_IN_A_BATCH * len(arguments.only)))
    for seed in range(arguments.seed, arguments.seed + batches):
        for busy in (one for one in (False, True) if (one, seed) not in done):
            with neighbour.running(busy):
                results = list(batch(seed, arguments.only))
            with arguments.results.open("a") as file:
                file.writelines(json.dumps(row | {"neighbour": busy, "seed": seed}) + "\n" for row in results)
    show(commands.read_results(arguments.results))


def show(results):
    print("| row | neighbour | pipeline | fails | inconclusive | peer: median | peer: min | change | pairs |")
    for row, busy in ((row, busy) for row in ROWS for busy in (False, True)):
        for pipeline in (*pipelines.SOURCES, "all"):
            own = [one for one in results if (one["row"], one["neighbour"]) == (row, busy)]
            if own := [one for one in own if pipeline in ("all", one["pipeline"])]:
                counts = [sum(one[key] for one in own) for key in ("failed", "peer_median", "peer_min")]
                counts.insert(1, sum(one["verdict"] == "inconclusive" for one in own))
                change = statistics.median(one["ratio"] for one in own) - 1
                pairs = statistics.fmean(one["pairs"] for one in own)
                cells = " | ".join(f"{count}/{len(own)}" for count in counts)
                print(f"| {row} | {busy} | {pipeline} | {cells} | {change:+.1%} | {pairs:.1f} |")


def speed(arguments):
    """Whole commands on one MiniLM test, each over a plain run just before it."""
    found = {}
    with project(["minilm"], 0) as (folder, edit):
        for number in range(1, arguments.rounds + 1):
            for row, parts in {"unchanged": None, **ROWS}.items():
                edit(parts or pipelines.BASE, number if parts else 0)
                _, plain = commands.pytest(folder, *PLAIN)
                (case,), seconds = ours(folder)
                assert case["method"] == ("replay" if parts else "stored"), case
                found.setdefault(row, []).append((seconds / plain, seconds))
    for row, own in found.items():
        ratios, seconds = zip(*own, strict=True)
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{row}: {statistics.median(ratios):.2f}x ({spread}), {statistics.median(seconds):.1f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    kinds = parser.add_subparsers(required=True)
    first, second = kinds.add_parser("verdicts"), kinds.add_parser("speed")
    first.add_argument("results", type=Path)
    first.add_argument("--trials", type=int, default=100, help="at least, for each row, idle and with the neighbour")
    first.add_argument("--seed", type=int, default=1000, help="seeds below 1000 are for tuning")
    first.add_argument("--only", nargs="+", default=list(pipelines.SOURCES), choices=pipelines.SOURCES)
    first.set_defaults(run=verdicts)
    second.add_argument("--rounds", type=int, default=9)
    second.set_defaults(run=speed)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
