"""Timing the parts that two sides share: a decoder's prompt and steps, and a model's other branches."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from pytest_ortperf.domain.errors import DifferentWork, RunError
from pytest_ortperf.domain.evidence import Run
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.notes import Note
from pytest_ortperf.measure import alone
from pytest_ortperf.measure.scores import Sample, samples_of
from pytest_ortperf.measure.sides import OutputFile, Side
from pytest_ortperf.measure.subjects import Pace, Part, Subject
from pytest_ortperf.measure.turns import take_turns


class TimedPart(NamedTuple):
    label: str
    metric: Metric
    old: Sample
    new: Sample


class Parts:
    """The parts that an old and a new subject both have. One that fails on the old side is dropped, with a note."""

    def __init__(
        self, old: Subject, new: Subject, gated: Collection[Metric], outputs: Mapping[Subject, OutputFile]
    ) -> None:
        self._old = old
        self._new = new
        self._outputs = outputs
        of_the_old = {part.label: part for part in old.parts}
        self._shared = {
            part.label: {new: part, old: of_the_old[part.label]}
            for part in new.parts
            if part.metric in gated and part.label in of_the_old
        }
        self.failures: list[Note] = []

    @property
    def labels(self) -> set[str]:
        """Of those that haven't failed."""
        return set(self._shared)

    def in_turns(self, sides: Sequence[Side], pace: Pace, settled: Collection[Metric]) -> Iterator[TimedPart]:
        """Those of `settled` metrics are left out. The sides start and end paused."""
        for label, parts in list(self._shared.items()):
            if parts[self._new].metric in settled:
                continue
            errors: dict[Subject, RunError] = {}
            switched = []
            for side in sides:
                side.resume()
                part = parts[side.subject]
                outputs = self._outputs.get(side.subject)
                try:
                    switched.append(side.on(part, outputs.of(part) if outputs and part.metric is Metric.FEED else None))
                except RunError as error:
                    errors[side.subject] = error
                side.pause()
            try:
                turns = [] if errors else take_turns(switched, pace, share=1 / (1 + len(self._shared)))
            except RunError as error:
                errors = _each_to_its_end(sides, parts, error)
            if errors:
                self._drop(label, errors)
                continue
            samples = dict(zip((side.subject for side in sides), samples_of(switched, turns, {}), strict=True))
            yield TimedPart(label, parts[self._new].metric, samples[self._old], samples[self._new])

    def from_runs(self, runs: Mapping[Subject, Run], settled: Collection[Metric]) -> Iterator[TimedPart]:
        """The same, for sides that ran alone."""
        for label, parts in list(self._shared.items()):
            if parts[self._new].metric in settled:
                continue
            errors = {subject: run.failed_parts[label] for subject, run in runs.items() if label in run.failed_parts}
            if errors:
                self._drop(label, errors)
            else:
                old = Sample([[round(runs[self._old].parts_ms[label] * 1e6)]], {})
                new = Sample([[round(runs[self._new].parts_ms[label] * 1e6)]], {})
                yield TimedPart(label, parts[self._new].metric, old, new)

    def _drop(self, label: str, errors: Mapping[Subject, RunError]) -> None:
        if self._old not in errors:
            raise DifferentWork(f"the old model runs on {label}, and the new one doesn't ({errors[self._new]})")
        del self._shared[label]
        if self._new in errors:
            self.failures.append(alone.note_on_a_failed_part(label, errors[self._new]))
        else:
            self.failures.append(alone.note_on_a_failed_part(label, errors[self._old], "the old model"))


def _each_to_its_end(sides: Sequence[Side], parts: Mapping[Subject, Part], first: RunError) -> dict[Subject, RunError]:
    """The error of each side that fails. One has failed at a later step, which the other may not have reached."""
    errors: dict[Subject, RunError] = {}
    for side in sides:
        side.worker.resume()
        try:
            if side.subject is first.subject:
                errors[side.subject] = first
            else:
                side.on(parts[side.subject]).run(parts[side.subject].calls)
        except RunError as error:
            errors[side.subject] = error
        side.pause()
    return errors
