"""Causes that lie in another thread or process, an import, an allocation or an option.

A profile says how the time is spent. Where it can't, the proved lines are the cause.
"""

import re
import textwrap

import pytest

from tests import code_projects as code
from tests.code_projects import REGRESSED, REPLAYED, against_head, notes_of
from tests.targets.code.why.test_planted import encoder

pytestmark = pytest.mark.extended
SESSION = """
import concurrent.futures, threading, numpy as np, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 2
session = onnxruntime.InferenceSession("model.onnx", options)
"""


def changed(project, files, edit, *flags, gate=""):
    """`edit` is the old text and the new, in whichever file has it."""
    code.start_on_the_real_clock(project).write("model.onnx", encoder())
    files = {name: textwrap.dedent(text).lstrip() for name, text in files.items()}
    project.write(code.TEST, code.benchmark_of(markers=f"@pytest.mark.ort_gate({gate})"))
    for name, text in files.items():
        project.write(name, text)
    project.commit()
    assert any(edit[0] in text for text in files.values())
    for name, text in files.items():
        project.write(name, text.replace(*edit))
    return against_head(project, *flags)


def first_line(ran):
    assert ran.outcome == REGRESSED, ran.text
    return code.line_of_the_profile(ran)


def test_a_stage_on_a_worker_thread_and_not_the_wait_or_the_model_beside_it(project):
    source = SESSION + textwrap.dedent("""
        POOL = concurrent.futures.ThreadPoolExecutor(1)
        def tidy(count):
            return sorted(str(number * 7919 % 1009) for number in range(count))
        def work():
            tidied = POOL.submit(tidy, 500)
            session.run(None, {"x": np.ones((48, 96), np.float32)})
            tidied.result()
            return 42
    """)
    line = first_line(changed(project, {"app.py": source}, ("500)", "30000)")))
    assert line.startswith("Regressed: the function tidy at app.py:7 takes longer") and "model.onnx" not in line


def proved(ran):
    assert ran.outcome == REGRESSED, ran.text
    return [f"{place['file']}:{place['first']}" for place in ran.case["explanation"]["proof"]["places"]]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_pool_that_is_now_made_in_each_call(project, method):
    source = f"""
        import concurrent.futures, multiprocessing
        def new_pool():
            return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context({method!r}))
        POOL = new_pool()
        def work():
            return POOL.submit(abs, -42).result()
    """
    ran = changed(project, {"app.py": source}, ("POOL.submit", "new_pool().submit"))
    assert proved(ran) == ["app.py:6"]


RUNS_A_TOOL = """
    import subprocess, sys
    def work():
        return int(subprocess.run([sys.executable, "tool.py"], capture_output=True).stdout)
"""


@pytest.mark.parametrize(
    ("added", "cause"),
    [("import numpy, onnx", "`import numpy, onnx` at tool.py:2"), ("TABLE = 7 ** 2_000_000", "the line tool.py:2")],
    ids=["import", "table"],
)
def test_an_import_or_a_line_in_a_child(project, added, cause):
    files = {"app.py": RUNS_A_TOOL, "tool.py": "import sys\nX = 1\ndef main():\n    print(42)\nmain()\n"}
    line = first_line(changed(project, files, ("X = 1", added), "--ort-tolerance=100%"))
    assert line.startswith(f"Regressed: {cause} takes the time in a child process")


def test_an_option_that_slows_only_the_code_beside_the_model(project):
    """Threads that spin do that. Here the code stands in for the cores, so that no machine's scheduler decides."""
    source = SESSION.replace(
        "\nsession =", '\noptions.add_session_config_entry("session.intra_op.allow_spinning", "0")\nsession ='
    )
    source += textwrap.dedent("""
        import time
        def prepare():
            try:
                spins = session.get_session_options().get_session_config_entry("session.intra_op.allow_spinning") != "0"
            except RuntimeError:
                spins = True
            time.sleep(0.02 if spins else 0.002)
        def work():
            prepare()
            session.run(None, {"x": np.ones((8, 96), np.float32)})
            return 42
    """)
    ran = changed(project, {"app.py": source}, ("options.add_session", "# "))
    assert proved(ran) == ["app.py:4"]


def test_a_lock_that_only_several_callers_meet(project):
    source = """
        import threading, time
        LOCK = threading.Lock()
        def work():
            if True:
                time.sleep(0.03)  # long beside a busy machine's late wake-ups, which would make a lone call seem slower
            return 42
    """
    ran = changed(
        project, {"app.py": source}, ("if True", "with LOCK"), gate="callers=8, tolerance={'throughput': '50%'}"
    )
    assert proved(ran) == ["app.py:4"] and "the time is lost only under load" in first_line(ran)


def test_a_pool_of_one_worker(project):
    source = """
        import concurrent.futures, time
        POOL = concurrent.futures.ThreadPoolExecutor(8)
        def stage():
            time.sleep(0.005)
            return 42
        def work():
            return POOL.submit(stage).result()
    """
    ran = changed(project, {"app.py": source}, ("(8)", "(1)"), gate="callers=8, tolerance={'throughput': '50%'}")
    assert proved(ran) == ["app.py:2"]


BOUND = """
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, image.shape, image.ctypes.data)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
"""
ASYNC = """
    done = concurrent.futures.Future()
    session.run_async(["y"], {"x": image}, lambda *results: done.set_result(0), None)
    done.result()
"""


