"""The processes of a code case: fair turns, bad tests, and other plugins."""

import csv
import socket
import time

import psutil
import pytest

from tests import code_projects as code
from tests.code_projects import REPLAYED, SLOW, TENFOLD, TEST, against_head, notes_of, sleeping

pytestmark = pytest.mark.extended
BAD_TESTS = {
    "raises": ("benchmark(lambda: 1 / 0)", "ZeroDivisionError"),
    "raises_later": ("calls = iter(range(30)); benchmark(lambda: next(calls))", "StopIteration"),
    "hangs_in_a_call": ("benchmark(time.sleep, 1000)", "one call took longer than the limit of 3 s"),
    "hangs_before": ("time.sleep(1000)", "setting the test up took longer"),
    "hangs_after": ("benchmark(int); time.sleep(1000)", "the rest of the test took longer"),
    "hangs_and_ignores_signals": ("signal.signal(2, signal.SIG_IGN); time.sleep(1000)", "took longer"),
    "exits": ("benchmark(sys.exit, 3)", "SystemExit: 3"),
    "exits_at_once": ("benchmark(os._exit, 0)", "its process exited"),
    "crashes": ("benchmark(os.abort)", "SIGABRT"),
    "never_calls": ("pass", "never called benchmark()"),
    "calls_twice": ("benchmark(int); benchmark(int)", "Fixture can only be used once"),
    "prints_a_gigabyte": ("benchmark(lambda: [print('x' * 10**6) for _ in range(1000)])", "printed more than"),
    "reads_stdin": ("benchmark(input)", "can't read from stdin"),
}


def test_bad_tests_fail_alone_and_leave_no_process(project):
    pids = project.outside / "pids"
    header = f"""
import os, signal, subprocess, sys, time

@pytest.fixture(autouse=True)
def leaves_a_child():
    child = subprocess.Popen(["sleep", "1000"], start_new_session=True)
    with open({str(pids)!r}, "a") as file:
        print(os.getpid(), child.pid, file=file)

"""
    bodies = {name: body for name, (body, _) in BAD_TESTS.items()} | {"good": "benchmark(print, 'x' * 1000)"}
    code.start_on_the_real_clock(project).tests(
        header + "".join(f"def test_{name}(benchmark): {body}\n" for name, body in bodies.items())
    )
    ran = project.pytest("--ort-code", "--ort-timeout=3s", separately=True)
    cases = {case_id.partition("::test_")[2]: case for case_id, case in ran.cases.items()}
    for name, (_, cause) in BAD_TESTS.items():
        assert (cases[name]["verdict"], cases[name]["failed"]) == ("error", True), name
        assert cause in cases[name]["message"], name
    assert f"{len(BAD_TESTS)} failed, 1 passed" in ran.text
    assert list(project.records(TEST)) == ["test_it.py::test_good"]
    assert len(ran.text) < 100_000
    assert not [pid for pid in map(int, pids.read_text().split()) if is_running(pid)]


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_skips_and_expected_failures_are_pytests_own(project):
    code.start(project).tests(
        """
        def test_skips(benchmark):
            pytest.skip("no data today")

        @pytest.mark.skipif(True, reason="not here")
        def test_is_marked(benchmark): pass

        @pytest.mark.xfail(reason="known")
        def test_fails(benchmark):
            assert benchmark(int)
        """
    )
    ran = project.pytest("--ort-code", "-rs")
    assert "2 skipped, 1 xfailed" in ran.text
    assert "no data today" in ran.text
    assert not (project.root / "baselines").exists()


def test_the_idle_sides_threads_and_children_are_suspended(project):
    """Each side has a thread and a child that keep writing to one file. A call fails if the other side's did."""
    ticks = str(project.outside / "ticks")
    ticking = f"""
        import os, threading, time
        def tick(side):
            for _ in range(60_000):
                with open({ticks!r}, "a") as file:
                    file.write(f"{{side}}\\n")
                time.sleep(0.001)

        def start():
            side = os.getpid()
            if os.fork() == 0:
                os.setsid()
                tick(side)
                os._exit(0)
            threading.Thread(target=tick, args=(side,), daemon=True).start()
            time.sleep(0.05)

        def work():
            time.sleep(0.005)
            with open({ticks!r}) as file:
                file.seek(0, os.SEEK_END)
                time.sleep(0.005)
                assert set(file.read().split()) <= {{str(os.getpid())}}
            return 42
        """
    code.start_on_the_real_clock(project, code=ticking)
    project.write(TEST, code.benchmark_of().replace("    assert", "    app.start()\n    assert"))
    project.commit()
    project.write("app.py", ticking + "# edited")
    ran = against_head(project)
    assert ran.outcome == REPLAYED, ran.text
    assert ran.case["notes"] == []


