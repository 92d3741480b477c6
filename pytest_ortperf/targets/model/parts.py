"""What a model is timed on besides its usual feeds: a decoder's prompt and steps, and other values of its flags.

Each of these is a `Part`: a file of feeds that a side switches to, and that is compared by itself. `ModelFeeds` makes
them, with `Text` for a decoder. The last section finds the branches of If nodes that changed and that no feed reached.
"""

import itertools
import math
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pytest_ortperf.config import options as option_names
from pytest_ortperf.domain.errors import DifferentWork, OrtperfError, UsageError
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.notes import Note
from pytest_ortperf.domain.text import counted, listed
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.measure.sides import Side
from pytest_ortperf.measure.subjects import Part, lease
from pytest_ortperf.system import host
from pytest_ortperf.targets.model.files import ModelFiles
from pytest_ortperf.targets.model.graph import (
    Branch,
    Graph,
    Input,
    Malformed,
    Reader,
    copy_with_additions,
    encoded_field,
)
from pytest_ortperf.targets.model.inputs import conventions, shapes, workloads
from pytest_ortperf.targets.model.inputs.generate import Generator
from pytest_ortperf.targets.model.inputs.real_inputs import Feed
from pytest_ortperf.targets.model.inputs.workloads import InputRequest, Workload
from pytest_ortperf.targets.model.subject import ModelSubject
from pytest_ortperf.worker.messages import EndProfile, Feedback, Switch

# Stored times hold only for these, so they may not change. They keep a model of 135M weights under a minute.
_PROMPT_TOKENS = 64
_NEW_TOKENS = 16
# Up to this many flags, every combination is tried, since one If may lie inside another.
_FLAGS_COMBINED = 3
_MOST_FLAGS = 8


class TextSize(NamedTuple):
    prompt_tokens: int
    new_tokens: int


def text_size(options: Mapping[str, str], graphs: Sequence[Graph]) -> TextSize:
    """The defaults shrink to what all these models have positions for. A size that was set must fit the first."""
    limits = [shapes.longest_text(graph) for graph in graphs]
    room = min((limit for limit in limits if limit), default=2**62)
    prompt, new = (int(options.get(name, 0)) for name in option_names.TEXT_SIZES)
    if not new:
        room_for_new = room - prompt if prompt else room // 2
        new = max(1, min(_NEW_TOKENS, room_for_new))
    if not prompt:
        prompt = max(1, min(_PROMPT_TOKENS, room - new))

    if limits[0] and prompt + new > limits[0]:
        raise UsageError(
            f"The model has positions for {limits[0]:,} tokens, and prompt_tokens and new_tokens come to "
            f"{prompt + new:,}. Lower them."
        )
    return TextSize(prompt, new)


