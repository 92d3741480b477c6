"""Projects whose own code is gated. Their calls sleep, and a slow one sleeps ten times as long.

`start` is the usual way to make one. Its sleeps only move a scripted clock, so ratios are exact and the
default tolerance applies. `start_on_the_real_clock` is for tests whose point is real time:
services, load, profiles and stalls.
"""

import hashlib
import re
import textwrap

from tests import graphs

TEST = "test_it.py"
QUICKLY = "--ort-max-time=0.01s"
"""Records with the fewest runs."""
SLOW = 10
HANG = "__import__('threading').Event().wait()"
"""An expression that never ends, even on the scripted clock."""
# Stored times are also read against the reference workloads, which are always on the real clock.
SCRIPTED_SETTINGS = """
stored_tolerance = "400%"
"""
# Far from both a harmless edit and a slow one, so that no verdict depends on this machine's noise.
SETTINGS = """
tolerance = "200%"
stored_tolerance = "400%"
"""


def sleeping(ms=1, more=""):
    work = f"import time\n\ndef work(times=1):\n    time.sleep({ms} * times / 1000)\n    return 42\n"
    return work + textwrap.dedent(more)


def model_of(ms):
    """A real model whose version is that number. Code can read it from a session, and sleep for that long."""
    model = graphs.layers(1)
    model.model_version = ms
    return model


def benchmark_of(module="app", call="work", markers="", name="test_work"):
    return (
        f"import pytest\nimport {module} as app\n\n@pytest.mark.ort_code\n{markers}\n"
        f"def {name}(benchmark):\n    assert benchmark(app.{call}) == 42\n"
    )


def start(project, source="app.py", module="app", settings="", code=None):
    """One module and one gated test, not yet committed. A call takes exactly as long as it asks to sleep."""
    start_on_the_real_clock(project, source, module, code=code)
    project.settings(SCRIPTED_SETTINGS + settings)
    project.script_the_clock()
    return project


def start_on_the_real_clock(project, source="app.py", module="app", settings="", code=None):
    """The same on the real clock, with a tolerance that only a far slower call is over."""
    project.setenv(ORTPERF_LOCKS=project.outside / "locks")  # calls that sleep needn't wait for other tests' cores
    project.settings(SETTINGS + settings)
    project.write(".gitignore", "__pycache__/\n")
    project.write(source, code or sleeping())
    project.write(TEST, benchmark_of(module))
    return project


def record(project, *arguments, **how):
    project.commit("code")
    ran = project.pytest(QUICKLY, *arguments, **how)
    assert ran.code == 0, ran.text
    project.commit("baseline")
    return ran


def against_head(project, *arguments, **how):
    return project.pytest("--ort-against=git:HEAD", *arguments, **how)


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()


def line_of_the_profile(ran):
    """The message's first line, without the proved lines that open it."""
    return re.sub(
        r"(?<=^Regressed: ).*? costs? the (time|memory): .*?\. There, ", "", ran.case["message"].splitlines()[0]
    )


def notes_of(ran):
    return "\n".join(ran.case["notes"])


# Values of `Ran.outcome`.
REGRESSED = (1, "regressed", "replay")
REPLAYED = (0, "ok", "replay")
UNCHANGED = (0, "ok", "stored")
INCOMPARABLE = (1, "incomparable", "none")
LEFT_OUT = (0, "unchanged", "none")
# Values of `Ran.outcome_and_ratio`.
TENFOLD = (*REGRESSED, 10.0)
SAME_SPEED = (*REPLAYED, 1.0)
