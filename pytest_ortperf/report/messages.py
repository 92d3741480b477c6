"""The message of a case. Its first line says what happened and why."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from pytest_ortperf.domain import checks, errors
from pytest_ortperf.domain.causes import CodeExplanation, Findings
from pytest_ortperf.domain.changes import (
    Change,
    OptionChanged,
    WorkloadChanged,
    changes_the_work,
    describe_changes,
)
from pytest_ortperf.domain.checks import Against, Answer, MovedNodes, OutputDifference, Ratio, State
from pytest_ortperf.domain.evidence import Traffic, best_of, figure_of
from pytest_ortperf.domain.metrics import CALLS_TO_GATE, LATENCIES, LEAST_MEMORY, MEMORIES, Metric, TrackedChange
from pytest_ortperf.domain.notes import unless_updating
from pytest_ortperf.domain.results import LARGEST_DIFFERENCE, Reading
from pytest_ortperf.domain.text import shell_command
from pytest_ortperf.domain.units import format_change, format_fraction, format_rate, rounded
from pytest_ortperf.domain.verdicts import Method, Remedy, Verdict
from pytest_ortperf.gate.cases import Conclusion
from pytest_ortperf.judge.answers import verdict_of, why_not_made
from pytest_ortperf.judge.exact import old_size
from pytest_ortperf.judge.stored import WATCH_S, stored_figure
from pytest_ortperf.report import figures
from pytest_ortperf.report.causes import describe_cause, explanation_rows

_NOTHING_COMPARED = "Nothing was compared"
_GET_A_REPORT = "have this job write a report with --ort-json, and give that to `ortperf baselines accept`"
# A derived figure lies within this share of the least memory that counts.
_NEAR = 0.1
# Below this ratio, a percentage reads better than "1.2 times slower".
_SAID_IN_TIMES = 1.5
# A model's profile says nothing about these.
NOT_IN_A_PROFILE = (Metric.SIZE, *MEMORIES, Metric.LOAD)


class SuggestedCommands(NamedTuple):
    """What the user can type, for one case."""

    rerun: str
    accept_report: str | None
    """Records what this very run measured. None if the run writes no JSON report."""


def message(found: Conclusion, commands: SuggestedCommands, base_ref: str | None) -> str:
    outcome, explanation = found.outcome, found.explanation
    rows = [
        ("changed", _what_changed(found)),
        *_commit_rows(found),
        *(explanation_rows(explanation) if explanation else []),
    ]
    if outcome.would_fail or outcome.accepted or explanation:
        rows.append(("rerun", commands.rerun))
    if outcome.accepted and not found.policy.update:
        rows.append(("accepted", f"this branch updated its baseline; the comparison is with {base_ref}"))
    match outcome.remedy:
        case Remedy.UPDATE:
            rows += _accepting(
                commands.accept_report if found.policy.in_ci else None, commands.rerun, found.policy.in_ci
            )
        case Remedy.ACCEPT_THIS_RUN:
            rows += [("update", _beyond_the_update(found.judgement.answers)), *_accepting(commands.accept_report)]
        case Remedy.DROP_THE_BASE:
            rows.append(("accept", "to judge by the branch's own baseline instead, pass --ort-base=none"))
    return "\n".join([headline(found), *labelled(rows)])


def _commit_rows(found: Conclusion) -> list[tuple[str, str]]:
    rows = []
    for one in found.commits:
        name = one.label if one.count == 1 else f"{one.count} commits, up to {one.label}"
        rows.append(("from", f"{name}: {format_change(one.ratio)} ({one.share:.0%} of the slowdown)"))
    if (merged := [one for one in found.commits if one.branch]) and not found.policy.in_ci:
        share, branch = min(1.0, sum(one.share for one in merged)), str(merged[0].branch)
        command = shell_command([f"--ort-base={branch}"])
        rows.append(
            ("note", f"{share:.0%} of it was already on {branch}. To judge only your own change, add {command}")
        )
    return rows


def _accepting(accept_report: str | None, rerun: str | None = None, in_ci: bool = True) -> list[tuple[str, str]]:
    """Each command has a line to itself, so that it can be pasted."""
    ways = list(filter(None, [accept_report, rerun and f"{rerun} --ort-update"])) or [_GET_A_REPORT]
    then = "commit the baseline" + ". The report is a file of this job: download it first." * bool(accept_report)
    return [*zip(("accept", "or"), ways, strict=False), ("then", then * in_ci)]


def labelled(rows: Sequence[tuple[str, str]]) -> list[str]:
    return [f"{label + ':':8} {text}" for label, text in rows if text]


def _what_changed(found: Conclusion) -> str:
    if found.plan.changes or found.judgement.verdict is not Verdict.REGRESSED or found.plan.method is not Method.STORED:
        return describe_changes(found.plan.changes)
    return (
        "; ".join(found.context_changes) or "nothing that is recorded; look at the driver, the system or its libraries"
    )


def _beyond_the_update(answers: Sequence[Answer]) -> str:
    check = next(answer.check for answer in answers if answer.state is State.FAILED and not answer.is_accepted)
    label = check.name or figures.label_of(check.metric)
    if check.accepted_limit is None or check.accepted_limit <= check.limit:
        return f"this branch updated its baseline, but that update saw no such change in {label}"
    return (
        f"this branch updated its baseline, but that accepts a change in {label} only up to {check.accepted_limit:.1%}"
    )


def headline(found: Conclusion) -> str:
    """A sentence for each thing that went wrong, the worst first. If nothing did, one for the latency."""
    plan, judgement = found.plan, found.judgement
    by_verdict: dict[Verdict | None, list[Answer]] = {}
    for answer in judgement.answers:
        by_verdict.setdefault(verdict_of(answer, plan), []).append(answer)
    sentences = [
        *(why_not_made(answer.check, checks.NotMeasurable()).text for answer in by_verdict.get(Verdict.ERROR, [])),
        *(_broken_limit(answer, found) for answer in by_verdict.get(Verdict.OVER_BUDGET, [])),
        *_regressions(found, by_verdict.get(Verdict.REGRESSED, [])),
        *(_not_compared(found, answer) for answer in by_verdict.get(Verdict.INCOMPARABLE, [])),
    ]
    if sentences:
        return " ".join(dict.fromkeys(sentences))
    no_baseline = "There is no baseline for this case, and CI records none."
    if judgement.verdict is Verdict.INCONCLUSIVE:
        lacks_one = Verdict.NEW in by_verdict and found.policy.in_ci and found.outcome.would_fail
        return f"{no_baseline} " * lacks_one + _undecided(found)
    if judgement.verdict is Verdict.NEW:
        return no_baseline if found.outcome.would_fail else "Recorded: there was no baseline."
    if plan.why_not_compared == checks.NothingChanged(since_the_base=True):
        return f"{_NOTHING_COMPARED}: this branch changes nothing that the case uses."
    if judgement.verdict is Verdict.UNCHANGED:
        why = _why_no_times(plan.why_not_compared == checks.NothingChanged(inputs_differ=True))
        return f"{_NOTHING_COMPARED}: nothing recorded has changed, and {why}."
    opening = "Improved" if judgement.verdict is Verdict.IMPROVED else "Within the limit"
    return f"{opening}: {_figure(behind_the_verdict(found)[0], found)}."


def _figure(answer: Answer, found: Conclusion) -> str:
    reading = reading_of(answer, found)
    row = figures.row_of(reading)
    remarks = [row.limit]
    if answer.check.against is Against.STORED_TIMES and answer.check.metric is not Metric.SIZE:
        remarks.append(figures.stored_times_text(answer.times) if answer.times else "against stored times")
    if answer.check.metric in MEMORIES and any(
        abs(figure / LEAST_MEMORY - 1) < _NEAR for figure in (reading.before, reading.after) if figure
    ):
        remarks.append(f"less than {LEAST_MEMORY / 1e6:g} MB counts as that much")
    return str(row._replace(limit=", ".join(remarks)))


def _figures(answers: Sequence[Answer], found: Conclusion) -> str:
    """The mean says nothing new beside the median, or beside the feed that slowed."""
    has_median = any(answer.check.metric in (Metric.MEDIAN, Metric.FEED) for answer in answers)
    shown = (answer for answer in answers if not (has_median and answer.check.metric is Metric.MEAN))
    return "; ".join(_figure(answer, found) for answer in shown if isinstance(answer.found, Ratio))


def describe_outputs(difference: OutputDifference, whose: str, limit: float) -> str:
    name, amount = difference
    if math.isinf(amount):
        return f"The output {name!r} is missing, or differs from {whose} in shape or in being finite."
    return f"The output {name!r} differs from {whose} by {format_fraction(rounded(amount))} (limit {limit * 100:g}%)."


def _broken_limit(answer: Answer, found: Conclusion) -> str:
    check = answer.check
    match answer.found:
        case OutputDifference() as difference:
            whose = "the CPU's" if check.against is Against.CPU else "the old version's"
            return describe_outputs(difference, whose, check.limit)
        case MovedNodes() as nodes:
            return f"{describe_cause(nodes)}."
        case _:
            reading, show = reading_of(answer, found), check.metric.show
            assert reading.after is not None
            if check.metric in found.plan.under_load and (
                behind := figures.falling_behind(loads_behind(answer, found))
            ):
                return f"Over budget: {behind}, so its {check.metric} has no bound. The budget is {show(check.limit)}."
            what = f"{check.metric} {reading.load or ''}".strip()
            best = f" in the best of {reading.runs} runs" if reading.runs > 1 else ""
            budget = "at least " * check.metric.more_is_better + show(check.limit)
            return f"Over budget: {what} is {show(reading.after)}{best}, and its budget is {budget}."


def _regressions(found: Conclusion, failed: Sequence[Answer]) -> list[str]:
    sentences = [_broken_limit(one, found) for one in failed if not isinstance(one.found, Ratio | TrackedChange)]
    if own_figures := "; ".join(dict.fromkeys(_figure(one, found) for one in failed if one.check.track)):
        sentences.append(f"Regressed: {_gain_in_speed(found)}{own_figures}.")
    workload = next((change for change in found.plan.changes if isinstance(change, WorkloadChanged)), None)
    for against in (Against.OLD_SIDE, Against.SAME_WORK, Against.STORED_TIMES):
        answers = [answer for answer in failed if answer.check.against is against and isinstance(answer.found, Ratio)]
        if not answers:
            continue
        metrics, measured = {answer.check.metric for answer in answers}, _figures(answers, found)
        unexplained = (Metric.SIZE,) if isinstance(found.explanation, CodeExplanation) else NOT_IN_A_PROFILE
        cause = found.explanation.cause if found.explanation and metrics.difference(unexplained) else None
        if metrics == {Metric.MEAN} and not (isinstance(cause, Findings) and cause.adds_up):
            measured += ", so some calls are much slower than the typical one"
        if against is Against.OLD_SIDE and workload and metrics != {Metric.SIZE}:
            cause = workload
        opening = "Regressed"
        if against is Against.SAME_WORK:
            opening += f" with both versions on today's {_work_that_changed(found.plan.changes)}"
        behind = figures.falling_behind(loads_behind(answers[0], found))
        sentences.append(
            f"{opening}: {'; '.join(filter(None, [describe_cause(cause) if cause else '', behind, measured]))}."
        )
    return sentences


def _gain_in_speed(found: Conclusion) -> str:
    """What a worse figure was traded for, to open a sentence. Empty unless it is surely faster."""
    ratio = next(
        (one.found for one in found.judgement.answers if one.is_improvement and one.check.metric is Metric.MEDIAN), None
    )
    if not isinstance(ratio, Ratio):
        return ""
    return (
        f"{1 / ratio.value:.1f} times faster, "
        if 1 / ratio.value >= _SAID_IN_TIMES
        else f"{1 - ratio.value:.0%} faster, "
    )


def _work_that_changed(changes: Sequence[Change]) -> str:
    match next(filter(changes_the_work, changes), None):
        case OptionChanged(name=name):
            return name
        case WorkloadChanged():
            return "inputs"
    return "test"


def _why_no_times(inputs_differ: bool) -> str:
    return (
        "the inputs differ from those that were timed"
        if inputs_differ
        else "no times are stored for this kind of machine"
    )


def _not_compared(found: Conclusion, answer: Answer) -> str:
    match answer.reason:
        case checks.NoOldSide(obstacle) if found.plan.method is Method.REPLAY:
            remedy = "" if found.is_updating else _remedy(found, obstacle)
            return f"The two versions weren't compared on the same work: {obstacle}. {remedy}".rstrip()
        case checks.NoOldSide(obstacle):
            return f"{_NOTHING_COMPARED}: {obstacle}. {_remedy(found, obstacle)}".rstrip()
        case checks.NoStoredTimes(inputs_differ):
            text = f"{_NOTHING_COMPARED}: stored times were asked for, and {_why_no_times(inputs_differ)}."
            return text + unless_updating("Record some with --ort-update.", found.is_updating)
        case reason:
            return why_not_made(answer.check, reason or checks.NotMeasurable()).shown(found.is_updating)


def _remedy(found: Conclusion, obstacle: errors.Unobtainable) -> str:
    if isinstance(obstacle, errors.OldSideStopped) and not found.is_updating:
        return "Run it again. If it needs more time, raise --ort-timeout."
    if isinstance(obstacle, errors.NotRebuilt) and not (found.is_updating or found.outcome.accepted):
        remedy = 'Set `build` in [tool.ortperf] to a command that builds it in a fresh clone, as in build = "make".'
        if isinstance(obstacle, errors.DataNotRebuilt):
            remedy += " If this change leaves the file as it was, accept it with --ort-update."
        elif isinstance(obstacle, errors.NoWayToBuild):
            remedy += " If the project doesn't make it, record a baseline with --ort-update, and commit that."
        return remedy
    if (
        isinstance(obstacle, errors.NotKeptApart)
        and obstacle.remedy
        and not (found.is_updating or found.outcome.accepted)
    ):
        return obstacle.remedy + (" Or accept this change with --ort-update." if found.policy.uses_baselines else "")
    if not found.policy.uses_baselines:
        return "Compare with a version that runs here and does the same work."
    if found.is_updating:
        return "The baseline starts again from the new version."
    if obstacle.is_lasting:
        return "" if found.outcome.accepted else "If that is intended, start a new baseline with --ort-update."
    if isinstance(obstacle, errors.ModelUnreachable):
        old, remedy = "model", "Fix that, and run again"
    elif isinstance(obstacle, errors.ModelNotInTheStore):
        old, remedy = "model", "Record each model with this store set, so that it is uploaded"
    elif isinstance(obstacle, errors.ModelNotFound):
        old, remedy = "model", "Keep old models in git or in an --ort-store"
    elif isinstance(obstacle, errors.CodeNotFound):
        old, remedy = "code", "Commit the code together with its baseline"
    elif isinstance(obstacle, errors.PackageNotFound):
        old, remedy = "package", "Make the old version's wheel available on your package index"
    else:
        old, remedy = "runtime", "Make the old runtime available (`ortperf runtimes sync` with a network)"
    if found.outcome.remedy is Remedy.DROP_THE_BASE:
        return f"{remedy}. If the old {old} can't be found, the check fails even after an update."
    has_times = found.plan.stored and found.plan.stored.reference and found.plan.is_on_the_same_work(Against.OLD_SIDE)
    return remedy + (
        "; or use the coarser --ort-method=stored." if has_times else "; or start a new baseline with --ort-update."
    )


def _undecided(found: Conclusion) -> str:
    answers = behind_the_verdict(found)
    first, machine = answers[0], "runner" if found.policy.in_ci else "machine"
    metric, limit = first.check.metric, first.check.limit
    match first.reason, first.found:
        case checks.GeneratorBehind(per_s), _:
            return (
                f"Not judged: the gate's own generator of load fell behind at {format_rate(per_s)}, so the latencies "
                f"would be its own. Lower the rate, or use a quieter {machine}."
            )
        case checks.NeitherKeepsUp(per_s, served_per_s), _:
            return (
                f"Not judged: neither version can keep up at {format_rate(per_s)} on this {machine}. The new one "
                f'served {format_rate(served_per_s)}. Lower the rate, or give it as a share, as in rate="70%".'
            )
        case _, None:
            return (
                f"Not judged: {metric} needs {CALLS_TO_GATE[metric]} calls in a process, and there was no time for "
                "them. Raise --ort-max-time, or gate a lower percentile."
            )
        case checks.MachineBusy(taken), _:
            return (
                f"Not judged: this {machine} is too busy to judge {figures.label_of(metric)}, which is over its limit. "
                f"Other work took {taken:.0%} of its time. Run it again when the {machine} is quieter."
            )
        case _, TrackedChange():
            return (
                f"Not judged: time ran out with {_figure(first, found)}. It differs from one process to the next. "
                "Seed it, widen its limit, or raise --ort-max-time."
            )
        case _, float(figure):
            return (
                f"Not judged: one process had a {metric} of {metric.show(figure)}, over its budget of "
                f"{metric.show(limit)}. There was no time to confirm that in another; raise --ort-max-time."
            )
        case checks.MachineSlower(slowdown), _:
            pace = f"{slowdown:.1f} times" if slowdown >= _SAID_IN_TIMES else f"{slowdown - 1:.0%}"
            return f"Not judged: this {machine} is {pace} slower than usual. {_what_is_at_stake(found)}"
        case checks.CoresMayDiffer(), _:
            return (
                f"Not judged: it is slower than its stored times, with {_figures(answers, found)}. With several "
                f"threads, the cores that this {machine} was given could explain that. Gate one thread too."
            )
        case checks.MachineFaster(hidden), _:
            return (
                f"Not judged: this {machine} is faster than usual, and the case hasn't gained as much. "
                f"That could hide a slowdown of {format_change(hidden)}."
            ) + unless_updating("Record new times with --ort-update on a quiet machine.", found.is_updating)
        case checks.NearTheLimit(), Ratio():
            ruled_out = figures.ruled_out(reading_of(first, found))
            return f"Stopped early, with {ruled_out}: {_figures(answers, found)}. To go on, add --ort-strict."
        case _, Ratio(value, low, high) if found.plan.method is Method.REPLAY:
            smallest = (
                (1 - limit) * value / (high or value) if metric.more_is_better else (1 + limit) * value / (low or value)
            )
            return (
                f"Not judged: time ran out with {_figures(answers, found)}. It showed "
                f"{figures.ruled_out(reading_of(first, found))}. In this much noise, only a change beyond "
                f"{format_change(smallest)} could have failed. Raise --ort-max-time, or use a quieter {machine}."
            )
        case _:
            return f"Not judged: it seems slower, but stored times need {WATCH_S:g} s to be sure. Raise --ort-max-time."


def _what_is_at_stake(found: Conclusion) -> str:
    if found.plan.changes:
        return "That could explain the whole change. Run it again later."
    if found.sessions is None:
        return "The model and onnxruntime haven't changed."
    return "The code, its models and its packages haven't changed."


# The old and the new figure behind each check, and which check decided the case.


def readings_of(found: Conclusion) -> list[Reading]:
    deciding = next(iter(behind_the_verdict(found)), None)
    return [
        replace(reading_of(answer, found), decides=answer is deciding)
        for answer in found.judgement.answers
        if answer.found is not None or (answer is deciding and answer.state is State.UNDECIDED)
    ]


def behind_the_verdict(found: Conclusion) -> list[Answer]:
    """The answers that give the case its verdict. The one that tells a reader most comes first."""
    judgement = found.judgement
    return sorted(
        (answer for answer in judgement.answers if verdict_of(answer, found.plan) is judgement.verdict),
        key=lambda answer: (
            answer.is_accepted,
            answer.check.against is not judgement.reported,
            answer.telling_rank,
        ),
    )


def reading_of(answer: Answer, found: Conclusion) -> Reading:
    check = answer.check
    reading = Reading(metric=check.metric.value, against=check.against.value, limit=check.limit)
    if check.against is not Against.STORED_TIMES:
        reading = replace(reading, load=figures.load_of(check.metric, loads_behind(answer, found)))
    match answer.found:
        case Ratio() as ratio:
            return _compared(reading, answer, ratio, found)
        case OutputDifference(_, amount):
            return replace(reading, after=rounded(min(amount, LARGEST_DIFFERENCE)))
        case TrackedChange(old, new):
            ratio_of_both = rounded(new / old) if old > 0 and 1e-9 < new / old < 1e9 else None
            return replace(
                reading, metric=check.name, track=str(check.track), before=old, after=new, ratio=ratio_of_both
            )
        case MovedNodes() as nodes:
            return replace(reading, after=nodes.amount)
        case float(figure):
            runs = 1 if check.metric is Metric.SIZE else len(found.evidence.runs)
            return replace(reading, after=check.metric.rounded(figure), runs=runs)
    return reading


def loads_behind(answer: Answer, found: Conclusion) -> list[Traffic]:
    """What today's side showed under load, in the processes that an answer rests on."""
    replay = found.evidence.replays.get(answer.check.against)
    return [new for _, new in replay.loads] if replay else figures.alone(found.evidence)


