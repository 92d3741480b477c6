"""Markdown, CSV, the terminal and GitHub's commands."""

import csv
import io

from markdown_it import MarkdownIt
from msgspec.structs import replace

from pytest_ortperf.domain.verdicts import Verdict
from pytest_ortperf.report import markdown, table, terminal
from tests.reports import HOSTILE, document


def test_names_stay_text_in_markdown():
    rendered = MarkdownIt("commonmark").enable("table").render(markdown.render(document(name=HOSTILE)))
    assert "<img" not in rendered and "<a " not in rendered
    assert rendered.count("<td") == 2 and "<strong>regressed</strong><br>" in rendered


def test_markdown_is_worst_first_and_fits_a_comment():
    report = document(3000)
    report.cases[17] = replace(report.cases[17], verdict=Verdict.REGRESSED, accepted=True)
    text = markdown.render(report)
    rows = [line for line in text.splitlines() if line.startswith("| ") and "onnx" in line]
    assert len(text.encode()) <= 65_536 and "Left out for size" in text
    assert "model4.onnx[cpu-t2]" in rows[0] and "accepted" in rows[0]
    assert "model749.onnx[cpu-t8]" in rows[1]


def test_names_stay_text_in_csv():
    (row,) = csv.DictReader(io.StringIO(table.render(document(name=HOSTILE)), newline=""))
    assert row["id"] == f"'{HOSTILE}0.onnx[cpu-t1]".replace("\n", r"\n").replace("\x1b", r"\x1b")
    assert (row["failed"], float(row["ratio"])) == ("true", 1)


def test_names_are_no_workflow_commands():
    (line,) = markdown.annotations(document(name=HOSTILE))
    assert "\n" not in line and "\x1b" not in line
    assert line.split("::")[1].count(",") == 1
    for text, _ in terminal.summary(document(name="::error::" + HOSTILE)):
        assert not text.lstrip().startswith("::") and text.isprintable()


def test_a_run_on_github_writes_its_summary_and_annotations_and_later_the_same_reports(project, script):
    summary = project.write(project.outside / "summary.md", "earlier step\n")
    project.setenv(GITHUB_ACTIONS="true", GITHUB_STEP_SUMMARY=summary, GITHUB_WORKSPACE=project.root.parent)
    project.model(1.0, "old.onnx")
    project.model(2.0)
    kinds = ("markdown", "csv", "html", "codequality")
    ran = project.gate("--ort-against=old.onnx", *(f"--ort-{kind}=a.{kind}" for kind in kinds))
    assert "\n::error file=project/model.onnx,title=model.onnx[cpu-t1]%3A regressed::Regressed" in ran.text
    assert summary.read_text() == "earlier step\n" + (project.root / "a.markdown").read_text()
    project.ortperf("report", project.outside / "report.json", *(f"--{kind}=b.{kind}" for kind in kinds))
    for kind in kinds:
        assert (project.root / f"a.{kind}").read_bytes() == (project.root / f"b.{kind}").read_bytes()
    assert project.ortperf("report", "a.csv").refused("is not valid JSON")
