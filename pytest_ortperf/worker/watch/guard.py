"""Keeping a side in a checkout to its own files, through all of its calls.

Python's uses of the work tree are moved into the checkout. A link that it would write through is replaced by a copy.
Outside its own folders, it writes only to the files that today's test writes to as well. Of any other it gets a copy
as it is about to change that. Landlock refuses such a write to native code and children.

Today's side has a guard too while it is compared, which allows everything. So a file costs both the same to open.
Before that, `Originals` keeps a copy of each file that today's code changes, so that the old version can start from
the same.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import os
from typing import Any, Callable

from .events import GuardSettings, Log, WroteOutside
from .files import CHANGES, CHANGES_CONTENT, CREATE, REMOVE_FOLDER, STAT_A_LINK, WRITE, Observer, Use
from .landlock import ALWAYS_WRITABLE
from .paths import Trees, is_inside, made_ns, name_below, realpath, was_made_since, written_ns

_DEVICES = (*(f"{folder}/" for folder in ALWAYS_WRITABLE), "\\\\.\\")
# Compiled modules are today's code, and a repository is the user's own.
_NEVER_LINKED = ("__pycache__", ".git")


class Guard(Observer):
    """Decides, for each use of a file, which path a side really uses.

    1. A path into the work tree becomes the same path in the checkout. If the file is only read, that is all.
    2. Before a change in a private folder, the links on the way are replaced by copies.
    3. A change anywhere else is allowed if the place is ours or a device, or if today's test writes there too.
    4. Otherwise the side gets a copy in a private folder, and uses that from then on. What can't be copied is refused.

    State:
        has_moved_a_path: the code has used a path that had to be moved.
        _moved_prefixes: a path that starts with none of these is read where it is, with no further look.
        _allowed: the changes that step 3 has allowed, which needn't be looked at again.
    """

    def __init__(self, settings: GuardSettings, trees: Trees, log: Log, on_a_move: Callable[[], None]) -> None:
        """`on_a_move` is called whenever more kinds of path come to be moved, since `stat` must then move them too."""
        self._on_a_move = on_a_move
        self._settings = settings
        self._trees = trees
        self._log = log
        self._links = Links(trees, settings["private"], settings["began_ns"])
        self._allowed: set[Use] = set()
        self._moved_prefixes = (trees.today, *trees.moves, "file:") if trees.is_a_checkout else ()
        self.has_moved_a_path = False

    def ignores_reading(self, path: str) -> bool:
        return not path.startswith(self._moved_prefixes)

    def before(self, use: Use) -> str:
        __tracebackhide__ = True
        path = self._trees.moved_as_written(use.path)
        if path != use.path and not self.has_moved_a_path:
            self.has_moved_a_path = True
            self._on_a_move()
        if use.how == STAT_A_LINK and os.path.islink(path):
            return use.path  # resolving a link to today's file would lead back to that link
        if use.how not in CHANGES:
            return path

        if not self._trees.is_a_checkout:
            os.path.islink(path)  # only for its cost, since the other side must ask this
        elif self._links.top_of(path):
            self._make_writable(Use(path, use.how))
            if use.path in self._trees.moves:  # whose real folder the code has found or made
                os.makedirs(os.path.dirname(path), exist_ok=True)
        elif Use(path, use.how) not in self._allowed:
            return self._outside(Use(path, use.how))
        return path

    def keep_resolved_paths_inside(self) -> None:
        """Resolving a link of the checkout would give a path in the work tree, which isn't below this side's root."""

        @functools.wraps(realpath)
        def resolve(path: Any, **keywords: Any) -> Any:
            real = realpath(path, **keywords)
            if isinstance(real, str) and is_inside(os.path.abspath(path), self._trees.tree):
                return self._trees.moved_as_written(real)
            return real

        os.path.realpath = resolve  # type: ignore[assignment, unused-ignore]

    def _make_writable(self, use: Use) -> None:
        if use.how in CHANGES_CONTENT:
            self._links.own_file(use.path)
        elif use.how == REMOVE_FOLDER:
            self._links.own_folder(use.path)
        else:
            self._links.own_folder(os.path.dirname(use.path))

    def _outside(self, use: Use) -> str:
        """The path to use for a change outside the private folders."""
        __tracebackhide__ = True
        settings = self._settings
        path = realpath(use.path)
        is_there = os.path.lexists(path)
        is_made_already = use.how == CREATE and os.path.isdir(path)
        if is_made_already or not os.path.isdir(os.path.dirname(path)):
            return use.path  # which can only fail

        is_new = not is_there or was_made_since(path, settings["began_ns"])
        is_ours = _is_in_any(path, [*settings["writable"], *settings["private"]])
        if is_ours or use.path.startswith(_DEVICES):
            self._allowed.add(use)
            return use.path

        changes_content = use.how in CHANGES_CONTENT
        is_a_shared_file = changes_content and path in settings["shared_files"]
        if is_a_shared_file or (is_new and _is_in_any(path, settings["shared_folders"])):
            self._log.write_now(WroteOutside(path))
            self._allowed.add(use)
            return use.path

        cannot_be_copied = changes_content and is_there and not os.path.isfile(path)
        if cannot_be_copied or "__pycache__" in path:
            raise PermissionError(errno.EACCES, "The old version may change only its own copies", path)
        return self._move_elsewhere(use)

    def _move_elsewhere(self, use: Use) -> str:
        """Give the side its own copy, and return its path. Of a folder, it gets an empty one."""
        import shutil

        copy = place_among(self._settings["private"][-1], use.path)
        self._trees.moves[use.path] = copy
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        if os.path.isdir(use.path):
            os.makedirs(copy, exist_ok=True)
        elif os.path.isfile(use.path) and use.how not in (WRITE, CREATE):
            shutil.copy2(use.path, copy)

        self._moved_prefixes = tuple({*self._moved_prefixes, os.path.dirname(use.path)})
        self.has_moved_a_path = True
        self._on_a_move()
        return copy


def _is_in_any(path: str, folders: list[str]) -> bool:
    return any(is_inside(path, folder) for folder in folders)


class Links:
    """Private folders that show real ones through links, and get their own copy of whatever is to be written.

    Links cost nothing however large the real folder is, and copy nothing that a test doesn't use. They are made only
    where Landlock keeps a process from writing through them.
    """

    def __init__(self, trees: Trees, tops: list[str], began_ns: int) -> None:
        """`tops` are the private folders. What was made after `began_ns` is today's doing, and gets no link."""
        self._trees = trees
        self._tops = tops
        self._began_ns = began_ns
        self._private_folders = set(tops)
        """Those to which the way is known to have no link."""

    def top_of(self, path: str) -> str | None:
        return next((top for top in self._tops if is_inside(path, top)), None)

    def fill(self, folder: str, real: str) -> None:
        """Link each entry of the real folder."""
        with contextlib.suppress(PermissionError, FileNotFoundError):  # today's test can't list it either
            for name in os.listdir(real):
                entry = os.path.join(real, name)
                if name not in _NEVER_LINKED and not was_made_since(entry, self._began_ns):
                    os.symlink(self.target_for(entry), os.path.join(folder, name))

    def target_for(self, entry: str) -> str:
        """A link of the user's that leads into the project must lead into the checkout."""
        if not os.path.islink(entry):
            return entry
        return self._trees.moved_as_written(_target_of(entry))

    def own_folder(self, folder: str) -> None:
        """Replace each link on the way to this folder, so that entries can be made and removed in it."""
        if folder in self._private_folders:
            return
        top = self.top_of(folder)
        if top is None:
            return

        path = top
        for part in (name_below(folder, top) or "").split("/"):
            path = os.path.join(path, part)
            if not os.path.islink(path):
                continue
            target = _target_of(path)
            if self.top_of(target):
                self.own_folder(target)
            elif os.path.isdir(path):
                self._replace_with_a_folder(path)
        if os.path.isdir(folder):
            self._private_folders.add(folder)

    def _replace_with_a_folder(self, link: str) -> None:
        real = realpath(link)
        # Another process of the same test may be doing the same.
        with contextlib.suppress(FileExistsError, FileNotFoundError, IsADirectoryError):
            os.unlink(link)
            os.mkdir(link)
            self.fill(link, real)

    def own_file(self, path: str) -> None:
        """Replace a link with a copy of what it leads to, so that it can be written."""
        self.own_folder(os.path.dirname(path))
        if not (os.path.islink(path) and os.path.isfile(path)):
            return
        target = _target_of(path)
        if self.top_of(target):
            self.own_file(target)
            return
        import shutil

        draft = f"{path}.{os.getpid()}.copy"
        shutil.copy2(path, draft)
        os.replace(draft, path)


