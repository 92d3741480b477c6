"""How another version's files differ from the work tree's.

`Diff` has the files that differ. For a Python file, `edit_between` compares the two syntax trees, so that comments and
layout don't count, and tells an edit to a function from one to what runs on import.
"""

import ast
import functools
import json
import os
import posixpath
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pytest_ortperf.versions.work_tree import Files, WorkTree, folders_above, is_text

_PROSE_SUFFIXES = (".md", ".rst", ".adoc")
_PROSE_NAMES = ("README", "LICENSE", "LICENCE", "CHANGELOG", "CODEOWNERS")
_DATA_SUFFIXES = (".json", ".yaml", ".yml", ".toml", ".xml", ".csv", ".proto", ".graphql", ".sql")
_SCRIPT_ENDINGS = (".py", ".sh", "Makefile", "pyproject.toml")
_CI_PREFIXES = (".github/", ".gitlab")
# So many fit a command line on Windows.
_PATTERNS_AT_ONCE = 100


class Diff:
    """The files in which another version differs from the work tree.

    git or a baseline says which files may differ. Those with the same content and mode, line ends aside, are dropped.

    files: each file that differs, with the other version's form of it. None if that version doesn't have it.
    added: the files that only the work tree has.
    removed: the files that the work tree lacks.
    """

    def __init__(self, work_tree: WorkTree, files: Files) -> None:
        self._work_tree = work_tree
        self.files = {name: old for name, old in files.items() if self._differs(name, old)}
        self.added = {name for name, old in self.files.items() if old is None}
        self.removed = {name for name in self.files if not os.path.lexists(self.todays(name))}
        self._edits: dict[str, Edit] = {}

    def _differs(self, name: str, old: Path | None) -> bool:
        new = self.todays(name)
        if self._work_tree.is_no_part(name):
            return False
        if old is None:
            return new.is_symlink() or new.is_file()
        if old.is_symlink() and new.is_symlink():
            return os.readlink(old) != os.readlink(new)
        if old.is_symlink() or new.is_symlink():
            return True
        has_other_content = self._work_tree.digest_in({name: old}, name) != self._work_tree.digest(name)
        return has_other_content or self._work_tree.differ_in_mode({name: old}, {}, name)

    def without(self, names: Collection[str]) -> "Diff":
        if not names:
            return self
        return Diff(self._work_tree, {name: old for name, old in self.files.items() if name not in names})

    @property
    def unchanged(self) -> list[str]:
        return [name for name in self._work_tree.tracked if name not in self.files]

    def todays(self, name: str) -> Path:
        return self._work_tree.top / name

    def texts(self, name: str) -> tuple[str, str]:
        """The old text and today's. Empty for a file that isn't there, or isn't text."""
        new = self.todays(name)
        old = self.files.get(name, new)
        return text_of(old), text_of(new)

    def edit(self, name: str) -> "Edit":
        """A file that only one version has, that isn't Python, or whose mode differs, differs as a whole."""
        if name not in self._edits:
            old = self.files[name]
            new = self.todays(name)
            is_comparable = name.endswith(".py") and not self._work_tree.differ_in_mode(self.files, {}, name)
            if is_comparable and old and old.is_file() and new.is_file():
                self._edits[name] = edit_between(old.read_bytes(), new.read_bytes())
            else:
                self._edits[name] = Edit(outline=True)
        return self._edits[name]

    @functools.cached_property
    def in_substance(self) -> list[str]:
        """The files that differ in more than comments, docstrings and layout. Documents and baselines don't count."""
        documents = set(filter(is_a_document, self.files)) - self._data_among_documents()
        names = sorted(self.files.keys() - documents)
        return [name for name in names if not (self.is_a_baseline(name) or self.edit(name).is_cosmetic)]

    def _data_among_documents(self) -> set[str]:
        """The changed files under `docs/` that a script names, as one that generates a client names `openapi.yaml`."""
        names = [name for name in self.files if name.startswith("docs/") and name.endswith(_DATA_SUFFIXES)]
        if not names:
            return set()
        scripts = [name for name in self._work_tree.naming("docs") if name.endswith(_SCRIPT_ENDINGS)]
        texts = [text_of(self.todays(script)) for script in scripts if not script.startswith("docs/")]
        return {name for name in names if any(posixpath.basename(name) in text for text in texts)}

    def is_a_baseline(self, name: str) -> bool:
        """The content decides, since a project may keep its own code and data in the folder of baselines too."""
        if not (name.endswith(".json") and self.todays(name).is_relative_to(self._work_tree.baselines)):
            return False
        try:
            text = max(self.texts(name), key=len)  # one version may not have the file
            return {"format", "cases"} <= set(json.loads(text))
        except (ValueError, TypeError):
            return False

    @functools.cached_property
    def named_by(self) -> dict[str, set[str]]:
        """Each changed file that a call may open or import late, with the modules that may do that.

        Those name the file or import it inside a function. Any module of a package may open that package's data.
        """
        names = [name for name in self.in_substance if name not in self.removed and not configures_ci(name)]
        modules: dict[str, set[str]] = {}
        for name in names:
            if name.endswith(".py"):
                continue
            inits = (posixpath.join(folder, "__init__.py") for folder in folders_above(name))
            packages = {init for init in inits if self.todays(init).is_file()}
            if packages:
                modules[name] = packages

        for start in range(0, len(names), _PATTERNS_AT_ONCE):
            for name, module in self._modules_naming(names[start : start + _PATTERNS_AT_ONCE]):
                modules.setdefault(name, set()).add(module)
        return modules

    def _modules_naming(self, names: list[str]) -> Iterator[tuple[str, str]]:
        """Each of these files, with each module that names it. git searches for all at once, but doesn't say which."""
        patterns = {name: _pattern_naming(name) for name in names}
        for module in self._work_tree.naming("|".join(patterns.values()), ".py"):
            text = text_of(self.todays(module))
            for name, pattern in patterns.items():
                if name != module and _word_for(name) in text and re.search(pattern, text, re.MULTILINE):
                    yield name, module

    @functools.cached_property
    def entries(self) -> list[tuple[str, str]]:
        """Each file that only one version has, with itself and with each folder that comes or goes with it."""
        entries = [(name, name) for name in self.added | self.removed]
        if self.added:
            old_folders = self._folders_with_old_files()
            for name in self.added:
                entries += [(name, folder) for folder in folders_above(name) if folder not in old_folders]
        for name in self.removed:
            entries += [(name, folder) for folder in folders_above(name) if not self.todays(folder).exists()]
        return entries

    def _folders_with_old_files(self) -> set[str]:
        folders = {posixpath.dirname(name) for name in self._work_tree.names if name not in self.added}
        for folder in list(folders):
            folders.update(folders_above(folder))
        return folders


