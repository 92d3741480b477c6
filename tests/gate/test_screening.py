"""Screening in shared processes, without any process: ratios go in, and decisions come out.

The tolerance is 5% throughout. The rule looks at the scores after 1, 2, 3, 4, 6, 9, 14, 21, 32, 48 and 72 pairs.
"""

import itertools
import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from pytest_ortperf.domain.checks import Against, Check, State
from pytest_ortperf.domain.errors import WorkerError
from pytest_ortperf.domain.evidence import Quantity
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.statistics import Score
from pytest_ortperf.domain.verdicts import Method, Plan
from pytest_ortperf.gate.screening import Screening, screen
from pytest_ortperf.judge.replay import answer_replayed
from pytest_ortperf.judge.screening import decide_after_shared_pairs, has_lost_its_second_chance
from pytest_ortperf.measure.alone import Needs

TOLERANCE = 0.05
LIMIT = math.log(1 + TOLERANCE)
# What a pair of quiet processes of code is expected to be off by.
DEVIATION = 0.015
LAST_LOOK = 72
# Each order of the tests gives its own ratio. Their mean is well within the tolerance.
BY_THE_ORDER = [0.85, 1.15]


def scores(ratios):
    return [Score(math.log(ratio), DEVIATION) for ratio in ratios]


class Decided(NamedTuple):
    shared: list[float]
    own: list[float]
    state: State
    is_suspect: bool = False
    pairs_to_go: int = 0


DECISIONS = {
    "one round passes nothing": Decided([1.0], [], State.UNDECIDED, pairs_to_go=1),
    "not even a large gain": Decided([0.1], [], State.UNDECIDED, pairs_to_go=1),
    "two rounds pass no change": Decided([1.0, 1.0], [], State.PASSED),
    "two rounds pass +2%": Decided([1.02, 1.02], [], State.PASSED),
    "+4% needs more rounds, and is no suspect": Decided([1.04, 1.04], [], State.UNDECIDED, pairs_to_go=1),
    "a pass is final": Decided([1.0, 1.0, 10, 10], [10] * 4, State.PASSED),
    "one round of a second chance passes nothing": Decided([1.3, 1.0], [], State.UNDECIDED, True, pairs_to_go=1),
    "two rounds of a second chance pass a suspect": Decided([1.3, 1.0, 1.0], [], State.PASSED, True),
    "a suspect twice over waits for its own pairs": Decided([1.3, 1.3], [], State.UNDECIDED, True, pairs_to_go=1),
    "shared pairs don't help one own pair to fail": Decided([10, 10], [10], State.UNDECIDED, True, pairs_to_go=1),
    "two own pairs fail a tenfold slowdown": Decided([10, 10], [10, 10], State.FAILED, True),
    "three own pairs fail +10%": Decided([1.1, 1.1], [1.1] * 3, State.FAILED, True),
    "own pairs fail a suspect that had no second chance": Decided([10], [10, 10], State.FAILED, True),
    "own pairs pass what another test had slowed": Decided([10, 10], [1.0, 1.0], State.PASSED, True),
    "own pairs pass what shared ones left open": Decided([1.04, 1.04], [1.0, 1.0], State.PASSED),
    "own pairs fail what shared ones had hidden": Decided([1.04, 1.04], [10, 10], State.FAILED),
    "with no shared pairs, the first own pair only raises suspicion": Decided([], [10, 10], State.UNDECIDED, True, 1),
    "with no shared pairs, the next two fail it": Decided([], [10] * 3, State.FAILED, True),
    "own pairs average the two orders": Decided([], BY_THE_ORDER * 2, State.PASSED),
    "shared pairs take them for noise": Decided(BY_THE_ORDER * 2, [], State.UNDECIDED, pairs_to_go=2),
    "so does a second chance": Decided([1.3, *BY_THE_ORDER * 2], [], State.UNDECIDED, True, pairs_to_go=2),
}


@pytest.mark.parametrize("row", DECISIONS.values(), ids=DECISIONS)
def test_a_decision(row):
    decision = decide_after_shared_pairs(scores(row.shared), scores(row.own), LIMIT)
    assert (decision.state, decision.is_suspect, decision.pairs_to_go) == (row.state, row.is_suspect, row.pairs_to_go)


@pytest.mark.parametrize("ratio", [1.06, 1.5, 1000])
@pytest.mark.parametrize("rounds", [2, 3, 9, 2 * LAST_LOOK])
def test_shared_pairs_never_fail_a_check(ratio, rounds):
    assert decide_after_shared_pairs(scores([ratio] * rounds), [], LIMIT).state is State.UNDECIDED


