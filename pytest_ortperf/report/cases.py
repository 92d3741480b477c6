"""From what a case came to, to its entry in the JSON report."""

from collections.abc import Sequence

from msgspec.structs import replace

from pytest_ortperf.domain.changes import describe_change
from pytest_ortperf.domain.checks import Against, Answer, NothingChanged, NotMeasured, Ratio, Reason, State, not_made
from pytest_ortperf.domain.errors import Absent, OrtperfError
from pytest_ortperf.domain.evidence import Evidence, Replay
from pytest_ortperf.domain.metrics import LATENCIES, Metric
from pytest_ortperf.domain.results import LARGEST_DIFFERENCE, CaseResult, CheckResult, Comparison, FeedResult, Latencies
from pytest_ortperf.domain.statistics import quantile
from pytest_ortperf.domain.units import rounded
from pytest_ortperf.domain.verdicts import Judgement, Verdict
from pytest_ortperf.gate.cases import Conclusion
from pytest_ortperf.gate.jobs import Job
from pytest_ortperf.gate.plan import list_checks
from pytest_ortperf.report.causes import explanation_result
from pytest_ortperf.report.figures import traffic_result
from pytest_ortperf.report.messages import SuggestedCommands, message, reading_of, readings_of
from pytest_ortperf.store import baselines

_QUANTILES = 41
_VERDICTS = {State.PASSED: Verdict.OK, State.FAILED: Verdict.REGRESSED, State.UNDECIDED: Verdict.INCONCLUSIVE}


def result_of(job: Job, commands: SuggestedCommands, found: Conclusion, base_ref: str | None) -> CaseResult:
    judgement = found.judgement
    comparisons = _comparisons(judgement)
    latency = comparisons.get(Metric.MEDIAN)
    replay = found.evidence.replays.get(judgement.reported or Against.OLD_SIDE, Replay())
    return replace(
        identified(job, commands.rerun, judgement.verdict),
        provider=found.provider.full_name,
        method=found.plan.method,
        accepted=found.outcome.accepted,
        failed=found.outcome.failed,
        report_only=found.outcome.report_only,
        ratio=latency and latency.ratio,
        ratio_low=latency and latency.low,
        ratio_high=latency and latency.high,
        latency_ms=Latencies(
            median=found.figures[Metric.MEDIAN],
            mean=found.figures[Metric.MEAN],
            p90=found.figures.get(Metric.P90),
            p95=found.figures.get(Metric.P95),
            p99=found.figures.get(Metric.P99),
            min=found.figures[Metric.MIN],
        ),
        message=message(found, commands, base_ref),
        notes=list(dict.fromkeys(note.shown(found.is_updating) for note in found.notes)),
        changes=[describe_change(change) for change in found.plan.changes],
        checks=[check_result(answer) for answer in judgement.answers],
        readings=readings_of(found),
        thread_count=found.evidence.runs[0].threads,
        runtime=found.runtime,
        metrics=_other_metrics(found),
        tracked=found.evidence.tracked,
        comparisons=_tracked_comparisons(found) | comparisons,
        feeds=[
            FeedResult(feed=label, ratio=ratio.value, low=ratio.low, high=ratio.high, verdict=_VERDICTS[state])
            for label, ratio, state, _ in judgement.feeds.get(judgement.reported or Against.OLD_SIDE, ())
        ],
        distribution_ms=_distributions(found.evidence, judgement),
        load=traffic_result(found.evidence, replay.loads, replay.curve),
        explanation=explanation_result(found.explanation) if found.explanation else None,
        commits=list(found.commits),
        sessions=None if found.sessions is None else list(found.sessions),
        record=found.record,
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


def _tracked_comparisons(found: Conclusion) -> dict[str, Comparison]:
    answers = (one for one in found.judgement.answers if one.check.against is found.judgement.reported)
    return {
        name: _comparison(Ratio(ratio), answer)
        for answer in answers
        if (name := answer.check.name) and (ratio := reading_of(answer, found).ratio)
    }


def _comparison(ratio: Ratio, answer: Answer | None) -> Comparison:
    return Comparison(
        ratio=rounded(ratio.value),
        low=ratio.low and rounded(ratio.low),
        high=ratio.high and rounded(ratio.high),
        tolerance=answer.check.limit if answer else None,
        verdict=(Verdict.IMPROVED if answer.is_improvement else _VERDICTS.get(answer.state)) if answer else None,
        times=answer.times if answer else None,
    )


def _other_metrics(found: Conclusion) -> dict[str, float]:
    replays = found.evidence.replays.values()
    figures = {metric: value for metric, value in found.figures.items() if metric not in LATENCIES}
    if replays:
        figures[Metric.PAIRS] = sum(replay.pairs for replay in replays)
    if amounts := [one.amount for one in (found.evidence.cpu_outputs, *(replay.outputs for replay in replays)) if one]:
        figures[Metric.OUTPUTS] = rounded(min(max(amounts), LARGEST_DIFFERENCE))
    return dict(sorted((metric.field, value) for metric, value in figures.items()))


def _distributions(evidence: Evidence, judgement: Judgement) -> dict[str, list[float]]:
    if judgement.reported and (replay := evidence.replays.get(judgement.reported)):
        return {"old": _quantiles(replay.old_times_ns), "new": _quantiles(replay.new_times_ns)}
    return {"new": _quantiles([time for run in evidence.runs for time in run.times_for(Metric.MEDIAN)])}


def _quantiles(times_ns: Sequence[int]) -> list[float]:
    ordered = sorted(times_ns)
    return [float(f"{quantile(ordered, (step + 0.5) / _QUANTILES) / 1e6:.4g}") for step in range(_QUANTILES)]


# What every case's entry in the JSON report has, and the entries of cases that weren't measured.


def identified(job: Job, rerun: str, verdict: Verdict) -> CaseResult:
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


def not_measured(job: Job, rerun: str, error: OrtperfError) -> CaseResult:
    is_skipped = isinstance(error, Absent)
    return replace(
        identified(job, rerun, Verdict.SKIPPED if is_skipped else Verdict.ERROR),
        failed=not is_skipped,
        message=str(error),
        checks=_none_made(job, NotMeasured()),
    )


def unchanged(job: Job, rerun: str) -> CaseResult:
    return replace(
        identified(job, rerun, Verdict.UNCHANGED),
        message="Not measured: nothing that it runs or reads has changed (--ort-changed).",
        checks=_none_made(job, NothingChanged(False)),
    )


def _none_made(job: Job, reason: Reason) -> list[CheckResult]:
    checks = list_checks(job.case.rules, job.case.provider, chooses_providers=job.case.is_code)
    return [check_result(not_made(check, reason)) for check in checks]


def check_result(answer: Answer) -> CheckResult:
    check = answer.check
    return CheckResult(
        metric=check.name or check.metric.value,
        against=check.against.value,
        limit=check.limit,
        answer=answer.state.value,
        reason=answer.reason.code if answer.reason else None,
    )
