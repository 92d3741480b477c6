"""`ortperf tune`: finding the fastest configuration of a model, or of a test's code.

`TunedModel` and `TunedCode` have what differs between the two. `_run` sets up the search of the `tune` package, and
`_ResultFolder` hands over what it found. The command also takes the arguments of the 2019 perf-test tool that it
descends from.
"""

import argparse
import csv
import io
import json
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import to_builtins

from pytest_ortperf.cli.context import add_flags, given_flags, one_model, open_project, say
from pytest_ortperf.config.axes import Axes
from pytest_ortperf.config.project import relative_name
from pytest_ortperf.config.settings import check_not_read
from pytest_ortperf.domain import units
from pytest_ortperf.domain.changes import WORK_OPTIONS
from pytest_ortperf.domain.errors import UsageError, did_you_mean
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.notes import Note
from pytest_ortperf.domain.text import counted, read_json, shell_command
from pytest_ortperf.domain.units import format_rate
from pytest_ortperf.gate.opening import admit
from pytest_ortperf.gate.project import Project
from pytest_ortperf.measure.subjects import Subject
from pytest_ortperf.report import html, table
from pytest_ortperf.report import tuning as words
from pytest_ortperf.report.document import write_text
from pytest_ortperf.system.files import write_atomically
from pytest_ortperf.targets.code.collecting import find_test, is_a_test_id
from pytest_ortperf.targets.code.group import CodeCase, target_alone
from pytest_ortperf.targets.code.usage import SeenSession
from pytest_ortperf.targets.code.why import models
from pytest_ortperf.targets.model.subject import ModelSubject
from pytest_ortperf.targets.model.target import ModelTarget
from pytest_ortperf.tune import results, space
from pytest_ortperf.tune.measuring import Goal, WorkerMeasurer
from pytest_ortperf.tune.results import Entry
from pytest_ortperf.tune.search import Search, Tuning
from pytest_ortperf.tune.space import Candidate

_ROWS_SHOWN = 10
_RESULT_FILES = ("inputs.npz", "best.py", "latencies.json", "latencies.txt", "report.html")
_OBJECTIVES = ("median", "p99", "throughput")
# name: short flag, help
_OF_2019 = {
    "model": (None, "the same as MODEL"),
    "result": (None, "the folder for the results (default: ortperf-result)"),
    "execution_provider": ("-e", "the same as --eps"),
    "mode": ("-m", "fixed measuring of every candidate: times or duration"),
    "repeated_times": ("-r", "calls for each candidate, in the mode times (default: 20)"),
    "duration_times": ("-t", "seconds for each candidate, in the mode duration (default: 10)"),
    "threadpool_size": ("-x", "inter-op threads of the parallel executor"),
    "num_threads": ("-n", "the most intra-op threads to try"),
    "top_n": ("-s", "how many get a profile and code (default: 5)"),
    "optimization_level": ("-o", "0 to 3: disable, basic, extended, all"),
    "config": (None, "accepted, and has no effect"),
}


# The arguments


@dataclass(frozen=True)
class TuneArguments:
    model: str
    """A model's path, or a test's id."""
    flags: dict[str, Any]
    """The gate's, with those that the arguments of 2019 stand for."""
    result: Path
    objective: str
    latency_limit_ms: float | None
    calls: int | None
    duration_s: float | None
    most_threads: int | None
    top: int
    """How many of the best get a profile and code."""
    notes: list[str]


