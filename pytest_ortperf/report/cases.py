"""A case's entry in the JSON report: `result_of` for one that was measured, or else `not_measured` or `unchanged`."""

from collections.abc import Sequence

from msgspec.structs import replace

from pytest_ortperf.domain.changes import describe_change
from pytest_ortperf.domain.checks import Against, Answer, NothingChanged, NotMeasured, Ratio, Reason, State, not_made
from pytest_ortperf.domain.errors import Absent, OrtperfError
from pytest_ortperf.domain.evidence import Evidence, Replay, Traffic
from pytest_ortperf.domain.metrics import LATENCIES, Metric
from pytest_ortperf.domain.results import LARGEST_DIFFERENCE, CaseResult, CheckResult, Comparison, FeedResult, Latencies
from pytest_ortperf.domain.statistics import quantile
from pytest_ortperf.domain.units import rounded
from pytest_ortperf.domain.verdicts import Judgement, Verdict
from pytest_ortperf.gate.cases import Conclusion
from pytest_ortperf.gate.jobs import Job
from pytest_ortperf.gate.plan import list_checks
from pytest_ortperf.measure.outputs import largest_of
from pytest_ortperf.report.causes import explanation_result
from pytest_ortperf.report.figures import latency_under, rounded_ratio, traffic_result
from pytest_ortperf.report.messages import SuggestedCommands, message, reading_of, readings_of
from pytest_ortperf.store import baselines

_QUANTILES = 41
_VERDICTS = {State.PASSED: Verdict.OK, State.FAILED: Verdict.REGRESSED, State.UNDECIDED: Verdict.INCONCLUSIVE}


def result_of(job: Job, commands: SuggestedCommands, conclusion: Conclusion, base_ref: str | None) -> CaseResult:
    judgement = conclusion.judgement
    comparisons = _comparisons(judgement)
    latency = comparisons.get(Metric.MEDIAN)
    reported = judgement.reported or Against.OLD_SIDE
    replay = conclusion.evidence.replays.get(reported, Replay())
    return replace(
        _identified(job, commands.rerun, judgement.verdict),
        provider=conclusion.provider.full_name,
        method=conclusion.plan.method,
        accepted=conclusion.outcome.accepted,
        failed=conclusion.outcome.failed,
        report_only=conclusion.outcome.report_only,
        ratio=latency.ratio if latency else None,
        ratio_low=latency.low if latency else None,
        ratio_high=latency.high if latency else None,
        latency_ms=_latencies(conclusion, [pair.new for pair in replay.loads]),
        message=message(conclusion, commands, base_ref),
        notes=list(dict.fromkeys(note.shown(conclusion.is_updating) for note in conclusion.notes)),
        changes=[describe_change(change) for change in conclusion.plan.changes],
        checks=[_check_result(answer) for answer in judgement.answers],
        readings=readings_of(conclusion),
        thread_count=conclusion.evidence.runs[0].threads,
        runtime=conclusion.runtime,
        metrics=_other_metrics(conclusion),
        tracked=conclusion.evidence.tracked,
        comparisons=_tracked_comparisons(conclusion) | comparisons,
        feeds=[
            FeedResult(feed=label, ratio=ratio.value, low=ratio.low, high=ratio.high, verdict=_VERDICTS[state])
            for label, ratio, state, _ in judgement.feeds.get(reported, ())
        ],
        distribution_ms=_distributions(conclusion.evidence, judgement),
        load=traffic_result(conclusion.evidence, replay.loads, replay.curve),
        explanation=explanation_result(conclusion.explanation) if conclusion.explanation else None,
        commits=list(conclusion.commits),
        sessions=None if conclusion.sessions is None else list(conclusion.sessions),
        record=conclusion.record,
    )


def _latencies(conclusion: Conclusion, loads: Sequence[Traffic]) -> Latencies:
    """Of the run alone. But what a replay measured under load is given as its readings and charts have it."""
    figures = dict(conclusion.figures)
    for metric in LATENCIES:
        if loads and metric in figures and metric in conclusion.plan.under_load:
            figures[metric] = rounded(latency_under(loads, metric))
    return Latencies(
        median=figures[Metric.MEDIAN],
        mean=figures[Metric.MEAN],
        p90=figures.get(Metric.P90),
        p95=figures.get(Metric.P95),
        p99=figures.get(Metric.P99),
        min=figures[Metric.MIN],
    )


