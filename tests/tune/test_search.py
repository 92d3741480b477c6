"""The tuner's search, against a scripted machine."""

import math
import random

import pytest

from pytest_ortperf.config.axes import CURRENT
from pytest_ortperf.config.providers import CPU, CUDA, TENSORRT
from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.report.tuning import conclusion_lines
from pytest_ortperf.tune.ranking import Observation, Ranking
from pytest_ortperf.tune.search import Search
from pytest_ortperf.tune.space import Candidate, Space

DEFAULTS = Candidate()


class Machine:
    """It drifts by tens of percent between heats, and each process has a bias of its own."""

    most_at_once = 6

    def __init__(self, cost, seed=0, noise=0.01):
        self.cost, self.random, self.noise = cost, random.Random(seed), noise
        self.heats = []

    def last_fault(self, candidate):
        return None

    def now(self):
        return sum(map(len, self.heats))

    def heat(self, candidates, effort):
        self.heats.append(candidates)
        drift = self.random.uniform(1, 1.5)
        costs = {candidate: self.cost(candidate) for candidate in candidates}
        return {
            candidate: cost
            if isinstance(cost, OrtperfError)
            else self._seen(candidate, cost * drift * self.random.lognormvariate(0, self.noise))
            for candidate, cost in costs.items()
        }

    def _seen(self, candidate, cost):
        return Observation(cost, [cost], cost * candidate.callers, max(0.01, math.hypot(self.noise, self.noise)))


def many_cores(best):
    def cost(candidate):
        threads, options = candidate.threads or 64, candidate.settings("option")
        penalties = {"opt_level": 1.2, "spinning": 0.9, "execution_mode": 1.1, "io_binding": 1.0}
        return (best / threads + threads / best) * math.prod(penalties.get(key, 1) for key in options)

    return cost


@pytest.mark.parametrize("best", [3, 12, 23, 47])
def test_sixty_four_cores_are_searched_without_trying_every_count(best):
    cost = many_cores(best)
    for seed in range(5):
        machine = Machine(cost, seed)
        tuning = Search(Space(cores=64), machine, DEFAULTS).run()
        assert cost(tuning.pick) <= 1.03 * 2 * 0.9
        assert len({candidate.threads for heat in machine.heats for candidate in heat}) <= 22
        assert machine.now() < 250
        assert tuning.beats_defaults


def test_clear_losers_are_dropped_after_one_look():
    machine = Machine(many_cores(12))
    Search(Space(cores=64), machine, DEFAULTS).run()
    assert sum(Candidate(threads=1) in heat for heat in machine.heats) == 1


def test_among_equals_no_gain_is_claimed():
    tunings = [Search(Space(cores=4), Machine(lambda candidate: 1.0, seed, 0.03), DEFAULTS).run() for seed in range(20)]
    assert not any(tuning.beats_defaults for tuning in tunings)
    of_the_defaults = DEFAULTS.footprint(4).hardware
    assert all(tuning.pick == DEFAULTS or tuning.pick.footprint(4).hardware < of_the_defaults for tuning in tunings)


def test_a_leader_that_was_only_lucky_is_not_recommended_over_the_projects_settings():
    current = Candidate(threads=2)

    def cost(candidate):
        is_lucky = "io_binding" in candidate.settings("option") and len(machine.heats) < last_heat_of_the_search
        return (2 if candidate.threads == 1 else 1) * (0.8 if is_lucky else 1)

    last_heat_of_the_search, machine = math.inf, Machine(cost)
    assert "io_binding" in Search(Space(cores=2), machine, DEFAULTS, current=[current]).run().pick.name
    last_heat_of_the_search, machine = len(machine.heats) - 2, Machine(cost)
    tuning = Search(Space(cores=2), machine, DEFAULTS, current=[current]).run()
    assert (tuning.pick, tuning.beats_defaults, tuning.gain_over_current) == (current, False, None)
    lines = conclusion_lines(tuning, "median", "the defaults")
    assert "didn't confirm" in lines[2] and lines[3] == "The project's settings have it already."


def test_a_pick_whose_lead_was_luck_gives_way_to_the_next_best_and_not_to_slower_defaults():
    def cost(candidate):
        if candidate.inter_threads:
            return 1.2 if said[-1].startswith("confirming") else 0.9
        return 1 if candidate.threads == 1 else 1.1

    said = []
    tuning = Search(Space(cores=2), Machine(cost), DEFAULTS, progress=lambda share, text: said.append(text)).run()
    assert tuning.unconfirmed.inter_threads
    assert (tuning.pick, tuning.beats_defaults) == (Candidate(threads=1), True)


