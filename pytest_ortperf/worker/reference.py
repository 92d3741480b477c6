"""Two fixed workloads that tell a busy machine from a slow model.

Baselines store their times, so what they compute must never change.
"""

from __future__ import annotations

import functools
import time
from typing import Callable

import numpy as np
import onnxruntime as ort

from . import graphs, host

_WINDOWS = 3
# Weights take many calls to settle in the shared cache, and until then a busy cache looks like an idle one.
_LEAST_CALLS = {"compute": 0, "memory": 30}


def _workload(cores: list[int], rows: int, width: int, layers: int) -> Callable[[], object]:
    """Made afresh each time: its threads end with it, and no one layout in memory biases every reading."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = len(cores)
    earlier = set(host.thread_ids())
    session = ort.InferenceSession(graphs.matmul_chain(rows, width, layers), options, ["CPUExecutionProvider"])
    host.pin_new_threads(earlier, cores)
    feed = {"x": np.ones((rows, width), np.float32), "w": np.full((width, width), 1 / width, np.float32)}
    return functools.partial(session.run, None, feed)


def _best_ns(call: Callable[[], object], window_ns: int, least_calls: int) -> float:
    """A window as long as the model's call is interrupted as often as that call is."""
    call()
    times: list[float] = []
    while len(times) < _WINDOWS or least_calls > 0:
        start, calls = time.perf_counter_ns(), 0
        while True:
            call()
            calls += 1
            elapsed = time.perf_counter_ns() - start
            if elapsed >= window_ns:
                break
        times.append(elapsed / calls)
        least_calls -= calls
    return min(times)


def measure(cores: list[int], window_ns: int, working_bytes: int) -> dict[str, float]:
    """On all the cores at once, as the model runs: two virtual cores can be fast alone and slow together."""
    shapes = {"compute": (128, 128, 4), "memory": (1, int((working_bytes / 4) ** 0.5), 1)}
    return {name: _best_ns(_workload(cores, *shape), window_ns, _LEAST_CALLS[name]) for name, shape in shapes.items()}
