"""The rule's error rates on recorded noise (record_noise.py), through the real scoring and the real rule.

    python benchmarks/simulate.py benchmarks/noise.json.gz

A simulated case draws the pairs of one recorded series in a random order. Their sides are swapped as needed, so that
the one which goes first alternates and the true change is exactly what is planted.
A bias that favours one side can't show here; suites.py looks for that.
A simulated suite draws whole rounds of its shared processes, so that its tests share their bias as they did.
"""

import collections
import gzip
import json
import math
import random
import shlex
import statistics
from pathlib import Path
from typing import NamedTuple

import script

from pytest_ortperf.config.providers import CPU
from pytest_ortperf.config.rules import Rules
from pytest_ortperf.domain.checks import Against, State
from pytest_ortperf.domain.evidence import Evidence, Quantity, Replay
from pytest_ortperf.domain.metrics import TAILS, Metric
from pytest_ortperf.domain.statistics import Score
from pytest_ortperf.domain.verdicts import Method, Plan
from pytest_ortperf.gate.plan import list_checks
from pytest_ortperf.gate.screening import Screening
from pytest_ortperf.judge import rule
from pytest_ortperf.judge.answers import judge
from pytest_ortperf.judge.replay import next_pair
from pytest_ortperf.measure.scores import Sample, scores_of
from pytest_ortperf.measure.subjects import Steadiness

LOADS = ("idle", "neighbour", "crowd")
LATENCY = (Quantity(Metric.MEDIAN), Quantity(Metric.MEAN))
LIMIT = math.log(1.05)
CASES = 100
MOST_PAIRS = 2 * rule.LOOKS[-1].pairs


class Series(NamedTuple):
    name: str
    load: str
    kind: str
    is_shared: bool
    start_s: float
    seconds: float
    """Of a pair, without its start."""
    pairs: list
    """The scores of each, as if the new side had gone first."""


def read(path):
    def sample(fields):
        figures = {Metric(name): value for name, value in fields["figures"].items()}
        return Sample(**fields | {"figures": figures})

    def scores(line):
        first, second = (line["new"], line["old"]) if line["new_began"] else (line["old"], line["new"])
        return scores_of(sample(second), sample(first), True, Steadiness[line["kind"]], TAILS)

    grouped = collections.defaultdict(list)
    for line in map(json.loads, gzip.decompress(path.read_bytes()).splitlines()):
        grouped[line["name"], line["load"], line["kind"], line["is_shared"]].append(line)

    everything = []
    for (name, load, kind, is_shared), lines in grouped.items():
        starts = [line["start_s"] for line in lines]
        # Only the first test of a round waits for the shared processes to start.
        start_s = max(starts[1:], default=starts[0]) if is_shared else statistics.median(starts)
        seconds = statistics.median(line["seconds"] - line["start_s"] for line in lines)
        everything.append(Series(name, load, kind, is_shared, start_s, seconds, [scores(line) for line in lines]))
    return everything


def drawn(series, change, generator, quantities=LATENCY):
    """Pair after pair, each with that true log ratio."""
    sign = generator.choice((-1, 1))
    while True:
        for pair in generator.sample(series.pairs, len(series.pairs)):
            sign = -sign
            yield {
                quantity: Score(change + sign * pair[quantity].value, pair[quantity].deviation)
                for quantity in quantities
            }


def decided(series, quantity, change, generator, checks):
    """With no time limit, which gives every look its chance of a wrong answer."""
    pairs = drawn(series, change, generator, [quantity])
    scores = []
    while (decision := rule.decide(scores, LIMIT, checks)).pairs_to_go:
        scores += [next(pairs)[quantity] for _ in range(decision.pairs_to_go)]
    return decision.state


def plan_of(cases, seconds=30.0):
    checks = tuple(list_checks(Rules(), CPU))
    return Plan(method=Method.REPLAY, checks=checks, cases_in_run=cases, time_limit_s=seconds)


def replayed(series, ratio, generator, plan, replay=None):
    """The verdict of one case in processes of its own. `replay` has what shared ones have shown."""
    replay = replay or Replay()
    pairs = drawn(series, math.log(ratio), generator)
    pair_s = series.start_s + series.seconds
    while replay.pairs < MOST_PAIRS and next_pair(plan, replay, Against.OLD_SIDE) is not None:
        for quantity, score in next(pairs).items():
            replay.scores.setdefault(quantity, []).append(score)
        replay.pairs += 1
        replay.seconds += pair_s
        replay.pairs_left = (plan.time_limit_s - replay.seconds) / pair_s
        replay.pairs_in_its_time = plan.time_limit_s / pair_s
    return judge(plan, Evidence(replays={Against.OLD_SIDE: replay})).verdict, replay


def whole_suite(tests, ratios, generator):
    """Each test's verdict, and the seconds that all the pairs took. Its own processes are other recorded rounds."""
    plan = plan_of(len(tests))
    start_s = max(series.start_s for series in tests)
    screenings = [Screening(plan, Against.OLD_SIDE, None, None, None, False) for _ in tests]
    sign = generator.choice((-1, 1))
    count = max(len(series.pairs) for series in tests)
    rounds = []
    while waiting := [index for index, screening in enumerate(screenings) if screening.focus is not None]:
        rounds = rounds or generator.sample(range(count), count)
        number = rounds.pop()
        sign = -sign
        for index in waiting:
            replay = screenings[index].replay
            recorded = tests[index].pairs  # some left the recording early
            for quantity in LATENCY:
                value, deviation = recorded[number % len(recorded)][quantity]
                score = Score(math.log(ratios[index]) + sign * value, deviation)
                replay.shared_scores.setdefault(quantity, []).append(score)
            replay.pairs += 1
            screenings[index].count_a_round(tests[index].seconds + start_s / len(waiting))
    outcomes = [
        replayed(series._replace(start_s=start_s), ratio, generator, plan, screening.replay)
        for series, ratio, screening in zip(tests, ratios, screenings, strict=True)
    ]
    return [verdict for verdict, _ in outcomes], sum(replay.seconds for _, replay in outcomes)


