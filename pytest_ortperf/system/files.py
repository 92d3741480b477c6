"""The cache folder, scratch space, locks and writes that are whole or not at all."""

import contextlib
import hashlib
import os
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import TYPE_CHECKING

from pytest_ortperf.domain.errors import DiskFull, OrtperfError

if TYPE_CHECKING:
    from filelock import BaseFileLock

SCRATCH_PREFIX = "ortperf-run-"
_LOCK = ".lock"
_IS_LOCKED = ".is-locked"
_ABANDONED_AFTER_S = 2 * 24 * 3600
# A disk with less free space than this can't hold what a process writes as it starts.
_LEAST_FREE_BYTES = 256 << 10
# From <linux/fs.h>.
_FICLONE = 0x40049409


def cache_folder() -> Path:
    chosen = os.environ.get("ORTPERF_CACHE")
    if chosen:
        return Path(chosen).expanduser().absolute()
    from platformdirs import user_cache_path

    return user_cache_path("ortperf", appauthor=False, opinion=False)


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """A new private folder, by default a temporary one. Those that killed runs left there are removed first."""
    from filelock import FileLock

    parent = parent or Path(tempfile.gettempdir())
    remove_abandoned(parent, f"{SCRATCH_PREFIX}*")
    for mark in parent.glob(f"{SCRATCH_PREFIX}*/{_IS_LOCKED}"):
        # A living run holds its lock, and another user's folder can't be entered.
        with contextlib.suppress(OSError):
            with FileLock(mark.with_name(_LOCK), blocking=False):
                mark.unlink()
            remove(mark.parent)

    folder = Path(os.path.realpath(tempfile.mkdtemp(prefix=SCRATCH_PREFIX, dir=parent)))
    try:
        with FileLock(folder / _LOCK, thread_local=False):
            (folder / _IS_LOCKED).touch()
            yield folder
    finally:
        remove(folder)


def remove_abandoned(folder: Path, pattern: str) -> None:
    for path in folder.glob(pattern):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_AFTER_S:
                shutil.rmtree(path)


def machine_lock(name: str) -> "BaseFileLock":
    """A lock that every user and project on this machine shares. It is freed when its holder dies."""
    from filelock import FileLock

    # Not TMPDIR, which differs between users and between jobs.
    shared = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    folder = Path(os.environ.get("ORTPERF_LOCKS") or Path(shared, "ortperf-locks"))
    if not folder.is_dir():
        folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(OSError):
            folder.chmod(0o777)
    return FileLock(folder / f"{name}.lock", mode=0o666)


@contextlib.contextmanager
def locked(path: Path, timeout_s: float = 120) -> Iterator[None]:
    """Keep other runs off `path`, without leaving a lock file beside it."""
    digest = hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()
    lock = machine_lock(f"path-{digest[:3]}")
    try:
        lock.acquire(timeout=timeout_s)
    except TimeoutError:
        raise OrtperfError(f"Another run has held {path} for {timeout_s:g} s. Try again when it ends.") from None
    try:
        yield
    finally:
        lock.release()


def write_atomically(path: Path, data: bytes) -> None:
    if path.is_symlink() and path.is_file():
        path = Path(os.path.realpath(path))
    temporary = path.with_name(f".{path.name}.tmp")
    try:
        if path.exists() and not path.is_file():  # /dev/stdout, or a pipe
            path.write_bytes(data)
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary.unlink(missing_ok=True)  # left by a killed run
        with temporary.open("xb") as file:
            if path.exists():
                shutil.copymode(path, temporary)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        raise OrtperfError(
            f"Can't write {path}: {error.strerror}. Nothing in it has changed; "
            "free some space or make the folder writable, and run again."
        ) from None
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def check_space(failure: str, folder: Path | None = None) -> None:
    """Raises DiskFull if a failure's text says that a disk is full, or if the folder's disk is."""
    if "No space left on device" in failure or "Disk quota exceeded" in failure:
        raise DiskFull
    if folder and shutil.disk_usage(folder).free < _LEAST_FREE_BYTES:
        raise DiskFull


def clone(source: Path, target: Path) -> None:
    """Copy a file with its mode and times. On Btrfs and XFS, the two share their blocks until one is written."""
    if sys.platform == "linux":
        import fcntl

        with contextlib.suppress(OSError), source.open("rb") as original, target.open("wb") as copy:
            fcntl.ioctl(copy, _FICLONE, original.fileno())
            shutil.copystat(source, target)
            return
    shutil.copy2(source, target)


def is_executable(path: Path) -> bool:
    """As git tells it: by the owner's bit."""
    return os.path.isfile(path) and bool(path.stat().st_mode & stat.S_IXUSR)


def stamp(path: str | Path) -> tuple[int, int] | None:
    """It changes whenever the file is written. None if there is no such file."""
    try:
        facts = os.lstat(path)
    except OSError:
        return None
    return facts.st_size, facts.st_mtime_ns


def remove(path: Path) -> None:
    """A file, a link or a whole folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            path.unlink()


def stays_inside(location: str) -> bool:
    """Whether a relative path keeps below the folder that it starts from, on any system."""
    if not PurePosixPath(location).parts or "\0" in location:
        return False
    on_windows = PureWindowsPath(location)  # which splits at both kinds of slash
    return not on_windows.anchor and ".." not in on_windows.parts


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def size_of(entry: Path) -> int:
    """Of a file, or of all the files in a folder."""
    return sum(path.stat().st_size for path in (entry, *entry.rglob("*")) if path.is_file() and not path.is_symlink())
