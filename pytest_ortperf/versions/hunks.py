"""The hunks in which two versions of a file differ, which of them need each other, and undoing some of them."""

import ast
import difflib
import re
import shutil
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from pytest_ortperf.versions.work_tree import is_text

# difflib's time grows with the square of the lines from the first difference to the last. Beyond so many lines, or so
# many bytes in all, a file counts as one hunk.
_MOST_BYTES = 4 << 20
_MOST_LINES_COMPARED = 10_000
_ANYWHERE = ""


class FunctionLines(NamedTuple):
    """A function or a method. One that is defined inside another counts as part of that."""

    name: str
    lines: range
    body: range
    """Both count from 0."""
    parameters: tuple[str, ...]
    """One that can only be named has a star before it."""
    required: int


class Binding(NamedTuple):
    scope: str
    """The function in which the name is known, or nothing if other code can use it too."""
    name: str


class Source:
    """One version of one file. `path` is None if that version doesn't have it."""

    def __init__(self, name: str, path: Path | None) -> None:
        self.name = name
        self.path = path

    @cached_property
    def lines(self) -> list[bytes] | None:
        """With their ends. None unless it is a file of text in which a line can be replaced byte for byte."""
        if self.path is None or self.path.is_symlink() or not is_text(self.path):
            return None
        if self.path.stat().st_size > _MOST_BYTES:
            return None
        data = self.path.read_bytes()
        return None if b"\0" in data else data.splitlines(keepends=True)

    @cached_property
    def tree(self) -> ast.Module | None:
        return _parsed(b"".join(self.lines)) if self.lines and self.name.endswith(".py") else None

    @cached_property
    def functions(self) -> list[FunctionLines]:
        return list(_functions_in(self.tree)) if self.tree else []

    def function_at(self, line: int) -> FunctionLines | None:
        return next((function for function in self.functions if line in function.lines), None)

    @cached_property
    def bindings(self) -> dict[Binding, set[int]]:
        """Each name that the file defines, with the lines that do so."""
        bindings: dict[Binding, set[int]] = defaultdict(set)
        for node in ast.walk(self.tree) if self.tree else ():
            name = _name_bound_by(node)
            if name is None:
                continue
            line = getattr(node, "lineno", 1) - 1
            function = self.function_at(line)
            is_in_a_body = function is not None and line in function.body
            # An attribute is seen outside its function.
            is_local = isinstance(node, ast.arg) or (is_in_a_body and not isinstance(node, ast.Attribute))
            bindings[Binding(function.name if function and is_local else _ANYWHERE, name)].add(line)
        return dict(bindings)

    @cached_property
    def _calls(self) -> dict[str, list[ast.Call]]:
        calls = defaultdict(list)
        for node in ast.walk(self.tree) if self.tree else ():
            if isinstance(node, ast.Call):
                calls[getattr(node.func, "id", None) or getattr(node.func, "attr", "")].append(node)
        return calls

    @cached_property
    def lines_with_calls(self) -> set[int]:
        return {call.lineno - 1 for calls in self._calls.values() for call in calls}

    def ways_of_calling(self, function: str, lines: range) -> set[tuple[int, frozenset[str | None]]]:
        """For each call that touches these lines: how many arguments it gives by place, and which by name."""
        return {
            (len(call.args), frozenset(keyword.arg for keyword in call.keywords))
            for call in self._calls.get(function, ())
            if call.lineno - 1 < lines.stop and lines.start < (call.end_lineno or call.lineno)
        }

    @cached_property
    def _names_by_line(self) -> dict[int, set[str]]:
        names = defaultdict(set)
        for node in ast.walk(self.tree) if self.tree else ():
            # An attribute's name is at the end of what may be a chain of several lines.
            line = node.end_lineno if isinstance(node, ast.Attribute) else getattr(node, "lineno", None)
            if line:
                names[line - 1].update(_names_used_by(node))
        return names

    def names_in(self, lines: range) -> set[str]:
        """Those that the Python code of these lines uses, with the files that it names. Comments don't count."""
        return {name for line, names in self._names_by_line.items() if line in lines for name in names}


