"""Comparing the gate that a branch has with the one at its base."""

import contextlib
import functools
import os
import posixpath
import tomllib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal

from pytest_ortperf.config import model_refs, providers
from pytest_ortperf.config.markers import Marked, parse_markers
from pytest_ortperf.config.matrix import Matrix
from pytest_ortperf.config.model_refs import ModelRef
from pytest_ortperf.config.project import relative_name
from pytest_ortperf.config.rules import Rules
from pytest_ortperf.config.settings import Settings, our_table, read_pyproject, settings_from
from pytest_ortperf.config.written_tests import WrittenTest, read_tests
from pytest_ortperf.domain.errors import OrtperfError, UsageError
from pytest_ortperf.domain.results import Weakening
from pytest_ortperf.domain.text import decode
from pytest_ortperf.gate.project import Project
from pytest_ortperf.gate.weakening import flags
from pytest_ortperf.gate.weakening.settings import in_rules, in_settings
from pytest_ortperf.store import base_ref, baselines
from pytest_ortperf.store.unused import is_test_gone
from pytest_ortperf.system.files import stays_inside

Kind = Literal["model", "code"]
_PYPROJECT = "pyproject.toml"
_AXES = ("ort_model", "ort_eps", "ort_threads", "ort_env", "ort_options", "ort_dims")


def find_weakenings(project: Project, given_flags: Mapping[str, Any], still_gated: Collection[str]) -> list[Weakening]:
    """`still_gated` are the ids that this run measured, and the former ids of those that have moved."""
    try:
        if not (commit := _base_commit(project, given_flags)):
            return []
        found = list(_Branch(project, commit, still_gated).weakenings())
    except OrtperfError as error:
        return [_not_checked("the base", f"its settings. {error}")]
    unique = {(one.what, one.where, one.after): one for one in found if one.what not in still_gated}
    return list(unique.values())


def _base_commit(project: Project, given_flags: Mapping[str, Any]) -> str | None:
    """A branch can change `base` and `against` in its own pyproject.toml, so a pull request's base comes first."""
    settings = project.settings
    if "base" not in given_flags and (settings.base or settings.against):
        with contextlib.suppress(UsageError):  # the setting may be there because that base can't be found
            if base := base_ref.find_base(project.repository, None):
                return base.commit
    return project.baselines.base.commit if project.baselines.base else None


def _not_checked(where: str, what: str) -> Weakening:
    return Weakening(kind="not_checked", what=what, where=where)


def _removed(case_ids: Collection[str]) -> Iterator[Weakening]:
    return (Weakening(kind="removed", what=case_id) for case_id in case_ids)


