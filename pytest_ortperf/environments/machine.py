"""This machine, as a run uses it: its workers, cores, GPUs, runtimes and clock."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from pytest_ortperf.config.axes import RuntimeSpec
from pytest_ortperf.config.providers import Provider
from pytest_ortperf.domain.errors import WorkerError
from pytest_ortperf.environments.builds import Builds, Runtime
from pytest_ortperf.environments.gpus import Gpus
from pytest_ortperf.environments.providers import Availability
from pytest_ortperf.system import files, host
from pytest_ortperf.system.leases import Leases
from pytest_ortperf.system.workers import Launcher, Worker, worker_environment
from pytest_ortperf.worker import clocks
from pytest_ortperf.worker.messages import CudaDevices, ListCudaDevices

_DRIVER_TIMEOUT_S = 30.0


class Machine:
    """What all the cases of a run share. Making one starts no worker: each part does its work when it is first asked.

    State:
        launcher: starts workers.
        leases: hands out cores and devices, so that runs on this machine don't disturb each other.
        gpus: NVIDIA's GPUs.
        builds: the runtimes.
        availability: which providers work.
        _reference_workers: for each interpreter, the worker that times the reference workloads.
        _closing: what `close` undoes last: the scratch folders, and the handling of termination.
    """

    def __init__(
        self,
        root: Path,
        offline: bool,
        progress: Callable[[str], None] = lambda text: None,
        warn: Callable[[str], None] = lambda text: None,
        launcher: Launcher | None = None,
    ) -> None:
        """`progress` shows only on a terminal. `warn` shows at once, in a log too."""
        self.progress = progress
        self.launcher = launcher or Launcher(root)
        self.leases = Leases(warn)
        self.gpus = Gpus(ask_cuda=self._ask_cuda)
        self.builds = Builds(self.launcher, root, offline, progress)
        self.availability = Availability(self.launcher, self.gpus, self.leases)
        self._reference_workers: dict[str, Worker] = {}
        self._closing = contextlib.ExitStack()

    def _ask_cuda(self, variables: Mapping[str, str | None]) -> CudaDevices | None:
        """In a process of its own, since the driver reads its variables once, and doesn't survive a fork."""
        if not host.has_device_file("nvidia"):
            return None
        python = self.builds.get_any().python
        try:
            with contextlib.closing(self.launcher.start(python, worker_environment(python, variables))) as worker:
                return worker.ask(ListCudaDevices(), _DRIVER_TIMEOUT_S)
        except WorkerError:
            return None

    @functools.cached_property
    def scratch(self) -> Path:
        """A run that measures has this folder, and from then on must clean up however it is ended."""
        self._closing.enter_context(host.interrupted_by_termination())
        return self._closing.enter_context(files.scratch_folder())

    def scratch_beside(self, folder: Path, other_places: Sequence[Path]) -> Path:
        """A scratch folder on the same file system as that folder, if one of the places offers that."""
        device = folder.stat().st_dev
        if self.scratch.stat().st_dev == device:
            return self.scratch
        for place in other_places:
            with contextlib.suppress(OSError):
                place.mkdir(parents=True, exist_ok=True)
                if place.stat().st_dev == device:
                    return self._closing.enter_context(files.scratch_folder(place))
        return self.scratch

    def now(self) -> float:
        """Seconds, not counting those spent waiting for another run's cores."""
        return clocks.now_s() - self.leases.waited_s

    def sleep(self, seconds: float) -> None:
        clocks.sleep(seconds)

    def reference_worker(self, runtime: Runtime) -> Worker:
        """The worker that times the reference workloads. One lasts the whole run."""
        worker = self._reference_workers.get(runtime.python)
        if worker is None or worker.closed:
            # The references start a thread on each core themselves.
            environment = worker_environment(runtime.python, {"OPENBLAS_NUM_THREADS": "1"})
            worker = self.launcher.start(runtime.python, environment)
            self._reference_workers[runtime.python] = worker
        return worker

    def found_providers(self, spec: RuntimeSpec) -> list[Provider]:
        """The providers that work, and those that are broken or lack a library: they must fail or skip, not vanish."""
        runtime = self.builds.get(spec)
        providers = []
        for provider in self.availability.installed(runtime):
            status = self.availability.status(runtime, provider, {}, {})
            if status.state != "absent" or status.lacks_a_library:
                providers.append(provider)
        return providers

    def close(self) -> None:
        while self._reference_workers:
            _, worker = self._reference_workers.popitem()
            worker.close()
        self.launcher.close()
        self._closing.close()
