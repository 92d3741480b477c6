"""Which record judges which case.

`BaselineLookup` finds a case's record in the work tree or at the base of a branch. `Renames` follows a model or a test
that was moved, so that moving it doesn't escape the gate. `unused_records` finds those that judge no case any more.
"""

import contextlib
import functools
import os
import posixpath
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from pytest_ortperf.config.matrix import Case
from pytest_ortperf.config.model_refs import HUB_PREFIX, ModelRef
from pytest_ortperf.config.project import default_baselines, relative_name
from pytest_ortperf.config.settings import Settings
from pytest_ortperf.domain.documents import Document
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.notes import Note
from pytest_ortperf.domain.records import Record
from pytest_ortperf.domain.results import Base
from pytest_ortperf.domain.text import listed
from pytest_ortperf.store import baselines
from pytest_ortperf.store.baseline_file import BaselineFile
from pytest_ortperf.store.baselines import BaselineFolder, Baselines
from pytest_ortperf.system.git import GitError, Repository, literal

_MOST_RENAMES = 10
# git is asked about each, and one pattern usually matches them all.
_FILES_CHECKED_IN_GIT = 20
_TAKING_BACK = "# Baselines belong in git, even where their models don't.\n!*/\n!*.json\n"


class Baseline(Struct, frozen=True):
    """A case's records."""

    record: Record | None = None
    """The one that judges it."""
    own: Record | None = None
    """The work tree's. On a branch it may be newer."""
    is_from_base: bool = False
    former_id: str | None = None
    note: Note | None = None

    def or_its_own(self, base: Base | None) -> "Baseline":
        """For a case that can't be compared with the base itself. If that has no record, the branch's own judges it."""
        if self.record or not base:
            return self
        if self.own is None:
            return Baseline(note=self.note)
        note = Note(f"{base.ref} has no baseline for this case, so it is judged by the branch's own.")
        return Baseline(self.own, self.own, note=note)


class SentBaselines(Document, frozen=True):
    """What a pytest-xdist worker needs to judge as the controller would."""

    base: Base | None = None
    own: dict[str, str] | None = None
    """The text of each file. Only a worker on another machine is sent these."""
    at_base: dict[str, str] | None = None


