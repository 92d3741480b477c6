"""`ortperf init`: setting a project up.

It surveys what could be gated, makes a plan and shows it. If the user agrees, it adds to pyproject.toml, records the
baselines and writes the CI files. It changes no other file of the user's.
"""

import argparse
import difflib
import os
import posixpath
import subprocess
import sys
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import tomlkit

from pytest_ortperf.cli.context import open_project, say
from pytest_ortperf.cli.init import workflows
from pytest_ortperf.cli.init.installing import installation
from pytest_ortperf.cli.init.workflows import Service
from pytest_ortperf.config.model_refs import files_under
from pytest_ortperf.config.project import relative_name
from pytest_ortperf.config.providers import CPU
from pytest_ortperf.config.settings import Settings, read_pyproject, toml_lines
from pytest_ortperf.domain.errors import OrtperfError, UsageError
from pytest_ortperf.domain.text import counted, listed, read_bytes, shell_command
from pytest_ortperf.gate.project import Project
from pytest_ortperf.system.files import write_atomically
from pytest_ortperf.targets.code.collecting import FoundTest, Listing, Scope, collect
from pytest_ortperf.worker.watch.events import MODEL_SUFFIXES

_OUR_TESTS = ("-m", "ortperf")
_REPORT_ONLY = "--ort-report-only"


class Survey(NamedTuple):
    """What a project has that could be gated. Paths are from its root."""

    models: list[str]
    ignored_models: list[str]
    """git ignores them, so CI wouldn't have them."""
    benchmarks: list[str]
    """The ids of the tests that use pytest-benchmark's fixture."""
    model_tests: list[str]
    """The ids of the tests that use ours."""
    marks_code: bool
    """Whether any test has the marker ort_code."""
    arguments: list[str]
    """pytest's, here and in CI."""


@dataclass
class _Plan:
    arguments: list[str]
    """pytest's, here and in CI."""
    table: str = ""
    """To be added to pyproject.toml."""
    new_files: dict[Path, str] = field(default_factory=dict)
    former_texts: dict[Path, str] = field(default_factory=dict)
    """Of those among the new files that replace an earlier version of ours."""
    kept_files: list[Path] = field(default_factory=list)
    to_do: list[str] = field(default_factory=list)
    """What is left to the user."""


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--yes", "-y", action="store_true", help="don't ask before writing")
    parser.add_argument(
        "--report-only", action="store_true", help="the workflow reports slowdowns, and blocks no merge"
    )
    parser.add_argument("--ci", choices=list(map(str, Service)), help="whose workflow to write (default: the remote's)")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    with open_project({}) as project:
        project.repository.check_readable("ortperf init")
        root = project.settings.root
        survey = _survey(project)
        plan = _plan_settings(project, survey)
        service = Service(arguments.ci) if arguments.ci else None
        _plan_workflow(project, plan, service, arguments.report_only)
        _show(project, survey, plan)
        if not (arguments.yes or _is_confirmed()):
            say("Nothing was changed. To go ahead without being asked, pass --yes.")
            return 1

        if plan.table:
            _add_table(root / "pyproject.toml", plan.table)
        _record(project, plan.arguments)
        for path, text in plan.new_files.items():
            write_atomically(path, text.encode())

        paths = [root / "pyproject.toml", project.settings.baselines, *plan.new_files]
        adding = shell_command(["git", "add", *(os.path.relpath(path) for path in paths if path.exists())])
        say("\nThe gate is set up. What is left:")
        say("\n".join(f"- {step}" for step in [*plan.to_do, f"Commit it, with the models: {adding}"]))
    return 0


def _survey(project: Project) -> Survey:
    tests, arguments = _find_tests(project)
    root = project.settings.root
    names = sorted(path.relative_to(root).as_posix() for path in files_under(root))
    models = [name for name in names if name.lower().endswith(MODEL_SUFFIXES)]
    ignored_models = project.repository.ignored_among(models)
    return Survey(
        models=[name for name in models if name not in ignored_models],
        ignored_models=[name for name in models if name in ignored_models],
        benchmarks=_ids_without_parameters(test for test in tests if test.test),
        model_tests=_ids_without_parameters(test for test in tests if not test.test),
        marks_code=any("ort_code" in test.markers for test in tests),
        arguments=arguments,
    )


