"""Which cores are alike, and can be timed on without sharing hardware."""

import functools
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pytest_ortperf.worker.host import read

# Cores of one kind differ a little in their top speed, and other kinds by more than this.
_SAME_KIND = 0.85


class Core(NamedTuple):
    physical: int
    """The same for the hardware threads of one core."""
    node: int = 0
    """Memory on another NUMA node is slower to reach."""
    capacity: float = 1.0
    """Its speed, in any unit that the machine's cores share."""


def _numbers(listed: str) -> list[int]:
    """From a list such as 0-3,8."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", listed)
    return [number for first, last in ranges for number in range(int(first), int(last or first) + 1)]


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
        capacity = int(read(folder / "cpu_capacity") or 1) * (0.5 if number in efficient else 1)
        siblings = _numbers(read(folder / "topology/thread_siblings_list"))
        cores[number] = Core(min(siblings, default=number), nodes.get(number, 0), capacity)
    return cores


@functools.cache
def cores_of(numbers: tuple[int, ...]) -> dict[int, Core]:
    if sys.platform != "win32":
        return read_cores(numbers)
    import psutil

    # Windows numbers a core's hardware threads side by side, and puts the cores that have two first.
    doubled = (os.cpu_count() or 1) - (psutil.cpu_count(logical=False) or os.cpu_count() or 1)
    return {
        number: Core(number - number % 2) if number < 2 * doubled else Core(number, capacity=0.5) for number in numbers
    }


def pools(cores: Mapping[int, Core], count: int) -> list[list[int]]:
    """The sets that `count` cores may be taken from, the best first. All must come from one set.

    They are whole cores of the fastest kind, on one node. Where there are too few such, the rest follow by merit.
    """
    fastest = max(core.capacity for core in cores.values())
    first_threads = {core.physical: number for number, core in sorted(cores.items(), reverse=True)}.values()

    def demerits(number: int) -> tuple[bool, bool]:
        return number not in first_threads, cores[number].capacity < fastest * _SAME_KIND

    by_node: dict[int, list[int]] = {}
    for number in sorted(cores):
        if not any(demerits(number)):
            by_node.setdefault(cores[number].node, []).append(number)
    if enough := [pool for pool in by_node.values() if len(pool) >= count]:
        return sorted(enough, key=len, reverse=True)
    return [sorted(cores, key=lambda number: (*demerits(number), cores[number].node, number))[:count]]
