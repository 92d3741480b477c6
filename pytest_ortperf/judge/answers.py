"""The third step of a case: one answer for every check, and the verdict that follows from them."""

from collections.abc import Iterator, Mapping, Sequence

from pytest_ortperf.domain import checks
from pytest_ortperf.domain.causes import describe_moved_nodes, moved_to_cpu
from pytest_ortperf.domain.checks import Against, Answer, Check, Ratio, State, not_made
from pytest_ortperf.domain.evidence import Evidence, best_of
from pytest_ortperf.domain.metrics import DECODING, GATED_WHERE_FOUND, OF_OUTPUTS, Metric
from pytest_ortperf.domain.notes import Note, NoteKind
from pytest_ortperf.domain.records import MachineEntry
from pytest_ortperf.domain.units import DERIVED, format_change, format_rate
from pytest_ortperf.domain.verdicts import Judgement, Method, Plan, Verdict
from pytest_ortperf.judge import exact, replay, stored

_WORST_FIRST = (
    *(Verdict.ERROR, Verdict.OVER_BUDGET, Verdict.REGRESSED, Verdict.INCOMPARABLE, Verdict.INCONCLUSIVE),
    *(Verdict.NEW, Verdict.OK, Verdict.IMPROVED, Verdict.UNCHANGED),
)


def judge(plan: Plan, evidence: Evidence) -> Judgement:
    answers = tuple(_answer(check, plan, evidence) for check in plan.checks)
    verdict = _worst_verdict(answers, plan)
    ratios = _ratios(plan, evidence, answers)

    def rank_of(against: Against) -> int:
        its_answers = [answer for answer in answers if answer.check.against is against]
        return _WORST_FIRST.index(_worst_verdict(its_answers, plan))

    reported = min(ratios, key=rank_of, default=None)
    feeds = {
        check.against: replay.feed_ratios(check, plan, evidence.replays[check.against])
        for check in plan.checks
        if check.metric is Metric.FEED and check.against in evidence.replays
    }
    notes = tuple(_remarks(plan, evidence, answers, ratios, verdict))
    return Judgement(verdict, answers, ratios, reported, notes, feeds)


def _worst_verdict(answers: Sequence[Answer], plan: Plan) -> Verdict:
    verdicts = filter(None, (verdict_of(answer, plan) for answer in answers))
    return min(verdicts, key=_WORST_FIRST.index, default=Verdict.UNCHANGED)


def needs_another_run(plan: Plan, evidence: Evidence) -> bool:
    """Whether stored times or budgets need another process of today's side alone. Every case has one."""
    is_stored_open = plan.method is Method.STORED and not stored.is_settled(plan, evidence)
    return is_stored_open or not exact.budgets_are_settled(plan, evidence)


def _answer(check: Check, plan: Plan, evidence: Evidence) -> Answer:
    if check.against is Against.BUDGET:
        return exact.budget(check, plan, evidence)
    if check.against is Against.CPU:
        if evidence.cpu_outputs is None:
            return not_made(check, checks.NoCpuKernel())
        return exact.outputs(check, evidence.cpu_outputs)
    if check.against is not Against.STORED_TIMES and plan.why_not_compared:
        return not_made(check, plan.why_not_compared)
    if check.against in plan.not_run:
        return not_made(check, checks.NoOldSide(plan.not_run[check.against]))
    if check.metric is Metric.TRACKED:
        return replay.answer_tracked(check, plan, evidence)
    if check.metric is Metric.SIZE:
        return exact.size(check, plan, evidence)
    if check.metric is Metric.PLACEMENT:
        return exact.placement(check, exact.old_placement(plan, evidence, check.against), evidence.placement)
    if check.against is Against.STORED_TIMES:
        return stored.answer(check, plan, evidence)
    if check.metric in OF_OUTPUTS:
        return exact.replayed_outputs(check, plan, evidence)
    return replay.answer_replayed(check, plan, evidence.replays[check.against])


def verdict_of(answer: Answer, plan: Plan) -> Verdict | None:
    """What one answer makes of its case. None if it has no bearing on it."""
    check = answer.check
    match answer.state, answer.reason:
        case State.FAILED, _:
            return Verdict.OVER_BUDGET if check.against.is_absolute else Verdict.REGRESSED
        case State.UNDECIDED, checks.NoStallSeen():
            return None
        case State.UNDECIDED, _:
            return Verdict.INCONCLUSIVE
        # A case is `ok` only if its latency was compared. Keeping a budget doesn't make it so.
        case State.PASSED, _ if check.metric is Metric.MEDIAN and not check.against.is_absolute:
            return Verdict.IMPROVED if answer.is_improvement else Verdict.OK
        case State.PASSED, _:
            return None
        case _, checks.NoBaseline():
            return Verdict.NEW
        case _, checks.NothingChanged() | checks.OnlyInputsChanged() | checks.NotTrackedBefore():
            return None
        # A tolerance on outputs asks for the old version's. The CPU's are a further check, where there are any.
        case _, checks.NoCpuKernel() if check.is_default:
            return None
        # The mean is always gated, and stored times can never show it. If that counted, no stored case could pass.
        case _, checks.NeedsReplay() if check.metric is Metric.MEAN:
            return None
        # These are gated where they can be. A note says when they couldn't.
        case _, checks.NeedsReplay() | checks.NotMeasurable() if check.is_default and check.metric in GATED_WHERE_FOUND:
            return None
        case _, checks.NeedsReplay() | checks.NotStored() | checks.NotMeasurable() if not check.against.is_absolute:
            return Verdict.INCOMPARABLE if plan.changes or plan.method is Method.REPLAY else None
        case _, checks.NoOldSide() | checks.NoStoredTimes():
            return Verdict.INCOMPARABLE
        case _:
            return Verdict.ERROR


