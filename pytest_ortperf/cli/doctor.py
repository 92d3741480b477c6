"""`ortperf doctor`: describing this machine and its runtimes, and testing which slowdowns the gate catches here."""

import argparse
import os
from collections.abc import Iterator

import numpy as np

from pytest_ortperf.cli.context import add_flags, given_flags, open_project, say, say_table
from pytest_ortperf.cli.runtimes import configured
from pytest_ortperf.config import providers
from pytest_ortperf.config.providers import CPU
from pytest_ortperf.config.rules import Rules
from pytest_ortperf.domain.checks import Against
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.units import format_bytes, format_change
from pytest_ortperf.domain.verdicts import Judgement, Method, Plan, Verdict
from pytest_ortperf.environments import builds
from pytest_ortperf.environments.builds import Runtime
from pytest_ortperf.environments.gpus import Gpus
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.gate.gather import Gathering
from pytest_ortperf.gate.plan import list_checks
from pytest_ortperf.gate.project import Project
from pytest_ortperf.judge.answers import judge
from pytest_ortperf.measure.alone import Needs
from pytest_ortperf.system import files, host
from pytest_ortperf.targets.model.subject import ModelSubject
from pytest_ortperf.worker import reference, values

# With a hundred equal layers, each further one costs one percent.
_LAYERS = 100
_WIDTH = 128
_PERCENTS = (0, 50, 20, 10, 5, 2)
_SECONDS_EACH = 5.0


def define(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, "runtime", "offline")
    parser.add_argument("--quick", action="store_true", help="leave out the self-test")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    with open_project(given_flags(arguments)) as project:
        _describe_machine(project)
        healthy = True
        working = []
        for spec in configured(project):
            try:
                runtime = project.machine.builds.get(spec)
            except UsageError as error:
                say(f"\n{spec}: {error}")
                healthy = False
            else:
                working.append(runtime)
                say(f"\n{spec}: {runtime.label}, Python {runtime.facts.python}, numpy {runtime.facts.numpy}")
                healthy &= _describe_runtime(project, runtime)
        if working and not arguments.quick:
            healthy &= _self_test(project.machine, working[0])
    return 0 if healthy else 1


def _describe_machine(project: Project) -> None:
    facts = builds.machine_class()
    limits = f"{os.cpu_count()} in all, {len(host.allowed_cores())} by affinity"
    quota = host.cpu_quota()
    if quota:
        limits += f", a quota of {quota:g}"

    say_table(
        [
            ("cpu", f"{facts.cpu}, {facts.platform}"),
            ("cores", f"{facts.cores} usable ({limits})"),
            ("memory", format_bytes(host.total_memory())),
            ("NVIDIA GPUs", ", ".join(_gpu_names(project.machine.gpus)) or "none found"),
            ("project", project.settings.root),
            ("cache", files.cache_folder()),
        ]
    )


def _gpu_names(gpus: Gpus) -> Iterator[str]:
    """Those that CUDA will use, in its order, and then the others."""
    visible = gpus.visible(os.environ)
    for gpu in visible:
        yield f"{gpu.name} (driver {gpu.driver})"
    for gpu in gpus.installed:
        # A MIG slice has a UUID of its own, and a name that begins with its GPU's.
        is_used = any(
            seen.uuid == gpu.uuid or (seen.index is None and seen.name.startswith(gpu.name)) for seen in visible
        )
        if not is_used:
            yield f"{gpu.name} (driver {gpu.driver}) (hidden)"


def _describe_runtime(project: Project, runtime: Runtime) -> bool:
    """Returns whether it is healthy."""
    availability = project.machine.availability
    healthy = True
    wheels = runtime.facts.wheels
    if len(wheels) > 1:
        say(
            f"  CLASH: {' and '.join(wheels)} share one folder and overwrite each other. Uninstall them all, "
            "then install one."
        )
        healthy = False

    env = {name: choice.values[0] for name, choice in project.settings.file_axes.env.items()}
    installed = availability.installed(runtime)
    for provider in installed:
        status = availability.status(runtime, provider, {}, env)
        say(f"  {provider.name}: {status.state}" + (f". {status.reason}" if status.reason else ""))
        healthy &= status.state != "broken"

    missing = [
        f"{provider.name} ({provider.package})" if provider.package else provider.name
        for provider in providers.KNOWN
        if provider not in installed
    ]
    say(f"  not in this build: {', '.join(missing)}")
    return healthy


def _self_test(machine: Machine, runtime: Runtime) -> bool:
    """Returns whether it caught a slowdown, and raised no false alarm."""
    say("\nself-test: planted slowdowns, one thread, each gated at half its size")
    smallest_caught = None
    had_a_false_alarm = False
    for percent, judgement in planted_slowdowns(machine, runtime):
        has_regressed = judgement.verdict is Verdict.REGRESSED
        if percent == 0:
            outcome = "FALSE ALARM" if has_regressed else "passed, as it should"
            had_a_false_alarm = has_regressed
        elif has_regressed:
            outcome = "caught"
            smallest_caught = percent
        else:
            outcome = "missed"
        median = judgement.ratios[Against.OLD_SIDE][Metric.MEDIAN]
        say(f"  +{percent}%".ljust(8) + f"read {format_change(*median)}: {outcome}")

    if smallest_caught is None:
        say("No slowdown was caught: this machine is too busy to gate on.")
        return False
    say(f"The smallest slowdown caught here is {smallest_caught}%.")
    return not had_a_false_alarm


def planted_slowdowns(machine: Machine, runtime: Runtime) -> Iterator[tuple[int, Judgement]]:
    """A control, then ever smaller slowdowns until one is missed. Each is gated at half its size."""
    ones = np.ones((_WIDTH, _WIDTH), np.float32)
    values.save(str(machine.scratch / "feeds"), [{"x": ones, "w": ones / _WIDTH}])

    def subject(layers: int) -> ModelSubject:
        path = machine.scratch / f"chain-{layers}.onnx"
        path.write_bytes(reference.matmul_chain(_WIDTH, _WIDTH, layers))
        return ModelSubject(runtime=runtime, model=path, feeds=machine.scratch / "feeds")

    for percent in _PERCENTS:
        rules = Rules(tolerance={Metric.MEDIAN: percent / 200} if percent else {})
        plan = Plan(method=Method.REPLAY, checks=tuple(list_checks(rules, CPU)), time_limit_s=_SECONDS_EACH)
        gathering = Gathering(machine, plan, subject(_LAYERS + percent), Needs(), machine.scratch)
        judgement = judge(plan, gathering.gather({Against.OLD_SIDE: subject(_LAYERS)}))
        yield percent, judgement
        if percent and judgement.verdict is not Verdict.REGRESSED:
            return
