"""A test at any commit or with any release of a package, so that two such versions can be compared."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import msgspec

from pytest_ortperf.config.runtime_specs import RuntimeSpec
from pytest_ortperf.domain.changes import Recipe, TestChanged, changes_between
from pytest_ortperf.domain.checks import Against
from pytest_ortperf.domain.errors import RunError
from pytest_ortperf.domain.evidence import Run
from pytest_ortperf.domain.explanations import Explanation, Question
from pytest_ortperf.domain.records import MachineClass, Record
from pytest_ortperf.measure.subjects import Subject
from pytest_ortperf.targets.code import old_packages
from pytest_ortperf.targets.code.codebase import Codebase
from pytest_ortperf.targets.code.old_sides import check_versions
from pytest_ortperf.targets.code.subject import CodeSubject, folders_of
from pytest_ortperf.targets.code.target import CodeTarget
from pytest_ortperf.targets.code.why.explain import explain


@dataclass(frozen=True)
class Version:
    subject: CodeSubject
    recipe: Recipe


class VersionedCode(CodeTarget):
    @property
    def today(self) -> Version:
        return Version(self.subject, self.recipe)

    @property
    def packages(self) -> Mapping[str, str]:
        """The versions that today's test imports."""
        return self._today.code.packages

    def at_commit(self, commit: str) -> Version:
        """With today's test, so that every version does the same work; if that fails there, with its own."""
        found, today = self._described_at(commit), self._today.code
        sides, code = self._sides_in(found.tree, found.recipe), found.recipe.code
        assert code is not None
        if not any(isinstance(change, TestChanged) for change in changes_between(found.recipe, self.recipe)):
            return Version(sides.old_test(), found.recipe)
        if self._failure_of(subject := sides.new_test()):
            return Version(sides.old_test(), found.recipe)
        todays = {name: digest for name, digest in today.files.items() if name in today.test_files}
        code = msgspec.structs.replace(code, files=code.files | todays)
        return Version(subject, msgspec.structs.replace(found.recipe, code=code))

    def with_release(self, name: str, version: str) -> Version:
        builds, subject = self._codebase.machine.builds, self.subject
        if old_packages.is_a_runtime(name):
            runtime = builds.get(RuntimeSpec((f"{name}=={version}",)))
            return Version(
                replace(subject, runtime=runtime, package_folders=folders_of(runtime)),
                msgspec.structs.replace(self.recipe, runtime=runtime.record(subject.provider)),
            )
        if self.packages.get(name) == version:
            return self.today
        installed = old_packages.install({name: version}, builds.environments, may_add=lambda name: True)
        versions = {one: installed.versions.get(one, todays) for one, todays in self.packages.items()}
        return Version(
            replace(
                subject,
                package_folders=[*filter(None, [installed.folder]), *subject.package_folders],
                check=functools.partial(check_versions, self._codebase, installed.versions, subject.trees),
            ),
            msgspec.structs.replace(self.recipe, code=msgspec.structs.replace(self._today.code, packages=versions)),
        )

    def between(self, old: Version, new: Version) -> "TwoVersions":
        return TwoVersions(
            self._codebase, old.subject, replace(new.subject), old.recipe, new.recipe, self.machine_class
        )


@dataclass(frozen=True)
class TwoVersions:
    codebase: Codebase
    old: CodeSubject
    subject: CodeSubject
    old_recipe: Recipe
    recipe: Recipe
    machine_class: MachineClass
    runs: Sequence[Run] = ()

    def recipe_in(self, record: Record) -> Recipe:
        raise AssertionError("Versions are compared without a baseline.")

    def old_subjects(self) -> Mapping[Against, Subject]:
        return {Against.OLD_SIDE: self.old}

    def find_inputs_that_run(self, error: RunError) -> None:
        raise error

    def check_unmodified(self) -> None:
        """Old trees don't change, and a bisection records nothing."""

    def explain(self, old: Subject | None, question: Question) -> Explanation:
        return explain(self.codebase, self.old, self.subject, question)
