"""The files around the code, such as data, settings and caches. The old version gets them as they were at the start.

| today's test | the old version gets |
|---|---|
| only reads it | the same |
| made it | nothing, and makes its own |
| changed it | a copy from before that |
| only writes to it, outside the project | the real file |
"""

import contextlib
import functools
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.system import files
from pytest_ortperf.targets.code.usage import Usage
from pytest_ortperf.versions.checkout import Checkout
from pytest_ortperf.versions.work_tree import WorkTree
from pytest_ortperf.worker.watch.guard import place_among
from pytest_ortperf.worker.watch.paths import is_inside, made_ns, was_made_since, written_ns

_MOST_REMEMBERED = 2000


def repository_in_a_hub_cache(path: str) -> str | None:
    """The folder that holds it. Such a file is named by its content, so no version can have made another."""
    match = re.search(r"[/\\]models--[^/\\]+(?=[/\\](snapshots|blobs|refs)[/\\])", path)
    return path[: match.end()] if match else None


@dataclass
class Surroundings:
    """The files that all the tests of one process used, sorted by what happened to them. Its paths are absolute.

    `of` makes it, right after the watched run:

    1. Gather what the tests opened, read and changed.
    2. Sort each of those files by when it was made and last written, and by whether a copy was kept before it was
       changed. Three moments matter: when pytest started, when it had collected, and when this process began.
    3. Look up which of the files an earlier run saw the tests make, and remember the new ones for the next run.

    Before each process of another version, `give_to` lays the files out in its checkout. `moves`, `shared_files` and
    `shared_folders` say how that process treats the files outside the project.
    """

    in_the_project: set[str] = field(default_factory=set)
    """What they opened there, or only looked at."""
    opened: set[str] = field(default_factory=set)
    read: set[str] = field(default_factory=set)
    listed: set[str] = field(default_factory=set)
    """The folders whose entries they asked for."""
    walked: set[str] = field(default_factory=set)
    """The folders that another program opened, and may have gone through to any depth."""
    changed: set[str] = field(default_factory=set)
    """All that they wrote, made or removed."""
    made: set[str] = field(default_factory=set)
    """What wasn't there when pytest started."""
    made_earlier: set[str] = field(default_factory=set)
    """What an earlier run saw them make, and they now read. That is a cache, of any version of the code."""
    written_unseen: set[str] = field(default_factory=set)
    """What today's code had made or changed before their process began, as while pytest collected."""
    originals: dict[str, Path] = field(default_factory=dict)
    """What was changed, each with its copy from before that."""
    lost: set[str] = field(default_factory=set)
    """What native code or another program changed in place, so that no copy was kept."""
    rewritten: set[str] = field(default_factory=set)
    """What other tests have changed in this run. Both versions get it as it is now."""
    downloads: set[str] = field(default_factory=set)
    """The folders of a hub's cache that they read from."""

    @classmethod
    def of(
        cls, work_tree: WorkTree, usages: Sequence[Usage], changed_before: Collection[str], began_ns: int, ours: Path
    ) -> "Surroundings":
        """`began_ns` is when their process began. The files in `ours` are the gate's own.

        `changed_before` is what the same tests changed in an earlier process of this run.
        """
        surroundings = cls()
        folder_of_originals = work_tree.start.folder_of_originals()

        for path in surroundings._gather(work_tree, usages, changed_before, began_ns, str(ours)):
            original = Path(place_among(folder_of_originals, path))
            surroundings._sort(path, work_tree, original, began_ns)
        # Linux names an open file by its real path, and Python may have kept its original under a link's.
        surroundings.lost -= set(map(os.path.realpath, surroundings.originals))

        memory = _memory_of(work_tree)
        surroundings._recall_what_was_made(memory)
        may_download = any(usage.has_connected or usage.has_children for usage in usages)
        surroundings._remember_what_was_made(memory, work_tree, began_ns, may_download)
        return surroundings

    def _gather(
        self, work_tree: WorkTree, usages: Sequence[Usage], changed_before: Collection[str], began_ns: int, ours: str
    ) -> set[str]:
        """Returns the paths to sort. Of the modules, those are only the project's, and any that were changed."""
        modules: set[str] = set()
        looked_at: set[str] = set()
        for usage in usages:
            modules |= usage.modules
            looked_at |= usage.looked_at
            self.opened |= usage.opened
            self.read |= {*usage.read, *usage.natively_read, *usage.models}
            self.listed |= usage.listed
            self.walked |= usage.walked
            self.changed |= usage.changed
            # Native code may have made it, in a folder that wasn't there to be watched.
            self.changed |= {path for path in usage.missing if os.path.isfile(path) and written_ns(path) >= began_ns}
        self.changed |= self.opened.intersection(changed_before)
        self.changed = {path for path in self.changed if not is_inside(path, ours)}

        is_of_the_project = work_tree.trees.names_in_today
        used = {path for path in self.opened - modules if not is_inside(path, ours)}
        used |= self.changed
        used |= set(filter(is_of_the_project, modules))
        self.in_the_project = set(filter(is_of_the_project, looked_at | used))
        return used | self.in_the_project

    def _sort(self, path: str, work_tree: WorkTree, original: Path, began_ns: int) -> None:
        """`original` is where its copy lies, if one was kept before it was changed."""
        repository = repository_in_a_hub_cache(path)
        if repository:
            self.downloads.add(repository)
            return

        pytest_began_ns = work_tree.start.began_ns
        written_at = written_ns(path)
        made_at = made_ns(path)
        is_changed = path in self.changed
        is_by_another_test = work_tree.start.collected_ns < written_at < began_ns
        # Not every file system records when a file was made.
        is_new = is_changed if made_at is None else made_at >= pytest_began_ns

        if original.is_file():
            if is_by_another_test and not is_changed:
                self.rewritten.add(path)
                return
            self.originals[path] = original
            was_copied_earlier = original.stat().st_ctime_ns < began_ns
            if was_copied_earlier and written_ns(original) != written_at:
                self.written_unseen.add(path)
        elif is_changed and original.is_dir():
            self.originals[path] = original
        elif is_changed and not os.path.lexists(path):  # they made it, and removed it again
            self.made.add(path)
        elif written_at < pytest_began_ns:  # it is as it was
            return
        elif is_new:
            self.made.add(path)
            if (made_at or written_at) < began_ns:
                self.written_unseen.add(path)
        elif os.path.isdir(path):
            return
        elif is_by_another_test:
            self.rewritten.add(path)
        else:  # it was changed in place, and no copy was kept
            self.changed.add(path)
            if path in self.read:
                self.lost.add(path)

    def _recall_what_was_made(self, memory: Path) -> None:
        # A file that has been edited since is the user's own.
        unedited = {
            path
            for path, stamp in _stamps_in(memory).items()
            if tuple(stamp) == files.stamp(self.originals.get(path, path))
        }
        self.made_earlier = (unedited & self.read) - self.made
        self.originals = {path: original for path, original in self.originals.items() if path not in self.made_earlier}

    def _remember_what_was_made(self, memory: Path, work_tree: WorkTree, began_ns: int, may_download: bool) -> None:
        """A later run finds these files there already."""
        start = work_tree.start
        to_remember = self.made_earlier & self.changed
        if not may_download:  # a download isn't worth making again
            for path in filter(os.path.isfile, self.made):
                is_of_the_collection = written_ns(path) <= start.collected_ns and not start.has_connected
                if is_of_the_collection or written_ns(path) >= began_ns:
                    to_remember.add(path)
        if to_remember:
            # Their stamps are taken last, since each timed process may write them.
            start.at_the_end(functools.partial(_remember_stamps, memory, to_remember))

    def caches_of(self, usage: Usage) -> set[str]:
        """The files that it reads, and that were made or changed by code which wasn't watched."""
        read = {*usage.read, *usage.natively_read} - usage.read_by_libraries
        # It didn't write these itself, or read them before it did.
        by_an_earlier_test = (self.made - usage.changed) | (self.made & usage.read_first)
        return read & (self.made_earlier | self.written_unseen | by_an_earlier_test)

    def has_made_a_cache(self, usage: Usage) -> bool:
        """Whether it left a new file behind that it had first looked for."""
        return any(map(os.path.exists, usage.missing & self.made))

    def give_to(self, checkout: Checkout, own: Collection[str]) -> None:
        """Lay the files out as they were at the start. `own` are the names of those that the version has otherwise."""

        def is_as_today(path: str) -> bool:
            return checkout.trees.names_in_today(path).isdisjoint(own)

        for path in sorted(self.made | self.made_earlier):
            if is_as_today(path):
                checkout.withhold(path)
        for path, original in sorted(self.originals.items()):
            if is_as_today(path):
                checkout.put(checkout.place_of(path), original)
        for repository in self.downloads:
            checkout.link(repository)

        for folder in sorted(filter(checkout.trees.names_in_today, self.listed)):
            checkout.make_a_real_folder(folder)
        checkout.make_real_folders_below(sorted(self.walked))

        settled = self.made | self.made_earlier | self.originals.keys()
        for path in sorted(self._to_copy_into(checkout) - settled):
            if is_as_today(path):
                checkout.put_copy(path, is_always_todays=path in self.rewritten)
                if path.endswith(".py") and path not in self.changed:
                    checkout.put_compiled(path)
        for path in self._kept_apart() - settled:
            checkout.put(checkout.place_of(path), Path(path))

    def _to_copy_into(self, checkout: Checkout) -> set[str]:
        """A link shows what a test only looks at. Without links, that must be copied too."""
        if checkout.has_links:
            used = self.in_the_project & (self.opened | self.changed)
            return {path for path in used if not repository_in_a_hub_cache(path)}
        temporary = {path for path in self.opened if checkout.place_of(path).is_relative_to(checkout.temporary)}
        return self.in_the_project | temporary

    def _kept_apart(self) -> set[str]:
        """The files outside the project that the two versions would read from each other. Each gets its own."""
        outside = (self.changed | self.made | self.made_earlier) - self.in_the_project
        return {path for path in outside & self.read if not (repository_in_a_hub_cache(path) or _is_a_lock(path))}

    def moves(self, checkout: Checkout) -> dict[str, str]:
        """Each file that code may name by an absolute path, with the version's own."""
        return {path: str(checkout.place_of(path)) for path in self._kept_apart()}

    def shared_files(self) -> list[str]:
        """Those that today's test writes and never reads, such as a log, and its locks."""
        written = filter(os.path.isfile, self.changed)
        return sorted(os.path.realpath(path) for path in written if path not in self.read or _is_a_lock(path))

    def shared_folders(self, work_tree: WorkTree) -> list[str]:
        """Those outside the project in which it makes such files, and the caches of hubs.

        Landlock opens a folder with all that is below it, so it must hold only new files or downloads.
        """
        must_stay_closed = [str(work_tree.top), os.path.expanduser("~"), tempfile.gettempdir()]

        def may_be_opened(folder: str) -> bool:
            if work_tree.trees.names_in_today(folder):
                return False
            return not any(is_inside(os.path.realpath(closed), folder) for closed in must_stay_closed)

        only_written = (self.made & self.changed) - self.read - self.in_the_project
        folders = {os.path.realpath(os.path.dirname(path)) for path in only_written}
        folders = {folder for folder in folders if _holds_only_new_files(folder, work_tree.start.began_ns)}
        # The old code may have to download another model than today's.
        folders |= {os.path.realpath(os.path.dirname(repository)) for repository in self.downloads}
        return sorted(filter(may_be_opened, folders))


