"""The old side of code is really old, however the project is laid out, installed and cloned."""

import pytest

from tests import code_projects as code
from tests.code_projects import (
    INCOMPARABLE,
    REGRESSED,
    SAME_SPEED,
    SLOW,
    TENFOLD,
    TEST,
    against_head,
    notes_of,
    sleeping,
)

pytestmark = pytest.mark.extended
BACKENDS = {
    "hatchling": '[build-system]\nrequires = ["hatchling"]\nbuild-backend = "hatchling.build"',
    "setuptools": '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "setuptools.build_meta"',
}


AS_ON_WINDOWS = """
    import os
    from pytest_ortperf.worker.watch import landlock

    def refuse(*arguments, **options):
        raise OSError("A required privilege is not held by the client")

    os.symlink = refuse
    landlock.is_available = lambda: False
    """


def slowed(project, source="app.py", **how):
    project.write(source, sleeping(SLOW))
    return against_head(project, **how)


def test_pythonpath_in_the_ini(project):
    code.start(project, "src/app/core.py", "app.core", '[tool.pytest.ini_options]\npythonpath = ["src"]').commit()
    assert slowed(project, "src/app/core.py").outcome_and_ratio == TENFOLD


def test_pythonpath_in_the_environment(project):
    code.start(project, "lib/app.py").commit()
    project.add_to_pythonpath(project.root / "lib")
    assert slowed(project, "lib/app.py", separately=True).outcome_and_ratio == TENFOLD


@pytest.mark.parametrize(
    ("backend", "folder", "flags", "sign"),
    [
        ("hatchling", "src/app", ["-e"], "*app.pth"),
        ("setuptools", "code", ["-e"], "__editable__*finder.py"),
        ("hatchling", "src/app", [], "app/core.py"),
    ],
    ids=["path file", "import hook", "copy"],
)
def test_an_installed_project(project, install, backend, folder, flags, sign):
    layout = '[tool.setuptools]\npackages = ["app"]\npackage-dir = {app = "code"}'
    building = f'[project]\nname = "app"\nversion = "1"\n{BACKENDS[backend]}\n{layout}'
    code.start(project, f"{folder}/core.py", "app.core", building).write(f"{folder}/__init__.py", "")
    install(*flags, project.root)
    assert list(project.root.glob(f".venv/lib/*/site-packages/{sign}"))
    code.record(project, separately=True)
    project.write(f"{folder}/core.py", sleeping(SLOW))
    install("--reinstall", *flags, project.root)
    ran = project.pytest(separately=True)
    assert ran.outcome_and_ratio == TENFOLD, ran.text
    assert ran.case["changes"] == [f"code in {folder}/core.py"]


def test_a_copy_installed_in_the_project_needs_no_link_where_none_may_be_made(project, install):
    """As on Windows, which has no Landlock either."""
    building = f'[project]\nname = "app"\nversion = "1"\n{BACKENDS["hatchling"]}'
    code.start(project, "src/app/core.py", "app.core", building).write("src/app/__init__.py", "")
    project.write("windows.py", AS_ON_WINDOWS)
    project.commit()
    project.write("src/app/core.py", sleeping(SLOW))
    install(project.root)
    ran = against_head(project, "-p", "windows", separately=True)
    assert ran.outcome_and_ratio == TENFOLD, ran.text


def test_a_package_in_a_monorepo_that_imports_its_neighbour(project):
    project.script_the_clock()
    project.write("services/search/pyproject.toml", f"[tool.ortperf]{code.SCRIPTED_SETTINGS}")
    project.write("services/search/pytest.ini", "[pytest]\npythonpath = ../../shared")
    project.write(f"services/search/tests/{TEST}", code.benchmark_of())
    project.write("shared/app.py", sleeping())
    project.enter(project.root / "services/search")
    code.record(project)
    project.write("shared/app.py", sleeping(SLOW))
    project.forget_cache()
    ran = project.pytest()
    assert ran.outcome_and_ratio == TENFOLD, ran.text
    assert ran.case["changes"] == ["code in ../../shared/app.py"]


def test_a_child_process_runs_the_old_code_too(project):
    calling = f"""
        import os, subprocess, sys, time
        def work():
            variables = os.environ | {{"PYTHONPATH": os.environ["PYTHONPATH"] + os.pathsep + {str(project.root)!r}}}
            command = [sys.executable, "-P", "-c", "import inner; print(inner.SECONDS)"]
            time.sleep(int(subprocess.check_output(command, env=variables)))
            return 42
        """
    code.start(project, code=calling).write("inner.py", "SECONDS = 1")
    project.commit()
    project.write("inner.py", f"SECONDS = {SLOW}")
    ran = against_head(project)
    assert ran.outcome_and_ratio == TENFOLD, ran.text
    assert ran.case["changes"] == ["code in inner.py"]