class BaselineLookup:
    """Finds the records of a run's cases.

    There are two sets of baselines. `own` are the work tree's, and `folder` writes them. `judging` are the base's if
    the run has a base, so that a branch can't pass by editing its own; without one, the two are the same. A remote
    worker of pytest-xdist is sent both. Nothing is read, and git isn't asked, until it is needed.

    `find` takes the first of these that there is:

    1. The record in `judging` under the case's id.
    2. The record in `judging` under a former id, with a note that says so.
    3. No record. If a file of the same name had a baseline and is gone, a note points to it.
    """

    def __init__(self, settings: Settings, repository: Repository, sent: SentBaselines | None = None) -> None:
        self._settings = settings
        self._repository = repository
        self._sent = sent
        self.folder = BaselineFolder(settings.baselines, settings.root)
        self.at_commit = functools.cache(functools.partial(baselines.at_commit, repository, blobs={}))
        """The baselines in a folder of a commit. All who ask for the same ones share what was read."""

    @functools.cached_property
    def own(self) -> Baselines:
        """The work tree's."""
        sent = self._sent.own if self._sent else None
        return self.folder if sent is None else baselines.as_sent("baselines", sent)

    @functools.cached_property
    def base(self) -> Base | None:
        if self._sent:
            return self._sent.base
        settings = self._settings
        return None if settings.against else baselines.find_base(self._repository, settings.base)

    @functools.cached_property
    def judging(self) -> Baselines:
        """The base's, if there is one. Else the work tree's."""
        if self.base is None:
            return self.own
        if self._sent and self._sent.at_base is not None:
            return baselines.as_sent(self.base.ref, self._sent.at_base)
        folder = self._folder_in_the_project()
        if folder is None:
            raise UsageError(
                f"The baselines in {self._settings.baselines} are outside the project, so {self.base.ref} has none. "
                "Use --ort-base=none."
            )
        return self.at_commit(self.base.commit, folder)

    def _folder_in_the_project(self) -> str | None:
        """The baselines' folder, from the project's root. None if it is outside."""
        return relative_name(self._settings.baselines, self._settings.root)

    def to_send(self, with_files: bool) -> SentBaselines:
        def texts(source: Baselines) -> dict[str, str]:
            by_name = {name: source.text(name) for name in source.names()}
            return {name: text for name, text in by_name.items() if text is not None}

        if not with_files:
            return SentBaselines(self.base)
        return SentBaselines(self.base, texts(self.own), texts(self.judging) if self.base else None)

    @functools.cached_property
    def _renames(self) -> "Renames":
        return Renames(self._settings, self.judging, self._repository, self.base.commit if self.base else None)

    def find(self, owner: str, case_id: str, case: Case, digest: str) -> Baseline:
        """`digest` is that of the new version's model or test function. It recognises one that has moved."""
        if self._settings.against:
            return Baseline()

        def of_this_kind(record: Record | None) -> Record | None:
            """A test that gated a model may now gate code, under the same id."""
            return record if record and (record.recipe.code is not None) == case.is_code else None

        name = baselines.file_name(owner)
        has_base = self.base is not None
        own = of_this_kind(self.own.read(name).get(case_id))
        record = of_this_kind(self.judging.read(name).get(case_id))
        if record:
            return Baseline(record, own, has_base)

        former = self._renames.former(owner, case_id, case, digest)
        if former and of_this_kind(former.record):
            note = Note(
                f"Judged by the baseline of {former.id}, its former id.",
                update_advice="--ort-update records the new one.",
            )
            return Baseline(former.record, own, has_base, former.id, note)

        namesake = self._renames.gone_namesake(owner)
        if namesake:
            note = Note(
                f"{namesake} had a baseline and is gone. If it has become this file, move its baseline file along "
                "with it, so that the two are compared."
            )
            return Baseline(None, own, has_base, note=note)
        return Baseline(None, own, has_base)

    def commit_that_brought(self, owner: str, case_id: str, record: Record) -> str | None:
        """The earliest that has this version of a record, and that leads to HEAD. None while it isn't committed.

        Raises GitError if a shallow or partial clone can't show it.
        """
        repository = self._repository
        folder = self._folder_in_the_project()
        if folder is None:
            return None
        head = repository.commit("HEAD")
        if not head:
            return None
        name = baselines.file_name(owner)

        def has_it(commit: str) -> bool:
            try:
                stored = self.at_commit(commit, folder).read(name).get(case_id)
            except baselines.NotFetched as error:
                raise GitError(f"this partial clone lacks the baselines at {commit[:9]}") from error
            except UsageError:  # it was committed in a conflict
                return False
            return bool(stored and stored.lineage == record.lineage and stored.recipe.tested == record.recipe.tested)

        starts = [head, self.base.commit] if self.base else [head]
        commit = next(filter(has_it, starts), None)
        if not commit:
            return None

        # Go back through the commits that changed the file, until none of one's parents has the record.
        for _ in repository.deepening():
            while True:
                log = repository.lines("log", "-1", "--format=%H %P", commit, "--", literal(f"{folder}/{name}"))
                last_change, *parents = log[0].split()
                if not parents and repository.parents(last_change):
                    break  # the clone ends here
                parent = next(filter(has_it, parents), None)
                if parent is None:
                    return last_change
                commit = parent
        return None

    def check_readable(self, cases: Iterable[tuple[str, str]]) -> None:
        """Raises a UsageError for a damaged file or record. `cases` are owners and ids."""
        if self._settings.against:
            return
        for owner, case_id in cases:
            for source in (self.own, self.judging):
                source.read(baselines.file_name(owner)).get(case_id)

    def check_name_is_free(self, model: ModelRef) -> None:
        """A model outside the project goes by its file name. It must not take the baseline of one inside."""
        settings = self._settings
        inside = settings.root / model.name
        if settings.against or not model.path or not os.path.isfile(inside) or inside.samefile(model.path):
            return
        stored = self.own.read(baselines.file_name(model.name)).all().values()
        if settings.baselines == default_baselines(settings.root) or any(record.recipe.model_path for record in stored):
            raise UsageError(
                f"{model.path} is outside the project, and would share the baseline of the project's own "
                f"{model.name}. To compare the two, add --ort-against={model.name}. To gate it by itself, rename it."
            )

    def make_sure_git_takes(self, names: Iterable[str]) -> list[Note]:
        """A baseline's path holds its model's. So a pattern for models, like `*.onnx*` or `out/`, matches it too."""
        notes = []
        repository = self._repository
        folder = self._folder_in_the_project()
        if folder is None or not repository.exists() or repository.ignores(""):
            return []
        paths = [f"{folder}/{name}" for name in names]
        ignored = sorted(repository.ignored_among(paths))
        if ignored:
            notes.append(self._take_back(folder, ignored))
        in_lfs = [path for path in paths[:_FILES_CHECKED_IN_GIT] if repository.keeps_in_lfs(path)]
        if in_lfs:
            notes.append(
                Note(
                    f"{listed(in_lfs)} would go into Git LFS, where a pull request's base can't be read. "
                    "Narrow the pattern in .gitattributes that matches it, as in *.onnx."
                )
            )
        return notes

    def _take_back(self, folder: str, ignored: list[str]) -> Note:
        """By a .gitignore in the folder of baselines, unless the project ignores all of that folder.

        A folder that holds other files gets none, since git would then take those too.
        """
        path = self._settings.root / folder / ".gitignore"
        is_meant = self._repository.ignores(f"{folder}/any.json")
        if not is_meant and baselines.holds_only_baselines(path.parent):
            with contextlib.suppress(OSError):  # the note then says that they are still ignored
                path.write_text(_TAKING_BACK, encoding="utf-8")
            if not self._repository.ignored_among(ignored):
                return Note(
                    f"git ignores {listed(ignored)} by a pattern for models, so {folder}/.gitignore was written to "
                    "take it back. Commit that too."
                )
        return Note(
            f"git ignores {listed(ignored)}, so CI would have no baseline. "
            "Narrow the pattern in .gitignore that matches it; `git check-ignore -v` shows which."
        )

    def providers_with_records(self, owner: str, start_of_id: str) -> set[str]:
        files = [source.read(baselines.file_name(owner)) for source in (self.own, self.judging)]
        rests = (stored[len(start_of_id) :] for file in files for stored in file if stored.startswith(start_of_id))
        return {rest.partition("-")[0].removesuffix("]") for rest in rests}


