"""Records the calls of pairs of the same cost, for simulate.py.

    python benchmarks/record_noise.py benchmarks/noise.json.gz

It runs the real command on planted models and pipelines: idle, beside neighbour.py, and beside crowd.py. In that
command this file is a plugin, which makes every replay take a fixed number of pairs and writes them down.
"""

import contextlib
import gzip
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import msgspec

OTHER_METRICS = "--ort-tolerance=p90=9%,p95=9%,p99=9%,load=9%,first_run=9%,memory=9%,throughput=9%"


def pytest_runtestloop():
    from pytest_ortperf.domain.evidence import Focus
    from pytest_ortperf.gate import gather

    add_pair, began = gather._add_pair, [0.0]

    def add_and_write(replay, pair):
        add_pair(replay, pair)
        line = {
            "name": os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0].split("::")[-1].removeprefix("models/"),
            "load": os.environ["NOISE_LOAD"],
            "kind": pair.kind.name,
            "new_began": pair.new_began,
            "seconds": round(time.monotonic() - began[0], 2) if replay.pairs > 1 else None,
            **{side: in_microseconds(getattr(pair, side)) for side in ("old", "new")},
        }
        with open(os.environ["NOISE_FILE"], "a") as file:
            print(json.dumps(line, separators=(",", ":")), file=file)
        began[0] = time.monotonic()

    gather._add_pair = add_and_write
    wanted = int(os.environ["NOISE_PAIRS"])
    gather.replay_rule.next_pair = lambda plan, replay, against: Focus() if replay.pairs < wanted else None


def in_microseconds(sample):
    return msgspec.to_builtins(sample) | {"turns": [[round(ns / 1e3) for ns in turn] for turn in sample.turns]}


def main(path):
    import code_gate
    import commands
    import crowd
    import neighbour
    import pipelines
    import planted

    def record(folder, load, pairs, *flags):
        os.environ |= {"NOISE_LOAD": load, "NOISE_PAIRS": str(pairs)}
        commands.pytest(folder, "-p", "record_noise", *flags)

    with tempfile.TemporaryDirectory() as name, code_gate.project(list(pipelines.SOURCES), 1) as (code, edit):
        models, lines = commands.new_project(Path(name)), Path(name, "pairs.jsonl")
        os.environ |= {"NOISE_FILE": str(lines), "PYTHONPATH": str(Path(__file__).parent.resolve())}
        for variant in (0, 1):
            for family in planted.FAMILIES:
                planted.write(models / f"models/{family}.onnx", family, planted.BASE, variant)
            if variant == 0:
                commands.ours(models, (1, 2), "--ort-method=replay")
        edit(pipelines.BASE, 1)
        of_models = ("--ort-model=models", "--ort-threads=1,2")
        record(models, "every metric", 8, *of_models, OTHER_METRICS, "-k", "loop or memory")
        for load, running in (
            ("idle", contextlib.nullcontext),
            ("neighbour", neighbour.running),
            ("crowd", crowd.running),
        ):
            with running():
                record(models, load, 20, *of_models)
                record(code, load, 8, "--ort-code", "--ort-against=git:HEAD")
        path.write_bytes(gzip.compress(lines.read_bytes(), mtime=0))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
