"""What a model's worker can be asked to do. messages.py describes the requests, and `Commands` answers them.

After it come the calls whose outputs are fed back, and the description of this interpreter's onnxruntime.
"""

from __future__ import annotations

import contextlib
import gc
import hashlib
import importlib
import importlib.metadata
import os
import platform
import re
from abc import ABC, abstractmethod
from typing import Any, Callable

import numpy as np
import onnxruntime as ort

from . import clocks, cuda_driver, host, messages, reference, sessions, traffic, tuning, values
from .clocks import now_ns
from .messages import Feedback, PluginFacts, RuntimeFacts, SessionSpec


class Commands:
    """One worker's model. Each public method answers one request.

    A worker that is timed gets them in this order:

    1. `load` builds the session, and makes each feed ready to run.
    2. `pin` keeps the session's threads to their cores, and `first_calls` tries each feed.
    3. `time_calls`, `serve` and `arrive` make the calls that count, for as many turns as the gate wants.
    4. `read_memory` and `end_profile` tell the rest.

    State:
        _calls: the feeds in use, each ready to run.
        _usual_calls: those that it was loaded with. They differ from `_calls` after a `switch`.
        _earlier_threads: the threads from before the session, which `pin` leaves alone.
        _idle_memory: the peak before the session was built. None unless memory is measured.
        _peak_before_a_switch: the peak that the usual feeds had reached.
    """

    def __init__(self, heartbeat: Callable[[], None]) -> None:
        self._heartbeat = heartbeat
        self._calls: list[sessions.Call] = []
        self._threads = traffic.Threads()
        self._idle_memory: int | None = None
        self._peak_before_a_switch: int | None = None

    def handle(self, request: object) -> object:
        return _METHODS[type(request)](self, request)

    def probe(self, request: messages.Probe) -> messages.Done:
        ones = np.ones((8, 8), np.float32)
        sessions.create(request.spec, reference.matmul_chain(8, 8)).run(None, {"x": ones, "w": ones})
        return messages.Done()

    def read_signature(self, request: messages.ReadSignature) -> messages.Signature:
        inputs = sessions.create(request.spec, request.model).get_inputs()
        return messages.Signature([(item.name, item.type, item.shape) for item in inputs])

    def load(self, request: messages.Load) -> messages.Loaded:
        host.confine(request.cores)
        # Forked workers would all inherit one heap layout, and with it one bias.
        self._padding = [np.empty(16 * byte + 1024, np.uint8) for byte in os.urandom(16)]
        ort.set_seed(request.seed % 2**31)
        feeds = _read_feeds(request.feeds)
        sessions.start_provider(request.spec)
        self._earlier_threads = set(host.thread_ids())
        if request.memory:
            self._idle_memory = host.peak_memory(reset=True)

        start = now_ns()
        self._session = sessions.create(request.spec, request.model)
        load_ns = now_ns() - start

        self._spec = request.spec
        self._usual_calls = calls_for(self._session, feeds, request.spec, request.feedback)
        self._calls = self._usual_calls
        return messages.Loaded(load_ns)

    def unload(self, request: messages.Unload) -> messages.Done:
        self._calls = []
        self._usual_calls = []
        self._session = None
        gc.collect()
        return messages.Done()

    def switch(self, request: messages.Switch) -> messages.Done:
        # The memory that is gated is that of the usual feeds, whatever else was run.
        self._peak_before_a_switch = self._peak_before_a_switch or host.peak_memory()
        self._calls = calls_for(self._session, _read_feeds(request.feeds), self._spec, request.feedback)
        return messages.Done()

    def switch_back(self, request: messages.SwitchBack) -> messages.Done:
        self._calls = self._usual_calls
        return messages.Done()

    def pin(self, request: messages.Pin) -> messages.Pinned:
        count = host.pin_new_threads(self._earlier_threads, request.cores, request.each)
        can_list_threads = bool(self._earlier_threads)
        return messages.Pinned(count if can_list_threads else None, os.getpid())

    def first_calls(self, request: messages.FirstCalls) -> messages.FirstResults:
        times = []
        waits_ns = []
        kept_outputs = []
        not_finite = set()
        output_bytes = 0
        for call in self._calls:
            with host.CallWaits() as waits:
                start = now_ns()
                result = call.run()
                times.append(now_ns() - start)
                waits.after(times[-1])
            waits_ns += waits.waits_ns

            if request.outputs:
                outputs = call.named(result)
                not_finite |= {name for name, value in outputs.items() if not values.is_finite(value)}
                output_bytes += sum(getattr(value, "nbytes", 0) for value in outputs.values())
                if request.most_bytes is None or output_bytes <= request.most_bytes:
                    kept_outputs.append(outputs)
            self._heartbeat()

        if request.outputs and len(kept_outputs) == len(times):
            values.save(request.outputs, kept_outputs)
        return messages.FirstResults(times, sorted(not_finite), waits_ns=waits_ns)

    def time_calls(self, request: messages.TimeCalls) -> messages.Turn:
        offset = request.offset
        stop_ns = request.stop_ns
        idle_s = request.idle_ns / 1e9
        runs = [call.run for call in self._calls]
        for index in range(offset - request.discard, offset):
            run = runs[index % len(runs)]
            run()

        times = []
        with host.CallWaits() as waits:
            began = now_ns()
            cpu_began = clocks.process_ns()
            heartbeat = traffic.Heartbeat(self._heartbeat)
            for index in range(offset, offset + request.calls):
                run = runs[index % len(runs)]
                if idle_s:
                    clocks.sleep(idle_s)
                start = now_ns()
                run()
                end = now_ns()
                times.append(end - start)
                waits.after(end - start)
                heartbeat()
                if stop_ns and end - began > stop_ns:
                    break
            cpu_ns = clocks.process_ns() - cpu_began
        return messages.Turn(times, cpu_ns, began, end, waits_ns=waits.waits_ns)

    def serve(self, request: messages.Serve) -> messages.Served:
        return traffic.serve_callers([call.run_beside_others for call in self._calls], request, self._heartbeat)

    def arrive(self, request: messages.Arrive) -> messages.Arrived:
        return self._threads.serve([call.run_beside_others for call in self._calls], request, self._heartbeat)

    def read_memory(self, request: messages.ReadMemory) -> messages.PeakMemory:
        peak = self._peak_before_a_switch or host.peak_memory()
        if peak is None or self._idle_memory is None:
            return messages.PeakMemory(None)
        return messages.PeakMemory(peak - self._idle_memory)

    def run_score(self, request: messages.RunScore) -> messages.Scored:
        return tuning.score(self._session, request)

    def find_losses(self, request: messages.FindLosses) -> messages.LayerLosses:
        return tuning.find_losses(request, self._heartbeat)

    def end_profile(self, request: messages.EndProfile) -> messages.ProfileFile:
        return messages.ProfileFile(self._session.end_profiling())


