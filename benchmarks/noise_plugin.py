"""The pytest plugin of record_noise.py. It makes every replay take a fixed number of pairs, and writes them down.

NOISE_PAIRS is that number, NOISE_LOAD names what else is running, and each pair becomes a line of NOISE_FILE.
The sides load it too, so it imports little.
"""

import contextlib
import dataclasses
import json
import os
import statistics
import sys
import time

import msgspec

MOST_CALLS = 16


def pytest_collection_finish():
    if "ORTPERF_WATCH" in os.environ:  # it is a side
        return
    from pytest_ortperf.domain.evidence import Focus
    from pytest_ortperf.judge import replay
    from pytest_ortperf.measure.pairs import Pairs

    wanted = int(os.environ["NOISE_PAIRS"])
    replace_everywhere(replay.next_pair, lambda plan, so_far, against: Focus() if so_far.pairs < wanted else None)
    replace_everywhere(replay.needs_own_processes, lambda plan, so_far, against: False)

    open_pair = Pairs._open

    @contextlib.contextmanager
    def open_and_write(pairs, focus):
        began = time.monotonic()
        with open_pair(pairs, focus) as pair:
            seconds = time.monotonic() - began
            yield pair
        write(pairs, pair, seconds)

    Pairs._open = open_and_write


def replace_everywhere(function, replacement):
    """Its callers import it by name, so those that are loaded already have it among their own names."""
    for name, module in list(sys.modules.items()):
        if name.startswith("pytest_ortperf.") and vars(module).get(function.__name__) is function:
            setattr(module, function.__name__, replacement)


def write(pairs, pair, seconds):
    subject = pairs._new
    if hasattr(subject, "test"):
        name = subject.test.name
    else:
        node_id = os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0]
        name = node_id.split("::")[-1].removeprefix("models/")
    line = {
        "name": name,
        "load": os.environ["NOISE_LOAD"],
        "kind": pair.steadiness.name,
        "is_shared": getattr(subject, "is_shared", False),
        "new_began": pair.new_began,
        "start_s": round(pairs.start_s, 2),
        "seconds": round(seconds, 2),
        "old": in_short(pair.old),
        "new": in_short(pair.new),
    }
    with open(os.environ["NOISE_FILE"], "a") as file:
        print(json.dumps(line, separators=(",", ":")), file=file)


def in_short(sample):
    turns = [in_a_few_numbers(turn) if sample.feed_count == 1 else turn for turn in sample.turns]
    return msgspec.to_builtins(dataclasses.replace(sample, turns=turns, whole_turns=()))


def in_a_few_numbers(turn):
    """Three digits of each time. A long turn becomes the means of its sorted parts, which keep its shape."""
    if len(turn) > MOST_CALLS:
        ordered = sorted(turn)
        size = len(turn) / MOST_CALLS
        turn = [statistics.fmean(ordered[round(at * size) : round((at + 1) * size)]) for at in range(MOST_CALLS)]
    return [int(float(f"{ns:.3g}")) for ns in turn]
