"""--ort-changed leaves out a test only if no edit reaches it.

One project has a test for each row below, and one pull request edits them all. A row is named for its folder. Its
module defines `cost()`, the milliseconds that a call takes. COST is 1 at the base and 1.01 in the pull request, so a
ratio of 1.01 shows that each side ran its own version.

test_differences.py and test_generated.py have the cases that need a project of their own.
"""

import textwrap
from typing import NamedTuple

from tests import code_projects as code

MEASURED = ("ok", 1.01)
LEFT_OUT = ("unchanged", None)
TEST = """
    import time
    from {name}.app import cost

    def test_it(benchmark):
        benchmark(lambda: time.sleep(cost() / 1000))
    """
TEST_WITH_A_FIXTURE = """
    import time

    def test_it(benchmark, ms):
        benchmark(lambda: time.sleep(ms / 1000))
    """


class Row(NamedTuple):
    expected: tuple
    """The verdict and the ratio."""
    module: str = ""
    other_files: dict[str, str] = {}
    test: str = TEST


ROWS = {
    "called_function": Row(MEASURED, "def inner(): return COST\ndef cost(): return inner()"),
    "method": Row(MEASURED, "class Price:\n    def ms(self): return COST\ndef cost(): return Price().ms()"),
    "constant": Row(MEASURED, "MS = COST\ndef cost(): return MS"),
    "default": Row(MEASURED, "def cost(ms=COST): return ms"),
    "decorator": Row(
        MEASURED,
        """
        def times(factor):
            return lambda function: lambda: factor * function()
        @times(COST)
        def cost(): return 1
        """,
    ),
    "function_called_on_import": Row(MEASURED, "def once(): return COST\nMS = once()\ndef cost(): return MS"),
    "function_on_a_thread": Row(
        MEASURED,
        """
        import concurrent.futures
        POOL = concurrent.futures.ThreadPoolExecutor(1)
        def in_the_pool(): return COST
        def cost(): return POOL.submit(in_the_pool).result()
        """,
    ),
    "function_of_every_80th_call": Row(
        ("ok", 1.0),  # the typical call is as it was
        """
        import itertools
        CALLS = itertools.count(1)
        def rarely(): return COST
        def cost(): return rarely() if next(CALLS) % 80 == 0 else 1
        """,
    ),
    "cache_filled": Row(MEASURED, "import functools\n@functools.cache\ndef cost(): return COST"),
    # In a process that they share, the edited function runs only for whichever of these two tests is first.
    "cache_reused": Row(MEASURED, "from cache_filled.app import cost"),
    "import_in_a_call": Row(
        MEASURED, "def cost():\n    from . import late\n    return late.MS", {"late.py": "MS = COST"}
    ),
    "data_file": Row(
        MEASURED, "MS = float(open('data_file/ms.txt').read())\ndef cost(): return MS", {"ms.txt": "COST"}
    ),
    "fixture_in_a_conftest": Row(
        MEASURED,
        other_files={"conftest.py": "import pytest\n@pytest.fixture\ndef ms(): return COST"},
        test=TEST_WITH_A_FIXTURE,
    ),
    "comment": Row(LEFT_OUT, "def cost(): return 1  # not COST"),
    "docstring": Row(LEFT_OUT, "def cost():\n    'Not COST.'\n    return 1"),
    "uncalled_function": Row(LEFT_OUT, "def uncalled(): return COST\ndef cost(): return 1"),
    "unimported_module": Row(LEFT_OUT, "def cost(): return 1", {"spare.py": "MS = COST"}),
    "unread_file": Row(LEFT_OUT, "def cost(): return 1", {"spare.txt": "COST"}),
}


def write_rows(project, cost):
    for name, row in ROWS.items():
        files = {"__init__.py": "", "app.py": row.module, "test_it.py": row.test.format(name=name), **row.other_files}
        for file, text in files.items():
            project.write(f"{name}/{file}", textwrap.dedent(text).replace("COST", cost))


def test_a_test_is_measured_exactly_if_an_edit_reaches_it(project):
    code.start(project, settings="code = true")
    write_rows(project, "1")
    project.commit()
    write_rows(project, "1.01")

    ran = project.pytest("--ort-changed", "--ort-base=HEAD", *ROWS)

    results = {case_id.partition("/")[0]: (case["verdict"], case["ratio"]) for case_id, case in ran.cases.items()}
    assert results == {name: row.expected for name, row in ROWS.items()}
