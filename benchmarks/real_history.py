"""Twenty consecutive commits of a real project, each gated as a pull request by the workflow of `ortperf init`.

    git clone https://github.com/SYSTRAN/faster-whisper
    python benchmarks/real_history.py faster-whisper faster-whisper

The second argument is the clone. The project gets some benchmark tests, and `ortperf init`. Each of its next commits
is then a branch. The job's own shell steps run on that, in a fresh clone, with the project's own requirements. When a
job fails, its author runs the comment's command, and each such step is counted. The branch is then squashed onto main.

A tiny run makes a stand-in for the clone, with two commits, and leaves out the step that installs.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import commands
import minilm
import script
import yaml

COUNT = 20
TEST_FILE = "bench/test_speed.py"
# A job whose branch changes none of these keeps the environment of the one before, which would come out the same.
REQUIREMENTS = ("requirements*.txt", "setup.py", "pyproject.toml", "*.lock")


class Upstream(NamedTuple):
    last_commit: str
    tests: str
    also_needs: tuple = ()
    """Requirements that it doesn't state, and that its old commits need with today's releases of the others."""


PROJECTS = {
    "faster-whisper": Upstream(
        "65882ee",
        """
import pytest
from faster_whisper import decode_audio
from faster_whisper.feature_extractor import FeatureExtractor
from faster_whisper.vad import get_speech_timestamps

SPEECH = "tests/data/jfk.flac"

@pytest.fixture(scope="session")
def audio():
    return decode_audio(SPEECH)

def test_decoding(benchmark):
    benchmark(decode_audio, SPEECH)

def test_features(benchmark, audio):
    benchmark(FeatureExtractor(), audio)

def test_voice_detection(benchmark, audio):
    assert benchmark(get_speech_timestamps, audio)
""",
        also_needs=("requests", "av==15.1.0"),
    ),
    "fastembed": Upstream(
        "c48247f",
        """
import os
import pytest
from fastembed import TextEmbedding
from fastembed.common.utils import remove_non_alphanumeric

TEXT = "Where is the nearest station? "

@pytest.fixture(scope="session")
def model():
    return TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", specific_model_path=os.environ["MINILM"])

def test_query(benchmark, model):
    benchmark(lambda: list(model.query_embed(TEXT)))

def test_passage(benchmark, model):
    benchmark(lambda: list(model.embed([TEXT * 20])))

def test_listing(benchmark):
    benchmark(TextEmbedding.list_supported_models)

def test_cleaning(benchmark):
    benchmark(remove_non_alphanumeric, TEXT * 100)
""",
    ),
}
STAND_IN = Upstream("HEAD", "import stand_in\n\ndef test_work(benchmark):\n    benchmark(stand_in.work)\n")
TINY_FLAGS = " ".join(("-o pythonpath=.", *commands.TINY_GATE))


def make_stand_in(clone):
    clone.mkdir()
    for count in (100, 101):
        (clone / "stand_in.py").write_text(f"def work():\n    return sum(range({count}))\n")
        (clone / ".gitignore").unlink(missing_ok=True)
        commands.commit(clone)


class Job(NamedTuple):
    status: int
    cases: list
    comment: str
    installing_s: float
    gate_s: float


class Runner:
    """Stands in for GitHub's. It runs the workflow's shell steps, and keeps the gate's cache between jobs."""

    def __init__(self, folder):
        self._folder = folder
        self.checkout = folder / "checkout"
        self._installed = None
        self._variables = commands.environment(folder) | {
            "POETRY_VIRTUALENVS_PATH": str(folder / "python/poetry"),
            "GITHUB_PATH": str(folder / "path"),
            "GITHUB_OUTPUT": os.devnull,
            "MINILM": str(folder / "minilm"),
        }
        self._variables.pop("VIRTUAL_ENV", None)
        if script.IS_TINY:
            self._variables["PYTEST_ADDOPTS"] = TINY_FLAGS
            (folder / "path").write_text(os.path.dirname(sys.executable))
        else:  # so that the workflow can install the plugin by its name
            commands.run(script.ROOT, sys.executable, "-m", "uv", "build", "--wheel", "-o", folder / "wheels")
            self._variables["PIP_FIND_LINKS"] = str(folder / "wheels")

    def shell(self, folder, text, **variables):
        """With the project's environment first on the PATH."""
        path = [*reversed((self._folder / "path").read_text().splitlines()), os.environ["PATH"]]
        variables = self._variables | {"PATH": os.pathsep.join(path)} | variables
        command = ["bash", "-eo", "pipefail", "-c", text]
        return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=3600)

    def install(self, text):
        """In the checkout."""
        requirements = [text, commands.git(self.checkout, "ls-files", "--stage", *REQUIREMENTS)]
        if script.IS_TINY or requirements == self._installed:
            return
        shutil.rmtree(self._folder / "python", ignore_errors=True)
        commands.run(self._folder, sys.executable, "-m", "uv", "venv", "--seed", "--python", sys.executable, "python")
        (self._folder / "path").write_text(f"{self._folder / 'python/bin'}\n")
        succeeded(self.shell(self.checkout, text))
        self._installed = requirements

    def clone(self, project):
        shutil.rmtree(self.checkout, ignore_errors=True)
        commands.git(self._folder, "clone", project, self.checkout)

    def run(self, project, name):
        """One job of the workflow, on the project's current branch."""
        self.clone(project)
        workflow = yaml.safe_load((self.checkout / ".github/workflows/ortperf.yml").read_text())
        *_, installing, gating = workflow["jobs"][name]["steps"]
        began = time.perf_counter()
        self.install(installing["run"])
        installed = time.perf_counter()

        steps = yaml.safe_load((self.checkout / gating["uses"] / "action.yml").read_text())["runs"]["steps"]
        commands_of = {step.get("name"): step.get("run") for step in steps}
        summary = self._folder / "summary.md"
        summary.write_text("")
        variables = {"CI": "true", "ARGUMENTS": gating["with"]["arguments"], "NAME": "ortperf"}
        variables |= {"GITHUB_STEP_SUMMARY": str(summary), "GITHUB_BASE_REF": "main" if name == "gate" else ""}
        gate = self.shell(self.checkout, commands_of["Run the gate"], **variables)
        succeeded(self.shell(self.checkout, commands_of["Show the report"], **variables))
        report = self.checkout / "ortperf-report.json"
        if not report.exists():
            succeeded(gate)
        cases = json.loads(report.read_text())["cases"]
        return Job(gate.returncode, cases, summary.read_text(), installed - began, time.perf_counter() - installed)


