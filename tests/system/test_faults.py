"""Each fault ends with the old or the new baseline whole, no stray process, and a clear message."""

import errno
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from pytest_ortperf.system import files
from tests import code_projects as code
from tests import graphs

SIGNALS = [signal.SIGKILL, signal.SIGINT, signal.SIGTERM]


def wait_until(condition):
    for _ in range(3000):
        result = condition()
        if result:
            return result
        time.sleep(0.01)
    raise AssertionError("it never happened")


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("number", SIGNALS, ids=lambda number: number.name)
def test_a_signal_while_a_side_is_suspended_leaves_no_process(project, number):
    project.write("model.onnx", graphs.layers(8))
    flags = ["--ort-model=model.onnx", "--ort-threads=default"]
    project.pytest(*flags, "--ort-max-time=0.01")
    before = project.baseline_path().read_bytes()
    project.write("model.onnx", graphs.layers(8, seed=1))
    command = [sys.executable, "-m", "pytest", *flags, "--ort-update", "--ort-tolerance=0%"]

    def stopped_family():
        family = psutil.Process(run.pid).children(recursive=True)
        if len(family) >= 3 and any(is_running(process) and process.status() == "stopped" for process in family):
            return family
        return None

    with subprocess.Popen(
        command, stdout=subprocess.PIPE, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as run:
        family = wait_until(lambda: _ignoring_ended(stopped_family))
        run.send_signal(number)
        output = run.communicate(timeout=60)[0]
    wait_until(lambda: not any(map(is_running, family)))
    assert project.baseline_path().read_bytes() == before
    assert number == signal.SIGKILL or (run.returncode == 2 and b"KeyboardInterrupt" in output)


SERVED = """
import subprocess, sys

@pytest.fixture
def server():
    with subprocess.Popen([sys.executable, "-c", "import time; time.sleep(200)"], start_new_session=True) as process:
        yield
        process.kill()

@pytest.mark.ort_code
def test_work(benchmark, server):
    import app
    benchmark(app.work)
"""


@pytest.mark.extended
@pytest.mark.parametrize("number", SIGNALS, ids=lambda number: number.name)
def test_a_signal_leaves_no_server_of_a_fixture_suspended(project, number):
    code.start_on_the_real_clock(project).tests(SERVED)
    project.commit()
    project.write("app.py", code.sleeping(more="# edited"))
    temporary = project.outside / "tmp"
    temporary.mkdir()
    project.setenv(TMPDIR=temporary)

    def suspended_server():
        family = psutil.Process(run.pid).children(recursive=True)
        servers = [child for child in family if is_running(child) and "time.sleep(200)" in " ".join(child.cmdline())]
        return family if any(server.status() == "stopped" for server in servers) else None

    with subprocess.Popen(
        [sys.executable, "-m", "pytest", "--ort-against=git:HEAD"],
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as run:
        family = wait_until(lambda: _ignoring_ended(suspended_server))
        run.send_signal(number)
        run.communicate(timeout=60)
    wait_until(lambda: not any(map(is_running, family)))
    assert number == signal.SIGKILL or not list(temporary.glob("ortperf*"))


STARTS_A_SERVER_UNSEEN = """
import os, subprocess, sys
from pytest_ortperf.targets.code import process

earlier = process.running_now()
server = "import subprocess; print(subprocess.Popen(['sleep', '200'], start_new_session=True).pid, flush=True)"
marked = os.environ | {"MARK": str(os.getpid())}
leader = subprocess.Popen([sys.executable, "-c", server], env=marked, process_group=0)
family = process.Family(leader.pid, earlier, ("MARK", marked["MARK"]))
input()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_server_that_was_never_seen_ends_when_we_are_killed():
    command = [sys.executable, "-c", STARTS_A_SERVER_UNSEEN]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        server = psutil.Process(int(run.stdout.readline()))
        run.kill()
    wait_until(lambda: not is_running(server))


def _ignoring_ended(look):
    try:
        return look()
    except psutil.NoSuchProcess:
        return None


@pytest.fixture
def changed(project, script):
    project.model(1.0)
    project.gate()
    project.commit()
    project.model(2.0)
    return project


@pytest.mark.parametrize(
    ("call", "code"), [("fsync", errno.ENOSPC), ("replace", errno.EROFS)], ids=["full", "read-only"]
)
def test_a_baseline_that_cannot_be_written_stays_whole(changed, monkeypatch, call, code):
    def refuse(*arguments):
        raise OSError(code, os.strerror(code))

    before = changed.snapshot()
    monkeypatch.setattr(files.os, call, refuse)
    ran = changed.gate("--ort-update", report=False)
    assert ran.code == 1 and f"Not recorded. Can't write {changed.baseline_path()}: {os.strerror(code)}" in ran.text
    assert changed.snapshot() == before


def test_a_cache_that_cannot_be_written_does_not_stop_the_gate(changed):
    changed.setenv(ORTPERF_CACHE=changed.write(changed.outside / "a file", "") / "cache")
    ran = changed.gate("--ort-update")
    assert ran.outcome == (0, "regressed", "replay") and "couldn't be cached" in ran.text


def test_a_damaged_cache_entry_is_replaced(changed):
    (entry,) = changed.cache.glob("models/*/*.onnx")
    entry.write_bytes(graphs.costing(2.0, note="not what was recorded").SerializeToString())
    assert changed.gate().outcome == (1, "regressed", "replay")
    assert b"cost=1.0;" in entry.read_bytes()


def test_a_model_that_changes_during_the_run_is_not_recorded(changed, script):
    before = changed.baseline_path().read_bytes()

    def rewrite_the_model(load, call):
        if not call:
            changed.model(2.0, note=str(load["index"]))
        return 1

    script.factor = rewrite_the_model
    ran = changed.gate("--ort-update")
    assert ran.outcome == (1, "error", "none") and "changed while it was being measured" in ran.case["message"]
    assert changed.baseline_path().read_bytes() == before


def test_an_update_does_not_excuse_an_old_model_that_was_killed(changed, script):
    changed.git("switch", "-c", "slower")
    assert changed.gate("--ort-update").case["accepted"]
    changed.commit()
    script.become("a machine with no stored times")
    script.kills = lambda load: load["cost"] == 1
    ran = changed.gate("--ort-base=main")
    assert (ran.code, ran.case["accepted"]) == (1, False) and "SIGKILL" in ran.text


def test_an_old_model_that_no_longer_loads_is_incomparable(project, script):
    project.write("old.onnx", graphs.parsed("g (float[1, 4] x) => (float[1, 4] y) { y = NoSuchOperator(x) }"))
    project.model()
    ran = project.gate("--ort-against=old.onnx")
    assert ran.outcome == (1, "incomparable", "none") and "NoSuchOperator" in ran.case["message"]
    assert project.pytest("--ort-model=old.onnx", "--ort-threads=1").outcome == (1, "error", "none")
