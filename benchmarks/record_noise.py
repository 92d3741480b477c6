"""Records the calls of same-cost pairs, so that the tests can check error rates without a clock.

python benchmarks/record_noise.py tests/data/noise.json
"""

import contextlib
import itertools
import json
import sys
from pathlib import Path

import neighbour
import numpy as np
import planted

from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.measure.alone import Needs
from pytest_ortperf.measure.pairs import Pairs
from pytest_ortperf.targets.model.subject import ModelSubject
from pytest_ortperf.worker import values

PAIRS = 60


def series(machine, family, threads):
    def subject(seed):
        model = planted.build(family, planted.BASE, seed)
        shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]
        (machine.scratch / f"{seed}.onnx").write_bytes(model.SerializeToString())
        values.save(str(machine.scratch / "feeds"), [{"x": np.random.default_rng(0).random(shape, np.float32)}])
        return ModelSubject(
            runtime=machine.builds.get(),
            model=machine.scratch / f"{seed}.onnx",
            feeds=machine.scratch / "feeds",
            threads=threads,
        )

    pairs = Pairs(machine, subject(0), subject(1), Needs(), {})
    for _ in range(PAIRS):
        began = machine.now()
        with pairs.open() as pair:
            calls = {"old": in_microseconds(pair.old), "new": in_microseconds(pair.new), "new_began": pair.new_began}
        yield calls | {"seconds": round(machine.now() - began, 2)}


def in_microseconds(sample):
    """For each turn, the time that other processes took from it, and then that of each call."""
    return [[round(time / 1e3) for time in (turn.lost_ns, *turn.times_ns)] for turn in sample.turns]


if __name__ == "__main__":
    lines = []
    with contextlib.closing(Machine(Path.cwd(), offline=True)) as machine:
        for busy, family, threads in itertools.product((False, True), planted.FAMILIES, (1, 2)):
            with neighbour.running(busy):
                pairs = list(series(machine, family, threads))
            recorded = {"family": family, "threads": threads, "neighbour": busy, "pairs": pairs}
            lines.append(json.dumps(recorded, separators=(",", ":")))
    Path(sys.argv[1]).write_text("[\n" + ",\n".join(lines) + "\n]\n")