def succeeded(done):
    if done.returncode:
        raise SystemExit(f"{done.args[-1]} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done


def commit(project, message):
    commands.git(project, "add", "--all")
    commands.git(project, "commit", "--allow-empty", "-m", message)


def set_up(clone, first, upstream, project, runner):
    """As a maintainer would: install the project and the plugin, write some tests, and run `ortperf init`."""
    commands.git(project.parent, "clone", "--no-checkout", clone, project)
    commands.git(project, "switch", "--force-create", "main", f"{first}~")
    commands.git(project, "remote", "remove", "origin")
    (project / "bench").mkdir()
    (project / TEST_FILE).write_text(upstream.tests)
    if upstream.also_needs:
        (project / "requirements-dev.txt").write_text("\n".join(upstream.also_needs))
    commit(project, "Add benchmarks")

    runner.clone(project)
    runner.install(shlex.join(["pip", "install", "-e", ".", "pytest-ortperf", *upstream.also_needs]))
    began = time.perf_counter()
    succeeded(runner.shell(runner.checkout, "python -m pytest bench -p no:ortperf", PYTEST_ADDOPTS=""))
    print(f"a plain run: {time.perf_counter() - began:.0f} s")
    began = time.perf_counter()
    printed = succeeded(runner.shell(runner.checkout, "ortperf init --yes --ci=github bench")).stdout
    print(f"ortperf init: {time.perf_counter() - began:.0f} s", *re.findall("Left out.*", printed), flush=True)
    commit(runner.checkout, "Set the gate up")
    commands.git(project, "pull", runner.checkout, "main")


def until_green(project, runner, label):
    """Returns the pull request's jobs. After a failure, its author does as the comment says, once."""
    job = runner.run(project, "gate")
    print(f"{label[:60]:60} {job.installing_s:4.0f} s + {job.gate_s:3.0f} s {commands.tally(job.cases)}", flush=True)
    if not job.status:
        return [job]
    print(*(f"    {commands.first_line(case)}" for case in job.cases if case["failed"]), sep="\n")
    accepting = re.search(r"(?m)^ortperf baselines accept .*", job.comment)
    if not accepting:
        raise SystemExit(f"The comment has no way to green:\n{job.comment}")
    succeeded(runner.shell(project, accepting[0]))
    commit(project, "Accept it")
    again = runner.run(project, "gate")
    print(f"    a step: the comment's command, and a commit. The job then exits with {again.status}.", flush=True)
    return [job, again]


def main(arguments):
    clone = arguments.clone.resolve()
    upstream = script.size(PROJECTS[arguments.project], tiny=STAND_IN)
    if script.IS_TINY:
        make_stand_in(clone)
    count = script.size(COUNT, tiny=1)
    log = ["log", "--reverse", "--first-parent", f"-{count}", "--format=%h %s", upstream.last_commit]
    lines = commands.git(clone, *log).splitlines()

    with script.temporary_folder() as folder:
        project = folder / "project"
        runner = Runner(folder)
        if "MINILM" in upstream.tests:
            (folder / "minilm").mkdir()
            for name in (minilm.FLOAT, *minilm.TOKENIZER_FILES):
                minilm.write(name, folder / "minilm" / Path(name).name)
        set_up(clone, lines[0].split()[0], upstream, project, runner)

        requests = []
        for line in lines:
            commands.git(project, "switch", "--force-create", "branch")
            commands.git(project, "cherry-pick", "--mainline=1", line.split()[0])
            requests.append(until_green(project, runner, line))
            commands.git(project, "switch", "main")
            commands.git(project, "merge", "--squash", "branch")
            commit(project, line)

        jobs = [job for request in requests for job in request]
        verdicts = commands.tally(case for request in requests for case in request[0].cases)
        print(f"{len(lines)} pull requests: {sum(job.gate_s for job in jobs) / 60:.1f} minutes, {verdicts}")
        print(f"installing: {sum(job.installing_s for job in jobs) / 60:.1f} minutes")
        print(f"steps by a person: {len(jobs) - len(requests)}")

        drift = runner.run(project, "drift")
        print(f"main, against its baseline: exit {drift.status} in {drift.gate_s:.0f} s")
        print(*(f"{case['id']}: {commands.first_line(case)}" for case in drift.cases), sep="\n")


if __name__ == "__main__":
    parser = script.Parser(__doc__)
    parser.add_argument("project", choices=list(PROJECTS))
    parser.add_argument("clone", type=Path)
    parser.run(main, tiny=["fastembed clone"])
