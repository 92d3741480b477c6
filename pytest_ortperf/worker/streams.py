"""Calls whose outputs are fed back: a stream's state, and a decoder's cache."""

from __future__ import annotations

import contextlib
from typing import Any

from . import sessions
from .messages import Feedback, SessionSpec


def calls_for(session: Any, feeds: list[dict[str, Any]], spec: SessionSpec, feedback: Feedback | None) -> list[Any]:
    if feedback and feedback["start"] != "stream":
        return [Steps(session, feeds, spec, feedback)]
    if feedback:
        states: dict[object, Any] = {}
        return [Chunk(session, feed, spec, feedback, states) for feed in feeds]
    return [sessions.Call(session, feed, spec) for feed in feeds]


class _FedBack:
    def __init__(self, session: Any, spec: SessionSpec) -> None:
        self._run = sessions.runner(session, spec)
        self._names = [output.name for output in session.get_outputs()]

    def _places(self, links: dict[str, str]) -> list[tuple[str, int]]:
        return [(name, self._names.index(output)) for name, output in links.items()]

    def named(self, result: Any) -> dict[str, Any]:
        return {name: sessions.from_ort_value(value) for name, value in zip(self._names, result)}


class Chunk(_FedBack):
    """One feed of a stream. Feeds whose states have the same shapes share them."""

    def __init__(
        self, session: Any, feed: dict[str, Any], spec: SessionSpec, feedback: Feedback, states: dict[object, Any]
    ) -> None:
        super().__init__(session, spec)
        self._feed, self._links = feed, self._places(feedback["carried"])
        own = {name: feed[name] for name, _ in self._links}
        self._shapes = {name: _shape(value) for name, value in own.items()}
        self._states = states.setdefault(tuple(self._shapes.values()), own)

    def run(self) -> Any:
        result = self._run({**self._feed, **self._states})
        for name, place in self._links:
            # A state that grew with every call would make a call's time depend on how many came before.
            if _shape(result[place]) == self._shapes[name]:
                self._states[name] = result[place]
        return result


class Steps(_FedBack):
    """Each call writes one more token. After the last, the text starts again from its prompt."""

    def __init__(self, session: Any, feeds: list[dict[str, Any]], spec: SessionSpec, feedback: Feedback) -> None:
        super().__init__(session, spec)
        self._links, (prompt, *self._steps) = self._places(feedback["carried"]), feeds
        if prompt and feedback["start"] == "prompt":
            # A model that can't take a prompt can still go on from a generated cache.
            with contextlib.suppress(Exception):
                result = self._run(prompt)
                filled = self._places({**feedback["carried"], **feedback["from_the_prompt"]})
                self._steps[0].update((name, result[place]) for name, place in filled)
        self._feed: dict[str, Any] = {}
        self._next = 0

    def run(self) -> Any:
        feed = self._feed
        feed.update(self._steps[self._next])
        result = self._run(feed)
        for name, place in self._links:
            feed[name] = result[place]
        self._next = (self._next + 1) % len(self._steps)
        return result


def _shape(value: Any) -> tuple[int, ...]:
    shape = value.shape
    return tuple(shape()) if callable(shape) else shape  # an OrtValue's is a method
