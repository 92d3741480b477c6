"""The default limit on how long a call holds the event loop. test_services.py has real handlers."""

import pytest

from tests import code_projects as code

WORK = """
import asyncio, time

async def work():
    for _ in range({steps}):
        time.sleep({ms} / 1000)
        await asyncio.sleep(0.002)  # in real time, by which the loop's timers go
    return 42
"""


@pytest.mark.parametrize(
    ("before", "after", "failed"),
    [((10, 10), (1, 90), ["blocking"]), ((10, 10), (7, 14), []), ((4, 1.1), (1, 4), [])],
    ids=["nine times", "not doubled", "still short"],
)
def test_it_fails_only_if_it_doubles_and_is_over_a_few_milliseconds(project, before, after, failed):
    code.start(project, code=WORK.format(steps=before[0], ms=before[1]), settings='tolerance = "50%"')
    project.tests("import asyncio, app\ndef test_work(benchmark):\n    asyncio.run(benchmark(app.work))")
    project.commit()
    project.write("app.py", WORK.format(steps=after[0], ms=after[1]))
    checks = code.against_head(project, "--ort-code").case["checks"]
    assert "blocking" in [check["metric"] for check in checks]
    assert [check["metric"] for check in checks if check["answer"] == "failed"] == failed
