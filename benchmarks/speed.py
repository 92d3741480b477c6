"""How long whole commands take, and whether the reported latency is the true one. All as ratios in one run.

python benchmarks/speed.py [commands] [changed] [latency] [idle] [scale] [stored]
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import commands
import planted

BARE_LOOP = """
import sys, time, numpy as np, onnxruntime as ort
options = ort.SessionOptions()
options.intra_op_num_threads = 1
session = ort.InferenceSession(sys.argv[1], options, providers=["CPUExecutionProvider"])
feed = {"x": np.random.default_rng(0).random(session.get_inputs()[0].shape, np.float32)}
times, end = [], time.perf_counter() + 0.3
while time.perf_counter() < end:
    start = time.perf_counter_ns()
    session.run(None, feed)
    times.append(time.perf_counter_ns() - start)
print(np.median(times[len(times) // 3:]) / 1e6)
"""
PEAK_MEMORY = """
import re
def pytest_unconfigure():
    print("peak", re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""


def report(label, ratios):
    print(
        f"{label}: {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f}, {len(ratios)} runs)",
        flush=True,
    )


def whole_commands(folder):
    ratios = {"recording": [], "unchanged": [], "changed, same cost": [], "changed, +10%": []}
    for repeat in range(5):
        project = commands.new_project(folder / str(repeat))

        def plant(layers, variant, project=project, repeat=repeat):
            for index, family in enumerate(("matrix", "convolution", "loop", "convolution")):
                planted.write(project / f"models/{index}.onnx", family, layers, [repeat, index, variant])

        plant(40, 0)
        for label, layers in zip(ratios, (None, None, 40, 44), strict=True):
            if layers:
                plant(layers, layers)
            _, theirs = commands.peer(project, (1, 2), save=label == "recording")
            (project / "test_peer.py").unlink()
            ratios[label].append(commands.pytest(project, "--ort-model=models", "--ort-threads=1,2")[1] / theirs)
    for label, values in ratios.items():
        report(f"8 cases, {label}, over pytest-benchmark", values)


def left_out(folder):
    """A fresh checkout, as in CI, has no cache, so every model is read to its end."""
    empty = commands.new_project(folder / "empty")
    (empty / "test_empty.py").write_text("".join(f"def test_{index}(): pass\n" for index in range(100)))
    for family in ("loop", "matrix"):
        project = commands.new_project(folder / family)
        for index in range(100):
            size = planted.write(project / f"models/{index}.onnx", family, 40, index).stat().st_size
        flags = ["--ort-model=models", "--ort-threads=1", "--ort-changed"]
        commands.pytest(project, *flags, "--ort-method=replay")  # which records far sooner
        ratios = {"with a cache": [], "with none": []}
        for label in [*["with a cache"] * 15, *["with none"] * 15]:
            if label == "with none":
                shutil.rmtree(project / ".cache", ignore_errors=True)
            done, seconds = commands.pytest(project, *flags)
            assert "100 cases unchanged" in done.stdout, done.stdout
            ratios[label].append(seconds / commands.pytest(empty)[1])
        for label, values in ratios.items():
            report(f"100 unchanged models of {size / 1e6:.2f} MB, {label}, over 100 empty tests", values)


def latency(folder):
    for family, layers in (("tiny", 4), ("convolution", 56), ("memory", 40)):
        project = commands.new_project(folder / family)
        model = planted.write(project / "models/model.onnx", family, layers, 0)
        commands.ours(project, [1])
        ours, bare = [], []
        for _ in range(30):
            ours.append(commands.ours(project, [1], "--ort-stored-tolerance=1000%")[0][0]["latency_ms"]["median"])
            loop = [sys.executable, "-c", BARE_LOOP, model]
            bare.append(float(subprocess.check_output(loop, env=commands.environment(project), timeout=60)))
        report(
            f"{family} ({statistics.median(bare):.3g} ms), reported over a bare loop",
            [a / b for a, b in zip(ours, bare, strict=True)],
        )


def idle(folder):
    project = commands.new_project(folder)
    (project / "test_plain.py").write_text(
        "import sys\ndef test(): assert not {'numpy', 'onnxruntime'} & set(sys.modules)\n"
    )
    added = []
    for index in range(150):
        order = [(), ("-p", "no:ortperf")][:: 1 if index % 2 else -1]
        runs = {bool(flags): commands.pytest(project, *flags) for flags in order}
        assert runs[False][0].returncode == 0, runs[False][0].stdout
        added.append(runs[False][1] - runs[True][1])
    print(f"a run that doesn't use the plugin: {statistics.median(added) * 1000:+.0f} ms (median of {len(added)})")


def scale(folder):
    figures = []
    for run, count in enumerate((20, 200, 20)):
        project = commands.new_project(folder / str(run))
        (project / "conftest.py").write_text(PEAK_MEMORY)
        for index in range(count):
            planted.write(project / f"models/{index}.onnx", "loop", 40, index)
        done, seconds = commands.pytest(project, "--ort-model=models", "--ort-threads=1")
        figures.append((seconds, int(done.stdout.split("peak ")[-1]) / 1000))
    (before_s, few_mb), (many_s, many_mb), (after_s, _) = figures
    few_s = (before_s + after_s) / 2
    print(
        f"recording 200 cases over 20: {many_s / few_s:.1f}x the time; peak memory {many_mb:.0f} MB and {few_mb:.0f} MB"
    )


def stored(folder):
    """One case among 5,000 stored ones, all in its own baseline file."""
    small = commands.new_project(folder / "small")
    planted.write(small / "models/model.onnx", "tiny", 4, 0)
    commands.ours(small, [1])
    large = Path(shutil.copytree(small, folder / "large"))
    path = large / "baselines/models/model.onnx.json"
    document = json.loads(path.read_text())
    record = next(iter(document["cases"].values()))
    document["cases"] |= {f"models/model.onnx[cpu-t1-n:{index}]": record for index in range(4999)}
    path.write_text(json.dumps(document, indent=2, sort_keys=True))
    for label, flags in (("reading", lambda index: []), ("writing", lambda index: [f"--ort-env=N={index}"])):
        added = []
        for index in range(15):
            times = [
                commands.ours(project, [1], "--ort-stored-tolerance=1000%", *flags(index))[1]
                for project in (small, large)
            ]
            added.append(times[1] - times[0])
        print(
            f"5,000 stored cases ({os.path.getsize(path) / 1e6:.0f} MB), {label} one: {statistics.median(added):+.2f} s"
        )


PARTS = {
    "commands": whole_commands,
    "changed": left_out,
    "latency": latency,
    "idle": idle,
    "scale": scale,
    "stored": stored,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory() as temporary:
            PARTS[name](Path(temporary, "projects"))
