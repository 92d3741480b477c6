"""Proving a cause: the search on made-up timings, and then whole runs on the scripted clock."""

import math
import random

import pytest

from pytest_ortperf.domain.statistics import Score
from pytest_ortperf.gate.proof_search import NotProved, ProofSearch, Slowdown
from tests import code_projects as code
from tests import graphs

LIMIT = math.log(1.05)


def search(costs, count=16, suspects=(), needs=None, together=(), elsewhere=0.0, in_a_checkout=True, noise=None):
    """`costs` are what edits add to a call of 1. Those of `together` break the test unless all or none are undone."""
    pairs = []

    def measure(undone):
        pairs.append(undone)
        if 0 < len(undone.intersection(together)) < len(together):
            return None
        left = sum(cost for edit, cost in costs.items() if edit not in undone) if in_a_checkout else 0
        return Score(math.log(1 + left + elsewhere) + (noise() if noise else 0), 0.02)

    needs_of = {edit: (needs or {}).get(edit, ()) for edit in range(count)}
    slowdown = Slowdown(math.log(1 + sum(costs.values()) + elsewhere), LIMIT)
    causes, _ = ProofSearch(needs_of, measure, slowdown).run(suspects, is_complete=not elsewhere)
    return [(sorted(edits), share and round(share, 2)) for edits, share in causes], len(pairs)


@pytest.mark.parametrize("culprit", range(16))
def test_one_cause_among_sixteen_takes_few_pairs(culprit):
    causes, pairs = search({culprit: 1.0})
    assert causes == [([culprit], None)] and pairs <= 6
    assert search({culprit: 1.0}, suspects=[(culprit + 5) % 16])[1] <= 7
    assert search({culprit: 1.0}, suspects=[culprit]) == (causes, 3)


@pytest.mark.parametrize(
    ("how", "expected"),
    [
        ({"costs": {9: 1.0}, "suspects": [2, 3]}, [([9], None)]),
        ({"costs": {3: 1.0, 11: 3.0}}, [([11], 0.75), ([3], 0.25)]),
        ({"costs": {0: 1.0, 1: 2.0, 15: 5.0}}, [([15], 0.62), ([1], 0.25), ([0], 0.12)]),
        ({"costs": {5: 1.0}, "needs": {5: [12], 12: [5]}}, [([5, 12], None)]),
        # An import that the cause shares with a harmless edit is no cause, though undoing it undoes both.
        ({"costs": {5: 1.0}, "needs": {0: [5, 9]}, "suspects": [0]}, [([5], None)]),
        ({"costs": {5: 1.0}, "together": (5, 6)}, [([5, 6], None)]),
        ({"costs": {12: 1.0}, "together": (7, 8)}, [([12], None)]),
        # Edit 3 does the work that edit 9 has taken away.
        ({"costs": {3: 0.8, 9: -0.8, 12: 0.3}, "suspects": [3]}, [([12], None)]),
        ({"costs": {3: 2.0, 9: -0.5}, "suspects": [3]}, [([3], None)]),
    ],
)
def test_what_is_proved(how, expected):
    assert search(**how)[0] == expected


@pytest.mark.parametrize(
    ("how", "why"),
    [
        ({"costs": dict.fromkeys(range(16), 0.1)}, "no small set"),
        ({"costs": {7: 1.0}, "together": (2, 14)}, "fails its test"),
        ({"costs": {}, "elsewhere": 1.0}, "undoing every changed line"),
        ({"costs": {4: 1.0}, "in_a_checkout": False}, "a fresh copy"),
    ],
)
def test_what_is_not_proved(how, why):
    with pytest.raises(NotProved, match=why):
        search(**how)


def test_noise_and_unlucky_processes_prove_no_wrong_edit():
    generator = random.Random(0)

    def noise():
        return generator.gauss(0, 0.02) + (generator.choice((-0.3, 0.3)) if generator.random() < 0.02 else 0)

    right = 0
    for _ in range(300):
        culprit = generator.randrange(16)
        try:
            causes, _ = search({culprit: generator.choice((0.1, 0.3, 3))}, noise=noise)
        except NotProved:
            continue
        assert causes == [([culprit], None)]
        right += 1
    assert right >= 270


APP = """import time

PAUSE_MS = 1
NAME = "a"


def label():
    return NAME.upper()


def unused():
    return 1


def work():
    label()
    time.sleep(PAUSE_MS / 1000)
    return 42
"""


