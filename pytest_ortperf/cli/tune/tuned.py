"""What is tuned: model files, or a test's code. `TunedModel` and `TunedCode` have what differs between the two."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pytest_ortperf.cli.tune.arguments import TuneArguments
from pytest_ortperf.config.axes import Axes
from pytest_ortperf.config.matrix import Case
from pytest_ortperf.config.model_refs import ModelRef
from pytest_ortperf.config.project import absolute
from pytest_ortperf.config.settings import Settings, toml_lines
from pytest_ortperf.domain.errors import OrtperfError, UsageError
from pytest_ortperf.domain.metrics import OF_OUTPUTS, Metric
from pytest_ortperf.domain.notes import Note
from pytest_ortperf.environments.providers import lacks_an_operator
from pytest_ortperf.gate.opening import admit
from pytest_ortperf.gate.project import Project
from pytest_ortperf.measure.subjects import Subject
from pytest_ortperf.targets.code.collecting import find_test
from pytest_ortperf.targets.code.group import CodeCase, target_alone
from pytest_ortperf.targets.code.usage import SeenSession
from pytest_ortperf.targets.code.why import models
from pytest_ortperf.targets.model.files import ModelFiles
from pytest_ortperf.targets.model.subject import ModelSubject
from pytest_ortperf.targets.model.target import ModelTarget
from pytest_ortperf.tune import gating, space, variants
from pytest_ortperf.tune.files import Field, RacedFile, name_from
from pytest_ortperf.tune.quality import Entrant, Limits, QualityCheck, Scorer
from pytest_ortperf.tune.space import Candidate
from pytest_ortperf.worker import values


class TunedModel:
    """Model files to tune. `TunedCode` has the same attributes and methods.

    Attributes:
        defaults: what the conclusion calls the candidate that sets nothing.
        unchecked: the note for when outputs can't be compared.
        settings: the project's, as they apply here.
        case: the case that the search starts from.
        reference: how that case is run. Each candidate is a variation of it, or of another file.
        check: what judges quality.
        field: all the files. None for code.
        traits: what limits the search.
        model_bytes: the size of the largest file, which limits how many candidates are alive at once.
    """

    defaults = "onnxruntime's defaults"
    unchecked = "The model's outputs are random, so no configuration's were checked."

    def __init__(self, project: Project, arguments: TuneArguments, models: Sequence[ModelRef]) -> None:
        self._arguments = arguments
        first, *others = models
        self.settings = project.settings.for_model(first)
        self.case = space.reference_case(self.settings, first)
        files = {model: project.models.today(model) for model in models}
        if arguments.variants:
            variants.check_can_be_made(files[first])

        limits = _limits(self.settings, self.case, arguments.scorer)
        target, field = self._start(project, files[first], limits)
        self.case = target.case
        if others or arguments.variants:
            field.check_can_judge()
        for model in others:
            field.add_named(model, files[model])
        self.field: Field | None = field
        self.reference = field.reference
        self.check = field.check
        self.traits = space.traits_of_a_model(target.graph, len(target.workload.feeds))
        self.model_bytes = max(model.size for model in files.values())

        decided = "; ".join(target.workload.decisions())
        texts = [f"inputs: {decided}" if decided else None, field.note_on_feeds()]
        if self.case.provider.is_accelerator:
            texts.append(f"The CPU can't run this model, so the defaults are those on {self.case.provider.name}.")
        self.notes = [Note(text) for text in texts if text]

    def _start(self, project: Project, model: ModelFiles, limits: Limits) -> tuple[ModelTarget, Field]:
        """The reference runs on the CPU. If only an accelerator can run it, it runs on the first that can."""
        machine = project.machine

        def start(case: Case) -> tuple[ModelTarget, Field]:
            target = ModelTarget(machine, project.models, case, model, machine.scratch)
            return target, Field(project, target, limits, self._arguments.variants)

        try:
            return start(self.case)
        except OrtperfError as error:
            if not lacks_an_operator(error):
                raise
            for provider, runtime in space.working_providers(machine, self.settings, self.case, notes=[]):
                if provider.is_accelerator:
                    with contextlib.suppress(OrtperfError):  # if none runs it, the CPU's error is the plainest
                        return start(replace(self.case, provider=provider, runtime=runtime))
            raise

    def file_of(self, candidate: Candidate) -> RacedFile:
        assert self.field is not None
        return self.field.by_model[candidate.model]

    def model_file(self, candidate: Candidate) -> Path:
        """The one that best.py loads."""
        file = self.file_of(candidate)
        assert file.files is not None
        return file.model.path or file.files.path

    def standing_alone(self, subject: Subject) -> Subject:
        """With all that a program of its own must set. A model's subject has that already."""
        return subject

    def advice(self, pick: Candidate, subject: Subject, folder: Path) -> str:
        """A sentence, and after an empty line what is to be pasted. `folder` is that of the results."""
        arguments = self._arguments
        settings = self.settings
        file = self.file_of(pick)
        name = name_from(settings.root, file.model)
        entry = gating.model_entry(name, pick, subject, self.case, settings, self.traits.usual)
        entry |= gating.limits_entry(arguments.objective, arguments.latency_limit_ms, _flagged_limits(settings))

        uses = f"{folder / 'best.py'} builds its session."
        if file.variant:
            uses += f" {folder / 'variants/make_best.py'} makes the file again; the next search replaces both."
        assert self.field is not None and isinstance(subject, ModelSubject)
        if not self.field.takes_the_same_inputs(file):
            entry |= gating.entry_of_shapes(values.load(str(subject.feeds))[0])
            uses += " Its inputs differ from the reference's, so the lines below give only their shapes."
        lines = gating.lines_to_add(entry, settings.root)
        if lines:
            return f"{uses} To gate it from now on, add this at the end of pyproject.toml:\n\n{lines}"
        keys = toml_lines("", entry).strip()
        return f"{uses} To gate it from now on, give it an entry of `models` in pyproject.toml, with:\n\n{keys}"


