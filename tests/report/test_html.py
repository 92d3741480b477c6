"""The HTML pages, in Chromium."""

import itertools

import pytest
from msgspec.structs import replace

from pytest_ortperf.report import html
from tests.reports import HOSTILE, document

pytestmark = pytest.mark.extended


def tab_leaves_the_table(page):
    page.locator("th").first.focus()
    page.keyboard.press("Tab")
    return page.evaluate("document.activeElement !== document.querySelector('th')")


def test_only_enter_is_taken_from_the_keyboard(show):
    page = show(html.render(document(40)))
    assert tab_leaves_the_table(page)
    page.locator("tbody tr").first.focus()
    page.evaluate("addEventListener('keydown', (event) => { window.cancelled ||= event.defaultPrevented; })")
    for key in ("Control+c", "PageDown", "Tab", "Enter"):
        page.keyboard.press(key)
    assert page.evaluate("window.cancelled") is False
    assert page.inner_text("#detail h2").startswith(page.locator("tbody tr td:first-child").nth(1).inner_text())


def test_a_case_has_a_link_and_commands_and_a_filter_closes_the_others(show):
    report = document(12, HOSTILE)
    page = show(
        html.render(
            replace(
                report,
                cases=[replace(one, message="ok", command=f"pytest {at}") for at, one in enumerate(report.cases)],
            )
        )
    )
    page.locator("tbody tr").nth(5).click()
    title, address = page.inner_text("#detail h2"), page.url
    page.goto("about:blank")
    page.goto(address)
    assert page.inner_text("#detail h2") == title
    page.fill("#search", "2.onnx[cpu-t8]")
    assert page.inner_text(".copyable pre") == "pytest 11"
    page.get_by_role("button", name="Copy").click()
    page.get_by_text("Copied").wait_for()
    page.fill("#search", "no such case")
    assert page.inner_text("#detail") == "No case matches."


def test_charts_print_no_null_and_label_and_explain_their_figures(show):
    report = document(6)
    slow = replace(report.cases[0], distribution_ms={"old": [2, 20, 24, 90], "new": [3, 21, 24, 200]})
    page = show(html.render(replace(report, cases=[slow, *report.cases[1:]])))
    page.fill("#search", "[cpu")
    page.get_by_role("cell", name=slow.id).click()
    assert "null" not in page.locator("#heat-map").text_content()
    ticks = page.locator("#detail .js-plotly-plot").first.locator(".xtick").all_text_contents()
    assert {"20", "50"} <= set(ticks) and "median is 24.00 ms here" in page.inner_text("#detail")


def test_on_a_phone_a_tap_shows_its_case_and_a_swipe_scrolls(show):
    page = show(html.render(document(40)))
    page.set_viewport_size({"width": 390, "height": 700})
    page.reload()
    page.locator("tbody tr").nth(1).click()
    assert page.evaluate("document.getElementById('detail').getBoundingClientRect().top") < 100
    assert page.evaluate("[...document.querySelectorAll('.js-plotly-plot')].every((one) => !one.layout.dragmode)")


def test_the_address_names_the_case_that_is_shown(show):
    page = show(html.render(document(12)))
    page.locator("tbody tr").nth(5).press("Enter")
    assert page.evaluate("document.activeElement.id") == "detail"
    page.fill("#search", "model0.onnx[cpu-t1]")
    assert page.url.endswith("#case=model0.onnx%5Bcpu-t1%5D")
    page.goto(page.url.replace("model0", "gone"))
    page.reload()
    assert page.inner_text("#detail").startswith("This report has no case gone.onnx[cpu-t1]")


def test_a_click_in_the_matrix_shows_the_cases_title(show):
    page = show(html.render(document(40)))
    page.set_viewport_size({"width": 1000, "height": 500})
    page.locator("#heat-map .nsewdrag").click(position={"x": 30, "y": 10})
    page.wait_for_url("**#case=*")
    assert 0 <= page.locator("#detail h2").first.bounding_box()["y"] < 100


