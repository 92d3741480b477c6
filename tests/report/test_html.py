"""The HTML pages, in Chromium."""

import pytest

from pytest_ortperf.report import html
from tests.reports import HOSTILE, document

pytestmark = pytest.mark.extended


def test_a_thousand_cases_sort_and_filter(show):
    page = show(html.render(document(1000)))
    first = page.locator("tbody tr td").first
    assert page.locator("tbody tr").count() == 1000 and first.inner_text() == "model249.onnx[cpu-t8]"
    page.get_by_role("columnheader", name="change").click()
    assert first.inner_text() == "model0.onnx[cpu-t1]"
    page.select_option("#verdict", "regressed")
    assert page.inner_text("#count") == "100 of 1000"
    page.fill("#search", "model2.onnx")
    first.click()
    assert page.inner_text("#detail h2") == "model2.onnx[cpu-t2]: regressed"
    assert page.locator("#detail .js-plotly-plot").count() == 3
    assert len(page.evaluate("document.getElementById('heat-map').data[0].z")) == 1


def test_light_and_dark(show):
    page = show(html.render(document(4)))
    colours = (
        "[getComputedStyle(document.body).backgroundColor, document.getElementById('heat-map').layout.paper_bgcolor]"
    )
    dark = page.evaluate(colours)
    page.click("#theme")
    assert dark == ["rgb(18, 22, 28)", "#1a2028"] and page.evaluate(colours) == ["rgb(246, 247, 249)", "#ffffff"]


def test_a_phone_shows_a_whole_case_in_words(show):
    page = show(html.render(document(4, "a/long/folder/" * 4)))
    page.set_viewport_size({"width": 390, "height": 800})
    page.reload()
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.evaluate("document.querySelector('.cases').scrollWidth") <= 390
    assert " ms -> " in page.inner_text(".cases tbody") and "Load time" in page.inner_text(".figures")
    assert "_bytes" not in page.inner_text("body") and "_ms" not in page.inner_text("body")


def test_names_stay_text(show):
    name = HOSTILE + '<a href="https://example.invalid">x</a>'
    page = show(html.render(document(4, name)))
    assert page.locator("img, a").count() == 0 and page.title() != "1"
    assert name in page.locator("tbody td").first.text_content()


def test_the_history_and_the_tuners_pages(project, script, show):
    for cost in (1.0, 1.5):
        project.model(cost)
        project.gate("--ort-update")
        project.commit("<img src=x>")
    project.ortperf("history", "--html=history.html")
    assert "+50.0%" in show((project.root / "history.html").read_text()).locator("#chart").text_content()
    project.ortperf("tune", "model.onnx", "--threads=1", "-s", "1")
    assert "def create_session" in show((project.root / "ortperf-result/report.html").read_text()).inner_text("#detail")