_METHODS: dict[type, Callable[[Commands, Any], object]] = {
    messages.Ready: lambda commands, request: messages.Done(),
    messages.Describe: lambda commands, request: describe(),
    messages.ListCudaDevices: lambda commands, request: cuda_driver.visible_devices(),
    messages.Unload: Commands.unload,
    messages.Probe: Commands.probe,
    messages.ReadSignature: Commands.read_signature,
    messages.Load: Commands.load,
    messages.Switch: Commands.switch,
    messages.SwitchBack: Commands.switch_back,
    messages.Pin: Commands.pin,
    messages.FirstCalls: Commands.first_calls,
    messages.TimeCalls: Commands.time_calls,
    messages.Serve: Commands.serve,
    messages.Arrive: Commands.arrive,
    messages.ReadMemory: Commands.read_memory,
    messages.EndProfile: Commands.end_profile,
    messages.RunScore: Commands.run_score,
    messages.Prepare: lambda commands, request: tuning.prepare(request),
    messages.Convert: lambda commands, request: tuning.convert(request),
    messages.FindLosses: Commands.find_losses,
    messages.TimeReferences: lambda commands, request: reference.measure(request),
    messages.ProbeCores: lambda commands, request: reference.probe(request),
}


def _read_feeds(path: str) -> list[dict[str, Any]]:
    return [sessions.prepare(feed) for feed in values.load(path)]


