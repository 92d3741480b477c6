"""The old recipe and the new one, side by side, until the rule has its verdict."""

import statistics
from collections.abc import Mapping

from pytest_ortperf.config.rules import Rules
from pytest_ortperf.domain.units import format_change, format_ms
from pytest_ortperf.environments.lab import Lab
from pytest_ortperf.gate import rule
from pytest_ortperf.gate.findings import Finding
from pytest_ortperf.measure.alone import Needs
from pytest_ortperf.measure.pairs import Pairs
from pytest_ortperf.measure.sides import OutputFile
from pytest_ortperf.measure.subjects import Subject

_DISAGREEMENT = 1.3
_CALLS_KEPT = 500


def replay(lab: Lab, old: Subject, new: Subject, rules: Rules, outputs: Mapping[Subject, OutputFile]) -> Finding:
    pairs = Pairs(lab, old, new, Needs(rules.watched, rules.callers), outputs)
    scores: list[dict[str, float]] = []
    times: dict[str, list[int]] = {"old": [], "new": []}
    began = lab.now()
    for _ in range(rule.MOST_PAIRS):
        with pairs.open() as pair:
            scores.append(pair.scores)
            for name, sample in (("old", pair.old), ("new", pair.new)):
                warm = sample.warm_times_ns()
                times[name] += warm[:: len(warm) // _CALLS_KEPT + 1]
            decision = rule.decide(scores, rules.tolerances, lab.now() - began, rules.max_time)
            if decision.finished:
                run = pair.new_side_alone()
                break
        lab.progress(f"replaying, pair {len(scores) + 1}: {format_change(decision.comparisons['median'].ratio)}")
    finding = Finding(decision.verdict, "replay", [run], decision.comparisons, turn_times_ns=times)
    finding.figures["pairs"] = len(scores)
    in_turns, by_itself = statistics.median(pair.new.warm_times_ns()), statistics.median(run.times_ns)
    if in_turns > by_itself * _DISAGREEMENT and statistics.median(times["new"]) > by_itself * _DISAGREEMENT:
        finding.notes.append(
            f"Taking turns, a call took {format_ms(in_turns / 1e6)}; alone, {format_ms(by_itself / 1e6)}. "
            "The ratio comes from the turns, the latency from the run alone."
        )
    if pairs.apart:
        finding.notes.append("The two sides took longer turns, alone on the device, which is less precise.")
    return finding
