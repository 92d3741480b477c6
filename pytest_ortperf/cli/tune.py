"""`ortperf tune`"""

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
from pytest_ortperf.targets.code.why import models
from pytest_ortperf.targets.model.subject import ModelSubject
from pytest_ortperf.targets.model.target import ModelTarget
from pytest_ortperf.tune import results, space
from pytest_ortperf.tune.measuring import Goal, WorkerMeasurer
from pytest_ortperf.tune.results import Entry
from pytest_ortperf.tune.search import Search, Tuning
from pytest_ortperf.tune.space import Candidate, bounded, current_candidates, ineffective_candidates, make_space

# The arguments of `ortperf tune`, with those of the 2019 perf-test tool that it descends from.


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


@dataclass(frozen=True)
class TuneArguments:
    model: str
    flags: dict[str, Any]
    result: Path
    objective: str
    latency_limit_ms: float | None
    calls: int | None
    duration_s: float | None
    most_threads: int | None
    top: int
    notes: list[str]


def define_arguments(parser: argparse.ArgumentParser) -> None:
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
        group.add_argument(*filter(None, [short, f"--{name}"]), metavar=name.split("_")[-1].upper(), help=text)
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


def _from_json(path: Path) -> dict[str, Any]:
    loaded = read_json(path, "Correct that line.")
    if not isinstance(loaded, dict):
        raise UsageError(f'{path} must hold one object, like {{"model": "model.onnx"}}.')
    known = [*_OF_2019, "duration_time", "parallel"]
    for key in loaded.keys() - known:
        raise UsageError(f"{path}: unknown key {key!r}.{did_you_mean(key, known)} Keys: {', '.join(known)}.")
    return {"duration_times" if key == "duration_time" else key: value for key, value in loaded.items()}


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_as_text, value))
    return (
        "" if value is None else str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
    )


def read_arguments(arguments: argparse.Namespace) -> TuneArguments:
    typed = {key: getattr(arguments, key) for key in (*_OF_2019, "parallel")}
    if typed["parallel"] and typed["parallel"].lower().endswith((".onnx", ".ort")):  # -P model.onnx
        arguments.model_path, typed["parallel"] = typed["parallel"], "true"
    sources = (_from_json(arguments.input_json) if arguments.input_json else {}, typed)
    old = {key: text for source in sources for key, value in source.items() if (text := _as_text(value))}
    if not (model := arguments.model_path or old.get("model")):
        raise UsageError("Name the model to tune, or a test: ortperf tune model.onnx.")
    objective = arguments.objective.lower()
    if objective not in _OBJECTIVES:
        raise UsageError(
            f"--objective: unknown objective {objective!r}.{did_you_mean(objective, _OBJECTIVES)} Use "
            f"{', '.join(_OBJECTIVES)}."
        )
    mode = old.get(
        "mode", "times" if "repeated_times" in old else "duration" if "duration_times" in old else ""
    ).lower()
    if mode not in ("", "times", "duration"):
        raise UsageError(
            f"--mode: unknown mode {mode!r}.{did_you_mean(mode, ('times', 'duration'))} Use times or duration."
        )
    if mode and objective == "throughput":
        raise UsageError(
            "Fixed measuring times one caller, so it can't rank by throughput. Drop --mode, or --objective."
        )
    # One number is a bound, as it was in that tool. A list or a word is taken as --threads takes it.
    most_threads = int(old.pop("num_threads")) if re.fullmatch(r"[0-9]{1,9}", old.get("num_threads", "")) else 0
    return TuneArguments(
        model=model,
        flags=_with_2019_flags(given_flags(arguments), old),
        result=Path(old.get("result", "ortperf-result")).expanduser(),
        objective=objective,
        latency_limit_ms=units.parse_ms(arguments.latency_limit, "--latency-limit")
        if arguments.latency_limit
        else None,
        calls=units.parse_count(old.get("repeated_times", 20), "--repeated_times") if mode == "times" else None,
        duration_s=units.parse_seconds(old.get("duration_times", 10), "--duration_times")
        if mode == "duration"
        else None,
        most_threads=most_threads or None,
        top=units.parse_count(old.get("top_n", 5), "--top_n"),
        notes=["--config has no effect: onnxruntime is installed, not built."] if "config" in old else [],
    )


def _with_2019_flags(flags: dict[str, Any], old: dict[str, str]) -> dict[str, Any]:
    options = []
    if "optimization_level" in old:
        options.append(f"opt_level={old['optimization_level']}")
    if old.get("threadpool_size", "0") not in ("0", "-1"):
        options.append(f"inter_threads={old['threadpool_size']}")
    if "parallel" in old:
        options.append("execution_mode=sequential" + ",parallel" * units.parse_switch(old["parallel"], "--parallel"))
    added = {
        "option": options,
        "eps": [old["execution_provider"]] if "execution_provider" in old else [],
        "threads": [old["num_threads"]] if old.get("num_threads", "-1") != "-1" else [],
    }
    return flags | {key: [*flags.get(key, []), *values] for key, values in added.items() if values}


