"""The baseline format, and that a baseline file is never trusted."""

import json
import random
import threading

import pytest

from pytest_ortperf.domain.documents import from_json, to_json
from pytest_ortperf.domain.errors import Unobtainable
from pytest_ortperf.domain.records import Record, RuntimeRecord
from pytest_ortperf.environments.builds import pinned_wheels
from pytest_ortperf.store import baseline_file
from pytest_ortperf.store.baseline_file import BaselineFile, merged
from pytest_ortperf.store.baselines import BaselineFolder
from tests import FORMAT_1


@pytest.fixture
def record():
    return json.loads((FORMAT_1 / "baselines/model.onnx.json").read_text())["cases"]["model.onnx[cpu-t1]"]


def test_other_records_keep_their_bytes_however_they_are_laid_out(record):
    odd = json.dumps(record, separators=(" ,", " : "))
    text = BaselineFile(f'{{"later": [1], "cases": {{"b": {odd}}}, "format": 1}}', "file")
    changed = text.with_changes({"a": from_json(record, Record)}).text
    assert odd in changed
    assert json.loads(changed) == {"later": [1], "format": 1, "cases": {"a": record, "b": record}}
    assert list(json.loads(changed)["cases"]) == ["a", "b"]


def test_changed_text_reads_as_if_it_were_parsed_again(record):
    text, expected, generator = BaselineFile(None, "file"), {}, random.Random(0)
    for step in range(100):
        changes = {
            key: generator.choice([None, from_json(record | {"step": step}, Record)])
            for key in generator.sample('abé"😀', 2)
        }
        text = text.with_changes(changes)
        expected = {key: value for key, value in (expected | changes).items() if value}
        assert text.all() == BaselineFile(text.text, "file").all() == expected


def test_keys_from_a_later_release_survive_an_update(record):
    stored = json.loads(json.dumps(record))
    for place in (stored, stored["recipe"], stored["recipe"]["runtimes"][0], stored["machines"][0], stored["workload"]):
        place["later"] = 1
    assert to_json(merged(from_json(stored, Record), from_json(record, Record))) == stored


def test_two_updates_at_once_keep_both_sets_of_cases(project, record):
    def update(name):
        for index in range(10):
            BaselineFolder(project.root / "baselines", project.root).accept(
                "m.onnx.json", [(f"{name}{index}", from_json(record, Record))]
            )

    threads = [threading.Thread(target=update, args=(name,)) for name in "ab"]
    for action in (threading.Thread.start, lambda thread: thread.join(60)):
        for thread in threads:
            action(thread)
    assert len(project.records("m.onnx")) == 20


@pytest.mark.parametrize(
    "change",
    [
        {"distribution": "onnxruntime-evil"},
        {"version": "1.21.0 --index-url https://example.invalid"},
        {"version": "1.21.0\n"},
        {"version": "1.*"},
        {"plugin": {"distribution": "onnxruntime-ep-evil", "version": "1.0"}},
        {"libraries": {"nvidia-evil": "1.0"}},
    ],
    ids=str,
)
def test_a_baseline_installs_only_official_releases(change):
    official = {
        "platform": "any",
        "distribution": "onnxruntime-gpu",
        "version": "1.18.1",
        "libraries": {"nvidia-cudnn-cu12": "9.1.0.70"},
    }
    assert pinned_wheels(from_json(official, RuntimeRecord), "2.0.0") == [
        "onnxruntime-gpu==1.18.1",
        "nvidia-cudnn-cu12==9.1.0.70",
        "numpy==1.26.4",
    ]
    with pytest.raises(Unobtainable):
        pinned_wheels(from_json(official | change, RuntimeRecord), "2.0.0")


def test_a_baseline_cannot_name_files_or_libraries(project, script, mischief):
    project.model(1.0)
    project.gate()
    outside = project.model(1.0, project.outside / "m.onnx")
    with project.editing() as stored:
        stored["recipe"]["options"] = {"custom_ops": str(mischief), "ep.context_file_path": "x", "session.a": "../x"}
    script.loads.clear()
    assert project.gate("--ort-method=replay").outcome == (0, "ok", "replay")
    assert {(*load["spec"]["custom_ops"], *load["spec"]["entries"]) for load in script.loads} == {()}
    project.forget_cache()
    project.model(2.0)
    (project.root / "link.onnx").symlink_to(outside)
    for path in (str(outside), f"../../{outside.parent.name}/m.onnx", "link.onnx"):
        with project.editing() as stored:
            stored["recipe"]["model"]["path"] = path
        assert project.gate("--ort-method=replay").outcome == (1, "incomparable", "none")
    with project.editing() as stored:
        stored["recipe"]["model"]["hub"] = {"repo": "some/one", "file": "m.onnx", "revision": "main"}
    assert "some/one" not in project.gate("--ort-method=replay", "--ort-offline").case["message"]
    with project.editing() as stored:
        stored["recipe"]["model"]["digest"] = "../../x"
    assert project.gate().refused("is damaged")


def test_a_committed_symlink_cannot_lead_a_write_outside(project):
    project.model()
    (project.root / "baselines").symlink_to(project.outside)
    assert project.gate().refused("leads outside")


def test_variables_that_the_matrix_did_not_name_reach_no_file(project, script):
    project.setenv(TOKEN="hunter2")
    project.settings('env = { FIXED = "/home/someone/secret" }')
    project.model()
    project.gate()
    project.model(2.0)
    project.gate("--ort-html=r.html", "--ort-csv=r.csv", "--ort-markdown=r.md")
    reports = [project.root / f"r.{suffix}" for suffix in ("html", "csv", "md")]
    for path in (project.baseline_path(), project.outside / "report.json", *reports):
        assert "hunter2" not in path.read_text() and "someone" not in path.read_text().split("<script>")[0]


@pytest.mark.parametrize("ancestor", ["", "||||||| base\nwas\n"])
def test_without_git_the_sides_of_a_conflict_come_from_its_markers(ancestor):
    marked = f"top\n<<<<<<< HEAD\nours\n{ancestor}=======\ntheirs\n>>>>>>> other\nend\n"
    assert baseline_file.conflicting_versions(None, None, marked) == [None, "top\nours\nend\n", "top\ntheirs\nend\n"]
