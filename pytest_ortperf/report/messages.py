"""The message of a case, and the readings that it rests on.

A message opens with a headline, which says what happened and why. Labelled rows follow: what changed, where the time
went, and the commands to run the case again or to accept it. A reading is the old and the new figure behind one check.
"""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from pytest_ortperf.domain import checks, errors
from pytest_ortperf.domain.causes import CodeExplanation, Findings, proof_in
from pytest_ortperf.domain.changes import (
    Change,
    OptionChanged,
    WorkloadChanged,
    changes_the_work,
    describe_changes,
)
from pytest_ortperf.domain.checks import Against, Answer, MovedNodes, OutputDifference, Ratio, State
from pytest_ortperf.domain.evidence import Traffic, best_of, figure_behind
from pytest_ortperf.domain.metrics import (
    CALLS_TO_GATE,
    LATENCIES,
    LEAST_BLOCKING_MS,
    LEAST_MEMORY,
    MEMORIES,
    Metric,
    TrackedChange,
)
from pytest_ortperf.domain.notes import unless_updating
from pytest_ortperf.domain.proof import Proof
from pytest_ortperf.domain.results import LARGEST_DIFFERENCE, Reading
from pytest_ortperf.domain.text import one_line, shell_command
from pytest_ortperf.domain.units import format_change, format_rate, rounded
from pytest_ortperf.domain.verdicts import Method, Remedy, Verdict
from pytest_ortperf.gate.cases import Conclusion
from pytest_ortperf.judge.answers import verdict_of, why_not_made
from pytest_ortperf.judge.exact import old_size
from pytest_ortperf.judge.stored import WATCH_S, least_against_stored, stored_figure
from pytest_ortperf.report import figures
from pytest_ortperf.report.causes import describe_cause, describe_why, explanation_rows
from pytest_ortperf.report.proof import describe_proof

_NOTHING_COMPARED = "Nothing was compared"
_NO_BASELINE = "There is no baseline for this case, and CI records none."
_GET_A_REPORT = "have this job write a report with --ort-json, and give that to `ortperf baselines accept`"
# A derived figure lies within this share of the least that counts.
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


def message(conclusion: Conclusion, commands: SuggestedCommands, base_ref: str | None) -> str:
    outcome = conclusion.outcome
    explanation = conclusion.explanation
    rows = [("changed", _what_changed(conclusion)), *_commit_rows(conclusion)]
    if explanation:
        rows += explanation_rows(explanation)
    if outcome.would_fail or outcome.accepted or explanation:
        # The reader's own export may be of another version.
        if conclusion.build and conclusion.policy.in_ci and outcome.would_fail:
            rows.append(("first", f"make the model on your machine, with `{one_line(conclusion.build)}`"))
        rows.append(("rerun", commands.rerun))
    if outcome.accepted and not conclusion.policy.update:
        rows.append(("accepted", f"this branch updated its baseline; the comparison is with {base_ref}"))

    match outcome.remedy:
        case Remedy.UPDATE:
            update = f"{commands.rerun} --ort-update"
            if conclusion.policy.in_ci:
                rows += _accepting_in_ci(commands.accept_report, update)
            else:
                rows.append(("accept", update))
        case Remedy.ACCEPT_THIS_RUN:
            rows.append(("update", _beyond_the_update(conclusion.judgement.answers)))
            rows += _accepting_in_ci(commands.accept_report, update=None)
        case Remedy.DROP_THE_BASE:
            rows.append(("accept", "to judge by the branch's own baseline instead, pass --ort-base=none"))
    return "\n".join([headline(conclusion), *labelled(rows)])


def labelled(rows: Sequence[tuple[str, str]]) -> list[str]:
    """A line for each row that has a text."""
    return [f"{label + ':':8} {text}" for label, text in rows if text]


def _what_changed(conclusion: Conclusion) -> str:
    plan = conclusion.plan
    is_slower_than_stored = conclusion.judgement.verdict is Verdict.REGRESSED and plan.method is Method.STORED
    if plan.changes or plan.obstacle or not is_slower_than_stored:
        return describe_changes(plan.changes)
    around_it = "; ".join(conclusion.context_changes)
    return around_it or "nothing that is recorded; look at the driver, the system or its libraries"


