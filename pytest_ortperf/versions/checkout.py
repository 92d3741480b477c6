"""A private folder that holds a version of the project, as ordinary files.

It is a copy of the work tree, with the version's own files in place of those that differ. A work tree may be huge,
so only a part is copied:

- every file that today's test opened, and every folder that it listed;
- other folders, the nearest to the top first, until `_MOST_EXTRAS` entries are there. Of a large file in these, only a
  placeholder of the same size is made.

A placeholder, or a folder that lacks entries, is given a time of last access in 1970. Reading it moves that time,
whatever program reads. `complete` looks for that, so a run that met something left out never counts.
"""

import collections
import contextlib
import itertools
import os
import posixpath
import weakref
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from pytest_ortperf.domain.errors import CodeNotFound
from pytest_ortperf.system import files
from pytest_ortperf.system.git import GitError
from pytest_ortperf.versions.history import History, pointer_in
from pytest_ortperf.versions.version import Files
from pytest_ortperf.versions.work_tree import Status, WorkTree, folders_above, is_an_environment

# So many entries take about a tenth of a second to make.
_MOST_EXTRAS = 1500
# A smaller file is copied as quickly as its placeholder is made.
_LEAST_LEFT_OUT_BYTES = 64 << 10
# After this many rounds of adding what was missed, everything is copied.
_MOST_ROUNDS = 4
# A day after 1970 began, since some systems take a time of zero for "leave it as it is".
_NEVER_READ_NS = 86_400 * 10**9


@dataclass(frozen=True, kw_only=True, eq=False)
class Contents:
    """What a checkout is to hold."""

    files: Files
    status: Status
    local: Files = field(default_factory=dict)
    """Like `files`, for what git doesn't decide. None keeps today's file out, and the version may make its own."""
    opened: Collection[str] = frozenset()
    seen: Collection[str] = frozenset()
    """Files and folders that must be there, though they weren't opened."""
    listed: Collection[str] = frozenset()
    rewritten: Collection[str] = frozenset()
    """Tracked files that other tests have rewritten in this run."""
    starts_afresh: bool = False
    """Whether to remove what this version's tests made for earlier cases."""
    explores: bool = True
    """Whether a failure may come from what was left out unasked. False where files are withheld to see it fail."""
    lists_all: bool = False
    opens_all: bool = False
    rounds: int = 0
    """How often it has been completed."""


class _Kind(Enum):
    COPY = auto()
    PLACEHOLDER = auto()
    LINK = auto()
    FOLDER = auto()
    PART_OF_A_FOLDER = auto()


class _Entry(NamedTuple):
    kind: _Kind
    source: str = ""
    """The file to copy, or where a link leads."""
    stamp: tuple[int, ...] | None = None


def _stamp(path: str | Path) -> tuple[int, ...] | None:
    try:
        facts = os.lstat(path)
    except OSError:
        return None
    return facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns, facts.st_ino


