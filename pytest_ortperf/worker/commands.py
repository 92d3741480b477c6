"""What a worker can be asked to do. Each method is one request."""

from __future__ import annotations

import os
import threading
import time
from typing import Any, Callable

import numpy as np
import onnxruntime as ort

from . import graphs, host, identity, reference, sessions, values

_HEARTBEAT_NS = 200_000_000
_clock = time.perf_counter_ns


class Commands:
    def __init__(self, heartbeat: Callable[[], None]) -> None:
        self._heartbeat = heartbeat
        self._calls: list[sessions.Call] = []
        self._idle_memory: int | None = None

    def ready(self) -> dict[str, Any]:
        """Answered once the imports are done, so that they don't count against a load's time limit."""
        return {}

    def describe(self) -> dict[str, Any]:
        return identity.describe()

    def probe(self, spec: dict[str, Any]) -> dict[str, Any]:
        ones = np.ones((8, 8), np.float32)
        sessions.create(spec, graphs.matmul_chain(8, 8)).run(None, {"x": ones, "w": ones})
        return {}

    def signature(self, spec: dict[str, Any], model: str) -> dict[str, Any]:
        inputs = sessions.create(spec, model).get_inputs()
        return {"inputs": [[item.name, item.type, item.shape] for item in inputs]}

    def load(
        self, spec: dict[str, Any], model: str, feeds: str, cores: list[int], seed: int, memory: bool
    ) -> dict[str, Any]:
        host.confine(cores)
        # Forked workers would all inherit one heap layout, and with it one bias.
        self._padding = [np.empty(16 * byte + 1024, np.uint8) for byte in os.urandom(16)]
        ort.set_seed(seed % 2**31)
        prepared = [sessions.prepare(feed) for feed in values.load(feeds)]
        self._earlier_threads = set(host.thread_ids())
        if memory:
            self._idle_memory = host.peak_memory(reset=True)
        start = _clock()
        self._session = sessions.create(spec, model)
        load_ns = _clock() - start
        self._calls = [sessions.Call(self._session, feed, spec) for feed in prepared]
        return {"load_ns": load_ns}

    def pin(self, cores: list[int], each: bool) -> dict[str, Any]:
        count = host.pin_new_threads(self._earlier_threads, cores, each)
        return {"threads": count if self._earlier_threads else None}

    def first_calls(self, outputs: str | None = None, most_bytes: int | None = None) -> dict[str, Any]:
        """Try every feed once. With `outputs`, check the results, and save them there unless too large."""
        times, results, not_finite, size = [], [], set(), 0
        for call in self._calls:
            start = _clock()
            result = call.run()
            times.append(_clock() - start)
            if outputs:
                named = call.named(result)
                not_finite |= {name for name, value in named.items() if not values.is_finite(value)}
                size += sum(getattr(value, "nbytes", 0) for value in named.values())
                results += [named] if most_bytes is None or size <= most_bytes else []
            self._heartbeat()
        if outputs and len(results) == len(times):
            values.save(outputs, results)
        return {"times_ns": times, "not_finite": sorted(not_finite)}

    def run(self, calls: int, offset: int = 0, discard: int = 0, stop_ns: int | None = None) -> dict[str, Any]:
        """Time `calls` calls from the feed at `offset` on, after `discard` untimed ones."""
        runs = [call.run for call in self._calls]
        times = []
        beat = _clock()
        sleeps = host.sleeps()
        began, cpu_began = _clock(), time.process_time_ns()
        for index in range(offset - discard, offset + calls):
            if index == offset and discard:
                sleeps = host.sleeps()
                began, cpu_began = _clock(), time.process_time_ns()
            run = runs[index % len(runs)]
            start = _clock()
            run()
            end = _clock()
            times.append(end - start)
            if end - beat > _HEARTBEAT_NS:
                self._heartbeat()
                beat = end
            if stop_ns and index >= offset and end - began > stop_ns:
                break
        cpu_ns = time.process_time_ns() - cpu_began
        never_slept = sleeps is not None and sleeps == host.sleeps()
        return {
            "times_ns": times[discard:],
            "cpu_ns": cpu_ns,
            "lost_ns": max(0, end - began - cpu_ns) if never_slept else 0,
            "began_ns": began,
            "ended_ns": end,
        }

    def serve(self, callers: int, duration_ns: int, cores: list[int]) -> dict[str, Any]:
        """Call from several threads at once, as a server does."""
        times: list[list[int]] = [[] for _ in range(callers)]
        rates = [0.0] * callers
        errors: list[Exception] = []
        ready = threading.Barrier(callers)

        def caller(index: int) -> None:
            host.confine(cores)
            ready.wait()
            began = end = _clock()
            try:
                # Whole cycles of feeds, so that both sides do the same work.
                while end - began < duration_ns:
                    for call in self._calls:
                        start = _clock()
                        call.run()
                        end = _clock()
                        times[index].append(end - start)
                rates[index] = len(times[index]) / (end - began) * 1e9
            except Exception as error:
                errors.append(error)

        threads = [threading.Thread(target=caller, args=(index,)) for index in range(callers)]
        for thread in threads:
            thread.start()
        done = 0
        for thread in threads:
            while thread.is_alive():
                thread.join(_HEARTBEAT_NS / 1e9)
                if sum(map(len, times)) > done:
                    done = sum(map(len, times))
                    self._heartbeat()
        if errors:
            raise errors[0]
        return {"per_s": sum(rates), "times_ns": [value for own in times for value in own]}

    def memory(self) -> dict[str, Any]:
        peak = host.peak_memory()
        return {"bytes": None if peak is None or self._idle_memory is None else peak - self._idle_memory}

    def end_profile(self) -> dict[str, Any]:
        return {"path": self._session.end_profiling()}

    def reference(self, cores: list[int], window_ns: int, working_bytes: int) -> dict[str, Any]:
        return reference.measure(cores, window_ns, working_bytes)
