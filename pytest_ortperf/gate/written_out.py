"""Whether a module's tests are the same whatever the code that it imports is like.

Listing the cases of two versions takes as long as starting pytest twice. This spares that for the usual module, in
which every test and every parameter is written out. Whatever isn't recognised here gets the listing.
"""

import ast
import re

MAY_SHAPE_THE_CASES = r"benchmark|ortperf|params *=|def pytest_|collect_ignore"
"""What a module must have to matter. Both git and Python understand it."""
_COMPUTES = re.compile(r"def pytest_|collect_ignore|allow_module_level|importorskip|globals\(|setattr\(|__test__")


def has_its_cases_written_out(source: str) -> bool:
    try:
        module = ast.parse(source)
    except (SyntaxError, ValueError):
        return False
    return not _COMPUTES.search(source) and all(map(_is_plain, module.body))


def _is_plain(statement: ast.stmt) -> bool:
    match statement:
        case ast.Import():
            return True
        case ast.ImportFrom(names=names):
            return not any(re.match(r"(?i)\*|test", alias.asname or alias.name) for alias in names)
        case ast.Expr(value=ast.Constant()) | ast.Pass():
            return True
        case ast.Assign(targets=[ast.Name(id="pytestmark")], value=value):
            return _is_written_out(value)
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return not name.lower().startswith(("test", "pytest"))
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            return all(map(_is_written_out, statement.decorator_list))
        case ast.ClassDef(bases=[], keywords=[]):
            return all(map(_is_written_out, statement.decorator_list)) and all(map(_is_plain, statement.body))
    return False


def _is_written_out(expression: ast.expr) -> bool:
    """Of a decorator or a marker: whether it has only literals, and names of pytest's."""
    names = (node.id for node in ast.walk(expression) if isinstance(node, ast.Name))
    return all(name in ("pytest", "pytest_asyncio", "range") for name in names)
