"""Each cause of slow code, planted in a real service and looked for in the first line."""

import re
import subprocess
import sys

import pytest

from tests import code_projects as code
from tests import graphs
from tests.code_projects import REGRESSED, TEST, against_head, notes_of

pytestmark = pytest.mark.extended
SERVICE = """
import numpy as np, onnxruntime

ROWS, PIECES, LEVEL, WORDS = 48, 1, "ORT_ENABLE_ALL", 40

def build():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, LEVEL)
    return onnxruntime.InferenceSession("model.onnx", options)

session = build()

def clean(count):
    return sorted(str(number * 7919 % 1009) for number in range(count))

def work():
    clean(WORDS)
    for piece in np.split(np.ones((ROWS, 96), np.float32), PIECES):
        session.run(None, {"x": piece})
    return 42
"""


def encoder(width=96):
    """With a costly part that only constant folding removes."""
    text = """g (float[N, 96] x) => (float[N, 96] y) {
        product = MatMul(c, c)
        bias = ReduceMean <keepdims = 0> (product)
        h = MatMul(x, a)
        t = Tanh(h)
        m = MatMul(t, b)
        y = Add(m, bias)
    }"""
    return graphs.parsed(text, a=graphs.ones(96, width), b=graphs.ones(width, 96), c=graphs.ones(256, 256))


@pytest.fixture
def service(project):
    code.start_on_the_real_clock(project, code=SERVICE).write("model.onnx", encoder())
    project.settings('tolerance = "50%"')
    project.commit()
    return project


def explained(project, *edits, source=SERVICE):
    for old, new in edits:
        assert old in source
        source = source.replace(old, new)
    project.write("app.py", source)
    ran = against_head(project, separately=True)
    assert ran.outcome == REGRESSED, ran.text
    return code.line_of_the_profile(ran), ran


MORE_ROWS = ("= 48,", "= 960,")
# With no words, the old function would be too short to be sampled, and would be taken for a new one.
MORE_WORDS = ('", 40', '", 2000')
NO_FOLDING = ("ORT_ENABLE_ALL", "ORT_DISABLE_ALL")
ANOTHER_OPTION = ("    return onnx", "    options.enable_mem_pattern = False\n    return onnx")


@pytest.mark.parametrize(
    ("edits", "cause"),
    [
        ([("session.run", "build().run")], "a session of model.onnx is now built inside the timed call"),
        ([("48, 1,", "48, 48,")], "model.onnx runs more often (1 run -> 48), fed 1x96 in place of 48x96"),
        ([MORE_ROWS], "model.onnx is fed 960x96, and used to get 48x96"),
        ([NO_FOLDING], "the session of model.onnx changed: opt_level default -> disable"),
        ([MORE_WORDS], "the function clean at app.py:14 takes longer"),
        ([MORE_ROWS, ANOTHER_OPTION], "model.onnx is fed 960x96"),
        ([("= 48,", "= 50,"), NO_FOLDING], "the session of model.onnx changed: opt_level"),
    ],
    ids=["built", "runs", "shapes", "options", "function", "shapes beside an option", "an option beside shapes"],
)
def test_a_planted_cause_opens_the_first_line(service, edits, cause):
    line, _ = explained(service, *edits)
    assert line.startswith(f"Regressed: {cause}")
    assert "% of the slowdown)" in line


def test_a_mix_of_shapes(project):
    source = SERVICE.replace("np.split(np.ones((ROWS, 96), np.float32), PIECES)", "PARTS")
    source += "PARTS = [np.ones((rows, 96), np.float32) for rows in (8, 8, 8)]"
    code.start_on_the_real_clock(project, code=source).write("model.onnx", encoder())
    project.commit()
    line, _ = explained(project, ("(8, 8, 8)", "(8, 8, 900)"), source=source)
    assert "is fed a mix of 900x96 (once) and 8x96 (2 times), and used to get 8x96" in line


@pytest.mark.parametrize("given", ['"model.onnx"', 'open("model.onnx", "rb").read()'], ids=["by path", "as bytes"])
def test_a_changed_file_goes_on_to_its_operators_on_the_real_shapes(service, given):
    service.write("app.py", source := SERVICE.replace('"model.onnx"', given))
    service.commit()
    service.write("model.onnx", encoder(1920))
    line, ran = explained(service, source=source)
    assert "grew: its output went from 48x96 to 48x1920" in line
    assert ran.case["explanation"]["operators"][0]["op"] in ("MatMul", "Tanh")


def test_a_file_that_needs_another_feed_is_the_one_cause(service):
    text = "g (float[N, 960] x) => (float[N, 960] y) { y = MatMul(x, a) }"
    service.write("model.onnx", graphs.parsed(text, a=graphs.ones(960, 960)))
    line, _ = explained(service, ("ROWS, 96)", "ROWS, 960)"))
    assert line.startswith("Regressed: the file model.onnx changed: ") and "MatMul" in line


def test_a_model_that_is_new_to_the_call_is_named(service):
    service.write("other.onnx", encoder(15360))
    other = 'other = onnxruntime.InferenceSession("other.onnx")\nsession = build()'
    line, ran = explained(
        service, ("session = build()", other), ("    return 42", '    other.run(None, {"x": piece})\n    return 42')
    )
    assert line.startswith("Regressed: a call now runs other.onnx (")
    assert "runs of other.onnx none -> " in ran.text


