"""A project written against format 1's release keeps working. Add to these tests; never loosen them."""

import json
from xml.etree import ElementTree

import numpy as np

CASE_FIELDS = """
    id verdict method accepted failed provider ratio ratio_low ratio_high latency_ms message notes changes model threads
    thread_count axes runtime metrics comparisons distribution_ms explanation command worker baseline record
""".split()  # noqa: SIM905

SETTINGS = """
models = ["model.onnx"]
eps = ["cpu"]
threads = [1]
env = { SWITCH = ["1"], FIXED = "yes" }
option = { opt_level = "basic", spinning = [false] }
dim = { batch = [2] }
seed = 3
baselines = "perf"
store = "kept"
cache-limit = "1GB"
base = "none"
method = "auto"
tolerance = { median = "5%", size = "20%" }
budget = { median = "1s" }
stored_tolerance = "30%"
strict = true
require-eps = ["cpu"]
placement = true
callers = 2
max-time = 5
timeout = 60
offline = true
explain = false
update = false
markdown = "out.md"
runtimes = { old = "onnxruntime==1.21.0" }
"""

TESTS = """
import dataclasses, os

pytestmark = [pytest.mark.ort_model("model.onnx"), pytest.mark.ort_threads(1)]

@pytest.mark.ort_eps("cpu", ("qnn", {"device_id": 1}))
@pytest.mark.ort_env(AXIS=["a"], FIXED="b", GONE=None)
@pytest.mark.ort_options({"session.intra_op.allow_spinning": [False]}, mem_arena=False)
@pytest.mark.ort_dims({"batch": [3]})
@pytest.mark.ort_gate(
    tolerance={"median": "50%", "outputs": "1%"}, budget={"p90": "1s"}, stored_tolerance="60%", method="auto",
    strict=True, placement=True, explain=False, callers=2, max_time=5, timeout=60, seed=1, shape={"x": (3, 4)},
)
def test_everything(ortperf, ort_case, ort_inputs, ort_session):
    assert (ort_case.provider, ort_case.threads, ort_case.thread_count) == ("CPUExecutionProvider", 1, 1)
    assert (ort_case.model.name, ort_case.dims) == ("model.onnx", {"batch": 3})
    assert ort_case.env == {"AXIS": "a", "FIXED": "b", "GONE": None} and os.environ["AXIS"] == "a"
    assert ort_case.options == {"mem_arena": "false", "session.intra_op.allow_spinning": "0"}
    result = ortperf(model=None, inputs=None)
    assert result.id == ort_case.id
    assert np.array_equal(result.outputs["y"], ort_session.run(None, ort_inputs)[0])
    assert {field.name for field in dataclasses.fields(result)} >= {*FIELDS, "outputs"}
    assert result.latency_ms["median"] > 0 < result.metrics["throughput_per_s"]
    assert result.record["recipe"]["model"]["path"] == "model.onnx" and isinstance(result.notes, list)
    assert result.method == "none" or result.comparisons["median"]["tolerance"] == 0.5
"""


def test_every_flag(project, script):
    project.model(1.0, "old.onnx")
    project.model(1.5)
    np.savez(project.root / "in.npz", x=np.ones((2, 4), np.float32))
    flags = """
        --ort-model=model.onnx --ort-eps=cpu --ort-threads=1 --ort-env=A=1 --ort-option=opt_level=basic
        --ort-dim=batch=2 --ort-shape=x=2x4 --ort-inputs=in.npz --ort-seed=1 --ort-baselines=perf --ort-store=kept
        --ort-cache-limit=1GB --ort-method=auto --ort-tolerance=10% --ort-tolerance=size=1% --ort-budget=median=1s
        --ort-stored-tolerance=30% --ort-strict --ort-require-eps=cpu --ort-placement=off --ort-callers=2
        --ort-max-time=5 --ort-timeout=60 --ort-offline --ort-explain
        --ort-markdown=r.md --ort-html=r.html --ort-csv=r.csv --junitxml=junit.xml
    """.split()  # noqa: SIM905
    assert project.pytest(*flags, "--ort-update", "--ort-base=none").outcome == (0, "new", "none")
    assert (project.root / "perf/model.onnx.json").exists() and any(project.root.glob("kept/*/model"))
    ran = project.pytest(*flags, "--ort-against=old.onnx")
    assert (*ran.outcome, ran.case["ratio"]) == (1, "regressed", "replay", 1.5)
    assert ran.case["id"] == "model.onnx[cpu-t1-A:1-batch:2-opt_level:basic]"
    assert ran.report.keys() >= {"format", "created", "commit", "base", "notices", "not_run", "cases"}
    assert ran.case.keys() >= set(CASE_FIELDS)
    assert ran.case["latency_ms"].keys() == {"median", "mean", "p90", "p95", "p99", "min"}
    assert ran.case["comparisons"]["median"].keys() >= {"ratio", "low", "high", "tolerance", "verdict"}
    assert ran.case["comparisons"]["load"]["verdict"] is None
    assert ran.case["metrics"].keys() >= {"load_ms", "first_run_ms", "size_bytes", "throughput_per_s", "calls", "pairs"}
    assert ran.case["explanation"].keys() >= {"cause", "shares", "operators", "nodes", "graph", "profiles"}
    assert [len(ran.case["distribution_ms"][side]) for side in ("old", "new")] == [41, 41]
    assert (project.root / "r.csv").read_text().startswith("id,verdict,accepted,failed,method,model,provider,threads,")
    properties = {item.get("name") for item in ElementTree.parse(project.root / "junit.xml").iter("property")}
    assert properties >= {f"ortperf_{name}" for name in ("id", "verdict", "method", "accepted", "ratio", "median_ms")}


def test_every_setting(project, script):
    project.model()
    project.settings(SETTINGS)
    ran = project.pytest()
    assert (*ran.outcome, ran.case["id"]) == (0, "new", "none", "model.onnx[cpu-t1-SWITCH:1-batch:2-spinning:false]")
    assert project.pytest().case["comparisons"]["median"]["tolerance"] == 0.3
    assert (project.root / "out.md").exists() and (project.root / "perf/model.onnx.json").exists()


def test_every_marker_and_fixture(project, script):
    project.tests(f"FIELDS = {CASE_FIELDS}\n{TESTS}")
    label = "t1-AXIS:a-batch:3-session.intra_op.allow_spinning:0"
    for cost, verdict in ((1.0, "new"), (1.2, "ok")):
        project.model(cost)
        ran = project.pytest("-m", "ortperf")
        assert ran.code == 0, ran.text
        assert {case_id: case["verdict"] for case_id, case in ran.cases.items()} == {
            f"test_it.py::test_everything[cpu-{label}]": verdict,
            f"test_it.py::test_everything[qnn-{label}]": "skipped",
        }


def test_the_points_of_history(repo):
    repo.model(1.5)
    repo.gate("--ort-update")
    assert repo.ortperf("history", "model", "--json=h.json").code == 0
    (case,) = json.loads((repo.root / "h.json").read_text())["cases"]
    fields = {"when", "source", "subject", "changes", "ratio", "relative", "latency_ms", "measured_ms", "machine"}
    assert case["points"][1].keys() >= {*fields, "step"}
    assert [point["ratio"] for point in case["points"]] == [None, 1.5]
