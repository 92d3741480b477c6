"""What a suite of twelve tests costs on a pull request, over a plain pytest-benchmark run of it.

    python benchmarks/whole_suite.py speed
    python benchmarks/whole_suite.py growth
    python benchmarks/whole_suite.py verdicts results.jsonl

The tests share one module and one session fixture: MiniLM, its tokenizer, and a ranking. Each figure is of a whole
command. Verdicts are appended as they come, so a run that was stopped goes on where it was.
"""

import collections
import contextlib
import itertools
import shutil
import statistics
from pathlib import Path

import commands
import minilm
import neighbour
import script

SERVICE = '''
"""A small search service."""
import re, time
import numpy as np, onnxruntime, tokenizers

def spend(began, share):
    end = began + (time.perf_counter() - began) * share
    while time.perf_counter() < end:
        pass

def clean(text):
    return re.sub(r"\\s+", " ", text).strip()[:2000]

def export(hits):
    return ",".join(map(str, hits))

class Service:
    def __init__(self):
        settings = tokenizers.Tokenizer.from_file("minilm/tokenizer.json")
        settings.padding = None
        self.tokenizer = settings.compile()
        self.session = onnxruntime.InferenceSession("minilm/model.onnx", providers=["CPUExecutionProvider"])
        self.index = np.random.default_rng(0).random((5000, 384), np.float32)

    def tokenize(self, text):
        return self.tokenizer.encode(clean(text)).ids

    def embed(self, text):
        ids = np.array([self.tokenize(text)], np.int64)
        feed = {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids}
        return self.session.run(None, feed)[0][0].mean(axis=0)

    def search(self, text):
        return np.argsort(-np.einsum("ij,j->i", self.index, self.embed(text)))[:10]

    def rank(self, text):
        began, words = time.perf_counter(), clean(text).split()
        found = sorted((sum(word in title for word in words), title) for title in TITLES)[-10:]
        spend(began, 1)
        return found

TITLES = [f"train {number} to the station of town {number % 97}" for number in range(500)]
'''
TEST = """
def test_{kind}_{index}(benchmark, service):
    assert len(benchmark(service.{kind}, "Where is the nearest station? " * {size}))
"""
HEAD = """
import pytest
from service import Service

@pytest.fixture(scope="session")
def service():
    return Service()
"""
# The method that each test calls, and the length of its text.
TWELVE = [("tokenize", 1), ("tokenize", 4), ("tokenize", 16), ("rank", 2), ("rank", 8)]
TWELVE += [*(("embed", size) for size in (1, 2, 3, 4)), *(("search", size) for size in (1, 2, 3))]
TESTS = script.size(TWELVE, tiny=[("search", 1), ("rank", 2)])
TIMED_TESTS = script.size(TWELVE, tiny=[("rank", 2)])

EDITS = {
    "a comment and a docstring": ('"""A small search service."""', '"""Finds titles."""\n# By their words.'),
    "a function that no test runs": ('",".join', '";".join'),
    "a harmless edit that all run": ("[:2000]", "[:2001]"),
    "twice as slow in two": ("spend(began, 1)", "spend(began, 2)"),
    "+10% in two": ("spend(began, 1)", "spend(began, 1.1)"),
}
PULL_REQUEST = ("--ort-changed", "--ort-base=HEAD")
WITH_THE_NEIGHBOUR = script.size((False, True), tiny=(False,))


@contextlib.contextmanager
def project(calls=TESTS):
    with script.temporary_folder() as folder:
        (folder / "pyproject.toml").write_text("[tool.ortperf]\ncode = true\n")
        tests = [TEST.format(kind=kind, index=index, size=size) for index, (kind, size) in enumerate(calls)]
        (folder / "test_service.py").write_text(HEAD + "".join(tests))
        minilm.add_to(folder)
        edit(folder)
        commands.commit(folder)
        yield folder


def edit(folder, *replacements):
    source = SERVICE
    for old, new in replacements:
        assert old in source
        source = source.replace(old, new)
    (folder / "service.py").write_text(source)
    for compiled in folder.glob("__pycache__/service.*"):
        compiled.unlink()


def changed_lines(folder):
    rows = commands.git(folder, "diff", "--numstat", "--", "baselines")
    return sum(int(count) for row in rows.splitlines() for count in row.split()[:2])