class Checkout:
    """The cases of a run use it one after another, so what they share is copied once."""

    def __init__(self, work_tree: WorkTree, history: History, top: Path) -> None:
        self._work_tree, self._history, self.top = work_tree, history, top
        top.mkdir(parents=True, exist_ok=True)
        self._shows_reads = _shows_reads(top / "probe")
        self._asked: Contents | None = None
        self._held = Contents(files={}, status=Status())
        """What was asked for, and what has been added to that."""
        self._completed: weakref.WeakKeyDictionary[Contents, Contents] = weakref.WeakKeyDictionary()
        self._placed: dict[str, tuple[_Entry, tuple[int, ...] | None]] = {}
        """Each entry, and the stamp that it had when it was made."""

    def hold(self, contents: Contents) -> None:
        """Undo what earlier cases did to its files, and bring in what this one needs. Raises CodeNotFound."""
        if contents is not self._asked:
            self._asked = None
            is_the_same_version = contents.files == self._held.files and not contents.starts_afresh
            self._fill(self._completed.get(contents, contents), keeps_what_was_made=is_the_same_version)
            self._asked = contents

    def complete(self, not_found: Collection[str], has_failed: bool) -> bool:
        """Add what a process needed and didn't get. Returns whether there was any such thing.

        `not_found` are the names that Python looked for in vain. Native code doesn't tell, so after a failure every
        folder is made whole.
        """
        held, partial = self._held, self._names_of(_Kind.PART_OF_A_FOLDER)
        read = {name for name in self._names_of(_Kind.PLACEHOLDER) if self._was_used(name)}
        listed = {name for name in partial if self._was_used(name)}
        lacking = {name for name in not_found if not partial.isdisjoint(folders_above(name)) and self._could_have(name)}
        if not (read or listed or lacking or (has_failed and partial and held.explores)):
            return False
        # Code that reads one file of a kind in a folder is likely to read the others.
        kinds = set(map(kind_of, read))
        alike = {name for name in self._names_of(_Kind.PLACEHOLDER) if kind_of(name) in kinds}
        is_last = held.rounds >= _MOST_ROUNDS
        assert self._asked is not None
        more = self._completed[self._asked] = replace(
            held,
            rounds=held.rounds + 1,
            opened={*held.opened, *alike},
            seen={*held.seen, *lacking},
            listed={*held.listed, *listed, *map(posixpath.dirname, lacking)},
            lists_all=held.lists_all or is_last or not (read or listed or lacking),
            opens_all=is_last,
        )
        self._fill(more, keeps_what_was_made=False)
        return True

    def _names_of(self, kind: _Kind) -> set[str]:
        return {name for name, (entry, _) in self._placed.items() if entry.kind is kind}

    def _was_used(self, name: str) -> bool:
        entry, stamp = self._placed[name]
        if entry.kind is _Kind.PLACEHOLDER and _stamp(self.top / name) != stamp:
            return True
        with contextlib.suppress(OSError):
            return self._shows_reads and os.stat(self.top / name).st_atime_ns > _NEVER_READ_NS
        return False

    def _could_have(self, name: str) -> bool:
        chosen = {**self._held.files, **self._held.local}
        if name in self._placed or name in self._held.seen or {"__pycache__", ".git"}.intersection(name.split("/")):
            return False
        if any(chosen.get(one, "") is None for one in (name, *folders_above(name))):
            return False
        return os.path.lexists(self._work_tree.top / name) or any(f"{one}/".startswith(f"{name}/") for one in chosen)

    def _fill(self, contents: Contents, keeps_what_was_made: bool) -> None:
        plan = _Plan(self._work_tree, contents, self._shows_reads).entries
        if not keeps_what_was_made:
            self._remove_strangers("")
        self._held = contents
        # The deepest first, so that a folder is empty by its turn.
        for name in sorted(self._placed.keys() - plan.keys(), reverse=True):
            with contextlib.suppress(OSError):
                (os.rmdir if not self._placed.pop(name)[0].source else os.unlink)(self.top / name)
        for name, entry in sorted(plan.items()):
            path, (earlier, stamp) = self.top / name, self._placed.get(name, (None, None))
            if not entry.source:
                if path.is_symlink() or not path.is_dir():
                    files.remove(path)
                    path.mkdir()
                self._placed[name] = entry, None
            elif (now := _stamp(path)) != stamp and now and keeps_what_was_made and self._tests_wrote_todays(name):
                self._placed.pop(name, None)  # each version keeps what its own tests wrote
            elif now is None or now != stamp or earlier not in (entry, entry._replace(kind=_Kind.COPY)):
                self._make(name, entry)
        for name in self._names_of(_Kind.PART_OF_A_FOLDER):
            os.utime(self.top / name, ns=(_NEVER_READ_NS, os.stat(self.top / name).st_mtime_ns))

    def _tests_wrote_todays(self, name: str) -> bool:
        held = self._held
        return name in held.rewritten or (held.status.is_outside_git(name) and self._work_tree.was_written(name))

    def _remove_strangers(self, folder: str) -> None:
        """Whatever a version's tests have made."""
        for one in os.listdir(self.top / folder):
            name = posixpath.join(folder, one)
            if name not in self._placed:
                files.remove(self.top / name)
            elif (self.top / name).is_dir() and not (self.top / name).is_symlink():
                self._remove_strangers(name)

    def _make(self, name: str, entry: _Entry) -> None:
        path, source = self.top / name, Path(entry.source)
        if os.path.lexists(path):
            files.remove(path)
            # Python takes a compiled file for current if its source has the same size and second.
            files.remove(path.with_name("__pycache__"))
        try:
            if entry.kind is _Kind.LINK:
                path.symlink_to(source, target_is_directory=os.path.isdir(self._work_tree.top / name))
            elif entry.kind is _Kind.PLACEHOLDER:
                facts = source.stat()
                with path.open("wb") as file:
                    file.truncate(facts.st_size)
                path.chmod(facts.st_mode)
                os.utime(path, ns=(_NEVER_READ_NS, facts.st_mtime_ns))
            else:
                if name in self._held.files and pointer_in(source):
                    self._history.fetch_from_lfs(name, source)
                files.clone(source, path)
        except (FileNotFoundError, PermissionError):  # today's test can't read it either
            files.remove(path)
        except GitError as error:
            raise CodeNotFound(str(error)) from None
        self._placed[name] = entry, _stamp(path)


