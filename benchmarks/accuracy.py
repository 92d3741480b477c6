"""How often the gate is right, beside pytest-benchmark, on planted slowdowns of known size.

    python benchmarks/accuracy.py results.jsonl

Each batch is a project of fresh models, run at one and two threads. Results are appended as they come,
so a run that was stopped goes on from its last whole batch.
"""

import argparse
import json
import math
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import commands
import neighbour
import onnx
import planted

THREADS = (1, 2)
BATCH = 20
# row: layers (40 is the baseline), our flags, the share of trials that it gets, also beside the neighbour?
ROWS = {
    "unchanged": (None, [], 1, True),
    "same cost": (40, [], 1, True),
    "+10%": (44, [], 1, True),
    "+2.5%": (41, [], 0.4, True),
    "+5% at 2%": (42, ["--ort-tolerance=2%"], 0.4, False),
    "stored +50%": (60, ["--ort-method=stored"], 0.4, False),
}
# The same for a tolerance of 1%, where 33 layers are the baseline.
FINE_BASE, FINE_ROWS = 33, {"same cost at 1%": 33, "+3% at 1%": 34}
WITH_PEER = ("same cost", "+10%")
SPECIAL_SHARE, FINE_SHARE = 0.2, 0.6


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
    commands.ours(folder, THREADS)
    if with_peer and set(rows) & set(WITH_PEER):
        commands.peer(folder, THREADS, save=True)
    for variant, row in enumerate(rows, 1):
        layers, flags, _, _ = ROWS[row]
        if layers:
            plant(folder, seed, size, layers, variant)
        cases, _ = commands.ours(folder, THREADS, *flags)
        yield from rows_of(row, cases, commands.peer(folder, THREADS)[0] if with_peer and row in WITH_PEER else None)


def fine_batch(folder, seed, size):
    plant(folder, seed, size, FINE_BASE, 0)
    commands.ours(folder, THREADS, "--ort-method=replay")
    for variant, (row, layers) in enumerate(FINE_ROWS.items(), 1):
        plant(folder, seed, size, layers, variant)
        yield from rows_of(row, commands.ours(folder, THREADS, "--ort-tolerance=1%")[0])


def stalling_batch(folder, seed, size):
    for variant, family in enumerate(("loop", "stalling")):
        for index in range(size):
            planted.write(folder / f"models/stalling-{index}.onnx", family, planted.BASE, [*seed, index, variant])
        # onnxruntime draws from the run's seed, so each trial gets its own to stall on other calls.
        cases, _ = commands.ours(folder, THREADS, f"--ort-seed={variant * seed[-1]}")
    yield from rows_of("1 in 10 stalls", cases)


