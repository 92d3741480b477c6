"""Time that other work takes is never the evidence against a case."""

import os
import subprocess
import sys
import time

import pytest

from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.system import host
from pytest_ortperf.worker import clocks, reference
from pytest_ortperf.worker.host import CallWaits
from pytest_ortperf.worker.messages import ProbeCores

two_cores = pytest.mark.skipif(host.usable_cores() < 2, reason="needs two cores")
linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def gate(project, threads, *flags):
    return project.pytest("--ort-model=model.onnx", f"--ort-threads={threads}", *flags)


@pytest.mark.parametrize(("factor", "outcome"), [(1, (0, "ok", "stored")), (1.5, (1, "regressed", "stored"))])
def test_one_threads_waits_are_left_out_of_its_times(project, script, factor, outcome):
    project.model(1.0)
    gate(project, 1)
    script.taken, script.factor = lambda load: 0.7, lambda load, call: factor
    ran = gate(project, 1)
    assert ran.outcome == outcome
    assert ran.case["latency_ms"]["median"] == ran.case["ratio"] == pytest.approx(factor)


@two_cores
def test_several_threads_on_a_busy_machine_are_not_judged_and_not_watched_for_long(project, script):
    project.model(1.0)
    gate(project, 2)
    script.taken, began = lambda load: 0.5, script.seconds
    ran = gate(project, 2)
    assert ran.outcome == (0, "inconclusive", "stored")
    assert ran.case["checks"][0]["reason"] == "machine_busy" and "too busy to judge" in ran.case["message"]
    assert script.seconds - began < 3


@two_cores
@pytest.mark.parametrize(("factor", "verdict"), [(1, "ok"), (2, "regressed")])
def test_a_few_disturbed_runs_change_no_verdict(project, script, factor, verdict):
    project.model(1.0)
    gate(project, 2)
    first = len(script.loads)
    script.taken = lambda load: 0.6 * ((load["index"] - first) % 4 == 0)
    script.factor = lambda load, call: factor
    assert gate(project, 2).case["verdict"] == verdict


@two_cores
@pytest.mark.parametrize(
    ("threads", "factor", "verdict"),
    [(1, 1.5, "regressed"), (2, 1.5, "inconclusive"), (2, 1.8, "regressed"), (1, 0.7, "improved"), (2, 0.7, "ok")],
)
def test_stored_times_of_several_threads_allow_for_cores_that_have_moved(project, script, threads, factor, verdict):
    project.model(1.0)
    gate(project, threads)
    script.factor = lambda load, call: factor
    ran = gate(project, threads)
    assert ran.case["verdict"] == verdict
    if verdict == "inconclusive":
        assert ran.case["checks"][0]["reason"] == "cores_may_differ" and "1.00 ms -> 1.50 ms" in ran.case["message"]


@two_cores
@pytest.mark.parametrize(("taken", "outcome"), [(0.5, (0, "inconclusive")), (0.05, (1, "over_budget"))])
def test_a_budget_of_several_threads_is_not_judged_on_a_busy_machine(project, script, taken, outcome):
    project.model(3.0)
    script.taken = lambda load: taken
    assert gate(project, 2, "--ort-budget=median=2ms").outcome[:2] == outcome


def test_a_load_that_waited_for_its_core_is_not_judged(project, script):
    project.model(1.0)
    gate(project, 1, "--ort-tolerance=load=25%")
    script.taken, script.load_ms = lambda load: 0.7, lambda load: 15.0
    assert gate(project, 1, "--ort-tolerance=load=25%").outcome == (0, "inconclusive", "stored")


@two_cores
def test_times_recorded_on_a_busy_machine_get_a_note_if_they_are_too_long(project, script):
    project.model(1.0)
    script.taken = lambda load: 0.5
    assert "stored times are too long" in gate(project, 2).text
    assert "stored times are too long" not in gate(project, 1).text


@pytest.mark.parametrize(("busy", "kind", "machine"), [(1, "fastest call", 1), (1.5, "fastest call", 1.5)])
def test_the_printed_change_is_that_of_the_printed_times(project, script, busy, kind, machine):
    project.model(2.0)
    gate(project, 1)
    script.busy, script.factor = busy, lambda load, call: 1.1 if call % 4 == 0 else 1.2
    ran = gate(project, 1, "-v")
    times = ran.case["comparisons"]["median"]["times"]
    assert (times["of"], times["machine"]) == (kind, pytest.approx(machine, rel=1e-3))
    assert times["new_ms"] / times["old_ms"] / machine == pytest.approx(ran.case["ratio"], rel=1e-3)
    (row,) = [line for line in ran.text.splitlines() if "+10.0%" in line and "  ok (" in line]
    assert f"{'~' * (busy != 1)}{2 * busy:.2f} ms -> {2.2 * busy:.2f} ms" in row and kind in row
    assert ("it was 2.00 ms when the machine was 1.50 times faster" in row) == (busy != 1)


@two_cores
def test_a_crowded_replay_says_how_little_it_knows(project, script):
    project.model(1.0, "old.onnx")
    project.model(1.0, note="new bytes")
    script.taken = lambda load: 0.6
    ran = gate(project, 2, "--ort-against=old.onnx", "--ort-max-time=1")
    assert ran.outcome == (0, "inconclusive", "replay") and ran.case["ratio_high"] > 1.1


@linux
def test_the_system_shows_how_long_a_call_waited_for_its_core():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    rivals = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(3)]
    try:
        with CallWaits() as waits:
            began, cpu_began = time.perf_counter_ns(), time.thread_time_ns()
            while time.thread_time_ns() - cpu_began < 50e6:
                pass
            waits.after(elapsed := time.perf_counter_ns() - began)
    finally:
        os.sched_setaffinity(0, allowed)
        for rival in rivals:
            rival.kill()
            rival.wait()
    assert 45e6 < elapsed - waits.waits_ns[0] < elapsed / 2


@linux
def test_a_probe_whose_every_call_is_interrupted_does_not_read_as_idle(monkeypatch):
    """Three calls that each compute for 3 ms, and take 15 ms."""
    monkeypatch.setattr(clocks, "now_ns", iter([0, 15_000_000, 30_000_000, 45_000_000]).__next__)
    monkeypatch.setattr(clocks, "thread_ns", iter([0, 9_000_000]).__next__)
    assert reference.probe(ProbeCores([min(os.sched_getaffinity(0))])).share == pytest.approx(0.8)


@linux
def test_a_probe_shows_how_much_of_a_core_others_take(project, request):
    machine, core = Machine(project.root, offline=True), min(os.sched_getaffinity(0))
    request.addfinalizer(machine.close)
    worker = machine.reference_worker(machine.builds.get())
    rivals = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(3)]
    try:
        for rival in rivals:
            os.sched_setaffinity(rival.pid, [core])
        shares = [worker.ask(ProbeCores([core]), 60).share for _ in range(5)]
    finally:
        for rival in rivals:
            rival.kill()
            rival.wait()
    assert 0.3 < sorted(shares)[2] < 1