@dataclass(frozen=True)
class ModelFeeds:
    """How one model is used on one workload."""

    graph: Graph
    workload: Workload
    path: Path
    """Of the usual feeds. The parts' files are written beside it."""
    has_fixed_buffers: bool = False
    """A captured graph reads the addresses that it was captured with, so nothing can be fed back."""

    @property
    def states(self) -> dict[str, str]:
        """The inputs that are fed back from each call to the next, each with its output.

        A state that the user has given keeps its value. A decoder's usual feed is one step, which is repeated.
        """
        if self.has_fixed_buffers or decoder_in(self.graph):
            return {}
        given = {name for feed in self.workload.request.real for name in feed}
        return {name: output for name, output in conventions.fed_back(self.graph).items() if name not in given}

    @property
    def feedback(self) -> Feedback | None:
        return Feedback(carried=self.states, from_the_prompt={}, start="stream") if self.states else None

    def text_parts(self, size: TextSize) -> Iterator[Part]:
        decoder = decoder_in(self.graph)
        if decoder is None:
            return
        text = Text(decoder, self.workload.request, self.workload.feeds[0], *size)
        prompt = text.prompt() if decoder.takes_a_prompt else {}
        if prompt:
            yield Part("the prompt", Metric.FIRST_TOKEN, self._switch_to("prompt", [prompt]))
        feedback = Feedback(carried=decoder.caches, from_the_prompt=decoder.encoder_caches, start="prompt")
        steps = self._switch_to("steps", [prompt, *text.steps()], feedback)
        yield Part("the steps after the prompt", Metric.TOKENS, steps, size.new_tokens)

    def flag_parts(self, feeds: Mapping[str, Feed]) -> Iterator[Part]:
        for index, (label, feed) in enumerate(feeds.items()):
            yield Part(label, Metric.FEED, self._switch_to(f"flags-{index}", [feed], self.feedback))

    def _switch_to(self, name: str, feeds: list[Feed], feedback: Feedback | None = None) -> Switch:
        path = self.path.with_name(f"{self.path.name}-{name}")
        workloads.save(path, feeds)
        return Switch(str(path), feedback)

    def with_other_flags(self) -> dict[str, Feed]:
        """The first feed with each other setting of the flags that the user left to us, by a label."""
        usual = self.workload.feeds[0]
        # A decoder's parts take both values of its cache flag, and nobody ships the branch for training.
        flags = [item.name for item in conventions.branch_flags(self.graph) if conventions.role_of(item) != "flag"]
        flags = [name for name in flags if name in self.workload.generated and usual[name].size == 1]
        flags = flags[:_MOST_FLAGS]

        counts = range(1, len(flags) + 1) if len(flags) <= _FLAGS_COMBINED else (1, len(flags))
        feeds = {}
        for count in counts:
            for names in itertools.combinations(flags, count):
                flipped = {name: np.asarray(usual[name] == 0, usual[name].dtype) for name in names}
                label = ", ".join(_flag_text(name, value) for name, value in flipped.items())
                feeds[label] = usual | flipped
        return feeds

    def as_taken_by(self, old: "ModelFeeds", feeds: Mapping[str, Feed]) -> dict[str, Feed]:
        """The feeds of `with_other_flags` for the old model, without those that differ only in a flag that it lacks."""
        try:
            usual, _ = workloads.translate(self.workload.feeds[0], self.graph, old.graph)
        except DifferentWork:
            return {}

        old_feeds = {}
        for label, feed in feeds.items():
            translated, _ = workloads.translate(feed, self.graph, old.graph)
            single_values = {name: value for name, value in translated.items() if getattr(value, "size", 0) == 1}
            flipped = {name: value for name, value in single_values.items() if value != usual[name]}
            if flipped:
                old_feeds[label] = old.workload.feeds[0] | flipped
        return old_feeds

    def labels(self) -> tuple[str, ...]:
        """For each usual feed, what sets it apart from the others: its shapes, and the flags that pick a branch."""
        feeds = self.workload.feeds
        if len(feeds) == 1:
            return ()
        flags = {item.name for item in conventions.branch_flags(self.graph)}

        def described(feed: Feed, name: str) -> str:
            if name not in feed:
                return f"no {name}"
            if name in flags and feed[name].size == 1:
                return _flag_text(name, feed[name])
            shape = workloads.shape_of(feed[name])
            return f"{name} {shapes.show(shape.sizes)}" + (f" times {shape.items}" if shape.items else "")

        # Inputs that vary in step, as a mask does with its tokens, have one pattern, and are told by the first of them.
        texts_by_pattern: dict[tuple[int, ...], list[str]] = {}
        for item in self.graph.inputs:
            texts = [described(feed, item.name) for feed in feeds]
            numbers = {text: number for number, text in enumerate(dict.fromkeys(texts))}
            if len(numbers) > 1:
                pattern = tuple(numbers[text] for text in texts)
                texts_by_pattern.setdefault(pattern, texts)
        return tuple(", ".join(of_a_feed) for of_a_feed in zip(*texts_by_pattern.values(), strict=True))

    def note(self, parts: Sequence[Part], size: TextSize | None) -> Note | None:
        """What was decided for the user. None if nothing was."""
        decided = list(self.workload.decisions())
        metrics = {part.metric for part in parts}
        if size and size.new_tokens and Metric.TOKENS in metrics:
            start = "a prompt" if Metric.FIRST_TOKEN in metrics else "a generated cache"
            prompt = counted(size.prompt_tokens, "token")
            decided.append(f"also {start} of {prompt}, then {counted(size.new_tokens, 'new token')}")
        flags = [part.label for part in parts if part.metric is Metric.FEED]
        if flags:
            bracketed = [f"({label})" if "," in label else label for label in flags]
            decided.append(f"a replay also runs {listed(bracketed)}")
        if self.states:
            decided.append(f"{listed(list(self.states))} fed back from each call to the next")
        return Note("inputs: " + "; ".join(decided)) if decided else None


def _flag_text(name: str, value: np.ndarray) -> str:
    return f"{name}={str(value.item()).lower()}"


# The feeds of a decoder that writes a text: a prompt, and then one token at a time.


# These roles depend on how far the text has come.
_MOVING = ("mask", "positions", "segments", "lengths", "flag", "last position", "total length")


@dataclass(frozen=True)
class Decoder:
    graph: Graph
    """With its inputs' roles."""
    tokens: Input
    caches: dict[str, str]
    """The inputs that every step feeds back, each with its output."""
    encoder_caches: dict[str, str]
    """Those that the prompt fills once."""

    @property
    def takes_a_prompt(self) -> bool:
        """False for an export that takes exactly one token."""
        return not isinstance(shapes.named_shape(self.graph, self.tokens)[1], int)