def _find_tests(project: Project) -> tuple[list[FoundTest], list[str]]:
    """The tests that could be gated, and the arguments with which pytest reaches them."""
    root = project.settings.root
    scratch = project.machine.scratch

    def tests_in(listing: Listing) -> list[FoundTest]:
        tests = [test for test in listing.tests if test.body]
        ignored = project.repository.ignored_among(list({test.owner for test in tests}))
        return [test for test in tests if test.owner not in ignored]

    listing = collect(_OUR_TESTS, scratch, cwd=root)
    if not listing.is_whole:
        raise UsageError(f"pytest can't collect this project's tests. Fix that first. It says:\n{listing.output}")
    tests = tests_in(listing)

    arguments = list(_OUR_TESTS)
    # Projects often keep their benchmarks out of a plain run, with `testpaths` or with a flag in `addopts`.
    if listing.testpaths and not tests:
        tests = tests_in(collect(_OUR_TESTS, scratch, Scope.EVERYWHERE, root))
        if tests:
            places = sorted({posixpath.dirname(test.owner) or test.owner for test in tests})
            arguments += ["-o", f"testpaths={shell_command([*listing.testpaths, *places])}"]
    if listing.skips_benchmarks:
        arguments += ["--benchmark-only", "--benchmark-enable"]
    if listing.has_coverage:  # the gate's tests alone wouldn't reach the project's least coverage
        arguments.append("--no-cov")
    return tests, arguments


def _ids_without_parameters(tests: Iterable[FoundTest]) -> list[str]:
    return list(dict.fromkeys(test.id.partition("[")[0] for test in tests))


def _plan_settings(project: Project, survey: Survey) -> _Plan:
    root = project.settings.root
    plan = _Plan(survey.arguments)
    if "ortperf" in read_pyproject(root).get("tool", {}):
        plan.kept_files.append(root / "pyproject.toml")
        plan.to_do += _not_in_the_table(project.settings, survey)
        return plan

    if not (survey.models or survey.benchmarks or survey.model_tests):
        ignored = ""
        if survey.ignored_models:
            ignored = f" git ignores {listed(survey.ignored_models)}, so CI wouldn't have it."
        raise UsageError(
            f"{root} has no .onnx or .ort model, and no test that uses `benchmark`.{ignored} "
            'Add one, or name a model yourself: put models = ["PATH"] under [tool.ortperf] in pyproject.toml.'
        )
    models = tomlkit.item(list(survey.models)).multiline(True)
    plan.table = toml_lines("[tool.ortperf]", {"models": models, "code": bool(survey.benchmarks)})
    return plan


def _not_in_the_table(settings: Settings, survey: Survey) -> list[str]:
    """What to add to a table that the project already has."""
    gates_models = settings.file_axes.models or survey.model_tests
    gates_code = survey.benchmarks and (settings.code or survey.marks_code)
    steps = []
    if survey.models and not gates_models:
        models = tomlkit.item(list(survey.models)).as_string()
        steps.append(f"To gate its models, add models = {models} to [tool.ortperf].")
    if survey.benchmarks and not gates_code:
        steps.append("To gate its benchmark tests, add code = true to [tool.ortperf].")
    if steps and not (gates_models or gates_code):
        raise UsageError(" ".join(["This project's settings gate nothing, and init doesn't edit them.", *steps]))
    return steps


def _plan_workflow(project: Project, plan: _Plan, service: Service | None, report_only: bool) -> None:
    repository = project.repository
    root = project.settings.root
    top = Path(repository.text("rev-parse", "--show-toplevel") or root)
    service = service or workflows.service_of(repository, top)
    if not report_only and service is not Service.NONE:
        # A gate that only reports doesn't start to block merges because its files are updated.
        report_only = _REPORT_ONLY in _text_of(top / workflows.MAIN_FILES[service])
    arguments = [*plan.arguments, _REPORT_ONLY] if report_only else plan.arguments

    if service is Service.NONE:
        command = shell_command(["pytest", *arguments, "--ort-changed"])
        plan.to_do.append(
            f"Have your CI run this on pull requests: {command}. For a workflow, pass --ci github or gitlab."
        )
        return

    root = root.resolve()
    top = top.resolve()
    install = installation(root, top, project.machine.builds.get().record(CPU))
    folder = relative_name(root, top) or "."
    job = workflows.CiJob(folder, install, shell_command(arguments), workflows.main_branch(repository))
    fit = workflows.fit(top) if service is Service.GITLAB else None
    for name, text in workflows.files_for(service, job, fit).items():
        _plan_file(plan, top, name, text)
    if not plan.new_files:
        return

    if install.advice:
        plan.to_do.append(install.advice)
    if fit and fit.advice:
        plan.to_do.append(fit.advice)
    if report_only:
        plan.to_do.append(f"When you want it to block merges, take {_REPORT_ONLY} out of the workflow.")


