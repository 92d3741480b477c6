"""Inputs from files and arrays, and text files as people save them."""

import json
import pickle

import numpy as np
import pytest
from onnx import helper, numpy_helper

from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.targets.model.graph import Graph, Input
from pytest_ortperf.targets.model.inputs import real_inputs, workloads

GRAPH = Graph([Input("ids", 7, ("b", "s")), Input("attention_mask", 1, ("b", "s"))])
FEED = {"ids": [[5, 6, 7]], "attention_mask": [[1.0, 1.0, 0.0]]}
SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "re-indented": lambda text: text.replace("  ", "\t").encode(),
}


def read(*paths):
    feeds = real_inputs.from_files(paths, GRAPH)
    assert all([value.dtype for value in feed.values()] == [np.int64, np.float32] for feed in feeds)
    return [{name: value.tolist() for name, value in feed.items()} for feed in feeds]


def test_every_kind_of_file_gives_the_same_feed(tmp_path):
    np.savez(tmp_path / "named.npz", **FEED)
    np.savez_compressed(tmp_path / "unnamed.npz", *FEED.values())
    (tmp_path / "two.json").write_text(json.dumps([FEED, FEED]))
    for folder in ("npy", "zoo/test_data_set_0", "zoo/test_data_set_1"):
        (tmp_path / folder).mkdir(parents=True)
    for index, ((name, value), item) in enumerate(zip(FEED.items(), GRAPH.inputs, strict=True)):
        np.save(tmp_path / "npy" / name, value)
        raw, listed = numpy_helper.from_array(np.array(value)), helper.make_tensor(name, item.element, [1, 3], value[0])
        (tmp_path / f"zoo/test_data_set_0/input_{index}.pb").write_bytes(raw.SerializeToString())
        (tmp_path / f"zoo/test_data_set_1/input_{1 - index}.pb").write_bytes(listed.SerializeToString())
    assert read(*sorted(tmp_path.iterdir())) == [FEED] * 7


def test_nothing_is_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return (open, (str(tmp_path / "sprung"), "w"))

    np.savez(tmp_path / "objects.npz", ids=np.array([Trap()]))
    (tmp_path / "pickle.npy").write_bytes(pickle.dumps(Trap()))
    for name in ("objects.npz", "pickle.npy"):
        with pytest.raises(UsageError, match="pickled"):
            read(tmp_path / name)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("given", "phrase"),
    [
        ({"idz": [[1]]}, "Did you mean 'ids'"),
        ({"ids": [1, 2]}, "is 2, and the model takes bxs"),
        ({"ids": [[1.5]]}, "fractions"),
        ({"ids": [[1], [1, 2]]}, "takes a tensor of int64"),
        ({"attention_mask": [[None]]}, "nulls"),
        ({"attention_mask": np.array([[1 + 2j]])}, "complex numbers"),
        (np.ones((1, 3)), "Give each array its input's name"),
        ({}, "no value for any input"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(tmp_path, given, phrase):
    with pytest.raises(UsageError, match=phrase):
        real_inputs.from_argument(given, GRAPH, tmp_path)


@pytest.mark.parametrize("name", ["a.npz", "ids.npy", "a.json", "test_data_set_0/input_0.pb"])
def test_a_pointer_of_git_lfs_is_named_as_one(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n")
    with pytest.raises(UsageError, match=r"is a Git LFS pointer.*git lfs pull"):
        read(tmp_path / name.partition("/")[0])


def test_what_is_not_given_is_generated_to_match():
    feeds = [{"ids": np.ones((1, length), np.int64)} for length in (3, 9)]
    workload = workloads.build(GRAPH, workloads.InputRequest(real=feeds))
    assert [feed["attention_mask"].shape for feed in workload.feeds] == [(1, 3), (1, 9)]


def test_test_data_beside_a_model_is_found_and_cycled(project, script):
    project.model()
    for index in range(3):
        tensor = numpy_helper.from_array(np.ones((index + 1, 4), np.float32))
        project.write(f"test_data_set_{index}/input_0.pb", tensor.SerializeToString())
    ran = project.gate()
    assert "3 feeds from test_data_set_0" in ran.text and ran.case["metrics"]["calls"] % 3 == 0
    assert "feeds" not in project.gate("--ort-dim=batch=2").text
    ran = project.gate("--ort-dim=batch=2", "--ort-inputs=test_data_set_0")
    assert ran.code == 1 and "batch is set to 2" in ran.case["message"]


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_json_files_read_the_same_however_they_were_saved(project, script, save):
    project.model()
    project.settings('inputs = "in.json"\ntolerance = "7%"\n')
    project.write("in.json", json.dumps({"x": [[1, 2, 3, 4]]}, indent=2))
    project.gate()
    for path in (project.root / "in.json", project.baseline_path()):
        path.write_bytes(save(path.read_text()))
    assert project.gate().outcome == (0, "ok", "stored")
    project.model(1.06)
    assert project.gate("--ort-update", "--ort-strict").outcome == (0, "ok", "replay")
    assert project.record()["lineage"]["level"] == 1.06


@pytest.mark.parametrize("name", ["in.json", "baselines/model.onnx.json"])
def test_json_in_another_encoding_is_refused_by_name(project, script, name):
    project.model()
    project.write("in.json", '{"x": [[1, 2, 3, 4]]}')
    project.write(name, '{"café": 1}'.encode("cp1252"))
    ran = project.gate("--ort-inputs=in.json")
    assert ran.code != 0 and f"{name} is not valid UTF-8: see byte 5. Save it as UTF-8." in ran.text


def test_settings_may_have_a_byte_order_mark_and_must_be_utf_8(project):
    project.model()
    text = '[tool.ortperf]\r\nmodels = ["model.onnx"]\r\nthreads = 1\r\n'
    # pytest itself refuses a pyproject.toml that isn't plain UTF-8, unless it is told to read another file.
    project.setenv(PYTEST_ADDOPTS=f"-c {project.write('pytest.ini', '')}")
    project.write("pyproject.toml", text.encode("utf-8-sig"))
    assert project.ids() == ["model.onnx[cpu-t1]"]
    project.write("pyproject.toml", text.encode("utf-16"))
    assert project.pytest(report=False).refused("pyproject.toml is not valid UTF-8")