def decoder_in(graph: Graph) -> Decoder | None:
    """None unless the model takes tokens, and has a cache that grows with them."""
    fed_back = conventions.fed_back(graph)
    graph = conventions.with_roles(graph)
    caches = [item for item in graph.inputs if item.name in fed_back and conventions.role_of(item) == "cache"]
    encoder_caches = {item.name: fed_back[item.name] for item in caches if conventions.is_of_the_encoder(item)}
    candidates = [item for item in graph.inputs if _could_be_tokens(item)]
    if not candidates or len(caches) == len(encoder_caches):
        return None

    # Ids come before embeddings, and then an input that is named as the decoder's.
    tokens = min(candidates, key=lambda item: (conventions.family(item) != "integer", "decoder" not in item.name))
    decoder_caches = {name: output for name, output in fed_back.items() if name not in encoder_caches}
    return Decoder(graph, tokens, decoder_caches, encoder_caches)


def _could_be_tokens(item: Input) -> bool:
    if conventions.role_of(item) or conventions.is_of_the_encoder(item) or item.kind != "tensor" or item.optional:
        return False
    rank = len(item.shape or ())
    return (conventions.family(item), rank) in (("integer", 2), ("float", 3))


class Text:
    """One text's feeds. What doesn't change as it grows, such as the batch or an encoder's output, is as in `usual`.

    A feed is told by two numbers: `past`, the tokens that the cache holds, and `count`, those that the call adds.
    `_inputs` has the inputs that are arrays, and `_declared` their shapes as the model names them.
    """

    def __init__(
        self, decoder: Decoder, request: InputRequest, usual: Feed, prompt_tokens: int, new_tokens: int
    ) -> None:
        self._decoder = decoder
        self._request = request
        self._usual = usual
        self._prompt_tokens = prompt_tokens
        self._new_tokens = new_tokens
        self._inputs = {
            item.name: item for item in decoder.graph.inputs if isinstance(usual.get(item.name), np.ndarray)
        }
        self._declared = {
            name: shapes.named_shape(decoder.graph, item, usual[name].ndim) for name, item in self._inputs.items()
        }
        self._refuse_what_wont_fit()

    def prompt(self) -> Feed:
        return self._usual | self._changing_inputs(past=0, count=self._prompt_tokens, with_caches=True)

    def steps(self) -> list[Feed]:
        """The first is whole, with a generated cache in case no prompt fills one. The others hold what changes."""
        feeds = [self._usual | self._changing_inputs(past=self._prompt_tokens, count=1, with_caches=True)]
        for step in range(1, self._new_tokens):
            feeds.append(self._changing_inputs(past=self._prompt_tokens + step, count=1, with_caches=False))
        return feeds

    def _refuse_what_wont_fit(self) -> None:
        total = self._prompt_tokens + self._new_tokens
        total_bytes = 0
        for name, item in self._inputs.items():
            in_the_last_step = math.prod(self._shape(name, past=total, count=1))
            in_the_prompt = math.prod(self._shape(name, past=0, count=total))
            copies = self._new_tokens if conventions.role_of(item) == "mask" else 1
            total_bytes += max(in_the_last_step, in_the_prompt) * self._usual[name].itemsize * copies
        # We and two workers each hold them, and a step makes a second cache.
        if total_bytes * 6 > host.total_memory():
            raise UsageError(f"The inputs for {total:,} tokens won't fit in memory. Lower prompt_tokens or new_tokens.")

    def _changing_inputs(self, past: int, count: int, with_caches: bool) -> Feed:
        by_input = {name: self._shape(name, past, count) for name in self._inputs}
        sizes = shapes.Shapes(by_input, past=past, sequence=count)
        generator = Generator(self._decoder.graph, sizes, self._request.seed + past, self._request.integers)

        feed: Feed = {}
        for name, item in self._inputs.items():
            role = conventions.role_of(item)
            if conventions.is_of_the_encoder(item) or (role == "cache" and not with_caches):
                continue
            is_reshaped = by_input[name] != self._usual[name].shape
            if role == "positions" and by_input[name] == ():
                feed[name] = np.full_like(self._usual[name], past)
            elif item == self._decoder.tokens or role in _MOVING or is_reshaped:
                feed[name] = generator.value(item)
        return feed

    def _shape(self, name: str, past: int, count: int) -> shapes.Shape:
        item = self._inputs[name]
        declared = self._declared[name]
        role = conventions.role_of(item)
        last_axis = len(declared) - 1
        token_dim = self._declared[self._decoder.tokens.name][1]

        def size(axis: int, usual: int) -> int:
            if isinstance(declared[axis], int) or conventions.is_of_the_encoder(item):
                return usual
            if role == "cache":
                return past if conventions.kind_of(item, declared, axis) == "past" else usual
            if role == "mask" and axis == last_axis:
                return past + count
            if declared[axis] == token_dim:
                return count
            is_by_token = (role in ("positions", "segments") and axis == last_axis) or (role == "mask" and axis == 2)
            is_batch = axis == 0 and conventions.kind_of(item, declared, axis) == "batch"
            return count if is_by_token and not is_batch else usual

        return tuple(size(axis, usual) for axis, usual in enumerate(self._usual[name].shape))


