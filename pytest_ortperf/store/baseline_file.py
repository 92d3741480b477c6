"""The contents of one baseline file. Records that aren't changed keep their bytes, however they were laid out."""

import copy
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from enum import Enum, auto

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from pytest_ortperf.domain import changes
from pytest_ortperf.domain.changes import changes_outside_git, differences
from pytest_ortperf.domain.documents import from_json, to_json, with_unknown_keys_of
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.records import Lineage, MachineEntry, Record
from pytest_ortperf.domain.text import json_text
from pytest_ortperf.system.git import Repository, literal

FORMAT = 3
"""The newest that is read. It differs only in its records of code, and a file is raised to it when it gets one."""
MOST_BYTES = 64 << 20
_EMPTY = '{\n  "format": 1,\n  "cases": {}\n}\n'
# A suite has many records of code, and each is reviewed when it changes. So they take few lines.
_LEVELS_OF_CODE, _ON_ONE_LINE = 3, ("lineage", "workload", "pythons")
_CONFLICT = re.compile(r"^<{7}(?: |\r?$)", re.MULTILINE)


def has_conflict(text: str) -> bool:
    return "<<<<<<<" in text and _CONFLICT.search(text) is not None


class _Key(str):
    """A type of our own, so that msgspec shows us every key. It would drop one of two equal keys in silence."""


def _members(text: str | Raw) -> dict[str, Raw]:
    """An object's members, each still as its text. A file may hold thousands of records, and a run needs few."""
    seen = set()

    def key(kind: type, name: str) -> _Key:
        if name in seen:
            raise ValueError(f"{name} is in it twice")
        seen.add(name)
        return _Key(name)

    return {str(name): value for name, value in msgspec.json.decode(text, type=dict[_Key, Raw], dec_hook=key).items()}


@functools.lru_cache(maxsize=1024)
def _record(text: bytes) -> Record:
    """A run checks each record before it measures, and then reads it again for its case."""
    return from_json(json.loads(text), Record)


def _laid_out(value: object, step: str, levels: int | None) -> str:
    """With one member to a line, down to so many levels. What lies deeper takes one line as a whole."""
    if levels is None or levels == 0 or not (value and isinstance(value, dict | list)):
        return json.dumps(value, indent=step if levels is None else None, sort_keys=True, allow_nan=False)
    if isinstance(value, list):
        lines, brackets = [_laid_out(item, step, levels - 1) for item in value], "[]"
    else:
        inner = {key: _laid_out(item, step, 0 if key in _ON_ONE_LINE else levels - 1) for key, item in value.items()}
        lines, brackets = [f"{json.dumps(key)}: {inner[key]}" for key in sorted(inner)], "{}"
    return brackets[0] + ("\n" + ",\n".join(lines)).replace("\n", "\n" + step) + "\n" + brackets[1]


class BaselineFile:
    def __init__(self, text: str | None, name: str, is_of_a_commit: bool = False) -> None:
        """`text` is None for a file that isn't there; `name` is for messages."""
        self.name = name
        self._is_of_a_commit = is_of_a_commit
        self.text = _EMPTY if text is None else text
        if has_conflict(self.text):
            raise self._error("has a git conflict in it", "Run `ortperf baselines merge`.")
        if self.text.startswith("version https://git-lfs"):
            raise UsageError(
                f"The baseline {name} is a Git LFS pointer, since a pattern in .gitattributes matches it. "
                "Narrow that pattern, as in *.onnx, run `git lfs pull`, and commit the baseline again."
            )
        try:
            self._top = _members(self.text)
            self._check_format()
            if "cases" not in self._top:
                raise self._damaged("it has no cases")
            self._cases = _members(self._top["cases"])
        except (ValueError, RecursionError) as error:
            raise self._damaged(str(error) if self.text.strip() else "it is empty") from None

    def _check_format(self) -> None:
        version = msgspec.json.decode(self._top.get("format", b"null"))
        if type(version) is not int or version < 1:
            raise self._damaged("it has no format number")
        if version > FORMAT:
            raise UsageError(
                f"The baseline {self.name} has format {version}, and this release reads up to {FORMAT}. "
                "Upgrade pytest-ortperf."
            )

    def __iter__(self) -> Iterator[str]:
        return iter(self._cases)

    def __contains__(self, case_id: str) -> bool:
        return case_id in self._cases

    def get(self, case_id: str) -> Record | None:
        if case_id not in self._cases:
            return None
        try:
            return _record(bytes(self._cases[case_id]))
        except (ValueError, RecursionError) as error:
            raise self._damaged(f"in {case_id}: {error}") from None

    def all(self) -> dict[str, Record]:
        return {case_id: record for case_id in self if (record := self.get(case_id))}

    def with_changes(self, changes: Mapping[str, Record | None]) -> "BaselineFile":
        """With these records set, or removed where None. It keeps the file's indentation and line ends."""
        newline = "\r\n" if "\r\n" in self.text else "\n"
        step = match[1] if (match := re.search(r'\n([ \t]+)"', self.text)) else "  "

        def object_text(members: Mapping[str, Raw], depth: int) -> str:
            lines = [f"{newline}{step * depth}{json.dumps(key)}: {bytes(raw).decode()}" for key, raw in members.items()]
            return "{" + ",".join(lines) + newline + step * (depth - 1) + "}"

        cases = dict(self._cases)
        for case_id, record in changes.items():
            if record is None:
                cases.pop(case_id, None)
            elif record != self.get(case_id):
                body = _laid_out(to_json(record), step, _LEVELS_OF_CODE if record.recipe.code else None)
                cases[case_id] = Raw(body.replace("\n", newline + step * 2))
        changed = copy.copy(self)
        changed._cases = dict(sorted(cases.items()))
        if any(record and record.recipe.code for record in changes.values()):
            changed._top = self._top | {"format": Raw(str(FORMAT))}
        changed.text = object_text(changed._top | {"cases": Raw(object_text(changed._cases, 2))}, 1) + newline
        return changed

    def has_text(self, text: str | None) -> bool:
        return self.text == (_EMPTY if text is None else text)

    def _damaged(self, cause: str) -> UsageError:
        return self._error(f"is damaged: {cause}", "Restore it from git, or delete it and run with --ort-update.")

    def _error(self, fault: str, remedy: str) -> UsageError:
        if self._is_of_a_commit:  # nothing that is done in the work tree would help
            remedy = "Repair it on that branch, or compare with another commit."
        return UsageError(f"The baseline {self.name} {fault}. {remedy}")


