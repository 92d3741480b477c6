"""Finding how a branch has weakened the gate itself.

Three things are held against the base's: the settings in pyproject.toml, our flags in workflows and scripts, and the
cases that pytest collects, with their markers. What can't be compared is reported too.
"""

import contextlib
import math
import os
import posixpath
import re
import tomllib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from pytest_ortperf.config.flags import FLAGS
from pytest_ortperf.config.project import relative_name
from pytest_ortperf.config.rules import OfTheMedian, Rules, in_effect
from pytest_ortperf.config.settings import Settings, our_table, read_pyproject, settings_from
from pytest_ortperf.domain.errors import OrtperfError, UsageError
from pytest_ortperf.domain.metrics import GATED_WHERE_FOUND, Metric
from pytest_ortperf.domain.results import Weakening
from pytest_ortperf.domain.text import decode, without_secrets
from pytest_ortperf.domain.units import format_fraction
from pytest_ortperf.domain.verdicts import DEFAULT_MAX_TIME_S, Method
from pytest_ortperf.gate.other_commit import OtherCommit
from pytest_ortperf.gate.project import Project
from pytest_ortperf.store import baselines
from pytest_ortperf.targets.code.collecting import FoundTest, Listing
from pytest_ortperf.versions.version import Version

_PYPROJECT = "pyproject.toml"


class Seen(NamedTuple):
    """What this run saw of the branch's cases, by their ids."""

    ids: Collection[str]
    skipped: Collection[str]
    """By their tests, and not for want of a provider."""
    former_ids: Mapping[str, str]
    """Of those that were judged by a record of another id."""


def find_weakenings(project: Project, given_flags: Mapping[str, Any], seen: Seen) -> list[Weakening]:
    try:
        commit = _base_commit(project, given_flags)
        return _Branch(project, commit).weakenings(seen) if commit else []
    except OrtperfError as error:
        return [_not_checked("the base", f"its settings. {error}")]


def _base_commit(project: Project, given_flags: Mapping[str, Any]) -> str | None:
    """A branch can change `base` and `against` in its own pyproject.toml, so a pull request's base comes first."""
    settings = project.settings
    if "base" not in given_flags and (settings.base or settings.against):
        with contextlib.suppress(UsageError):  # the setting may be there because that base can't be found
            base = baselines.find_base(project.repository, None)
            if base:
                return base.commit
    return project.baselines.base.commit if project.baselines.base else None


def _not_checked(where: str, what: str) -> Weakening:
    return Weakening(kind="not_checked", what=what, where=where)


class _Branch:
    def __init__(self, project: Project, commit: str) -> None:
        self._project = project
        self._commit = commit
        self._root = project.settings.root
        self._repository = project.repository
        old_text = decode(self._repository.read(commit, _PYPROJECT) or b"", _PYPROJECT, "utf-8-sig")
        try:
            self._old_table = our_table(tomllib.loads(old_text), self._root)
        except tomllib.TOMLDecodeError as error:
            raise UsageError(f"Its {_PYPROJECT} is not valid TOML: {error}.") from None
        self._new_table = our_table(read_pyproject(self._root), self._root)

    def _settings(self, table: Mapping[str, Any], given: Mapping[str, Any]) -> Settings:
        return settings_from(table, given, self._root, self._root)

    def weakenings(self, seen: Seen) -> list[Weakening]:
        """What was done to the whole project is said once, and not again for each case."""
        project = self._project
        # Without this run's flags, which are the same for both.
        old, new = self._settings(self._old_table, {}), self._settings(self._new_table, {})
        folder = relative_name(old.baselines, self._root)
        files = project.baselines.at_commit(self._commit, folder).readable()[0] if folder else {}
        # A branch that sets the gate up weakens nothing with its settings.
        found = [*in_settings(old, new, _PYPROJECT), *self._in_flags()] if files or self._old_table else []
        said = {(weakening.what, weakening.before, weakening.after) for weakening in found}
        commit = project.other_commit
        if commit is None or commit.version.commit != self._commit:
            commit = project.commit_of(Version("the base", self._commit))
        of_cases = in_cases(project, commit, seen, [case_id for file in files.values() for case_id in file])
        found += [
            weakening for weakening in of_cases if (weakening.what, weakening.before, weakening.after) not in said
        ]
        return list({(weakening.what, weakening.where, weakening.after): weakening for weakening in found}.values())

    def _changed(self, *patterns: str) -> list[str]:
        """The files that differ from the base's, from the project's root."""
        names = self._repository.lines(
            "diff", "-z", "--name-only", "--no-renames", self._commit, "--", *patterns, separator="\0"
        )
        prefix = self._repository.text("rev-parse", "--show-prefix") or "."
        return [posixpath.relpath(name, prefix) for name in names]

    def _versions(self, path: str) -> tuple[bytes, bytes]:
        today = (self._root / path).read_bytes() if os.path.isfile(self._root / path) else b""
        return self._repository.read(self._commit, path) or b"", today

    def _in_flags(self) -> Iterator[Weakening]:
        """Over all files together, so that a flag that has only moved is no change."""
        old: Counter[Flag] = Counter()
        new: Counter[Flag] = Counter()
        paths = []
        for path in self._changed(*FILES):
            before, after = (flags_in(path, data) for data in self._versions(path))
            old += before
            new += after
            if before != after:
                paths.append(path)
        gone = list(old - new)
        added = list(new - old)
        where = ", ".join(paths)

        for name in SELECTING:
            values_gone = ", ".join(flag.value for flag in gone if flag.name == name) or None
            values_added = ", ".join(flag.value for flag in added if flag.name == name) or None
            # Naming a case leaves the others out. Each of the other flags loses cases by losing a value.
            narrows = values_added if name == "case" else values_gone
            if narrows:
                yield Weakening(
                    kind="setting", what=f"--ort-{name}", where=where, before=values_gone, after=values_added
                )
        # The added flags may be in several commands, so each gets to be the last one, which wins.
        orders = [[*added, last] for last in added] or [[]]
        try:
            was = self._settings(self._new_table, as_given(gone))
            for flags in orders:
                yield from in_settings(was, self._settings(self._new_table, as_given(flags)), where)
        except UsageError:  # a value may be a variable of the shell
            yield _not_checked(where, "the --ort- flags, which have changed")


