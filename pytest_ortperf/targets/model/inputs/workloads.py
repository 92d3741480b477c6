"""A workload: the feeds that a case is timed on, and what a baseline keeps of them."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from pytest_ortperf.config.matrix import Case
from pytest_ortperf.config.providers import CPU
from pytest_ortperf.domain.elements import ELEMENTS, pack
from pytest_ortperf.domain.errors import DifferentWork, RunError, UsageError, WorkerError, did_you_mean
from pytest_ortperf.domain.notes import Note
from pytest_ortperf.domain.records import FeedShapes, InputShape, WorkloadRecord
from pytest_ortperf.domain.text import counted
from pytest_ortperf.domain.units import format_bytes
from pytest_ortperf.environments import providers
from pytest_ortperf.environments.builds import Runtime
from pytest_ortperf.system import files, host
from pytest_ortperf.system.workers import Launcher, worker_environment
from pytest_ortperf.targets.model.files import ModelFiles, ModelReader
from pytest_ortperf.targets.model.graph import Graph, Input
from pytest_ortperf.targets.model.inputs import conventions, real_inputs, shapes, tracing
from pytest_ortperf.targets.model.inputs.generate import Generator
from pytest_ortperf.targets.model.inputs.real_inputs import Feed
from pytest_ortperf.targets.model.inputs.shapes import Wishes
from pytest_ortperf.worker import values
from pytest_ortperf.worker.messages import ReadSignature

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
class InputRequest:
    wishes: shapes.Wishes = field(default_factory=shapes.Wishes)
    seed: int = 0
    real: Sequence[Feed] = ()
    source: str = "generated"
    integers: int | None = None


@dataclass(frozen=True)
class Workload:
    request: InputRequest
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

    def decisions(self) -> Iterator[str]:
        """What was decided for the user, in words."""
        request = self.request
        if request.real and request.source:
            yield f"{counted(len(self.feeds), 'feed')} from {request.source}"
            if self.generated:
                yield f"generated {', '.join(self.generated[:6])}"
        given = {name for feed in request.real for name in feed}
        fed = {name for feed in self.feeds for name in feed}
        ignored = sorted(given - fed)
        if ignored:
            yield f"ignored {', '.join(ignored[:6])}: an initializer keeps the model's own value"
        sizes = [f"{name}={self.dims[name]}" for name in self.chosen]
        if sizes:
            more = f" and {len(sizes) - 8} more" if len(sizes) > 8 else ""
            yield f"chose {', '.join(sizes[:8])}{more}"
        if request.wishes.defaults:
            yield "the usual sizes don't run, so check these"
        if request.integers is not None:
            yield f"integer inputs are {request.integers}, since others don't run"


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


def build(graph: Graph, request: InputRequest, old: Graph | None = None) -> Workload:
    completed = [complete(graph, request, given, {}, old) for given in request.real or [{}]]
    chosen = completed[0][1]
    generated = [name for name in completed[0][0] if not request.real or name not in request.real[0]]
    return Workload(
        request, [feed for feed, _ in completed], dict(sorted(chosen.dims.items())), chosen.chosen, generated
    )


def for_old_model(workload: Workload, new: Graph, old: Graph) -> Workload:
    request = replace(workload.request, wishes=shapes.Wishes(kept=workload.dims))
    feeds = [complete(old, request, *translate(feed, new, old), None)[0] for feed in workload.feeds]
    return replace(workload, feeds=feeds)


def complete(
    graph: Graph, request: InputRequest, given: Feed, forced: Mapping[str, shapes.Shape], old: Graph | None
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
    graph = conventions.with_roles(graph)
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


def alternatives(graph: Graph, failed: Workload) -> Iterator[InputRequest]:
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


# Giving an old model the same work as the new one, when their inputs differ.


def _arranged(value: Any, old: Input, new: Input) -> Any:
    """The value in a layout that the old input takes; None if it takes none."""
    if old.kind != new.kind:
        return None
    if old.kind != "tensor":
        return value if old.kind == "map" or all(shapes.fits(old, item.shape) for item in value) else None
    layouts = [value]
    if old.shape and new.shape and len(old.shape) == len(new.shape) == value.ndim:
        layouts.insert(0, value.transpose(shapes.axis_order(old.shape, new.shape)))
    if value.ndim >= 3:
        layouts += [np.moveaxis(value, -1, 1), np.moveaxis(value, 1, -1)]
    layouts += [value[None], *([value.squeeze(0)] if value.shape[:1] == (1,) else [])]
    layouts += [value[..., None], *([value.squeeze(-1)] if value.shape[-1:] == (1,) else [])]
    return next((layout for layout in layouts if shapes.fits(old, layout.shape)), None)


def _partners(feed: Feed, new: Graph, old: Graph) -> list[tuple[Input, Input]]:
    """Pairs of old and new inputs: by name, then by role, type and dimensions, then by order."""

    def is_same_sort(a: Input, b: Input) -> bool:
        sorts = {(conventions.role_of(item), conventions.family(item)) for item in (a, b)}
        return len(sorts) == 1 and _arranged(feed[b.name], a, b) is not None

    waiting = [item for item in new.inputs if item.name in feed]
    left = list(old.inputs)
    pairs = []
    for alike in (
        lambda a, b: a.name == b.name,
        lambda a, b: is_same_sort(a, b) and set(a.shape or ()) == set(b.shape or ()),
        is_same_sort,
        lambda a, b: _arranged(feed[b.name], a, b) is not None,
    ):
        for item in list(left):
            if partner := next((other for other in waiting if alike(item, other)), None):
                pairs.append((item, partner))
                left.remove(item)
                waiting.remove(partner)
    unmatched = [item for item in left if not item.optional]
    extra = shapes.free_dims(new, _not_following(waiting)) - shapes.free_dims(new, [pair[1] for pair in pairs])
    extra |= shapes.free_dims(old, _not_following(unmatched)) - shapes.free_dims(old, [pair[0] for pair in pairs])
    extra |= {
        item.name for graph, items in ((new, waiting), (old, unmatched)) for item in items if _sets_work(graph, item)
    }
    if extra or (_not_following(waiting) and _not_following(unmatched)) or (not pairs and (waiting or unmatched)):
        raise DifferentWork(
            f"the models can't be given the same work: only the old one takes {_listed(unmatched)}, "
            f"and only the new one {_listed(waiting)}"
        )
    return pairs


def _sets_work(graph: Graph, item: Input) -> bool:
    return conventions.role_of(item) == "cache" or tracing.uses_of(graph, item.name).role in ("trips", "size")


def _not_following(inputs: list[Input]) -> list[Input]:
    """Masks and the like add no work of their own: they take their size from another input."""
    return [item for item in inputs if conventions.role_of(item) not in ("mask", "segments", "positions", "lengths")]


def _listed(inputs: list[Input]) -> str:
    named = [f"{item.name} ({shapes.show(item.shape or ())})" for item in inputs[:3]]
    return ", ".join(named) + (f" and {len(inputs) - 3} more" if len(inputs) > 3 else "") or "nothing"


def translate(feed: Feed, new: Graph, old: Graph) -> tuple[Feed, dict[str, shapes.Shape]]:
    """The values that carry over to the old model, and the shapes of those that must be made anew."""
    carried, remade = {}, {}
    for item, partner in _partners(feed, new, old):
        value = _arranged(feed[partner.name], item, partner)
        if value is None:
            raise DifferentWork(
                f"the models can't be given the same work: the old one takes {_listed([item])}, and the new one "
                f"is fed {shapes.show(getattr(feed[partner.name], 'shape', ('a ' + partner.kind,)))}"
            )
        if item.kind == "map" or item.element not in ELEMENTS:
            carried[item.name] = value
        elif item.kind == "sequence":
            carried[item.name] = [one.astype(ELEMENTS[item.element].dtype) for one in value]
        elif conventions.family(item) != conventions.family(partner) and conventions.role_of(item) != "mask":
            remade[item.name] = value.shape
        else:
            bound = tracing.uses_of(old, item.name).bound if conventions.family(item) == "integer" else None
            if bound and value.size and int(value.max()) >= bound:  # the vocabulary has grown
                value = np.asarray(value % bound)
            carried[item.name] = value.astype(ELEMENTS[item.element].dtype, copy=False)
    return carried, remade


# What a case's model is fed: today, and as a baseline recorded it. That keeps shapes and types, never values.


_ELEMENT_NUMBERS = {element.name: number for number, element in ELEMENTS.items()}


def graph_for(launcher: Launcher, reader: ModelReader, model: ModelFiles, runtime: Runtime, case: Case) -> Graph:
    """An .ort file shows only its inputs, and only to onnxruntime."""
    if graph := reader.graph(model.path):
        return graph
    worker = launcher.start(runtime.python, worker_environment(runtime.python, case.env))
    try:
        spec = providers.session_spec(runtime, CPU, {**case.options, "io_binding": "false"}, 1)
        listed = worker.ask(ReadSignature(spec, str(model.path)), case.rules.timeout).inputs
    except WorkerError as error:
        raise UsageError(f"{runtime.label} can't read {model.path}: {error}\nConvert the model again.") from None
    finally:
        worker.close()
    return Graph([_described_input(*item) for item in listed])


def _described_input(name: str, type_name: str, shape: list[int | str | None]) -> Input:
    words = re.findall(r"\w+", type_name.lower())
    element, optional = _ELEMENT_NUMBERS.get(words[-1], 0), words[0] == "optional"
    if "map" in words:
        return Input(name, element, (), "map", _ELEMENT_NUMBERS.get(words[words.index("map") + 1], 0), optional)
    return Input(name, element, tuple(shape), "sequence" if "seq" in words else "tensor", optional=optional)


def request_for(
    case: Case, graph: Graph, model: ModelFiles, given: Any, stored: WorkloadRecord | None, root: Path
) -> tuple[InputRequest, list[Note]]:
    """`given` is the test's own inputs; `stored` the baseline's workload, whose choices are kept."""
    rules = case.rules
    notes: list[Note] = []
    kept = {name: size for name, size in stored.dims.items() if name in stored.chosen} if stored else {}
    wishes = Wishes(case.dims, rules.shape, kept)
    check_names(graph, wishes, case.optional_names)
    real, source = [], "generated"
    if given is not None:
        real, source = real_inputs.from_argument(given, graph, root), "the test"
    elif rules.inputs:
        real, source = (
            real_inputs.from_files(rules.inputs, graph),
            ", ".join(path.name for path in rules.inputs[:3]),
        )
    elif not (case.dims or rules.shape or rules.seed) and (beside := real_inputs.test_data_beside(model.path)):
        try:
            real, source = real_inputs.from_files(beside, graph), f"{beside[0].name} beside the model"
        except UsageError as error:
            notes.append(Note(f"The test data beside the model isn't used: {error}"))
    return InputRequest(wishes, rules.seed, real, source, stored.integers if stored else None), notes


def guess_again(graph: Graph, failed: Workload, error: RunError, runs: Callable[[Workload], object]) -> Workload:
    """The first other guess that the model runs on. With none, the error says which flag ends the guessing."""
    for request in alternatives(graph, failed):
        try:
            workload = build(graph, request)
            if workload.dims != failed.dims or request.integers != failed.request.integers:
                runs(workload)
                return workload
        except (RunError, UsageError):
            continue
    raise RunError(f"{error}\n{advice(graph, failed)}")


def is_as_recorded(today: Workload, recorded: WorkloadRecord) -> bool:
    """`today` is today's workload as the recorded model would be fed it."""
    wishes = today.request.wishes
    if not (wishes.dims or wishes.shapes or today.request.real) and recorded.dims.keys() == set(recorded.chosen):
        # The user set no size then, and sets none now. Any difference is the model's own.
        return True
    return today.record(digest="").is_same_work(recorded)


