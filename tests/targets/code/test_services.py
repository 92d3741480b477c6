"""Async code, streams and load, through the whole gate."""

import re
import shutil
from pathlib import Path

import pytest

from tests import code_projects as code
from tests import graphs
from tests.code_projects import REGRESSED, REPLAYED, against_head

pytestmark = pytest.mark.extended
ASYNC = "import asyncio, time\nMS = {}\n\nasync def work():\n    await asyncio.sleep(MS / 1000)\n    return 42\n"


@pytest.fixture(autouse=True)
def _async_plugins(project):
    project.load_plugins("asyncio", "anyio")


def first_line(ran):
    return code.line_of_the_profile(ran)


def changed(project, before, after, test, *arguments, settings=""):
    code.start_on_the_real_clock(project, code=before, settings=settings)
    project.tests("import asyncio, app\n" + test)
    project.commit()
    project.write("app.py", after)
    return against_head(project, "--ort-code", *arguments)


ASYNC_TESTS = {
    "plain": "def test_work(benchmark):\n    assert asyncio.run(benchmark(app.work)) == 42",
    "asyncio": "@pytest.mark.asyncio\nasync def test_work(benchmark):\n    assert await benchmark(app.work) == 42",
    "unawaited": "@pytest.mark.asyncio\nasync def test_work(benchmark):\n    benchmark(app.work).close()",
    "uvloop": """
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", [("asyncio", {"use_uvloop": True})])
async def test_work(benchmark, anyio_backend):
    assert await benchmark(app.work) == 42""",
}


@pytest.mark.parametrize("kind", ASYNC_TESTS)
def test_an_async_function_is_timed_to_its_end(project, kind):
    ran = changed(project, ASYNC.format(2), ASYNC.format(30), ASYNC_TESTS[kind])
    assert ran.outcome == REGRESSED and ran.case["latency_ms"]["median"] > 25
    assert "the function work at app.py:4 takes longer on line 5, mostly in asyncio.sleep" in first_line(ran)


def test_under_trio_calls_are_made_once_the_test_awaits_them(project):
    code.start_on_the_real_clock(
        project, code="import trio\nasync def work():\n    await trio.sleep(0.002)\n    return 42\n"
    )
    project.tests("""
        import app
        pytestmark = [pytest.mark.anyio, pytest.mark.ort_code, pytest.mark.parametrize("anyio_backend", ["trio"])]
        async def test_awaits(benchmark, anyio_backend):
            assert await benchmark(app.work) == 42
        async def test_forgets(benchmark, anyio_backend):
            benchmark(app.work)
    """)
    awaits, forgets = project.pytest().cases.values()
    found = {case["verdict"]: case for case in (awaits, forgets)}
    assert found["new"]["latency_ms"]["median"] > 2 and "Await it" in found["error"]["message"]


@pytest.mark.parametrize("lazily", ["(slow() for _ in 'x')", "POOL.submit(slow)"])
def test_a_list_that_becomes_a_promise_is_no_improvement(project, lazily):
    source = "import time, concurrent.futures\nPOOL = concurrent.futures.ThreadPoolExecutor()\n"
    source += "def slow():\n    time.sleep(0.02)\ndef work():\n    return {}\n"
    ran = changed(
        project,
        source.format("[time.sleep(0.002)]"),
        source.format(lazily),
        "def test_it(benchmark):\n    benchmark(app.work)",
    )
    assert ran.outcome == REGRESSED and "the function slow at app.py:3" in first_line(ran)


def test_a_stream_that_is_now_buffered_fails_on_its_first_item(project):
    source = "import time\ndef words():\n    for word in 'abcdefghij':\n        time.sleep(0.002)\n        yield word\n"
    source += "def work():\n    yield from {}\n"
    test = "def test_it(benchmark):\n    assert ''.join(benchmark(app.work)) == 'abcdefghij'"
    ran = changed(project, source.format("words()"), source.format("list(words())"), test)
    verdicts = {name: one["verdict"] for name, one in ran.case["comparisons"].items()}
    assert (verdicts["first_token"], verdicts["tokens"], verdicts["median"]) == ("regressed", "ok", "ok")
    assert 100 < ran.case["metrics"]["tokens_per_s"] < 500 and "the function work at app.py:6" in first_line(ran)


def test_a_blocking_call_fails_the_percentile_of_its_callers_and_is_named(project):
    test = "@pytest.mark.ort_gate(callers=16, tolerance={'p99': '200%'})\n" + ASYNC_TESTS["asyncio"]
    blocking = ASYNC.format(10).replace("await asyncio.sleep", "time.sleep")
    ran = changed(project, ASYNC.format(10), blocking, test, "--ort-max-time=60")
    assert ran.outcome == REGRESSED and ran.case["latency_ms"]["p99"] > 100 and ran.case["load"]["callers"] == 16
    line = first_line(ran)
    assert re.match(
        r"Regressed: the event loop is blocked by the function work at app.py:4 for 1\d\.\d+ ms in each", line
    )
    assert "p99 with 16 callers" in line


LOCKED = "import threading, time\nLOCK = threading.Lock()\n\ndef work():\n    {}\n        time.sleep(0.01)\n"
AT_A_RATE = "@pytest.mark.ort_options(rate='{}')\ndef test_it(benchmark):\n    benchmark(app.work)"


def test_a_version_that_cannot_keep_up_fails_with_the_rate_that_it_served(project):
    ran = changed(project, LOCKED.format("if True:"), LOCKED.format("with LOCK:"), AT_A_RATE.format("30%"))
    line, load = first_line(ran), ran.case["load"]
    assert ran.outcome == REGRESSED and ran.case["message"].startswith("Regressed: app.py:5 costs the time")
    assert "can't keep up at" in line and load["served_per_s"] < 101 < load["per_s"]
    assert load["curve"]["old"][-1]["kept_up"] and not load["curve"]["new"][-1]["kept_up"]


