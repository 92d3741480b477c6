"""How records changed: between two versions of one, and along the history of a baseline."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from pytest_ortperf.domain.changes import Change, CodeChanged, Recipe, changes_between, recorded_in
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.records import CodeRecord, MachineEntry, Record, RuntimeRecord
from pytest_ortperf.store import baselines
from pytest_ortperf.system.git import Repository

# Smaller changes aren't marked as steps, even if they are sure.
_LEAST_STEP = 0.02
_NO_RUNTIME = RuntimeRecord("", "", "")


def what_changed(old: Record, new: Record) -> list[Change]:
    changes: list[Change] = []
    old_code = old.recipe.code
    new_code = new.recipe.code
    if old_code and new_code and old_code.version != new_code.version:
        changes.append(CodeChanged(_edited_files(old_code, new_code)))

    # A runtime has changed only on a platform that both records have.
    before = {runtime.platform: runtime for runtime in old.recipe.runtimes}
    after = {runtime.platform: runtime for runtime in new.recipe.runtimes}
    runtimes = [(before[platform], after[platform]) for platform in sorted(before.keys() & after.keys())]
    for was, now in runtimes or [(_NO_RUNTIME, _NO_RUNTIME)]:
        for change in changes_between(_recipe(old, was), _recipe(new, now)):
            if change not in changes:
                changes.append(change)
    return changes


def _edited_files(old: CodeRecord, new: CodeRecord) -> tuple[str, ...]:
    """Empty if the records don't show which. Only an old format lists more files than differ from its commit."""
    both_list_every_file = old.also_read is not None and new.also_read is not None
    if old.commit != new.commit and not both_list_every_file:
        return ()
    return tuple(sorted(path for path in {*old.files, *new.files} if old.files.get(path) != new.files.get(path)))


def _recipe(record: Record, runtime: RuntimeRecord) -> Recipe:
    return Recipe(
        model=record.recipe.model,
        code=record.recipe.code,
        runtime=runtime,
        options=record.recipe.options,
        variables=recorded_in(record.machines[0]) if record.machines else {},
        workload=record.workload,
    )


def measured_ratio(old: Record, new: Record) -> float | None:
    """New over old, by the comparisons that updates made. None if no chain of them joins the two."""
    was, now = old.lineage, new.lineage
    has_stepped = (was.level, was.ratio, was.ratio_low) != (now.level, now.ratio, now.ratio_low)
    is_same = not what_changed(old, new) and old.workload.digest == new.workload.digest
    return now.level / was.level if was.origin == now.origin and (has_stepped or is_same) else None


@dataclass(frozen=True)
class Snapshot:
    when: str
    source: str
    subject: str
    record: Record


@dataclass(frozen=True)
class Point:
    version: Snapshot
    changes: list[Change]
    ratio: float | None
    """Over the point before; None where the two were never compared."""
    relative: float
    """Over the first point, counting as no change what was never compared."""
    latency_ms: float
    """As it would be on the machine of the last point that comparisons join it to."""
    entry: MachineEntry
    is_step: bool


def committed_versions(repository: Repository, folder: str) -> Iterator[tuple[str, Snapshot]]:
    """Each case's record at every commit that touched its file, oldest first."""
    if not repository.commit("HEAD"):
        return
    for commit, file in baselines.through_history(repository, folder):
        try:
            records = file.all()
        except UsageError:
            continue  # damaged when it was committed
        for case_id, record in records.items():
            yield case_id, Snapshot(commit.when, commit.id[:9], commit.subject, record)


def chain(versions: Sequence[Snapshot]) -> list[Point]:
    """Points joined by measured ratios alone, so that a change of machine is no step."""
    points: list[Point] = []
    relative = 1.0
    before: Record | None = None
    for index, version in enumerate(versions):
        record = version.record
        if not record.machines or (index and record == versions[index - 1].record):
            continue
        ratio = measured_ratio(before, record) if before else None
        relative *= ratio or 1
        is_sure = not (record.lineage.ratio_low or 0) <= 1 <= (record.lineage.ratio_high or 0)
        is_step = ratio is not None and abs(ratio - 1) >= _LEAST_STEP and is_sure
        changes = what_changed(before, record) if before else []
        entry = _newest_entry(record, before)
        points.append(Point(version, changes, ratio, relative, entry.median_ms, entry, is_step))
        before = record

    # From the last point backwards, each time follows from the next one and the ratio between them.
    for index in reversed(range(1, len(points))):
        later = points[index]
        if later.ratio:
            points[index - 1] = replace(points[index - 1], latency_ms=later.latency_ms / later.ratio)
    return points


def _newest_entry(record: Record, before: Record | None) -> MachineEntry:
    return next((entry for entry in record.machines if not before or entry not in before.machines), record.machines[0])
