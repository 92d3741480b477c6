"""A version of the project, made ready to run the tests of one watched run in a checkout."""

import functools
import os
import tempfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pytest_ortperf.domain.errors import (
    CodeNotFound,
    ModelNotFound,
    NotKeptApart,
    PackageNotFound,
    PythonNotFound,
)
from pytest_ortperf.domain.notes import Note
from pytest_ortperf.domain.records import LoadedModel, RuntimeRecord
from pytest_ortperf.domain.text import listed
from pytest_ortperf.environments.virtualenvs import Interpreter
from pytest_ortperf.targets.code.built_parts import Building, Doubt
from pytest_ortperf.targets.code.changed_files import Accounting
from pytest_ortperf.targets.code.codebase import Codebase
from pytest_ortperf.targets.code.places import InCheckout
from pytest_ortperf.targets.code.subject import CodeSubject
from pytest_ortperf.targets.code.usage import Logged
from pytest_ortperf.targets.code.watched_run import WatchedRun
from pytest_ortperf.versions import packages
from pytest_ortperf.versions.checkout import Checkout
from pytest_ortperf.versions.version import Version
from pytest_ortperf.versions.work_tree import Files
from pytest_ortperf.worker.watch.files import MISSING, READ, UPDATE
from pytest_ortperf.worker.watch.paths import is_inside, name_below, resolved

BY_RELATIVE_PATHS = "Make the code find it from __file__ or the working folder, and not by an absolute path."


class Wanted(NamedTuple):
    """What a test needs of a version, besides its files. Tests that want the same share one `OtherVersion`."""

    version: Version
    python: str
    """Its version."""
    runtime: RuntimeRecord | None = None
    """Only under another Python, where it must be installed with the other packages."""
    packages: tuple[tuple[str, str], ...] = ()
    """Those that differ from what is installed, with their versions."""
    direct_packages: tuple[str, ...] = ()
    """Those of them that the project's own files import."""
    from_a_baseline: tuple[tuple[str, str], ...] = ()
    """Those of them that a baseline names, which isn't trusted."""
    old_models: tuple[LoadedModel, ...] = ()
    """The models outside git that its test loaded, and that today's doesn't."""
    new_models: tuple[str, ...] = ()
    """The digests of those that only today's test loads."""
    doubts: tuple[Doubt, ...] = ()
    """The built parts of which it needs its own."""
    may_be_built: tuple[str, ...] = ()
    """The files outside git that the setting `build` may make. Empty if that needn't run."""


