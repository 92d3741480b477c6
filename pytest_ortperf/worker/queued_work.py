"""Work that a user's code queues on a GPU through torch or CuPy. Such a call returns before the work is done."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any, Callable, NamedTuple

from .clocks import now_ns

# Waiting for an idle device takes a few microseconds. A wait of this length has had work to wait for.
_IDLE_WAIT_NS = 50_000


class _Device(NamedTuple):
    number: int | None
    """As CUDA counts them. None for Apple's."""
    wait: Callable[[], object]
    is_busy: Callable[[], bool]


class QueuedWork:
    """Waits for the GPUs after each call of one test, and tells which one the test uses.

    An import or an earlier test may have opened a GPU that this test never touches. So the first call decides:

    1. Every GPU that is open after it is waited for from then on.
    2. The test uses one if that call opened it, allocated on it, or left work on it.
    3. The wait for one that it uses is part of a call's time. The wait for another counts only if it was long.

    State:
        used: the devices of step 2.
        _open: those of step 1.
        _is_in_the_first_call: `after_a_call` has yet to look for them.
    """

    def __init__(self) -> None:
        self.used: set[int | None] = set()
        self._open: list[_Device] = []
        self._is_in_the_first_call = False

    @property
    def gpu(self) -> int | None:
        """The first CUDA device that it uses."""
        return min((number for number in self.used if number is not None), default=None)

    @property
    def has_devices(self) -> bool:
        return bool(self._open)

    @contextlib.contextmanager
    def watching_the_first_call(self) -> Iterator[None]:
        __tracebackhide__ = True
        self._open = _open_devices(self.used)
        open_before = {device.number for device in self._open}
        allocations_before = _allocations_of_torch()
        self._is_in_the_first_call = True
        with _noting_allocations_of_cupy(self.used.add):
            yield
        self.used |= {device.number for device in self._open} - open_before
        for number, count in _allocations_of_torch().items():
            if count > allocations_before.get(number, 0):
                self.used.add(number)

    def wait(self) -> None:
        for device in self._open:
            device.wait()

    def after_a_call(self, returned_ns: int) -> int:
        """Wait for its work, and return when the call has ended."""
        if self._is_in_the_first_call:
            self._is_in_the_first_call = False
            self._open = _open_devices(self.used)
            self.used |= {device.number for device in self._open if device.is_busy()}
        if not self._open:
            return returned_ns
        self.wait()
        ended_ns = now_ns()
        return ended_ns if self.used or ended_ns - returned_ns > _IDLE_WAIT_NS else returned_ns


def _open_devices(allocated_on: set[int | None]) -> list[_Device]:
    """Looking opens none."""
    devices: list[_Device] = []
    cuda_of_cupy = functools.partial(_cuda_of_cupy, allocated_on=allocated_on)
    finders: list[tuple[str, Callable[[Any], Iterator[_Device]]]]
    finders = [("torch", _cuda_of_torch), ("torch", _mps_of_torch), ("cupy", cuda_of_cupy)]
    for module_name, find in finders:
        if module_name in sys.modules:
            # Either library may be installed on a machine with no driver, and then raises errors of its own.
            with contextlib.suppress(Exception):
                devices += find(sys.modules[module_name])
    return devices


def _cuda_of_torch(torch: Any) -> Iterator[_Device]:
    cuda = torch.cuda

    def is_busy(number: int) -> bool:
        return not cuda.current_stream(number).query()

    for number in _numbers_of_torch(cuda):
        yield _Device(number, functools.partial(cuda.synchronize, number), functools.partial(is_busy, number))


def _numbers_of_torch(cuda: Any) -> list[int]:
    if cuda.is_initialized() is not True:  # a test may have put a mock in its place
        return []
    holding_memory = [number for number in range(cuda.device_count()) if cuda.memory_reserved(number)]
    return holding_memory or [cuda.current_device()]


def _allocations_of_torch() -> dict[int, int]:
    """How many it has ever made on each device."""
    counts = {}
    with contextlib.suppress(Exception):  # it isn't imported, or has no driver
        cuda = sys.modules["torch"].cuda
        for number in _numbers_of_torch(cuda):
            counts[number] = cuda.memory_stats(number).get("allocation.all.allocated", 0)
    return counts


def _mps_of_torch(torch: Any) -> Iterator[_Device]:
    """torch can't tell whether Apple's GPU is busy, so one that holds a tensor is taken to be."""
    if torch.backends.mps.is_available() is True and torch.mps.current_allocated_memory():
        yield _Device(None, torch.mps.synchronize, lambda: True)


def _cuda_of_cupy(cupy: Any, allocated_on: set[int | None]) -> Iterator[_Device]:
    """A call may have made another device the current one for a while."""
    for number in allocated_on - {None}:
        yield _Device(number, cupy.cuda.Device(number).synchronize, lambda: True)
    if cupy.cuda.driver.ctxGetCurrent() > 0:
        device = cupy.cuda.Device()
        if device.id not in allocated_on:
            yield _Device(device.id, device.synchronize, lambda: not cupy.cuda.get_current_stream().done)


def _noting_allocations_of_cupy(note: Callable[[int], object]) -> contextlib.AbstractContextManager[object]:
    """`note` gets the number of the device. CuPy keeps no count."""
    base = getattr(getattr(sys.modules.get("cupy"), "cuda", None), "MemoryHook", None)
    if not isinstance(base, type):
        return contextlib.nullcontext()

    class Hook(base):  # type: ignore[misc, valid-type]
        name = "ortperf"

        def malloc_preprocess(self, **details: int) -> None:
            note(details["device_id"])

    return Hook()
