"""One baseline file: reading it, merging a new result into a record, and resolving a git conflict in it.

A file is a JSON object with a format number, and a record for each case. Records are parsed only when they are asked
for. Those that aren't changed keep their bytes, however they were laid out.
"""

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
_LEVELS_OF_CODE = 3
_ON_ONE_LINE = ("lineage", "workload", "pythons")
_CONFLICT = re.compile(r"^<{7}(?: |\r?$)", re.MULTILINE)


class BaselineFile:
    """A file's text, and its records by id. It never changes: `with_changes` gives another.

    Making one checks the file as a whole, and `get` checks one record. Both raise a UsageError that says what to do.
    """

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
            self._top = _members(self.text)  # the format, the cases, and any keys of a later release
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
        records = {case_id: self.get(case_id) for case_id in self}
        return {case_id: record for case_id, record in records.items() if record}

    def with_changes(self, changes: Mapping[str, Record | None]) -> "BaselineFile":
        """With these records set, or removed where None. It keeps the file's indentation and line ends."""
        newline = "\r\n" if "\r\n" in self.text else "\n"
        first_indent = re.search(r'\n([ \t]+)"', self.text)
        step = first_indent[1] if first_indent else "  "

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
        cases_text = object_text(changed._cases, depth=2)
        changed.text = object_text(changed._top | {"cases": Raw(cases_text)}, depth=1) + newline
        return changed

    def has_text(self, text: str | None) -> bool:
        return self.text == (_EMPTY if text is None else text)

    def _damaged(self, cause: str) -> UsageError:
        return self._error(f"is damaged: {cause}", "Restore it from git, or delete it and run with --ort-update.")

    def _error(self, fault: str, remedy: str) -> UsageError:
        if self._is_of_a_commit:  # nothing that is done in the work tree would help
            remedy = "Repair it on that branch, or compare with another commit."
        return UsageError(f"The baseline {self.name} {fault}. {remedy}")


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
    """With one member to a line, down to so many levels, or to all if None. What lies deeper takes one line."""
    if levels is None:
        return json.dumps(value, indent=step, sort_keys=True, allow_nan=False)
    if levels == 0 or not value or not isinstance(value, dict | list):
        return json.dumps(value, sort_keys=True, allow_nan=False)

    if isinstance(value, list):
        opening, closing = "[]"
        lines = [_laid_out(item, step, levels - 1) for item in value]
    else:
        opening, closing = "{}"
        lines = []
        for key in sorted(value):
            levels_below = 0 if key in _ON_ONE_LINE else levels - 1
            lines.append(f"{json.dumps(key)}: {_laid_out(value[key], step, levels_below)}")
    indented = ("\n" + ",\n".join(lines)).replace("\n", "\n" + step)
    return f"{opening}{indented}\n{closing}"


# Merging a new result into a stored record.


def merged(stored: Record | None, incoming: Record) -> Record:
    """What a record becomes when a result is accepted. Other machines' times stay while they still hold."""
    if stored is None:
        return incoming

    runtimes = {runtime.wheel: runtime for runtime in stored.recipe.runtimes}
    for runtime in incoming.recipe.runtimes:
        runtimes[runtime.wheel] = with_unknown_keys_of(runtimes.get(runtime.wheel), runtime)

    is_the_same = same_subject(stored, incoming)

    def still_holds(entry: MachineEntry) -> bool:
        is_current_runtime = runtimes.get(entry.runtime.wheel, entry.runtime).is_same_as(entry.runtime)
        return is_the_same and _variables_agree(entry, incoming) and is_current_runtime

    earlier = {_class_key(entry): entry for entry in stored.machines}
    machines = {key: entry for key, entry in earlier.items() if still_holds(entry)}
    for entry in incoming.machines:
        machines[_class_key(entry)] = with_unknown_keys_of(earlier.get(_class_key(entry)), entry)

    result = with_unknown_keys_of(_without_keys_of_format_2(stored), incoming)
    pythons = sorted(stored.pythons | incoming.pythons) if incoming.recipe.code else []
    recipe = replace(result.recipe, runtimes=[runtimes[wheel] for wheel in sorted(runtimes)], pythons=pythons or None)
    return replace(result, recipe=recipe, machines=[machines[key] for key in sorted(machines)])


def _class_key(entry: MachineEntry) -> str:
    return json.dumps(to_json(entry.machine_class), sort_keys=True)


def _without_keys_of_format_2(record: Record) -> Record:
    """They said more about its lists of files. Unknown keys are kept for a later release, and these are none of its."""
    code = record.recipe.code
    if not code or code.also_read is None:
        return record
    kept = {key: value for key, value in code.unknown.items() if key not in ("test_files", "untracked", "sources")}
    return replace(record, recipe=replace(record.recipe, code=replace(code, unknown=kept)))


def same_subject(first: Record, second: Record) -> bool:
    """Whether times taken for one record hold for the other, runtimes aside."""
    if first.recipe.digest != second.recipe.digest:
        return False
    if first.recipe.code and second.recipe.code:
        if first.recipe.code.version != second.recipe.code.version:
            return False
        if changes_outside_git(first.recipe.code, second.recipe.code):
            return False
    if first.recipe.options != second.recipe.options or first.workload.digest != second.workload.digest:
        return False
    return not first.machines or any(_variables_agree(entry, second) for entry in first.machines)


