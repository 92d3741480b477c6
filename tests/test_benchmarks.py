"""Every script in benchmarks/ runs to its end with `--tiny`. That needs benchmarks/requirements.txt.

A tiny run builds its project, runs the real commands, reads their results and prints its table. It doesn't reach:

- the network. Stand-ins take the place of the hub's models, the exports of language models, the released packages, the
  two real projects and fastembed's clone. So the tests that the scripts hold for those aren't run, and nor are the
  exporters. The plugin isn't installed in a new environment either, but borrowed from this one.
- a rate that is a share of what the service can serve.
- a GPU. The CPU stands in for it, and NVML isn't read.
- a slowdown. The limits are so wide that no case fails, so real_history.py has none to accept.
- most rows of a table, where they differ only in their data, and most cases on two threads.
"""

import ast
import os
import re
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import pytest

pytestmark = pytest.mark.extended

FOLDER = Path(__file__).parents[1] / "benchmarks"
SOURCES = {path.stem: path.read_text() for path in sorted(FOLDER.glob("*.py"))}
SCRIPTS = [name for name, source in SOURCES.items() if "script.Parser(" in source]

# Verdicts and times depend on the machine. Any verdict of a comparison will do.
VERDICT = "(ok|improved|inconclusive|regressed)"
TALLY = rf"\{{'{VERDICT}': \d"
RATIO = r"[\d.]+x \("
# A line for each part of the script.
PRINTS = {
    "accuracy": [
        r"\+10%: fails \| \d/1",
        r"median:5% \| \d/1",
        r"at 1%: fails \| \d/1",
        r"stalls: fails \| \d/1",
        r"re-saved: fails \| \d/1",
        "drew accuracy.png",
    ],
    "code_gate": [r"\| all \| \d/1", f"unchanged: {RATIO}"],
    "decoders": [rf"last logits only: \d+ s, {VERDICT}; first token"],
    "feeds": [f"same cost {TALLY}"],
    "generated_projects": [f"harmless edit, {VERDICT}: 1", "faults: 0"],
    "hard_cases": [f"blas-harmless: {TALLY}", f"int8: {TALLY}", "tuner: .*Best: cpu"],
    "hardware": [
        "as the gate reports it",
        "resnet.* against a bare loop",
        r"operator is named in \d of 1",
        f"io_binding=false, same cost: {TALLY}",
        "times as fast",
        "tuner tried",
        r"\d+ tests collected",
    ],
    "itself": [r"layers, median: [\d.]+ \("],
    "kills": [r"'stray processes': \d+, '(old|new)': 1"],
    "large_projects": [r"a little of each: [\d.]+ s"],
    "other_commands": [r"accept large.json` \| [\d.]+ s"],
    "packages": [f"stand_in 1.0 to 2.0: {VERDICT}"],
    "promises": [r"io_binding:true: reported .*; measured [+-]\d"],
    "proofs": [rf"constant, among \d+ hunks: \w+, {VERDICT} .* replay [\d.]+ s", r"right: \d of 1"],
    "real_history": [rf"1 pull requests: [\d.]+ minutes, {TALLY}", "main, against its baseline: exit"],
    "real_projects": [f"markdown_it: {RATIO}.*{TALLY}"],
    # The gate itself never stops after one pair.
    "record_noise": [r"idle \| loop.onnx\S+ \| its own \| 1 ", r"test_numpy_0 \| its own \| 1 ", r"\| shared \| 1 "],
    "service": [f"harmless, inline: {TALLY}", r"p99: [\d.]+ ms, LoadGen [\d.]+ ms"],
    "shipping": [r"within 3% in \d of 1", "over the limit on quality: 0 of 1", "times as fast as models/model"],
    "simulate": [r"\| idle \| loop.onnx", r"\| idle \| \d of 5;", r"\| p99, idle \|", r"crowd: \d of 1 runs"],
    "speed": [
        f"over pytest-benchmark: {RATIO}",
        f"empty tests: {RATIO}",
        f"bare loop: {RATIO}",
        r"doesn't use the plugin: [+-]\d",
        r"peak memory \d+ MB",
        r"writing one: [+-]\d",
    ],
    "suites": [r"harmless, busy: \d of 1 runs failed", f"1 threads: {TALLY}"],
    "tuner": [r"tuner: within 3% in \d of 2", r"20 calls each: within 3% in \d of 1"],
    "whole_suite": [f"a comment and a docstring: {RATIO}", f"a harmless edit .* {TALLY}", rf"\+10% True: {TALLY}"],
}


def imported_by(name):
    """The modules in benchmarks/ that this one imports."""
    names = set()
    for node in ast.walk(ast.parse(SOURCES[name])):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names.add(node.module)
    return names & SOURCES.keys()


def end_what_is_left(mark):
    """The commands of the processes that have this variable, and that don't end by themselves."""
    left = [
        process for process in psutil.process_iter(["environ", "cmdline"]) if mark in (process.info["environ"] or {})
    ]
    deadline = time.monotonic() + 10
    while left and time.monotonic() < deadline:
        time.sleep(0.05)
        left = [process for process in left if is_alive(process)]
    for process in left:
        process.kill()
    return [process.info["cmdline"] for process in left]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_tiny_run_prints_its_result_and_leaves_nothing(project, name):
    if name == "service":
        project.load_plugins("asyncio")
    files = project.snapshot()
    mark = f"STARTED_BY_{uuid.uuid4().hex}"
    try:
        done = subprocess.run(
            [sys.executable, FOLDER / f"{name}.py", "--tiny"],
            env=os.environ | {mark: "1"},
            capture_output=True,
            text=True,
            timeout=600,
        )
    finally:
        left = end_what_is_left(mark)

    assert done.returncode == 0, done.stdout + done.stderr
    assert "Its figures mean nothing." in done.stdout
    for pattern in PRINTS[name]:
        assert re.search(pattern, done.stdout), done.stdout
    assert not left
    assert project.snapshot() == files


def test_every_file_is_a_script_or_is_imported_by_one():
    reached = set()
    waiting = set(SCRIPTS)
    while waiting:
        name = waiting.pop()
        reached.add(name)
        waiting |= imported_by(name) - reached
    assert reached == SOURCES.keys()
    assert set(SCRIPTS) == PRINTS.keys()


def test_the_readme_lists_every_file_and_no_other():
    listed = re.findall(r"`(\w+)\.py`", (FOLDER / "README.md").read_text())
    assert set(listed) == SOURCES.keys()


def test_a_tiny_run_cannot_be_pointed_at_real_results(tmp_path):
    command = [sys.executable, FOLDER / "suites.py", tmp_path / "results.jsonl", "--tiny"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2
    assert "--tiny takes no other arguments" in done.stderr
