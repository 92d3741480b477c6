"""Running the real commands in a project: the gate, pytest-benchmark, the tuner, git and uv. And files of results."""

import collections
import json
import os
import re
import statistics
import subprocess
import sys
import sysconfig
import time
from typing import NamedTuple

import script

TIMEOUT_S = script.size(3600, tiny=300)
PLAIN = ("-p", "no:ortperf")
PEER_COMPARISON = ("--benchmark-compare", "--benchmark-compare-fail", "median:5%", "min:5%")
PEER_TEST = """
from pathlib import Path
import numpy as np, onnxruntime as ort, pytest

@pytest.mark.parametrize("threads", {threads})
@pytest.mark.parametrize("name", sorted(path.name for path in Path("models").iterdir()))
def test_peer(benchmark, name, threads):
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    session = ort.InferenceSession(f"models/{{name}}", options, providers=["CPUExecutionProvider"])
    feed = {{"x": np.random.default_rng(0).random(session.get_inputs()[0].shape, np.float32)}}
    benchmark(session.run, None, feed)
"""

# What a tiny run adds. The limits are wide so that noise can't make a replay go on.
TINY_GATE = ("--ort-max-time=0.01", "--ort-tolerance=900%", "--ort-stored-tolerance=100000%")
TINY_PLAIN = ("--benchmark-max-time=0.001",)
TINY_TUNER_OPTIONS = ("opt_level=all", "spinning=true", "execution_mode=sequential")
TINY_TUNER = ("--max-time=0.3", "--top_n=1", *(f"--option={option}" for option in TINY_TUNER_OPTIONS))


def environment(folder):
    inherited = {name: value for name, value in os.environ.items() if name not in ("CI", "PYTHONDONTWRITEBYTECODE")}
    return inherited | {"ORTPERF_CACHE": str(folder / ".cache"), "ORTPERF_LOCKS": str(folder / ".cache/locks")}


def run(folder, *command, statuses=(0,)):
    """The finished process, and the seconds that it took. Any other status ends the script, with the output."""
    began = time.perf_counter()
    done = subprocess.run(
        command, cwd=folder, env=environment(folder), capture_output=True, text=True, timeout=TIMEOUT_S
    )
    seconds = time.perf_counter() - began
    if done.returncode not in statuses:
        raise SystemExit(f"{' '.join(map(str, command))} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done, seconds


# Projects


def new_project(folder):
    (folder / "models").mkdir(parents=True)
    (folder / "pyproject.toml").touch()
    return folder


def git(folder, *arguments):
    """What it printed."""
    # Packing in the background would take the cores from the next measurement.
    settings = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@example.invalid", "-c", "gc.auto=0"]
    done, _ = run(folder, "git", *settings, *arguments)
    return done.stdout


def commit(folder):
    with (folder / ".gitignore").open("a") as file:
        file.write(".cache/\n.benchmarks/\n__pycache__/\nreport.json\n")
    git(folder, "init")
    git(folder, "add", ".")
    git(folder, "commit", "--allow-empty", "-m", "base")


def new_environment(folder, extras=""):
    """The interpreter of a new environment with the plugin in it. A tiny run's borrows the packages of this one."""
    run(folder, sys.executable, "-m", "uv", "venv", "--python", sys.executable, "venv")
    python = folder / "venv/bin/python"
    if script.IS_TINY:
        (packages,) = folder.glob("venv/lib/*/site-packages")
        (packages / "zz.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    else:
        install(folder, python, f"{script.ROOT}{extras}")
    return python


def install(folder, python, *arguments):
    run(folder, sys.executable, "-m", "uv", "pip", "install", "--python", python, *arguments)


# pytest


def pytest(folder, *arguments, python=sys.executable):
    """The finished process, and the seconds that it took."""
    if script.IS_TINY:
        is_gated = any(argument.startswith("--ort-") for argument in arguments)
        arguments += TINY_GATE if is_gated else TINY_PLAIN
    # A verdict may fail the command. A plain test that fails is a fault of the script.
    may_fail = any(argument.startswith(("--ort-", "--benchmark-compare")) for argument in arguments)
    return run(folder, python, "-m", "pytest", *arguments, statuses=(0, 1) if may_fail else (0,))


def plain_seconds(folder, *arguments, python=sys.executable):
    """Of a run without the plugin."""
    _, seconds = pytest(folder, *PLAIN, *arguments, python=python)
    return seconds


def gate(folder, *flags, python=sys.executable):
    """The report's cases, and the seconds that the command took. A case that wasn't measured ends the script."""
    (folder / "report.json").unlink(missing_ok=True)
    _, seconds = pytest(folder, "--ort-json=report.json", *flags, python=python)
    cases = reported_cases(folder)
    for case in cases:
        if case["verdict"] in ("error", "incomparable", "skipped"):
            raise SystemExit(case["message"])
    return cases, seconds


def gate_models(folder, threads, *flags):
    return gate(folder, "--ort-model=models", f"--ort-threads={','.join(map(str, threads))}", *flags)


def reported_cases(folder):
    return json.loads((folder / "report.json").read_text())["cases"]


def peer(folder, threads, save=False):
    """pytest-benchmark on the models.

    For each of `median` and `min`, the models and thread counts that fail at 5%; and the seconds taken.
    """
    (folder / "test_peer.py").write_text(PEER_TEST.format(threads=list(threads)))
    flags = ["--benchmark-save=old"] if save else PEER_COMPARISON
    done, seconds = pytest(folder, "test_peer.py", *PLAIN, *flags)
    failed = {"median": set(), "min": set()}
    pattern = r"test_peer\[(\S+)-(\d+)\].* - Field '(\w+)' has failed"
    for name, count, field in re.findall(pattern, done.stderr + done.stdout):
        failed[field].add((f"models/{name}", count))
    return failed, seconds


# The tuner


class Tuned(NamedTuple):
    pick: str
    tried: int
    output: str
    seconds: float


def tune(folder, model, *flags):
    flags += script.size((), tiny=TINY_TUNER)
    done, seconds = run(folder, sys.executable, "-m", "pytest_ortperf.cli", "tune", model, *flags)
    entries = json.loads((folder / "ortperf-result/latencies.json").read_text())
    pick = next(entry["configuration"] for entry in entries if entry.get("recommended"))
    return Tuned(pick, len(entries), done.stdout, seconds)


# Results. A file has one on each line.


def read_results(path):
    if not path.exists():
        return []
    return [json.loads(line) for line in path.read_text().splitlines()]


def append_results(path, results):
    with path.open("a") as file:
        file.writelines(json.dumps(result) + "\n" for result in results)


def tally(cases):
    """How many have each verdict."""
    return dict(collections.Counter(case["verdict"] for case in cases))


def first_line(case):
    return case["message"].splitlines()[0]


def show_ratios(label, runs):
    """Each run is a command's seconds, and those of the plain run that it is held against."""
    ratios = [seconds / plain_s for seconds, plain_s in runs]
    median_s = statistics.median(seconds for seconds, _ in runs)
    print(f"{label}: {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}), {median_s:.1f} s")
