"""All that needs a real GPU or many cores, in one command of under eight minutes.

    python benchmarks/hardware.py [PART...] [--trials N] [--seconds S] [--out FILE]

Each part has a share of the time, and is stopped at its end. What it had printed until then is in the file.
"""

import argparse
import contextlib
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import commands
import numpy as np
import onnx
import planted
import script

from pytest_ortperf.config.providers import CUDA
from pytest_ortperf.environments import gpus
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.environments.providers import session_spec
from pytest_ortperf.system import host
from tests import graphs

# Layers, of which 40 are the baseline.
ROWS = script.size({"same cost": 40, "+10%": 44}, tiny={"same cost": 40})
WIDE = script.size("wide", tiny="tiny")
ONE_THREAD_TIMES = script.size(4, tiny=1)
GRACE_S = 5
BLOCKS = script.size(6, tiny=1)
BARE_LOOP_S = script.size(1, tiny=0)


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
            f"ratios {ratios[0]:.3f} to {ratios[-1]:.3f}, deviation {statistics.pstdev(ratios):.1%}; "
            f"{seconds / trials:.1f} s a case",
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


def bindings(provider):
    return ("false", "true") if provider.runs_on_a_device else ("false",)


def providers(project, trials):
    for provider in accelerators(project):
        for binding in bindings(provider):
            flags = f"--ort-eps={provider.name}", "--ort-threads=1", f"--ort-option=io_binding={binding}"
            rates(project, f"{provider.name}, io_binding={binding}", WIDE, trials, *flags)


