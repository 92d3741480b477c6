"""`ortperf tune`"""

import argparse
import csv
import io
import json
import sys
from pathlib import Path

import numpy as np
from msgspec import to_builtins

from pytest_ortperf.cli.context import one_model, open_project, say
from pytest_ortperf.cli.tune_arguments import TuneArguments, define_arguments, read_arguments
from pytest_ortperf.config.project import relative_name
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.text import counted, shell_command
from pytest_ortperf.gate.project import Project
from pytest_ortperf.report import html, table
from pytest_ortperf.report import tuning as words
from pytest_ortperf.report.notes import describe_note
from pytest_ortperf.report.writers import write_text
from pytest_ortperf.system.files import write_atomically
from pytest_ortperf.targets.model.target import ModelTarget
from pytest_ortperf.tune import code, results, setup
from pytest_ortperf.tune.measuring import Goal, WorkerMeasurer
from pytest_ortperf.tune.search import Search, Tuning
from pytest_ortperf.tune.space import Candidate

_ROWS_SHOWN = 10


def define(parser: argparse.ArgumentParser) -> None:
    define_arguments(parser)
    parser.set_defaults(run=lambda arguments: _run(read_arguments(arguments)))


def _run(arguments: TuneArguments) -> int:
    with open_project(arguments.flags) as project:
        settings, machine, notes = project.settings, project.machine, list(arguments.notes)
        model = one_model(arguments.model, settings)
        case = setup.reference_case(settings, model)
        target = ModelTarget(machine, project.models, case, project.models.today(model), machine.scratch)
        feeds = target.runnable_feeds()
        space = setup.make_space(machine, settings, case, target.graph, len(feeds), arguments.objective, notes)
        try:
            arguments.result.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(
                f"--result: can't make the folder {arguments.result}: {error.strerror}. Name another."
            ) from None
        goal = Goal(
            arguments.objective,
            arguments.calls,
            arguments.duration_s,
            case.rules.tolerance.get(Metric.OUTPUTS, Goal.outputs_limit),
        )
        measurer = WorkerMeasurer(machine, target.subject, target.model.size, goal)
        remarks = [*setup.ineffective_settings(machine, settings, case, space), *filter(None, [target.workload.note()])]
        notes += [describe_note(note, prefix="--") for note in remarks]
        if not measurer.checks_outputs:
            notes.append("The model's outputs are random, so no configuration's were checked.")
        for note in notes:
            say(f"note: {note}")
        tuning = Search(
            space,
            measurer,
            Candidate(runtime=case.runtime),
            defaults_can_win=setup.includes_defaults(space),
            fixed=bool(goal.calls or goal.duration_s),
            budget_s=case.rules.max_time if "max-time" in arguments.flags else None,
            latency_limit_ms=arguments.latency_limit_ms,
            progress=lambda share, text: machine.progress(f"{share:.0%}, {text}"),
        ).run()
        return _ResultFolder(arguments, project, target, measurer, tuning).write()


