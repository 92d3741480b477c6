"""A workload: the feeds that a case is timed on, and what a baseline keeps of them.

`request_for` gathers what has been asked for, and `build` makes today's feeds from that. If the model doesn't run on
them, `guess_again` tries others. A replay needs two more things: `for_old_model` gives today's work to a model whose
inputs differ, and `rebuilt` makes the work that a baseline recorded. A baseline keeps shapes and types, never values.
"""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
# Records name the rules that made their inputs. Stored times hold only while those give the same bytes.
_GENERATOR = 2
# An input with more values than this holds data. The pads of a picture are eight.
_MOST_SETTINGS = 8
_ELEMENT_NUMBERS = {element.name: number for number, element in ELEMENTS.items()}


@dataclass(frozen=True)
class InputRequest:
    """All that a workload is built from, besides the graph."""

    wishes: Wishes = field(default_factory=Wishes)
    seed: int = 0
    real: Sequence[Feed] = ()
    """The user's own feeds, which may lack some inputs."""
    source: str = "generated"
    """Where those came from, for messages."""
    integers: int | None = None
    """One value for all the integer inputs that nothing is known about. None draws them at random."""


@dataclass(frozen=True)
class Workload:
    """The feeds of a case, and how they came about. There is one for each of the user's feeds, or else just one.

    State:
        request: what it was built from.
        feeds: each has a value for every input that the model needs.
        dims: the size of each free dimension, in the first feed.
        chosen: the dimensions that nobody set, each with its kind. A baseline keeps their sizes for later runs.
        generated: the inputs of the first feed whose values we made.
        followers: those of them that took a size from a shape that the user has set, each with that input.
        setting_work: those of them that hold a few values, which may decide how much the model does.
    """

    request: InputRequest
    feeds: list[Feed]
    dims: dict[str, int]
    chosen: dict[str, str]
    generated: list[str]
    followers: Mapping[str, str] = field(default_factory=dict)
    setting_work: Sequence[str] = ()

    def save(self, path: Path) -> str:
        """Write the feeds for a worker, and return their digest."""
        save(path, self.feeds)
        return files.sha256_of(path)

    def record(self, digest: str) -> WorkloadRecord:
        """Feeds of the same shapes and types are counted together."""
        counts: Counter[tuple[tuple[str, str], ...]] = Counter()
        for feed in self.feeds:
            inputs = tuple((name, str(shape_of(value))) for name, value in feed.items())
            counts[inputs] += 1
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
        yield from self._shapes_that_followed()
        if self.setting_work:
            guesses = [f"{name}={_values_text(self.feeds[0][name])}" for name in self.setting_work]
            yield f"guessed {', '.join(guesses)}, which may set the amount of work"
        if request.wishes.defaults:
            yield "the usual sizes don't run, so check these"
        if request.integers is not None:
            yield f"integer inputs are {request.integers}, since others don't run"

    def _shapes_that_followed(self) -> Iterator[str]:
        """Inputs of one shape are told together, since a decoder has dozens."""
        names_by_change: dict[tuple[str, str], list[str]] = {}
        for name, leader in self.followers.items():
            shape = shapes.show(shape_of(self.feeds[0][name]).sizes)
            names_by_change.setdefault((leader, shape), []).append(name)
        for (leader, shape), names in names_by_change.items():
            named = ", ".join(names) if len(names) <= 3 else f"{names[0]} and {len(names) - 1} more"
            yield f"the shape of {leader} also set a size of {named}, giving {shape}"


def _values_text(array: Any) -> str:
    text = ", ".join(f"{float(value):g}" for value in array.flat)
    return text if array.size == 1 else f"[{text}]"


def save(path: Path, feeds: Sequence[Feed]) -> None:
    values.save(str(path), [{name: pack(value) for name, value in feed.items()} for feed in feeds])


def shape_of(value: Any) -> InputShape:
    if isinstance(value, dict):
        return InputShape("map", (len(value),))
    if isinstance(value, list):
        largest = max(map(shape_of, value), key=lambda shape: math.prod(shape.sizes), default=InputShape("none", ()))
        return largest._replace(items=len(value))
    return InputShape(value.dtype.name, value.shape)


