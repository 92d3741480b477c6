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


@functools.lru_cache(maxsize=4)
def _workload(rows: int, width: int, layers: int) -> Callable[[], object]:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(graphs.matmul_chain(rows, width, layers), options, ["CPUExecutionProvider"])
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
    """Times on the slowest of the cores, since that one holds up a parallel call."""
    workloads = {
        "compute": _workload(128, 128, 4),
        "memory": _workload(1, int((working_bytes / 4) ** 0.5), 1),
    }
    times = dict.fromkeys(workloads, 0.0)
    for core in cores:
        host.confine([core])
        for name, call in workloads.items():
            times[name] = max(times[name], _best_ns(call, window_ns, _LEAST_CALLS[name]))
    return times
