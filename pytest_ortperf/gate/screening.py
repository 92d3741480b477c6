"""Screening the tests of a suite in shared pairs of processes. Most pass there. None can fail there.

Each round starts one process of each version, and takes the tests that are still open through it. A test may leave
something behind that slows a later one, or that hides its slowdown. So every other round goes in the reverse order,
and a test passes only on rounds of both orders. One whose time depends on the order gets processes of its own.
"""

import contextlib
import statistics
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from pytest_ortperf.domain.checks import Against
from pytest_ortperf.domain.errors import OrtperfError, WorkerError
from pytest_ortperf.domain.evidence import Focus, Replay, Run
from pytest_ortperf.domain.verdicts import Plan
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.gate.gather import needs_of_a_pair
from pytest_ortperf.judge.replay import needs_own_processes, next_pair
from pytest_ortperf.measure.alone import Needs
from pytest_ortperf.measure.pairs import Pair, Pairs
from pytest_ortperf.targets.code.subject import CodeSubject, SharedProcess

# A shared machine drifts up to twofold by itself.
_DEPENDS_ON_THE_ORDER = 2.5
# After so many tests have ended their processes, the rest are likely to do the same, as over a fixed port.
_MOST_CRASHES = 2


@dataclass(eq=False)
class Screening:
    """One comparison of one case."""

    plan: Plan
    against: Against
    old: CodeSubject
    new: CodeSubject
    needs: Needs
    wants_a_run: bool
    """Today's side hasn't yet been timed alone."""
    replay: Replay | None = field(default_factory=Replay)
    """None if what the shared processes showed doesn't count."""
    run: Run | None = None
    focus: Focus | None = field(default_factory=Focus)
    """None once it takes no further part."""
    medians_ns: list[float] = field(default_factory=list)
    """The old side's median call in each round."""

    def count_a_round(self, seconds: float) -> None:
        """Its scores have been added. This decides whether it takes part in the next."""
        plan = self.plan
        replay = self.replay
        assert replay is not None
        for quantity, scores in replay.scores.items():
            replay.shared_scores.setdefault(quantity, []).extend(scores)
        replay.scores.clear()
        replay.seconds += seconds
        share_s = plan.time_limit_s / (2 if plan.checks_against(Against.SAME_WORK) else 1)
        replay.pairs_in_its_time = share_s / (replay.seconds / replay.pairs)
        replay.pairs_left = replay.pairs_in_its_time - replay.pairs
        is_a_suspect = needs_own_processes(plan, replay, self.against)
        self.focus = None if is_a_suspect else next_pair(plan, replay, self.against)

    def give_up(self) -> None:
        self.replay = self.run = self.focus = None


def screen(machine: Machine, screenings: Sequence[Screening]) -> None:
    """Run rounds until no screening needs another. Each is left with its replay, or with None if that doesn't count."""
    groups: dict[Hashable, list[Screening]] = defaultdict(list)
    for screening in screenings:
        groups[screening.old.kind_of_process, screening.new.kind_of_process].append(screening)
    for group in groups.values():
        if len(group) == 1:  # there is nothing to share, and pairs of its own can also fail it
            group[0].give_up()
        number = 0
        while waiting := [screening for screening in group if screening.focus is not None]:
            if number % 2:
                waiting.reverse()
            try:
                _Round(machine, waiting, number).run()
            except OrtperfError:  # each case meets it again by itself, and reports it
                for screening in group:
                    screening.give_up()
            number += 1


class _Round:
    """One process of each version. Each test takes its turns in those two, and then the next one does."""

    def __init__(self, machine: Machine, screenings: Sequence[Screening], number: int) -> None:
        self._machine = machine
        self._screenings = screenings
        self._number = number
        self._old = SharedProcess([screening.old.test for screening in screenings], stays_open=True)
        self._new = SharedProcess([screening.new.test for screening in screenings], stays_open=True)
        # What the first test took to be ready, with the imports and the fixtures that all share.
        self._start_s = 0.0

    def run(self) -> None:
        crashes = 0
        try:
            for place, screening in enumerate(self._screenings, start=1):
                self._machine.progress(f"screening test {place} of {len(self._screenings)}, round {self._number + 1}")
                try:
                    self._take_turns(screening)
                except WorkerError:
                    screening.give_up()
                    if any(shared.process and shared.process.closed for shared in (self._old, self._new)):
                        self._close()  # both start afresh, so that they have run the same tests
                        crashes += 1
                        if crashes == _MOST_CRASHES:
                            raise
        finally:
            self._close()
        error = self._old.teardown_error or self._new.teardown_error
        if error:
            raise OrtperfError(error)

    def _close(self) -> None:
        with contextlib.closing(self._old), contextlib.closing(self._new):
            for shared in (self._old, self._new):
                shared.begin_to_close()

    def _take_turns(self, screening: Screening) -> None:
        replay = screening.replay
        assert replay is not None and screening.focus is not None
        needs = needs_of_a_pair(screening.plan, screening.against, screening.needs)
        # Here the memory is only for a note, which the first round gives.
        needs = replace(needs, process_figures=self._number == 0)
        alone_needs = None
        if screening.wants_a_run and not screening.run and not screening.new.gpu:
            alone_needs = replace(screening.needs, process_figures=False, is_brief=True)
        pairs = Pairs(
            self._machine,
            replace(screening.old, shared=self._old),
            replace(screening.new, shared=self._new),
            needs,
            alone_needs=alone_needs,
            opened=self._number,
            start_shared_by=len(self._screenings),
        )

        def after_its_one_pair(pair: Pair) -> None:
            screening.medians_ns.append(statistics.median(pair.old.warm_times_ns()))

        began = self._machine.now()
        pairs.replay(replay, screening.focus, after_its_one_pair)
        seconds = self._machine.now() - began
        if not self._start_s:
            self._start_s = pairs.start_s
            seconds -= pairs.start_s
        screening.run = screening.run or pairs.run_alone
        screening.count_a_round(seconds + self._start_s / len(self._screenings))
        if max(screening.medians_ns) > min(screening.medians_ns) * _DEPENDS_ON_THE_ORDER:
            screening.give_up()
