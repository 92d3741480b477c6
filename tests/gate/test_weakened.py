"""A reviewer must see a branch that asks less of the gate."""

import csv

import pytest

from pytest_ortperf.config.rules import PARSERS, Rules
from pytest_ortperf.gate.weakening import in_rules
from tests import code_projects

MODELS = 'models = ["model.onnx", "other.onnx"]\n'
STRICT = MODELS + 'threads = [1, "max"]\nbudget = { median = "9ms" }\nstrict = true\n'


def start(project, settings, tests=""):
    project.settings(settings)
    for name in ("model.onnx", "other.onnx"):
        project.model(name=name, note=name)
    if tests:
        project.tests(tests)
    assert project.pytest("--ort-max-time=0.01").code == 0
    project.commit()
    project.git("switch", "-c", "feature")
    project.setenv(CI="true", GITHUB_BASE_REF="main")


def weakened(project, *arguments):
    ran = project.pytest("--ort-changed", *arguments)
    assert ran.report, ran.text
    return {
        one["what"] if one["kind"] == "removed" else (one["what"], one["before"], one["after"])
        for one in ran.report["weakened"]
    }


def test_a_loosened_tolerance_leads_every_report(project, script):
    start(project, MODELS + "threads = 1")
    project.settings(MODELS + 'threads = 1\ntolerance = "500%"')
    project.model(2.5)
    project.setenv(GITHUB_ACTIONS="true")
    ran = project.pytest(*(f"--ort-{kind}={project.outside}/r.{kind}" for kind in ("markdown", "html", "csv")))
    line = "pyproject.toml: tolerance 5% -> 500%"
    assert ran.code == 0
    assert ran.text.split("= ortperf =")[1].splitlines()[1:3] == ["This branch weakens the gate:", f"  {line}"]
    assert f"::warning title=This branch weakens the gate::{line.replace('%', '%25')}" in ran.text
    markdown = (project.outside / "r.markdown").read_text()
    assert markdown.index(line) < markdown.index("model.onnx") and line in (project.outside / "r.html").read_text()
    assert next(csv.DictReader((project.outside / "r.csv").read_text().splitlines()))["weakened"].startswith(line)
    assert line in project.ortperf("report", project.outside / "report.json").text


@pytest.mark.extended
def test_each_way_to_weaken_the_settings_is_listed(project, script):
    start(project, STRICT)
    own_entry = '[{ path = "model.onnx", tolerance = "50%" }, "other.onnx"]'
    for settings, expected in (
        (STRICT, set()),
        (
            STRICT.replace("9ms", "90ms").replace("strict = true", 'tolerance = "1%"\nmethod = "stored"'),
            {("median budget", "9.00 ms", "90.00 ms"), ("strict", "true", "false"), ("method", "auto", "stored")},
        ),
        (STRICT + 'base = "none"', {("base", "not set", "none")}),
        (STRICT + 'baselines = "new"', {("baselines", "baselines", "new")}),
        (STRICT.replace(', "max"', ""), {"model.onnx[cpu-tmax]", "other.onnx[cpu-tmax]"}),
        (STRICT.replace(', "other.onnx"', ""), {"other.onnx[cpu-t1]", "other.onnx[cpu-tmax]"}),
        (STRICT.replace('["model.onnx", "other.onnx"]', own_entry), {("tolerance", "5%", "50%")}),
        (STRICT + "update = true\nreport_only = true", {("update", "false", "true"), ("report_only", "false", "true")}),
    ):
        project.settings(settings)
        assert weakened(project, "-k", "model and t1") == expected, settings


def test_flags_in_addopts_and_workflows_count(project, script):
    project.write(".github/workflows/gate.yml", "run: pytest --ort-tolerance 10% --ort-strict")
    start(project, MODELS + "threads = 1")
    assert weakened(project, "--ort-tolerance=10%") == set()
    project.write(".github/workflows/gate.yml", "run: pytest --ort-tolerance 80% # --ort-strict")
    project.write("pytest.ini", "[pytest]\naddopts = --ort-report-only")
    project.commit()
    expected = {("tolerance", "10%", "80%"), ("strict", "true", "false"), ("report_only", "false", "true")}
    assert weakened(project) == expected


