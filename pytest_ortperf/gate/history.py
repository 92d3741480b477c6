"""How records changed: between two versions of one, and along the history of a baseline."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

from pytest_ortperf.config.project import relative_name
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.results import Json
from pytest_ortperf.domain.units import rounded
from pytest_ortperf.environments import builds
from pytest_ortperf.gate.recipes import differences
from pytest_ortperf.gate.workspace import Workspace
from pytest_ortperf.store import baselines, records
from pytest_ortperf.system.git import literal

_LEAST_STEP = 0.02


def what_changed(old: Json, new: Json) -> list[str]:
    digests = [record["recipe"]["model"]["digest"][:6] for record in (old, new)]
    changes = [f"model {digests[0]} -> {digests[1]}"] if digests[0] != digests[1] else []
    before, after = (
        {f"on {runtime['platform']},": builds.describe(runtime) for runtime in record["recipe"]["runtimes"]}
        for record in (old, new)
    )
    changes += differences(
        {key: before[key] for key in before.keys() & after}, {key: after[key] for key in before.keys() & after}
    )
    changes += differences(old["recipe"]["options"], new["recipe"]["options"])
    if old["workload"]["inputs"] != new["workload"]["inputs"]:
        changes += differences(
            *({k: str(v) for k, v in record["workload"]["dims"].items()} for record in (old, new))
        ) or ["inputs"]
    return changes


def paired_ratio(old: Json, new: Json) -> float | None:
    """None when no chain of comparisons joins the two."""
    (old_origin, old_level), (new_origin, new_level) = records.level(old), records.level(new)
    return new_level / old_level if old_origin is not None and old_origin == new_origin else None


@dataclass(frozen=True)
class Version:
    when: str
    source: str
    subject: str
    record: Json


@dataclass(frozen=True)
class Point:
    when: str
    source: str
    subject: str
    changes: list[str]
    ratio: float | None
    """Over the point before; None where the two were never compared."""
    relative: float
    """Over the first point."""
    latency_ms: float
    """As it would be on the machine of the last point."""
    measured_ms: float
    machine: str
    step: bool


def recorded_versions(workspace: Workspace) -> Iterator[tuple[str, Version]]:
    """Each case's record at every commit that touched its file, oldest first, and then in the work tree."""
    repository = workspace.archive.repository
    folder = relative_name(workspace.settings.baselines, workspace.settings.root) or ""
    log = repository.text(
        *("log", "--first-parent", "--reverse", "--relative", "--no-renames", "--diff-filter=AM", "-m", "--name-only"),
        *("--format=%x00%H %cI %s", "--", literal(folder)),
    )
    for entry in (log or "").split("\0")[1:] if folder else ():
        header, *paths = entry.split("\n")
        commit, when, subject = [*header.split(" ", 2), ""][:3]
        then = baselines.at_commit(repository, commit, folder)
        for path in (path for path in paths if path.endswith(".json")):
            try:
                found = then.read(path.removeprefix(f"{folder}/")).all()
            except UsageError:
                continue  # committed in a conflict, or not ours
            yield from ((case_id, Version(when, commit[:9], subject, record)) for case_id, record in found.items())
    for text in workspace.own.whole().values():
        yield from ((case_id, Version("", "work tree", "", record)) for case_id, record in text.all().items())


def chain(versions: Sequence[Version]) -> list[Json]:
    """Points joined by paired ratios alone, so that a change of machine is no step."""
    kept = [
        version
        for index, version in enumerate(versions)
        if version.record["machines"] and (index == 0 or version.record != versions[index - 1].record)
    ]
    ratios = [None, *(paired_ratio(old.record, new.record) for old, new in itertools.pairwise(kept))]
    levels = [1.0]
    for ratio in ratios[1:]:
        levels.append(levels[-1] * (ratio or 1))
    entries = [
        _newest_entry(version.record, kept[index - 1].record if index else None) for index, version in enumerate(kept)
    ]
    points = []
    for index, (version, ratio, entry) in enumerate(zip(kept, ratios, entries, strict=False)):
        lineage = version.record.get("lineage", {})
        is_sure = not lineage.get("ratio_low", 0) <= 1 <= lineage.get("ratio_high", 0)
        point = Point(
            when=version.when,
            source=version.source,
            subject=version.subject,
            changes=what_changed(kept[index - 1].record, version.record) if index else [],
            ratio=ratio and rounded(ratio),
            relative=rounded(levels[index]),
            latency_ms=rounded(entries[-1]["metrics"]["median_ms"] * levels[index] / levels[-1]),
            measured_ms=entry["metrics"]["median_ms"],
            machine=describe_machine(entry),
            step=ratio is not None and abs(ratio - 1) >= _LEAST_STEP and is_sure,
        )
        points.append(asdict(point))
    return points


def _newest_entry(record: Json, before: Json | None) -> Json:
    entries: list[Json] = record["machines"]
    return next((entry for entry in entries if not before or entry not in before["machines"]), entries[0])


def describe_machine(entry: Json) -> str:
    facts = entry["class"]
    return f"{facts['cpu']}, {facts['cores']} cores" + (f", {facts['gpu']}" if facts.get("gpu") else "")