# Today's workload.


def graph_for(launcher: Launcher, reader: ModelReader, model: ModelFiles, runtime: Runtime, case: Case) -> Graph:
    """An .ort file shows only its inputs, and only to onnxruntime."""
    graph = reader.graph(model.path)
    if graph:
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
    """`type_name` is onnxruntime's, such as `seq(tensor(float))`."""
    words = re.findall(r"\w+", type_name.lower())
    element = _ELEMENT_NUMBERS.get(words[-1], 0)
    optional = words[0] == "optional"
    if "map" in words:
        key_element = _ELEMENT_NUMBERS.get(words[words.index("map") + 1], 0)
        return Input(name, element, (), "map", key_element, optional)
    return Input(name, element, tuple(shape), "sequence" if "seq" in words else "tensor", optional=optional)


def request_for(
    case: Case, graph: Graph, model: ModelFiles, given: Any, stored: WorkloadRecord | None, root: Path
) -> tuple[InputRequest, list[Note]]:
    """`given` is the test's own inputs; `stored` the baseline's workload, whose choices are kept."""
    rules = case.rules
    _check_names(case.dims, shapes.free_dims(graph), case.optional_names, "free dimension")
    _check_names(rules.shape, {item.name for item in graph.inputs}, case.optional_names, "input")

    real = []
    source = "generated"
    notes = []
    if given is not None:
        real = real_inputs.from_argument(given, graph, root)
        source = "the test"
    elif rules.inputs:
        real = real_inputs.from_files(rules.inputs, graph)
        source = ", ".join(path.name for path in rules.inputs[:3])
    elif not (case.dims or rules.shape or rules.seed):
        test_data = real_inputs.test_data_beside(model.path)
        if test_data:
            try:
                real = real_inputs.from_files(test_data, graph)
                source = f"{test_data[0].name} beside the model"
            except UsageError as error:
                notes.append(Note(f"The test data beside the model isn't used: {error}"))

    kept = {name: size for name, size in stored.dims.items() if name in stored.chosen} if stored else {}
    integers = stored.integers if stored else None
    return InputRequest(Wishes(case.dims, rules.shape, kept), rules.seed, real, source, integers), notes


def _check_names(asked: Iterable[str], known: set[str], optional: frozenset[str], noun: str) -> None:
    unknown = set(asked) - known - optional
    if unknown:
        name = min(unknown)
        raise UsageError(
            f"The model has no {noun} {name!r}.{did_you_mean(name, known)} "
            f"Its {noun}s: {', '.join(sorted(known)) or 'none'}."
        )


def build(graph: Graph, request: InputRequest, old: Graph | None = None) -> Workload:
    """With `old`, sizes are preferred that the old model can take too."""
    given_feeds = request.real or [{}]
    completed = [complete(graph, request, given, {}, old) for given in given_feeds]
    first_feed, first_shapes = completed[0]
    generated = [name for name in first_feed if name not in given_feeds[0]]
    followers = first_shapes.followers
    return Workload(
        request,
        feeds=[feed for feed, _ in completed],
        dims=dict(sorted(first_shapes.dims.items())),
        chosen=first_shapes.chosen,
        generated=generated,
        followers={name: leader for name, leader in followers.items() if leader in request.wishes.shapes},
        setting_work=[name for name in generated if _may_set_work(graph, name, first_feed[name])],
    )


def _may_set_work(graph: Graph, name: str, value: Any) -> bool:
    """Flags and states have notes of their own, and a decoder's masks and positions follow from its shapes."""
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "iuf" or not 0 < value.size <= _MOST_SETTINGS:
        return False
    item = next(item for item in conventions.with_roles(graph).inputs if item.name == name)
    if conventions.role_of(item) in ("flag", "state", "cache", "mask", "segments", "positions"):
        return False
    is_opaque = not graph.nodes  # as an .ort file is
    return is_opaque or tracing.sets_work(graph, name)


