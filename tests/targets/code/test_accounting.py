"""Each changed file is compared, or is seen not to be used, or makes the case incomparable."""

import venv

import packaging
import pytest

from pytest_ortperf.worker.watch import landlock
from tests import code_projects as code
from tests import graphs
from tests.code_projects import INCOMPARABLE, LEFT_OUT, REGRESSED, SAME_SPEED, SLOW, TENFOLD, TEST, sleeping

pytestmark = pytest.mark.extended
FROM_A_MODULE = sleeping("COST", "from costs import COST")


def pull_request(project, *flags, **how):
    return project.pytest("--ort-base=main", "--ort-changed", *flags, **how)


def branch(project):
    project.commit()
    project.git("switch", "-c", "change")


def test_an_edit_that_was_not_installed_again_is_compared_all_the_same(project, install):
    building = """
[project]
name = "app"
version = "1"
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"
"""
    code.start(project, "src/app/__init__.py", settings=building)
    install(project.root)
    branch(project)
    project.write("src/app/__init__.py", sleeping(SLOW))
    assert pull_request(project, separately=True).outcome_and_ratio == TENFOLD


def generating(project, settings=""):
    code.start(project, code=FROM_A_MODULE, settings=settings).write(".gitignore", "__pycache__/\ncosts.py")
    project.write("generate.py", "open('costs.py', 'w').write('COST = ' + open('cost.in').read())")
    project.write("cost.in", "1")
    project.write("costs.py", "COST = 1")
    return project


def regenerate(project):
    project.write("cost.in", str(SLOW))
    project.write("costs.py", f"COST = {SLOW}")


def test_a_generated_module_is_incomparable_until_build_is_set(project):
    branch(generating(project))
    regenerate(project)
    ran = pull_request(project)
    assert ran.outcome == INCOMPARABLE
    assert all(words in ran.case["message"] for words in ("costs.py", "cost.in", "`build`")), ran.text
    project.settings(code.SCRIPTED_SETTINGS + "build = 'python generate.py'")
    assert pull_request(project).outcome_and_ratio == TENFOLD


def test_a_generated_module_stops_no_change_to_a_document_or_to_other_code(project):
    branch(generating(project))
    project.write("README.md", "Words.")
    assert pull_request(project).outcome == LEFT_OUT
    project.write("app.py", FROM_A_MODULE + "\nEDITED = True")
    assert pull_request(project).outcome_and_ratio == SAME_SPEED


def test_a_baseline_shows_that_a_generated_module_is_as_it_was(project):
    code.record(generating(project))
    project.git("switch", "-c", "change")
    project.write("Makefile", "all:")
    assert pull_request(project).code == 0
    regenerate(project)
    assert pull_request(project).outcome == INCOMPARABLE


def test_a_module_that_only_states_the_version_is_no_built_part(project):
    code.start(project, code=sleeping(1, "import _version")).write(".gitignore", "__pycache__/\n_version.py")
    project.write("_version.py", "__version__ = version = '1.dev3'\nversion_tuple = (1, 'dev3')")
    project.write("setup.py", "version_file = '_version.py'")
    branch(project)
    project.write("setup.py", "version_file = '_version.py'\nname = 'app'")
    assert pull_request(project).code == 0


@pytest.mark.skipif(not landlock.is_available(), reason="only Linux shows what native code opens")
def test_an_ignored_model_that_only_native_code_opens(project):
    loading = "import ctypes\nassert ctypes.CDLL(None).open(b'models/m.onnx', 0) > 0"
    code.start(project, code=sleeping(1, loading)).write(".gitignore", "__pycache__/\nmodels/")
    project.write("export.py", "LAYERS = 2")
    project.write("models/m.onnx", graphs.layers(2))
    branch(project)
    project.write("export.py", "LAYERS = 32")
    project.write("models/m.onnx", graphs.layers(32))
    ran = pull_request(project)
    assert ran.outcome == INCOMPARABLE and "models/m.onnx" in ran.case["message"]


