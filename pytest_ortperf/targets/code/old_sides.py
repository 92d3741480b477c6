"""Making the old side of a code case, and checking afterwards that it really was old."""

import functools
import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from pytest_ortperf.domain import notes
from pytest_ortperf.domain.errors import CodeNotFound, ModelNotFound, OrtperfError, PackageNotFound, UsageError
from pytest_ortperf.domain.records import CodeRecord
from pytest_ortperf.targets.code import old_packages
from pytest_ortperf.targets.code.codebase import Codebase
from pytest_ortperf.targets.code.description import Description, loaded_models
from pytest_ortperf.targets.code.old_tree import OldTree
from pytest_ortperf.targets.code.requirements import Pins, read_requirements
from pytest_ortperf.targets.code.sightings import Sightings
from pytest_ortperf.targets.code.subject import CodeSubject
from pytest_ortperf.targets.code.work_tree import digest_of
from pytest_ortperf.worker.watch.paths import Trees


def requirements_in(root: Path, top: Path) -> Pins:
    """A lock file may be at the top of the repository, for all its projects."""
    try:
        return read_requirements({root, top})
    except UsageError as error:
        raise PackageNotFound(f"the requirements can't be read: {str(error).rstrip('.')}") from None


def check_versions(codebase: Codebase, versions: Mapping[str, str], trees: Trees, seen: Sightings) -> None:
    used = codebase.packages.used(seen, trees).versions
    for name, version in versions.items():
        if used.get(name, version) != version:
            raise OrtperfError(
                f"The old code imported {name} {used[name]} and not {version}, so nothing was compared. "
                "Check what puts that version first on sys.path."
            )


class OldSides:
    def __init__(
        self,
        codebase: Codebase,
        today: Description,
        old: CodeRecord,
        tree: OldTree,
        base: CodeSubject,
        is_recorded: bool,
    ) -> None:
        """`base` is today's subject with the old runtime, options and variables. Raises Unobtainable."""
        self._codebase, self._today, self._old, self._tree, self._base = codebase, today, old, tree, base
        self._work_tree = codebase.work_tree
        self._shared: set[str] = set()
        self._missing_models: list[ModelNotFound] = []
        tree.share(today.ignored)
        self._old_models = dict(self._restore_models())
        named = functools.cache(lambda: requirements_in(tree.root, tree.top))
        self._packages = old_packages.provide(
            old, today.code.packages, named, codebase.machine.builds.environments, is_recorded
        )

    @property
    def has_lost_a_model(self) -> bool:
        """The old models that are swapped as they load stay in the cache."""
        return not all(path.exists() for path in self._old_models.values())

    def _restore_models(self) -> Iterator[tuple[str, Path]]:
        """Put each old model where the old code will look. Yields those that can only be swapped as they load."""
        todays = {(one.name, one.model.digest) for one in self._today.code.models}
        for one in self._old.models:
            if (one.name, one.model.digest) in todays:
                continue
            try:
                model = self._codebase.models.find(one.model)
            except ModelNotFound as error:  # the old code may still find it by itself
                self._missing_models.append(error)
                continue
            if one.model.path and (path := self._work_tree.from_top(one.model.path)):
                for inner, source in zip(
                    [path, *(path.parent / name for name in model.external)], model.paths, strict=True
                ):
                    self._tree.put(inner, source)
            else:
                yield one.name, model.path

    def old_test(self) -> CodeSubject:
        # A package that the old code only tries to import must not be found.
        gained = self._today.packages.direct.keys() - self._old.packages.keys()
        hidden = [module for package in sorted(gained) for module in self._today.packages.direct[package]]
        return replace(self._subject(self._tree, self._old.test, self._tree.is_a_commit), hidden=hidden)

    def new_test(self) -> CodeSubject:
        """Today's test and its inputs, on the old code."""
        parent = Path(tempfile.mkdtemp(dir=self._base.folder))
        tree = OldTree.copy_of(self._tree.top, parent, self._work_tree)
        for path in filter(None, map(self._work_tree.from_top, self._today.code.test_files)):
            tree.put(path, self._work_tree.top / path)
        return self._subject(tree, self._today.code.test, is_committed=False)

    def _subject(self, tree: OldTree, test: str, is_committed: bool) -> CodeSubject:
        file, _, name = test.partition("::")
        if (path := self._work_tree.from_top(file)) is None:
            raise CodeNotFound(f"the baseline names {file}, which is outside the repository")
        trees = Trees(str(self._work_tree.top), str(tree.top), self._work_tree.trees.not_project)
        # pytest's settings aren't recorded. A test that no commit has may need today's.
        ini = self._base.invocation.ini_file
        if ini and (inside := trees.in_today(ini)) and not (is_committed and (tree.top / inside).exists()):
            tree.put(Path(inside), Path(ini))
        return replace(
            self._base,
            test_file=tree.top / path,
            test_name=name,
            trees=trees,
            package_folders=[*filter(None, [self._packages.folder]), *self._base.package_folders],
            spare_folders=[tree.root / "src", tree.root],
            old_models=self._old_models,
            check=functools.partial(self._check, trees),
        )

    def _check(self, trees: Trees, seen: Sightings) -> None:
        modules = {module.file for module in seen.modules}
        for file in sorted({*modules, *seen.read, *seen.model_files}):
            if (inside := trees.in_today(file)) is None or "__pycache__" in file:
                continue
            if self._today.ignored.holds(Path(inside)):
                self._shared.add(self._work_tree.name_of(file) or inside)
            elif file in modules or digest_of(Path(file)) != digest_of(Path(trees.tree, inside)):
                raise OrtperfError(
                    f"The old code used {Path(inside).as_posix()} from today's work tree, so nothing was compared. "
                    "Make the code find it from __file__ or the working folder, and not by an absolute path."
                )
        check_versions(self._codebase, self._packages.versions, trees, seen)
        self._check_models(trees, seen)

    def _check_models(self, trees: Trees, seen: Sightings) -> None:
        recorded = {one.model.digest: one.name for one in self._old.models}
        if recorded.keys() <= {one.model.digest for one in self._today.code.models}:
            return  # they are all where they were
        loaded = loaded_models(seen, self._codebase.models)
        missed = recorded.keys() - {model.digest for model in loaded}
        others = [
            model
            for model in loaded
            if model.digest not in recorded and not Path(os.path.realpath(model.path)).is_relative_to(trees.tree)
        ]
        if missed and others:
            raise next(iter(self._missing_models), None) or ModelNotFound(
                f"the old code loaded {others[0].path.name} as it is today, not the recorded {recorded[min(missed)]}"
            )

    @property
    def notes(self) -> Iterator[notes.Note]:
        if self._shared:
            yield notes.FilesShared(sorted(self._shared))
        if self._packages.versions:
            yield notes.OldPackagesUsed(self._packages.versions)
        if self._packages.left_out:
            yield notes.OldPackagesLeftOut(self._packages.left_out)