# Finding the branches of If nodes that changed, and that no feed reached.


_MARK = "ortperf_branch_"
_INTEGERS = 7  # ONNX's number for an attribute that is a list of them


def changed_branches(old: Graph, new: Graph) -> Iterator[Branch]:
    """The new graph's branches that have no like in the old one."""
    unclaimed = Counter(_structure(old, branch) for branch in old.branches)
    for branch in new.branches:
        structure = _structure(new, branch)
        if unclaimed[structure]:
            unclaimed[structure] -= 1
        else:
            yield branch


def _structure(graph: Graph, branch: Branch) -> str:
    """Names and the values of weights don't count, since they cost no time."""
    nodes = []
    for node in graph.nodes[branch.nodes]:
        attributes = {}
        for key, values in node.attributes.items():
            attributes[key] = [value for value in values if not isinstance(value, Input | float)]
        weights = [graph.constants.get(name) for name in node.inputs]
        nodes.append((node.op, attributes, weights))
    return repr((branch.is_then, nodes))


def branches_not_reached(
    machine: Machine, subject: ModelSubject, model: ModelFiles, branches: Sequence[Branch], parts: Sequence[Part]
) -> Iterator[Note]:
    """A profile doesn't say which branch a node is in. So a copy of the model is run, with a named node in each."""
    folder = subject.feeds.parent / "marked"
    try:
        marked = replace(
            subject.on_cpu(),
            model=_marked_copy(model, branches, folder),
            options={**subject.on_cpu().options, "opt_level": "disable", "idle": "0ms"},
            profile_prefix=folder / "profile",
        )
        reached = _marks_reached(machine, marked, parts)
    except (OrtperfError, OSError, Malformed) as error:
        how_many = "1 branch" if len(branches) == 1 else f"{len(branches)} branches"
        yield Note(f"{how_many} of If nodes changed. It couldn't be seen whether an input reached them: {error}")
        return

    missed = [branch for index, branch in enumerate(branches) if index not in reached]
    for branch in missed:
        is_inside_another = any(outer.span.start < branch.span.start <= outer.span.end for outer in missed)
        if not is_inside_another:
            node = f"the If node {branch.node_name!r}" if branch.node_name else f"the If on {branch.condition!r}"
            yield Note(
                f"The {'then' if branch.is_then else 'else'} branch of {node} changed, and no input reached it, "
                "so it was not compared. Add real inputs that take it."
            )


def _marked_copy(model: ModelFiles, branches: Sequence[Branch], folder: Path) -> Path:
    for name, source in zip(model.external, model.paths[1:], strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / name)  # onnxruntime refuses links
    folder.mkdir(exist_ok=True)
    marks = {branch.span: _mark(index) for index, branch in enumerate(branches)}
    with model.path.open("rb") as file, (folder / model.path.name).open("wb") as copy:
        copy_with_additions(Reader(file), marks, copy)
    return folder / model.path.name


def _mark(index: int) -> bytes:
    """A graph's field that holds one node. It needs no input, and being random, it is never folded away."""
    name = f"{_MARK}{index}".encode()
    # The attribute's name, its one integer and its type.
    shape = encoded_field(1, b"shape") + encoded_field(8, 1) + encoded_field(20, _INTEGERS)
    # The node's output, name, operator and attribute.
    node = (
        encoded_field(2, name) + encoded_field(3, name) + encoded_field(4, b"RandomUniform") + encoded_field(5, shape)
    )
    return encoded_field(1, node)


def _marks_reached(machine: Machine, subject: ModelSubject, parts: Sequence[Part]) -> set[int]:
    with lease(machine.leases, subject) as cores, Side(machine.launcher, subject, cores) as side:
        side.load()
        side.first_calls()
        if subject.feedback:  # a stream's first call may be unlike the others
            side.run(subject.feed_count)
        for part in parts:
            side.on(part)
        with open(side.ask(EndProfile()).path, errors="replace") as profile:
            return {int(number) for line in profile for number in re.findall(rf"{_MARK}(\d+)", line)}
