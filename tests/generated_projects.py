"""Projects that are built from independent choices, each with one pull request.

No clock is needed. The code gives its cost as a number, which the test reports, and a real change raises that from 1 to
2. So a pull request is `regressed` exactly if each side ran its own version.
"""

import dataclasses
import json
import os
import random
import shutil
import subprocess
import sysconfig
import textwrap
import venv
import zipfile
from pathlib import Path

from uv import find_uv_bin

# Each with the project's root, the folder that Python imports from, and the package.
LAYOUTS = {
    "flat": (".", ".", "app"),
    "src": (".", "src", "app"),
    "backend": (".", "backend", "app"),
    "namespace": (".", "libs/a/src", "acme.app"),
    "named baselines": (".", ".", "baselines"),
    "named perf": (".", ".", "app.perf"),
    "subproject": ("services/search", "services/search/src", "app"),
}
INSTALLS = ("pythonpath", "editable", "wheel", "copied")
PLACES = ("function", "constant", "data", "pin", "generated module", "generated model", "variable", "temporary file")
REACHES = ("directly", "a thread", "a child", "native code", "under load", "every 80th call")
CHANGES = ("real", "real", "harmless edit", "document")
PIN_FILES = {
    "requirements.txt": "costlib=={}\n",
    "deploy/env/pins.txt": "# for the runner\ncostlib == {}  # see the notes\n",
    "docker/Dockerfile": 'FROM python\nRUN pip install "costlib=={}"\n',
    "uv.lock": '[[package]]\nname = "costlib"\nversion = "{}"\n',
}

# Each defines `cost()`. The project's number stands where the braces are.
COSTS = {
    "function": "def cost():\n    return {}\n",
    "constant": "COST = {}\ndef cost():\n    return COST\n",
    "data": "import pathlib\ndef cost():\n    return int(pathlib.Path(__file__).with_name('cost.txt').read_text())\n",
    "pin": "import costlib\ndef cost():\n    return costlib.COST\n",
    "generated module": "from .generated import cost\n",
    "generated model": """
        import onnxruntime
        SESSION = onnxruntime.InferenceSession("model.onnx")
        def cost():
            return SESSION.get_modelmeta().version
        """,
    "variable": """
        import os
        os.environ.setdefault("APP_COST", "{}")
        def cost():
            return int(os.environ["APP_COST"])
        """,
    "temporary file": """
        import pathlib, tempfile
        FILE = pathlib.Path(tempfile.gettempdir(), "app-cost.txt")
        if not FILE.exists() or FILE.read_text() != "{0}":
            FILE.write_text("{0}")
        def cost():
            return int(FILE.read_text())
        """,
}
# Each defines `reach()`, which gives what `cost()` does, or 0 where it doesn't get that far.
WAYS = {
    "directly": "def reach():\n    return cost()\n",
    "a thread": """
        import concurrent.futures
        POOL = concurrent.futures.ThreadPoolExecutor(1)
        def reach():
            return POOL.submit(cost).result()
        """,
    "a child": """
        import os, subprocess, sys
        def reach():
            own = {name: os.environ[name] for name in ("ORT_DISABLE_TELEMETRY", "TMPDIR", "HOME")}
            own["PYTHONPATH"] = __file__.rsplit(os.sep, __name__.count(".") + 1)[0]
            script = f"from {__package__}.core import cost; print(cost())"
            return int(subprocess.check_output([sys.executable, "-P", "-c", script], env=own))
        """,
    "native code": """
        import ctypes
        LIBC = ctypes.CDLL(None)
        START = ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_void_p)(lambda nothing: cost())
        def reach():
            thread, result = ctypes.c_ulong(), ctypes.c_long()
            LIBC.pthread_create(ctypes.byref(thread), None, START, None)
            LIBC.pthread_join(thread, ctypes.byref(result))
            return result.value
        """,
    "under load": """
        import time
        RUNNING = []
        def reach():
            RUNNING.append(None)
            time.sleep(0.002)
            result = cost() if len(RUNNING) > 1 else 0
            RUNNING.pop()
            return result
        """,
    "every 80th call": """
        import itertools
        CALLS = itertools.count(1)
        def reach():
            return cost() if next(CALLS) % 80 == 0 else 0
        """,
}
SERVICE = """
from .core import cost
{way}
HIGHEST = [0]
def work():
    HIGHEST[0] = max(HIGHEST[0], reach())
    {last_line}
"""
# The base's test removes files of the user's, and the branch's doesn't.
HARM = """
    shutil.rmtree(os.path.expanduser("~/.app"), ignore_errors=True)
    shutil.rmtree("exports", ignore_errors=True)
"""
TEST = """
import os, shutil, pytest
from {package} import service

@pytest.mark.ort_gate(track={{"cost": "+0%"}}{callers})
def test_work(benchmark):{harm}
    benchmark.pedantic(service.work, rounds={rounds})
    benchmark.extra_info["cost"] = service.HIGHEST[0] or 1
"""
MAKERS = {
    "generated module": "open({path!r}, 'w').write('def cost():\\n    return {cost}\\n')\n",
    "generated model": """
        import onnx
        text = '<ir_version: 9, opset_import: ["": 17]> g (float x) => (float y) {{ y = Neg(x) }}'
        model = onnx.parser.parse_model(text)
        model.model_version = {cost}
        onnx.save(model, "model.onnx")
        """,
}


