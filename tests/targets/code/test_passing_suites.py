"""A suite that passes without the gate passes with it."""

import subprocess
import sys

import numpy as np
import pytest
from uv import find_uv_bin

from tests import code_projects as code
from tests import graphs
from tests.code_projects import against_head

pytestmark = pytest.mark.extended


def verdicts(ran):
    return {name.partition("::")[2]: case["verdict"] for name, case in ran.cases.items()}


def test_a_first_run_that_is_async_and_a_pool_that_is_never_shut_down(project):
    code.start_on_the_real_clock(project)
    project.write("model.onnx", graphs.parsed("g (float[2] x) => (float[2] y) { y = Relu(x) }"))
    project.tests("""
        import concurrent.futures, onnxruntime
        POOL = concurrent.futures.ProcessPoolExecutor(1)

        def test_pool(benchmark):
            assert benchmark(POOL.submit, abs, -1).result() == 1

        def test_async(benchmark):
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 2
            session = onnxruntime.InferenceSession("model.onnx", options)
            def run():
                done, feed = concurrent.futures.Future(), {"x": np.ones(2, np.float32)}
                session.run_async(["y"], feed, lambda outputs, kept, error: done.set_result(outputs), feed)
                return done
            assert benchmark(run).result()[0].sum() == 2
    """)
    for name in ("test_pool", "test_async"):
        ran = project.pytest("--ort-code", "-k", name, "--ort-timeout=30")
        assert ran.outcome == (0, "new", "none"), ran.text
    assert ran.case["sessions"][0]["runs"][0]["inputs"] == {"x": "float32[2]"}


def test_a_method_that_leaves_an_autouse_benchmark_alone_is_left_alone(project):
    code.start_on_the_real_clock(project)
    project.tests("""
        class TestIt:
            @pytest.fixture(autouse=True)
            def keep(self, benchmark):
                self.benchmark = benchmark
            def test_timed(self):
                self.benchmark(sum, [1])
            def test_plain(self):
                assert True
            def test_wrong(self):
                assert False
        def test_forgot(benchmark):
            pass
    """)
    ran = project.pytest("--ort-code")
    assert verdicts(ran) == {"TestIt::test_timed": "new", "TestIt::test_wrong": "error", "test_forgot": "error"}
    assert "2 failed, 2 passed" in ran.text


def test_under_codspeed_the_gate_steps_aside(project):
    folder = project.outside / "codspeed"
    subprocess.run(
        [find_uv_bin(), "pip", "install", "-q", "--python", sys.executable, "--target", folder, "pytest-codspeed"],
        check=True,
        timeout=300,
    )
    code.start_on_the_real_clock(project).setenv(PYTHONPATH=folder)
    ran = project.pytest(
        "--codspeed", "--codspeed-max-rounds=1", "--codspeed-warmup-time=0", "--ort-code", separately=True, report=False
    )
    assert ran.code == 0 and "no code was gated" in ran.text and "1 benchmarked" in ran.text, ran.text


def test_odd_ids_in_an_odd_folder_are_found_again(project):
    project.root = project.root.with_name("$HOME") / "it"
    code.start(project).enter(project.root)
    project.write(
        "pytest.ini", "[pytest]\ndisable_test_id_escaping_and_forfeit_all_rights_to_community_support = true\n"
    )
    project.tests("""
        import app, uuid
        pytestmark = pytest.mark.ort_code
        @pytest.mark.parametrize("function", [lambda: app.work(), lambda: app.work(8)], ids=repr)
        def test_address(benchmark, function):
            benchmark(function)
        @pytest.mark.parametrize("text", ["a\\nb"])
        def test_newline(benchmark, text):
            benchmark(app.work)
    """)
    recorded = code.record(project)
    project.write("app.py", code.sleeping(more="X = 1"))
    ran = project.pytest()
    assert verdicts(ran) == dict.fromkeys(verdicts(recorded), "ok") and len(ran.cases) == 3, ran.text
    case = ran.cases["test_it.py::test_address[<function <lambda> #1>]"]
    assert case["latency_ms"]["median"] == 8 and "--ort-case" in case["command"]


def test_a_parameter_that_is_inserted_shifts_no_comparison(project):
    code.start(project)
    test = "import app\n@pytest.mark.ort_code\n@pytest.mark.parametrize('texts', {})\n"
    test += "def test_it(benchmark, texts):\n    benchmark(app.work, len(texts))"
    project.tests(test.format("[['a'], ['a'] * 10]"))
    code.record(project)
    project.tests(test.format("[['a'] * 40, ['a'], ['a'] * 10]"))
    ran = against_head(project)
    assert ran.code == 0 and set(verdicts(ran).values()) == {"ok"}, ran.text
    assert {case["ratio"] for case in ran.cases.values()} == {1.0}
    assert project.pytest().code == 0


def test_capture_lets_a_program_hand_what_is_watched_to_a_pool(project):
    project.write("model.onnx", graphs.parsed("g (float[2] x) => (float[2] y) { y = Relu(x) }"))
    project.write(
        "program.py",
        """
        import concurrent.futures, importlib, os, pickle, numpy, onnxruntime
        if __name__ == "__main__":
            for function in (open, os.stat, os.system, importlib.import_module, __import__):
                assert pickle.loads(pickle.dumps(function)) is function
            with concurrent.futures.ProcessPoolExecutor(1) as pool:
                assert isinstance(pool.submit(open, "missing").exception(), FileNotFoundError)
            session, image = onnxruntime.InferenceSession("model.onnx"), numpy.array([3, 4], numpy.float32)
            binding = session.io_binding()
            binding.bind_input("x", "cpu", 0, numpy.float32, image.shape, image.ctypes.data)
            binding.bind_output("y")
            session.run_with_iobinding(binding)
    """,
    )
    ran = project.ortperf("capture", "--", sys.executable, "program.py", separately=True)
    assert ran.code == 0, ran.text
    (feed,) = project.root.rglob("*.npz")
    assert list(np.load(feed)["x"]) == [3, 4]