def calls_for(session: Any, feeds: list[dict[str, Any]], spec: SessionSpec, feedback: Feedback | None) -> list[Any]:
    """The calls to take in turn. Each has the `run`, `run_beside_others` and `named` of a `sessions.Call`."""
    if not feedback:
        return [sessions.Call(session, feed, spec) for feed in feeds]
    if feedback["start"] == "stream":
        states: dict[object, Any] = {}
        return [Chunk(session, feed, spec, feedback, states) for feed in feeds]
    return [Steps(session, feeds, spec, feedback)]


# Calls whose outputs become the next call's inputs, as a stream's state and a decoder's cache do.


class _FedBack(ABC):
    def __init__(self, session: Any, spec: SessionSpec) -> None:
        self._run = sessions.runner(session, spec)
        beside_others = sessions.runner(session, spec, is_alone=False)
        self.run_beside_others = sessions.safe_for_threads(lambda: self._call(beside_others), spec)
        self._names = [output.name for output in session.get_outputs()]

    def run(self) -> Any:
        return self._call(self._run)

    @abstractmethod
    def _call(self, run: sessions.RunAFeed) -> Any:
        """Run the next feed, and keep what the one after it needs."""

    def _places(self, links: dict[str, str]) -> list[tuple[str, int]]:
        """Each input, with the place of its output among a call's results."""
        return [(name, self._names.index(output)) for name, output in links.items()]

    def named(self, result: Any) -> dict[str, Any]:
        return {name: sessions.from_ort_value(value) for name, value in zip(self._names, result)}


class Chunk(_FedBack):
    """One feed of a stream. Feeds whose states have the same shapes share them."""

    def __init__(
        self, session: Any, feed: dict[str, Any], spec: SessionSpec, feedback: Feedback, states: dict[object, Any]
    ) -> None:
        super().__init__(session, spec)
        self._feed = feed
        self._links = self._places(feedback["carried"])
        first_states = {name: feed[name] for name, _ in self._links}
        self._shapes = {name: _shape(value) for name, value in first_states.items()}
        self._states = states.setdefault(tuple(self._shapes.values()), first_states)

    def _call(self, run: sessions.RunAFeed) -> Any:
        result = run({**self._feed, **self._states})
        for name, place in self._links:
            # A state that grew with every call would make a call's time depend on how many came before.
            if _shape(result[place]) == self._shapes[name]:
                self._states[name] = result[place]
        return result


class Steps(_FedBack):
    """Each call writes one more token. After the last, the text starts again from its prompt."""

    def __init__(self, session: Any, feeds: list[dict[str, Any]], spec: SessionSpec, feedback: Feedback) -> None:
        super().__init__(session, spec)
        self._links = self._places(feedback["carried"])
        prompt = feeds[0]
        self._steps = feeds[1:]
        if prompt and feedback["start"] == "prompt":
            # A model that can't take a prompt can still go on from a generated cache.
            with contextlib.suppress(Exception):
                result = self._run(prompt)
                filled = self._places({**feedback["carried"], **feedback["from_the_prompt"]})
                self._steps[0].update((name, result[place]) for name, place in filled)
        self._feed: dict[str, Any] = {}
        self._next = 0

    def _call(self, run: sessions.RunAFeed) -> Any:
        feed = self._feed
        feed.update(self._steps[self._next])
        result = run(feed)
        for name, place in self._links:
            feed[name] = result[place]
        self._next = (self._next + 1) % len(self._steps)
        return result


