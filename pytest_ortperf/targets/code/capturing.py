"""Running a user's program while its feeds are sampled, and choosing a few of them for each model."""

import bisect
import itertools
import json
import os
import signal
import subprocess
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.system.files import sha256_of
from pytest_ortperf.targets.code.sightings import SeenSession, Sightings, read_log
from pytest_ortperf.targets.code.subject import watching_variables
from pytest_ortperf.worker.watch.events import FeedSaved, SessionBuilt, WatchSettings

MOST_FEEDS = 8
# Past this, feeds are left out, the largest first. One is always kept.
_MOST_BYTES = 50_000_000


@dataclass(frozen=True)
class Captured:
    built: SessionBuilt
    """The session of this model that ran most."""
    runs: int
    shapes: int
    feeds: list[FeedSaved]
    """The smallest first."""


def run_watched(command: Sequence[str], folder: Path) -> tuple[int, Sightings]:
    """The program's exit status, and what it did. It has the terminal, and Ctrl-C ends only it."""
    (log := folder / "events").touch()
    settings = WatchSettings(
        log=str(log),
        today=str(folder),
        tree=str(folder),
        not_project=[],
        first_paths=[],
        last_paths=[],
        copied={},
        extensions={},
        last_sites=[],
        originals=None,
        hidden=[],
        old_models={},
        session=None,
        overrides_provider=False,
        samples=str(folder),
    )
    (folder / "watch.json").write_text(json.dumps(settings))
    watching = watching_variables(folder / "watch.json", os.environ.get("PYTHONPATH"))
    try:
        process = subprocess.Popen(command, env={"ORT_DISABLE_TELEMETRY": "1", **os.environ, **watching})
    except OSError as error:
        raise UsageError(f"Can't run {command[0]}: {error.strerror}. Write it like: capture -- python app.py") from None
    # The terminal sends Ctrl-C to the program too. A request to terminate comes only to us.
    earlier = {
        signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: None),
        signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: process.terminate()),
    }
    try:
        return process.wait(), read_log(log)
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def by_model(seen: Sightings) -> list[Captured]:
    groups: dict[str, list[SeenSession]] = defaultdict(list)
    for session in seen.sessions:
        groups[session.built.model_file or session.built.saved_as].append(session)
    found = []
    for sessions in groups.values():
        runs = Counter(repr(run.inputs) for one in sessions for runs in one.runs.values() for run in runs)
        busiest = max(sessions, key=lambda one: sum(map(len, one.runs.values())))
        saved = {feed.file: feed for one in sessions for feed in one.feeds}
        found.append(Captured(busiest.built, runs.total(), len(runs), chosen(list(saved.values()), runs)))
    return found


def chosen(saved: Sequence[FeedSaved], runs: Counter[str]) -> list[FeedSaved]:
    """Feeds at even steps through the runs in order of size, and the largest. `runs` counts each shape's."""
    distinct = sorted({sha256_of(Path(feed.file)): feed for feed in saved}.values(), key=lambda feed: feed.size)
    if len(distinct) > MOST_FEEDS:
        alike = Counter(repr(feed.inputs) for feed in distinct)
        weights = (max(1, runs[repr(feed.inputs)]) / alike[repr(feed.inputs)] for feed in distinct)
        ends, steps = list(itertools.accumulate(weights)), MOST_FEEDS - 1
        indices = {bisect.bisect_left(ends, ends[-1] * (step + 0.5) / steps) for step in range(steps)}
        distinct = [distinct[index] for index in sorted({*indices, len(distinct) - 1})]
    totals = itertools.accumulate(feed.size for feed in distinct)
    return [feed for feed, total in zip(distinct, totals, strict=True) if total <= _MOST_BYTES] or distinct[:1]
