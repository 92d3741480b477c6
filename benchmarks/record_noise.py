"""Records the calls of pairs of the same cost, for simulate.py.

    python benchmarks/record_noise.py benchmarks/noise.json.gz

It runs the real command on planted models, on pipelines in their own processes, and on a suite in shared ones: idle,
beside neighbour.py, and beside crowd.py. In that command, noise_plugin.py writes each pair down.
"""

import collections
import contextlib
import gzip
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import code_gate
import commands
import crowd
import neighbour
import noise_plugin
import pipelines
import planted
import script
import simulate
import whole_suite


class Load(NamedTuple):
    name: str
    running: Callable
    model_pairs: int
    code_pairs: int
    suite_rounds: int


FULL_LOADS = (
    Load("idle", contextlib.nullcontext, 20, 12, 14),
    Load("neighbour", neighbour.running, 20, 10, 12),
    Load("crowd", crowd.running, 12, 6, 0),
)
# Left to itself, the gate would take two pairs of each.
LOADS = script.size(FULL_LOADS, tiny=[Load("idle", contextlib.nullcontext, 1, 1, 1)])
EVERY_METRIC_PAIRS = script.size(8, tiny=1)
FAMILIES = script.size(planted.FAMILIES, tiny=["loop"])
PIPELINES = script.size(["python", "numpy"], tiny=["numpy"])
OF_MODELS = ("--ort-model=models", f"--ort-threads={script.size('1,2', tiny='1')}")
OTHER_METRICS = "--ort-tolerance=p90=9%,p95=9%,p99=9%,load=9%,first_run=9%,memory=9%,throughput=9%"


def record(folder, load, pairs, *flags):
    """The lines that one command wrote."""
    with script.temporary_folder() as scratch:
        path = scratch / "pairs.jsonl"
        os.environ.update(NOISE_FILE=str(path), NOISE_LOAD=load, NOISE_PAIRS=str(pairs))
        done, _ = commands.pytest(folder, "-p", noise_plugin.__name__, *flags)
        # Fewer pairs mean that the plugin has lost its hold on the gate.
        counts = collections.Counter(line["name"] for line in commands.read_results(path))
        if not counts or min(counts.values()) < pairs:
            raise SystemExit(f"Each case should have had {pairs} pairs, and they had {dict(counts)}:\n{done.stdout}")
        return path.read_bytes()


def plant(folder, variant):
    for family in FAMILIES:
        planted.write(folder / f"models/{family}.onnx", family, planted.BASE, variant)


def main(arguments):
    with (
        script.temporary_folder() as models,
        code_gate.project(PIPELINES, 1) as (code, edit),
        whole_suite.project() as suite,
    ):
        os.environ["PYTHONPATH"] = str(script.ROOT / "benchmarks")
        plant(commands.new_project(models), 0)
        commands.gate(models, *OF_MODELS, "--ort-method=replay")
        plant(models, 1)
        edit(pipelines.BASE, 1)
        whole_suite.edit(suite, whole_suite.EDITS["a harmless edit that all run"])

        lines = record(models, "every metric", EVERY_METRIC_PAIRS, *OF_MODELS, OTHER_METRICS, "-k", "loop or memory")
        for load in LOADS:
            with load.running():
                lines += record(models, load.name, load.model_pairs, *OF_MODELS)
                for test in sorted(code.glob("test_*.py")):
                    lines += record(code, load.name, load.code_pairs, test.name, "--ort-code", "--ort-against=git:HEAD")
                if load.suite_rounds:
                    lines += record(suite, load.name, load.suite_rounds, "--ort-against=git:HEAD")
            arguments.noise.write_bytes(gzip.compress(lines, mtime=0))

    print("| load | series | processes | pairs |")
    for series in simulate.read(arguments.noise):
        print(
            f"| {series.load} | {series.name} | {'shared' if series.is_shared else 'its own'} | {len(series.pairs)} |"
        )


if __name__ == "__main__":
    parser = script.Parser(__doc__)
    parser.add_argument("noise", type=Path)
    parser.run(main, tiny=["noise.json.gz"])