def test_of_two_that_tie_the_cheaper_wins():
    tuning = Search(
        Space(cores=8), Machine(lambda candidate: max(1, 2 / (candidate.threads or 8)), noise=0.002), DEFAULTS
    ).run()
    assert (tuning.pick, tuning.beats_defaults) == (Candidate(threads=2), False)
    assert tuning.ties


def test_defaults_that_nothing_beats_are_the_pick():
    assert (
        Search(Space(cores=4), Machine(lambda candidate: 1 if candidate == DEFAULTS else 1.2), DEFAULTS).run().pick
        == DEFAULTS
    )


def test_a_slow_providers_own_options_are_still_tried_and_a_crash_is_listed():
    def cost(candidate):
        if "cuda.enable_cuda_graph" in candidate.settings("option"):
            return OrtperfError("it crashed")
        fp16 = "tensorrt.trt_fp16_enable" in candidate.settings("option")
        return {CPU: 9, CUDA: 1, TENSORRT: 0.6 if fp16 else 2}[candidate.provider]

    space = Space(cores=2, providers=[(provider, CURRENT) for provider in (CPU, CUDA, TENSORRT)])
    tuning = Search(space, Machine(cost), DEFAULTS).run()
    assert tuning.pick.name == "tensorrt-tdefault-trt_fp16_enable:True"
    assert set(map(str, tuning.ranking.failures.values())) == {"it crashed"}


def test_throughput_keeps_within_the_latency_limit():
    machine = Machine(lambda candidate: 10 / candidate.callers**0.5 / (candidate.threads or 1) ** 0.1)
    tuning = Search(Space(cores=16, callers=[1, 2, 4, 8, 16]), machine, DEFAULTS, latency_limit_ms=25).run()
    assert tuning.pick.callers == 4


def test_a_time_budget_and_an_interruption_give_the_best_so_far():
    machine = Machine(many_cores(12))
    tuning = Search(Space(cores=64), machine, DEFAULTS, budget_s=30).run()
    assert tuning.out_of_time and machine.now() <= 39 and tuning.pick.threads in (8, 16)

    def interrupting(candidate):
        if len(machine.heats) > 2:
            raise KeyboardInterrupt
        return many_cores(8)(candidate)

    machine = Machine(interrupting)
    tuning = Search(Space(cores=64), machine, DEFAULTS).run()
    assert (tuning.interrupted, tuning.pick, tuning.gain) == (True, Candidate(threads=8), None)


def test_what_cannot_apply_is_pruned():
    everything = list(Space(cores=2).everything())
    assert len(everything) == len(set(everything)) == 56
    assert not any(
        "spinning" in candidate.name
        for candidate in everything
        if candidate.threads == 1 and not candidate.inter_threads
    )
    assert not any("io_binding" in candidate.name for candidate in Space(cores=2, can_bind=False).everything())


def of_files(costs):
    return lambda candidate: costs[candidate.model] * (1.5 if candidate.threads == 1 else 1)


def test_a_file_that_loses_too_much_is_timed_and_never_picked():
    space = Space(cores=2, models={"": True, "wrong": False, "right": True})
    tuning = Search(space, Machine(of_files({"": 4, "wrong": 1, "right": 2})), DEFAULTS).run()
    assert tuning.pick.model == "right" and math.exp(tuning.gain_over_reference.estimate) == pytest.approx(
        0.5, rel=0.03
    )
    assert tuning.pick.name == "cpu-t2"
    assert {model: best.threads for model, best in tuning.best_of_files.items()} == dict.fromkeys(space.models, 2)


def test_another_file_that_is_no_faster_is_not_shipped():
    space = Space(cores=2, models={"": True, "other": True})
    picks = [Search(space, Machine(of_files({"": 1, "other": 1}), seed), DEFAULTS).run().pick for seed in range(20)]
    assert {pick.model for pick in picks} == {""}


def test_files_that_tie_are_not_each_searched_in_full():
    def tried(models):
        machine = Machine(of_files(dict.fromkeys(models, 1)), noise=0.02)
        Search(Space(cores=2, models=dict.fromkeys(models, True)), machine, DEFAULTS).run()
        return len({candidate for heat in machine.heats for candidate in heat})

    assert tried(["", "a", "b", "c", "d"]) < 4 * tried([""])


