"""What a replay of code costs in a large project.

    python benchmarks/large_projects.py [--other PYTHON]

`--other` is an interpreter that has another version of the plugin. The two then take turns on copies of each project.
"""

import shutil
import statistics
import sys
import sysconfig
from pathlib import Path

import commands
import script

APP = """
import pathlib, time

EDIT = {edit}

def work():
    time.sleep(0.001)
    with open(pathlib.Path(__file__).parent / "data" / "0.bin", "rb") as file:
        return len(file.read(100))
"""
TEST = "import app\n\ndef test_work(benchmark):\n    assert benchmark(app.work) == 100\n"
FLAGS = ("test_app.py", "--ort-code", "--ort-tolerance=50%")
DATA_FILES = script.size(2000, tiny=1)
TRACKED_FILES = script.size(50_000, tiny=1)
PACKAGES = Path(sysconfig.get_path("purelib"), script.size(".", tiny="pluggy"))


def data_set(folder):
    for number in range(1, DATA_FILES + 1):
        (folder / "data" / f"{number}.bin").write_bytes(b"x" * 1_000_000)


def virtual_environment(folder):
    shutil.copytree(PACKAGES, folder / ".venv/lib/site-packages")
    (folder / ".venv/pyvenv.cfg").touch()


def tracked_files(folder):
    for number in range(TRACKED_FILES):
        path = folder / "other" / str(number // 100) / f"{number}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(number))


# What each has, beside the test.
PROJECTS = {
    "a small project": [],
    "an ignored data set of 2 GB": [data_set],
    "a virtual environment": [virtual_environment],
    "50,000 tracked files": [tracked_files],
}
TINY_PROJECTS = {"a little of each": [data_set, virtual_environment, tracked_files]}


def record(folder, additions, python):
    (folder / "data").mkdir(parents=True)
    (folder / "data/0.bin").write_bytes(b"x" * 1_000_000)
    (folder / ".gitignore").write_text("data/\n.venv/\n")
    (folder / "pyproject.toml").touch()
    (folder / "app.py").write_text(APP.format(edit=0))
    (folder / "test_app.py").write_text(TEST)
    for add in additions:
        add(folder)
    commands.commit(folder)
    commands.gate(folder, *FLAGS, python=python)
    commands.commit(folder)


def replay_seconds(folder, python, edit):
    (folder / "app.py").write_text(APP.format(edit=edit))
    (case,), seconds = commands.gate(folder, *FLAGS, python=python)
    assert case["method"] == "replay", case["message"]
    assert case["verdict"] == "ok" or script.IS_TINY, case["message"]
    return seconds


def main(arguments):
    pythons = [sys.executable]
    if arguments.other:
        pythons.append(arguments.other)
    for name, additions in script.size(PROJECTS, tiny=TINY_PROJECTS).items():
        with script.temporary_folder() as place:
            copies = {place / str(index): python for index, python in enumerate(pythons)}
            for folder, python in copies.items():
                record(folder, additions, python)
            rounds = [
                [replay_seconds(folder, python, edit) for folder, python in copies.items()]
                for edit in range(1, arguments.rounds + 1)
            ]
        figures = [f"{statistics.median(times):.2f} s" for times in zip(*rounds, strict=True)]
        if arguments.other:
            figures.append(f"ratio {statistics.median(ours / theirs for ours, theirs in rounds):.2f}")
        print(f"{name}: {'; '.join(figures)}", flush=True)


if __name__ == "__main__":
    parser = script.Parser(__doc__)
    parser.add_argument("--other")
    parser.add_argument("--rounds", type=int, default=5)
    parser.run(main, tiny=["--rounds 1"])