def _target_of(link: str) -> str:
    """As an absolute path. Further links aren't followed."""
    return os.path.normpath(os.path.join(os.path.dirname(link), os.readlink(link)))


def place_among(originals: str, path: str) -> str:
    """Where that folder keeps the original of an absolute path."""
    return os.path.join(originals, path.replace(":", "").lstrip(os.sep))


class Originals(Observer):
    """Keeps each file as it was when pytest started, before today's code changes it. The old version gets these."""

    def __init__(self, folder: Callable[[], str], began_ns: int) -> None:
        """`folder` is called only once there is something to keep."""
        self._folder = folder
        self._began_ns = began_ns
        self._kept: set[str] = set()

    def before(self, use: Use) -> str:
        path = use.path
        if use.how in CHANGES and path not in self._kept and "__pycache__" not in path:
            self._kept.add(path)
            if use.how == REMOVE_FOLDER:
                self._keep_folder(path)
            # SQLite may hold a database's latest changes in a log beside it.
            for file in (path, f"{path}-wal"):
                self._keep_file(file)
        return path

    def _keep_folder(self, path: str) -> None:
        """Only that it was there. What the test needed of it, it couldn't have removed."""
        if os.path.isdir(path) and not was_made_since(path, self._began_ns):
            with contextlib.suppress(OSError):
                os.makedirs(place_among(self._folder(), path), exist_ok=True)

    def _keep_file(self, path: str) -> None:
        if not os.path.isfile(path) or path.startswith(ALWAYS_WRITABLE):
            return
        if (made_ns(path) or written_ns(path)) >= self._began_ns:  # it wasn't there at the start
            return
        import shutil

        original = place_among(self._folder(), path)
        if os.path.lexists(original):
            return
        draft = f"{original}.{os.getpid()}.copy"
        try:
            os.makedirs(os.path.dirname(original), exist_ok=True)
            shutil.copy2(path, draft)
            os.replace(draft, original)
        except OSError:  # as on a full disk; a case that needs it will say that it is lost
            with contextlib.suppress(OSError):
                os.unlink(draft)
