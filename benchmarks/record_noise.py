"""Records the calls of pairs of the same cost, for simulate.py.

    python benchmarks/record_noise.py benchmarks/noise.json.gz

It runs the real command on planted models, on pipelines in their own processes, and on a suite in shared ones: idle,
beside neighbour.py, and beside crowd.py. In that command this file is a plugin, which makes every replay take a fixed
number of pairs and writes them down.
"""

import contextlib
import dataclasses
import gzip
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import msgspec

MOST_CALLS = 16
OTHER_METRICS = "--ort-tolerance=p90=9%,p95=9%,p99=9%,load=9%,first_run=9%,memory=9%,throughput=9%"


def pytest_collection_finish():
    if "ORTPERF_WATCH" in os.environ:  # it is a side
        return
    from pytest_ortperf.domain.evidence import Focus
    from pytest_ortperf.judge import replay
    from pytest_ortperf.measure.pairs import Pairs

    open_pair, wanted = Pairs._open, int(os.environ["NOISE_PAIRS"])

    @contextlib.contextmanager
    def open_and_write(pairs, *focus):
        began, subject = time.monotonic(), pairs._new
        with open_pair(pairs, *focus) as pair:
            seconds = time.monotonic() - began
            yield pair
        of_a_model = os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0].split("::")[-1].removeprefix("models/")
        line = {
            "name": subject.test.name if hasattr(subject, "test") else of_a_model,
            "load": os.environ["NOISE_LOAD"],
            "kind": pair.steadiness.name,
            "is_shared": getattr(subject, "is_shared", False),
            "new_began": pair.new_began,
            "start_s": round(pairs.start_s, 2),
            "seconds": round(seconds, 2),
            **{side: in_short(getattr(pair, side)) for side in ("old", "new")},
        }
        with open(os.environ["NOISE_FILE"], "a") as file:
            print(json.dumps(line, separators=(",", ":")), file=file)

    Pairs._open = open_and_write
    replay.next_pair = lambda plan, so_far, against: Focus() if so_far.pairs < wanted else None
    replay.needs_own_processes = lambda plan, so_far, against: False


def in_short(sample):
    turns = [in_a_few_numbers(turn) if sample.feed_count == 1 else turn for turn in sample.turns]
    return msgspec.to_builtins(dataclasses.replace(sample, turns=turns, whole_turns=()))


def in_a_few_numbers(turn):
    """Three digits of each time. A long turn becomes the means of its sorted parts, which keep its shape."""
    if len(turn) > MOST_CALLS:
        ordered, size = sorted(turn), len(turn) / MOST_CALLS
        turn = [statistics.fmean(ordered[round(at * size) : round((at + 1) * size)]) for at in range(MOST_CALLS)]
    return [int(float(f"{ns:.3g}")) for ns in turn]


def main(path):
    import code_gate
    import commands
    import crowd
    import neighbour
    import pipelines
    import planted
    import whole_suite

    def record(folder, load, pairs, *flags):
        os.environ |= {"NOISE_LOAD": load, "NOISE_PAIRS": str(pairs)}
        commands.pytest(folder, "-p", "record_noise", *flags)

    with (
        tempfile.TemporaryDirectory() as name,
        code_gate.project(["python", "numpy"], 1) as (code, edit),
        whole_suite.project() as suite,
    ):
        models, lines = commands.new_project(Path(name)), Path(name, "pairs.jsonl")
        os.environ |= {"NOISE_FILE": str(lines), "PYTHONPATH": str(Path(__file__).parent.resolve())}
        for variant in (0, 1):
            for family in planted.FAMILIES:
                planted.write(models / f"models/{family}.onnx", family, planted.BASE, variant)
            if variant == 0:
                commands.ours(models, (1, 2), "--ort-method=replay")
        edit(pipelines.BASE, 1)
        whole_suite.edit(suite, whole_suite.EDITS["a harmless edit that all run"])
        of_models = ("--ort-model=models", "--ort-threads=1,2")
        record(models, "every metric", 8, *of_models, OTHER_METRICS, "-k", "loop or memory")
        for load, running, model_pairs, code_pairs, rounds in (
            ("idle", contextlib.nullcontext, 20, 12, 14),
            ("neighbour", neighbour.running, 20, 10, 12),
            ("crowd", crowd.running, 12, 6, 0),
        ):
            with running():
                record(models, load, model_pairs, *of_models)
                for test in sorted(code.glob("test_*.py")):
                    record(code, load, code_pairs, test.name, "--ort-code", "--ort-against=git:HEAD")
                if rounds:
                    record(suite, load, rounds, "--ort-against=git:HEAD")
            path.write_bytes(gzip.compress(lines.read_bytes(), mtime=0))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