@pytest.mark.extended
def test_flags_are_counted_over_all_files_and_jobs(project, script):
    job = "run: pytest --ort-tolerance=5% --ort-strict --ort-model=model.onnx\n"
    project.write("ci/gate.yml", 2 * job)
    start(project, MODELS + "threads = 1")
    project.git("mv", "ci/gate.yml", "ci/renamed.yml")
    project.write("refresh.sh", "pytest --ort-update")
    project.commit()
    assert weakened(project) == set()
    project.settings(MODELS + "threads = 1\nstrict = true")
    project.write(
        "ci/renamed.yml", job.replace("5%", "500%").replace("--ort-strict", "") + job.replace("=model", "=other")
    )
    assert weakened(project) == {("tolerance", "5%", "500%"), ("--ort-model", "model.onnx", "other.onnx")}


@pytest.mark.extended
def test_parameters_and_skips_count(project, script):
    source = """
        @pytest.mark.skipif(False, reason="nevre")
        @pytest.mark.parametrize("n", [1, 2])
        @pytest.mark.ort_model("model.onnx")
        def test_it(ortperf, n):
            ortperf()
    """
    start(project, 'models = "other.onnx"\nthreads = 1', source)
    one, two = (f"test_it.py::test_it[{n}-cpu-t1]" for n in (1, 2))
    for old, new, flags, expected in (
        ("nevre", "never", ["-k", "other"], set()),
        ("[1, 2]", "[1, 3]", [], {two}),
        ("    ortperf()", "    pytest.skip()", [], {one, two}),
        ("skipif(False", "xfail(True", [], {("xfail", "false", "true")}),
    ):
        project.tests(source.replace(old, new))
        assert weakened(project, *flags) == expected, new


@pytest.mark.extended
def test_markers_count(project, script):
    source = """
        LIMIT = "2%"
        pytestmark = pytest.mark.ort_model("model.onnx")
        @pytest.mark.ort_threads(1)
        def test_kept(ortperf): ortperf()
        class TestIt:
            @pytest.mark.ort_threads(1, "max")
            @pytest.mark.ort_gate(tolerance=LIMIT)
            def test_it(self, ortperf): ortperf()
    """
    start(project, "", source)
    both = {f"test_it.py::TestIt::test_it[cpu-t{threads}]" for threads in (1, "max")}
    for old, new, expected in (
        ('"2%"', '"300%"', {("tolerance", "2%", "300%")}),
        ("@pytest.mark.ort_gate(tolerance=LIMIT)", "", {("tolerance", "2%", "5%")}),
        ('1, "max"', "1", {"test_it.py::TestIt::test_it[cpu-tmax]"}),
        ("class TestIt", "@pytest.mark.skip\n        class TestIt", both),
        ("def test_it(self, ortperf): ortperf()", "def helper(self): pass", both),
        ('"2%"', 'f"{2 * 100}%"', {("tolerance", "2%", "200%")}),
        ("def test_it(self", "def test_renamed(self", set()),
    ):
        project.tests(source.replace(old, new))
        assert weakened(project) == expected, new


def of_a_model(name, before="", body="ortperf()", parameters=""):
    return f"{before}\ndef test_{name}({parameters}ortperf):\n    {body}\n"


