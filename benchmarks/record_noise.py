"""Records the scores of same-cost pairs, so that the tests can check error rates without a clock.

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

from pytest_ortperf.environments.lab import Lab
from pytest_ortperf.measure.alone import Needs
from pytest_ortperf.measure.pairs import Pairs
from pytest_ortperf.measure.subjects import Subject
from pytest_ortperf.worker import values

PAIRS = 60


def series(lab, family, threads):
    def subject(seed):
        model = planted.build(family, planted.BASE, seed)
        shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]
        (lab.scratch / f"{seed}.onnx").write_bytes(model.SerializeToString())
        values.save(str(lab.scratch / "feeds"), [{"x": np.random.default_rng(0).random(shape, np.float32)}])
        return Subject(
            runtime=lab.builds.get(), model=lab.scratch / f"{seed}.onnx", feeds=lab.scratch / "feeds", threads=threads
        )

    pairs = Pairs(lab, subject(0), subject(1), Needs(), {})
    for _ in range(PAIRS):
        began = lab.now()
        with pairs.open() as pair:
            scores = [round(pair.scores[name], 4) for name in ("median", "mean", "spread")]
        yield [*scores, round(lab.now() - began, 2)]


if __name__ == "__main__":
    lines = []
    with contextlib.closing(Lab(Path.cwd(), offline=True)) as lab:
        for busy, family, threads in itertools.product((False, True), planted.FAMILIES, (1, 2)):
            with neighbour.running(busy):
                name = f"{family}, {threads} threads, {'neighbour' if busy else 'idle'}"
                lines.append(f'"{name}": {json.dumps(list(series(lab, family, threads)), separators=(",", ":"))}')
    Path(sys.argv[1]).write_text("{\n" + ",\n".join(lines) + "\n}\n")
