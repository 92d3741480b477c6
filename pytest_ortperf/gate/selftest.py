"""Planting slowdowns, to see how small a one this machine can catch."""

from collections.abc import Iterator

import numpy as np

from pytest_ortperf.config.providers import CPU
from pytest_ortperf.config.rules import Rules
from pytest_ortperf.domain.checks import Against
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.verdicts import Judgement, Method, Plan, Verdict
from pytest_ortperf.environments.builds import Runtime
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.gate.gather import Gathering
from pytest_ortperf.gate.limits import list_checks
from pytest_ortperf.judge.answers import judge
from pytest_ortperf.measure.alone import Needs
from pytest_ortperf.targets.model.subject import ModelSubject
from pytest_ortperf.worker import graphs, values

# With a hundred equal layers, each further one costs one percent.
_LAYERS = 100
_WIDTH = 128
_PERCENTS = (0, 50, 20, 10, 5, 2)
_SECONDS_EACH = 5.0


def planted_slowdowns(machine: Machine, runtime: Runtime) -> Iterator[tuple[int, Judgement]]:
    """A control, then ever smaller slowdowns until one is missed. Each is gated at half its size."""
    ones = np.ones((_WIDTH, _WIDTH), np.float32)
    values.save(str(machine.scratch / "feeds"), [{"x": ones, "w": ones / _WIDTH}])

    def subject(layers: int) -> ModelSubject:
        path = machine.scratch / f"chain-{layers}.onnx"
        path.write_bytes(graphs.matmul_chain(_WIDTH, _WIDTH, layers))
        return ModelSubject(runtime=runtime, model=path, feeds=machine.scratch / "feeds")

    for percent in _PERCENTS:
        rules = Rules(tolerance={Metric.MEDIAN: percent / 200} if percent else {})
        plan = Plan(method=Method.REPLAY, checks=tuple(list_checks(rules, CPU)), max_time_s=_SECONDS_EACH)
        gathering = Gathering(machine, plan, subject(_LAYERS + percent), Needs(), machine.scratch)
        judgement = judge(plan, gathering.gather({Against.OLD_SIDE: subject(_LAYERS)}))
        yield percent, judgement
        if percent and judgement.verdict is not Verdict.REGRESSED:
            return
