"""What a worker can be asked to do. Each method answers one request; messages.py describes them."""

from __future__ import annotations

import contextlib
import gc
import hashlib
import importlib
import importlib.metadata
import os
import platform
import re
from typing import Any, Callable

import numpy as np
import onnxruntime as ort

from . import clocks, host, messages, reference, sessions, traffic, values
from .messages import Feedback, PluginFacts, RuntimeFacts, SessionSpec

# Which onnxruntime this interpreter has, and what is installed around it.


def _distributions() -> dict[str, importlib.metadata.Distribution]:
    """onnxruntime's and NVIDIA's, by name. Of two with one name, the first on the path is the one in use."""
    found: dict[str, importlib.metadata.Distribution] = {}
    for distribution in importlib.metadata.distributions():
        # Parsing every package's metadata in full would take most of the time.
        field = re.search(r"(?m)^Name: *(\S+)", distribution.read_text("METADATA") or "")
        name = (field[1] if field else distribution.metadata["Name"] or "").replace("_", "-").lower()
        if name.startswith(("onnxruntime", "nvidia-", "tensorrt")):
            found.setdefault(name, distribution)
    return found


def _record_lines(distribution: importlib.metadata.Distribution) -> list[str]:
    return (distribution.read_text("RECORD") or "").splitlines(keepends=True)


def _own_build(distribution: importlib.metadata.Distribution | None) -> str | None:
    """Tells apart builds that share a version number. None for a release from an index."""
    if distribution and distribution.read_text("direct_url.json") is None:
        return None
    lines = (
        sorted(line for line in _record_lines(distribution) if ".so" in line or ".pyd" in line) if distribution else []
    )
    return hashlib.sha256(("".join(lines) or ort.get_build_info()).encode()).hexdigest()[:12]


def _plugins(installed: dict[str, importlib.metadata.Distribution]) -> dict[str, PluginFacts]:
    """A package's name doesn't give its module's: onnxruntime-ep-cuda13 has onnxruntime_ep_cuda."""
    plugins = {}
    for name, distribution in installed.items():
        for module in _plugin_modules(distribution) if name.startswith("onnxruntime-") else ():
            try:
                provider = importlib.import_module(module).get_ep_name()
            except Exception:
                continue
            plugins[provider] = PluginFacts(distribution=name, version=distribution.version, module=module)
    return plugins


def _plugin_modules(distribution: importlib.metadata.Distribution) -> list[str]:
    """Their text is read first, since other packages of onnxruntime's are slow to import."""
    files = [line.partition(",")[0] for line in _record_lines(distribution) if re.match(r"\w+/__init__\.py,", line)]
    return [
        file.partition("/")[0]
        for file in files
        if file != "onnxruntime/__init__.py" and "get_ep_name" in host.read(str(distribution.locate_file(file)))
    ]


def describe() -> RuntimeFacts:
    installed = _distributions()
    wheels = {
        name: distribution.version
        for name, distribution in sorted(installed.items())
        if any(line.startswith("onnxruntime/__init__.py") for line in _record_lines(distribution))
    }
    name = (getattr(ort, "package_name", "") or next(iter(wheels), "onnxruntime")).replace("_", "-")
    own = installed.get(name)
    if own and not own.version.startswith(ort.__version__):  # shadowed, by PYTHONPATH or another wheel
        own = None
    return RuntimeFacts(
        distribution=name,
        version=own.version if own else ort.__version__,
        build=_own_build(own),
        providers=ort.get_available_providers(),
        plugins=_plugins(installed),
        wheels=wheels,
        libraries={
            library: distribution.version
            for library, distribution in installed.items()
            if not library.startswith("onnxruntime") and library != "nvidia-ml-py"
        },
        python=platform.python_version(),
        numpy=np.__version__,
        folder=os.path.dirname(ort.__file__),
    )


# What a worker can be asked to do. Each method answers one request; messages.py describes them.


_clock = clocks.now_ns


