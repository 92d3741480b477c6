"""Machine-wide leases on cores and devices, so that no two timings share one."""

import contextlib
import itertools
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.system import files, host, topology

if TYPE_CHECKING:
    from filelock import BaseFileLock

_LONGEST_WAIT_S = 3600.0
_POLL_S = 0.004
# Another case usually holds its cores for a second or two, which is no news.
_QUIET_WAIT_S = 5.0
_WARN_EVERY_S = 60.0


class Leases:
    def __init__(self, warn: Callable[[str], None] = lambda text: None) -> None:
        self._warn = warn
        self._warned_at = -math.inf
        self.waited_s = 0.0
        self._locks: dict[str, BaseFileLock] = {}
        self._granted = 0
        self._offset = random.SystemRandom().randrange(2**32)

    @contextlib.contextmanager
    def hold(self, count: int, device: str | None = None, prefer: Sequence[int] = ()) -> Iterator[list[int]]:
        """Wait for `count` cores, and the device if there is one. `prefer` goes back to an earlier lease's cores."""
        allowed = host.allowed_cores()
        count = min(count, len(allowed))
        pools = [self._in_order(pool, count) for pool in topology.pools(topology.cores_of(tuple(allowed)), count)]
        if prefer:
            pools.insert(0, list(prefer))
        self._granted += not prefer
        began = time.monotonic()
        with contextlib.ExitStack() as held:
            while device and not self._take(f"device-{device}", held):
                self._wait(began)
            with contextlib.ExitStack() as queue:
                # One run at a time gathers cores: wide cases don't starve, and none deadlock.
                while not self._take("queue", queue):
                    self._wait(began)
                while not (taken := next(filter(None, (self._take_cores(pool, count, held) for pool in pools)), None)):
                    self._wait(began)
            self.waited_s += time.monotonic() - began
            yield taken

    def _in_order(self, pool: list[int], count: int) -> list[int]:
        # Containers under a quota see all the host's cores, and not each other's locks. So each starts elsewhere.
        is_shared = host.usable_cores() < len(host.allowed_cores())
        start = self._offset % len(pool) if is_shared else 0
        cores = pool[start:] + pool[:start]
        # Cores drift separately, so successive leases start from different ones.
        span = max(count, min(len(cores), 2))
        shift = self._granted % span
        return [*cores[shift:span], *cores[:shift], *cores[span:]]

    def _take_cores(self, pool: list[int], count: int, held: contextlib.ExitStack) -> list[int] | None:
        """All or none."""
        with contextlib.ExitStack() as attempt:
            taken = list(itertools.islice((core for core in pool if self._take(f"core-{core}", attempt)), count))
            if len(taken) < count:
                return None
            held.push(attempt.pop_all())
            return taken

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

    def _wait(self, began: float) -> None:
        now = time.monotonic()
        if now - began > _LONGEST_WAIT_S:
            raise OrtperfError("Another run has held this machine's cores for an hour. End it, or resume it.")
        if now - began > _QUIET_WAIT_S and now - self._warned_at > _WARN_EVERY_S:
            self._warned_at = now
            self._warn(
                f"Waiting for cores or a GPU that another ortperf run on this machine is using ({now - began:.0f} s "
                "so far, an hour at most)."
            )
        time.sleep(_POLL_S)