class _ResultFolder:
    """Writes the files of a finished search, and prints its conclusion."""

    def __init__(
        self, arguments: TuneArguments, project: Project, target: ModelTarget, measurer: WorkerMeasurer, tuning: Tuning
    ) -> None:
        self._arguments, self._project, self._target, self._measurer, self._tuning = (
            arguments,
            project,
            target,
            measurer,
            tuning,
        )
        self._folder = arguments.result
        self._entries = results.entries(tuning, arguments.objective, self._command)

    def _command(self, candidate: Candidate) -> str:
        flags = self._arguments.flags
        same = [f"--{name}={value}" for name in ("dim", "shape", "inputs", "runtime") for value in flags.get(name, [])]
        return shell_command(["ortperf", "tune", self._arguments.model, *code.flags(candidate), *same])

    def write(self) -> int:
        tuning = self._tuning
        self._remove_earlier_results()
        best = list(dict.fromkeys([*tuning.ranking.ranked()[: self._arguments.top], *filter(None, [tuning.pick])]))
        for candidate in best:
            self._entries[candidate].code_snippet = results.code_snippet(self._measurer, candidate)
        if tuning.pick:
            self._write_best(tuning.pick)
        try:
            for candidate in () if tuning.interrupted else best:
                self._look_closer(candidate)
        except KeyboardInterrupt:
            tuning.interrupted = True
        entries, conclusion = list(self._entries.values()), words.conclusion(tuning, self._arguments.objective)
        write_text(self._folder / "latencies.json", json.dumps(to_builtins(entries), indent=1) + "\n")
        write_text(
            self._folder / "latencies.txt",
            "\n".join([words.table(entries, self._arguments.objective), "", *conclusion, ""]),
        )
        write_text(
            self._folder / "report.html",
            html.render_tuning(self._arguments.model, self._arguments.objective, to_builtins(entries), conclusion),
        )
        ran = [entry for entry in entries if entry.error is None]
        shown = [entry for index, entry in enumerate(entries) if index < _ROWS_SHOWN or entry.error or entry.defaults]
        say(
            "\n".join(
                [
                    words.table(shown, self._arguments.objective),
                    "",
                    f"{counted(len(ran), 'configuration')} measured.",
                    *conclusion,
                ]
            )
        )
        if tuning.pick:
            subject = self._measurer.subject(tuning.pick)
            if subject.options.get("io_binding") == "true":
                say("It was timed on buffers that are bound once. Binding or copying for each call can cost the gain.")
            if subject.runtime.python != sys.executable:
                say(f"It needs {subject.runtime.label}, which {subject.runtime.python} has.")
            say(
                f"\n{self._folder / 'best.py'} builds it. To gate it from now on, "
                f"put this in pyproject.toml:\n\n{self._settings(tuning.pick)}"
            )
        return 130 if tuning.interrupted else 0 if tuning.pick and tuning.ranking.overshoot(tuning.pick) == 1 else 1

    def _remove_earlier_results(self) -> None:
        """Only files that an earlier search lists as its own."""
        try:
            names = [
                results.file_stem(entry["name"]) for entry in json.loads((self._folder / "latencies.json").read_bytes())
            ]
        except (OSError, ValueError, KeyError, TypeError):
            return
        for name in ("best.py", *(f"profile_{name}.{kind}" for name in names for kind in ("json", "tsv"))):
            (self._folder / name).unlink(missing_ok=True)

    def _write_best(self, pick: Candidate) -> None:
        feed = self._target.workload.feeds[0]
        is_plain = all(isinstance(value, np.ndarray) and value.dtype.kind in "biufO" for value in feed.values())
        if is_plain:
            saved = io.BytesIO()
            np.savez(saved, *(value.astype(str) if value.dtype.kind == "O" else value for value in feed.values()))
            write_atomically(self._folder / "inputs.npz", saved.getvalue())
        source = code.python_source(
            self._measurer.subject(pick), f"The best configuration found: {pick.name}", list(feed) if is_plain else None
        )
        write_text(self._folder / "best.py", source)

    def _look_closer(self, candidate: Candidate) -> None:
        entry = self._entries[candidate]
        rows = results.look_closer(
            self._project.machine, self._measurer.subject(candidate), entry, self._folder / f"profile_{entry.name}.json"
        )
        text = io.StringIO()
        csv.writer(text, delimiter="\t", lineterminator="\n").writerows(
            [
                ["node", "operator", "provider", "runs", "microseconds"],
                *([table.as_text(cell) for cell in row] for row in rows),
            ]
        )
        write_text(self._folder / f"profile_{entry.name}.tsv", text.getvalue())

    def _settings(self, pick: Candidate) -> str:
        case, root = self._target.case, self._project.settings.root
        assert case.model is not None

        def from_root(path: Path) -> str:
            return relative_name(path, root) or str(path)

        return code.gate_settings(
            pick,
            self._measurer.subject(pick),
            from_root(case.model.path) if case.model.path else self._arguments.model,
            dict(case.dims),
            {name: "x".join(map(str, shape)) for name, shape in case.rules.shape.items()},
            [Path(from_root(path)) for path in case.rules.inputs],
            self._arguments.objective,
            self._arguments.latency_limit_ms,
        )
