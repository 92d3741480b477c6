"""Finding a parametrized test again in another process, or in another version of its file.

Its id is not enough. One may hold an address in memory, and `texts0` names other values once a parameter is inserted.
"""

import ast
import contextlib
import functools
import hashlib
import inspect
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pytest

from pytest_ortperf.plugin.arguments import CASE_FIXTURE, MODEL_FIXTURES, SIBLINGS
from pytest_ortperf.targets.code.pytest_runs import Parameters

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
# Deeper parts of a value don't count for its digest. This also ends the walk of one that holds itself.
_DEEPEST = 5
_PLACE = pytest.StashKey[tuple[int, int]]()
_DESCRIBED = pytest.StashKey[Parameters]()


def _values(item: Any) -> dict[str, object]:
    """A side has our own parameter only if the test needs our fixtures."""
    has_ours = not MODEL_FIXTURES.isdisjoint(item.fixturenames)
    return {name: value for name, value in item.callspec.params.items() if has_ours or name != CASE_FIXTURE}


def _place(item: pytest.Item) -> tuple[int, int]:
    """Its position among its function's tests, and their number."""
    if _PLACE not in item.stash:
        siblings, positions = item.stash.get(SIBLINGS, [item]), dict[tuple[int, ...], int]()
        own = [positions.setdefault(tuple(map(id, _values(one).values())), len(positions)) for one in siblings]
        for one, position in zip(siblings, own, strict=True):
            one.stash[_PLACE] = position, len(positions)
    return item.stash[_PLACE]


def steady(name: str, item: pytest.Item) -> str:
    """The name as it reads in every process."""
    return _ADDRESS.sub(lambda address: f" #{_place(item)[0]}", name) if hasattr(item, "callspec") else name


def parameters_of(item: pytest.Item) -> Parameters | None:
    if not (hasattr(item, "callspec") and (values := _values(item))):
        return None
    if _DESCRIBED not in item.stash:
        digest, root = hashlib.sha256(), str(item.config.rootpath)
        with contextlib.suppress(Exception):  # a value's own repr may fail
            for piece in _pieces(values, _DEEPEST):
                digest.update(piece if isinstance(piece, bytes) else ascii(piece.replace(root, "")).encode())
        numbered = "|".join([_ADDRESS.pattern, *(rf"\b{re.escape(name)}\d+\b" for name in values)])
        is_numbered = re.search(numbered, item.name.partition("[")[2]) is not None
        module = hashlib.sha256(item.path.read_bytes()).hexdigest()
        item.stash[_DESCRIBED] = Parameters(digest.hexdigest(), *_place(item), is_numbered, module)
    return item.stash[_DESCRIBED]


def _pieces(value: Any, depth: int) -> Iterator[str | bytes]:
    yield type(value).__name__
    parts: Sequence[object] = ()
    if isinstance(value, Mapping):
        parts = list(value.items())
    elif isinstance(value, list | tuple):
        parts = value
    elif isinstance(value, set | frozenset):
        parts = sorted(map(repr, value))
    elif hasattr(value, "tobytes") and getattr(value, "dtype", None) != "O":  # an array's repr leaves most of it out
        yield from (str(getattr(value, "shape", "")), value.tobytes())
    elif code := getattr(value, "__code__", None):
        yield from (value.__qualname__, code.co_code)
        parts = [code.co_names, [one for one in code.co_consts if not hasattr(one, "co_code")]]
    elif type(value).__repr__ is object.__repr__:  # type: ignore[comparison-overlap]
        parts = [getattr(value, "__dict__", None)]
    else:
        yield _ADDRESS.sub("", repr(value))
    for part in parts if depth else ():
        yield from _pieces(part, depth - 1)


def find(tests: Mapping[str, pytest.Item], name: str, wanted: Parameters | None) -> pytest.Item | None:
    """`tests` are those of one function, by their steady names."""
    named = tests.get(name)
    if wanted is None or (named and (not wanted.is_numbered or (parameters_of(named) or [None])[0] == wanted.digest)):
        return named
    found = {item: own for item in tests.values() if (own := parameters_of(item))}
    alike = [item for item, own in found.items() if own.digest == wanted.digest]
    # Values that are drawn at random, or that were edited where they stand, have only their place to go by.
    in_its_place = [
        item
        for item, own in found.items()
        if (own.position, own.siblings) == (wanted.position, wanted.siblings)
        and (wanted.is_numbered or own.module == wanted.module)
    ]
    return next(iter([*(item for item in alike if item in in_its_place), *alike, *in_its_place]), None)


# Digests of a test's source, in which comments and layout don't count.


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def body_digest(function: Any, name: str) -> str:
    """Its name and decorators don't count. Without a source, only its name does."""
    try:
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
        return _digest("\n".join(map(ast.unparse, definition.body)))
    except (OSError, TypeError, SyntaxError, AttributeError):
        return _digest(name)


def digest_of_test(item: pytest.Item) -> str:
    """Of its function, and of its module's helpers and fixtures. The module's other tests don't count."""
    if not isinstance(item, pytest.Function):
        return ""
    return _digest(body_digest(item.function, item.originalname) + _without_tests(item.path.read_bytes()))


@functools.lru_cache(4)
def _without_tests(source: bytes) -> str:
    module = ast.parse(source)
    for scope in [node for node in ast.walk(module) if isinstance(node, ast.Module | ast.ClassDef)]:
        scope.body = [node for node in scope.body if not _is_a_test(node)]
    return ast.unparse(module)


def _is_a_test(node: ast.stmt) -> bool:
    if not (isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name.startswith("test")):
        return False
    return not any("fixture" in ast.unparse(decorator) for decorator in node.decorator_list)


# Why a phase of a test didn't pass, in one line.


_LONGEST_CAUSE = 300


class Fault(NamedTuple):
    """How the test itself, and not its gate, ended."""

    is_skip: bool
    cause: str


def fault_of(report: pytest.TestReport, call: pytest.CallInfo[None]) -> Fault:
    if call.excinfo is None:
        return Fault(report.skipped, "it was expected to fail")
    if isinstance(call.excinfo.value, pytest.skip.Exception):
        return Fault(True, call.excinfo.value.msg or "skipped")
    return Fault(report.skipped, first_line(call.excinfo.exconly()))


def first_line(text: str) -> str:
    return next(iter(text.strip().splitlines()), "")[:_LONGEST_CAUSE]
