"""The record of one case in a baseline file. docs/baselines.md describes each part."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from fractions import Fraction
from typing import Annotated, ClassVar, NamedTuple

import msgspec
from msgspec import Meta

from pytest_ortperf.domain.documents import Document
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.units import rounded

# The bounds keep every product and quotient of stored figures finite.
Positive = Annotated[float, Meta(gt=1e-9, lt=1e30)]
LARGEST_RATIO = 1e29
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Figure = Count | Annotated[float, Meta(ge=0, lt=1e30)]
Digest = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
FileDigest = Annotated[str, Meta(pattern=r"\A[0-9a-f]{16}\Z")]
"""The start of a SHA-256. A record of code may list hundreds of files."""
ProjectPath = Annotated[str, Meta(pattern=r"\A[^\x00\n/][^\x00\n]*\Z")]
"""From the project's root, with forward slashes. It may lead up, to another part of the same repository."""
PythonVersion = Annotated[str, Meta(pattern=r"\A[0-9]{1,2}\.[0-9]{1,3}\Z")]

Placement = dict[str, dict[str, Count]]
"""For each provider, its nodes counted by operator. For code, its sessions counted under one name."""

_INPUT_SHAPE = r"\A(\w+)\[((?:[0-9]{1,18}x)*[0-9]{1,18})?\](?:\*([0-9]{1,6}))?\Z"


class HubFile(Document, frozen=True):
    repo: str
    file: str
    revision: str


class ModelRecord(Document, frozen=True):
    digest: Digest
    size: Count
    file_digest: Digest | None = None
    """The digest of the graph's own file, for a model with external data."""
    path: str | None = None
    hub: HubFile | None = None
    url: str | None = None
    """Without its credentials and query."""

    @property
    def place(self) -> tuple[object, ...]:
        """Where it came from. For a model outside the project, nothing is known."""
        return self.path, self.hub, self.url


class PluginRecord(Document, frozen=True):
    distribution: str
    version: str


class RuntimeRecord(Document, frozen=True):
    platform: str
    distribution: str
    version: str
    build: str | None = None
    """Tells apart builds that share a version. None for a release from a package index."""
    plugin: PluginRecord | None = None
    libraries: dict[str, str] | None = None
    cuda: int | None = None
    """For NVIDIA's providers, the major version that it was built for. Its wheels for two versions have one name."""

    @property
    def wheel(self) -> tuple[str, str]:
        """A record keeps one runtime for each of these."""
        return self.platform, self.distribution

    @property
    def identity(self) -> tuple[str | None, ...]:
        """The wheels' names, versions and build."""
        plugin = (self.plugin.distribution, self.plugin.version) if self.plugin else ()
        return (self.distribution, self.version, self.build, *plugin)

    def is_same_as(self, other: "RuntimeRecord") -> bool:
        """Whatever their platforms. A record of an earlier release doesn't say which CUDA it had."""
        is_for_the_same_cuda = self.cuda == other.cuda or None in (self.cuda, other.cuda)
        return self.identity == other.identity and is_for_the_same_cuda

    def __str__(self) -> str:
        cuda = f" for CUDA {self.cuda}" if self.cuda else ""
        build = f" (build {self.build})" if self.build else ""
        plugin = f" with {self.plugin.distribution} {self.plugin.version}" if self.plugin else ""
        return f"{self.distribution} {self.version}{cuda}{build}{plugin}"


class LoadedModel(Document, frozen=True):
    """A model that code loads, and that git doesn't keep."""

    name: str
    """Its path if it is in the repository. Else its folder's name and its own."""
    model: ModelRecord


