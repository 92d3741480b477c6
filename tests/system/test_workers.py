"""Real workers and real clocks. Verdicts here rest on gaps of several times."""

import os
import pty
import select
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.measure.sides import Side
from pytest_ortperf.system import host, leases
from pytest_ortperf.system.leases import Leases
from pytest_ortperf.targets.model.subject import ModelSubject
from pytest_ortperf.worker import values
from tests import graphs

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
two_cores = pytest.mark.skipif(host.usable_cores() < 2, reason="needs two cores")


@pytest.mark.parametrize("system", ["linux", "without fork"])
def test_a_real_regression_fails_and_its_reverse_improves(project, monkeypatch, system):
    monkeypatch.setattr(host, "CAN_FORK", host.CAN_FORK and system == "linux")
    project.write("fast.onnx", graphs.layers(2))
    project.write("slow.onnx", graphs.layers(24))
    flags = ["--ort-threads=max" if system != "linux" else "--ort-threads=1"]
    ran = project.pytest("--ort-model=slow.onnx", "--ort-against=fast.onnx", *flags)
    assert ran.outcome == (1, "regressed", "replay")
    if system == "linux":
        ran = project.pytest("--ort-model=fast.onnx", "--ort-against=slow.onnx", *flags)
        assert ran.outcome == (0, "improved", "replay")


SLOW_BUILD = """
import time, onnxruntime
run = onnxruntime.InferenceSession.run

def slow_run(*arguments):
    began = time.perf_counter()
    result = run(*arguments)
    end = began + 30 * (time.perf_counter() - began)
    while time.perf_counter() < end:
        pass
    return result

onnxruntime.InferenceSession.run = slow_run
"""


def test_a_slower_build_of_onnxruntime_is_not_taken_for_a_slower_machine(project):
    project.write("model.onnx", graphs.layers(4))
    project.gate()
    project.setenv(PYTHONPATH=project.write(project.outside / "site/sitecustomize.py", SLOW_BUILD).parent)
    assert project.gate().outcome == (1, "regressed", "stored")


def test_each_case_has_fresh_processes_and_only_its_own_variables(project, script, mischief):
    witness = project.outside / "witness"
    project.setenv(WATCHED="inherited", WITNESS=witness)
    project.model()
    assert project.gate("--ort-env=WATCHED=set,", f"--ort-option=custom_ops={mischief}").code == 0
    pids, seen = zip(*(line.split() for line in witness.read_text().splitlines()), strict=True)
    assert len(set(pids)) == len(pids) > 2 and str(os.getpid()) not in pids
    assert set(seen) == {"set", "unset"}
    assert "mischief" not in project.baseline_path().read_text()


@pytest.mark.extended
def test_a_worker_that_misbehaves_fails_only_its_own_case(project, mischief):
    project.model()
    flags = ["--ort-env=MISCHIEF=crash,memory,hang,flood,", f"--ort-option=custom_ops={mischief}"]
    ran = project.gate(*flags, "--ort-timeout=4", "--ort-max-time=0.01")
    cases = {case["axes"]["MISCHIEF"]: case for case in ran.cases.values()}
    for name, phrase in (("crash", "SIGSEGV"), ("memory", "out-of-memory killer"), ("hang", "limit of 4 s")):
        assert cases[name]["verdict"] == "error"
        assert phrase in cases[name]["message"] and "the last words" in cases[name]["message"]
    assert (ran.code, cases["flood"]["verdict"], cases["unset"]["verdict"]) == (1, "new", "new")
    assert len(project.records()) == 2


@linux
@two_cores
def test_threads_are_pinned_and_an_idle_side_is_stopped(project):
    machine, cores = Machine(project.root, offline=True), host.allowed_cores()[:2]
    values.save("feeds", [{"x": np.ones((64, 96), np.float32)}])
    subject = ModelSubject(
        runtime=machine.builds.get(),
        model=project.write("m.onnx", graphs.layers(1)),
        feeds=project.root / "feeds",
        threads=2,
    )
    try:
        with Side(machine.launcher, subject, cores) as side:
            side.start()
            side.pause()
            tasks = [int(task) for task in os.listdir(f"/proc/{side.worker.pid}/task")]
            assert {frozenset([core]) for core in cores} <= {frozenset(os.sched_getaffinity(task)) for task in tasks}
            for task in tasks:
                with open(f"/proc/{task}/stat") as file:
                    assert file.read().rpartition(") ")[2][0] == "T"
    finally:
        machine.close()


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        (
            {
                "proc/self/cgroup": "0::/a/b\n",
                "sys/fs/cgroup/a/cpu.max": "150000 100000\n",
                "sys/fs/cgroup/a/b/cpu.max": "max 100000\n",
            },
            1.5,
        ),
        (
            {
                "proc/self/cgroup": "3:cpu,cpuacct:/docker/1\n",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "200000\n",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000\n",
            },
            2,
        ),
        ({}, None),
    ],
)
def test_the_cgroup_quota_is_read(project, files, quota):
    for name, text in files.items():
        project.write(name, text)
    assert host.cpu_quota(project.root) == quota


def test_leases_never_share_a_core_or_a_device(project, monkeypatch):
    project.setenv(ORTPERF_LOCKS=project.outside / "locks")
    monkeypatch.setattr(host, "allowed_cores", lambda: [0, 1, 2, 3])
    monkeypatch.setattr(leases, "cores_of", lambda numbers: {number: leases.Core(number) for number in numbers})
    held, clashes, widest = [], [], []

    def work(count, device):
        leases = Leases()
        for _ in range(10):
            with leases.hold(count, device) as cores:
                mine = [*cores, device] if device else cores
                clashes.extend(set(mine) & set(held))
                held.extend(mine)
                widest.append(len(held) - len(mine))
                time.sleep(0.01)
                for item in mine:
                    held.remove(item)

    threads = [
        threading.Thread(target=work, args=wish) for wish in ((1, None), (1, "gpu"), (1, "gpu"), (2, None), (4, None))
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert len(widest) == 50 and not clashes
    assert max(widest) > 0, "cases that fit side by side run so"


def test_progress_shows_on_a_terminal(project):
    project.model()
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "pytest", "--ort-model=model.onnx", "--ort-threads=1"]
    shown = b""
    with subprocess.Popen(command, stdout=theirs, env=os.environ | {"TERM": "xterm"}):
        while b" passed" not in shown and select.select([ours], [], [], 60)[0]:
            shown += os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)
    assert b"measuring, run 2" in shown
