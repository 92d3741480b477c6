"""Where a failure is shown: GitHub's annotations, GitLab's findings, the comment and the page."""

import json

import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace

from pytest_ortperf.domain.changes import CodeChanged, describe_change
from pytest_ortperf.domain.proof import ChangedLines, Proof
from pytest_ortperf.report import code_quality, figures, html, markdown
from pytest_ortperf.report.document import read
from tests import ROOT
from tests import code_projects as code
from tests.reports import HOSTILE, document

COMMIT = "c0ffee"
ON_GITHUB = {"GITHUB_SERVER_URL": "https://forge.invalid", "GITHUB_REPOSITORY": "team/app", "GITHUB_SHA": COMMIT}
ON_GITLAB = {"CI_PROJECT_URL": "https://forge.invalid/team/app", "CI_COMMIT_SHA": COMMIT}
TWO_CAUSES = [
    ChangedLines("app.py", 1, 1, share=0.75),
    ChangedLines("app.py", 41, 46, share=0.75),
    ChangedLines("../shared/m.onnx", 1, 1, is_whole_file=True, cause=1, share=0.25),
]


def proved(places):
    report = document()
    (case,) = report.cases
    explanation = replace(case.explanation, proof=Proof(places, 1.004, 0.981, 1.028))
    return replace(report, commit=COMMIT, cases=[replace(case, explanation=explanation)])


@pytest.fixture
def in_a_subfolder(project, monkeypatch):
    project.git("init")
    monkeypatch.chdir(project.write("service/pyproject.toml", "").parent)
    return project


def test_each_cause_is_annotated_from_the_top_of_the_repository(in_a_subfolder):
    report = proved(TWO_CAUSES)
    title = "title=model0.onnx[cpu-t1]%3A regressed%2C"
    assert [line.split("::")[1] for line in markdown.annotations(report)] == [
        f"error file=service/app.py,line=41,endLine=46,{title} 75%25 of the slowdown",
        f"error file=shared/m.onnx,{title} 25%25 of the slowdown",
    ]
    first, second = json.loads(code_quality.render(report))
    assert first["location"] == {"path": "service/app.py", "lines": {"begin": 41, "end": 46}}
    assert second["location"] == {"path": "shared/m.onnx", "lines": {"begin": 1, "end": 1}}
    assert first["description"] == "model0.onnx[cpu-t1]: regressed, 75% of the slowdown. model is slower"
    assert (first["check_name"], first["severity"]) == ("ortperf/regressed", "major")


def test_without_a_proof_a_finding_is_on_the_model_and_each_has_its_own_fingerprint(in_a_subfolder):
    report = document(10)
    report.cases[8] = replace(report.cases[8], accepted=True)
    failed, accepted = json.loads(code_quality.render(report))
    assert failed["location"]["path"] == accepted["location"]["path"] == "service/model2.onnx"
    assert failed["fingerprint"] != accepted["fingerprint"] and accepted["severity"] == "minor"
    assert json.loads(code_quality.render(document(4))) == []


@pytest.mark.parametrize(
    ("variables", "link"),
    [
        (ON_GITHUB, "https://forge.invalid/team/app/blob/c0ffee/service/app.py#L41-L46"),
        (ON_GITLAB, "https://forge.invalid/team/app/-/blob/c0ffee/service/app.py#L41-46"),
        (ON_GITHUB | {"GITHUB_SHA": "another"}, None),
        ({}, None),
    ],
)
def test_the_comment_lists_the_causes_and_links_to_the_jobs_commit(in_a_subfolder, variables, link):
    in_a_subfolder.setenv(**variables)
    text = markdown.render(proved(TWO_CAUSES))
    place = f"[` app.py:41-46 `]({link})" if link else "` app.py:41-46 `"
    assert f", {place}: 75% of the slowdown\n- " in text
    assert "With these lines undone, latency is +0.4% [-1.9, +2.8] against the old version:" in text


def test_a_files_name_stays_text(in_a_subfolder):
    in_a_subfolder.setenv(**ON_GITHUB)
    report = proved([ChangedLines(HOSTILE, 2, 3)])
    rendered = MarkdownIt("commonmark").render(markdown.render(report))
    assert "<img" not in rendered and rendered.count("<a ") == 1 and '31m#L2-L3"><code>=1+1' in rendered
    (line,) = markdown.annotations(report)
    assert line.isprintable() and line.split("::")[1].count(",") == 3


@pytest.mark.parametrize("number", [1, 2, 3])
def test_reports_of_earlier_formats_have_findings(project, number):
    report = read(ROOT / f"tests/data/format-{number}/report.json")
    assert len(json.loads(code_quality.render(report))) == sum(map(figures.is_flagged, report.cases)) > 0


@pytest.mark.extended
def test_the_page_links_to_the_lines(in_a_subfolder, show):
    in_a_subfolder.setenv(**ON_GITHUB)
    page = show(html.render(proved([*TWO_CAUSES, ChangedLines(HOSTILE, 2, 3, cause=1)])))
    assert page.locator(".proved li").first.inner_text() == "app.py:1, app.py:41-46: 75% of the slowdown"
    assert page.locator(".proved a").nth(1).get_attribute("href").endswith("/c0ffee/service/app.py#L41-L46")
    assert "+0.4% [-1.9, +2.8]" in page.inner_text(".proved") and page.locator("img").count() == 0


def test_code_is_listed_before_models_and_data():
    paths = ("a.json", "a.onnx", "b.onnx", "c.onnx", "c.onnx.data", "z.py")
    assert describe_change(CodeChanged(paths)).startswith("code in z.py, a.json; model in a.onnx, ")


def test_a_slower_line_of_a_talkative_test_is_annotated_and_its_message_comes_last(project):
    talking = "\nimport logging\n\ndef talk():\n    for line in range(300):\n        logging.warning('chatter')\n"
    code.start(project, code=code.sleeping(more=talking))
    project.write(code.TEST, code.benchmark_of() + "    app.talk()\n")
    project.commit()
    project.write("app.py", code.sleeping(code.SLOW, more=talking))
    project.setenv(GITHUB_ACTIONS="true")
    ran = code.against_head(project, f"--ort-codequality={project.outside}/quality.json")

    before, summary = ran.text.split("= ortperf =")
    assert before.count("chatter") >= 300 and "regressed (details below)" in before
    assert "\n  Regressed: app.py:4 costs the time" in summary and "codequality" not in summary
    assert "\n::error file=app.py,line=4,endLine=4,title=" in summary
    (finding,) = json.loads((project.outside / "quality.json").read_text())
    assert finding["location"] == {"path": "app.py", "lines": {"begin": 4, "end": 4}}
