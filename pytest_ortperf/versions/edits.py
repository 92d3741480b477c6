"""How two versions of a Python file differ, once comments and layout are set aside."""

import ast
import functools
import warnings
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_MODULE, _DOCSTRINGS = "", "__doc__"
# These run none of the project's code, and register the function nowhere.
_PLAIN_DECORATORS = ("staticmethod", "classmethod", "property", "pytest.mark.")


@dataclass(frozen=True)
class Edit:
    """Functions go by their qualified names."""

    outline: bool = False
    """What runs on import differs: a constant, an import, a class or a decorator, or a function is gone."""
    functions: frozenset[str] = field(default_factory=frozenset)
    """Those that do something else when they are called, or that are new."""
    added: frozenset[str] = field(default_factory=frozenset)
    """The new ones that have no effect on import. They are no part of the outline."""
    tests: frozenset[str] = field(default_factory=frozenset)
    """Those that pytest would take for tests."""
    docstrings: bool = False
    tests_gone: frozenset[str] = field(default_factory=frozenset)
    """They are no part of the outline either."""

    @property
    def is_cosmetic(self) -> bool:
        return not (self.outline or self.functions)


@functools.lru_cache(maxsize=1024)  # the base and a baseline often have the same form of a file
def edit_between(old_source: bytes, new_source: bytes) -> Edit:
    try:
        old, new = _Pieces(old_source), _Pieces(new_source)
        added = new.plain - old.pieces.keys()
        gone = frozenset(filter(_is_a_test, old.plain - new.pieces.keys()))
        if left_out := added | gone:
            old, new = _Pieces(old_source, left_out), _Pieces(new_source, left_out)
    except (SyntaxError, ValueError, RecursionError):
        return Edit(outline=True)
    differing = {name for name in new.pieces if new.pieces[name] != old.pieces.get(name)}
    functions = frozenset(differing - {_MODULE, _DOCSTRINGS})
    tests = frozenset(filter(_is_a_test, functions & new.plain))
    return Edit(_MODULE in differing, functions, frozenset(added), tests, _DOCSTRINGS in differing, gone)


def _is_a_test(function: str) -> bool:
    return "<locals>" not in function and function.rpartition(".")[2].startswith("test")


class _Pieces(ast.NodeTransformer):
    """Takes a module apart. Where a function was defined, only what its definition does on the spot is left."""

    def __init__(self, source: bytes, left_out: Collection[str] = ()) -> None:
        self._left_out, self._prefix, self._may_be_looked_for = left_out, "", False
        self.pieces: dict[str, list[str]] = defaultdict(list, {_DOCSTRINGS: []})
        self.plain: set[str] = set()
        """The functions whose definitions do nothing but bind a name."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the user's escapes, which their own import has shown
            self.pieces[_MODULE] = [ast.dump(self.visit(ast.parse(source)))]

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        if not isinstance(node.value, ast.Constant):
            return node
        self.pieces[_DOCSTRINGS].append(f"{self._prefix}{node.value.value!r}")
        return None

    def visit_Pass(self, node: ast.Pass) -> None:
        return None

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        # A base class or a library may ask whether a class has a method, and never call it.
        self._inside(node, f"{node.name}.", bool(node.bases or node.keywords or node.decorator_list))
        return node

    def _inside(self, node: ast.AST, name: str, may_be_looked_for: bool) -> None:
        outer = self._prefix, self._may_be_looked_for
        self._prefix, self._may_be_looked_for = self._prefix + name, may_be_looked_for
        self.generic_visit(node)
        self._prefix, self._may_be_looked_for = outer

    def visit_FunctionDef(self, node: _Function) -> ast.AST | None:
        name = self._prefix + node.name
        self._inside(node, f"{node.name}.<locals>.", False)
        self.pieces[name].append(ast.dump(node))
        decorators = list(map(ast.unparse, node.decorator_list))
        is_plain = all(one.startswith(_PLAIN_DECORATORS) for one in decorators) and not any(
            isinstance(one, ast.Call | ast.NamedExpr) for one in ast.walk(node.args)
        )
        if (
            is_plain
            and not node.name.startswith(("__", "pytest_"))
            and (_is_a_test(name) or not self._may_be_looked_for)
        ):
            self.plain.add(name)
        if name in self._left_out:
            return None
        # Calling a generator runs none of its body, so the body alone wouldn't show that it has become one.
        is_a_generator = any(isinstance(one, ast.Yield | ast.YieldFrom) for one in ast.walk(node))
        # Our markers count as a case's settings, and a test's other decorators as its body.
        evaluated = [] if is_plain and _is_a_test(name) else [decorators, is_plain or ast.dump(node.args)]
        return ast.Expr(ast.Constant(repr([name, type(node).__name__, is_a_generator, evaluated])))

    visit_AsyncFunctionDef = visit_FunctionDef
