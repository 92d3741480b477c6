"""What a model is timed on besides its usual feeds: a decoder's prompt and steps, and other values of its flags."""

import itertools
import math
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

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
_PROMPT_TOKENS, _NEW_TOKENS = 64, 16
# Up to this many flags, every combination is tried, since one If may lie inside another.
_FLAGS_COMBINED = 3
_MOST_FLAGS = 8


class TextSize(NamedTuple):
    prompt_tokens: int
    new_tokens: int


def text_size(options: Mapping[str, str], graphs: Sequence[Graph]) -> TextSize:
    """The defaults shrink to what all these models have positions for. A size that was set must fit the first."""
    limits = [shapes.longest_text(graph) for graph in graphs]
    room = min(filter(None, limits), default=2**62)
    prompt, new = (int(options.get(name, 0)) for name in option_names.TEXT_SIZES)
    new = new or max(1, min(_NEW_TOKENS, room - prompt if prompt else room // 2))
    prompt = prompt or max(1, min(_PROMPT_TOKENS, room - new))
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
        """A state that the user has given keeps its value. A decoder's usual feed is one step, which is repeated."""
        request = self.workload.request
        if self.has_fixed_buffers or decoder_in(self.graph):
            return {}
        given = {name for feed in request.real for name in feed}
        return {name: output for name, output in conventions.fed_back(self.graph).items() if name not in given}

    @property
    def feedback(self) -> Feedback | None:
        return Feedback(carried=self.states, from_the_prompt={}, start="stream") if self.states else None

    def text_parts(self, size: TextSize) -> Iterator[Part]:
        if (decoder := decoder_in(self.graph)) is None:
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
        flags = [name for name in flags if name in self.workload.generated and usual[name].size == 1][:_MOST_FLAGS]
        counts = range(1, len(flags) + 1) if len(flags) <= _FLAGS_COMBINED else (1, len(flags))
        found = {}
        for names in (one for count in counts for one in itertools.combinations(flags, count)):
            flipped = {name: np.asarray(usual[name] == 0, usual[name].dtype) for name in names}
            found[", ".join(_flag_text(*one) for one in flipped.items())] = usual | flipped
        return found

    def as_taken_by(self, old: "ModelFeeds", feeds: Mapping[str, Feed]) -> dict[str, Feed]:
        """Without those that differ only in a flag that the old model lacks."""

        def translated(feed: Feed) -> Feed:
            return workloads.translate(feed, self.graph, old.graph)[0]

        try:
            usual, found = translated(self.workload.feeds[0]), {}
        except DifferentWork:
            return {}
        for label, feed in feeds.items():
            single = {name: one for name, one in translated(feed).items() if getattr(one, "size", 0) == 1}
            if flipped := {name: value for name, value in single.items() if value != usual[name]}:
                found[label] = old.workload.feeds[0] | flipped
        return found

    def labels(self) -> tuple[str, ...]:
        """For each usual feed, what sets it apart from the others: its shapes, and the flags that pick a branch."""
        feeds, flags = self.workload.feeds, {item.name for item in conventions.branch_flags(self.graph)}
        if len(feeds) == 1:
            return ()

        def described(feed: Feed, name: str) -> str:
            if name not in feed:
                return f"no {name}"
            if name in flags and feed[name].size == 1:
                return _flag_text(name, feed[name])
            shape = workloads.shape_of(feed[name])
            return f"{name} {shapes.show(shape.sizes)}" + (f" times {shape.items}" if shape.items else "")

        # Inputs that vary in step, as a mask does with its tokens, are told by the first of them.
        columns: dict[tuple[int, ...], list[str]] = {}
        for item in self.graph.inputs:
            texts = [described(feed, item.name) for feed in feeds]
            numbers = {text: number for number, text in enumerate(dict.fromkeys(texts))}
            if len(numbers) > 1:
                columns.setdefault(tuple(numbers[text] for text in texts), texts)
        return tuple(", ".join(row) for row in zip(*columns.values(), strict=True))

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


# Finding the branches of If nodes that changed, and that no feed reached.


_MARK = "ortperf_branch_"
_INTEGERS = 7  # ONNX's number for an attribute that is a list of them


def changed_branches(old: Graph, new: Graph) -> Iterator[Branch]:
    """Names and the values of weights don't count, since they cost no time."""
    unclaimed = Counter(_structure(old, branch) for branch in old.branches)
    for branch in new.branches:
        unclaimed[structure := _structure(new, branch)] -= 1
        if unclaimed[structure] < 0:
            yield branch


def _structure(graph: Graph, branch: Branch) -> str:
    nodes = [
        (
            node.op,
            {key: [one for one in values if not isinstance(one, Input)] for key, values in node.attributes.items()},
            [graph.constants.get(name) for name in node.inputs],
        )
        for node in graph.nodes[branch.nodes]
    ]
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
        if not any(other.span.start < branch.span.start <= other.span.end for other in missed):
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
    with model.path.open("rb") as file, (folder / model.path.name).open("wb") as copy:
        copy_with_additions(Reader(file), {one.span: _mark(at) for at, one in enumerate(branches)}, copy)
    return folder / model.path.name


def _mark(index: int) -> bytes:
    """A graph's field that holds one node. It needs no input, and being random, it is never folded away."""
    field, name = encoded_field, f"{_MARK}{index}".encode()
    shape = field(1, b"shape") + field(8, 1) + field(20, _INTEGERS)
    return field(1, field(2, name) + field(3, name) + field(4, b"RandomUniform") + field(5, shape))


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
    carried, marked = conventions.fed_back(graph), conventions.with_roles(graph)
    caches = [item for item in marked.inputs if item.name in carried and conventions.role_of(item) == "cache"]
    of_the_encoder = {item.name: carried[item.name] for item in caches if conventions.is_of_the_encoder(item)}
    tokens = [item for item in marked.inputs if _could_be_tokens(item)]
    if not tokens or len(caches) == len(of_the_encoder):
        return None
    first = min(tokens, key=lambda item: (conventions.family(item) != "integer", "decoder" not in item.name))
    own = {name: output for name, output in carried.items() if name not in of_the_encoder}
    return Decoder(marked, first, own, of_the_encoder)


def _could_be_tokens(item: Input) -> bool:
    if conventions.role_of(item) or conventions.is_of_the_encoder(item) or item.kind != "tensor" or item.optional:
        return False
    rank = len(item.shape or ())
    return (conventions.family(item), rank) in (("integer", 2), ("float", 3))


class Text:
    """One text's feeds. What doesn't change as it grows, such as the batch or an encoder's output, is as in `usual`."""

    def __init__(
        self, decoder: Decoder, request: InputRequest, usual: Feed, prompt_tokens: int, new_tokens: int
    ) -> None:
        self._decoder, self._request, self._usual = decoder, request, usual
        self._prompt_tokens, self._new_tokens = prompt_tokens, new_tokens
        arrays = (item for item in decoder.graph.inputs if isinstance(usual.get(item.name), np.ndarray))
        self._inputs = {
            item.name: (item, shapes.named_shape(decoder.graph, item, usual[item.name].ndim)) for item in arrays
        }
        self._refuse_what_wont_fit()

    def prompt(self) -> Feed:
        return self._usual | self._made(0, self._prompt_tokens, with_caches=True)

    def steps(self) -> list[Feed]:
        """The first is whole, with a generated cache in case no prompt fills one. The others hold what changes."""
        first = self._usual | self._made(self._prompt_tokens, 1, with_caches=True)
        return [first, *(self._made(self._prompt_tokens + step, 1) for step in range(1, self._new_tokens))]

    def _refuse_what_wont_fit(self) -> None:
        total = self._prompt_tokens + self._new_tokens
        sizes = [
            max(math.prod(self._shape(name, *at)) for at in ((total, 1), (0, total)))
            * self._usual[name].itemsize
            * (self._new_tokens if conventions.role_of(item) == "mask" else 1)
            for name, (item, _) in self._inputs.items()
        ]
        # We and two workers each hold them, and a step makes a second cache.
        if sum(sizes) * 6 > host.total_memory():
            raise UsageError(f"The inputs for {total:,} tokens won't fit in memory. Lower prompt_tokens or new_tokens.")

    def _made(self, past: int, count: int, with_caches: bool = False) -> Feed:
        by_input = {name: self._shape(name, past, count) for name in self._inputs}
        sizes = shapes.Shapes(by_input, past=past, sequence=count)
        generator = Generator(self._decoder.graph, sizes, self._request.seed + past, self._request.integers)
        made: dict[str, Any] = {}
        for name, (item, _) in self._inputs.items():
            role = conventions.role_of(item)
            is_moving = item == self._decoder.tokens or role in _MOVING or by_input[name] != self._usual[name].shape
            if is_moving and not conventions.is_of_the_encoder(item) and (with_caches or role != "cache"):
                is_one_position = role == "positions" and not by_input[name]
                made[name] = np.full_like(self._usual[name], past) if is_one_position else generator.value(item)
        return made

    def _shape(self, name: str, past: int, count: int) -> shapes.Shape:
        item, declared = self._inputs[name]
        role, rank = conventions.role_of(item), len(declared)
        token_dim = self._inputs[self._decoder.tokens.name][1][1]

        def size(axis: int, usual: int) -> int:
            if isinstance(declared[axis], int) or conventions.is_of_the_encoder(item):
                return usual
            if role == "cache":
                return past if conventions.kind_of(item, declared, axis) == "past" else usual
            if role == "mask" and axis == rank - 1:
                return past + count
            is_by_token = (role in ("positions", "segments") and axis == rank - 1) or (role == "mask" and axis == 2)
            is_batch = axis == 0 and conventions.kind_of(item, declared, axis) == "batch"
            return count if (is_by_token and not is_batch) or declared[axis] == token_dim else usual

        return tuple(size(axis, usual) for axis, usual in enumerate(self._usual[name].shape))
