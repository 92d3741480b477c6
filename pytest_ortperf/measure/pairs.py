"""One fresh process for each of two subjects, scored as a pair.

Each process has a bias of its own that more calls don't remove, so the pair is the unit of evidence.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from pytest_ortperf.config.providers import CPU
from pytest_ortperf.domain.errors import DeviceFull
from pytest_ortperf.environments.lab import Lab
from pytest_ortperf.measure import alone
from pytest_ortperf.measure.alone import Needs, Run
from pytest_ortperf.measure.scores import SPREAD, Sample, score
from pytest_ortperf.measure.sides import OutputFile, Side, Turn
from pytest_ortperf.measure.subjects import Subject, lease
from pytest_ortperf.measure.turns import BRISK, SETTLED, take_turns


class Pair:
    def __init__(
        self,
        lab: Lab,
        old: Sample,
        new: Sample,
        scores: dict[str, float],
        live: Sequence[Side],
        needs: Needs,
        run: Run | None = None,
    ) -> None:
        self.old, self.new, self.scores = old, new, scores
        self._lab, self._live, self._needs, self._run = lab, live, needs, run

    def new_side_alone(self) -> Run:
        if self._run is None:
            self._live[0].worker.close()
            self._live[1].resume()
            self._run = alone.finish_alone(self._lab, self._live[1], self._needs)
        return self._run


class Pairs:
    def __init__(
        self, lab: Lab, old: Subject, new: Subject, needs: Needs, outputs: Mapping[Subject, OutputFile]
    ) -> None:
        self._lab, self._old, self._new, self._needs, self._outputs = lab, old, new, needs, outputs
        self._opened = 0
        self._very_slow: dict[Subject, Side] = {}
        # Device memory is counted by the device, so it needs one side at a time.
        self.apart = new.gpu is not None and "memory" in needs.metrics

    @contextlib.contextmanager
    def open(self) -> Iterator[Pair]:
        # Whoever loads first gets other pages of memory, and with them a bias of a percent or two.
        step = 1 if self._opened % 2 == 0 else -1
        self._opened += 1
        order = [self._new, self._old][::step]
        with contextlib.ExitStack() as stack:
            if not self.apart:
                try:
                    pair = self._together(stack, order, step)
                except DeviceFull:
                    stack.close()
                    self.apart = True
            yield self._one_at_a_time(order, step) if self.apart else pair

    def _together(self, stack: contextlib.ExitStack, order: list[Subject], step: int) -> Pair:
        callers = self._needs.caller_count(self._new)
        cores = stack.enter_context(lease(self._lab, *order, callers=callers))
        sides = []
        for subject in order:
            sides.append(stack.enter_context(Side(self._lab, subject, cores)))
            self._start(sides[-1])
            sides[-1].pause()
        figures: list[dict[str, float]] = [{"load": side.load_ns} for side in sides]
        least_calls = self._needs.least_calls
        turns = take_turns(sides, BRISK if self._new.provider == CPU and not least_calls else SETTLED, least_calls)
        for side, own in zip(sides, figures, strict=True):
            if side.first_ns and (side not in self._very_slow.values() or "first_run" in self._needs.metrics):
                own["first_run"] = side.first_ns[0]
            if "memory" in self._needs.metrics:
                side.resume()
                own |= {"memory": peak} if (peak := side.ask("memory")["bytes"]) is not None else {}
                side.pause()
        for index in (0, 1, 1, 0) if "throughput" in self._needs.metrics else ():
            sides[index].resume()
            figures[index]["throughput"] = figures[index].get("throughput", 0) + alone.serve(sides[index], callers)[0]
            sides[index].pause()
        samples = [
            Sample(own_turns, own, side.subject.feed_count, side.threads == 1 and side.subject.provider == CPU)
            for own_turns, own, side in zip(turns, figures, sides, strict=True)
        ]
        return self._pair(samples, step, sides[::-step])

    def _start(self, side: Side) -> None:
        subject = side.subject
        memory = subject is self._new or "memory" in self._needs.metrics
        if subject in self._very_slow and "first_run" not in self._needs.metrics:
            # Its first call is as good as any, so it is kept for the turns.
            side.load(memory)
            side.call_ns, side.first_ns = self._very_slow[subject].call_ns, self._very_slow[subject].first_ns
        else:
            side.start(self._outputs.get(subject), memory)
        if side.is_very_slow:
            self._very_slow[subject] = side

    def _one_at_a_time(self, order: list[Subject], step: int) -> Pair:
        runs = [alone.run_alone(self._lab, subject, self._needs, self._outputs.get(subject)) for subject in order]
        memory = "device_memory_bytes" if all("device_memory_bytes" in run.figures for run in runs) else "memory_bytes"
        names = {
            "load": "load_ms",
            "first_run": "first_run_ms",
            "memory": memory,
            "throughput": "throughput_per_s",
        }
        samples = [
            Sample(
                [Turn(run.times_ns)],
                {name: run.figures[key] for name, key in names.items() if key in run.figures},
                run.feed_count,
            )
            for run in runs
        ]
        return self._pair(samples, step, [], runs[::-step][1])

    def _pair(self, samples: list[Sample], step: int, live: Sequence[Side], run: Run | None = None) -> Pair:
        scores = score(samples[0], samples[1], self._needs)
        scores = {name: value if name == SPREAD else -step * value for name, value in scores.items()}
        old, new = samples[::-step]
        return Pair(self._lab, old, new, scores, live, self._needs, run)
