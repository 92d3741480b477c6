"""Following a model or a test module that was moved, so that moving it doesn't escape the gate."""

import os
import posixpath
from collections.abc import Callable
from pathlib import Path

from pytest_ortperf.config.model_refs import HUB_PREFIX
from pytest_ortperf.core.results import Json
from pytest_ortperf.store import baselines
from pytest_ortperf.store.baselines import Baselines
from pytest_ortperf.system.git import Repository, literal

_MOST_RENAMES = 10


class Renames:
    def __init__(self, root: Path, judged_by: Baselines, repository: Repository, base_commit: str | None) -> None:
        self._root = root
        self._judged_by = judged_by
        self._repository = repository
        self._base_commit = base_commit
        self._former_names: dict[str, list[str]] = {}
        self._orphans: list[str] | None = None

    def former(self, owner: str, case_id: str, digest: Callable[[], str]) -> tuple[str, Json] | None:
        """The id that this case had before its file moved, and its record."""
        if owner.startswith(HUB_PREFIX):
            return None
        rest = case_id.removeprefix(owner)
        found: dict[str, Json] = {}
        own = self._judged_by.read(baselines.file_name(owner))
        for stored_id in own:  # the baseline was moved along with it
            if stored_id.endswith(rest) and not stored_id.startswith(owner) and (record := own.get(stored_id)):
                return stored_id, record
        for orphan in self._orphaned():
            record = self._judged_by.read(baselines.file_name(orphan)).get(orphan + rest)
            # A model outside the project has no path here to lose.
            if record and (orphan.endswith(".py") or "path" in record["recipe"]["model"]):
                found[orphan] = record
        if not found:
            return None
        for is_it in (
            lambda orphan: orphan in self._names_in_git(owner),
            lambda orphan: not orphan.endswith(".py") and found[orphan]["recipe"]["model"]["digest"] == digest(),
            lambda orphan: posixpath.basename(orphan) == posixpath.basename(owner),
        ):
            if len(matches := list(filter(is_it, found))) == 1:
                return matches[0] + rest, found[matches[0]]
        return None

    def _orphaned(self) -> list[str]:
        if self._orphans is None:
            owners = [name.removesuffix(".json") for name in self._judged_by.names() if not name.startswith("hf/")]
            missing = {baselines.file_name(owner) for owner in owners if not os.path.lexists(self._root / owner)}
            readable = self._judged_by.readable()[0] if missing else {}
            self._orphans = [name.removesuffix(".json") for name in readable if name in missing]
        return self._orphans

    def _names_in_git(self, owner: str) -> list[str]:
        if owner not in self._former_names:
            names = [
                self._repository.renamed_from(commit, owner) for commit in filter(None, ["HEAD", self._base_commit])
            ]
            log = self._repository.text(
                *(
                    "log",
                    f"-{_MOST_RENAMES}",
                    "--follow",
                    "--relative",
                    "--diff-filter=R",
                    "--name-status",
                    "--format=",
                ),
                *("--", literal(next(filter(None, names), owner))),
            )
            names += [line.split("\t")[1] for line in (log or "").splitlines() if line.count("\t") == 2]
            self._former_names[owner] = [name for name in names if name]
        return self._former_names[owner]