def rebuilt(recorded: WorkloadRecord, graph: Graph, today: Workload) -> Workload:
    """Feeds of the recorded shapes. Where today's inputs are real, their values are cut or repeated to fit."""
    request = InputRequest(shapes.Wishes(kept=recorded.dims), recorded.seed, integers=recorded.integers)
    try:
        return replace(today, feeds=_feeds(recorded, graph, request, today))
    except UsageError as error:
        raise DifferentWork(f"the recorded inputs can't be made again ({str(error).rstrip('.')})") from None


def _feeds(recorded: WorkloadRecord, graph: Graph, request: InputRequest, today: Workload) -> list[Feed]:
    if recorded.feeds is None and len(today.feeds) > 1:
        raise UsageError("the baseline has the sizes of one feed only")
    kinds = recorded.feeds or [FeedShapes(1, {})]
    # Only the proportions matter.
    common = math.gcd(*(kind.count for kind in kinds))
    inputs = [{name: InputShape.parse(text) for name, text in kind.inputs.items()} for kind in kinds]
    elements = sum(
        kind.count // common * math.prod(shape.sizes) * (shape.items or 1)
        for kind, own in zip(kinds, inputs, strict=True)
        for shape in own.values()
    )
    if elements * 8 > host.total_memory():
        raise UsageError("they wouldn't fit in this machine's memory")
    sources = itertools.cycle(today.feeds if today.request.real else [{}])
    made = [_feed(own, graph, request, next(sources)) for own in inputs]
    return [feed for kind, feed in zip(kinds, made, strict=True) for _ in range(kind.count // common)]


def _feed(inputs: dict[str, InputShape], graph: Graph, request: InputRequest, source: Feed) -> Feed:
    declared = {item.name: item for item in graph.inputs if item.name in inputs}
    sizes = {name: inputs[name].sizes for name, item in declared.items() if item.kind != "map"}
    resized = {
        name: _resized(source[name], sizes[name])
        for name in sizes.keys() & source.keys()
        if _can_be_resized(source[name], sizes[name], declared[name], graph)
    }
    feed = complete(graph, request, resized, sizes, None)[0]
    for name, item in declared.items():
        if item.kind == "sequence" and (count := inputs[name].items) is not None:
            feed[name] = list(itertools.islice(itertools.cycle(feed[name]), count))
        elif item.kind == "map" and inputs[name].sizes:
            feed[name] = dict(itertools.islice((feed | source)[name].items(), inputs[name].sizes[0]))
    return feed


def _can_be_resized(value: Any, sizes: tuple[int, ...], item: Input, graph: Graph) -> bool:
    """Lengths, positions and indices into other inputs are valid only for today's shapes."""
    depends_on_shapes = (
        conventions.role_of(item) in ("lengths", "positions") or tracing.uses_of(graph, item.name).indexes
    )
    return isinstance(value, np.ndarray) and value.ndim == len(sizes) and value.size > 0 and not depends_on_shapes


def _resized(value: Any, sizes: tuple[int, ...]) -> Any:
    for axis, size in enumerate(sizes):
        value = np.take(value, range(size), axis, mode="wrap")
    return value