@pytest.mark.parametrize("is_committed_later", [False, True])
def test_a_baseline_recorded_on_uncommitted_edits(project, is_committed_later):
    code.start(project, code=sleeping(SLOW)).commit()
    project.write("app.py", "from helper import work")
    project.write("helper.py", sleeping())
    project.git("add", "helper.py")
    project.pytest()
    if is_committed_later:
        project.commit()
        project.forget_cache()
    project.write("helper.py", sleeping(SLOW))
    assert project.pytest().outcome_and_ratio == TENFOLD
    if not is_committed_later:
        project.forget_cache()
        ran = project.pytest()
        assert ran.outcome == INCOMPARABLE
        assert "isn't in the cache or git history" in ran.case["message"]


def test_a_project_without_git(project):
    assert "isn't in a git repository" in notes_of(code.start(project).pytest())
    project.write("app.py", sleeping(SLOW))
    assert project.pytest().outcome_and_ratio == TENFOLD


def test_a_shallow_clone_with_an_empty_cache(project):
    code.record(code.start(project))
    for number in range(4):
        project.write("app.py", sleeping(SLOW + number))
        project.commit()
    project.clone("--depth=1")
    offline = project.pytest("--ort-offline")
    assert offline.outcome == INCOMPARABLE
    assert "shallow" in offline.case["message"]
    assert project.pytest().outcome_and_ratio == (*REGRESSED, SLOW + 3)
    assert project.git("status", "--porcelain") == ""


def test_a_branch_cant_accept_its_own_slowdown_unnoticed(project):
    code.record(code.start(project))
    project.git("switch", "-c", "feature")
    project.write("app.py", sleeping(SLOW))
    project.commit()
    assert project.pytest("--ort-base=main").outcome_and_ratio == TENFOLD
    assert project.pytest("--ort-update").case["accepted"]
    project.commit()
    ran = project.pytest("--ort-base=main")
    assert (ran.outcome, ran.case["accepted"]) == ((0, "regressed", "replay"), True)
    assert project.pytest().outcome == code.UNCHANGED
    assert "10.0x, replayed\n    code" in project.ortperf("baselines", "diff", "main").text


def test_ignored_files_are_shared_and_named(project):
    code.start(project, code=sleeping(1, "open('downloads/words.txt').read()"))
    project.write(".gitignore", "downloads/\n__pycache__/")
    project.write("downloads/words.txt", "a b")
    project.commit()
    project.write("app.py", sleeping(1, "open('downloads/words.txt').read() # edited"))
    ran = against_head(project)
    assert ran.outcome_and_ratio == SAME_SPEED
    assert "shared today's downloads/words.txt" in notes_of(ran)


SERVING = """
    import numpy as np, onnxruntime, pathlib, time
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(pathlib.Path(__file__).parent / "models/m.onnx", options)
    def work():
        session.run(None, {"x": np.ones((64, 96), np.float32)})
        time.sleep(session.get_modelmeta().version / 1000)
        return 42
    """


@pytest.mark.parametrize("kept", ["in git", "in LFS", "ignored"])
def test_a_model_that_the_code_loads_is_replayed(project, kept):
    code.start(project, code=SERVING).write("models/m.onnx", code.model_of(1))
    project.git("init")
    if kept == "in LFS":
        project.git("lfs", "install", "--local")
        project.git("lfs", "track", "*.onnx")
    elif kept == "ignored":
        project.write(".gitignore", "models/\n__pycache__/")
    code.record(project, separately=True)
    project.write("models/m.onnx", code.model_of(SLOW))
    if kept != "ignored":
        project.forget_cache()
        assert against_head(project, separately=True).outcome_and_ratio == TENFOLD
    ran = project.pytest(separately=True)
    assert ran.outcome_and_ratio == TENFOLD, ran.text
    assert "models/m.onnx" in ran.case["changes"][0]


def test_a_file_that_only_native_code_reads_is_replayed(project):
    reading = """
        import subprocess, time
        ms = int(subprocess.check_output(["cat", "cost.txt"]))
        def work():
            time.sleep(ms / 1000)
            return 42
        """
    code.start(project, code=reading).write("cost.txt", "1")
    code.record(project)
    project.write("cost.txt", str(SLOW))
    assert project.pytest().outcome_and_ratio == TENFOLD


def test_code_in_a_submodule(project):
    inner = project.outside / "inner"
    inner.mkdir()
    (inner / "app.py").write_text(sleeping())
    for command in (["init"], ["add", "."], ["commit", "-m", "first"]):
        project.git("-C", inner, *command)
    code.start(project, "unused.py", "vendored.app").git("init")
    project.git("-c", "protocol.file.allow=always", "submodule", "add", inner, "vendored")
    project.commit()
    assert slowed(project, "vendored/app.py").outcome_and_ratio == TENFOLD


WITH_A_FALLBACK = """
    try:
        from vendored.app import work
    except ImportError:
        from slow import work
    """


def remove_a_submodule(project, folder):
    """Gives the last commit that has it."""
    inner = project.outside / "inner"
    inner.mkdir()
    (inner / "app.py").write_text(sleeping())
    for command in (["init"], ["add", "."], ["commit", "-m", "first"]):
        project.git("-C", inner, *command)
    code.start(project, code=WITH_A_FALLBACK).write("slow.py", sleeping(SLOW))
    project.git("init")
    project.git("-c", "protocol.file.allow=always", "submodule", "add", inner, folder)
    base = project.commit()
    project.git("rm", folder)
    project.commit()
    return base


