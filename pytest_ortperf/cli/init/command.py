"""`ortperf init`: setting a project up.

It surveys what could be gated, makes a plan and shows it. If the user agrees, it edits pyproject.toml, records the
baselines and writes the CI files. It changes no other file of the user's.
"""

import argparse
import difflib
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import tomlkit

from pytest_ortperf.cli.context import open_project, say
from pytest_ortperf.cli.init import table, workflows
from pytest_ortperf.cli.init.installing import installation
from pytest_ortperf.cli.init.survey import Survey, paths_of_tests, survey_of
from pytest_ortperf.cli.init.workflows import Service
from pytest_ortperf.config.project import relative_name
from pytest_ortperf.config.providers import CPU
from pytest_ortperf.config.settings import read_pyproject
from pytest_ortperf.domain.errors import OrtperfError, UsageError
from pytest_ortperf.domain.text import counted, listed, read_bytes, shell_command
from pytest_ortperf.gate.project import Project
from pytest_ortperf.report import document
from pytest_ortperf.system.files import write_atomically

_REPORT_ONLY = "--ort-report-only"


@dataclass
class _Plan:
    arguments: list[str]
    """pytest's, here and in CI."""
    adds_the_table: bool = False
    gates_code: bool = False
    new_models: list[str] = field(default_factory=list)
    gone_models: dict[str, str | None] = field(default_factory=dict)
    """Each with its successor, if it has one."""
    unlisted: list[str] = field(default_factory=list)
    """The models that a table with no list could gate."""
    asks_the_tests: bool = False
    """Whether those that a gated test runs are left out of `new_models` and `unlisted`."""
    new_files: dict[Path, str] = field(default_factory=dict)
    former_texts: dict[Path, str] = field(default_factory=dict)
    """Of those among the new files that replace an earlier version of ours."""
    kept_files: list[Path] = field(default_factory=list)
    to_do: list[str] = field(default_factory=list)
    """What is left to the user."""


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", metavar="PATH", help="gate only the tests in these files and folders")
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
        top = Path(project.repository.text("rev-parse", "--show-toplevel") or root)
        service = Service(arguments.ci) if arguments.ci else workflows.service_of(project.repository, top)
        # What an earlier run was asked for still holds when its files are updated.
        workflow = "" if service is Service.NONE else _text_of(top / workflows.MAIN_FILES[service])
        paths = paths_of_tests(project, arguments.paths) or workflows.paths_of_tests_in(workflow, root, top)

        survey = survey_of(project, paths)
        plan = _plan_settings(project, survey)
        _plan_workflow(project, plan, top, service, arguments.report_only or _REPORT_ONLY in workflow)
        _show(project, survey, plan)
        if not (arguments.yes or _is_confirmed()):
            say("Nothing was changed. To go ahead without being asked, pass --yes.")
            return 1

        _set_up(project, survey, plan)
        for path, text in plan.new_files.items():
            write_atomically(path, text.encode())

        changed = [root / "pyproject.toml", project.settings.baselines, *plan.new_files]
        adding = shell_command(["git", "add", *(os.path.relpath(path) for path in changed if path.exists())])
        say("\nThe gate is set up. What is left:")
        say("\n".join(f"- {step}" for step in [*plan.to_do, f"Commit it, with the models: {adding}"]))
    return 0


def _plan_settings(project: Project, survey: Survey) -> _Plan:
    root = project.settings.root
    plan = _Plan(survey.arguments)
    # A test that names no model takes those of the list, so the list must have them all.
    needs_every_model = any(not (test.test or test.case.model) for test in survey.tests)
    named_by_tests = {test.case.model.name for test in survey.tests if test.case.model}
    models = [name for name in survey.models if needs_every_model or name not in named_by_tests]

    if "ortperf" in read_pyproject(root).get("tool", {}):
        _plan_for_an_existing_table(project, survey, models, plan)
    elif survey.models or survey.tests:
        plan.adds_the_table = True
        plan.gates_code = bool(survey.benchmarks)
        plan.new_models = models
    else:
        ignored = ""
        if survey.ignored_models:
            ignored = (
                f" git ignores {listed(survey.ignored_models)}, so CI wouldn't have it, unless you set `build` to the "
                "command that makes it."
            )
        raise UsageError(
            f"{root} has no .onnx or .ort model, and no test that uses `benchmark`.{ignored} "
            'Add one, or name a model yourself: put models = ["PATH"] under [tool.ortperf] in pyproject.toml.'
        )
    plan.asks_the_tests = plan.gates_code and bool(plan.new_models or plan.unlisted) and not needs_every_model
    return plan


