"""`ortperf baselines`"""

import argparse
import fnmatch
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from pytest_ortperf.cli.context import add_flags, given_flags, open_project, say, say_table
from pytest_ortperf.config.project import absolute, relative_name
from pytest_ortperf.domain.errors import OrtperfError, UsageError
from pytest_ortperf.domain.records import Record
from pytest_ortperf.domain.results import CaseResult
from pytest_ortperf.domain.text import counted, json_text, read_bytes
from pytest_ortperf.domain.units import format_ms
from pytest_ortperf.domain.verdicts import Method, Verdict
from pytest_ortperf.gate.project import Project
from pytest_ortperf.report import document
from pytest_ortperf.report.history import diff_lines
from pytest_ortperf.store import baseline_file, baselines
from pytest_ortperf.store.baseline_file import BaselineFile, Resolution, has_conflict, same_subject
from pytest_ortperf.store.lookup import unused_records
from pytest_ortperf.system import files
from pytest_ortperf.system.forges import Forge
from pytest_ortperf.system.git import Repository, literal

_CHOICES = {
    Resolution.OURS: "kept our baseline, which matches the work tree, and dropped theirs.",
    Resolution.THEIRS: "kept their baseline, which matches the work tree, and dropped ours.",
    Resolution.BOTH_MATCH: "kept our baseline and dropped theirs, which has other inputs or settings.",
    Resolution.NEITHER_MATCHES: (
        "kept our baseline and dropped theirs. Neither matches the work tree, so a run replays it."
    ),
    Resolution.JOINED: "both branches accepted a change, so the baseline is now the merged code.",
    Resolution.OURS_OVER_DELETION: "kept our changed baseline, which their branch had removed.",
    Resolution.THEIRS_OVER_DELETION: "kept their changed baseline, which our branch had removed.",
}
BRANCH = "ortperf/baselines"
_TITLE = "Update the performance baselines"
_TEXT = (
    "These cases have got faster, or had no baseline, or had no times for this runner. Merge this, so that a later "
    "slowdown can't hide in the gain, and so that a slower driver or system is noticed."
)
_AUTHOR = {"NAME": "ortperf", "EMAIL": "ortperf@example.invalid"}


