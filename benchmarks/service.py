"""Gating a FastAPI service with a tokenizer and MiniLM, at 70% of what it can serve, with p90 gated at 20%.

    python benchmarks/service.py verdicts results.jsonl
    python benchmarks/service.py percentiles

The first times whole commands. Its results are appended as they come, so a run that was stopped goes on where it was.
The second drives the same app with MLPerf LoadGen's server scenario, in turn with the gate. It needs
`mlcommons-loadgen`. Both need `fastapi`, `httpx`, `asgi-lifespan` and `pytest-asyncio`.
"""

import re
import statistics
import sys
from pathlib import Path

import commands
import minilm
import script

APP = """
import asyncio, contextlib, threading, time
from concurrent.futures import ThreadPoolExecutor
import numpy as np, onnxruntime, tokenizers
from fastapi import FastAPI

WINDOW_S = 0.002
POOL = ThreadPoolExecutor(4)
LOCK = threading.Lock()
settings = tokenizers.Tokenizer.from_file("minilm/tokenizer.json")
settings.padding = None
tokenizer = settings.compile()
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession("minilm/model.onnx", options)

def embed(texts):
    ids = np.array([tokenizer.encode(text).ids for text in texts], np.int64)
    feed = {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids}
    states = session.run(None, feed)[0]
    return states.mean(axis=1)[:, :8].tolist()

async def batches(queue):
    while True:
        waiting = [await queue.get()]
        await asyncio.sleep(WINDOW_S)
        while len(waiting) < 8 and not queue.empty():
            waiting.append(queue.get_nowait())
        vectors = await asyncio.get_running_loop().run_in_executor(POOL, embed, [text for text, _ in waiting])
        for (_, answer), vector in zip(waiting, vectors):
            answer.set_result(vector)

@contextlib.asynccontextmanager
async def lifespan(app):
    app.state.queue = asyncio.Queue()
    task = asyncio.create_task(batches(app.state.queue))
    yield
    task.cancel()

app = FastAPI(lifespan=lifespan)

@app.get("/inline")
async def inline(text: str):
    return embed([text])[0]

@app.get("/pool")
async def pool(text: str):
    loop = asyncio.get_running_loop()
    return (await loop.run_in_executor(POOL, embed, [text]))[0]

@app.get("/steady")
async def steady(text: str):
    time.sleep(0.005)
    return [0] * 8

@app.get("/batched")
async def batched(text: str):
    app.state.queue.put_nowait((text, answer := asyncio.get_running_loop().create_future()))
    return await answer
"""
CLIENT = """
import contextlib, httpx
from asgi_lifespan import LifespanManager
from app import app

@contextlib.asynccontextmanager
async def connected():
    async with LifespanManager(app) as running:
        async with httpx.AsyncClient(transport=httpx.ASGITransport(running.app), base_url="http://app") as client:
            yield client

async def ask(client, design):
    return (await client.get(f"/{design}", params={"text": "Where is the nearest station, please?"})).json()
"""
RATE = script.size("70%", tiny="500/s")
P90_TOLERANCE = script.size("20%", tiny="100000%")
TEST = f"""
import pytest
from client import ask, connected

@pytest.mark.asyncio
@pytest.mark.ort_code
@pytest.mark.ort_gate(tolerance={{"p90": "{P90_TOLERANCE}"}})
@pytest.mark.parametrize("design", ["inline", "pool", "batched", "steady"])
async def test_it(benchmark, design):
    async with connected() as client:
        assert len(await benchmark(ask, client, design)) == 8
"""
LOADGEN = """
import asyncio, sys
import mlperf_loadgen as loadgen
from client import ask, connected

async def main(design, per_s, seed):
    loop, tasks = asyncio.get_running_loop(), []
    async with connected() as client:
        async def answer(query):
            await ask(client, design)
            loadgen.QuerySamplesComplete([loadgen.QuerySampleResponse(query, 0, 0)])
        def issue(queries):
            for query in queries:
                loop.call_soon_threadsafe(lambda query=query.id: tasks.append(loop.create_task(answer(query))))
        await asyncio.gather(*(ask(client, design) for _ in range(16)))
        settings = loadgen.TestSettings()
        settings.scenario, settings.mode = loadgen.TestScenario.Server, loadgen.TestMode.PerformanceOnly
        settings.server_target_qps, settings.schedule_rng_seed = per_s, seed
        settings.min_query_count, settings.min_duration_ms = 500, 0
        nothing = lambda *samples: None
        system, samples = loadgen.ConstructSUT(issue, nothing), loadgen.ConstructQSL(1, 1, nothing, nothing)
        await asyncio.to_thread(loadgen.StartTest, system, samples, settings)
        loadgen.DestroyQSL(samples)
        loadgen.DestroySUT(system)

asyncio.run(main(sys.argv[1], float(sys.argv[2]), int(sys.argv[3])))
"""
DESIGNS = ("inline", "pool", "batched")
HARMLESS = (
    "    return states.mean(axis=1)[:, :8].tolist()",
    "    means = states.mean(axis=1)\n    return means[:, :8].tolist()",
)
# name: the design that it is tried on, and the edit
FAULTS = {
    "a blocking call in the loop": (
        "pool",
        ("    loop = asyncio.get", "    time.sleep(0.003)\n    loop = asyncio.get"),
    ),
    "a lock around run": ("pool", ("    states = session", "    with LOCK:\n        states = session")),
    "a pool of one worker": ("pool", ("Executor(4)", "Executor(1)")),
    "a window five times as long": ("batched", ("WINDOW_S = 0.002", "WINDOW_S = 0.01")),
}
TRIALS = {f"harmless, {design}": (design, HARMLESS) for design in DESIGNS} | FAULTS
PERCENTILES = {"median": 50, "p90": 90, "p99": 99}


