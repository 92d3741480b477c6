"""Intervals and the stopping rule, without a clock."""

import json
import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from pytest_ortperf.config.providers import CPU
from pytest_ortperf.config.rules import Rules
from pytest_ortperf.domain.checks import Against
from pytest_ortperf.domain.evidence import Evidence, PairScore, Replay
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.statistics import moderated_interval, quantile, t_multiplier, trimmed_interval
from pytest_ortperf.domain.verdicts import Method, Plan
from pytest_ortperf.gate.plan import list_checks
from pytest_ortperf.judge.answers import is_settled, judge
from pytest_ortperf.judge.replay import MOST_PAIRS
from pytest_ortperf.measure.scores import Sample, score, with_error, without_drift
from pytest_ortperf.worker.messages import Turn
from tests import DATA

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)
samples = st.lists(st.floats(-1, 1).map(lambda value: round(value, 4)), min_size=2, max_size=60)
NOISE = DATA / "noise.json"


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

    error = score(side(0, 1), side(1, ratio), new_began=False).log_ratios[Metric.MEDIAN] - math.log(ratio)
    assert abs(error) <= abs(math.log(drift)) / 6 + 1e-6


def test_drift_that_hits_a_whole_round_leaves_the_sides_ratios():
    speeds = [1, 1, 2, 1, 2, 2, 1, 2, 1]
    turns = [[cost * speed for speed in speeds] for cost in (1.0, 1.1, 3.0)]
    turns[1][3] *= 2  # the slow spell began in the middle of this round
    turns[2][3] *= 2
    first, second, third = without_drift(turns)
    assert [second / first, third / first] == pytest.approx([1.1, 3.0], rel=0.01)


def replay_plan(**tolerances):
    rules = Rules(tolerance={Metric(name): limit for name, limit in tolerances.items()})
    return Plan(method=Method.REPLAY, checks=tuple(list_checks(rules, CPU)))


def recorded_sample(turns, slowdown, single_threaded):
    """Each turn is the microseconds that other processes took from it, and then those of its calls."""
    made = [
        Turn([int(us * 1e3 * slowdown) for us in times], lost_ns=int(lost * 1e3 * slowdown)) for lost, *times in turns
    ]
    return Sample(made, {}, single_threaded=single_threaded)


def scored(series, slowdown):
    """The recorded calls go through the real scoring, with the new side's made longer."""
    return [
        (
            with_error(
                score(
                    recorded_sample(pair["old"], 1, series["threads"] == 1),
                    recorded_sample(pair["new"], slowdown, series["threads"] == 1),
                    pair["new_began"],
                ),
                rounds=len(pair["new"]),
            ),
            pair["seconds"],
        )
        for pair in series["pairs"]
    ]


def replayed(pairs, start):
    """The judgement at which the rule stops, from the pair at `start` on."""
    plan, replay = replay_plan(), Replay()
    evidence = Evidence(replays={Against.OLD_SIDE: replay})
    for index in range(MOST_PAIRS):
        pair, seconds = pairs[(start + index) % len(pairs)]
        replay.pairs.append(pair)
        replay.elapsed_s += seconds
        if is_settled(plan, evidence, Against.OLD_SIDE):
            return judge(plan, evidence)
    raise AssertionError("the rule never stopped")


def judgements(slowdown, starts):
    """On real pairs of the same cost, from benchmarks/record_noise.py."""
    generator, found = random.Random(0), []
    for series in json.loads(NOISE.read_text()):
        pairs = scored(series, slowdown)
        found += [replayed(pairs, start) for start in generator.sample(range(len(pairs)), starts)]
    assert len(found) == 16 * starts
    return found


def test_error_rates_on_recorded_noise():
    same, slower = judgements(1.0, starts=25), judgements(1.1, starts=25)

    def share(found, verdict):
        return sum(judgement.verdict == verdict for judgement in found) / len(found)

    assert share(same, "regressed") <= 0.01
    assert share(slower, "regressed") >= 0.95
    assert share(same + slower, "inconclusive") <= 0.03
    assert share(judgements(1.025, starts=8), "regressed") <= 0.03
    intervals = [judgement.ratios[Against.OLD_SIDE][Metric.MEDIAN] for judgement in same]
    assert sum(ratio.low <= 1 <= ratio.high for ratio in intervals) / len(intervals) >= 0.95


def test_a_moderated_interval_with_no_prior_is_students():
    values = [0.01, 0.04, -0.02]
    expected = stats.ttest_1samp(values, 0).confidence_interval(0.97)
    assert moderated_interval(values, [7.0] * 3, 0.97, 0)[1:] == pytest.approx(list(expected), rel=1e-5)


@seeded
@given(st.floats(-3, 3), st.floats(1e-4, 1))
def test_one_value_has_a_moderated_interval_whatever_the_rounding(value, variance):
    interval = moderated_interval([value], [variance], 0.97, 6)
    assert interval.half_width == pytest.approx(t_multiplier(0.97, 6) * math.sqrt(variance))


def judged_with(draw):
    """The verdict, and the pairs that it took. `draw` gives a pair's score."""
    plan, replay = replay_plan(), Replay()
    evidence = Evidence(replays={Against.OLD_SIDE: replay})
    while not is_settled(plan, evidence, Against.OLD_SIDE):
        replay.pairs.append(draw())
        replay.elapsed_s += 1.5
    return judge(plan, evidence).verdict, len(replay.pairs)


def judged_with_known_errors(draw):
    """`draw` gives a pair's log ratio."""
    return judged_with(lambda: PairScore(dict.fromkeys((Metric.MEDIAN, Metric.MEAN), draw()), 0.04, error=0.01))


@pytest.mark.parametrize(
    ("ratios", "expected"),
    [([1, 1], ("ok", 2)), ([1.2] * 3, ("regressed", 3)), ([7, 7], ("regressed", 2)), ([0.5, 0.5], ("improved", 2))],
)
def test_pairs_with_known_errors_decide_early(ratios, expected):
    assert judged_with_known_errors(map(math.log, ratios).__next__) == expected


def test_three_pairs_that_are_only_just_over_the_limit_do_not_end_a_replay():
    ratios = iter([1.08] * 3 + [1.02] * 97)
    assert judged_with_known_errors(lambda: math.log(next(ratios)))[0] == "ok"


@pytest.mark.parametrize(("deviation", "unlucky_share"), [(0.018, 0), (0.05, 0), (0.018, 0.1)])
def test_processes_that_differ_more_than_expected_raise_no_false_alarm(deviation, unlucky_share):
    """An unlucky process is 30% slower."""
    generator = random.Random(0)

    def draw():
        old, new = (math.log(1.3) * (generator.random() < unlucky_share) for _ in range(2))
        return generator.gauss(new - old, deviation)

    verdicts = [judged_with_known_errors(draw)[0] for _ in range(400)]
    assert verdicts.count("regressed") <= 4


def test_throughput_regresses_downwards():
    def verdict(ratio):
        pairs = [PairScore({Metric.MEDIAN: 0.0, Metric.MEAN: 0.0, Metric.THROUGHPUT: math.log(ratio)})] * 5
        return judge(replay_plan(throughput=0.1), Evidence(replays={Against.OLD_SIDE: Replay(pairs)})).verdict

    assert [verdict(ratio) for ratio in (0.8, 0.95, 1.5)] == ["regressed", "ok", "ok"]