def _ratios(plan: Plan, evidence: Evidence, answers: tuple[Answer, ...]) -> dict[Against, dict[Metric, Ratio]]:
    """A gated metric's is the one that decided its check."""
    ratios = {against: replay.ratios(found) for against, found in evidence.replays.items()}
    if plan.method is Method.STORED:
        ratios[Against.STORED_TIMES] = {}
    for answer in answers:
        if isinstance(answer.found, Ratio):
            ratios[answer.check.against][answer.check.metric] = answer.found
    size = exact.size_ratio(plan, evidence)
    if size:
        for by_metric in ratios.values():
            by_metric[Metric.SIZE] = size
    return ratios


# What the evidence shows that no check fails on, and that the user should still hear.


_NEW_TIMES = "--ort-update records new times."
# A change by this factor is worth a note in any metric.
_LARGE = 2.0
# So is this much memory, if it surely is this factor at least. A large model would hide it from the factor above.
_MUCH_MEMORY, _SURE_MEMORY = 100e6, 1.1
# One run against stored times has no interval, and a cold disk cache alone can slow a load several times.
_LARGE_AGAINST_STORED = {Metric.LOAD: 10.0, Metric.FIRST_RUN: 10.0, Metric.MEMORY: 3.0, Metric.THROUGHPUT: 5.0}
# Below these, a stored figure is mostly the cost of starting onnxruntime, and its ratios mean little.
_SMALL = {Metric.LOAD: 50.0, Metric.FIRST_RUN: 10.0, Metric.MEMORY: 10e6}


def _remarks(
    plan: Plan,
    evidence: Evidence,
    answers: Sequence[Answer],
    ratios: Mapping[Against, Mapping[Metric, Ratio]],
    verdict: Verdict,
) -> Iterator[Note]:
    if plan.method is Method.STORED:
        yield from _about_stored_times(plan, verdict)
    if plan.why_not_compared == checks.NothingChanged(inputs_differ=True):
        yield Note(
            "Nothing was compared: the times were stored for other input values.", NoteKind.STALE_TIMES, _NEW_TIMES
        )
    for answer in answers:
        # The mean follows the median unless it has a limit of its own, and stored times never show it.
        is_unasked = answer.check.is_default and (not plan.changes or answer.check.metric is Metric.MEAN)
        is_expected = is_unasked or answer.check.against in plan.not_run or answer.reason == checks.NothingChanged()
        if answer.state is State.NOT_MADE and answer.reason and plan.method is not Method.NONE and not is_expected:
            yield why_not_made(answer.check, answer.reason)
    load = evidence.runs[0].traffic if evidence.runs else None
    if load and load.per_s and not load.kept_up and not evidence.replays:
        yield Note(
            f"It can't keep up at {format_rate(load.per_s)} on this machine, "
            f"and served {format_rate(load.served_per_s)}. "
            "Its latencies are those of a queue that was still growing."
        )
    if verdict is not Verdict.REGRESSED:  # whose explanation says more
        yield from filter(None, (replayed.more_work for replayed in evidence.replays.values()))
    if any(answer.is_from_bursts for answer in answers):
        yield Note(
            "Its change at the rate is worked out from its capacity and its single calls, which vary far less. "
            "The calls at the rate itself looked no slower than allowed."
        )
    gated = {answer.check.metric for answer in answers if not answer.check.against.is_absolute}
    if ratios:
        against, by_metric = next(iter(ratios.items()))  # a second comparison would say the same again
        for metric, ratio in _large_changes(plan, evidence, against, by_metric):
            if metric not in gated and not _follows_latency(metric, ratio, by_metric[Metric.MEDIAN]):
                yield from _large_change(metric, ratio, plan, evidence)
    old_placement = exact.old_placement(plan, evidence, Against.OLD_SIDE)
    if Metric.PLACEMENT not in gated and old_placement and evidence.placement:
        moved = moved_to_cpu(old_placement, evidence.placement)
        if moved.amount:
            yield Note(f"{describe_moved_nodes(moved)}.")