def define(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_path", nargs="?", metavar="MODEL|TEST_ID")
    parser.add_argument("--objective", default="median", metavar="|".join(_OBJECTIVES))
    parser.add_argument("--latency-limit", metavar="20ms", help="the p99 that a configuration must keep under")
    add_flags(
        parser,
        *("eps", "env", "option", "dim", "shape", "inputs", "seed", "runtime", "offline", "timeout"),
        threads="intra-op threads to choose from (default: any)",
        callers="concurrent callers, for the objective throughput (default: searched)",
        max_time="a budget in seconds for the whole search",
        tolerance="outputs=1%: how far a configuration's outputs may be from the CPU defaults'",
    )

    group = parser.add_argument_group("as in the 2019 perf-test tool")
    for name, (short, text) in _OF_2019.items():
        spellings = [short, f"--{name}"] if short else [f"--{name}"]
        group.add_argument(*spellings, metavar=name.split("_")[-1].upper(), help=text)
    group.add_argument(
        "-P",
        "--parallel",
        nargs="?",
        const="true",
        metavar="BOOL",
        help="try the parallel executor on any graph; false: never",
    )
    group.add_argument(
        "--input_json", type=Path, metavar="FILE", help="a JSON object with these keys; flags win over it"
    )
    parser.set_defaults(run=lambda arguments: _run(_read_arguments(arguments)))


def _read_arguments(arguments: argparse.Namespace) -> TuneArguments:
    if arguments.parallel and arguments.parallel.lower().endswith((".onnx", ".ort")):  # -P model.onnx
        arguments.model_path = arguments.parallel
        arguments.parallel = "true"
    of_2019 = _arguments_of_2019(arguments)
    model = arguments.model_path or of_2019.get("model")
    if not model:
        raise UsageError("Name the model to tune, or a test: ortperf tune model.onnx.")

    objective = arguments.objective.lower()
    if objective not in _OBJECTIVES:
        raise UsageError(
            f"--objective: unknown objective {objective!r}.{did_you_mean(objective, _OBJECTIVES)} Use "
            f"{', '.join(_OBJECTIVES)}."
        )
    mode = _fixed_mode(of_2019)
    if mode and objective == "throughput":
        raise UsageError(
            "Fixed measuring times one caller, so it can't rank by throughput. Drop --mode, or --objective."
        )

    # One number is a bound, as it was in that tool. A list or a word is taken as --threads takes it.
    most_threads = None
    if re.fullmatch(r"[0-9]{1,9}", of_2019.get("num_threads", "")):
        most_threads = int(of_2019.pop("num_threads")) or None
    flags = _with_2019_flags(given_flags(arguments), of_2019)

    latency_limit_ms = calls = duration_s = None
    if arguments.latency_limit:
        latency_limit_ms = units.parse_ms(arguments.latency_limit, "--latency-limit")
    if mode == "times":
        calls = units.parse_count(of_2019.get("repeated_times", 20), "--repeated_times")
    if mode == "duration":
        duration_s = units.parse_seconds(of_2019.get("duration_times", 10), "--duration_times")
    return TuneArguments(
        model=model,
        flags=flags,
        result=_result_folder(of_2019.get("result", "ortperf-result")),
        objective=objective,
        latency_limit_ms=latency_limit_ms,
        calls=calls,
        duration_s=duration_s,
        most_threads=most_threads,
        top=units.parse_count(of_2019.get("top_n", 5), "--top_n"),
        notes=["--config has no effect: onnxruntime is installed, not built."] if "config" in of_2019 else [],
    )


def _result_folder(typed: str) -> Path:
    try:
        return Path(typed).expanduser()
    except RuntimeError:
        raise UsageError(f"--result: the home folder in {typed} isn't known. Write the whole path.") from None


def _arguments_of_2019(arguments: argparse.Namespace) -> dict[str, str]:
    """Those that aren't empty, as text. What is typed wins over --input_json."""
    from_json = _from_json(arguments.input_json) if arguments.input_json else {}
    typed = {key: getattr(arguments, key) for key in (*_OF_2019, "parallel")}
    given = {}
    for key, value in (*from_json.items(), *typed.items()):
        text = _as_text(value)
        if text:
            given[key] = text
    return given


def _from_json(path: Path) -> dict[str, Any]:
    loaded = read_json(path, "Correct that line.")
    if not isinstance(loaded, dict):
        raise UsageError(f'{path} must hold one object, like {{"model": "model.onnx"}}.')
    known = [*_OF_2019, "duration_time", "parallel"]
    for key in loaded:
        if key not in known:
            raise UsageError(f"{path}: unknown key {key!r}.{did_you_mean(key, known)} Keys: {', '.join(known)}.")
    return {"duration_times" if key == "duration_time" else key: value for key, value in loaded.items()}


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, list):
        return ",".join(map(_as_text, value))
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).strip()


