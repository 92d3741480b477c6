"""Markers, flags and the file make the matrix; ids don't depend on how pytest was started."""

import subprocess
import sys

import pytest

from pytest_ortperf.config import model_refs
from pytest_ortperf.system import host
from tests import ROOT, graphs


def test_markers_on_modules_classes_and_functions(project):
    project.tests("""
        pytestmark = [pytest.mark.ort_model("model.onnx"), pytest.mark.ort_threads(1), pytest.mark.ort_env(A="fixed")]

        @pytest.mark.ort_eps("CUDA", "trt")
        class TestGroup:
            @pytest.mark.parametrize("size", [3])
            @pytest.mark.ort_threads("max")
            def test_one(self, ortperf, size): ...

        @pytest.mark.ort_env(B=["0", None])
        @pytest.mark.ort_options({"session.x": [True]}, opt_level=["BASIC"], spinning=False)
        @pytest.mark.ort_dims(batch=[8])
        def test_two(ortperf): ...
    """)
    assert project.ids() == [
        "test_it.py::TestGroup::test_one[3-cuda-tmax]",
        "test_it.py::TestGroup::test_one[3-tensorrt-tmax]",
        "test_it.py::test_two[cpu-t1-B:0-batch:8-opt_level:basic-session.x:1]",
        "test_it.py::test_two[cpu-t1-B:unset-batch:8-opt_level:basic-session.x:1]",
    ]
    assert len(project.ids("-k", "B:unset", "-m", "ortperf")) == 1


def test_the_marker_wins_then_the_flag_then_the_file(project):
    project.model()
    project.settings('models = ["model.onnx"]\nthreads = [1, 2]\nenv.A = ["file"]')
    project.tests("""
        @pytest.mark.ort_model("model.onnx")
        @pytest.mark.ort_threads(3, 4)
        def test_marked(ortperf): ...
    """)
    assert project.ids("--ort-threads", "4, 5", "--ort-env=A=flag,") == [
        *(f"model.onnx[cpu-t{threads}-A:{value}]" for threads in (4, 5) for value in ("flag", "unset")),
        *(f"test_it.py::test_marked[cpu-t4-A:{value}]" for value in ("flag", "unset")),
    ]
    assert len(project.ids("test_it.py")) == 2


def test_provider_options_and_devices_are_axes(project):
    project.tests("""
        @pytest.mark.ort_eps("cpu", ("cuda", {"device_id": 0}), ("cuda", {"device_id": 1}))
        @pytest.mark.ort_options({"cuda.prefer_nhwc": [True]})
        @pytest.mark.ort_threads(1)
        def test_it(ortperf): ...
    """)
    labels = ["cpu-t1", "cuda-t1-device_id:0-prefer_nhwc:1", "cuda-t1-device_id:1-prefer_nhwc:1"]
    assert project.ids() == [f"test_it.py::test_it[{label}]" for label in labels]


def test_a_model_flag_runs_only_that_model_and_the_tests_that_take_it(project):
    project.model()
    project.write("test_broken.py", "import not_installed")
    project.tests("""
        def test_plain(): ...
        def test_takes(ortperf): ...
        def test_brings(ortperf): ortperf(model="built.onnx")
        @pytest.mark.ort_model("other.onnx")
        def test_other(ortperf): ...
    """)
    assert project.ids("--ort-model", "model.onnx", "--ort-threads=1") == [
        "model.onnx[cpu-t1]",
        "test_it.py::test_takes[model.onnx-cpu-t1]",
    ]


@pytest.mark.parametrize("joiner", [" ", "="])
@pytest.mark.parametrize("inside", [True, False])
def test_ids_settings_and_baselines_are_the_same_from_anywhere(project, script, joiner, inside):
    project.write("pyproject.toml", '[tool.ortperf]\nthreads = 1\n[tool.pytest.ini_options]\naddopts = "--ort-env=A=1"')
    model = project.model(name="sub dir/modèle.ONNX" if inside else project.outside / "modèle.ONNX")
    (project.outside / "conftest.py").write_text("raise SystemExit('a stranger')")
    (project.outside / "pytest.ini").write_text("[pytest]\naddopts = --no-such-flag")
    project.enter(project.write("elsewhere/file", "").parent)
    ran = project.pytest(*(["--ort-model", model] if joiner == " " else [f"--ort-model={model}"]))
    name = "sub dir/modèle.ONNX" if inside else "modèle.ONNX"
    assert list(ran.cases) == list(project.records(name)) == [f"{name}[cpu-t1-A:1]"]


def test_folders_globs_and_models_with_one_file_name(project):
    for name in ("zoo/a/model.onnx", "zoo/b/model.onnx", "zoo/.hidden/model.onnx"):
        project.model(name=name)
        project.model(name=project.outside / name)
    expected = ["zoo/a/model.onnx[cpu-t1]", "zoo/b/model.onnx[cpu-t1]"]
    assert project.ids("--ort-model=zoo", "--ort-threads=1") == expected
    assert project.ids("--ort-model=zoo/*/*.onnx", "--ort-threads=1") == expected
    assert project.ids(f"--ort-model={project.outside}", "--ort-threads=1") == expected
    twins = [f"--ort-model={project.outside}/zoo/{folder}/model.onnx" for folder in "ab"]
    assert project.pytest(*twins).refused("same id")


