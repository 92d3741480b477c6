"""Giving an old model the same work as the new one, when their inputs differ."""

from typing import Any

import numpy as np

from pytest_ortperf.domain.elements import ELEMENTS
from pytest_ortperf.domain.errors import DifferentWork
from pytest_ortperf.targets.model.graph import Graph, Input
from pytest_ortperf.targets.model.inputs import conventions, shapes, tracing
from pytest_ortperf.targets.model.inputs.real_inputs import Feed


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
