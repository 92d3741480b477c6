"""How often the gate is right, beside pytest-benchmark, on planted slowdowns of known size.

    python benchmarks/accuracy.py results.jsonl [--chart docs/accuracy.png]

Each batch is a project of fresh models, run at one and two threads. Results are appended as they come,
so a run that was stopped goes on from its last whole batch. `--trials 0` only shows the results so far.
"""

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import commands
import minilm
import neighbour
import planted
import script


class Row(NamedTuple):
    layers: int | None
    """The baseline has 40. None leaves the models as they are."""
    flags: Sequence[str]
    share_of_trials: float
    also_beside_the_neighbour: bool


THREADS = script.size((1, 2), tiny=(1,))
WITH_THE_NEIGHBOUR = script.size((False, True), tiny=(False,))
BATCH = 20
ROWS = {
    "unchanged": Row(None, [], 1, True),
    "same cost": Row(40, [], 1, True),
    "+10%": Row(44, [], 1, True),
    "+2.5%": Row(41, [], 0.4, True),
    "+5% at 2%": Row(42, ["--ort-tolerance=2%"], 0.4, False),
    "stored +50%": Row(60, ["--ort-method=stored"], 0.4, False),
}
# The same for a tolerance of 1%, where 33 layers are the baseline.
FINE_BASE = 33
FINE_ROWS = script.size({"same cost at 1%": 33, "+3% at 1%": 34}, tiny={"+3% at 1%": 34})
WITH_PEER = ("same cost", "+10%")
SPECIAL_SHARE = 0.2
FINE_SHARE = 0.6


def rows_of(row, cases, peer=None):
    for case in cases:
        yield {
            "row": row,
            "family": Path(case["model"]).stem.split("-")[0],
            "threads": int(case["threads"]),
            "pairs": case["metrics"].get("pairs"),
            **{key: case[key] for key in ("verdict", "failed", "method", "ratio", "ratio_low", "ratio_high")},
            **{f"peer_{field}": (case["model"], case["threads"]) in failed for field, failed in (peer or {}).items()},
        }


def plant(folder, seed, size, layers, variant):
    for index in range(size):
        family = planted.FAMILIES[index % len(planted.FAMILIES)]
        planted.write(folder / f"models/{family}-{index}.onnx", family, layers, [*seed, index, variant])


def planted_batch(folder, seed, size, rows, with_peer):
    plant(folder, seed, size, planted.BASE, 0)
    commands.gate_models(folder, THREADS)
    if with_peer and set(rows) & set(WITH_PEER):
        commands.peer(folder, THREADS, save=True)
    for variant, name in enumerate(rows, 1):
        row = ROWS[name]
        if row.layers:
            plant(folder, seed, size, row.layers, variant)
        cases, _ = commands.gate_models(folder, THREADS, *row.flags)
        peer_failures = None
        if with_peer and name in WITH_PEER:
            peer_failures, _ = commands.peer(folder, THREADS)
        yield from rows_of(name, cases, peer_failures)


def fine_batch(folder, seed, size):
    plant(folder, seed, size, FINE_BASE, 0)
    commands.gate_models(folder, THREADS, "--ort-method=replay")
    for variant, (row, layers) in enumerate(FINE_ROWS.items(), 1):
        plant(folder, seed, size, layers, variant)
        cases, _ = commands.gate_models(folder, THREADS, "--ort-tolerance=1%")
        yield from rows_of(row, cases)


def stalling_batch(folder, seed, size):
    for variant, family in enumerate(("loop", "stalling")):
        for index in range(size):
            planted.write(folder / f"models/stalling-{index}.onnx", family, planted.BASE, [*seed, index, variant])
        # onnxruntime draws from the run's seed, so each trial gets its own to stall on other calls.
        cases, _ = commands.gate_models(folder, THREADS, f"--ort-seed={variant * seed[-1]}")
    yield from rows_of("1 in 10 stalls", cases)