def _commit_rows(conclusion: Conclusion) -> list[tuple[str, str]]:
    rows = []
    for commit in conclusion.commits:
        name = commit.label if commit.count == 1 else f"{commit.count} commits, up to {commit.label}"
        text = f"{name}: {format_change(commit.ratio)} ({commit.share:.0%} of the slowdown)"
        if commit.proof:
            text += f". In that version, {describe_proof(commit.proof)}"
        rows.append(("from", text))

    merged = [commit for commit in conclusion.commits if commit.branch]
    if merged and not conclusion.policy.in_ci:
        share = min(1.0, sum(commit.share for commit in merged))
        branch = merged[0].branch
        flag = shell_command([f"--ort-base={branch}"])
        rows.append(("note", f"{share:.0%} of it was already on {branch}. To judge only your own change, add {flag}"))
    return rows


def _accepting_in_ci(accept_report: str | None, update: str | None) -> list[tuple[str, str]]:
    """Each command has a line to itself, so that it can be pasted."""
    if not accept_report:
        return [("accept", update or _GET_A_REPORT), ("then", "commit the baseline")]
    rows = [("accept", accept_report)]
    if update:
        rows.append(("or", update))
    rows.append(("then", "commit the baseline. The report is a file of this job: download it first."))
    return rows


def _beyond_the_update(answers: Sequence[Answer]) -> str:
    check = next(answer.check for answer in answers if answer.state is State.FAILED and not answer.is_accepted)
    label = check.name or figures.label_of(check.metric)
    if check.accepted_limit is None or check.accepted_limit <= check.limit:
        return f"this branch updated its baseline, but that update saw no such change in {label}"
    return (
        f"this branch updated its baseline, but that accepts a change in {label} only up to {check.accepted_limit:.1%}"
    )


# The headline.


def headline(conclusion: Conclusion) -> str:
    """A sentence for each thing that went wrong, the worst first. If nothing did, one for the latency."""
    plan = conclusion.plan
    verdict = conclusion.judgement.verdict
    by_verdict: dict[Verdict | None, list[Answer]] = {}
    for answer in conclusion.judgement.answers:
        by_verdict.setdefault(verdict_of(answer, plan), []).append(answer)

    sentences = [
        *(_not_compared(conclusion, answer) for answer in by_verdict.get(Verdict.ERROR, [])),
        *(_broken_limit(answer, conclusion) for answer in by_verdict.get(Verdict.OVER_BUDGET, [])),
        *_regressions(conclusion, by_verdict.get(Verdict.REGRESSED, [])),
        *(_not_compared(conclusion, answer) for answer in by_verdict.get(Verdict.INCOMPARABLE, [])),
    ]
    if sentences:
        return " ".join(dict.fromkeys(sentences))

    if verdict is Verdict.INCONCLUSIVE:
        lacks_a_baseline = Verdict.NEW in by_verdict and conclusion.policy.in_ci and conclusion.outcome.would_fail
        undecided = _undecided(conclusion)
        return f"{_NO_BASELINE} {undecided}" if lacks_a_baseline else undecided
    if verdict is Verdict.NEW:
        return _NO_BASELINE if conclusion.outcome.would_fail else "Recorded: there was no baseline."
    if plan.why_not_compared == checks.NothingChanged(since_the_base=True):
        return f"{_NOTHING_COMPARED}: this branch changes nothing that the case uses."
    if verdict is Verdict.UNCHANGED:
        why = _why_no_times(plan.why_not_compared == checks.NothingChanged(inputs_differ=True))
        return f"{_NOTHING_COMPARED}: nothing recorded has changed, and {why}."
    opening = "Improved" if verdict is Verdict.IMPROVED else "Within the limit"
    return f"{opening}: {_figure(behind_the_verdict(conclusion)[0], conclusion)}."


def _figure(answer: Answer, conclusion: Conclusion) -> str:
    reading = reading_of(answer, conclusion)
    row = figures.row_of(reading)
    remarks = [row.limit]
    if answer.check.against is Against.STORED_TIMES and answer.check.metric is not Metric.SIZE:
        remarks.append(figures.stored_times_text(answer.times) if answer.times else "against stored times")
    if answer.check.metric in MEMORIES and _shows(LEAST_MEMORY, reading):
        remarks.append(f"less than {LEAST_MEMORY / 1e6:g} MB counts as that much")
    if answer.check.metric is Metric.BLOCKING and _shows(LEAST_BLOCKING_MS, reading):
        remarks.append(f"less than {LEAST_BLOCKING_MS:g} ms counts as that much")
    return str(row._replace(limit=", ".join(remarks)))


