"""What all the cases of code in a run share: versions and their diffs, checkouts, builds and installed packages."""

import contextlib
import functools
import os
import posixpath
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from pytest_ortperf.config.project import relative_name
from pytest_ortperf.domain.errors import RuntimeNotFound, UsageError
from pytest_ortperf.domain.notes import Note
from pytest_ortperf.domain.records import CodeRecord
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.environments.virtualenvs import Interpreter
from pytest_ortperf.system import ci, files
from pytest_ortperf.targets.code.changed_packages import Distributions
from pytest_ortperf.targets.code.pytest_runs import Invocation
from pytest_ortperf.targets.model.archive import Archive
from pytest_ortperf.targets.model.files import ModelFiles
from pytest_ortperf.targets.model.places.cache import note_on_a_failed_cache
from pytest_ortperf.targets.target import AtCommit, Recorded, Reference
from pytest_ortperf.versions import building, packages
from pytest_ortperf.versions.checkout import Checkout
from pytest_ortperf.versions.diff import Diff, text_of
from pytest_ortperf.versions.pins import Pins, declares
from pytest_ortperf.versions.version import Version, Versions
from pytest_ortperf.versions.work_tree import Files, Status
from pytest_ortperf.worker.watch.events import MODEL_SUFFIXES, short_name
from pytest_ortperf.worker.watch.paths import name_among_packages

# A comparison needs up to four: each version with its own tests, and with the other's.
_CHECKOUTS_KEPT = 4


def is_source_code(name: str) -> bool:
    """Such a file is part of today's version even before git has it. Any other untracked file is the user's data."""
    return name.lower().endswith(".py") or building.is_compiled(name)


def is_data(name: str) -> bool:
    """It is neither source code nor a model."""
    return not (is_source_code(name) or name.lower().endswith(MODEL_SUFFIXES))


def module_name(name: str) -> str:
    """The last part of what a file is imported as: `b`, for both `a/b.py` and `a/b/__init__.py`."""
    return posixpath.basename(name.removesuffix(".py").removesuffix("/__init__"))


def is_a_test_file(name: str) -> bool:
    """By the names that pytest looks for, unless it is told others."""
    last = name.rpartition("/")[2]
    return last.endswith(".py") and (last.startswith("test_") or last.endswith("_test.py"))


def model_name(path: Path, root: Path) -> str:
    """What records and messages call a file: its path within its package, else within the project, else a short one."""
    return name_among_packages(str(path)) or relative_name(path, root) or short_name(str(path))