# Following a model or a test that was moved.


class Former(NamedTuple):
    """The id that a case once had, and its record."""

    id: str
    record: Record


class Renames:
    """Finds the record that a case had under another id. It looks, in this order, for one that is:

    1. of a file that has moved or been replaced, whether or not its baseline file moved along;
    2. of the same test of a model, whose id named the model otherwise;
    3. of a test in the same module that has been renamed.
    """

    def __init__(
        self, settings: Settings, judged_by: Baselines, repository: Repository, base_commit: str | None
    ) -> None:
        self._settings = settings
        self._root = settings.root
        self._judged_by = judged_by
        self._repository = repository
        self._base_commit = base_commit
        self._former_names: dict[str, list[str]] = {}
        """By path, what git says that the file was called."""
        self._successor = functools.cache(functools.partial(repository.successor, base=base_commit))

    def former(self, owner: str, case_id: str, case: Case, digest: str) -> Former | None:
        if owner.startswith(HUB_PREFIX):
            return None
        if "://" in owner:
            return self._at_another_address(owner, case_id)
        former = self._in_another_file(owner, case_id, case, digest)
        if former:
            return former
        if case.is_code:
            return self._under_another_test(owner, case_id, None, digest)
        if owner.endswith(".py") and case.model:
            former = self._with_another_model_part(owner, case_id, case, digest)
            return former or self._under_another_test(owner, case_id, case.model.name, digest)
        return None

    def _at_another_address(self, owner: str, case_id: str) -> Former | None:
        former = self._settings.former_address(owner, map(baselines.owner_of, self._judged_by.names()))
        if former is None:
            return None
        former_id = former + case_id.removeprefix(owner)
        record = self._judged_by.read(baselines.file_name(former)).get(former_id)
        return Former(former_id, record) if record else None

    def _in_another_file(self, owner: str, case_id: str, case: Case, digest: str) -> Former | None:
        rest = case_id.removeprefix(owner)
        stored = self._judged_by.read(baselines.file_name(owner))
        for stored_id in stored:
            was_moved_along = stored_id.endswith(rest) and not stored_id.startswith(owner)
            record = stored.get(stored_id) if was_moved_along else None
            if record:
                return Former(stored_id, record)

        gone: dict[str, Former] = {}
        for orphan in self._orphans:
            record = self._judged_by.read(baselines.file_name(orphan)).get(orphan + rest)
            # A model outside the project has no path here to lose.
            if record and (orphan.endswith(".py") or record.recipe.model_path):
                gone[orphan] = Former(orphan + rest, record)
        return self._moved_to(owner, gone, case, digest)

    def _with_another_model_part(self, owner: str, case_id: str, case: Case, digest: str) -> Former | None:
        """A test's id names its model only while it has several, and then changes when that model moves."""
        assert case.model is not None
        start = case_id.removesuffix(f"{case.label}]")
        end = f"{case.configuration}]"
        stored = self._judged_by.read(baselines.file_name(owner))
        by_model: dict[str, Former] = {}
        for stored_id in stored:
            if not (stored_id.startswith(start) and stored_id.endswith(end)):
                continue
            record = stored.get(stored_id)
            name = _model_name(record) if record else None
            model_part = stored_id[len(start) : -len(end)]
            if record and name and model_part in ("", f"{name}-"):
                by_model[name] = Former(stored_id, record)

        gone = {name: former for name, former in by_model.items() if self._is_gone(name)}
        return by_model.get(case.model.name) or self._moved_to(case.model.name, gone, case, digest)

    def _under_another_test(self, owner: str, case_id: str, model: str | None, digest: str) -> Former | None:
        """The one record, of the same model or statements and configuration, whose test is no longer in the module."""
        if not (self._root / owner).is_file():
            return None
        source = (self._root / owner).read_text(errors="replace")
        stored = self._judged_by.read(baselines.file_name(owner))
        label = case_id[len(owner) :].partition("[")[2]

        candidates = []
        for stored_id in stored:
            test_id = stored_id.removeprefix(owner)
            if test_id.partition("[")[2] != label or not is_test_gone(test_id, source):
                continue
            record = stored.get(stored_id)
            if record and _is_of_the_same_work(record, model, digest):
                candidates.append(Former(stored_id, record))
        return candidates[0] if len(candidates) == 1 else None

    def _moved_to(self, path: str, gone: dict[str, Former], case: Case, digest: str) -> Former | None:
        """The one file among `gone` that has become `path`. An equal file name alone shows nothing."""

        def is_renamed_in_git(old: str) -> bool:
            return "://" not in path and (old in self._names_in_git(path) or self._successor(old) == path)

        def is_the_same_model(old: str) -> bool:
            return not old.endswith(".py") and gone[old].record.recipe.digest == digest

        def is_the_same_test(old: str) -> bool:
            if not old.endswith(".py") or posixpath.basename(old) != posixpath.basename(path):
                return False
            return _is_of_the_same_work(gone[old].record, case.model.name if case.model else None, digest)

        for is_a_match in (is_renamed_in_git, is_the_same_model, is_the_same_test):
            matches = [old for old in gone if is_a_match(old)]
            if len(matches) == 1:
                return gone[matches[0]]
        return None

    def gone_namesake(self, owner: str) -> str | None:
        """A file of the same name that has a baseline and is gone. One that git ignores may just not be built."""
        for orphan in self._orphans:
            is_a_namesake = orphan != owner and posixpath.basename(orphan) == posixpath.basename(owner)
            if is_a_namesake and not self._repository.ignores(orphan):
                return orphan
        return None

    def _is_gone(self, name: str) -> bool:
        return "://" not in name and not os.path.lexists(self._root / name)

    @functools.cached_property
    def _orphans(self) -> list[str]:
        """The models and test modules that are gone, and still have a baseline file that reads."""
        owners = map(baselines.owner_of, self._judged_by.names())
        missing = {baselines.file_name(owner) for owner in owners if self._is_gone(owner)}
        if not missing:
            return []
        readable, _ = self._judged_by.readable()
        return [name.removesuffix(".json") for name in readable if name in missing]

    def _names_in_git(self, path: str) -> list[str]:
        if path in self._former_names:
            return self._former_names[path]

        names = []
        for commit in ("HEAD", self._base_commit):
            name = self._repository.renamed_from(commit, path) if commit else None
            if name:
                names.append(name)

        committed_name = names[0] if names else path
        renames = ("--follow", "--relative", "--diff-filter=R", "--name-status", "--format=")
        log = self._repository.text("log", f"-{_MOST_RENAMES}", *renames, "--", literal(committed_name))
        names += [line.split("\t")[1] for line in (log or "").splitlines() if line.count("\t") == 2]
        self._former_names[path] = names
        return names