def kind_of(name: str) -> tuple[str, str]:
    """A file's folder and its suffix."""
    return posixpath.dirname(name), posixpath.splitext(name)[1]


def _shows_reads(probe: Path) -> bool:
    """False on a disk that is mounted with `noatime`, for one."""
    probe.write_bytes(b".")
    os.utime(probe, ns=(_NEVER_READ_NS, probe.stat().st_mtime_ns))
    probe.read_bytes()
    read_at = probe.stat().st_atime_ns
    probe.unlink()
    return read_at > _NEVER_READ_NS


class _Plan:
    """The entries that a checkout gets. It goes through the work tree's folders, the ignored ones last."""

    def __init__(self, work_tree: WorkTree, contents: Contents, shows_reads: bool) -> None:
        self._work_tree, self._contents, self._shows_reads = work_tree, contents, shows_reads
        self._chosen = {**contents.files, **contents.local}
        self._old_names = _by_folder(name for name, path in self._chosen.items() if path)
        self._needed = _by_folder([*contents.opened, *contents.seen, *contents.listed])
        # Python lists the folders that it imports from, and pytest those above the test.
        modules = (name for name in contents.opened if name.endswith(".py"))
        self._listed = {"", *contents.listed, *itertools.chain.from_iterable(map(folders_above, modules))}
        self._extras_left = _MOST_EXTRAS
        self._sources = {"": str(work_tree.top)}
        """For each folder, the real one whose entries it gets."""
        self.entries: dict[str, _Entry] = {}
        waiting: list[collections.deque[str]] = [collections.deque([""]), collections.deque()]
        while queue := next(filter(None, waiting), None):
            for name in self._visit(queue.popleft()):
                waiting[contents.status.ignores(name)].append(name)

    def _visit(self, folder: str) -> Iterator[str]:
        """Add a folder's files. Yields the folders in it."""
        is_wanted = folder in self._listed or self._contents.lists_all
        if not (is_wanted or self._shows_reads):  # nothing would tell that a part of it had been listed
            is_wanted = not self._contents.status.ignores(folder)
        todays = self._listing(folder, None if is_wanted else self._extras_left * self._shows_reads + 1)
        names = {*todays, *self._old_names.get(folder, ())}
        if not (is_wanted or len(names) <= self._extras_left * self._shows_reads):
            names = self._needed.get(folder, set())
            self._add(folder, _Entry(_Kind.PART_OF_A_FOLDER))
        elif not names:
            self._add(folder, _Entry(_Kind.FOLDER))
        elif not is_wanted:
            self._extras_left -= len(names)
        for name in sorted(names):
            if (entry := self._entry(name)) and entry.source:
                self._add(name, entry)
            elif entry:
                yield name

    def _listing(self, folder: str, most: int | None) -> list[str]:
        with contextlib.suppress(OSError), os.scandir(self._sources[folder]) as entries:
            return [posixpath.join(folder, one.name) for one in itertools.islice(entries, most)]
        return []

    def _add(self, name: str, entry: _Entry) -> None:
        """A folder is made only for what is in it, so one that only today's version has doesn't appear."""
        if name:
            self.entries[name] = entry
        for folder in itertools.takewhile(lambda one: one and one not in self.entries, folders_above(name)):
            self.entries[folder] = _Entry(_Kind.FOLDER)

    def _entry(self, name: str) -> _Entry | None:
        contents, (folder, last) = self._contents, posixpath.split(name)
        source = todays = os.path.join(self._sources[folder], last)
        if name in self._old_names and not self._chosen.get(name):
            # Below a name that is left out, only the version's own files are wanted.
            return self._folder(name, os.devnull if name in self._chosen else todays)
        if contents.local.get(name, todays) is None or (
            name not in self._chosen and self._is_made_by_todays_tests(name)
        ):
            # Code that doesn't look whether the folder is there counts on it. Code that looks may take it for a cache.
            if folder not in contents.seen and folder not in self.entries:
                self._add(folder, _Entry(_Kind.FOLDER))
            return None
        if name in self._chosen:
            if self._chosen[name] is None:
                return None
            source = str(self._chosen[name])
        # Compiled files are today's code. A file named .git leads to the user's own repository.
        if last == "__pycache__" or (last == ".git" and name not in contents.listed):
            return None
        # A link within the project leads within the checkout. What one leads to outside the project is copied.
        if os.path.islink(source):
            source = os.path.normpath(os.path.join(self._sources[folder], os.readlink(source)))
            if (inside := self._work_tree.trees.name_as_written(source)) is not None:
                return _Entry(_Kind.LINK, posixpath.relpath(inside or ".", folder or "."))
        if os.path.isdir(source):
            return self._folder(name, source)
        if not os.path.isfile(source):
            return None
        is_large = os.path.getsize(source) >= _LEAST_LEFT_OUT_BYTES or (
            name in self._chosen and pointer_in(Path(source))
        )
        is_left_out = is_large and self._shows_reads and not (contents.opens_all or name in contents.opened)
        return _Entry(_Kind.PLACEHOLDER if is_left_out else _Kind.COPY, source, _stamp(os.path.realpath(source)))

    def _is_made_by_todays_tests(self, name: str) -> bool:
        """Whether other tests wrote the file in this run, and this one has no use for it."""
        is_used = name in self._needed.get(folder := posixpath.dirname(name), ()) or folder in self._contents.listed
        is_new = not is_used and self._contents.status.is_outside_git(name) and self._work_tree.was_written(name)
        return is_new and os.path.isfile(self._work_tree.top / name)

    def _folder(self, name: str, source: str) -> _Entry | None:
        real = self._sources[name] = os.path.realpath(source)
        if is_an_environment(real):  # which both versions use, like one outside the project
            return _Entry(_Kind.LINK, real)
        is_a_loop = os.path.isdir(real) and any(self._sources[folder] == real for folder in folders_above(name))
        is_ours = real in self._work_tree.trees.not_project and name not in self._contents.listed
        return None if is_a_loop or is_ours else _Entry(_Kind.FOLDER)


def _by_folder(names: Iterable[str]) -> dict[str, set[str]]:
    """For each folder, the entries of it that are among these names or lead to one."""
    found: dict[str, set[str]] = collections.defaultdict(set)
    for name in names:
        for inner, folder in itertools.pairwise([name, *folders_above(name)]):
            if inner in found[folder]:
                break
            found[folder].add(inner)
    return dict(found)
