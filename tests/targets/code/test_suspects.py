"""Which hunks a profile points at."""

import pytest

from pytest_ortperf.domain.causes import OwnStacks
from pytest_ortperf.targets.code.suspects import near_the_gain
from pytest_ortperf.versions.hunks import Source, hunks_between

OLD = """SIZE = 1

def inner():
    fill(SIZE)
    pass
    tidy(1)

def outer():
    inner()
    pass
    other(1)
"""
NEW = OLD.replace("SIZE = 1", "SIZE = 2").replace("tidy(1)", "tidy(2)").replace("    inner()", "    (inner())")
CONSTANT, TIDY, CALLER = range(3)
FILLING = (("app.py", 9), ("app.py", 4))
TIDYING = (("app.py", 9), ("app.py", 6))
ELSEWHERE = (("app.py", 11),)


@pytest.mark.parametrize(
    ("now", "expected"),
    [
        pytest.param({FILLING: 9, TIDYING: 5}, [CONSTANT, TIDY, CALLER], id="a line that reads a constant"),
        pytest.param({FILLING: 1, TIDYING: 9}, [TIDY, CONSTANT, CALLER], id="an edited line"),
        pytest.param({FILLING: 1, TIDYING: 5, ELSEWHERE: 9}, [CALLER], id="lines that are slow on both sides"),
        pytest.param({FILLING: 1, TIDYING: 4}, [], id="no gain"),
    ],
)
def test_the_hunk_nearest_to_the_gained_time_is_first(tmp_path, now, expected):
    (tmp_path / "old").write_text(OLD)
    (tmp_path / "new").write_text(NEW)
    old, new = (Source("app.py", tmp_path / side) for side in ("old", "new"))
    stacks = OwnStacks({FILLING: 1, TIDYING: 5}, now)
    assert near_the_gain(hunks_between(old, new), stacks, lambda path: old, lambda path: new) == expected
