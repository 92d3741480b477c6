"""Which of two sets of limits or settings asks less."""

import math
from collections.abc import Iterator

from pytest_ortperf.config.project import relative_name
from pytest_ortperf.config.rules import OfTheMedian, Rules, in_effect
from pytest_ortperf.config.settings import Settings
from pytest_ortperf.domain.metrics import OF_PARTS, Metric
from pytest_ortperf.domain.results import Weakening
from pytest_ortperf.domain.text import without_secrets
from pytest_ortperf.domain.units import format_fraction
from pytest_ortperf.domain.verdicts import DEFAULT_MAX_TIME_S, Method


def in_rules(old: Rules, new: Rules, where: str) -> Iterator[Weakening]:
    def limit(what: str, before: str, after: str | None) -> Weakening:
        return Weakening(kind="limit", what=what, where=where, before=before, after=after)

    was, now = _tolerances(old, new), _tolerances(new, old)
    looser = {metric: (before, now.get(metric)) for metric, before in was.items() if now.get(metric, math.inf) > before}
    follows = all(isinstance(rules.tolerances[Metric.MEAN], OfTheMedian) for rules in (old, new))
    is_of_latency = {Metric.MEDIAN, Metric.MEAN} <= looser.keys() and follows
    for metric, (before, after) in looser.items():
        if not (is_of_latency and metric is Metric.MEAN):
            what = "tolerance" if is_of_latency and metric is Metric.MEDIAN else f"{metric} tolerance"
            yield limit(what, format_fraction(before), None if after is None else format_fraction(after))
    for metric, before in old.budget.items():
        after = new.budget.get(metric)
        if after is None or (after < before if metric.more_is_better else after > before):
            yield limit(f"{metric} budget", metric.show(before), None if after is None else metric.show(after))
    for name, was_tracked in old.track.items():
        tracked = new.track.get(name)
        if tracked is None or tracked.share > was_tracked.share or tracked.less_is_worse != was_tracked.less_is_worse:
            yield limit(f"track {name}", str(was_tracked), str(tracked) if tracked else None)
    if old.callers and (new.callers or 0) < old.callers:
        yield _setting("callers", where, str(old.callers), str(new.callers) if new.callers else None)
    if new.stored_tolerance > old.stored_tolerance:
        yield limit("stored_tolerance", format_fraction(old.stored_tolerance), format_fraction(new.stored_tolerance))
    if new.drift is not None and new.drift > (old.tolerances[Metric.MEDIAN] if old.drift is None else old.drift):
        yield limit("drift", "not set" if old.drift is None else format_fraction(old.drift), format_fraction(new.drift))
    if new.max_time and new.max_time < (old.max_time or DEFAULT_MAX_TIME_S):
        yield limit("max_time", f"{old.max_time or DEFAULT_MAX_TIME_S:g} s", f"{new.max_time:g} s")
    for name in ("strict", "placement"):
        if getattr(old, name) and not getattr(new, name):
            yield _setting(name, where, "true", "false")
    if new.method is not old.method and new.method is not Method.REPLAY:
        yield _setting("method", where, old.method or "auto", new.method or "auto")


def _tolerances(rules: Rules, other: Rules) -> dict[Metric, float]:
    """With the default of a metric that only the other rules name, where it has one."""
    defaults = {metric: rules.tolerance_like_latency(metric) for metric in OF_PARTS if metric in other.tolerance}
    return defaults | {metric: in_effect(tolerance) for metric, tolerance in rules.tolerances.items()}


def in_settings(old: Settings, new: Settings, where: str) -> Iterator[Weakening]:
    yield from in_rules(old.rules, new.rules, where)
    for name in ("update", "report_only", "changed"):
        if getattr(new, name) and not getattr(old, name):
            yield _setting(name, where, "false", "true")
    if old.code and not new.code:
        yield _setting("code", where, "true", "false")
    # Each of these chooses what the branch is compared with.
    for name in ("base", "against"):
        if (after := getattr(new, name)) and after != getattr(old, name):
            yield _setting(name, where, getattr(old, name) or "not set", without_secrets(after))
    if new.baselines != old.baselines:
        before, after = (relative_name(one.baselines, one.root) or str(one.baselines) for one in (old, new))
        yield _setting("baselines", where, before, after)
    if set(old.require_eps) - set(new.require_eps):
        before, after = (", ".join(provider.name for provider in one.require_eps) for one in (old, new))
        yield _setting("require_eps", where, before, after or None)


def _setting(what: str, where: str, before: str, after: str | None) -> Weakening:
    return Weakening(kind="setting", what=what, where=where, before=str(before), after=after and str(after))
