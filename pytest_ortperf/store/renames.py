"""Following a model or a test that was moved, so that moving it doesn't escape the gate."""

import os
import posixpath
from pathlib import Path
from typing import NamedTuple

from pytest_ortperf.config.matrix import Case
from pytest_ortperf.config.model_refs import HUB_PREFIX
from pytest_ortperf.domain.records import Record
from pytest_ortperf.store import baselines
from pytest_ortperf.store.baselines import Baselines
from pytest_ortperf.store.unused import is_test_gone
from pytest_ortperf.system.git import Repository, literal

_MOST_RENAMES = 10


class Former(NamedTuple):
    """The id that a case once had, and its record."""

    id: str
    record: Record


def _model_name(record: Record) -> str | None:
    if (model := record.recipe.model) is None:
        return None
    return f"{HUB_PREFIX}{model.hub.repo}/{model.hub.file}" if model.hub else model.path


class Renames:
    def __init__(self, root: Path, judged_by: Baselines, repository: Repository, base_commit: str | None) -> None:
        self._root = root
        self._judged_by = judged_by
        self._repository = repository
        self._base_commit = base_commit
        self._former_names: dict[str, list[str]] = {}
        self._orphans: list[str] | None = None

    def former(self, owner: str, case_id: str, case: Case, digest: str) -> Former | None:
        if owner.startswith(HUB_PREFIX):
            return None
        former = self._in_another_file(owner, case_id, case, digest)
        if former is None and case.is_code:
            former = self._under_another_test(owner, case_id, None, digest)
        elif former is None and owner.endswith(".py") and case.model:
            former = self._with_another_model_part(owner, case_id, case, digest)
            former = former or self._under_another_test(owner, case_id, case.model.name, digest)
        return former

    def _in_another_file(self, owner: str, case_id: str, case: Case, digest: str) -> Former | None:
        rest = case_id.removeprefix(owner)
        own = self._judged_by.read(baselines.file_name(owner))
        for stored_id in own:  # the baseline was moved along with it
            if stored_id.endswith(rest) and not stored_id.startswith(owner) and (record := own.get(stored_id)):
                return Former(stored_id, record)
        found: dict[str, Former] = {}
        for orphan in self._orphaned():
            record = self._judged_by.read(baselines.file_name(orphan)).get(orphan + rest)
            # A model outside the project has no path here to lose.
            if record and (orphan.endswith(".py") or record.recipe.model_path):
                found[orphan] = Former(orphan + rest, record)
        return self._moved_to(owner, found, case, digest)

    def _with_another_model_part(self, owner: str, case_id: str, case: Case, digest: str) -> Former | None:
        """A test's id names its model only while it has several, and then changes when that model moves."""
        assert case.model is not None
        start, end = case_id.removesuffix(f"{case.label}]"), f"{case.configuration}]"
        stored = self._judged_by.read(baselines.file_name(owner))
        found: dict[str, Former] = {}
        for stored_id in stored:
            record = stored.get(stored_id) if stored_id.startswith(start) and stored_id.endswith(end) else None
            if record and (name := _model_name(record)) and stored_id[len(start) : -len(end)] in ("", f"{name}-"):
                found[name] = Former(stored_id, record)
        gone = {name: former for name, former in found.items() if self._is_gone(name)}
        return found.get(case.model.name) or self._moved_to(case.model.name, gone, case, digest)

    def _under_another_test(self, owner: str, case_id: str, model: str | None, digest: str) -> Former | None:
        """The one record, of the same model or statements and configuration, whose test is no longer in the module."""
        if not (self._root / owner).is_file():
            return None
        source = (self._root / owner).read_text(errors="replace")
        stored, label = self._judged_by.read(baselines.file_name(owner)), case_id[len(owner) :].partition("[")[2]
        found = [
            Former(stored_id, record)
            for stored_id in stored
            if stored_id.removeprefix(owner).partition("[")[2] == label
            and is_test_gone(stored_id.removeprefix(owner), source)
            and (record := stored.get(stored_id))
            and ((model and _model_name(record) == model) or record.recipe.digest == digest)
        ]
        return found[0] if len(found) == 1 else None

    def _moved_to(self, path: str, gone: dict[str, Former], case: Case, digest: str) -> Former | None:
        """The one file among `gone` that has become `path`. An equal file name alone shows nothing."""

        def is_renamed_in_git(old: str) -> bool:
            return not path.startswith(HUB_PREFIX) and old in self._names_in_git(path)

        def is_the_same_model(old: str) -> bool:
            return not old.endswith(".py") and gone[old].record.recipe.digest == digest

        def is_the_same_test(old: str) -> bool:
            record = gone[old].record
            same_model = record.recipe.digest == digest or (case.model and _model_name(record) == case.model.name)
            return bool(old.endswith(".py") and posixpath.basename(old) == posixpath.basename(path) and same_model)

        for is_it in (is_renamed_in_git, is_the_same_model, is_the_same_test):
            if len(matches := list(filter(is_it, gone))) == 1:
                return gone[matches[0]]
        return None

    def gone_namesake(self, owner: str) -> str | None:
        """A file of the same name that has a baseline and is gone. One that git ignores may just not be built."""
        namesakes = (old for old in self._orphaned() if posixpath.basename(old) == posixpath.basename(owner))
        return next((old for old in namesakes if old != owner and not self._repository.ignores(old)), None)

    def _is_gone(self, name: str) -> bool:
        return not name.startswith(HUB_PREFIX) and not os.path.lexists(self._root / name)

    def _orphaned(self) -> list[str]:
        if self._orphans is None:
            owners = [name.removesuffix(".json") for name in self._judged_by.names() if not name.startswith("hf/")]
            missing = {baselines.file_name(owner) for owner in owners if self._is_gone(owner)}
            readable = self._judged_by.readable()[0] if missing else {}
            self._orphans = [name.removesuffix(".json") for name in readable if name in missing]
        return self._orphans

    def _names_in_git(self, path: str) -> list[str]:
        if path not in self._former_names:
            commits = filter(None, ["HEAD", self._base_commit])
            names = [name for commit in commits if (name := self._repository.renamed_from(commit, path))]
            renames = ("--follow", "--relative", "--diff-filter=R", "--name-status", "--format=")
            log = self._repository.text("log", f"-{_MOST_RENAMES}", *renames, "--", literal(next(iter(names), path)))
            names += [line.split("\t")[1] for line in (log or "").splitlines() if line.count("\t") == 2]
            self._former_names[path] = names
        return self._former_names[path]
