"""Gating a pytest-benchmark test. The other files here have the cases that take longer."""

import json

import psutil
import pytest

from tests import code_projects as code
from tests import graphs
from tests.code_projects import (
    REGRESSED,
    REPLAYED,
    SLOW,
    TENFOLD,
    TEST,
    UNCHANGED,
    against_head,
    notes_of,
    sleeping,
)


def test_code_is_recorded_then_replayed_only_when_it_changes(project):
    code.start(project).write("README.md", "first")
    assert code.record(project).outcome == (0, "new", "none")
    recorded = project.record(TEST)["recipe"]["code"]
    assert (recorded["commit"], recorded.get("files", {})) == (project.git("rev-parse", "HEAD~"), {})

    project.write("README.md", "later")
    ran = project.pytest()
    assert ran.outcome == UNCHANGED
    assert ran.case["id"] == "test_it.py::test_work"
    assert "changed" not in notes_of(ran)

    project.write("app.py", sleeping(SLOW))
    project.forget_cache()
    before = project.snapshot(), project.git("ls-files", "--stage"), project.git("worktree", "list")
    ran = project.pytest()
    assert ran.outcome_and_ratio == TENFOLD
    assert ran.case["changes"] == ["code in app.py"]
    assert (project.snapshot(), project.git("ls-files", "--stage"), project.git("worktree", "list")) == before


def test_ten_percent_fails(project):
    code.start(project).commit()
    project.write("app.py", sleeping(1.1))
    ran = against_head(project)
    assert ran.outcome_and_ratio == (*REGRESSED, 1.1), ran.text
    assert ran.case["latency_ms"]["median"] == 1.1


@pytest.mark.extended
def test_a_smaller_input_hides_no_slowdown(project):
    code.start(project)
    project.write(TEST, code.benchmark_of(call="work, 10"))
    project.commit()
    project.write("app.py", sleeping(SLOW))
    project.write(TEST, code.benchmark_of(call="work, 1"))
    ran = against_head(project)
    assert ran.outcome_and_ratio == TENFOLD
    medians = {check["against"]: check["answer"] for check in ran.case["checks"] if check["metric"] == "median"}
    assert medians == {"old_side": "passed", "old_side_same_work": "failed"}


def test_two_percent_passes_with_one_hash_seed_for_each_pair(project):
    seeds = project.outside / "seeds"
    noting = f"""
        import os, gc
        assert gc.isenabled()
        with open({str(seeds)!r}, "a") as file:
            print(os.environ.get("PYTHONHASHSEED"), file=file)
        """
    code.start(project, code=sleeping(1, noting)).commit()
    project.write("app.py", sleeping(1.02, noting))
    assert against_head(project).outcome_and_ratio == (*REPLAYED, 1.02)
    _collecting, _first_run, *paired = seeds.read_text().split()
    assert len(paired) >= 4
    assert paired[::2] == paired[1::2]
    assert len(set(paired)) == len(paired) // 2


def test_each_way_to_call_benchmark_gives_its_result(project):
    code.start(project).tests(
        """
        import app

        def test_decorator(benchmark):
            @benchmark
            def result():
                return app.work()
            assert result == 42

        def test_pedantic(benchmark):
            benchmark.group, benchmark.extra_info["items"] = "lists", 3
            take = lambda items, last: items.pop() + last + app.work()
            assert benchmark.pedantic(take, setup=lambda: (([1],), {"last": 2}), rounds=3) == 45
        """
    )
    saved = project.outside / "benchmark.json"
    ran = project.pytest("--ort-code", code.QUICKLY, f"--benchmark-json={saved}")
    assert ran.code == 0, ran.text
    assert [case["verdict"] for case in ran.cases.values()] == ["new", "new"]
    rows = {row["name"]: row for row in json.loads(saved.read_text())["benchmarks"]}
    assert rows.keys() == {"test_decorator", "test_pedantic"}
    assert (rows["test_pedantic"]["group"], rows["test_pedantic"]["extra_info"]["items"]) == ("lists", 3)
    assert rows["test_decorator"]["stats"]["min"] == 0.001


def test_an_unmarked_test_stays_pytest_benchmarks_own(project):
    project.tests(
        """
        import os
        def test_plain(benchmark):
            assert benchmark.pedantic(os.getpid, rounds=2) == int(os.environ["RUNNER"])
            assert benchmark.stats.stats.rounds == 2
        """
    )
    project.setenv(RUNNER=psutil.Process().pid)
    ran = project.pytest("--benchmark-quiet", report=False)
    assert ran.code == 0, ran.text
    assert "= ortperf =" not in ran.text
    assert not (project.root / "baselines").exists()


def test_a_failure_has_its_traceback_and_output_and_records_nothing(project):
    code.start(project).tests(
        """
        import app, logging

        @pytest.mark.ort_code
        def test_work(benchmark):
            print("on its way")
            logging.warning("logged too")
            assert benchmark(app.work) == 41
        """
    )
    ran = project.pytest()
    assert ran.outcome == (1, "error", "none")
    for shown in (">       assert benchmark(app.work) == 41", "assert 42 == 41", "Captured stdout", "on its way"):
        assert shown in ran.text
    assert ran.text.count("WARNING  root") == 1
    assert not (project.root / "baselines").exists()


