"""The model files of a search: the reference, those named beside it, and the variants that are made from it."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from pytest_ortperf.config.model_refs import ModelRef
from pytest_ortperf.config.project import relative_name
from pytest_ortperf.domain.errors import DifferentWork, OrtperfError, UsageError
from pytest_ortperf.domain.text import counted
from pytest_ortperf.gate.project import Project
from pytest_ortperf.measure.sides import try_once
from pytest_ortperf.targets.model.files import ModelFiles
from pytest_ortperf.targets.model.graph import Graph
from pytest_ortperf.targets.model.inputs import conventions, workloads
from pytest_ortperf.targets.model.inputs.real_inputs import Feed
from pytest_ortperf.targets.model.subject import ModelSubject
from pytest_ortperf.targets.model.target import ModelTarget
from pytest_ortperf.tune import variants
from pytest_ortperf.tune.quality import Entrant, Limits, QualityCheck
from pytest_ortperf.tune.ranking import Ranking
from pytest_ortperf.tune.space import REFERENCE
from pytest_ortperf.tune.variants import Variant, Workshop, spread

# A turn meets every timed feed. With more than this in one, sides no longer meet the same machine.
_TIMED_FEEDS_NS = 40e6
# Of feeds whose shapes differ, at least a short, a middling and a long one are timed.
_LEAST_TIMED_SHAPES = 3
# Calibration keeps only the least and greatest of each value, so more feeds would cost time and add little.
_MOST_CALIBRATION_FEEDS = 100
# So many of the variants that are fast and lose too much are tried with layers in float.
_MOST_REPAIRED = 2
# And only if they are this much faster than the best that is good enough. Layers in float will cost some of that.
_WORTH_REPAIRING = 1.1


@dataclass(frozen=True)
class RacedFile:
    """One of the files. Either `entrant` or `error` is set."""

    label: str
    """What tables call it."""
    model: ModelRef
    """For a variant, its place among the results."""
    files: ModelFiles | None = None
    """Where it lies during the search."""
    variant: Variant | None = None
    entrant: Entrant | None = None
    error: str | None = None

    @property
    def is_good_enough(self) -> bool:
        return self.entrant is not None and self.entrant.quality.fault is None


def name_from(root: Path, model: ModelRef) -> str:
    """Its path from the project's root. One that lies elsewhere keeps its whole path, or its address."""
    if model.path:
        return relative_name(model.path, root) or str(model.path)
    return f"{model.name}@{model.hub.revision}" if model.hub and model.hub.revision else model.name


def variant_path(folder: Path, reference: ModelRef, name: str) -> Path:
    return folder / f"{Path(reference.name).stem}.{name}.onnx"


