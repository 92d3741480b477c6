"""What `ortperf tune` works on, a model or a test's code, and how each hands over its result."""

import csv
import io
from dataclasses import replace
from pathlib import Path

import numpy as np

from pytest_ortperf.cli.context import one_model
from pytest_ortperf.cli.tune_arguments import TuneArguments
from pytest_ortperf.config.axes import Axes
from pytest_ortperf.config.project import relative_name
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.gate.opening import admit
from pytest_ortperf.gate.project import Project
from pytest_ortperf.measure.subjects import Subject
from pytest_ortperf.report import table
from pytest_ortperf.report.writers import write_text
from pytest_ortperf.system.files import write_atomically
from pytest_ortperf.targets.code import bare
from pytest_ortperf.targets.code.finding import find_test
from pytest_ortperf.targets.code.group import CodeCase, target_alone
from pytest_ortperf.targets.model.subject import ModelSubject
from pytest_ortperf.targets.model.target import ModelTarget
from pytest_ortperf.tune import code, results, setup
from pytest_ortperf.tune.results import Entry
from pytest_ortperf.tune.space import Candidate


class TunedModel:
    defaults = "onnxruntime's defaults"
    unchecked = "The model's outputs are random, so no configuration's were checked."

    def __init__(self, project: Project, arguments: TuneArguments) -> None:
        self._project, self._arguments, machine = project, arguments, project.machine
        model = one_model(arguments.model, project.settings)
        self.settings = project.settings.for_model(model)
        self.case = setup.reference_case(self.settings, model)
        self._target = ModelTarget(machine, project.models, self.case, project.models.today(model), machine.scratch)
        self.traits = setup.traits_of_a_model(self._target.graph, len(self._target.runnable_feeds()))
        self.subject: Subject = replace(self._target.subject, binds_in_every_call=True)
        self.model_file, self.model_bytes = self._target.model.path, self._target.model.size
        self.notes = list(filter(None, [self._target.workload.note()]))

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

        lines = code.gate_settings(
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
        options = {**found.case.options, **setup.work_options(project.settings.flag_axes)}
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
        self.traits = setup.traits_of_code(graphs, [one.built.options for one in sessions])
        self.subject: Subject = target.subject
        self.model_file = Path(self._busiest.model_file or "model.onnx")
        self.model_bytes = max(1, target.recipe.size_bytes or 0)
        self.notes = list(target.notes)

    def standing_alone(self, subject: Subject) -> Subject:
        """With what the code sets for itself, which the search left alone."""
        own = bare.options_of(self._busiest.options, self._busiest.libraries)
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
            f"To try it first, mark the test:\n\n{code.gate_markers(pick, subject, self.subject.provider)}"
        )
