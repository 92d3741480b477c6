"""--ort-changed: what it leaves out, and all that makes it measure."""

import numpy as np
import pytest

from tests import code_projects as code
from tests import graphs
from tests.code_projects import LEFT_OUT

TESTS = """
pytestmark = [pytest.mark.ort_model("model.onnx"), pytest.mark.ort_threads(1)]
ROWS, LEAST = 2, 0

def test_one(ortperf):
    assert ortperf(inputs=np.full((ROWS, 4), 1.0)).outputs["y"].min() > LEAST

def test_two(ortperf):
    ortperf()
"""


def measured(ran):
    return sorted(name for name, case in ran.cases.items() if case["latency_ms"])


def test_unchanged_cases_load_nothing_and_take_one_line(project, script):
    for name in "abc":
        project.model(name=f"models/{name}.onnx", note=name)
    project.settings('models = "models"\nthreads = 1')
    project.pytest()
    project.commit()
    project.clone()
    script.become("another machine")
    script.loads.clear()
    ran = project.pytest("--ort-changed", f"--ort-markdown={project.outside / 'r.md'}")
    assert (ran.code, script.loads, ran.report["not_run"]) == (0, [], [])
    assert {case["verdict"] for case in ran.cases.values()} == {"unchanged"} and "3 skipped" in ran.text
    for text in (ran.text.split("= ortperf =")[1], (project.outside / "r.md").read_text()):
        assert "3 cases unchanged, and not measured" in text and "a.onnx" not in text
    project.model(2, "models/b.onnx")
    project.settings('models = "models"\nthreads = 1\nchanged = true')
    ran = project.pytest()
    assert (ran.code, measured(ran)) == (1, ["models/b.onnx[cpu-t1]"])


@pytest.mark.parametrize(
    "setting",
    [
        'tolerance = "4%"',
        'budget = { median = "1s" }',
        'stored-tolerance = "20%"',
        'option = { opt_level = "basic" }',
        'option = { "optimization.table_path" = "a/b" }',
        'env = { OMP_WAIT_POLICY = "ACTIVE" }',
        "dim = { batch = 2 }",
        'shape = { x = "3x4" }',
        "seed = 1",
        'inputs = "x.npy"',
    ],
)
def test_a_changed_setting_is_measured_until_an_update(repo, setting):
    np.save(repo.root / "x.npy", graphs.ones(1, 4))
    repo.settings(setting)
    assert measured(repo.gate("--ort-changed")) and measured(repo.gate("--ort-changed", "--ort-update"))
    assert repo.gate("--ort-changed", "--ort-max-time=5", "--ort-strict").outcome == LEFT_OUT
    repo.settings("")
    assert measured(repo.gate("--ort-changed"))


def test_other_input_values_and_other_external_data_are_measured(project, script):
    project.settings('inputs = "x.npy"')
    np.save(project.root / "x.npy", graphs.ones(64, 96))
    graphs.save_external(graphs.layers(1), project.root / "model.onnx")
    project.gate()
    assert project.gate("--ort-changed").outcome == LEFT_OUT
    np.save(project.root / "x.npy", graphs.ones(64, 96) * 2)
    assert measured(project.gate("--ort-changed", "--ort-update"))
    data = project.root / "weights.data"
    data.write_bytes(bytes(data.stat().st_size))
    assert measured(project.gate("--ort-changed"))


@pytest.mark.parametrize(
    ("old", "new", "tests"),
    [
        ("ortperf()", "ortperf()  # a comment", []),
        ("    ortperf()", "    assert ortperf()", ["two"]),
        ("4), 1.0)", "4), 2.0)", ["one"]),
        ("LEAST = 2, 0", "LEAST = 2, -1", ["one", "two"]),
    ],
)
def test_only_the_tests_that_an_edit_can_affect_are_measured(project, script, old, new, tests):
    project.model()
    project.tests(TESTS)
    project.pytest()
    project.tests(TESTS.replace(old, new))
    ran = project.pytest("--ort-changed")
    assert ran.code == 0 and measured(ran) == [f"test_it.py::test_{name}[cpu-t1]" for name in tests]


def test_in_doubt_it_measures(repo, script):
    script.become("another machine")
    assert measured(repo.gate("--ort-changed", "--ort-update"))
    assert measured(repo.gate("--ort-changed", "--ort-explain"))
    with repo.editing() as record:
        del record["definition"]  # as release 1.0 wrote it
    assert measured(repo.gate("--ort-changed"))


def test_a_branchs_own_update_does_not_hide_its_change(repo):
    repo.git("switch", "-c", "slower")
    repo.model(2)
    repo.gate("--ort-update")
    repo.commit()
    assert repo.gate("--ort-changed").outcome == LEFT_OUT
    assert repo.gate("--ort-changed", "--ort-base=main").case["verdict"] == "regressed"


@pytest.mark.extended
def test_a_file_that_code_would_find_by_listing_counts(project):
    reading = "import glob\nDATA = [open(name).read() for name in glob.glob('data/*.txt')]"
    code.start(project, code=code.sleeping(1) + reading)
    project.write("data/a.txt", "a")
    code.record(project)
    project.write("README.md", "Only words.")
    assert project.pytest("--ort-changed").outcome == LEFT_OUT
    project.write("data/b.txt", "b")
    assert measured(project.pytest("--ort-changed", code.QUICKLY))


def test_a_report_in_which_nothing_changed_can_be_accepted(project, script):
    project.model()
    project.gate()
    project.gate("--ort-changed")
    ran = project.ortperf("baselines", "accept", project.outside / "report.json")
    assert (ran.code, ran.text) == (0, "No baseline needed a change.\n")


def test_it_works_against_a_commit(repo):
    assert repo.gate("--ort-changed", "--ort-against=git:HEAD").outcome == LEFT_OUT
    repo.model(2)
    assert repo.gate("--ort-changed", "--ort-against=git:HEAD").outcome == (1, "regressed", "replay")


def test_a_hub_model_that_is_pinned_to_a_commit_is_left_out_without_a_download(project, script):
    project.settings(f'models = "hf://nobody/nothing/model.onnx@{"a" * 40}"\nthreads = 1\noffline = true')
    project.commit()
    assert project.pytest("--ort-changed", "--ort-base=HEAD").outcome == LEFT_OUT
    project.settings(f'models = "hf://nobody/nothing/model.onnx@{"b" * 40}"\nthreads = 1\noffline = true')
    assert project.pytest("--ort-changed", "--ort-base=HEAD").outcome == (1, "error", "none")


def test_a_model_that_is_as_recorded_is_measured_if_the_base_has_another(repo):
    repo.model(0.5)
    repo.commit()
    repo.git("switch", "-c", "change")
    repo.model(1.0)
    assert repo.gate("--ort-changed", "--ort-base=main").outcome == (1, "regressed", "replay")
