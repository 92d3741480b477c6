"""What needs real hardware: error rates on every provider here, NVML's readings, and many cores.

    python benchmarks/hardware.py [providers] [readings] [cores] [--trials N]

It takes a few minutes for each provider, and for the cores.
"""

import contextlib
import os
import shutil
import statistics

import commands
import planted
import script

from pytest_ortperf.environments import gpus
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.system import host

# Layers, of which 40 are the baseline.
ROWS = script.size({"same cost": 40, "+10%": 44}, tiny={"same cost": 40})
WIDE = script.size("wide", tiny="tiny")
ONE_THREAD_TIMES = script.size(4, tiny=1)


def rates(project, label, family, trials, *flags):
    """Prints each row's verdicts against one old model. Returns the seconds that the first row took."""
    planted.write(project / "old.onnx", family, planted.BASE, 0)
    taken = []
    for row, layers in ROWS.items():
        shutil.rmtree(project / "models")
        (project / "models").mkdir()
        for index in range(trials):
            planted.write(project / f"models/{index}.onnx", family, layers, [3000, layers, index])
        cases, seconds = commands.gate(project, "--ort-model=models", "--ort-against=old.onnx", *flags)
        ratios = sorted(case["ratio"] for case in cases)
        print(
            f"{label}, {row}: {commands.tally(cases)}; "
            f"{statistics.median(case['latency_ms']['median'] for case in cases):.2f} ms; "
            f"ratios {ratios[0]:.3f} to {ratios[-1]:.3f}; {seconds / trials:.1f} s a case",
            flush=True,
        )
        taken.append(seconds)
    return taken[0]


def accelerators(project):
    """Those that work here. It prints the state of every provider."""
    working = []
    with contextlib.closing(Machine(project, offline=True)) as machine:
        runtime = machine.builds.get()
        for provider in machine.availability.installed(runtime):
            status = machine.availability.status(runtime, provider, {}, {})
            print(f"{provider.name}: {status.state} {status.reason}")
            # In a tiny run the CPU stands in for one, since CI has none.
            is_wanted = script.size(provider.is_accelerator, tiny=provider.name == "cpu")
            if is_wanted and status.state == "works":
                working.append(provider)
    return working


def providers(project, trials):
    for provider in accelerators(project):
        for binding in ("false", "true") if provider.runs_on_a_device else ("false",):
            flags = f"--ort-eps={provider.name}", "--ort-threads=1", f"--ort-option=io_binding={binding}"
            rates(project, f"{provider.name}, io_binding={binding}", WIDE, trials, *flags)


def readings(project, trials):
    with contextlib.closing(Machine(project, offline=True)) as machine:
        print("CUDA's driver:", machine.gpus.visible(os.environ))
        for gpu in machine.gpus.installed:
            print("NVML:", gpu, gpus._nvml_read(gpu))
            print("GPUtil:", gpus._gputil_list()[gpu.index], gpus._gputil_read(gpu))
    planted.write(project / "model.onnx", WIDE, planted.BASE, 0)
    for provider in accelerators(project):
        flags = f"--ort-eps={provider.name}", "--ort-threads=1", "--ort-method=replay"
        (case,), _ = commands.gate(project, "--ort-model=model.onnx", *flags)
        print(f"{provider.name}, as the gate reports it: {case['metrics']}", *case["notes"], flush=True)


def cores(project, trials):
    """Error rates on more and more threads, then under pytest-xdist, and how long the tuner takes."""
    usable = script.size(host.usable_cores(), tiny=1)
    one_thread = "matrix", ONE_THREAD_TIMES * trials, "--ort-eps=cpu", "--ort-threads=1"
    alone_s = rates(project, "1 thread", *one_thread)
    for threads in sorted({usable // 4, usable} - {0, 1}):
        rates(project, f"{threads} threads", WIDE, trials, "--ort-eps=cpu", f"--ort-threads={threads}")

    workers = script.size(max(2, usable // 2), tiny=1)
    together_s = rates(project, f"1 thread, -n {workers}", *one_thread, f"-n{workers}", "--max-worker-restart=0")
    print(f"-n {workers}: {alone_s / together_s:.1f} times as fast")

    planted.write(project / "model.onnx", script.size("convolution", tiny="tiny"), planted.BASE, 0)
    tuned = commands.tune(project, "model.onnx", "--eps=cpu")
    said = [line for line in tuned.output.splitlines() if line.startswith(("Best", "Against"))]
    print(f"the tuner tried {tuned.tried} configurations in {tuned.seconds:.0f} s.", *said, flush=True)


PARTS = {"readings": readings, "providers": providers, "cores": cores}


def main(arguments):
    print(host.processor()[0], f"with {host.usable_cores()} usable cores")
    for name in arguments.parts:
        with script.temporary_folder() as folder:
            PARTS[name](commands.new_project(folder), arguments.trials)


if __name__ == "__main__":
    parser = script.Parser(__doc__)
    parser.add_names("parts", PARTS)
    parser.add_argument(
        "--trials", type=int, default=5, help="for each row; one-thread CPU rows get four times as many"
    )
    parser.run(main, tiny=["--trials 1"])
