"""`ortperf tune`"""

import argparse
import json
import sys
from collections.abc import Iterable
from pathlib import Path

from msgspec import to_builtins

from pytest_ortperf.cli.context import open_project, say
from pytest_ortperf.cli.tune_arguments import TuneArguments, define_arguments, read_arguments
from pytest_ortperf.cli.tuned import TunedCode, TunedModel
from pytest_ortperf.config.outputs import check_not_read
from pytest_ortperf.domain.changes import WORK_OPTIONS
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.text import counted, shell_command
from pytest_ortperf.domain.units import format_rate
from pytest_ortperf.measure.subjects import Subject
from pytest_ortperf.report import html
from pytest_ortperf.report import tuning as words
from pytest_ortperf.report.notes import describe_note
from pytest_ortperf.report.writers import write_text
from pytest_ortperf.targets.code.finding import is_a_test_id
from pytest_ortperf.tune import code, results, setup
from pytest_ortperf.tune.measuring import Goal, WorkerMeasurer
from pytest_ortperf.tune.search import Search, Tuning
from pytest_ortperf.tune.space import Candidate

_ROWS_SHOWN = 10
_RESULT_FILES = ("inputs.npz", "best.py", "latencies.json", "latencies.txt", "report.html")


def define(parser: argparse.ArgumentParser) -> None:
    define_arguments(parser)
    parser.set_defaults(run=lambda arguments: _run(read_arguments(arguments)))


def _run(arguments: TuneArguments) -> int:
    with open_project(arguments.flags) as project:
        tuned = (TunedCode if is_a_test_id(arguments.model) else TunedModel)(project, arguments)
        settings, case, machine, notes = tuned.settings, tuned.case, project.machine, list(arguments.notes)
        _check_result_folder(arguments.result, case.rules.inputs)
        space = setup.make_space(machine, settings, case, tuned.traits, arguments.objective, notes)
        space = setup.bounded(space, arguments.most_threads, notes)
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
        if tuned.subject.rate and goal.objective == "throughput":
            raise UsageError("The option rate sets the throughput. Drop it, or tune for the median or the p99.")
        measurer = WorkerMeasurer(machine, tuned.subject, tuned.model_bytes, goal)
        remarks = [*setup.ineffective_settings(machine, settings, case, space), *tuned.notes]
        notes += [describe_note(note, prefix="--") for note in remarks]
        if not measurer.checks_outputs:
            notes.append(tuned.unchecked)
        if measurer.schedule:
            notes.append(
                f"Calls arrive at {format_rate(measurer.schedule.per_s)}, and the latencies are those under that load."
            )
        if measurer.one_at_a_time:
            notes.append("The test can't run twice at once, so configurations run one by one, which is less precise.")
        for note in notes:
            say(f"note: {note}")
        tuning = Search(
            space,
            measurer,
            Candidate(tuned.subject.provider, case.runtime),
            current=setup.current_candidates(settings, space, tuned.traits),
            fixed=bool(goal.calls or goal.duration_s),
            budget_s=case.rules.max_time if "max-time" in arguments.flags else None,
            latency_limit_ms=arguments.latency_limit_ms,
            progress=lambda share, text: machine.progress(f"{share:.0%}, {text}"),
        ).run()
        return _ResultFolder(arguments, tuned, measurer, tuning).write()


def _check_result_folder(folder: Path, inputs: Iterable[Path]) -> None:
    """A search replaces only what an earlier search wrote."""
    paths = [folder / name for name in _RESULT_FILES]
    check_not_read([("--result", path) for path in paths], inputs)
    if not (folder / "latencies.json").exists() and (taken := next(filter(Path.exists, paths), None)):
        raise UsageError(f"--result would overwrite {taken}, which is not from an earlier search. Give another folder.")


class _ResultFolder:
    """Writes the files of a finished search, and prints its conclusion."""

    def __init__(
        self, arguments: TuneArguments, tuned: TunedModel | TunedCode, measurer: WorkerMeasurer[Subject], tuning: Tuning
    ) -> None:
        self._arguments, self._tuned, self._measurer, self._tuning = arguments, tuned, measurer, tuning
        self._folder = arguments.result
        self._entries = results.entries(tuning, arguments.objective, self._command)

    def _command(self, candidate: Candidate) -> str:
        flags = self._arguments.flags
        same = [f"--{name}={value}" for name in ("dim", "shape", "inputs", "runtime") for value in flags.get(name, [])]
        work = {name: value for name, value in self._tuned.case.options.items() if name in WORK_OPTIONS}
        own = code.flags(candidate, {**self._tuned.traits.usual, **work})
        return shell_command(["ortperf", "tune", self._arguments.model, *own, *same])

    def write(self) -> int:
        tuning = self._tuning
        self._remove_earlier_results()
        best = list(dict.fromkeys([*tuning.ranking.ranked()[: self._arguments.top], *filter(None, [tuning.pick])]))
        for candidate in best:
            subject = self._tuned.standing_alone(self._measurer.subject(candidate))
            self._entries[candidate].code_snippet = results.code_snippet(subject, self._tuned.model_file, candidate)
        if tuning.pick:
            self._write_best(tuning.pick)
        try:
            for candidate in () if tuning.interrupted else best:
                self._tuned.look_closer(self._measurer.subject(candidate), self._entries[candidate], self._folder)
        except KeyboardInterrupt:
            tuning.interrupted = True
        entries = list(self._entries.values())
        conclusion = words.conclusion(tuning, self._arguments.objective, self._tuned.defaults)
        if behind := self._measurer.fell_behind.get(tuning.pick) if tuning.pick else None:
            conclusion.append(f"Even this can't keep up with the rate: it served {format_rate(behind.served_per_s)}.")
        if taken := self._measurer.taken_by_others:
            conclusion.append(
                f"This machine was busy: other work took {taken:.0%} of its cores' time. So these times are too long, "
                "and they favour fewer threads. Tune again when it is quiet."
            )
        advice = (
            self._tuned.advice(pick, self._measurer.subject(pick), Path("best.py")) if (pick := tuning.pick) else ""
        )
        write_text(self._folder / "latencies.json", json.dumps(to_builtins(entries), indent=1) + "\n")
        write_text(
            self._folder / "latencies.txt",
            "\n".join([words.table(entries, self._arguments.objective), "", *conclusion, ""]),
        )
        write_text(
            self._folder / "report.html",
            html.render_tuning(
                self._arguments.model, self._arguments.objective, to_builtins(entries), conclusion, advice
            ),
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
            if subject.runtime.python != sys.executable:
                say(f"It needs {subject.runtime.label}, which {subject.runtime.python} has.")
            say("\n" + self._tuned.advice(tuning.pick, subject, self._folder / "best.py"))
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
        subject, names = self._tuned.standing_alone(self._measurer.subject(pick)), self._tuned.save_inputs(self._folder)
        title = f"The best configuration found: {pick.name}"
        write_text(self._folder / "best.py", code.python_source(subject, self._tuned.model_file, title, names))