def _shows(least: float, reading: Reading) -> bool:
    return any(abs(figure / least - 1) < _NEAR for figure in (reading.before, reading.after) if figure)


def _figures(answers: Sequence[Answer], conclusion: Conclusion) -> str:
    """The mean says nothing new beside the median, or beside the feed that slowed."""
    has_median = any(answer.check.metric in (Metric.MEDIAN, Metric.FEED) for answer in answers)
    shown = (answer for answer in answers if not (has_median and answer.check.metric is Metric.MEAN))
    return "; ".join(_figure(answer, conclusion) for answer in shown if isinstance(answer.found, Ratio))


def _broken_limit(answer: Answer, conclusion: Conclusion) -> str:
    check = answer.check
    match answer.found:
        case OutputDifference() as difference:
            whose = "the CPU's" if check.against is Against.CPU else "the old version's"
            return difference.describe(check.metric, whose, check.limit)
        case MovedNodes() as nodes:
            return f"{describe_cause(nodes)}."
        case _:
            return _over_budget(answer, conclusion)


def _over_budget(answer: Answer, conclusion: Conclusion) -> str:
    metric = answer.check.metric
    limit = answer.check.limit
    reading = reading_of(answer, conclusion)
    assert reading.after is not None
    if metric in conclusion.plan.under_load:
        behind = figures.falling_behind(loads_behind(answer, conclusion))
        if behind:
            return f"Over budget: {behind}, so its {metric} has no bound. The budget is {metric.show(limit)}."

    what = f"{metric} {reading.load or ''}".strip()
    best = f" in the best of {reading.runs} runs" if reading.runs > 1 else ""
    budget = figures.budget_text(metric, limit)
    return f"Over budget: {what} is {metric.show(reading.after)}{best}, and its budget is {budget}."


def _regressions(conclusion: Conclusion, failed: Sequence[Answer]) -> list[str]:
    """A sentence for outputs and placement, one for all tracked figures, and one for each comparison that failed."""
    sentences = []
    for answer in failed:
        if not isinstance(answer.found, Ratio | TrackedChange):
            proof = _proof_about([answer], conclusion)
            sentences += [_broken_limit(answer, conclusion), *([f"{describe_proof(proof)}."] if proof else [])]

    tracked = [answer for answer in failed if answer.check.track]
    if tracked:
        measured = "; ".join(dict.fromkeys(_figure(answer, conclusion) for answer in tracked))
        why = describe_why(_proof_about(tracked, conclusion), None)
        sentences.append(f"Regressed: {figures.join_present('; ', why, _gain_in_speed(conclusion) + measured)}.")

    for against in (Against.OLD_SIDE, Against.SAME_WORK, Against.STORED_TIMES):
        answers = [answer for answer in failed if answer.check.against is against and isinstance(answer.found, Ratio)]
        if answers:
            sentences.append(_regression(conclusion, against, answers))
    return sentences


def _regression(conclusion: Conclusion, against: Against, answers: Sequence[Answer]) -> str:
    metrics = {answer.check.metric for answer in answers}
    explanation = conclusion.explanation
    unexplained = (Metric.SIZE,) if isinstance(explanation, CodeExplanation) else NOT_IN_A_PROFILE
    cause = explanation.cause if explanation and metrics.difference(unexplained) else None

    measured = _figures(answers, conclusion)
    if metrics == {Metric.MEAN} and not (isinstance(cause, Findings) and cause.adds_up):
        measured += ", so some calls are much slower than the typical one"

    workload = next((change for change in conclusion.plan.changes if isinstance(change, WorkloadChanged)), None)
    if against is Against.OLD_SIDE and workload and metrics != {Metric.SIZE}:
        cause = workload

    opening = "Regressed"
    if against is Against.SAME_WORK:
        opening += f" with both versions on today's {_work_that_changed(conclusion.plan.changes)}"
    why = describe_why(_proof_about(answers, conclusion), cause)
    behind = figures.falling_behind(loads_behind(answers[0], conclusion))
    return f"{opening}: {figures.join_present('; ', why, behind, measured)}."


