"""What the markers say, given as plain names and arguments."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pytest_ortperf.config import axes, rules
from pytest_ortperf.config.axes import Axes, Choice
from pytest_ortperf.domain.errors import UsageError, did_you_mean

Marker = tuple[str, Sequence[Any], Mapping[str, Any]]


@dataclass(frozen=True)
class Marked:
    axes: Axes = field(default_factory=Axes)
    rules: tuple[Mapping[str, Any], ...] = ()
    """Farthest first."""


def parse_markers(closest_first: Iterable[Marker], root: Path, notices: list[str]) -> Marked:
    marked = Marked()
    for name, arguments, keywords in closest_first:
        if name == "ort_code":
            if arguments or keywords:
                raise UsageError("ort_code takes no arguments. Limits go in ort_gate.")
        elif name == "ort_gate":
            marked = replace(marked, rules=(_gate(arguments, keywords, root), *marked.rules))
        else:
            marked = replace(marked, axes=marked.axes.over(_axes(name, arguments, keywords, root, notices)))
    return marked


def _axes(name: str, arguments: Sequence[Any], keywords: Mapping[str, Any], root: Path, notices: list[str]) -> Axes:
    if name in ("ort_model", "ort_eps", "ort_threads") and keywords:
        raise UsageError(f"{name} takes no keyword, and got {next(iter(keywords))!r}. Pass the values by position.")
    if name == "ort_model":
        paths = [path for argument in arguments for path in axes.as_list(argument)]
        if not all(isinstance(path, str | os.PathLike) for path in paths):
            raise UsageError("ort_model takes paths. Pass a model that is in memory as ortperf(model=...).")
        is_axis = len(arguments) > 1 or any(map(axes.is_list, arguments))
        if is_axis and not paths:
            raise UsageError("ort_model got an empty list. Check the code that finds the models.")
        return Axes(models=Choice(tuple(map(os.fspath, paths)), is_axis))
    if name == "ort_eps":
        return Axes(eps=axes.parse_eps(arguments, name, root, notices))
    if name == "ort_threads":
        return Axes(threads=axes.parse_threads(arguments, name))
    table = _table(name, arguments, keywords)
    if name == "ort_env":
        return Axes(env=axes.parse_env(table, name))
    if name == "ort_options":
        return Axes(options=axes.parse_options(table, name, root))
    return Axes(dims=axes.parse_dims(table, name))


def _table(name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    if not all(isinstance(argument, Mapping) for argument in arguments):
        raise UsageError(f"{name} takes keywords or a dict, and got {arguments!r}. Write {name}(NAME=VALUE).")
    return {key: value for table in (*arguments, keywords) for key, value in table.items()}


def _gate(arguments: Sequence[Any], keywords: Mapping[str, Any], root: Path) -> dict[str, Any]:
    parsed = {}
    for key, value in _table("ort_gate", arguments, keywords).items():
        if key not in rules.PARSERS:
            raise UsageError(
                f"ort_gate: unknown keyword {key!r}.{did_you_mean(str(key), rules.PARSERS)} "
                f"It takes {', '.join(rules.PARSERS)}."
            )
        parsed[key] = rules.PARSERS[key](value, f"ort_gate {key}", root)
    return parsed
