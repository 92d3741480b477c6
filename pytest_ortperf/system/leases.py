"""Machine-wide leases on cores and devices, so that no two timings share one."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.system import files, host

if TYPE_CHECKING:
    from filelock import BaseFileLock

_LONGEST_WAIT_S = 3600.0
_POLL_S = 0.004


class Leases:
    def __init__(self) -> None:
        self.waited_s = 0.0
        self._locks: dict[str, BaseFileLock] = {}
        self._granted = 0

    @contextlib.contextmanager
    def hold(self, count: int, device: str | None = None, prefer: Sequence[int] = ()) -> Iterator[list[int]]:
        """Wait for `count` cores, and the device if there is one. `prefer` goes back to an earlier lease's cores."""
        cores = host.allowed_cores()
        count = min(count, len(cores))
        # Cores drift separately, so successive leases start from different ones.
        span = max(count, min(len(cores), 2))
        shift = self._granted % span
        order = [*prefer, *cores[shift:span], *cores[:shift], *cores[span:]]
        self._granted += not prefer
        began = time.monotonic()
        with contextlib.ExitStack() as held:
            while device and not self._take(f"device-{device}", held):
                self._wait(began)
            with contextlib.ExitStack() as queue:
                # One run at a time gathers cores: wide cases don't starve, and none deadlock.
                while not self._take("queue", queue):
                    self._wait(began)
                taken: list[int] = []
                while True:
                    for core in order:
                        if len(taken) < count and core not in taken and self._take(f"core-{core}", held):
                            taken.append(core)
                    if len(taken) == count:
                        break
                    self._wait(began)
            self.waited_s += time.monotonic() - began
            yield taken

    def _take(self, name: str, held: contextlib.ExitStack) -> bool:
        try:
            if name not in self._locks:
                self._locks[name] = files.machine_lock(name)
            self._locks[name].acquire(blocking=False)
        except TimeoutError:
            return False
        except OSError as error:
            raise OrtperfError(
                f"Can't take a lock on this machine's cores: {error}. Set ORTPERF_LOCKS to a writable folder."
            ) from None
        held.callback(self._locks[name].release)
        return True

    @staticmethod
    def _wait(began: float) -> None:
        if time.monotonic() - began > _LONGEST_WAIT_S:
            raise OrtperfError("Another run has held this machine's cores for an hour. End it, or resume it.")
        time.sleep(_POLL_S)