def _proof_about(answers: Sequence[Answer], conclusion: Conclusion) -> Proof | None:
    """Only one check gets a proof, and the comparison on the same work comes first."""
    proof = proof_in(conclusion.explanation)
    against = Against.SAME_WORK if conclusion.judgement.failed(Against.SAME_WORK) else Against.OLD_SIDE
    metrics = [answer.check.metric for answer in answers if answer.check.against is against]
    return proof if proof and proof.metric in metrics else None


def _gain_in_speed(conclusion: Conclusion) -> str:
    """What a worse figure was traded for, to open a sentence. Empty unless it is surely faster."""
    gains = [
        answer.found
        for answer in conclusion.judgement.answers
        if answer.is_improvement and answer.check.metric is Metric.MEDIAN
    ]
    ratio = gains[0] if gains else None
    if not isinstance(ratio, Ratio):
        return ""
    if 1 / ratio.value >= _SAID_IN_TIMES:
        return f"{1 / ratio.value:.1f} times faster, "
    return f"{1 - ratio.value:.0%} faster, "


def _work_that_changed(changes: Sequence[Change]) -> str:
    match next(filter(changes_the_work, changes), None):
        case OptionChanged(name=name):
            return name
        case WorkloadChanged():
            return "inputs"
    return "test"


def _why_no_times(inputs_differ: bool) -> str:
    if inputs_differ:
        return "the inputs differ from those that were timed"
    return "no times are stored for this kind of machine"


def _not_compared(conclusion: Conclusion, answer: Answer) -> str:
    match answer.reason:
        case checks.NoOldSide(obstacle) if conclusion.plan.method is Method.REPLAY:
            remedy = "" if conclusion.is_updating else _remedy(conclusion, obstacle)
            return f"The two versions weren't compared on the same work: {obstacle}. {remedy}".rstrip()
        case checks.NoOldSide(obstacle):
            return f"{_NOTHING_COMPARED}: {obstacle}. {_remedy(conclusion, obstacle)}".rstrip()
        case checks.NoStoredTimes(inputs_differ):
            text = f"{_NOTHING_COMPARED}: stored times were asked for, and {_why_no_times(inputs_differ)}."
            return text + unless_updating("Record some with --ort-update.", conclusion.is_updating)
        case reason:
            return why_not_made(answer.check, reason or checks.NotMeasurable()).shown(conclusion.is_updating)


def _remedy(conclusion: Conclusion, obstacle: errors.Unobtainable) -> str:
    """What to do about an old version that can't be run. Empty if nothing need be done."""
    is_accepted = conclusion.outcome.accepted
    if isinstance(obstacle, errors.OldSideStopped) and not is_accepted:
        return "Run it again. If it needs more time, raise --ort-timeout."
    if isinstance(obstacle, errors.NotRebuilt) and not is_accepted:
        return _how_to_rebuild(obstacle)
    if isinstance(obstacle, errors.NotKeptApart) and obstacle.remedy and not is_accepted:
        or_accept = " Or accept this change with --ort-update." if conclusion.policy.uses_baselines else ""
        return obstacle.remedy + or_accept

    if not conclusion.policy.uses_baselines:
        return "Compare with a version that runs here and does the same work."
    if conclusion.is_updating and is_accepted:
        return "The baseline starts again from the new version."
    if obstacle.is_lasting:
        return "" if conclusion.outcome.accepted else "If that is intended, start a new baseline with --ort-update."

    missing, remedy = _how_to_obtain(obstacle)
    if conclusion.is_updating or conclusion.outcome.remedy is Remedy.DROP_THE_BASE:
        return f"{remedy}. If the old {missing} can't be found, the check fails even after an update."
    plan = conclusion.plan
    if plan.stored and plan.stored.reference and plan.is_on_the_same_work(Against.OLD_SIDE):
        return f"{remedy}; or use the coarser --ort-method=stored."
    return f"{remedy}; or start a new baseline with --ort-update."