def test_the_old_version_has_a_submodule_that_was_removed(project):
    base = remove_a_submodule(project, "vendored")
    assert project.pytest(f"--ort-against=git:{base}").outcome_and_ratio == TENFOLD

    project.clone()
    ran = project.pytest(f"--ort-against=git:{base}")
    assert ran.outcome == INCOMPARABLE
    assert "may need the submodule vendored" in ran.case["message"]
    assert "`git submodule update --init --recursive`" in ran.case["message"]

    project.git("checkout", base)
    project.git("-c", "protocol.file.allow=always", "submodule", "update", "--init", "--recursive")
    project.git("checkout", "--recurse-submodules", "-")
    assert project.pytest(f"--ort-against=git:{base}").outcome_and_ratio == TENFOLD


def test_a_lost_submodule_that_nothing_names_is_not_needed(project):
    base = remove_a_submodule(project, "docs/theme")
    project.clone()
    assert project.pytest(f"--ort-against=git:{base}").outcome_and_ratio == SAME_SPEED


def test_a_script_that_is_no_longer_executable(project):
    falling_back = """
        import os, time
        def work():
            time.sleep(0.001 if os.access("quick.sh", os.X_OK) else 0.01)
            return 42
        """
    script = code.start(project, code=falling_back).write("quick.sh", "true")
    script.chmod(0o755)
    code.record(project)
    script.chmod(0o644)
    for ran in (project.pytest(), against_head(project)):
        assert ran.outcome_and_ratio == TENFOLD


def test_a_rename_of_the_test_and_its_function_escapes_nothing(project):
    code.record(code.start(project))
    project.write("app.py", sleeping(SLOW))
    project.write(TEST, code.benchmark_of(name="test_renamed"))
    assert project.pytest().outcome_and_ratio == TENFOLD
    assert against_head(project).outcome_and_ratio == TENFOLD
    project.write("app.py", sleeping(SLOW).replace("work", "labour"))
    project.write(TEST, code.benchmark_of(call="labour"))
    ran = project.pytest()
    assert ran.outcome_and_ratio == TENFOLD
    assert {one["reason"] for one in ran.case["checks"] if one["against"] == "old_side_same_work"} == {"no_old_side"}


def test_old_code_that_no_longer_runs_is_incomparable(project):
    code.start(project, code=sleeping(1, "raise RuntimeError('the service is gone')")).commit()
    project.write("app.py", sleeping())
    ran = against_head(project)
    assert ran.outcome == INCOMPARABLE
    assert "the service is gone" in ran.case["message"]


# Packages

BY_VERSION = """
    import time, idna
    def work():
        time.sleep(0.001 if idna.__version__ == "3.6" else 0.01)
        return 42
    """


def test_a_bumped_package_is_replayed_at_its_old_version(project, install):
    code.start(project, code=BY_VERSION).write("requirements.txt", "idna==3.6")
    install("idna==3.6")
    code.record(project, separately=True)
    project.write("requirements.txt", "idna==3.7")
    install("idna==3.7")
    for ran in (project.pytest(separately=True), against_head(project, separately=True)):
        assert ran.outcome_and_ratio == TENFOLD, ran.text
        assert ran.case["changes"] == ["idna 3.6 -> 3.7"]
        assert "ran with idna 3.6" in notes_of(ran)


def test_an_old_release_isnt_asked_for_the_pytest_plugin_of_a_newer_one(project, install):
    install("faker==4.0.3", with_dependencies=True)
    code.record(code.start(project, code=code.sleeping(1, "import faker")), separately=True)
    install("faker==20.1.0", with_dependencies=True)
    assert project.pytest(separately=True).outcome_and_ratio == SAME_SPEED


def test_an_old_numpy_runs_beside_todays_onnxruntime(project, install):
    checking = """
    def work(run=work):
        time.sleep(0.009 * (np.__version__ != "2.2.6"))
        return run()
    """
    code.start(project, code=SERVING + checking).write("models/m.onnx", code.model_of(1))
    install("numpy==2.2.6")
    code.record(project, separately=True)
    install("numpy==2.3.1")
    ran = project.pytest(separately=True)
    assert ran.outcome_and_ratio == TENFOLD, ran.text
    assert ran.case["changes"] == ["numpy 2.2.6 -> 2.3.1"]


@pytest.mark.parametrize(
    ("name", "version", "cause"),
    [
        ("left-pad", "1.0", "isn't installed now and isn't in the old commit's requirements"),
        ("numpy", "@ https://example.invalid/numpy.whl", "is no package and version"),
        ("numpy", "1.3.0", "numpy==1.3.0"),  # which has no wheel
    ],
)
def test_a_baseline_cant_have_anything_installed(project, name, version, cause):
    code.record(code.start(project))
    with project.editing(TEST) as record:
        record["recipe"]["code"] |= {"packages": {name: version}, "direct_packages": [name]}
    ran = project.pytest()
    assert ran.outcome == INCOMPARABLE
    assert cause in ran.case["message"]
