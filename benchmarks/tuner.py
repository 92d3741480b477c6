"""How good the tuner's pick is, and how soon it comes, beside 20 calls each and the lowest mean.

    python benchmarks/tuner.py [minilm] [minilm-int8] [squeezenet] [branches]

The truth is a long paired run of every candidate, in heats of six, and then many more heats of the best.
Those heats are spread between the tuner's runs, so that both meet the same changes in the machine's speed.
"""

import contextlib
import dataclasses
import random
import shutil
import statistics
import time

import commands
import minilm
import planted
import script

from pytest_ortperf.cli.context import one_model, open_project
from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.measure.sides import Side
from pytest_ortperf.measure.subjects import lease
from pytest_ortperf.targets.model.target import ModelTarget
from pytest_ortperf.tune import space
from pytest_ortperf.tune.measuring import Goal, WorkerMeasurer
from pytest_ortperf.tune.search import Ranking
from pytest_ortperf.tune.space import Candidate

RUNS = script.size(5, tiny=2)
NAIVE_RUNS = script.size(3, tiny=1)
SWEEPS = script.size(2, tiny=1)  # after each of the first runs; the finals follow the others
FINALS = script.size(12, tiny=1)
FINALS_S = 10  # between two runs; a model whose heats are cheap gets more of them
LEADERS = 8
HEAT_SIZE = 6
# The candidates here must be the tuner's.
SPACE_FLAGS = script.size({}, tiny={"threads": ["1"], "option": list(commands.TINY_TUNER_OPTIONS)})
TUNER_FLAGS = script.size([], tiny=["--threads=1"])
MODEL = "models/model.onnx"
MODELS = {
    "minilm": lambda path: minilm.write(minilm.FLOAT, path),
    "minilm-int8": lambda path: minilm.write(minilm.INT8, path),
    "squeezenet": lambda path: shutil.copy(planted.SQUEEZENET, path),
    "branches": lambda path: planted.write(path, "branches", 40, 0),
}


def candidates_and_measurer(opened):
    machine = opened.machine
    model = one_model(MODEL, opened.settings)
    case = space.reference_case(opened.settings, model)
    target = ModelTarget(machine, opened.models, case, opened.models.today(model), machine.scratch)
    target.runnable_feeds()
    traits = space.traits_of_a_model(target.graph, 1)
    candidates = list(space.make_space(machine, opened.settings, case, traits, "median", []).everything())
    subject = dataclasses.replace(target.subject, binds_in_every_call=True)
    return candidates, WorkerMeasurer(machine, subject, target.model.size, Goal())


def lowest_mean(machine, measurer, candidates):
    """The simple search: its pick, and the seconds that it took."""
    began = time.perf_counter()
    means = {}
    for candidate in candidates:
        subject = measurer.subject(candidate)
        with lease(machine.leases, subject) as cores, Side(machine.launcher, subject, cores) as side:
            side.load()
            side.first_calls()
            means[candidate.name] = statistics.fmean(side.run(20).times_ns)
    return min(means, key=means.get), time.perf_counter() - began


def run_heats(measurer, ranking, field, generator):
    shuffled = generator.sample(field, len(field))
    for start in range(0, len(shuffled), HEAT_SIZE):
        observed = {}
        for candidate, result in measurer.heat(shuffled[start : start + HEAT_SIZE], "thorough").items():
            if isinstance(result, OrtperfError):
                ranking.failures[candidate] = result
            else:
                observed[candidate] = result
        if observed:
            ranking.add(observed)


def run_finals(measurer, ranking, picked, generator):
    began = time.perf_counter()
    for heat in range(FINALS):
        has_had_its_share = heat >= FINALS / (RUNS - SWEEPS)
        if has_had_its_share and time.perf_counter() - began > FINALS_S:
            break
        field = list(dict.fromkeys([*ranking.ranked()[:LEADERS], *picked]))
        run_heats(measurer, ranking, field, generator)


def measure(name, project):
    MODELS[name](project / MODEL)
    generator = random.Random(0)
    ranking = Ranking()
    picks = []
    naive_picks = []
    with contextlib.chdir(project), open_project(SPACE_FLAGS) as opened:
        candidates, measurer = candidates_and_measurer(opened)
        by_name = {candidate.name: candidate for candidate in (Candidate(), *candidates)}
        for run in range(RUNS):
            tuned = commands.tune(project, MODEL, *TUNER_FLAGS)
            picks.append((tuned.pick, tuned.seconds))
            if run < NAIVE_RUNS:
                naive_picks.append(lowest_mean(opened.machine, measurer, candidates))
            if run < SWEEPS:
                run_heats(measurer, ranking, list(by_name.values()), generator)
            else:
                run_finals(measurer, ranking, [by_name[pick] for pick, _ in (*picks, *naive_picks)], generator)

    best = next(candidate for candidate in ranking.ranked() if len(ranking.seen(candidate)) >= FINALS / 2)
    print(f"{name}: {len(candidates)} candidates; the best is {best.name}")
    for label, runs in (("tuner", picks), ("20 calls each", naive_picks)):
        gaps = sorted(ranking.cost_ms(by_name[pick]) / ranking.cost_ms(best) - 1 for pick, _ in runs)
        within = sum(gap <= 0.03 for gap in gaps)
        seconds = statistics.median(seconds for _, seconds in runs)
        figures = f"within 3% in {within} of {len(gaps)}, worst {gaps[-1]:+.1%}; {seconds:.1f} s"
        print(f"  {label}: {figures}", [f"{gap:+.1%}" for gap in gaps], flush=True)


def main(arguments):
    for name in arguments.models:
        with script.temporary_folder() as folder:
            measure(name, commands.new_project(folder))


if __name__ == "__main__":
    parser = script.Parser(__doc__)
    parser.add_names("models", MODELS)
    parser.run(main, tiny=["minilm"])
