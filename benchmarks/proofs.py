"""Whether the lines that the gate proves to cost the time are the planted ones, and how long the proof takes.

    python benchmarks/proofs.py [CASE ...]
    python benchmarks/proofs.py --fastembed CLONE --faster-whisper CLONE

Each case is one slowdown of planted_diffs.py, among 10 to 20 harmless hunks that the test meets. A result is:

    RIGHT   if a place overlaps each cause, and each place overlaps a cause or lines that work only together with it
    WRONG   if any other lines are given as proved
    NONE    otherwise

With a clone of qdrant/fastembed or SYSTRAN/faster-whisper, it gates a real commit of that project instead. That needs a
package index, and the hub for fastembed.
"""

import collections
import json
import os
import random
import shutil
import statistics
import sys
import sysconfig
import textwrap
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import commands
import minilm
import planted_diffs
import script

from tests.generated_projects import write_wheel

RIGHT_OF_30 = 27
MOST_TIMES_THE_REPLAY = 2
HARMLESS_HUNKS = range(10, 21)

PHASES = "phases.jsonl"
TIMER = """
import json, os, time

def timed(module, name):
    function = getattr(module, name)

    def wrapper(*arguments, **options):
        began = time.perf_counter()
        try:
            return function(*arguments, **options)
        finally:
            with open({path!r}, "a") as file:
                print(json.dumps([name, time.perf_counter() - began]), file=file)

    setattr(module, name, wrapper)

if os.getppid() == {parent}:  # the processes that run the test are left as they are
    from pytest_ortperf.gate import cases, explain

    timed(cases, "compare")
    timed(explain, "prove")
"""


class Lines(NamedTuple):
    file: str
    first: int = 0
    last: int = sys.maxsize

    def overlap(self, others):
        return any(self.file == file and self.first <= last and first <= self.last for file, first, last in others)


class Truth(NamedTuple):
    causes: list[list[Lines]]
    partners: list[Lines]

    def judge(self, places):
        allowed = [lines for cause in self.causes for lines in cause] + self.partners
        if not all(place.overlap(allowed) for place in places):
            return "WRONG"
        if all(any(place.overlap(cause) for place in places) for cause in self.causes):
            return "RIGHT"
        return "NONE"


class Result(NamedTuple):
    answer: str
    times_the_replay: float | None
    """None if no proof was tried."""


# Gating


def commit_with_the_timer(project):
    """If git didn't hold it, the gate would take it for a generated file."""
    (project / "timer.py").write_text(TIMER.format(path=str(project.parent / PHASES), parent=os.getpid()))
    commands.commit(project)


def gate(label, project, truth, flags=(), python=sys.executable):
    """Compare the project's files with its last commit, and print how that went."""
    commands.git(project, "add", ".")
    _, total_s = commands.pytest(
        project,
        "test_speed.py",
        "-p",
        "timer",
        "--ort-against=git:HEAD",
        "--ort-json=report.json",
        *flags,
        python=python,
    )
    (case,) = commands.reported_cases(project)
    seconds = collections.Counter()
    for phase, its_seconds in commands.read_results(project.parent / PHASES):
        seconds[phase] += its_seconds
    if not seconds["compare"]:
        raise SystemExit(f"{label} wasn't compared: {case['message']}")

    places = proved_places(case)
    answer = truth.judge(places)
    times = seconds["prove"] / seconds["compare"] if "prove" in seconds else None
    where = " ".join(file if not first else f"{file}:{first}-{last}" for file, first, last in places)
    print(
        f"{label}: {answer}, {case['verdict']} at {worst_ratio(case):.2f}x; replay {seconds['compare']:.1f} s, "
        f"proof {seconds['prove']:.1f} s ({times or 0:.1f}x), in all {total_s:.0f} s; {where or 'no lines'}",
        flush=True,
    )
    if answer != "RIGHT":
        planted = json.dumps([[list(lines) for lines in cause] for cause in truth.causes])
        print(textwrap.indent(f"planted: {planted}\n{case['message']}", "    "), flush=True)
    return Result(answer, times)