@pytest.mark.parametrize("width", [360, 800, 1160])
def test_no_figure_is_cut_off_at_any_width(show, width):
    report = document(8, "a/long/folder/model")
    page = show(html.render(replace(report, cases=[replace(one, ratio=5.709) for one in report.cases])))
    page.set_viewport_size({"width": width, "height": 700})
    page.reload()
    labels = page.locator(".heatmap-label text").filter(has_text="+470.9%").all()
    boxes = [label.bounding_box() for label in labels]
    assert len(boxes) == 8 and all(box["x"] + box["width"] < width - 20 for box in boxes)
    for left, right in itertools.pairwise(boxes):
        assert left["y"] != right["y"] or left["x"] + left["width"] < right["x"]
    assert page.evaluate("[...document.querySelectorAll('.scroll')].every((one) => one.scrollWidth <= one.clientWidth)")


def test_a_looser_limit_links_to_the_case_that_it_lets_through(project, repo, show):
    project.settings('tolerance = "500%"')
    project.model(2.0)
    project.gate("--ort-base=HEAD", f"--ort-html={project.outside / 'page.html'}")
    page = show((project.outside / "page.html").read_text())
    page.get_by_role("link", name="model.onnx[cpu-t1]").click()
    assert page.inner_text("#detail h2") == "model.onnx[cpu-t1]: ok, by a looser limit"


def test_the_history_does_not_take_a_change_that_was_not_compared_for_none(project, repo, show):
    project.baseline_path().unlink()
    project.model(5.7)
    project.gate()
    project.commit("a new start")
    project.ortperf("history", f"--html={project.outside / 'page.html'}")
    page = show((project.outside / "page.html").read_text())
    page.set_viewport_size({"width": 360, "height": 700})
    assert "not compared" in page.inner_text("tbody") and "0.0%" not in page.inner_text("tbody")
    assert "from 1.00 ms to 5.70 ms" in page.inner_text("#steps")
    assert page.evaluate("[...document.querySelectorAll('.rows')].every((one) => one.scrollWidth <= one.clientWidth)")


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
    assert page.locator("img, a:not([href^='#case='])").count() == 0 and page.title() != "1"
    assert name in page.locator("tbody td").first.text_content()


def test_the_history_and_the_tuners_pages(project, script, show):
    for cost in (1.0, 1.5):
        project.model(cost)
        project.gate("--ort-update")
        project.commit("<img src=x>")
    project.ortperf("history", "--html=history.html")
    page = show((project.root / "history.html").read_text())
    assert "+50.0%" in page.locator("#chart").text_content() and page.inner_text("#steps").startswith("+50.0% at ")
    assert tab_leaves_the_table(page)
    project.ortperf("tune", "model.onnx", "--threads=1", "-s", "1")
    page = show((project.root / "ortperf-result/report.html").read_text())
    text = page.inner_text("body")
    assert "def create_session" in page.inner_text("#detail") and "avg" not in text
    assert "95% range" in text and "best.py" in text and "[tool.ortperf" in text
    assert tab_leaves_the_table(page)


def test_the_tuners_page_draws_quality_against_latency(project, script, show):
    project.model(4.0)
    project.model(2.0, "<i>near.onnx", scale=0.999)
    project.model(1.0, "far.onnx", scale=0.5)
    project.ortperf("tune", "model.onnx", "<i>near.onnx", "far.onnx", "--threads=1", "-s", "1")
    page = show((project.root / "ortperf-result/report.html").read_text())
    points = page.evaluate("document.getElementById('chart').data.map((trace) => [trace.x[0], trace.y[0]])")
    assert points == [[1, 50], [2, pytest.approx(0.1, rel=0.01)], [4, 0]]
    assert "<i>near.onnx" in page.locator("#chart").text_content() and page.locator("i").count() == 0
