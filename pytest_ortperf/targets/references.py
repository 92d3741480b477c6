"""What a case is compared with."""

from collections.abc import Callable
from dataclasses import dataclass

from pytest_ortperf.config.matrix import Case
from pytest_ortperf.domain.errors import Unobtainable
from pytest_ortperf.domain.records import Record
from pytest_ortperf.versions.version import Version


@dataclass(frozen=True, eq=False)
class Recorded:
    """A baseline."""

    record: Record
    brought_by: Callable[[], str | None]
    """Finds the commit that put it into its file. None while it isn't committed."""

    def recorded_parts(self) -> set[str]:
        return self.record.recipe.digests_outside_git


@dataclass(frozen=True, eq=False)
class AtCommit:
    """The base of a pull request, or the commit that --ort-against names."""

    version: Version
    case: Case
    """As that commit configures it."""
    record: Record | None = None
    """That commit's baseline, which knows of what git doesn't hold."""
    recorded_parts: Callable[[], set[str]] | None = None
    """Gives the digests of the built parts in all of that commit's baselines. None for a step of a history."""
    obstacle: Unobtainable | None = None
    """Why it can't be told how that commit configures the case."""


Reference = Recorded | AtCommit
