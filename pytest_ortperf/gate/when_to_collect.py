"""Whether pytest must collect another commit's tests, or they are surely as today's.

Collecting takes a pytest process for each version, so it is spared where the diff shows that it can't matter. Whatever
isn't recognised here is collected.
"""

import ast
import functools
import re
import sys

from pytest_ortperf.gate.jobs import Lineup
from pytest_ortperf.targets.code.codebase import Codebase, is_a_test_file
from pytest_ortperf.versions.diff import Diff, Edit
from pytest_ortperf.worker.watch.events import MODEL_SUFFIXES
from pytest_ortperf.worker.watch.imports import file_of

_FILES_OF_PYTEST = ("conftest.py", "pyproject.toml", "pytest.ini", "pytest.toml", "tox.ini", "setup.cfg")
_SETS_SOMETHING = re.compile(r"\bort_(?!code\b)|--ort-")
# What a module must have to shape the cases. Both git and Python understand this pattern.
_MAY_SHAPE_THE_CASES = r"benchmark|ortperf|params *=|def pytest_|collect_ignore"
_COMPUTES = re.compile(r"def pytest_|collect_ignore|allow_module_level|importorskip|globals\(|setattr\(|__test__")


class WhenToCollect:
    """Two questions about one diff. Every case asks the first. Only the search for a weakened gate asks the second."""

    def __init__(self, codebase: Codebase, diff: Diff, lineup: Lineup) -> None:
        self._codebase = codebase
        self._work_tree = codebase.work_tree
        self._diff = diff
        self._lineup = lineup

    @functools.cached_property
    def markers_may_differ(self) -> bool:
        """Whether a test may have other markers or flags of ours there."""
        edited = self._diff.in_substance
        if not edited:
            return False
        sources = self._sources_of_settings()
        if not sources:
            return False
        if any(name in self._test_modules or name.endswith(_FILES_OF_PYTEST) for name in edited):
            return True
        return any(_computes_a_setting(source) for source in sources)

    @property
    def cases_may_differ(self) -> bool:
        """False if only documents, the bodies of functions, and files that no collection reads differ."""
        read = self._work_tree.start.read_by_collection
        names_read = None if read is None else self._work_tree.names_of(read)
        for name in self._diff.in_substance:
            edit = self._diff.edit(name)
            if name.endswith(_FILES_OF_PYTEST) or name in self._diff.removed:
                return True
            if name.endswith(".py"):
                if self._may_shape_the_cases(name, edit):
                    return True
            elif not name.lower().endswith(MODEL_SUFFIXES) and (names_read is None or name in names_read):
                return True
        return False

    @functools.cached_property
    def _test_modules(self) -> list[str]:
        owners = {job.owner for job in self._lineup.jobs() if job.invocation}
        return sorted(filter(None, map(self._work_tree.from_top, owners)))

    def _sources_of_settings(self) -> list[str]:
        """Both versions of each file that may give a test one of our markers or flags."""
        of_pytest = [name for name in (*self._work_tree.names, *self._diff.files) if name.endswith(_FILES_OF_PYTEST)]
        texts = (text for name in sorted({*self._test_modules, *of_pytest}) for text in self._diff.texts(name))
        return [text for text in texts if _SETS_SOMETHING.search(text)]

    def _may_shape_the_cases(self, name: str, edit: Edit) -> bool:
        if edit.tests or edit.tests_gone:
            return True
        if not edit.outline:  # what runs on import is the same
            return False
        is_about_tests = any(re.search("pytest|benchmark|ortperf", text) for text in self._diff.texts(name))
        return is_about_tests or is_a_test_file(name) or not self._are_all_cases_written_out

    @functools.cached_property
    def _are_all_cases_written_out(self) -> bool:
        in_use = self._work_tree.names_of(filter(None, map(file_of, list(sys.modules.values()))))
        helpers = in_use & self._codebase.naming("pytest", ".py")
        names = set(self._test_modules)
        for name in self._codebase.naming(_MAY_SHAPE_THE_CASES, ".py"):
            # Other code only happens to have those words.
            if name in helpers or is_a_test_file(name) or name.endswith("conftest.py"):
                names.add(name)
        return all(has_its_cases_written_out(self._diff.texts(name)[1]) for name in names)


def _computes_a_setting(source: str) -> bool:
    """Whether it may give one of our markers a value that isn't written out on the spot."""
    try:
        module = ast.parse(source)
    except (SyntaxError, ValueError):  # it is a file of settings
        return False
    markers = [node for node in ast.walk(module) if isinstance(node, ast.Call) and ".ort_" in ast.unparse(node.func)]
    values = [value for marker in markers for value in (*marker.args, *(keyword.value for keyword in marker.keywords))]
    has_a_hook = re.search(r"\bdef pytest_|\badd_marker\b", source) is not None
    return has_a_hook or any(isinstance(node, ast.Name) for value in values for node in ast.walk(value))


def has_its_cases_written_out(source: str) -> bool:
    """Whether a module has the same tests and parameters, whatever the code that it imports is like."""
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