def why_not_made(check: Check, reason: checks.Reason) -> Note:
    """For one check of a case that was otherwise compared."""
    advice = ""
    match reason:
        case checks.NeedsReplay():
            why = "stored times can't show it, and only a replay can"
        case checks.NotStored():
            why = "the baseline had no figure for it"
            advice = "--ort-update records one."
        case checks.NotTrackedBefore():
            why = "the old version doesn't report it"
        case checks.OnlyInputsChanged():
            why = "the two versions were fed different inputs"
        case checks.NoCpuKernel() if check.is_default:
            return Note(f"The CPU can't run this model, so its {check.metric} is compared only between versions.")
        case checks.NoCpuKernel():
            why = "a budget on it compares with the CPU, which can't run this model. Make it a tolerance"
        case _ if check.metric is Metric.MEMORY:
            why = (
                "it can't be read here. On a GPU, that takes one of NVIDIA's, the package nvidia-ml-py, and a call "
                "that is seen to use it. On Windows, no other program may be using it"
            )
        case _ if check.metric in DECODING and check.is_default:
            why = "one of the two versions has no first item, or no steps, to compare"
        case _ if check.metric in DECODING:
            why = "it needs a decoder with a cache, or a function that returns a generator. Set it for those only"
        case _ if check.metric is Metric.BLOCKING:
            why = "it needs a function that is async in both versions, and is called more than once"
        case _ if check.metric is Metric.FEED:
            why = "the two versions have no shapes or branches in common that could be timed apart"
        case _:
            why = "it can't be measured on this system"
    return Note(f"The limit on {check.name or check.metric} was not checked: {why}.", update_advice=advice)


def _about_stored_times(plan: Plan, verdict: Verdict) -> Iterator[Note]:
    if plan.obstacle:
        yield Note(f"Judged by stored times, which are coarser, since {plan.obstacle}.")
    if verdict is Verdict.IMPROVED and not plan.changes:
        yield Note(
            "Nothing recorded has changed: either the system is faster, or the times were recorded while the "
            "machine was busy. A later slowdown could hide in the gap.",
            NoteKind.STALE_TIMES,
            _NEW_TIMES,
        )


def _large_change(metric: Metric, ratio: Ratio, plan: Plan, evidence: Evidence) -> Iterator[Note]:
    replay = next(iter(evidence.replays.values()), None)
    if metric is Metric.MEMORY and replay and replay.memory_bytes:
        before, peak = replay.memory_bytes
        if abs(peak - before) >= _SMALL[metric]:
            yield _changed_a_lot(metric, metric.show_both(max(1, before), peak), peak / max(1, before))
        return
    after = plan.size_bytes if metric is Metric.SIZE else best_of(evidence.runs, metric)
    if after:
        is_exact = metric is Metric.SIZE or plan.method is Method.STORED
        both = metric.show_both(after / ratio.value, after)
        yield _changed_a_lot(metric, both if is_exact else DERIVED + both, ratio.value)


def _changed_a_lot(metric: Metric, figures: str, ratio: float) -> Note:
    change = format_change(ratio)
    return Note(f"{metric} changed a lot: {figures}, {change}. To gate it, add --ort-tolerance={metric}=20%.")


def _factor(ratio: float) -> float:
    return max(ratio, 1 / ratio)


def _large_changes(
    plan: Plan, evidence: Evidence, against: Against, ratios: Mapping[Metric, Ratio]
) -> Iterator[tuple[Metric, Ratio]]:
    for metric, ratio in ratios.items():
        large = _LARGE
        peaks = evidence.replays[against].memory_bytes if against in evidence.replays else None
        if metric is Metric.MEMORY and peaks and abs(peaks[1] - peaks[0]) >= _MUCH_MEMORY:
            large = _SURE_MEMORY
        if ratio.low and ratio.high and (ratio.low >= large or ratio.high <= 1 / large):
            yield metric, ratio
    if against is Against.STORED_TIMES and plan.stored:
        yield from _large_against_stored(plan.stored, evidence)


def _large_against_stored(entry: MachineEntry, evidence: Evidence) -> Iterator[tuple[Metric, Ratio]]:
    for metric, large in _LARGE_AGAINST_STORED.items():
        ratio = stored.ratio_to_stored(metric, evidence, entry)
        then = stored.stored_figure(metric, evidence, entry)
        if ratio and then and _factor(ratio) >= large and max(then, then * ratio) > _SMALL.get(metric, 0):
            yield metric, Ratio(ratio)


def _follows_latency(metric: Metric, ratio: Ratio, latency: Ratio) -> bool:
    """A first call and a throughput change with every call's time. That is no news."""
    expected = 1 / latency.value if metric.more_is_better else latency.value
    follows = metric.is_timed and metric is not Metric.LOAD
    return follows and min(1, expected) / _LARGE < ratio.value < max(1, expected) * _LARGE