class OtherVersion:
    """A version that runs in a checkout. That is usually the old one, but may be today's, or a step of a bisection.

    Any of these steps may raise Unobtainable. As it is made:

    1. It installs the packages and the Python that differ from today's.
    2. It gets its own copy of each installed copy of the project that has a changed file.
    3. It builds the built parts that are in doubt.
    4. It finds its old models.

    `subject` then gives a side that runs in its checkout. For each process of that side:

    5. `_prepare` fills the checkout, and puts there the data files and what steps 2 to 4 gave.
    6. After each test, `_check` makes sure that the process used nothing of today's that differs.

    Its state:

    - `_files` are its files that differ from the work tree's, by their names.
    - `_own_copies` has each installed copy, with where its own lies. `built` is what step 3 made, or couldn't make.
    - `_recorded_models` are the old models that it is expected to load. One that belongs in the project is in
      `_models_in_the_tree`, by the path of today's. Any other is in `_swapped_models`, and is swapped as it loads.
    - `_missing_models` has an error for each that wasn't found. It is raised only once that turns out to matter.
    - `_places` has one place for each set of files, since it may also run another version's tests.
    - `_harmless` are the paths that have passed the check, for each place.
    - `_wrote_outside` are the real files that it has written.
    """

    def __init__(
        self, codebase: Codebase, run: WatchedRun, accounting: Accounting, wanted: Wanted, newer_than: Accounting | None
    ) -> None:
        """For today's own version, `newer_than` is the old one's accounting, which knows the copies that are stale."""
        self._codebase = codebase
        self._work_tree = codebase.work_tree
        self._run = run
        self.accounting = accounting
        self.wanted = wanted
        self._files = accounting.diff.files
        self._places: dict[object, InCheckout] = {}
        self._harmless: dict[InCheckout, set[str]] = {}
        self._wrote_outside: set[str] = set()

        self._environment = self._install()

        folder = Path(tempfile.mkdtemp(dir=codebase.machine.scratch))
        copies = newer_than.copies if newer_than else accounting.copies
        self._own_copies = copies.make_own(self._files, folder)

        self._building = Building(codebase, wanted.version, accounting, self._environment.python, self._own_copies)
        self._building.make(wanted.doubts, wanted.may_be_built)
        self.built = self._building.own

        self._recorded_models: list[LoadedModel] = []
        self._missing_models: list[ModelNotFound] = []
        self._models_in_the_tree: dict[str, Path | None] = {}
        self._swapped_models: dict[str, Path] = {}
        for loaded in wanted.old_models:
            self._restore_model(loaded)

    def _install(self) -> packages.Environment:
        wanted = self.wanted
        environments = self._codebase.machine.builds.environments
        python = environments.interpreter(wanted.python)
        is_another_python = python != Interpreter.todays()
        in_use = self._codebase.distributions.names_of(self._run.all_modules) if is_another_python else ()

        of_the_commit = dict(set(wanted.packages) - set(wanted.from_a_baseline))
        if wanted.runtime:
            if wanted.runtime.build or not packages.is_a_runtime(wanted.runtime.distribution):
                raise PythonNotFound(f"{wanted.runtime} can't be installed for Python {python.version}")
            of_the_commit[wanted.runtime.distribution] = wanted.runtime.version
        if wanted.from_a_baseline:
            return self._install_as_recorded(of_the_commit, python, in_use)

        def is_surely_needed(name: str) -> bool:
            return bool(packages.installed_version(name)) or name in wanted.direct_packages

        try:
            return packages.install_as_required(of_the_commit, environments, python, in_use)
        except PackageNotFound:
            # What a lock file no longer has may have been for another platform.
            unsure = [name for name in of_the_commit if not is_surely_needed(name)]
            if not unsure:
                raise
            needed = {name: of_the_commit[name] for name in of_the_commit.keys() - unsure}
            return replace(packages.install_as_required(needed, environments, python, in_use), left_out=tuple(unsure))

    def _install_as_recorded(
        self, of_the_commit: dict[str, str], python: Interpreter, in_use: Collection[str]
    ) -> packages.Environment:
        """A baseline isn't trusted to name or build a package that the old commit doesn't ask for.

        So the packages that the old commit asks for are installed first. That shows what else they require.
        """
        environments = self._codebase.machine.builds.environments
        is_declared = functools.partial(self._codebase.declares, self._files)
        recorded = dict(self.wanted.from_a_baseline)
        versions, _ = packages.allowed_by_a_baseline(recorded, (), is_declared)
        declared = {name: version for name, version in versions.items() if is_declared(name, version)}
        required = packages.install_as_required(of_the_commit | declared, environments, python, in_use)
        if recorded.items() <= required.versions.items():
            return required

        def is_required(name: str) -> bool:
            return name in required.versions or is_declared(name)

        versions, left_out = packages.allowed_by_a_baseline(recorded, self.wanted.direct_packages, is_required)

        def may_add(name: str) -> bool:
            if python != Interpreter.todays():  # an older Python may need backports
                return True
            return name not in left_out and (bool(packages.installed_version(name)) or is_required(name))

        def may_build(name: str) -> bool:
            return name in required.versions and recorded.get(name) in (None, required.versions[name])

        environment = packages.install(versions | of_the_commit, environments, may_add, python, in_use, may_build)
        return replace(environment, left_out=left_out)

    def _restore_model(self, loaded: LoadedModel) -> None:
        """An old model goes where the old code will look. One outside the project is swapped as it loads."""
        name = self._work_tree.from_top(loaded.model.path) if loaded.model.path else None
        path = self._work_tree.top / name if name else None
        if path and str(path) in self.built.files:
            return

        self._recorded_models.append(loaded)
        try:
            model = self._codebase.models.find(loaded.model)
        except ModelNotFound as error:  # the old code may still make or fetch it by itself
            self._missing_models.append(error)
            if path:
                self._models_in_the_tree[str(path)] = None
            return

        if path:
            external_data = [str(path.parent / inner) for inner in model.external]
            self._models_in_the_tree.update(zip([str(path), *external_data], model.paths, strict=True))
        else:
            self._swapped_models[loaded.name] = model.path

    def build_like(self, other: "OtherVersion") -> None:
        """Build what the other side has built for itself.

        The user's own build may be out of date, or have other flags than the backend gives, as a debug build has.
        """
        for doubt in other.built.by_backend:
            if doubt.part.path not in self.built.files:
                self._building.by_backend(doubt)
        if other.built.out_of_date and not self.built.files:
            self._building.by_command(other.wanted.may_be_built)

    @property
    def has_its_own_parts(self) -> bool:
        return bool(self.built.files or self._own_copies)

    @property
    def has_lost_a_file(self) -> bool:
        """Old models and builds come from the cache, which another job may empty."""
        cached = [*self._swapped_models.values(), *self.built.extensions.values(), *self._own_parts.values()]
        return not all(os.path.lexists(path) for path in cached if path)

    @property
    def _own_parts(self) -> Mapping[str, Path | None]:
        """By the path of today's file, the model or built part that takes its place. None if it is to have none."""
        return {**self._models_in_the_tree, **self.built.files}

    def subject(self, base: CodeSubject, is_the_newer: bool = False, others_files: Files | None = None) -> CodeSubject:
        """`base`, moved to this version. `others_files` are another version's tests and their data, to run here."""
        files = {**self._files, **(others_files or {})}
        key = (is_the_newer, frozenset(files.items()))
        if key not in self._places:
            self._places[key] = self._place(files, is_the_newer)

        invocation = base.invocation
        ini_file = self._codebase.ini_file(invocation)
        if ini_file and ini_file in files and files[ini_file] is None:  # this version has no such file
            invocation = replace(invocation, ini_file=None)

        package_folders = list(base.package_folders)
        if self._environment.folder:
            package_folders.insert(0, self._environment.folder)

        return replace(
            base,
            place=self._places[key],
            invocation=invocation,
            python=self._environment.python,
            package_folders=package_folders,
            extensions=self.built.extensions,
            old_models=self._swapped_models,
        )

    def _place(self, files: Files, is_the_newer: bool) -> InCheckout:
        surroundings = self._run.surroundings
        work_tree = self._work_tree
        checkout = self._codebase.checkout(self.wanted.version.commit, files, is_the_newer, self._own_parts)

        parts_outside = [path for path in self._own_parts if not work_tree.trees.names_in_today(path)]
        moves = {path: str(checkout.place_of(path)) for path in parts_outside}
        moves |= surroundings.moves(checkout)
        moves |= self._own_copies

        return InCheckout(
            work_tree,
            checkout,
            prepare=functools.partial(self._prepare, checkout, files),
            check=functools.partial(self._check, files),
            moves=moves,
            shared_files=surroundings.shared_files(),
            shared_folders=surroundings.shared_folders(work_tree),
        )

    def _prepare(self, checkout: Checkout, files: Files) -> None:
        self._codebase.fill(checkout)
        own_parts = self._own_parts
        self._run.surroundings.give_to(checkout, {*files, *self._work_tree.names_of(own_parts)})
        for path, own_part in own_parts.items():
            checkout.put(checkout.place_of(path), own_part)

        # A copy that lies in the project is found in the checkout, with no move.
        for copy, own_copy in self._own_copies.items():
            if self._work_tree.trees.names_in_today(copy):
                checkout.link(copy, own_copy)

    def _check(self, files: Files, place: InCheckout, logged: Logged, has_failed: bool) -> None:
        """Raises Unobtainable if the process lacked what it needed, or used something of today's that differs."""
        self._wrote_outside |= logged.wrote_outside
        used = {*(module.file for module in logged.modules), *logged.paths(READ, UPDATE), *logged.model_files}

        for name, cause in place.checkout.unfetched.items():
            if has_failed or str(place.checkout.top / name) in used:
                raise CodeNotFound(cause)
        self._check_for_lacking_files(place.checkout, logged)
        if has_failed:
            if self._missing_models:
                raise self._missing_models[0]
            return

        # Each place has its own version of the test's files, so what is harmless in one may not be in another.
        harmless = self._harmless.setdefault(place, set())
        self._check_for_files_of_today(files, place, used - harmless)
        self._check_built_parts(place, used)
        self._check_packages(logged)
        self._check_models(logged)
        harmless |= used

    def _check_for_lacking_files(self, checkout: Checkout, logged: Logged) -> None:
        """Without links, a checkout has only those files outside git that today's test uses."""
        if checkout.has_links:
            return
        in_the_project = self._run.surroundings.in_the_project
        for path in logged.paths(MISSING):
            name = name_below(path, str(checkout.top))
            if not name:
                continue
            todays = str(self._work_tree.top / name)
            is_missing_on_purpose = todays in in_the_project or todays in self._own_parts or name in self._files
            if not is_missing_on_purpose and os.path.isfile(todays) and not self._work_tree.was_written(todays):
                raise NotKeptApart(
                    f"the old version needs {self._work_tree.from_root(name)}, which git doesn't hold and today's test "
                    "doesn't use. Only on Linux does it get such files",
                    "Commit that file.",
                )

    def _check_for_files_of_today(self, files: Files, place: InCheckout, used: set[str]) -> None:
        """Reading one is harmless if this version has the same."""
        work_tree = self._work_tree
        ours = (str(self._codebase.machine.scratch), str(place.checkout.top))
        for path in sorted(used):
            real = resolved(path)
            if any(is_inside(real, folder) for folder in ours):
                continue
            name = work_tree.trees.in_today(real)
            if name not in files:
                name = self.accounting.copies.changed_file_like(real, only_as_today=True)
            if name and name in files and work_tree.digest_in(files, name) != work_tree.digest(name):
                raise NotKeptApart(
                    f"the old version used today's {work_tree.from_root(name)}, at {real}", BY_RELATIVE_PATHS
                )

    def _check_built_parts(self, place: InCheckout, used: set[str]) -> None:
        """A part that it couldn't make for itself matters only if it may have used today's."""
        for part, error in self.built.not_made.items():
            paths_of_it = {part.path, place.trees.moved(part.path), str(place.checkout.place_of(part.path))}
            if part.is_opened_natively or not paths_of_it.isdisjoint(used):
                raise error

    def _check_packages(self, logged: Logged) -> None:
        """Each package that was installed for it must have been imported from there."""
        environment = self._environment
        if not environment.versions:
            return
        for module in logged.modules:
            owner = self._codebase.distributions.owner(module.file)
            if owner is None:
                continue
            name = owner.package.name
            if name in environment.versions and Path(owner.folder) != environment.folder:
                raise NotKeptApart(
                    f"the old version imported today's {name}, and not {name} {environment.versions[name]}",
                    f"Check what puts {owner.folder} first on sys.path.",
                )

    def _check_models(self, logged: Logged) -> None:
        """It must not have loaded a model that is new today, while it left out one that was recorded."""
        recorded = {loaded.model.digest: loaded.name for loaded in self._recorded_models}
        if not recorded:
            return

        models = self._codebase.models_at(logged.model_files).values()
        not_loaded = recorded.keys() - {model.digest for model in models}
        todays = [model for model in models if model.digest in self.wanted.new_models]
        if not (not_loaded and todays):
            return
        if self._missing_models:
            raise self._missing_models[0]
        raise ModelNotFound(
            f"the old code loaded {todays[0].path.name} as it is today, not the recorded {recorded[min(not_loaded)]}"
        )

    @property
    def notes(self) -> Iterator[Note]:
        yield from self._notes_on_files()
        yield from self._notes_on_packages()
        yield from self.built.out_of_date

    def _notes_on_files(self) -> Iterator[Note]:
        work_tree = self._work_tree
        surroundings = self._run.surroundings
        not_todays = {*surroundings.made, *surroundings.made_earlier, *self._own_parts}
        opened_paths = (surroundings.in_the_project & surroundings.opened) - not_todays
        opened = work_tree.names_of(filter(os.path.isfile, opened_paths))

        outside_git = [name for name in opened - self._files.keys() if self._run.status.is_outside_git(name)]
        shared = [name for name in outside_git if self.accounting.copies.name_of(str(work_tree.top / name)) is None]
        if shared:
            paths = listed(sorted(map(work_tree.from_root, shared)))
            yield Note(f"The old and the new code shared today's {paths}, which git doesn't have. The old got a copy.")

        rewritten = opened & (self.accounting.rewritten | work_tree.names_of(surroundings.rewritten))
        if rewritten:
            paths = listed(sorted(map(work_tree.from_root, rewritten)))
            yield Note(f"Another test rewrote {paths} in this run, so the old code didn't get the committed version.")

        if self._wrote_outside:
            paths = listed(sorted(self._wrote_outside))
            yield Note(f"The old version wrote to {paths}, as today's test does. The two share that.")

    def _notes_on_packages(self) -> Iterator[Note]:
        environment = self._environment
        versions = dict(environment.versions)
        if environment.python != Interpreter.todays():
            versions = {"Python": environment.python.version, **versions}
        if versions:
            installed = listed([f"{name} {version}" for name, version in versions.items()])
            yield Note(f"The old code ran with {installed}, in an environment of its own.")

        if environment.left_out:
            yield Note(
                f"The old code ran without {listed(environment.left_out)}. A baseline may only name a package that is "
                "installed now, or that the old commit's requirements name."
            )