def proof_after(project, *edits):
    code.start(project, code=APP)
    project.commit()
    text = APP
    for old, new in edits:
        text = text.replace(old, new)
    project.write("app.py", text)
    ran = code.against_head(project, "--ort-changed")
    assert ran.outcome == code.REGRESSED and (project.root / "app.py").read_text() == text
    return ran.case["explanation"]["proof"], ran.case["message"]


def places(proof):
    return [(place["file"], place["first"], place["last"], place["share"]) for place in proof["places"]]


def test_a_changed_constant_is_named_among_harmless_edits(project):
    proof, message = proof_after(project, ("MS = 1", "MS = 3"), ('"a"', '"b"'), ("upper", "lower"))
    assert places(proof) == [("app.py", 3, 3, None)] and proof["ratio"] == 1
    assert message.startswith("Regressed: app.py:3 costs the time: without it, +0.0% [")
    assert "PAUSE_MS = " not in message


def test_the_only_edit_that_the_test_meets_needs_no_run(project):
    proof, message = proof_after(project, ("/ 1000", "/ 500"), ('"a"', '"a"\n# a comment'))
    assert places(proof) == [("app.py", 18, 18, None)] and not proof["is_measured"]
    assert message.startswith("Regressed: app.py:18 costs the time: nothing else that the test uses has changed")


@pytest.mark.extended
def test_two_causes_get_their_shares_and_a_rename_is_undone_as_one(project):
    slow_label = ("return NAME.upper()", "time.sleep(0.003)\n    return NAME.upper()")
    proof, message = proof_after(project, ("PAUSE_MS = 1", "PAUSE_MS = 2"), ("PAUSE_MS", "WAIT_MS"), slow_label)
    assert places(proof) == [("app.py", 8, 8, 0.75), ("app.py", 3, 3, 0.25), ("app.py", 18, 18, 0.25)]
    assert message.startswith("Regressed: app.py:8 (75%) and app.py:3, app.py:18 (25%) cost the time: without them")


@pytest.mark.extended
def test_a_file_of_settings_is_undone_line_by_line(project):
    reading = (
        "import json, time\nS = json.load(open('app.json'))\n\ndef work():\n    time.sleep(S['s'])\n    return 42\n"
    )
    code.start(project, code=reading)
    project.write("app.json", '{\n "a": 1,\n "s": 0.001,\n "z": 1\n}')
    project.commit()
    project.write("app.json", '{\n "a": 2,\n "s": 0.002,\n "z": 2\n}')
    assert places(code.against_head(project).case["explanation"]["proof"]) == [("app.json", 3, 3, None)]


@pytest.mark.extended
def test_a_link_that_leads_elsewhere_is_named_and_not_the_harmless_edit_beside_it(project):
    code.start(project, code=APP.replace("PAUSE_MS = 1", "PAUSE_MS = int(open('pause').read())"))
    project.write("short", "1")
    project.write("long", "3")
    (project.root / "pause").symlink_to("short")
    project.commit()
    (project.root / "pause").unlink()
    (project.root / "pause").symlink_to("long")
    project.write("app.py", (project.root / "app.py").read_text().replace('"a"', '"b"'))
    assert places(code.against_head(project).case["explanation"]["proof"]) == [("pause", 1, 1, None)]


REPORTS_A_FIGURE = """
    import app
    @pytest.mark.ort_code
    @pytest.mark.ort_gate(track={{"figure": {!r}}})
    def test_it(benchmark):
        benchmark(app.work)
        benchmark.extra_info["figure"] = app.FIGURE
"""


@pytest.mark.extended
@pytest.mark.parametrize(("limit", "old", "new"), [("-1%", 0.95, 0.9), ("+0%", 0, 5), ("-10%", 3, -1)])
def test_a_tracked_figure_gets_its_lines(project, limit, old, new):
    code.start(project, code=f"{APP}\n\nFIGURE = {old}\n").tests(REPORTS_A_FIGURE.format(limit))
    project.commit()
    project.write("app.py", f"{APP}\n\nFIGURE = {new}\n".replace('"a"', '"b"').replace("upper", "lower"))
    case = code.against_head(project).case
    proof = case["explanation"]["proof"]
    assert places(proof) == [("app.py", 21, 21, None)] and (proof["tracked"], proof["ratio"]) == ("figure", 1)
    assert case["message"].startswith("Regressed: app.py:21 is the cause: without it, figure is +0.0%; figure ")