def _is_of_the_same_work(record: Record, model: str | None, digest: str) -> bool:
    """Whether it has this digest, or a model of this name."""
    if record.recipe.digest == digest:
        return True
    return bool(model) and _model_name(record) == model


def _model_name(record: Record) -> str | None:
    model = record.recipe.model
    if model is None:
        return None
    return f"{HUB_PREFIX}{model.hub.repo}/{model.hub.file}" if model.hub else model.url or model.path


# Records whose model or test is gone. When in doubt, a record is in use.


def unused_records(files: Mapping[str, BaselineFile], root: Path, repository: Repository) -> dict[str, str]:
    """Each such id, with the name of its baseline file."""
    by_owner: dict[str, dict[str, str]] = {}
    for name, file in files.items():
        owner = name.removesuffix(".json")
        ids = _ids_that_look_unused(file, owner, root)
        if ids:
            by_owner[owner] = dict.fromkeys(ids, name)

    # A model that git ignores is built, and may just not be built yet.
    missing = [owner for owner in by_owner if not os.path.isfile(root / owner)]
    in_use = repository.ignored_among(missing)
    in_use |= _judging_a_successor([owner for owner in missing if owner not in in_use], files, repository)

    unused: dict[str, str] = {}
    for owner, names_by_id in by_owner.items():
        if owner not in in_use:
            unused |= names_by_id
    return unused


