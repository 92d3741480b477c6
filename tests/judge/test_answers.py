"""`judge` and `decide` as pure functions, over every metric, method, kind of limit and policy."""

import itertools
import math
from typing import NamedTuple

import pytest
from msgspec.structs import replace

from pytest_ortperf.config.providers import CPU, CUDA
from pytest_ortperf.config.rules import Rules
from pytest_ortperf.domain import checks, errors
from pytest_ortperf.domain.changes import OptionChanged
from pytest_ortperf.domain.checks import Against, OutputDifference, State
from pytest_ortperf.domain.documents import from_json, to_json
from pytest_ortperf.domain.evidence import (
    BothLoaded,
    Evidence,
    Quantity,
    ReferenceReading,
    Replay,
    Run,
    Traffic,
    summarise,
)
from pytest_ortperf.domain.metrics import GATEABLE, OF_OUTPUTS, TAILS, Metric
from pytest_ortperf.domain.records import MachineClass, MachineEntry, ReferenceTimes, RuntimeRecord
from pytest_ortperf.domain.results import Reading
from pytest_ortperf.domain.statistics import Score
from pytest_ortperf.domain.verdicts import Method, Plan, Policy, Remedy, Verdict
from pytest_ortperf.gate.cases import Conclusion
from pytest_ortperf.gate.plan import list_checks
from pytest_ortperf.judge import exact
from pytest_ortperf.judge.answers import judge
from pytest_ortperf.judge.policy import decide
from pytest_ortperf.judge.replay import _why_the_load_shows_nothing
from pytest_ortperf.report.figures import row_of
from pytest_ortperf.report.messages import SuggestedCommands, message, readings_of
from pytest_ortperf.worker.messages import Turn

CHANGED = (OptionChanged("opt_level", None, "basic"),)
FIGURES = {Metric.LOAD: 100.0, Metric.FIRST_RUN: 20.0, Metric.MEMORY: 1e8, Metric.THROUGHPUT: 100.0}
FIGURES |= {Metric.FIRST_TOKEN: 50.0, Metric.TOKENS: 30.0, Metric.MEMORY_GROWTH: 1e7, Metric.BLOCKING: 20.0}
USUAL = FIGURES | dict.fromkeys((Metric.MEDIAN, Metric.MEAN, *TAILS), 1.0) | {Metric.SIZE: 1000}
PLACED = {CUDA.full_name: {"Conv": 1}}


class Situation(NamedTuple):
    method: Method
    against: tuple = (Against.OLD_SIDE,)
    changes: tuple = ()
    why_not: checks.Reason | None = None
    verdict: Verdict = Verdict.OK
    """When every limit is kept."""


SITUATIONS = {
    "replay": Situation(Method.REPLAY, changes=CHANGED),
    "two replays": Situation(Method.REPLAY, (Against.OLD_SIDE, Against.SAME_WORK), CHANGED),
    "stored": Situation(Method.STORED, (Against.STORED_TIMES,)),
    "stored, changed": Situation(Method.STORED, (Against.STORED_TIMES,), CHANGED),
    "new": Situation(Method.NONE, why_not=checks.NoBaseline(), verdict=Verdict.NEW),
    "unchanged": Situation(Method.NONE, why_not=checks.NothingChanged(False), verdict=Verdict.UNCHANGED),
    "no times": Situation(Method.NONE, why_not=checks.NoStoredTimes(False), verdict=Verdict.INCOMPARABLE),
    **{
        name: Situation(Method.NONE, changes=CHANGED, why_not=checks.NoOldSide(error), verdict=Verdict.INCOMPARABLE)
        for name, error in (("not found", errors.ModelNotFound("lost")), ("other work", errors.DifferentWork("other")))
    },
}
POLICIES = [
    Policy(**dict(zip(Policy.__struct_fields__, values, strict=True)))
    for values in itertools.product((False, True), repeat=len(Policy.__struct_fields__))
]
# --ort-against excludes an update and a base, and only a base makes a branch.
POLICIES = [
    policy
    for policy in POLICIES
    if (policy.uses_baselines or not (policy.update or policy.judged_by_base))
    and (policy.judged_by_base or not policy.branch_updated)
]


def run_with(metric, factor):
    """Only that metric is worse, as far as the others allow."""
    slow_calls = {Metric.MEDIAN: 1000, Metric.MEAN: 450, Metric.P90: 150, Metric.P95: 70, Metric.P99: 20}.get(metric, 0)
    times = [int(1e6 * factor)] * slow_calls + [10**6] * (1000 - slow_calls)
    worse = 1 / factor if metric.more_is_better else factor
    return Run(times, figures={name: value * (worse if name is metric else 1) for name, value in FIGURES.items()})