def _fixed_mode(of_2019: dict[str, str]) -> str | None:
    """`times` or `duration`. None leaves it to the search how long each candidate is measured."""
    if "mode" in of_2019:
        mode = of_2019["mode"].lower()
        if mode not in ("times", "duration"):
            raise UsageError(
                f"--mode: unknown mode {mode!r}.{did_you_mean(mode, ('times', 'duration'))} Use times or duration."
            )
        return mode
    if "repeated_times" in of_2019:
        return "times"
    return "duration" if "duration_times" in of_2019 else None


def _with_2019_flags(flags: dict[str, Any], of_2019: dict[str, str]) -> dict[str, Any]:
    merged = dict(flags)

    def add(flag: str, value: str) -> None:
        merged[flag] = [*merged.get(flag, []), value]

    if "optimization_level" in of_2019:
        add("option", f"opt_level={of_2019['optimization_level']}")
    if of_2019.get("threadpool_size", "0") not in ("0", "-1"):
        add("option", f"inter_threads={of_2019['threadpool_size']}")
    if "parallel" in of_2019:
        tries_parallel = units.parse_switch(of_2019["parallel"], "--parallel")
        add("option", "execution_mode=sequential,parallel" if tries_parallel else "execution_mode=sequential")
    if "execution_provider" in of_2019:
        add("eps", of_2019["execution_provider"])
    if of_2019.get("num_threads", "-1") != "-1":
        add("threads", of_2019["num_threads"])
    return merged


# What is tuned


class TunedModel:
    """A model to tune. `TunedCode` has the same attributes and methods.

    Attributes:
        defaults: what the conclusion calls the candidate that sets nothing.
        unchecked: the note for when outputs can't be compared.
        settings: the project's, as they apply here.
        case: the case that the search starts from.
        subject: how that case is run. Each candidate is a variation of it.
        traits: what limits the search.
        model_file: the model that best.py loads.
        model_bytes: its size, which limits how many candidates are alive at once.
    """

    defaults = "onnxruntime's defaults"
    unchecked = "The model's outputs are random, so no configuration's were checked."

    def __init__(self, project: Project, arguments: TuneArguments) -> None:
        self._project = project
        self._arguments = arguments
        machine = project.machine
        model = one_model(arguments.model, project.settings)
        self.settings = project.settings.for_model(model)
        self.case = space.reference_case(self.settings, model)
        self._target = ModelTarget(machine, project.models, self.case, project.models.today(model), machine.scratch)

        self.traits = space.traits_of_a_model(self._target.graph, len(self._target.runnable_feeds()))
        self.subject: Subject = replace(self._target.subject, binds_in_every_call=True)
        self.model_file = self._target.model.path
        self.model_bytes = self._target.model.size
        decided = "; ".join(self._target.workload.decisions())
        self.notes = [Note(f"inputs: {decided}")] if decided else []

    def standing_alone(self, subject: Subject) -> Subject:
        """With all that a program of its own must set. A model's subject has that already."""
        return subject

    def save_inputs(self, folder: Path) -> list[str] | None:
        """Their names, if they could be saved for best.py."""
        feed = self._target.workload.feeds[0]
        if not all(isinstance(value, np.ndarray) and value.dtype.kind in "biufO" for value in feed.values()):
            return None
        saved = io.BytesIO()
        np.savez(saved, *(value.astype(str) if value.dtype.kind == "O" else value for value in feed.values()))
        write_atomically(folder / "inputs.npz", saved.getvalue())
        return list(feed)

    def look_closer(self, subject: Subject, entry: Entry, folder: Path) -> None:
        assert isinstance(subject, ModelSubject)
        rows = results.look_closer(self._project.machine, subject, entry, folder / f"profile_{entry.name}.json")
        text = io.StringIO()
        writer = csv.writer(text, delimiter="\t", lineterminator="\n")
        writer.writerow(["node", "operator", "provider", "runs", "microseconds"])
        for row in rows:
            writer.writerow([table.as_text(cell) for cell in row])
        write_text(folder / f"profile_{entry.name}.tsv", text.getvalue())

    def advice(self, pick: Candidate, subject: Subject, best: Path) -> str:
        case = self.case
        assert case.model is not None

        def from_root(path: Path) -> str:
            return relative_name(path, self.settings.root) or str(path)

        lines = results.gate_settings(
            pick,
            subject,
            from_root(case.model.path) if case.model.path else self._arguments.model,
            dict(case.dims),
            {name: "x".join(map(str, shape)) for name, shape in case.rules.shape.items()},
            [Path(from_root(path)) for path in case.rules.inputs],
            self._arguments.objective,
            self._arguments.latency_limit_ms,
        )
        return f"{best} builds it. To gate it from now on, put this in pyproject.toml:\n\n{lines}"