class _Branch:
    def __init__(self, project: Project, commit: str, still_gated: Collection[str]) -> None:
        self._project, self._commit, self._still_gated = project, commit, still_gated
        self._root, self._repository = project.settings.root, project.repository
        old_text = decode(self._repository.read(commit, _PYPROJECT) or b"", _PYPROJECT, "utf-8-sig")
        try:
            self._old_table = our_table(tomllib.loads(old_text), self._root)
        except tomllib.TOMLDecodeError as error:
            raise UsageError(f"Its {_PYPROJECT} is not valid TOML: {error}.") from None
        # Without this run's flags, which are the same for both.
        self._old = self._settings(self._old_table, {})
        self._new_table = our_table(read_pyproject(self._root), self._root)
        self._new = self._settings(self._new_table, {})
        folder = relative_name(self._old.baselines, self._root)
        files = project.baselines.at_commit(commit, folder).readable()[0] if folder else {}
        self._ids = {baselines.owner_of(name, ids[0]): ids for name, file in files.items() if (ids := list(file))}
        """The base's cases, by their model or module."""

    def _settings(self, table: Mapping[str, Any], given: Mapping[str, Any]) -> Settings:
        return settings_from(table, given, self._root, self._root)

    def weakenings(self) -> Iterator[Weakening]:
        if not self._ids:
            return  # the base has no gate to weaken
        yield from in_settings(self._old, self._new, _PYPROJECT)
        yield from self._in_flags()
        yield from self._in_models()
        for owner in self._ids:
            if owner.endswith(".py") and (owner in self._changed_modules or self._old != self._new):
                yield from self._in_module(owner)
            yield from self._deleted(owner)

    def _changed(self, *patterns: str) -> list[str]:
        """The files that differ from the base's, from the project's root."""
        names = self._repository.lines(
            "diff", "-z", "--name-only", "--no-renames", self._commit, "--", *patterns, separator="\0"
        )
        prefix = self._repository.text("rev-parse", "--show-prefix") or "."
        return [posixpath.relpath(name, prefix) for name in names]

    def _versions(self, path: str) -> tuple[bytes, bytes]:
        today = (self._root / path).read_bytes() if os.path.isfile(self._root / path) else b""
        return self._repository.read(self._commit, path) or b"", today

    def _in_flags(self) -> Iterator[Weakening]:
        """Over all files together, so that a flag that has only moved is no change."""
        by_file = {
            path: [flags.flags_in(path, data) for data in self._versions(path)] for path in self._changed(*flags.FILES)
        }
        old, new = (sum((both[side] for both in by_file.values()), Counter[flags.Flag]()) for side in (0, 1))
        gone, added = list(old - new), list(new - old)
        where = ", ".join(path for path, (before, after) in by_file.items() if before != after)
        for name in flags.SELECTING:
            before, after = (", ".join(one.value for one in some if one.name == name) for some in (gone, added))
            # Naming a case leaves the others out. Each of the other flags loses cases by losing a value.
            narrows = bool(after if name == "case" else before)
            if narrows:
                yield Weakening(
                    kind="setting", what=f"--ort-{name}", where=where, before=before or None, after=after or None
                )
        try:
            was = self._settings(self._new_table, flags.as_given(gone))
            # They may be in several commands, so each gets to be the one that wins.
            for last in [[one] for one in added] or [[]]:
                yield from in_settings(was, self._settings(self._new_table, flags.as_given([*added, *last])), where)
        except UsageError:  # a value may be a variable of the shell
            yield _not_checked(where, "the --ort- flags, which have changed")

    def _matrix(self, settings: Settings) -> Matrix:
        """As on a machine that has every provider."""
        return Matrix(settings, lambda runtime: providers.KNOWN, self._project.free_names)

    def _models(self, settings: Settings) -> dict[str, ModelRef]:
        found: dict[str, ModelRef] = {}
        for text in settings.file_axes.models.values if settings.file_axes.models else ():
            with contextlib.suppress(UsageError):  # its files are gone, which `_deleted` reports
                found |= {model.name: model for model in model_refs.expand(text, self._root, self._root)}
        return found

    def _in_models(self) -> Iterator[Weakening]:
        if self._old == self._new:
            return
        old_models, new_models = self._models(self._old), self._models(self._new)
        for name, model in old_models.items():
            if name not in self._ids:
                continue
            before = {f"{name}[{case.label}]" for case in self._matrix(self._old).for_model(model)}
            after = {f"{name}[{case.label}]" for case in self._matrix(self._new).for_model(model)}
            lost = before - after if name in new_models else before
            yield from _removed([case_id for case_id in self._ids[name] if case_id in lost])
        for name, model in (old_models | new_models).items():
            old, new = self._old.for_model(model).rules, self._new.for_model(model).rules
            if name in self._ids and (old, new) != (self._old.rules, self._new.rules):
                yield from self._beyond_the_whole_project(in_rules(old, new, f"{name} in {_PYPROJECT}"))

    def _beyond_the_whole_project(self, found: Iterator[Weakening]) -> Iterator[Weakening]:
        said = [(one.what, one.before, one.after) for one in in_rules(self._old.rules, self._new.rules, "")]
        return (one for one in found if (one.what, one.before, one.after) not in said)

    def _in_module(self, owner: str) -> Iterator[Weakening]:
        try:
            old_tests, new_tests = map(read_tests, self._versions(owner))
        except (SyntaxError, ValueError, RecursionError):
            yield _not_checked(owner, "its markers, since it isn't valid Python")
            return
        by_test: dict[str, list[str]] = {}
        for case_id in self._ids[owner]:
            by_test.setdefault(case_id.removeprefix(f"{owner}::").partition("[")[0], []).append(case_id)
        for name, ids in by_test.items():
            if name in old_tests and name in new_tests:
                yield from self._in_test(f"{owner}::{name}", old_tests[name], new_tests[name], ids)

    def _in_test(self, where: str, old: WrittenTest, new: WrittenTest, ids: list[str]) -> Iterator[Weakening]:
        kind = _kind(old, self._old)
        if Counter(new.skips) - Counter(old.skips) or (kind and _kind(new, self._new) is None):
            yield from _removed(ids)
        if new.has("xfail") and not old.has("xfail"):
            yield Weakening(kind="setting", what="xfail", where=where, before="false", after="true")
        if _computed(old) != _computed(new):
            yield _not_checked(where, "its ort_ markers, whose values are computed and have changed")
            return
        try:
            was, now = self._marked(old), self._marked(new)
            before, after = (self._labels(*one, where, kind) for one in ((self._old, was), (self._new, now)))
        except UsageError:
            if old.markers != new.markers:
                yield _not_checked(where, "its ort_ markers, which have changed")
            return
        endings = tuple(f"{start}{label}]" for label in before - after for start in "[-")
        yield from _removed([case_id for case_id in ids if case_id.endswith(endings)])
        if _parameters(old) != _parameters(new):
            yield from _removed(self._with_lost_parameters(where, ids, before | after))
        rules = [
            functools.reduce(Rules.updated, one.rules, settings.rules)
            for settings, one in ((self._old, was), (self._new, now))
        ]
        yield from self._beyond_the_whole_project(in_rules(rules[0], rules[1], where))

    def _with_lost_parameters(self, test: str, ids: list[str], labels: set[str]) -> list[str]:
        """Only pytest can turn parameters into ids, so this goes by those that ran."""

        def without_our_part(case_id: str) -> str:
            return min((case_id.removesuffix(f"{label}]") for label in labels), key=len)

        ran = {without_our_part(case_id) for case_id in self._still_gated if case_id.partition("[")[0] == test}
        return [case_id for case_id in ids if ran and without_our_part(case_id) not in ran]

    def _marked(self, test: WrittenTest) -> Marked:
        ours = [one.marker for one in test.markers if one.marker and one.name in (*_AXES, "ort_gate")]
        return parse_markers(ours, self._root, [])

    def _labels(self, settings: Settings, marked: Marked, name: str, kind: Kind | None) -> set[str]:
        matrix = self._matrix(settings)
        return {
            case.label for case in (matrix.for_code(marked, name) if kind == "code" else matrix.for_test(marked, name))
        }

    def _deleted(self, owner: str) -> Iterator[Weakening]:
        """The cases whose file, test or record the branch has deleted."""
        ids, path = self._ids[owner], self._root / owner
        if not os.path.lexists(path) and stays_inside(owner) and self._repository.files(self._commit, owner):
            successor = self._renames.get(owner)
            yield from _removed([] if successor and successor in self._models(self._new) else ids)
            return
        if owner.endswith(".py") and owner in self._changed_modules:
            old, new = (data.decode(errors="replace") for data in self._versions(owner))
            tests = {case_id: case_id.removeprefix(owner) for case_id in ids}
            yield from _removed(
                [key for key, test in tests.items() if is_test_gone(test, new) > is_test_gone(test, old)]
            )
        if self._old.baselines == self._project.settings.baselines:
            with contextlib.suppress(UsageError):  # a damaged file gets a message of its own
                own = self._project.baselines.own.read(baselines.file_name(owner))
                yield from _removed([case_id for case_id in ids if case_id not in own])

    @functools.cached_property
    def _changed_modules(self) -> set[str]:
        return set(self._changed("*.py"))

    @functools.cached_property
    def _renames(self) -> dict[str, str]:
        return self._repository.renames(self._commit)


def _kind(test: WrittenTest, settings: Settings) -> Kind | None:
    if "ortperf" in test.arguments:
        return "model"
    return "code" if "benchmark" in test.arguments and (settings.code or test.has("ort_code")) else None


def _computed(test: WrittenTest) -> list[str]:
    return [one.arguments for one in test.markers if one.name.startswith("ort_") and one.marker is None]


def _parameters(test: WrittenTest) -> list[str]:
    return [one.arguments for one in test.markers if one.name == "parametrize"]