class Commands:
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
        prepared = [sessions.prepare(feed) for feed in values.load(request.feeds)]
        sessions.start_provider(request.spec)
        self._earlier_threads = set(host.thread_ids())
        if request.memory:
            self._idle_memory = host.peak_memory(reset=True)
        start = _clock()
        self._session = sessions.create(request.spec, request.model)
        load_ns = _clock() - start
        self._spec = request.spec
        self._calls = self._usual_calls = calls_for(self._session, prepared, request.spec, request.feedback)
        return messages.Loaded(load_ns)

    def unload(self, request: messages.Unload) -> messages.Done:
        self._calls = self._usual_calls = []
        self._session = None
        gc.collect()
        return messages.Done()

    def switch(self, request: messages.Switch) -> messages.Done:
        # The memory that is gated is that of the usual feeds, whatever else was run.
        self._peak_before_a_switch = self._peak_before_a_switch or host.peak_memory()
        prepared = [sessions.prepare(feed) for feed in values.load(request.feeds)]
        self._calls = calls_for(self._session, prepared, self._spec, request.feedback)
        return messages.Done()

    def switch_back(self, request: messages.SwitchBack) -> messages.Done:
        self._calls = self._usual_calls
        return messages.Done()

    def pin(self, request: messages.Pin) -> messages.Pinned:
        count = host.pin_new_threads(self._earlier_threads, request.cores, request.each)
        return messages.Pinned(count if self._earlier_threads else None, os.getpid())

    def first_calls(self, request: messages.FirstCalls) -> messages.FirstResults:
        outputs, most_bytes = request.outputs, request.most_bytes
        times, results, not_finite, size, waits_ns = [], [], set(), 0, []
        for call in self._calls:
            with host.CallWaits() as waits:
                start = _clock()
                result = call.run()
                times.append(_clock() - start)
                waits.after(times[-1])
            waits_ns += waits.waits_ns
            if outputs:
                named = call.named(result)
                not_finite |= {name for name, value in named.items() if not values.is_finite(value)}
                size += sum(getattr(value, "nbytes", 0) for value in named.values())
                results += [named] if most_bytes is None or size <= most_bytes else []
            self._heartbeat()
        if outputs and len(results) == len(times):
            values.save(outputs, results)
        return messages.FirstResults(times, sorted(not_finite), waits_ns=waits_ns)

    def time_calls(self, request: messages.TimeCalls) -> messages.Turn:
        offset, stop_ns, idle_s = request.offset, request.stop_ns, request.idle_ns / 1e9
        runs = [call.run for call in self._calls]
        for index in range(offset - request.discard, offset):
            runs[index % len(runs)]()
        times = []
        with host.CallWaits() as waits:
            began, cpu_began = _clock(), clocks.process_ns()
            heartbeat = traffic.Heartbeat(self._heartbeat)
            for index in range(offset, offset + request.calls):
                run = runs[index % len(runs)]
                if idle_s:
                    clocks.sleep(idle_s)
                start = _clock()
                run()
                end = _clock()
                times.append(end - start)
                waits.after(end - start)
                heartbeat()
                if stop_ns and end - began > stop_ns:
                    break
            cpu_ns = clocks.process_ns() - cpu_began
        return messages.Turn(times, cpu_ns, began, end, waits_ns=waits.waits_ns)

    def serve(self, request: messages.Serve) -> messages.Served:
        return traffic.serve([call.run for call in self._calls], request, self._heartbeat)

    def arrive(self, request: messages.Arrive) -> messages.Arrived:
        return self._threads.serve([call.run for call in self._calls], request, self._heartbeat)

    def read_memory(self, request: messages.ReadMemory) -> messages.PeakMemory:
        peak = self._peak_before_a_switch or host.peak_memory()
        return messages.PeakMemory(None if peak is None or self._idle_memory is None else peak - self._idle_memory)

    def end_profile(self, request: messages.EndProfile) -> messages.ProfileFile:
        return messages.ProfileFile(self._session.end_profiling())


_METHODS: dict[type, Callable[[Commands, Any], object]] = {
    messages.Ready: lambda commands, request: messages.Done(),
    messages.Describe: lambda commands, request: describe(),
    messages.ListCudaDevices: lambda commands, request: sessions.devices(),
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
    messages.TimeReferences: lambda commands, request: reference.measure(request),
    messages.ProbeCores: lambda commands, request: reference.probe(request),
}


def calls_for(session: Any, feeds: list[dict[str, Any]], spec: SessionSpec, feedback: Feedback | None) -> list[Any]:
    if feedback and feedback["start"] != "stream":
        return [Steps(session, feeds, spec, feedback)]
    if feedback:
        states: dict[object, Any] = {}
        return [Chunk(session, feed, spec, feedback, states) for feed in feeds]
    return [sessions.Call(session, feed, spec) for feed in feeds]


class _FedBack:
    def __init__(self, session: Any, spec: SessionSpec) -> None:
        self._run = sessions.runner(session, spec)
        self._names = [output.name for output in session.get_outputs()]

    def _places(self, links: dict[str, str]) -> list[tuple[str, int]]:
        return [(name, self._names.index(output)) for name, output in links.items()]

    def named(self, result: Any) -> dict[str, Any]:
        return {name: sessions.from_ort_value(value) for name, value in zip(self._names, result)}


class Chunk(_FedBack):
    """One feed of a stream. Feeds whose states have the same shapes share them."""

    def __init__(
        self, session: Any, feed: dict[str, Any], spec: SessionSpec, feedback: Feedback, states: dict[object, Any]
    ) -> None:
        super().__init__(session, spec)
        self._feed, self._links = feed, self._places(feedback["carried"])
        own = {name: feed[name] for name, _ in self._links}
        self._shapes = {name: _shape(value) for name, value in own.items()}
        self._states = states.setdefault(tuple(self._shapes.values()), own)

    def run(self) -> Any:
        result = self._run({**self._feed, **self._states})
        for name, place in self._links:
            # A state that grew with every call would make a call's time depend on how many came before.
            if _shape(result[place]) == self._shapes[name]:
                self._states[name] = result[place]
        return result


class Steps(_FedBack):
    """Each call writes one more token. After the last, the text starts again from its prompt."""

    def __init__(self, session: Any, feeds: list[dict[str, Any]], spec: SessionSpec, feedback: Feedback) -> None:
        super().__init__(session, spec)
        self._links, (prompt, *self._steps) = self._places(feedback["carried"]), feeds
        if prompt and feedback["start"] == "prompt":
            # A model that can't take a prompt can still go on from a generated cache.
            with contextlib.suppress(Exception):
                result = self._run(prompt)
                filled = self._places({**feedback["carried"], **feedback["from_the_prompt"]})
                self._steps[0].update((name, result[place]) for name, place in filled)
        self._feed: dict[str, Any] = {}
        self._next = 0

    def run(self) -> Any:
        feed = self._feed
        feed.update(self._steps[self._next])
        result = self._run(feed)
        for name, place in self._links:
            feed[name] = result[place]
        self._next = (self._next + 1) % len(self._steps)
        return result


def _shape(value: Any) -> tuple[int, ...]:
    shape = value.shape
    return tuple(shape()) if callable(shape) else shape  # an OrtValue's is a method