def new_project(folder):
    minilm.add_to(folder)
    for name, text in {"app.py": APP, "client.py": CLIENT, "test_it.py": TEST}.items():
        (folder / name).write_text(text)
    (folder / "pyproject.toml").touch()
    commands.commit(folder)


def gate(folder, design, *flags):
    (case,), seconds = commands.gate(folder, "test_it.py", "-k", design, *flags)
    return case, seconds


def verdicts(folder, arguments):
    names = script.size(TRIALS, tiny=["harmless, inline"])
    planned = [(number, name) for number in range(arguments.rounds) for name in names]
    done = len(commands.read_results(arguments.results))
    for number, name in planned[done:]:
        design, (old, new) = TRIALS[name]
        assert old in APP
        (folder / "app.py").write_text(APP.replace(old, new))
        flags = ["--ort-against=git:HEAD", f"--ort-option=rate={RATE}", f"--ort-seed={100 * number}"]
        case, seconds = gate(folder, design, *flags)
        result = {"name": name, "verdict": case["verdict"], "seconds": seconds, "pairs": case["metrics"]["pairs"]}
        commands.append_results(arguments.results, [result | {"line": commands.first_line(case)}])

    for name in names:
        results = [result for result in commands.read_results(arguments.results) if result["name"] == name]
        seconds = [result["seconds"] for result in results]
        print(f"{name}: {commands.tally(results)}; {statistics.median(seconds):.0f} s, at most {max(seconds):.0f} s")


def calls_per_s(folder, design):
    """What the rate comes to on this machine."""
    if RATE.endswith("/s"):
        return int(RATE.removesuffix("/s"))
    case, _ = gate(folder, design, f"--ort-option=rate={RATE}")
    return round(case["load"]["per_s"])


def percentiles_of_the_gate(folder, design, per_s, seed):
    commands.git(folder, "clean", "-fdq", "baselines")
    # A budget on p99 makes the gate take 500 calls, as LoadGen does here.
    flags = [f"--ort-option=rate={per_s}/s", f"--ort-seed={seed}", "--ort-budget=p99=60s", "--ort-method=replay"]
    case, _ = gate(folder, design, *flags)
    return case["latency_ms"]


def percentiles_of_loadgen(folder, design, per_s, seed):
    commands.run(folder, sys.executable, "peer.py", design, str(per_s), str(seed))
    summary = (folder / "mlperf_log_summary.txt").read_text()
    ns = dict(re.findall(r"(\d+)\.00 percentile latency \(ns\)\s*: (\d+)", summary))
    return {name: int(ns[str(share)]) / 1e6 for name, share in PERCENTILES.items()}


def percentiles(folder, arguments):
    """`steady` sleeps in place of the model, so that the machine's drift between two runs hardly changes it."""
    (folder / "peer.py").write_text(LOADGEN)
    for design in arguments.designs:
        per_s = calls_per_s(folder, design)
        ours = []
        theirs = []
        for seed in range(arguments.rounds):
            ours.append(percentiles_of_the_gate(folder, design, per_s, seed))
            theirs.append(percentiles_of_loadgen(folder, design, per_s, seed))
        for name in PERCENTILES:
            our_ms = statistics.median(run[name] for run in ours)
            their_ms = statistics.median(run[name] for run in theirs)
            figures = f"{our_ms:.1f} ms, LoadGen {their_ms:.1f} ms, {our_ms / their_ms - 1:+.0%}"
            print(f"{design} at {per_s}/s, {name}: {figures}", flush=True)


def main(arguments):
    with script.temporary_folder() as folder:
        new_project(folder)
        arguments.run(folder, arguments)


if __name__ == "__main__":
    parser = script.Parser(__doc__)
    parts = parser.add_subparsers(required=True)

    part = parts.add_parser("verdicts")
    part.add_argument("results", type=Path)
    part.add_argument("--rounds", type=int, default=20)
    part.set_defaults(run=verdicts)

    part = parts.add_parser("percentiles")
    part.add_argument("--rounds", type=int, default=9)
    part.add_argument("--designs", nargs="+", default=["steady", *DESIGNS])
    part.set_defaults(run=percentiles)

    parser.run(main, tiny=["verdicts results.jsonl --rounds 1", "percentiles --rounds 1 --designs inline"])
