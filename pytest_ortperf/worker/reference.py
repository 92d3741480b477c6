"""Fixed work that tells about the machine, whatever the user's model is.

`measure` times two references that tell a busy machine from a slow model: one is bound by compute, and one by memory.
Baselines store their times, so what they compute must never change. They run on numpy, since a reference that ran
on onnxruntime would slow down together with a bad build of it.

`probe` sees how much of some cores other processes take. `matmul_chain` is a small model to try a provider with.
"""

from __future__ import annotations

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Callable

import numpy as np

from . import clocks, host
from .messages import ProbeCores, ReferenceResults, Taken, TimeReferences

_WINDOWS = 3
# Weights take many calls to settle in the shared cache, and until then a busy cache looks like an idle one.
_CALLS_TO_SETTLE = 30
_COMPUTE_WIDTH = 128
# A scheduler gives a rival its turn within some milliseconds, and that turn lasts a millisecond or more.
_PROBE_NS = 40_000_000
_INTERRUPTED_NS = 1_000_000


def measure(request: TimeReferences) -> ReferenceResults:
    """On all the cores at once, as the model runs: two virtual cores can be fast alone and slow together."""
    cores = request.cores
    memory_width = int((request.working_bytes / len(cores) / 4) ** 0.5)
    return ReferenceResults(
        compute_ns=_product_ns(cores, _COMPUTE_WIDTH, _COMPUTE_WIDTH, request.window_ns, least_calls=0),
        memory_ns=_product_ns(cores, 1, memory_width, request.window_ns, least_calls=_CALLS_TO_SETTLE),
    )


def _product_ns(cores: list[int], rows: int, width: int, window_ns: int, least_calls: int) -> float:
    """The time of one matrix product on the slowest core, while every core computes one."""

    def work(together: threading.Barrier) -> float:
        left = _aligned(rows, width)
        weights = _aligned(width, width)
        result = _aligned(rows, width)
        start = clocks.now_ns()
        np.matmul(left, weights, out=result)
        first_ns = max(1, clocks.now_ns() - start)

        # One call does a stack of products that all use the same memory. Separate calls would each wait for
        # Python's lock, which the other cores' threads want too.
        count = max(1, min(64, window_ns // first_ns))
        stack = np.broadcast_to(left, (count, rows, width))
        results = np.lib.stride_tricks.as_strided(result, stack.shape, (0, *result.strides))

        together.wait()
        call = functools.partial(np.matmul, stack, weights, out=results)
        return _best_ns(call, window_ns, least_calls // count) / count

    return _most_on(cores, work)


def _best_ns(call: Callable[[], object], window_ns: int, least_calls: int) -> float:
    """The mean time of a call in the best of several windows.

    A window as long as the model's call is interrupted as often as that call is. Waits for a core are left out, as
    they are of the model's calls.
    """
    call()
    times: list[float] = []
    with host.CallWaits() as waits:
        while len(times) < _WINDOWS or least_calls > 0:
            start = clocks.now_ns()
            calls = 0
            while True:
                call()
                calls += 1
                elapsed = clocks.now_ns() - start
                if elapsed >= window_ns:
                    break
            waits.after(elapsed)
            times.append((elapsed - waits.waits_ns[-1]) / calls)
            least_calls -= calls
    return min(times)


def probe(request: ProbeCores) -> Taken:
    """It runs when the measured process has ended, so it can't take that process's own threads for others."""

    def share_taken(together: threading.Barrier) -> float:
        matrix = _aligned(2 * _COMPUTE_WIDTH, 2 * _COMPUTE_WIDTH)
        together.wait()
        cpu_began_ns = clocks.thread_ns()
        moments = [clocks.now_ns()]
        while moments[-1] - moments[0] < _PROBE_NS:
            np.matmul(matrix, matrix)
            moments.append(clocks.now_ns())

        calls_ns = np.diff(moments)
        # On a slow and crowded core, even the fastest call is interrupted. The processor's time is then the measure.
        cpu_ns = clocks.thread_ns() - cpu_began_ns
        undisturbed_ns = min(float(calls_ns.min()), cpu_ns / len(calls_ns))
        delays_ns = calls_ns - undisturbed_ns
        return float(delays_ns[delays_ns > _INTERRUPTED_NS].sum() / calls_ns.sum())

    return Taken(_most_on(request.cores, share_taken))


def _most_on(cores: list[int], work: Callable[[threading.Barrier], float]) -> float:
    """The largest result of `work` on a thread for each core. The barrier lets them start at the same time."""
    together = threading.Barrier(len(cores))

    def work_on(core: int) -> float:
        host.confine([core])
        return work(together)

    with ThreadPoolExecutor(len(cores)) as pool:
        return max(pool.map(work_on, cores))


def _aligned(rows: int, width: int) -> np.ndarray:
    """A matrix of ones that starts on a cache line. Its speed would otherwise depend on where it happened to land."""
    buffer = np.ones(rows * width + 16, np.float32)
    start = -buffer.ctypes.data % 64 // 4
    return buffer[start : start + rows * width].reshape(rows, width)


# A small model, encoded here since a worker has no onnx package. The numbers of the fields are those of onnx.proto.


def matmul_chain(rows: int, width: int, layers: int = 1) -> bytes:
    """`x` [rows, width], multiplied `layers` times by the input `w` [width, width]."""
    names = ["x", *(f"y{index}" for index in range(layers))]
    nodes = [
        _field(1, names[index]) + _field(1, "w") + _field(2, names[index + 1]) + _field(4, "MatMul")
        for index in range(layers)
    ]
    graph = (
        b"".join(_field(1, node) for node in nodes)
        + _field(2, "chain")
        + _field(11, _float_tensor("x", (rows, width)))
        + _field(11, _float_tensor("w", (width, width)))
        + _field(12, _float_tensor(names[-1], (rows, width)))
    )
    ir_version = _field(1, 8)
    opset = _field(8, _field(2, 13))
    return ir_version + _field(7, graph) + opset


def _float_tensor(name: str, shape: tuple[int, ...]) -> bytes:
    dims = b"".join(_field(1, _field(1, size)) for size in shape)
    tensor_type = _field(1, 1) + _field(2, dims)
    return _field(1, name) + _field(2, _field(1, tensor_type))


def _field(number: int, value: int | str | bytes) -> bytes:
    """One field of a protobuf message."""
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _varint(number: int) -> bytes:
    """Seven bits to a byte, the lowest first. The top bit says that more follow."""
    if number <= 0x7F:
        return bytes([number])
    return bytes([number & 0x7F | 0x80]) + _varint(number >> 7)
