"""A host that runs several CI containers: other gates with their own lock folders, test runs and installs.

On two cores, this keeps the load average at about five. In a tiny run, each kind of job runs once, and is small.
"""

import compileall
import contextlib
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import commands
import numpy as np
import planted
import script

JOBS = ("gate", "gate", "tests", "tests", "install")
LONGEST_S = 4 * 3600
WARM_UP_S = script.size(3, tiny=0)
FAMILIES = script.size(planted.FAMILIES, tiny=["tiny"])
TEST_COUNT = script.size(120, tiny=1)
PACKAGE = Path(np.__file__).parent / script.size(".", tiny="rec")
TESTS = """
import json, subprocess, sys, time
import numpy as np, pytest

@pytest.mark.parametrize("index", range({count}))
def test_something(index, tmp_path):
    values = np.random.default_rng(index).random((300 + 5 * index, 300))
    (tmp_path / "values.json").write_text(json.dumps(np.sort(values @ values.T)[:40].tolist()))
    if index % 10 == 0:
        subprocess.run([sys.executable, "-c", "import numpy"], check=True)
    time.sleep(0.02 * (index % 4 == 0))
"""


@contextlib.contextmanager
def running(jobs=JOBS):
    if not jobs:
        yield
        return
    with script.temporary_folder() as folder, contextlib.ExitStack() as stack:
        processes = []
        for index, job in enumerate(script.size(jobs, tiny=set(jobs))):
            processes.append(subprocess.Popen([sys.executable, __file__, job, folder / str(index)], process_group=0))
            stack.callback(end, processes[-1])
        time.sleep(WARM_UP_S)
        yield
        for process in processes:
            status = process.wait(commands.TIMEOUT_S) if script.IS_TINY else process.poll()
            if status:
                raise SystemExit("A job of the crowd failed, so these trials ran with less load than they should.")


def end(process):
    """With all that it has started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def gate(folder):
    for index, family in enumerate(FAMILIES):
        planted.write(folder / f"models/{index}.onnx", family, planted.BASE, random.randrange(2**32))
    threads = script.size("1,2", tiny="1")
    commands.pytest(folder, "--ort-model=models", f"--ort-threads={threads}", "--ort-update", "--ort-max-time=3")


def tests(folder):
    (folder / "test_something.py").write_text(TESTS.format(count=TEST_COUNT))
    commands.pytest(folder, *commands.PLAIN)


def install(folder):
    archive = shutil.make_archive(folder / "wheel", "zip", PACKAGE)
    shutil.unpack_archive(archive, folder / "site")
    compileall.compile_dir(folder / "site", force=True, quiet=2)
    shutil.rmtree(folder / "site")


def work(name, folder):
    job = {"gate": gate, "tests": tests, "install": install}[name]
    os.environ["TMPDIR"] = str(commands.new_project(folder))
    parent = os.getppid()
    deadline = time.monotonic() + LONGEST_S
    while os.getppid() == parent and time.monotonic() < deadline:
        job(folder)
        if script.IS_TINY:
            return
        time.sleep(random.uniform(0, 2))


if __name__ == "__main__":
    work(sys.argv[1], Path(sys.argv[2]))