def complete(
    graph: Graph, request: InputRequest, given: Feed, forced: Mapping[str, shapes.Shape], old: Graph | None
) -> tuple[Feed, shapes.Shapes]:
    """A whole feed: what was given, and the rest generated to match. `forced` has shapes for some of the rest."""
    known = {**request.wishes.shapes, **forced}
    for name, value in given.items():
        tensor = value[0] if isinstance(value, list) and value else value
        shape = getattr(tensor, "shape", None)
        if shape is None:
            continue
        if name in known and known[name] != shape:
            raise UsageError(
                f"The input {name!r} is {shapes.show(shape)} in {request.source}, and its shape is set to "
                f"{shapes.show(known[name])}. Drop one of the two."
            )
        known.setdefault(name, shape)

    graph = conventions.with_roles(graph)
    chosen = shapes.choose_shapes(graph, replace(request.wishes, shapes=known), old)
    missing = [item for item in graph.inputs if item.name not in given and item.name in chosen.by_input]
    _refuse_what_wont_fit(missing, chosen)

    generator = Generator(graph, chosen, request.seed, request.integers)
    made = {item.name: generator.value(item) for item in missing} | given
    return {item.name: made[item.name] for item in graph.inputs if item.name in made}, chosen


def _refuse_what_wont_fit(inputs: list[Input], chosen: shapes.Shapes) -> None:
    sizes = {
        item.name: math.prod(chosen.by_input[item.name]) * ELEMENTS[item.element].bits // 8
        for item in inputs
        if item.element in ELEMENTS
    }
    if sum(sizes.values()) * _COPIES > host.total_memory():
        largest = max(sizes, key=lambda name: sizes[name])
        raise UsageError(
            f"The input {largest!r} at {shapes.show(chosen.by_input[largest])} takes {format_bytes(sizes[largest])}. "
            f"A comparison holds the inputs {_COPIES} times, which won't fit in this machine's "
            f"{format_bytes(host.total_memory())} of memory. Choose a smaller --ort-dim or --ort-shape."
        )


# When the model doesn't run on what we guessed.


# By the kind of axis, what to try when the default doesn't run.
_OTHER_SIZES = {
    "head size": (128, 256, 96, 80, 48, 32, 16),
    "heads": (16, 32, 8, 6, 4, 2, 1),
    "audio": (512, 1536, 48_000, 160_000, 128),
    "sequence": (64, 32, 16, 8, 256, 512, 1),
    "image": (256, 299, 320, 336, 384, 416, 448, 512, 518, 640, 128, 112, 96, 64, 48, 32, 28),
    "channels": (1,),
    "batch": (2,),
}


def guess_again(graph: Graph, failed: Workload, error: RunError, runs: Callable[[Workload], object]) -> Workload:
    """The first other guess that the model runs on. With none, the error says which flag ends the guessing."""
    for request in _alternatives(graph, failed):
        try:
            workload = build(graph, request)
            if workload.dims != failed.dims or request.integers != failed.request.integers:
                runs(workload)
                return workload
        except (RunError, UsageError):
            continue
    raise RunError(f"{error}\n{advice(graph, failed)}")


def _alternatives(graph: Graph, failed: Workload) -> Iterator[InputRequest]:
    """Other guesses, the likeliest first."""
    request = failed.request

    def with_default(kind: str, size: int) -> InputRequest:
        return replace(request, wishes=replace(request.wishes, defaults={kind: size}))

    if any(item.name in failed.generated and conventions.family(item) == "integer" for item in graph.inputs):
        yield replace(request, integers=1)
        yield replace(request, integers=0)

    inputs = conventions.with_roles(graph).inputs
    if any(item.name in failed.generated and conventions.role_of(item) == "state" for item in inputs):
        yield with_default("state", 1)

    # An axis that the user has set may have to equal one whose size was guessed.
    users_sizes = [size for name, size in failed.dims.items() if name not in failed.chosen]
    for size in dict.fromkeys(users_sizes):
        yield with_default("sequence", size)

    guessed_kinds = set(failed.chosen.values())
    if "past" in guessed_kinds:
        guessed_kinds.add("sequence")  # whose default gives a cache its length
    for kind, sizes in _OTHER_SIZES.items():
        if kind in guessed_kinds:
            for size in sizes:
                yield with_default(kind, size)


