"""A host that runs several CI containers: other gates with their own lock folders, test runs and installs.

On two cores, this keeps the load average at about five.
"""

import compileall
import contextlib
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import commands
import numpy as np
import planted

JOBS = ("gate", "gate", "tests", "tests", "install")
LONGEST_S = 4 * 3600
TESTS = """
import json, subprocess, sys, time
import numpy as np, pytest

@pytest.mark.parametrize("index", range(120))
def test_something(index, tmp_path):
    values = np.random.default_rng(index).random((300 + 5 * index, 300))
    (tmp_path / "values.json").write_text(json.dumps(np.sort(values @ values.T)[:40].tolist()))
    if index % 10 == 0:
        subprocess.run([sys.executable, "-c", "import numpy"], check=True)
    time.sleep(0.02 * (index % 4 == 0))
"""


@contextlib.contextmanager
def running(jobs=JOBS):
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            subprocess.Popen([sys.executable, __file__, job, f"{folder}/{index}"], process_group=0)
            for index, job in enumerate(jobs)
        ]
        try:
            time.sleep(3 * bool(jobs))
            yield
        finally:
            for process in processes:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def gate(folder):
    for index, family in enumerate(planted.FAMILIES):
        planted.write(folder / f"models/{index}.onnx", family, planted.BASE, random.randrange(2**32))
    commands.pytest(folder, "--ort-model=models", "--ort-threads=1,2", "--ort-update", "--ort-max-time=3")


def tests(folder):
    (folder / "test_something.py").write_text(TESTS)
    commands.pytest(folder, "-p", "no:ortperf")


def install(folder):
    archive = shutil.make_archive(folder / "wheel", "zip", Path(np.__file__).parent)
    shutil.unpack_archive(archive, folder / "site")
    compileall.compile_dir(folder / "site", force=True, quiet=2)
    shutil.rmtree(folder / "site")


def work(job, folder):
    os.environ |= {"TMPDIR": str(commands.new_project(folder))}
    parent, end = os.getppid(), time.monotonic() + LONGEST_S
    while os.getppid() == parent and time.monotonic() < end:
        {"gate": gate, "tests": tests, "install": install}[job](folder)
        time.sleep(random.uniform(0, 2))


if __name__ == "__main__":
    work(sys.argv[1], Path(sys.argv[2]))
