"""The rule and the end of a replay, without a clock."""

import itertools
import math
import random

import pytest

from pytest_ortperf.config.providers import CPU
from pytest_ortperf.config.rules import Rules
from pytest_ortperf.domain.checks import Against, State
from pytest_ortperf.domain.evidence import Evidence, Quantity, Replay
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.notes import Note
from pytest_ortperf.domain.statistics import Score
from pytest_ortperf.domain.verdicts import Method, Plan
from pytest_ortperf.gate.plan import list_checks
from pytest_ortperf.judge import rule, screening
from pytest_ortperf.judge.answers import judge
from pytest_ortperf.judge.replay import next_pair

LIMIT = math.log(1.05)


def replayed(ratios, deviation=0.015, pairs_in_time=100, cases=1, metric=None, **others):
    """The verdict, and the pairs that it took. The ratios are of one metric, or of both the median and the mean."""
    judgement, replay = judged(ratios, deviation, pairs_in_time, cases, metric, **others)
    return judgement.verdict, replay.pairs


def judged(ratios, deviation, pairs_in_time=100, cases=1, metric=None, pair_s=0, is_strict=False, **seen):
    rules = Rules(tolerance={metric: 0.05} if metric and metric != "stalls" else {})
    metric = Metric.MEAN if metric == "stalls" else metric
    plan = Plan(method=Method.REPLAY, checks=tuple(list_checks(rules, CPU)), cases_in_run=cases, is_strict=is_strict)
    replay, ratios = Replay(**seen), itertools.chain(ratios, itertools.repeat(ratios[-1]))
    while next_pair(plan, replay, Against.OLD_SIDE) is not None:
        log = math.log(next(ratios))
        for check in plan.checks:
            score = Score(log if metric in (None, check.metric) else 0, deviation)
            replay.scores.setdefault(Quantity(check.metric), []).append(score)
        replay.pairs += 1
        replay.seconds += pair_s
        replay.pairs_left, replay.pairs_in_its_time = pairs_in_time - replay.pairs, pairs_in_time
    return judge(plan, Evidence(replays={Against.OLD_SIDE: replay})), replay


def decided(draw, checks=1):
    scores = []
    while (decision := rule.decide(scores, LIMIT, checks)).pairs_to_go:
        scores += [Score(draw(), 0.015) for _ in range(decision.pairs_to_go)]
    return decision.state


def test_the_looks_spend_each_chance_exactly_once():
    assert sum(look.passing for look in rule.LOOKS) == pytest.approx(1)
    assert sum(look.failing for look in rule.LOOKS) == pytest.approx(1)


@pytest.mark.parametrize(
    ("ratio", "expected"), [(1, ("ok", 2)), (1.2, ("regressed", 3)), (7, ("regressed", 3)), (0.5, ("improved", 2))]
)
def test_clear_cases_end_early(ratio, expected):
    assert replayed([ratio]) == expected


def test_the_pairs_that_raised_a_suspicion_have_no_part_in_confirming_it():
    assert replayed([9, 1]) == ("ok", 3)
    decision = rule.decide([Score(value, 0.015) for value in (0.04, 0.9, 0.3, 0.3)], LIMIT)
    assert (decision.state, [one.value for one in decision.scores]) == (State.FAILED, [0.3, 0.3])


def test_a_larger_run_needs_more_to_fail_a_case_and_no_more_to_pass_one():
    assert replayed([1.12], cases=1)[1] < replayed([1.12], cases=1000)[1]
    assert replayed([1.12], cases=1000)[0] == "regressed" and replayed([1], cases=1000) == ("ok", 2)


@pytest.mark.parametrize("metric", [Metric.MEAN, Metric.P99, Metric.LOAD, Metric.MEMORY])
def test_no_metric_passes_on_its_estimate_alone(metric):
    assert replayed([1.045], deviation=0.05, pairs_in_time=10, metric=metric)[0] == "inconclusive"


def test_throughput_regresses_downwards():
    verdicts = [replayed([ratio], metric=Metric.THROUGHPUT)[0] for ratio in (0.8, 0.99, 1.5)]
    assert verdicts == ["regressed", "ok", "ok"]


def test_time_ends_a_close_case_and_not_one_that_points_at_a_slowdown():
    assert replayed([1.05], pairs_in_time=0) == ("inconclusive", 2)
    assert replayed([1.05], pairs_in_time=12)[1] <= 12
    assert replayed([1.1], pairs_in_time=0)[0] == "regressed"
    assert replayed([2], deviation=0.4, pairs_in_time=0, cases=100)[0] == "regressed"
    assert replayed([1.1, 1.1, 2], deviation=0.4, pairs_in_time=0)[0] == "regressed"


def test_a_harmless_case_in_hopeless_noise_ends_soon_after_its_time():
    verdict, pairs = replayed([0.05, 20] * 50, deviation=2, pairs_in_time=0)
    assert verdict == "inconclusive" and pairs <= 7


@pytest.mark.parametrize("deviation", [0.015, 0.02])
def test_a_change_at_the_limit_is_misjudged_within_the_stated_levels(deviation):
    generator = random.Random(0)
    states = [decided(lambda: generator.gauss(LIMIT, deviation)) for _ in range(300)]
    assert states.count(State.FAILED) <= 15 and states.count(State.PASSED) <= 30


