"""`ortperf baselines`: reading and changing the baseline files, without measuring anything."""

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
from pytest_ortperf.report import accepting, document
from pytest_ortperf.report.history import diff_lines
from pytest_ortperf.store import baseline_file, baselines
from pytest_ortperf.store.baseline_file import BaselineFile, Resolution, has_conflict, same_subject
from pytest_ortperf.store.lookup import unused_records
from pytest_ortperf.system import files
from pytest_ortperf.system.forges import Forge
from pytest_ortperf.system.git import Repository, literal

_RESOLUTIONS = {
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

# The pull request that `propose` opens.
BRANCH = "ortperf/baselines"
_TITLE = "Update the performance baselines"
_TEXT = (
    "These cases have got faster, or had no baseline, or had no times for this runner. Merge this, so that a later "
    "slowdown can't hide in the gain, and so that a slower driver or system is noticed."
)
_AUTHOR = {"NAME": "ortperf", "EMAIL": "ortperf@example.invalid"}


def define(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)

    def add_action(
        name: str, run: Callable[[Project, argparse.Namespace], int | None], text: str
    ) -> argparse.ArgumentParser:
        action = actions.add_parser(name, help=text, description=text)
        add_flags(action, "baselines")
        action.set_defaults(run=lambda arguments: _in_project(arguments, run))
        return action

    add_action("list", _list, "show every baseline")

    diff = add_action("diff", _diff, "show what changed since a git ref")
    diff.add_argument("ref", nargs="?", default="HEAD", metavar="REF", help="default: HEAD")

    accept = add_action("accept", _accept, "make the results in JSON reports the baseline, without measuring again")
    propose = add_action(
        "propose", _propose, "in CI, open a pull request with the improvements and the missing times in JSON reports"
    )
    for action in (accept, propose):
        action.add_argument("reports", nargs="+", metavar="REPORT.json", help="or the results that a comment gives")
        add_flags(action, "store")

    merge = add_action("merge", _merge, "resolve git conflicts in baseline files")
    merge.add_argument("files", nargs="*", metavar="FILE", help="default: every one that has a conflict")

    prune = add_action("prune", _prune, "remove baselines whose model or test is gone")
    prune.add_argument(
        "--match", action="append", default=[], metavar="PATTERN", help="also remove ids like this; * is any text"
    )
    prune.add_argument("--dry-run", action="store_true", help="only say what would go")


def _in_project(arguments: argparse.Namespace, run: Callable[[Project, argparse.Namespace], int | None]) -> int | None:
    with open_project(given_flags(arguments)) as project:
        return run(project, arguments)


def _list(project: Project, arguments: argparse.Namespace) -> None:
    rows = []
    for case_id, record in project.baselines.own.records().items():
        model = record.recipe.model.digest[:6] if record.recipe.model else "code"
        for entry in record.machines:
            median = format_ms(entry.median_ms, like=1)
            rows.append((case_id, median, model, str(entry.runtime), str(entry.machine_class)))
    if rows:
        say_table([("case", "median", "model", "runtime", "machine"), *rows], right=[1])
    else:
        say_table([(f"No baselines in {project.settings.baselines}.",)], right=[1])


def _folder_in_git(project: Project) -> str:
    folder = relative_name(project.settings.baselines, project.settings.root)
    if folder is None:
        raise UsageError(f"{project.settings.baselines} is outside the project, so git has no other version of it.")
    return folder


def _diff(project: Project, arguments: argparse.Namespace) -> None:
    repository = project.repository
    commit = baselines.resolve_ref(repository, arguments.ref, "baselines diff")
    before = baselines.at_commit(repository, commit, _folder_in_git(project)).records()
    after = project.baselines.own.records()
    lines: list[str] = []
    for case_id in sorted({*before, *after}):
        lines += diff_lines(case_id, before.get(case_id), after.get(case_id))
    say("\n".join(lines) or f"No baseline has changed since {arguments.ref}.")


def _accept(
    project: Project,
    arguments: argparse.Namespace,
    advice: str = " Commit the change.",
    is_wanted: Callable[[CaseResult], bool] = lambda case: True,
) -> int:
    """Every report is checked before anything is written. Exits with 1 if a result can't be accepted."""
    folder = project.baselines.folder
    by_file: dict[str, list[tuple[str, Record]]] = {}
    first_records: dict[str, Record] = {}
    has_unwanted_cases = False
    has_refused_a_case = False
    for word in arguments.reports:
        is_packed = word.startswith(accepting.PREFIX)
        source = "The command" if is_packed else word
        report = accepting.unpacked(word) if is_packed else document.read(Path(word))
        for case in report.cases:
            if not is_wanted(case) or case.is_left_out:
                has_unwanted_cases = True
                continue
            if case.record is None or case.verdict in (Verdict.ERROR, Verdict.OVER_BUDGET, Verdict.SKIPPED):
                if case.verdict is not Verdict.SKIPPED:
                    has_refused_a_case = True
                first_line = case.message.partition("\n")[0]
                say(f"left out {case.id}: {case.verdict}, {first_line}")
                continue

            name = case.baseline or ""
            if not case.id.startswith(baselines.owner_of(name, case.id)):
                raise UsageError(f"{source} is damaged at {case.id}: it names the wrong file. Download it again.")
            first_record = first_records.setdefault(case.id, case.record)
            if not same_subject(first_record, case.record):
                raise UsageError(f"The reports disagree on what {case.id} measured. Give the reports of one commit.")
            folder.read(name).get(case.id)  # so that nothing is written if any file is damaged
            by_file.setdefault(name, []).append((case.id, case.record))
    if not (by_file or has_unwanted_cases):
        raise UsageError("The reports hold no result that can be accepted. Those of --ort-against have none.")

    remarks = []
    for record in first_records.values():
        remarks += [note.text for note in project.keep_recorded(record.recipe)]
    for text in dict.fromkeys(remarks):
        say(f"note: {text}")

    changed: list[str] = []
    for name, records in by_file.items():
        changed += folder.accept(name, records)
    for note in project.baselines.make_sure_git_takes(by_file):
        say(f"note: {note.text}")
    say(f"Updated {counted(len(changed), 'baseline')}.{advice}" if changed else "No baseline needed a change.")
    return 1 if has_refused_a_case else 0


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
    commit = _commit_of(project.repository, _folder_in_git(project))
    if commit is None:
        say("There is nothing to propose.")
        return
    try:
        address = _open_pull_request(project.repository, commit, forge)
    except OrtperfError as error:
        raise OrtperfError(
            f"The new baselines couldn't be proposed: {error}. "
            f"Give {forge.token_variable} the right to push a branch and to open a pull request."
        ) from None
    say(f"Proposed the new baselines: {address}")


def _commit_of(repository: Repository, folder: str) -> str | None:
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
    ours = {f"GIT_{role}_{key}": value for role in ("AUTHOR", "COMMITTER") for key, value in _AUTHOR.items()}
    author = {name: os.environ.get(name, value) for name, value in ours.items()}
    return repository.run("commit-tree", "-p", "HEAD", "-m", _TITLE, tree, variables=author).decode().strip()


def _open_pull_request(repository: Repository, commit: str, forge: Forge) -> str:
    """Returns its address. An earlier proposal is out of date, so it is replaced."""
    # Git LFS's hook would look for models to upload, and this commit has none.
    push = ("push", "--quiet", "--force", "--no-verify", forge.git_url, f"{commit}:refs/heads/{BRANCH}")
    repository.run(*push, variables=forge.git_variables())
    return forge.open_request(BRANCH, _TITLE, _TEXT)


def _merge(project: Project, arguments: argparse.Namespace) -> None:
    settings = project.settings
    folder = project.baselines.folder
    repository = project.repository
    names = folder.names()
    if arguments.files:
        names = [
            relative_name(absolute(text, settings.working_folder), settings.baselines) or text
            for text in arguments.files
        ]
    texts = {name: json_text(read_bytes(folder.path(name)), folder.path(name)) for name in names}
    conflicted = [name for name in names if has_conflict(texts[name])]

    for name in conflicted:
        path = folder.path(name)
        in_git = relative_name(path, settings.root)
        versions = baseline_file.conflicting_versions(repository, in_git, texts[name])
        ancestor, ours, theirs = (BaselineFile(text, name) for text in versions)
        merged, dropped = baseline_file.resolve_conflict(
            ancestor, ours, theirs, lambda record: project.is_in_the_work_tree(record.recipe)
        )
        with files.locked(path):
            files.write_atomically(path, merged.encode())
        say(f"Merged {in_git or path}. Now `git add` it.")
        for case_id, resolution in dropped.items():
            say(f"  {case_id}: {_RESOLUTIONS[resolution]}")
    if not conflicted:
        say("No baseline has a conflict.")


def _prune(project: Project, arguments: argparse.Namespace) -> None:
    project.repository.check_readable("Telling a removed model from one that git ignores")
    by_name = project.baselines.own.whole()
    to_remove = unused_records(by_name, project.settings.root, project.repository)
    for pattern in arguments.match:
        escaped = pattern.replace("[", "[[]")  # ids hold brackets
        matches = {
            case_id: name for name, file in by_name.items() for case_id in file if fnmatch.fnmatchcase(case_id, escaped)
        }
        if not matches:
            raise UsageError(f"--match {pattern} matches no baseline. See `ortperf baselines list`.")
        to_remove |= matches

    if not arguments.dry_run:
        folder = project.baselines.folder
        for name in set(to_remove.values()):
            folder.rewrite(name, lambda file: {case_id: None for case_id in file if case_id in to_remove})
    lines = [f"- {case_id}" for case_id in sorted(to_remove)]
    lines.append(f"{'Would remove' if arguments.dry_run else 'Removed'} {counted(len(to_remove), 'baseline')}.")
    say("\n".join(lines))
