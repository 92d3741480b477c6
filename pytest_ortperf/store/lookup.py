"""Finding the record that judges a case: in the work tree, at the base of a branch, or under a former id."""

import functools
import itertools
import os
from collections.abc import Iterable

from msgspec import Struct

from pytest_ortperf.config.matrix import Case
from pytest_ortperf.config.model_refs import ModelRef
from pytest_ortperf.config.project import default_baselines, relative_name
from pytest_ortperf.config.settings import Settings
from pytest_ortperf.domain import notes
from pytest_ortperf.domain.documents import Document
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.records import Record
from pytest_ortperf.domain.results import Base
from pytest_ortperf.store import base_ref, baselines
from pytest_ortperf.store.baselines import BaselineFolder, Baselines
from pytest_ortperf.store.renames import Renames
from pytest_ortperf.system.git import GitError, Repository, literal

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
    note: notes.Note | None = None

    def or_its_own(self, base: Base | None) -> "Baseline":
        """For a case that can't be compared with the base itself. If that has no record, the branch's own judges it."""
        if self.record or not base:
            return self
        return Baseline(self.own, self.own, note=notes.NotInTheBase(base.ref) if self.own else self.note)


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
        return None if settings.against else base_ref.find_base(self._repository, settings.base)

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
            return Baseline(former.record, own, has_base, former.id, notes.FormerId(former.id))
        namesake = self._renames.gone_namesake(owner)
        return Baseline(None, own, has_base, note=notes.NamesakeGone(namesake) if namesake else None)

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

    def kept_from_git(self, names: Iterable[str]) -> list[notes.Note]:
        """A pattern like `*.onnx*`, meant for models, matches their baselines too."""
        repository, folder = self._repository, relative_name(self._settings.baselines, self._settings.root)
        if folder is None or not repository.exists() or repository.ignores(""):
            return []
        paths = [f"{folder}/{name}" for name in itertools.islice(names, _FILES_CHECKED_IN_GIT)]
        ignored, in_lfs = sorted(repository.ignored_among(paths)), list(filter(repository.keeps_in_lfs, paths))
        return [
            kind(found) for kind, found in ((notes.BaselineIgnored, ignored), (notes.BaselineInLfs, in_lfs)) if found
        ]

    def providers_with_records(self, owner: str, start_of_id: str) -> set[str]:
        files = [source.read(baselines.file_name(owner)) for source in (self.own, self.judging)]
        rests = (stored[len(start_of_id) :] for file in files for stored in file if stored.startswith(start_of_id))
        return {rest.partition("-")[0].removesuffix("]") for rest in rests}