def advice(graph: Graph, failed: Workload) -> str:
    """Names the inputs that we had to guess at, and the flag that ends the guessing."""
    fed = _summary(failed.feeds[0])
    if not failed.generated:
        return f"It was fed {fed} from {failed.request.source}. Check those values."
    if failed.request.real:
        return (
            f"It was fed {fed}: {', '.join(failed.generated[:6])} generated, and the rest from "
            f"{failed.request.source}. Check those values, or add the missing inputs to them."
        )
    flags = _flags_for_guessed_shapes(graph, failed)
    if flags:
        return (
            f"It was fed {fed}. If a guessed size is wrong, put the right one for each ? in {' or '.join(flags[:6])}; "
            "if the values are, give real ones with --ort-inputs FILE.npz."
        )
    return f"It was fed generated values: {fed}. Give it real ones with --ort-inputs FILE.npz."


def _summary(feed: Feed) -> str:
    """The first few inputs, with their shapes. The layers of a cache are all alike, and the first stands for them."""
    first_of_its_like: dict[tuple[str, InputShape], str] = {}
    for name, value in feed.items():
        stem = re.sub(r"\d+|key|value", "", name)
        first_of_its_like.setdefault((stem, shape_of(value)), name)
    shown = list(first_of_its_like.values())[:8]
    return ", ".join(f"{name} {shapes.show(getattr(feed[name], 'shape', ('*',)))}" for name in shown)


def _flags_for_guessed_shapes(graph: Graph, failed: Workload) -> list[str]:
    """The inputs with most guessed dimensions come first, and each further one must add a dimension."""
    feed = failed.feeds[0]
    not_yet_shown = set(failed.chosen)
    flags = []
    for item in sorted(graph.inputs, key=lambda item: -len(shapes.free_dims(graph, [item]) & not_yet_shown)):
        dims = shapes.free_dims(graph, [item]) & not_yet_shown
        if dims and hasattr(feed.get(item.name), "shape"):
            sizes = feed[item.name].shape
            declared = shapes.named_shape(graph, item, len(sizes))
            # The sizes that failed are left open, so that nobody takes them for advice.
            shape = tuple(size if isinstance(dim, int) else None for dim, size in zip(declared, sizes, strict=True))
            flags.append(f"--ort-shape {item.name}={shapes.show(shape)}")
            not_yet_shown -= dims
    return flags


# Giving an old model the same work as the new one, when their inputs differ.


def for_old_model(workload: Workload, new: Graph, old: Graph) -> Workload:
    """The same work, as the old model takes it. Raises DifferentWork."""
    request = replace(workload.request, wishes=Wishes(kept=workload.dims))
    feeds = []
    for feed in workload.feeds:
        carried, remade = translate(feed, new, old)
        old_feed, _ = complete(old, request, carried, remade, None)
        feeds.append(old_feed)
    return replace(workload, feeds=feeds)


def translate(feed: Feed, new: Graph, old: Graph) -> tuple[Feed, dict[str, shapes.Shape]]:
    """The values that carry over to the old model, and the shapes of those that must be made anew."""
    carried = {}
    remade = {}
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
            carried[item.name] = [tensor.astype(ELEMENTS[item.element].dtype) for tensor in value]
        elif conventions.family(item) != conventions.family(partner) and conventions.role_of(item) != "mask":
            remade[item.name] = value.shape
        else:
            bound = tracing.uses_of(old, item.name).bound if conventions.family(item) == "integer" else None
            if bound and value.size and int(value.max()) >= bound:  # the vocabulary has grown
                value = np.asarray(value % bound)
            carried[item.name] = value.astype(ELEMENTS[item.element].dtype, copy=False)
    return carried, remade


