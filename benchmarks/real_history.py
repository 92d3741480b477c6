"""Thirty consecutive commits of qdrant/fastembed, each gated as a pull request.

    git clone https://github.com/qdrant/fastembed
    python benchmarks/real_history.py fastembed

The project gets four benchmark tests and a baseline. Each commit is then a branch, with the packages of its lock file.
A branch that fails accepts its slowdown, as its author would. Every branch is squashed onto main.
A tiny run makes a stand-in for the clone, with two commits.
"""

import shutil
import tomllib
from pathlib import Path

import commands
import minilm
import script
from packaging.markers import Marker

BEFORE_THE_FIRST = script.size("533b54c", tiny="HEAD~")
COUNT = 30
PULL_REQUEST = ("--ort-changed", "--ort-base=HEAD~")
TESTS = """
import pytest
from fastembed import TextEmbedding
from fastembed.common.utils import remove_non_alphanumeric

pytestmark = pytest.mark.ort_code
TEXT = "Where is the nearest station? "

@pytest.fixture(scope="session")
def model():
    return TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", specific_model_path="minilm")

def test_query(benchmark, model):
    benchmark(lambda: list(model.query_embed(TEXT)))

def test_passage(benchmark, model):
    benchmark(lambda: list(model.embed([TEXT * 20])))

def test_listing(benchmark):
    benchmark(TextEmbedding.list_supported_models)

def test_cleaning(benchmark):
    benchmark(remove_non_alphanumeric, TEXT * 100)
"""
NOT_FROM_THE_CLONE = ("baselines", "minilm", "bench", ".git", ".cache")

STAND_IN_FILES = {
    "pyproject.toml": """
[project]
name = "stand-in"
version = "1.0"

[build-system]
requires = ["uv_build>=0.8,<1"]
build-backend = "uv_build"
""",
    "poetry.lock": """
[[package]]
name = "colorama"
version = "0.4.6"
groups = ["main"]
markers = { main = "sys_platform == 'win32'" }
""",
}
STAND_IN_TESTS = """
import pytest, stand_in

@pytest.mark.ort_code
def test_work(benchmark):
    benchmark(stand_in.work)
"""


def make_stand_in(clone):
    (clone / "src/stand_in").mkdir(parents=True)
    for name, text in STAND_IN_FILES.items():
        (clone / name).write_text(text)
    for count in (100, 101):
        (clone / "src/stand_in/__init__.py").write_text(f"def work():\n    return sum(range({count}))\n")
        commands.commit(clone)


def check_out(clone, commit, project, python):
    """Make the project's files those of the commit, install it with its packages, and commit that."""
    for path in project.iterdir():
        if path.name in NOT_FROM_THE_CLONE:
            continue
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    commands.git(clone, "archive", f"--output={project.parent / 'tree.tar'}", commit)
    shutil.unpack_archive(project.parent / "tree.tar", project)
    with (project / ".gitignore").open("a") as file:
        file.write("\nminilm/\n")

    lock_file = project / "poetry.lock"
    locked = ["--no-deps", *pins_in(lock_file)] if lock_file.exists() else []
    commands.install(project, python, "--compile-bytecode", "-e", ".", *locked)
    commands.commit(project)


def pins_in(lock_file):
    for package in tomllib.loads(lock_file.read_text())["package"]:
        marker = package.get("markers")
        if isinstance(marker, dict):
            marker = marker.get("main")
        if "main" in package["groups"] and (not marker or Marker(marker).evaluate()):
            yield f"{package['name']}=={package['version']}"


def gate(project, python, *flags):
    """Any verdict is a result here, even `error`."""
    done, seconds = commands.pytest(project, "bench", "--ort-json=report.json", *flags, python=python)
    return done.returncode, commands.reported_cases(project), seconds


def accept(project, python):
    gate(project, python, *PULL_REQUEST, "--ort-update")
    status, _, _ = gate(project, python, *PULL_REQUEST)
    changed = commands.git(project, "diff", "--shortstat", "--", "baselines").strip()
    print(f"    after an update it exits {status}: {changed}", flush=True)
    commands.commit(project)


def gate_each_commit(clone, project, python):
    log = commands.git(clone, "log", "--reverse", "--first-parent", "--format=%h %s", f"{BEFORE_THE_FIRST}..HEAD")
    lines = log.splitlines()[:COUNT]
    all_cases = []
    total_s = 0
    for line in lines:
        check_out(clone, line.split()[0], project, python)
        status, cases, seconds = gate(project, python, *PULL_REQUEST)
        all_cases += cases
        total_s += seconds
        print(f"{line[:60]:60} {seconds:4.0f} s {commands.tally(cases)}", flush=True)
        if status:
            print(*(f"    {commands.first_line(case)}" for case in cases if case["failed"]), sep="\n")
            accept(project, python)
    print(f"{len(lines)} pull requests: {total_s / 60:.1f} minutes, {commands.tally(all_cases)}")


def main(arguments):
    clone = arguments.clone.resolve()
    if script.IS_TINY:
        make_stand_in(clone)
    with script.temporary_folder() as folder:
        project = folder / "project"
        (project / "minilm").mkdir(parents=True)
        for name in (minilm.FLOAT, *minilm.TOKENIZER_FILES):
            minilm.write(name, project / "minilm" / Path(name).name)
        (project / "bench").mkdir()
        (project / "bench/test_speed.py").write_text(script.size(TESTS, tiny=STAND_IN_TESTS))
        python = commands.new_environment(folder)

        check_out(clone, BEFORE_THE_FIRST, project, python)
        print(f"a plain run: {commands.plain_seconds(project, 'bench', python=python):.0f} s")
        gate(project, python)
        commands.commit(project)
        gate_each_commit(clone, project, python)

        status, cases, seconds = gate(project, python, script.size("--ort-drift=10%", tiny="--ort-drift=900%"))
        print(f"main, against its baseline: exit {status} in {seconds:.0f} s")
        for case in cases:
            print(case["message"])


if __name__ == "__main__":
    parser = script.Parser(__doc__)
    parser.add_argument("clone", type=Path)
    parser.run(main, tiny=["clone"])