def _word_for(name: str) -> str:
    """What code calls the file: `b` for `a/b.py` or `a/b/__init__.py`, and `b.txt` for `a/b.txt`."""
    return posixpath.basename(name.removesuffix(".py").removesuffix("/__init__"))


def _pattern_naming(name: str) -> str:
    """A regular expression that both git and Python understand. For a module, it matches only a late import."""
    word = re.sub(r"[^\w -]", ".", _word_for(name))
    if not name.endswith(".py"):
        return word
    return f"(^[ \t]+(import|from) |import_module[(]|__import__[(])(.*[^A-Za-z0-9_])?{word}([^A-Za-z0-9_]|$)"


def is_a_document(name: str) -> bool:
    """A document matters to a test only if the test is seen to use it."""
    if name.endswith(".py"):
        return False
    last = posixpath.basename(name)
    return last.lower().endswith(_PROSE_SUFFIXES) or last.startswith(_PROSE_NAMES) or name.startswith("docs/")


def configures_ci(name: str) -> bool:
    return name.startswith(_CI_PREFIXES)


def text_of(path: Path | None) -> str:
    """Empty unless it is a file of text."""
    if path is None or not is_text(path):
        return ""
    data = path.read_bytes()
    # PowerShell saves `pip freeze` as UTF-16, which is recognised as it is in JSON.
    return data.decode(json.detect_encoding(data), "replace")


# How two versions of a Python file differ.

_Function = ast.FunctionDef | ast.AsyncFunctionDef
# Besides one for each function, a module has these two pieces.
_OUTLINE = ""
_DOCSTRINGS = "__doc__"
# These run none of the project's code, and register the function nowhere.
_PLAIN_DECORATORS = ("staticmethod", "classmethod", "property", "pytest.mark.")


@dataclass(frozen=True)
class Edit:
    """How two versions of a Python file differ. Functions go by their qualified names."""

    outline: bool = False
    """What runs on import differs: a constant, an import, a class or a decorator, or a function is gone."""
    functions: frozenset[str] = field(default_factory=frozenset)
    """Those that do something else when they are called, or that are new."""
    added: frozenset[str] = field(default_factory=frozenset)
    """The new ones that have no effect on import. They are no part of the outline."""
    tests: frozenset[str] = field(default_factory=frozenset)
    """Those of `functions` that pytest would take for tests."""
    docstrings: bool = False
    tests_gone: frozenset[str] = field(default_factory=frozenset)
    """The tests that were removed. They are no part of the outline either."""

    @property
    def is_cosmetic(self) -> bool:
        return not (self.outline or self.functions)


