"""A team's own figures, from `benchmark.extra_info`."""

import json

import pytest

from pytest_ortperf.domain.checks import Against, Check, State
from pytest_ortperf.domain.evidence import Replay
from pytest_ortperf.domain.metrics import Metric, TrackedChange, TrackLimit, show_figures
from pytest_ortperf.domain.verdicts import Method, Plan
from pytest_ortperf.judge.replay import _replayed_tracked
from tests import code_projects as code

TEST = """
    import app
    @pytest.mark.ort_code
    @pytest.mark.ort_gate(track={})
    def test_it(benchmark):
        benchmark(app.work)
        benchmark.extra_info.update(recall=np.float32(app.RECALL), queries=0, label="x")
"""


def state(limit, *pairs):
    check = Check(Metric.TRACKED, Against.OLD_SIDE, limit.share, name="x", track=limit)
    replay = Replay(tracked={"x": [TrackedChange(*pair) for pair in pairs]})
    return _replayed_tracked(check, Plan(method=Method.REPLAY, checks=(check,)), replay).state


@pytest.mark.parametrize(
    ("limit", "old", "new", "expected"),
    [
        (TrackLimit(0.01, True), 0.95, 0.9405, State.PASSED),
        (TrackLimit(0.01, True), 0.95, 0.94, State.FAILED),
        (TrackLimit(0.01, True), 0.95, 2, State.PASSED),
        (TrackLimit(0, False), 3, 4, State.FAILED),
        (TrackLimit(0, False), 0, 0, State.PASSED),
        (TrackLimit(5, False), 0, 1, State.FAILED),
        (TrackLimit(0.1, True), -10, -12, State.FAILED),
    ],
)
def test_a_steady_figure_is_held_against_its_limit_exactly(limit, old, new, expected):
    assert state(limit, (old, new), (old, new)) is expected


def test_a_figure_that_varies_fails_only_when_that_is_sure():
    assert state(TrackLimit(0, False), (10, 13), (12, 14)) is State.UNDECIDED
    assert state(TrackLimit(0, False), *[(10, 30), (12, 31), (11, 29)] * 2) is State.FAILED


def test_figures_share_their_decimals():
    assert [show_figures(0.95, 0.9), show_figures(3, 1200), show_figures(0.95001, 0.95)] == [
        ["0.95", "0.90"],
        ["3", "1,200"],
        ["0.95001", "0.95000"],
    ]


@pytest.mark.parametrize(("track", "words"), [({"recall": "1%"}, "needs a sign"), (["recall"], "takes a table")])
def test_a_wrong_limit_is_refused(project, track, words):
    code.start(project).tests(TEST.format(track))
    assert project.pytest().refused(words)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "words"), [("recal", "didn't set it. Did you mean 'recall'?"), ("label", "Set a finite")]
)
def test_a_name_that_the_test_does_not_set_to_a_number_is_an_error(project, name, words):
    code.start(project, code=code.sleeping(more="RECALL = 1")).tests(TEST.format({name: "-1%"}))
    ran = project.pytest()
    assert ran.outcome == (1, "error", "none") and words in ran.case["message"]


@pytest.mark.extended
def test_a_trade_of_recall_for_speed_fails_is_accepted_and_has_a_history(project):
    code.start(project, code=code.sleeping(20, "RECALL = 0.95")).tests(TEST.format({"recall": "-1%", "queries": "+0%"}))
    code.record(project)
    project.git("switch", "-c", "quantise")
    project.write("app.py", code.sleeping(5, "RECALL = 0.9"))
    project.commit()
    ran = project.pytest("--ort-base=main")
    line = ran.case["message"].splitlines()[0]
    assert ran.outcome == code.REGRESSED and " times faster, recall 0.95 -> 0.90, -5.3% (limit -1%)." in line
    assert {check["metric"]: check["answer"] for check in ran.case["checks"]}["queries"] == "passed"
    assert project.ortperf("report", project.outside / "report.json").code == 0
    project.pytest("--ort-base=main", "--ort-update")
    assert "recall: 0.95 -> 0.90" in project.ortperf("baselines", "diff").text
    project.commit()
    assert project.pytest("--ort-base=main").case["accepted"]
    project.write("app.py", code.sleeping(5, "RECALL = 0.8"))
    assert project.pytest("--ort-base=main").code == 1
    assert "recall 0.9" in project.ortperf("history", "--json=history.json").text
    (series,) = json.loads((project.root / "history.json").read_text())["cases"]
    assert [point["tracked"]["recall"] for point in series["points"]] == [0.95, 0.9]
