"""Looking for a session option with which a slower model or runtime is as fast as the old one was.

One pair of processes picks out an option. It is reported only if fresh pairs agree, since the best of several noisy
trials always looks good.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pytest_ortperf.domain.causes import OptionsTried, Question, RestoringOption
from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.domain.evidence import Quantity
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.statistics import Interval, Score, moderated_interval
from pytest_ortperf.domain.units import rounded
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.measure.alone import Needs
from pytest_ortperf.measure.pairs import Pairs
from pytest_ortperf.targets.model.subject import ModelSubject

Option = tuple[str, str]
"""A name and a value, as --ort-option takes them."""

# For each level of optimisation, those below it that are worth a try.
_LOWER_LEVELS = {"all": ("extended", "basic"), "layout": ("extended", "basic"), "extended": ("basic",)}
# A pair is good to a percent or two, so it can't show that a smaller slowdown is gone.
_LEAST_RATIO = 1.04
# Of the time that the question has left. The rest is for the other models of a pipeline.
_SHARE_OF_THE_TIME = 1 / 3
# These are shares of the whole slowdown, in logarithms, as for undoing lines of code. The speed is back if an option
# seems to leave less than the first, and surely leaves less than the second. One pair need only come near.
_SEEMS_GONE = 0.25
_SURELY_GONE = 0.6
_PROMISING = 0.4
# Fresh pairs come two at a time, so that each side loads first equally often.
_PAIRS_IN_A_ROUND = 2
_MOST_ROUNDS = 3
# The chance of each end of an interval being wrong. That of a gain is 5% shared among about ten options and rounds.
_CHANCE = 0.025
_CHANCE_OF_A_FALSE_GAIN = 0.005
# As in the rule that gives verdicts.
_PRIOR_FREEDOM = 4
# One tensor of fewer floats than this fits in a page, and costs next to nothing to allocate in any way.
_FEW_ELEMENTS = 1024


class Traits(NamedTuple):
    """What today's file and profile show. Each option that they rule out saves a pair of processes."""

    is_rewritten: bool
    """Whether onnxruntime's optimisations have put nodes of their own into the graph."""
    has_weights: bool
    has_a_slower_operator: bool
    is_edited: bool
    """Whether an edit of some nodes accounts for the time."""
    node_count: int
    elements_made: int


def options_that_could_matter(new: ModelSubject, traits: Traits) -> Iterator[Option]:
    """The likeliest first."""

    def switched(name: str, default: str, values: Sequence[str] = ("true", "false")) -> Option:
        return name, next(value for value in values if value != new.options.get(name, default))

    if new.provider.builds_engines:  # each option would cost a build
        return
    level = new.options.get("opt_level", "all")
    if level != "all":
        yield "opt_level", "all"
    if traits.is_rewritten:
        for lower in _LOWER_LEVELS.get(level, ()):
            yield "opt_level", lower
    if traits.is_edited:  # only another kernel for those nodes could make up for it
        return
    if new.provider.is_accelerator:  # the rest are of the CPU's kernels, threads and memory
        return
    if traits.has_a_slower_operator:
        yield switched("flush_denormals", "false")
    if new.threads != 1:
        yield switched("spinning", "true")
    if traits.has_weights:
        yield switched("session.disable_prepacking", "0", ("1", "0"))
    if traits.node_count > 1 or traits.elements_made >= _FEW_ELEMENTS:
        yield switched("mem_arena", "true")
    if traits.node_count > 1:  # it plans the tensors between nodes
        yield switched("mem_pattern", "true")


def try_options(
    machine: Machine, old: ModelSubject, new: ModelSubject, options: Sequence[Option], question: Question
) -> OptionsTried | None:
    """It stops at the first that brings the speed back. None if there is nothing to try."""
    if question.ratio < _LEAST_RATIO or not options:
        return None
    began = machine.now()
    search = _Search(machine, old, new, question)
    in_vain = []
    found = None
    for option in options:
        if not search.has_time_for_another():
            break
        try:
            found = search.restoring(option)
        except (OrtperfError, OSError):  # the time is up, or the model doesn't run so
            continue
        if found:
            break
        in_vain.append("=".join(option))
    return OptionsTried(found, in_vain, len(options), machine.now() - began)


class _Search:
    def __init__(self, machine: Machine, old: ModelSubject, new: ModelSubject, question: Question) -> None:
        self._machine = machine
        self._question = question
        self._kept_s = question.time_left_s() * (1 - _SHARE_OF_THE_TIME)
        self._old = replace(old, time_left_s=self._time_left_s)
        self._new = replace(new, time_left_s=self._time_left_s)
        self._whole = math.log(question.ratio)
        self._pair_s = 0.0

    def _time_left_s(self) -> float:
        return self._question.time_left_s() - self._kept_s

    def has_time_for_another(self) -> bool:
        """A trial is of no use without the time to confirm it."""
        return self._time_left_s() > (1 + 2 * _PAIRS_IN_A_ROUND) * self._pair_s

    def restoring(self, option: Option) -> RestoringOption | None:
        name, value = option
        self._machine.progress(f"trying {name}={value}")
        trial = replace(self._new, options={**self._new.options, name: value})
        before_s = self._time_left_s()
        (first,) = self._scores(self._old, trial, 1)
        self._pair_s = before_s - self._time_left_s()
        if first.value > _PROMISING * self._whole:
            return None

        left = self._left_of_the_slowdown(trial)
        if left is None or not self._gains_on_today(trial):
            return None
        ratio, low, high = (rounded(math.exp(log)) for log in left)
        return RestoringOption(name, value, ratio, low, high)

    def _left_of_the_slowdown(self, trial: ModelSubject) -> Interval | None:
        """None unless that is surely little."""
        for found in self._rounds(self._old, trial, _CHANCE):
            if found.estimate <= _SEEMS_GONE * self._whole and found.high <= _SURELY_GONE * self._whole:
                return found
            if found.estimate > _PROMISING * self._whole:
                break
        return None

    def _gains_on_today(self, trial: ModelSubject) -> bool:
        """If the slowdown doesn't show in these pairs at all, any option would seem to end it."""
        for found in self._rounds(self._new, trial, _CHANCE_OF_A_FALSE_GAIN):
            if -found.estimate < (1 - _SURELY_GONE) * self._whole:
                break
            if found.high < 0:
                return True
        return False

    def _rounds(self, reference: ModelSubject, trial: ModelSubject, chance: float) -> Iterator[Interval]:
        """After each round of fresh pairs, what all of them show."""
        scores: list[Score] = []
        for _ in range(_MOST_ROUNDS):
            scores += self._scores(reference, trial, _PAIRS_IN_A_ROUND)
            yield moderated_interval(scores, chance, _PRIOR_FREEDOM)

    def _scores(self, reference: ModelSubject, trial: ModelSubject, pairs: int) -> list[Score]:
        if self._time_left_s() <= 0:
            raise TimeoutError
        replay = Pairs(self._machine, reference, trial, Needs()).replay_times(pairs)
        return replay.scores[Quantity(Metric.MEDIAN)]