# Merging a new result into a stored record.


def _class_key(entry: MachineEntry) -> str:
    return json.dumps(to_json(entry.machine_class), sort_keys=True)


def _variables_agree(entry: MachineEntry, record: Record) -> bool:
    """A value that is kept as a digest is often a path, which may rightly differ between machines."""
    return all(
        old and new and (changes.is_digest(old) or changes.is_digest(new))
        for other in record.machines
        for _, old, new in differences(changes.recorded_in(entry), changes.recorded_in(other))
    )


def same_subject(one: Record, other: Record) -> bool:
    """Whether times taken for one record hold for the other, runtimes aside."""
    ours, theirs = one.recipe.code, other.recipe.code
    return (
        one.recipe.digest == other.recipe.digest
        and not (ours and theirs and (ours.version != theirs.version or changes_outside_git(ours, theirs)))
        and one.recipe.options == other.recipe.options
        and one.workload.digest == other.workload.digest
        and (not one.machines or any(_variables_agree(entry, other) for entry in one.machines))
    )


def merged(stored: Record | None, incoming: Record) -> Record:
    """What a record becomes when a result is accepted. Other machines' times stay while they still hold."""
    if stored is None:
        return incoming
    runtimes = {runtime.wheel: runtime for runtime in stored.recipe.runtimes}
    for runtime in incoming.recipe.runtimes:
        runtimes[runtime.wheel] = with_unknown_keys_of(runtimes.get(runtime.wheel), runtime)

    is_the_same = same_subject(stored, incoming)

    def still_holds(entry: MachineEntry) -> bool:
        is_current_runtime = runtimes.get(entry.runtime.wheel, entry.runtime).identity == entry.runtime.identity
        return is_the_same and _variables_agree(entry, incoming) and is_current_runtime

    earlier = {_class_key(entry): entry for entry in stored.machines}
    machines = {key: entry for key, entry in earlier.items() if still_holds(entry)}
    for entry in incoming.machines:
        machines[_class_key(entry)] = with_unknown_keys_of(earlier.get(_class_key(entry)), entry)
    if (was := stored.recipe.code) and was.also_read is not None:
        # These keys of format 2 said more about its lists of files, and are no later release's.
        others = {key: one for key, one in was.unknown.items() if key not in ("test_files", "untracked", "sources")}
        stored = replace(stored, recipe=replace(stored.recipe, code=replace(was, unknown=others)))
    result = with_unknown_keys_of(stored, incoming)
    pythons = sorted(stored.pythons | incoming.pythons) if incoming.recipe.code else []
    return replace(
        result,
        recipe=replace(
            result.recipe, runtimes=[runtimes[wheel] for wheel in sorted(runtimes)], pythons=pythons or None
        ),
        machines=[machines[key] for key in sorted(machines)],
    )


# Resolving a git conflict in a baseline file, record by record.


