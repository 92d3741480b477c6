"""What a finished search prints, and writes."""

import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from msgspec import to_builtins

from pytest_ortperf.cli.context import say
from pytest_ortperf.cli.tune.arguments import TuneArguments
from pytest_ortperf.cli.tune.folder import ResultFolder
from pytest_ortperf.cli.tune.tuned import TunedCode, TunedModel
from pytest_ortperf.config.axes import CURRENT
from pytest_ortperf.domain import units
from pytest_ortperf.domain.changes import WORK_OPTIONS
from pytest_ortperf.domain.text import counted, shell_command
from pytest_ortperf.domain.units import format_rate
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.measure.subjects import Subject
from pytest_ortperf.report import html
from pytest_ortperf.report import tuning as words
from pytest_ortperf.report.document import write_text
from pytest_ortperf.targets.model.subject import ModelSubject
from pytest_ortperf.tune import gating, programs, results
from pytest_ortperf.tune.files import name_from
from pytest_ortperf.tune.measuring import WorkerMeasurer
from pytest_ortperf.tune.results import Entry
from pytest_ortperf.tune.search import Tuning
from pytest_ortperf.tune.space import Candidate
from pytest_ortperf.worker import values

_ROWS_SHOWN = 10


class Outcome:
    """Turns a search's result into entries, and those into files and a conclusion.

    Attributes:
        _files: the model files, by the name that candidates have as their `model`. Empty for code.
        _entries: one for each candidate. Those that are good enough come first, and the fastest of them leads.
    """

    def __init__(
        self,
        arguments: TuneArguments,
        machine: Machine,
        tuned: TunedModel | TunedCode,
        measurer: WorkerMeasurer,
        tuning: Tuning,
    ) -> None:
        self._arguments = arguments
        self._machine = machine
        self._tuned = tuned
        self._measurer = measurer
        self._tuning = tuning
        self._root = tuned.settings.root
        self._files = tuned.field.by_model if tuned.field else {}

        entries = results.entries(tuning, arguments.objective, self._command)
        for candidate, entry in entries.items():
            if candidate in measurer.qualities:
                results.add_quality(entry, measurer.qualities[candidate])
            if self._files:
                results.add_file(entry, self._files[candidate.model], self._root)
        order = sorted(entries, key=lambda key: (bool(entries[key].error), not entries[key].within_quality))
        self._entries = {candidate: entries[candidate] for candidate in order}

    @property
    def _compares_files(self) -> bool:
        return len(self._files) > 1

    def _command(self, candidate: Candidate) -> str:
        """The one that measures this candidate again, and leaves these results alone."""
        arguments = self._arguments
        command = ["ortperf", "tune", arguments.model]
        if candidate.model:
            model = self._files[candidate.model].model
            command.append(name_from(self._tuned.settings.working_folder, model))
        work = {name: value for name, value in self._tuned.case.options.items() if name in WORK_OPTIONS}
        command += ["--measure-only", *gating.flags(candidate, {**self._tuned.traits.usual, **work})]

        for name in ("dim", "shape", "inputs", "runtime", "tolerance"):
            command += [f"--{name}={value}" for value in arguments.flags.get(name, [])]
        if "seed" in arguments.flags:
            command.append(f"--seed={arguments.flags['seed']}")
        if arguments.latency_limit_ms:
            command.append(f"--latency-limit={arguments.latency_limit_ms:f}ms")
        if arguments.scorer:
            limit = units.format_fraction(arguments.scorer.limit, digits=6)
            command += [f"--score={arguments.scorer.name}", f"--tolerance=score={limit}"]
        if arguments.objective != "median":
            command.append(f"--objective={arguments.objective}")
        return shell_command(command)

    def hand_over(self, folder: ResultFolder | None) -> int:
        """Returns the exit status."""
        tuning = self._tuning
        if folder:
            folder.remove_earlier_results()
        if folder and not self._arguments.measure_only:
            self._write_programs_and_profiles(folder)

        entries = self._all_entries()
        conclusion = self._conclusion()
        if folder:
            self._write_reports(folder.path, entries, conclusion)
        self._print(entries, conclusion)

        if tuning.interrupted:
            return 130
        if self._arguments.measure_only:
            return 1 if any(entry.error for entry in entries) else 0
        is_within_the_limit = tuning.pick is not None and tuning.ranking.overshoot(tuning.pick) == 1
        return 0 if is_within_the_limit else 1

    def _all_entries(self) -> list[Entry]:
        entries = list(self._entries.values())
        tried = {candidate.model for candidate in self._entries}
        for model, file in self._files.items():
            if model not in tried:
                file = replace(file, error=file.error or "The search ended before it was timed.")
                entries.append(results.entry_of_a_failed(file))
                results.add_file(entries[-1], file, self._root)
        return entries

    # Files

    def _write_programs_and_profiles(self, folder: ResultFolder) -> None:
        tuning = self._tuning
        if self._arguments.variants:
            made = [file for file in self._files.values() if file.variant]
            folder.keep_variants({file.model.path: file.files.path for file in made if file.model.path and file.files})

        good = [candidate for candidate, entry in self._entries.items() if entry.within_quality and not entry.error]
        best = good[: self._arguments.top]
        if tuning.pick and tuning.pick not in best:
            best.append(tuning.pick)
        for candidate in best:
            subject = self._standing_alone(candidate)
            model = self._tuned.model_file(candidate)
            source = programs.session_source(subject, model, programs.Home(self._root), candidate.title)
            self._entries[candidate].code_snippet = results.code_snippet(subject, source)

        if tuning.pick:
            self._write_best(tuning.pick, folder)
        # Code has no one profile of operators. `--ort-explain` shows where its time goes.
        if self._files and not tuning.interrupted:
            try:
                self._look_closer(best, folder)
            except KeyboardInterrupt:  # which ends only this, and the results are still written
                tuning.interrupted = True

    def _standing_alone(self, candidate: Candidate) -> Subject:
        return self._tuned.standing_alone(self._measurer.subject(candidate))

    def _write_best(self, pick: Candidate, folder: ResultFolder) -> None:
        subject = self._standing_alone(pick)
        home = programs.Home(self._root, folder.path)
        input_names = None
        if isinstance(subject, ModelSubject):
            input_names = folder.save_feeds("inputs.npz", values.load(str(subject.feeds))[:1])
        title = f"The best configuration found: {pick.title}"
        source = programs.session_source(subject, self._tuned.model_file(pick), home, title, input_names)
        write_text(folder.path / "best.py", source)

        field = self._tuned.field
        variant = self._files[pick.model].variant if field else None
        if field and variant:
            names = folder.keep_calibration(field.calibration) if variant.is_calibrated else None
            reference = self._tuned.model_file(Candidate())
            runtime = self._machine.builds.get(CURRENT).label
            name = self._tuned.model_file(pick).name
            home = programs.Home(self._root, folder.variants)
            folder.keep_the_maker(programs.variant_source(variant, reference, name, home, runtime, names or []))

    def _look_closer(self, best: Sequence[Candidate], folder: ResultFolder) -> None:
        self._machine.progress("reading memory, and taking profiles")
        of_the_files = self._tuning.best_of_files.values() if self._compares_files else ()
        for candidate in dict.fromkeys([*of_the_files, *best]):
            results.add_usage(self._machine, self._measurer.subject(candidate), self._entries[candidate])
        for candidate in best:
            entry = self._entries[candidate]
            path = folder.path / f"profile_{entry.name}.json"
            rows = results.profile(self._machine, self._measurer.subject(candidate), entry, path)
            folder.save_profile(entry.name, rows)

    def _write_reports(self, folder: Path, entries: list[Entry], conclusion: list[str]) -> None:
        objective = self._arguments.objective
        tables = [words.table(entries, objective, self._compares_files)]
        if self._has_a_table_of_files:
            tables.insert(0, words.table_of_files(entries, objective, self._measures))
        write_text(folder / "latencies.json", json.dumps(to_builtins(entries), indent=1) + "\n")
        write_text(folder / "latencies.txt", "\n\n".join([*tables, "\n".join([*conclusion, ""])]))

        measures = [measure._asdict() for measure in self._measures] if self._has_a_table_of_files else []
        advice = self._advice(Path())
        page = html.render_tuning(self._arguments.model, objective, to_builtins(entries), measures, conclusion, advice)
        write_text(folder / "report.html", page)

    # Words

    @property
    def _has_a_table_of_files(self) -> bool:
        return self._compares_files and not self._arguments.measure_only

    @property
    def _measures(self) -> list[words.Measure]:
        return words.measures_of(self._tuned.check)

    def _advice(self, folder: Path) -> str:
        pick = self._tuning.pick
        return self._tuned.advice(pick, self._measurer.subject(pick), folder) if pick else ""

    def _conclusion(self) -> list[str]:
        tuning = self._tuning
        objective = self._arguments.objective
        field = self._tuned.field
        if self._arguments.measure_only:
            lines = words.measured_lines(tuning, objective, self._tuned.defaults)
        elif field and self._compares_files:
            lines = words.conclusion_on_files(tuning, objective, self._entries, field)
        else:
            lines = words.conclusion_lines(tuning, objective, self._tuned.defaults)

        if tuning.pick in self._measurer.fell_behind:
            served = format_rate(self._measurer.fell_behind[tuning.pick].served_per_s)
            lines.append(f"Even this can't keep up with the rate: it served {served}.")
        taken = self._measurer.taken_by_others
        if taken:
            lines.append(
                f"This machine was busy: other work took {taken:.0%} of its cores' time. So these times are too long, "
                "and they favour fewer threads. Tune again when it is quiet."
            )
        return lines

    def _print(self, entries: list[Entry], conclusion: list[str]) -> None:
        objective = self._arguments.objective
        if self._has_a_table_of_files:
            say(words.table_of_files(entries, objective, self._measures))
        else:
            others = [entry for entry in entries[_ROWS_SHOWN:] if entry.error or entry.defaults]
            say(words.table([*entries[:_ROWS_SHOWN], *others], objective, self._compares_files))
        measured = counted(sum(entry.error is None for entry in entries), "configuration")
        say("\n".join(["", f"{measured} measured.", *conclusion]))

        pick = self._tuning.pick
        if pick and self._arguments.result:
            runtime = self._measurer.subject(pick).runtime
            if runtime.python != sys.executable:
                say(f"It needs {runtime.label}, which {runtime.python} has.")
            say("\n" + self._advice(self._arguments.result))