def test_pytest_says_which_cases_are_gone_or_skip(project, script):
    """Each test is switched off in a way of its own, but for those that stay as they were."""
    names = ["commented", "deleted", "hidden", "skips", "xfails", "fixture", "dropped"]
    in_a_class = "class TestIt:\n    def test_it(self, ortperf): ortperf()\n"
    with_marks = of_a_model("marked", '@pytest.mark.parametrize("n", [1, pytest.param(2)])', parameters="n, ")
    kept = of_a_model("kept") + of_a_model("never_ran", body="pytest.skip()") + of_a_model("limit")
    tests = {name: of_a_model(name, body=f"ortperf(); {name!r}.upper()") for name in names}
    project.write("ignored/test_more.py", of_a_model("it"))
    start(project, 'models = "model.onnx"\nthreads = 1', "".join([*tests.values(), in_a_class, with_marks, kept]))
    tests |= {
        "commented": "# def test_commented(ortperf): ortperf()\n",
        "deleted": "# test_deleted is gone\n",
        "hidden": tests["hidden"] + "test_hidden.__test__ = False\n",
        "skips": of_a_model("skips", body="pytest.skip()"),
        "xfails": of_a_model("xfails", body="pytest.xfail()"),
    }
    edited = [in_a_class.replace("TestIt", "It"), with_marks.replace("(2)", "(2, marks=pytest.mark.xfail)")]
    project.tests("".join([*tests.values(), *edited, kept]))
    project.tests(
        """
        collect_ignore = ["ignored"]
        @pytest.fixture(autouse=True)
        def off(request):
            if "fixture" in request.node.name: pytest.skip()
        @pytest.hookimpl(tryfirst=True, wrapper=True)
        def pytest_generate_tests(metafunc):
            if "limit" in metafunc.definition.name:
                metafunc.definition.add_marker(pytest.mark.ort_gate(tolerance="90%"))
            return (yield)
        @pytest.hookimpl(wrapper=True)
        def pytest_collection_modifyitems(items):
            yield
            items[:] = [item for item in items if "dropped" not in item.name]
        """,
        "conftest.py",
    )
    gone = {f"test_it.py::test_{name}[cpu-t1]" for name in names}
    gone |= {"test_it.py::TestIt::test_it[cpu-t1]", "ignored/test_more.py::test_it[cpu-t1]"}
    assert weakened(project) == gone | {("xfail", "false", "true"), ("tolerance", "5%", "90%")}


@pytest.mark.extended
@pytest.mark.parametrize("flag", ["--benchmark-skip", "-k nothing"])
def test_addopts_that_leave_every_case_out(project, script, flag):
    start(project, 'models = "model.onnx"\nthreads = 1', of_a_model("it"))
    project.write("pytest.ini", f"[pytest]\naddopts = {flag}")
    project.commit()
    assert weakened(project) == {"model.onnx[cpu-t1]", "test_it.py::test_it[cpu-t1]"}


@pytest.mark.extended
def test_tests_of_code_under_xdist_and_with_no_baseline(project):
    code_projects.start(project)
    markers = '@pytest.mark.ort_options(idle="1ms")\n@pytest.mark.ort_gate(track={"n": "+1%"})'
    source = code_projects.benchmark_of(markers=markers) + "    benchmark.extra_info['n'] = 1\n"
    source += code_projects.benchmark_of(name="test_other") + code_projects.benchmark_of(name="test_one_other")
    project.write("test_it.py", source)
    project.commit()
    source = source.replace('idle="1ms"', "").replace("+1%", "+9%")
    project.write("test_it.py", source.replace("_other(benchmark):", "_other(benchmark):\n    pytest.skip()"))
    ran = project.pytest("--ort-base=main", "-n2", code_projects.QUICKLY, separately=True)
    found = {(one["what"], one["after"]) for one in ran.report["weakened"]}
    skipped = {("test_it.py::test_other", None), ("test_it.py::test_one_other", None)}
    assert found == skipped | {("idle", None), ("track n", "+9%")}, ran.text


def test_a_skip_that_cannot_be_tried_at_the_base_is_said(repo):
    test = 'pytestmark = pytest.mark.ort_model("model.onnx")\n' + of_a_model("it", body="pytest.skip()")
    repo.tests("import gone_since\n" + test)
    repo.commit()
    repo.tests(test)
    assert "the base: couldn't compare the tests that skip" in repo.gate("--ort-base=HEAD", ".").text


