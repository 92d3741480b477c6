"""Scripted time. Workers are real and really load and try their models; only their timings are made up."""

import itertools
import re
from pathlib import Path

from pytest_ortperf.environments import machine
from pytest_ortperf.environments.lab import Lab
from pytest_ortperf.system.workers import Launcher


class Script:
    def __init__(self, monkeypatch):
        self.seconds = 0.0
        self.calls = 0
        self.loads = []
        self.reference_cores = []
        self.busy = 1.0
        """Slows everything, the reference workloads too."""
        self.factor = lambda load, call: 1.0
        """Slows a model's call, given its worker's load request and the call's number in that worker."""
        self.replies = {}
        """Replaces the replies to other commands, given the load request."""
        self._monkeypatch = monkeypatch
        start = Launcher.start
        monkeypatch.setattr(Launcher, "start", lambda *given, **named: _Worker(self, start(*given, **named)))
        monkeypatch.setattr(Lab, "now", lambda lab: self.seconds)
        monkeypatch.setattr(Lab, "sleep", lambda lab, seconds: setattr(self, "seconds", self.seconds + seconds))
        # Slicing suspends real calls, and scripted ones take no time.
        monkeypatch.setattr("pytest_ortperf.measure.turns._SLICED_FROM_NS", float("inf"))

    def become(self, cpu, **facts):
        """From here on, this is another kind of machine."""
        facts = machine.machine_class() | {"cpu": cpu} | facts
        self._monkeypatch.setattr(machine, "machine_class", lambda gpu=None: facts)
        self._monkeypatch.setattr(machine, "platform_name", lambda: facts["platform"])


class _Worker:
    _load = None

    def __init__(self, script, real):
        self._script, self._real = script, real
        self._numbers = itertools.count()

    def __getattr__(self, name):
        return getattr(self._real, name)

    def send(self, command, **arguments):
        if command == "load":
            found = re.search(rb"cost=([\d.e-]+);", Path(arguments["model"]).read_bytes())
            self._load = arguments | {"cost": float(found[1]) if found else 1.0, "index": len(self._script.loads)}
            self._script.loads.append(self._load)
            self._script.seconds += 0.2
        self._real.send(command, **arguments)

    def _times(self, count):
        script = self._script
        base = self._load["cost"] * 1e6 * script.busy
        times = [int(base * script.factor(self._load, next(self._numbers))) for _ in range(count)]
        script.seconds += sum(times) / 1e9
        script.calls += count
        return times

    def ask(self, command, timeout_s, **arguments):
        script = self._script
        if command in script.replies:
            return script.replies[command](self._load)
        if command == "reference":
            script.reference_cores.append(arguments["cores"])
            return {"compute": 1e5 * script.busy, "memory": 2e5 * script.busy}
        if command == "run":
            times = self._times(arguments["discard"] + arguments["calls"])[arguments["discard"] :]
            return {"times_ns": times, "cpu_ns": sum(times), "ended_ns": sum(times)}
        if command == "serve":
            times = self._times(100)
            return {"per_s": arguments["callers"] * 1e9 * len(times) / sum(times), "times_ns": times}
        reply = self._real.ask(command, timeout_s, **arguments)
        return reply | {"times_ns": self._times(len(reply["times_ns"]))} if command == "first_calls" else reply