def test_a_pin_that_moves_to_another_commit(project, install):
    library = project.outside / "costs"
    library.mkdir()
    (library / "setup.py").write_text("import setuptools; setuptools.setup(name='costs', py_modules=['costs'])")
    pins = []
    for cost in (1, SLOW):
        (library / "costs.py").write_text(f"COST = {cost}")
        for command in (["init"], ["add", "-A"], ["commit", "-m", "cost"]):
            project.git("-C", library, *command)
        pins.append(f"costs @ git+{library.as_uri()}@{project.git('-C', library, 'rev-parse', 'HEAD')}")
    code.start(project, code=FROM_A_MODULE).write("deploy/pins.txt", pins[0])
    branch(project)
    project.write("deploy/pins.txt", pins[1])
    install(pins[1])
    assert pull_request(project, separately=True).outcome_and_ratio == TENFOLD


def test_a_test_is_measured_whichever_others_are_selected(project, install):
    code.start(project).write("requirements.txt", "idna==3.6")
    project.write("test_first.py", "import idna\n" + code.benchmark_of())
    branch(project)
    project.write("requirements.txt", "idna==3.7")
    install("idna==3.7")
    together = pull_request(project, separately=True).cases
    assert [case["verdict"] for case in together.values()] == ["ok", "unchanged"]
    for name, case in together.items():
        assert pull_request(project, name, separately=True).case["verdict"] == case["verdict"]


def test_a_helper_that_gives_a_model_more_input(project):
    project.write("model.onnx", graphs.parsed("g (float[n] x) => (float[n] y) { y = Sin(x) }"))
    project.write("samples.py", "SIZE = 20_000")
    project.tests(
        """
        import samples
        @pytest.mark.ort_model("model.onnx")
        @pytest.mark.ort_threads(1)
        def test_model(ortperf):
            ortperf(inputs={"x": np.ones(samples.SIZE, np.float32)})
        """
    )
    branch(project)
    project.write("samples.py", "SIZE = 900_000")
    ran = pull_request(project)
    assert ran.code == 1 and ran.case["verdict"] in ("regressed", "incomparable"), ran.text


def test_a_limit_that_is_loosened_in_a_data_file(project):
    marker = "@pytest.mark.ort_gate(tolerance=open('limit.txt').read())"
    code.start(project).write(TEST, code.benchmark_of(markers=marker))
    project.write("limit.txt", "200%")
    branch(project)
    project.write("limit.txt", "5000%")
    assert "weakens the gate" in pull_request(project).text


def test_an_accepted_slowdown_is_no_allowance_against_a_base_that_has_drifted(project):
    code.record(code.start(project))
    project.write("app.py", sleeping(SLOW))
    branch(project)
    project.write("app.py", sleeping(SLOW) + "\nEDITED = True")
    assert project.pytest("--ort-update").code == 0
    project.commit()
    project.write("app.py", sleeping(5 * SLOW))
    assert pull_request(project).outcome_and_ratio == (*REGRESSED, 5.0)


def test_in_a_hook_of_git(project):
    project.script_the_clock()
    project.write("service/pyproject.toml", f"[tool.ortperf]{code.SCRIPTED_SETTINGS}")
    project.write(f"service/{TEST}", code.benchmark_of())
    project.write("service/app.py", sleeping())
    branch(project)
    project.write("service/app.py", sleeping(SLOW))
    project.enter(project.root / "service")
    project.setenv(GIT_DIR=project.root / ".git", GIT_INDEX_FILE=project.root / ".git/index")
    assert pull_request(project).outcome_and_ratio == TENFOLD


def test_code_that_finds_its_root_by_git(project):
    finding = "import os\nassert os.path.isdir('.git') and os.system('git describe --always') == 0"
    code.start(project, code=sleeping(1, finding))
    branch(project)
    project.write("app.py", sleeping(1, finding) + "\nEDITED = True")
    assert pull_request(project).outcome_and_ratio == SAME_SPEED