class Resolution(Enum):
    """Which side's change to a record was kept, where both couldn't be."""

    OURS = auto()
    THEIRS = auto()
    BOTH_MATCH = auto()
    """Both describe the work tree's model or code. Ours is kept."""
    NEITHER_MATCHES = auto()
    """Ours is kept."""
    JOINED = auto()
    """Both accepted a change to the code. The baseline becomes the merged code."""
    OURS_OVER_DELETION = auto()
    THEIRS_OVER_DELETION = auto()


def versions(repository: Repository, path: str | None, marked: str) -> list[str | None]:
    """The ancestor, ours and theirs. git's own are whole; the marked-up text may mix the two sides' lines."""
    if path:
        found = [repository.read_staged(stage, path) for stage in (1, 2, 3)]
        if None in found[1:]:
            commits = _merged_commits(repository, path, marked)
            found = [repository.read(commit, path) if commit else None for commit in commits]
        if found and None not in found[1:]:
            return [None if data is None else json_text(data, path) for data in found]
    return [None, *_sides_of(marked)]


def _sides_of(marked: str) -> tuple[str, str]:
    """Ours and theirs, from a file with git's conflict markers."""
    sides: tuple[list[str], list[str]] = ([], [])
    keeping = {"<<<<<<<": (0,), "|||||||": (), "=======": (1,), ">>>>>>>": (0, 1)}
    into: tuple[int, ...] = (0, 1)
    for line in marked.splitlines(keepends=True):
        if line[:7] in keeping:
            into = keeping[line[:7]]
        else:
            for index in into:
                sides[index].append(line)
    return "".join(sides[0]), "".join(sides[1])


def _merged_commits(repository: Repository, path: str, marked: str) -> list[str]:
    """For a conflict that was added, or even committed, with its markers still in it."""
    parents = ["HEAD", "MERGE_HEAD"]
    if not repository.commit("MERGE_HEAD"):
        last, *parents = (repository.text("log", "-1", "--format=%H %P", "--", literal(path)) or "-").split()
        if len(parents) != 2 or json_text(repository.read(last, path) or b"", path).splitlines() != marked.splitlines():
            return []
    return [repository.text("merge-base", *parents) or "", *parents]


def resolve(
    ancestor: BaselineFile, ours: BaselineFile, theirs: BaselineFile, is_current: Callable[[Record], bool]
) -> tuple[str, dict[str, Resolution]]:
    """The merged text, and each record of which one side's change was dropped."""
    changes: dict[str, Record | None] = {}
    choices = {}
    for case_id in sorted({*ours, *theirs}):
        was, mine, other = ancestor.get(case_id), ours.get(case_id), theirs.get(case_id)
        if other in (was, mine):
            continue
        if mine == was:
            changes[case_id] = other
        elif mine is None or other is None:
            changes[case_id] = mine or other
            choices[case_id] = Resolution.OURS_OVER_DELETION if mine else Resolution.THEIRS_OVER_DELETION
        elif same_subject(mine, other):
            changes[case_id] = merged(mine, _own_changes(other, was, mine))
        elif mine.recipe.code and other.recipe.code:
            changes[case_id], choices[case_id] = _joined(was, mine, other), Resolution.JOINED
        elif is_current(mine):
            choices[case_id] = Resolution.BOTH_MATCH if is_current(other) else Resolution.OURS
        elif is_current(other):
            changes[case_id], choices[case_id] = other, Resolution.THEIRS
        else:
            choices[case_id] = Resolution.NEITHER_MATCHES
    return ours.with_changes(changes).text, choices


def _joined(was: Record | None, ours: Record, theirs: Record) -> Record:
    """It accepts what either side accepted. Neither side's times hold for the merged code."""
    ancestor = was.lineage if was else Lineage(origin=ours.lineage.origin, level=1.0)
    lineage = ours.lineage.joined(theirs.lineage, ancestor)
    assert ours.recipe.code and theirs.recipe.code
    earlier = was.recipe.code.packages if was and was.recipe.code else {}
    upgraded = {name: one for name, one in theirs.recipe.code.packages.items() if earlier.get(name) != one}
    code = replace(
        ours.recipe.code, commit=None, files={}, also_read=None, packages=ours.recipe.code.packages | upgraded
    )
    return replace(ours, recipe=replace(ours.recipe, code=code), machines=[], lineage=lineage)


def _own_changes(theirs: Record, was: Record | None, ours: Record) -> Record:
    """Their record, without what it only inherited from the ancestor. That would undo our side's changes."""
    if was is None or not same_subject(theirs, was):
        return theirs
    runtimes = [runtime for runtime in theirs.recipe.runtimes if runtime not in was.recipe.runtimes]
    return replace(
        theirs,
        recipe=replace(theirs.recipe, runtimes=runtimes),
        machines=[entry for entry in theirs.machines if entry not in was.machines],
        lineage=ours.lineage if theirs.lineage == was.lineage else theirs.lineage,
    )
