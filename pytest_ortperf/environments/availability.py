"""Whether a provider really works here, and if not, why."""

import contextlib
import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

from pytest_ortperf.config import providers
from pytest_ortperf.config.providers import CPU, Provider
from pytest_ortperf.domain.errors import WorkerError
from pytest_ortperf.environments import sessions
from pytest_ortperf.environments.builds import Runtime
from pytest_ortperf.environments.gpus import Gpus
from pytest_ortperf.environments.sessions import gpu_for, lock_name
from pytest_ortperf.system import host
from pytest_ortperf.system.leases import Leases
from pytest_ortperf.system.workers import START_TIMEOUT_S, Launcher, Refusal, worker_environment
from pytest_ortperf.worker.messages import Probe, SessionSpec

_REMOTE = "AzureExecutionProvider"
_NO_HARDWARE = re.compile(
    r"found no device|Failed to get a WebGPU adapter|No supported adapters|no CUDA-capable device"
    r"|no ROCm-capable device|Device \S+ is not available|No devices detected",
    re.IGNORECASE,
)
# As Linux's loader says it, and as onnxruntime says it on Windows.
_MISSING_LIBRARY = re.compile(
    r'([\w.+-]+\.so[.\d]*): cannot open shared object file|depends on "([^"]+\.dll)" which is missing', re.IGNORECASE
)
_DRIVERS = ("libcuda.", "nvcuda.")


class Status(NamedTuple):
    state: Literal["works", "absent", "broken"]
    reason: str = ""
    lacks_a_library: bool = False


class Availability:
    def __init__(self, launcher: Launcher, gpus: Gpus, leases: Leases) -> None:
        self._leases = leases
        self._launcher = launcher
        self._gpus = gpus
        self._probed: dict[str, Status] = {}

    def installed(self, runtime: Runtime) -> list[Provider]:
        names = [CPU.full_name, *runtime.facts.providers, *runtime.facts.plugins]
        return [provider for name in dict.fromkeys(names) if name != _REMOTE and (provider := providers.lookup(name))]

    def status(
        self,
        runtime: Runtime,
        provider: Provider,
        options: Mapping[str, str],
        variables: Mapping[str, str | None],
    ) -> Status:
        if not provider.is_accelerator:
            return Status("works")
        if provider.full_name == _REMOTE:
            return Status("absent", f"{_REMOTE} calls a service, and computes nothing here that could be timed")
        environment = worker_environment(runtime.python, variables)
        no_hardware = self._missing_hardware(provider, sessions.device_id(provider, options), environment)
        if provider not in self.installed(runtime):
            remedy = f"install {provider.package}" if provider.package else "it needs a build that includes it"
            reason = f"{runtime.label} is built without {provider.full_name} ({remedy})"
            return Status("absent", f"{reason}, and {no_hardware}" if no_hardware else reason)
        if no_hardware:
            return Status("absent", f"{provider.full_name} is installed, but {no_hardware}")
        # Only the options that choose a device or a backend: the others may not suit the probe's model.
        choosing = {key: value for key, value in options.items() if re.search(r"\.(device|backend)_", key)}
        spec = sessions.session_spec(runtime, provider, choosing, None)
        key = repr((runtime.python, spec, sorted(environment.items())))
        if key not in self._probed:
            device = lock_name(provider, options, gpu_for(self._gpus, provider, options, variables))
            # A probe would disturb another run's timing, and fail on a GPU that the other has to itself.
            with self._leases.hold(1, device):
                self._probed[key] = self._probe(runtime, provider, spec, environment)
        return self._probed[key]

    def _probe(self, runtime: Runtime, provider: Provider, spec: SessionSpec, environment: Mapping[str, str]) -> Status:
        with contextlib.closing(self._launcher.start(runtime.python, environment, forkable=False)) as worker:
            try:
                worker.ask(Probe(spec), START_TIMEOUT_S)
            except WorkerError as error:
                return _classify(provider, error)
        return Status("works")

    def _missing_hardware(self, provider: Provider, device: int, environment: Mapping[str, str]) -> str | None:
        if provider.vendor == "nvidia":
            if self._gpus.installed and len(visible := self._gpus.visible(environment)) <= device:
                hidden = " to CUDA_VISIBLE_DEVICES" if len(visible) < len(self._gpus.installed) else ""
                return f"there is no GPU {device}: {len(visible)} are visible{hidden}"
            if not self._gpus.installed and not host.has_device_file("nvidia"):
                return "this machine has no NVIDIA GPU"
        if provider.vendor == "amd" and not host.has_device_file("amd"):
            return "this machine has no AMD GPU"
        return None


def loader_cause(error: WorkerError) -> str:
    """onnxruntime often gives the real cause only on stderr."""
    stderr = error.stderr if isinstance(error, Refusal) and str(error)[-60:] not in error.stderr else ""
    return f"{error}\nIts stderr ends:\n{stderr}" if stderr else str(error)


def _classify(provider: Provider, error: WorkerError) -> Status:
    cause = loader_cause(error)
    if match := _NO_HARDWARE.search(cause):
        return Status("absent", f"{provider.full_name} is installed, but has no hardware here ({match[0]})")
    if match := _MISSING_LIBRARY.search(cause):
        library = match[1] or match[2]
        remedy = f"install {provider.package}, or put" if provider.package else "put"
        remedy = "install NVIDIA's driver" if library.startswith(_DRIVERS) else f"{remedy} it on the library path"
        return Status("absent", f"{provider.full_name} needs {library}, which wasn't found ({remedy})", True)
    return Status("broken", f"{provider.full_name} is installed but fails to load: {cause}")
