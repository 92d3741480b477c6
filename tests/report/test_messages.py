"""What a reviewer reads: old and new figures that agree, said once, in plain words, with advice that works."""

import ast
import re
from pathlib import Path

import pytest

import pytest_ortperf
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.units import format_bytes, format_ms
from pytest_ortperf.report import figures, markdown
from pytest_ortperf.report.markdown import LocalFolders
from pytest_ortperf.worker.messages import Serve, Served
from tests import FORMAT_1, graphs
from tests.reports import document

AGAINST = "--ort-against=old.onnx"


def row(ran):
    return ran.text.split("= ortperf =")[1].splitlines()[1]


def with_markdown(project, *flags):
    path = project.outside / "report.md"
    ran = project.gate(*flags, f"--ort-markdown={path}")
    return ran, path.read_text()


def test_every_report_has_the_old_and_the_new_time(repo):
    repo.model(2.0)
    ran, text = with_markdown(repo, "--ort-csv=out.csv")
    for shown in (row(ran), ran.case["message"].splitlines()[0], text):
        assert re.search(r"~1\.00 ms -> 2\.00 ms,? +\+100\.0% \[", shown), shown
    assert "~ marks an old figure that is derived" in ran.text and "`~` marks" in text
    (deciding,) = [one for one in ran.case["readings"] if one["decides"]]
    assert (deciding["metric"], deciding["before"], deciding["after"], deciding["derived"]) == ("median", 1, 2, True)
    assert ",deciding_metric,before,after,derived" in (repo.root / "out.csv").read_text().splitlines()[0]
    assert ",median,1.0,2.0,true" in (repo.root / "out.csv").read_text()


def test_a_diff_agrees_with_its_change_though_the_machine_drifted(repo, script):
    repo.model(1.5)
    script.busy = 2
    repo.gate("--ort-update")
    text = repo.ortperf("baselines", "diff").text
    assert "+50.0%" in text and "~2.00 ms -> 3.00 ms (the old time is derived)" in text


def test_a_stored_time_is_not_marked_as_derived(repo, script):
    script.factor = lambda load, call: 1.1
    ran = repo.gate()
    assert "  1.00 ms -> 1.10 ms  +10.0%  ok (limit 25%, fastest call, against stored times)" in row(ran)
    assert "is derived" not in ran.text and "confidence" not in ran.text


def test_a_row_shows_the_metric_that_decided_it(project, script):
    project.model(1.0, "old.onnx")
    project.model(1.001)
    script.load_ms = lambda load: 50.0 if load["cost"] > 1 else 20.0
    ran, text = with_markdown(project, AGAINST, "--ort-tolerance=load=30%")
    assert re.search(r"load ~20\.00 ms -> 50\.00 ms  \+150\.0% .* regressed \(limit 30%, replayed\)", row(ran))
    assert "| **regressed**<br>+150.0%" in text and "<br>load ~20.00 ms -> 50.00 ms" in text


@pytest.mark.parametrize(("budget", "verdict"), [("1e9/s", "over_budget"), ("1/s", "new")])
def test_a_throughput_budget_shows_the_throughput(project, script, budget, verdict):
    project.model()
    script.replies[Serve] = lambda load: Served(500, [1])
    ran = project.gate(f"--ort-budget=throughput={budget}")
    assert ran.case["verdict"] == verdict and "throughput 500.0/s" in ran.text.split("= ortperf =")[1]
    assert "(budget at least " in ran.text


def test_a_budgets_row_and_message_give_one_figure(project, script):
    project.model(1.0)
    script.factor = lambda load, call: 1.5 if load["index"] == 1 else 2
    ran = project.gate("--ort-budget=median=1ms")
    assert ran.case["latency_ms"]["median"] == 2
    assert "1.50 ms  over_budget (budget 1.00 ms, best of 5 runs)" in row(ran)
    assert ran.case["message"].startswith("Over budget: median is 1.50 ms in the best of 5 runs, and its budget is 1")


def test_a_report_of_format_1_gets_old_times_too(project):
    text = project.ortperf("report", FORMAT_1 / "report.json").text
    old, new, change = map(float, re.search(r"~([\d.]+) ms -> ([\d.]+) ms +([+-][\d.]+)%", text).groups())
    assert new / old == pytest.approx(1 + change / 100, rel=0.01)


@pytest.mark.parametrize("flags", [[], ["--tb=no"], ["--no-summary"], ["-vv"], ["--ort-report-only"]])
def test_a_regression_is_said_once_in_ci(repo, flags):
    repo.setenv(CI="true")
    repo.model(2.0)
    ran = repo.gate(*flags, "--junitxml=junit.xml")
    assert ran.text.count("Regressed:") == ran.text.count("baselines accept") == 1 and "fastest:" not in ran.text
    assert "report-only" not in ran.case["command"]
    assert ran.code == 0 or 'message="Failed: Regressed:' in (repo.root / "junit.xml").read_text()


