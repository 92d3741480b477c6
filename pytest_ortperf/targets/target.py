"""What the gate needs of anything that it times, and what models and code have in common.

A target describes today's version as a recipe, says how the old version differs, and gives a subject for each.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from pytest_ortperf.config.matrix import Case
from pytest_ortperf.config.options import TEXT_SIZES, is_portable, parse_key, parse_value
from pytest_ortperf.domain import changes
from pytest_ortperf.domain.causes import CodeExplanation, Explanation, Question, SessionTrace
from pytest_ortperf.domain.changes import WORK_OPTIONS, Change, Recipe, differences
from pytest_ortperf.domain.checks import Against
from pytest_ortperf.domain.errors import RunError, Unobtainable, UnusableVariable, UsageError
from pytest_ortperf.domain.evidence import Evidence, Run
from pytest_ortperf.domain.notes import Note
from pytest_ortperf.domain.proof import ChangedLines
from pytest_ortperf.domain.records import MachineClass, Record, RuntimeRecord
from pytest_ortperf.environments.builds import Builds, Runtime
from pytest_ortperf.measure.subjects import Subject
from pytest_ortperf.versions.version import Version

# What a case is compared with.


@dataclass(frozen=True, eq=False)
class Recorded:
    """A baseline."""

    record: Record
    brought_by: Callable[[], str | None]
    """Finds the commit that put it into its file. None while it isn't committed."""

    def recorded_parts(self) -> set[str]:
        return self.record.recipe.digests_outside_git


@dataclass(frozen=True, eq=False)
class AtCommit:
    """The base of a pull request, or the commit that --ort-against names."""

    version: Version
    case: Case
    """As that commit configures it."""
    record: Record | None = None
    """That commit's baseline, which knows of what git doesn't hold."""
    recorded_parts: Callable[[], set[str]] | None = None
    """Gives the digests of the built parts in all of that commit's baselines. None for a step of a history."""
    obstacle: Unobtainable | None = None
    """Why it can't be told how that commit configures the case."""


Reference = Recorded | AtCommit


# What the gate needs of anything that it times.


class Undoable(Protocol):
    """The differences between two sides, as numbered edits that can be undone."""

    count: int
    is_complete: bool
    """Whether undoing them all gives the old version."""
    fills_caches: bool
    """Whether a version's first process is unlike its later ones."""

    def places_of(self, edit: int) -> list[ChangedLines]: ...

    def suspects(self, profile: CodeExplanation) -> list[int]:
        """The edits that the profile points at, the likeliest first."""

    def needs(self) -> Mapping[int, Collection[int]]:
        """For each edit, those that must be undone with it."""

    def side_without(self, edits: Collection[int]) -> Subject:
        """The newer side with these undone. Raises Unobtainable."""


class Comparable(Protocol):
    """Enough to plan, measure, judge and explain one comparison."""

    @property
    def subject(self) -> Subject:
        """Today's side."""

    @property
    def recipe(self) -> Recipe:
        """Today's side, as a baseline describes it."""

    @property
    def old_recipe(self) -> Recipe | None:
        """What it is compared with. None if there is no baseline."""

    @property
    def machine_class(self) -> MachineClass: ...

    @property
    def changes(self) -> tuple[Change, ...]:
        """How today's side differs from the old one."""

    @property
    def obstacle(self) -> Unobtainable | None:
        """Why not even that can be told."""

    def old_subjects(self) -> Mapping[Against, Subject | Unobtainable]:
        """The old side, ready to run. Raises Unobtainable.

        If the workload and something else have both changed, it is given twice: as recorded, and on today's work.
        If it can't do today's work, the reason stands in the place of that second side.
        """

    def find_inputs_that_run(self, error: RunError) -> None:
        """After today's side has failed on inputs that were guessed, change to others. Raises if there are none."""

    def check_unmodified(self) -> None:
        """Raise if its files have changed since it was described."""

    def explain(self, old: Subject | None, question: Question) -> Explanation:
        """With no old side, it says where the time goes, and names no cause."""

    def undoable(self, old: Subject, changes: Sequence[Change]) -> Undoable:
        """The edits behind these changes. Raises OrtperfError if it has no diff of lines."""


class Target(Comparable, Protocol):
    """What a case adds: it is reported, and recorded."""

    @property
    def notes(self) -> Sequence[Note]: ...

    @property
    def sessions(self) -> Sequence[SessionTrace] | None:
        """The sessions that today's side builds for itself."""

    @property
    def runs(self) -> Sequence[Run]:
        """The runs alone that it took to describe today's side. They count as evidence."""

    @property
    def is_surely_the_same(self) -> bool:
        """Whether all that it uses is known to be as in the old version."""

    def is_as(self, recorded: Recorded) -> bool:
        """Whether another record of this case describes today's side."""

    def compared_with(self, recorded: Recorded, /) -> Comparable:
        """Today's side, against another record of this case."""

    @property
    def files_that_matter(self) -> Sequence[str]:
        """A commit that changes none of these has no part in the changes. Empty if that can't be said."""

    def between(self, older: Version, newer: Version) -> Comparable:
        """The same case at two other versions. Raises Unobtainable."""

    def remarks(self, evidence: Evidence) -> Sequence[Note]:
        """What the measurement may have missed."""

    def keep(self) -> Sequence[Note]:
        """Save what a later run needs to replay today's side."""

    def keep_for_a_report(self) -> None:
        """Save only what would be gone by the time that this run's report is accepted."""


# The parts of a recipe that every kind of target has: today's from its case, and the old ones from a record.


def fixed_options(case: Case) -> dict[str, str]:
    """Axes are in the case's id, so they need no record."""
    return {key: value for key, value in case.options.items() if key in case.fixed_options and is_portable(key, value)}