def _how_to_rebuild(obstacle: errors.NotRebuilt) -> str:
    if isinstance(obstacle, errors.BuildFailed):
        if not obstacle.is_lasting:
            return "Run it again, with more memory or time."
        return (
            "That command must work in a fresh clone, so it must fetch whatever git lacks. "
            "Once it does on this branch, accept the change with --ort-update."
        )
    remedy = 'Set `build` in [tool.ortperf] to a command that builds it in a fresh clone, as in build = "make".'
    if isinstance(obstacle, errors.DataNotRebuilt):
        remedy += " If this change leaves the file as it was, accept it with --ort-update."
    elif isinstance(obstacle, errors.NoWayToBuild):
        remedy += " If the project doesn't make it, record a baseline with --ort-update, and commit that."
    return remedy


def _how_to_obtain(obstacle: errors.Unobtainable) -> tuple[str, str]:
    """Which part of the old version is missing, and what would bring it."""
    match obstacle:
        case errors.ModelUnreachable():
            return "model", "Fix that, and run again"
        case errors.ModelNotInTheStore():
            return "model", "Record each model with this store set, so that it is uploaded"
        case errors.ModelNotFound():
            return "model", "Keep old models in git or in an --ort-store, or set `build` to what exports them"
        case errors.CodeNotFound():
            return "code", "Commit the code together with its baseline"
        case errors.PackageNotFound():
            return "package", "Make your package index reachable, and run again"
        case _:
            return "runtime", "Make the old runtime available (`ortperf runtimes sync` with a network)"


def _undecided(conclusion: Conclusion) -> str:
    """Why the case is inconclusive, and what would decide it."""
    answers = behind_the_verdict(conclusion)
    first = answers[0]
    metric = first.check.metric
    limit = first.check.limit
    machine = "runner" if conclusion.policy.in_ci else "machine"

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
                f"Not judged: time ran out with {_figure(first, conclusion)}. It differs from one process to the next. "
                "Seed it, widen its limit, or raise --ort-max-time."
            )
        case _, float(figure):
            return (
                f"Not judged: one process had a {metric} of {metric.show(figure)}, over its budget of "
                f"{metric.show(limit)}. There was no time to confirm that in another; raise --ort-max-time."
            )
        case checks.MachineSlower(slowdown), _:
            pace = f"{slowdown:.1f} times" if slowdown >= _SAID_IN_TIMES else f"{slowdown - 1:.0%}"
            return f"Not judged: this {machine} is {pace} slower than usual. {_what_is_at_stake(conclusion)}"
        case checks.CoresMayDiffer(), _:
            return (
                f"Not judged: it is slower than its stored times, with {_figures(answers, conclusion)}. With several "
                f"threads, the cores that this {machine} was given could explain that. Gate one thread too."
            )
        case checks.MachineFaster(hidden), _:
            return (
                f"Not judged: this {machine} is faster than usual, and the case hasn't gained as much. "
                f"That could hide a slowdown of {format_change(hidden)}."
            ) + unless_updating("Record new times with --ort-update on a quiet machine.", conclusion.is_updating)
        case checks.NearTheLimit(), Ratio():
            ruled_out = figures.ruled_out(reading_of(first, conclusion))
            return f"Stopped early, with {ruled_out}: {_figures(answers, conclusion)}. To go on, add --ort-strict."
        case _, Ratio(value, low, high) if conclusion.plan.method is Method.REPLAY:
            # The ratio at which an interval of this width would lie wholly beyond the limit.
            if metric.more_is_better:
                smallest = (1 - limit) * value / (high or value)
            else:
                smallest = (1 + limit) * value / (low or value)
            return (
                f"Not judged: time ran out with {_figures(answers, conclusion)}. It showed "
                f"{figures.ruled_out(reading_of(first, conclusion))}. In this much noise, only a change beyond "
                f"{format_change(smallest)} could have failed. Raise --ort-max-time, or use a quieter {machine}."
            )
        case _:
            return f"Not judged: it seems slower, but stored times need {WATCH_S:g} s to be sure. Raise --ort-max-time."


def _what_is_at_stake(conclusion: Conclusion) -> str:
    if conclusion.plan.changes:
        return "That could explain the whole change. Run it again later."
    if conclusion.sessions is None:
        return "The model and onnxruntime haven't changed."
    return "The code, its models and its packages haven't changed."


# The old and the new figure behind each check, and which check decided the case.