def test_a_subproject_that_is_itself_a_virtual_environment(project):
    code.start(project, "service/app.py", settings="[tool.pytest.ini_options]\npythonpath = ['service']")
    branch(project)
    venv.create(project.root / "service", symlinks=True)
    project.write(".git/info/exclude", "bin\nlib\nlib64\ninclude\npyvenv.cfg\nservice/.gitignore")
    project.write("service/app.py", sleeping() + "\nEDITED = True")
    assert pull_request(project).outcome_and_ratio == SAME_SPEED
    project.write("service/app.py", sleeping(SLOW))
    assert pull_request(project).outcome_and_ratio == TENFOLD


def test_without_landlock(project, monkeypatch):
    monkeypatch.setattr(landlock, "is_available", lambda: False)
    reading = "open('data/words.txt').read()\nopen('data/log.txt', 'w').close()"
    code.start(project, code=sleeping(1, reading + "\nopen('data/words.txt', 'w').close()"))
    project.write(".gitignore", "__pycache__/\ndata/")
    project.write("data/words.txt", "mine")
    branch(project)
    project.write("app.py", sleeping(SLOW, reading))
    assert pull_request(project).outcome_and_ratio == TENFOLD
    assert (project.root / "data/words.txt").read_text() == "mine"
    project.write("app.py", sleeping(SLOW))
    ran = pull_request(project)
    assert ran.outcome == INCOMPARABLE and "needs data/words.txt" in ran.case["message"]


@pytest.mark.parametrize("late", ["open('costs.txt').read()", "import costs"])
@pytest.mark.parametrize("when", ["next(CALLS) % 80 == 0", "len(RUNNING) > 1"])
def test_a_file_that_only_some_calls_use(project, late, when):
    source = f"""
        import itertools, time
        CALLS, RUNNING = itertools.count(1), []
        def work():
            RUNNING.append(None)
            time.sleep(0.001)
            if {when}:
                {late}
            RUNNING.pop()
            return 42
        """
    marker = "@pytest.mark.ort_gate(callers=2)" if "RUNNING" in when else ""
    code.start_on_the_real_clock(project, code=source).write(TEST, code.benchmark_of(markers=marker))
    name = "costs.py" if late.startswith("import") else "costs.txt"
    project.write(name, "COST = 1")
    branch(project)
    project.write(name, "COST = 2")
    assert pull_request(project, code.QUICKLY).case["changes"] == [f"code in {name}"]


SEEDING = """
import os, sqlite3
if not os.path.exists("test.db"):
    sqlite3.connect("test.db").executescript(open("seed.sql").read())
"""


def test_a_database_that_is_seeded_once_and_then_only_queried(project):
    querying = "import sqlite3\n(COST,) = sqlite3.connect('test.db').execute('select * from costs').fetchone()"
    code.start(project, code=sleeping("COST", querying)).write(".gitignore", "__pycache__/\ntest.db")
    project.write("conftest.py", SEEDING)
    project.write("seed.sql", "create table costs as select 1")
    branch(project)
    project.write("seed.sql", f"create table costs as select {SLOW}")
    assert pull_request(project, separately=True).outcome_and_ratio == TENFOLD
    # Now the database is there before pytest starts.
    assert pull_request(project, separately=True).outcome_and_ratio == TENFOLD


def test_settings_that_are_copied_from_a_changed_example(project):
    code.start(project, code=sleeping("COST", "COST = int(open('.env').read())")).write(
        ".gitignore", "__pycache__/\n.env"
    )
    project.write(".env.example", "1")
    branch(project)
    for name in (".env.example", ".env"):
        project.write(name, str(SLOW))
    assert pull_request(project).outcome_and_ratio == TENFOLD


def test_a_module_of_settings_counts_only_if_it_shows_the_change(project):
    code.start(project, code=FROM_A_MODULE).write(".gitignore", "__pycache__/\ncosts.py")
    project.write(".dockerignore", "costs.py")
    project.write("costs.py", "COST = 1")
    branch(project)
    project.write("limits.in", str(SLOW))
    project.commit()
    assert pull_request(project).outcome == LEFT_OUT
    project.write("costs.py", f"COST = {SLOW}")
    assert pull_request(project).outcome == INCOMPARABLE


