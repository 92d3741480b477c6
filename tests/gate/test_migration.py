"""Files that a release wrote still open, and still mean what they meant."""

import hashlib
import json
import shutil
from types import SimpleNamespace

import onnxruntime
import pytest
from msgspec.structs import replace

from pytest_ortperf.domain.documents import from_json, to_json
from pytest_ortperf.domain.records import Record
from pytest_ortperf.gate.migration import migrated
from pytest_ortperf.report import document
from pytest_ortperf.store.baseline_file import BaselineFile
from pytest_ortperf.store.lookup import Baseline
from tests import FORMAT_1, FORMAT_2, FORMAT_3

WHOLE = {"incomplete": False, "unfinished": []}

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
            case
            | {"checks": [], "sessions": None, "feeds": [], "report_only": False, "readings": [], "commits": []}
            | {"load": None, "tracked": {}}
            for case in stored["cases"]
        ],
        "weakened": [],
        **WHOLE,
    }
    for explanation in filter(None, (case["explanation"] for case in stored["cases"])):
        explanation |= {"parts": [], "sessions": {}, "functions": [], "proof": None, "option": None}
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


def as_release_1_0_wrote(record):
    del record["workload"]["feeds"], record["workload"]["generator"]
    del record["lineage"]["levels"], record["lineage"]["margins"]
    for entry in record["machines"]:
        del entry["reference"]["library"]


@pytest.mark.parametrize("flags", [(), ("--ort-method=stored",)], ids=["auto", "stored"])
def test_times_stored_by_format_1_are_left_alone_until_an_update(project, script, flags):
    shutil.copytree(FORMAT_1, project.root, dirs_exist_ok=True)
    with project.editing() as stored:
        (entry,) = stored["machines"]
        stored["recipe"]["runtimes"][0]["version"] = entry["runtime"]["version"] = onnxruntime.__version__
    script.become(**entry["class"])
    ran = project.gate(*flags)
    assert ran.outcome == (0, "unchanged", "none") and "--ort-update records new times" in ran.text
    project.gate("--ort-update")
    assert project.gate(*flags).outcome == (0, "ok", "stored")


def test_what_release_1_0_left_out_or_digested_is_no_change(project, script):
    project.model()
    project.settings('env = { KMP_AFFINITY = "none" }\noption = { "session.load_config_from_model" = 0 }')
    project.gate()
    with project.editing() as stored:
        as_release_1_0_wrote(stored)
        stored["recipe"]["options"] = {}
        stored["recipe"].pop("variables", None)
        stored["machines"][0]["context"]["$KMP_AFFINITY"] = "#" + hashlib.sha256(b"none").hexdigest()[:6]
    ran = project.gate()
    assert (ran.outcome, ran.case["changes"]) == ((0, "unchanged", "none"), [])


def test_a_slowdown_that_release_1_0_accepted_stays_accepted(repo):
    repo.git("switch", "-c", "slower")
    repo.model(1.5)
    repo.gate("--ort-update")
    with repo.editing() as stored:
        as_release_1_0_wrote(stored)
    repo.commit()
    ran = repo.gate("--ort-base=main")
    assert (ran.code, ran.case["verdict"], ran.case["accepted"]) == (0, "regressed", True)


def test_the_digest_of_a_compiled_model_and_of_ignored_files_are_brought_up_to_date(project):
    (stored,) = json.loads((FORMAT_1 / "baselines/model.onnx.json").read_text())["cases"].values()
    stored["machines"][0]["context"][".env"] = "0123abcd"
    record = from_json(stored, Record)
    today = replace(record.recipe.model, digest="1" * 64, file_digest=record.recipe.digest)
    case = SimpleNamespace(options={}, env={}, matrix_options={})
    found = migrated(Baseline(record=record, own=record), case, project.root, today).record
    assert found.recipe.model == today and ".env" not in found.machines[0].context


def test_files_written_by_format_2_open_whole(project):
    shutil.copytree(FORMAT_2, project.root, dirs_exist_ok=True)
    paths = sorted(project.root.glob("baselines/*.json"))
    assert [json.loads(path.read_text())["format"] for path in paths] == [2, 2, 1, 1, 1, 1]
    for path in paths:
        text = BaselineFile(path.read_text(), path.name)
        assert to_json(text.all()) == json.loads(path.read_text())["cases"]
        assert text.with_changes({}).text == path.read_text()
    stored = json.loads((FORMAT_2 / "report.json").read_text())
    for reading in (one for case in stored["cases"] for one in case["readings"]):
        reading |= {"load": None, "track": None}
    for explanation in filter(None, (case["explanation"] for case in stored["cases"])):
        explanation |= {"proof": None, "option": None}
    for weakening in stored["weakened"]:
        weakening |= {"old_limit": None, "new_limit": None}
    later = {"commits": [], "load": None, "tracked": {}}
    with_later_fields = stored | WHOLE | {"cases": [case | later for case in stored["cases"]]}
    assert to_json(document.read(FORMAT_2 / "report.json")) == with_later_fields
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
    project.pytest("bench_app.py", "--ort-code", "--ort-tolerance=100%", "--ort-update")
    assert json.loads(project.baseline_path("bench_app.py").read_text())["format"] == 3
    assert (
        project.pytest("bench_app.py", "--ort-code", "--ort-tolerance=100%", "--ort-changed").case["verdict"]
        == "unchanged"
    )


def test_files_written_by_format_3_open_whole(project):
    shutil.copytree(FORMAT_3, project.root, dirs_exist_ok=True)
    paths = sorted(project.root.glob("baselines/*.json"))
    assert [json.loads(path.read_text())["format"] for path in paths] == [3, 3, 1]
    for path in paths:
        text = BaselineFile(path.read_text(), path.name)
        assert to_json(text.all()) == json.loads(path.read_text())["cases"]
        assert text.with_changes({}).text == path.read_text()
    stored = json.loads((FORMAT_3 / "report.json").read_text())
    for explanation in filter(None, (case["explanation"] for case in stored["cases"])):
        explanation |= {"proof": None, "option": None}
    for weakening in stored["weakened"]:
        weakening |= {"old_limit": None, "new_limit": None}
    assert to_json(document.read(FORMAT_3 / "report.json")) == stored | WHOLE
    outputs = [f"--{kind}=out.{kind}" for kind in ("markdown", "html", "csv")]
    assert project.ortperf("report", "report.json", *outputs).code == 0
    text = (project.root / "out.markdown").read_text()
    assert all(words in text for words in ("tolerance 50% -> 60%", "first_token ~", "recall 0.9"))
    assert project.ortperf("baselines", "accept", "report.json").code == 0


@pytest.mark.extended
def test_a_format_3_baseline_of_code_still_gates(project):
    shutil.copytree(FORMAT_3, project.root, dirs_exist_ok=True)
    on_todays_runtime(project, "bench_app.py")
    project.commit()
    flags = ("bench_app.py", "--ort-code", "--ort-tolerance=50%")
    assert project.pytest(*flags, "--ort-changed").case["verdict"] == "unchanged"
    project.write("app.py", (FORMAT_3 / "app.py").read_text().replace("0.001", "0.01"))
    ran = project.pytest(*flags)
    assert ran.outcome == (1, "regressed", "replay") and ran.case["changes"] == ["code in app.py"]