@dataclass(frozen=True, eq=False)
class Hunk:
    """Lines of the old version, and the lines that the new one has in their place. Both count from 0."""

    old: Source
    new: Source
    old_lines: range
    new_lines: range
    is_whole_file: bool = False

    @property
    def name(self) -> str:
        return self.new.name

    @cached_property
    def names_it_sets(self) -> set[str]:
        """Those that both versions have, and that its new lines set for other code to use, as a constant."""
        return {
            binding.name
            for binding, lines in self.new.bindings.items()
            if binding.scope == _ANYWHERE and binding in self.old.bindings and not lines.isdisjoint(self.new_lines)
        }

    @property
    def both_texts(self) -> list[bytes]:
        """Its old lines, and then its new ones."""
        old = (self.old.lines or [])[self.old_lines.start : self.old_lines.stop]
        new = (self.new.lines or [])[self.new_lines.start : self.new_lines.stop]
        return [*old, *new]


def whole_file(old: Source, new: Source) -> Hunk:
    return Hunk(old, new, range(len(old.lines or ())), range(len(new.lines or ())), is_whole_file=True)


def hunks_between(old: Source, new: Source) -> list[Hunk]:
    """In Python, a hunk of nothing but comments and blank lines is left out."""
    if old.lines is None or new.lines is None:
        return [whole_file(old, new)]
    # A checkout on Windows changes the ends of lines. Python doesn't see them, but code that reads a file may.
    if not new.name.endswith(".py") and _has_windows_ends(old.lines) != _has_windows_ends(new.lines):
        return [whole_file(old, new)]
    before = [line.rstrip(b"\r\n") for line in old.lines]
    after = [line.rstrip(b"\r\n") for line in new.lines]
    same_start = _length_in_common(before, after)
    same_end = _length_in_common(before[same_start:][::-1], after[same_start:][::-1])
    old_middle = before[same_start : len(before) - same_end]
    new_middle = after[same_start : len(after) - same_end]
    if max(len(old_middle), len(new_middle)) > _MOST_LINES_COMPARED:
        return [whole_file(old, new)]

    hunks = []
    matcher = difflib.SequenceMatcher(None, old_middle, new_middle)
    for kind, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        if kind != "equal":
            old_lines = range(same_start + old_start, same_start + old_end)
            new_lines = range(same_start + new_start, same_start + new_end)
            hunks += _line_by_line(Hunk(old, new, old_lines, new_lines), before, after)
    comments = _of_only_comments(hunks)
    return [hunk for hunk in hunks if hunk not in comments]


def _has_windows_ends(lines: Sequence[bytes]) -> bool:
    return any(line.endswith(b"\r\n") for line in lines)


def _length_in_common(first: Sequence[bytes], second: Sequence[bytes]) -> int:
    for index, (ours, theirs) in enumerate(zip(first, second, strict=False)):
        if ours != theirs:
            return index
    return min(len(first), len(second))


def _line_by_line(hunk: Hunk, before: Sequence[bytes], after: Sequence[bytes]) -> list[Hunk]:
    """Neighbouring lines that each set the same name as before, as constants do, are a hunk each."""
    if len(hunk.old_lines) != len(hunk.new_lines):
        return [hunk]
    pairs = list(zip(hunk.old_lines, hunk.new_lines, strict=True))
    for old, new in pairs:
        name = re.match(rb"""\s*[\w."'-]+\s*[=:]""", before[old])
        if not (name and after[new].startswith(name[0])):
            return [hunk]
    return [Hunk(hunk.old, hunk.new, range(old, old + 1), range(new, new + 1)) for old, new in pairs]


def _of_only_comments(hunks: Sequence[Hunk]) -> set[Hunk]:
    """The hunks are of one file. Such a line may be inside a string, and then none is left out."""
    if not hunks or not hunks[0].name.endswith(".py"):
        return set()
    comments = [hunk for hunk in hunks if all(line.strip()[:1] in (b"", b"#") for line in hunk.both_texts)]
    if not comments:
        return set()
    today = hunks[0].new.tree
    undone = _parsed(_text_without(comments))
    try:
        is_the_same = today is not None and undone is not None and ast.dump(today) == ast.dump(undone)
    except RecursionError:
        is_the_same = False
    return set(comments) if is_the_same else set()


def _parsed(source: bytes) -> ast.Module | None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the user's escapes, which their own import has shown
        try:
            return ast.parse(source)
        except (SyntaxError, ValueError, RecursionError):
            return None