def test_a_tests_own_failure_keeps_its_words(project, script):
    project.model()
    project.tests('@pytest.mark.ort_model("model.onnx")\ndef test_it(ortperf):\n    ortperf()\n    assert 1 == 2')
    ran = project.pytest("--ort-threads=1", "-vv")
    assert "- assert 1 == 2" in ran.text and "so nothing is recorded" in ran.text
    assert "new, but the test failed" in row(ran) and "1 new (but the test failed)" in ran.text


def test_several_failures_get_one_command_that_accepts_all(project, script):
    flags = ["--ort-model=model.onnx", "--ort-threads=1", "--ort-option=opt_level=basic,all"]
    project.model(1.0)
    assert "To find the fastest configuration: ortperf tune model.onnx" in project.pytest(*flags).text
    project.model(2.0)
    command = project.pytest(*flags, report=False).text.split("To accept all: pytest ")[1].splitlines()[0]
    assert "Updated 2 baselines" in project.pytest(*(word.strip("'") for word in command.split())).text


def test_no_report_is_named_that_was_not_written(repo):
    repo.setenv(CI="true")
    repo.model(2.0)
    text = repo.gate(report=False).text
    assert "--ort-update\nthen:    commit the baseline\n" in text and ".json" not in text.split("accept:")[1]


@pytest.mark.parametrize("change", ["lost", "other work", "other machine", "renamed"])
def test_an_update_is_not_told_to_update(project, script, change):
    project.model(1.0)
    project.gate()
    flags = ["--ort-update", "--ort-method=stored" if change == "other machine" else "--ort-method=replay"]
    if change == "lost":
        project.model(1.5)
        project.forget_cache()
    elif change == "other work":
        project.model(1.0, shape="7, 9")
    elif change == "other machine":
        script.become("another")
    else:
        (project.root / "model.onnx").rename(project.root / "moved.onnx")
    ran = project.pytest("--ort-model=.", "--ort-threads=1", *flags)
    assert ran.code == 0 and (ran.case["verdict"] == "incomparable" or "former id" in ran.text)
    assert "--ort-update" not in ran.text


@pytest.mark.parametrize(("ci", "name"), [("true", "runner"), ("false", "machine")])
def test_a_slow_machine_is_named_plainly(repo, script, ci, name):
    repo.setenv(CI=ci)
    script.references_take(lambda: (2.7e5, 2e5))
    script.factor = lambda load, call: 2
    said = f"Not judged: this {name} is 2.7 times slower than usual. The model and onnxruntime haven't changed."
    assert repo.gate().case["message"].splitlines()[0] == said


def test_markdown_has_no_path_on_the_runner_and_explains_itself(project, script):
    def write_model(layers):
        """Its profile is real, and its traces are named only if an operator stands out in them."""
        model = graphs.layers(layers)
        model.doc_string = f"cost={layers};"
        project.write("model.onnx", model)

    write_model(1)
    project.gate()
    write_model(8)
    project.setenv(CI="true")
    path = project.outside / "report.md"
    ran = project.pytest(f"--ort-model={project.root / 'model.onnx'}", "--ort-threads=1", f"--ort-markdown={path}")
    text = path.read_text()
    assert str(project.cache) in ran.text and str(project.outside / "report.json") in ran.text
    assert str(project.root.parents[1]) not in text and "traces:" not in text
    assert "pytest --ort-model=model.onnx " in text and "ortperf baselines accept ortperf:" in text
    assert "`cpu-t2` is the CPU provider with 2 threads" in text and "with 95% confidence" in text


def test_only_paths_lose_their_folders(project):
    kept = "node '/lib/layer.0/MatMul' of hf://org/repo/m.onnx, s3://b/k/m, a/b/c.py at 20.0/s"
    project.enter(project.write("a b/x", "").parent)
    text = f"{kept} ({project.root / 'a b/x'}, {project.root / 'y'}, {project.outside / 'z.json'})"
    assert LocalFolders().removed_from(text) == f"{kept} (x, ../y, .../z.json)"


def test_a_key_lists_only_what_the_report_shows():
    assert "How to read this" not in markdown.render(document(0))
    assert "Stored times" not in markdown.render(document(1))


def test_figures_have_titles_and_units():
    case = document().cases[0]
    titled = dict(figures.all_figures(case))
    assert titled["Model size"] == format_bytes(case.metrics["size_bytes"]) and "Load time" in titled
    assert [format_bytes(size) for size in (136.3e6, 23.04e6, 1.234e6)] == ["136 MB", "23.0 MB", "1.23 MB"]
    assert format_ms(0.104) == "0.104 ms" and Metric.LOAD.show_both(0.0647, 0.121).count("ms") == 0


def test_our_own_terms_stay_out_of_messages():
    """Docstrings and comments may use them."""
    ours = re.compile(r"\b(recipes?|sides?|turns|paired|heats?|lanes?|be had|stood|afresh|mends?)\b", re.I)
    found = []
    for path in Path(pytest_ortperf.__file__).parent.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        texts = [node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
        found += [text for text in texts if isinstance(text, str) and " " in text and ours.search(text)]
    assert found == []
