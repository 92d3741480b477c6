"""A run ends in about the time that was asked for, whatever the test does to its calls or to the clock."""

import pytest

from tests import code_projects as code
from tests.code_projects import REGRESSED, REPLAYED, SLOW, against_head, sleeping

pytestmark = pytest.mark.extended


def edited(project, before, after, *flags, **how):
    """On the real clock."""
    code.start_on_the_real_clock(project, code=before).commit()
    project.write("app.py", after)
    return against_head(project, *flags, **how)


def test_calls_that_are_free_at_first(project):
    counted = project.outside / "calls"
    limited = f"""
import time
calls = 0
def work():
    global calls
    calls += 1
    if calls > 5:
        time.sleep(0.02)
        open({str(counted)!r}, "a").write(".")
    return 42
"""
    counted.touch()
    assert edited(project, limited, limited + "EDITED = True").code == 0
    assert 0 < counted.stat().st_size < 600


def test_a_fixture_that_freezes_the_clock(project, install):
    install("freezegun", with_dependencies=True)
    frozen = "import freezegun, pytest\n@pytest.fixture(autouse=True)\ndef date():\n"
    project.write("conftest.py", frozen + "    with freezegun.freeze_time('2024-05-01'):\n        yield")
    assert edited(project, sleeping(1), sleeping(SLOW), "--ort-changed", separately=True).outcome == REGRESSED


def test_the_first_test_does_not_pay_for_the_others_under_pytest_timeout(project, install):
    install("pytest-timeout")
    code.start_on_the_real_clock(project).tests(
        "import app\n@pytest.mark.parametrize('n', range(3))\ndef test_work(benchmark, n): benchmark(app.work)"
    )
    project.commit()
    project.write("app.py", sleeping(1, "EDITED = True"))
    ran = against_head(project, "--ort-code", "--timeout=0.5", separately=True)
    assert (ran.code, [case["verdict"] for case in ran.cases.values()]) == (0, ["ok"] * 3), ran.text


def stream(chunks):
    return f"import time\ndef work():\n    for _ in range(4):\n        time.sleep(0.001)\n        yield from {chunks}"


@pytest.mark.parametrize(("chunks", "outcome"), [(["a" * 10], REPLAYED), (["a"], REGRESSED)])
def test_fewer_items_are_slower_only_if_they_hold_less(project, chunks, outcome):
    code.start(project, code=stream(["a"] * 10)).tests("import app\ndef test_work(benchmark): benchmark(app.work)")
    project.commit()
    project.write("app.py", stream(chunks))
    assert against_head(project, "--ort-code").outcome == outcome


def test_more_runs_of_a_model_get_a_note(project):
    project.model()
    running = """
import time, numpy as np, onnxruntime
SESSION = onnxruntime.InferenceSession("model.onnx")
def work():
    for _ in range({}):
        SESSION.run(None, {{"x": np.ones((1, 4), np.float32)}})
    time.sleep(0.002)
    return 42
"""
    code.start(project, code=running.format(1)).commit()
    project.write("app.py", running.format(2))
    ran = against_head(project)
    assert ran.outcome_and_ratio == code.SAME_SPEED
    assert "its runs of models went from 1 to 2" in code.notes_of(ran)


@pytest.mark.parametrize(
    ("start", "every", "stall_s"),
    [(code.start_on_the_real_clock, 10, 0.15), (code.start, 28, 0.4)],
    ids=["real", "scripted"],
)
def test_a_long_stall_that_recurs_fails(project, start, every, stall_s):
    """On a busy machine, a pair may make too few real calls to meet the rarer one."""
    stalling = f"""
import itertools, time
CALLS = itertools.count(1)
def work():
    time.sleep({stall_s} if next(CALLS) % {every} == 0 else 0.002)
    return 42
"""
    start(project, code=sleeping(2)).commit()
    project.write("app.py", stalling)
    assert against_head(project, "--ort-changed").outcome == REGRESSED
