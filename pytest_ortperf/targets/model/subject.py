"""A model and its feeds, on one runtime, configured one way."""

import functools
import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from pytest_ortperf.domain.errors import WorkerError
from pytest_ortperf.environments import cuda_graphs, sessions, tensorrt
from pytest_ortperf.environments.availability import loader_cause
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.measure.subjects import Inspection, Subject
from pytest_ortperf.system.workers import Launcher, Refusal, Worker, worker_environment
from pytest_ortperf.targets.model.profiles import placement_of, take_profiles
from pytest_ortperf.worker import values
from pytest_ortperf.worker.messages import Feedback, Load, SessionSpec, Unload


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelSubject(Subject):
    model: Path
    feeds: Path
    feedback: Feedback | None = None
    seed: int = 0
    root: Path = Path()
    """What relative paths in its options start from."""
    digests: str = ""
    """Of the model and the feeds, to key a compiled engine."""
    binds_in_every_call: bool = False
    """With IO binding, the time then includes the binding and the copies."""
    profile_prefix: Path | None = None
    """If set, the session is profiled into a file whose name starts so."""

    def start(self, launcher: Launcher, seed: int) -> Worker:
        worker = launcher.start(self.runtime.python, self._session()[1], self.provider.forks_safely)
        worker.last_request = Unload() if self.provider.leaves_files else None
        return worker

    def load(self, worker: Worker, cores: list[int], memory: bool) -> int:
        spec = self._session()[0]
        if self.binds_in_every_call:
            spec["binder"] = sessions.binder_for(spec)
        if self.profile_prefix:
            spec["attributes"] |= {"enable_profiling": True, "profile_file_prefix": str(self.profile_prefix)}
        request = Load(spec, str(self.model), str(self.feeds), cores, self.seed, memory, self.feedback)
        try:
            return worker.ask(request, self.timeout_s, "loading the model").load_ns
        except Refusal as refusal:
            raise WorkerError(
                f"{self.runtime.label} can't load the model on {self.provider.name}: {loader_cause(refusal)}"
            ) from None

    def inspect(self, machine: Machine) -> Inspection | None:
        if not self.provider.is_accelerator:
            return None
        profile = take_profiles(machine, [self], [machine.scratch / "placement.json"], most_turns=0)[0]
        placement = placement_of(profile)
        if self.provider.full_name not in placement:
            ops = ", ".join(sorted({node.op for node in profile.nodes})[:6])
            raise WorkerError(
                f"{self.provider.full_name} loaded but took none of the model's nodes ({ops or 'it has none'}), "
                f"so this would time {' and '.join(placement) or 'the CPU'}. Check its operators and types, "
                "or drop the provider."
            )
        return Inspection(placement, profile.start_ms)

    def only(self, label: str) -> Self:
        """With one of its parts, or one of its usual feeds, as all that it runs."""
        if part := next((part for part in self.parts if part.label == label), None):
            feeds, feedback = Path(part.request.feeds), part.request.feedback
            if feedback and feedback["start"] == "prompt":  # which would be profiled with the steps
                feedback = {**feedback, "start": "generated"}
        else:
            feeds, feedback = self.feeds.with_name(f"{self.feeds.name}-only"), self.feedback
            values.save(str(feeds), [values.load(str(self.feeds))[self.labels.index(label)]])
        return replace(self, feeds=feeds, feedback=feedback, feed_count=1, labels=(), parts=())

    def profiled(self, prefix: Path, for_times: bool) -> Self:
        options, env = self.options, self.env
        if for_times:
            options, env = cuda_graphs.for_a_profile(self.provider, options, env)
        return replace(self, profile_prefix=prefix, options=options, env=env)

    def reseeded(self) -> Self:
        return replace(self, seed=self.seed + 1)

    def discard_build(self) -> bool:
        # With its timing cache, a new build would pick the same kernels again.
        for folder in self._engine_folders or ():
            shutil.rmtree(folder, ignore_errors=True)
        return self._engine_folders is not None

    @functools.cached_property
    def _engine_folders(self) -> tuple[Path, Path] | None:
        if not self.provider.builds_engines:
            return None
        shared = [self.runtime.label, self.runtime.facts.libraries, self.gpu and (self.gpu.name, self.gpu.driver)]
        return tensorrt.engine_folders(*self._uncached_session(), self.digests, shared)

    def _session(self) -> tuple[SessionSpec, dict[str, str]]:
        """The session's description, and the environment of the process that builds it."""
        if self._engine_folders is None:
            return self._uncached_session()
        for folder in self._engine_folders:
            folder.mkdir(parents=True, exist_ok=True)
        return tensorrt.with_engine_cache(*self._uncached_session(), *self._engine_folders)

    def _uncached_session(self) -> tuple[SessionSpec, dict[str, str]]:
        spec = sessions.session_spec(self.runtime, self.provider, self.options, self.threads, self.env)
        return tensorrt.with_the_tables_path(spec, worker_environment(self.runtime.python, self.env), self.root)