@pytest.mark.parametrize("held", ["a port", "a lock"])
def test_sides_that_clash_take_turns_alone(project, held):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    holding = {
        "a port": f"socket.create_server(('127.0.0.1', {port}))",
        "a lock": f"filelock.FileLock({str(project.outside / 'lock')!r})",
    }
    fixture = f"""
        import filelock, pytest, socket
        @pytest.fixture(autouse=True)
        def held():
            with {holding[held]}:
                yield
        """
    code.start(project).write("conftest.py", fixture)
    project.commit()
    project.write("app.py", sleeping(SLOW))
    ran = against_head(project)
    assert ran.outcome_and_ratio == TENFOLD, ran.text
    assert "ran one after the other" in notes_of(ran)


def test_a_long_call_that_waits_is_timed_whole_and_alike_on_both_sides(project):
    """On the real clock. A busy machine delays a wake-up by milliseconds, which is little beside such a call."""
    code.start_on_the_real_clock(project, code=sleeping(150)).commit()
    project.write("app.py", sleeping(150, "# edited"))
    ran = against_head(project)
    assert ran.outcome == REPLAYED
    for side in ("old", "new"):
        fastest_ms = ran.case["distribution_ms"][side][0]
        assert 150 <= fastest_ms < 190
    assert 0.75 < ran.case["ratio"] < 1 / 0.75


def test_memory_budgets_and_reports(project):
    holding = """
        import functools
        kept = functools.cache(lambda: b"x" * {})
        def work(plain=work):
            return kept() and plain()
        """
    code.start(project, code=sleeping(1, holding.format(20_000_000))).commit()
    project.write("app.py", sleeping(1, holding.format(200_000_000)))
    files = {kind: project.outside / f"report.{kind}" for kind in ("html", "markdown", "csv")}
    # Not a budget of time, which other tests beside this one could make too busy to judge.
    limits = ("--ort-tolerance=memory=50%", "--ort-budget=memory=100MB")
    ran = against_head(project, *limits, *(f"--ort-{kind}={path}" for kind, path in files.items()))
    assert [check["metric"] for check in ran.case["checks"] if check["answer"] == "failed"] == ["memory", "memory"]
    assert all("test_work" in path.read_text().replace("\\", "") for path in files.values())
    (row,) = csv.DictReader(files["csv"].read_text(encoding="utf-8-sig").splitlines())
    assert row["verdict"] == ran.case["verdict"]


def test_xdist_and_accepting_its_report(project):
    code.start(project).tests(
        """
        import app
        @pytest.mark.parametrize("times", [1, 2])
        def test_work(benchmark, times):
            assert benchmark(app.work, times) == 42
        """
    )
    flags = ("--ort-code", "-n2", "--max-worker-restart=0", "--benchmark-sort=name")
    code.record(project, *flags, separately=True)
    project.write("app.py", sleeping(SLOW))
    ran = project.pytest(*flags, separately=True)
    assert [(case["verdict"], case["ratio"]) for case in ran.cases.values()] == [("regressed", SLOW)] * 2
    assert "benchmark: 2 tests" in ran.text
    assert ran.report["format"] == 3
    assert "Updated 2 baselines" in project.ortperf("baselines", "accept", project.outside / "report.json").text
    assert project.pytest(*flags, separately=True).code == 0
    assert project.ortperf("baselines", "list").text.count("test_work[") == 2


def test_a_killed_run_leaves_no_side(project):
    pids = project.outside / "pids"
    code.start_on_the_real_clock(project).tests(
        f"""
        import os, subprocess, time
        @pytest.mark.ort_code
        def test_work(benchmark):
            child = subprocess.Popen(["sleep", "1000"])
            with open({str(pids)!r}, "w") as file:
                print(os.getpid(), child.pid, file=file)
            os.kill(os.getppid(), 9)
            time.sleep(1000)
        """
    )
    assert project.pytest(separately=True).code == -9
    for _ in range(100):
        if not (left := [pid for pid in map(int, pids.read_text().split()) if is_running(pid)]):
            break
        time.sleep(0.1)
    assert not left