def readings(project, trials):
    with contextlib.closing(Machine(project, offline=True)) as machine:
        print(machine.builds.get().record(CUDA))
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
    """Error rates on more and more threads."""
    usable = script.size(host.usable_cores(), tiny=2)
    for threads in sorted({usable // 4, usable} - {0, 1}):
        rates(project, f"{threads} threads", WIDE, trials, "--ort-eps=cpu", f"--ort-threads={threads}")


def xdist(project, trials):
    one_thread = "matrix", ONE_THREAD_TIMES * trials, "--ort-eps=cpu", "--ort-threads=1"
    alone_s = rates(project, "1 thread", *one_thread)
    workers = script.size(max(2, host.usable_cores() // 2), tiny=1)
    together_s = rates(project, f"1 thread, -n {workers}", *one_thread, f"-n{workers}", "--max-worker-restart=0")
    print(f"-n {workers}: {alone_s / together_s:.1f} times as fast")


def tuner(project, trials):
    planted.write(project / "model.onnx", script.size("convolution", tiny="tiny"), planted.BASE, 0)
    tuned = commands.tune(project, "model.onnx", "--eps=cpu")
    said = [line for line in tuned.output.splitlines() if line.startswith(("Best", "Against"))]
    print(f"the tuner tried {tuned.tried} configurations in {tuned.seconds:.0f} s.", *said, flush=True)


def models(project, trials):
    """A transformer and a ResNet: the whole command's time, and the reported latency against a bare loop."""
    for provider in accelerators(project):
        for family in ("transformer", "resnet"):
            for seed, name in enumerate(("old.onnx", "model.onnx")):
                planted.write(project / name, family, BLOCKS, seed)
            for binding in bindings(provider):
                flags = f"--ort-eps={provider.name}", "--ort-threads=1", f"--ort-option=io_binding={binding}"
                (case,), seconds = commands.gate(project, "--ort-model=model.onnx", "--ort-against=old.onnx", *flags)
                reported_ms = case["latency_ms"]["median"]
                change = reported_ms / bare_loop_ms(project, provider, binding == "true") - 1
                print(
                    f"{provider.name}, {family}, io_binding={binding}: {case['verdict']} in {seconds:.1f} s; "
                    f"{reported_ms:.3f} ms, {change:+.1%} against a bare loop"
                )


def bare_loop_ms(project, provider, binds):
    """Only the session is built with our code, which knows how to load each provider."""
    from pytest_ortperf.worker import sessions

    with contextlib.closing(Machine(project, offline=True)) as machine:
        spec = session_spec(machine.builds.get(), provider, {}, 1)
    session = sessions.create(spec, str(project / "model.onnx"))
    feed = {"x": np.random.default_rng(0).random(session.get_inputs()[0].shape, np.float32)}
    binding = session.io_binding()
    binding.bind_cpu_input("x", feed["x"])
    binding.bind_output(session.get_outputs()[0].name, provider.device)

    times = []
    began = time.perf_counter()
    while len(times) < 2 or time.perf_counter() - began < BARE_LOOP_S:
        start = time.perf_counter()
        if binds:
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()
        else:
            session.run(None, feed)
        times.append(time.perf_counter() - start)
    return statistics.median(times[len(times) // 2 :]) * 1000  # the first half raises the clocks


def explanations(project, trials):
    """One product of eight is made wider."""
    size = script.size({"width": 512, "rows": 2048}, tiny={})
    onnx.save(graphs.layers(8, **size), project / "old.onnx")
    for index in range(trials):
        onnx.save(graphs.layers(8, widened=index % 7, **size), project / f"models/{index}.onnx")
    for provider in accelerators(project):
        flags = f"--ort-eps={provider.name}", "--ort-threads=1", "--ort-against=old.onnx"
        cases, _ = commands.gate(project, "--ort-model=models", *flags)
        blamed = [(case["explanation"] or {}).get("operators") for case in cases]
        named = sum(operators[0]["op"] == "MatMul" for operators in blamed if operators)
        print(f"{provider.name}: the slower operator is named in {named} of {trials}")


def tests(project, trials):
    only_listed = script.size((), tiny=("--collect-only",))
    command = sys.executable, "-m", "pytest", "-v", "--tb=short", "--no-header", "tests/gpu", *only_listed
    signal.signal(signal.SIGINT, lambda number, frame: None)  # or pytest would be killed before it has printed
    sys.exit(subprocess.run(command, cwd=script.ROOT).returncode)


# Each part with its share of the time. What one leaves goes to the later ones.
PARTS = {
    "readings": (readings, 1),
    "tests": (tests, 10),
    "models": (models, 3),
    "explanations": (explanations, 2),
    "providers": (providers, 4),
    "tuner": (tuner, 1),
    "xdist": (xdist, 3),
    "cores": (cores, 2),
}


def run_in_time(name, trials, seconds, results):
    """Runs one part in a process of its own. Returns whether it ended well."""
    command = [sys.executable, "-u", __file__, name, f"--trials={trials}", "--in-this-process"]
    with subprocess.Popen(command, stdout=results, stderr=results, start_new_session=True) as process:
        try:
            return process.wait(seconds) == 0
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGINT)  # on which pytest prints the failures so far
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_S)
            print(f"\nStopped after {seconds:.0f} s. Run this part by itself for the rest.", file=results, flush=True)
            return False
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def main(arguments):
    if arguments.in_this_process:
        with script.temporary_folder() as folder:
            part, _ = PARTS[arguments.parts[0]]
            return part(commands.new_project(folder), arguments.trials)

    deadline = time.monotonic() + arguments.seconds
    shares = {name: PARTS[name][1] for name in arguments.parts}
    unfinished = []
    with arguments.out.open("w") as results:
        print(host.processor()[0], f"with {host.usable_cores()} usable cores", file=results)
        for name in list(shares):
            seconds = (deadline - time.monotonic()) * shares[name] / sum(shares.values())
            del shares[name]
            print(f"\n== {name}", file=results, flush=True)
            if not run_in_time(name, arguments.trials, seconds, results):
                unfinished.append(name)
    print(arguments.out.read_text())
    return f"These failed, or ran out of time: {', '.join(unfinished)}" if unfinished else None


if __name__ == "__main__":
    parser = script.Parser(__doc__)
    parser.add_names("parts", PARTS)
    parser.add_argument(
        "--trials", type=int, default=5, help="for each row; one-thread CPU rows get four times as many"
    )
    parser.add_argument("--seconds", type=float, default=450, help="for all the parts together")
    parser.add_argument("--out", type=Path, default=Path("hardware-results.txt"), help="it is written as they run")
    parser.add_argument("--in-this-process", action="store_true", help=argparse.SUPPRESS)
    parser.run(main, tiny=["--trials 1 --seconds 3000"])