def proved_places(case):
    proof = (case["explanation"] or {}).get("proof")
    if not proof:
        return []
    return [
        Lines(place["file"]) if place["is_whole_file"] else Lines(place["file"], place["first"], place["last"])
        for place in proof["places"]
    ]


def worst_ratio(case):
    return next((reading["ratio"] for reading in case["readings"] if reading["decides"]), 1.0)


# Planted slowdowns


def apply(project, edits):
    for file, old, new in edits:
        path = project / file
        path.parent.mkdir(parents=True, exist_ok=True)
        if old is None:
            path.write_bytes(new if isinstance(new, bytes) else new.encode())
            continue
        text = path.read_text()
        if text.count(old) != 1:
            raise SystemExit(f"{file} has {old!r} {text.count(old)} times")
        path.write_text(text.replace(old, new))


def count_same(before, after):
    """The lines that both start with."""
    count = 0
    while count < min(len(before), len(after)) and before[count] == after[count]:
        count += 1
    return count


def plant(project, edit, planted):
    """Apply the edit, and add its lines to `planted`. Those of a deletion are the one line that follows it."""
    if edit.old is None:
        apply(project, [edit])
        planted[edit] = Lines(edit.file)
        return
    before = (project / edit.file).read_text().splitlines()
    apply(project, [edit])
    after = (project / edit.file).read_text().splitlines()
    same_at_the_start = count_same(before, after)
    same_at_the_end = count_same(before[same_at_the_start:][::-1], after[same_at_the_start:][::-1])
    first = same_at_the_start + 1

    growth = len(after) - len(before)
    for earlier, lines in planted.items():
        if lines.file == edit.file and lines.first >= first:
            planted[earlier] = Lines(lines.file, lines.first + growth, lines.last + growth)
    planted[edit] = Lines(edit.file, first, max(first, len(after) - same_at_the_end))


def new_project(name, project):
    """The truth, and the number of harmless hunks."""
    case = planted_diffs.CASES[name]
    files = planted_diffs.FILES | {planted_diffs.MODEL_FILE: planted_diffs.model()}
    apply(project, [planted_diffs.Edit(file, None, content) for file, content in files.items()])
    apply(project, case.setting)
    commit_with_the_timer(project)

    draw = random.Random(name)
    extras = draw.sample(planted_diffs.SOMETIMES, draw.randint(1, len(planted_diffs.SOMETIMES)))
    planted = {}
    for edit in planted_diffs.ALWAYS + extras:
        plant(project, edit, planted)
    hunks = commands.git(project, "diff", "--unified=0").count("\n@@ ")
    if hunks not in HARMLESS_HUNKS:
        raise SystemExit(f"{name} has {hunks} harmless hunks")

    for edits in (*case.causes, case.partners):
        for edit in edits:
            if edit not in planted:
                plant(project, edit, planted)
    causes = [[planted[edit] for edit in cause] for cause in case.causes]
    return Truth(causes, [planted[edit] for edit in case.partners]), hunks


