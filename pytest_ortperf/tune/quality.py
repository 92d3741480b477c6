"""Whether a model file or a configuration is still right, beside the reference with its default settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pytest_ortperf.domain.checks import OutputDifferences
from pytest_ortperf.domain.errors import OrtperfError, UsageError, WorkerError
from pytest_ortperf.domain.metrics import OF_OUTPUTS, Metric, TrackLimit, show_figures
from pytest_ortperf.domain.units import format_fraction, rounded
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.measure.outputs import Outputs, largest_difference, read_outputs
from pytest_ortperf.measure.sides import OutputFile, Side, try_once
from pytest_ortperf.measure.subjects import Subject, lease
from pytest_ortperf.system.workers import Refusal
from pytest_ortperf.worker.messages import RunScore

DEFAULT_LIMIT = 0.01
# A score of 0.99 beside one of 1 has fallen by 0.010000000000000009.
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Scorer:
    """The user's own measure, and the share by which it may fall."""

    name: str
    """As it was typed."""
    file: Path
    function: str
    working_folder: Path
    limit: float


@dataclass(frozen=True)
class Limits:
    on_outputs: Mapping[Metric, float] = field(default_factory=lambda: {Metric.OUTPUTS: DEFAULT_LIMIT})
    scorer: Scorer | None = None


@dataclass(frozen=True)
class Quality:
    differences: OutputDifferences = field(default_factory=dict)
    """From the reference's outputs. Empty if those can't be compared."""
    score: float | None = None
    fault: str | None = None
    """The limit that it breaks, as a sentence."""


@dataclass(frozen=True)
class Entrant:
    """A model file, or a test's code, with default settings."""

    timed: Subject
    judged: Subject
    """The same, on the feeds that its quality is judged by. It is `timed` itself where those are the timed ones."""
    quality: Quality


class ScoreFailed(OrtperfError):
    pass


def outputs_of(machine: Machine, subject: Subject) -> Outputs:
    """Empty for code whose result can't be saved."""
    file = fresh_output_file(machine)
    try_once(machine, subject, file)
    return saved_outputs(file)


def fresh_output_file(machine: Machine) -> OutputFile:
    path = machine.scratch / "outputs"
    path.unlink(missing_ok=True)
    return OutputFile(path)


def saved_outputs(file: OutputFile) -> Outputs:
    return read_outputs(file.path) if file.path.exists() else []


class QualityCheck:
    """Holds subjects against the reference.

    The reference runs twice, with other random numbers. Outputs that then break a limit by themselves are random, and
    aren't compared. A score that does so is refused.

    Attributes:
        limits: what a subject must keep.
        reference: the reference's own quality.
        compares_outputs: false for outputs that are random, or can't be saved.
        _expected: the reference's outputs.
    """

    def __init__(self, machine: Machine, reference: Subject, limits: Limits) -> None:
        self._machine = machine
        self._states = reference.states
        self.limits = limits
        self._expected = outputs_of(machine, reference)

        self.compares_outputs = bool(self._expected)
        if self.compares_outputs and limits.on_outputs:
            again = self._differences(outputs_of(machine, reference.reseeded()))
            self.compares_outputs = self._fault_of_outputs(again) is None
        score = self._steady_score(reference, limits.scorer) if limits.scorer else None
        self.reference = Quality(self._differences(self._expected), score)

    def _steady_score(self, reference: Subject, scorer: Scorer) -> float:
        try:
            first = self._score(reference, scorer)
            second = self._score(reference, scorer)
        except ScoreFailed as error:
            raise UsageError(f"{error}\nIt gets an InferenceSession, and returns a number. Correct it.") from None
        if first == 0:
            raise UsageError(
                f"{scorer.name} gave the reference 0, and no loss can be a share of that. Check its data, or add 1."
            )
        if _fall(max(first, second), min(first, second)) > scorer.limit + _ROUNDING:
            both = " and then ".join(show_figures(first, second))
            raise UsageError(
                f"{scorer.name} gave one model {both}, so it can't show a loss of {format_fraction(scorer.limit)}. "
                "Seed its random numbers."
            )
        return first

    @property
    def blank_outputs(self) -> list[str]:
        """Those of the reference that are empty or NaN in every feed. Any file may be like it in that."""
        names = [name for name in self._expected[0] if name not in self._states] if self._expected else []
        return [name for name in names if all(_is_blank(feed[name]) for feed in self._expected)]

    def judge(self, subject: Subject, outputs: Outputs | None = None) -> Quality:
        """`outputs` are its own, if they are at hand. Raises OrtperfError if it doesn't run."""
        if outputs is None:
            outputs = outputs_of(self._machine, subject)
        differences = self._differences(outputs)
        fault = self._fault_of_outputs(differences)
        scorer = self.limits.scorer
        if scorer is None:
            return Quality(differences, fault=fault)
        score = self._score(subject, scorer)
        return Quality(differences, score, self._fault_of_a_score(score, scorer) or fault)

    def _differences(self, outputs: Outputs) -> OutputDifferences:
        if not self.compares_outputs:
            return {}
        actual = outputs or [{} for _ in self._expected]
        return {metric: largest_difference(self._expected, actual, metric, self._states) for metric in OF_OUTPUTS}

    def _fault_of_outputs(self, differences: OutputDifferences) -> str | None:
        for metric, limit in self.limits.on_outputs.items():
            if metric in differences and differences[metric].amount > limit:
                return differences[metric].describe(metric, "the reference's", limit)
        return None

    def _fault_of_a_score(self, score: float, scorer: Scorer) -> str | None:
        assert self.reference.score is not None
        fall = _fall(self.reference.score, score)
        if fall <= scorer.limit + _ROUNDING:
            return None
        old, new = show_figures(self.reference.score, score)
        by = f", by {format_fraction(rounded(fall), digits=3)}" if self.reference.score else ""
        return f"The score falls from {old} to {new}{by} (limit {format_fraction(scorer.limit)})."

    def _score(self, subject: Subject, scorer: Scorer) -> float:
        """In a fresh process, so that nothing that the function keeps is left from another model."""
        machine = self._machine
        request = RunScore(str(scorer.file), scorer.function, str(scorer.working_folder))
        with lease(machine.leases, subject) as cores, Side(machine.launcher, subject, cores) as side:
            # Not `side.load`, which would keep the function, and all that it starts, to one core.
            side.await_imports()
            subject.load(side.worker, cores, memory=False)
            try:
                return side.worker.ask(request, subject.timeout_s, scorer.name).value
            except Refusal as refusal:
                raise ScoreFailed(f"{scorer.name} {refusal}") from None
            except WorkerError as error:
                raise ScoreFailed(f"{scorer.name} didn't end. {error}") from None


def _is_blank(value: object) -> bool:
    if not isinstance(value, np.ndarray):
        return value == []
    return value.size == 0 or (value.dtype.kind == "f" and not np.isfinite(value).any())


def _fall(old: float, new: float) -> float:
    return TrackLimit(0, less_is_worse=True).worsening(old, new)