def _is_a_lock(path: str) -> bool:
    """An empty file passes nothing on, and a lock works only if both versions take the same."""
    return os.path.isfile(path) and os.path.getsize(path) == 0


def _holds_only_new_files(folder: str, began_ns: int) -> bool:
    entries = (os.path.join(inner, name) for inner, _, names in os.walk(folder) for name in names)
    return all(was_made_since(entry, began_ns) for entry in entries)


def _memory_of(work_tree: WorkTree) -> Path:
    """A file in the cache. It has the path and the stamp of each file that this project's tests were seen to make."""
    return files.cache_folder() / "made" / hashlib.sha256(os.fsencode(work_tree.top)).hexdigest()[:16]


def _stamps_in(memory: Path) -> dict[str, list[int]]:
    try:
        return dict(json.loads(memory.read_bytes()))
    except (OSError, ValueError):
        return {}


def _remember_stamps(memory: Path, paths: Collection[str]) -> None:
    """These go last, and the oldest are dropped."""
    stamps = {path: stamp for path, stamp in _stamps_in(memory).items() if path not in paths}
    stamps |= {path: list(files.stamp(path) or ()) for path in paths}
    newest = dict(list(stamps.items())[-_MOST_REMEMBERED:])
    with contextlib.suppress(OrtperfError):  # the cache is read-only
        files.write_atomically(memory, json.dumps(newest).encode())