def _comparisons(judgement: Judgement) -> dict[str, Comparison]:
    if judgement.reported is None:
        return {}
    answers = {
        answer.check.metric: answer for answer in judgement.answers if answer.check.against is judgement.reported
    }
    return {
        metric.value: _comparison(ratio, answers.get(metric))
        for metric, ratio in judgement.ratios[judgement.reported].items()
    }


def _tracked_comparisons(conclusion: Conclusion) -> dict[str, Comparison]:
    comparisons = {}
    for answer in conclusion.judgement.answers:
        if answer.check.against is conclusion.judgement.reported and answer.check.name:
            ratio = reading_of(answer, conclusion).ratio
            if ratio:
                comparisons[answer.check.name] = _comparison(Ratio(ratio), answer)
    return comparisons


def _comparison(ratio: Ratio, answer: Answer | None) -> Comparison:
    """`answer` is None for a metric that was measured, and has no limit."""
    verdict = None
    if answer:
        verdict = Verdict.IMPROVED if answer.is_improvement else _VERDICTS.get(answer.state)
    ratio = rounded_ratio(ratio)
    return Comparison(
        ratio=ratio.value,
        low=ratio.low,
        high=ratio.high,
        tolerance=answer.check.limit if answer else None,
        verdict=verdict,
        times=answer.times if answer else None,
    )


def _other_metrics(conclusion: Conclusion) -> dict[str, float]:
    replays = conclusion.evidence.replays.values()
    figures = {metric: value for metric, value in conclusion.figures.items() if metric not in LATENCIES}
    if replays:
        figures[Metric.PAIRS] = sum(replay.pairs for replay in replays)
    differences = largest_of([conclusion.evidence.cpu_outputs or {}, *(replay.outputs for replay in replays)])
    for metric, difference in differences.items():
        figures[metric] = rounded(min(difference.amount, LARGEST_DIFFERENCE))
    return dict(sorted((metric.field, value) for metric, value in figures.items()))


def _distributions(evidence: Evidence, judgement: Judgement) -> dict[str, list[float]]:
    replay = evidence.replays.get(judgement.reported) if judgement.reported else None
    if replay and replay.loads and replay.loads[0].new.per_s:
        old = [time for pair in replay.loads for time in pair.old.times_ns]
        new = [time for pair in replay.loads for time in pair.new.times_ns]
        return {"old": _quantiles(old), "new": _quantiles(new)}
    if replay:
        return {"old": _quantiles(replay.old_times_ns), "new": _quantiles(replay.new_times_ns)}
    return {"new": _quantiles([time for run in evidence.runs for time in run.times_for(Metric.MEDIAN)])}


def _quantiles(times_ns: Sequence[int]) -> list[float]:
    ordered = sorted(times_ns)
    return [float(f"{quantile(ordered, (step + 0.5) / _QUANTILES) / 1e6:.4g}") for step in range(_QUANTILES)]


def not_measured(job: Job, rerun: str, error: OrtperfError) -> CaseResult:
    is_skipped = isinstance(error, Absent)
    return replace(
        _identified(job, rerun, Verdict.SKIPPED if is_skipped else Verdict.ERROR),
        failed=not is_skipped,
        message=str(error),
        checks=_none_made(job, NotMeasured()),
    )


def unchanged(job: Job, rerun: str) -> CaseResult:
    return replace(
        _identified(job, rerun, Verdict.UNCHANGED),
        message="Not measured: nothing that it runs or reads has changed (--ort-changed).",
        checks=_none_made(job, NothingChanged(False)),
    )


def _identified(job: Job, rerun: str, verdict: Verdict) -> CaseResult:
    """What every entry has."""
    case = job.case
    return CaseResult(
        id=job.id,
        verdict=verdict,
        provider=case.provider.full_name,
        model=case.model.name if case.model else None,
        threads=case.threads,
        axes=dict(case.axes),
        command=rerun,
        baseline=baselines.file_name(job.owner),
    )


def _none_made(job: Job, reason: Reason) -> list[CheckResult]:
    checks = list_checks(job.case.rules, job.case.provider, chooses_providers=job.case.is_code)
    return [_check_result(not_made(check, reason)) for check in checks]


def _check_result(answer: Answer) -> CheckResult:
    check = answer.check
    return CheckResult(
        metric=check.name or check.metric.value,
        against=check.against.value,
        limit=check.limit,
        answer=answer.state.value,
        reason=answer.reason.code if answer.reason else None,
    )
