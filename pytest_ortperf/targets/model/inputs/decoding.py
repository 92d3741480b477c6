"""The feeds of a decoder that writes a text: a prompt, and then one token at a time."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.system import host
from pytest_ortperf.targets.model.graph import Graph, Input
from pytest_ortperf.targets.model.inputs import conventions, roles, shapes
from pytest_ortperf.targets.model.inputs.generate import Generator
from pytest_ortperf.targets.model.inputs.real_inputs import Feed
from pytest_ortperf.targets.model.inputs.workloads import Request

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
    carried, marked = roles.fed_back(graph), roles.with_roles(graph)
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

    def __init__(self, decoder: Decoder, request: Request, usual: Feed, prompt_tokens: int, new_tokens: int) -> None:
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
