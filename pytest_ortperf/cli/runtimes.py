"""`ortperf runtimes`: installing, listing and removing the cached builds of onnxruntime."""

import argparse
import os
import shutil

from pytest_ortperf.cli.context import add_flags, given_flags, open_project, say, say_table
from pytest_ortperf.config import providers
from pytest_ortperf.config.axes import CURRENT, RuntimeSpec, parse_runtime
from pytest_ortperf.domain.errors import OrtperfError, UsageError
from pytest_ortperf.domain.records import RuntimeRecord
from pytest_ortperf.domain.text import counted
from pytest_ortperf.domain.units import format_bytes
from pytest_ortperf.environments import builds, virtualenvs
from pytest_ortperf.environments.builds import Runtime
from pytest_ortperf.gate.project import Project
from pytest_ortperf.system import files
from pytest_ortperf.targets.target import old_runtime


def define(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    sync = actions.add_parser("sync", help="install the project's runtimes, and those that its baselines name")
    sync.add_argument("--runtime", action="append", default=[], metavar="SPEC", help="install this one too")
    add_flags(sync, "baselines", "offline")
    sync.set_defaults(run=_sync)
    actions.add_parser("list", help="show the project's runtimes and the cached ones").set_defaults(run=_list)
    actions.add_parser("clean", help="remove every cached runtime and TensorRT engine").set_defaults(run=_clean)


def configured(project: Project) -> list[RuntimeSpec]:
    """The runtimes that the settings choose or name."""
    settings = project.settings
    chosen = settings.flag_axes.runtime or settings.file_axes.runtime
    return list(dict.fromkeys([*(chosen.values if chosen else [CURRENT]), *settings.runtimes.values()]))


def _sync(arguments: argparse.Namespace) -> int:
    with open_project(given_flags(arguments)) as project:
        settings = project.settings
        machine = project.machine
        extra = [
            parse_runtime(text, "--runtime", settings.working_folder, settings.runtimes) for text in arguments.runtime
        ]
        has_failed = False
        ready = []
        for spec in dict.fromkeys([*configured(project), *extra]):
            try:
                runtime = machine.builds.get(spec)
                ready.append(runtime)
                say(f"{spec}: {runtime.label}")
            except UsageError as error:
                # This environment needs no onnxruntime of its own where other runtimes are named.
                is_optional = spec == CURRENT and (settings.runtimes or extra)
                if not is_optional:
                    has_failed = True
                say(f"{spec}: {error}")

        for old, today in _needed_by_the_baselines(project, ready):
            try:
                machine.builds.recorded(old, today)
                say(f"from the baselines: {old}")
            except OrtperfError as error:
                has_failed = True
                say(f"from the baselines: {error}")
    return 1 if has_failed else 0


def _needed_by_the_baselines(project: Project, ready: list[Runtime]) -> list[tuple[RuntimeRecord, Runtime]]:
    """The old runtimes that a replay would install, each with today's that it would be compared with."""
    needed: dict[object, tuple[RuntimeRecord, Runtime]] = {}
    for record in project.baselines.own.records().values():
        for today in ready:
            old = old_runtime(record, today.record(providers.CPU), builds.machine_class())
            if old and not any(runtime.is_as_recorded(old) for runtime in ready):
                needed.setdefault(old.identity, (old, today))
    return list(needed.values())


def _list(arguments: argparse.Namespace) -> None:
    with open_project({}) as project:
        for spec in project.settings.runtimes.values():
            tied = f", for {', '.join(spec.eps)}" if spec.eps else ""
            say(f"{spec.name}: {spec.python or ' '.join(spec.install)}{tied}")
    rows = [
        (" ".join(map(os.path.basename, install)), format_bytes(files.size_of(folder)), folder)
        for folder, install in virtualenvs.cached()
    ]
    say_table([("cached", "size", "folder"), *sorted(rows)] if rows else [("No runtime is cached.",)], right=[1])


def _clean(arguments: argparse.Namespace) -> None:
    cached = virtualenvs.cached()
    for folder, _ in cached:
        virtualenvs.remove(folder)
    files.remove_abandoned(virtualenvs.home(), "*")
    shutil.rmtree(files.cache_folder() / "tensorrt", ignore_errors=True)
    say(f"Removed {counted(len(cached), 'runtime')}.")