def speed(arguments):
    runs = collections.defaultdict(list)
    with project(TIMED_TESTS) as folder:
        for _ in range(arguments.rounds):
            edit(folder)
            shutil.rmtree(folder / "baselines", ignore_errors=True)
            before_s = commands.plain_seconds(folder)
            gated = {"recording": commands.gate(folder)}
            commands.commit(folder)
            for row in script.size(EDITS, tiny=["a comment and a docstring"]):
                edit(folder, EDITS[row])
                gated[row] = commands.gate(folder, *PULL_REQUEST)
            edit(folder)
            plain_s = (before_s + commands.plain_seconds(folder)) / 2
            for row, (cases, seconds) in gated.items():
                runs[row].append((seconds, plain_s))
                print(f"  {row}: {seconds:.1f} s of {plain_s:.1f}, {commands.tally(cases)}", flush=True)
        edit(folder, EDITS[script.size("twice as slow in two", tiny="a comment and a docstring")])
        cases, _ = commands.gate(folder, "--ort-update")
        print(f"accepting {commands.tally(cases)} changes {changed_lines(folder)} lines")
    for row in runs:
        commands.show_ratios(row, runs[row])


def growth(arguments):
    for times in script.size((1, 10, 1), tiny=[1]):
        with project(TIMED_TESTS * times) as folder:
            _, recording = commands.gate(folder)
            commands.commit(folder)
            size = sum(path.stat().st_size for path in folder.glob("baselines/*.json"))
            edit(folder, EDITS["a comment and a docstring"])
            _, skipping = commands.gate(folder, *PULL_REQUEST)
            edit(folder, EDITS["a harmless edit that all run"])
            cases, harmless = commands.gate(folder, *PULL_REQUEST)
            times_taken = f"recording {recording:.1f} s, a comment {skipping:.1f} s, a harmless edit {harmless:.1f} s"
            print(f"{len(cases)} tests: {size:,} bytes, {times_taken}, {commands.tally(cases)}", flush=True)


def verdicts(arguments):
    """Every test is measured. Ten are no slower, and two are 10% slower."""
    done = collections.Counter(run["neighbour"] for run in commands.read_results(arguments.results))
    with project() as folder:
        commands.gate(folder)
        commands.commit(folder)
        edit(folder, EDITS["a harmless edit that all run"], EDITS["+10% in two"])
        for busy in WITH_THE_NEIGHBOUR:
            for _ in range(arguments.runs - done[busy]):
                with neighbour.running(busy):
                    cases, seconds = commands.gate(folder, *PULL_REQUEST)
                kept = [
                    {"id": case["id"], "verdict": case["verdict"], "pairs": case["metrics"]["pairs"]} for case in cases
                ]
                commands.append_results(arguments.results, [{"neighbour": busy, "seconds": seconds, "cases": kept}])
    show_verdicts(commands.read_results(arguments.results))


def show_verdicts(results):
    for busy, is_slower in itertools.product(WITH_THE_NEIGHBOUR, (False, True)):
        runs = [run for run in results if run["neighbour"] == busy]
        cases = [case for run in runs for case in run["cases"] if ("rank" in case["id"]) == is_slower]
        seconds = statistics.median(run["seconds"] for run in runs)
        pairs = statistics.fmean(case["pairs"] for case in cases)
        print(f"neighbour {busy}, +10% {is_slower}: {commands.tally(cases)}, {pairs:.1f} pairs; {seconds:.0f} s a run")


if __name__ == "__main__":
    parser = script.Parser(__doc__)
    parts = parser.add_subparsers(required=True)

    part = parts.add_parser("speed")
    part.add_argument("--rounds", type=int, default=3)
    part.set_defaults(run=speed)

    part = parts.add_parser("growth")
    part.set_defaults(run=growth)

    part = parts.add_parser("verdicts")
    part.add_argument("results", type=Path)
    part.add_argument("--runs", type=int, default=10, help="idle, and again with the neighbour")
    part.set_defaults(run=verdicts)

    parser.run(
        lambda arguments: arguments.run(arguments),
        tiny=["speed --rounds 1", "growth", "verdicts results.jsonl --runs 1"],
    )
