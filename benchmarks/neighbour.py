"""A noisy neighbour: a process that streams memory in bursts, on whichever core it likes."""

import contextlib
import os
import random
import subprocess
import sys
import time

LONGEST_S = 4 * 3600


@contextlib.contextmanager
def running(wanted=True):
    process = subprocess.Popen([sys.executable, __file__]) if wanted else None
    try:
        yield
    finally:
        if process:
            process.kill()
            process.wait()


def stream():
    import numpy as np

    source = np.ones(128 << 20, np.uint8)
    target = np.empty_like(source)
    parent, end = os.getppid(), time.monotonic() + LONGEST_S
    while os.getppid() == parent and time.monotonic() < end:
        burst_end = time.monotonic() + random.uniform(0.1, 1.0)
        while time.monotonic() < burst_end:
            np.copyto(target, source)
        time.sleep(random.uniform(0.1, 1.0))


if __name__ == "__main__":
    stream()