@dataclasses.dataclass(frozen=True)
class Choices:
    layout: str
    install: str
    place: str
    reach: str
    change: str
    has_a_baseline: bool
    has_build: bool
    base_does_harm: bool
    pin_file: str

    @classmethod
    def drawn(cls, seed):
        draw = random.Random(seed).choice
        lists = (list(LAYOUTS), INSTALLS, PLACES, REACHES, CHANGES, (True, False), (True, False), (True, False, False))
        return cls(*map(draw, lists), draw(list(PIN_FILES)))

    def __str__(self):
        extras = [name.replace("_", " ") for name, value in vars(self).items() if value is True]
        return ", ".join([self.layout, self.install, self.place, self.reach, self.change, *extras])


@dataclasses.dataclass(frozen=True)
class Outcome:
    status: int
    verdict: str
    kept_the_files: bool
    output: str

    def fault(self, choices):
        """None if the gate did what it should."""
        if not self.kept_the_files:
            return "the user's files were changed"
        if choices.change != "real":
            return "a harmless change failed" if self.status else None
        if self.status == 0:
            return "a real change was green"
        return None if self.verdict in ("regressed", "incomparable") else "the gate broke"


def write_wheel(folder, name, version, files):
    information = f"{name}-{version}.dist-info"
    files = files | {
        f"{information}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{information}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{information}/RECORD"] = "".join(f"{file},,\n" for file in (*files, f"{information}/RECORD"))
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for file, content in files.items():
            wheel.writestr(file, content)
    return path