def readings_of(conclusion: Conclusion) -> list[Reading]:
    deciding = next(iter(behind_the_verdict(conclusion)), None)
    return [
        replace(reading_of(answer, conclusion), decides=answer is deciding)
        for answer in conclusion.judgement.answers
        if answer.found is not None or (answer is deciding and answer.state is State.UNDECIDED)
    ]


def behind_the_verdict(conclusion: Conclusion) -> list[Answer]:
    """The answers that give the case its verdict. The one that tells a reader most comes first."""
    judgement = conclusion.judgement
    return sorted(
        (answer for answer in judgement.answers if verdict_of(answer, conclusion.plan) is judgement.verdict),
        key=lambda answer: (
            answer.is_accepted,
            answer.check.against is not judgement.reported,
            answer.telling_rank,
        ),
    )


def reading_of(answer: Answer, conclusion: Conclusion) -> Reading:
    check = answer.check
    reading = Reading(metric=check.metric.value, against=check.against.value, limit=check.limit)
    if check.against is not Against.STORED_TIMES:
        reading = replace(reading, load=figures.load_of(check.metric, loads_behind(answer, conclusion)))
    match answer.found:
        case Ratio() as ratio:
            return _compared(reading, answer, ratio, conclusion)
        case OutputDifference(_, amount):
            return replace(reading, after=rounded(min(amount, LARGEST_DIFFERENCE)))
        case TrackedChange(old, new):
            has_a_ratio = old > 0 and 1e-9 < new / old < 1e9
            change = rounded(new / old) if has_a_ratio else None
            return replace(reading, metric=check.name, track=str(check.track), before=old, after=new, ratio=change)
        case MovedNodes() as nodes:
            return replace(reading, after=nodes.amount)
        case float(figure):
            runs = 1 if check.metric is Metric.SIZE else len(conclusion.evidence.runs)
            return replace(reading, after=check.metric.rounded(figure), runs=runs)
    return reading


def loads_behind(answer: Answer, conclusion: Conclusion) -> list[Traffic]:
    """What the new version showed under load, in the processes that an answer rests on."""
    replay = conclusion.evidence.replays.get(answer.check.against)
    return [new for _, new in replay.loads] if replay else figures.loads_alone(conclusion.evidence)


def _compared(reading: Reading, answer: Answer, ratio: Ratio, conclusion: Conclusion) -> Reading:
    """A replay measures a ratio more exactly than either figure, so its old figure is worked out from the ratio."""
    metric = answer.check.metric
    against = answer.check.against
    plan = conclusion.plan
    before: float | None = None
    after: float | None
    if metric is Metric.SIZE:
        before = old_size(plan, conclusion.evidence)
        after = plan.size_bytes
    elif metric is Metric.FEED:
        worst = conclusion.judgement.feeds[against][0]
        after = worst.new_ms
        reading = replace(reading, feed=worst.label)
    elif answer.times:
        if answer.times.machine == 1:  # or else the stored time would disagree with the ratio
            before = answer.times.old_ms
        after = answer.times.new_ms
    elif against is Against.STORED_TIMES and plan.stored:
        before = stored_figure(metric, conclusion.evidence, plan.stored)
        after = best_of(conclusion.evidence.runs, metric)
        reading = replace(reading, runs=len(conclusion.evidence.runs))
    else:
        after = _new_figure_of_a_replay(answer, conclusion)

    # The ratio counted a smaller figure as this much. The figures that are shown must agree with it.
    least = least_against_stored(metric) if against is Against.STORED_TIMES else metric.least
    before, after = (max(figure, least) if figure else figure for figure in (before, after))

    shown = figures.rounded_ratio(ratio)
    reading = replace(reading, ratio=shown.value, low=shown.low, high=shown.high)
    if not after:
        return reading
    if before:
        return replace(reading, before=before, after=metric.rounded(after))
    return replace(reading, before=rounded(after / ratio.value), after=metric.rounded(after), derived=True)


def _new_figure_of_a_replay(answer: Answer, conclusion: Conclusion) -> float | None:
    metric = answer.check.metric
    if metric in conclusion.plan.under_load and metric in LATENCIES:
        loads = loads_behind(answer, conclusion)
        if loads:  # the old figure is derived, so the new one must be of the same processes
            return figures.latency_under(loads, metric)
    return conclusion.figures.get(figure_behind(metric, conclusion.evidence.runs))
