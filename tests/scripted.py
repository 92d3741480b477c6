"""Scripted time. Workers are real and really load and try their models; only their timings are made up."""

import itertools
import os
import re
import signal
from dataclasses import replace
from pathlib import Path

import msgspec

from pytest_ortperf.environments import builds
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.system.workers import Launcher
from pytest_ortperf.worker import messages, values

# These differ from test to test, and mean nothing to a worker.
_PER_TEST = ("HOME", "USERPROFILE", "CI", "GIT", "ORTPERF_", "PYTEST_")


class Script:
    def __init__(self, monkeypatch, launcher):
        """`launcher` lasts for all the tests, so that onnxruntime isn't imported again for every pytest run."""
        self.seconds = 0.0
        self.calls = 0
        self.loads = []
        self.reference_cores = []
        self.pauses_ns = []
        """Of each timed turn. Warm-up makes no pauses."""
        self.busy = 1.0
        """Slows everything, the reference workloads too."""
        self.factor = lambda load, call: 1.0
        """Slows a model's call, given its worker's load request and the call's number in that worker."""
        self.taken = lambda load: 0.0
        """The share of a worker's time that other processes take. It lengthens its calls, and the system reports it."""
        self.load_ms = lambda load: 5.0
        self.kills = lambda load: False
        """Whether a worker is killed as it loads its model, as for want of memory."""
        self.replies = {}
        """Replaces the replies to a type of request, given the load request."""
        self._monkeypatch = monkeypatch
        real_start = Launcher.start

        def start(_, python, environment, forkable=True):
            shared = {name: value for name, value in environment.items() if not name.startswith(_PER_TEST)}
            return _Worker(self, real_start(launcher, python, shared, forkable), environment)

        monkeypatch.setattr(Launcher, "start", start)
        monkeypatch.setattr(Launcher, "warm", lambda *arguments: None)
        monkeypatch.setattr(Machine, "now", lambda machine: self.seconds)
        monkeypatch.setattr(Machine, "sleep", lambda machine, seconds: setattr(self, "seconds", self.seconds + seconds))
        # Slicing suspends real calls, and scripted ones take no time.
        monkeypatch.setattr("pytest_ortperf.measure.turns._SLICED_FROM_NS", float("inf"))

    def references_take(self, times):
        """`times` gives the compute and the memory workload's nanoseconds, each time that they are asked for."""
        self.replies[messages.TimeReferences] = lambda load: messages.ReferenceResults(*times())

    def become(self, cpu, **facts):
        """From here on, this is another kind of machine."""
        facts = msgspec.structs.replace(builds.machine_class(), cpu=cpu, **facts)
        self._monkeypatch.setattr(builds, "machine_class", lambda gpu=None: facts)
        self._monkeypatch.setattr(builds, "platform_name", lambda: facts.platform)


class _Worker:
    _load = None

    def __init__(self, script, real, environment):
        self._script, self._real, self._environment = script, real, environment
        self._numbers = itertools.count()

    def __getattr__(self, name):
        return getattr(self._real, name)

    def __setattr__(self, name, value):
        setattr(self._real, name, value) if name == "last_request" else super().__setattr__(name, value)

    def _note_load(self, request):
        found = re.search(rb"cost=([\d.e-]+);", Path(request.model).read_bytes())
        self._load = vars(request) | {
            "cost": float(found[1]) if found else 1.0,
            "index": len(self._script.loads),
            "env": self._environment,
            "inputs": values.load(request.feeds),
            "part": None,
        }
        self._script.loads.append(self._load)
        self._script.seconds += 0.2

    def _times(self, count, first_feed=0):
        script = self._script
        base = self._load["cost"] * 1e6 * script.busy
        times = []
        for feed in range(first_feed, first_feed + count):
            self._load["feed"] = feed % len(self._load["inputs"])
            times.append(int(base * script.factor(self._load, next(self._numbers))))
        script.seconds += sum(times) / 1e9
        script.calls += count
        return times

    def _turn(self, own_times, taken):
        """Several threads also wait for each other, which the system doesn't count as a wait for a core."""
        threads = len(self._load["cores"])
        times = [int(time / (1 - taken) ** min(threads, 1.5)) for time in own_times]
        waits = [int(time * taken) for time in times] if taken else []
        self._script.seconds += (sum(times) - sum(own_times)) / 1e9
        cpu_ns = threads * (sum(times) - sum(waits)) if taken else sum(times)
        return messages.Turn(times, cpu_ns, ended_ns=sum(times), waits_ns=waits)

    def ask(self, request, *limits):
        script = self._script
        if isinstance(request, messages.Load):
            self._note_load(request)
            if script.kills(self._load):
                os.kill(self._real.pid, signal.SIGKILL)
        if isinstance(request, messages.Switch):
            self._load["part"] = {"inputs": values.load(request.feeds), "feedback": request.feedback}
        if isinstance(request, messages.SwitchBack):
            self._load["part"] = None
        if type(request) in script.replies:
            return script.replies[type(request)](self._load)
        match request:
            case messages.Load():
                self._real.ask(request, *limits)
                return messages.Loaded(int(script.load_ms(self._load) * 1e6))
            case messages.TimeReferences():
                script.reference_cores.append(request.cores)
                return messages.ReferenceResults(1e5 * script.busy, 2e5 * script.busy)
            case messages.ProbeCores():
                return messages.Taken(script.taken(script.loads[-1]))
            case messages.TimeCalls():
                times = self._times(request.discard + request.calls, request.offset - request.discard)
                del times[: request.discard]
                script.seconds += request.calls * request.idle_ns / 1e9
                script.pauses_ns += [request.idle_ns] * bool(request.idle_ns)
                return self._turn(times, script.taken(self._load))
            case messages.Serve():
                times = self._times(max(100, request.least_calls))
                return messages.Served(
                    request.callers * 1e9 * len(times) / sum(times), times, None, sum(times) // request.callers
                )
            case messages.FirstCalls():
                reply = self._real.ask(request, *limits)
                return replace(reply, times_ns=self._times(len(reply.times_ns)))
        return self._real.ask(request, *limits)
