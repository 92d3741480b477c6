"""Machine-wide leases on cores and devices, so that no two timings share hardware.

A lease is a set of file locks, one for each core or device, which every run on the machine respects. `pools` decides
which cores are fit to be timed on together, and `Leases` takes their locks.
"""

import contextlib
import functools
import math
import os
import random
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.system import files, host
from pytest_ortperf.worker import clocks
from pytest_ortperf.worker.host import read

if TYPE_CHECKING:
    from filelock import BaseFileLock

# Cores of one kind differ a little in their top speed, and other kinds by more than this.
_SAME_KIND = 0.85
_LONGEST_WAIT_S = 3600.0
_POLL_S = 0.004
# Another case usually holds its cores for a second or two, which is no news.
_QUIET_WAIT_S = 5.0
_WARN_EVERY_S = 60.0


class Core(NamedTuple):
    physical: int
    """The same for the hardware threads of one core."""
    node: int = 0
    """Memory on another NUMA node is slower to reach."""
    capacity: float = 1.0
    """Its speed, in any unit that the machine's cores share."""


def _numbers(listed: str) -> list[int]:
    """From a list such as 0-3,8."""
    numbers: list[int] = []
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", listed):
        numbers.extend(range(int(first), int(last or first) + 1))
    return numbers


def read_cores(numbers: Sequence[int], root: Path = Path("/")) -> dict[int, Core]:
    """As Linux describes them. What it doesn't say counts as alike."""
    devices = root / "sys/devices"
    nodes = {
        number: int(folder.name.removeprefix("node"))
        for folder in devices.glob("system/node/node[0-9]*")
        for number in _numbers(read(folder / "cpulist"))
    }
    efficient = _numbers(read(devices / "cpu_atom/cpus"))  # Intel's, whose capacity older kernels don't give
    cores = {}
    for number in numbers:
        folder = devices / f"system/cpu/cpu{number}"
        capacity: float = int(read(folder / "cpu_capacity") or 1)
        if number in efficient:
            capacity *= 0.5
        siblings = _numbers(read(folder / "topology/thread_siblings_list"))
        cores[number] = Core(min(siblings, default=number), nodes.get(number, 0), capacity)
    return cores


@functools.cache
def cores_of(numbers: tuple[int, ...]) -> dict[int, Core]:
    if sys.platform != "win32":
        return read_cores(numbers)
    import psutil

    # Windows numbers a core's hardware threads side by side, and puts the cores that have two first.
    threads = os.cpu_count() or 1
    cores_with_two = threads - (psutil.cpu_count(logical=False) or threads)
    cores = {}
    for number in numbers:
        if number < 2 * cores_with_two:
            cores[number] = Core(number - number % 2)
        else:
            cores[number] = Core(number, capacity=0.5)
    return cores


def pools(cores: Mapping[int, Core], count: int) -> list[list[int]]:
    """The sets that `count` cores may be taken from, the best first. All must come from one set.

    They are whole cores of the fastest kind, on one node. Where there are too few such, the rest follow by merit.
    """
    fastest = max(core.capacity for core in cores.values())
    first_thread_of: dict[int, int] = {}
    for number in sorted(cores):
        first_thread_of.setdefault(cores[number].physical, number)

    def demerits(number: int) -> tuple[bool, bool]:
        core = cores[number]
        is_a_second_thread = number != first_thread_of[core.physical]
        is_slower = core.capacity < fastest * _SAME_KIND
        return is_a_second_thread, is_slower

    by_node: dict[int, list[int]] = {}
    for number in sorted(cores):
        if not any(demerits(number)):
            by_node.setdefault(cores[number].node, []).append(number)
    large_enough = [pool for pool in by_node.values() if len(pool) >= count]
    if large_enough:
        return sorted(large_enough, key=len, reverse=True)

    by_merit = sorted(cores, key=lambda number: (*demerits(number), cores[number].node, number))
    return [by_merit[:count]]


class Leases:
    """One run's leases. To `hold` one, it waits for each of these in turn:

    1. The device's lock, if there is a device.
    2. The lock named `queue`. One run at a time gathers cores, so wide cases don't starve and none deadlock.
    3. The locks of enough cores from one pool, all at once. Then the queue is free for the next run.

    State:
        waited_s: how long all of its leases have taken to get.
        _granted: how many leases it has had, without those that went back to earlier cores.
        _offset: a random number that says where in a pool this run starts, under a quota.
    """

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
        choices = [self._in_order(pool, count) for pool in pools(cores_of(tuple(allowed)), count)]
        if prefer:
            choices.insert(0, list(prefer))
        else:
            self._granted += 1

        began = clocks.now_s()
        with contextlib.ExitStack() as held:
            if device:
                while not self._take(f"device-{device}", held):
                    self._wait(began)
            with contextlib.ExitStack() as queue:
                while not self._take("queue", queue):
                    self._wait(began)
                while not (taken := self._take_from_any(choices, count, held)):
                    self._wait(began)
            self.waited_s += clocks.now_s() - began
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

    def _take_from_any(self, choices: list[list[int]], count: int, held: contextlib.ExitStack) -> list[int] | None:
        """`count` cores of the first pool that has so many free. Otherwise it keeps none."""
        for pool in choices:
            with contextlib.ExitStack() as attempt:
                taken = []
                for core in pool:
                    if self._take(f"core-{core}", attempt):
                        taken.append(core)
                    if len(taken) == count:
                        held.push(attempt.pop_all())
                        return taken
        return None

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
        now = clocks.now_s()
        waited_s = now - began
        if waited_s > _LONGEST_WAIT_S:
            raise OrtperfError("Another run has held this machine's cores for an hour. End it, or resume it.")
        if waited_s > _QUIET_WAIT_S and now - self._warned_at > _WARN_EVERY_S:
            self._warned_at = now
            self._warn(
                f"Waiting for cores or a GPU that another ortperf run on this machine is using ({waited_s:.0f} s "
                "so far, an hour at most)."
            )
        clocks.sleep(_POLL_S)