def test_a_file_that_leads_only_with_a_setting_of_its_own_is_found():
    def cost(candidate):
        gain = 0.7 if candidate.model == "other" and "opt_level:basic" in candidate.name else 1
        return of_files({"": 1, "other": 1.2})(candidate) * gain

    pick = Search(Space(cores=2, models={"": True, "other": True}), Machine(cost), DEFAULTS).run().pick
    assert (pick.model, pick.name) == ("other", "cpu-t2-opt_level:basic")


def test_one_unlucky_process_that_tied_two_runs_of_heats_together_is_overruled():
    early, late = Candidate(model="early"), Candidate(model="late")
    ranking = Ranking()
    for threads in range(1, 11):
        ranking.add({early: Observation(10), Candidate(threads=threads, model="early"): Observation(12)})
    ranking.add({early: Observation(20), late: Observation(10)})
    for threads in range(1, 31):
        ranking.add({late: Observation(10), Candidate(threads=threads, model="late"): Observation(12)})
    for _ in range(3):
        ranking.add({early: Observation(10), late: Observation(10)})
    assert ranking.cost_ms(early) == pytest.approx(10, rel=0.03)
    assert ranking.cost_ms(Candidate(threads=1, model="early")) == pytest.approx(12, rel=0.03)


def test_a_pick_whose_own_quality_breaks_a_limit_gives_way():
    machine = Machine(of_files({"": 4, "fast": 1}))
    machine.last_fault = lambda candidate: (
        OrtperfError("it fell") if candidate.model and candidate.threads == 2 else None
    )
    tuning = Search(Space(cores=2, models={"": True, "fast": True}), machine, DEFAULTS).run()
    assert (tuning.pick.model, tuning.pick.threads) == ("fast", 1)


def test_the_finer_options_of_the_pool_are_found_where_there_is_a_pool():
    def cost(candidate):
        return (0.8 if "spin_backoff_max:8" in candidate.name else 1) / (candidate.threads or 2)

    machine = Machine(cost)
    assert Search(Space(cores=2), machine, DEFAULTS).run().pick.name == "cpu-t2-spin_backoff_max:8"
    assert not any("spin_" in candidate.name and candidate.threads == 1 for heat in machine.heats for candidate in heat)


def test_a_short_budget_still_times_every_file():
    costs = {"": 6, "a": 5, "b": 4, "c": 3, "d": 3, "e": 3, "last": 1}
    space = Space(cores=8, models=dict.fromkeys(costs, True))
    tuning = Search(space, Machine(of_files(costs)), DEFAULTS, budget_s=5).run()
    assert tuning.out_of_time and tuning.pick.model == "last" and tuning.best_of_files.keys() == costs.keys()


@pytest.mark.parametrize("most_at_once", [2, 6])
def test_another_file_is_shipped_only_with_its_own_confirmed_gain(most_at_once):
    def cost(candidate):
        return of_files({"": 1, "other": 0.98})(candidate) * (0.93 if "dynamic_block" in candidate.name else 1)

    for seed in range(4):
        machine = Machine(cost, seed, noise=0.005)
        machine.most_at_once = most_at_once
        tuning = Search(Space(cores=2, models={"": True, "other": True}), machine, DEFAULTS).run()
        assert tuning.pick.model == "" or tuning.gain_over_reference.high < 0


def test_fixed_measurements_keep_their_order_when_the_machine_then_slows():
    class Slowing(Machine):
        def heat(self, candidates, effort):
            slowdown = 1 if effort == "fixed" else 1.3
            return {candidate: self._seen(candidate, self.cost(candidate) * slowdown) for candidate in candidates}

        def now(self):
            self.heats.append([None])
            return super().now()

    def cost(candidate):
        return {1: 1.2, 2: 1.0, None: 1.25}[candidate.threads] * (1.1 if "opt_level" in candidate.name else 1)

    space = Space(cores=2, modes=("sequential",), can_bind=False)
    assert cost(Search(space, Slowing(cost), DEFAULTS, fixed=True).run().pick) == 1.0


def test_a_file_is_searched_although_the_project_has_a_setting_of_its_own_for_it():
    def cost(candidate):
        gain = 0.6 if candidate.model == "" and "opt_level:basic" in candidate.name else 1
        return of_files({"": 1.2, "other": 1})(candidate) * gain

    current = Candidate(threads=2).with_knob(("option", "spinning"), "false")
    search = Search(Space(cores=2, models={"": True, "other": True}), Machine(cost), DEFAULTS, current=[current])
    assert "opt_level:basic" in search.run().pick.name
