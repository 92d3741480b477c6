"""The text of a baseline file. Records that aren't changed keep their bytes, however they were laid out."""

import copy
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from pytest_ortperf.domain.errors import UsageError
from pytest_ortperf.domain.results import Json
from pytest_ortperf.store import records

FORMAT = 1
MOST_BYTES = 64 << 20
_EMPTY = f'{{\n  "format": {FORMAT},\n  "cases": {{}}\n}}\n'
_SPACE = re.compile(r"[ \t\r\n]*")
_CONFLICT = re.compile(r"^<{7}(?: |\r?$)", re.MULTILINE)
_DECODER = json.JSONDecoder()


class _Member(NamedTuple):
    """Values are decoded when asked for. Keeping thousands alive would slow every garbage collection."""

    start: int
    """Of its key."""
    value_start: int
    end: int


def has_conflict(text: str) -> bool:
    return "<<<<<<<" in text and _CONFLICT.search(text) is not None


class BaselineText:
    def __init__(self, text: str | None, name: str) -> None:
        """`text` is None for a file that isn't there; `name` is for messages."""
        self.name = name
        self.text = _EMPTY if text is None else text
        self._cases: dict[str, _Member] = {}
        if has_conflict(self.text):
            raise UsageError(f"The baseline {name} has a git conflict in it. Run `ortperf baselines merge`.")
        top: dict[str, _Member] = {}
        try:
            if self._skip(self._read_object(self._skip(0), top)) != len(self.text):
                raise ValueError("there is text after its end")
        except (ValueError, RecursionError) as error:
            raise self._damaged(str(error) if self.text.strip() else "it is empty") from None
        version = self._value(top["format"]) if "format" in top else None
        if type(version) is not int or version < 1:
            raise self._damaged("it has no format number")
        if version > FORMAT:
            raise UsageError(
                f"The baseline {name} has format {version}, and this release reads up to {FORMAT}. "
                "Upgrade pytest-ortperf."
            )
        if "cases" not in top or not self.text.startswith("{", top["cases"].value_start):
            raise self._damaged("it has no cases")
        self._cases_start, self._cases_end = top["cases"].value_start + 1, top["cases"].end - 1

    def __iter__(self) -> Iterator[str]:
        return iter(self._cases)

    def __contains__(self, case_id: str) -> bool:
        return case_id in self._cases

    def get(self, case_id: str) -> Json | None:
        """Records are checked as they are asked for: a file may hold thousands."""
        if case_id not in self._cases:
            return None
        record: Json = self._value(self._cases[case_id])
        if fault := records.fault_in(record):
            raise self._damaged(f"in {case_id}, {fault}")
        return record

    def all(self) -> dict[str, Json]:
        return {case_id: record for case_id in self if (record := self.get(case_id))}

    def with_changes(self, changes: Mapping[str, Json | None]) -> "BaselineText":
        """With these records set, or removed where None. It isn't parsed again: that is slow for a large file."""
        newline = "\r\n" if "\r\n" in self.text else "\n"
        indented = re.search(r'\n([ \t]+)"', self.text)
        step = indented[1] if indented else "  "
        pieces = {
            case_id: (self.text[member.start : member.value_start], self.text[member.value_start : member.end])
            for case_id, member in self._cases.items()
        }
        for case_id, record in changes.items():
            if record is None:
                pieces.pop(case_id, None)
            elif case_id not in self._cases or self._value(self._cases[case_id]) != record:
                body = json.dumps(record, indent=step, sort_keys=True, allow_nan=False)
                pieces[case_id] = f"{json.dumps(case_id)}: ", body.replace("\n", newline + step * 2)
        changed = copy.copy(self)
        changed._cases = {}
        parts: list[str] = []
        end = self._cases_start
        for case_id, (key, value) in sorted(pieces.items()):
            lead = f"{',' if parts else ''}{newline}{step * 2}"
            start = end + len(lead)
            end = start + len(key) + len(value)
            changed._cases[case_id] = _Member(start, start + len(key), end)
            parts += [lead, key, value]
        changed._cases_end = end + len(newline + step)
        changed.text = "".join([self.text[: self._cases_start], *parts, newline, step, self.text[self._cases_end :]])
        return changed

    def reads(self, text: str | None) -> bool:
        return self.text == (_EMPTY if text is None else text)

    def _value(self, member: _Member) -> Any:
        return _DECODER.raw_decode(self.text, member.value_start)[0]

    def _damaged(self, cause: str) -> UsageError:
        return UsageError(
            f"The baseline {self.name} is damaged: {cause}. Restore it from git, "
            "or delete it and run with --ort-update."
        )

    def _skip(self, position: int) -> int:
        match = _SPACE.match(self.text, position)
        return match.end() if match else position

    def _expect(self, characters: str, position: int) -> int:
        if not self.text.startswith(tuple(characters), position):
            raise json.JSONDecodeError(f"Expecting {' or '.join(characters)}", self.text, position)
        return position + 1

    def _read_object(self, position: int, members: dict[str, _Member]) -> int:
        """Like json.loads, for one object, but noting where each member lies. Returns where it ends."""
        position = self._skip(self._expect("{", position))
        while not self.text.startswith("}", position):
            self._expect('"', position)
            key, after = _DECODER.raw_decode(self.text, position)
            after = self._skip(self._expect(":", self._skip(after)))
            if key in members:
                raise ValueError(f"{key} is in it twice")
            if members is not self._cases and key == "cases" and self.text.startswith("{", after):
                end = self._read_object(after, self._cases)
            else:
                end = _DECODER.raw_decode(self.text, after)[1]
            members[key] = _Member(position, after, end)
            position = self._skip(end)
            if not self.text.startswith("}", position):
                position = self._skip(self._expect(",", position))
        return position + 1


def conflict_sides(text: str) -> tuple[str, str]:
    """Ours and theirs, from a file with git's conflict markers."""
    sides: tuple[list[str], list[str]] = ([], [])
    keeping = {"<<<<<<<": (0,), "|||||||": (), "=======": (1,), ">>>>>>>": (0, 1)}
    into: tuple[int, ...] = (0, 1)
    for line in text.splitlines(keepends=True):
        if line[:7] in keeping:
            into = keeping[line[:7]]
        else:
            for index in into:
                sides[index].append(line)
    return "".join(sides[0]), "".join(sides[1])
