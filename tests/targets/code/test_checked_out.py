"""The old version has a checkout of its own: it harms no file of the user's, and borrows nothing from today's code."""

import contextlib
import os
import shutil
import sqlite3
import subprocess

import pytest

from pytest_ortperf.worker.watch import landlock
from tests import code_projects as code
from tests import graphs
from tests.code_projects import (
    INCOMPARABLE,
    SAME_SPEED,
    SLOW,
    TENFOLD,
    TEST,
    against_head,
    notes_of,
    sleeping,
)

pytestmark = pytest.mark.extended


def start(project, source, ignored="data/\n.cache/\nbuild/\n.env"):
    code.start(project, code=source).write(".gitignore", f"__pycache__/\n{ignored}")
    return project


def edit(project, name="app.py"):
    project.write(name, (project.root / name).read_text() + "\nEDITED = True\n")


def rows_in(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        return database.execute("select count(*) from items").fetchone()[0]


def fill(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("create table items (name text)")
        database.executemany("insert into items values (?)", [("x" * 50,)] * 1000)


DATABASE = """
import sqlite3, time
def work():
    with sqlite3.connect({path!r}) as database:
        database.execute("create table if not exists items (name text)")
        if database.execute("pragma user_version").fetchone()[0] != {version}:
            database.executescript({otherwise!r})
        rows = database.execute("select count(*) from items").fetchone()[0]
    time.sleep(0.001 + rows / 100_000)
    return 42
"""
RESET = "delete from items; pragma user_version = 0"
MIGRATE = "alter table items add column size; pragma user_version = 2"


@pytest.mark.parametrize("place", ["in the project", "behind a link"])
def test_old_code_that_resets_a_database_leaves_the_users_alone(project, place):
    start(project, DATABASE.format(path="data/app.db", version=0, otherwise=RESET), "data")
    if place == "behind a link":
        (project.outside / "data").mkdir()
        (project.root / "data").symlink_to(project.outside / "data")
    fill(project.root / "data/app.db")
    project.commit()
    project.write("app.py", DATABASE.format(path="data/app.db", version=2, otherwise=MIGRATE))
    # The old code gets the database as it was before today's migrated it, so both do the same work.
    assert against_head(project).outcome_and_ratio == SAME_SPEED
    assert rows_in(project.root / "data/app.db") == 1000
    against_head(project)
    assert rows_in(project.root / "data/app.db") == 1000


HARM = {
    "sqlite": "import sqlite3; sqlite3.connect(DATA + '/app.db').executescript('delete from items')",
    "open": "open(DATA + '/app.db', 'w').close()",
    "rename": "import os; os.path.exists(DATA + '/app.db') and os.rename(DATA + '/app.db', 'moved.db')",
    "rmtree": "import shutil; shutil.rmtree(DATA, ignore_errors=True)",
}


@pytest.mark.parametrize("how", HARM)
def test_python_cannot_reach_the_work_tree_by_an_absolute_path(project, how):
    start(project, sleeping(1, f"DATA = {str(project.root / 'data')!r}\n{HARM[how]}")).commit()
    fill(project.root / "data/app.db")
    project.write("app.py", sleeping())
    # Without links, the old version lacks a file that today's test doesn't use.
    assert against_head(project).outcome_and_ratio == SAME_SPEED or not landlock.is_available()
    assert rows_in(project.root / "data/app.db") == 1000


def test_nor_can_another_program(project):
    if not landlock.is_available():
        pytest.skip("this system has no Landlock")
    start(project, sleeping(1, "import os; os.system('rm -r $(cat where.txt)')"))
    project.write("where.txt", str(project.root / "data"))
    project.commit()
    fill(project.root / "data/app.db")
    project.write("app.py", sleeping())
    assert against_head(project).outcome_and_ratio == SAME_SPEED
    assert rows_in(project.root / "data/app.db") == 1000


def test_a_variable_that_holds_a_path_leads_into_the_checkout(project):
    harm = "import os, shutil; shutil.rmtree(os.environ['DATABASE'].removeprefix('files://'), ignore_errors=True)"
    start(project, sleeping(1, harm)).commit()
    fill(project.root / "data/app.db")
    project.setenv(DATABASE=f"files://{project.root / 'data'}")
    project.write("app.py", sleeping())
    assert against_head(project).outcome_and_ratio == SAME_SPEED
    assert rows_in(project.root / "data/app.db") == 1000


CACHING = """
import functools, os, time, numpy as np, onnxruntime
@functools.cache
def session():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if os.path.exists(".cache/model.onnx"):
        return onnxruntime.InferenceSession(".cache/model.onnx", options)
    os.makedirs(".cache", exist_ok=True)
    options.optimized_model_filepath = ".cache/model.onnx"
    return onnxruntime.InferenceSession("model.onnx", options)
def work():
    session().run(None, {"x": np.ones((64, 96), np.float32)})
    time.sleep(session().get_modelmeta().version / 1000)
    return 42
"""


@pytest.mark.parametrize("when", ["", "session()"], ids=["in the call", "on import"])
def test_each_version_makes_its_own_cache(project, when):
    start(project, CACHING + when).write("model.onnx", code.model_of(1))
    code.record(project, separately=True)
    assert project.pytest(separately=True).outcome == code.UNCHANGED
    project.write("model.onnx", code.model_of(SLOW))
    # The work tree's cache is of the old model, then missing, and then of the new model.
    before = project.snapshot()
    assert project.pytest(separately=True).outcome_and_ratio == TENFOLD
    assert project.snapshot() == before
    (project.root / ".cache/model.onnx").unlink()
    assert against_head(project, separately=True).outcome_and_ratio == TENFOLD
    assert against_head(project, separately=True).outcome_and_ratio == TENFOLD


def test_a_cache_is_told_from_the_input_beside_it(project):
    source = """
        import json, time
        try:
            cost = json.load(open("data/index.json"))
        except FileNotFoundError:
            cost = {} * len(open("data/words.txt").read())
            with open("data/index.json", "w") as file:
                json.dump(cost, file)
        words = open("data/words.txt").read()
        def work():
            time.sleep(cost / 1000)
            return 42
        """
    start(project, source.replace("{}", "1")).write("data/words.txt", "a")
    project.commit()
    project.write("app.py", source.replace("{}", str(SLOW)))
    ran = against_head(project, separately=True)
    assert ran.outcome_and_ratio == TENFOLD
    assert "shared today's data/words.txt, which" in notes_of(ran)


def test_a_download_is_an_input_and_is_not_fetched_again(project):
    fetching = """
        import os, urllib.request
        if not os.path.exists("data/words.txt"):
            assert urllib.request.getproxies()["https"].startswith("http://127.0.0.1:")
            raise OSError("there is no network")
        open("data/words.txt").read()
        """
    start(project, sleeping(1, fetching)).write("data/words.txt", "a")
    project.commit()
    edit(project)
    assert against_head(project).outcome_and_ratio == SAME_SPEED


WALKING = """
import os, time
def work():
    sizes = [os.path.getsize(f"{folder}/{name}") for folder, _, names in os.walk("assets") for name in names]
    time.sleep(sum(map(bool, sizes)) / 1000)
    return 42
"""


def test_a_walk_finds_the_ignored_files_too(project):
    start(project, WALKING, "generated/").write("assets/a.txt", "a")
    for index in range(SLOW):
        project.write(f"assets/generated/deep/{index}.bin", bytes(100_000))
    project.commit()
    edit(project)
    assert against_head(project).outcome_and_ratio == SAME_SPEED


def test_so_does_one_that_only_the_old_code_makes(project):
    start(project, WALKING, "generated/").write("assets/a.txt", "a")
    for index in range(SLOW):
        project.write(f"assets/generated/deep/{index}.bin", "a")
    project.commit()
    project.write("app.py", sleeping(1 + SLOW))
    assert against_head(project).outcome_and_ratio == SAME_SPEED


def test_a_file_that_the_test_converts_once_reaches_the_old_code_as_it_was(project):
    converting = """
        import pathlib, time
        def convert(file):
            file.write_text("{}")
        def work():
            file = pathlib.Path("cost.txt")
            if file.read_text() == "raw":
                convert(file)
            time.sleep(int(file.read_text()) / 1000)
            return 42
        """
    start(project, converting.replace("{}", "1")).write("cost.txt", "raw")
    project.write("test_other.py", "import pytest\n@pytest.mark.ort_code\ndef test_other(benchmark): benchmark(int)")
    project.commit()
    project.write("app.py", converting.replace("{}", str(SLOW)))
    ran = project.pytest("--ort-base=HEAD", "--ort-changed")
    assert [case["verdict"] for case in ran.cases.values()] == ["regressed", "unchanged"], ran.text


def test_a_fixture_may_remove_an_ignored_folder(project):
    fixture = """
        import os, shutil, pytest
        @pytest.fixture(autouse=True)
        def clean():
            shutil.rmtree("build")
            os.mkdir("build")
            open("build/out.txt", "w").close()
        """
    start(project, sleeping()).write("conftest.py", fixture)
    project.write("build/stale.txt", "a")
    project.commit()
    edit(project)
    ran = against_head(project)
    assert ran.outcome_and_ratio == SAME_SPEED, ran.text


@pytest.mark.parametrize("ignored", ["", "*.data", "models/"])
def test_a_model_may_have_external_data(project, ignored):
    start(
        project,
        CACHING.replace('"model.onnx"', '"models/m.onnx"').replace("options.optimized_model_filepath", "_"),
        ignored,
    )
    graphs.save_external(code.model_of(1), project.root / "models/m.onnx")
    code.record(project, separately=True)
    edit(project)
    ran = project.pytest(separately=True)
    assert (ran.outcome_and_ratio, ran.case["changes"]) == (SAME_SPEED, ["code in app.py"]), ran.text


REWRITING = {
    "in place": "Path('cost.txt').write_text('10')",
    "by a rename": "Path('new.txt').write_text('10'); os.replace('new.txt', 'cost.txt')",
    "and restores it with git": "Path('cost.txt').write_text('0.1'); os.system('git checkout cost.txt')",
}


@pytest.mark.parametrize(
    ("how", "marker"), [*((how, "@pytest.mark.ort_code") for how in REWRITING), ("by a rename", "")]
)
def test_one_test_may_rewrite_a_tracked_file_that_another_reads(project, how, marker):
    start(project, sleeping()).write("cost.txt", "1")
    # test_writes makes one call in each process, and so few calls can't pass a tolerance of 5%.
    project.settings(code.SCRIPTED_SETTINGS + 'tolerance = "50%"')
    project.tests(
        f"""
        import app, os
        from pathlib import Path
        {marker}
        def test_writes(benchmark):
            {REWRITING[how]}
            benchmark.pedantic(app.work)
        @pytest.mark.ort_code
        def test_reads(benchmark):
            benchmark(app.work, float(Path("cost.txt").read_text()))
        """
    )
    project.commit()
    edit(project)
    ran = against_head(project)
    assert {(case["verdict"], case["ratio"]) for case in ran.cases.values()} == {("ok", 1.0)}, ran.text


def test_only_what_is_needed_is_copied(project):
    """Each process of the old version notes how much of the data set its checkout really holds."""
    noting = f"""
        import glob, os
        names = sorted(glob.glob("data/*.bin"))
        assert [os.path.getsize(name) for name in names] == [10**7] * 5 and open(names[0], "rb").read(1) == b"x"
        with open({str(project.outside / "blocks")!r}, "a") as file:
            print(os.getcwd(), sum(not os.path.islink(name) for name in names), file=file)
        """
    start(project, sleeping(1, noting))
    for index in range(5):
        project.write(f"data/{index}.bin", b"x" * 10**7)
    project.commit()
    edit(project)
    assert against_head(project).outcome_and_ratio == SAME_SPEED
    lines = (project.outside / "blocks").read_text().splitlines()
    assert {line.split()[-1] for line in lines if not line.startswith(str(project.root))} == {"1"}
    assert (project.root / "data/4.bin").stat().st_nlink == 1


@pytest.mark.parametrize("reader", ["open(NAME).read()", "subprocess.check_output(['cat', NAME])"])
@pytest.mark.parametrize("name", ["data/large.txt", "many/1999/a.txt"])
def test_what_only_the_old_code_reads_is_there_for_it(project, reader, name):
    """Without the file it would sleep less, and today's code would look slower."""
    reading = f"""
        import contextlib, subprocess, time
        NAME, cost = {name!r}, 1
        with contextlib.suppress(OSError):
            cost = {SLOW} if {reader}[-1:] in ("a", b"a") else 1
        def work():
            time.sleep(cost / 1000)
            return 42
        """
    start(project, reading).write("data/large.txt", "a" * 10**6)
    if name.startswith("many/"):
        for index in range(2000):
            project.write(f"many/{index}/a.txt", "a")
    project.commit()
    project.write("app.py", sleeping(SLOW))
    assert against_head(project).outcome_and_ratio == SAME_SPEED


def test_secrets_reach_neither_the_cache_nor_the_baseline(project):
    start(project, sleeping(1, "SECRETS = open('creds.json').read(), open('.env').read()")).commit()
    edit(project)  # so that the cache gets something
    project.write("creds.json", "hunter2")
    project.write(".env", "hunter3")
    ran = project.pytest(code.QUICKLY)
    kept = [path.read_bytes() for path in (*project.cache.rglob("*"), project.baseline_path(TEST)) if path.is_file()]
    secrets = [b"hunter2", b"hunter3", *(code.digest(text)[:6].encode() for text in ("hunter2", "hunter3"))]
    assert len(kept) > 1 and not [one for one in secrets for data in (*kept, str(ran.report).encode()) if one in data]
    project.write("creds.json", "another machine's")
    assert project.pytest().outcome == code.UNCHANGED
    edit(project)
    assert project.pytest().outcome_and_ratio == SAME_SPEED


def test_data_that_is_committed_after_its_baseline_is_compared_from_then_on(project):
    start(project, sleeping("COST", "COST = float(open('cost.txt').read())")).commit()
    project.write("cost.txt", "1")
    project.pytest(code.QUICKLY)
    project.commit()
    assert project.pytest().outcome == code.UNCHANGED
    project.write("cost.txt", str(SLOW))
    project.commit()
    project.clone("--depth=1")
    assert project.pytest().outcome_and_ratio == TENFOLD


def test_a_test_that_runs_on_only_its_own_version_is_no_pass_until_an_update(project):
    code.start(project).write(TEST, code.benchmark_of(call="work, 10"))
    code.record(project)
    project.git("switch", "-c", "feature")
    project.write("app.py", sleeping(5).replace("work", "labour"))
    project.write(TEST, code.benchmark_of(call="labour, 1"))
    ran = project.pytest("--ort-base=main")
    assert ran.outcome == (1, "incomparable", "replay") and "weren't compared on the same work" in ran.case["message"]
    same_work = {(one["answer"], one["reason"]) for one in ran.case["checks"] if one["against"] == "old_side_same_work"}
    assert same_work == {("not_made", "no_old_side")}
    assert project.pytest("--ort-update").code == 0
    assert project.pytest("--ort-base=main").case["accepted"]


def test_a_test_module_that_imports_a_new_function_is_compared_by_its_old_form(project):
    code.record(code.start(project))
    project.write("app.py", sleeping(1, "def other(): pass"))
    project.write(TEST, "from app import other\n" + code.benchmark_of())
    ran = project.pytest()
    assert ran.outcome_and_ratio == SAME_SPEED and "the old test ran on both versions" in notes_of(ran)


@pytest.mark.parametrize(
    ("fault", "flags"), [(code.HANG, ["--ort-timeout=4s"]), ("os.kill(os.getpid(), 9)", [])], ids=["hang", "kill"]
)
def test_an_update_does_not_excuse_an_old_version_that_was_stopped(project, fault, flags):
    """The time limit also holds for starting today's side, which takes seconds on a busy machine."""
    flag = project.outside / "flag"
    code.record(code.start(project, code=sleeping(1, f"import os\nif os.path.exists({str(flag)!r}): {fault}")))
    project.git("switch", "-c", "feature")
    project.write("app.py", sleeping(SLOW))
    assert project.pytest("--ort-update").case["accepted"]
    flag.touch()
    ran = project.pytest("--ort-base=main", *flags)
    assert ran.outcome == INCOMPARABLE and "didn't get to its end" in ran.case["message"], ran.text


def test_a_full_disk_is_an_error_that_says_so(project):
    prefix = ["unshare", "--user", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], timeout=30).returncode:
        pytest.skip("this system gives a process no mounts of its own")
    start(project, sleeping(1, "open('table.bin', 'rb').read()")).write("table.bin", os.urandom(3_000_000))
    code.record(project)
    project.forget_cache()
    project.write("table.bin", os.urandom(10))
    (small := project.outside / "small").mkdir()
    project.setenv(TMPDIR=small)
    mounting = ["sh", "-c", f'mount -t tmpfs -o size=2m none {small} && exec "$@"', "sh"]
    ran = project.pytest(separately=True, prefix=[*prefix, *mounting])
    assert ran.outcome == (1, "error", "none") and "Free some space" in ran.case["message"]