def test_pins_that_the_test_never_had(project):
    code.start(project, code=sleeping(1, "import packaging")).write(
        "requirements.txt", f"packaging=={packaging.__version__}"
    )
    gone = [
        project.write("examples/requirements.txt", "packaging==0.0.404"),
        project.write("Cargo.lock", "[[package]]\nname = 'packaging'\nversion = '0.0.404'"),
    ]
    branch(project)
    for path in gone:
        path.unlink()
    assert pull_request(project).code == 0


def test_an_ignored_file_still_lies_below_the_root_once_it_is_resolved(project):
    listing = "from pathlib import Path\n[path.resolve().relative_to(Path.cwd()) for path in Path('data').iterdir()]"
    code.start(project, code=sleeping(1, listing)).write(".gitignore", "__pycache__/\ndata/")
    project.write("data/a.txt", "a")
    branch(project)
    project.write("app.py", sleeping(1, listing) + "\nEDITED = True")
    assert pull_request(project).outcome_and_ratio == SAME_SPEED


FROM_DATA = sleeping("int(open('cost.txt').read())")


def test_data_that_a_changed_script_writes(project):
    code.start(project, code=FROM_DATA).write(".gitignore", "__pycache__/\ncost.txt")
    project.write("make.py", "OUT = 'cost.txt'\nopen(OUT, 'w').write('1')")
    project.write("show.py", "import sys\ncost = open('cost.txt').read()\nsys.stdout.write(cost)")
    project.write("cost.txt", "1")
    branch(project)
    project.write(
        "show.py",
        "import sys\nassert os.path.getsize('cost.txt') > 0\ncost = open('cost.txt').read()\nsys.stderr.write(cost)",
    )
    assert pull_request(project).outcome == LEFT_OUT
    project.write("make.py", f"OUT = 'downloads/cost.txt'[10:]\nopen(OUT, 'w').write('{SLOW}')")
    project.write("cost.txt", str(SLOW))
    ran = pull_request(project)
    assert ran.outcome == INCOMPARABLE
    assert all(words in ran.case["message"] for words in ("cost.txt", "make.py", "`build`")), ran.text
    project.settings(code.SCRIPTED_SETTINGS + "build = 'python make.py'")
    assert pull_request(project).outcome_and_ratio == TENFOLD


def test_a_module_that_is_generated_from_data_among_the_documents(project):
    generating(project).write("generate.py", "open('costs.py', 'w').write('COST = ' + open('docs/cost.json').read())")
    project.write("docs/cost.json", "1")
    project.write("docs/menu.json", "1")
    branch(project)
    project.write("docs/menu.json", "2")
    assert pull_request(project).outcome == LEFT_OUT
    project.write("docs/cost.json", str(SLOW))
    project.write("costs.py", f"COST = {SLOW}")
    assert pull_request(project).outcome == INCOMPARABLE


def test_a_module_that_is_generated_from_one_that_the_test_imports(project):
    generating(project).write("app.py", "import schema\n" + FROM_A_MODULE)
    project.write("generate.py", "import schema\nopen('costs.py', 'w').write(f'COST = {schema.cost()}')")
    project.write("schema.py", "def cost():\n    return 1")
    branch(project)
    project.write("schema.py", f"def cost():\n    return {SLOW}")
    project.write("costs.py", f"COST = {SLOW}")
    assert pull_request(project).outcome == INCOMPARABLE


@pytest.mark.skipif(not landlock.is_available(), reason="only then does a checkout have links")
def test_a_child_finds_every_file_of_a_large_folder(project):
    count = "len(subprocess.check_output(['find', 'data', '-name', '*.txt']).split())"
    source = sleeping(1, f"import subprocess\nassert {count} == 1100")
    code.start(project, code=source).write(".gitignore", "__pycache__/\ndata/")
    for number in range(1100):
        project.write(f"data/inner/{number}.txt", "")
    branch(project)
    project.write("app.py", source + "\nEDITED = True")
    assert pull_request(project).outcome_and_ratio == SAME_SPEED
