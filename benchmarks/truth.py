"""The best configuration by a long paired sweep, which the tuner's picks are held against."""

import contextlib
import dataclasses
import random

import commands
import script

from pytest_ortperf.cli.context import one_model, open_project
from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.targets.model.target import ModelTarget
from pytest_ortperf.tune import space
from pytest_ortperf.tune.files import Field
from pytest_ortperf.tune.measuring import Goal, WorkerMeasurer
from pytest_ortperf.tune.quality import Limits
from pytest_ortperf.tune.ranking import Ranking
from pytest_ortperf.tune.space import REFERENCE, Candidate

FINALS = script.size(12, tiny=2)
LEADERS = 8
HEAT_SIZE = 6
# A file that is this many times slower than another, at its best thread count, isn't swept further.
HOPELESS = 1.3
TINY_FLAGS = {"threads": ["1"], "option": list(commands.TINY_TUNER_OPTIONS)}


@contextlib.contextmanager
def sweeping(reference, others=(), flags=None):
    """In the working folder. The files are taken to be good enough."""
    with open_project((flags or {}) | script.size({}, tiny=TINY_FLAGS)) as project:
        yield Sweep(project, reference, others)


class Sweep:
    def __init__(self, project, reference, others):
        self.machine = project.machine
        self.ranking = Ranking()
        self._reference = reference
        self._random = random.Random(0)

        model = one_model(reference, project.settings)
        case = space.reference_case(project.settings, model)
        target = ModelTarget(self.machine, project.models, case, project.models.today(model), self.machine.scratch)
        field = Field(project, target, Limits({}), makes_variants=bool(others))
        self.measurer = WorkerMeasurer(self.machine, field.reference, field.check, target.model.size, Goal())
        for path in others:
            other = one_model(path, project.settings)
            field.add_named(other, project.models.today(other))
            self.measurer.add(path, field.by_model[path].entrant)

        traits = space.traits_of_a_model(target.graph, len(target.workload.feeds))
        of_one_file = space.make_space(self.machine, project.settings, case, traits, "median", [])
        self.space = dataclasses.replace(of_one_file, models=dict.fromkeys(field.by_model, True))

    def _key(self, path):
        return REFERENCE if path == self._reference else path

    def candidate(self, path, configuration):
        """By its name. The pool's fine options aren't in `everything`, so it may be some steps from one that is."""
        known = [candidate for candidate in self.space.everything() if candidate.model == self._key(path)]
        known.append(Candidate(model=self._key(path)))
        for candidate in known:
            if candidate.name == configuration:
                return candidate
            known += self.space.neighbours(candidate, known)
        raise KeyError(configuration)

    def sweep(self):
        """Every setting once, and then whatever differs in one way from the leaders."""
        if len(self.space.models) > 1:
            for _ in range(2):
                self.run(self.space.seeds())
        ranked = self.ranking.ranked()
        hopeful = {each.model for each in ranked if self.ranking.is_within(HOPELESS, each, ranked[0])} or {REFERENCE}
        self.run([Candidate(), *(each for each in self.space.everything() if each.model in hopeful)])
        for leader in self.ranking.ranked()[:3]:
            self.run(self.space.neighbours(leader, self.ranking.ranked()))

    def finals(self, candidates, rounds):
        for _ in range(rounds):
            self.run(list(dict.fromkeys([*self.ranking.ranked()[:LEADERS], *candidates])))

    def run(self, candidates):
        """In shuffled heats. The leader is in each, which ties them together."""
        shuffled = self._random.sample(candidates, len(candidates))
        for start in range(0, len(shuffled), HEAT_SIZE - 1):
            heat = dict.fromkeys([*self.ranking.ranked()[:1], *shuffled[start : start + HEAT_SIZE - 1]])
            observed = {}
            for candidate, result in self.measurer.heat(list(heat), "thorough").items():
                if isinstance(result, OrtperfError):
                    self.ranking.failures[candidate] = result
                else:
                    observed[candidate] = result
            if observed:
                self.ranking.add(observed)

    def best(self):
        return next(each for each in self.ranking.ranked() if len(self.ranking.seen(each)) >= FINALS / 2)

    def best_of(self, path):
        return next(each for each in self.ranking.ranked() if each.model == self._key(path))

    def gap(self, candidate):
        return self.ranking.cost_ms(candidate) / self.ranking.cost_ms(self.best()) - 1
