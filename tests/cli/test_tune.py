"""`ortperf tune`, on real workers."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime as ort
import pytest

from pytest_ortperf.config.providers import CUDA
from pytest_ortperf.environments.providers import binder_for, session_spec
from pytest_ortperf.worker import bound
from tests import graphs
from tests.environments.test_providers import GPU_WHEEL

NARROW = ["--threads=1", "--option=io_binding=false", "--option=execution_mode=sequential"]


def listed(project, folder="ortperf-result"):
    return json.loads((project.root / folder / "latencies.json").read_text())


def to_paste(text):
    return text[text.index("[[tool.ortperf.model") :]


def test_it_hands_over_results_code_that_runs_and_settings_that_gate(project, script, mischief):
    def factor(load, call):
        spec = load["spec"]
        return (0.5 if "BASIC" in str(spec["attributes"]) else 1) * (0.7 if spec["io_binding"] else 1)

    script.factor = factor
    project.model(4.0, "my model.onnx")
    project.settings(f'option.custom_ops = "{mischief}"')
    ran = project.ortperf("tune", "my model.onnx", "--threads=1", "--env=MISCHIEF=crash", "-s", "2")
    assert "Best: cpu-t1-io_binding:true-opt_level:basic, median 1.40 ms" in ran.text
    assert "in fresh processes: median -65.0%" in ran.text
    entries, folder = listed(project), project.root / "ortperf-result"
    timed = [entry["avg"] for entry in entries if "avg" in entry]
    assert timed == sorted(timed) and "SIGSEGV" in entries[-1]["error"] and entries[-1]["result"] == "error"
    for entry in entries[:2]:
        assert {"name", "command", "avg", "p90", "p95", "cpu_usage", "gpu_usage", "memory_util"} <= entry.keys()
        assert entry["code_snippet"].keys() == {"execution_provider", "environment_variables", "code"}
        assert json.loads((folder / f"profile_{entry['name']}.json").read_text())
        assert "\tMul\t" in (folder / f"profile_{entry['name']}.tsv").read_text()
    assert "code_snippet" not in entries[len(timed) - 1] and "opt_level:basic" in (folder / "latencies.txt").read_text()
    output = subprocess.check_output([sys.executable, folder / "best.py"], cwd=project.outside, text=True, timeout=60)
    assert "y (1, 4)" in output and "ORT_ENABLE_BASIC" in (folder / "best.py").read_text()
    assert "run_bound(session, feed, 'cpu', 0)" in (folder / "best.py").read_text()
    assert {load["spec"]["binder"] for load in script.loads if load["spec"]["io_binding"]} == {"run_bound"}
    assert project.ortperf(*shlex.split(entries[0]["command"])[1:], "--result=again").code == 0
    assert listed(project, "again")[0]["name"] == entries[0]["name"]
    project.write("pyproject.toml", to_paste(ran.text))
    assert project.pytest().case["latency_ms"]["median"] == pytest.approx(1.4)


def test_a_configuration_whose_outputs_differ_is_disqualified(project, script):
    # Denormals, scaled up: flushing them to zero changes the result.
    text = "g (float[1, 4] x) => (float[1, 4] y) { t = Mul(x, tiny)\n r = Relu(t)\n y = Mul(r, huge) }"
    project.write("model.onnx", graphs.parsed(text, tiny=graphs.ones(1) * 1e-40, huge=graphs.ones(1) * 1e38))
    script.factor = lambda load, call: 0.1 if load["spec"]["entries"] else 1
    ran = project.ortperf("tune", "model.onnx", *NARROW, "--option=opt_level=all", "--option=flush_denormals=true")
    assert "error: cpu-t1-flush_denormals:true: Disqualified" in ran.text
    assert "Best: cpu-t1, " in ran.text and "wasn't shown to be faster than" in ran.text


def test_the_settings_gate_what_was_tuned_for(project, script):
    project.model()
    flags = ["--objective=throughput", "--latency-limit=20ms", "--option=opt_level=all", "--env=OMP_NUM_THREADS=1"]
    text = project.ortperf("tune", "model.onnx", *NARROW, *flags).text
    assert "OMP_NUM_THREADS does nothing" in text
    project.write("pyproject.toml", to_paste(text))
    project.pytest()
    project.model(1.5)
    slower = project.pytest()
    assert slower.case["verdict"] == "regressed"
    assert re.search(r"throughput .* -33.3% .*\(limit 10%\)", slower.text), slower.text
    project.model(30.0)
    assert "Over budget" in project.pytest().case["message"]


@pytest.mark.extended
def test_the_gain_is_also_given_over_the_projects_settings(project, script):
    script.factor = lambda load, call: 4 if "DISABLE" in str(load["spec"]["attributes"]) else 1
    project.model()
    project.settings('threads = 1\noption = { opt_level = "disable" }')
    text = project.ortperf("tune", "model.onnx", *NARROW).text
    assert "Against the project's settings, cpu-t1-opt_level:disable, in fresh processes: median -75.0%" in text
    project.settings("threads = 1")
    assert "The project's settings have it already" in project.ortperf("tune", "model.onnx", *NARROW).text


def test_throughput_is_compared_at_the_same_number_of_callers(project, script):
    project.model()
    text = project.ortperf("tune", "model.onnx", *NARROW, "--objective=throughput", "--callers=2").text
    assert re.search(r"throughput [+-]0.0% .*with 2 callers for each", text), text


def test_num_threads_bounds_the_search(project, script, monkeypatch):
    monkeypatch.setattr("pytest_ortperf.system.host.usable_cores", lambda: 2)
    project.model()
    project.write("run.json", '{"model": "model.onnx", "num_threads": "5", "optimization_level": 3, "top_n": 1}')
    ran = project.ortperf("tune", "--input_json=run.json")
    assert ran.code == 0 and "num_threads is 5, and 2 cores are usable" in ran.text
    assert {entry["name"].split("-")[1] for entry in listed(project)} == {"tdefault", "t1", "t2"}


def test_code_for_a_cuda_graph_keeps_its_buffers_and_has_a_graph_for_each_shape():
    """Run on the CPU, whose buffers behave alike."""
    session = ort.InferenceSession(graphs.parsed("g (float[n] x) => (float[n] y) { y = Neg(x) }").SerializeToString())
    feeds = [{"x": graphs.ones(size) * value} for size, value in ((2, 1), (2, 2), (1, 3))]
    assert [bound.run_in_place(session, feed, "cpu", 0)[0].tolist() for feed in feeds] == [[-1, -1], [-2, -2], [-3]]
    assert [options.get_run_config_entry("gpu_graph_id") for *_, options in session.bound.values()] == ["1", "2"]


def test_code_for_cuda_with_binding_takes_outputs_whose_size_varies():
    """The function that CUDA gets, run on the CPU."""
    text = "g (float[1, 2, 4] boxes, float[1, 1, 2] scores) => (int64[n, 3] y) <int64[1] most = {9}> "
    model = graphs.parsed(text + "{ y = NonMaxSuppression(boxes, scores, most) }")
    session = ort.InferenceSession(model.SerializeToString())
    run = getattr(bound, binder_for(session_spec(GPU_WHEEL, CUDA, {"io_binding": "true"}, None)))
    for start, kept in ((0, 1), (5, 2)):
        boxes = np.float32([[[0, 0, 1, 1], [start, start, start + 1, start + 1]]])
        assert len(run(session, {"boxes": boxes, "scores": graphs.ones(1, 1, 2)}, "cpu", 0)[0]) == kept
    assert binder_for(session_spec(GPU_WHEEL, CUDA, {"cuda.enable_cuda_graph": "1"}, None)) == "run_in_place"


def test_the_arguments_of_2019(project, script):
    project.model()
    arguments = {
        "model": "model.onnx",
        "result": "out",
        "execution_provider": "mklml",
        "mode": "times",
        "config": "Release",
        "repeated_times": "7",
        "duration_time": "",
        "threadpool_size": "",
        "num_threads": 1,
        "top_n": "1",
        "parallel": "False",
        "optimization_level": "1",
    }
    project.write("arguments.json", json.dumps(arguments).encode("utf-16"))
    ran = project.ortperf("tune", "--input_json", "arguments.json")
    assert ran.code == 0 and "--config has no effect" in ran.text and "its successor, cpu" in ran.text
    names = {"cpu-tdefault", "cpu-t1-opt_level_basic", "cpu-t1-io_binding_true-opt_level_basic"}
    assert {entry["name"] for entry in listed(project, "out")} == names
    assert project.ortperf("tune", "--model", "model.onnx", "-m", "forever").refused("Use times or duration")
    assert project.ortperf("tune", "model.onnx", "--result=~no-such-user/out").refused("--result", "home folder")
    project.write("arguments.json", '{"topn": "3"}')
    assert project.ortperf("tune", "--input_json", "arguments.json").refused("Did you mean 'top_n'?")


@pytest.mark.parametrize(
    "flags",
    [
        ["-m", "duration", "-t", "0.05", "-P", "-x", "2", "-o", "3"],
        ["--objective=p99"],
        ["--objective=throughput", "--latency-limit=1s"],
    ],
    ids=lambda flags: flags[0],
)
@pytest.mark.extended
def test_every_way_of_measuring_runs_for_real(project, flags):
    project.write("model.onnx", graphs.layers(2))
    ran = project.ortperf(
        "tune", "model.onnx", "-n", "1", "--option=io_binding=false", "-s", "1", "--max-time=1.5", *flags
    )
    assert ran.code == 0, ran.text
    assert sum(entry.get("recommended", False) for entry in listed(project)) == 1


@pytest.mark.parametrize("taken", [0, 0.6])
def test_it_says_when_the_machine_was_busy(project, script, taken):
    script.taken = lambda load: taken
    project.model()
    ran = project.ortperf("tune", "model.onnx", *NARROW)
    assert ("This machine was busy: other work took 60%" in ran.text) == bool(taken), ran.text


@pytest.mark.parametrize(
    "settings",
    [
        "",
        '[tool.ortperf]\ntolerance = "7%"\noption = { opt_level = "disable" }\n',
        '[tool.ortperf]\nmodels = ["model.onnx"]\nthreads = [1, 2]\n\n[tool.other]\nkey = 1',
        '[tool.ortperf]\nmodel = "model.onnx"\n',
        '[[tool.ortperf.models]]\npath = "model.onnx"\nthreads = 2\n',
    ],
    ids=["none", "options", "a list", "one model", "an entry"],
)
def test_the_lines_can_be_added_to_any_settings(project, script, settings):
    script.factor = lambda load, call: 4 if "DISABLE" in str(load["spec"]["attributes"]) else 1
    project.model()
    project.write("pyproject.toml", settings)
    text = project.ortperf("tune", "model.onnx", *NARROW, "--option=opt_level=all", "-s", "1").text
    project.write("pyproject.toml", f"{settings}\n{to_paste(text)}")
    ran = project.pytest()
    assert (ran.code, ran.case["threads"], ran.case["latency_ms"]["median"]) == (0, "1", 1.0)


def test_measuring_again_picks_nothing_and_leaves_the_results_alone(project, script):
    script.factor = lambda load, call: 1.67 if "DISABLE" in str(load["spec"]["attributes"]) else 1
    project.model()
    project.ortperf("tune", "model.onnx", *NARROW, "-s", "1")
    folder = project.root / "ortperf-result"
    before = {path: path.read_bytes() for path in folder.iterdir()}

    ran = project.ortperf(*shlex.split(listed(project)[-1]["command"])[1:])
    assert ran.code == 0 and "best" not in ran.text.lower()
    assert "cpu-t1-opt_level:disable against onnxruntime's defaults, in fresh processes: median +67.0%" in ran.text
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_the_results_run_where_they_are_moved_and_have_one_median(project, script):
    script.factor = lambda load, call: 1 + call % 5 // 3
    project.model(name="models/model.onnx")
    ran = project.ortperf("tune", "models/model.onnx", *NARROW, "--option=opt_level=all", "-s", "1")
    [median] = [entry["median"] for entry in listed(project) if entry["recommended"]]
    assert f"median {median:.2f} ms" in ran.text and re.search(rf"cpu-t1 +{median:.4g} ", ran.text)
    for name in ("best.py", "latencies.json", "latencies.txt", "report.html"):
        assert str(project.root) not in (project.root / "ortperf-result" / name).read_text()

    def run(best, *arguments, cwd):
        return subprocess.run([sys.executable, best, *arguments], cwd=cwd, capture_output=True, text=True, timeout=60)

    moved = shutil.copytree(project.root, project.outside / "moved")
    artifact = shutil.copytree(moved / "ortperf-result", project.outside / "artifact")
    shutil.rmtree(project.root / "models")
    assert "y (1, 4)" in run(moved / "ortperf-result/best.py", cwd=project.outside).stdout
    assert "y (1, 4)" in run(artifact / "best.py", cwd=moved).stdout
    assert "y (1, 4)" in run("best.py", moved / "models/model.onnx", cwd=artifact).stdout
    assert "give the model's path" in run("best.py", cwd=artifact).stderr
