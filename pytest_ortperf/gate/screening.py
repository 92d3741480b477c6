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
from pytest_ortperf.gate.gather import more_work_of, needs_of_a_pair
from pytest_ortperf.judge import replay as replay_rule
from pytest_ortperf.measure.alone import Needs
from pytest_ortperf.measure.pairs import Pairs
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
    has_stalled: bool = False
    """When it was."""
    replay: Replay | None = field(default_factory=Replay)
    """None if what the shared processes showed doesn't count."""
    run: Run | None = None
    focus: Focus | None = field(default_factory=Focus)
    """None once it takes no further part."""
    medians_ns: list[float] = field(default_factory=list)

    def count_a_round(self, seconds: float) -> None:
        """Its scores have been added. This decides whether it takes part in the next."""
        plan, replay = self.plan, self.replay
        assert replay is not None
        replay.seconds += seconds
        share_s = plan.time_limit_s / (2 if plan.checks_against(Against.SAME_WORK) else 1)
        replay.pairs_in_its_time = share_s / (replay.seconds / replay.pairs)
        replay.pairs_left = replay.pairs_in_its_time - replay.pairs
        is_a_suspect = replay_rule.needs_own_processes(plan, replay, self.against)
        self.focus = None if is_a_suspect else replay_rule.next_pair(plan, replay, self.against)

    def give_up(self) -> None:
        self.replay = self.run = self.focus = None


def screen(machine: Machine, screenings: Sequence[Screening]) -> None:
    """It fills them in."""
    alike: dict[Hashable, list[Screening]] = defaultdict(list)
    for one in screenings:
        alike[one.old.kind_of_process, one.new.kind_of_process].append(one)
    for group in alike.values():
        if len(group) == 1:
            group[0].give_up()
        rounds = 0
        while waiting := [one for one in group if one.focus is not None]:
            try:
                _Round(machine, waiting[:: -1 if rounds % 2 else 1], rounds).run()
            except OrtperfError:  # each case meets it again by itself, and reports it
                for one in group:
                    one.give_up()
            rounds += 1


class _Round:
    def __init__(self, machine: Machine, screenings: Sequence[Screening], number: int) -> None:
        self._machine, self._screenings, self._number = machine, screenings, number
        self._old = SharedProcess([one.old.test for one in screenings], stays_open=True)
        self._new = SharedProcess([one.new.test for one in screenings], stays_open=True)
        self._start_s = 0.0
        """What its first test took to be ready, with the imports and the fixtures that all share."""

    def run(self) -> None:
        crashes = 0
        try:
            for done, one in enumerate(self._screenings):
                self._machine.progress(
                    f"screening test {done + 1} of {len(self._screenings)}, round {self._number + 1}"
                )
                try:
                    self._take_turns(one)
                except WorkerError:
                    one.give_up()
                    if any(shared.process and shared.process.closed for shared in (self._old, self._new)):
                        self._close()  # both start afresh, so that they have run the same tests
                        if (crashes := crashes + 1) == _MOST_CRASHES:
                            raise
        finally:
            self._close()
        if error := self._old.teardown_error or self._new.teardown_error:
            raise OrtperfError(error)

    def _close(self) -> None:
        with contextlib.closing(self._old), contextlib.closing(self._new):
            for shared in (self._old, self._new):
                shared.begin_to_close()

    def _take_turns(self, one: Screening) -> None:
        machine, replay = self._machine, one.replay
        assert replay is not None and one.focus is not None
        old, new = replace(one.old, shared=self._old), replace(one.new, shared=self._new)
        needs, began = needs_of_a_pair(one.plan, one.against, one.needs), machine.now()
        pairs = Pairs(machine, old, new, needs, {}, self._number, len(self._screenings))
        with pairs.open(one.focus) as pair:
            run = pair.new_side_alone(one.needs) if one.wants_a_run and not one.run else one.run
        pair.add_to(replay, is_shared=True)
        if not self._start_s:
            self._start_s = pairs.start_s
            began += pairs.start_s
        one.run, replay.old_placement = run, old.placement_seen
        replay.has_stalls = one.has_stalled or bool(run and run.has_stalls)
        replay.more_work = replay.more_work or more_work_of(old, new)
        one.count_a_round(machine.now() - began + self._start_s / len(self._screenings))
        one.medians_ns.append(statistics.median(pair.old.warm_times_ns()))
        if max(one.medians_ns) > min(one.medians_ns) * _DEPENDS_ON_THE_ORDER:
            one.give_up()
