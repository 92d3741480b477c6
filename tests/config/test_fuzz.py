"""Whatever our parsers are given, they answer or refuse with a message. Seeded, and quick."""

import contextlib
import copy
import json
import random

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from onnx import numpy_helper

from pytest_ortperf.config.flags import FLAGS
from pytest_ortperf.config.settings import load_settings
from pytest_ortperf.domain.documents import Invalid, from_json, to_json
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.records import Record
from pytest_ortperf.gate import history
from pytest_ortperf.report import document, markdown, table, terminal
from pytest_ortperf.report.history import diff_lines, series_text
from pytest_ortperf.store.baseline_file import BaselineFile, merged
from pytest_ortperf.targets.model.files import graph_of
from pytest_ortperf.targets.model.graph import Graph, Input
from pytest_ortperf.targets.model.inputs import real_inputs, workloads
from tests import FORMAT_1, graphs

ODD_VALUES = [None, True, 0, -1, 1.5, 1e308, "", "x", [], [None], {}, {"x": None}]


def mutations(data, count):
    generator = random.Random(0)
    for _ in range(count):
        changed = bytearray(data)
        for _ in range(generator.randint(1, 3)):
            at = generator.randrange(len(changed))
            changed[at : at + generator.choice([0, 1, 1, 1, 9])] = generator.randbytes(generator.choice([0, 1, 1]))
        yield bytes(changed)


def with_one_value_replaced(original):
    def places(value, path):
        for key in value if isinstance(value, dict) else range(len(value))[:2] if isinstance(value, list) else ():
            yield (*path, key)
            yield from places(value[key], (*path, key))

    for *path, last in places(original, ()):
        for odd in ODD_VALUES:
            holder = changed = copy.deepcopy(original)
            for key in path:
                holder = holder[key]
            holder[last] = odd
            yield changed


def test_models(tmp_path, monkeypatch):
    monkeypatch.setattr(workloads.host, "total_memory", lambda: 10**7)
    path, read = tmp_path / "m.onnx", 0
    tokens = "g (int64[b, s] ids, int64[b] lengths) => (float[] y) { n = Add(ids, one)\n y = Gather <axis = 0> (w, n) }"
    for model in (graphs.looping(2, width=2), graphs.parsed(tokens, one=np.int64(1), w=graphs.ones(3, 1))):
        for data in mutations(model.SerializeToString(), 2500):
            path.write_bytes(data)
            with contextlib.suppress(UsageError):
                read += bool(workloads.build(graph_of(path), workloads.InputRequest()))
    assert 200 < read < 4800


@pytest.mark.parametrize("name", ["input_0.pb", "x.npy", "x.npz", "x.json"])
def test_input_files(tmp_path, name):
    array, path, read = graphs.ones(2, 3), tmp_path / name, 0
    np.save(tmp_path / "x.npy", array)
    np.savez_compressed(tmp_path / "x.npz", x=array)
    (tmp_path / "input_0.pb").write_bytes(numpy_helper.from_array(array, "x").SerializeToString())
    (tmp_path / "x.json").write_text(json.dumps({"x": array.tolist()}))
    for data in [path.read_bytes(), *mutations(path.read_bytes(), 500)]:
        path.write_bytes(data)
        with contextlib.suppress(UsageError):
            read += len(real_inputs.from_files([path], Graph([Input("x", 1, ("a", "b"))])))
    assert 0 < read < 500


def test_baseline_text_reads_as_json_does():
    original, read = (FORMAT_1 / "baselines/model.onnx.json").read_bytes(), 0
    for data in mutations(original, 2000):
        with contextlib.suppress(UsageError):
            text = BaselineFile(data.decode("latin-1"), "file")
            cases = json.loads(text.text)["cases"]
            assert text.all() == from_json(cases, dict[str, Record])
            assert json.loads(text.with_changes({}).text) == json.loads(text.text)
            read += 1
    assert 50 < read < 1900


def test_records_that_pass_the_check_can_be_used():
    (record,) = json.loads((FORMAT_1 / "baselines/model.onnx.json").read_text())["cases"].values()
    whole, usable = from_json(record, Record), []
    for changed in with_one_value_replaced(record):
        with contextlib.suppress(Invalid):
            usable.append(from_json(changed, Record))
    assert 20 < len(usable) < 300
    for changed in usable:
        assert from_json(to_json(merged(changed, whole)), Record).recipe.model == whole.recipe.model
        points = history.chain([history.Snapshot("", "", "", record) for record in (whole, changed, whole)])
        assert series_text("case", points).startswith("case: ")
        assert bool(list(diff_lines("case", whole, changed))) == (changed != whole)


def test_reports(tmp_path):
    report, read = json.loads((FORMAT_1 / "report.json").read_text()), 0
    for changed in with_one_value_replaced(report | {"cases": report["cases"][:1]}):
        (tmp_path / "r.json").write_text(json.dumps(changed))
        with contextlib.suppress(UsageError):
            found = document.read(tmp_path / "r.json")
            read += all([markdown.render(found), table.render(found), terminal.summary(found) is not None])
    assert 100 < read < 1500


@settings(derandomize=True, max_examples=600, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from([name for name in FLAGS if FLAGS[name][0]]), st.text("=,.%x019e-+ msp_\\/\0é٣²@", max_size=10))
def test_flags(tmp_path, name, text):
    """Any other exception than UsageError fails this test."""
    try:
        load_settings(tmp_path, {name: [text] if FLAGS[name][1] else text})
    except UsageError as error:
        assert f"--ort-{name}" in str(error)


SWITCHES = "code changed update report-only strict placement offline explain"
NUMBERS = "threads seed callers"
TABLES = "env option dim shape tolerance budget runtimes"


@pytest.mark.parametrize(
    ("value", "accepted_by"),
    [
        ("1", f"{NUMBERS} {SWITCHES} max-time timeout"),
        ("1.5", "max-time timeout runtime"),
        ("true", SWITCHES),
        ('""', ""),
        ("[]", "model inputs env option dim shape tolerance budget"),
        ("[[1]]", "threads"),
        ("{}", TABLES),
        ("{ a = [] }", "shape"),
        ("[{ a = 1 }]", ""),
        ("{ a = { b = 1 } }", "env dim shape"),
        ("1979-05-27", ""),
    ],
)
def test_settings_of_the_wrong_type(tmp_path, value, accepted_by):
    accepted = set()
    for name in (*FLAGS, "runtimes"):
        (tmp_path / "pyproject.toml").write_text(f"[tool.ortperf]\n{name} = {value}\n")
        try:
            load_settings(tmp_path, {})
            accepted.add(name)
        except UsageError as error:
            assert "[tool.ortperf" in str(error)
    assert accepted == set(accepted_by.split())