@pytest.mark.parametrize(
    ("source", "rate", "words"),
    [
        (LOCKED.format("with LOCK:"), "400/s", "neither version can keep up"),
        ("def work(): pass\n", "500000/s", "generator of load fell behind"),
    ],
    ids=["both", "generator"],
)
def test_a_rate_that_shows_nothing_is_not_judged(project, source, rate, words):
    ran = changed(project, source, source + "X = 1\n", AT_A_RATE.format(rate))
    assert ran.outcome == (0, "inconclusive", "replay") and words in first_line(ran)


def test_a_budget_applies_under_load_and_adding_a_rate_is_no_regression(project):
    code.start_on_the_real_clock(project, code=LOCKED.format("with LOCK:"))
    project.tests("import app\n@pytest.mark.ort_code\ndef test_it(benchmark):\n    benchmark(app.work)")
    code.record(project, "--ort-budget=median=60ms")
    project.tests("import app\n@pytest.mark.ort_code\n" + AT_A_RATE.format("30/s"))
    assert project.pytest("--ort-max-time=5").outcome == REPLAYED
    project.tests("import app\n@pytest.mark.ort_code\n" + AT_A_RATE.format("400/s"))
    ran = project.pytest("--ort-budget=median=60s", "--ort-method=stored")
    assert ran.case["verdict"] == "over_budget" and "can't keep up at 400.0/s" in first_line(ran)


def test_a_model_is_gated_and_tuned_at_a_rate(project):
    project.write("model.onnx", graphs.layers(8))
    project.gate("--ort-option=rate=100/s")
    project.write("model.onnx", graphs.layers(120))
    ran = project.gate("--ort-option=rate=100/s", "--ort-tolerance=50%")
    assert ran.outcome == REGRESSED and "latency at 100.0/s" in first_line(ran)
    tuned = project.ortperf("tune", "model.onnx", "--option=rate=100/s", "--max-time=8", "--threads=1,2")
    assert tuned.code == 0 and "Calls arrive at 100.0/s" in tuned.text
    assert project.ortperf("tune", "model.onnx", "--option=rate=9/s", "--objective=throughput").refused(
        "sets the throughput"
    )


def test_a_test_that_asks_for_one_call_gets_one_in_each_process(project):
    source = "import time\ndef drain(jobs):\n    done = []\n    while jobs:\n        time.sleep({})\n"
    source += "        done.append(jobs.pop())\n    return done\n"
    test = "def test_it(benchmark):\n"
    test += "    assert len(benchmark.pedantic(app.drain, ([0] * 40,), rounds=1, iterations=1)) == 40"
    ran = changed(project, source.format(0.0005), source.format(0.01), test)
    assert ran.outcome == REGRESSED and "the function drain at app.py:2" in first_line(ran)


def test_the_example_service_runs_in_the_process_and_as_a_server(project):
    shutil.copytree(Path(__file__).parents[3] / "examples", project.root / "examples")
    project.commit()
    ran = project.pytest("examples/async_service", "--ort-max-time=1", separately=True)
    assert ran.code == 0 and [case["load"]["per_s"] > 0 for case in ran.cases.values()] == [True, True], ran.text


def test_under_a_rate_the_median_has_a_wider_default(project):
    project.write("model.onnx", graphs.layers(2))
    project.gate("--ort-option=rate=100/s", "--ort-max-time=0.01")
    ran = project.gate("--ort-option=rate=100/s", "--ort-method=replay", "--ort-max-time=0.01")
    assert {one["limit"] for one in ran.case["checks"] if one["metric"] in ("median", "mean")} == {0.2, 0.35}


HANDLER = """
import time
from fastapi import FastAPI
app = FastAPI()

@app.get("/predict")
{}def predict():
    time.sleep(0.08)
    return 42
"""
THROUGH_ASGI = """
import httpx
@pytest.mark.asyncio
async def test_predict(benchmark):
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app.app), base_url="http://service") as client:
        assert (await benchmark(client.get, "/predict")).json() == 42
"""


def test_a_handler_that_comes_to_hold_the_loop_fails_by_default(project):
    ran = changed(project, HANDLER.format(""), HANDLER.format("async "), THROUGH_ASGI)
    assert ran.outcome == REGRESSED and ran.case["metrics"]["blocking_ms"] > 70, ran.text
    assert [check["metric"] for check in ran.case["checks"] if check["answer"] == "failed"] == ["blocking"]
    assert "the event loop is blocked by the function predict" in first_line(ran)


@pytest.mark.parametrize("backend", ['"trio"', '("asyncio", {"use_uvloop": True})'])
def test_blocking_is_seen_on_other_loops_and_takes_a_budget(project, backend):
    work = "import anyio, time\nasync def work():\n    await anyio.sleep(0.06)\n    time.sleep(0.02)\n"
    code.start_on_the_real_clock(project, code=work)
    project.tests(f"""
        import app
        @pytest.mark.anyio
        @pytest.mark.ort_code
        @pytest.mark.parametrize("anyio_backend", [{backend}])
        async def test_work(benchmark, anyio_backend):
            await benchmark(app.work)
    """)
    ran = project.pytest("--ort-budget=blocking=10ms")
    assert ran.case["verdict"] in ("over_budget", "inconclusive"), ran.text  # the second on a busy machine
    assert 15 < ran.case["metrics"]["blocking_ms"] < 55
