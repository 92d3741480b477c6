"""Several tests of code in shared processes."""

import pytest

from tests import code_projects as code
from tests.code_projects import SLOW

PULL_REQUEST = ("--ort-changed", "--ort-base=HEAD")
APP = """
import time

def wait(ms):
    time.sleep(ms / 1000)
    return 42

def first(): return wait(1)
def second(): return wait(1)
def third(): return wait(1)
"""
TESTS = """
import os
import app

@pytest.fixture(scope="session")
def shared():
    with open(os.environ["NOTES"], "a") as file:
        print("built", file=file)

def test_first(benchmark, shared): benchmark(app.first)
def test_second(benchmark, shared): benchmark(app.second)
def test_third(benchmark, shared): benchmark(app.third)
"""
HARMLESS = ("ms / 1000", "ms * 0.001")
# Numbers of processes.
WATCHED_RUN = 1
PAIR = 2


@pytest.fixture
def suite(project):
    code.start(project, code=APP, settings="code = true").tests(TESTS)
    project.setenv(NOTES=project.outside / "notes", CI="true")
    project.commit()
    return project


def edit(project, *replacements, source=APP):
    for old, new in replacements:
        assert old in source
        source = source.replace(old, new)
    project.write("app.py", source)


def verdicts(ran):
    return [case["verdict"] for _, case in sorted(ran.cases.items())]


def results(ran):
    return [(case["verdict"], case["ratio"]) for _, case in sorted(ran.cases.items())]


def processes(project):
    count = len((project.outside / "notes").read_text().split())
    (project.outside / "notes").unlink()
    return count


def test_two_percent_passes_in_shared_processes_that_build_each_fixture_once(suite):
    edit(suite, HARMLESS, ("second(): return wait(1)", "second(): return wait(1.02)"))
    ran = suite.pytest(*PULL_REQUEST)
    assert (ran.code, results(ran)) == (0, [("ok", 1.0), ("ok", 1.02), ("ok", 1.0)]), ran.text
    assert processes(suite) == WATCHED_RUN + 2 * PAIR
    assert not (suite.root / "baselines").exists()


@pytest.mark.parametrize("flags", [(), pytest.param(("-n", "2"), marks=pytest.mark.extended)], ids=["alone", "xdist"])
def test_ten_percent_fails_only_the_slower_test(suite, flags):
    edit(suite, HARMLESS, ("second(): return wait(1)", "second(): return wait(1.1)"))
    ran = suite.pytest(*PULL_REQUEST, *flags, separately=bool(flags))
    assert (ran.code, results(ran)) == (1, [("ok", 1.0), ("regressed", 1.1), ("ok", 1.0)]), ran.text


def test_an_edit_to_comments_and_layout_takes_only_the_watched_run(suite):
    edit(suite, ("import time", '"""Waits."""\nimport time  # to sleep'), ("def first():", "def first( ):\n   "))
    assert (verdicts(suite.pytest(*PULL_REQUEST)), processes(suite)) == (["unchanged"] * 3, WATCHED_RUN)


@pytest.mark.extended
def test_what_one_test_leaves_behind_fails_no_other(suite):
    edit(
        suite,
        ("import time", "import time\nEXTRA = 0"),
        ("sleep(ms / 1000)", "sleep((ms + EXTRA) / 1000)"),
        ("def first(): return wait(1)", f"def first():\n    global EXTRA\n    EXTRA = {SLOW}\n    time.sleep(0.001)"),
    )
    assert results(suite.pytest(*PULL_REQUEST)) == [("ok", 1.0)] * 3


@pytest.mark.extended
def test_what_one_test_leaves_behind_hides_no_slowdown(suite):
    source = (
        APP
        + """
CACHE = []
def cold(): return wait(1)
def first():
    CACHE.append(1)
    return wait(1)
def second(): return wait(1) if CACHE else cold()
"""
    )
    edit(suite, source=source)
    suite.commit()
    edit(suite, ("cold(): return wait(1)", f"cold(): return wait({SLOW})"), source=source)
    assert results(suite.pytest(*PULL_REQUEST))[1] == ("regressed", SLOW)
    edit(suite, HARMLESS, ("cold(): return wait(1)", f"cold(): return wait({SLOW})"), source=source)
    assert results(suite.pytest(*PULL_REQUEST))[1] == ("regressed", SLOW)


