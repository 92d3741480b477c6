"""What the processes of one side were seen to do, read from their log."""

import contextlib
import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from pytest_ortperf.domain.traces import Stage
from pytest_ortperf.worker.watch import events

_KINDS = {kind.__name__: kind for kind in events.EVENTS}


@dataclass
class SeenSession:
    built: events.SessionBuilt
    stage: Stage
    runs: dict[Stage, list[events.SessionRan]] = field(default_factory=lambda: defaultdict(list))
    feeds: list[events.FeedSaved] = field(default_factory=list)


@dataclass
class Sightings:
    modules: set[events.ModuleFound] = field(default_factory=set)
    imports: set[events.Imported] = field(default_factory=set)
    read: dict[str, str] = field(default_factory=dict)
    """Each file that Python opened, and the project's file that did it."""
    touched: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """How Python used each path of the project, in order. `events.Touched` names the ways."""
    sessions: list[SeenSession] = field(default_factory=list)
    failed_overrides: list[str] = field(default_factory=list)

    def paths(self, *hows: str) -> list[str]:
        return [path for path, own in self.touched.items() if any(how in own for how in hows)]

    @property
    def model_files(self) -> list[str]:
        """In the order of their first use."""
        opened = [path for path in self.read if path.lower().endswith(events.MODEL_SUFFIXES)]
        return list(dict.fromkeys(filter(None, [*(one.built.model_file for one in self.sessions), *opened])))


def read_log(path: Path) -> Sightings:
    seen = Sightings()
    by_id: dict[str, SeenSession] = {}
    stage: Stage | None = Stage.IMPORT
    is_in_the_test = False
    with path.open("rb") as log:
        for line in log:
            event = None
            with contextlib.suppress(ValueError):  # a process was killed as it wrote
                name, fields = json.loads(line)
                event = msgspec.convert(fields, _KINDS[name])
            match event:
                case events.StageBegan(name):
                    stage = Stage(name) if name in list(Stage) else None
                    is_in_the_test = name != "over"
                case events.ModuleFound():
                    seen.modules.add(event)
                case events.Imported():
                    seen.imports.add(event)
                # Before and after the test, pytest and its plugins read their own caches.
                case events.Touched(file, how, opener) if opener or is_in_the_test or how == "refused":
                    seen.touched[file].append(how)
                    if how in ("read", "update"):
                        seen.read.setdefault(file, opener)
                case events.OverrideFailed(error):
                    seen.failed_overrides.append(error)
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
    seen.sessions = list(by_id.values())
    return seen
