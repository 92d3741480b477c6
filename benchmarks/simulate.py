"""The rule's error rates on recorded noise (record_noise.py), through the real scoring and the real rule.

    python benchmarks/simulate.py benchmarks/noise.json.gz

A simulated case draws the pairs of one recorded series in a random order. Each pair's sides are swapped at random, so
that the true change is exactly what is planted. A bias that favours one side can't show here; suites.py looks for that.
"""

import argparse
import collections
import gzip
import json
import math
import random
import statistics
from pathlib import Path
from typing import NamedTuple

from pytest_ortperf.config.providers import CPU
from pytest_ortperf.config.rules import Rules
from pytest_ortperf.domain.checks import Against, State
from pytest_ortperf.domain.evidence import Evidence, Quantity, Replay
from pytest_ortperf.domain.metrics import TAILS, Metric
from pytest_ortperf.domain.statistics import Score
from pytest_ortperf.domain.verdicts import Method, Plan
from pytest_ortperf.gate.plan import list_checks
from pytest_ortperf.judge import rule
from pytest_ortperf.judge.answers import judge
from pytest_ortperf.judge.replay import next_pair
from pytest_ortperf.measure.scores import Kind, Sample, scores_of

LOADS = ("idle", "neighbour", "crowd")
LATENCY = (Quantity(Metric.MEDIAN), Quantity(Metric.MEAN))
LIMIT = math.log(1.05)
CASES = 100
MOST_PAIRS = 2 * rule.LOOKS[-1].pairs


class Series(NamedTuple):
    name: str
    load: str
    kind: str
    seconds: float
    pairs: list


def read(path):
    def sample(fields):
        figures = {Metric(name): value for name, value in fields["figures"].items()}
        return Sample(**fields | {"figures": figures})

    found = collections.defaultdict(list)
    for line in map(json.loads, gzip.decompress(path.read_bytes()).splitlines()):
        found[line["name"], line["load"], line["kind"]].append(line)
    return [
        Series(
            *key,
            statistics.median(line["seconds"] for line in lines[1:]),
            [scores_of(sample(one["old"]), sample(one["new"]), one["new_began"], Kind[key[2]], TAILS) for one in lines],
        )
        for key, lines in found.items()
    ]


def drawn(series, change, generator, quantities=LATENCY):
    """Pair after pair, each with that true log ratio."""
    while True:
        for pair in generator.sample(series.pairs, len(series.pairs)):
            sign = generator.choice((-1, 1))
            yield {one: Score(change + sign * pair[one].value, pair[one].deviation) for one in quantities}


def decided(series, quantity, change, generator, checks):
    """With no time limit, which gives every look its chance of a wrong answer."""
    pairs, scores = drawn(series, change, generator, [quantity]), []
    while (decision := rule.decide(scores, LIMIT, checks)).pairs_to_go:
        scores += [next(pairs)[quantity] for _ in range(decision.pairs_to_go)]
    return decision.state


def replayed(series, ratio, generator, seconds=30.0):
    """The verdict of one case in a run of a hundred, and its pairs."""
    plan = Plan(method=Method.REPLAY, checks=tuple(list_checks(Rules(), CPU)), cases_in_run=CASES)
    replay, pairs = Replay(), drawn(series, math.log(ratio), generator)
    while replay.pairs < MOST_PAIRS and next_pair(plan, replay, Against.OLD_SIDE) is not None:
        for quantity, score in next(pairs).items():
            replay.scores.setdefault(quantity, []).append(score)
        replay.pairs += 1
        replay.pairs_left = seconds / series.seconds - replay.pairs
    return judge(plan, Evidence(replays={Against.OLD_SIDE: replay})).verdict, replay.pairs


def failing_runs(some, runs, generator):
    def fails(series):
        return any(decided(series, one, 0, generator, CASES * len(LATENCY)) is State.FAILED for one in LATENCY)

    return sum(any(map(fails, generator.choices(some, k=CASES))) for _ in range(runs))


def show_series(everything, trials, generator):
    print(
        "| load | series | deviation: seen; expected | same cost: ok; improved; pairs | +10% fails; pairs | 2x passes |"
    )
    for series in (one for one in everything if one.load in LOADS):
        medians = [pair[LATENCY[0]] for pair in series.pairs]
        seen, expected = (math.sqrt(statistics.fmean(one[part] ** 2 for one in medians)) for part in (0, 1))
        same, slower = ([replayed(series, ratio, generator) for _ in range(trials)] for ratio in (1, 1.1))
        twice = [replayed(series, 2, generator, seconds=0) for _ in range(trials)]

        def share(found, verdict):
            return f"{statistics.fmean(one == verdict for one, _ in found):.1%}"

        def pairs(found):
            return f"{statistics.fmean(count for _, count in found):.1f}"

        print(
            f"| {series.load} | {series.name} | {seen:.1%}; {expected:.1%} | {share(same, 'ok')}; "
            f"{share(same, 'improved')}; {pairs(same)} | {share(slower, 'regressed')}; {pairs(slower)} | "
            f"{sum(verdict != 'regressed' for verdict, _ in twice)} of {trials} |"
        )


def show_levels(everything, trials, generator):
    """Alone in its run, where failing is easiest."""
    groups = collections.defaultdict(list)
    for series in everything:
        for quantity in series.pairs[0]:
            if quantity in LATENCY and series.load in LOADS:
                groups[f"{quantity.metric}, {series.kind.lower()}, {series.load}"].append((series, quantity))
            elif quantity not in LATENCY and all(quantity in pair for pair in series.pairs):
                groups[f"{quantity.metric}, {series.load if series.load in LOADS else 'idle'}"].append(
                    (series, quantity)
                )
    print("| a true change at the tolerance | fails | passes |")
    for name, members in sorted(groups.items()):
        states = [decided(*generator.choice(members), LIMIT, generator, 1) for _ in range(trials)]
        print(f"| {name} | {states.count(State.FAILED) / trials:.1%} | {states.count(State.PASSED) / trials:.1%} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("noise", type=Path)
    parser.add_argument("--runs", type=int, default=2000, help="of a hundred harmless cases, for each load")
    parser.add_argument("--trials", type=int, default=200, help="for each other figure")
    arguments, generator = parser.parse_args(), random.Random(0)
    everything = read(arguments.noise)
    show_series(everything, arguments.trials, generator)
    show_levels(everything, 5 * arguments.trials, generator)
    for load in LOADS:
        failing = failing_runs([one for one in everything if one.load == load], arguments.runs, generator)
        print(f"{load}: {failing} of {arguments.runs} runs of {CASES} harmless cases had a failure", flush=True)


if __name__ == "__main__":
    main()
