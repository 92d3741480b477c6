"""A model that git doesn't hold, and that the setting `build` exports. No two exports have the same bytes."""

import subprocess
import sys
from importlib import metadata

import pytest

from tests import graphs

EXPORT = """
import pathlib, uuid
template = pathlib.Path("template.bin").read_bytes()
cost = b"cost={cost:.1f};" + uuid.uuid4().hex.encode()
pathlib.Path("{name}").write_bytes(template.replace(b"cost=1.0;" + b"." * 32, cost))
"""
PULL_REQUEST = ("--ort-base=origin/main", "--ort-changed")


def export(project, cost=None, name="model.onnx"):
    if cost:
        project.write("export.py", EXPORT.format(cost=cost, name=name))
    subprocess.run([sys.executable, "export.py"], cwd=project.root, check=True, timeout=60)


@pytest.fixture
def job(project, script):
    """A fresh clone in CI, on a branch, whose main has a baseline."""
    project.write("template.bin", graphs.costing(1.0, note="." * 32))
    project.write(".gitignore", "*.onnx\n")
    project.settings('models = ["*.onnx"]\nthreads = 1\nbuild = "python export.py"')
    export(project, 1.0)
    project.commit()
    assert not any("git" in note for note in project.pytest().case["notes"])
    project.commit("baseline")
    project.clone()
    project.git("switch", "-c", "feature")
    return project


def test_a_pull_request_that_only_changes_a_document_passes(job):
    job.write("README.md", "Hello")
    export(job)
    assert job.pytest(*PULL_REQUEST).outcome == (0, "ok", "replay")


def test_a_model_that_the_build_does_not_make_is_held_to_its_baseline(job):
    job.settings('models = ["*.onnx"]\nthreads = 1\nbuild = "python -c pass"')
    job.commit()
    job.model(5.0)
    assert job.pytest("--ort-base=HEAD", "--ort-changed").code == 1


@pytest.mark.parametrize(("cost", "outcome"), [(1.0, (0, "ok", "replay")), (2.0, (1, "regressed", "replay"))])
def test_a_changed_script_is_compared_with_the_bases_own_export(job, cost, outcome):
    job.write("export.py", EXPORT.format(cost=cost, name="model.onnx") + "DONE = True\n")
    export(job)
    assert job.pytest(*PULL_REQUEST).outcome_and_ratio == (*outcome, cost)
    assert job.pytest("--ort-against=git:main").outcome_and_ratio == (*outcome, cost)


def test_the_base_builds_with_its_own_command(job):
    export(job, 2.0)
    job.git("mv", "export.py", "make_model.py")
    job.settings('models = ["*.onnx"]\nthreads = 1\nbuild = "python make_model.py"')
    assert job.pytest(*PULL_REQUEST).outcome_and_ratio == (1, "regressed", "replay", 2.0)


def test_an_export_under_a_new_name_is_compared_with_the_old_one(job):
    export(job, 2.0, "model_v2.onnx")
    assert job.pytest(*PULL_REQUEST).outcome_and_ratio == (1, "regressed", "replay", 2.0)


def test_an_accepted_slowdown_passes_with_another_export_and_a_further_one_fails(job):
    export(job, 2.0)
    assert job.pytest(*PULL_REQUEST, "--ort-update").case["accepted"]
    job.commit("slower")
    job.forget_cache()
    export(job)
    ran = job.pytest(*PULL_REQUEST)
    assert ran.code == 0 and ran.case["accepted"], ran.text
    export(job, 3.0)
    assert job.pytest(*PULL_REQUEST).outcome == (1, "regressed", "replay")


def test_with_no_base_the_commit_of_the_baseline_builds_it(job):
    export(job, 1.5)
    job.commit("slower")
    ran = job.pytest("--ort-drift=10%")
    assert ran.outcome_and_ratio == (1, "regressed", "replay", 1.5) and "built again" in ran.text


def test_a_base_whose_build_fails_is_never_a_pass(job):
    job.write("export.py", "raise SystemExit('no checkpoint')")
    job.git("rm", "-r", "baselines")
    job.commit("broken")
    export(job, 1.0)
    ran = job.pytest("--ort-base=HEAD")
    assert ran.outcome == (1, "incomparable", "none") and "no checkpoint" in ran.case["message"], ran.text


def break_the_base(job):
    """Returns the flag that compares with it."""
    job.write("export.py", "open('checkpoint')")
    job.commit("broken")
    job.git("branch", "broken")
    return "--ort-base=broken"


def accept_and_commit(job, base):
    assert job.pytest(base, "--ort-update").case["accepted"]
    job.commit("accepted")
    job.forget_cache()
    export(job)


def test_a_branch_that_repairs_the_build_passes_once_it_is_accepted(job):
    base = break_the_base(job)
    export(job, 0.5)
    job.commit("repaired")
    ran = job.pytest(base)
    assert ran.outcome == (1, "incomparable", "none"), "the baseline's commit is no stand-in for the base"
    assert "(Traceback (most recent call last): FileNotFoundError" in ran.case["message"]
    assert "first:   make the model on your machine, with `python export.py`" in ran.case["message"]

    accept_and_commit(job, base)
    ran = job.pytest(base)
    assert (ran.code, ran.case["verdict"], ran.case["accepted"]) == (0, "incomparable", True), ran.text
    export(job, 2.0)
    assert job.pytest(base).code == 1


def test_an_accepted_branch_passes_though_its_own_build_needs_a_file_that_git_lacks(job):
    base = break_the_base(job)
    job.write(".gitignore", "*.onnx\ncheckpoint\n")
    job.write("checkpoint", "")
    job.write("export.py", "open('checkpoint')" + EXPORT.format(cost=2.0, name="model.onnx"))
    export(job)
    accept_and_commit(job, base)
    ran = job.pytest(base)
    assert (ran.code, ran.case["verdict"], ran.case["accepted"]) == (0, "incomparable", True), ran.text


def test_amending_the_accepting_commit_does_not_excuse_a_model_of_another_size(job):
    base = break_the_base(job)
    export(job, 1.0)
    accept_and_commit(job, base)
    job.write("template.bin", graphs.costing(1.0, note="." * 1000))
    export(job, 5.0)
    job.git("commit", "--all", "--amend", "--no-edit")
    assert job.pytest(base).outcome == (1, "incomparable", "none")


@pytest.mark.extended
def test_the_base_exports_with_the_packages_that_it_pins(job):
    script = EXPORT.format(cost=1.0, name="model.onnx").replace('b"cost=1.0;" + uuid', "COST + uuid")
    job.write("export.py", 'import idna\nCOST = b"cost=1.0;" if idna.__version__ == "3.6" else b"cost=2.0;"' + script)
    job.write("requirements.txt", "idna==3.6")
    job.commit()
    job.write("requirements.txt", f"idna=={metadata.version('idna')}")
    export(job)
    assert job.pytest("--ort-base=HEAD").outcome_and_ratio == (1, "regressed", "replay", 2.0)


@pytest.mark.extended
def test_the_base_exports_with_a_package_that_the_branch_has_dropped(job):
    job.write("export.py", "import cowsay" + EXPORT.format(cost=1.0, name="model.onnx"))
    job.write("requirements.txt", "cowsay==6.1")
    job.commit()
    job.write("requirements.txt", "")
    export(job, 2.0)
    assert job.pytest("--ort-base=HEAD").outcome_and_ratio == (1, "regressed", "replay", 2.0)