@pytest.mark.parametrize("run", [BOUND, ASYNC], ids=["bind_input", "run_async"])
def test_a_larger_feed_however_it_is_run(project, run):
    """Both feeds are large, since on a busy machine another thread may take milliseconds to wake up."""
    source = SESSION + f"image = np.ones((960, 96), np.float32)\ndef work():{run}    return 42\n"
    line = first_line(changed(project, {"app.py": source}, ("(960,", "(28800,")))
    assert line.startswith("Regressed: model.onnx is fed 28800x96, and used to get 960x96")


HOLDS = """
    import time, numpy as np
    KEPT = []
    def table(size):
        return np.ones(size, np.uint8)
    TABLE = table(1)
    def work():
        KEPT.append(bytearray(1))
        time.sleep(0.001)
        return 42
"""
LARGE = ("table(1)", "table(300_000_000)")


def test_memory_by_the_line_that_asks_for_it(project):
    line = first_line(changed(project, {"app.py": HOLDS}, LARGE, gate="tolerance={'memory': '50%'}"))
    assert line.startswith("Regressed: app.py:5 costs the memory: nothing else that the test uses has changed; memory")


def test_memory_by_the_feed_that_grew(project):
    source = SESSION + "def work():\n    session.run(None, {'x': np.zeros((8, 96), np.float32)})\n    return 42\n"
    flags = "--ort-tolerance=100000000%", "--ort-tolerance=memory=50%"
    assert "model.onnx is fed 100000x96" in first_line(
        changed(project, {"app.py": source}, ("(8,", "(100000,"), *flags)
    )


def test_a_leak_by_the_line_that_keeps_it(project):
    ran = changed(
        project,
        {"app.py": HOLDS},
        ("bytearray(1)", "b'x' * len(KEPT[:1]) * 100_000"),
        gate="tolerance={'memory_growth': '50%'}",
    )
    assert proved(ran) == ["app.py:7"]


def test_load_by_the_import(project):
    ran = changed(
        project,
        {"app.py": code.sleeping()},
        ("import time", "import time\nimport scipy.stats"),
        gate="tolerance={'load': '200%'}",
    )
    assert first_line(ran).startswith("Regressed: `import scipy.stats` at app.py:2 takes the time")


@pytest.mark.parametrize(
    ("rarely", "cause"),
    [
        ("flush()", "mostly in flush at app.py:4"),
        ("gc.collect()", "mostly in garbage collection"),
    ],
    ids=["function", "garbage"],
)
def test_the_mean_by_what_the_slow_calls_did(project, rarely, cause):
    source = """
        import gc, itertools, time
        CALLS = itertools.count(1)
        HEAP = [[number] for number in range(1_000_000)]
        def flush():
            time.sleep(0.05)
        def work():
            if next(CALLS) % 10 == 0:
                pass
            time.sleep(0.0005)
            return 42
    """
    line = first_line(changed(project, {"app.py": source}, ("pass", rarely)))
    assert line.startswith("Regressed: 1 call in 10 takes") and cause in line


def test_a_changed_caller_is_blamed_before_the_unchanged_function_that_it_calls(project):
    source = "def tidy():\n    return sorted(map(str, range(2000)))\n"
    source += "def work():\n    [tidy() for _ in range(1)]\n    return 42"
    line = first_line(changed(project, {"app.py": source}, ("range(1)", "range(20)")))
    assert line.startswith("Regressed: the function work at app.py:3 takes longer")


KEEPS_A_CHILD = """
    import subprocess, sys, time
    CHILD = subprocess.Popen([sys.executable, "-c", "kept = b'x' * 1; print(); input()"], stdin=-1, stdout=-1)
    CHILD.stdout.readline()
    def work():
        time.sleep(0.001)
        return 42
"""


@pytest.mark.parametrize(
    ("source", "edit"),
    [
        (HOLDS, LARGE),
        (KEEPS_A_CHILD, ("* 1;", "* 300_000_000;")),
        (KEEPS_A_CHILD.replace("; input()", "").replace("stdout.readline", "wait"), ("* 1;", "* 400_000_000;")),
    ],
    ids=["at import", "in a child", "in a child that has ended"],
)
def test_much_more_memory_gets_a_note_though_it_is_not_gated(project, source, edit):
    ran = changed(project, {"app.py": source}, edit)
    assert ran.outcome == REPLAYED and re.search(r"memory changed a lot: .* -> 3\d\d MB", notes_of(ran)), ran.text


def test_that_note_is_also_made_where_tests_share_their_processes(project):
    code.start_on_the_real_clock(project, code=HOLDS).write("test_more.py", code.benchmark_of(name="test_more"))
    project.commit()
    project.write("app.py", HOLDS.replace(*LARGE))
    cases = against_head(project).cases.values()
    assert ["memory changed a lot" in " ".join(case["notes"]) for case in cases] == [True, True]


def test_the_line_within_a_long_hunk_though_it_makes_no_call_that_a_profiler_sees(project):
    source = """
        import numpy as np
        PARTS = [np.ones(20_000)] * 100
        def work():
            kept = list(PARTS)
            return 42 + 0 * sum(range(20_000))  # or the old call would be too short to be sampled
    """
    loop = "kept, whole = [], np.empty(0)\n    for part in PARTS:\n"
    loop += "        whole = np.concatenate((whole, part))\n        kept.append(part)"
    line = first_line(changed(project, {"app.py": source}, ("kept = list(PARTS)", loop)))
    assert line.startswith("Regressed: the function work at app.py:3 takes longer on line 6 (")