class Field:
    """All the files of one search, each with its quality.

    The reference's feeds have three uses. If variants are made, every other feed is kept to calibrate them. The rest
    judge quality. A few of all the feeds, from small to large, are timed.

    Attributes:
        by_model: each file, by the name that candidates have as their `model`.
        check: what judges their quality.
        calibration, judged, timed: the feeds for each use.
    """

    def __init__(self, project: Project, target: ModelTarget, limits: Limits, makes_variants: bool) -> None:
        self._project = project
        self._machine = project.machine
        self._target = target
        assert target.case.model is not None
        self._reference = target.case.model

        feeds = target.runnable_feeds()
        self._feeds = feeds
        self.calibration = spread(feeds[1::2], _MOST_CALIBRATION_FEEDS) if makes_variants else []
        kept_apart = set(map(id, self.calibration))
        self.judged = [feed for feed in feeds if id(feed) not in kept_apart] if kept_apart else feeds
        self._judged = self._subject_for(target.model, self.judged)
        self.timed = self._feeds_to_time()
        self._timed = self._judged if self.timed is self.judged else self._subject_for(target.model, self.timed)

        self._machine.progress("judging the reference")
        self.check = QualityCheck(self._machine, self._judged, limits)
        self.reference = Entrant(self._timed, self._judged, self.check.reference)
        label = name_from(project.settings.root, self._reference)
        self.by_model = {REFERENCE: RacedFile(label, self._reference, target.model, entrant=self.reference)}
        self._workshop: Workshop | None = None
        self._folder = Path()

    def _subject_for(self, model: ModelFiles, feeds: Sequence[Feed]) -> ModelSubject:
        return replace(self._target.subject_for(model, feeds), binds_in_every_call=True)

    def _feeds_to_time(self) -> list[Feed]:
        if len(self._feeds) == 1:
            return self._feeds
        by_size = sorted(self._feeds, key=_size_of)
        cold_ns, *later_ns = try_once(self._machine, self._judged).times_ns
        call_ns = statistics.fmean(later_ns) if later_ns else cold_ns
        least = 1 if _size_of(by_size[0]) == _size_of(by_size[-1]) else _LEAST_TIMED_SHAPES
        count = max(least, int(_TIMED_FEEDS_NS / call_ns))
        return self._feeds if count >= len(self._feeds) else spread(by_size, count)

    @property
    def has_real_inputs(self) -> bool:
        """A mask or a state may be generated beside them, and a picture may not."""
        workload = self._target.workload
        inputs = conventions.with_roles(self._target.graph).inputs
        generated = [item for item in inputs if item.name in workload.generated]
        holds_data = (None, "image", "audio")
        has_generated_data = any(
            conventions.role_of(item) in holds_data and np.size(workload.feeds[0][item.name]) > 1 for item in generated
        )
        return bool(workload.request.real) and not has_generated_data

    def check_can_judge(self) -> None:
        if self.check.limits.on_outputs and not self.check.compares_outputs:
            raise UsageError(
                "The model's outputs are random, so they can't show whether another file is still right. "
                "Judge by --score FILE:FUNCTION alone."
            )
        blank = self.check.blank_outputs
        if self.check.limits.on_outputs and blank:
            raise UsageError(
                f"The model's output {blank[0]!r} is empty or not finite in every feed, so it can't show whether "
                "another file is still right. Give --inputs on which it finds something, or judge by --score alone."
            )

    def add_named(self, model: ModelRef, files: ModelFiles) -> None:
        label = name_from(self._project.settings.root, model)
        self._machine.progress(f"judging {label}")
        file = RacedFile(label, model, files)
        try:
            judged = self._subject_for(files, self.judged)
            timed = judged if self.timed is self.judged else self._subject_for(files, self.timed)
        except (DifferentWork, UsageError):
            self.by_model[label] = replace(file, error="Its inputs don't fit what the reference is fed.")
        else:
            self.by_model[label] = self._judge(file, timed, judged)

    def _judge(self, file: RacedFile, timed: ModelSubject, judged: ModelSubject) -> RacedFile:
        try:
            return replace(file, entrant=Entrant(timed, judged, self.check.judge(judged)))
        except OrtperfError as error:
            return replace(file, error=str(error))

    def takes_the_same_inputs(self, file: RacedFile) -> bool:
        """As the reference. The tools that make variants keep them."""
        if file.variant or not file.files or file.files is self._target.model:
            return True
        graph = self._project.models.reader.graph(file.files.path)
        return graph is not None and _signature(graph) == _signature(self._target.graph)

    # Variants

    def add_variants(self, folder: Path, has_a_gpu: bool) -> None:
        """`folder` is where they will be kept. Nothing is written there yet."""
        target = self._target
        self._folder = folder
        # Without feeds to spare, only layers' losses are found on these, and no variant is calibrated.
        self._workshop = Workshop(
            self._machine, target.model, self.calibration or self.judged, target.case.rules.timeout
        )
        obstacles = {variant: self._obstacle(variant, has_a_gpu) for variant in variants.USUAL}

        self._machine.progress("making variants")
        made = self._workshop.make([variant for variant, obstacle in obstacles.items() if obstacle is None])
        is_fused = isinstance(made[variants.FUSED], Path)
        for variant, obstacle in obstacles.items():
            # One cause is listed once, and not again for each variant that it stands in the way of.
            is_of_the_fused = variant.preparation == "fuse" and variant.method
            if not (is_of_the_fused and (obstacle or not is_fused)):
                self._keep(self._variant_file(variant, obstacle or made[variant]))

    def _obstacle(self, variant: Variant, has_a_gpu: bool) -> OrtperfError | None:
        if variant.method == "fp16" and not has_a_gpu:
            return OrtperfError("only a GPU gains from fp16, and no provider here runs on one")
        if variant.is_calibrated and not (self.calibration and self.has_real_inputs):
            return OrtperfError("it needs real inputs: some to calibrate on, and others to judge by. Give --inputs")
        return None

    def _variant_file(self, variant: Variant, made: Path | OrtperfError) -> RacedFile:
        path = variant_path(self._folder, self._reference, variant.name)
        file = RacedFile(path.name, ModelRef(path.name, path), variant=variant)
        if isinstance(made, OrtperfError):
            return replace(file, error=f"Not made: {str(made).rstrip('.')}.")

        self._machine.progress(f"judging {file.label}")
        files = self._project.models.reader.files(made)
        # The tools keep a model's inputs and outputs, so the reference's feeds will do.
        judged = replace(self._judged, model=made, parts=(), digests=files.digest + self._judged.digests)
        timed = replace(self._timed, model=made, parts=(), digests=files.digest + self._timed.digests)
        return self._judge(replace(file, files=files), judged if self._timed is self._judged else timed, judged)

    def _keep(self, file: RacedFile) -> str:
        """Returns its name for candidates. A user's file may have the very name of a variant."""
        if any(other.label == file.label for other in self.by_model.values()):
            file = replace(file, label=name_from(self._project.settings.root, file.model))
        self.by_model[file.label] = file
        return file.label

    def add_repaired(self, ranking: Ranking) -> list[str]:
        """Of the fastest variants that lose too much, make ones with the costliest layers in float."""
        costs: dict[str, float] = {}
        for candidate in ranking.ranked():
            costs.setdefault(candidate.model, ranking.cost_ms(candidate))
        to_beat = min((cost for model, cost in costs.items() if self.by_model[model].is_good_enough), default=math.inf)
        faster = [self.by_model[model].variant for model, cost in costs.items() if cost * _WORTH_REPAIRING < to_beat]
        # One method fails alike with and without fusions, so only the faster of the two is tried.
        by_method: dict[str, Variant] = {}
        for variant in faster:
            if variant and variant.method:
                by_method.setdefault(variant.method, variant)

        return [self._keep(self._repaired(variant)) for variant in list(by_method.values())[:_MOST_REPAIRED]]

    def _repaired(self, variant: Variant) -> RacedFile:
        """The first try that is good enough, or else the last."""
        assert self._workshop is not None
        self._machine.progress(f"finding the layers that {variant.name} harms")
        try:
            tries = self._workshop.with_layers_in_float(variant)
        except OrtperfError as error:
            return self._variant_file(variant.mixed(["any"]), error)
        for mixed, made in self._workshop.make(tries).items():
            file = self._variant_file(mixed, made)
            if file.is_good_enough:
                break
        return file

    # In words

    def note_on_feeds(self) -> str | None:
        """None if all feeds have every use."""
        uses = []
        if self.calibration:
            uses.append(f"{len(self.calibration):,} are kept to make variants, and {len(self.judged):,} others judge")
        if len(self.timed) < len(self._feeds):
            spread_by_size = ", evenly spread by size" if len(set(map(_size_of, self._feeds))) > 1 else ""
            uses.append(f"latency is that of {counted(len(self.timed), 'feed')}{spread_by_size}")
        return f"feeds: {'; '.join(uses)}" if uses else None


def _signature(graph: Graph) -> set[object]:
    return {(item.name, item.element, item.shape) for item in graph.inputs}


def _size_of(feed: Feed) -> int:
    return sum(math.prod(workloads.shape_of(value).sizes) for value in feed.values())