class CodeRecord(Document, frozen=True):
    """A benchmark test, the version of the project that it ran in, and what it used from outside git."""

    test: ProjectPath
    """As pytest names it, without our part of the id."""
    body: FileDigest
    """Of the test function's statements. A renamed test is recognised by it."""
    commit: Annotated[str, Meta(pattern=r"\A[0-9a-f]{40,64}\Z")] | None = None
    """What was checked out. With neither this nor files, the version is the commit that brings the record."""
    files: dict[ProjectPath, FileDigest | None] = {}
    """Those that the test uses and that the commit has otherwise. None means as the file is next committed: it was
    deleted, or a link, or data that may be secret."""
    models: list[LoadedModel] = []
    model_bytes: Count = 0
    """The size of all the models that it loaded."""
    packages: dict[str, str] = {}
    """The version of each distribution that it imported, onnxruntime aside."""
    direct_packages: list[str] = []
    """Those that the project's own files import."""
    imports_onnxruntime: bool = False
    inputs: FileDigest | None = None
    """Only format 3's first release wrote this, and nothing reads it."""
    built: dict[str, FileDigest] | None = None
    """The modules and binaries that it used and that git doesn't hold."""
    also_read: dict[ProjectPath, FileDigest] | None = None
    """Only format 2 has this, and then `files` has all the others that the test used."""

    @property
    def version(self) -> tuple[object, ...]:
        """Records for which this is equal are of the same files."""
        return self.files if self.also_read is not None else self.commit, self.files

    def models_not_in(self, other: "CodeRecord") -> tuple[LoadedModel, ...]:
        """A model may have moved. But where both have one of the same name, it is those two that must be the same."""

        def is_in_the_other(loaded: LoadedModel) -> bool:
            namesakes = [theirs for theirs in other.models if theirs.name == loaded.name]
            return any(theirs.model.digest == loaded.model.digest for theirs in namesakes or other.models)

        return tuple(loaded for loaded in self.models if not is_in_the_other(loaded))


class RecipeRecord(Document, frozen=True):
    options: dict[str, str]
    runtimes: list[RuntimeRecord]
    model: ModelRecord | None = None
    code: CodeRecord | None = None
    pythons: list[PythonVersion] | None = None
    """For code, each version of Python that it has been recorded on."""

    def __post_init__(self) -> None:
        if (self.model is None) == (self.code is None):
            raise ValueError("A baseline needs either a model or code")

    @property
    def digest(self) -> str:
        """What a case that has moved is recognised by: its model, or its test's statements."""
        return self.model.digest if self.model else self.code.body if self.code else ""

    @property
    def tested(self) -> object:
        """Which model, or which version of the code."""
        return self.code.version if self.code else self.digest

    @property
    def digests_outside_git(self) -> set[str]:
        """Of its model, or of the built parts that its code used."""
        if self.code is None:
            return {self.digest}
        return {*(loaded.model.digest for loaded in self.code.models), *(self.code.built or {}).values()}

    @property
    def model_path(self) -> str | None:
        """Where a model's case has its model, if that is in the project."""
        return self.model.path if self.model else None


class InputShape(NamedTuple):
    """One input without its values. It is stored as `float32[1x128]`, and a sequence of three as `float32[1x128]*3`."""

    element: str
    sizes: tuple[int, ...]
    items: int | None = None

    @classmethod
    def parse(cls, text: str) -> "InputShape":
        element, sizes, items = re.findall(_INPUT_SHAPE, text)[0]
        return cls(element, tuple(int(size) for size in sizes.split("x") if size), int(items) if items else None)

    def __str__(self) -> str:
        return f"{self.element}[{'x'.join(map(str, self.sizes))}]" + ("" if self.items is None else f"*{self.items}")


class FeedShapes(Document, frozen=True):
    """The feeds of a workload that have these shapes and types."""

    count: Annotated[int, Meta(ge=1, le=1_000_000)]
    inputs: dict[str, Annotated[str, Meta(pattern=_INPUT_SHAPE)]]


