"""--ort-changed never leaves out a test that something different could slow."""

import contextlib
import random
import re
import sqlite3
import subprocess
import sys

import pytest

from tests import code_projects as code
from tests.code_projects import REGRESSED, SLOW, TENFOLD, sleeping

pytestmark = pytest.mark.extended


def pull_request(project, **how):
    return project.pytest("--ort-changed", "--ort-base=HEAD", **how)


def test_an_index_that_is_dropped_from_a_database(project):
    query = """
        import sqlite3
        database = sqlite3.connect("data.db")
        def work():
            return database.execute("select b from t where a = 42").fetchone()[0]
        """
    code.start_on_the_real_clock(project, code=query)
    with contextlib.closing(sqlite3.connect(project.root / "data.db", isolation_level=None)) as database:
        numbers = "with recursive n(a) as (select 50000 union select a - 1 from n where a)"
        database.execute(f"create table t as {numbers} select a, a b from n")
        database.execute("create index i on t(a)")
        project.commit()
        database.execute("drop index i")
    assert pull_request(project).outcome == REGRESSED


def test_a_module_that_is_found_by_listing_its_package(project):
    finding = """
        import importlib, pkgutil, steps
        STEPS = [importlib.import_module(f"steps.{one.name}") for one in pkgutil.iter_modules(steps.__path__)]
        def work():
            return max(step.work() for step in STEPS)
        """
    code.start(project, code=finding).write("steps/__init__.py", "")
    project.write("steps/a.py", sleeping())
    project.commit()
    project.write("steps/b.py", sleeping(SLOW - 1))
    assert pull_request(project).outcome_and_ratio == TENFOLD


def test_a_package_that_shadows_a_module(project):
    code.start(project, code="from impl import work").write("impl.py", sleeping())
    project.commit()
    project.write("impl/__init__.py", sleeping(SLOW))
    assert pull_request(project).outcome_and_ratio == TENFOLD


def test_a_link_that_leads_elsewhere(project):
    code.start(project, code="from impl import work").write("fast.py", sleeping())
    project.write("slow.py", sleeping(SLOW))
    (project.root / "impl.py").symlink_to("fast.py")
    project.commit()
    (project.root / "impl.py").unlink()
    (project.root / "impl.py").symlink_to("slow.py")
    assert pull_request(project).outcome_and_ratio == TENFOLD


def test_another_pythonpath(project):
    code.start(project, source="fast/app.py").write("slow/app.py", sleeping(SLOW))
    project.write("pytest.ini", "[pytest]\npythonpath = fast")
    project.commit()
    project.write("pytest.ini", "[pytest]\npythonpath = slow")
    assert pull_request(project).outcome_and_ratio == TENFOLD


def test_a_new_requirement_that_is_only_tried(project, install):
    trying = f"""
        try:
            import termcolor
        except ImportError:
            pass
        else:
            work = lambda fast=work: fast({SLOW})
        """
    code.start(project, code=sleeping(1, trying)).write("requirements.txt", "")
    project.commit()
    project.write("requirements.txt", "termcolor")
    install("termcolor")
    assert pull_request(project, separately=True).outcome_and_ratio == TENFOLD


def test_a_child_with_its_own_pythonpath(project):
    starting = """
        import os, subprocess, sys, time
        def work():
            own = {"PYTHONPATH": os.path.abspath("lib")}
            command = [sys.executable, "-c", "import tool; print(tool.SECONDS)"]
            time.sleep(int(subprocess.check_output(command, env=own)))
            return 42
        """
    code.start(project, code=starting).write("lib/tool.py", "SECONDS = 1")
    project.commit()
    project.write("lib/tool.py", f"SECONDS = {SLOW}")
    assert pull_request(project).outcome_and_ratio == TENFOLD


FILES = {
    "app.py": """
import functools, json
from helpers import Scale, twice
OFFSET, TABLE = 1, [twice(2), 3]

def logged(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return function(*arguments) + 4
    return wrapper

@functools.cache
def settings():
    return json.load(open("settings.json"))["size"] + 5

def a(x=6): return x + OFFSET + settings()
def b(): return Scale(7).value + sum(x * 8 for x in TABLE) + settings()
@logged
def c():
    import late
    return late.get() + len(twice.__doc__)
def unused(): return 9
""",
    "helpers.py": """
def twice(x):
    "Doubles 10 things."
    return x * 11

class Base:
    factor = 12
    def other(self): return 13

class Scale(Base):
    def __init__(self, x): self.x = x + 14
    @property
    def value(self): return self.x * self.factor + (lambda: 15)()
""",
    "late.py": "N = 16\ndef get(): return N + 17  # 18\n",
    "settings.json": '{"size": 19, "other": 20}',
}


def results(project):
    """What each test computes by itself."""
    commands = ([sys.executable, "-B", "-c", f"import app; print(app.{name}())"] for name in "abc")
    return [
        subprocess.run(one, cwd=project.root, capture_output=True, check=True, timeout=60).stdout for one in commands
    ]


def test_a_change_in_what_a_test_computes_is_never_left_out(project):
    # Stored times run no old version, and so are quick.
    code.start(project, settings="code = true\nmethod = 'stored'")
    project.tests("import app\n" + "".join(f"def test_{name}(benchmark): benchmark(app.{name})\n" for name in "abc"))
    for name, text in FILES.items():
        project.write(name, text)
    code.record(project)
    before, left_out = results(project), 0
    for number in random.Random(0).sample(range(1, 21), 12):
        for name, text in FILES.items():
            project.write(name, re.sub(rf"\b{number}\b", str(number + 100), text))
        cases = project.pytest("--ort-changed", code.QUICKLY).cases
        for name, was, now in zip("abc", before, results(project), strict=True):
            is_measured = cases[f"test_it.py::test_{name}"]["latency_ms"] is not None
            assert is_measured or was == now, (number, name)
            left_out += not is_measured
    assert left_out


def test_a_function_that_only_every_fortieth_call_runs(project):
    source = """
        import itertools, time
        COUNT = itertools.count(1)
        def tidy(): pass
        def work():
            time.sleep(0.01)
            if next(COUNT) % 40 == 0:
                tidy()
            return 42
        """
    code.start(project, code=source).commit()
    project.write("app.py", source.replace("tidy(): pass", "tidy(): time.sleep(0.001)"))
    assert pull_request(project).case["method"] == "replay"
