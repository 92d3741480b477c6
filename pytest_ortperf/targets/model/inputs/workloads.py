"""A workload: the feeds that a case is timed on, and what a baseline keeps of them."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pytest_ortperf.domain.elements import ELEMENTS, pack
from pytest_ortperf.domain.errors import UsageError, did_you_mean
from pytest_ortperf.domain.notes import AlsoFed, InputsChosen
from pytest_ortperf.domain.records import FeedShapes, InputShape, WorkloadRecord
from pytest_ortperf.domain.units import format_bytes
from pytest_ortperf.system import files, host
from pytest_ortperf.targets.model.graph import Graph
from pytest_ortperf.targets.model.inputs import conventions, matching, roles, shapes
from pytest_ortperf.targets.model.inputs.generate import Generator
from pytest_ortperf.targets.model.inputs.real_inputs import Feed
from pytest_ortperf.worker import values

# A feed is held by us, by each of two workers, and as a file.
_COPIES = 4
_OTHER_SIZES = {
    "head size": (128, 256, 96, 80, 48, 32, 16),
    "heads": (16, 32, 8, 6, 4, 2, 1),
    "audio": (512, 1536, 48_000, 160_000, 128),
    "sequence": (64, 32, 16, 8, 256, 512, 1),
    "image": (256, 299, 320, 336, 384, 416, 448, 512, 518, 640, 128, 112, 96, 64, 48, 32, 28),
    "channels": (1,),
    "batch": (2,),
}
# Records name the rules that made their inputs. Stored times hold only while those give the same bytes.
_GENERATOR = 2


@dataclass(frozen=True)
class Request:
    wishes: shapes.Wishes = field(default_factory=shapes.Wishes)
    seed: int = 0
    real: Sequence[Feed] = ()
    source: str = "generated"
    integers: int | None = None


@dataclass(frozen=True)
class Workload:
    request: Request
    feeds: list[Feed]
    dims: dict[str, int]
    chosen: dict[str, str]
    generated: list[str]

    def save(self, path: Path) -> str:
        """Write the feeds for a worker, and return their digest."""
        save(path, self.feeds)
        return files.sha256_of(path)

    def record(self, digest: str) -> WorkloadRecord:
        counts = Counter(tuple((name, str(shape_of(value))) for name, value in feed.items()) for feed in self.feeds)
        return WorkloadRecord(
            dims=self.dims,
            chosen=sorted(self.chosen),
            seed=self.request.seed,
            digest=digest,
            integers=self.request.integers,
            generator=_GENERATOR,
            feeds=[FeedShapes(count, dict(inputs)) for inputs, count in counts.items()],
        )

    def note(self, also: AlsoFed | None = None) -> InputsChosen | None:
        """What was decided for the user; None if nothing was."""
        request = self.request
        if not (request.real or self.chosen or request.integers is not None or (also and any(also))):
            return None
        given, fed = ({name for feed in feeds for name in feed} for feeds in (request.real, self.feeds))
        return InputsChosen(
            source=request.source if request.real else None,
            feed_count=len(self.feeds),
            generated=self.generated,
            ignored=sorted(given - fed),
            sizes={name: self.dims[name] for name in self.chosen},
            usual_sizes_failed=bool(request.wishes.defaults),
            integers=request.integers,
            also=also,
        )


def save(path: Path, feeds: Sequence[Feed]) -> None:
    values.save(str(path), [{name: pack(value) for name, value in feed.items()} for feed in feeds])


def shape_of(value: Any) -> InputShape:
    if isinstance(value, dict):
        return InputShape("map", (len(value),))
    if isinstance(value, list):
        largest = max(map(shape_of, value), key=lambda item: math.prod(item.sizes), default=InputShape("none", ()))
        return largest._replace(items=len(value))
    return InputShape(value.dtype.name, value.shape)


def check_names(graph: Graph, wishes: shapes.Wishes, optional: frozenset[str]) -> None:
    inputs = {item.name for item in graph.inputs}
    for asked, known, noun in (
        (wishes.dims, shapes.free_dims(graph), "free dimension"),
        (wishes.shapes, inputs, "input"),
    ):
        for name in sorted(set(asked) - known - optional):
            raise UsageError(
                f"The model has no {noun} {name!r}.{did_you_mean(name, known)} "
                f"Its {noun}s: {', '.join(sorted(known)) or 'none'}."
            )


def build(graph: Graph, request: Request, old: Graph | None = None) -> Workload:
    completed = [complete(graph, request, given, {}, old) for given in request.real or [{}]]
    chosen = completed[0][1]
    generated = [name for name in completed[0][0] if not request.real or name not in request.real[0]]
    return Workload(
        request, [feed for feed, _ in completed], dict(sorted(chosen.dims.items())), chosen.chosen, generated
    )


def for_old_model(workload: Workload, new: Graph, old: Graph) -> Workload:
    request = replace(workload.request, wishes=shapes.Wishes(kept=workload.dims))
    feeds = [complete(old, request, *matching.translate(feed, new, old), None)[0] for feed in workload.feeds]
    return replace(workload, feeds=feeds)


def complete(
    graph: Graph, request: Request, given: Feed, forced: Mapping[str, shapes.Shape], old: Graph | None
) -> tuple[Feed, shapes.Shapes]:
    """A whole feed: what was given, and the rest generated to match."""
    known = {**request.wishes.shapes, **forced}
    for name, value in given.items():
        shape = getattr(value[0] if isinstance(value, list) and value else value, "shape", None)
        if shape is not None and known.setdefault(name, shape) != shape:
            raise UsageError(
                f"The input {name!r} is {shapes.show(shape)} in {request.source}, and its shape is set to "
                f"{shapes.show(known[name])}. Drop one of the two."
            )
    graph = roles.with_roles(graph)
    chosen = shapes.choose_shapes(graph, replace(request.wishes, shapes=known), old)
    missing = [item for item in graph.inputs if item.name not in given and item.name in chosen.by_input]
    sizes = {
        item.name: math.prod(chosen.by_input[item.name]) * ELEMENTS[item.element].bits // 8
        for item in missing
        if item.element in ELEMENTS
    }
    if sum(sizes.values()) * _COPIES > host.total_memory():
        largest = max(sizes, key=sizes.__getitem__)
        raise UsageError(
            f"The input {largest!r} at {shapes.show(chosen.by_input[largest])} takes {format_bytes(sizes[largest])}. "
            f"A comparison holds the inputs {_COPIES} times, which won't fit in this machine's "
            f"{format_bytes(host.total_memory())} of memory. Choose a smaller --ort-dim or --ort-shape."
        )
    generator = Generator(graph, chosen, request.seed, request.integers)
    made = {item.name: generator.value(item) for item in missing} | given
    return {item.name: made[item.name] for item in graph.inputs if item.name in made}, chosen


def alternatives(graph: Graph, failed: Workload) -> Iterator[Request]:
    """Other guesses, the likeliest first, for a model that doesn't run on ours."""
    request = failed.request
    if any(item.name in failed.generated and conventions.family(item) == "integer" for item in graph.inputs):
        yield replace(request, integers=1)
        yield replace(request, integers=0)
    # An axis that the user has set may have to equal one whose size was guessed.
    for size in dict.fromkeys(size for name, size in failed.dims.items() if name not in failed.chosen):
        yield replace(request, wishes=replace(request.wishes, defaults={"sequence": size}))
    for kind, sizes in _OTHER_SIZES.items():
        if kind in failed.chosen.values() or (kind == "sequence" and "past" in failed.chosen.values()):
            for size in sizes:
                yield replace(request, wishes=replace(request.wishes, defaults={kind: size}))