# The cases that pytest collects at the base, against those that it collects on the branch.


def in_cases(project: Project, commit: OtherCommit, seen: Seen, recorded: Collection[str]) -> Iterator[Weakening]:
    """`recorded` are the ids in the base's baselines. Collecting takes processes, so it needs a reason."""
    is_edited = bool(commit.diff.in_substance)
    if is_edited and seen.skipped:
        tried = commit.lister(commit.version, list(seen.skipped)).listing()
        yield from (Weakening(kind="removed", what=case_id) for case_id in tried.reached)
        if not tried.is_whole:
            yield Weakening(kind="not_checked", what="the tests that skip on this branch", where="the base")
    has_unseen_records = bool(set(recorded).difference(seen.ids))
    if not (commit.may_have_other_cases or (is_edited and has_unseen_records)):
        return
    with contextlib.closing(commit.lister(None)) as todays:
        old, new = commit.listing, todays.listing()
    if not (old.is_whole and new.is_whole):
        where = "this branch" if old.is_whole else "the base"
        yield Weakening(kind="not_checked", what="its cases, since pytest couldn't collect them all", where=where)
    successors = _successors(project, commit, old, new, seen)
    for was in old.tests:
        now = successors.get(was.id)
        if now:
            yield from _in_a_case(was, now)
        elif new.is_whole:
            yield Weakening(kind="removed", what=was.id)


def _successors(project: Project, commit: OtherCommit, old: Listing, new: Listing, seen: Seen) -> dict[str, FoundTest]:
    """By its id at the base, what each case is now. It may have been renamed, or have moved."""
    successors = {test.id: test for test in new.tests}
    successors |= {former: successors[case_id] for case_id, former in seen.former_ids.items() if case_id in successors}
    renames = project.repository.renames(commit.version.commit or "HEAD")

    def likeness(test: FoundTest) -> tuple[object, ...]:
        model = test.case.model.name if test.case.model else None
        parameters = test.id.removeprefix(test.owner).partition("[")[2].removesuffix(f"{test.case.label}]")
        return test.body, parameters, test.case.configuration, renames.get(model or "", model)

    old_ids = {test.id for test in old.tests}
    added: dict[object, list[FoundTest]] = {}
    for test in new.tests:
        if test.id not in old_ids:
            added.setdefault(likeness(test), []).append(test)
    for was in old.tests:
        if was.id not in successors and added.get(likeness(was)):
            successors[was.id] = added[likeness(was)].pop(0)
    return successors


def _in_a_case(was: FoundTest, now: FoundTest) -> Iterator[Weakening]:
    where = now.id.rpartition("[")[0] if now.id.endswith("]") else now.id
    yield from in_rules(was.case.rules, now.case.rules, where)
    if "xfail" in now.markers - was.markers:
        yield Weakening(kind="setting", what="xfail", where=where, before="false", after="true")
    for name in ("rate", "idle"):  # which set the conditions that it is judged under
        before = was.case.options.get(name)
        if before and name not in now.case.options:
            yield Weakening(kind="setting", what=name, where=where, before=before)