@pytest.mark.extended
@pytest.mark.parametrize("fault", ["__import__('os')._exit(3)", code.HANG], ids=["crash", "hang"])
def test_a_crash_or_a_hang_ends_only_its_own_case(suite, fault):
    edit(suite, HARMLESS, ("second(): return wait(1)", f"second(): return {fault}"))
    assert verdicts(suite.pytest(*PULL_REQUEST, "--ort-timeout=5")) == ["ok", "error", "ok"]


@pytest.mark.extended
def test_a_test_with_variables_or_a_limit_on_its_process_shares_none(suite):
    marked = TESTS.replace("def test_first", "@pytest.mark.ort_env(MODE='a')\ndef test_first")
    suite.tests(marked.replace("def test_second", "@pytest.mark.ort_gate(budget={'load': '100s'})\ndef test_second"))
    suite.pytest("--ort-update", code.QUICKLY)
    assert processes(suite) == 3


def accept_on_a_branch(project, name):
    project.git("switch", "-c", name, "main")
    edit(project, (f"{name}(): return wait(1)", f"{name}(): return wait({SLOW})"))
    assert project.pytest("--ort-update").code == 0
    changed = project.git("diff", "--numstat", "--", "baselines").split()[:2]
    project.commit(f"a slower {name}")
    return sum(map(int, changed))


@pytest.mark.extended
def test_two_branches_accept_different_cases_and_are_squashed_without_a_conflict(suite):
    suite.pytest("--ort-update")
    suite.commit("record")
    assert 0 < accept_on_a_branch(suite, "first") <= 20
    accept_on_a_branch(suite, "third")
    for branch in ("first", "third"):
        suite.git("switch", branch)
        suite.git("rebase", "main")
        ran = suite.pytest("--ort-changed", "--ort-base=main")
        assert (ran.code, [name for name, case in ran.cases.items() if case["accepted"]]) == (
            0,
            [f"test_it.py::test_{branch}"],
        )
        suite.git("switch", "main")
        suite.git("merge", "--squash", branch)
        suite.commit(f"squash {branch}")
        suite.git("branch", "-D", branch)
    suite.clone()
    ran = suite.pytest("--ort-drift=10%")
    assert ran.code == 0 and verdicts(ran) == ["ok"] * 3, ran.text


@pytest.mark.extended
def test_an_update_leaves_the_baseline_of_a_harmless_edit_and_drift_names_the_commit(suite):
    suite.pytest("--ort-update")
    suite.commit("record")
    edit(suite, HARMLESS)
    suite.commit("harmless")
    suite.pytest("--ort-update")
    assert suite.git("status", "--porcelain") == ""
    edit(suite, HARMLESS, ("second(): return wait(1)", f"second(): return wait({SLOW})"))
    slow = suite.commit("slower")
    ran = suite.pytest("--ort-drift=10%", "-k", "second")
    assert max(ran.case["commits"], key=lambda one: one["share"])["commit"] == slow


@pytest.mark.extended
def test_a_conflict_over_one_test_is_merged_and_both_slowdowns_stay_accepted(project):
    source = "import time, a, b\ndef work():\n    time.sleep(a.S + b.S)\n    return 42\n"
    code.start(project, code=source)
    for name in "ab":
        project.write(f"{name}.py", "S = 0.0005")
    code.record(project)
    for name in "ab":
        project.git("switch", "-c", name, "main")
        project.write(f"{name}.py", "S = 0.01")
        project.pytest("--ort-update")
        project.commit()
    project.git("merge", "a", check=False)
    assert "the merged code" in project.ortperf("baselines", "merge").text
    project.commit()
    assert project.pytest("--ort-base=main").case["accepted"]
    assert project.pytest("--ort-drift=10%").code == 0