class TunedCode:
    """A test's code to tune. Each candidate is forced on all the sessions that the code builds."""

    defaults = "the code's own choices"
    unchecked = "The function's result is random or can't be compared, so only the test's assertions check it."

    def __init__(self, project: Project, arguments: TuneArguments) -> None:
        settings = project.settings
        for name in ("dim", "shape", "inputs", "seed"):
            if name in arguments.flags:
                raise UsageError(f"--{name} does nothing, since a test loads and feeds its own models. Drop it.")

        passed = {name: value for name, value in arguments.flags.items() if name in ("runtime", "timeout", "offline")}
        collected = find_test(arguments.model, passed, project.machine.scratch)
        self.settings = replace(settings, file_axes=Axes(runtime=settings.file_axes.runtime))
        options = {**collected.case.options, **space.work_options(settings.flag_axes)}
        self.case = replace(collected.case, options=options, rules=collected.case.rules.updated(settings.flag_rules))
        admit(project, self.case, "tune", "")
        assert collected.test is not None

        target = target_alone(project.codebase, CodeCase(self.case, collected.test))
        if not target.sessions_seen:
            raise UsageError(
                f"{arguments.model} builds no InferenceSession in Python, so there is nothing to set. "
                "If a native library runs the model, try its settings with pytest's parametrize."
            )
        sessions = sorted(target.sessions_seen, key=_time_in_runs_ns, reverse=True)
        self._busiest = sessions[0].built
        files = {Path(session.built.model_file) for session in sessions}
        graphs = [project.models.reader.graph(path) if path.is_file() else None for path in files]

        self.traits = space.traits_of_code(graphs, [session.built.options for session in sessions])
        self.subject: Subject = target.subject
        self.model_file = Path(self._busiest.model_file or "model.onnx")
        self.model_bytes = max(1, target.recipe.size_bytes or 0)
        self.notes = list(target.notes)

    def standing_alone(self, subject: Subject) -> Subject:
        """With what the code sets for itself, which the search left alone."""
        own_options = models.options_of(self._busiest.options, self._busiest.libraries)
        if "spinning" in subject.options:
            own_options = {key: value for key, value in own_options.items() if not key.endswith(".allow_spinning")}
        threads = subject.threads or self._busiest.threads or None
        return replace(subject, threads=threads, options=own_options | dict(subject.options))

    def save_inputs(self, folder: Path) -> list[str] | None:
        """None: the code makes its own."""
        return None

    def look_closer(self, subject: Subject, entry: Entry, folder: Path) -> None:
        """Code has no one profile of operators. `--ort-explain` shows where its time goes."""

    def advice(self, pick: Candidate, subject: Subject, best: Path) -> str:
        if pick == Candidate(self.subject.provider, self.case.runtime):
            return "Leave the code as it is."
        return (
            f"Build the code's sessions as {best} does. The search set all of them alike. "
            f"To try it first, mark the test:\n\n{results.gate_markers(pick, subject, self.subject.provider)}"
        )


def _time_in_runs_ns(session: SeenSession) -> int:
    return sum(run.run_ns for runs in session.runs.values() for run in runs)


