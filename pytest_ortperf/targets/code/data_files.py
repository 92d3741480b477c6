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


def _stamps_in(memory: Path) -> dict[str, list[int]]:
    with contextlib.suppress(OSError, ValueError):
        return dict(json.loads(memory.read_bytes()))
    return {}


def _remember_stamps(memory: Path, paths: Collection[str]) -> None:
    stamps = {path: stamp for path, stamp in _stamps_in(memory).items() if path not in paths}
    stamps |= {path: list(files.stamp(path) or ()) for path in paths}
    with contextlib.suppress(OrtperfError):  # the cache is read-only
        files.write_atomically(memory, json.dumps(dict([*stamps.items()][-_MOST_REMEMBERED:])).encode())


def _holds_only_new_files(folder: str, began_ns: int) -> bool:
    entries = (os.path.join(inner, name) for inner, _, names in os.walk(folder) for name in names)
    return all(was_made_since(entry, began_ns) for entry in entries)


def _is_a_lock(path: str) -> bool:
    """An empty file passes nothing on, and a lock works only if both versions take the same."""
    return os.path.isfile(path) and os.path.getsize(path) == 0


@dataclass
class Surroundings:
    """Of all the tests that one process ran. Its paths are absolute."""

    in_the_project: set[str] = field(default_factory=set)
    """What they opened there, or only looked at."""
    opened: set[str] = field(default_factory=set)
    read: set[str] = field(default_factory=set)
    listed: set[str] = field(default_factory=set)
    walked: set[str] = field(default_factory=set)
    changed: set[str] = field(default_factory=set)
    """All that they wrote, made or removed."""
    made: set[str] = field(default_factory=set)
    """What wasn't there when pytest started."""
    made_earlier: set[str] = field(default_factory=set)
    """What an earlier run saw them make, and they now read. That is a cache, of any version of the code."""
    written_unseen: set[str] = field(default_factory=set)
    """What today's code had made or changed before their process began, as while pytest collected."""
    originals: dict[str, Path] = field(default_factory=dict)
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
        found, originals = cls(), work_tree.start.folder_of_originals()
        for usage in usages:
            found.opened |= usage.opened
            found.read |= {*usage.read, *usage.natively_read, *usage.models}
            found.changed |= usage.changed
            found.in_the_project |= usage.looked_at
            found.listed |= usage.listed
            found.walked |= usage.walked
            # Native code may have made it, in a folder that wasn't there to be watched.
            found.changed |= {path for path in usage.missing if os.path.isfile(path) and written_ns(path) >= began_ns}
        found.changed |= found.opened.intersection(changed_before)
        found.changed = {path for path in found.changed if not is_inside(path, str(ours))}
        modules = set().union(*(usage.modules for usage in usages))
        is_of_the_project = work_tree.trees.names_in_today
        used = {path for path in found.opened - modules | found.changed if not is_inside(path, str(ours))}
        used |= set(filter(is_of_the_project, modules))
        found.in_the_project = set(filter(is_of_the_project, found.in_the_project | used))
        for path in used | found.in_the_project:
            found._sort(path, work_tree, Path(place_among(originals, path)), began_ns)
        # Linux names an open file by its real path, and Python may have kept its original under a link's.
        found.lost -= set(map(os.path.realpath, found.originals))
        may_download = any(usage.has_connected or usage.has_children for usage in usages)
        found._remember(work_tree, began_ns, may_download)
        return found

    def _sort(self, path: str, work_tree: WorkTree, original: Path, began_ns: int) -> None:
        start, written, made = work_tree.start, written_ns(path), made_ns(path)
        is_by_another_test = start.collected_ns < written < began_ns
        if repository := repository_in_a_hub_cache(path):
            self.downloads.add(repository)
        elif original.is_file() and is_by_another_test and path not in self.changed:
            self.rewritten.add(path)
        elif original.is_file() or (path in self.changed and original.is_dir()):
            self.originals[path] = original
            if original.is_file() and original.stat().st_ctime_ns < began_ns and written_ns(str(original)) != written:
                self.written_unseen.add(path)
        elif path in self.changed and not os.path.lexists(path):
            self.made.add(path)
        elif written < start.began_ns:
            return
        elif (made is None and path in self.changed) or (made or 0) >= start.began_ns:
            self.made.add(path)
            if (made or written) < began_ns:
                self.written_unseen.add(path)
        elif os.path.isdir(path):
            return
        elif is_by_another_test:
            self.rewritten.add(path)
        else:
            self.changed.add(path)
            if path in self.read:
                self.lost.add(path)

    def _remember(self, work_tree: WorkTree, began_ns: int, may_download: bool) -> None:
        """A later run finds these files there already. A download isn't worth making again."""
        start = work_tree.start
        memory = files.cache_folder() / "made" / hashlib.sha256(os.fsencode(work_tree.top)).hexdigest()[:16]
        stamps = _stamps_in(memory)
        # A file that has been edited since is the user's own.
        stamps = {
            path: stamp for path, stamp in stamps.items() if tuple(stamp) == files.stamp(self.originals.get(path, path))
        }
        self.made_earlier = (stamps.keys() & self.read) - self.made
        self.originals = {path: original for path, original in self.originals.items() if path not in self.made_earlier}
        new = set(self.made_earlier & self.changed)
        for path in filter(os.path.isfile, () if may_download else self.made):
            is_of_the_collection = written_ns(path) <= start.collected_ns and not start.has_connected
            if is_of_the_collection or written_ns(path) >= began_ns:
                new.add(path)
        if new:
            start.at_the_end(functools.partial(_remember_stamps, memory, new))  # each timed process may write them

    def caches_of(self, usage: Usage) -> set[str]:
        """The files that it reads, and that were made or changed by code which wasn't watched."""
        read = {*usage.read, *usage.natively_read} - usage.read_by_libraries
        by_an_earlier_test = (self.made - usage.changed) | (self.made & usage.read_first)
        return read & (self.made_earlier | self.written_unseen | by_an_earlier_test)

    def has_made_a_cache(self, usage: Usage) -> bool:
        """Whether it left a new file behind that it had first looked for."""
        return any(map(os.path.exists, usage.missing & self.made))

    def give_to(self, checkout: Checkout, own: Collection[str]) -> None:
        """`own` are the names of the files that the version has otherwise."""
        for path in sorted(self.made | self.made_earlier):
            if checkout.trees.names_in_today(path).isdisjoint(own):
                checkout.withhold(path)
        for path, original in sorted(self.originals.items()):
            if checkout.trees.names_in_today(path).isdisjoint(own):
                checkout.put(checkout.place_of(path), original)
        for repository in self.downloads:
            checkout.link(repository)
        for folder in sorted(filter(checkout.trees.names_in_today, self.listed)):
            checkout.make_a_real_folder(folder)
        checkout.make_real_folders_below(sorted(self.walked))
        given = self.made | self.made_earlier | self.originals.keys()
        for path in sorted(self._to_copy_into(checkout) - given):
            if checkout.trees.names_in_today(path).isdisjoint(own):
                checkout.put_copy(path, is_always_todays=path in self.rewritten)
                if path.endswith(".py") and path not in self.changed:
                    checkout.put_compiled(path)
        for path in self._apart() - given:
            checkout.put(checkout.place_of(path), Path(path))

    def _to_copy_into(self, checkout: Checkout) -> set[str]:
        """A link shows what a test only looks at. Without links, that must be copied too."""
        if checkout.has_links:
            used = self.in_the_project & (self.opened | self.changed)
            return {path for path in used if not repository_in_a_hub_cache(path)}
        temporary = {path for path in self.opened if checkout.place_of(path).is_relative_to(checkout.temporary)}
        return self.in_the_project | temporary

    def _apart(self) -> set[str]:
        """Outside the project, what the two versions would read from each other."""
        outside = (self.changed | self.made | self.made_earlier) - self.in_the_project
        return {path for path in outside & self.read if not (repository_in_a_hub_cache(path) or _is_a_lock(path))}

    def moves(self, checkout: Checkout) -> dict[str, str]:
        """Each file that code may name by an absolute path, with the version's own."""
        return {path: str(checkout.place_of(path)) for path in self._apart()}

    def shared_files(self) -> list[str]:
        """Those that today's test writes and never reads, such as a log, and its locks."""
        written = filter(os.path.isfile, self.changed)
        return sorted(os.path.realpath(path) for path in written if path not in self.read or _is_a_lock(path))

    def shared_folders(self, work_tree: WorkTree) -> list[str]:
        """Those outside the project in which it makes such files, and the caches of hubs.

        Landlock opens a folder with all that is below it, so it must hold only new files or downloads.
        """
        must_stay_closed = [str(work_tree.top), os.path.expanduser("~"), tempfile.gettempdir()]
        only_written = (self.made & self.changed) - self.read - self.in_the_project
        folders = {os.path.realpath(os.path.dirname(path)) for path in only_written}
        folders = {folder for folder in folders if _holds_only_new_files(folder, work_tree.start.began_ns)}
        # The old code may have to download another model than today's.
        folders |= {os.path.realpath(os.path.dirname(repository)) for repository in self.downloads}
        return sorted(
            folder
            for folder in folders
            if not work_tree.trees.names_in_today(folder)
            and not any(is_inside(os.path.realpath(closed), folder) for closed in must_stay_closed)
        )
