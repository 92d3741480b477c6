"""Comparing the cases that pytest collects at the base with those that it collects on the branch."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from pytest_ortperf.domain.results import Weakening
from pytest_ortperf.gate.other_commit import OtherCommit
from pytest_ortperf.gate.project import Project
from pytest_ortperf.gate.weakening.settings import in_rules
from pytest_ortperf.targets.code.finding import FoundTest, Listing


class Seen(NamedTuple):
    """What this run saw of the branch's cases, by their ids."""

    ids: Collection[str]
    skipped: Collection[str]
    """By their tests, and not for want of a provider."""
    former_ids: Mapping[str, str]
    """Of those that were judged by a record of another id."""


def in_cases(project: Project, commit: OtherCommit, seen: Seen, recorded: Collection[str]) -> Iterator[Weakening]:
    """`recorded` are the ids in the base's baselines. Collecting takes processes, so it needs a reason."""
    is_edited = bool(commit.diff.in_substance)
    if is_edited and seen.skipped:
        tried = commit.lister(commit.version, list(seen.skipped)).listing()
        yield from (Weakening(kind="removed", what=case_id) for case_id in tried.reached)
        if not tried.is_whole:
            yield Weakening(kind="not_checked", what="the tests that skip on this branch", where="the base")
    if not (commit.may_have_other_cases or (is_edited and set(recorded).difference(seen.ids))):
        return
    with contextlib.closing(commit.lister(None)) as todays:
        old, new = commit.listing, todays.listing()
    if not (old.is_whole and new.is_whole):
        where = "this branch" if old.is_whole else "the base"
        yield Weakening(kind="not_checked", what="its cases, since pytest couldn't collect them all", where=where)
    successors = _successors(project, commit, old, new, seen)
    for was in old.tests:
        if now := successors.get(was.id):
            yield from _in_a_case(was, now)
        elif new.is_whole:
            yield Weakening(kind="removed", what=was.id)


def _successors(project: Project, commit: OtherCommit, old: Listing, new: Listing, seen: Seen) -> dict[str, FoundTest]:
    """By its id at the base, what each case is now. It may have been renamed, or have moved."""
    found, old_ids = {one.id: one for one in new.tests}, {one.id for one in old.tests}
    found |= {former: found[case_id] for case_id, former in seen.former_ids.items() if case_id in found}
    renames = project.repository.renames(commit.version.commit or "HEAD")

    def likeness(one: FoundTest) -> tuple[object, ...]:
        model = one.case.model and one.case.model.name
        parameters = one.id.removeprefix(one.owner).partition("[")[2].removesuffix(f"{one.case.label}]")
        return one.body, parameters, one.case.configuration, renames.get(model or "", model)

    added: dict[object, list[FoundTest]] = {}
    for one in (one for one in new.tests if one.id not in old_ids):
        added.setdefault(likeness(one), []).append(one)
    for was in old.tests:
        if was.id not in found and added.get(likeness(was)):
            found[was.id] = added[likeness(was)].pop(0)
    return found


def _in_a_case(was: FoundTest, now: FoundTest) -> Iterator[Weakening]:
    where = now.id.rpartition("[")[0] if now.id.endswith("]") else now.id
    yield from in_rules(was.case.rules, now.case.rules, where)
    if "xfail" in now.markers - was.markers:
        yield Weakening(kind="setting", what="xfail", where=where, before="false", after="true")
    for name in ("rate", "idle"):  # which set the conditions that it is judged under
        if (before := was.case.options.get(name)) and name not in now.case.options:
            yield Weakening(kind="setting", what=name, where=where, before=before)
