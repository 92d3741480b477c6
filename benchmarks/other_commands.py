"""How long each command takes that measures nothing, on a small project and on a large one.

    python benchmarks/other_commands.py [--models 10 500] [--commits 300]

Each model is a copy of one, with a baseline of its own. Each commit changes five of those baselines.
"""

import json
import shutil
import sys
from pathlib import Path

import commands
import planted
import script

GATE = "pytest --ort-model=models --ort-threads=1"
COMMANDS = (
    "ortperf --help",
    f"{GATE} --collect-only",
    f"{GATE} --ort-changed --ort-base=HEAD~1",
    "ortperf baselines list",
    "ortperf baselines diff first",
    "ortperf baselines prune",
    "ortperf history",
    "ortperf history models/0.onnx",
    "ortperf history --html history.html",
    "ortperf report large.json --markdown report.md",
    "ortperf report large.json --html report.html",
    "ortperf baselines accept large.json",
)
CHANGED_IN_A_COMMIT = 5


def new_project(folder, models, commits):
    commands.new_project(folder)
    first = planted.write(folder / "models/0.onnx", "loop", 40, 0)
    commands.gate_models(folder, [1])
    planted.write(first, "loop", 60, 1)
    commands.gate_models(folder, [1], "--ort-update")
    report = json.loads((folder / "report.json").read_text())
    case = json.dumps(report["cases"][0])
    baseline = (folder / "baselines/models/0.onnx.json").read_text()
    for number in range(1, models):
        shutil.copy(first, folder / f"models/{number}.onnx")
        (folder / f"baselines/models/{number}.onnx.json").write_text(renamed(baseline, number))
    report["cases"] = [json.loads(renamed(case, number)) for number in range(models)]
    (folder / "large.json").write_text(json.dumps(report))
    commands.commit(folder)
    commands.git(folder, "tag", "first")
    for commit in range(commits):
        for number in range(commit * CHANGED_IN_A_COMMIT, (commit + 1) * CHANGED_IN_A_COMMIT):
            make_slower(folder / f"baselines/models/{number % models}.onnx.json")
        commands.commit(folder)


def renamed(text, number):
    return text.replace("models/0.onnx", f"models/{number}.onnx")


def make_slower(path):
    baseline = json.loads(path.read_text())
    (record,) = baseline["cases"].values()
    record["lineage"]["level"] *= 1.03
    path.write_text(json.dumps(baseline, indent=2))


def seconds_of(command, folder):
    program, *arguments = command.split()
    _, seconds = commands.run(folder, Path(sys.executable).with_name(program), *arguments)
    return seconds


def main(arguments):
    with script.temporary_folder() as place:
        folders = [place / str(models) for models in arguments.models]
        for folder, models in zip(folders, arguments.models, strict=True):
            new_project(folder, models, max(1, arguments.commits * models // max(arguments.models)))
        for command in COMMANDS:
            cells = " | ".join(f"{seconds_of(command, folder):.2f} s" for folder in folders)
            print(f"| `{command}` | {cells} |", flush=True)


if __name__ == "__main__":
    parser = script.Parser(__doc__)
    parser.add_argument("--models", type=int, nargs="+", default=[10, 500])
    parser.add_argument("--commits", type=int, default=300, help="of the largest project; the others have fewer")
    parser.run(main, tiny=["--models 2 --commits 1"])
