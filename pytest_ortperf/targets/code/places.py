"""Where a side runs: in the work tree, or in a checkout."""

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from pytest_ortperf.targets.code.usage import Logged
from pytest_ortperf.versions.checkout import Checkout
from pytest_ortperf.versions.work_tree import Files, WorkTree
from pytest_ortperf.worker.watch import landlock
from pytest_ortperf.worker.watch.events import (
    GuardSettings,
)
from pytest_ortperf.worker.watch.paths import Trees


class Place:
    """The work tree, where today's test runs as the user runs it."""

    last_paths: Sequence[Path] = ()
    """Where else to look for a package."""
    files: Files = {}
    """Those that it has otherwise than the work tree."""

    def __init__(self, work_tree: WorkTree) -> None:
        self._start = work_tree.start
        self.began_ns = work_tree.start.began_ns
        self.trees = work_tree.trees

    def variables(self, of_the_case: Mapping[str, str | None]) -> dict[str, str]:
        """The case's, on top of those that pytest was started with, before today's code could set any."""
        merged = {"ORT_DISABLE_TELEMETRY": "1", **self._start.variables, **of_the_case}
        return {name: value for name, value in merged.items() if value is not None}

    def guard(self, ours: Sequence[Path]) -> GuardSettings | None:
        """Where the side may write. None sets no limit. `ours` are the gate's folders that it writes to."""
        return None

    def prepare(self) -> None:
        """Before each process."""

    def check(self, logged: Logged, has_failed: bool) -> None:
        """After each test. Raises Unobtainable if the process used what it shouldn't have, or lacked what it needed."""


class ComparedPlace(Place):
    """The work tree, for a side that takes turns with one in a checkout. It pays the same for opening a file."""

    def guard(self, ours: Sequence[Path]) -> GuardSettings:
        return GuardSettings(
            began_ns=self.began_ns,
            private=["/"],
            writable=[],
            shared_files=[],
            shared_folders=[],
            uses_landlock=landlock.is_available(),
        )


class InCheckout(Place):
    """A checkout of some version. The side may write only to its own files, and to those that it shares."""

    def __init__(
        self,
        work_tree: WorkTree,
        checkout: Checkout,
        prepare: Callable[[], None],
        check: Callable[["InCheckout", Logged, bool], None] = lambda place, logged, has_failed: None,
        moves: Mapping[str, str] | None = None,
        shared_files: Collection[str] = (),
        shared_folders: Collection[str] = (),
    ) -> None:
        """`prepare` and `check` do the work of the methods of those names.

        `moves` has files and folders outside the work tree, each with this side's own in its place. The side may write
        the real `shared_files`, and make new files in the real `shared_folders`, as today's test does.
        """
        super().__init__(work_tree)
        self.checkout = checkout
        self.files = checkout.own_files
        self.trees = Trees(checkout.trees.today, checkout.trees.tree, checkout.trees.not_project, moves)
        root = Path(self.trees.moved(str(work_tree.root)))
        self.last_paths = [root / "src", root]  # the old version may have had the other of the usual layouts
        self._prepare = prepare
        self._check = check
        self._shared_files = shared_files
        self._shared_folders = shared_folders

    def variables(self, of_the_case: Mapping[str, str | None]) -> dict[str, str]:
        return self.checkout.variables(super().variables(of_the_case), self.trees)

    def guard(self, ours: Sequence[Path]) -> GuardSettings:
        return GuardSettings(
            began_ns=self.began_ns,
            private=self.checkout.private_folders,
            writable=list(map(str, ours)),
            shared_files=list(self._shared_files),
            shared_folders=list(self._shared_folders),
            uses_landlock=self.checkout.has_links,
        )

    def prepare(self) -> None:
        self._prepare()

    def check(self, logged: Logged, has_failed: bool) -> None:
        self._check(self, logged, has_failed)
