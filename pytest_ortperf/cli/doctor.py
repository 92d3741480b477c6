"""`ortperf doctor`"""

import argparse
import os

from pytest_ortperf.cli.context import add_flags, given_flags, open_project, say, say_table
from pytest_ortperf.cli.runtimes import configured
from pytest_ortperf.config import providers
from pytest_ortperf.domain.checks import Against
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.units import format_bytes, format_change
from pytest_ortperf.domain.verdicts import Verdict
from pytest_ortperf.environments import hardware
from pytest_ortperf.environments.builds import Runtime
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.gate.project import Project
from pytest_ortperf.gate.selftest import planted_slowdowns
from pytest_ortperf.system import files, host


def define(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, "runtime", "offline")
    parser.add_argument("--quick", action="store_true", help="leave out the self-test")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    with open_project(given_flags(arguments)) as project:
        _describe_machine(project)
        working, healthy = [], True
        for spec in configured(project):
            try:
                working.append(project.machine.builds.get(spec))
            except UsageError as error:
                say(f"\n{spec}: {error}")
                healthy = False
            else:
                say(
                    f"\n{spec}: {working[-1].label}, Python {working[-1].facts.python}, numpy {working[-1].facts.numpy}"
                )
                healthy &= _describe_runtime(project, working[-1])
        if working and not arguments.quick:
            healthy &= _self_test(project.machine, working[0])
    return 0 if healthy else 1


def _describe_machine(project: Project) -> None:
    facts, quota = hardware.machine_class(), host.cpu_quota()
    limits = f"{os.cpu_count()} in all, {len(host.allowed_cores())} by affinity" + (
        f", a quota of {quota:g}" if quota else ""
    )
    gpus = project.machine.gpus
    listed = [
        f"{gpu.name} (driver {gpu.driver})" + " (hidden)" * (gpu not in gpus.visible(os.environ))
        for gpu in gpus.installed
    ]
    say_table(
        [
            ("cpu", f"{facts.cpu}, {facts.platform}"),
            ("cores", f"{facts.cores} usable ({limits})"),
            ("memory", format_bytes(host.total_memory())),
            ("NVIDIA GPUs", ", ".join(listed) or "none found"),
            ("project", project.settings.root),
            ("cache", files.cache_folder()),
        ]
    )


def _describe_runtime(project: Project, runtime: Runtime) -> bool:
    availability, healthy = project.machine.availability, True
    if len(wheels := runtime.facts.wheels) > 1:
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
        one.name + (f" ({one.package})" if one.package else "") for one in providers.KNOWN if one not in installed
    ]
    say(f"  not in this build: {', '.join(missing)}")
    return healthy


def _self_test(machine: Machine, runtime: Runtime) -> bool:
    say("\nself-test: planted slowdowns, one thread, each gated at half its size")
    smallest, false_alarm = None, False
    for percent, judgement in planted_slowdowns(machine, runtime):
        median, caught = judgement.ratios[Against.OLD_SIDE][Metric.MEDIAN], judgement.verdict is Verdict.REGRESSED
        outcome = ("caught" if caught else "missed") if percent else "FALSE ALARM" if caught else "passed, as it should"
        say(f"  +{percent}%".ljust(8) + f"read {format_change(*median)}: {outcome}")
        smallest = percent if percent and caught else smallest
        false_alarm |= caught and not percent
    say(
        f"The smallest slowdown caught here is {smallest}%."
        if smallest
        else "No slowdown was caught: this machine is too busy to gate on."
    )
    return smallest is not None and not false_alarm