def test_a_linked_folder_of_models_is_searched_once(project):
    project.model(name="models/v2/a.onnx")
    project.model(name=project.outside / "zoo/b.onnx")
    (project.root / "models/sub").symlink_to(project.outside / "zoo")
    (project.root / "models/latest").symlink_to("v2")
    expected = ["models/sub/b.onnx", "models/v2/a.onnx"]
    assert project.ids("--ort-model=models", "--ort-threads=1") == [f"{name}[cpu-t1]" for name in expected]
    # pytest's own collection never ends on such loops, so they are tried without it.
    (project.root / "models/root").symlink_to("..")
    (project.outside / "zoo/back").symlink_to(project.root / "models")
    assert [model.name for model in model_refs.expand("models", project.root, project.root)] == expected


@pytest.mark.parametrize(
    "text",
    [
        '[tool]\nortperf = { models = ["model.onnx"], threads = 1 }',
        '[tool."ortperf"]\nmodels = ["model.onnx"]\nthreads = 1',
        "[ tool . 'ortperf' ]\nmodels = ['model.onnx']\nthreads = 1",
    ],
)
def test_settings_are_read_as_toml_reads_them(project, text):
    project.model()
    project.write("pyproject.toml", text)
    assert project.ids() == ["model.onnx[cpu-t1]"]


@pytest.mark.parametrize(
    ("name", "section"),
    [
        ("pyproject.toml", "tool.pytest-ortperf"),
        ("pyproject.toml", "tool.pytest_ortperf"),
        ("pyproject.toml", "ortperf"),
        ("pytest.ini", "ortperf"),
        ("tox.ini", "tool.ortperf"),
        ("setup.cfg", "tool:ortperf"),
    ],
)
def test_settings_in_the_wrong_place_get_a_message(project, script, name, section):
    project.model()
    project.tests("def test_plain(): ...")
    project.write(name, f'[{section}]\nmodels = ["model.onnx"]')
    message = f"The settings in [{section}] of {name} are not read. Move them to [tool.ortperf]"
    assert project.pytest(report=False).refused(message)
    ran = project.gate()
    assert ran.code == 0 and message in ran.text


def test_a_mere_mention_of_us_is_no_setting(project):
    project.tests("def test_plain(): ...")
    project.write("pyproject.toml", '[project]\nname = "x"\ndependencies = ["pytest-ortperf"]')
    project.write("tox.ini", "[testenv:ortperf]\ndeps = pytest-ortperf")
    ran = project.pytest(report=False)
    assert ran.code == 0 and "= ortperf =" not in ran.text


REFUSED_TESTS = {
    "can't be forced on code": "@pytest.mark.ort_code\ndef test_refused(benchmark): ...",
    "Did you mean 'cuda'?": "@pytest.mark.ort_eps('cuad')\ndef test_refused(ortperf): ...",
    "none of their fixtures": "@pytest.mark.ort_threads(1)\ndef test_refused(): ...",
}
BINDING = ("--ort-option=io_binding=true", "--ort-threads=1")
BOUND = "cpu-t1-io_binding:true"


def beside_a_sound_test(project, source):
    project.model()
    project.tests(f"@pytest.mark.ort_model('model.onnx')\ndef test_sound(ortperf): ortperf()\n{source}")


@pytest.mark.parametrize("message", REFUSED_TESTS)
def test_only_a_test_that_is_selected_can_stop_the_run(project, message):
    beside_a_sound_test(project, REFUSED_TESTS[message])
    sound = f"test_it.py::test_sound[{BOUND}]"
    for selection in (
        "test_it.py::test_sound",
        "-k=sound",
        "-m=ort_model",
        "--deselect=test_it.py::test_refused",
        f"--ort-case={sound}",
    ):
        assert project.ids(selection, *BINDING) == [sound]
    for selection in (
        "test_it.py",
        "test_it.py::test_refused",
        "-k=refused",
        "-m=ortperf",
        f"--ort-case=test_it.py::test_refused[{BOUND}]",
    ):
        assert project.pytest(selection, *BINDING).refused(message)


def test_a_duplicate_id_stops_only_a_run_that_selects_it(project):
    beside_a_sound_test(project, "")
    project.tests("def test_twice(ortperf): ...", name="test_twice.py")
    files = ("test_it.py", "test_twice.py", "test_twice.py", "--keep-duplicates", "--ort-threads=1")
    assert project.pytest(*files).refused("Duplicate id test_twice.py::test_twice")
    assert project.ids(*files, "-k=sound") == ["test_it.py::test_sound[cpu-t1]"]