def _text_of(path: Path) -> str:
    return read_bytes(path).decode("utf-8-sig", "replace").replace("\r\n", "\n") if path.is_file() else ""


def _plan_file(plan: _Plan, top: Path, name: str, text: str) -> None:
    """A file that is there is replaced only if init wrote it for this project, and nobody has edited it."""
    path = top / name
    existing = _text_of(path)
    if not os.path.lexists(path):
        plan.new_files[path] = text
        return

    is_of_another_project = bool(existing) and not workflows.folders_in(text) <= workflows.folders_in(existing)
    if existing != text and workflows.is_unedited(existing) and not is_of_another_project:
        plan.new_files[path] = text
        plan.former_texts[path] = existing
        return

    plan.kept_files.append(path)
    if name == workflows.GITLAB_MAIN_FILE:
        if workflows.OUR_GITLAB_FILE not in existing:
            plan.to_do.append(f"Add `- local: {workflows.OUR_GITLAB_FILE}` under `include:` in {name}.")
    elif is_of_another_project:
        plan.to_do.append(f"{name} doesn't run this project. Copy its jobs for this folder.")
    elif existing != text:
        plan.to_do.append(f"{name} isn't as this release writes it. To get that, delete it and run init again.")


def _show(project: Project, survey: Survey, plan: _Plan) -> None:
    lines = []
    root = project.settings.root
    if root != project.settings.working_folder:
        lines.append(f"The project is {root}. To set up only this folder, give it a pyproject.toml.")
    kinds = {"model": survey.models, "benchmark test": survey.benchmarks, "model test": survey.model_tests}
    lines += [f"Found {counted(len(names), kind)}: {listed(names)}" for kind, names in kinds.items() if names]
    if survey.ignored_models and plan.table:
        lines.append(f"Left out, since git ignores it and CI wouldn't have it: {listed(survey.ignored_models)}")

    lines.append("\nThis will:")
    if plan.table:
        lines += ["- add to pyproject.toml:", *(f"    {line}" for line in plan.table.splitlines())]
    folder = os.path.relpath(project.settings.baselines)
    lines.append(f"- record the baselines that {folder}/ lacks, with: {shell_command(['pytest', *plan.arguments])}")
    for path, text in plan.new_files.items():
        lines.append(f"- {'update' if path in plan.former_texts else 'write'} {os.path.relpath(path)}")
        former = plan.former_texts.get(path)
        if former:
            lines += [f"    {line}" for line in _changed_lines(former, text)]
    lines += [f"- leave {os.path.relpath(path)} as it is" for path in plan.kept_files]
    say("\n".join(lines) + "\n")


def _changed_lines(former: str, text: str) -> list[str]:
    diff = list(difflib.unified_diff(former.splitlines(), text.splitlines(), n=0, lineterm=""))
    return [line for line in diff[2:] if not line.startswith("@@")]  # the first two name the files


def _is_confirmed() -> bool:
    try:
        return input("Go ahead? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        return False


def _add_table(path: Path, table: str) -> None:
    old = read_bytes(path) if path.exists() else b""
    newline = b"\r\n" if b"\r\n" in old else b"\n"
    if not old.strip():
        gap = b""
    elif old.endswith(b"\n"):
        gap = newline
    else:
        gap = newline * 2
    new = old + gap + table.encode().replace(b"\n", newline)
    try:
        tomllib.loads(new.decode("utf-8-sig"))
    except tomllib.TOMLDecodeError as error:  # as when `tool` is an inline table
        raise UsageError(f"The table can't be added to the end of {path} ({error}). Add it by hand.") from None
    write_atomically(path, new)


def _record(project: Project, arguments: list[str]) -> None:
    """Without --ort-update, a run writes only the baselines that are missing."""
    settings = project.settings
    if settings.update:
        raise UsageError("With update = true, a run would replace the baselines. Take it out of [tool.ortperf].")
    command = [sys.executable, "-m", "pytest", "-q", *arguments, "--ort-changed", _REPORT_ONLY, "--ort-base=none"]
    # The gate limits the time of every load and call.
    status = subprocess.run(command, cwd=settings.root, env={**os.environ, "CI": "false"}).returncode
    if status or not project.baselines.folder.names():
        cause = "pytest failed" if status else "no case was measured"
        raise OrtperfError(
            f"The baselines aren't all recorded, since {cause}; see above. No workflow was written. Fix that, or "
            "change what [tool.ortperf] gates, and run `ortperf init` again."
        )
