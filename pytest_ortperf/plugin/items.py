"""What the user's run and its sides both need to know of a test item: which test it is, and why it didn't pass.

A test has to be found again in another process, or in another version of its file. Its id is not enough for that: an
id may hold an address in memory, and `texts0` names other values once a parameter is inserted. So a parametrized test
is also known by a digest of its values, and by its position among the tests of its function.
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
_LONGEST_CAUSE = 300

_PLACE = pytest.StashKey[tuple[int, int]]()
_PARAMETERS = pytest.StashKey[Parameters]()


def find(tests: Mapping[str, pytest.Item], name: str, wanted: Parameters | None) -> pytest.Item | None:
    """The test that another process knows as `name`. `tests` are those of one function, by their steady names."""
    named = tests.get(name)
    if wanted is None:
        return named
    if named and (not wanted.is_numbered or _has_values(named, wanted)):
        return named

    alike = [item for item in tests.values() if _has_values(item, wanted)]
    # Values that are drawn at random, or that were edited where they stand, have only their place to go by.
    in_its_place = [item for item in tests.values() if _has_place(item, wanted)]
    both = [item for item in alike if item in in_its_place]
    candidates = both or alike or in_its_place
    return candidates[0] if candidates else None


def _has_values(item: pytest.Item, wanted: Parameters) -> bool:
    parameters = parameters_of(item)
    return parameters is not None and parameters.digest == wanted.digest


def _has_place(item: pytest.Item, wanted: Parameters) -> bool:
    parameters = parameters_of(item)
    if parameters is None or (parameters.position, parameters.siblings) != (wanted.position, wanted.siblings):
        return False
    return wanted.is_numbered or parameters.module == wanted.module


def steady(name: str, item: pytest.Item) -> str:
    """The name as it reads in every process: the test's position stands in for each address in memory."""
    if not hasattr(item, "callspec"):
        return name
    return _ADDRESS.sub(lambda address: f" #{_place(item)[0]}", name)


def parameters_of(item: pytest.Item) -> Parameters | None:
    values = _values(item) if hasattr(item, "callspec") else None
    if not values:
        return None

    if _PARAMETERS not in item.stash:
        digest = _digest_of_values(values, str(item.config.rootpath))
        numbered = "|".join([_ADDRESS.pattern, *(rf"\b{re.escape(name)}\d+\b" for name in values)])
        is_numbered = re.search(numbered, item.name.partition("[")[2]) is not None
        module = hashlib.sha256(item.path.read_bytes()).hexdigest()
        item.stash[_PARAMETERS] = Parameters(digest, *_place(item), is_numbered, module)
    return item.stash[_PARAMETERS]


def _digest_of_values(values: Mapping[str, object], root: str) -> str:
    """`root` is left out of it, since each version lies in a folder of its own."""
    digest = hashlib.sha256()
    with contextlib.suppress(Exception):  # a value's own repr may fail
        for piece in _pieces(values, _DEEPEST):
            digest.update(piece if isinstance(piece, bytes) else ascii(piece.replace(root, "")).encode())
    return digest.hexdigest()


def _pieces(value: Any, depth: int) -> Iterator[str | bytes]:
    """What a value consists of, in a form that is the same in every process."""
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
    elif getattr(value, "__code__", None):
        code = value.__code__
        yield from (value.__qualname__, code.co_code)
        parts = [code.co_names, [constant for constant in code.co_consts if not hasattr(constant, "co_code")]]
    elif type(value).__repr__ is object.__repr__:  # type: ignore[comparison-overlap]
        parts = [getattr(value, "__dict__", None)]
    else:
        yield _ADDRESS.sub("", repr(value))

    if depth:
        for part in parts:
            yield from _pieces(part, depth - 1)


def _values(item: Any) -> dict[str, object]:
    """Its parameters by name. A side has our own parameter only if the test needs our fixtures."""
    has_ours = not MODEL_FIXTURES.isdisjoint(item.fixturenames)
    return {name: value for name, value in item.callspec.params.items() if has_ours or name != CASE_FIXTURE}


def _place(item: pytest.Item) -> tuple[int, int]:
    """Its position among its function's tests, and their number. Tests with the very same values count as one."""
    if _PLACE not in item.stash:
        siblings = item.stash.get(SIBLINGS, [item])
        keys = [tuple(map(id, _values(sibling).values())) for sibling in siblings]
        positions = {key: position for position, key in enumerate(dict.fromkeys(keys))}
        for sibling, key in zip(siblings, keys, strict=True):
            sibling.stash[_PLACE] = positions[key], len(positions)
    return item.stash[_PLACE]


# Digests of a test's source, in which comments and layout don't count.


def body_digest(function: Any, name: str) -> str:
    """Of a function's statements. Its name and decorators don't count. Without a source, only its name does."""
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


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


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
    lines = text.strip().splitlines()
    return lines[0][:_LONGEST_CAUSE] if lines else ""
