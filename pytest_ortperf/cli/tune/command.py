"""Setting up a search, and running it."""

import argparse
from collections.abc import Sequence
from dataclasses import replace

from pytest_ortperf.cli.context import one_model, open_project, say
from pytest_ortperf.cli.tune.arguments import TuneArguments, add_arguments, read_arguments
from pytest_ortperf.cli.tune.folder import ResultFolder
from pytest_ortperf.cli.tune.outcome import Outcome
from pytest_ortperf.cli.tune.tuned import TunedCode, TunedModel
from pytest_ortperf.config import model_refs
from pytest_ortperf.config.model_refs import ModelRef
from pytest_ortperf.config.settings import Settings
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.units import format_rate
from pytest_ortperf.targets.code.collecting import is_a_test_id
from pytest_ortperf.tune import space
from pytest_ortperf.tune.files import Field, name_from
from pytest_ortperf.tune.measuring import Goal, WorkerMeasurer
from pytest_ortperf.tune.ranking import Ranking
from pytest_ortperf.tune.search import Search
from pytest_ortperf.tune.space import Candidate


def define(parser: argparse.ArgumentParser) -> None:
    add_arguments(parser)
    parser.set_defaults(run=lambda arguments: _run(read_arguments(arguments)))


def _run(arguments: TuneArguments) -> int:
    with open_project(arguments.flags) as project:
        machine = project.machine
        models = [] if is_a_test_id(arguments.model) else _models(arguments, project.settings)
        folder = ResultFolder(arguments.result) if arguments.result else None
        if folder:
            _check(folder, arguments, project.settings, models)
        tuned = TunedModel(project, arguments, models) if models else TunedCode(project, arguments)
        case = tuned.case

        notes = list(arguments.notes)
        candidates = space.make_space(machine, tuned.settings, case, tuned.traits, arguments.objective, notes)
        candidates = space.bounded(candidates, arguments.most_threads, notes)
        goal = Goal(arguments.objective, arguments.calls, arguments.duration_s)
        if tuned.reference.timed.rate and goal.objective == "throughput":
            raise UsageError("The option rate sets the throughput. Drop it, or tune for the median or the p99.")
        if folder:
            folder.make()
        measurer = WorkerMeasurer(machine, tuned.reference, tuned.check, tuned.model_bytes, goal)

        remarks = [*space.ineffective_candidates(machine, tuned.settings, case, candidates), *tuned.notes]
        notes += [note.text for note in remarks]
        notes += _notes_on_measuring(measurer, tuned)
        for note in notes:
            say(f"note: {note}")

        field = tuned.field
        if field and folder and arguments.variants:
            has_a_gpu = any(provider.runs_on_a_device for provider, _ in candidates.providers)
            field.add_variants(folder.variants, has_a_gpu)
        if field:
            candidates = replace(candidates, models=_enter(field, list(field.by_model), measurer))

        def repaired(ranking: Ranking) -> dict[str, bool]:
            return _enter(field, field.add_repaired(ranking), measurer) if field else {}

        search = Search(
            candidates,
            measurer,
            Candidate(tuned.reference.timed.provider, case.runtime),
            current=space.current_candidates(tuned.settings, candidates, tuned.traits),
            fixed=bool(goal.calls or goal.duration_s),
            budget_s=case.rules.max_time if "max-time" in arguments.flags else None,
            latency_limit_ms=arguments.latency_limit_ms,
            more_models=repaired,
            progress=lambda share, text: machine.progress(f"{share:.0%}, {text}"),
        )
        tuning = search.measure_only() if arguments.measure_only else search.run()
        return Outcome(arguments, machine, tuned, measurer, tuning).hand_over(folder)


def _models(arguments: TuneArguments, settings: Settings) -> list[ModelRef]:
    """The reference, and then each other file once. A folder of those may hold the reference too."""
    models = [one_model(arguments.model, settings)]
    for typed in arguments.other_models:
        if is_a_test_id(typed):
            raise UsageError(f"{typed} is a test, and can't be raced against a model. Tune it by itself.")
        models += model_refs.expand(typed, settings.working_folder, settings.root)
    by_name: dict[str, ModelRef] = {}
    for model in models:
        by_name.setdefault(name_from(settings.root, model), model)
    return list(by_name.values())


def _check(folder: ResultFolder, arguments: TuneArguments, settings: Settings, models: Sequence[ModelRef]) -> None:
    read = list(settings.input_paths)
    if arguments.scorer:
        read.append(arguments.scorer.file)
    folder.check(read)
    if arguments.measure_only:
        folder.check_holds_no_search()
    if models and arguments.variants:
        in_use = [*models, *settings.listed_models()]
        folder.check_variants(models[0], [model.path for model in in_use if model.path])


def _enter(field: Field, models: Sequence[str], measurer: WorkerMeasurer) -> dict[str, bool]:
    """Those of them that run, each with whether it is good enough."""
    entered = {}
    for model in models:
        file = field.by_model[model]
        if file.entrant:
            measurer.add(model, file.entrant)
            entered[model] = file.is_good_enough
    return entered


def _notes_on_measuring(measurer: WorkerMeasurer, tuned: TunedModel | TunedCode) -> list[str]:
    notes = []
    if tuned.check.limits.on_outputs and not tuned.check.compares_outputs:
        notes.append(tuned.unchecked)
    if measurer.schedule:
        rate = format_rate(measurer.schedule.per_s)
        notes.append(f"Calls arrive at {rate}, and the latencies are those under that load.")
    if measurer.one_at_a_time:
        notes.append("The test can't run twice at once, so configurations run one by one, which is less precise.")
    return notes