def show_suites(everything, trials, generator):
    print("| a suite | harmless: runs that fail; ok; seconds | +10% in one test fails | at the limit: fails; passes |")
    for load in LOADS:
        tests = [series for series in everything if series.is_shared and series.load == load]
        if not tests:
            continue
        harmless = [whole_suite(tests, [1] * len(tests), generator) for _ in range(trials)]

        def with_one_at(ratio, tests=tests):
            slower = generator.randrange(len(tests))
            verdicts, _ = whole_suite(tests, [ratio if at == slower else 1 for at in range(len(tests))], generator)
            return verdicts[slower]

        slower = [with_one_at(1.1) for _ in range(trials)]
        at_the_limit = [with_one_at(1.05) for _ in range(trials)]
        failing = sum("regressed" in verdicts for verdicts, _ in harmless)
        ok = statistics.fmean(verdicts.count("ok") / len(tests) for verdicts, _ in harmless)
        seconds = sorted(seconds for _, seconds in harmless)
        print(
            f"| {load} | {failing} of {trials}; {ok:.1%}; {statistics.median(seconds):.1f}, "
            f"{seconds[trials * 99 // 100]:.1f} in 1 of 100 | {slower.count('regressed') / trials:.1%} | "
            f"{at_the_limit.count('regressed') / trials:.1%}; {at_the_limit.count('ok') / trials:.1%} |",
            flush=True,
        )


def failing_runs(some, runs, generator):
    def fails(series):
        states = (decided(series, quantity, 0, generator, CASES * len(LATENCY)) for quantity in LATENCY)
        return any(state is State.FAILED for state in states)

    return sum(any(map(fails, generator.choices(some, k=CASES))) for _ in range(runs))


def show_series(everything, trials, generator):
    def share(outcomes, wanted):
        return f"{statistics.fmean(verdict == wanted for verdict, _ in outcomes):.1%}"

    def pairs(outcomes):
        return f"{statistics.fmean(replay.pairs for _, replay in outcomes):.1f}"

    print(
        "| load | series | deviation: seen; expected | same cost: ok; improved; pairs | +10% fails; pairs | 2x passes |"
    )
    for series in everything:
        if series.load not in LOADS or series.is_shared:
            continue
        medians = [pair[LATENCY[0]] for pair in series.pairs]
        seen = math.sqrt(statistics.fmean(score.value**2 for score in medians))
        expected = math.sqrt(statistics.fmean(score.deviation**2 for score in medians))
        same = [replayed(series, 1, generator, plan_of(CASES)) for _ in range(trials)]
        slower = [replayed(series, 1.1, generator, plan_of(CASES)) for _ in range(trials)]
        twice = [replayed(series, 2, generator, plan_of(CASES, seconds=0)) for _ in range(trials)]
        print(
            f"| {series.load} | {series.name} | {seen:.1%}; {expected:.1%} | {share(same, 'ok')}; "
            f"{share(same, 'improved')}; {pairs(same)} | {share(slower, 'regressed')}; {pairs(slower)} | "
            f"{sum(verdict != 'regressed' for verdict, _ in twice)} of {trials} |"
        )


def show_levels(everything, trials, generator):
    """Alone in its run, where failing is easiest."""
    groups = collections.defaultdict(list)
    for series in everything:
        if series.is_shared:
            continue
        # The series of every metric has a load of its own name, and was recorded idle.
        load = series.load if series.load in LOADS else "idle"
        for quantity in series.pairs[0]:
            if quantity in LATENCY and series.load in LOADS:
                groups[f"{quantity.metric}, {series.kind.lower()}, {load}"].append((series, quantity))
            elif quantity not in LATENCY and all(quantity in pair for pair in series.pairs):
                groups[f"{quantity.metric}, {load}"].append((series, quantity))

    print("| a true change at the tolerance | fails | passes |")
    for name, members in sorted(groups.items()):
        states = [decided(*generator.choice(members), LIMIT, generator, 1) for _ in range(trials)]
        print(f"| {name} | {states.count(State.FAILED) / trials:.1%} | {states.count(State.PASSED) / trials:.1%} |")


def main(arguments):
    generator = random.Random(0)
    everything = read(arguments.noise)
    show_series(everything, arguments.trials, generator)
    show_suites(everything, 5 * arguments.trials, generator)
    show_levels(everything, 5 * arguments.trials, generator)
    for load in LOADS:
        failing = failing_runs([series for series in everything if series.load == load], arguments.runs, generator)
        print(f"{load}: {failing} of {arguments.runs} runs of {CASES} harmless cases had a failure", flush=True)


if __name__ == "__main__":
    parser = script.Parser(__doc__)
    parser.add_argument("noise", type=Path)
    parser.add_argument("--runs", type=int, default=2000, help="of a hundred harmless cases, for each load")
    parser.add_argument("--trials", type=int, default=200, help="for each other figure")
    recorded = shlex.quote(str(script.ROOT / "benchmarks/noise.json.gz"))
    parser.run(main, tiny=[f"{recorded} --runs 1 --trials 1"])