def _partners(feed: Feed, new: Graph, old: Graph) -> list[tuple[Input, Input]]:
    """Pairs of old and new inputs: by name, then by role, type and dimensions, then by order. Raises DifferentWork."""

    def same_name(old_input: Input, new_input: Input) -> bool:
        return old_input.name == new_input.name

    def same_dimensions(old_input: Input, new_input: Input) -> bool:
        return same_sort(old_input, new_input) and set(old_input.shape or ()) == set(new_input.shape or ())

    def same_sort(old_input: Input, new_input: Input) -> bool:
        same_role = conventions.role_of(old_input) == conventions.role_of(new_input)
        same_family = conventions.family(old_input) == conventions.family(new_input)
        return same_role and same_family and takes_the_value(old_input, new_input)

    def takes_the_value(old_input: Input, new_input: Input) -> bool:
        return _arranged(feed[new_input.name], old_input, new_input) is not None

    only_new = [item for item in new.inputs if item.name in feed]
    only_old = list(old.inputs)
    pairs = []
    for are_alike in (same_name, same_dimensions, same_sort, takes_the_value):
        for old_input in list(only_old):
            partner = next((new_input for new_input in only_new if are_alike(old_input, new_input)), None)
            if partner:
                pairs.append((old_input, partner))
                only_old.remove(old_input)
                only_new.remove(partner)

    only_old = [item for item in only_old if not item.optional]
    new_has_more_work = _adds_work(new, only_new, paired=[new_input for _, new_input in pairs])
    old_has_more_work = _adds_work(old, only_old, paired=[old_input for old_input, _ in pairs])
    both_have_their_own = _not_following(only_new) and _not_following(only_old)
    have_nothing_in_common = not pairs and (only_new or only_old)
    if new_has_more_work or old_has_more_work or both_have_their_own or have_nothing_in_common:
        raise DifferentWork(
            f"the models can't be given the same work: only the old one takes {_listed(only_old)}, "
            f"and only the new one {_listed(only_new)}"
        )
    return pairs


def _adds_work(graph: Graph, unpaired: list[Input], paired: list[Input]) -> bool:
    """Whether the inputs that only this model takes have a size of their own, or say how much it does."""
    own_dims = shapes.free_dims(graph, _not_following(unpaired)) - shapes.free_dims(graph, paired)
    return bool(own_dims) or any(_sets_work(graph, item) for item in unpaired)


def _sets_work(graph: Graph, item: Input) -> bool:
    return conventions.role_of(item) == "cache" or tracing.uses_of(graph, item.name).role in ("trips", "size")


def _not_following(inputs: list[Input]) -> list[Input]:
    """Masks and the like add no work of their own: they take their size from another input."""
    return [item for item in inputs if conventions.role_of(item) not in ("mask", "segments", "positions", "lengths")]


def _listed(inputs: list[Input]) -> str:
    if not inputs:
        return "nothing"
    named = ", ".join(f"{item.name} ({shapes.show(item.shape or ())})" for item in inputs[:3])
    return f"{named} and {len(inputs) - 3} more" if len(inputs) > 3 else named


def _arranged(value: Any, old: Input, new: Input) -> Any:
    """The value in a layout that the old input takes; None if it takes none."""
    if old.kind != new.kind:
        return None
    if old.kind == "map":
        return value
    if old.kind != "tensor":
        return value if all(shapes.fits(old, tensor.shape) for tensor in value) else None
    for layout in _layouts(value, old, new):
        if shapes.fits(old, layout.shape):
            return layout
    return None


def _layouts(value: Any, old: Input, new: Input) -> Iterator[Any]:
    """The same tensor in each way that an exporter may lay it out, the likeliest first."""
    if old.shape and new.shape and len(old.shape) == len(new.shape) == value.ndim:
        yield value.transpose(shapes.axis_order(old.shape, new.shape))
    yield value

    # Channels first, or last.
    if value.ndim >= 3:
        yield np.moveaxis(value, -1, 1)
        yield np.moveaxis(value, 1, -1)

    # With or without an axis of 1, at either end.
    yield value[None]
    if value.shape[:1] == (1,):
        yield value.squeeze(0)
    yield value[..., None]
    if value.shape[-1:] == (1,):
        yield value.squeeze(-1)