def test_runs_in_other_threads_are_seen(project):
    source = SERVICE + "import concurrent.futures\npool, plain = concurrent.futures.ThreadPoolExecutor(1), work\n"
    source += "def work(): return pool.submit(plain).result()"
    code.start_on_the_real_clock(project, code=source).write("model.onnx", encoder())
    project.commit()
    assert "is fed 9600x96" in explained(project, ("= 48,", "= 9600,"), source=source)[0]


def test_a_slowdown_that_depends_on_values_gets_no_false_cause(project):
    loop = """g (int64 trips) => (float[64, 96] y) {
        y = Loop(trips, yes, x) <body = b (int64 i, bool c, float[M, N] v) => (bool d, float[M, N] u) {
            d = Identity(c)
            u = MatMul(v, w)
        }>
    }"""
    source = SERVICE.replace('{"x": piece}', '{"trips": np.array(5)}')
    code.start_on_the_real_clock(project, code=source)
    project.write("model.onnx", graphs.parsed(loop, yes=True, x=graphs.ones(64, 96), w=graphs.ones(96, 96) / 96))
    project.commit()
    line, ran = explained(project, ("array(5)", "array(100)"), source=source)
    assert ran.case["explanation"]["cause"].startswith("the evidence doesn't add up to a cause: the runs of model.onnx")
    assert re.match(r"Regressed: app.py:\d+ costs the time: [^.]*; latency", line)


def test_the_report_shows_sessions_and_a_flame_graph(service, show):
    _, ran = explained(service, MORE_WORDS, NO_FOLDING)
    service.ortperf("report", service.outside / "report.json", "--html", service.outside / "report.html")
    page = show((service.outside / "report.html").read_text())
    assert page.locator(".sessions .warn").all_inner_texts() == ["none", "opt_level = disable"]
    page.locator(".flames button", has_text="clean (app.py:14)").click()
    assert page.locator(".flames button").first.inner_text().startswith("clean")
    assert {part["part"] for part in ran.case["explanation"]["parts"]} == {"runs", "python"}


DOWNLOAD = """
import shutil
from huggingface_hub import hf_hub_download
for name in ("onnx/model.onnx", "config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"):
    shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", name), "minilm")
"""
FASTEMBED = """
from fastembed import TextEmbedding

def test_embed(benchmark):
    model = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", specific_model_path="minilm")
    assert len(benchmark(lambda: list(model.embed(["Where is the station?"])))[0]) == 384
"""


def test_a_released_slowdown_of_fastembed_is_caught_explained_and_bisected(project, install):
    project.write(".gitignore", "minilm/\n__pycache__/")
    project.settings("code = true")
    project.write(TEST, FASTEMBED)
    install("fastembed==0.7.4", with_dependencies=True)  # which brings the hub's client
    (project.root / "minilm").mkdir()
    subprocess.run([sys.executable, "-c", DOWNLOAD], check=True, timeout=600)
    code.record(project, separately=True)
    install("fastembed==0.8.0", with_dependencies=True)
    ran = project.pytest(separately=True)
    assert ran.outcome == REGRESSED, ran.text
    cause = "with fastembed 0.7.4 -> 0.8.0, minilm/model.onnx is fed 1x128, and used to get 1x7"
    assert ran.case["message"].startswith(f"Regressed: {cause}")
    bisected = project.ortperf("bisect", f"{TEST}::test_embed", "--good=fastembed==0.7.3", separately=True)
    assert "First slow: fastembed 0.8.0" in bisected.text and cause in bisected.text


def test_a_library_with_its_own_runtime_is_said_to_be_timed_as_a_whole(project, install):
    install("sherpa-onnx", with_dependencies=True)
    code.start_on_the_real_clock(project, code=code.sleeping(1, "import sherpa_onnx"))
    assert "carries its own onnxruntime" in notes_of(project.pytest(code.QUICKLY, separately=True))


# The commands


def test_bisect_finds_a_tests_commit_and_its_cause(service):
    good = service.git("rev-parse", "HEAD")
    for index, source in enumerate([SERVICE, "broken(", SERVICE, *[SERVICE.replace(*MORE_ROWS)] * 3]):
        service.write("app.py", f"{source}# {index}")
        service.commit(f"commit {index}")
    before = service.snapshot()
    ran = service.ortperf("bisect", f"{TEST}::test_work", "--good", good)
    assert ran.code == 0, ran.text
    assert "commit 3" in ran.text.split("First slow:")[1].splitlines()[0]
    assert re.search(r"cause:   app.py:\d+ costs the time: .* There, model.onnx is fed 960x96", ran.text)
    assert service.snapshot() == before
    assert service.ortperf("bisect", f"{TEST}::test_other", "--good", good).refused("names no test")
    assert service.ortperf("bisect", TEST, "--good=pillow==1.0").refused("doesn't import pillow")


def test_the_tuner_undoes_a_tests_own_bad_option(service):
    service.write("app.py", SERVICE.replace(*NO_FOLDING))
    ran = service.ortperf("tune", f"{TEST}::test_work", "--threads=1")
    assert ran.code == 0, ran.text
    assert "Against the code's own choices" in ran.text
    markers = ran.text.split("mark the test:")[1].strip()
    assert "opt_level" in markers and "disable" not in markers
    assert "ORT_DISABLE_ALL" not in (service.root / "ortperf-result/best.py").read_text()
    service.write(TEST, code.benchmark_of(markers=markers))
    assert service.pytest(code.QUICKLY, separately=True).outcome == (0, "new", "none")