def resaved_batch(folder, seed, size):
    from huggingface_hub import hf_hub_download

    sources = {
        "minilm": hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
        "squeezenet": Path(onnx.__file__).parent / "backend/test/data/light/light_squeezenet.onnx",
    }
    for variant in range(size // 2 + 1):
        for name, source in sources.items():
            planted.resave(source, folder / f"models/{name}.onnx", [*seed, variant])
        cases, _ = commands.ours(folder, THREADS)
        yield from rows_of("re-saved", cases if variant else [])


def run(arguments):
    done = {(row["neighbour"], row["batch"]) for row in commands.read_results(arguments.results)}
    batches = math.ceil(arguments.trials / BATCH)
    size = min(BATCH, arguments.trials)
    for index in range(batches):
        for busy in (False, True):
            rows = [
                row
                for row, (_, _, share, beside) in ROWS.items()
                if row in arguments.rows and index < batches * share and (beside or not busy)
            ]
            makers = {"planted": lambda *common, rows=rows: planted_batch(*common, rows, not arguments.no_peer)}
            if not rows:
                makers.clear()
            if index < batches * SPECIAL_SHARE:
                makers |= {"resaved": resaved_batch} | ({} if busy else {"stalling": stalling_batch})
            if index < batches * FINE_SHARE and not busy:
                makers |= {"fine": fine_batch}
            for kind, make in makers.items():
                if (busy, batch := f"{arguments.seed}-{kind}-{index}") in done or kind in arguments.skip:
                    continue
                with tempfile.TemporaryDirectory() as folder, neighbour.running(busy):
                    results = list(make(commands.new_project(Path(folder)), [arguments.seed, int(busy), index], size))
                with arguments.results.open("a") as file:
                    file.writelines(json.dumps(row | {"neighbour": busy, "batch": batch}) + "\n" for row in results)


def coverage(results):
    """The long-run ratio is the median over all trials of a row, family, thread count and neighbour."""
    cells = defaultdict(list)
    for row in results:
        if row["method"] == "replay" and row["row"] != "1 in 10 stalls":
            cells[row["row"], row["family"], row["threads"], row["neighbour"]].append(row)
    for rows in cells.values():
        truth = statistics.median(row["ratio"] for row in rows)
        yield from (row | {"holds": row["ratio_low"] <= truth <= row["ratio_high"]} for row in rows)


def show(results):
    conditions = [(threads, busy) for busy in (False, True) for threads in THREADS]

    def line(label, rows, cell):
        groups = [[row for row in rows if (row["threads"], row["neighbour"]) == condition] for condition in conditions]
        if rows:
            print(f"| {label} | " + " | ".join(cell(group) if group else "" for group in groups) + " |")

    def count(key, value=True):
        return lambda rows: f"{sum(row[key] == value for row in rows)}/{len(rows)}"

    print(
        "| | "
        + " | ".join(
            f"{threads} thread{'s' * (threads > 1)}, {'neighbour' if busy else 'idle'}" for threads, busy in conditions
        )
        + " |"
    )
    print("|---|" + "--:|" * len(conditions))
    for name in (*ROWS, *FINE_ROWS, "1 in 10 stalls", "re-saved"):
        rows = [row for row in results if row["row"] == name]
        line(f"{name}: fails", rows, count("failed"))
        if name in ("+2.5%", "stored +50%"):
            line("... of them memory-bound", [row for row in rows if row["family"] == "memory"], count("failed"))
        for field in ("median", "min"):
            line(
                f"... pytest-benchmark, {field}:5%",
                [row for row in rows if f"peer_{field}" in row],
                count(f"peer_{field}"),
            )
        line("... inconclusive", rows, count("verdict", "inconclusive"))
    replayed = list(coverage(results))
    line("interval holds the long-run ratio", replayed, count("holds"))
    line(
        "median half-width",
        replayed,
        lambda rows: f"{statistics.median(math.log(row['ratio_high'] / row['ratio_low']) * 50 for row in rows):.1f}%",
    )
    for name in ("+10%", "+2.5%", "+5% at 2%", "+3% at 1%"):
        ratios = {
            family: [row["ratio"] for row in results if (row["row"], row["family"]) == (name, family)]
            for family in planted.FAMILIES
        }
        print(
            f"{name} really cost:",
            ", ".join(f"{family} {statistics.median(own) - 1:+.1%}" for family, own in ratios.items() if own),
        )
    for name in ("same cost", "unchanged"):
        runs = defaultdict(list)
        for row in results:
            if row["row"] == name:
                runs[row["neighbour"], row["batch"]].append(row["failed"])
        print(
            f"{name}: {sum(map(any, runs.values()))} of {len(runs)} runs of "
            f"{max(map(len, runs.values()), default=0)} cases had a failure"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--trials", type=int, default=100, help="for each row, thread count and neighbour")
    parser.add_argument("--seed", type=int, default=1000, help="seeds below 1000 are for tuning")
    parser.add_argument("--no-peer", action="store_true", help="leave pytest-benchmark out")
    parser.add_argument("--rows", nargs="+", default=list(ROWS), choices=ROWS, metavar="ROW", help="of the planted")
    parser.add_argument("--skip", nargs="*", default=[], choices=["planted", "stalling", "resaved", "fine"])
    arguments = parser.parse_args()
    run(arguments)
    show(commands.read_results(arguments.results))


if __name__ == "__main__":
    main()
