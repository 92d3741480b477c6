"""Work on a GPU through torch or CuPy, against stand-ins for them. tests/gpu has the real torch."""

import contextlib
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from pytest_ortperf.worker import messages, queued_work
from tests.worker.test_calls import benchmark

KERNEL_NS = 10**12


class Gpu:
    """Each kernel moves the clock on as it is waited for."""

    def __init__(self, monkeypatch):
        self.is_open = False
        self.allocations = 0
        self.queued = 0
        self.hooks = []
        self._waited_ns = 0
        now_ns = queued_work.now_ns
        monkeypatch.setattr(queued_work, "now_ns", lambda: now_ns() + self._take_waited_ns())

    def _take_waited_ns(self):
        waited_ns, self._waited_ns = self._waited_ns, 0
        return waited_ns

    def allocate(self):
        self.is_open = True
        self.allocations += 1
        for hook in self.hooks:
            hook.malloc_preprocess(device_id=1)

    def launch(self):
        self.queued += 1

    def synchronize(self, number=1):
        assert self.is_open and number == 1
        self._waited_ns += self.queued * KERNEL_NS
        self.queued = 0


def torch_on(gpu):
    cuda = SimpleNamespace(
        is_initialized=lambda: gpu.is_open,
        current_device=lambda: 0,
        device_count=lambda: 2,
        memory_reserved=lambda number: number,
        memory_stats=lambda number: {"allocation.all.allocated": gpu.allocations},
        current_stream=lambda number: SimpleNamespace(query=lambda: not gpu.queued),
        synchronize=gpu.synchronize,
    )
    return SimpleNamespace(cuda=cuda, backends=SimpleNamespace(mps=SimpleNamespace(is_available=lambda: False)))


def cupy_on(gpu):
    class MemoryHook(contextlib.AbstractContextManager):
        def __enter__(self):
            gpu.hooks.append(self)

        def __exit__(self, *details):
            gpu.hooks.remove(self)

    cuda = SimpleNamespace(
        driver=SimpleNamespace(ctxGetCurrent=lambda: int(gpu.is_open)),
        Device=lambda number=1: SimpleNamespace(id=1, synchronize=gpu.synchronize),
        get_current_stream=lambda: SimpleNamespace(done=not gpu.queued),
        MemoryHook=MemoryHook,
    )
    return SimpleNamespace(cuda=cuda)


@pytest.fixture(params=["torch", "cupy"])
def gpu(request, monkeypatch):
    gpu = Gpu(monkeypatch)
    monkeypatch.setitem(sys.modules, request.param, {"torch": torch_on, "cupy": cupy_on}[request.param](gpu))
    return gpu


def test_a_kernel_that_is_left_running_is_part_of_each_call(gpu):
    gpu.allocate()
    (first, turn), _ = benchmark(gpu.launch, messages.TimeCalls(3))
    assert (first.gpu, first.uses_a_device) == (1, True)
    assert [time // KERNEL_NS for time in first.times_ns + turn.times_ns] == [1] * 4


@pytest.mark.parametrize("was_open", [False, True])
def test_a_call_that_allocates_uses_the_gpu_although_it_leaves_no_work(gpu, was_open):
    gpu.is_open = was_open
    (first,), _ = benchmark(gpu.allocate)
    assert first.gpu == 1


@pytest.mark.parametrize("follows_a_gpu_test", [False, True])
def test_an_import_or_an_earlier_test_makes_no_gpu_test(gpu, follows_a_gpu_test):
    if follows_a_gpu_test:
        gpu.allocate()
        gpu.launch()
    (first,), _ = benchmark(lambda: None)
    assert (first.gpu, first.uses_a_device, gpu.is_open) == (None, False, follows_a_gpu_test)


def test_work_that_only_a_later_call_queues_still_counts(gpu):
    gpu.allocate()
    calls = iter([lambda: None, gpu.launch])
    (_, turn), _ = benchmark(lambda: next(calls)(), messages.TimeCalls(1))
    assert turn.times_ns[0] // KERNEL_NS == 1


def test_apples_gpu_is_waited_for(monkeypatch):
    gpu = Gpu(monkeypatch)
    gpu.allocate()
    torch = SimpleNamespace(
        cuda=SimpleNamespace(is_initialized=lambda: False),
        backends=SimpleNamespace(mps=SimpleNamespace(is_available=lambda: True)),
        mps=SimpleNamespace(current_allocated_memory=lambda: 1, synchronize=gpu.synchronize),
    )
    monkeypatch.setitem(sys.modules, "torch", torch)
    (first,), _ = benchmark(gpu.launch)
    assert (first.gpu, first.uses_a_device, first.times_ns[0] // KERNEL_NS) == (None, True, 1)


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_mock_of_a_library_has_no_gpu(monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, mock.MagicMock())
    (first,), _ = benchmark(lambda: None)
    assert not (first.uses_a_device or first.has_an_open_device)
