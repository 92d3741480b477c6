"""What all the cases of a run share: the machine, the models, and the baselines that they are judged by."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from pytest_ortperf.config import model_refs
from pytest_ortperf.config.matrix import Case, FreeNames
from pytest_ortperf.config.model_refs import ModelRef
from pytest_ortperf.config.project import in_ci, relative_name
from pytest_ortperf.config.runtime_specs import RuntimeSpec
from pytest_ortperf.config.settings import Settings
from pytest_ortperf.domain.errors import Absent, OrtperfError, UsageError, did_you_mean
from pytest_ortperf.domain.results import Json
from pytest_ortperf.environments.lab import Lab
from pytest_ortperf.measure.subjects import thread_count
from pytest_ortperf.store import base_ref, baselines
from pytest_ortperf.store.base_ref import Base
from pytest_ortperf.store.baseline_text import BaselineText
from pytest_ortperf.store.baselines import BaselineFolder, Baselines
from pytest_ortperf.store.renames import Renames
from pytest_ortperf.store.unused import unused_records
from pytest_ortperf.system import host
from pytest_ortperf.targets.model.archive.archive import Archive


@dataclass(frozen=True)
class Standing:
    """A case's records."""

    judged_by: Json | None = None
    own: Json | None = None
    """The work tree's, which on a branch may be newer."""
    note: str | None = None
    former_id: str | None = None


class Workspace:
    def __init__(self, settings: Settings, lab: Lab, sent: Mapping[str, object] | None = None) -> None:
        """`sent` is what `to_send` gave on the machine that holds the baselines."""
        self.settings = settings
        self.lab = lab
        self.archive = Archive(settings, lab)
        self.folder = BaselineFolder(settings.baselines, settings.root)
        self._sent: Json | None = None if sent is None else dict(sent)
        self.in_ci: bool = self._sent["in_ci"] if self._sent else in_ci()

    @functools.cached_property
    def own(self) -> Baselines:
        return baselines.as_sent("baselines", self._sent["own"]) if self._sent and "own" in self._sent else self.folder

    @functools.cached_property
    def base(self) -> Base | None:
        if self._sent:
            return Base(*self._sent["base"]) if self._sent["base"] else None
        settings = self.settings
        return (
            None if settings.against else base_ref.find_base(self.archive.repository, settings.base, settings.offline)
        )

    @functools.cached_property
    def judged_by(self) -> Baselines:
        if self.base is None:
            return self.own
        if self._sent and "at_base" in self._sent:
            return baselines.as_sent(self.base.ref, self._sent["at_base"])
        if (folder := relative_name(self.settings.baselines, self.settings.root)) is None:
            raise UsageError(
                f"The baselines in {self.settings.baselines} are outside the project, so {self.base.ref} has none. "
                "Use --ort-base=none."
            )
        return baselines.at_commit(self.archive.repository, self.base.commit, folder)

    def to_send(self, remote: bool) -> Json:
        """What a worker needs to judge as we would. One on another machine gets the baselines too."""
        sent: Json = {"in_ci": self.in_ci, "base": self.base and list(self.base)}
        for key, source in (
            {"own": self.own, **({"at_base": self.judged_by} if self.base else {})}.items() if remote else ()
        ):
            sent[key] = {name: source.text(name) for name in source.names()}
        return sent

    @functools.cached_property
    def _renames(self) -> Renames:
        return Renames(self.settings.root, self.judged_by, self.archive.repository, self.base and self.base.commit)

    def standing(self, owner: str, case_id: str, case: Case, digest: Callable[[], str]) -> Standing:
        if self.settings.against:
            return Standing()
        name = baselines.file_name(owner)
        own = self.own.read(name).get(case_id)
        if record := self.judged_by.read(name).get(case_id):
            return Standing(record, own)
        if former := self._renames.former(owner, case_id, case, digest):
            moved = f"Judged by the baseline of {former[0]}, its former id. --ort-update records the new one."
            return Standing(former[1], own, moved, former[0])
        note = (
            f"{self.base.ref} has no baseline for this case, so it is judged by the branch's own."
            if self.base and own
            else None
        )
        return Standing(own, own, note)

    @functools.cached_property
    def against_commit(self) -> str | None:
        against = self.settings.against or ""
        if not against.startswith("git:"):
            return None
        return base_ref.resolve(self.archive.repository, against[4:], self.settings.offline, "--ort-against")

    @functools.cached_property
    def against_model(self) -> ModelRef | None:
        settings = self.settings
        if not settings.against or self.against_commit:
            return None
        found = model_refs.expand(settings.against, settings.root, settings.root)
        if len(found) > 1:
            raise UsageError(f"--ort-against takes one model, and {settings.against} holds {len(found)}. Name one.")
        self.archive.reader.check(self.archive.path_of(found[0]))
        return found[0]

    def check_model(self, ref: ModelRef, inputs: Sequence[Path]) -> None:
        self.archive.reader.check(self.archive.path_of(ref))
        for path in inputs:
            if not path.exists():
                near = did_you_mean(path.name, [other.name for other in path.parent.glob("*")])
                raise UsageError(f"The inputs {path} don't exist.{near} Check the path.")

    def check(self, runtimes: Iterable[RuntimeSpec], cases: Iterable[tuple[str, str]]) -> None:
        """Refuse, before anything is measured, what would fail every case. `cases` are owners and ids."""
        for owner, case_id in () if self.settings.against else cases:
            for source in (self.own, self.judged_by):
                source.read(baselines.file_name(owner)).get(case_id)
        _ = self.against_model, self.archive.store
        for spec in runtimes:
            self.lab.builds.get(spec)

    def unused(self, texts: Mapping[str, BaselineText]) -> dict[str, str]:
        return unused_records(texts, self.settings.root, self.archive.repository)

    def free_names(self, ref: ModelRef) -> FreeNames | None:
        from pytest_ortperf.targets.model.inputs import shapes

        try:
            graph = self.archive.reader.graph(self.archive.path_of(ref))
        except UsageError:
            return None  # reported when the model is checked or run
        if graph is None:
            return None
        return FreeNames(frozenset(shapes.free_dims(graph)), frozenset(item.name for item in graph.inputs))

    def _providers_with_baselines(self, owner: str, start_of_id: str) -> set[str]:
        texts = [source.read(baselines.file_name(owner)) for source in (self.own, self.judged_by)]
        rests = (stored[len(start_of_id) :] for text in texts for stored in text if stored.startswith(start_of_id))
        return {rest.partition("-")[0] for rest in rests}

    def admit(self, case: Case, owner: str, case_id: str) -> None:
        """Raises Absent for a case that is to be skipped."""
        runtime = self.lab.builds.get(case.runtime)
        status = self.lab.availability.status(runtime, case.provider, case.options, case.env)
        if status.state == "absent" and not case.required:
            raise Absent(status.reason)
        if status.state == "absent":
            raise OrtperfError(f"{case.provider.name} was asked for, but {status.reason}.")
        if not case.named and (status.state == "broken" or self.in_ci):
            gated = self._providers_with_baselines(owner, case_id.removesuffix(f"{case.configuration}]"))
            if case.provider.name not in gated and status.state == "broken":
                raise Absent(status.reason)
            if gated and case.provider.name not in gated and not (self.settings.update or self.settings.against):
                raise Absent(f"{case.provider.name} has no baseline, and nobody named it. Add it to eps to gate it")
        if status.state == "broken":
            raise OrtperfError(status.reason)
        if (thread_count(case.threads) or 1) > host.usable_cores():
            raise Absent(f"{case.threads} threads need as many cores, and {host.usable_cores()} are usable here")