# Which of two sets of limits or settings asks less.


def in_rules(old: Rules, new: Rules, where: str) -> Iterator[Weakening]:
    def limit(what: str, before: str, after: str | None) -> Weakening:
        return Weakening(kind="limit", what=what, where=where, before=before, after=after)

    def loosened(what: str, before: float, after: float | None, show: Callable[[float], str]) -> Weakening:
        if after is None:
            return limit(what, show(before), None)
        shown = limit(what, show(before), show(after))
        return msgspec.structs.replace(shown, old_limit=float(before), new_limit=float(after))

    was = _tolerances(old, new)
    now = _tolerances(new, old)
    looser = [metric for metric in was if now.get(metric, math.inf) > was[metric]]
    mean_follows_the_median = all(isinstance(rules.tolerances[Metric.MEAN], OfTheMedian) for rules in (old, new))
    # Then the user has changed one setting, and hears of it once.
    is_one_change = mean_follows_the_median and Metric.MEDIAN in looser and Metric.MEAN in looser
    if is_one_change:
        looser.remove(Metric.MEAN)
    for metric in looser:
        what = "tolerance" if is_one_change and metric is Metric.MEDIAN else f"{metric} tolerance"
        yield loosened(what, was[metric], now.get(metric), format_fraction)
    for metric, before in old.budget.items():
        after = new.budget.get(metric)
        if after is None or (after < before if metric.more_is_better else after > before):
            yield loosened(f"{metric} budget", before, after, metric.show)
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
    defaults = {metric: rules.default_for(metric) for metric in GATED_WHERE_FOUND if metric in other.tolerance}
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
        after = getattr(new, name)
        if after and after != getattr(old, name):
            yield _setting(name, where, getattr(old, name) or "not set", without_secrets(after))
    if new.baselines != old.baselines:
        before, after = (
            relative_name(settings.baselines, settings.root) or str(settings.baselines) for settings in (old, new)
        )
        yield _setting("baselines", where, before, after)
    if set(old.require_eps) - set(new.require_eps):
        before, after = (", ".join(provider.name for provider in settings.require_eps) for settings in (old, new))
        yield _setting("require_eps", where, before, after or None)


def _setting(what: str, where: str, before: str, after: str | None) -> Weakening:
    return Weakening(kind="setting", what=what, where=where, before=str(before), after=after and str(after))


# Our flags, as a workflow, a script or pytest's addopts spells them.


_SETTINGS = (".toml", ".ini", ".cfg", ".yml", ".yaml", "Jenkinsfile")
_SCRIPTS = (".sh", "Makefile", "noxfile.py")
FILES = (
    *(f"*{ending}" for ending in (*_SETTINGS, *_SCRIPTS)),
    # A project in a folder of a repository has its workflows at the top.
    *(":(top).github", ":(top).gitlab", ":(top,glob)*.yml", ":(top)Jenkinsfile"),
)
"""As git's pathspecs."""
_LIMITING = (
    *("tolerance", "budget", "stored-tolerance", "drift", "max-time", "strict", "placement", "method", "update"),
    *("report-only", "base", "against", "baselines", "require-eps", "code"),
)
SELECTING = ("model", "case", "eps", "threads")
# In a list, as in TOML or Python, quotes and a comma stand between a flag and its value.
_FLAG = re.compile(r"""--ort-([a-z-]+)(?=(?:(?:=|["']?,?[ \t]+)["']?([^\s"']*[^\s"',\]]))?)""")


class Flag(NamedTuple):
    name: str
    value: str


def flags_in(path: str, data: bytes) -> Counter[Flag]:
    flags: Counter[Flag] = Counter()
    is_a_script = path.endswith(_SCRIPTS)
    if not (is_a_script or path.endswith(_SETTINGS)):
        return flags
    without_comments = re.sub(r"(?m)(^|\s)#.*", "", data.decode("utf-8-sig", "replace"))
    for name, value in _FLAG.findall(without_comments):
        # A script with --ort-update is usually how a person records baselines.
        if name in (*_LIMITING, *SELECTING) and not (is_a_script and name == "update"):
            metavar, _, _ = FLAGS[name]
            flags[Flag(name, value if metavar else "")] += 1
    return flags


def as_given(flags: Iterable[Flag]) -> dict[str, Any]:
    """Those that limit, as the settings take them."""
    given: dict[str, Any] = {}
    for name, value in flags:
        if name not in _LIMITING:
            continue
        metavar, is_repeatable, _ = FLAGS[name]
        if metavar is None:
            given[name] = True
        elif is_repeatable:
            given.setdefault(name, []).append(value)
        else:
            given[name] = value
    return given