@pytest.mark.extended
def test_a_size_gets_the_line_that_loads_the_larger_model(project):
    loading = f"{APP}\n\nimport onnxruntime\nSESSION = onnxruntime.InferenceSession('small.onnx')\n"
    code.start(project, code=loading)
    project.write("small.onnx", graphs.layers(1))
    project.write("large.onnx", graphs.layers(4))
    project.commit()
    project.write("app.py", loading.replace("small", "large").replace('"a"', '"b"'))
    message = code.against_head(project, "--ort-tolerance=size=10%").case["message"]
    assert message.startswith("Regressed: app.py:22 is the cause: without it, size is +0.0%; size ")


@pytest.mark.extended
def test_drift_goes_on_from_each_commit_to_its_lines(project):
    """Five causes are no small set, so the whole diff has no proof."""
    text = "import time\n\nNAME = 0\n\n" + "".join(f"{name} = 1\n\n" for name in "ABCDE")
    text += "def work():\n    time.sleep((A + B + C + D + E) / 1000)\n    return 42\n"
    code.start(project, code=text)
    project.commit()
    project.pytest()
    project.commit()
    for number, name in enumerate("ABCDE"):
        text = text.replace(f"{name} = 1", f"{name} = 6").replace(f"NAME = {number}", f"NAME = {number + 1}")
        project.write("app.py", text)
        project.commit()
    project.write("app.py", "a commit that doesn't run")
    project.commit()
    project.write("app.py", text)
    project.commit()
    case = project.pytest("--ort-drift=10%").case
    assert case["explanation"]["proof"] is None and len(case["commits"]) == 5
    assert [places(commit["proof"]) for commit in case["commits"][:2]] == [[("app.py", n, n, None)] for n in (5, 7)]
    assert "of the slowdown). In that version, app.py:5 costs the time: without it, +0.0%" in case["message"]


@pytest.mark.extended
def test_a_changed_mode_is_named_and_not_the_harmless_edit_beside_it(project):
    asking = "import os\nPAUSE_MS = 1 if os.access('tool', os.X_OK) and open('tool').read() else 3"
    code.start(project, code=APP.replace("PAUSE_MS = 1", asking))
    project.write("tool", "true")
    (project.root / "tool").chmod(0o755)
    project.commit()
    (project.root / "tool").chmod(0o644)
    project.write("app.py", (project.root / "app.py").read_text().replace('"a"', '"b"'))
    assert places(code.against_head(project).case["explanation"]["proof"]) == [("tool", 1, 1, None)]


@pytest.mark.extended
def test_an_edited_function_that_runs_only_later_is_a_part_too(project):
    later = APP.replace("    label()\n", "    label()\n    if next(CALLS) > 3:\n        unused()\n")
    later += "\n\nCALLS = iter(range(10**9))\n"
    code.start(project, code=later)
    project.commit()
    project.write("app.py", later.replace("upper", "lower").replace("return 1", "time.sleep(0.003)"))
    ran = code.against_head(project, "--ort-changed")
    assert places(ran.case["explanation"]["proof"]) == [("app.py", 12, 12, None)]


@pytest.mark.extended
def test_a_module_that_was_removed_is_there_for_the_lines_that_used_it(project):
    using = APP.replace("PAUSE_MS = 1", "from pauses import PAUSE_MS")
    code.start(project, code=using).write("pauses.py", "PAUSE_MS = 1\n")
    project.commit()
    (project.root / "pauses.py").unlink()
    project.write("app.py", APP.replace("MS = 1", "MS = 3").replace("upper", "lower"))
    assert places(code.against_head(project).case["explanation"]["proof"]) == [("app.py", 3, 3, None)]


@pytest.mark.extended
def test_other_outputs_get_their_lines(project):
    code.start(project, code=APP.replace("return 42", "return [SCALE]") + "\n\nSCALE = 1.0\n")
    project.write(code.TEST, code.benchmark_of().replace(" == 42", ""))
    project.commit()
    text = (project.root / "app.py").read_text()
    project.write("app.py", text.replace("SCALE = 1.0", "SCALE = 1.5").replace("upper", "lower"))
    message = code.against_head(project, "--ort-tolerance=outputs=1%").case["message"]
    assert "app.py:21 is the cause: without it, outputs differ by 0%." in message
