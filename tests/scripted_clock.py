"""Scripted time for tests of code: in a side, a call takes exactly as long as it asks to sleep, and returns at once.

The sides are real pytest processes that run the real old or new code. So the time comes from the code that was
loaded, and a side with the wrong version gives the wrong ratio.

`Project.script_the_clock` puts this file on PYTHONPATH as `sitecustomize`, which Python runs before anything else. It
replaces `time.sleep` and `time.perf_counter_ns`. If the project's code has slept between two readings of the clock,
just that much time has passed. If it hasn't, the real time has.

Only a side's own process is scripted. Its children really sleep. Code that must hang has to wait in another way.
"""

import sys
import time

_SIDE_MODULE = "pytest_ortperf.plugin.side"
# These sleep while they wait for something real.
_REAL_SLEEPERS = {*sys.stdlib_module_names, "pytest_ortperf", "filelock"}


class Clock:
    def __init__(self):
        self._real_ns = time.perf_counter_ns
        self._real_sleep = time.sleep
        self._last_reading_ns = self._real_ns()
        self._ahead_ns = 0
        """Of the real clock."""
        self._slept_ns = 0
        """Since the last reading."""

    def sleep(self, seconds):
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller.partition(".")[0] in _REAL_SLEEPERS:
            self._real_sleep(seconds)
        else:
            self._slept_ns += round(seconds * 1e9)
            _ignore_waits_for_a_core()

    def now_ns(self):
        real_ns = self._real_ns()
        if self._slept_ns:
            self._ahead_ns = self._last_reading_ns + self._slept_ns - real_ns
            self._slept_ns = 0
        self._last_reading_ns = real_ns + self._ahead_ns
        return self._last_reading_ns


def _ignore_waits_for_a_core():
    """The gate takes them off a call's time, and a scripted time has none in it."""
    waits = sys.modules["pytest_ortperf.worker.host"].CallWaits
    assert hasattr(waits, "after")
    waits.after = lambda self, call_ns: None


if _SIDE_MODULE in sys.orig_argv:
    _clock = Clock()
    time.sleep = _clock.sleep
    time.perf_counter_ns = _clock.now_ns