def test_a_second_chance_is_paid_for_by_the_own_pairs():
    """Together they keep the second stage's 5% of wrong passes. Two pairs at +2% only just pass with all of that."""
    own = scores([1.02, 1.02])
    assert decide_after_shared_pairs(scores([1.3]), own, LIMIT).state is State.PASSED
    assert decide_after_shared_pairs(scores([1.3, 1.3]), own, LIMIT).state is State.UNDECIDED


def test_a_failure_needs_more_pairs_among_many_checks():
    shared = scores([1.1, 1.1])
    own = scores([1.1] * 3)
    assert decide_after_shared_pairs(shared, own, LIMIT, checks_in_run=1).state is State.FAILED
    assert decide_after_shared_pairs(shared, own, LIMIT, checks_in_run=10_000).state is State.UNDECIDED


@pytest.mark.parametrize(
    ("shared", "is_lost"),
    [
        pytest.param([], False, id="no round yet"),
        pytest.param([1.0, 1.0], False, id="passed"),
        pytest.param([1.04] * 3, False, id="no suspect"),
        pytest.param([1.3], False, id="not begun"),
        pytest.param([1.3, 1.0], False, id="under way"),
        pytest.param([1.3, 1.0, 1.0], False, id="won"),
        pytest.param([1.3, 1.3], True, id="over again at once"),
        pytest.param([1.3, 1.0, 1.3], True, id="over again later"),
        pytest.param([1.3, 1.3, *[1.0] * 10], True, id="there is no third"),
        pytest.param([1.3, *[1.049] * (LAST_LOOK - 1)], False, id="open before the last look"),
        pytest.param([1.3, *[1.049] * LAST_LOOK], True, id="open at the last look"),
    ],
)
def test_when_a_second_chance_is_lost(shared, is_lost):
    assert has_lost_its_second_chance(scores(shared), LIMIT) is is_lost


def screening_of(metric=Metric.MEDIAN, comparisons=(Against.OLD_SIDE,), time_limit_s=30):
    checks = tuple(Check(metric, against, TOLERANCE) for against in comparisons)
    plan = Plan(method=Method.REPLAY, checks=checks, time_limit_s=time_limit_s)
    return Screening(plan, Against.OLD_SIDE, old=None, new=None, needs=Needs(), wants_a_run=False)


def add_a_round(screening, ratio, seconds=1):
    (check,) = screening.plan.checks_against(Against.OLD_SIDE)
    screening.replay.pairs += 1
    screening.replay.scores[Quantity(check.metric)] = scores([ratio])
    screening.count_a_round(seconds)


class Screened(NamedTuple):
    ratios: list[float]
    """Of each round that it takes part in. It must leave after the last one."""
    state: State
    """An undecided one goes on in processes of its own, if it has the time."""
    metric: Metric = Metric.MEDIAN
    time_limit_s: float = 30
    """A round takes a second."""


ROUNDS = {
    "no change passes in two rounds": Screened([1.0, 1.0], State.PASSED),
    "so does a gain": Screened([0.5, 0.5], State.PASSED),
    "+2.5% takes a third": Screened([1.025] * 3, State.PASSED),
    "a clear slowdown leaves after one": Screened([1.3], State.UNDECIDED),
    "a slight suspect wins its second chance": Screened([1.06, 1.0, 1.0], State.PASSED),
    "a slight suspect loses it": Screened([1.06, 1.06], State.UNDECIDED),
    "one stall in the mean gets a second chance": Screened([3, 1.0, 1.0], State.PASSED, Metric.MEAN),
    "a second stall leaves": Screened([3, 3], State.UNDECIDED, Metric.MEAN),
    "more throughput passes": Screened([1.3, 1.3], State.PASSED, Metric.THROUGHPUT),
    "less throughput leaves": Screened([0.7], State.UNDECIDED, Metric.THROUGHPUT),
    "two rounds run even with no time": Screened([1.0, 1.0], State.PASSED, time_limit_s=0.01),
    "a third doesn't": Screened([1.025, 1.025], State.UNDECIDED, time_limit_s=2.5),
    "nor the end of a second chance": Screened([1.06, 1.0], State.UNDECIDED, time_limit_s=2.5),
}