# The workload that a baseline recorded.


def is_as_recorded(today: Workload, recorded: WorkloadRecord) -> bool:
    """`today` is today's workload as the recorded model would be fed it."""
    request = today.request
    sets_a_size_today = request.wishes.dims or request.wishes.shapes or request.real
    set_a_size_then = recorded.dims.keys() != set(recorded.chosen)
    if not sets_a_size_today and not set_a_size_then:
        return True  # any difference is the model's own
    return today.record(digest="").is_same_work(recorded)


def rebuilt(recorded: WorkloadRecord, graph: Graph, today: Workload) -> Workload:
    """Feeds of the recorded shapes. Where today's inputs are real, their values are cut or repeated to fit."""
    request = InputRequest(Wishes(kept=recorded.dims), recorded.seed, integers=recorded.integers)
    try:
        return replace(today, feeds=_recorded_feeds(recorded, graph, request, today))
    except UsageError as error:
        raise DifferentWork(f"the recorded inputs can't be made again ({str(error).rstrip('.')})") from None


def _recorded_feeds(recorded: WorkloadRecord, graph: Graph, request: InputRequest, today: Workload) -> list[Feed]:
    if recorded.feeds is None and len(today.feeds) > 1:
        raise UsageError("the baseline has the sizes of one feed only")
    kinds = recorded.feeds or [FeedShapes(1, {})]
    shapes_by_kind = [{name: InputShape.parse(text) for name, text in kind.inputs.items()} for kind in kinds]
    # Only the proportions matter.
    divisor = math.gcd(*(kind.count for kind in kinds))
    counts = [kind.count // divisor for kind in kinds]

    elements = 0
    for inputs, count in zip(shapes_by_kind, counts, strict=True):
        elements += count * sum(math.prod(shape.sizes) * (shape.items or 1) for shape in inputs.values())
    if elements * 8 > host.total_memory():
        raise UsageError("they wouldn't fit in this machine's memory")

    sources = itertools.cycle(today.feeds if today.request.real else [{}])
    feeds = []
    for inputs, count in zip(shapes_by_kind, counts, strict=True):
        feed = _recorded_feed(inputs, graph, request, next(sources))
        feeds += [feed] * count
    return feeds


def _recorded_feed(inputs: dict[str, InputShape], graph: Graph, request: InputRequest, source: Feed) -> Feed:
    """One feed of these shapes. It takes its values from `source` where it can."""
    declared = {item.name: item for item in graph.inputs if item.name in inputs}
    sizes = {name: inputs[name].sizes for name, item in declared.items() if item.kind != "map"}
    resized = {
        name: _resized(source[name], sizes[name])
        for name in sizes.keys() & source.keys()
        if _can_be_resized(source[name], sizes[name], declared[name], graph)
    }
    feed, _ = complete(graph, request, resized, sizes, None)

    # Sequences and maps get as many entries as they had.
    for name, item in declared.items():
        shape = inputs[name]
        if item.kind == "sequence" and shape.items is not None:
            feed[name] = list(itertools.islice(itertools.cycle(feed[name]), shape.items))
        elif item.kind == "map" and shape.sizes:
            entries = source[name] if name in source else feed[name]
            feed[name] = dict(itertools.islice(entries.items(), shape.sizes[0]))
    return feed


def _can_be_resized(value: Any, sizes: tuple[int, ...], item: Input, graph: Graph) -> bool:
    # Lengths, positions and indices into other inputs are valid only for today's shapes.
    if conventions.role_of(item) in ("lengths", "positions") or tracing.uses_of(graph, item.name).indexes:
        return False
    return isinstance(value, np.ndarray) and value.ndim == len(sizes) and value.size > 0


def _resized(value: Any, sizes: tuple[int, ...]) -> Any:
    for axis, size in enumerate(sizes):
        value = np.take(value, range(size), axis, mode="wrap")
    return value
