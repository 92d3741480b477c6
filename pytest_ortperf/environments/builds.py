"""Runtimes: the builds of onnxruntime that workers can run on, today's and those that baselines name.

`Builds` finds or installs each, and has a worker describe it. The machine class is here too, since a record names its
platform in the same words for both.
"""

import platform
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pytest_ortperf.config.axes import CURRENT, RuntimeSpec
from pytest_ortperf.config.providers import CPU, TENSORRT, Provider
from pytest_ortperf.domain.errors import NoSuchRelease, NoWheelForThisPython, RuntimeNotFound, UsageError, WorkerError
from pytest_ortperf.domain.records import MachineClass, PluginRecord, RuntimeRecord
from pytest_ortperf.environments import virtualenvs
from pytest_ortperf.system import host
from pytest_ortperf.system.workers import START_TIMEOUT_S, Launcher, Refusal, worker_environment
from pytest_ortperf.worker.messages import Describe, RuntimeFacts

# All that a baseline file can make us install. Exact names: anyone can publish one that starts alike.
_OFFICIAL = {f"onnxruntime{suffix}" for suffix in ("", "-gpu", "-openvino", "-directml", "-qnn", "-webgpu")}
_OFFICIAL_PLUGINS = {
    f"onnxruntime-ep-{name}"
    for name in ("webgpu", "openvino", "nv-tensorrt-rtx", "nv-tensorrt-rtx-cu12", "nv-tensorrt-rtx-cu13")
} | {"onnxruntime-qnn"}
_CUDA_LIBRARIES = {
    f"nvidia-{name}{suffix}"
    for name in ("cublas", "cuda-nvrtc", "cuda-runtime", "cufft", "curand", "nvjitlink")
    for suffix in ("", "-cu11", "-cu12")
} | {f"nvidia-cudnn-cu{major}" for major in (11, 12, 13)}
_NVIDIA_LIBRARIES = _CUDA_LIBRARIES.union(virtualenvs.TENSORRT_LIBRARIES)
_VERSION = re.compile(r"[0-9]{1,4}(\.[0-9]{1,6}){1,3}((a|b|rc|\.post|\.dev)[0-9]{1,14})?")
# onnxruntime 1.18 and older were built against numpy 1.
_LAST_NUMPY_1 = "1.26.4"


@dataclass(frozen=True)
class Runtime:
    """An interpreter that has onnxruntime, and what a worker found out about that build."""

    python: str
    facts: RuntimeFacts

    @property
    def label(self) -> str:
        return str(self.record(CPU))

    def record(self, provider: Provider) -> RuntimeRecord:
        """What a baseline keeps, to have this runtime again."""
        facts = self.facts
        plugin = facts.plugins.get(provider.full_name)
        libraries = {}
        if provider.vendor == "nvidia":
            needed = _NVIDIA_LIBRARIES if provider == TENSORRT else _CUDA_LIBRARIES
            libraries = {name: version for name, version in facts.libraries.items() if name in needed}
        return RuntimeRecord(
            platform=platform_name(),
            distribution=facts.distribution,
            version=facts.version,
            build=facts.build,
            plugin=PluginRecord(plugin["distribution"], plugin["version"]) if plugin else None,
            libraries=libraries or None,
            cuda=facts.cuda if provider.vendor == "nvidia" else None,
        )

    def cuda_for(self, provider: Provider) -> int | None:
        """The major version that this provider was built for. A plugin says it in its name."""
        plugin = self.facts.plugins.get(provider.full_name)
        if plugin is None or provider.full_name in self.facts.providers:
            return self.facts.cuda
        named = re.search(r"-cu(?:da)?(\d+)$", plugin["distribution"])
        return int(named[1]) if named else None

    def is_as_recorded(self, record: RuntimeRecord) -> bool:
        if record.cuda not in (None, self.facts.cuda):
            return False
        providers = [CPU, *(Provider(name, name) for name in self.facts.plugins)]
        return any(self.record(provider).is_same_as(record) for provider in providers)