@pytest.mark.parametrize("row", ROUNDS.values(), ids=ROUNDS)
def test_the_rounds_that_a_test_takes_part_in(row):
    screening = screening_of(row.metric, time_limit_s=row.time_limit_s)
    for ratio in row.ratios:
        assert screening.focus is not None
        add_a_round(screening, ratio)
    assert screening.focus is None
    assert answer_replayed(screening.plan.checks[0], screening.plan, screening.replay).state is row.state


def test_the_scores_of_rounds_are_kept_apart_from_those_of_own_pairs():
    screening = screening_of()
    add_a_round(screening, 1.06)
    add_a_round(screening, 1.0)
    assert screening.replay.shared_scores == {Quantity(Metric.MEDIAN): scores([1.06, 1.0])}
    assert screening.replay.scores == {}
    assert screening.focus.suspects == {Metric.MEDIAN}


@pytest.mark.parametrize(
    ("comparisons", "pairs_left"), [([Against.OLD_SIDE], 8), ([Against.OLD_SIDE, Against.SAME_WORK], 3)]
)
def test_two_comparisons_share_the_time_of_their_case(comparisons, pairs_left):
    screening = screening_of(comparisons=comparisons, time_limit_s=30)
    add_a_round(screening, 1.0, seconds=4)
    add_a_round(screening, 1.0, seconds=2)
    assert (screening.replay.seconds, screening.replay.pairs_left) == (6, pairs_left)


@dataclass
class FakeSubject:
    """What screening asks of a test's side."""

    test: SimpleNamespace
    kind_of_process: str
    shared: object = None


class FakeRounds:
    """Screens tests whose two versions are equally fast. It stands in for the pairs of processes."""

    def __init__(self, monkeypatch):
        self.order = []
        """The name of each test, as it takes its turns."""
        self.call_ms = lambda name, round_number: 1
        monkeypatch.setattr("pytest_ortperf.gate.screening.Pairs", self._pairs)

    def screen(self, **kinds_of_process):
        """Given by the tests' names. Returns the number of shared pairs that count for each."""
        screenings = {}
        for name, kind in kinds_of_process.items():
            screening = screenings[name] = screening_of()
            screening.old = screening.new = FakeSubject(SimpleNamespace(name=name, file="test_it.py"), kind)
        machine = SimpleNamespace(now=itertools.count().__next__, progress=lambda text: None)
        screen(machine, list(screenings.values()))
        return {name: screening.replay.pairs if screening.replay else 0 for name, screening in screenings.items()}

    def _pairs(self, machine, old, new, needs, opened, **others):
        def replay(so_far, focus, after_each):
            self.order.append(old.test.name)
            call_ns = self.call_ms(old.test.name, opened) * 1e6
            so_far.pairs += 1
            so_far.scores[Quantity(Metric.MEDIAN)] = scores([1.0])
            after_each(SimpleNamespace(old=SimpleNamespace(warm_times_ns=lambda: [call_ns])))

        return SimpleNamespace(replay=replay, start_s=0.5, run_alone=None)


@pytest.fixture
def rounds(monkeypatch):
    return FakeRounds(monkeypatch)


def test_the_second_round_takes_the_tests_in_the_reverse_order(rounds):
    assert rounds.screen(a="usual", b="usual", c="usual") == {"a": 2, "b": 2, "c": 2}
    assert rounds.order == ["a", "b", "c", "c", "b", "a"]


def test_a_test_with_nobody_to_share_with_is_not_screened(rounds):
    assert rounds.screen(a="usual", b="another Python", c="usual") == {"a": 2, "b": 0, "c": 2}
    assert "b" not in rounds.order


@pytest.mark.parametrize(("ms_of_each_round", "pairs"), [([1, 2], 2), ([2, 1], 2), ([1, 3], 0), ([3, 1], 0)])
def test_a_time_that_depends_on_the_order_does_not_count(rounds, ms_of_each_round, pairs):
    """Up to twofold, it may be the machine's drift."""
    rounds.call_ms = lambda name, round_number: ms_of_each_round[round_number] if name == "b" else 1
    assert rounds.screen(a="usual", b="usual") == {"a": 2, "b": pairs}


def test_a_test_that_fails_in_a_shared_process_leaves_the_others_their_rounds(rounds):
    def call_ms(name, round_number):
        if (name, round_number) == ("b", 1):
            raise WorkerError("the port is taken")
        return 1

    rounds.call_ms = call_ms
    assert rounds.screen(a="usual", b="usual", c="usual") == {"a": 2, "b": 0, "c": 2}
