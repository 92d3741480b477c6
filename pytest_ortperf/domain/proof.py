"""A cause that was proved by undoing it: the lines of the diff without which the slowdown is gone."""

import itertools
from typing import ClassVar

from pytest_ortperf.domain.documents import Document


class ChangedLines(Document, frozen=True):
    """Some lines of a file, as the newer version has it. For lines that were removed, the one that follows them."""

    writes_nulls: ClassVar[bool] = True
    file: str
    """From the project's root."""
    first: int
    last: int
    is_whole_file: bool = False
    """It was added or removed, or its mode changed, or it has no lines that could be compared."""
    cause: int = 0
    """Places with the same number work only together. The cause that costs most is 0."""
    share: float | None = None
    """Of the slowdown, for its cause. None if there is only one cause."""

    def __str__(self) -> str:
        if self.is_whole_file:
            return self.file
        return f"{self.file}:{self.first}" if self.first == self.last else f"{self.file}:{self.first}-{self.last}"


class Proof(Document, frozen=True):
    writes_nulls: ClassVar[bool] = True
    places: list[ChangedLines]
    ratio: float = 1.0
    low: float = 1.0
    high: float = 1.0
    """These three are of the newer version with those places undone, over the old version."""
    metric: str = "median"
    tracked: str | None = None
    """For the metric `tracked`, the name of the test's own figure."""
    is_measured: bool = True
    """False if the test meets no other change, so that undoing these gives the old version itself."""

    @property
    def causes(self) -> list[list[ChangedLines]]:
        """The places of each, the costliest first."""
        return [list(places) for _, places in itertools.groupby(self.places, key=lambda place: place.cause)]