# The search, and its results


def _run(arguments: TuneArguments) -> int:
    with open_project(arguments.flags) as project:
        machine = project.machine
        tuned = TunedCode(project, arguments) if is_a_test_id(arguments.model) else TunedModel(project, arguments)
        case = tuned.case
        _check_result_folder(arguments.result, case.rules.inputs)

        notes = list(arguments.notes)
        candidates = space.make_space(machine, tuned.settings, case, tuned.traits, arguments.objective, notes)
        candidates = space.bounded(candidates, arguments.most_threads, notes)
        _make_result_folder(arguments.result)

        outputs_limit = case.rules.tolerance.get(Metric.OUTPUTS, Goal.outputs_limit)
        goal = Goal(arguments.objective, arguments.calls, arguments.duration_s, outputs_limit)
        if tuned.subject.rate and goal.objective == "throughput":
            raise UsageError("The option rate sets the throughput. Drop it, or tune for the median or the p99.")
        measurer = WorkerMeasurer(machine, tuned.subject, tuned.model_bytes, goal)

        remarks = [*space.ineffective_candidates(machine, tuned.settings, case, candidates), *tuned.notes]
        notes += [note.text for note in remarks]
        notes += _notes_on_measuring(measurer, tuned)
        for note in notes:
            say(f"note: {note}")

        search = Search(
            candidates,
            measurer,
            Candidate(tuned.subject.provider, case.runtime),
            current=space.current_candidates(tuned.settings, candidates, tuned.traits),
            fixed=bool(goal.calls or goal.duration_s),
            budget_s=case.rules.max_time if "max-time" in arguments.flags else None,
            latency_limit_ms=arguments.latency_limit_ms,
            progress=lambda share, text: machine.progress(f"{share:.0%}, {text}"),
        )
        tuning = search.run()
        return _ResultFolder(arguments, tuned, measurer, tuning).write()


def _check_result_folder(folder: Path, inputs: Iterable[Path]) -> None:
    """A search replaces only what an earlier search wrote."""
    paths = [folder / name for name in _RESULT_FILES]
    check_not_read([("--result", path) for path in paths], inputs)
    if (folder / "latencies.json").exists():
        return
    for path in paths:
        if path.exists():
            raise UsageError(
                f"--result would overwrite {path}, which is not from an earlier search. Give another folder."
            )


def _make_result_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"--result: can't make the folder {folder}: {error.strerror}. Name another.") from None


def _notes_on_measuring(measurer: WorkerMeasurer[Subject], tuned: TunedModel | TunedCode) -> list[str]:
    notes = []
    if not measurer.checks_outputs:
        notes.append(tuned.unchecked)
    if measurer.schedule:
        rate = format_rate(measurer.schedule.per_s)
        notes.append(f"Calls arrive at {rate}, and the latencies are those under that load.")
    if measurer.one_at_a_time:
        notes.append("The test can't run twice at once, so configurations run one by one, which is less precise.")
    return notes


