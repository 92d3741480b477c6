"""Intervals and the stopping rule, without a clock."""

import json
import math
import random
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from pytest_ortperf.domain.intervals import t_multiplier, trimmed_interval
from pytest_ortperf.gate import rule
from pytest_ortperf.measure.alone import Needs, quantile
from pytest_ortperf.measure.scores import Sample, score, without_drift
from pytest_ortperf.measure.sides import Turn

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)
samples = st.lists(st.floats(-1, 1).map(lambda value: round(value, 4)), min_size=2, max_size=60)
NOISE = Path(__file__).with_name("data") / "noise.json"
GATED = {"median": 0.05, "mean": 0.05}


@pytest.mark.parametrize("confidence", [0.9, 0.99, 0.999])
def test_t_agrees_with_scipy(confidence):
    for freedom in (*range(1, 12), 50, 99):
        assert t_multiplier(confidence, freedom) == pytest.approx(stats.t.ppf((1 + confidence) / 2, freedom), rel=1e-6)


@pytest.mark.parametrize("count", [2, 5, 20, 40])
def test_the_interval_agrees_with_scipy(count):
    values = stats.t.rvs(3, size=count, random_state=count)
    share = int(count * 0.15) / count
    if share:
        expected = stats.mstats.trimmed_mean_ci(values, (share, share), alpha=0.01)
    else:
        expected = stats.ttest_1samp(values, 0).confidence_interval(0.99)
    assert trimmed_interval(list(values), 0.99)[1:] == pytest.approx(list(expected), rel=1e-5)


@seeded
@given(samples, st.floats(0, 1))
def test_quantiles_agree_with_scipy(values, share):
    assert quantile(sorted(values), share) == pytest.approx(stats.scoreatpercentile(values, share * 100), abs=1e-9)


@seeded
@given(samples, st.floats(-1, 1), st.randoms())
def test_the_interval_moves_and_mirrors_with_its_values(values, shift, generator):
    weights = [generator.uniform(0.01, 1) for _ in values]
    plain = trimmed_interval(values, 0.99, 0.007, weights)
    assert plain.low < plain.estimate < plain.high and min(values) - 1e-9 <= plain.estimate <= max(values) + 1e-9
    moved = trimmed_interval([value + shift for value in values], 0.99, 0.007, weights)
    assert list(moved) == pytest.approx([bound + shift for bound in plain], abs=1e-6)
    mirrored = trimmed_interval([-value for value in values], 0.99, 0.007, weights)
    assert [mirrored.low, mirrored.high] == pytest.approx([-plain.high, -plain.low], abs=1e-6)


@seeded
@given(st.floats(0.5, 2), st.floats(0.95, 1.05))
def test_a_pairs_score_is_blind_to_steady_drift(ratio, drift):
    def side(start, cost):
        return Sample([Turn([int(1e9 * cost * drift ** (start + 2 * index))] * 4) for index in range(6)], {})

    error = score(side(0, 1), side(1, ratio), Needs())["median"] - math.log(ratio)
    assert abs(error) <= abs(math.log(drift)) / 6 + 1e-6


def test_drift_that_hits_a_whole_round_leaves_the_sides_ratios():
    speeds = [1, 1, 2, 1, 2, 2, 1, 2, 1]
    turns = [[cost * speed for speed in speeds] for cost in (1.0, 1.1, 3.0)]
    turns[1][3] *= 2  # the slow spell began in the middle of this round
    turns[2][3] *= 2
    first, second, third = without_drift(turns)
    assert [second / first, third / first] == pytest.approx([1.1, 3.0], rel=0.01)


def replayed(pairs, start, slowdown, tolerances=GATED):
    """The rule's last decision on recorded pairs, from `start` on, with a slowdown added."""
    seen, seconds = [], 0.0
    for index in range(rule.MOST_PAIRS):
        median, mean, spread, took = pairs[(start + index) % len(pairs)]
        seen.append({"median": median + math.log(slowdown), "mean": mean + math.log(slowdown), "spread": spread})
        seconds += took
        if (decision := rule.decide(seen, tolerances, seconds, None)).finished:
            return decision
    raise AssertionError("the rule never stopped")


@pytest.fixture(scope="module")
def trials():
    """Real scores of same-cost pairs, from benchmarks/record_noise.py."""
    generator = random.Random(0)
    series = json.loads(NOISE.read_text()).values()
    return [(pairs, generator.randrange(len(pairs))) for pairs in series for _ in range(25)]


def test_error_rates_on_recorded_noise(trials):
    same, slower = ([replayed(*trial, slowdown) for trial in trials] for slowdown in (1.0, 1.1))

    def share(decisions, verdict):
        return sum(decision.verdict == verdict for decision in decisions) / len(decisions)

    assert share(same, "regressed") <= 0.01
    assert share(slower, "regressed") >= 0.95
    assert share(same + slower, "inconclusive") <= 0.03
    assert share([replayed(*trial, 1.025) for trial in trials[::3]], "regressed") <= 0.03
    intervals = [decision.comparisons["median"] for decision in same]
    assert sum(item.low <= 1 <= item.high for item in intervals) / len(intervals) >= 0.95


def test_throughput_regresses_downwards():
    def verdict(ratio):
        pairs = [{"median": 0.0, "throughput": math.log(ratio)}] * 5
        return rule.decide(pairs, {"median": 0.05, "throughput": 0.1}, 1, None).verdict

    assert [verdict(ratio) for ratio in (0.8, 0.95, 1.5)] == ["regressed", "ok", "ok"]