def _ids_that_look_unused(file: BaselineFile, owner: str, root: Path) -> list[str]:
    is_a_module = owner.endswith(".py")
    if not os.path.isfile(root / owner):
        return list(file) if is_a_module or _was_in_the_project(file) else []

    current_ids = [case_id for case_id in file if case_id.startswith(owner)]
    unused = []
    if is_a_module:
        source = (root / owner).read_text(errors="replace")
        unused += [case_id for case_id in current_ids if is_test_gone(case_id.removeprefix(owner), source)]
    # Ids from before a move still judge the file until it has its own.
    if current_ids:
        unused += [case_id for case_id in file if not case_id.startswith(owner)]
    return unused


def _was_in_the_project(file: BaselineFile) -> bool:
    """Of a model, going by its first record."""
    try:
        record = file.get(next(iter(file), ""))
    except UsageError:
        return False
    return record is not None and record.recipe.model_path is not None


def _judging_a_successor(missing: list[str], files: Mapping[str, BaselineFile], repository: Repository) -> set[str]:
    """A file that moved is judged by its old records until it has its own. One of the same name may be that file."""
    if not missing:
        return set()
    paths = (repository.text("ls-files", "-z", "--cached", "--others", "--exclude-standard") or "").split("\0")
    unrecorded = {posixpath.basename(path) for path in paths if baselines.file_name(path) not in files}

    def has_successor(gone: str) -> bool:
        successor = repository.successor(gone)
        return successor is not None and baselines.file_name(successor) not in files

    return {gone for gone in missing if posixpath.basename(gone) in unrecorded or has_successor(gone)}


def is_test_gone(test_id: str, source: str) -> bool:
    """Going by its module's text alone. `test_id` is what follows the module in an id, as in `::TestA::test_b[1]`."""
    names = test_id.partition("[")[0].split("::")[1:]
    *classes, function = names or [""]
    if any(name not in source for name in classes):
        return True
    may_inherit = "import *" in source or any(re.search(rf"class {re.escape(name)}\(", source) for name in classes)
    return not may_inherit and not re.search(rf"\b{re.escape(function)}\b", source)