def case(situation, provider, metric, kind, factor):
    """A plan with a limit of 30% on one metric, and evidence that it is worse by `factor`."""
    limit = (
        0.3 if kind == "tolerance" or metric in OF_OUTPUTS else USUAL[metric] * (0.7 if metric.more_is_better else 1.3)
    )
    stored = MachineEntry(
        MachineClass("cpu", 2, "linux"),
        RuntimeRecord("linux", "onnxruntime", "1"),
        {},
        {name.field: value for name, value in summarise([run_with(metric, 1)]).items()},
        PLACED,
        ReferenceTimes(1, 1, 1, 1),
    )
    plan = Plan(
        method=situation.method,
        checks=tuple(list_checks(Rules(**{kind: {metric: limit}}), provider, situation.against)),
        changes=situation.changes,
        why_not_compared=situation.why_not,
        stored=stored,
        size_bytes=int(1000 * (factor if metric is Metric.SIZE else 1)),
        old_size_bytes=1000,
    )
    log = -math.log(factor) if metric.more_is_better else math.log(factor)
    quantities = [Quantity(name) for name in USUAL if name is not Metric.SIZE] + [Quantity(Metric.FEED, "short")]
    scores = {one: [Score(log if one.metric is metric else 0, 0.01)] * 5 for one in quantities}
    scores[Quantity(Metric.FEED, "long")], feed_ms = [Score(0, 0.01)] * 5, {"short": [1.0], "long": [2.0]}
    outputs = {name: OutputDifference("y", factor - 1 if name is metric else 0) for name in OF_OUTPUTS}
    evidence = Evidence(
        runs=[run_with(metric, factor)] * 8,
        readings=[ReferenceReading(1, 1)] * 8,
        watched_s=20,
        replays={
            against: Replay(5, scores=scores, feed_ms=feed_ms, old_placement=PLACED, outputs=outputs)
            for against in (situation.against if situation.method is Method.REPLAY else ())
        },
        placement=PLACED if provider is CUDA else {},
        cpu_outputs=outputs if provider is CUDA else {},
    )
    return plan, evidence


COMBINATIONS = list(itertools.product(SITUATIONS.values(), (CPU, CUDA), GATEABLE, ("tolerance", "budget")))
COMBINATIONS = [one for one in COMBINATIONS if one[2:] != (Metric.FEED, "budget")]


@pytest.fixture(scope="module")
def judged():
    """Each combination, with its limit kept and with it broken."""
    found = []
    for combination, factor in itertools.product(COMBINATIONS, (1, 4)):
        plan, evidence = case(*combination, factor)
        found.append((*combination, factor, plan, evidence, judge(plan, evidence)))
    assert len(found) == 9 * 2 * (len(GATEABLE) * 2 - 1) * 2
    return found


def test_every_limit_becomes_a_check_and_every_check_is_answered(judged):
    for _, _, metric, kind, _, plan, _, judgement in judged:
        assert {Metric.MEDIAN, Metric.MEAN, metric} <= {check.metric for check in plan.checks}
        assert kind == "tolerance" or metric in OF_OUTPUTS or plan.checks[-1].against is Against.BUDGET
        assert tuple(answer.check for answer in judgement.answers) == plan.checks
        for answer in judgement.answers:
            assert (answer.reason is None) == (answer.state in (State.PASSED, State.FAILED))
            assert (answer.found is None) == (answer.state is State.NOT_MADE)


def expected_verdict(situation, provider, metric, kind, factor):
    is_absolute = provider is CUDA if metric in OF_OUTPUTS else kind == "budget"
    if factor > 1 and is_absolute:
        return Verdict.OVER_BUDGET
    if situation.method is Method.STORED and metric in (*OF_OUTPUTS, Metric.FEED):
        return Verdict.INCOMPARABLE if situation.changes else Verdict.OK
    is_compared = situation.method is Method.REPLAY or (situation.method is Method.STORED and metric is not Metric.MEAN)
    return Verdict.REGRESSED if factor > 1 and is_compared else situation.verdict


def test_the_verdict_follows_from_the_answers(judged):
    wrong = [(*one[:5], one[-1].verdict) for one in judged if one[-1].verdict is not expected_verdict(*one[:5])]
    assert wrong == []


def test_a_broken_limit_is_never_answered_as_passed(judged):
    for _, _, metric, kind, factor, _, _, judgement in judged:
        own = [
            answer.state
            for answer in judgement.answers
            if answer.check.metric is metric
            and (kind == "tolerance" or metric in OF_OUTPUTS or answer.check.against is Against.BUDGET)
        ]
        assert own and (State.PASSED if factor > 1 else State.FAILED) not in own


def test_every_policy_gives_what_the_reference_says(judged):
    for (situation, *_, plan, _, judgement), policy in itertools.product(judged, POLICIES):
        verdict, outcome = judgement.verdict, decide(plan, judgement, policy)
        excused_by_the_branch = policy.branch_updated and situation is SITUATIONS["other work"]
        acceptable = verdict in (Verdict.REGRESSED, Verdict.INCOMPARABLE)
        lacks_a_comparison = verdict is Verdict.INCOMPARABLE and situation is not SITUATIONS["other work"]
        if lacks_a_comparison and policy.update and (policy.judged_by_base or policy.is_for_a_pull_request):
            assert (outcome.accepted, outcome.write, outcome.would_fail) == (False, True, policy.judged_by_base)
            continue
        assert outcome.accepted == (acceptable and (policy.update or excused_by_the_branch))
        assert outcome.failed == (outcome.would_fail and not policy.report_only)
        assert outcome.would_fail == (
            verdict is Verdict.OVER_BUDGET
            or (acceptable and not outcome.accepted)
            or (verdict is Verdict.NEW and policy.in_ci and not policy.update)
        )
        may_write = policy.uses_baselines and not outcome.would_fail
        assert outcome.write == (may_write and (policy.update or verdict is Verdict.NEW))
        assert bool(outcome.remedy) == (
            outcome.would_fail and policy.uses_baselines and verdict is not Verdict.OVER_BUDGET
        )