# What `ortperf tune` works on, a model or a test's code, and how each hands over its result.


class TunedModel:
    defaults = "onnxruntime's defaults"
    unchecked = "The model's outputs are random, so no configuration's were checked."

    def __init__(self, project: Project, arguments: TuneArguments) -> None:
        self._project, self._arguments, machine = project, arguments, project.machine
        model = one_model(arguments.model, project.settings)
        self.settings = project.settings.for_model(model)
        self.case = space.reference_case(self.settings, model)
        self._target = ModelTarget(machine, project.models, self.case, project.models.today(model), machine.scratch)
        self.traits = space.traits_of_a_model(self._target.graph, len(self._target.runnable_feeds()))
        self.subject: Subject = replace(self._target.subject, binds_in_every_call=True)
        self.model_file, self.model_bytes = self._target.model.path, self._target.model.size
        decided = "; ".join(self._target.workload.decisions())
        self.notes = [Note(f"inputs: {decided}")] if decided else []

    def standing_alone(self, subject: Subject) -> Subject:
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
        csv.writer(text, delimiter="\t", lineterminator="\n").writerows(
            [
                ["node", "operator", "provider", "runs", "microseconds"],
                *([table.as_text(cell) for cell in row] for row in rows),
            ]
        )
        write_text(folder / f"profile_{entry.name}.tsv", text.getvalue())

    def advice(self, pick: Candidate, subject: Subject, best: Path) -> str:
        case, root = self.case, self.settings.root
        assert case.model is not None

        def from_root(path: Path) -> str:
            return relative_name(path, root) or str(path)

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
    defaults = "the code's own choices"
    unchecked = "The function's result is random or can't be compared, so only the test's assertions check it."

    def __init__(self, project: Project, arguments: TuneArguments) -> None:
        machine, file = project.machine, project.settings.file_axes
        for name in arguments.flags.keys() & {"dim", "shape", "inputs", "seed"}:
            raise UsageError(f"--{name} does nothing, since a test loads and feeds its own models. Drop it.")
        passed = {name: value for name, value in arguments.flags.items() if name in ("runtime", "timeout", "offline")}
        found = find_test(arguments.model, passed, machine.scratch)
        self.settings = replace(project.settings, file_axes=Axes(runtime=file.runtime))
        options = {**found.case.options, **space.work_options(project.settings.flag_axes)}
        self.case = replace(found.case, options=options, rules=found.case.rules.updated(project.settings.flag_rules))
        admit(project, self.case, "tune", "")
        assert found.test is not None
        target = target_alone(project.codebase, CodeCase(self.case, found.test))
        if not target.sessions_seen:
            raise UsageError(
                f"{arguments.model} builds no InferenceSession in Python, so there is nothing to set. "
                "If a native library runs the model, try its settings with pytest's parametrize."
            )
        sessions = sorted(
            target.sessions_seen, key=lambda one: -sum(run.run_ns for runs in one.runs.values() for run in runs)
        )
        self._busiest = sessions[0].built
        files = {Path(one.built.model_file) for one in sessions}
        graphs = [project.models.reader.graph(path) if path.is_file() else None for path in files]
        self.traits = space.traits_of_code(graphs, [one.built.options for one in sessions])
        self.subject: Subject = target.subject
        self.model_file = Path(self._busiest.model_file or "model.onnx")
        self.model_bytes = max(1, target.recipe.size_bytes or 0)
        self.notes = list(target.notes)

    def standing_alone(self, subject: Subject) -> Subject:
        """With what the code sets for itself, which the search left alone."""
        own = models.options_of(self._busiest.options, self._busiest.libraries)
        if "spinning" in subject.options:
            own = {key: value for key, value in own.items() if not key.endswith(".allow_spinning")}
        return replace(
            subject, threads=subject.threads or self._busiest.threads or None, options=own | dict(subject.options)
        )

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


# `ortperf tune`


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
        space = make_space(machine, settings, case, tuned.traits, arguments.objective, notes)
        space = bounded(space, arguments.most_threads, notes)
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
        remarks = [*ineffective_candidates(machine, settings, case, space), *tuned.notes]
        notes += [note.text for note in remarks]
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
            current=current_candidates(settings, space, tuned.traits),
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
        own = results.flags(candidate, {**self._tuned.traits.usual, **work})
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
        write_text(self._folder / "best.py", results.python_source(subject, self._tuned.model_file, title, names))