def define(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    made = {}
    for name, run, text in (
        ("list", _list, "show every baseline"),
        ("diff", _diff, "show what changed since a git ref"),
        ("accept", _accept, "make the results in JSON reports the baseline, without measuring again"),
        ("propose", _propose, "in CI, open a pull request with the improvements and the missing times in JSON reports"),
        ("merge", _merge, "resolve git conflicts in baseline files"),
        ("prune", _prune, "remove baselines whose model or test is gone"),
    ):
        made[name] = actions.add_parser(name, help=text, description=text)
        add_flags(made[name], "baselines")
        made[name].set_defaults(run=lambda arguments, run=run: _in_project(arguments, run))
    made["diff"].add_argument("ref", nargs="?", default="HEAD", metavar="REF", help="default: HEAD")
    for name in ("accept", "propose"):
        made[name].add_argument("reports", nargs="+", type=Path, metavar="REPORT.json")
        add_flags(made[name], "store")
    made["merge"].add_argument("files", nargs="*", metavar="FILE", help="default: every one that has a conflict")
    made["prune"].add_argument(
        "--match", action="append", default=[], metavar="PATTERN", help="also remove ids like this; * is any text"
    )
    made["prune"].add_argument("--dry-run", action="store_true", help="only say what would go")


def _in_project(arguments: argparse.Namespace, run: Callable[[Project, argparse.Namespace], int | None]) -> int | None:
    with open_project(given_flags(arguments)) as project:
        return run(project, arguments)


def _list(project: Project, arguments: argparse.Namespace) -> None:
    rows = [
        (
            case_id,
            format_ms(entry.median_ms, like=1),
            record.recipe.model.digest[:6] if record.recipe.model else "code",
            str(entry.runtime),
            str(entry.machine_class),
        )
        for case_id, record in project.baselines.own.records().items()
        for entry in record.machines
    ]
    say_table(
        [("case", "median", "model", "runtime", "machine"), *rows]
        if rows
        else [(f"No baselines in {project.settings.baselines}.",)],
        [1],
    )


def _folder_in_git(project: Project) -> str:
    if (folder := relative_name(project.settings.baselines, project.settings.root)) is None:
        raise UsageError(f"{project.settings.baselines} is outside the project, so git has no other version of it.")
    return folder


def _diff(project: Project, arguments: argparse.Namespace) -> None:
    repository = project.repository
    commit = baselines.resolve(repository, arguments.ref, "baselines diff")
    before = baselines.at_commit(repository, commit, _folder_in_git(project)).records()
    after = project.baselines.own.records()
    lines = [
        line
        for case_id in sorted({*before, *after})
        for line in diff_lines(case_id, before.get(case_id), after.get(case_id))
    ]
    say("\n".join(lines) or f"No baseline has changed since {arguments.ref}.")


def _accept(
    project: Project,
    arguments: argparse.Namespace,
    advice: str = " Commit the change.",
    is_wanted: Callable[[CaseResult], bool] = lambda case: True,
) -> int:
    folder = project.baselines.folder
    by_file: dict[str, list[tuple[str, Record]]] = {}
    first: dict[str, Record] = {}
    left_out = unchanged = 0
    for path in arguments.reports:
        cases = document.read(path).cases
        wanted = [case for case in cases if is_wanted(case) and not case.is_left_out]
        unchanged += len(cases) - len(wanted)
        for case in wanted:
            name = case.baseline or ""
            if case.record is None or case.verdict in (Verdict.ERROR, Verdict.OVER_BUDGET, Verdict.SKIPPED):
                left_out += case.verdict is not Verdict.SKIPPED
                say(f"left out {case.id}: {case.verdict}, {case.message.partition(chr(10))[0]}")
                continue
            if not case.id.startswith(baselines.owner_of(name, case.id)):
                raise UsageError(f"{path} is damaged at {case.id}: it names the wrong file. Download it again.")
            if not same_subject(first.setdefault(case.id, case.record), case.record):
                raise UsageError(f"The reports disagree on what {case.id} measured. Give the reports of one commit.")
            folder.read(name).get(case.id)  # so that nothing is written if any file is damaged
            by_file.setdefault(name, []).append((case.id, case.record))
    if not (by_file or unchanged):
        raise UsageError("The reports hold no result that can be accepted. Those of --ort-against have none.")
    remarks = (note for record in first.values() for note in project.keep_recorded(record.recipe))
    for text in dict.fromkeys(note.text for note in remarks):
        say(f"note: {text}")
    changed = [case_id for name, results in by_file.items() for case_id in folder.accept(name, results)]
    for note in project.baselines.kept_from_git(by_file):
        say(f"note: {note.text}")
    say(f"Updated {counted(len(changed), 'baseline')}.{advice}" if changed else "No baseline needed a change.")
    return int(left_out > 0)


def _is_worth_proposing(case: CaseResult) -> bool:
    """A slowdown is for a person to accept. A case that compared nothing lacks a baseline, or times."""
    is_faster = case.verdict is Verdict.IMPROVED and case.method is Method.REPLAY
    return case.record is not None and (is_faster or case.verdict in (Verdict.NEW, Verdict.UNCHANGED))


def _propose(project: Project, arguments: argparse.Namespace) -> None:
    from pytest_ortperf.system.forges import this_jobs_forge

    forge = this_jobs_forge()
    if forge is None or forge.request or not forge.branch:
        raise UsageError(
            "propose runs in a job for a push on GitHub or GitLab. Elsewhere, commit the baselines yourself."
        )
    project.repository.check_readable("propose")
    _accept(project, arguments, advice="", is_wanted=_is_worth_proposing)
    if (commit := commit_of(project.repository, _folder_in_git(project))) is None:
        say("There is nothing to propose.")
        return
    try:
        say(f"Proposed the new baselines: {propose(project.repository, commit, forge)}")
    except OrtperfError as error:
        raise OrtperfError(
            f"The new baselines couldn't be proposed: {error}. "
            f"Give {forge.token_variable} the right to push a branch and to open a pull request."
        ) from None


def _merge(project: Project, arguments: argparse.Namespace) -> None:
    settings, folder, repository = project.settings, project.baselines.folder, project.repository
    names = folder.names()
    if arguments.files:
        names = [
            relative_name(absolute(text, settings.working_folder), settings.baselines) or text
            for text in arguments.files
        ]
    marked = {name: json_text(read_bytes(folder.path(name)), folder.path(name)) for name in names}
    conflicted = [name for name in names if has_conflict(marked[name])]
    for name in conflicted:
        path, in_git = folder.path(name), relative_name(folder.path(name), settings.root)
        texts = baseline_file.versions(repository, in_git, marked[name])
        ancestor, ours, theirs = (BaselineFile(text, name) for text in texts)
        merged, dropped = baseline_file.resolve(
            ancestor, ours, theirs, lambda record: project.is_in_the_work_tree(record.recipe)
        )
        with files.locked(path):
            files.write_atomically(path, merged.encode())
        say(f"Merged {in_git or path}. Now `git add` it.")
        for case_id, choice in dropped.items():
            say(f"  {case_id}: {_CHOICES[choice]}")
    if not conflicted:
        say("No baseline has a conflict.")


def _prune(project: Project, arguments: argparse.Namespace) -> None:
    project.repository.check_readable("Telling a removed model from one that git ignores")
    texts = project.baselines.own.whole()
    to_remove = unused_records(texts, project.settings.root, project.repository)
    for pattern in arguments.match:
        matches = {
            case_id: name
            for name, text in texts.items()
            for case_id in text
            if fnmatch.fnmatchcase(case_id, pattern.replace("[", "[[]"))
        }
        if not matches:
            raise UsageError(f"--match {pattern} matches no baseline. See `ortperf baselines list`.")
        to_remove |= matches
    for name in () if arguments.dry_run else set(to_remove.values()):
        project.baselines.folder.rewrite(name, lambda text: {case_id: None for case_id in text if case_id in to_remove})
    say(
        "\n".join(
            [
                *(f"- {case_id}" for case_id in sorted(to_remove)),
                f"{'Would remove' if arguments.dry_run else 'Removed'} {counted(len(to_remove), 'baseline')}.",
            ]
        )
    )


def commit_of(repository: Repository, folder: str) -> str | None:
    """A commit after HEAD that changes only the baselines. None if they are as HEAD has them.

    No branch points at it, and the index stays as it is.
    """
    with tempfile.TemporaryDirectory() as temporary:
        index = {"GIT_INDEX_FILE": os.path.join(temporary, "index")}
        repository.run("read-tree", "HEAD", variables=index)
        repository.run("add", "--all", "--", literal(folder), variables=index)
        tree = repository.run("write-tree", variables=index).decode().strip()
    if tree == repository.text("rev-parse", "HEAD^{tree}"):
        return None
    author = {f"GIT_{role}_{key}": value for role in ("AUTHOR", "COMMITTER") for key, value in _AUTHOR.items()}
    author = {name: os.environ.get(name, value) for name, value in author.items()}
    return repository.run("commit-tree", "-p", "HEAD", "-m", _TITLE, tree, variables=author).decode().strip()


def propose(repository: Repository, commit: str, forge: Forge) -> str:
    """Returns the pull request's address. An earlier proposal is out of date, so it is replaced."""
    # Git LFS's hook would look for models to upload, and this commit has none.
    push = ("push", "--quiet", "--force", "--no-verify", forge.git_url, f"{commit}:refs/heads/{BRANCH}")
    repository.run(*push, variables=forge.git_variables())
    return forge.open_request(BRANCH, _TITLE, _TEXT)
