"""What the processes of one side did, read from their log."""

import contextlib
import itertools
import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pytest_ortperf.domain.traces import Stage
from pytest_ortperf.worker.watch import events
from pytest_ortperf.worker.watch.files import READ, UPDATE

_KINDS = {kind.__name__: kind for kind in events.EVENTS}

Deed = (
    events.Imported | events.ModuleNotFound | events.Touched | events.Reached | events.ChildStarted | events.Connected
)
"""An event that says during which import or fixture it happened."""


@dataclass
class SeenSession:
    built: events.SessionBuilt
    stage: Stage
    runs: dict[Stage, list[events.SessionRan]] = field(default_factory=lambda: defaultdict(list))
    feeds: list[events.FeedSaved] = field(default_factory=list)


@dataclass
class Logged:
    modules: set[events.ModuleFound] = field(default_factory=set)
    deeds: list[Deed] = field(default_factory=list)
    armed: set[str] = field(default_factory=set)
    """The files whose edited functions can't have run unseen."""
    benchmarked: str = ""
    """The file that defines the function that is timed."""
    sessions: list[SeenSession] = field(default_factory=list)
    """Those that were built or run."""
    failed_overrides: list[str] = field(default_factory=list)
    wrote_outside: set[str] = field(default_factory=set)

    def paths(self, *hows: str) -> list[str]:
        """The files that were used in one of these ways, in order."""
        touched = (deed for deed in self.deeds if isinstance(deed, events.Touched))
        return list(dict.fromkeys(deed.file for deed in touched if deed.how in hows))

    @property
    def has_children(self) -> bool:
        return any(isinstance(deed, events.ChildStarted) for deed in self.deeds)

    @property
    def model_files(self) -> list[str]:
        """In the order of their first use."""
        opened = [path for path in self.paths(READ, UPDATE) if path.lower().endswith(events.MODEL_SUFFIXES)]
        of_sessions = [session.built.model_file for session in self.sessions if session.built.model_file]
        return list(dict.fromkeys([*of_sessions, *opened]))


class LogReader:
    """Follows a side's log from one test to the next."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self._stage: Stage | None = Stage.IMPORT
        self._is_in_a_test = False
        self._sessions: dict[str, SeenSession] = {}
        self.whole = Logged()
        """All that has been taken so far."""
        self.last = Logged()

    def take(self) -> Logged:
        """What has been logged since this was last asked."""
        part = self.last = Logged()
        sessions: dict[str, SeenSession] = {}
        for event in self._events():
            if isinstance(event, events.StageBegan):
                self._stage = Stage(event.stage) if event.stage in list(Stage) else None
                self._is_in_a_test = event.stage != "over"
                continue
            if isinstance(event, events.SessionRan) and (earlier := self._sessions.get(event.session)):
                sessions.setdefault(event.session, SeenSession(earlier.built, earlier.stage))
            self._add(event, part, sessions)
            self._add(event, self.whole, self._sessions)
        part.sessions = list(sessions.values())
        self.whole.sessions = list(self._sessions.values())
        return part

    def _events(self) -> Iterator[object]:
        with self._path.open("rb") as log:
            log.seek(self._offset)
            for line in itertools.takewhile(lambda line: line.endswith(b"\n"), log):
                self._offset += len(line)
                with contextlib.suppress(ValueError):  # a process was killed as it wrote
                    name, fields = json.loads(line)
                    yield _KINDS[name](*fields)

    def _add(self, event: object, logged: Logged, by_id: dict[str, SeenSession]) -> None:
        stage = self._stage
        match event:
            case events.ModuleFound():
                logged.modules.add(event)
            case events.Imported() | events.ModuleNotFound() | events.Reached() | events.Connected():
                logged.deeds.append(event)
            # Before and after a test, pytest and its plugins start programs and read caches of their own.
            case events.ChildStarted() | events.Touched() if event.opener or self._is_in_a_test:
                logged.deeds.append(event)
            case events.Armed(file):
                logged.armed.add(file)
            case events.Benchmarked(file):
                logged.benchmarked = file
            case events.WroteOutside(file):
                logged.wrote_outside.add(file)
            case events.OverrideFailed(error):
                logged.failed_overrides.append(error)
            # While calls are timed, only children log, and only what they have logged before.
            case events.SessionBuilt() if stage and event.session in by_id:  # it was given other providers
                first = by_id[event.session].built
                took_ns = first.build_ns + event.build_ns
                by_id[event.session].built = event._replace(began_ns=first.began_ns, build_ns=took_ns)
            case events.SessionBuilt() if stage:
                by_id[event.session] = SeenSession(event, stage)
            case events.SessionRan() if stage and event.session in by_id:
                by_id[event.session].runs[stage].append(event)
            case events.FeedSaved() if event.session in by_id:
                by_id[event.session].feeds.append(event)
