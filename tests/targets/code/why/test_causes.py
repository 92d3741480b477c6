"""From traces and profiles to a cause, without a clock. tests/targets/code/why/test_planted.py plants real ones."""

from types import SimpleNamespace

import pytest

from pytest_ortperf.domain import causes
from pytest_ortperf.domain.causes import Stage, TracedRuns
from pytest_ortperf.report.causes import describe_cause
from pytest_ortperf.targets.code.usage import Logged, SeenSession
from pytest_ortperf.targets.code.why import functions
from pytest_ortperf.targets.code.why.functions import Profiles
from pytest_ortperf.targets.code.why.models import split
from pytest_ortperf.targets.code.why.profiles import Frame, SampledCalls, StackSample
from pytest_ortperf.worker.watch.events import SessionBuilt, SessionRan

MS = 1_000_000


def profile(**own_ms):
    """`a_b=1` is a millisecond in b, called by a. A name in capitals is a library's."""
    return {tuple(map(frame, key.split("_"))): ms for key, ms in own_ms.items()}


def frame(name):
    return Frame(name, "lib.py", 1, 1, None) if name.isupper() else Frame(name, "app.py", 1, 1, "app.py")


def is_own(frame):
    return bool(frame.path)


@pytest.mark.parametrize(
    ("old", "new", "named", "inner"),
    [
        (profile(top_a=1, top_b=5), profile(top_a=3, top_b=5), "a", None),
        (profile(top_a_SORT=1, top_b=5), profile(top_a_SORT=3, top_b=5), "a", "SORT"),
        (profile(top_a_c=1, top_b_c=1, top_d_c=1), profile(top_a_c=2, top_b_c=2, top_d_c=2), "c", None),
        (profile(top_a=9, top_b=1), profile(top_renamed=9, top_b=3), "b", None),
        (profile(top_a=1, top_b=1), profile(top_renamed=5, top_b=1), "renamed", None),
        (profile(top_a=1, top_b=1, top_c=1), profile(top_a=2, top_b=2, top_c=2), "top", None),
    ],
    ids=["one", "in a library", "several callers", "a harmless rename", "a slow rename", "spread"],
)
def test_the_function_that_gained_the_time_is_named(old, new, named, inner):
    found = functions.culprit(old, new, is_own)
    assert (found.function.name, found.inner and found.inner.name) == (named, inner)


def test_no_function_is_named_where_none_gained():
    assert functions.culprit(profile(top_a=2), profile(top_a=1), is_own) is None
    assert functions.culprit(profile(a=1, b=1, c=1), profile(a=2, b=2, c=2), is_own) is None


def test_a_wait_is_the_cause_only_when_nothing_was_working():
    def calls(*samples):
        """Each is its stack, its thread, and its milliseconds in all and on a core."""
        made = [
            StackSample(
                tuple(map(frame, stack.split("_"))), 1, thread, wall * MS, wall * MS, cpu * MS, False, not thread
            )
            for stack, thread, wall, cpu in samples
        ]
        return SampledCalls(made, [(0, 20 * MS)])

    def blamed(*new):
        old = calls(("top_ACQUIRE", 0, 1, 0), ("stage", 1, 1, 1))
        return Profiles(old, calls(*new), is_own, 1).slower_function(9).reason.function.name

    assert blamed(("top_ACQUIRE", 0, 10, 0), ("stage", 1, 10, 10)) == "stage"
    assert blamed(("top_ACQUIRE", 0, 10, 0), ("stage", 1, 1, 1)) == "top"


def test_the_tree_holds_both_sides():
    rows = functions.tree(profile(top_a=1, top_gone=2), profile(top_a=4, top=1))
    assert [(row.depth, row.name, row.old_ms, row.new_ms) for row in rows] == [
        (0, "one call", 3, 5),
        (1, "top", 3, 5),
        (2, "a", 1, 4),
        (2, "gone", 2, 0),
    ]


def test_a_call_is_split_with_overlapping_runs_and_without_its_setup():
    def session(name, *spans_ms):
        built = SessionBuilt(name, name, 0, [], "CPUExecutionProvider", 0, {}, 0, MS, [], [], "")
        runs = [SessionRan(name, {"x": "float32[1]"}, start * MS, took * MS, 0) for start, took in spans_ms]
        return SeenSession(built, Stage.SETUP, {Stage.CALL: runs})

    seen = Logged(sessions=[session("a", (90, 5), (101, 6)), session("b", (101, 6)), session("unused")])
    found = split(SimpleNamespace(turns=[[(100 * MS, 110 * MS)]], seen=seen), str)
    assert {name: (use.running, use.run_count) for name, use in found.models.items()} == {"a": ([3], 1), "b": ([3], 1)}
    assert (found.python, found.calls) == ([4], [10])


def runs(*shapes, count=1):
    return [TracedRuns({"ids": shape, "scale": "float32[]"}, count, 1.0) for shape in shapes]


@pytest.mark.parametrize(
    ("reason", "words"),
    [
        (
            causes.FedOtherwise("m", runs("int64[1x7]"), runs("int64[1x128]")),
            "is fed 1x128 as ids, and used to get 1x7",
        ),
        (
            causes.FedOtherwise("m", runs("int32[7]"), runs("int64[7]")),
            "is fed int64[7] as ids, and used to get int32[7]",
        ),
        (
            causes.FedOtherwise("m", runs("int8[2]", count=9), runs(*(f"int8[{size}]" for size in range(1, 10)))),
            "is fed a mix of 9 shapes from 1 to 9",
        ),
        (
            causes.RunsMoreOften("m", runs("int8[48]"), runs("int8[1]", count=48)),
            "runs more often (1 run -> 48), fed 1",
        ),
        (causes.SettingsChanged("m", [("threads", None, "1")]), "threads default -> 1"),
    ],
)
def test_a_finding_in_words(reason, words):
    text = describe_cause(causes.Findings([causes.Finding(reason, 0.9)], adds_up=True))
    assert words in text and text.endswith("(90% of the slowdown)")
