"""Files that a release wrote still open, and still mean what they meant."""

import hashlib
import json
import shutil

import onnxruntime
import pytest

from pytest_ortperf.domain.documents import to_json
from pytest_ortperf.report import document
from pytest_ortperf.store.baseline_file import BaselineFile
from pytest_ortperf.worker import graphs, reference
from pytest_ortperf.worker.messages import TimeReferences
from tests import FORMAT_1, FORMAT_2

OWNERS = ("hub", "model.onnx", "test_it.py", "timed.onnx")


def test_files_written_by_format_1_open_whole(project):
    shutil.copytree(FORMAT_1, project.root, dirs_exist_ok=True)
    for path in [project.baseline_path(owner) for owner in OWNERS]:
        text = BaselineFile(path.read_text(), path.name)
        assert to_json(text.all()) == json.loads(path.read_text())["cases"]
        assert text.with_changes({}).text == path.read_text()
    stored = json.loads((FORMAT_1 / "report.json").read_text())
    with_later_fields = stored | {
        "cases": [
            case | {"checks": [], "sessions": None, "feeds": [], "report_only": False, "readings": []}
            for case in stored["cases"]
        ],
        "weakened": [],
    }
    for explanation in filter(None, (case["explanation"] for case in stored["cases"])):
        explanation |= {"parts": [], "sessions": {}, "functions": []}
    for comparison in (one for case in stored["cases"] for one in case["comparisons"].values()):
        comparison["times"] = None
    assert to_json(document.read(FORMAT_1 / "report.json")) == with_later_fields
    outputs = [f"--{kind}=out.{kind}" for kind in ("markdown", "html", "csv")]
    assert project.ortperf("report", "report.json", *outputs).code == 0
    assert all(case["id"] in (project.root / "out.csv").read_text() for case in stored["cases"])
    assert project.ortperf("baselines", "accept", "report.json").code == 0


def test_a_format_1_baseline_still_gates(project, script):
    shutil.copytree(FORMAT_1, project.root, dirs_exist_ok=True)
    with project.editing() as stored:
        inputs = stored["workload"]["inputs"]
        stored["recipe"]["runtimes"][0]["version"] = onnxruntime.__version__
    project.commit()
    project.model(1.5)
    ran = project.gate()
    assert ran.outcome == (1, "regressed", "replay")
    assert ran.case["record"]["workload"]["inputs"] == inputs


@pytest.mark.parametrize(("slowdown", "outcome"), [(1.0, (0, "ok")), (1.5, (1, "regressed"))])
def test_times_stored_by_format_1_still_gate(project, script, slowdown, outcome):
    shutil.copytree(FORMAT_1, project.root, dirs_exist_ok=True)
    shutil.copy(FORMAT_1 / "model.onnx", project.root / "timed.onnx")
    with project.editing("timed.onnx") as stored:
        (entry,) = stored["machines"]
        stored["recipe"]["runtimes"][0]["version"] = entry["runtime"]["version"] = onnxruntime.__version__
    script.become(**entry["class"])
    script.references_take(lambda: [entry["reference"][f"{name}_ms"] * 1e6 for name in ("compute", "memory")])
    script.factor = lambda load, call: slowdown * entry["metrics"]["min_ms"] / load["cost"]
    ran = project.pytest("--ort-model=timed.onnx", "--ort-threads=1")
    assert ran.outcome == (*outcome, "stored")
    assert ran.case["ratio"] == pytest.approx(slowdown, rel=0.01)


def test_the_reference_workloads_are_those_whose_times_were_stored(monkeypatch):
    digests = []

    def note(cores, *shape):
        digests.append(hashlib.sha256(graphs.matmul_chain(*shape)).hexdigest()[:12])
        return lambda: None

    monkeypatch.setattr(reference, "_on_onnxruntime", note)
    reference.measure(TimeReferences([0], 1, 2**20, library=None))
    assert digests == ["2d7cb52c448a", "75f022684e5d"]


def test_files_written_by_format_2_open_whole(project):
    shutil.copytree(FORMAT_2, project.root, dirs_exist_ok=True)
    paths = sorted(project.root.glob("baselines/*.json"))
    assert [json.loads(path.read_text())["format"] for path in paths] == [2, 2, 1, 1, 1, 1]
    for path in paths:
        text = BaselineFile(path.read_text(), path.name)
        assert to_json(text.all()) == json.loads(path.read_text())["cases"]
        assert text.with_changes({}).text == path.read_text()
    assert to_json(document.read(FORMAT_2 / "report.json")) == json.loads((FORMAT_2 / "report.json").read_text())
    outputs = [f"--{kind}=out.{kind}" for kind in ("markdown", "html", "csv")]
    assert project.ortperf("report", "report.json", *outputs).code == 0
    text = (project.root / "out.markdown").read_text()
    assert all(words in text for words in ("load tolerance 200% -> 300%", "first_token ~", "wait at app.py:4"))
    assert "Updated 6 baselines" in project.ortperf("baselines", "accept", "report.json").text


def on_todays_runtime(project, owner):
    with project.editing(owner) as stored:
        stored["recipe"]["runtimes"][0]["version"] = onnxruntime.__version__
    return stored


@pytest.mark.parametrize("model", ["model.onnx", "decoder.onnx"])
def test_inputs_are_generated_as_format_2_recorded_them(project, script, model):
    shutil.copytree(FORMAT_2, project.root, dirs_exist_ok=True)
    stored = on_todays_runtime(project, model)
    ran = project.pytest(f"--ort-model={model}", "--ort-threads=1", "--ort-method=replay")
    assert (ran.outcome, ran.case["changes"]) == ((0, "ok", "replay"), [])
    assert ran.case["record"]["workload"] == stored["workload"]


@pytest.mark.extended
def test_a_format_2_baseline_of_code_still_gates(project):
    shutil.copytree(FORMAT_2, project.root, dirs_exist_ok=True)
    on_todays_runtime(project, "bench_app.py")
    project.commit()
    project.write("app.py", (FORMAT_2 / "app.py").read_text().replace("0.001", "0.01"))
    ran = project.pytest("bench_app.py", "--ort-code", "--ort-tolerance=100%")
    assert ran.outcome == (1, "regressed", "replay") and "code in app.py" in ran.case["changes"]
