"""A version of the project, made ready to run the tests of one watched run in a checkout."""

import functools
import os
import tempfile
from collections.abc import Iterator, Mapping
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
from pytest_ortperf.targets.code.subject import CodeSubject, InCheckout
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
    runtime: RuntimeRecord | None = None
    """Only under another Python, where it must be installed with the other packages."""
    packages: tuple[tuple[str, str], ...] = ()
    """Those that differ from what is installed, with their versions."""
    direct_packages: tuple[str, ...] = ()
    """Those of them that the project's own files import."""
    from_a_baseline: tuple[tuple[str, str], ...] = ()
    """Those of them that a baseline names, which isn't trusted."""
    old_models: tuple[LoadedModel, ...] = ()
    new_models: tuple[str, ...] = ()
    """The digests of those that only today's test loads."""
    doubts: tuple[Doubt, ...] = ()
    may_be_built: tuple[str, ...] = ()
    """The files outside git that the setting `build` may make. Empty if that needn't run."""


class OtherVersion:
    """It gets the version's packages, installed copies, built parts and old models. Any step may raise Unobtainable.

    Its checkout is filled when its first process starts. Each process is then checked: it must have used nothing of
    today's that differs.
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
        self._environment = self._install()
        folder = Path(tempfile.mkdtemp(dir=codebase.machine.scratch))
        self._own_copies = (newer_than or accounting).copies.make_own(self._files, folder)
        self._building = Building(codebase, wanted.version, accounting, self._environment.python, self._own_copies)
        self._building.make(wanted.doubts, wanted.may_be_built)
        self.built = self._building.own
        self._recorded_models: list[LoadedModel] = []
        self._missing_models: list[ModelNotFound] = []
        self._models_in_the_tree: dict[str, Path | None] = {}
        self._swapped_models: dict[str, Path] = {}
        self._restore_models()
        self._places: dict[object, InCheckout] = {}
        self._harmless: set[str] = set()
        self._wrote_outside: set[str] = set()

    def _install(self) -> packages.Environment:
        environments, asked = self._codebase.machine.builds.environments, self.wanted
        python = environments.interpreter(asked.python)
        is_another_python = python != Interpreter.todays()
        is_named = functools.partial(self._codebase.declares, self._files)
        wanted, left_out = packages.allowed(dict(asked.from_a_baseline), asked.direct_packages, is_named)
        wanted |= set(asked.packages) - set(asked.from_a_baseline)
        if runtime := asked.runtime:
            if runtime.build or not packages.is_a_runtime(runtime.distribution):
                raise PythonNotFound(f"{runtime} can't be installed for Python {python.version}")
            wanted[runtime.distribution] = runtime.version

        def may_add(name: str) -> bool:
            if not asked.from_a_baseline or is_another_python:  # an older Python may need backports
                return True
            return name not in left_out and bool(packages.installed_version(name) or is_named(name))

        in_use = self._codebase.distributions.names_of(self._run.all_modules) if is_another_python else ()
        install = functools.partial(
            packages.install, environments=environments, may_add=may_add, python=python, in_use=in_use
        )
        try:
            return replace(install(wanted), left_out=left_out)
        except PackageNotFound:
            # What a lock file no longer has may have been for another platform, or a tool with no wheel.
            unsure = [
                name for name in wanted if not (packages.installed_version(name) or name in asked.direct_packages)
            ]
            if asked.from_a_baseline or not unsure:
                raise
            return replace(install({name: wanted[name] for name in wanted.keys() - unsure}), left_out=tuple(unsure))

    def _restore_models(self) -> None:
        """Each old model goes where the old code will look. One outside the project is swapped as it loads."""
        for loaded in self.wanted.old_models:
            name = self._work_tree.from_top(loaded.model.path) if loaded.model.path else None
            path = self._work_tree.top / name if name else None
            if str(path) in self.built.files:
                continue
            self._recorded_models.append(loaded)
            try:
                model = self._codebase.models.find(loaded.model)
            except ModelNotFound as error:  # the old code may still make or fetch it by itself
                self._missing_models.append(error)
                if path:
                    self._models_in_the_tree[str(path)] = None
                continue
            if path:
                beside = [str(path.parent / inner) for inner in model.external]
                self._models_in_the_tree |= zip([str(path), *beside], model.paths, strict=True)
            else:
                self._swapped_models[loaded.name] = model.path

    def build_like(self, other: "OtherVersion") -> None:
        """The user's own build may be out of date, or have other flags than the backend gives, as a debug build."""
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
        return {**self._models_in_the_tree, **self.built.files}

    def subject(self, base: CodeSubject, is_the_newer: bool = False, others_files: Files | None = None) -> CodeSubject:
        """`others_files` are another version's tests and their data, to run in place of its own."""
        files = {**self._files, **(others_files or {})}
        key = (is_the_newer, frozenset(files.items()))
        if key not in self._places:
            self._places[key] = self._place(files, is_the_newer)
        ini = self._codebase.ini_file(base.invocation)
        has_no_ini = ini and files.get(ini, ini) is None
        return replace(
            base,
            place=self._places[key],
            invocation=replace(base.invocation, ini_file=None) if has_no_ini else base.invocation,
            python=self._environment.python,
            package_folders=[*filter(None, [self._environment.folder]), *base.package_folders],
            extensions=self.built.extensions,
            old_models=self._swapped_models,
        )

    def _place(self, files: Files, is_the_newer: bool) -> InCheckout:
        around, work_tree = self._run.surroundings, self._work_tree
        checkout = self._codebase.checkout(self.wanted.version.commit, files, is_the_newer)
        outside = [path for path in self._own_parts if not work_tree.trees.names_in_today(path)]
        moves = {path: str(checkout.place_of(path)) for path in outside} | around.moves(checkout) | self._own_copies
        return InCheckout(
            work_tree,
            checkout,
            prepare=functools.partial(self._prepare, checkout, files),
            check=functools.partial(self._check, files),
            moves=moves,
            shared_files=around.shared_files(),
            shared_folders=around.shared_folders(work_tree),
        )

    def _prepare(self, checkout: Checkout, files: Files) -> None:
        self._codebase.fill(checkout)
        own_parts = self._own_parts
        self._run.surroundings.give_to(checkout, {*files, *self._work_tree.names_of(own_parts)})
        for path, own in own_parts.items():
            checkout.put(checkout.place_of(path), own)
        # A copy that lies in the project is found in the checkout, with no move.
        for copy, own_copy in self._own_copies.items():
            if self._work_tree.trees.names_in_today(copy):
                checkout.link(copy, own_copy)

    def _check(self, files: Files, place: InCheckout, logged: Logged, has_failed: bool) -> None:
        self._wrote_outside |= logged.wrote_outside
        used = {*(module.file for module in logged.modules), *logged.paths(READ, UPDATE), *logged.model_files}
        for name, cause in place.checkout.unfetched.items():
            if has_failed or str(place.checkout.top / name) in used:
                raise CodeNotFound(cause)
        self._check_for_lacking_files(place.checkout, logged)
        if has_failed and self._missing_models:
            raise self._missing_models[0]
        if not has_failed:
            self._check_for_files_of_today(files, place, used - self._harmless)
            self._check_built_parts(place, used)
            self._check_packages(logged)
            self._check_models(logged)
            self._harmless |= used

    def _check_for_lacking_files(self, checkout: Checkout, logged: Logged) -> None:
        """Without links, a checkout has only those files outside git that today's test uses."""
        around = self._run.surroundings
        for path in () if checkout.has_links else logged.paths(MISSING):
            name = name_below(path, str(checkout.top))
            todays = str(self._work_tree.top / (name or ""))
            is_meant = todays in around.in_the_project or todays in self._own_parts or name in self._files
            if name and os.path.isfile(todays) and not (is_meant or self._work_tree.was_written(todays)):
                raise NotKeptApart(
                    f"the old version needs {self._work_tree.from_root(name)}, which git doesn't hold and today's test "
                    "doesn't use. Only on Linux does it get such files",
                    "Commit that file.",
                )

    def _check_for_files_of_today(self, files: Files, place: InCheckout, used: set[str]) -> None:
        """Reading one is harmless if this version has the same."""
        work_tree, ours = self._work_tree, (str(self._codebase.machine.scratch), str(place.checkout.top))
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
        for part, error in self.built.not_made.items():
            own = {part.path, place.trees.moved(part.path), str(place.checkout.place_of(part.path))}
            if part.is_opened_natively or not own.isdisjoint(used):
                raise error

    def _check_packages(self, logged: Logged) -> None:
        environment = self._environment
        for module in logged.modules if environment.versions else ():
            owner = self._codebase.distributions.owner(module.file)
            if owner and owner.package.name in environment.versions and Path(owner.folder) != environment.folder:
                name = owner.package.name
                raise NotKeptApart(
                    f"the old version imported today's {name}, and not {name} {environment.versions[name]}",
                    f"Check what puts {owner.folder} first on sys.path.",
                )

    def _check_models(self, logged: Logged) -> None:
        recorded = {loaded.model.digest: loaded.name for loaded in self._recorded_models}
        models = self._codebase.models_at(logged.model_files if recorded else ()).values()
        missed = recorded.keys() - {model.digest for model in models}
        todays = [model for model in models if model.digest in self.wanted.new_models]
        if missed and todays:
            raise next(iter(self._missing_models), None) or ModelNotFound(
                f"the old code loaded {todays[0].path.name} as it is today, not the recorded {recorded[min(missed)]}"
            )

    @property
    def notes(self) -> Iterator[Note]:
        work_tree, around, environment = self._work_tree, self._run.surroundings, self._environment
        not_todays = {*around.made, *around.made_earlier, *self._own_parts}
        opened = work_tree.names_of(filter(os.path.isfile, (around.in_the_project & around.opened) - not_todays))
        shared = [name for name in opened - self._files.keys() if self._run.status.is_outside_git(name)]
        if shared := [name for name in shared if self.accounting.copies.name_of(str(work_tree.top / name)) is None]:
            paths = listed(sorted(map(work_tree.from_root, shared)))
            yield Note(f"The old and the new code shared today's {paths}, which git doesn't have. The old got a copy.")
        if rewritten := opened & (self.accounting.rewritten | work_tree.names_of(around.rewritten)):
            paths = listed(sorted(map(work_tree.from_root, rewritten)))
            yield Note(f"Another test rewrote {paths} in this run, so the old code didn't get the committed version.")
        if self._wrote_outside:
            paths = listed(sorted(self._wrote_outside))
            yield Note(f"The old version wrote to {paths}, as today's test does. The two share that.")
        versions = dict(environment.versions)
        if environment.python != Interpreter.todays():
            versions = {"Python": environment.python.version, **versions}
        if versions:
            packages = listed([f"{name} {version}" for name, version in versions.items()])
            yield Note(f"The old code ran with {packages}, in an environment of its own.")
        if environment.left_out:
            yield Note(
                f"The old code ran without {listed(environment.left_out)}. A baseline may only name a package that is "
                "installed now, or that the old commit's requirements name."
            )
        yield from self.built.out_of_date