class Builds:
    """The runtimes of one run. Each is installed, started and described at most once.

    `get` gives a runtime that the user has configured: pytest's own interpreter, another one, or a list of
    requirements to install. `recorded` gives the one that a baseline names:

    1. If today's runtime, or another that this run has seen, matches the record, that is the one.
    2. A build of the user's own can't be installed by name, so it is looked for in the cache.
    3. An official release is installed from exactly the recorded wheels.

    State:
        environments: makes and caches the virtual environments.
        _by_python: each runtime that a worker has described, by the path of its interpreter.
        _by_spec: the answers of `get`.
    """

    def __init__(self, launcher: Launcher, root: Path, offline: bool, announce: Callable[[str], None]) -> None:
        self._launcher = launcher
        self.environments = virtualenvs.Environments(root, offline, announce)
        self._by_python: dict[str, Runtime] = {}
        self._by_spec: dict[RuntimeSpec, Runtime] = {}

    def get(self, spec: RuntimeSpec = CURRENT) -> Runtime:
        if spec not in self._by_spec:
            try:
                if spec.install:
                    self._by_spec[spec] = self._installed(list(spec.install), exact=False)
                else:
                    self._by_spec[spec] = self._at(str(spec.python or sys.executable))
            except Refusal as refusal:
                raise UsageError(_why_it_does_not_start(spec, refusal)) from None
            except (RuntimeNotFound, WorkerError) as error:
                raise UsageError(
                    f"The runtime {spec} can't be used: {error}. Check it with `ortperf runtimes sync`."
                ) from None
        return self._by_spec[spec]

    def get_any(self) -> Runtime:
        """For a job that any worker can do. pytest's own environment may have no onnxruntime."""
        if self._by_python:
            return next(iter(self._by_python.values()))
        return self.get()

    def release(self, wheel: str, version: str, provider: Provider, today: Runtime) -> RuntimeSpec:
        """Another release of today's wheel, with what it needs to run this provider. May install it."""
        requirement = f"{wheel}=={version}"
        plugin = today.facts.plugins.get(provider.full_name)
        if plugin and provider.full_name not in today.facts.providers:
            if plugin["distribution"] == wheel:
                return RuntimeSpec((requirement,))
            return RuntimeSpec((requirement, f"{plugin['distribution']}=={plugin['version']}"))
        if provider.vendor != "nvidia":
            return RuntimeSpec((requirement,))

        # Each release names the CUDA that it was built for. Before 1.21 it has no such extras, and uses the system's.
        spec = RuntimeSpec((f"{wheel}[cuda,cudnn]=={version}",))
        cudnn = [name for name in self.get(spec).facts.libraries if name.startswith("nvidia-cudnn-")]
        if provider == TENSORRT and cudnn:
            cuda = cudnn[0].rpartition("-")[2]  # such as `cu12`
            return RuntimeSpec((*spec.install, f"tensorrt-{cuda}-libs>=10,<11"))
        return spec

    def recorded(self, record: RuntimeRecord, today: Runtime, recorded_python: str | None = None) -> Runtime:
        """The runtime that a baseline names: one that is at hand, or else installed now.

        `recorded_python` is the version of Python that it ran under then.
        """
        for runtime in (today, *self._by_python.values()):
            if runtime.is_as_recorded(record):
                return runtime

        try:
            if record.build:
                runtime = self._own_build(record)
            else:
                runtime = self._installed(pinned_wheels(record, today.facts.numpy), exact=True)
        except NoSuchRelease:
            if recorded_python and recorded_python.split(".")[:2] != today.facts.python.split(".")[:2]:
                raise NoWheelForThisPython(
                    f"{record} ran under Python {recorded_python}, and has no wheel for Python {today.facts.python}"
                ) from None
            raise
        except WorkerError as error:
            raise RuntimeNotFound(f"{record} doesn't start here: {error}") from None
        if record.cuda not in (None, runtime.facts.cuda):
            raise RuntimeNotFound(f"the package index has no {record}, only one for CUDA {runtime.facts.cuda}")
        if not runtime.is_as_recorded(record):
            raise RuntimeNotFound(f"installing {record} gave {runtime.label}")
        return runtime

    def _own_build(self, record: RuntimeRecord) -> Runtime:
        pythons = [sys.executable]
        for folder, install in virtualenvs.cached():
            if any(".whl" in requirement for requirement in install):
                pythons.append(str(host.interpreter_of(folder)))

        for python in pythons:
            try:
                if self._at(python).is_as_recorded(record):
                    return self._at(python)
            except WorkerError:
                continue
        raise RuntimeNotFound(
            f"{record} is a build of your own, and is not in the cache "
            "(`ortperf runtimes sync --runtime OLD.whl` puts it there)"
        )

    def _installed(self, install: list[str], exact: bool) -> Runtime:
        folder = self.environments.provide(install, exact)
        try:
            return self._at(str(host.interpreter_of(folder)))
        except WorkerError:  # damaged since it was made
            virtualenvs.remove(folder)
            folder = self.environments.provide(install, exact)
            return self._at(str(host.interpreter_of(folder)))

    def _at(self, python: str) -> Runtime:
        if python not in self._by_python:
            worker = self._launcher.start(python, worker_environment(python, {}))
            try:
                self._by_python[python] = Runtime(python, worker.ask(Describe(), START_TIMEOUT_S))
            finally:
                worker.close()
        return self._by_python[python]