def test_markers_override_every_session_and_the_trace_lists_it(project):
    project.model()
    code.start_on_the_real_clock(project).tests(
        """
        import os
        from onnxruntime import InferenceSession, SessionOptions

        class TheirSession(InferenceSession):
            pass

        @pytest.mark.ort_code
        @pytest.mark.ort_threads(1)
        @pytest.mark.ort_options(opt_level="basic")
        @pytest.mark.ort_env(FLAVOUR="plain")
        def test_work(benchmark):
            assert os.environ["FLAVOUR"] == "plain"
            options = SessionOptions()
            options.intra_op_num_threads = 2
            session = TheirSession("model.onnx", options)
            assert session.get_session_options().intra_op_num_threads == 1
            benchmark(session.run, None, {"x": np.ones((3, 4), np.float32)})
        """
    )
    ran = project.pytest(code.QUICKLY, separately=True)
    assert ran.outcome == (0, "new", "none"), ran.text
    assert ran.case["id"] == "test_it.py::test_work[t1]"
    (session,) = ran.case["sessions"]
    assert (session["model"], session["threads"], session["built"]) == ("model.onnx", 1, "setup")
    assert session["options"] == {"opt_level": "basic"}
    assert [(run["inputs"], run["count"]) for run in session["runs"]] == [({"x": "float32[3x4]"}, 1)]


def test_a_module_that_is_loaded_by_its_absolute_path_is_the_old_one(project):
    loading = f"""
        import importlib.util
        spec = importlib.util.spec_from_file_location("inner", {str(project.root / "inner.py")!r})
        inner = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(inner)
        work = inner.work
        """
    code.start(project, code=loading).write("inner.py", sleeping())
    project.commit()
    project.write("inner.py", sleeping(1.01))
    assert against_head(project).outcome_and_ratio == (*REPLAYED, 1.01)


def test_a_call_that_is_free_after_the_first_gets_a_note(project):
    code.start(project, code=sleeping(20, "import functools\nwork = functools.cache(work)"))
    assert "If they come from a cache" in notes_of(project.pytest(code.QUICKLY))


@pytest.mark.parametrize(
    ("markers", "arguments", "message"),
    [
        ("@pytest.mark.ort_code", "", "Give it pytest-benchmark's argument `benchmark`"),
        ("@pytest.mark.ort_code", "benchmark, ortperf", "Give each a test of its own"),
        ("@pytest.mark.ort_code('5%')", "benchmark", "ort_code takes no arguments"),
        ("@pytest.mark.ort_eps('cpu')", "benchmark", "add @pytest.mark.ort_code"),
        ("@pytest.mark.ort_code\n@pytest.mark.ort_dims(batch=2)", "benchmark", "ort_dims does nothing"),
        ("@pytest.mark.ort_code\n@pytest.mark.ort_options(io_binding=True)", "benchmark", "can't be forced on code"),
    ],
)
def test_markers_that_would_do_nothing_are_refused(project, markers, arguments, message):
    project.tests(f"{markers}\ndef test_it({arguments}): pass")
    assert project.pytest().refused(message)


def test_flags_that_would_do_nothing_are_refused(project):
    project.tests("def test_it(): pass")
    assert project.pytest("--ort-code").refused("no collected test uses `benchmark`")
    code.start(project).model()
    assert project.pytest("--ort-against=model.onnx").refused("Give git:REF")


def test_the_files_axes_for_models_leave_code_its_own_choices(project):
    code.start(project, settings='eps = ["cpu"]\nthreads = [1, 2]\ncode = true').tests(
        """
        @pytest.mark.parametrize("size", [1])
        def test_own(benchmark, size): pass

        @pytest.mark.ort_eps("cpu", "cuda")
        @pytest.mark.ort_env(MODE=["a", "b"])
        def test_told(benchmark): pass
        """
    )
    assert [one.partition("::")[2] for one in project.ids("-m", "ortperf")] == [
        "test_own[1]",
        *(f"test_told[{provider}-MODE:{mode}]" for provider in ("cpu", "cuda") for mode in "ab"),
    ]


def test_a_function_given_to_ortperf_points_to_the_marker(project):
    project.tests("def test_it(ortperf): ortperf(lambda: 1)")
    assert "@pytest.mark.ort_code" in project.pytest().text


@pytest.mark.extended
def test_a_model_from_a_hub_s_cache_is_not_said_to_be_lost_to_other_machines(project):
    notes = []
    for folder in ("hub/models--team--encoder/snapshots/abc", "downloads"):
        (model := project.outside / folder / "model.onnx").parent.mkdir(parents=True)
        model.write_bytes(graphs.layers(len(folder)).SerializeToString())
        code.start_on_the_real_clock(
            project, code=code.sleeping(more=f"import onnxruntime\nonnxruntime.InferenceSession({str(model)!r})")
        )
        notes.append(notes_of(code.record(project, "--ort-update", "--ort-method=stored")))
    assert ["other machines can't replay it" in one for one in notes] == [False, True]


@pytest.mark.extended
@pytest.mark.parametrize(
    ("old", "new"),
    [((1, 1), (9, 1)), ((1, 9), (9, 9)), ((1, 9), (9, 1))],
    ids=["two that were alike", "a copy of the other", "swapped"],
)
def test_models_outside_git_are_told_apart_by_their_places(project, old, new):
    loading = "import os, onnxruntime\nSESSIONS = [onnxruntime.InferenceSession(name) for name in ('a.onnx', 'b.onnx')]"
    code.start(project, code=code.sleeping("os.path.getsize('a.onnx') / os.path.getsize('unit')", loading))
    project.write(".gitignore", "__pycache__/\n*.onnx\n")
    project.write("unit", "x" * graphs.layers(1).ByteSize())

    def write(layers):
        for name, count in zip(("a.onnx", "b.onnx"), layers, strict=True):
            project.write(name, graphs.layers(count))

    write(old)
    code.record(project)
    write(new)
    project.write("app.py", (project.root / "app.py").read_text() + "\nVERSION = 2\n")
    ran = project.pytest()
    assert ran.outcome == code.REGRESSED and ran.case["commits"] == [], "no commit has replaced a model"