class Codebase:
    """The user's project in all its versions. A run has one, so that nothing costly is done twice.

    It knows nothing of what a test uses. A version's files are reached in these steps, each when it is first needed:

    1. `version_of` finds the version that a baseline or a commit stands for.
    2. `diff` says how that version's files differ from the work tree's.
    3. `checkout` sets folders aside for it. `fill` puts the files there, before each process.

    `keep` goes the other way: it saves today's files, so that a later run finds them in step 1.

    Its state:

    - `versions` gets old files from git or the cache. `models` does the same for models that git doesn't hold.
    - `build_command` is the setting `build`. `builder` runs that, or the project's build backend.
    - `runs_beside_others` is whether other workers of this run measure too. A test on one thread then takes one core.
    - `pins(diff)` gives the packages that a version asks for, and `naming(pattern)` the files that have a match for a
      regular expression. Both remember their answers.
    - `_status` is git's status of the work tree. `_diffs` depend on it, and are dropped when it is asked anew.
    - `_filled` are the checkouts that hold their files, with the one that was used longest ago first.
    """

    def __init__(
        self, machine: Machine, versions: Versions, models: Archive, build_command: str | None, runs_beside_others: bool
    ) -> None:
        self.machine = machine
        self.versions = versions
        self.models = models
        self.build_command = build_command
        self.runs_beside_others = runs_beside_others
        self.work_tree = versions.work_tree
        self.builder = building.Builder(machine, versions.cache, self.work_tree, versions.history)

        self._status: Status | None = None
        self._recorded: dict[Recorded, Version] = {}
        self._diffs: dict[Version, Diff] = {}
        self._checkouts: dict[object, Checkout] = {}
        self._filled: list[Checkout] = []
        self.pins = functools.cache(self._pins)
        self.naming = functools.cache(self.work_tree.naming)

    @functools.cached_property
    def distributions(self) -> Distributions:
        return Distributions(self.work_tree)

    @functools.cached_property
    def head(self) -> Version:
        """What a baseline's files are recorded against. Without a commit, that is a version with no files."""
        commit = self.work_tree.repository.commit("HEAD") if self.work_tree.is_in_git else None
        if commit:
            return Version("HEAD", commit)
        return Version("nothing", recorded=dict.fromkeys(self.work_tree.names))

    def status(self, is_anew: bool = False) -> Status:
        """Ask anew once tests may have written files. The diffs are then made anew too."""
        if is_anew or self._status is None:
            self._status = self.work_tree.status()
            self._diffs.clear()
        return self._status

    def version_of(self, reference: Reference) -> Version:
        """Raises CodeNotFound."""
        if isinstance(reference, AtCommit):
            return reference.version
        assert reference.record.recipe.code is not None
        if reference not in self._recorded:
            self._recorded[reference] = self.versions.as_recorded(reference.record.recipe.code, reference.brought_by)
        return self._recorded[reference]

    def diff(self, version: Version) -> Diff:
        """A commit has none of today's untracked code, unless a baseline recorded that. Raises CodeNotFound."""
        untracked = self.status().untracked if version.commit else ()
        if version not in self._diffs:
            added: Files = dict.fromkeys(filter(is_source_code, untracked))
            self._diffs[version] = Diff(self.work_tree, {**added, **self.versions.files_of(version)})
        return self._diffs[version]

    def _pins(self, diff: Diff) -> Pins:
        def newest(requirement: str) -> str:
            try:
                return self.machine.builds.environments.newest(requirement, Interpreter.todays())
            except RuntimeNotFound as error:
                text = f"the old version asks for {requirement}, and uv finds none: {error}"
                raise packages.obstacle_from(error, text) from None

        return Pins(diff, newest)

    def declares(self, version: Files, package: str, release: str | None = None) -> bool:
        """Whether one of the version's files of requirements asks for the package, and allows that release of it."""
        for name in {*self.work_tree.tracked, *version}:
            path = version.get(name, self.work_tree.top / name)
            if declares(name, functools.partial(text_of, path), package, release):
                return True
        return False

    def to_build(self, version: Version, diff: Diff) -> building.VersionToBuild:
        """It is known by a commit, and by the files that it has otherwise."""
        work_tree = self.work_tree
        commit = version.commit or self.head.commit
        names = set(version.recorded)
        if not version.commit:
            names |= set(self.diff(self.head).in_substance)
        untracked = {name: work_tree.top / name for name in self.status().untracked if is_source_code(name)}
        digests = [(name, work_tree.digest_in(diff.files, name)) for name in sorted(names)]
        return building.VersionToBuild(commit, {**untracked, **diff.files}, [commit, digests])

    def checkout(
        self, commit: str | None, own_files: Files, is_the_newer: bool = False, own_parts: Files | None = None
    ) -> Checkout:
        """The two sides of a comparison never share one, even if their files are the same.

        Nor do versions with other `own_parts`, which are the models and builds that the caller will put there.
        """
        key = (commit, frozenset(own_files.items()), is_the_newer, frozenset((own_parts or {}).items()))
        if key not in self._checkouts:
            folder = Path(tempfile.mkdtemp(prefix="", dir=self._beside_the_work_tree))
            short = Path(tempfile.mkdtemp(prefix="", dir=self.machine.scratch))
            history = self.versions.history
            self._checkouts[key] = Checkout(
                self.work_tree, history, commit or self.head.commit, own_files, folder, short
            )
        return self._checkouts[key]

    @functools.cached_property
    def _beside_the_work_tree(self) -> Path:
        """A test that writes in the project would be far quicker in a temporary folder that is in memory."""
        places = [files.cache_folder()]
        git_folder = self.work_tree.repository.text("rev-parse", "--absolute-git-dir")
        if git_folder:
            places.append(Path(git_folder))
        return self.machine.scratch_beside(self.work_tree.top, places)

    def fill(self, checkout: Checkout) -> None:
        """Those that were used longest ago are emptied, since a bisection goes through many. Raises CodeNotFound."""
        self._filled = [filled for filled in self._filled if filled is not checkout]
        self._filled.append(checkout)
        while len(self._filled) > _CHECKOUTS_KEPT:
            self._filled.pop(0).empty()
        checkout.fill()

    def ini_file(self, invocation: Invocation) -> str | None:
        """The name of the file that configures pytest today."""
        return self.work_tree.trees.in_today(invocation.ini_file) if invocation.ini_file else None

    def models_at(self, paths: Iterable[str]) -> dict[str, ModelFiles]:
        """By their paths. Those that a test made for itself, and that are gone by now, are left out."""
        models = {}
        for path in filter(os.path.isfile, paths):
            with contextlib.suppress(UsageError):  # it only has a model's name, or the code decrypts it
                models[path] = self.models.reader.files(Path(path))
        return models

    def keep(self, code: CodeRecord) -> Sequence[Note]:
        """Save the files of code that is being recorded, as far as the work tree has them and git tracks them."""
        work_tree = self.work_tree
        status = self.status()

        digests = {}
        for path, digest in code.files.items():
            if not digest:
                continue
            name = work_tree.from_top(path)
            if name and _may_be_kept(name, status):
                digests[name] = digest

        try:
            self.versions.keep(digests)
        except OSError as error:
            return [note_on_a_failed_cache(error)]
        if work_tree.is_in_git or work_tree.repository.obstacle:
            return []
        return [
            Note("This project isn't in a git repository, so only this machine's cache keeps the code for a replay.")
        ]


def _may_be_kept(name: str, status: Status) -> bool:
    if status.is_outside_git(name):
        return False
    # CI saves the cache, and a job may have written a secret into a file.
    may_hold_a_secret = is_data(name) and ci.in_ci() and name in status.edited
    return not may_hold_a_secret