class WorkloadRecord(Document, frozen=True):
    dims: dict[str, Count]
    chosen: list[str]
    """The dimensions that the user didn't set."""
    seed: Count
    digest: Digest = msgspec.field(name="inputs")
    """Of the feeds' bytes."""
    integers: Count | None = None
    generator: Count | None = None
    """Which rules made its generated inputs. None for code, and in records of release 1.0."""
    feeds: Annotated[list[FeedShapes], Meta(min_length=1)] | None = None
    """None if the record doesn't say, as those of release 1.0 don't."""

    def is_same_work(self, other: "WorkloadRecord") -> bool:
        """Whether both have the same shapes and types, in the same proportions. Values and order don't count."""
        if self.digest == other.digest:
            return True
        if self.feeds is None or other.feeds is None:
            # The dimensions are all that there is to go by, and only those that a user set mean the same in both.
            named = (self.dims.keys() & other.dims.keys()) - (set(self.chosen) & set(other.chosen))
            return all(self.dims[name] == other.dims[name] for name in named)
        return _proportions(self.feeds) == _proportions(other.feeds)


def _proportions(feeds: list[FeedShapes]) -> dict[frozenset[tuple[str, str]], Fraction]:
    counts: Counter[frozenset[tuple[str, str]]] = Counter()
    for feed in feeds:
        counts[frozenset(feed.inputs.items())] += feed.count
    total = counts.total()
    return {shapes: Fraction(count, total) for shapes, count in counts.items()}


def bounded(ratio: float) -> float:
    """As a lineage stores it: rounded, and within the bounds that a record is read with."""
    return rounded(max(1e-8, min(LARGEST_RATIO, ratio)))


ON_THE_SAME_WORK = "same_work."
"""In a lineage, this stands before the name of a metric that was compared on today's workload."""


class SeenRatio(NamedTuple):
    """What an update saw of one metric."""

    key: str
    ratio: float | None
    """None for an amount, such as a count of nodes. Those don't multiply from one update to the next."""
    margin: float
    """The worse end of its interval, over the ratio."""


class Lineage(Document, frozen=True):
    """Ties a record to those that it replaced, through the comparisons that were made at each update.

    It tells how much slowdown the updates since another record have accepted. `levels` and `margins` are how that is
    stored. Ask `accepted_since` for it.
    """

    origin: str
    """Names the first record of an unbroken chain of comparisons."""
    level: Positive
    """Latency relative to that first record."""
    method: str | None = None
    ratio: Positive | None = None
    """Latency relative to the record just before."""
    ratio_low: Positive | None = None
    ratio_high: Positive | None = None
    levels: dict[str, Positive] | None = None
    """For each compared metric, the product of its ratios at every update. None in records of release 1.0."""
    margins: dict[str, Positive] | None = None
    """For each metric, the worse end of the last update's interval over its ratio."""

    def accepted_since(self, base: "Lineage", key: str) -> float | None:
        """The worst ratio that the updates since `base` may have seen, all together. None if they saw none."""
        if self.origin != base.origin or self == base:
            return None
        margin = _under(key, self.margins)
        if margin is None:
            return None
        if margin >= LARGEST_RATIO:
            return math.inf
        return (_under(key, self.levels) or 1) / (_under(key, base.levels) or 1) * margin

    def accepting(self, seen: Iterable[SeenRatio], work_has_changed: bool) -> "Lineage":
        """With one more update, which saw these ratios."""
        before = self.levels or {}
        levels = dict(before)
        margins = {}
        for key, ratio, margin in seen:
            margins[key] = bounded(margin)
            if ratio is None:
                continue
            levels[key] = bounded((_under(key, before) or 1) * ratio)
            if not work_has_changed and ON_THE_SAME_WORK + key in before:
                levels[ON_THE_SAME_WORK + key] = bounded(before[ON_THE_SAME_WORK + key] * ratio)
        return msgspec.structs.replace(self, levels=levels, margins=margins)

    def joined(self, other: "Lineage", ancestor: "Lineage") -> "Lineage":
        """After a merge of two branches. It accepts what either of them accepted."""
        ours, theirs, common = self.levels or {}, other.levels or {}, ancestor.levels or {}
        levels = {key: bounded(ours.get(key, 1) * theirs.get(key, 1) / common.get(key, 1)) for key in ours | theirs}
        ours, theirs = self.margins or {}, other.margins or {}
        margins = {key: max(ours.get(key, 0), theirs.get(key, 0)) for key in ours | theirs}
        level = bounded(self.level * other.level / ancestor.level)
        return msgspec.structs.replace(self, level=level, levels=levels, margins=margins)


