"""Today's test, made ready to run at another version of the project."""

import functools
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from pytest_ortperf.domain import notes
from pytest_ortperf.domain.changes import Recipe
from pytest_ortperf.domain.errors import CodeNotFound, ModelNotFound, OrtperfError, PythonNotFound
from pytest_ortperf.environments.virtualenvs import Interpreter
from pytest_ortperf.targets.code.built_parts import built_parts, by_backend, by_command
from pytest_ortperf.targets.code.checked_out import checked_out, contents_for
from pytest_ortperf.targets.code.codebase import Codebase
from pytest_ortperf.targets.code.description import Description, loaded_models
from pytest_ortperf.targets.code.sightings import Sightings
from pytest_ortperf.targets.code.subject import CodeSubject
from pytest_ortperf.versions import packages
from pytest_ortperf.versions.checkout import Checkout
from pytest_ortperf.versions.version import Files, Version
from pytest_ortperf.worker.watch.paths import Trees


class AtVersion:
    """It gets the version's files, packages, built parts and models together. Any step may raise Unobtainable."""

    def __init__(
        self,
        codebase: Codebase,
        today: Description,
        base: CodeSubject,
        version: Version,
        recipe: Recipe,
        is_recorded: bool = False,
        originals: Files | None = None,
    ) -> None:
        """`base` is today's subject with the recipe's runtime, options and variables.

        `is_recorded` says that the recipe comes from a baseline, which isn't trusted. `originals` are files outside
        git as they were before today's test changed them.
        """
        assert recipe.code is not None
        self._codebase, self._today, self._base, self._version = codebase, today, base, version
        self.recipe, self._code, self._originals = recipe, recipe.code, originals or {}
        self._files = codebase.files_of(version, today.status, recipe.code if is_recorded else None)
        self._environment = self._install(recipe, is_recorded)
        self.built = built_parts(codebase, today, version, self._files, self._environment.python)
        self._missing_models: list[ModelNotFound] = []
        self._models_in_the_tree: dict[str, Path | None] = {}
        self._swapped_models: dict[str, Path] = {}
        self._restore_models()

    def _install(self, recipe: Recipe, is_recorded: bool) -> packages.Environment:
        environments, code = self._codebase.machine.builds.environments, self._code
        python = environments.interpreter(recipe.python or Interpreter.todays().version)
        is_named = functools.partial(self._codebase.requirements_of(self._files).names, python=python)
        wanted, left_out = packages.differing(code, is_named)
        if python != Interpreter.todays() and code.imports_onnxruntime:
            if recipe.runtime.build or not packages.is_a_runtime(recipe.runtime.distribution):
                raise PythonNotFound(f"{recipe.runtime} can't be installed for Python {python.version}")
            wanted[recipe.runtime.distribution] = recipe.runtime.version

        def may_add(name: str) -> bool:
            if not is_recorded or python != Interpreter.todays():  # an older Python may need backports
                return True
            return name not in code.packages and bool(packages.installed_version(name) or is_named(name))

        in_use = self._codebase.packages.loaded(self._today.seen) if python != Interpreter.todays() else ()
        return replace(packages.install(wanted, environments, may_add, python, in_use), left_out=left_out)

    def _restore_models(self) -> None:
        """Each old model goes where the old code will look. One outside the project is swapped as it loads."""
        todays = {(one.name, one.model.digest) for one in self._today.code.models}
        for one in (one for one in self._code.models if (one.name, one.model.digest) not in todays):
            name = self._codebase.work_tree.from_top(one.model.path) if one.model.path else None
            try:
                model = self._codebase.models.find(one.model)
            except ModelNotFound as error:  # the old code may still make or fetch it by itself
                self._missing_models.append(error)
                self._models_in_the_tree |= {name: None} if name else {}
                continue
            if name:
                beside = [(Path(name).parent / inner).as_posix() for inner in model.external]
                self._models_in_the_tree |= zip([name, *beside], model.paths, strict=True)
            else:
                self._swapped_models[one.name] = model.path

    def build_like(self, other: "AtVersion") -> None:
        """The user's own binary may be out of date, or have other flags than the backend gives, as a debug build."""
        if lacking := [one for one in other.built.by_backend if one not in self.built.by_backend]:
            by_backend(self._codebase, self._today, self._files, self._environment.python, lacking, self.built, [])
        if other.built.out_of_date and not self.built.files:
            today, python = self._today, self._environment.python
            by_command(self._codebase, today, self._version, self._files, python, today.binaries, self.built)

    @property
    def has_lost_a_file(self) -> bool:
        """Old models and builds come from the cache, which another job may empty."""
        cached = [*self._swapped_models.values(), *self.built.extensions.values(), *self._local.values()]
        return not all(os.path.lexists(path) for path in cached if path)

    @property
    def _local(self) -> Files:
        return {**self._originals, **self._models_in_the_tree, **self.built.files}

    def subject(self, checkout: Checkout, test_of: "AtVersion | None" = None) -> CodeSubject:
        """With its own test, or with another version's test and that test's data."""
        work_tree, files, tested = self._codebase.work_tree, dict(self._files), test_of or self
        for name in filter(None, map(work_tree.from_top, test_of._code.test_files if test_of else ())):
            files.pop(name, None)
            files |= {name: tested._files[name]} if name in tested._files else {}
        path, _, test_name = tested._code.test.partition("::")
        if (test_file := work_tree.from_top(path)) is None:
            raise CodeNotFound(f"the baseline names {path}, which is outside the repository")
        # pytest's settings aren't recorded. A test that no commit has may need today's.
        ini = self._base.invocation.ini_file and work_tree.trees.in_today(self._base.invocation.ini_file)
        if ini in files and (test_of or self._version.recorded or files[ini] is None):
            del files[ini]
        contents = contents_for(self._today, files, self._local)
        recorded = filter(None, map(work_tree.from_top, [*self._code.files, *tested._code.test_files]))
        contents = replace(contents, opened={*contents.opened, *recorded, test_file})
        # A package that the old code only tries to import must not be found.
        gained = self._today.packages.direct.keys() - self._code.packages.keys() if test_of is None else ()
        subject = replace(
            self._base,
            test_file=test_file,
            test_name=test_name,
            python=self._environment.python,
            package_folders=[*filter(None, [self._environment.folder]), *self._base.package_folders],
            extensions=self.built.extensions,
            hidden=[module for package in sorted(gained) for module in self._today.packages.direct[package]],
            old_models=self._swapped_models,
        )
        return checked_out(subject, self._codebase, checkout, contents, self._check)

    @property
    def has_the_test(self) -> bool:
        name = self._codebase.work_tree.from_top(self._code.test.partition("::")[0])
        return self._files.get(name or "", name) is not None

    def _check(self, trees: Trees, seen: Sightings, has_failed: bool) -> None:
        if has_failed and self._missing_models:
            raise self._missing_models[0]
        if not has_failed:
            self._check_packages(trees, seen)
            self._check_models(seen)

    def _check_packages(self, trees: Trees, seen: Sightings) -> None:
        used = self._codebase.packages.used(seen, trees).versions if self._environment.versions else {}
        for name, version in self._environment.versions.items():
            if used.get(name, version) != version:
                raise OrtperfError(
                    f"The old code imported {name} {used[name]} and not {version}, so nothing was compared. "
                    "Check what puts that version first on sys.path."
                )

    def _check_models(self, seen: Sightings) -> None:
        recorded = {one.model.digest: one.name for one in self._code.models}
        if recorded.keys() <= {one.model.digest for one in self._today.code.models}:
            return  # they are all where they were
        loaded = loaded_models(seen, self._codebase.models)
        missed = recorded.keys() - {model.digest for model in loaded}
        todays = {one.model.digest for one in self._today.code.models} - recorded.keys()
        others = [model for model in loaded if model.digest in todays]
        if missed and others:
            raise next(iter(self._missing_models), None) or ModelNotFound(
                f"the old code loaded {others[0].path.name} as it is today, not the recorded {recorded[min(missed)]}"
            )

    @property
    def notes(self) -> Iterator[notes.Note]:
        today, environment = self._today, self._environment
        shared = [
            name for name in today.inputs if name not in self._models_in_the_tree and name not in self.built.files
        ]
        if shared := [name for name in shared if name in today.opened]:
            yield notes.FilesShared(sorted(map(self._codebase.work_tree.from_root, shared)))
        if rewritten := today.rewritten.intersection(today.opened):
            yield notes.FilesRewritten(sorted(map(self._codebase.work_tree.from_root, rewritten)))
        versions = {} if environment.python == Interpreter.todays() else {"Python": environment.python.version}
        if versions := versions | dict(environment.versions):
            yield notes.OldPackagesUsed(versions)
        if environment.left_out:
            yield notes.OldPackagesLeftOut(environment.left_out)
        yield from self.built.out_of_date
