"""How good the tuner's pick is, and how soon it comes, beside 20 calls each and the lowest mean.

    python benchmarks/tuner.py [minilm] [minilm-int8] [squeezenet] [branches]

The truth is a long paired run of every candidate, in heats of six, and then many more heats of the best.
Those heats are spread between the tuner's runs, so that both meet the same changes in the machine's speed.
"""

import contextlib
import dataclasses
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import commands
import onnx
import planted
from huggingface_hub import hf_hub_download

from pytest_ortperf.cli.context import one_model, open_project
from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.measure.sides import Side
from pytest_ortperf.measure.subjects import lease
from pytest_ortperf.targets.model.target import ModelTarget
from pytest_ortperf.tune import space
from pytest_ortperf.tune.measuring import Goal, WorkerMeasurer
from pytest_ortperf.tune.search import Ranking
from pytest_ortperf.tune.space import Candidate

RUNS, SWEEPS, FINALS, NAIVE_RUNS = 5, 2, 12, 3
FINALS_S = 10  # between two runs; a model whose heats are cheap gets more of them
MODELS = {
    "minilm": lambda path: shutil.copy(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path),
    "minilm-int8": lambda path: shutil.copy(
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"), path
    ),
    "squeezenet": lambda path: shutil.copy(
        Path(onnx.__file__).parent / "backend/test/data/light/light_squeezenet.onnx", path
    ),
    "branches": lambda path: planted.write(path, "branches", 40, 0),
}


def tune(project):
    began = time.perf_counter()
    command = [sys.executable, "-m", "pytest_ortperf.cli", "tune", "models/model.onnx"]
    subprocess.run(command, cwd=project, check=True, capture_output=True, timeout=3600)
    entries = json.loads((project / "ortperf-result/latencies.json").read_text())
    return next(entry["configuration"] for entry in entries if entry.get("recommended")), time.perf_counter() - began


def lowest_mean(machine, measurer, candidates):
    began, means = time.perf_counter(), {}
    for candidate in candidates:
        subject = measurer.subject(candidate)
        with lease(machine.leases, subject) as cores, Side(machine.launcher, subject, cores) as side:
            side.load()
            side.first_calls()
            means[candidate.name] = statistics.fmean(side.run(20).times_ns)
    return min(means, key=means.get), time.perf_counter() - began


def run_heats(measurer, ranking, field):
    for start in range(0, len(field), 6):
        results = measurer.heat(field[start : start + 6], "thorough")
        ranking.failures |= {one: seen for one, seen in results.items() if isinstance(seen, OrtperfError)}
        if observed := {one: seen for one, seen in results.items() if not isinstance(seen, OrtperfError)}:
            ranking.add(observed)


def measure(name, project):
    MODELS[name](project / "models/model.onnx")
    with contextlib.chdir(project), open_project({}) as opened:
        machine, model = opened.machine, one_model("models/model.onnx", opened.settings)
        case = space.reference_case(opened.settings, model)
        target = ModelTarget(machine, opened.models, case, opened.models.today(model), machine.scratch)
        target.runnable_feeds()
        traits = space.traits_of_a_model(target.graph, 1)
        candidates = list(space.make_space(machine, opened.settings, case, traits, "median", []).everything())
        by_name = {one.name: one for one in (Candidate(), *candidates)}
        subject = dataclasses.replace(target.subject, binds_in_every_call=True)
        measurer, ranking = WorkerMeasurer(machine, subject, target.model.size, Goal()), Ranking()
        generator, picks, naive = random.Random(0), [], []
        for run in range(RUNS):
            picks.append(tune(project))
            naive += [lowest_mean(machine, measurer, candidates)] if run < NAIVE_RUNS else []
            if run < SWEEPS:
                run_heats(measurer, ranking, generator.sample(list(by_name.values()), len(by_name)))
                continue
            began = time.perf_counter()
            for heat in range(FINALS):
                if heat >= FINALS / (RUNS - SWEEPS) and time.perf_counter() - began > FINALS_S:
                    break
                picked = [by_name[pick] for pick, _ in (*picks, *naive)]
                field = list(dict.fromkeys([*ranking.ranked()[:8], *picked]))
                run_heats(measurer, ranking, generator.sample(field, len(field)))
    best = next(one for one in ranking.ranked() if len(ranking.seen(one)) >= FINALS / 2)
    print(f"{name}: {len(candidates)} candidates; the best is {best.name}")
    for label, found in (("tuner", picks), ("20 calls each", naive)):
        gaps = sorted(ranking.cost_ms(by_name[pick]) / ranking.cost_ms(best) - 1 for pick, _ in found)
        seconds = statistics.median(seconds for _, seconds in found)
        print(
            f"  {label}: within 3% in {sum(gap <= 0.03 for gap in gaps)} of {len(gaps)}, worst {gaps[-1]:+.1%}; "
            f"{seconds:.1f} s",
            [f"{gap:+.1%}" for gap in gaps],
            flush=True,
        )


if __name__ == "__main__":
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    for model_name in sys.argv[1:] or MODELS:
        with tempfile.TemporaryDirectory() as temporary:
            measure(model_name, commands.new_project(Path(temporary)))