def test_a_base_that_pytest_cannot_collect_is_not_called_unchanged(repo):
    repo.tests("import gone_since")
    repo.commit()
    repo.tests("")
    assert "the base: couldn't compare its cases" in repo.gate("--ort-base=HEAD", ".").text


@pytest.mark.parametrize(
    ("marker", "body"),
    [
        ("@pytest.mark.xfail(reason='its outputs are wrong')", "ortperf(); assert False"),
        ("", "try: ortperf()\n    except BaseException: pass"),
    ],
    ids=["xfail", "caught"],
)
def test_a_test_that_expects_to_fail_excuses_no_slowdown(project, script, marker, body):
    project.model()
    project.tests('pytestmark = pytest.mark.ort_model("model.onnx")\n' + of_a_model("it", marker, body))
    assert project.pytest("--ort-threads=1").outcome == (0, "new", "none")
    project.model(9.0)
    ran = project.pytest("--ort-threads=1")
    assert ran.outcome == (1, "regressed", "replay") and "1 failed" in ran.text and "Regressed:" in ran.text
    assert project.pytest("--ort-threads=1", "--ort-update").code == 0
    assert project.pytest("--ort-threads=1").outcome == (0, "ok", "stored")


@pytest.mark.extended
def test_a_deleted_model_is_listed_and_a_moved_one_is_not(project, script):
    start(project, 'models = ["*.onnx"]\nthreads = 1')
    project.git("mv", "other.onnx", "moved.onnx")
    assert weakened(project) == set()
    project.git("rm", "-f", "moved.onnx")
    assert weakened(project) == {"other.onnx[cpu-t1]"}


def test_removing_every_case_is_said_by_a_plain_run(project, script):
    start(project, MODELS + "threads = 1", "def test_other(): pass")
    project.settings("threads = 1")
    assert "model.onnx[cpu-t1] is no longer gated" in project.pytest(report=False).text


def test_settings_that_cannot_be_read_at_the_base_are_not_called_unchanged(repo):
    repo.settings("of_a_later_release = 1")
    repo.commit()
    repo.settings("")
    assert "This branch may weaken the gate" in repo.gate("--ort-base=HEAD").text


@pytest.mark.parametrize(
    ("cost", "flags", "verdict"), [(2.0, [], "regressed"), (1.0, ["--ort-budget=median=1us"], "over_budget")]
)
def test_report_only_judges_and_passes(repo, cost, flags, verdict):
    repo.model(cost)
    before = repo.snapshot()
    ran = repo.gate("--ort-report-only", *flags)
    assert (ran.code, ran.case["verdict"], ran.case["failed"], ran.case["report_only"]) == (0, verdict, False, True)
    assert f"1 {verdict} (report only)" in ran.text and ran.case["message"].splitlines()[0] in ran.text
    assert repo.snapshot() == before


def test_report_only_fails_on_an_error_and_records_nothing_in_ci(project, script):
    project.model()
    project.setenv(CI="true")
    assert project.gate("--ort-report-only").outcome == (0, "new", "none") and not project.baseline_path().exists()
    assert project.gate("--ort-report-only", "--ort-shape=x=1x5").code == 1


@pytest.mark.parametrize(
    ("before", "after", "found"),
    [
        ("5%, mean=5%", "5%", [("mean tolerance", "5%", "20%")]),
        ("5%", "5%, mean=10%", []),
        ("5%", "9%", [("tolerance", "5%", "9%")]),
    ],
)
def test_the_mean_counts_with_its_margin_for_stalls(before, after, found):
    old, new = (Rules(tolerance=PARSERS["tolerance"](text, "", None)) for text in (before, after))
    assert [(one.what, one.before, one.after) for one in in_rules(old, new, "")] == found
    assert old.limits != new.limits