def _shape(value: Any) -> tuple[int, ...]:
    shape = value.shape
    return tuple(shape()) if callable(shape) else shape  # an OrtValue's is a method


# Which onnxruntime this interpreter has, and what is installed around it.


def describe() -> RuntimeFacts:
    installed = _distributions()
    wheels = {
        name: distribution.version
        for name, distribution in sorted(installed.items())
        if any(line.startswith("onnxruntime/__init__.py") for line in _record_lines(distribution))
    }
    nvidia_libraries = {
        name: distribution.version
        for name, distribution in installed.items()
        if not name.startswith("onnxruntime") and name != "nvidia-ml-py"
    }

    name = getattr(ort, "package_name", "") or next(iter(wheels), "onnxruntime")
    name = name.replace("_", "-")
    imported = installed.get(name)
    if imported and not imported.version.startswith(ort.__version__):  # shadowed, by PYTHONPATH or another wheel
        imported = None
    cuda = getattr(ort, "cuda_version", None)

    return RuntimeFacts(
        distribution=name,
        version=imported.version if imported else ort.__version__,
        build=_build_digest(imported),
        providers=ort.get_available_providers(),
        plugins=_plugins(installed),
        wheels=wheels,
        libraries=nvidia_libraries,
        python=platform.python_version(),
        numpy=np.__version__,
        folder=os.path.dirname(ort.__file__),
        cuda=int(cuda.partition(".")[0]) if cuda else None,
    )


def _distributions() -> dict[str, importlib.metadata.Distribution]:
    """onnxruntime's and NVIDIA's, by name. Of two with one name, the first on the path is the one in use."""
    by_name: dict[str, importlib.metadata.Distribution] = {}
    for distribution in importlib.metadata.distributions():
        # Parsing every package's metadata in full would take most of the time.
        field = re.search(r"(?m)^Name: *(\S+)", distribution.read_text("METADATA") or "")
        written_name = field[1] if field else distribution.metadata["Name"]
        name = (written_name or "").replace("_", "-").lower()
        if name.startswith(("onnxruntime", "nvidia-", "tensorrt")):
            by_name.setdefault(name, distribution)
    return by_name


def _record_lines(distribution: importlib.metadata.Distribution) -> list[str]:
    """Each has the path of an installed file, its hash and its size."""
    return (distribution.read_text("RECORD") or "").splitlines(keepends=True)


def _build_digest(distribution: importlib.metadata.Distribution | None) -> str | None:
    """Tells apart builds that share a version number. None for a release from an index."""
    binaries = []
    if distribution:
        if distribution.read_text("direct_url.json") is None:
            return None
        binaries = sorted(line for line in _record_lines(distribution) if ".so" in line or ".pyd" in line)
    identity = "".join(binaries) or ort.get_build_info()
    return hashlib.sha256(identity.encode()).hexdigest()[:12]


def _plugins(installed: dict[str, importlib.metadata.Distribution]) -> dict[str, PluginFacts]:
    """A package's name doesn't give its module's: onnxruntime-ep-cuda13 has onnxruntime_ep_cuda."""
    plugins = {}
    for name, distribution in installed.items():
        if not name.startswith("onnxruntime-"):
            continue
        for module in _plugin_modules(distribution):
            try:
                provider = importlib.import_module(module).get_ep_name()
            except Exception:
                continue
            plugins[provider] = PluginFacts(distribution=name, version=distribution.version, module=module)
    return plugins


def _plugin_modules(distribution: importlib.metadata.Distribution) -> list[str]:
    """Their text is read first, since other packages of onnxruntime's are slow to import."""
    modules = []
    for line in _record_lines(distribution):
        package = re.match(r"(\w+)/__init__\.py,", line)
        if package and package[1] != "onnxruntime":
            source = host.read(str(distribution.locate_file(f"{package[1]}/__init__.py")))
            if "get_ep_name" in source:
                modules.append(package[1])
    return modules
