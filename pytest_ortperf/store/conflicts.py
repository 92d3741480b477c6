"""Resolving a git conflict in a baseline file, record by record."""

from collections.abc import Callable

from pytest_ortperf.domain.results import Json
from pytest_ortperf.domain.text import decode
from pytest_ortperf.store import records
from pytest_ortperf.store.baseline_text import BaselineText, conflict_sides
from pytest_ortperf.system.git import Repository, literal


def versions(repository: Repository, path: str | None, marked: str) -> list[str | None]:
    """The ancestor, ours and theirs. git's own are whole; the marked-up text may mix the two sides' lines."""
    if path:
        found = [repository.read(stage, path) for stage in (":1", ":2", ":3")]
        if None in found[1:]:
            commits = _merged_commits(repository, path, marked)
            found = [repository.read(commit, path) if commit else None for commit in commits]
        if found and None not in found[1:]:
            return [None if data is None else decode(data) for data in found]
    return [None, *conflict_sides(marked)]


def _merged_commits(repository: Repository, path: str, marked: str) -> list[str]:
    """For a conflict that was added, or even committed, with its markers still in it."""
    parents = ["HEAD", "MERGE_HEAD"]
    if not repository.commit("MERGE_HEAD"):
        last, *parents = (repository.text("log", "-1", "--format=%H %P", "--", literal(path)) or "-").split()
        if len(parents) != 2 or decode(repository.read(last, path) or b"").splitlines() != marked.splitlines():
            return []
    return [repository.text("merge-base", *parents) or "", *parents]


def resolve(
    ancestor: BaselineText, ours: BaselineText, theirs: BaselineText, is_current: Callable[[Json], bool]
) -> tuple[str, list[str]]:
    """The merged text, and the ids for which neither side recorded the model that is in the work tree."""
    changes: dict[str, Json | None] = {}
    stale = []
    for case_id in sorted({*ours, *theirs}):
        was, mine, other = ancestor.get(case_id), ours.get(case_id), theirs.get(case_id)
        if other in (was, mine):
            continue
        if mine == was or mine is None or other is None:
            changes[case_id] = other if mine == was else mine or other
        elif records.same_subject(mine, other):
            changes[case_id] = records.merged(mine, _news(other, was))
        elif is_current(other) and not is_current(mine):
            changes[case_id] = other
        elif not is_current(mine):
            stale.append(case_id)
    return ours.with_changes(changes).text, stale


def _news(record: Json, was: Json | None) -> Json:
    """Without what it only inherited, which would undo the other side's news."""
    if was is None or not records.same_subject(record, was):
        return record
    runtimes = [runtime for runtime in record["recipe"]["runtimes"] if runtime not in was["recipe"]["runtimes"]]
    news = record | {
        "recipe": record["recipe"] | {"runtimes": runtimes},
        "machines": [entry for entry in record["machines"] if entry not in was["machines"]],
    }
    return {key: value for key, value in news.items() if key != "lineage" or value != was.get("lineage")}
