"""The contents of one baseline file. Records that aren't changed keep their bytes, however they were laid out."""

import copy
import functools
import json
import re
from collections.abc import Iterator, Mapping

import msgspec
from msgspec import Raw

from pytest_ortperf.domain.documents import from_json, to_json
from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.records import Record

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