@pytest.mark.parametrize(("deviation", "unlucky_share"), [(0.015, 0), (0.05, 0), (0.015, 0.1)])
def test_processes_that_differ_more_than_expected_raise_no_false_alarm(deviation, unlucky_share):
    """An unlucky process is 30% slower."""
    generator = random.Random(0)

    def draw():
        old, new = (math.log(1.3) * (generator.random() < unlucky_share) for _ in range(2))
        return generator.gauss(new - old, deviation)

    assert [decided(draw, checks=200) for _ in range(1000)].count(State.FAILED) == 0


MORE_WORK = Note("A call now does more work.")


def test_a_check_near_its_limit_stops_once_it_has_had_its_time():
    judgement, replay = judged([1.025], 0.02, pair_s=3)
    assert (judgement.verdict, judgement.answers[0].reason.code, replay.pairs) == ("inconclusive", "near_the_limit", 2)
    assert 1.05 < judgement.answers[0].found.high < 1.08
    assert replayed([1.025], 0.02, pair_s=1)[0] == "ok"
    assert replayed([1.025], 0.02, pair_s=3, is_strict=True)[0] == "ok"
    assert replayed([1.025], 0.02, pair_s=3, more_work=MORE_WORK)[0] == "ok"


def test_noise_that_no_time_could_overcome_ends_a_check_that_looks_no_slower():
    assert replayed([1], 0.06, pairs_in_time=8) == ("inconclusive", 2)
    assert replayed([1], 0.06, pairs_in_time=30)[0] == "ok"
    assert replayed([1.25], 0.06, pairs_in_time=8)[0] == "regressed"


def test_a_suspect_does_not_stop_early_and_gets_more_time_while_it_is_well_over_its_limit():
    assert replayed([1.2, 1.025], 0.02, pair_s=3)[0] == "ok"
    assert replayed([1.08], 0.04, pairs_in_time=5)[0] == "regressed"
    assert replayed([1.8, 1], 0.1, pairs_in_time=4)[1] <= 4
    verdict, pairs = replayed([1.08], 0.2, pairs_in_time=5)
    assert verdict == "inconclusive" and 5 < pairs <= 15


def test_more_work_is_said_and_gets_more_time():
    assert replayed([1.055], 0.04, pairs_in_time=5)[1] <= 5
    assert 5 < replayed([1.055], 0.04, pairs_in_time=5, more_work=MORE_WORK)[1] <= 15
    assert MORE_WORK in judged([1], 0.015, more_work=MORE_WORK)[0].notes


def test_every_interval_agrees_with_its_answer():
    generator, seen = random.Random(0), set()
    for _ in range(300):
        truth, deviation = generator.uniform(0, 0.1), generator.uniform(0.01, 0.05)
        ratios = [math.exp(generator.gauss(truth, deviation)) for _ in range(150)]
        answer = judged(ratios, deviation, generator.randrange(12), pair_s=generator.random())[0].answers[0]
        seen.add(answer.state)
        assert (answer.found.high < 1.05) <= (answer.state is State.PASSED) <= (answer.found.high <= 1.05)
        assert (answer.state is State.FAILED) <= (answer.found.low >= 1.05)
    assert seen == {State.PASSED, State.FAILED, State.UNDECIDED}


@pytest.mark.parametrize(
    ("ratio", "how", "expected"),
    [
        (1.108, {}, ("ok", 2)),
        (1.19, {}, ("ok", 2)),
        (1.19, {"is_strict": True, "pairs_in_time": 4}, ("inconclusive", 4)),
        (1.5, {}, ("regressed", 3)),
    ],
)
def test_the_mean_fails_on_stalls_and_holds_no_case_open(ratio, how, expected):
    assert replayed([ratio], metric="stalls", **how) == expected


@pytest.mark.parametrize(
    ("at_the_rate", "of_bursts", "verdict"),
    [(1.02, 1.0, "ok"), (1.02, 1.1, "inconclusive"), (1.1, 1.0, "inconclusive"), (3, 1.0, "regressed")],
)
def test_bursts_pass_a_rate_that_looks_no_worse_and_fail_none(at_the_rate, of_bursts, verdict):
    judgement, _ = judged([at_the_rate], 0.15, pairs_in_time=4, from_bursts=[Score(math.log(of_bursts), 0.015)] * 3)
    assert judgement.verdict == verdict
    assert any("from its capacity" in note.text for note in judgement.notes) or verdict != "ok"


def test_what_the_order_of_loading_does_is_no_noise():
    assert replayed([1.14, 1 / 1.14] * 20, deviation=0.02)[0] == "ok"
    assert replayed([1.14 * 1.1, 1.1 / 1.14] * 20, deviation=0.02)[0] == "regressed"


def test_one_unlucky_process_does_not_keep_a_check_open():
    verdict, pairs = replayed([1.1, 1.1, 0.5, 1.1], pairs_in_time=20)
    assert verdict == "regressed" and pairs <= 15


def test_shared_processes_do_not_pass_what_is_slower_in_one_order():
    scores = [Score(value, 0.015) for value in (-0.04, 0.08) * 5]
    assert rule.decide(scores, LIMIT).state is State.PASSED
    assert screening.decide_after_shared_pairs(scores, [], LIMIT).state is State.UNDECIDED