def _variables_agree(entry: MachineEntry, record: Record) -> bool:
    """A value that is kept as a digest is often a path, which may rightly differ between machines."""
    for other_entry in record.machines:
        for _, old, new in differences(changes.recorded_in(entry), changes.recorded_in(other_entry)):
            if not (old and new):
                return False
            if not (changes.is_digest(old) or changes.is_digest(new)):
                return False
    return True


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


def conflicting_versions(repository: Repository, path: str | None, marked: str) -> list[str | None]:
    """The ancestor, ours and theirs. git's own are whole; the marked-up text may mix the two sides' lines."""
    if path:
        contents = [repository.read_staged(stage, path) for stage in (1, 2, 3)]
        if not _has_both_sides(contents):
            commits = _merged_commits(repository, path, marked)
            contents = [repository.read(commit, path) if commit else None for commit in commits]
        if _has_both_sides(contents):
            return [None if data is None else json_text(data, path) for data in contents]
    return [None, *_sides_of(marked)]


def _has_both_sides(contents: list[bytes | None]) -> bool:
    """The ancestor, which comes first, is missing if both sides added the file."""
    return bool(contents) and None not in contents[1:]


def _sides_of(marked: str) -> tuple[str, str]:
    """Ours and theirs, from a file with git's conflict markers."""
    ours: list[str] = []
    theirs: list[str] = []
    sides_after = {"<<<<<<<": [ours], "|||||||": [], "=======": [theirs], ">>>>>>>": [ours, theirs]}
    sides = [ours, theirs]
    for line in marked.splitlines(keepends=True):
        if line[:7] in sides_after:
            sides = sides_after[line[:7]]
        else:
            for side in sides:
                side.append(line)
    return "".join(ours), "".join(theirs)


def _merged_commits(repository: Repository, path: str, marked: str) -> list[str]:
    """The ancestor, ours and theirs, of a conflict that was added, or even committed, with its markers still in it."""
    if repository.commit("MERGE_HEAD"):
        parents = ["HEAD", "MERGE_HEAD"]
    else:
        last_change = repository.text("log", "-1", "--format=%H %P", "--", literal(path))
        if not last_change:
            return []
        commit, *parents = last_change.split()
        if len(parents) != 2:
            return []
        committed = json_text(repository.read(commit, path) or b"", path)
        if committed.splitlines() != marked.splitlines():
            return []
    return [repository.text("merge-base", *parents) or "", *parents]


def resolve_conflict(
    ancestor: BaselineFile, ours: BaselineFile, theirs: BaselineFile, is_current: Callable[[Record], bool]
) -> tuple[str, dict[str, Resolution]]:
    """The merged text, and each record of which one side's change was dropped."""
    updates: dict[str, Record | None] = {}
    choices = {}
    for case_id in sorted({*ours, *theirs}):
        original = ancestor.get(case_id)
        our_record = ours.get(case_id)
        their_record = theirs.get(case_id)
        if their_record in (original, our_record):
            continue

        if our_record == original:
            updates[case_id] = their_record
        elif our_record is None or their_record is None:
            updates[case_id] = our_record or their_record
            choices[case_id] = Resolution.OURS_OVER_DELETION if our_record else Resolution.THEIRS_OVER_DELETION
        elif same_subject(our_record, their_record):
            updates[case_id] = merged(our_record, _own_changes(their_record, original, our_record))
        elif our_record.recipe.code and their_record.recipe.code:
            updates[case_id] = _joined(original, our_record, their_record)
            choices[case_id] = Resolution.JOINED
        elif is_current(our_record):
            choices[case_id] = Resolution.BOTH_MATCH if is_current(their_record) else Resolution.OURS
        elif is_current(their_record):
            updates[case_id] = their_record
            choices[case_id] = Resolution.THEIRS
        else:
            choices[case_id] = Resolution.NEITHER_MATCHES
    return ours.with_changes(updates).text, choices


def _joined(original: Record | None, ours: Record, theirs: Record) -> Record:
    """It accepts what either side accepted. Neither side's times hold for the merged code."""
    ancestor = original.lineage if original else Lineage(origin=ours.lineage.origin, level=1.0)
    lineage = ours.lineage.joined(theirs.lineage, ancestor)

    assert ours.recipe.code and theirs.recipe.code
    earlier = original.recipe.code.packages if original and original.recipe.code else {}
    upgraded = {name: package for name, package in theirs.recipe.code.packages.items() if earlier.get(name) != package}
    code = replace(
        ours.recipe.code, commit=None, files={}, also_read=None, packages=ours.recipe.code.packages | upgraded
    )
    return replace(ours, recipe=replace(ours.recipe, code=code), machines=[], lineage=lineage)


def _own_changes(theirs: Record, original: Record | None, ours: Record) -> Record:
    """Their record, without what it only inherited from the ancestor. That would undo our side's changes."""
    if original is None or not same_subject(theirs, original):
        return theirs
    runtimes = [runtime for runtime in theirs.recipe.runtimes if runtime not in original.recipe.runtimes]
    return replace(
        theirs,
        recipe=replace(theirs.recipe, runtimes=runtimes),
        machines=[entry for entry in theirs.machines if entry not in original.machines],
        lineage=ours.lineage if theirs.lineage == original.lineage else theirs.lineage,
    )
