"""Which of two threads is blamed, from samples with scripted times."""

import pytest

from pytest_ortperf.targets.code.why.functions import Profiles
from pytest_ortperf.targets.code.why.profiles import Frame, SampledCalls, StackSample

MS = 1_000_000
CALL_MS = 100
WORKING = (Frame("tidy", "app.py", 7, 8, "app.py"),)
WAITING = (Frame("work", "app.py", 9, 12, "app.py"), Frame("Condition.wait", "threading.py", 1, 1, None))


def call(waited_ms, worked_ms, cpu_ms, sampling_ms):
    """One call, in which `work` waits for a pool that runs `tidy`."""
    end_ns = CALL_MS * MS
    waiting = StackSample(WAITING, 1, 1, end_ns, waited_ms * MS, 0, False, True)
    working = StackSample(WORKING, 1, 2, end_ns, worked_ms * MS, cpu_ms * MS, False, False, sampling_ms * MS)
    return SampledCalls([waiting, working], [(0, end_ns)])


@pytest.mark.parametrize(
    ("waited_ms", "worked_ms", "cpu_ms", "sampling_ms", "blamed"),
    [
        pytest.param(98, 95, 95, 3, "tidy", id="an idle machine"),
        pytest.param(98, 60, 30, 30, "tidy", id="the pool waits for a core"),
        pytest.param(45, 40, 30, 55, "tidy", id="sampling takes most of the call"),
        pytest.param(98, 2, 2, 0, "work", id="only the wait is longer"),
        pytest.param(98, 22, 22, 5, "work", id="the pool has gained a fifth"),
    ],
)
def test_a_wait_is_blamed_only_if_no_other_thread_gained_the_time(waited_ms, worked_ms, cpu_ms, sampling_ms, blamed):
    profiles = Profiles(
        call(1, 1, 1, 0), call(waited_ms, worked_ms, cpu_ms, sampling_ms), lambda frame: bool(frame.path), 1
    )
    assert profiles.slower_function(gained_ms=CALL_MS).reason.function.name == blamed