def resaved_batch(folder, seed, size):
    sources = {"minilm": minilm.write(minilm.FLOAT, folder / "minilm.onnx")}
    if not script.IS_TINY:
        sources["squeezenet"] = planted.SQUEEZENET
    for variant in range(max(1, size // 2) + 1):
        for name, source in sources.items():
            planted.resave(source, folder / f"models/{name}.onnx", [*seed, variant])
        cases, _ = commands.gate_models(folder, THREADS)
        if variant > 0:  # the first records the baseline
            yield from rows_of("re-saved", cases)


def batches_due(arguments, progress, busy):
    """The function that runs each kind of batch. `progress` is the share of the batches that came before."""
    due = {}
    rows = [
        name
        for name, row in ROWS.items()
        if name in arguments.rows and progress < row.share_of_trials and (row.also_beside_the_neighbour or not busy)
    ]
    if rows:
        due["planted"] = functools.partial(planted_batch, rows=rows, with_peer=not arguments.no_peer)
    if progress < SPECIAL_SHARE:
        due["resaved"] = resaved_batch
    if progress < SPECIAL_SHARE and not busy:
        due["stalling"] = stalling_batch
    if progress < FINE_SHARE and not busy:
        due["fine"] = fine_batch
    return due


def run(arguments):
    done = {(row["neighbour"], row["batch"]) for row in commands.read_results(arguments.results)}
    batches = math.ceil(arguments.trials / BATCH)
    size = min(BATCH, arguments.trials)
    for index in range(batches):
        for busy in WITH_THE_NEIGHBOUR:
            for kind, run_batch in batches_due(arguments, index / batches, busy).items():
                batch = f"{arguments.seed}-{kind}-{index}"
                if (busy, batch) in done or kind in arguments.skip:
                    continue
                with script.temporary_folder() as folder, neighbour.running(busy):
                    rows = list(run_batch(commands.new_project(folder), [arguments.seed, int(busy), index], size))
                commands.append_results(arguments.results, [row | {"neighbour": busy, "batch": batch} for row in rows])


def coverage(results):
    """The long-run ratio is the median over all trials of a row, family, thread count and neighbour."""
    cells = defaultdict(list)
    for row in results:
        if row["method"] == "replay" and row["row"] != "1 in 10 stalls":
            cells[row["row"], row["family"], row["threads"], row["neighbour"]].append(row)
    for rows in cells.values():
        truth = statistics.median(row["ratio"] for row in rows)
        yield from (row | {"holds": row["ratio_low"] <= truth <= row["ratio_high"]} for row in rows)


def show_table(results):
    columns = {
        "1 thread, idle": (1, False),
        "2 threads, idle": (2, False),
        "1 thread, neighbour": (1, True),
        "2 threads, neighbour": (2, True),
    }

    def line(label, rows, cell):
        groups = [[row for row in rows if (row["threads"], row["neighbour"]) == key] for key in columns.values()]
        if rows:
            print(f"| {label} | " + " | ".join(cell(group) if group else "" for group in groups) + " |")

    def count(key, value=True):
        return lambda rows: f"{sum(row[key] == value for row in rows)}/{len(rows)}"

    def half_width(rows):
        return f"{statistics.median(math.log(row['ratio_high'] / row['ratio_low']) / 2 for row in rows):.1%}"

    print(f"| | {' | '.join(columns)} |")
    print("|---|" + "--:|" * len(columns))
    for name in (*ROWS, *FINE_ROWS, "1 in 10 stalls", "re-saved"):
        rows = [row for row in results if row["row"] == name]
        line(f"{name}: fails", rows, count("failed"))
        if name in ("+2.5%", "stored +50%"):
            line("... of them memory-bound", [row for row in rows if row["family"] == "memory"], count("failed"))
        for field in ("median", "min"):
            with_peer = [row for row in rows if f"peer_{field}" in row]
            line(f"... pytest-benchmark, {field}:5%", with_peer, count(f"peer_{field}"))
        line("... inconclusive", rows, count("verdict", "inconclusive"))
    replayed = list(coverage(results))
    line("interval holds the long-run ratio", replayed, count("holds"))
    line("median half-width", replayed, half_width)


def show_real_costs(results):
    for name in ("+10%", "+2.5%", "+5% at 2%", "+3% at 1%"):
        costs = []
        for family in planted.FAMILIES:
            ratios = [row["ratio"] for row in results if (row["row"], row["family"]) == (name, family)]
            if ratios:
                costs.append(f"{family} {statistics.median(ratios) - 1:+.1%}")
        print(f"{name} really cost:", ", ".join(costs))


def show_failing_runs(results):
    for name in ("same cost", "unchanged"):
        runs = defaultdict(list)
        for row in results:
            if row["row"] == name:
                runs[row["neighbour"], row["batch"]].append(row["failed"])
        failing = sum(map(any, runs.values()))
        cases = max(map(len, runs.values()), default=0)
        print(f"{name}: {failing} of {len(runs)} runs of {cases} cases had a failure")


def main(arguments):
    run(arguments)
    results = commands.read_results(arguments.results)
    show_table(results)
    show_real_costs(results)
    show_failing_runs(results)
    if arguments.chart:
        import chart

        chart.draw(results, arguments.chart)
        print(f"drew {arguments.chart}")


if __name__ == "__main__":
    parser = script.Parser(__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--trials", type=int, default=100, help="for each row, thread count and neighbour")
    parser.add_argument("--seed", type=int, default=1000, help="seeds below 1000 are for tuning")
    parser.add_argument("--no-peer", action="store_true", help="leave pytest-benchmark out")
    parser.add_argument("--rows", nargs="+", default=list(ROWS), choices=ROWS, metavar="ROW", help="of the planted")
    parser.add_argument("--skip", nargs="*", default=[], choices=["planted", "stalling", "resaved", "fine"])
    parser.add_argument("--chart", type=Path, help="draw the results in this file")
    parser.run(main, tiny=["results.jsonl --trials 1 --rows +10% --chart accuracy.png"])