def _limits(settings: Settings, case: Case, scorer: Scorer | None) -> Limits:
    """What is typed wins. Without that, the project's limits on outputs apply, and else the default."""
    flagged = _flagged_limits(settings)
    if flagged or scorer:
        return Limits(flagged, scorer)
    of_the_project = case.rules.limits_on_outputs
    return Limits(of_the_project) if of_the_project else Limits()


def _flagged_limits(settings: Settings) -> dict[Metric, float]:
    flagged = settings.flag_rules.get("tolerance", {})
    return {metric: limit for metric, limit in flagged.items() if metric in OF_OUTPUTS}


class TunedCode:
    """A test's code to tune. Each candidate is forced on all the sessions that the code builds."""

    defaults = "the code's own choices"
    unchecked = "The function's result is random or can't be compared, so only the test's assertions check it."

    def __init__(self, project: Project, arguments: TuneArguments) -> None:
        settings = project.settings
        for name in ("dim", "shape", "inputs", "seed"):
            if name in arguments.flags:
                raise UsageError(f"--{name} does nothing, since a test loads and feeds its own models. Drop it.")

        if arguments.other_models or arguments.variants or arguments.scorer:
            raise UsageError(
                "A test loads its own models, so it takes no other models, --variants or --score. Tune the model's "
                "file for those: `ortperf capture` saves its real inputs."
            )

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
        self.field: Field | None = None
        self.check = QualityCheck(project.machine, target.subject, _limits(settings, self.case, None))
        self.reference = Entrant(target.subject, target.subject, self.check.reference)
        self.model_bytes = max(1, target.recipe.size_bytes or 0)
        self.notes = list(target.notes)

    def model_file(self, candidate: Candidate) -> Path:
        return absolute(self._busiest.model_file or "model.onnx", self.settings.working_folder)

    def standing_alone(self, subject: Subject) -> Subject:
        """With what the code sets for itself, which the search left alone."""
        own_options = models.options_of(self._busiest.options, self._busiest.libraries)
        if "spinning" in subject.options:
            own_options = {key: value for key, value in own_options.items() if not key.endswith(".allow_spinning")}
        threads = subject.threads or self._busiest.threads or None
        return replace(subject, threads=threads, options=own_options | dict(subject.options))

    def advice(self, pick: Candidate, subject: Subject, folder: Path) -> str:
        own_provider = self.reference.timed.provider
        if pick == Candidate(own_provider, self.case.runtime):
            return "Leave the code as it is."
        return (
            f"Build the code's sessions as {folder / 'best.py'} does. The search set all of them alike. "
            f"To try it first, mark the test:\n\n{gating.gate_markers(pick, subject, own_provider)}"
        )


def _time_in_runs_ns(session: SeenSession) -> int:
    return sum(run.run_ns for runs in session.runs.values() for run in runs)
