"""A noisy neighbour: a process that streams memory in bursts, on whichever core it likes."""

import contextlib
import os
import random
import subprocess
import sys
import time

import script

LONGEST_S = 4 * 3600
STREAMED_BYTES = script.size(128 << 20, tiny=1 << 10)
BURST_S = script.size((0.1, 1.0), tiny=(0.001, 0.001))


@contextlib.contextmanager
def running(wanted=True):
    if not wanted:
        yield
        return
    process = subprocess.Popen([sys.executable, __file__])
    try:
        yield
        if process.poll() is not None:
            raise SystemExit("The neighbour ended early, so these trials ran without it.")
    finally:
        process.kill()
        process.wait()


def stream():
    import numpy as np

    source = np.ones(STREAMED_BYTES, np.uint8)
    target = np.empty_like(source)
    parent = os.getppid()
    end = time.monotonic() + LONGEST_S
    while os.getppid() == parent and time.monotonic() < end:
        burst_end = time.monotonic() + random.uniform(*BURST_S)
        while time.monotonic() < burst_end:
            np.copyto(target, source)
        time.sleep(random.uniform(0.1, 1.0))


if __name__ == "__main__":
    stream()
