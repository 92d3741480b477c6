"""How another version's files differ from the work tree's."""

import ast
import functools
import json
import os
import posixpath
import re
import warnings
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from pytest_ortperf.versions.work_tree import Files, WorkTree, folders_above, is_text

# How two versions of a Python file differ, once comments and layout are set aside.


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


# How another version's files differ from the work tree's.


_PROSE_SUFFIXES = (".md", ".rst", ".adoc")
_PROSE_NAMES = ("README", "LICENSE", "LICENCE", "CHANGELOG", "CODEOWNERS")
_DATA_SUFFIXES = (".json", ".yaml", ".yml", ".toml", ".xml", ".csv", ".proto", ".graphql", ".sql")
_SCRIPTS = (".py", ".sh", "Makefile", "pyproject.toml")
_OF_CI = (".github/", ".gitlab")
# So many fit a command line on Windows.
_PATTERNS_AT_ONCE = 100


def is_a_document(name: str) -> bool:
    """It matters to a test only if that is seen to use it."""
    if name.endswith(".py"):
        return False
    last = posixpath.basename(name)
    return last.lower().endswith(_PROSE_SUFFIXES) or last.startswith(_PROSE_NAMES) or name.startswith("docs/")


def configures_ci(name: str) -> bool:
    return name.startswith(_OF_CI)


class Diff:
    def __init__(self, work_tree: WorkTree, files: Files) -> None:
        """`files` are those that git or a baseline says may differ."""
        self._work_tree = work_tree
        self.files = {name: old for name, old in files.items() if self._differs(name, old)}
        """Each file that differs, with the other version's. None if that doesn't have it."""
        self.added = {name for name, old in self.files.items() if old is None}
        self.removed = {name for name in self.files if not os.path.lexists(self.todays(name))}
        self._edits: dict[str, Edit] = {}

    def without(self, names: Collection[str]) -> "Diff":
        if not names:
            return self
        return Diff(self._work_tree, {name: old for name, old in self.files.items() if name not in names})

    @property
    def unchanged(self) -> list[str]:
        return [name for name in self._work_tree.tracked if name not in self.files]

    def todays(self, name: str) -> Path:
        return self._work_tree.top / name

    def _differs(self, name: str, old: Path | None) -> bool:
        new = self.todays(name)
        if self._work_tree.is_no_part(name):
            return False
        if old is None:
            return new.is_symlink() or new.is_file()
        if old.is_symlink() or new.is_symlink():
            return not (old.is_symlink() and new.is_symlink() and os.readlink(old) == os.readlink(new))
        return self._work_tree.digest_in({name: old}, name) != self._work_tree.digest(name)

    def edit(self, name: str) -> Edit:
        """A file that only one version has, or that isn't Python, differs as a whole."""
        if name not in self._edits:
            old, new = self.files[name], self.todays(name)
            if name.endswith(".py") and old and old.is_file() and new.is_file():
                self._edits[name] = edit_between(old.read_bytes(), new.read_bytes())
            else:
                self._edits[name] = Edit(outline=True)
        return self._edits[name]

    @functools.cached_property
    def in_substance(self) -> list[str]:
        """The files that differ in more than comments, docstrings and layout. Documents and baselines don't count."""
        documents = set(filter(is_a_document, self.files)) - self._data_among_documents()
        names = sorted(self.files.keys() - documents)
        return [name for name in names if not (self._is_a_baseline(name) or self.edit(name).is_cosmetic)]

    def _data_among_documents(self) -> set[str]:
        """Those that a script names, as one that generates a client names `docs/openapi.yaml`."""
        names = [name for name in self.files if name.startswith("docs/") and name.endswith(_DATA_SUFFIXES)]
        if not names:
            return set()
        scripts = [name for name in self._work_tree.naming("docs") if name.endswith(_SCRIPTS)]
        scripts = [name for name in scripts if not name.startswith("docs/")]
        texts = [text_of(self.todays(script)) for script in scripts]
        return {name for name in names if any(posixpath.basename(name) in text for text in texts)}

    @functools.cached_property
    def named_by(self) -> dict[str, set[str]]:
        """Each changed file that a call may open or import late, with the modules that may do that.

        Those name the file or import it inside a function. Any module of a package may open that package's data.
        """
        found: dict[str, set[str]] = {}
        names = [name for name in self.in_substance if name not in self.removed and not configures_ci(name)]
        for name in names:
            packages = (posixpath.join(folder, "__init__.py") for folder in folders_above(name))
            if not name.endswith(".py") and (inits := {init for init in packages if self.todays(init).is_file()}):
                found[name] = inits
        patterns = {name: _pattern_naming(name) for name in names}
        for some in range(0, len(names), _PATTERNS_AT_ONCE):
            batch = names[some : some + _PATTERNS_AT_ONCE]
            for module in self._work_tree.naming("|".join(map(patterns.__getitem__, batch)), ".py"):
                text = text_of(self.todays(module))
                for name in batch:
                    if name != module and _word_for(name) in text and re.search(patterns[name], text, re.MULTILINE):
                        found.setdefault(name, set()).add(module)
        return found

    def _is_a_baseline(self, name: str) -> bool:
        """A project may keep its own code and data in a folder of that name too."""
        if not (name.endswith(".json") and self.todays(name).is_relative_to(self._work_tree.baselines)):
            return False
        try:
            return {"format", "cases"} <= set(json.loads(max(self.texts(name), key=len)))
        except (ValueError, TypeError):
            return False

    def texts(self, name: str) -> tuple[str, str]:
        """The old and today's. Empty for a file that isn't there, or isn't text."""
        return text_of(self.files.get(name, self.todays(name))), text_of(self.todays(name))

    @functools.cached_property
    def entries(self) -> list[tuple[str, str]]:
        """Each file that only one version has, with itself and with each folder that comes or goes with it."""
        found = [(name, name) for name in self.added | self.removed]
        if self.added:
            kept = {posixpath.dirname(name) for name in self._work_tree.names if name not in self.added}
            kept.update(*map(folders_above, list(kept)))
            found += [(name, folder) for name in self.added for folder in folders_above(name) if folder not in kept]
        for name in self.removed:
            found += [(name, folder) for folder in folders_above(name) if not self.todays(folder).exists()]
        return found


def _word_for(name: str) -> str:
    return posixpath.basename(name.removesuffix(".py").removesuffix("/__init__"))


def _pattern_naming(name: str) -> str:
    """Both git and Python understand it."""
    word = re.sub(r"[^\w -]", ".", _word_for(name))
    if not name.endswith(".py"):
        return word
    return f"(^[ \t]+(import|from) |import_module[(]|__import__[(])(.*[^A-Za-z0-9_])?{word}([^A-Za-z0-9_]|$)"


def text_of(path: Path | None) -> str:
    """PowerShell saves `pip freeze` as UTF-16, which is recognised as it is in JSON."""
    if path is None or not is_text(path):
        return ""
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data), "replace")
