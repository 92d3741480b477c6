"""What the gate needs of anything that it times."""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from pytest_ortperf.domain.changes import Recipe
from pytest_ortperf.domain.checks import Against
from pytest_ortperf.domain.errors import RunError, Unobtainable
from pytest_ortperf.domain.evidence import Run
from pytest_ortperf.domain.explanations import Explanation, Question
from pytest_ortperf.domain.notes import Note
from pytest_ortperf.domain.records import MachineClass, Record
from pytest_ortperf.domain.traces import SessionTrace
from pytest_ortperf.measure.subjects import Subject


class Comparable(Protocol):
    """Enough to plan, measure, judge and explain one comparison."""

    @property
    def subject(self) -> Subject:
        """Today's side."""

    @property
    def recipe(self) -> Recipe:
        """Today's side, as a baseline describes it."""

    @property
    def old_recipe(self) -> Recipe | None:
        """What it is compared with. None if there is no baseline."""

    @property
    def machine_class(self) -> MachineClass: ...

    @property
    def runs(self) -> Sequence[Run]:
        """The runs alone that it took to describe today's side. They count as evidence."""

    def recipe_in(self, record: Record) -> Recipe:
        """What another record of this case describes."""

    def old_subjects(self) -> Mapping[Against, Subject | Unobtainable]:
        """The old side, ready to run. Raises Unobtainable.

        If the workload and something else have both changed, it is given twice: as recorded, and on today's work.
        If it can't do today's work, the reason stands in the place of that second side.
        """

    def find_inputs_that_run(self, error: RunError) -> None:
        """After today's side has failed on inputs that were guessed, change to others. Raises if there are none."""

    def check_unmodified(self) -> None:
        """Raise if its files have changed since it was described."""

    def explain(self, old: Subject | None, question: Question) -> Explanation:
        """With no old side, it says where the time goes, and names no cause."""


class Target(Comparable, Protocol):
    """What a case adds: it is reported, and recorded."""

    @property
    def notes(self) -> Sequence[Note]: ...

    @property
    def sessions(self) -> Sequence[SessionTrace] | None:
        """The sessions that today's side builds for itself."""

    def gaps(self, compared: Collection[str]) -> Sequence[Note]:
        """What changed and escaped the replay. `compared` has the labels of the parts that both sides ran."""

    def keep(self) -> Sequence[Note]:
        """Save what a later run needs to replay today's side."""

    def keep_for_a_report(self) -> None:
        """Save only what would be gone by the time that this run's report is accepted."""