def test_every_judgement_can_be_put_into_words(judged):
    for *_, plan, evidence, judgement in judged:
        policy = Policy(judged_by_base=True, branch_updated=True)
        found = Conclusion(
            plan=plan,
            evidence=evidence,
            judgement=judgement,
            policy=policy,
            outcome=decide(plan, judgement, policy),
            figures={},
            runtime="",
            provider=CPU,
            sessions=None,
            record=None,
            write=False,
        )
        assert message(found, SuggestedCommands("rerun", "accept"), "main").splitlines()[0].endswith(".")
        readings = from_json(to_json(readings_of(found)), list[Reading])
        assert sum(one.decides for one in readings) <= 1 and all(str(row_of(one)) for one in readings)
        assert all(one.after / one.before == pytest.approx(one.ratio, rel=1e-3) for one in readings if one.before)
        assert all(note.shown().endswith(".") for note in judgement.notes)


@pytest.mark.parametrize("metric", GATEABLE)
@pytest.mark.parametrize("name", ["replay", "stored, changed"])
def test_a_branch_is_excused_only_within_its_allowance(name, metric):
    plan, evidence = case(SITUATIONS[name], CPU, metric, "tolerance", 4)
    needs_a_replay = name != "replay" and metric in (Metric.MEAN, *OF_OUTPUTS, Metric.FEED)
    for allowance, remedy in ((0.9 if metric.more_is_better else 3.5, None), (0.5, Remedy.ACCEPT_THIS_RUN)):
        allowing = replace(plan, checks=tuple(replace(check, accepted_limit=allowance) for check in plan.checks))
        outcome = decide(allowing, judge(allowing, evidence), Policy(judged_by_base=True, branch_updated=True))
        if needs_a_replay:
            assert outcome.remedy is (None if metric is Metric.MEAN else Remedy.DROP_THE_BASE)
        else:
            assert (outcome.accepted, outcome.remedy) == (remedy is None, remedy)


@pytest.mark.parametrize("metric", [metric for metric in GATEABLE if metric not in (Metric.SIZE, *OF_OUTPUTS)])
def test_a_replay_at_the_limit_is_undecided_and_only_strict_fails_it(metric):
    plan, evidence = case(SITUATIONS["replay"], CPU, metric, "tolerance", 1 / 0.699 if metric.more_is_better else 1.302)
    judgement = judge(plan, evidence)
    assert judgement.verdict is Verdict.INCONCLUSIVE
    for policy in POLICIES:
        assert decide(plan, judgement, policy).would_fail == (policy.strict and not policy.update)


@pytest.mark.parametrize(("kind", "verdict"), [("tolerance", Verdict.INCOMPARABLE), ("budget", Verdict.ERROR)])
def test_a_metric_that_this_system_lacks_is_never_green(kind, verdict):
    plan, evidence = case(SITUATIONS["replay"], CPU, Metric.MEMORY, kind, 1)
    evidence.runs = [Run([10**6])]
    del evidence.replays[Against.OLD_SIDE].scores[Quantity(Metric.MEMORY)]
    judgement = judge(plan, evidence)
    assert judgement.verdict is verdict and decide(plan, judgement, Policy()).failed


@pytest.mark.parametrize(
    ("served", "taken", "state"), [(300, 0, State.FAILED), (300, 0.4, State.UNDECIDED), (100, 0.4, State.FAILED)]
)
def test_a_queue_that_grows_never_passes_a_budget(served, taken, state):
    load = Traffic([Turn([10**6] * 50)], served, per_s=400, kept_up=False)
    budget = checks.Check(Metric.MEDIAN, Against.BUDGET, 60_000)
    plan = Plan(method=Method.NONE, checks=(budget,), under_load=load.metrics)
    evidence = Evidence(runs=[Run([10**6] * 50, traffic=load)] * 2, taken=[taken] * 2)
    assert exact.budget(budget, plan, evidence).state is state


@pytest.mark.parametrize(
    ("old_served", "new_served", "is_judged"),
    [(450, (99, 99), True), (450, (99, 450), False), (450, (300, 300), False), (120, (99, 99), False)],
    ids=["far behind", "in one pair", "a little behind", "the old one too"],
)
def test_a_late_generator_does_not_excuse_a_version_that_alone_is_far_behind(old_served, new_served, is_judged):
    def late(served):
        return Traffic([], served, per_s=450, kept_up=served == 450, was_offered_in_time=False)

    replay = Replay(loads=[BothLoaded(late(old_served), late(served)) for served in new_served])
    assert _why_the_load_shows_nothing(replay) == (None if is_judged else checks.GeneratorBehind(450))
