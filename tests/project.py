"""A user's project, driven through the real pytest and the real command."""

import contextlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import onnx

from pytest_ortperf.cli.main import main
from tests import graphs

ONE_CASE = ("--ort-model=model.onnx", "--ort-threads=1")


@dataclass
class Ran:
    code: int
    text: str
    report: dict | None = None

    @property
    def cases(self):
        assert self.report is not None, self.text
        return {case["id"]: case for case in self.report["cases"]}

    @property
    def case(self):
        assert len(self.cases) == 1, self.text
        return next(iter(self.cases.values()))

    @property
    def outcome(self):
        return self.code, self.case["verdict"], self.case["method"]

    @property
    def outcome_and_ratio(self):
        """The ratio is exact only on a scripted clock."""
        return *self.outcome, self.case["ratio"]

    def refused(self, *phrases):
        assert self.code == 4, self.text
        assert "Traceback" not in self.text
        for phrase in phrases:
            assert phrase in self.text, self.text
        return True


class Project:
    def __init__(self, pytester, monkeypatch, outside):
        self._pytester, self._monkeypatch = pytester, monkeypatch
        self.root, self.outside, self.cache = pytester.path / "project", outside, outside / "cache"
        self.write("pyproject.toml", "")
        self.enter(self.root)

    def enter(self, folder):
        self._monkeypatch.chdir(folder)

    def setenv(self, **variables):
        for name, value in variables.items():
            self._monkeypatch.setenv(name, str(value))

    def add_to_pythonpath(self, folder):
        self._monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)

    def script_the_clock(self):
        """For the sides of tests of code. tests/scripted_clock.py says how it works."""
        folder = self.outside / "clock"
        folder.mkdir(exist_ok=True)
        shutil.copy(Path(__file__).with_name("scripted_clock.py"), folder / "sitecustomize.py")
        self.add_to_pythonpath(folder)
        # A slowdown is traced for a second of real time, to average out noise that these calls don't have.
        self._monkeypatch.setattr("pytest_ortperf.targets.code.why.profiles._MOST_ROUNDS", 3)

    def load_plugins(self, *names):
        """Those that tests don't get unless they ask."""
        self.setenv(PYTEST_ADDOPTS=re.sub(f"-p no:({'|'.join(names)})", "", os.environ["PYTEST_ADDOPTS"]))

    def write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        # Python takes a file for unchanged if it has the same size and was written in the same second.
        shutil.rmtree(path.parent / "__pycache__", ignore_errors=True)
        if isinstance(content, onnx.ModelProto):
            content = content.SerializeToString()
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return path

    def model(self, cost=1.0, name="model.onnx", **details):
        return self.write(name, graphs.costing(cost, **details))

    def tests(self, source, name="test_it.py"):
        return self.write(name, "import numpy as np\nimport pytest\n" + textwrap.dedent(source))

    def settings(self, text):
        self.write("pyproject.toml", "[tool.ortperf]\n" + textwrap.dedent(text))

    def pytest(self, *arguments, separately=False, report=True, prefix=()):
        path = self.outside / "report.json"
        path.unlink(missing_ok=True)
        arguments = [*map(str, arguments), *([f"--ort-json={path}"] if report else [])]
        if separately:
            result = self._pytester.run(*prefix, sys.executable, "-m", "pytest", *arguments, timeout=280)
        else:
            result = self._pytester.runpytest_inprocess(*arguments)
        text = "\n".join([*result.outlines, *result.errlines])
        return Ran(int(result.ret), text, json.loads(path.read_text()) if path.exists() else None)

    def gate(self, *arguments, **how):
        return self.pytest(*ONE_CASE, *arguments, **how)

    def ids(self, *arguments):
        ran = self.pytest("--collect-only", "-q", *arguments, report=False)
        assert ran.code == 0, ran.text
        return [line for line in ran.text.splitlines() if line.endswith("]")]

    def ortperf(self, *arguments, separately=False):
        if separately:
            result = self._pytester.run(sys.executable, "-m", "pytest_ortperf.cli", *map(str, arguments), timeout=280)
            return Ran(int(result.ret), "\n".join([*result.outlines, *result.errlines]))
        output = io.StringIO()
        with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
            code = main([str(argument) for argument in arguments])
        return Ran(code, output.getvalue())

    def baseline_path(self, owner="model.onnx"):
        return self.root / "baselines" / f"{owner}.json"

    def records(self, owner="model.onnx"):
        return json.loads(self.baseline_path(owner).read_text())["cases"]

    def record(self, owner="model.onnx"):
        (record,) = self.records(owner).values()
        return record

    @contextlib.contextmanager
    def editing(self, owner="model.onnx"):
        """The file's only record, to be changed in place."""
        document = json.loads(self.baseline_path(owner).read_text())
        yield next(iter(document["cases"].values()))
        self.baseline_path(owner).write_text(json.dumps(document, indent=2, sort_keys=True))

    def snapshot(self):
        paths = (path for path in self.root.rglob("*") if not {".git", "__pycache__"} & set(path.parts))
        return {path: path.read_bytes() for path in paths if path.is_file()}

    def forget_cache(self):
        shutil.rmtree(self.cache, ignore_errors=True)

    def git(self, *arguments, check=True):
        command = ["git", "-c", "init.defaultBranch=main", *map(str, arguments)]
        done = subprocess.run(command, cwd=self.root, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout.strip()

    def commit(self, message="change"):
        if not (self.root / ".git").exists():
            self.git("init")
        self.git("add", "-A")
        self.git("commit", "--allow-empty", "-m", message)
        return self.git("rev-parse", "HEAD")

    def clone(self, *options):
        """Go on in a fresh clone, with an empty cache, as CI does."""
        target = self.root.with_name(self.root.name + "-clone")
        self.git("clone", *options, self.root.as_uri(), target)
        self.root = target
        self.enter(target)
        self.forget_cache()
        self.setenv(CI="true")
