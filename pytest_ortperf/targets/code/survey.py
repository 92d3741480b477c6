"""The first process of a code case. It shows what the test uses, and is also today's side's first run alone."""

import collections
import contextlib
import itertools
import os
import posixpath
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pytest_ortperf.domain.evidence import Run
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.measure.alone import Needs, finish_alone
from pytest_ortperf.measure.sides import Side
from pytest_ortperf.measure.subjects import lease
from pytest_ortperf.system.reads import Reads
from pytest_ortperf.targets.code.sightings import Sightings
from pytest_ortperf.targets.code.subject import CodeSubject, Finished
from pytest_ortperf.versions.work_tree import Status, WorkTree, folders_above, is_an_environment, was_written_since
from pytest_ortperf.worker.watch.paths import Trees

# Old Linux kernels allow a user 8,192 watches.
_MOST_FOLDERS = 6000
# Ignored folders may be huge. Looking through so many of their entries takes some hundredths of a second.
_MOST_IGNORED_ENTRIES = 10_000
_MOST_IGNORED_FOLDERS = 1000
_OF_TOOLS = re.compile(r"(^|/)(__pycache__|\.git|\.pytest_cache|\.hypothesis|\.benchmarks|[^/]+\.(egg|dist)-info)(/|$)")


@dataclass(frozen=True)
class FileUse:
    """What a test did with the project's files, by their names."""

    read: dict[str, str]
    """What Python imported or opened, in order, each with the project's file that opened it."""
    natively: set[str] | None
    """What any program opened meanwhile. None if this system can't show that."""
    updated: set[str]
    """Opened so that they could be changed in place, as a database is."""
    changed: set[str]
    made: set[str]
    """Files and folders that it wrote before it read them."""
    seen: set[str]
    """Files and folders of which it asked whether they are there, or how large."""
    listed: set[str]

    @property
    def opened(self) -> list[str]:
        return list(dict.fromkeys([*self.read, *sorted(self.natively or ())]))


@dataclass(frozen=True)
class Survey:
    subject: CodeSubject
    run: Run
    finished: Finished
    use: FileUse
    seconds: float


def take_survey(machine: Machine, subject: CodeSubject, needs: Needs, work_tree: WorkTree, status: Status) -> Survey:
    subject.place.prepare()
    top = Path(subject.trees.tree)
    folders = set(map(posixpath.dirname, work_tree.names))
    is_watched = len(folders) <= _MOST_FOLDERS
    # The work tree is listed, since a checkout would take that for the test's own listing.
    folders.update(_ignored_folders(work_tree.top, status) if is_watched else ())
    machine.progress("running the test")
    # The cores come first, so that no other case's side runs while reads are noted.
    with lease(machine.leases, subject) as cores, Reads(top / name for name in folders if is_watched) as reads:
        began, began_ns = machine.now(), time.time_ns()
        idle_gpu = machine.gpus.read(subject.gpu) if subject.gpu else None
        with Side(machine.launcher, subject, cores) as side:
            side.start(memory=True)
            run = finish_alone(machine.gpus, side, needs, idle_gpu=idle_gpu)
        seconds = machine.now() - began
    finished = subject.finished[0]
    use = _use_of(finished.seen, subject.trees, reads if is_watched and reads.is_complete else None, began_ns)
    return Survey(subject, run, finished, use, seconds)


def _ignored_folders(top: Path, status: Status) -> Iterator[str]:
    """The nearest to the top first."""
    waiting, left = collections.deque(sorted(status.ignored)), _MOST_IGNORED_ENTRIES
    for _ in range(_MOST_IGNORED_FOLDERS):
        if not waiting:
            return
        name = waiting.popleft()
        if _OF_TOOLS.search(name) or is_an_environment(top / name):
            continue
        yield name if os.path.isdir(top / name) else posixpath.dirname(name)
        with contextlib.suppress(OSError), os.scandir(top / name) as listing:
            entries = list(itertools.islice(listing, left))
            waiting += [f"{name}/{one.name}" for one in entries if one.is_dir()]
            left -= len(entries)


def _use_of(seen: Sightings, trees: Trees, reads: Reads | None, began_ns: int) -> FileUse:
    def names(paths: Iterable[str | Path]) -> list[str]:
        found = (trees.names_here(str(path)) or trees.names_in_today(str(path)) for path in paths)
        return [name for some in found for name in sorted(some) if not _OF_TOOLS.search(name)]

    read = dict.fromkeys(names([*sorted(module.file for module in seen.modules), *seen.model_files]), "")
    read |= {name: "".join(names([by])[:1]) if by else "" for path, by in seen.read.items() for name in names([path])}
    first_uses = {path: next((how for how in hows if how != "stat"), "") for path, hows in seen.touched.items()}
    made = set(names(path for path, how in first_uses.items() if how in ("write", "missing", "remove")))
    made.update(set(names(reads.created if reads else ())) - set(names(seen.paths("read", "update"))))
    natively = set(names(reads.opened)) if reads else None
    touched = {*read, *(natively or ()), *made}
    changed = {name for name in touched if was_written_since(Path(trees.tree, name), began_ns)}
    made &= changed
    made |= {name for name in changed if not made.isdisjoint(folders_above(name))}
    # A folder that it empties by removing it was there before, and it may count on that.
    emptied = set(
        names(
            path
            for path in seen.paths("remove")
            if first_uses[path] not in ("missing", "write") and os.path.isdir(path)
        )
    )
    return FileUse(
        read=read,
        natively=natively,
        updated=set(names([*seen.paths("update"), *(reads.opened_to_write if reads else ())])),
        changed=changed,
        made=(made | {name for name in changed if not emptied.isdisjoint(folders_above(name))}) - emptied,
        seen=set(names(seen.paths("stat"))) - emptied,
        listed={name for path in seen.paths("list") for name in trees.names_here(path)},
    )


def likely_reads(work_tree: WorkTree, read: Iterable[str], models: Iterable[str]) -> set[str]:
    """Where reads can't be seen: the files that the sources name in a string, and the settings beside a model."""
    texts = ((work_tree.top / name).read_text(errors="replace") for name in read if name.endswith(".py"))
    named = {name for text in texts for name in re.findall(r"""["'/\\]([\w.-]+\.\w+)(?=["'])""", text)}
    beside = set(map(posixpath.dirname, models))
    return {
        name
        for name in work_tree.names
        if posixpath.basename(name) in named or (name.endswith(".json") and posixpath.dirname(name) in beside)
    }