def _why_it_does_not_start(spec: RuntimeSpec, refusal: Refusal) -> str:
    if refusal.missing_module != "onnxruntime":
        return f"onnxruntime doesn't start in {spec}: {refusal}. Reinstall it, with only one of its wheels."
    if spec == CURRENT:
        return "onnxruntime is not installed: pip install 'pytest-ortperf[cpu]', or [gpu] for NVIDIA GPUs."
    return f"The runtime {spec} has no onnxruntime. Install it there, or add it to the runtime's list."


def pinned_wheels(record: RuntimeRecord, numpy_version: str) -> list[str]:
    """The requirements for a baseline's runtime. The file is not trusted, so each is checked."""
    wheels = [_pin(record.distribution, record.version, _OFFICIAL)]
    if record.plugin:
        wheels.append(_pin(record.plugin.distribution, record.plugin.version, _OFFICIAL_PLUGINS))
    for name, version in (record.libraries or {}).items():
        wheels.append(_pin(name, version, _NVIDIA_LIBRARIES))

    release = tuple(map(int, re.findall(r"\d+", record.version)[:2]))
    if release <= (1, 18):
        numpy_version = _LAST_NUMPY_1
    return [*wheels, f"numpy=={numpy_version}"]


def _pin(name: str, version: str, allowed: set[str]) -> str:
    if name not in allowed or not _VERSION.fullmatch(version):
        raise RuntimeNotFound(f"{name} {version} is not an official release, so a baseline can't have it installed")
    return f"{name}=={version}"


# The machine class: what must be alike for stored times to hold.


# Only those that choose kernels. The rest come and go with microcode and kernel updates.
_INSTRUCTION_SETS = (
    *("avx", "avx2", "fma", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "avx512_fp16"),
    *("amx_bf16", "amx_int8", "asimd", "asimddp", "asimdhp", "i8mm", "bf16", "sve", "sve2", "sme"),
)


def machine_class(gpu: str | None = None) -> MachineClass:
    model, flags = host.processor()
    without_clock_speed = re.sub(r"\s*@\s*[\d.]+\s*[GM]Hz", "", " ".join(model.split()))
    return MachineClass(
        cpu=without_clock_speed,
        instruction_sets=" ".join(name for name in _INSTRUCTION_SETS if name in flags),
        cores=host.usable_cores(),
        platform=platform_name(),
        gpu=gpu,
    )


def platform_name() -> str:
    architecture = platform.machine().lower()
    architecture = {"amd64": "x86_64", "arm64": "aarch64"}.get(architecture, architecture)
    return f"{platform.system().lower()}-{architecture}"
