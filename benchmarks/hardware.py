"""What needs real hardware: error rates on every provider here, NVML's readings, and many cores.

    python benchmarks/hardware.py [providers] [readings] [cores] [--trials N]

It takes a few minutes for each provider, and for the cores.
"""

import argparse
import collections
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import commands
import planted

from pytest_ortperf.environments import gpus
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.system import host

# Layers, of which 40 are the baseline.
ROWS = {"same cost": 40, "+10%": 44}


def rates(project, label, family, trials, *flags):
    """Prints each row's verdicts against one old model. Returns the seconds that the first row took."""
    planted.write(project / "old.onnx", family, planted.BASE, 0)
    taken = []
    for row, layers in ROWS.items():
        shutil.rmtree(project / "models")
        (project / "models").mkdir()
        for index in range(trials):
            planted.write(project / f"models/{index}.onnx", family, layers, [3000, layers, index])
        flags = ("--ort-model=models", "--ort-against=old.onnx", "--ort-json=report.json", *flags)
        seconds = commands.pytest(project, *dict.fromkeys(flags))[1]
        cases = commands.measured_cases(project)
        ratios = sorted(case["ratio"] for case in cases)
        print(
            f"{label}, {row}: {dict(collections.Counter(case['verdict'] for case in cases))}; "
            f"{statistics.median(case['latency_ms']['median'] for case in cases):.2f} ms; "
            f"ratios {ratios[0]:.3f} to {ratios[-1]:.3f}; {seconds / trials:.1f} s a case",
            flush=True,
        )
        taken.append(seconds)
    return taken[0]


def accelerators(project):
    with contextlib.closing(Machine(project, offline=True)) as machine:
        runtime = machine.builds.get()
        found = {
            one: machine.availability.status(runtime, one, {}, {}) for one in machine.availability.installed(runtime)
        }
    for provider, status in found.items():
        print(f"{provider.name}: {status.state} {status.reason}")
    return [one for one, status in found.items() if one.is_accelerator and status.state == "works"]


def providers(project, trials):
    for provider in accelerators(project):
        for binding in ("false", "true") if provider.runs_on_a_device else ("false",):
            flags = f"--ort-eps={provider.name}", "--ort-threads=1", f"--ort-option=io_binding={binding}"
            rates(project, f"{provider.name}, io_binding={binding}", "wide", trials, *flags)


def readings(project, trials):
    with contextlib.closing(Machine(project, offline=True)) as machine:
        print("CUDA's driver:", machine.gpus.visible(os.environ))
        for gpu in machine.gpus.installed:
            print("NVML:", gpu, gpus._nvml_read(gpu))
            print("GPUtil:", gpus._gputil_list()[gpu.index], gpus._gputil_read(gpu))
    planted.write(project / "model.onnx", "wide", planted.BASE, 0)
    for provider in accelerators(project):
        flags = f"--ort-eps={provider.name}", "--ort-threads=1", "--ort-method=replay", "--ort-json=report.json"
        commands.pytest(project, "--ort-model=model.onnx", *flags)
        (case,) = commands.measured_cases(project)
        print(f"{provider.name}, as the gate reports it: {case['metrics']}", *case["notes"], flush=True)


def cores(project, trials):
    usable = host.usable_cores()
    took = {}
    for threads in dict.fromkeys((1, max(1, usable // 4), usable)):
        family = "matrix" if threads == 1 else "wide"
        flags = "--ort-eps=cpu", f"--ort-threads={threads}"
        took[threads] = rates(project, f"{threads} threads", family, 4 * trials if threads == 1 else trials, *flags)
    workers = max(2, usable // 2)
    flags = "--ort-eps=cpu", "--ort-threads=1", f"-n{workers}", "--max-worker-restart=0"
    together = rates(project, f"1 thread, -n {workers}", "matrix", 4 * trials, *flags)
    print(f"-n {workers}: {took[1] / together:.1f} times as fast")
    planted.write(project / "model.onnx", "convolution", planted.BASE, 0)
    began = time.perf_counter()
    command = [sys.executable, "-m", "pytest_ortperf.cli", "tune", "model.onnx", "--eps=cpu"]
    text = subprocess.check_output(command, cwd=project, text=True, timeout=commands.TIMEOUT_S)
    tried = len(json.loads((project / "ortperf-result/latencies.json").read_text()))
    said = [line for line in text.splitlines() if line.startswith(("Best", "Against"))]
    print(f"the tuner tried {tried} configurations in {time.perf_counter() - began:.0f} s.", *said, flush=True)


PARTS = {"readings": readings, "providers": providers, "cores": cores}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument(
        "--trials", type=int, default=5, help="for each row; one-thread CPU rows get four times as many"
    )
    arguments = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    print(host.processor()[0], f"with {host.usable_cores()} usable cores")
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as temporary:
            PARTS[name](commands.new_project(Path(temporary)), arguments.trials)
