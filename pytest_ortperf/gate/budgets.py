"""Absolute limits. They need no baseline."""

from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.domain.metrics import METRICS
from pytest_ortperf.gate.rounds import Rounds, best_of

_RUNS = 5
_PAUSE_S = 0.4
_BEYOND_NOISE = 3.0


def overruns(rounds: Rounds, model_bytes: int) -> list[str]:
    """A sentence for each budget that every one of several fresh processes went over."""
    budgets = {name: limit for name, limit in rounds.rules.budget.items() if name != "outputs"}
    while True:
        over = {}
        for name, limit in budgets.items():
            value = model_bytes if name == "size" else best_of(rounds.runs, name)
            if value is None:
                raise OrtperfError(f"{name} can't be measured on this system. Remove its budget.")
            if (excess := limit / value if METRICS[name].more_is_better else value / limit) > 1:
                over[name] = (value, excess)
        plain = "size" in over or (len(rounds.runs) > 1 and any(excess > _BEYOND_NOISE for _, excess in over.values()))
        if not over or plain or len(rounds.runs) >= _RUNS:
            return [
                f"{name} is {METRICS[name].show(value)}, and its budget is {METRICS[name].show(budgets[name])}."
                for name, (value, _) in over.items()
            ]
        if len(rounds.runs) > 1:
            rounds.lab.sleep(_PAUSE_S)
        rounds.add()