class GeneratedProject:
    def __init__(self, choices, folder):
        self.choices, self.folder = choices, Path(folder)
        self.top, self.home = self.folder / "project", self.folder / "home"
        root, imports, self.package = LAYOUTS[choices.layout]
        self.root, self.imports = self.top / root, self.top / imports
        self.source = self.imports / self.package.replace(".", "/")
        self.python = self.folder / "venv/bin/python"
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(self.folder / "venv")}))
        kept = {name: os.environ[name] for name in ("PATH", "LANG") if name in os.environ}
        self.variables = kept | {
            "HOME": str(self.home),
            "TMPDIR": str(self.folder / "tmp"),
            "ORTPERF_CACHE": str(self.folder / "cache"),
            "ORTPERF_LOCKS": str(self.folder / "locks"),
            "ORT_DISABLE_TELEMETRY": "1",
            "UV_CACHE_DIR": str(self.folder / "uv"),
            "UV_FIND_LINKS": str(self.folder / "wheels"),
            "UV_OFFLINE": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTEST_ADDOPTS": "-p benchmark -p no:cacheprovider",
        }

    def pull_request(self):
        """Build the base and the branch, and gate the branch."""
        self._prepare_the_machine()
        self._write_version(is_the_base=True)
        self._run("git", "init", "-qb", "main", within=self.top)
        self._commit()
        self._build_and_install(cost=1)
        if self.choices.has_a_baseline:
            self._gate().check_returncode()
            self._commit()
        self._run("git", "switch", "-qc", "change")
        self._write_version(is_the_base=False)
        self._commit()
        self._build_and_install(cost=2 if self.choices.change == "real" else 1)
        self._write(self.home / ".app/notes.txt", "mine")
        self._write(self.root / "exports/report.csv", "mine")
        self._run(self.python, "-P", "-m", "pytest", "--benchmark-disable")
        before = self._users_files()
        done = self._gate("--ort-base=main", "--ort-changed", CI="true")
        report = self.folder / "report.json"
        verdicts = [case["verdict"] for case in json.loads(report.read_text())["cases"]] if report.exists() else []
        return Outcome(done.returncode, " ".join(verdicts), self._users_files() == before, done.stdout)

    def _prepare_the_machine(self):
        for name in ("home", "tmp"):
            (self.folder / name).mkdir(parents=True)
        venv.create(self.folder / "venv", symlinks=True)
        (self.packages / "outer.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
        for cost in (1, 2):
            write_wheel(self.folder / "wheels", "costlib", f"{cost}.0", {"costlib.py": f"COST = {cost}"})

    def _write_version(self, is_the_base):
        choices = self.choices
        change = None if is_the_base else choices.change
        cost = 2 if change == "real" else 1
        ignored = ("__pycache__/", ".benchmarks/", "dist/", "exports/", "generated.py", "*.onnx")
        self._write(self.top / ".gitignore", "\n".join(ignored))
        self._write(self.top / "README.md", "Now with more words." if change == "document" else "Words.")
        self._write(self.root / "pyproject.toml", self._settings())
        for folder in (self.source, self.source.parent)[: 2 if choices.layout == "named perf" else 1]:
            self._write(folder / "__init__.py", "")
        self._write(self.source / "core.py", textwrap.dedent(COSTS[choices.place]).format(cost))
        last_line = "return None" if change == "harmless edit" else "pass"
        self._write(
            self.source / "service.py", SERVICE.format(way=textwrap.dedent(WAYS[choices.reach]), last_line=last_line)
        )
        test = TEST.format(
            package=self.package,
            callers=", callers=2" if choices.reach == "under load" else "",
            harm=HARM if is_the_base and choices.base_does_harm else "",
            rounds=1 if choices.reach == "a child" else 2,
        )
        self._write(self.root / "tests/test_service.py", test)
        if choices.place == "data":
            self._write(self.source / "cost.txt", str(cost))
        elif choices.place == "pin":
            self._write(self.top / choices.pin_file, PIN_FILES[choices.pin_file].format(f"{cost}.0"))
        elif choices.place in MAKERS:
            path = os.path.relpath(self.source / "generated.py", self.root)
            self._write(
                self.root / "tools/make.py", textwrap.dedent(MAKERS[choices.place]).format(path=path, cost=cost)
            )

    def _settings(self):
        text = '[tool.ortperf]\ncode = true\ntolerance = "1000000%"\nmax-time = 0.01\n'
        if self.choices.has_build and self.choices.place in MAKERS:
            text += 'build = "python tools/make.py"\n'
        if self.choices.install == "pythonpath":
            text += f"[tool.pytest.ini_options]\npythonpath = [{os.path.relpath(self.imports, self.root)!r}]\n"
        return text

    def _build_and_install(self, cost):
        choices, install = self.choices, [find_uv_bin(), "pip", "install", "-q", "--reinstall", "--python", self.python]
        if choices.place in MAKERS:
            self._run(self.python, "tools/make.py")
        if choices.place == "pin":
            self._run(*install, f"costlib=={cost}.0")
        own = self.imports / self.package.partition(".")[0]
        files = [path for path in own.rglob("*") if path.suffix in (".py", ".txt")]
        if choices.install == "editable":
            (self.packages / "app.pth").write_text(str(self.imports))
        elif choices.install == "wheel":
            contents = {path.relative_to(self.imports).as_posix(): path.read_text() for path in files}
            self._run(*install, write_wheel(self.root / "dist", "caseapp", "1.0", contents))
        elif choices.install == "copied":
            shutil.rmtree(self.folder / "deployed", ignore_errors=True)
            for path in files:
                self._write(self.folder / "deployed" / path.relative_to(self.imports), path.read_text())
            self.variables["PYTHONPATH"] = str(self.folder / "deployed")

    def _write(self, path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        # Python takes a file for unchanged if it has the same size and was written in the same second.
        shutil.rmtree(path.parent / "__pycache__", ignore_errors=True)
        path.write_text(text)

    def _run(self, *command, within=None, check=True, **variables):
        done = subprocess.run(
            list(map(str, command)),
            cwd=within or self.root,
            env=self.variables | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
        )
        assert done.returncode == 0 or not check, done.stdout
        return done

    def _commit(self):
        self._run("git", "add", "-A", within=self.top)
        self._run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-qm", "change")

    def _gate(self, *flags, **variables):
        (self.folder / "report.json").unlink(missing_ok=True)
        command = [self.python, "-P", "-m", "pytest", "-q", "-p", "ortperf", "--benchmark-disable"]
        return self._run(*command, f"--ort-json={self.folder / 'report.json'}", *flags, check=False, **variables)

    def _users_files(self):
        paths = [path for folder in (self.top, self.home, self.folder / "tmp") for path in folder.rglob("*")]
        return {
            path: path.read_bytes()
            for path in paths
            if path.is_file() and {".git", "__pycache__"}.isdisjoint(path.parts)
        }