def _plan_for_an_existing_table(project: Project, survey: Survey, models: list[str], plan: _Plan) -> None:
    """Only its list of models is edited. Whatever else it lacks is left to the user."""
    settings = project.settings
    plan.gates_code = bool(survey.benchmarks) and (settings.code or survey.marks_code)
    plan.gone_models = table.gone_models(project)
    plan.new_models = [name for name in table.new_models(project, models) if name not in plan.gone_models.values()]
    if not (plan.gone_models or plan.new_models):
        plan.kept_files.append(settings.root / "pyproject.toml")

    gates_models = settings.file_axes.models or survey.model_tests or plan.new_models
    if not gates_models:
        plan.unlisted = models
    if survey.benchmarks and not plan.gates_code:
        plan.to_do.append("To gate its benchmark tests, add code = true to [tool.ortperf].")
    steps = [*_how_to_list(plan.unlisted), *plan.to_do]
    if steps and not (gates_models or plan.gates_code):
        raise UsageError(" ".join(["This project's settings gate nothing, and init doesn't edit them.", *steps]))


def _how_to_list(models: list[str]) -> list[str]:
    if not models:
        return []
    return [f"To gate its models, add models = {tomlkit.item(models).as_string()} to [tool.ortperf]."]


def _plan_workflow(project: Project, plan: _Plan, top: Path, service: Service, report_only: bool) -> None:
    repository = project.repository
    root = project.settings.root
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
    # In a shell of its own, as the old version runs it. On GitLab, a `cd` would otherwise move the gate too.
    build = f"sh -c {shlex.quote(project.settings.build)}".splitlines() if project.settings.build else []
    install = install._replace(commands=[*install.commands, *build])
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
    if survey.ignored_models and plan.adds_the_table:
        lines.append(f"Left out, since git ignores it and CI wouldn't have it: {listed(survey.ignored_models)}")
    if survey.broken:
        lines.append(f"Ignored, since it has no benchmark and can't be imported: {listed(survey.broken)}")

    lines.append("\nThis will:")
    if plan.adds_the_table:
        text = table.text_of(plan.new_models, plan.gates_code)
        lines += ["- add to pyproject.toml:", *(f"    {line}" for line in text.splitlines())]
    elif plan.gone_models or plan.new_models:
        lines.append("- bring the list of models in pyproject.toml up to date:")
        lines += [f"    {old} -> {new}" if new else f"    - {old}" for old, new in plan.gone_models.items()]
        lines += [f"    + {name}" for name in plan.new_models]
    if plan.asks_the_tests and plan.new_models:
        lines.append("  but for any model that a benchmark test is seen to run")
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


def _set_up(project: Project, survey: Survey, plan: _Plan) -> None:
    """Write the settings and record the baselines. The tests go first, since they show which models they run."""
    if project.settings.update:
        raise UsageError("With update = true, a run would replace the baselines. Take it out of [tool.ortperf].")
    path = project.settings.root / "pyproject.toml"
    if plan.gone_models:
        table.update(path, plan.gone_models, new=())

    run_by_tests: list[str] = []
    try:
        if plan.asks_the_tests:
            run_by_tests = _record_the_tests(project, plan)
    finally:  # after a failure, the user is told to edit the table
        new_models = [name for name in plan.new_models if name not in run_by_tests]
        if plan.adds_the_table:
            table.add(path, table.text_of(new_models, plan.gates_code))
        elif new_models:
            table.update(path, {}, new_models)
    if new_models or not plan.asks_the_tests:
        _record(project, [*plan.arguments, "--ort-changed"])

    if run_by_tests:
        say(f"\nLeft out of `models`, since a gated test runs it already: {listed(run_by_tests)}")
    plan.to_do[:0] = _how_to_list([name for name in plan.unlisted if name not in run_by_tests])


def _record_the_tests(project: Project, plan: _Plan) -> list[str]:
    """Returns the models that their timed calls run. By itself, such a model may be too small a part to matter."""
    report = project.machine.scratch / "report.json"
    _record(project, [*plan.arguments, *(["--ort-code"] if plan.adds_the_table else []), f"--ort-json={report}"])
    names = {session.model for case in document.read(report).cases for session in case.sessions or () if session.runs}
    # An installed copy of a model is named from its package on.
    return [model for model in (*plan.new_models, *plan.unlisted) if any(_ends_in(model, name) for name in names)]


def _ends_in(path: str, name: str) -> bool:
    return path == name or ("/" in name and path.endswith(f"/{name}"))


def _record(project: Project, arguments: list[str]) -> None:
    """Without --ort-update, a run writes only the baselines that are missing."""
    command = [sys.executable, "-m", "pytest", "-q", *arguments, _REPORT_ONLY, "--ort-base=none"]
    # The gate limits the time of every load and call.
    status = subprocess.run(command, cwd=project.settings.root, env={**os.environ, "CI": "false"}).returncode
    if status or not project.baselines.folder.names():
        cause = "pytest failed" if status else "no case was measured"
        raise OrtperfError(
            f"The baselines aren't all recorded, since {cause}; see above. No workflow was written. Fix that, or "
            "change what [tool.ortperf] gates, and run `ortperf init` again."
        )
