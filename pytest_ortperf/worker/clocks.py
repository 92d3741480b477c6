"""The real clocks, which go on when a test freezes or replaces those of the `time` module.

freezegun also replaces each global of each module that is one of those functions. It doesn't look inside a partial.
"""

import functools
import time

now_ns = functools.partial(time.perf_counter_ns)
now_s = functools.partial(time.perf_counter)
process_ns = functools.partial(time.process_time_ns)
thread_ns = functools.partial(time.thread_time_ns)
sleep = functools.partial(time.sleep)
