"""Which changes a profile points at. A proof undoes those first, so a wrong guess here costs only time."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from pytest_ortperf.domain import causes
from pytest_ortperf.domain.causes import CodeExplanation, OwnStack, OwnStacks
from pytest_ortperf.domain.changes import Change
from pytest_ortperf.versions.hunks import Hunk, Source

# How near a hunk is to a line that takes time. These are judgements, which benchmarks/proofs.py tries.
_ON_THE_LINE = 1.0
_IN_ITS_FUNCTION = 0.6
# A caller is so much less near than the function that it calls.
_ONE_CALL_AWAY = 0.5
# A hunk is a suspect if it is near this share of the time that a call has gained.
_SUSPECT_SHARE = 0.25

SourceOf = Callable[[str], Source]
"""Gives one version of a file, by its path from the project's root."""


def blamed_by(profile: CodeExplanation) -> tuple[list[str], list[Change]]:
    """The models whose files cost time, and the upgrades that had a part in it."""
    models = []
    upgrades: list[Change] = []
    for finding in profile.cause.findings if isinstance(profile.cause, causes.Findings) else ():
        upgrades += finding.packages
        match finding.reason:
            case causes.FileChanged(model):
                models.append(model)
            case causes.ModelsReplaced(replaced):
                models += [model.change.model for model in replaced]
            case causes.RuntimeSlower(_, change):
                upgrades.append(change)
    return models, upgrades


def near_the_gain(hunks: Sequence[Hunk], stacks: OwnStacks, old_source: SourceOf, new_source: SourceOf) -> list[int]:
    """The numbers of the hunks around which the new side spends more time than the old. The most comes first.

    Each side is read by its own lines, so a hunk that only renames something has the same time in both.
    """
    was = _time_near([(hunk, hunk.old_lines) for hunk in hunks], stacks.old, old_source)
    now = _time_near([(hunk, hunk.new_lines) for hunk in hunks], stacks.new, new_source)
    gains = {number: now[number] - was[number] for number in range(len(hunks))}
    gained_ms = sum(stacks.new.values()) - sum(stacks.old.values())
    suspects = [number for number, ms in gains.items() if ms >= _SUSPECT_SHARE * gained_ms > 0]
    return sorted(suspects, key=lambda number: -gains[number])


def _time_near(
    hunks: Sequence[tuple[Hunk, range]], stacks: Mapping[OwnStack, float], source_of: SourceOf
) -> Mapping[int, float]:
    """For each hunk, with its lines in this version: the time of every stack, weighted by how near it comes."""
    source_of = functools.cache(source_of)

    @functools.cache
    def near_a_line(path: str, line: int) -> dict[int, float]:
        source = source_of(path)
        the_line = range(line - 1, line)
        function = source.function_at(line - 1)
        around = function.lines if function else the_line
        nearness = {}
        for lines, weight in ((around, _IN_ITS_FUNCTION), (the_line, _ON_THE_LINE)):
            used = source.names_in(lines)
            for number, (hunk, its_lines) in enumerate(hunks):
                if (hunk.name == source.name and _touch(its_lines, lines)) or not used.isdisjoint(hunk.names_it_sets):
                    nearness[number] = weight
        return nearness

    totals: dict[int, float] = defaultdict(float)
    for stack, ms in stacks.items():
        nearest: dict[int, float] = defaultdict(float)
        for calls_away, place in enumerate(reversed(stack)):
            for number, weight in near_a_line(*place).items():
                nearest[number] = max(nearest[number], weight * _ONE_CALL_AWAY**calls_away)
        for number, weight in nearest.items():
            totals[number] += weight * ms
    return totals


def _touch(changed: range, lines: range) -> bool:
    """Where lines were removed, `changed` is empty, and stands for the line that follows them."""
    return changed.start < lines.stop and lines.start < max(changed.stop, changed.start + 1)
