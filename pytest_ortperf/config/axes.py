"""The axes that one source sets: the file, the flags or a marker.

Each `parse_` function takes a value as the user wrote it, and `what`, the flag or key to name in an error. `base` is
the folder that a relative path starts from. `Axes.over` then lays one source over another.
"""

import functools
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from pytest_ortperf.config import options
from pytest_ortperf.config.project import absolute
from pytest_ortperf.config.providers import Provider, parse_provider
from pytest_ortperf.domain import units
from pytest_ortperf.domain.errors import UsageError, did_you_mean

T = TypeVar("T")


@dataclass(frozen=True)
class RuntimeSpec:
    """Things to install, or an interpreter. With neither, the interpreter that we run in."""

    install: tuple[str, ...] = ()
    python: Path | None = None
    name: str | None = None
    eps: tuple[str, ...] = ()
    """Providers, by short name, that always run on this runtime."""

    def __str__(self) -> str:
        return self.name or str(self.python or " ".join(self.install) or "this environment")


CURRENT = RuntimeSpec()


@dataclass(frozen=True)
class Choice(Generic[T]):
    values: tuple[T, ...]
    is_axis: bool
    """An axis is in the id, even with one value. Anything else is a fixed setting."""


Table = Mapping[str, Choice[str | None]]
"""Variables, options or dimensions, by name. A value of None leaves that one unset."""


class ProviderChoice(NamedTuple):
    provider: Provider
    options: Table


@dataclass(frozen=True)
class Axes:
    """None, or an empty table, means that this source says nothing about that axis."""

    models: Choice[str] | None = None
    eps: tuple[ProviderChoice, ...] | None = None
    threads: tuple[str, ...] | None = None
    runtime: Choice[RuntimeSpec] | None = None
    env: Table = field(default_factory=dict)
    options: Table = field(default_factory=dict)
    dims: Table = field(default_factory=dict)

    def over(self, farther: "Axes") -> "Axes":
        """These win. A table is merged name by name, and any other axis is replaced whole."""
        return Axes(
            models=self.models or farther.models,
            eps=self.eps or farther.eps,
            threads=self.threads or farther.threads,
            runtime=self.runtime or farther.runtime,
            env={**farther.env, **self.env},
            options={**farther.options, **self.options},
            dims={**farther.dims, **self.dims},
        )


def parse_runtime(value: object, what: str, base: Path, named: Mapping[str, RuntimeSpec]) -> RuntimeSpec:
    """A name from `named`, a version, a requirement, a wheel, a list of things to install, or an interpreter."""
    if isinstance(value, list) and value:
        return RuntimeSpec(install=tuple(_installable(str(item), what, base) for item in value))
    text = str(value).strip()
    if text in named:
        return named[text]

    if re.fullmatch(r"\d+\.\d+", text):
        text = f"onnxruntime=={text}.*"
    elif re.fullmatch(r"\d+\.\d+\.\d+", text):
        text = f"onnxruntime=={text}"
    path = absolute(text, base)
    looks_like_a_requirement = re.match(r"(?i)(onnxruntime|ort)[^/\\]*$", text)
    if text.endswith(".whl") or (looks_like_a_requirement and not os.path.isdir(path)):
        return RuntimeSpec(install=(_installable(text, what, base),))

    for python in (path, path / "bin/python", path / "Scripts/python.exe", shutil.which(text)):
        if python and os.path.isfile(python):
            return RuntimeSpec(python=Path(python))
    raise UsageError(
        f"{what}: {text!r} is no requirement, wheel, interpreter or named runtime."
        f"{did_you_mean(text, named)} Write it like onnxruntime==1.21.0 or .venv-old/bin/python."
    )


def _installable(text: str, what: str, base: Path) -> str:
    if text.endswith(".whl") and "://" not in text:
        wheel = absolute(text, base)
        if not wheel.is_file():
            raise UsageError(f"{what}: there is no wheel at {wheel}. Check the path.")
        return str(wheel)
    from packaging.requirements import InvalidRequirement, Requirement

    try:
        return str(Requirement(text))
    except InvalidRequirement:
        raise UsageError(f"{what}: {text!r} is not a requirement. Write it like onnxruntime==1.21.0.") from None


def parse_threads(value: object, what: str) -> tuple[str, ...]:
    items = as_list(value)
    if not items:
        raise _empty(what)
    return tuple(_thread_count(word, what) for item in items for word in _words(item, what))


def _thread_count(word: object, what: str) -> str:
    text = str(word).lower()
    if text in ("max", "default"):
        return text
    if not re.fullmatch(r"[0-9]{1,6}", text) or int(text) == 0:
        hint = " Did you mean 'default'?" if text == "0" else did_you_mean(text, ("max", "default"))
        raise UsageError(f"{what}: {text!r} is not a thread count.{hint} Use 1 or more, max or default.")
    return str(units.parse_count(text, what))