def environment_with_the_package(folder):
    """Its interpreter. uv is pointed at the wheels, here and where the gate installs the old release."""
    for release, source in planted_diffs.RELEASES.items():
        write_wheel(folder / "wheels", planted_diffs.PACKAGE, release, {f"{planted_diffs.PACKAGE}.py": source})
    os.environ.update(UV_FIND_LINKS=str(folder / "wheels"), UV_OFFLINE="1")
    commands.run(folder, sys.executable, "-m", "uv", "venv", "--python", sys.executable, "venv")
    (packages,) = folder.glob("venv/lib/*/site-packages")
    (packages / "zz.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    python = folder / "venv/bin/python"
    commands.install(folder, python, f"{planted_diffs.PACKAGE}==2.0")
    return python


def gate_planted(name):
    with script.temporary_folder() as folder, mock.patch.dict(os.environ):
        project = folder / "project"
        truth, hunks = new_project(name, project)
        has_pins = (project / "requirements.txt").exists()
        python = environment_with_the_package(folder) if has_pins else sys.executable
        return gate(f"{name}, among {hunks} hunks", project, truth, planted_diffs.CASES[name].flags, python)


def show_totals(results):
    answers = collections.Counter(result.answer for result in results)
    print(f"right: {answers['RIGHT']} of {len(results)} (at least {RIGHT_OF_30} of 30)")
    print(f"wrong: {answers['WRONG']} (must be 0)")
    times = [result.times_the_replay for result in results if result.times_the_replay is not None]
    if times:
        over = sum(its_times > MOST_TIMES_THE_REPLAY for its_times in times)
        print(
            f"the proof over the replay: {statistics.median(times):.1f}x ({min(times):.1f} to {max(times):.1f}); "
            f"{over} of {len(times)} are over {MOST_TIMES_THE_REPLAY}x"
        )


# Real commits


class RealCommit(NamedTuple):
    commit: str
    truth: Truth
    packages: str
    test: str


REAL_COMMITS = {
    # It keeps the fixed padding of the tokenizer's file.
    "fastembed": RealCommit(
        "800f388",
        Truth([[Lines("fastembed/common/preprocessor_utils.py", 53, 56)]], []),
        "fastembed==0.7.4",  # for its metadata and what it needs; the project's copy is imported
        """
from fastembed import TextEmbedding

def test_query(benchmark):
    model = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", specific_model_path="minilm", threads=1)
    benchmark(lambda: list(model.embed(["Where is the station?"])))
""",
    ),
    # It calls np.concatenate for each chunk. The rest of the function was rewritten to fit.
    "faster_whisper": RealCommit(
        "a0c3cb9",
        Truth([[Lines("faster_whisper/vad.py", 229, 231)]], [Lines("faster_whisper/vad.py", 186, 243)]),
        "av ctranslate2 huggingface_hub requests tokenizers tqdm",
        """
import numpy as np
from faster_whisper.vad import collect_chunks

def test_chunks(benchmark):
    sound = np.random.default_rng(0).normal(0, 0.1, 600 * 16_000).astype(np.float32)
    chunks = [{"start": start, "end": start + 4 * 16_000} for start in range(0, len(sound), 5 * 16_000)]
    benchmark(collect_chunks, sound, chunks)
""",
    ),
}


def unpack(clone, commit, package, project):
    shutil.rmtree(project / package, ignore_errors=True)
    commands.git(clone, "archive", f"--output={project.parent / 'tree.tar'}", commit, package)
    shutil.unpack_archive(project.parent / "tree.tar", project)


def gate_real(package, clone):
    real = REAL_COMMITS[package]
    with script.temporary_folder() as folder:
        project = folder / "project"
        project.mkdir()
        (project / "pyproject.toml").write_text("[tool.ortperf]\ncode = true\n")
        (project / "test_speed.py").write_text(real.test)
        if package == "fastembed":
            (project / "minilm").mkdir()
            (project / ".gitignore").write_text("minilm/\n")
            for name in (minilm.FLOAT, *minilm.TOKENIZER_FILES):
                minilm.write(name, project / "minilm" / Path(name).name)
        python = commands.new_environment(folder, "[cpu]")
        commands.install(folder, python, "--compile-bytecode", *real.packages.split())

        unpack(clone, f"{real.commit}~", package, project)
        commit_with_the_timer(project)
        commands.gate(project, python=python)  # only a baseline tells what downloaded model the old version had
        commands.commit(project)
        unpack(clone, real.commit, package, project)
        gate(f"{package} {real.commit}", project, real.truth, python=python)


def main(arguments):
    clones = {package: getattr(arguments, package) for package in REAL_COMMITS if getattr(arguments, package)}
    for package, clone in clones.items():
        gate_real(package, clone.resolve())
    if not clones:
        show_totals([gate_planted(name) for name in arguments.cases])


if __name__ == "__main__":
    parser = script.Parser(__doc__)
    parser.add_names("cases", planted_diffs.CASES)
    parser.add_argument("--fastembed", type=Path, metavar="CLONE")
    parser.add_argument("--faster-whisper", type=Path, metavar="CLONE")
    parser.run(main, tiny=["constant"])