def _functions_in(node: ast.AST, prefix: str = "") -> Iterator[FunctionLines]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            first = min(part.lineno for part in (child, *child.decorator_list))
            end = child.end_lineno or child.lineno
            body = range(max(child.lineno, child.body[0].lineno - 1), end)
            by_place = [*child.args.posonlyargs, *child.args.args]
            parameters = (*(arg.arg for arg in by_place), *(f"*{arg.arg}" for arg in child.args.kwonlyargs))
            required = len(by_place) - len(child.args.defaults) + child.args.kw_defaults.count(None)
            yield FunctionLines(prefix + child.name, range(first - 1, end), body, parameters, required)
        elif isinstance(child, ast.ClassDef):
            yield from _functions_in(child, f"{prefix}{child.name}.")
        elif isinstance(child, ast.stmt | ast.ExceptHandler):
            yield from _functions_in(child, prefix)


def _names_used_by(node: ast.AST) -> list[str]:
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.keyword(arg=str(name)):
            return [name]
        case ast.alias(name=dotted) | ast.ImportFrom(module=str(dotted)):
            return dotted.split(".")
        case ast.Constant(value=str(text)) if "." in text:  # which may be a file's path
            return [text.rpartition("/")[2]]
    return []


def _name_bound_by(node: ast.AST) -> str | None:
    match node:
        case ast.Name(id=name, ctx=ast.Store()) | ast.Attribute(attr=name, ctx=ast.Store()) | ast.arg(arg=name):
            return name
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            return name
        case ast.alias(name=name, asname=alias):
            return alias or name.partition(".")[0]
    return None


# Which hunks need each other.


def needs_of(hunks: Sequence[Hunk]) -> dict[Hunk, set[Hunk]]:
    """For each hunk, those that must be undone with it if the code is to run.

    Undoing a hunk takes away the names that it brought, so every hunk that uses one must go too. And its old lines may
    use a name that another hunk removed, which must then come back. The hunks of a rename need each other both ways.
    """
    needs: dict[Hunk, set[Hunk]] = {hunk: set() for hunk in hunks}
    old_users: dict[str, list[Hunk]] = defaultdict(list)
    new_users: dict[str, list[Hunk]] = defaultdict(list)
    for hunk in hunks:
        for word in hunk.old.names_in(hunk.old_lines):
            old_users[word].append(hunk)
        for word in hunk.new.names_in(hunk.new_lines):
            new_users[word].append(hunk)

    for hunk in hunks:
        for binding in _only_in(hunk.new, hunk.new_lines, hunk.old):
            for user in new_users[binding.name]:
                if _can_use(user.new, user.new_lines, binding, hunk.new):
                    needs[hunk].add(user)
        for binding in _only_in(hunk.old, hunk.old_lines, hunk.new):
            for user in old_users[binding.name]:
                if _can_use(user.old, user.old_lines, binding, hunk.old):
                    needs[user].add(hunk)
    _tie_moved_definitions(needs)
    _tie_moved_calls(needs)
    _tie_calls_to_signatures(needs)
    return needs


def _only_in(source: Source, lines: range, other: Source) -> Iterator[Binding]:
    """The names that these lines define, and that the other version of the file defines nowhere."""
    if source.path and other.path is None:  # the file itself goes by a name
        path = Path(source.name.removesuffix("/__init__.py"))
        yield Binding(_ANYWHERE, path.stem if source.name.endswith(".py") else path.name)
        return
    for binding, where in source.bindings.items():
        if binding not in other.bindings and not where.isdisjoint(lines):
            yield binding


def _can_use(source: Source, lines: range, binding: Binding, owner: Source) -> bool:
    if binding.scope != _ANYWHERE:
        functions = {source.function_at(line) for line in lines}
        return source is owner and any(function and function.name == binding.scope for function in functions)
    if source is owner or binding not in owner.bindings:
        return True
    # Another file that imports the same thing has its own import, and doesn't need this one.
    text = owner.lines or []
    is_an_import = all(text[line].lstrip().startswith((b"import ", b"from ")) for line in owner.bindings[binding])
    return not is_an_import or owner.name.endswith("__init__.py")


