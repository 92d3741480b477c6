"""Planting slowdowns, to see how small a one this machine can catch."""

from collections.abc import Iterator

import numpy as np

from pytest_ortperf.config.rules import Rules
from pytest_ortperf.environments.builds import Runtime
from pytest_ortperf.environments.lab import Lab
from pytest_ortperf.gate.findings import Finding
from pytest_ortperf.gate.replay import replay
from pytest_ortperf.measure.subjects import Subject
from pytest_ortperf.worker import graphs, values

_LAYERS = 100
_WIDTH = 128
_PERCENTS = (0, 50, 20, 10, 5, 2)
_SECONDS_EACH = 5.0


def planted_slowdowns(lab: Lab, runtime: Runtime) -> Iterator[tuple[int, Finding]]:
    """A control, then ever smaller slowdowns until one is missed. Each is gated at half its size."""
    ones = np.ones((_WIDTH, _WIDTH), np.float32)
    values.save(str(lab.scratch / "feeds"), [{"x": ones, "w": ones / _WIDTH}])

    def subject(layers: int) -> Subject:
        path = lab.scratch / f"chain-{layers}.onnx"
        path.write_bytes(graphs.matmul_chain(_WIDTH, _WIDTH, layers))
        return Subject(runtime=runtime, model=path, feeds=lab.scratch / "feeds")

    for percent in _PERCENTS:
        rules = Rules(tolerance={"median": percent / 200} if percent else {}, max_time=_SECONDS_EACH)
        finding = replay(lab, subject(_LAYERS), subject(_LAYERS + percent), rules, {})
        yield percent, finding
        if percent and finding.verdict != "regressed":
            return
