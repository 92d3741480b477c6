"""Whether `ortperf tune --variants` picks the fastest file that is good enough, on three real models.

    python benchmarks/shipping.py [minilm] [rapidocr] [resnet] [--runs N] [--olive PYTHON]

It needs safetensors, scikit-image and rapidocr-onnxruntime. `--olive` is an interpreter that has olive-ai.

Each run is the whole command. The truth is a paired sweep, at every setting, of every file that any run made and found
good enough: see truth.py. Each pick's quality is checked again here, with best.py and none of the tuner's code.
"""

import contextlib
import json
import os
import runpy
import shutil
import statistics
from pathlib import Path

import commands
import numpy as np
import script
import shipping_projects
import truth
from shipping_projects import MODEL

from pytest_ortperf.system.files import sha256_of

RESULTS = Path("ortperf-result")
TUNER_FLAGS = script.size([], tiny=["--threads=1"])


def quality_loss(model, create_session):
    """The share by which the score falls; or, in a project that has none, the share of classes that change."""
    import onnxruntime as ort

    reference = ort.InferenceSession(MODEL)
    session = create_session(str(model))
    if Path("quality.py").exists():
        score = runpy.run_path("quality.py")["score"]
        return 1 - score(session) / score(reference)
    changed = []
    for index in range(0, shipping_projects.SAMPLES, 2):  # the others were for calibration
        feed = dict(np.load(f"samples/{index}.npz"))
        wanted, got = (each.run(None, feed)[0].argmax() for each in (reference, session))
        changed.append(wanted != got)
    return statistics.fmean(changed)


def kept(path):
    """A copy that the next run won't replace. Runs that make the same bytes share one."""
    if Path(path) == Path(MODEL):
        return MODEL
    copy = Path("kept", f"{sha256_of(Path(path))[:6]}-{Path(path).name}")
    copy.parent.mkdir(exist_ok=True)
    if not copy.exists():
        shutil.copy(path, copy)
    return copy.as_posix()


def by_olive(project, python):
    """The files that `olive optimize` makes for the CPU, at each precision."""
    os.environ["OLIVE_DISABLE_TELEMETRY"] = "1"
    made = []
    for precision in ("fp32", "int8", "int4"):
        folder = project / f"olive-{precision}"
        command = ["-m", "olive", "optimize", "--disable_telemetry", "-m", MODEL, "--device", "cpu"]
        command += ["--provider", "CPUExecutionProvider"]
        done, _ = commands.run(project, python, *command, "--precision", precision, "-o", folder, statuses=(0, 1, 2))
        models = sorted(folder.rglob("*.onnx"))
        if models:
            made.append(models[0].relative_to(project).as_posix())
        else:
            print(f"  olive made no {precision} file: {(done.stdout + done.stderr).strip().splitlines()[-1][:200]}")
    return made


def measure(name, project, arguments):
    import onnxruntime as ort

    flags = shipping_projects.PROJECTS[name](project)
    limit = float(flags[-1].rpartition("=")[2].rstrip("%")) / 100
    picks, seconds, losses = [], [], []
    files = {MODEL}
    for _ in range(arguments.runs):
        tuned = commands.tune(project, MODEL, "--variants", *flags, *TUNER_FLAGS)
        entries = json.loads((RESULTS / "latencies.json").read_text())
        pick = next(entry for entry in entries if entry.get("recommended"))
        picks.append((kept(pick["model"]), pick["configuration"]))
        seconds.append(tuned.seconds)
        losses.append(quality_loss(pick["model"], runpy.run_path(RESULTS / "best.py")["create_session"]))
        files |= {kept(entry["model"]) for entry in entries if entry.get("within_quality")}
        print(
            f"  {pick['label']} with {pick['configuration']}: {tuned.seconds:.0f} s, loses {losses[-1]:.2%}", flush=True
        )

    olives = by_olive(project, arguments.olive) if arguments.olive else []
    for path in list(olives):
        loss = quality_loss(path, ort.InferenceSession)
        print(f"  {path} loses {loss:.2%}")
        if loss > limit:
            olives.remove(path)

    with truth.sweeping(MODEL, sorted(files - {MODEL}) + olives, {"inputs": ["samples"]}) as sweep:
        picked = [sweep.candidate(*pick) for pick in picks]
        sweep.sweep()
        sweep.finals([*picked, *map(sweep.best_of, [MODEL, *olives])], truth.FINALS)
        gaps = [sweep.gap(candidate) for candidate in picked]
        typical_ms = statistics.median(map(sweep.ranking.cost_ms, picked))
        print(f"{name}: {len(sweep.ranking.ranked())} candidates; the best is {sweep.best().title}")
        print(f"  within 3% in {sum(gap <= 0.03 for gap in gaps)} of {len(gaps)}:", [f"{gap:+.1%}" for gap in gaps])
        print(f"  over the limit on quality: {sum(loss > limit + 1e-9 for loss in losses)} of {len(losses)}")
        for path in (MODEL, *olives):
            print(f"  {sweep.ranking.cost_ms(sweep.best_of(path)) / typical_ms:.2f} times as fast as {path}")
        print(f"  {statistics.median(seconds):.0f} s a command, and at most {max(seconds):.0f} s", flush=True)


def main(arguments):
    for name in arguments.models or ["minilm", "rapidocr", "resnet"]:
        with script.temporary_folder() as folder, contextlib.chdir(folder):
            measure(name, commands.new_project(folder), arguments)


if __name__ == "__main__":
    parser = script.Parser(__doc__)
    parser.add_argument("models", nargs="*", help=", ".join(shipping_projects.PROJECTS))
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--olive", type=os.path.abspath, metavar="PYTHON")
    parser.run(main, tiny=["stand-in --runs 1"])