def _under(key: str, ratios: dict[str, float] | None) -> float | None:
    """Until a workload has changed, a ratio on the same work is the plain ratio, and isn't stored twice."""
    ratios = ratios or {}
    return ratios.get(key, ratios.get(key.removeprefix(ON_THE_SAME_WORK)))


class MachineClass(Document, frozen=True):
    """What must be alike on two machines for the times of one to hold on the other."""

    writes_nulls: ClassVar[bool] = True
    cpu: str
    cores: Count
    platform: str
    instruction_sets: str = ""
    gpu: str | None = None

    def __str__(self) -> str:
        return f"{self.cpu}, {self.cores} cores" + (f", {self.gpu}" if self.gpu else "")


class TypicalRun(Document, frozen=True):
    """Medians over the recorded processes. Stored baselines have them, and no rule reads them."""

    min_ms: Positive
    over_compute: Positive
    over_memory: Positive


class ReferenceTimes(Document, frozen=True):
    """How fast the machine ran two fixed workloads when the case's times were recorded."""

    compute_ms: Positive
    memory_ms: Positive
    window_ms: Positive
    working_bytes: Count
    typical: TypicalRun | None = None
    library: str | None = None
    """What ran the workloads: `numpy`. None in records of release 1.0, where onnxruntime did."""


class MachineEntry(Document, frozen=True):
    """What one class of machine measured."""

    machine_class: MachineClass = msgspec.field(name="class")
    runtime: RuntimeRecord
    context: dict[str, str]
    """Versions of what surrounds the runtime, and each fixed variable as `$NAME`."""
    metrics: dict[str, Figure]
    placement: Placement | None = None
    reference: ReferenceTimes | None = None
    tracked: dict[str, float] | None = None
    """The figures that the test reported."""

    def __post_init__(self) -> None:
        may_be_zero = (Metric.CPU.field, Metric.GPU.field)
        for field in (Metric.MEDIAN.field, Metric.MIN.field, *self.metrics):
            if field not in may_be_zero and self.metrics.get(field, 0) <= 1e-9:
                raise ValueError(f"The metric {field} is missing or zero")

    def figure(self, metric: Metric) -> float | None:
        return self.metrics.get(metric.field)

    @property
    def python(self) -> str | None:
        """Such as `3.12`."""
        match = re.match(r"[0-9]{1,2}\.[0-9]{1,3}(?![0-9])", self.context.get("python", ""))
        return match and match[0]

    @property
    def median_ms(self) -> float:
        return self.metrics[Metric.MEDIAN.field]


class Record(Document, frozen=True):
    recipe: RecipeRecord
    workload: WorkloadRecord
    machines: list[MachineEntry]
    lineage: Lineage = msgspec.field(default_factory=lambda: Lineage(origin="", level=1.0))
    definition: FileDigest | None = None
    """Of what else made the case: its limits, its test, and options that name files. None in release 1.0."""

    def tracked_on(self, machine_class: MachineClass) -> dict[str, float]:
        """Such figures seldom depend on the machine, so another's stand in where this one has none."""
        entries = sorted(self.machines, key=lambda entry: entry.machine_class == machine_class)
        return {name: value for entry in entries for name, value in (entry.tracked or {}).items()}

    @property
    def pythons(self) -> set[str]:
        """The versions of Python that it has been recorded on."""
        return {*(self.recipe.pythons or ()), *filter(None, (entry.python for entry in self.machines))}

    def entry_for(self, machine_class: MachineClass) -> MachineEntry | None:
        return next((entry for entry in self.machines if entry.machine_class == machine_class), None)
