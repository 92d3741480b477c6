"""How long whole commands take, and whether the reported latency is the true one. All as ratios in one run.

python benchmarks/speed.py [commands] [changed] [latency] [idle] [scale] [stored]
"""

import json
import shutil
import statistics
import sys

import commands
import planted
import script

BARE_LOOP = """
import sys, time, numpy as np, onnxruntime as ort
options = ort.SessionOptions()
options.intra_op_num_threads = 1
session = ort.InferenceSession(sys.argv[1], options, providers=["CPUExecutionProvider"])
feed = {"x": np.random.default_rng(0).random(session.get_inputs()[0].shape, np.float32)}
times, end = [], time.perf_counter() + float(sys.argv[2])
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
    # The layers of each row's models. None leaves them as they are.
    rows = {"recording": None, "unchanged": None, "changed, same cost": 40, "changed, +10%": 44}
    families = script.size(("matrix", "convolution", "loop", "convolution"), tiny=["tiny"])
    threads = script.size((1, 2), tiny=(1,))

    def plant(project, repeat, layers, variant):
        for index, family in enumerate(families):
            planted.write(project / f"models/{index}.onnx", family, layers, [repeat, index, variant])

    ratios = {label: [] for label in script.size(rows, tiny=["recording"])}
    for repeat in range(script.size(5, tiny=1)):
        project = commands.new_project(folder / str(repeat))
        plant(project, repeat, planted.BASE, 0)
        for label in ratios:
            layers = rows[label]
            if layers:
                plant(project, repeat, layers, variant=layers)
            _, theirs = commands.peer(project, threads, save=label == "recording")
            (project / "test_peer.py").unlink()
            _, ours = commands.pytest(project, "--ort-model=models", f"--ort-threads={','.join(map(str, threads))}")
            ratios[label].append(ours / theirs)
    for label, values in ratios.items():
        report(f"{len(families) * len(threads)} cases, {label}, over pytest-benchmark", values)


def left_out(folder):
    """A fresh checkout, as in CI, has no cache, so every model is read to its end."""
    count = script.size(100, tiny=2)
    flags = ["--ort-model=models", "--ort-threads=1", "--ort-changed"]
    empty = commands.new_project(folder / "empty")
    (empty / "test_empty.py").write_text("".join(f"def test_{index}(): pass\n" for index in range(count)))
    for family in script.size(("loop", "matrix"), tiny=["tiny"]):
        project = commands.new_project(folder / family)
        for index in range(count):
            size = planted.write(project / f"models/{index}.onnx", family, 40, index).stat().st_size
        commands.pytest(project, *flags, "--ort-method=replay")  # which records far sooner
        for label in script.size(("with a cache", "with none"), tiny=["with none"]):
            ratios = []
            for _ in range(script.size(15, tiny=1)):
                if label == "with none":
                    shutil.rmtree(project / ".cache", ignore_errors=True)
                done, seconds = commands.pytest(project, *flags)
                assert f"{count} cases unchanged" in done.stdout, done.stdout
                _, empty_s = commands.pytest(empty)
                ratios.append(seconds / empty_s)
            report(f"{count} unchanged models of {size / 1e6:.2f} MB, {label}, over {count} empty tests", ratios)


def latency(folder):
    layers = {"tiny": 4, "convolution": 56, "memory": 40}
    for family in script.size(layers, tiny=["tiny"]):
        project = commands.new_project(folder / family)
        model = planted.write(project / "models/model.onnx", family, layers[family], 0)
        commands.gate_models(project, [1])
        ratios = []
        bare_ms = []
        for _ in range(script.size(30, tiny=1)):
            (case,), _ = commands.gate_models(project, [1], "--ort-stored-tolerance=1000%")
            done, _ = commands.run(project, sys.executable, "-c", BARE_LOOP, model, script.size("0.3", tiny="0.01"))
            bare_ms.append(float(done.stdout))
            ratios.append(case["latency_ms"]["median"] / bare_ms[-1])
        report(f"{family} ({statistics.median(bare_ms):.3g} ms), reported over a bare loop", ratios)


def idle(folder):
    project = commands.new_project(folder)
    (project / "test_plain.py").write_text(
        "import sys\ndef test(): assert not {'numpy', 'onnxruntime'} & set(sys.modules)\n"
    )
    added = []
    for index in range(script.size(150, tiny=1)):
        order = [(), commands.PLAIN] if index % 2 else [commands.PLAIN, ()]
        seconds = {flags: commands.pytest(project, *flags)[1] for flags in order}
        added.append(seconds[()] - seconds[commands.PLAIN])
    print(f"a run that doesn't use the plugin: {statistics.median(added) * 1000:+.0f} ms (median of {len(added)})")


def scale(folder):
    few, many = script.size((20, 200), tiny=(1, 1))

    def record(name, count):
        """The seconds, and the peak memory in MB."""
        project = commands.new_project(folder / name)
        (project / "conftest.py").write_text(PEAK_MEMORY)
        for index in range(count):
            planted.write(project / f"models/{index}.onnx", "loop", 40, index)
        done, seconds = commands.pytest(project, "--ort-model=models", "--ort-threads=1")
        return seconds, int(done.stdout.split("peak ")[-1]) / 1000

    before_s, few_mb = record("before", few)
    many_s, many_mb = record("many", many)
    after_s, _ = record("after", few)
    ratio = many_s / statistics.fmean([before_s, after_s])
    print(f"recording {many} cases over {few}: {ratio:.1f}x the time; peak memory {many_mb:.0f} MB and {few_mb:.0f} MB")


def stored(folder):
    """One case among 5,000 stored ones, all in its own baseline file."""
    count = script.size(5000, tiny=2)
    small = commands.new_project(folder / "small")
    planted.write(small / "models/model.onnx", "tiny", 4, 0)
    commands.gate_models(small, [1])
    large = shutil.copytree(small, folder / "large")
    path = large / "baselines/models/model.onnx.json"
    document = json.loads(path.read_text())
    record = next(iter(document["cases"].values()))
    document["cases"] |= {f"models/model.onnx[cpu-t1-n:{index}]": record for index in range(count - 1)}
    path.write_text(json.dumps(document, indent=2, sort_keys=True))

    for label in script.size(("reading", "writing"), tiny=["writing"]):
        added = []
        for index in range(script.size(15, tiny=1)):
            flags = ["--ort-stored-tolerance=1000%"]
            if label == "writing":
                flags.append(f"--ort-env=N={index}")  # which makes it a new case
            _, small_s = commands.gate_models(small, [1], *flags)
            _, large_s = commands.gate_models(large, [1], *flags)
            added.append(large_s - small_s)
        size_mb = path.stat().st_size / 1e6
        print(f"{count:,} stored cases ({size_mb:.0f} MB), {label} one: {statistics.median(added):+.2f} s")


PARTS = {
    "commands": whole_commands,
    "changed": left_out,
    "latency": latency,
    "idle": idle,
    "scale": scale,
    "stored": stored,
}


def main(arguments):
    for name in arguments.parts:
        with script.temporary_folder() as folder:
            PARTS[name](folder / "projects")


if __name__ == "__main__":
    parser = script.Parser(__doc__)
    parser.add_names("parts", PARTS)
    parser.run(main, tiny=[""])
