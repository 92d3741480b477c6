import math
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_ortperf.domain.evidence import Quantity
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.measure.scores import Sample, samples_of, scores_of, typical_call, without_drift
from pytest_ortperf.measure.sides import Side
from pytest_ortperf.measure.subjects import Steadiness
from pytest_ortperf.worker.messages import Turn
from tests.domain.test_statistics import seeded


@seeded
@given(st.floats(0.5, 2), st.floats(0.95, 1.05))
def test_a_pairs_score_is_blind_to_steady_drift(ratio, drift):
    def side(start, cost):
        return Sample([[int(1e9 * cost * drift ** (start + 2 * index))] * 4 for index in range(6)], {})

    error = typical_call(side(0, 1), side(1, ratio), new_began=False).value - math.log(ratio)
    assert abs(error) <= abs(math.log(drift)) / 6 + 1e-6


def test_drift_that_hits_a_whole_round_leaves_the_sides_ratios():
    speeds = [1, 1, 2, 1, 2, 2, 1, 2, 1]
    turns = [[cost * speed for speed in speeds] for cost in (1.0, 1.1, 3.0)]
    turns[1][3] *= 2  # the slow spell began in the middle of this round
    turns[2][3] *= 2
    first, second, third = without_drift(turns)
    assert [second / first, third / first] == pytest.approx([1.1, 3.0], rel=0.01)


def test_stalls_of_the_old_side_that_agree_exactly_do_not_hide_a_slower_typical_call():
    old = Sample([[90 + 9 * (index % 3)] * 20 + [4000] * 10 for index in range(10)], {}, waited=0.7, has_threads=True)
    new = Sample([[490] * 6] * 10, {}, waited=0.7, has_threads=True)
    assert math.exp(typical_call(old, new, new_began=False).value) == pytest.approx(5, rel=0.1)


def side_with(threads):
    side = Side.__new__(Side)
    side.subject = SimpleNamespace(cores=2, provider=SimpleNamespace(is_accelerator=False))
    side.cores, side.threads, side.feed_count = [0, 1], threads, 1
    return side


@pytest.mark.parametrize(("threads", "ratio"), [(1, 1), (2, 1), (16, 25), (None, 25)])
def test_waits_that_a_sides_own_threads_may_have_caused_stay_in_its_times(threads, ratio):
    turns = [[Turn([28], waits_ns=[0])] * 8, [Turn([700], waits_ns=[672])] * 8]
    old, new = samples_of([side_with(1), side_with(threads)], turns, {})
    assert math.exp(typical_call(old, new, new_began=False).value) == pytest.approx(ratio)


def test_turns_that_agree_only_by_the_schedulers_ticks_count_for_little():
    def deviation(waited):
        old, new = (Sample([[time] * 2] * 10, {}, waited=waited, has_threads=True) for time in (4000, 5000))
        return typical_call(old, new, new_began=False).deviation

    assert deviation(0.1) < 0.01 and deviation(0.6) > 0.15


@pytest.mark.parametrize(("stalls", "ratio"), [(1, 1), (5, 1.8)])
def test_one_stall_in_a_process_can_be_left_out_of_its_mean(stalls, ratio):
    old, new = Sample([[10] * 200], {}), Sample([[10] * (200 - stalls) + [410] * stalls], {})
    score = scores_of(old, new, False, Steadiness.CODE, (), without_one_stall=True)[Quantity(Metric.MEAN)]
    assert math.exp(score.value) == pytest.approx(ratio)


def test_a_side_that_the_crowd_stalls_most_of_the_time_is_scored_by_its_undisturbed_calls():
    stalled, free = Turn([16_000] * 4, waits_ns=[12_000] * 4), Turn([80] * 4, waits_ns=[0] * 4)
    single = Turn([400, 400, 400, 8400], waits_ns=[0, 0, 0, 8000], used_one_thread=True)
    old, new = samples_of([side_with(None)] * 2, [[stalled] * 8 + [free] * 2, [single] * 10], {})
    scores = scores_of(old, new, False, Steadiness.CODE, ())
    assert math.exp(scores[Quantity(Metric.MEDIAN)].value) == pytest.approx(5)
    assert scores[Quantity(Metric.MEAN)].deviation > 1