def test_a_model_flag_selects_no_test_of_code(project):
    beside_a_sound_test(project, REFUSED_TESTS["can't be forced on code"])
    ids = project.ids("--ort-model=model.onnx", *BINDING)
    assert ids == [f"model.onnx[{BOUND}]", f"test_it.py::test_sound[{BOUND}]"]
    beside_a_sound_test(project, REFUSED_TESTS["Did you mean 'cuda'?"])
    assert project.pytest("--ort-model=model.onnx", *BINDING).refused("cuad")


def test_a_keyword_does_not_hide_a_refused_test_whose_case_it_may_name(project, script):
    beside_a_sound_test(project, "@pytest.mark.ort_threads('many')\ndef test_refused(ortperf): ...")
    ran = project.pytest("-k=cpu", "--ort-threads=1")
    assert ran.outcome == (0, "new", "none")
    assert "note: Not selected, and would be refused: test_it.py::test_refused" in ran.text


def test_a_dimension_applies_to_the_models_that_have_it(project):
    project.model(name="a.onnx")
    project.model(name="b.onnx", shape="2, 4")
    ids = project.ids("--ort-model=.", "--ort-threads=1", "--ort-dim=batch=1,8")
    assert ids == ["a.onnx[cpu-t1-batch:1]", "a.onnx[cpu-t1-batch:8]", "b.onnx[cpu-t1]"]


def test_missing_providers_skip_with_the_reason_unless_asked_for(project):
    project.model()
    project.tests("""
        @pytest.mark.ort_model("model.onnx")
        @pytest.mark.ort_eps("dnnl", "qnn")
        def test_it(ortperf): ortperf()
    """)
    ran = project.pytest("-rs")
    assert (ran.code, [case["verdict"] for case in ran.cases.values()]) == (0, ["skipped"] * 2)
    assert "built without QNNExecutionProvider" in ran.text and "Nothing was measured" in ran.text
    assert project.pytest("--ort-eps=qnn").outcome == (1, "error", "none")
    assert "1 failed, 1 skipped" in project.pytest("--ort-require-eps=qnn").text


def test_more_threads_than_cores_skip(project):
    project.model()
    ran = project.pytest("--ort-model=model.onnx", f"--ort-threads={host.usable_cores() + 1}")
    assert ran.outcome == (0, "skipped", "none")


def test_a_required_provider_fails_the_run_if_no_case_has_enough_cores(project, script):
    project.model()
    flags, too_many = ["--ort-model=model.onnx", "--ort-require-eps=cpu"], host.usable_cores() + 1
    ran = project.pytest(*flags, f"--ort-threads={too_many}")
    assert ran.code == 1 and "is required, and every case of it was skipped" in ran.text
    assert project.pytest(*flags, f"--ort-threads=1,{too_many}").code == 0


def test_the_names_of_2019_lead_to_their_successors(project):
    project.model()
    ran = project.gate("--ort-eps=mkldnn,mkldnn_openmp,ngraph")
    assert list(ran.cases) == ["model.onnx[dnnl-t1]", "model.onnx[openvino-t1]"]
    assert "its successor, openvino" in ran.text


def test_a_run_that_does_not_use_us_imports_nearly_nothing(project):
    project.write(
        "test_plain.py",
        """
        import sys
        def test_modules():
            assert not {"numpy", "onnxruntime", "filelock"} & set(sys.modules)
            assert len([name for name in sys.modules if name.startswith("pytest_ortperf")]) <= 7
        """,
    )
    ran = project.pytest("-p", "no:anyio", separately=True, report=False)
    assert ran.code == 0, ran.text
    assert "= ortperf =" not in ran.text


def test_pytest_does_not_compile_our_modules_again(project):
    """An installed wheel's package is marked for rewriting, as it is here by hand."""
    project.write("conftest.py", "import pytest\npytest.register_assert_rewrite('pytest_ortperf')")
    source = "def test_it():\n    from pytest_ortperf.tune import space\n    assert '@pytest_ar' not in vars(space)"
    project.write("test_plain.py", source)
    ran = project.pytest(separately=True, report=False)
    assert ran.code == 0, ran.text


def test_our_import_finder_is_gone_before_python_shuts_down():
    # Exit handlers run last to first, so this one sees what ours left.
    code = "import atexit, sys; atexit.register(lambda: print(sys.meta_path == before)); before = sys.meta_path[:]"
    code += "; import pytest_ortperf; print(sys.meta_path == before)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60).split() == ["False", "True"]


def test_a_clone_of_this_repository_gates_a_model_without_running_our_tests(project):
    model = project.write(project.outside / "model.onnx", graphs.layers(1))
    project.enter(ROOT)
    flags = ["--ort-model", model, "--ort-threads=1", f"--ort-baselines={project.outside}/baselines"]
    ran = project.pytest(*flags, separately=True)
    assert ran.outcome == (0, "new", "none")
    assert "collected 1 item" in ran.text
