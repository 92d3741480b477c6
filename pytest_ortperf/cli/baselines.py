"""`ortperf baselines`"""

import argparse
import fnmatch
from collections.abc import Callable, Iterator
from pathlib import Path

from pytest_ortperf.cli.context import add_flags, given_flags, open_workspace, say, say_table
from pytest_ortperf.config.project import absolute, relative_name
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.results import Json
from pytest_ortperf.domain.text import counted, read_text
from pytest_ortperf.domain.units import format_change, format_ms
from pytest_ortperf.environments import builds
from pytest_ortperf.gate.history import describe_machine, paired_ratio, what_changed
from pytest_ortperf.gate.workspace import Workspace
from pytest_ortperf.report import document as doc
from pytest_ortperf.store import base_ref, baseline_text, baselines, conflicts, records
from pytest_ortperf.store.baseline_text import BaselineText
from pytest_ortperf.system import files


def define(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    made = {}
    for name, run, text in (
        ("list", _list, "show every record"),
        ("diff", _diff, "show what changed since a git ref"),
        ("accept", _accept, "make the results in JSON reports the baseline, without measuring again"),
        ("merge", _merge, "resolve git conflicts in baseline files"),
        ("prune", _prune, "remove records whose model or test is gone"),
    ):
        made[name] = actions.add_parser(name, help=text, description=text)
        add_flags(made[name], "baselines")
        made[name].set_defaults(run=lambda arguments, run=run: _in_workspace(arguments, run))
    made["diff"].add_argument("ref", nargs="?", default="HEAD", metavar="REF", help="default: HEAD")
    made["accept"].add_argument("reports", nargs="+", type=Path, metavar="REPORT.json")
    add_flags(made["accept"], "store")
    made["merge"].add_argument("files", nargs="*", metavar="FILE", help="default: every one that has a conflict")
    made["prune"].add_argument(
        "--match", action="append", default=[], metavar="PATTERN", help="also remove ids like this; * is any text"
    )
    made["prune"].add_argument("--dry-run", action="store_true", help="only say what would go")


def _in_workspace(
    arguments: argparse.Namespace, run: Callable[[Workspace, argparse.Namespace], int | None]
) -> int | None:
    with open_workspace(given_flags(arguments)) as workspace:
        return run(workspace, arguments)


def _all(source: baselines.Baselines) -> dict[str, Json]:
    return {case_id: record for text in source.whole().values() for case_id, record in text.all().items()}


def _list(workspace: Workspace, arguments: argparse.Namespace) -> None:
    rows = [
        (
            case_id,
            format_ms(entry["metrics"]["median_ms"], like=1),
            record["recipe"]["model"]["digest"][:6],
            builds.describe(entry["runtime"]),
            describe_machine(entry),
        )
        for case_id, record in _all(workspace.own).items()
        for entry in record["machines"]
    ]
    say_table(
        [("case", "median", "model", "runtime", "machine"), *rows]
        if rows
        else [(f"No baselines in {workspace.settings.baselines}.",)],
        [1],
    )


def _folder_in_git(workspace: Workspace) -> str:
    if (folder := relative_name(workspace.settings.baselines, workspace.settings.root)) is None:
        raise UsageError(f"{workspace.settings.baselines} is outside the project, so git has no other version of it.")
    return folder


def _diff(workspace: Workspace, arguments: argparse.Namespace) -> None:
    repository = workspace.archive.repository
    commit = base_ref.resolve(repository, arguments.ref, workspace.settings.offline, "baselines diff")
    before, after = _all(baselines.at_commit(repository, commit, _folder_in_git(workspace))), _all(workspace.own)
    lines = [
        line
        for case_id in sorted({*before, *after})
        for line in _case_diff(case_id, before.get(case_id), after.get(case_id))
    ]
    say("\n".join(lines) or f"No baseline has changed since {arguments.ref}.")


def _case_diff(case_id: str, old: Json | None, new: Json | None) -> Iterator[str]:
    if old == new:
        return
    if old and new:
        changes, ratio = what_changed(old, new), paired_ratio(old, new)
        yield f"~ {case_id}" + (
            "" if not changes else f"  {format_change(ratio)}, paired" if ratio else "  not compared"
        )
        yield from (f"    {change}" for change in changes)
    else:
        yield f"{'+' if new else '-'} {case_id}"
    before, after = (
        {
            describe_machine(entry): format_ms(entry["metrics"]["median_ms"])
            for entry in (record["machines"] if record else ())
        }
        for record in (old, new)
    )
    for name in before | after:
        if before.get(name) != after.get(name):
            yield f"    {name}: {before.get(name, 'no times')} -> {after.get(name, 'no times')}"


def _accept(workspace: Workspace, arguments: argparse.Namespace) -> int:
    by_file: dict[str, list[tuple[str, Json]]] = {}
    first: dict[str, Json] = {}
    left_out = 0
    for path in arguments.reports:
        for case in doc.read(path)["cases"]:
            record, name = case["record"], case["baseline"] or ""
            if record is None or case["verdict"] in ("error", "over_budget", "skipped"):
                left_out += case["verdict"] != "skipped"
                say(f"left out {case['id']}: {case['verdict']}, {case['message'].partition(chr(10))[0]}")
                continue
            if (fault := records.fault_in(record)) or not case["id"].startswith(baselines.owner_of(name, case["id"])):
                raise UsageError(
                    f"{path} is damaged at {case['id']}: {fault or 'it names the wrong file'}. Download it again."
                )
            if not records.same_subject(first.setdefault(case["id"], record), record):
                raise UsageError(f"The reports disagree on what {case['id']} measured. Give the reports of one commit.")
            workspace.folder.read(name).get(case["id"])  # so that nothing is written if any file is damaged
            by_file.setdefault(name, []).append((case["id"], record))
    if not by_file:
        raise UsageError("The reports hold no result that can be accepted. Those of --ort-against have none.")
    for model in {record["recipe"]["model"]["digest"]: record["recipe"]["model"] for record in first.values()}.values():
        for note in workspace.archive.keep_recorded(model):
            say(f"note: {note}")
    changed = [case_id for name, results in by_file.items() for case_id in workspace.folder.accept(name, results)]
    say(
        f"Wrote {counted(len(changed), 'record')}; {len(first) - len(changed)} already stood."
        + " Commit them." * bool(changed)
    )
    return int(left_out > 0)


def _merge(workspace: Workspace, arguments: argparse.Namespace) -> None:
    settings, folder, repository = workspace.settings, workspace.folder, workspace.archive.repository
    names = folder.names()
    if arguments.files:
        names = [
            relative_name(absolute(text, settings.working_folder), settings.baselines) or text
            for text in arguments.files
        ]
    conflicted = [name for name in names if baseline_text.has_conflict(read_text(folder.path(name)))]
    for name in conflicted:
        path, in_git = folder.path(name), relative_name(folder.path(name), settings.root)
        texts = conflicts.versions(repository, in_git, read_text(path))
        ancestor, ours, theirs = (BaselineText(text, name) for text in texts)
        merged, stale = conflicts.resolve(
            ancestor, ours, theirs, lambda record: workspace.archive.in_work_tree(record["recipe"]["model"]) is not None
        )
        with files.locked(path):
            files.write_atomically(path, merged.encode())
        say(f"Merged {in_git or path}. Now `git add` it.")
        for case_id in stale:
            say(
                f"  {case_id}: neither side recorded the model that is here; ours is kept, and the next run replays it."
            )
    if not conflicted:
        say("No baseline has a conflict.")


def _prune(workspace: Workspace, arguments: argparse.Namespace) -> None:
    texts = workspace.own.whole()
    doomed = workspace.unused(texts)
    for pattern in arguments.match:
        matches = {
            case_id: name
            for name, text in texts.items()
            for case_id in text
            if fnmatch.fnmatchcase(case_id, pattern.replace("[", "[[]"))
        }
        if not matches:
            raise UsageError(f"--match {pattern} matches no record. See `ortperf baselines list`.")
        doomed |= matches
    for name in () if arguments.dry_run else set(doomed.values()):
        workspace.folder.rewrite(name, lambda text: {case_id: None for case_id in text if case_id in doomed})
    say(
        "\n".join(
            [
                *(f"- {case_id}" for case_id in sorted(doomed)),
                f"{'Would remove' if arguments.dry_run else 'Removed'} {counted(len(doomed), 'record')}.",
            ]
        )
    )
