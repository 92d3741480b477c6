"""The newer version of a test's code, with some of its changes undone. gate/proof.py chooses which, and measures."""

import functools
import os
import re
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pytest_ortperf.domain.causes import CodeExplanation
from pytest_ortperf.domain.changes import Change, CodeChanged, PackageChanged, RuntimeChanged, TestChanged
from pytest_ortperf.domain.proof import ChangedLines
from pytest_ortperf.targets.code import suspects
from pytest_ortperf.targets.code.codebase import Codebase
from pytest_ortperf.targets.code.subject import CodeSubject
from pytest_ortperf.versions.diff import Diff, configures_ci, is_a_document
from pytest_ortperf.versions.hunks import Hunk, Source, files_without, hunks_between, needs_of, whole_file
from pytest_ortperf.versions.work_tree import Files


class Undoing:
    """The differences between two sides, as edits that can be undone one by one. Edits go by their numbers.

    An edit is one of these:

    - a hunk of a file that the test may meet;
    - such a file as a whole, if it was added or removed, or isn't text, or has another mode;
    - all the hunks that pin one changed package.

    count: how many edits there are.
    is_complete: whether they are all that has changed. An option or a model outside git has no edit.
    fills_caches: whether a version's first process is unlike its later ones.
    _pinning: the edit of each changed package.
    _removed: the removed modules that the newer side doesn't look for. Every trial has them, for the old lines' sake.
    """

    def __init__(
        self,
        codebase: Codebase,
        sides: tuple[CodeSubject, CodeSubject],
        met: Collection[str],
        side_with: Callable[[Files], CodeSubject],
        changes: Sequence[Change],
        only_those_matter: bool = False,
        fills_caches: bool = False,
    ) -> None:
        """`side_with` makes a side that has these files.

        `only_those_matter` if no changed file but those that are `met` can reach the test, even through a build.
        """
        self._codebase = codebase
        self._old, self._new = sides
        self._side_with = side_with
        self.fills_caches = fills_caches
        self._pinning: dict[Change, int] = {}
        self._known_hunks: dict[str, list[Hunk]] = {}
        self._edits: list[list[Hunk]] = []
        differing = self._files_that_differ()
        for name in sorted(differing.intersection(met)):
            self._edits += [[hunk] for hunk in self._hunks_of(name)]
        unmet = (self._source(self._old, name) for name in differing.difference(met) if name.endswith(".py"))
        self._removed = {old.name: old.path for old in unmet if self._source(self._new, old.name).path is None}

        diff = Diff(codebase.work_tree, self._old.place.files)
        not_met = [name for name in sorted(differing.difference(met)) if not diff.is_a_baseline(name)]
        # A build may read any file, even a document. If no other file differs, the edits are all that it could read.
        self.is_complete = only_those_matter or not not_met
        others = [name for name in not_met if not (is_a_document(name) or configures_ci(name))]
        for change in changes:
            pins = self._pins_of(change, others)
            if pins:
                self._pinning[change] = len(self._edits)
                self._edits.append(pins)
            elif not isinstance(change, CodeChanged | TestChanged):
                self.is_complete = False
        self.count = len(self._edits)

    def _files_that_differ(self) -> set[str]:
        names = {*self._old.place.files, *self._new.place.files}
        edited = {name for name in names if self._content_of(self._old, name) != self._content_of(self._new, name)}
        return edited | set(filter(self._differs_in_mode, names))

    def _differs_in_mode(self, name: str) -> bool:
        return self._codebase.work_tree.differ_in_mode(self._old.place.files, self._new.place.files, name)

    def _content_of(self, side: CodeSubject, name: str) -> str | None:
        """A link's target, or a file's digest."""
        path = self._source(side, name).path
        if path and path.is_symlink():
            return os.readlink(path)
        return self._codebase.work_tree.digest_in(side.place.files, name)

    def _hunks_of(self, name: str) -> list[Hunk]:
        if name not in self._known_hunks:
            old, new = (self._source(side, name) for side in (self._old, self._new))
            self._known_hunks[name] = [whole_file(old, new)] if self._differs_in_mode(name) else hunks_between(old, new)
        return self._known_hunks[name]

    def _source(self, side: CodeSubject, name: str) -> Source:
        if name in side.place.files:
            return Source(name, side.place.files[name])
        todays = self._codebase.work_tree.top / name
        return Source(name, todays if todays.is_symlink() or todays.exists() else None)

    def _pins_of(self, change: Change, names: Sequence[str]) -> list[Hunk]:
        """The hunks of these files that have the package's name, and soon after it one of its two versions."""
        match change:
            case PackageChanged(package, old, new):
                versions = [version for version in (old, new) if version]
            case RuntimeChanged(old_runtime, new_runtime):
                package = new_runtime.distribution
                versions = [old_runtime.version, new_runtime.version]
            case _:
                return []
        pin = _pattern_of_a_pin(package, versions)

        pins = []
        for name in names:
            sources = (self._source(side, name) for side in (self._old, self._new))
            if not any(pin.search(b"".join(source.lines or ())) for source in sources):
                continue
            for hunk in self._hunks_of(name):
                texts = (_with_the_line_above(hunk.old, hunk.old_lines), _with_the_line_above(hunk.new, hunk.new_lines))
                has_a_version = any(version.encode() in line for version in versions for line in hunk.both_texts)
                if has_a_version and any(pin.search(text) for text in texts):
                    pins.append(hunk)
        return pins

    def places_of(self, edit: int) -> list[ChangedLines]:
        """A lock file has many hunks for one package, so only each file's first is given."""
        places = {}
        for hunk in reversed(self._edits[edit]):
            last_line = max(1, len(hunk.new.lines or ()))
            first = min(hunk.new_lines.start + 1, last_line)
            path = self._codebase.work_tree.from_root(hunk.name)
            places[path] = ChangedLines(path, first, max(first, hunk.new_lines.stop), hunk.is_whole_file)
        return [places[path] for path in sorted(places)]

    def suspects(self, profile: CodeExplanation) -> list[int]:
        """The edits that the profile points at, the likeliest first. A model or a package that it blames leads."""
        work_tree = self._codebase.work_tree
        hunks = [hunk for hunk, *_ in self._edits]
        models, upgrades = suspects.blamed_by(profile)
        edits = [edit for edit, hunk in enumerate(hunks) if work_tree.from_root(hunk.name) in models]
        edits += [edit for change, edit in self._pinning.items() if change in upgrades]

        def source_in(side: CodeSubject, path: str) -> Source:
            name = work_tree.from_top(path)
            return self._source(side, name) if name else Source(path, None)

        if profile.stacks:
            old_source, new_source = (functools.partial(source_in, side) for side in (self._old, self._new))
            edits += suspects.near_the_gain(hunks, profile.stacks, old_source, new_source)
        return list(dict.fromkeys(edits))

    def needs(self) -> Mapping[int, Collection[int]]:
        """For each edit, those that must be undone with it."""
        edits_of: dict[Hunk, list[int]] = {}
        for edit, hunks in enumerate(self._edits):
            for hunk in hunks:
                edits_of.setdefault(hunk, []).append(edit)
        by_hunk = needs_of(list(edits_of))
        return {
            edit: {other for hunk in hunks for needed in by_hunk[hunk] for other in edits_of[needed]}
            for edit, hunks in enumerate(self._edits)
        }

    def side_without(self, edits: Collection[int]) -> CodeSubject:
        """It runs in a checkout, with the newer side's settings. Raises Unobtainable."""
        folder = Path(tempfile.mkdtemp(dir=self._codebase.machine.scratch))
        undone = files_without({hunk for edit in edits for hunk in self._edits[edit]}, folder)
        side = self._side_with({**self._new.place.files, **self._removed, **undone})
        return replace(side, test=self._new.test, options=self._new.options, env=self._new.env)


def _with_the_line_above(source: Source, lines: range) -> bytes:
    return b"".join((source.lines or [])[max(0, lines.start - 1) : lines.stop])


def _pattern_of_a_pin(package: str, versions: Sequence[str]) -> re.Pattern[bytes]:
    name = "[-_.]".join(map(re.escape, package.split("-")))
    whole_name = rf"(?<![\w-]){name}(?![a-z_]|-[a-z])"
    extras = r"(\[.*?\])?"
    # An operator, or in a lock file the key `version` on the line below the name.
    between = r"(\W|version){1,20}"
    either_version = "|".join(map(re.escape, versions))
    whole_version = rf"({either_version})(?![\d.]*\d)"
    return re.compile(f"(?i){whole_name}{extras}{between}{whole_version}".encode())
