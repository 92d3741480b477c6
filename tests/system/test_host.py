"""What differs by operating system. These run on Linux, Windows and macOS, on real clocks and gaps of several times."""

import contextlib
import ctypes
import os
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

from pytest_ortperf.domain.text import shell_command
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.measure import turns
from pytest_ortperf.measure.sides import Side
from pytest_ortperf.system import host
from pytest_ortperf.targets.model.files import ModelReader
from pytest_ortperf.targets.model.places.cache import ModelCache
from pytest_ortperf.targets.model.subject import ModelSubject
from pytest_ortperf.versions.version import Cache
from pytest_ortperf.worker import messages, values
from tests import code_projects as code
from tests import graphs

windows = pytest.mark.skipif(sys.platform != "win32", reason="is about Windows")


def test_the_main_job(project):
    project.write("model.onnx", graphs.layers(2))
    ran = project.gate(separately=True)
    assert ran.outcome == (0, "new", "none"), ran.text
    assert ran.text.isascii() or sys.platform != "win32"
    project.write("model.onnx", graphs.layers(2, widened=0, seed=1))
    ran = project.gate("--ort-html=report.html", "--ort-markdown=report.md", separately=True)
    assert ran.outcome == (1, "regressed", "replay") and "MatMul" in ran.case["message"], ran.text
    assert project.gate("--ort-update").code == 0
    assert project.gate("--ort-stored-tolerance=500%").case["method"] == "stored"


def test_a_code_gate(project):
    source = "import time\ndef work():\n    time.sleep({})\n    return 42\n"
    code.start_on_the_real_clock(project, code=source.format(0.002))
    assert project.pytest(code.QUICKLY).outcome == (0, "new", "none")
    project.write("app.py", source.format(0.05))
    ran = project.pytest()
    assert ran.outcome == code.REGRESSED, ran.text


def test_a_test_that_crashes_or_hangs_fails_only_its_own_case_and_leaves_no_process(project):
    project.tests(f"""
        import os, subprocess, sys, time
        pytestmark = pytest.mark.ort_code

        def test_crashes(benchmark):
            benchmark(os._exit, 3)

        def test_hangs(benchmark):
            child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(200)"])
            open({str(project.outside / "pid")!r}, "w").write(str(child.pid))
            benchmark(time.sleep, 200)
        """)
    crashed, hung = project.pytest("--ort-timeout=15").cases.values()
    assert (crashed["verdict"], hung["verdict"]) == ("error", "error")
    assert "status 3" in crashed["message"] and "limit of 15 s" in hung["message"]
    assert has_ended(int((project.outside / "pid").read_text()))


def has_ended(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        for _ in range(200):
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
            time.sleep(0.05)
        return False
    return True


def test_long_calls_are_compared_in_slices(project, monkeypatch):
    monkeypatch.setattr(turns, "_SLICED_FROM_NS", 1)
    monkeypatch.setattr(turns, "_SLICE_S", 0.004)
    project.write("old.onnx", graphs.looping(2000))
    project.write("model.onnx", graphs.looping(6000))
    ran = project.gate("--ort-against=old.onnx")
    assert ran.outcome == (1, "regressed", "replay") and 1.5 < ran.case["ratio"] < 6


def test_memory_is_measured_in_bytes(project):
    project.write("model.onnx", graphs.layers(16, width=1024, rows=1))
    assert 40e6 < project.gate("--ort-method=replay").case["metrics"]["memory_bytes"] < 400e6


@pytest.mark.skipif(host.usable_cores() < 2, reason="needs two cores")
def test_an_idle_side_does_no_work_however_often_it_is_paused(project):
    values.save("feeds", [{"x": np.ones((64, 96), np.float32)}])
    with contextlib.closing(Machine(project.root, offline=True)) as machine:
        model = project.write("m.onnx", graphs.layers(1))
        subject = ModelSubject(runtime=machine.builds.get(), model=model, feeds=project.root / "feeds", threads=2)
        with Side(machine.launcher, subject, host.allowed_cores()[:2]) as side:
            side.start()
            assert side.threads == 2 or sys.platform == "darwin"
            side.pause()
            side.pause()
            request = messages.TimeCalls(1)
            side.worker.send(request)
            assert side.worker.poll(request, 0.5) is None
            side.resume()
            assert side.worker.receive(request, 30).times_ns


def test_a_model_in_onnxruntimes_own_format_is_cached(project):
    project.write("model.ort", b"\x1c\0\0\0ORTM" + bytes(100))
    cache = ModelCache(ModelReader(), Cache(1e9, lambda: project.outside))
    model = ModelReader().files(project.root / "model.ort")
    cache.keep(model)
    assert cache.get(model.digest).path.suffix == ".ort"


WORDS = ["--ort-threads=1,2", "-k", "[cpu-t1]", "my model (2).onnx", "a&b|c^d;e", "C:\\my models\\", "it's", "@a"]


def test_a_printed_command_reaches_the_program_as_it_was_meant(project):
    script = project.write("show.py", "import sys; print(sys.argv[1:])")
    command = shell_command([sys.executable, str(script), *WORDS])
    assert subprocess.check_output(command, shell=True, text=True, timeout=60).strip() == str(WORDS)


@windows
def test_a_thread_is_pinned():
    from pytest_ortperf.worker import host as worker_host

    kernel, cores = ctypes.WinDLL("kernel32"), host.allowed_cores()
    worker_host.confine(cores[-1:])
    all_cores = ctypes.c_size_t(sum(1 << core for core in cores))
    assert kernel.SetThreadAffinityMask(ctypes.c_void_p(-2), all_cores) == 1 << cores[-1]


@windows
def test_closing_a_job_ends_a_process_and_its_children():
    source = "import subprocess, sys; input(); print(subprocess.Popen([sys.executable]).pid, flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", source], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        end = host.hold_family(parent.pid)
        parent.stdin.write(b"\n")
        parent.stdin.flush()
        child = int(parent.stdout.readline())
        end()
        assert has_ended(parent.pid) and has_ended(child)


def test_a_child_whose_own_memory_may_not_be_read_counts_with_all_that_is_resident(monkeypatch):
    def refuse(process):
        raise psutil.AccessDenied

    monkeypatch.setattr(psutil.Process, "memory_full_info", refuse)
    assert host.private_bytes(os.getpid()) > 10e6
