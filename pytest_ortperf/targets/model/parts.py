"""What a model is timed on besides its usual feeds: a decoder's prompt and steps, and other values of its flags."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pytest_ortperf.config import options as option_names
from pytest_ortperf.domain import notes
from pytest_ortperf.domain.errors import DifferentWork, UsageError
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.measure.subjects import Part
from pytest_ortperf.targets.model.graph import Graph
from pytest_ortperf.targets.model.inputs import conventions, decoding, matching, roles, shapes, workloads
from pytest_ortperf.targets.model.inputs.real_inputs import Feed
from pytest_ortperf.targets.model.inputs.workloads import Workload
from pytest_ortperf.worker.messages import Feedback, Switch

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
class Usage:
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
        if self.has_fixed_buffers or decoding.decoder_in(self.graph):
            return {}
        given = {name for feed in request.real for name in feed}
        return {name: output for name, output in roles.fed_back(self.graph).items() if name not in given}

    @property
    def feedback(self) -> Feedback | None:
        return Feedback(carried=self.states, from_the_prompt={}, start="stream") if self.states else None

    def text_parts(self, size: TextSize) -> Iterator[Part]:
        if (decoder := decoding.decoder_in(self.graph)) is None:
            return
        text = decoding.Text(decoder, self.workload.request, self.workload.feeds[0], *size)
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
        flags = [item.name for item in roles.branch_flags(self.graph) if conventions.role_of(item) != "flag"]
        flags = [name for name in flags if name in self.workload.generated and usual[name].size == 1][:_MOST_FLAGS]
        counts = range(1, len(flags) + 1) if len(flags) <= _FLAGS_COMBINED else (1, len(flags))
        found = {}
        for names in (one for count in counts for one in itertools.combinations(flags, count)):
            flipped = {name: np.asarray(usual[name] == 0, usual[name].dtype) for name in names}
            found[", ".join(_flag_text(*one) for one in flipped.items())] = usual | flipped
        return found

    def as_taken_by(self, old: "Usage", feeds: Mapping[str, Feed]) -> dict[str, Feed]:
        """Without those that differ only in a flag that the old model lacks."""

        def translated(feed: Feed) -> Feed:
            return matching.translate(feed, self.graph, old.graph)[0]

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
        feeds, flags = self.workload.feeds, {item.name for item in roles.branch_flags(self.graph)}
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

    def note(self, parts: Sequence[Part], size: TextSize | None) -> notes.InputsChosen | None:
        metrics = {part.metric for part in parts}
        return self.workload.note(
            notes.AlsoFed(
                prompt_tokens=size.prompt_tokens if size and Metric.TOKENS in metrics else 0,
                has_prompt=Metric.FIRST_TOKEN in metrics,
                new_tokens=size.new_tokens if size and Metric.TOKENS in metrics else 0,
                flags=[part.label for part in parts if part.metric is Metric.FEED],
                states=list(self.states),
            )
        )


def _flag_text(name: str, value: np.ndarray) -> str:
    return f"{name}={str(value.item()).lower()}"