def _compared(reading: Reading, answer: Answer, ratio: Ratio, found: Conclusion) -> Reading:
    """A replay measures a ratio more exactly than either figure, so its old figure is worked out from the ratio."""
    metric, against, plan = answer.check.metric, answer.check.against, found.plan
    before: float | None = None
    after: float | None
    if metric is Metric.SIZE:
        before, after = old_size(plan, found.evidence), plan.size_bytes
    elif metric is Metric.FEED:
        worst = found.judgement.feeds[against][0]
        after, reading = worst.new_ms, replace(reading, feed=worst.label)
    elif times := answer.times:
        before, after = times.old_ms if times.machine == 1 else None, times.new_ms
    elif against is Against.STORED_TIMES and plan.stored:
        before, after = stored_figure(metric, plan.stored), best_of(found.evidence.runs, metric)
        reading = replace(reading, runs=len(found.evidence.runs))
    elif metric in plan.under_load and metric in LATENCIES and (loads := loads_behind(answer, found)):
        # The old figure is derived, so the new one must be of the same processes.
        after = statistics.median(figure_of(metric, one.times_ns) for one in loads) / 1e6
    else:
        after = (metric is Metric.MEMORY and found.figures.get(Metric.DEVICE_MEMORY)) or found.figures.get(metric)
    if metric is Metric.MEMORY_GROWTH or (metric in MEMORIES and against is not Against.STORED_TIMES):
        before, after = (figure and max(figure, LEAST_MEMORY) for figure in (before, after))
    reading = replace(
        reading,
        ratio=rounded(ratio.value),
        low=ratio.low and rounded(ratio.low),
        high=ratio.high and rounded(ratio.high),
    )
    if not after:
        return reading
    if before:
        return replace(reading, before=before, after=metric.rounded(after))
    return replace(reading, before=rounded(after / ratio.value), after=metric.rounded(after), derived=True)
