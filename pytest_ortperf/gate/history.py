"""How records changed: between two versions of one, and along the history of a baseline."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pytest_ortperf.domain.changes import Change, CodeChanged, Recipe, changes_between, recorded_in
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.records import MachineEntry, Record, RuntimeRecord
from pytest_ortperf.store import baselines
from pytest_ortperf.system.git import Repository

# Smaller changes aren't marked as steps, even if they are sure.
_LEAST_STEP = 0.02
_NO_RUNTIME = RuntimeRecord("", "", "")


def what_changed(old: Record, new: Record) -> list[Change]:
    """A runtime has changed only on a platform that both records have."""

    def recipe(record: Record, runtime: RuntimeRecord) -> Recipe:
        fixed = recorded_in(record.machines[0]) if record.machines else {}
        return Recipe(
            model=record.recipe.model,
            code=record.recipe.code,
            runtime=runtime,
            options=record.recipe.options,
            variables=fixed,
            workload=record.workload,
        )

    before, after = ({runtime.platform: runtime for runtime in record.recipe.runtimes} for record in (old, new))
    runtimes = [(before[platform], after[platform]) for platform in sorted(before.keys() & after.keys())]
    changes: list[Change] = []
    if (ours := old.recipe.code) and (theirs := new.recipe.code) and ours.version != theirs.version:
        is_known = ours.commit == theirs.commit or None not in (ours.also_read, theirs.also_read)
        paths = (path for path in {*ours.files, *theirs.files} if ours.files.get(path) != theirs.files.get(path))
        changes.append(CodeChanged(tuple(sorted(paths)) if is_known else ()))
    for was, now in runtimes or [(_NO_RUNTIME, _NO_RUNTIME)]:
        changes += [change for change in changes_between(recipe(old, was), recipe(new, now)) if change not in changes]
    return changes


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
    kept = [
        version
        for index, version in enumerate(versions)
        if version.record.machines and (index == 0 or version.record != versions[index - 1].record)
    ]
    befores = [None, *(version.record for version in kept[:-1])]
    steps = list(zip(befores, (version.record for version in kept), strict=False))
    ratios = [measured_ratio(before, record) if before else None for before, record in steps]
    entries = [_newest_entry(record, before) for before, record in steps]
    latencies = [entry.median_ms for entry in entries]
    for index in reversed(range(1, len(kept))):
        if ratio := ratios[index]:
            latencies[index - 1] = latencies[index] / ratio
    points, relative = [], 1.0
    for version, (before, record), ratio, latency, entry in zip(kept, steps, ratios, latencies, entries, strict=True):
        relative *= ratio or 1
        is_sure = not (record.lineage.ratio_low or 0) <= 1 <= (record.lineage.ratio_high or 0)
        is_step = ratio is not None and abs(ratio - 1) >= _LEAST_STEP and is_sure
        changes = what_changed(before, record) if before else []
        points.append(Point(version, changes, ratio, relative, latency, entry, is_step))
    return points


def _newest_entry(record: Record, before: Record | None) -> MachineEntry:
    return next((entry for entry in record.machines if not before or entry not in before.machines), record.machines[0])