class _ResultFolder:
    """Writes the files of a finished search, and prints its conclusion."""

    def __init__(
        self, arguments: TuneArguments, tuned: TunedModel | TunedCode, measurer: WorkerMeasurer[Subject], tuning: Tuning
    ) -> None:
        self._arguments = arguments
        self._tuned = tuned
        self._measurer = measurer
        self._tuning = tuning
        self._folder = arguments.result
        self._entries = results.entries(tuning, arguments.objective, self._command)

    def _command(self, candidate: Candidate) -> str:
        """The one that measures this candidate again."""
        flags = self._arguments.flags
        kept = [f"--{name}={value}" for name in ("dim", "shape", "inputs", "runtime") for value in flags.get(name, [])]
        work = {name: value for name, value in self._tuned.case.options.items() if name in WORK_OPTIONS}
        narrowing = results.flags(candidate, {**self._tuned.traits.usual, **work})
        return shell_command(["ortperf", "tune", self._arguments.model, *narrowing, *kept])

    def write(self) -> int:
        """Returns the exit status."""
        tuning = self._tuning
        self._remove_earlier_results()
        best = tuning.ranking.ranked()[: self._arguments.top]
        if tuning.pick and tuning.pick not in best:
            best.append(tuning.pick)

        for candidate in best:
            subject = self._standing_alone(candidate)
            self._entries[candidate].code_snippet = results.code_snippet(subject, self._tuned.model_file, candidate)
        if tuning.pick:
            self._write_best(tuning.pick)
        if not tuning.interrupted:
            self._look_closer(best)

        conclusion = self._conclusion()
        self._write_reports(conclusion)
        self._print(conclusion)

        if tuning.interrupted:
            return 130
        is_within_the_limit = tuning.pick is not None and tuning.ranking.overshoot(tuning.pick) == 1
        return 0 if is_within_the_limit else 1

    def _remove_earlier_results(self) -> None:
        """Only files that an earlier search lists as its own."""
        try:
            earlier_entries = json.loads((self._folder / "latencies.json").read_bytes())
            stems = [results.file_stem(entry["name"]) for entry in earlier_entries]
        except (OSError, ValueError, KeyError, TypeError):
            return
        profiles = [f"profile_{stem}.{kind}" for stem in stems for kind in ("json", "tsv")]
        for name in ("best.py", *profiles):
            (self._folder / name).unlink(missing_ok=True)

    def _standing_alone(self, candidate: Candidate) -> Subject:
        return self._tuned.standing_alone(self._measurer.subject(candidate))

    def _write_best(self, pick: Candidate) -> None:
        subject = self._standing_alone(pick)
        input_names = self._tuned.save_inputs(self._folder)
        title = f"The best configuration found: {pick.name}"
        write_text(self._folder / "best.py", results.python_source(subject, self._tuned.model_file, title, input_names))

    def _look_closer(self, candidates: list[Candidate]) -> None:
        """Ctrl-C ends only this, and the results are still written."""
        try:
            for candidate in candidates:
                self._tuned.look_closer(self._measurer.subject(candidate), self._entries[candidate], self._folder)
        except KeyboardInterrupt:
            self._tuning.interrupted = True

    def _conclusion(self) -> list[str]:
        lines = words.conclusion_lines(self._tuning, self._arguments.objective, self._tuned.defaults)
        pick = self._tuning.pick
        if pick in self._measurer.fell_behind:
            served = format_rate(self._measurer.fell_behind[pick].served_per_s)
            lines.append(f"Even this can't keep up with the rate: it served {served}.")
        taken = self._measurer.taken_by_others
        if taken:
            lines.append(
                f"This machine was busy: other work took {taken:.0%} of its cores' time. So these times are too long, "
                "and they favour fewer threads. Tune again when it is quiet."
            )
        return lines

    def _write_reports(self, conclusion: list[str]) -> None:
        objective = self._arguments.objective
        entries = list(self._entries.values())
        pick = self._tuning.pick
        advice = self._tuned.advice(pick, self._measurer.subject(pick), Path("best.py")) if pick else ""

        write_text(self._folder / "latencies.json", json.dumps(to_builtins(entries), indent=1) + "\n")
        write_text(self._folder / "latencies.txt", "\n".join([words.table(entries, objective), "", *conclusion, ""]))
        page = html.render_tuning(self._arguments.model, objective, to_builtins(entries), conclusion, advice)
        write_text(self._folder / "report.html", page)

    def _print(self, conclusion: list[str]) -> None:
        entries = list(self._entries.values())
        shown = [entry for index, entry in enumerate(entries) if index < _ROWS_SHOWN or entry.error or entry.defaults]
        measured = counted(sum(entry.error is None for entry in entries), "configuration")
        say("\n".join([words.table(shown, self._arguments.objective), "", f"{measured} measured.", *conclusion]))

        pick = self._tuning.pick
        if pick:
            subject = self._measurer.subject(pick)
            if subject.runtime.python != sys.executable:
                say(f"It needs {subject.runtime.label}, which {subject.runtime.python} has.")
            say("\n" + self._tuned.advice(pick, subject, self._folder / "best.py"))