@functools.lru_cache(maxsize=1024)  # the base and a baseline often have the same form of a file
def edit_between(old_source: bytes, new_source: bytes) -> Edit:
    try:
        old = _Pieces(old_source)
        new = _Pieces(new_source)
        added = frozenset(new.plain - old.pieces.keys())
        tests_gone = frozenset(filter(_is_a_test, old.plain - new.pieces.keys()))
        left_out = added | tests_gone
        if left_out:
            old = _Pieces(old_source, left_out)
            new = _Pieces(new_source, left_out)
    except (SyntaxError, ValueError, RecursionError):
        return Edit(outline=True)

    differing = {name for name in new.pieces if new.pieces[name] != old.pieces.get(name)}
    functions = frozenset(differing - {_OUTLINE, _DOCSTRINGS})
    return Edit(
        outline=_OUTLINE in differing,
        functions=functions,
        added=added,
        tests=frozenset(filter(_is_a_test, functions & new.plain)),
        docstrings=_DOCSTRINGS in differing,
        tests_gone=tests_gone,
    )


def _is_a_test(function: str) -> bool:
    return "<locals>" not in function and function.rpartition(".")[2].startswith("test")


class _Pieces(ast.NodeTransformer):
    """Takes a module apart into texts that can be compared: each function, all the docstrings, and the outline.

    The outline is what is left. In place of each function it has a stub, with only what the `def` does on the spot.

    pieces: by qualified name, the text of each definition. A name may have several, as a property with a setter does.
    plain: the functions whose definitions do nothing but bind a name.
    """

    def __init__(self, source: bytes, left_out: Collection[str] = ()) -> None:
        """The functions that are `left_out` get no stub."""
        self._left_out = left_out
        self._prefix = ""
        self._may_be_looked_for = False
        self.pieces: dict[str, list[str]] = defaultdict(list, {_DOCSTRINGS: []})
        self.plain: set[str] = set()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about the user's escapes, which their own import has shown
            outline = self.visit(ast.parse(source))
            self.pieces[_OUTLINE] = [ast.dump(outline)]

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        if not isinstance(node.value, ast.Constant):
            return node
        self.pieces[_DOCSTRINGS].append(f"{self._prefix}{node.value.value!r}")
        return None

    def visit_Pass(self, node: ast.Pass) -> None:
        return None

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        # A base class or a library may ask whether a class has a method, and never call it.
        may_be_looked_for = bool(node.bases or node.keywords or node.decorator_list)
        self._visit_inside(node, f"{node.name}.", may_be_looked_for)
        return node

    def visit_FunctionDef(self, node: _Function) -> ast.AST | None:
        name = self._prefix + node.name
        self._visit_inside(node, f"{node.name}.<locals>.", may_be_looked_for=False)
        self.pieces[name].append(ast.dump(node))

        decorators = [ast.unparse(decorator) for decorator in node.decorator_list]
        has_plain_decorators = all(decorator.startswith(_PLAIN_DECORATORS) for decorator in decorators)
        runs_no_code = has_plain_decorators and not _contains(node.args, ast.Call, ast.NamedExpr)
        is_a_hook = node.name.startswith(("__", "pytest_"))
        is_looked_for = self._may_be_looked_for and not _is_a_test(name)
        if runs_no_code and not is_a_hook and not is_looked_for:
            self.plain.add(name)
        if name in self._left_out:
            return None

        # Calling a generator runs none of its body, so the body alone wouldn't show that it has become one.
        is_a_generator = _contains(node, ast.Yield, ast.YieldFrom)
        stub: list[object] = [name, type(node).__name__, is_a_generator]
        if not runs_no_code:
            stub += [decorators, ast.dump(node.args)]
        elif not _is_a_test(name):  # our markers count as a case's settings, and a test's other decorators as its body
            stub += [decorators]
        return ast.Expr(ast.Constant(repr(stub)))

    visit_AsyncFunctionDef = visit_FunctionDef

    def _visit_inside(self, node: ast.AST, scope: str, may_be_looked_for: bool) -> None:
        outer_prefix = self._prefix
        outer_may_be_looked_for = self._may_be_looked_for
        self._prefix += scope
        self._may_be_looked_for = may_be_looked_for
        self.generic_visit(node)
        self._prefix = outer_prefix
        self._may_be_looked_for = outer_may_be_looked_for


def _contains(tree: ast.AST, *kinds: type[ast.AST]) -> bool:
    return any(isinstance(node, kinds) for node in ast.walk(tree))
