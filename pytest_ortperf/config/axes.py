"""The axes that one source (the file, the flags or a marker) sets."""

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

# How a build of onnxruntime is asked for.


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


def parse_runtime(value: object, what: str, base: Path, named: Mapping[str, RuntimeSpec]) -> RuntimeSpec:
    if isinstance(value, list) and value:
        return RuntimeSpec(install=tuple(_installable(str(item), what, base) for item in value))
    text = str(value).strip()
    if text in named:
        return named[text]
    if re.fullmatch(r"\d+\.\d+(\.\d+)?", text):
        text = f"onnxruntime=={text}" + (".*" if text.count(".") == 1 else "")
    path = absolute(text, base)
    if text.endswith(".whl") or (re.match(r"(?i)(onnxruntime|ort)[^/\\]*$", text) and not os.path.isdir(path)):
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
        if not absolute(text, base).is_file():
            raise UsageError(f"{what}: there is no wheel at {absolute(text, base)}. Check the path.")
        return str(absolute(text, base))
    from packaging.requirements import InvalidRequirement, Requirement

    try:
        return str(Requirement(text))
    except InvalidRequirement:
        raise UsageError(f"{what}: {text!r} is not a requirement. Write it like onnxruntime==1.21.0.") from None


# The axes that one source (the file, the flags or a marker) sets.


T = TypeVar("T")


@dataclass(frozen=True)
class Choice(Generic[T]):
    values: tuple[T, ...]
    is_axis: bool
    """An axis is in the id, even with one value. Anything else is a fixed setting."""


Table = Mapping[str, Choice[str | None]]


class ProviderChoice(NamedTuple):
    provider: Provider
    options: Table


@dataclass(frozen=True)
class Axes:
    models: Choice[str] | None = None
    eps: tuple[ProviderChoice, ...] | None = None
    threads: tuple[str, ...] | None = None
    runtime: Choice[RuntimeSpec] | None = None
    env: Table = field(default_factory=dict)
    options: Table = field(default_factory=dict)
    dims: Table = field(default_factory=dict)

    def over(self, farther: "Axes") -> "Axes":
        return Axes(
            models=self.models or farther.models,
            eps=self.eps or farther.eps,
            threads=self.threads or farther.threads,
            runtime=self.runtime or farther.runtime,
            env={**farther.env, **self.env},
            options={**farther.options, **self.options},
            dims={**farther.dims, **self.dims},
        )


def is_list(value: object) -> bool:
    return isinstance(value, list | tuple | range)


def as_list(value: Any) -> list[Any]:
    return list(value) if is_list(value) else [value]


def split_commas(text: str) -> list[str]:
    return [part.strip().replace("\\,", ",") for part in re.split(r"(?<!\\),", text)]


def _words(value: object, what: str) -> list[Any]:
    words = [
        word
        for item in as_list(value)
        for word in (item.replace(",", " ").split() if isinstance(item, str) else [item])
    ]
    if not words:
        raise UsageError(f"{what} is empty. Give it at least one value, or leave it out.")
    return words


def parse_threads(value: object, what: str) -> tuple[str, ...]:
    def one(word: object) -> str:
        text = str(word).lower()
        if text in ("max", "default"):
            return text
        if not re.fullmatch(r"[0-9]{1,6}", text) or int(text) == 0:
            hint = " Did you mean 'default'?" if text == "0" else did_you_mean(text, ("max", "default"))
            raise UsageError(f"{what}: {text!r} is not a thread count.{hint} Use 1 or more, max or default.")
        return str(units.parse_count(text, what))

    return tuple(one(word) for item in as_list(value) or [[]] for word in _words(item, what))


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
        yield from _flattened(item) if is_list(item) else [item]


def assignments(value: Any, what: str, example: str) -> list[tuple[str, Any]]:
    """A table, or `NAME=a,b` strings, as pairs. TOML nests dotted keys, so they are joined again."""
    if isinstance(value, Mapping):
        return [
            (f"{key}.{inner}" if inner else str(key), leaf)
            for key, item in value.items()
            for inner, leaf in (assignments(item, what, example) if isinstance(item, Mapping) else [("", item)])
        ]
    merged: dict[str, list[str]] = {}
    for text in as_list(value):
        name, equals, values = str(text).partition("=")
        if not equals or not name.strip():
            raise UsageError(f"{what}: {str(text)!r} needs a name and a value, as in {example}.")
        merged.setdefault(name.strip(), []).extend(split_commas(values))
    return list(merged.items())


def _choice(name: str, value: Any, what: str, parse: Callable[[Any], str]) -> Choice[str | None]:
    items = as_list(value)
    if not items:
        raise UsageError(f"{what}: the list for {name} is empty. Give it at least one value.")
    if any(is_list(item) or isinstance(item, Mapping | set) for item in items):
        raise UsageError(f"{what}: {name} takes one value, or a flat list of them.")
    return Choice(tuple(None if item is None or item == "" else parse(item) for item in items), is_list(value))


def parse_env(value: Any, what: str) -> Table:
    def one(item: object) -> str:
        return str(int(item)) if isinstance(item, bool) else str(item)

    table = {name: _choice(name, item, what, one) for name, item in assignments(value, what, "NAME=a,b")}
    for name, choice in table.items():
        if not re.fullmatch(r"[^=\s\0]+", name) or any("\0" in (item or "") for item in choice.values):
            raise UsageError(f"{what}: {name!r} can't be set in an environment. Check its name and values.")
    return table


def parse_options(value: Any, what: str, base: Path) -> Table:
    table: dict[str, Choice[str | None]] = {}
    for name, item in assignments(value, what, "opt_level=basic,all"):
        key = options.parse_key(name, what)
        if key == options.CUSTOM_OPS:
            # Several libraries are loaded together: this list is no axis.
            table[key] = Choice(("\n".join(str(absolute(path, base)) for path in as_list(item)),), False)
        else:
            table[key] = _choice(key, item, what, lambda one, key=key: options.parse_value(key, one, what))  # type: ignore[misc]
    return table


def parse_dims(value: Any, what: str) -> Table:
    table = {}
    for name, item in assignments(value, what, "batch_size=1,8"):
        sizes = [str(units.parse_count(size, f"{what} {name}", least=0)) for size in as_list(item)]
        table[name] = _choice(name, sizes if is_list(item) else sizes[0], what, str)
    return table