def advice(graph: Graph, failed: Workload) -> str:
    """Names the inputs that we had to guess at, and the flag that ends the guessing."""
    feed = failed.feeds[0]
    # The layers of a cache are all alike, and one stands for them.
    unlike = {(re.sub(r"\d+|key|value", "", name), shape_of(value)): name for name, value in reversed(feed.items())}
    shown = [name for name in feed if name in unlike.values()]
    fed = ", ".join(f"{name} {shapes.show(getattr(feed[name], 'shape', ('*',)))}" for name in shown[:8])
    if not failed.generated:
        return f"It was fed {fed} from {failed.request.source}. Check those values."
    if failed.request.real:
        return (
            f"It was fed {fed}: {', '.join(failed.generated[:6])} generated, and the rest from "
            f"{failed.request.source}. Check those values, or add the missing inputs to them."
        )
    guessed, unnamed = [], set(failed.chosen)
    # The inputs with most guessed dimensions come first, and each further one must add a dimension.
    for item in sorted(graph.inputs, key=lambda one: -len(shapes.free_dims(graph, [one]) & unnamed)):
        if (dims := shapes.free_dims(graph, [item]) & unnamed) and hasattr(feed.get(item.name), "shape"):
            guessed.append(f"--ort-shape {item.name}={shapes.show(feed[item.name].shape)}")
            unnamed -= dims
    if guessed:
        return (
            f"It was fed {fed}. If a guessed size is wrong, correct it in {' or '.join(guessed[:6])}; "
            "if the values are, give real ones with --ort-inputs FILE.npz."
        )
    return f"It was fed generated values: {fed}. Give it real ones with --ort-inputs FILE.npz."