def _tie_moved_definitions(needs: dict[Hunk, set[Hunk]]) -> None:
    """A hunk that took a name's only definition from one place goes with the hunk that put it in another."""
    removed: dict[tuple[str, Binding], Hunk] = {}
    for hunk in needs:
        removed |= {(hunk.name, binding): hunk for binding in _wholly_in(hunk.old, hunk.old_lines)}
    for hunk in needs:
        for binding in _wholly_in(hunk.new, hunk.new_lines):
            origin = removed.get((hunk.name, binding), hunk)
            needs[hunk].add(origin)
            needs[origin].add(hunk)


def _tie_moved_calls(needs: dict[Hunk, set[Hunk]]) -> None:
    """Undoing only the hunk that put a call in its new place would take its work away, and so seem to prove it."""
    taken_by: dict[bytes, list[Hunk]] = defaultdict(list)
    put_by: dict[bytes, list[Hunk]] = defaultdict(list)
    for hunk in needs:
        was = _lines_with_calls(hunk.old, hunk.old_lines)
        now = _lines_with_calls(hunk.new, hunk.new_lines)
        for line in was - now:
            taken_by[line].append(hunk)
        for line in now - was:
            put_by[line].append(hunk)
    for line, origins in taken_by.items():
        if len(origins) == len(put_by[line]) == 1:  # a common line would tie hunks that have nothing else in common
            needs[origins[0]].update(put_by[line])
            needs[put_by[line][0]].update(origins)


def _lines_with_calls(source: Source, lines: range) -> set[bytes]:
    text = source.lines or []
    return {text[line].strip() for line in source.lines_with_calls if line in lines}


def _wholly_in(source: Source, lines: range) -> list[Binding]:
    return [binding for binding, where in source.bindings.items() if all(line in lines for line in where)]


def _tie_calls_to_signatures(needs: dict[Hunk, set[Hunk]]) -> None:
    """A hunk that changes a function's parameters goes with the hunks that change how it is called."""
    for hunk in needs:
        for old, new in _changed_signatures(hunk):
            called_as = new.name.removesuffix(".__init__").rpartition(".")[2]
            takes_old_calls = new.required == old.required and new.parameters[: len(old.parameters)] == old.parameters
            for caller in needs:
                was = caller.old.ways_of_calling(called_as, caller.old_lines)
                now = caller.new.ways_of_calling(called_as, caller.new_lines)
                if now - was:
                    needs[hunk].add(caller)
                if was - now and not takes_old_calls:
                    needs[caller].add(hunk)


def _changed_signatures(hunk: Hunk) -> Iterator[tuple[FunctionLines, FunctionLines]]:
    old_functions = {function.name: function for function in hunk.old.functions}
    for new in hunk.new.functions:
        old = old_functions.get(new.name)
        has_its_heading = hunk.new_lines.start < new.body.start and new.lines.start <= hunk.new_lines.stop
        if old and has_its_heading and (old.parameters, old.required) != (new.parameters, new.required):
            yield old, new


# Undoing.


def files_without(hunks: Collection[Hunk], folder: Path) -> dict[str, Path | None]:
    """Each of their files as it is with these hunks undone. What has to be written goes into that folder."""
    by_name: dict[str, list[Hunk]] = defaultdict(list)
    for hunk in hunks:
        by_name[hunk.name].append(hunk)
    files: dict[str, Path | None] = {}
    for name, its_hunks in by_name.items():
        first = its_hunks[0]
        if first.is_whole_file:
            files[name] = first.old.path
            continue
        assert first.new.path is not None
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(_text_without(its_hunks))
        shutil.copymode(first.new.path, path)
        files[name] = path
    return files


def _text_without(hunks: Sequence[Hunk]) -> bytes:
    """The hunks are of one file."""
    old_lines = hunks[0].old.lines or []
    lines = list(hunks[0].new.lines or [])
    for hunk in sorted(hunks, key=lambda hunk: (hunk.new_lines.start, hunk.old_lines.start), reverse=True):
        lines[hunk.new_lines.start : hunk.new_lines.stop] = old_lines[hunk.old_lines.start : hunk.old_lines.stop]
    # A version's last line may lack its end, and need not be the last any more.
    ended = [line if line.endswith((b"\n", b"\r")) else line + b"\n" for line in lines[:-1]]
    return b"".join([*ended, *lines[-1:]])
