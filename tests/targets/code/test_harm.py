"""A gated run leaves the user's files as plain pytest does, and leaves no copy of a secret behind."""

import pytest

from pytest_ortperf.worker.watch import landlock
from tests import code_projects as code
from tests.code_projects import SAME_SPEED, SLOW, TENFOLD, TEST, against_head, notes_of, sleeping

pytestmark = pytest.mark.extended
needs_landlock = pytest.mark.skipif(not landlock.is_available(), reason="this system has no Landlock")
EDITED = "\nEDITED = True\n"


def start(project, source, ignored="*.env\ndata/"):
    return code.start(project, code=source).write(".gitignore", f"__pycache__/\n{ignored}")


def files_holding(text, *folders):
    paths = (path for folder in folders for path in folder.rglob("*"))
    return [path for path in paths if path.is_file() and not path.is_symlink() and text in path.read_bytes()]


def test_no_process_runs_without_the_users_ignored_settings(project):
    real = project.outside / "real.db"
    real.write_text("rows")
    clearing = f"""
        import os
        open(open("test.env").read() if os.path.exists("test.env") else {str(real)!r}, "w").close()
        """
    start(project, sleeping(1, clearing))
    project.write("test.env", "data/test.db")
    project.write("data/test.db", "")
    code.record(project)
    project.write("app.py", sleeping(1, clearing) + EDITED)
    assert project.pytest().outcome_and_ratio == SAME_SPEED
    assert real.read_text() == "rows"


REMOVING = {
    "by Python": "import pathlib; pathlib.Path('~/notes/a.txt').expanduser().unlink(missing_ok=True)",
    "by a program": pytest.param("import os; os.system('rm -rf ~/notes/a.txt ~/notes')", marks=needs_landlock),
    "in a late call": """
        import itertools, os, shutil
        CALLS, plain = itertools.count(), work
        def work():
            if next(CALLS) == 20:
                shutil.rmtree(os.path.expanduser("~/notes"), ignore_errors=True)
            return plain()
        """,
}


@pytest.mark.parametrize("removing", REMOVING.values(), ids=REMOVING)
def test_old_code_removes_nothing_from_the_home_folder(project, removing):
    notes = project.outside / "home/notes/a.txt"
    notes.parent.mkdir(parents=True)
    notes.write_text("mine")
    start(project, sleeping(1, removing))
    project.commit()
    project.write("app.py", sleeping())
    ran = against_head(project, separately=True, prefix=["env", f"HOME={project.outside / 'home'}"])
    assert ran.outcome_and_ratio == SAME_SPEED, ran.text
    assert notes.read_text() == "mine"


def test_old_code_that_overwrites_a_file_elsewhere_gets_a_copy(project):
    mine = project.outside / "mine.txt"
    mine.write_text("mine")
    start(project, sleeping(1, f"open({str(mine)!r}, 'w').close()"))
    project.commit()
    project.write("app.py", sleeping())
    assert against_head(project).outcome_and_ratio == SAME_SPEED
    assert mine.read_text() == "mine"


def test_a_log_that_todays_test_writes_to_is_shared_and_named(project):
    log = project.outside / "app.log"
    log.write_text("earlier\n")
    logging = "print('started', file=open(open('app.env').read(), 'a'))"
    start(project, sleeping(1, logging))
    project.write("app.env", str(log))
    project.commit()
    project.write("app.py", sleeping(1, logging) + EDITED)
    ran = against_head(project)
    assert ran.outcome_and_ratio == SAME_SPEED and str(log) in notes_of(ran)
    assert log.read_text().startswith("earlier\nstarted\n")


@needs_landlock
def test_a_report_that_todays_test_makes_opens_no_other_file_of_its_folder(project):
    mine = project.outside / "documents/thesis/one.tmp"
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    project.setenv(DOCUMENTS=project.outside / "documents")
    reporting = "import os\nopen(os.environ['DOCUMENTS'] + '/report.txt', 'w').close()\n"
    start(project, sleeping(1, reporting + "os.system('rm -r $DOCUMENTS/thesis')"))
    project.commit()
    project.write("app.py", sleeping(1, reporting))
    assert against_head(project).outcome_and_ratio == SAME_SPEED
    assert mine.read_text() == "mine"


def test_what_old_code_builds_stays_in_its_checkout(project):
    building = f"open({str(project.root / 'fast.so')!r}, 'w').close()"
    start(project, sleeping(1, building), "*.so")
    project.commit()
    project.write("app.py", sleeping())
    before = project.snapshot()
    assert against_head(project).outcome_and_ratio == SAME_SPEED
    assert project.snapshot() == before


TEARING_DOWN = """
import os, time, pytest
@pytest.fixture(scope="session", autouse=True)
def server():
    yield
    {}
"""


def test_a_slow_teardown_runs_to_its_end(project):
    done = project.outside / "done"
    code.start_on_the_real_clock(project).write(
        "conftest.py", TEARING_DOWN.format(f"time.sleep(6); open({str(done)!r}, 'w').close()")
    )
    project.commit()
    assert project.pytest("--ort-base=HEAD").code == 0
    assert done.exists()


@pytest.mark.parametrize("more_tests", ["", code.benchmark_of(name="test_other")], ids=["alone", "shared"])
def test_a_teardown_that_fails_is_reported(project, more_tests):
    code.start(project).write("conftest.py", TEARING_DOWN.format("raise OSError('the server is still up')"))
    project.write(TEST, code.benchmark_of() + more_tests)
    project.commit()
    ran = project.pytest("--ort-base=HEAD")
    assert ran.code == 1 and "the server is still up" in ran.text


def test_an_untracked_module_reaches_neither_the_cache_nor_the_baseline(project):
    start(project, sleeping(1, "import keys"))
    project.commit()
    project.write("keys.py", "KEY = 'hunter2'")
    assert project.pytest(code.QUICKLY).code == 0
    project.write("app.py", sleeping(SLOW, "import keys"))
    assert project.pytest().outcome_and_ratio == TENFOLD
    assert not files_holding(b"hunter2", project.cache, project.root / "baselines")


def test_a_killed_run_leaves_no_unopened_file_and_the_next_removes_its_folder(project):
    temporary = project.outside / "tmp"
    temporary.mkdir()
    project.setenv(TMPDIR=temporary, KILLS="yes")
    start(project, sleeping(1, "import os\nif os.environ['KILLS']: os.kill(os.getppid(), 9)"))
    project.write("other.env", "hunter2")
    project.commit()
    project.write("app.py", sleeping())
    assert against_head(project, separately=True).code == -9
    assert list(temporary.glob("ortperf-run-*/*/project/app.py"))
    assert not files_holding(b"hunter2", temporary, project.cache)
    project.setenv(KILLS="")
    assert against_head(project, separately=True).outcome_and_ratio == SAME_SPEED
    assert not list(temporary.glob("ortperf-run-*"))
