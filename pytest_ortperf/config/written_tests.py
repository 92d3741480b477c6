"""A test module's tests and their markers, read from its source without running it."""

import ast
import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from pytest_ortperf.config.markers import Marker


class WrittenMarker(NamedTuple):
    name: str
    arguments: str
    """As written, without the `reason` of a skip."""
    marker: Marker | None
    """None if its arguments are computed."""


class WrittenTest(NamedTuple):
    arguments: frozenset[str]
    markers: list[WrittenMarker]
    """The closest first."""
    skips: list[str]
    """The conditions under which it is skipped: by its markers, its own statements, or its module's."""

    def has(self, *names: str) -> bool:
        return any(marker.name in names for marker in self.markers)


def read_tests(source: bytes) -> dict[str, WrittenTest]:
    """By name, with its classes, as in `TestA::test_b`. Raises SyntaxError or ValueError."""
    module = ast.parse(source)
    statements = [
        node for node in module.body if not isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
    ]
    tests = _tests_in(module.body, "", [], _assigned(module.body))
    return {name: test._replace(skips=test.skips + _skipping_calls(statements)) for name, test in tests}


def _skipping_calls(statements: Iterable[ast.stmt]) -> list[str]:
    calls = (node for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Call))
    return [name for call in calls if (name := ast.unparse(call.func)) in ("pytest.skip", "pytest.importorskip")]


def _assigned(body: list[ast.stmt]) -> dict[str, ast.expr]:
    found: dict[str, ast.expr] = {}
    for node in body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            found |= {target.id: node.value for target in targets if isinstance(target, ast.Name)}
    return found


def _tests_in(
    body: list[ast.stmt], prefix: str, outer: list[WrittenMarker], names: Mapping[str, ast.expr]
) -> Iterator[tuple[str, WrittenTest]]:
    shared = _assigned(body).get("pytestmark")
    outer = _markers(shared.elts if isinstance(shared, ast.List | ast.Tuple) else filter(None, [shared]), names) + outer
    for node in body:
        if isinstance(node, ast.ClassDef):
            markers = _markers(reversed(node.decorator_list), names) + outer
            yield from _tests_in(node.body, f"{prefix}{node.name}::", markers, names)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name.startswith("test"):
            arguments = frozenset(one.arg for one in (*node.args.args, *node.args.kwonlyargs))
            markers = _markers(reversed(node.decorator_list), names) + outer
            skips = [f"{one.name} {one.arguments}" for one in markers if one.name in ("skip", "skipif")]
            yield prefix + node.name, WrittenTest(arguments, markers, skips + _skipping_calls(node.body))


def _markers(expressions: Iterable[ast.expr], names: Mapping[str, ast.expr]) -> list[WrittenMarker]:
    found = []
    for written in expressions:
        node = _Constants(names).visit(copy.deepcopy(written))
        call = node if isinstance(node, ast.Call) else ast.Call(node, [], [])
        if isinstance(call.func, ast.Attribute):
            given = [*call.args, *(keyword for keyword in call.keywords if keyword.arg != "reason")]
            found.append(
                WrittenMarker(call.func.attr, ", ".join(map(ast.unparse, given)), _evaluated(call.func.attr, call))
            )
    return found


def _evaluated(name: str, call: ast.Call) -> Marker | None:
    keywords: dict[str, Any] = {}
    try:
        for keyword in call.keywords:
            value = ast.literal_eval(keyword.value)
            keywords |= {keyword.arg: value} if keyword.arg else value
        return name, [ast.literal_eval(argument) for argument in call.args], keywords
    except (ValueError, TypeError):
        return None


class _Constants(ast.NodeTransformer):
    """Replaces each name with what the module assigns to it."""

    def __init__(self, names: Mapping[str, ast.expr]) -> None:
        self._names = dict(names)

    def visit_Name(self, node: ast.Name) -> Any:
        if node.id not in self._names:
            return node
        others = {name: value for name, value in self._names.items() if name != node.id}
        return _Constants(others).visit(copy.deepcopy(self._names[node.id]))
