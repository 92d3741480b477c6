"""Digests of a test's source, in which comments and layout don't count."""

import ast
import functools
import hashlib
import inspect
import textwrap
from typing import Any

import pytest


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
