"""Finding the record that judges a case: in the work tree, at the base of a branch, or under a former id."""

import functools
import itertools
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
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

# Following a model or a test that was moved, so that moving it doesn't escape the gate.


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


# Finding the record that judges a case: in the work tree, at the base of a branch, or under a former id.


# git is asked about each, and one pattern usually matches them all.
_FILES_CHECKED_IN_GIT = 20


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
    def __init__(self, settings: Settings, repository: Repository, sent: SentBaselines | None = None) -> None:
        self._settings, self._repository, self._sent = settings, repository, sent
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
        if (folder := relative_name(self._settings.baselines, self._settings.root)) is None:
            raise UsageError(
                f"The baselines in {self._settings.baselines} are outside the project, so {self.base.ref} has none. "
                "Use --ort-base=none."
            )
        return self.at_commit(self.base.commit, folder)

    def to_send(self, with_files: bool) -> SentBaselines:
        def texts(source: Baselines) -> dict[str, str]:
            return {name: text for name in source.names() if (text := source.text(name)) is not None}

        if not with_files:
            return SentBaselines(self.base)
        return SentBaselines(self.base, texts(self.own), texts(self.judging) if self.base else None)

    @functools.cached_property
    def _renames(self) -> Renames:
        return Renames(self._settings.root, self.judging, self._repository, self.base.commit if self.base else None)

    def find(self, owner: str, case_id: str, case: Case, digest: str) -> Baseline:
        """`digest` is that of today's model or test function, by which one that has moved is recognised."""
        if self._settings.against:
            return Baseline()

        def of_this_kind(record: Record | None) -> Record | None:
            """A test that gated a model may now gate code, under the same id."""
            return record if record and (record.recipe.code is not None) == case.is_code else None

        name, has_base = baselines.file_name(owner), self.base is not None
        own = of_this_kind(self.own.read(name).get(case_id))
        if record := of_this_kind(self.judging.read(name).get(case_id)):
            return Baseline(record, own, has_base)
        if (former := self._renames.former(owner, case_id, case, digest)) and of_this_kind(former.record):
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
        repository, folder = self._repository, relative_name(self._settings.baselines, self._settings.root)
        name = baselines.file_name(owner)

        def has_it(commit: str) -> bool:
            try:
                theirs = self.at_commit(commit, folder).read(name).get(case_id)
            except baselines.NotFetched as error:
                raise GitError(f"this partial clone lacks the baselines at {commit[:9]}") from error
            except UsageError:  # it was committed in a conflict
                return False
            return bool(theirs and theirs.lineage == record.lineage and theirs.recipe.tested == record.recipe.tested)

        if folder is None or not (head := repository.commit("HEAD")):
            return None
        commit = next(filter(has_it, [head, *([self.base.commit] if self.base else [])]), None)
        for _ in repository.deepening() if commit else ():
            while commit:
                last, *parents = repository.lines(
                    "log", "-1", "--format=%H %P", commit, "--", literal(f"{folder}/{name}")
                )[0].split()
                if not parents and repository.parents(last):
                    break  # the clone ends here
                if (commit := next(filter(has_it, parents), None)) is None:
                    return last
        return None

    def check_readable(self, cases: Iterable[tuple[str, str]]) -> None:
        """`cases` are owners and ids."""
        for owner, case_id in () if self._settings.against else cases:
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

    def kept_from_git(self, names: Iterable[str]) -> Iterator[Note]:
        """A pattern like `*.onnx*`, meant for models, matches their baselines too."""
        repository, folder = self._repository, relative_name(self._settings.baselines, self._settings.root)
        if folder is None or not repository.exists() or repository.ignores(""):
            return
        paths = [f"{folder}/{name}" for name in itertools.islice(names, _FILES_CHECKED_IN_GIT)]
        ignored = sorted(repository.ignored_among(paths))
        if ignored:
            yield Note(
                f"git ignores {listed(ignored)}, so CI would have no baseline. "
                "Narrow the pattern in .gitignore that matches it; `git check-ignore -v` shows which."
            )
        in_lfs = [path for path in paths if repository.keeps_in_lfs(path)]
        if in_lfs:
            yield Note(
                f"{listed(in_lfs)} would go into Git LFS, where a pull request's base can't be read. "
                "Narrow the pattern in .gitattributes that matches it, as in *.onnx."
            )

    def providers_with_records(self, owner: str, start_of_id: str) -> set[str]:
        files = [source.read(baselines.file_name(owner)) for source in (self.own, self.judging)]
        rests = (stored[len(start_of_id) :] for file in files for stored in file if stored.startswith(start_of_id))
        return {rest.partition("-")[0].removesuffix("]") for rest in rests}


# Records whose model or test is gone. When in doubt, a record is in use.


def unused_records(texts: Mapping[str, BaselineFile], root: Path, repository: Repository) -> dict[str, str]:
    """Each such id, with the name of its baseline file."""
    unused: dict[str, dict[str, str]] = {}
    for name, text in texts.items():
        owner = name.removesuffix(".json")
        if os.path.isfile(root / owner):
            source = (root / owner).read_text(errors="replace") if owner.endswith(".py") else None
            own = [case_id for case_id in text if case_id.startswith(owner)]
            gone = [case_id for case_id in own if source is not None and is_test_gone(case_id[len(owner) :], source)]
            # Ids from before a move still judge the file until it has its own.
            gone += [case_id for case_id in text if own and not case_id.startswith(owner)]
        else:
            gone = list(text) if owner.endswith(".py") or _was_in_the_project(text) else []
        if gone:
            unused[owner] = dict.fromkeys(gone, name)
    # A model that git ignores is built, and may just not be built yet.
    missing = [owner for owner in unused if not os.path.isfile(root / owner)]
    in_use = repository.ignored_among(missing)
    in_use |= _judging_a_successor([owner for owner in missing if owner not in in_use], texts, repository)
    return {case_id: name for owner, ids in unused.items() if owner not in in_use for case_id, name in ids.items()}


def _judging_a_successor(missing: list[str], texts: Mapping[str, BaselineFile], repository: Repository) -> set[str]:
    """A file that moved is judged by its old records until it has its own. One of the same name may be that file."""
    if not missing:
        return set()
    listed = repository.text("ls-files", "-z", "--cached", "--others", "--exclude-standard") or ""
    unrecorded = {posixpath.basename(path) for path in listed.split("\0") if baselines.file_name(path) not in texts}
    renames = functools.cache(repository.renames)

    def has_successor(gone: str) -> bool:
        removal = repository.text("log", "-1", "--diff-filter=D", "--format=%H", "--", literal(gone))
        renamed = (renames(f"{removal}^", removal) if removal else renames("HEAD")).get(gone)
        return renamed is not None and baselines.file_name(renamed) not in texts

    return {gone for gone in missing if posixpath.basename(gone) in unrecorded or has_successor(gone)}


def _was_in_the_project(text: BaselineFile) -> bool:
    try:
        record = text.get(next(iter(text), ""))
    except UsageError:
        return False
    return record is not None and record.recipe.model_path is not None


def is_test_gone(test_id: str, source: str) -> bool:
    *classes, function = test_id.partition("[")[0].split("::")[1:] or [""]
    if any(name not in source for name in classes):
        return True
    may_inherit = "import *" in source or any(re.search(rf"class {re.escape(name)}\(", source) for name in classes)
    return not may_inherit and not re.search(rf"\b{re.escape(function)}\b", source)