def parse_eps(value: Any, what: str, base: Path, notices: list[str]) -> tuple[ProviderChoice, ...]:
    """Names, each of which may be followed by its options, in a pair or not."""
    chosen: list[ProviderChoice] = []
    for word in _words(list(_flattened(value)), what):
        if isinstance(word, Mapping) and chosen and not chosen[-1].options:
            provider = chosen.pop().provider
            table = {f"{provider.full_name}.{key}": item for key, item in word.items()}
            chosen.append(ProviderChoice(provider, parse_options(table, what, base)))
        else:
            chosen.append(ProviderChoice(parse_provider(word, what, notices), {}))
    return tuple(choice for index, choice in enumerate(chosen) if choice not in chosen[:index])


def _flattened(value: Any) -> Iterator[Any]:
    for item in as_list(value):
        if is_list(item):
            yield from _flattened(item)
        else:
            yield item


def _words(value: object, what: str) -> list[Any]:
    """The items of a list, with each text split at commas and spaces."""
    words: list[Any] = []
    for item in as_list(value):
        if isinstance(item, str):
            words += item.replace(",", " ").split()
        else:
            words.append(item)
    if not words:
        raise _empty(what)
    return words


def _empty(what: str) -> UsageError:
    return UsageError(f"{what} is empty. Give it at least one value, or leave it out.")


def parse_env(value: Any, what: str) -> Table:
    table = {name: _choice(name, item, what, _variable_text) for name, item in assignments(value, what, "NAME=a,b")}
    for name, choice in table.items():
        has_a_null = any(text and "\0" in text for text in choice.values)
        if has_a_null or not re.fullmatch(r"[^=\s\0]+", name):
            raise UsageError(f"{what}: {name!r} can't be set in an environment. Check its name and values.")
    return table


def _variable_text(value: object) -> str:
    return str(int(value)) if isinstance(value, bool) else str(value)


def parse_options(value: Any, what: str, base: Path) -> Table:
    table: dict[str, Choice[str | None]] = {}
    for name, item in assignments(value, what, "opt_level=basic,all"):
        key = options.parse_key(name, what)
        if key == options.CUSTOM_OPS:
            # Several libraries are loaded together: this list is no axis.
            libraries = "\n".join(str(absolute(path, base)) for path in as_list(item))
            table[key] = Choice((libraries,), is_axis=False)
        else:
            table[key] = _choice(key, item, what, functools.partial(options.parse_value, key, what=what))
    return table


def parse_dims(value: Any, what: str) -> Table:
    table = {}
    for name, item in assignments(value, what, "batch_size=1,8"):
        sizes = [str(units.parse_count(size, f"{what} {name}", least=0)) for size in as_list(item)]
        table[name] = _choice(name, sizes if is_list(item) else sizes[0], what, str)
    return table


def _choice(name: str, value: Any, what: str, parse: Callable[[Any], str]) -> Choice[str | None]:
    """A list makes an axis, and a single value a fixed setting."""
    items = as_list(value)
    if not items:
        raise UsageError(f"{what}: the list for {name} is empty. Give it at least one value.")
    if any(is_list(item) or isinstance(item, Mapping | set) for item in items):
        raise UsageError(f"{what}: {name} takes one value, or a flat list of them.")
    values = tuple(None if item is None or item == "" else parse(item) for item in items)
    return Choice(values, is_axis=is_list(value))


def assignments(value: Any, what: str, example: str) -> list[tuple[str, Any]]:
    """A table, or `NAME=a,b` strings, as pairs of a name and its value."""
    if isinstance(value, Mapping):
        return list(_dotted_items(value))
    merged: dict[str, list[str]] = {}
    for text in as_list(value):
        name, equals, values = str(text).partition("=")
        if not equals or not name.strip():
            raise UsageError(f"{what}: {str(text)!r} needs a name and a value, as in {example}.")
        merged.setdefault(name.strip(), []).extend(split_commas(values))
    return list(merged.items())


def _dotted_items(table: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    """TOML reads a dotted key as nested tables, so its parts are joined again."""
    for key, item in table.items():
        if isinstance(item, Mapping):
            for inner_key, leaf in _dotted_items(item):
                yield (f"{key}.{inner_key}" if inner_key else str(key)), leaf
        else:
            yield str(key), item


def split_commas(text: str) -> list[str]:
    """A comma after a backslash belongs to its value."""
    return [part.strip().replace("\\,", ",") for part in re.split(r"(?<!\\),", text)]


def is_list(value: object) -> bool:
    return isinstance(value, list | tuple | range)


def as_list(value: Any) -> list[Any]:
    return list(value) if is_list(value) else [value]