def fixed_variables(case: Case, root: Path) -> dict[str, str]:
    return {
        name: changes.recorded_form(name, value, root)
        for name, value in case.env.items()
        if name not in case.axes and changes.is_replayed(name)
    }


def as_configured(recipe: Recipe, then: Case, today: Case, builds: Builds, root: Path) -> Recipe:
    """With the settings that another commit gives the case. Raises Unobtainable."""
    runtime = recipe.runtime if then.runtime == today.runtime else builds.get(then.runtime).record(today.provider)
    return replace(recipe, runtime=runtime, options=fixed_options(then), variables=fixed_variables(then, root))


def variables_of(then: Case, today: Case) -> dict[str, str | None]:
    """Those that choose hardware are today's on both sides."""
    replayed = {name: value for name, value in then.env.items() if changes.is_replayed(name)}
    of_hardware = {name: value for name, value in today.env.items() if not changes.is_replayed(name)}
    return replayed | of_hardware


def recipe_in(record: Record, today: Recipe, case: Case, machine_class: MachineClass, root: Path) -> Recipe:
    """The record's recipe as it applies to this machine. What the record can't speak of is as today."""
    return Recipe(
        model=record.recipe.model,
        code=record.recipe.code,
        runtime=old_runtime(record, today.runtime, machine_class) or today.runtime,
        options=_old_options(record, case),
        variables=_old_variables(record, today, case, machine_class, root),
        workload=record.workload,
    )


def _old_options(record: Record, case: Case) -> dict[str, str]:
    options = {}
    for key, value in record.recipe.options.items():
        is_axis = key in case.options and key not in case.fixed_options
        if is_portable(key, value) and not is_axis:
            try:
                if parse_key(key, "option") == key:
                    options[key] = parse_value(key, value, "option")
            except UsageError as error:
                raise UsageError(
                    f"The baseline holds an {error} Upgrade pytest-ortperf, or correct the file."
                ) from None
    return options


def _old_variables(
    record: Record, today: Recipe, case: Case, machine_class: MachineClass, root: Path
) -> dict[str, str]:
    """A variable has changed only if no machine recorded today's value, since a path may differ between machines."""
    here = record.entry_for(machine_class)
    entries = [here, *record.machines] if here else record.machines
    recorded = [changes.recorded_in(entry) for entry in entries]
    if not recorded:
        return dict(today.variables)
    old = {}
    for name in {*today.variables, *recorded[0]} - case.axes.keys():
        values = [variables.get(name, changes.UNSET) for variables in recorded]
        is_same = changes.recorded_form(name, case.env.get(name), root) in values
        source = today.variables if is_same else recorded[0]
        if name in source:
            old[name] = source[name]
    return old


def old_runtime(record: Record, today: RuntimeRecord, machine_class: MachineClass) -> RuntimeRecord | None:
    """The recorded runtime that today's is judged against. None if there is none that could be installed here."""
    runtimes = record.recipe.runtimes
    here = record.entry_for(machine_class)
    # This machine's own wheel comes first, so that a swap to another wheel is a change.
    wheels = [here.runtime.wheel, today.wheel] if here else [today.wheel]
    for wheel in wheels:
        for runtime in runtimes:
            if runtime.wheel == wheel:
                return runtime
    releases = [runtime for runtime in runtimes if not runtime.build]
    candidates = [runtime for runtime in releases if runtime.distribution == today.distribution] or releases
    # The wheels of one version share their source, whatever their platform and provider.
    if any(runtime.version == today.version for runtime in candidates):
        return today
    return max(candidates, key=_version_number, default=None)


def _version_number(runtime: RuntimeRecord) -> list[int]:
    return [int(part[:9]) for part in re.findall(r"[0-9]+", runtime.version)]


def old_side_options(case: Case, old: Recipe) -> dict[str, str]:
    """Axes, paths and libraries are today's on both sides."""
    fixed = fixed_options(case)
    return {**{key: value for key, value in case.options.items() if key not in fixed}, **old.options}


def with_todays_work(options: Mapping[str, str], case: Case) -> dict[str, str]:
    """An old side's options, but today's pause and length of text."""
    todays = {key: value for key, value in case.options.items() if key in WORK_OPTIONS}
    return {key: value for key, value in options.items() if key not in WORK_OPTIONS} | todays


def old_side_variables(case: Case, old: Recipe, today: Recipe, root: Path) -> Mapping[str, str | None]:
    env = dict(case.env)
    for name, _, _ in differences(old.variables, today.variables):
        if name not in old.variables:
            del env[name]  # the old side inherited it
        elif changes.is_digest(old.variables[name]):
            raise UnusableVariable(
                f"{name} has changed, and a baseline doesn't keep a value that may be a path or a secret"
            )
        elif not changes.may_come_from_a_baseline(name, old.variables[name], root):
            raise UnusableVariable(
                f"{name} has changed, and a baseline may not set it, since that could load other code"
            )
        else:
            env[name] = old.variables[name] or None
    return env


def recorded_runtime(builds: Builds, record: Record | None, old: RuntimeRecord, today: Runtime) -> Runtime:
    """Installed now, if it isn't at hand. Raises Unobtainable."""
    entries = [entry for entry in record.machines if entry.runtime.is_same_as(old)] if record else []
    return builds.recorded(old, today, entries[0].context.get("python") if entries else None)


def note_on_the_old_runtime(runtime: RuntimeRecord) -> Note:
    return Note(f"The old version ran on {runtime}, as recorded, in an environment of its own.")


def notes_on_text_sizes(case: Case) -> list[Note]:
    """For a case that isn't of a decoder."""
    why = "only a model that is a decoder with a cache has a prompt and steps"
    return [Note(f"{name} does nothing: {why}.") for name in TEXT_SIZES if name in case.options]
