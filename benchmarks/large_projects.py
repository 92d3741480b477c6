"""What a replay of code costs in a large project.

    python benchmarks/large_projects.py [--other PYTHON]

`--other` is an interpreter that has another version of the plugin. The two then take turns on copies of each project.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import commands

APP = """
import pathlib, time

EDIT = {edit}

def work():
    time.sleep(0.001)
    with open(pathlib.Path(__file__).parent / "data" / "0.bin", "rb") as file:
        return len(file.read(100))
"""
TEST = "import app\n\ndef test_work(benchmark):\n    assert benchmark(app.work) == 100\n"
FLAGS = ("test_app.py", "--ort-code", "--ort-tolerance=50%", "--ort-json=report.json")


def data_set(folder):
    for number in range(1, 2001):
        (folder / "data" / f"{number}.bin").write_bytes(b"x" * 1_000_000)


def virtual_environment(folder):
    shutil.copytree(sysconfig.get_path("purelib"), folder / ".venv/lib/site-packages")
    (folder / ".venv/pyvenv.cfg").touch()


def tracked_files(folder):
    for number in range(50_000):
        (path := folder / "other" / str(number // 100) / f"{number}.txt").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(number))


PROJECTS = {
    "a small project": lambda folder: None,
    "an ignored data set of 2 GB": data_set,
    "a virtual environment": virtual_environment,
    "50,000 tracked files": tracked_files,
}


def commit(folder):
    identity = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@example.invalid", "-c", "gc.auto=0"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "base"]):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True, timeout=600)


def recorded(folder, fill, python):
    (folder / "data").mkdir(parents=True)
    (folder / "data/0.bin").write_bytes(b"x" * 1_000_000)
    (folder / ".gitignore").write_text("data/\n.venv/\n.cache/\n__pycache__/\nreport.json\n")
    (folder / "pyproject.toml").touch()
    (folder / "app.py").write_text(APP.format(edit=0))
    (folder / "test_app.py").write_text(TEST)
    fill(folder)
    commit(folder)
    commands.pytest(folder, *FLAGS, python=python)
    commit(folder)
    return folder


def replay_seconds(folder, python, edit):
    (folder / "app.py").write_text(APP.format(edit=edit))
    done, seconds = commands.pytest(folder, *FLAGS, python=python)
    (case,) = json.loads((folder / "report.json").read_text())["cases"]
    assert (case["verdict"], case["method"]) == ("ok", "replay"), done.stdout
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--other")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    pythons = [sys.executable, *filter(None, [arguments.other])]
    for name, fill in PROJECTS.items():
        with tempfile.TemporaryDirectory() as place:
            folders = [recorded(Path(place, str(index)), fill, python) for index, python in enumerate(pythons)]
            rounds = [
                [replay_seconds(folder, python, edit) for folder, python in zip(folders, pythons, strict=True)]
                for edit in range(1, arguments.rounds + 1)
            ]
        medians = "; ".join(f"{statistics.median(times):.2f} s" for times in zip(*rounds, strict=True))
        ratio = f"; ratio {statistics.median(ours / other for ours, other in rounds):.2f}" if arguments.other else ""
        print(f"{name}: {medians}{ratio}", flush=True)


if __name__ == "__main__":
    main()
