"""Changes and loads on which a verdict is easily wrong, each as a real command.

python benchmarks/hard_cases.py [NAME ...] [--repeats 5]
"""

import collections
import contextlib
import subprocess

import commands
import crowd
import minilm
import planted
import script

BUSY_LOOPS = script.size(6, tiny=1)
LOOP = script.size("while :; do :; done", tiny="while :; do sleep 0.1; done")
TEST = "import app\n\ndef test_it(benchmark):\n    benchmark(app.work)\n"
SESSIONS = """
import numpy as np, onnxruntime as ort
options = ort.SessionOptions()
options.intra_op_num_threads = {}
sessions = [ort.InferenceSession("model.onnx", options) for _ in range(5)]
feed = {{"x": np.ones((192, 128), np.float32)}}
def work():
    return [session.run(None, feed) for session in sessions]
"""
PRODUCT = """
import numpy as np
index, query = np.ones((2000, 384), np.float32), np.ones(384, np.float32)
def work():
    return {}
"""
COLLECTING = """
import gc, itertools
kept, calls = [[number] for number in range(500_000)], itertools.count()
def work():
    call = next(calls)
    if {}:
        gc.collect()
    return sum(range(50_000))
"""
CHILD = """
import subprocess, sys
def work():
    subprocess.run([sys.executable, "-S", "-c", "sum(range(300_000))"], check=True)
"""


@contextlib.contextmanager
def busy_loops():
    loops = [subprocess.Popen(["timeout", "3600", "sh", "-c", LOOP]) for _ in range(BUSY_LOOPS)]
    try:
        yield
    finally:
        for loop in loops:
            loop.terminate()
            loop.wait()


def code_project(folder, source):
    planted.write(folder / "model.onnx", "matrix", planted.BASE, 0)
    (folder / "app.py").write_text(source)
    (folder / "test_it.py").write_text(TEST)
    commands.commit(folder)


def outcome(folder, *flags):
    (case,), seconds = commands.gate(folder, *flags)
    return case["verdict"], f"{case['ratio']:.2f} in {seconds:.0f} s"


def edited(template, old, new, load):
    """The case in which `new` takes the place of `old` in the template, while `load` runs."""

    def run(folder, repeats):
        code_project(folder, template.format(old))
        (folder / "app.py").write_text(template.format(new))
        with load():
            return [outcome(folder, "--ort-code", "--ort-against=git:HEAD") for _ in range(repeats)]

    return run


def unchanged_child(folder, repeats):
    code_project(folder, CHILD)
    commands.gate(folder, "--ort-code")
    with crowd.running():
        return [outcome(folder, "--ort-code") for _ in range(repeats)]


def float_for_int8(folder, repeats):
    minilm.write(minilm.FLOAT, folder / "model.onnx")
    minilm.write(minilm.INT8, folder / "model_quantized.onnx")
    flags = ["--ort-model=model.onnx", "--ort-against=model_quantized.onnx", "--ort-threads=1", "--ort-max-time=1"]
    return [outcome(folder, *flags) for _ in range(repeats)]


def tuner(folder, repeats):
    """No option gains anything on this model. Fewer threads may, on a crowded machine."""
    planted.write(folder / "model.onnx", "convolution", planted.BASE, 0)
    (folder / "pyproject.toml").write_text("[tool.ortperf]\nthreads = [2]\n")
    outcomes = []
    with crowd.running():
        for _ in range(repeats):
            tuned = commands.tune(folder, "model.onnx", "--threads=2", "--max-time=20")
            last_paragraph = (folder / "ortperf-result/latencies.txt").read_text().rpartition("\n\n")[2]
            said = last_paragraph.replace("\n", " ")
            outcomes.append((tuned.pick, f"{said}({tuned.seconds:.0f} s)"))
    return outcomes


CASES = {
    "threads": edited(SESSIONS, 1, 16, crowd.running),
    "blas": edited(PRODUCT, "index @ query", "(index * query).sum(1)", busy_loops),
    "blas-harmless": edited(PRODUCT, "index @ query", "(index @ query)[:]", busy_loops),
    "one-collection": edited(COLLECTING, False, "call == 40", contextlib.nullcontext),
    "recurring-collection": edited(COLLECTING, False, "call % 50 == 40", contextlib.nullcontext),
    "child": unchanged_child,
    "int8": float_for_int8,
    "tuner": tuner,
}


def main(arguments):
    for name in arguments.names:
        with script.temporary_folder() as folder:
            outcomes = CASES[name](commands.new_project(folder), arguments.repeats)
        verdicts = collections.Counter(verdict for verdict, _ in outcomes)
        print(f"{name}: {dict(verdicts)}: {'; '.join(figures for _, figures in outcomes)}", flush=True)


if __name__ == "__main__":
    parser = script.Parser(__doc__)
    parser.add_names("names", CASES)
    parser.add_argument("--repeats", type=int, default=5)
    parser.run(main, tiny=["blas-harmless int8 tuner --repeats 1"])
