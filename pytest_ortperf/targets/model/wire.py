"""Protobuf's wire format, read by seeking, so that weights are stepped over and never loaded."""

import bisect
import os
from collections.abc import Iterator, Mapping
from typing import BinaryIO, NamedTuple

_WINDOW = 1 << 16
_LONGEST_HEADER = 20  # a key and a value, ten bytes each
_LONGEST_TEXT = 1 << 20


class Malformed(Exception):
    pass


class Span(NamedTuple):
    """The bytes of a string, a message, a packed list or a fixed-width number."""

    start: int
    end: int


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        if position >= len(data):
            raise Malformed("it ends in the middle of a number")
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value & (2**64 - 1), position
    raise Malformed("a number is too long")


def _signed(value: int) -> int:
    return value - 2**64 if value >= 2**63 else value


class Reader:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.whole = Span(0, file.seek(0, os.SEEK_END))
        self._window = b""
        self._window_start = 0

    def fields(self, span: Span | int) -> Iterator[tuple[int, Span | int]]:
        """Each field's number, with its value if it is a varint and else its place."""
        position, end = _as_span(span)
        while position < end:
            header = self.data(Span(position, min(position + _LONGEST_HEADER, end)))
            key, used = _varint(header, 0)
            kind = key & 7
            if key < 8 or kind not in (0, 1, 2, 5):
                raise Malformed("it is not protobuf")
            value, used = _varint(header, used) if kind in (0, 2) else (8 if kind == 1 else 4, used)
            position += used
            if kind == 0:
                yield key >> 3, _signed(value)
                continue
            if position + value > end:
                raise Malformed(f"{position + value - end:,} bytes or more are missing from its end")
            yield key >> 3, Span(position, position + value)
            position += value

    def data(self, span: Span | int) -> bytes:
        start, end = _as_span(span)
        if start < self._window_start or end > self._window_start + len(self._window):
            self._file.seek(start)
            self._window, self._window_start = self._file.read(max(end - start, _WINDOW)), start
        return self._window[start - self._window_start : end - self._window_start]

    def text(self, span: Span | int) -> str:
        start, end = _as_span(span)
        return self.data(Span(start, min(end, start + _LONGEST_TEXT))).decode(errors="replace")

    def integers(self, value: Span | int, most: int | None = None) -> list[int]:
        """One entry of a repeated field, packed or not."""
        if isinstance(value, int):
            return [value]
        data = self.data(value if most is None else Span(value.start, min(value.end, value.start + 10 * most)))
        numbers: list[int] = []
        position = 0
        while position < len(data) and len(numbers) != most:
            number, position = _varint(data, position)
            numbers.append(_signed(number))
        return numbers


def _encoded(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, max(1, number.bit_length()), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def encoded_field(number: int, value: bytes | int) -> bytes:
    if isinstance(value, int):
        return _encoded(number << 3) + _encoded(value)
    return _encoded(number << 3 | 2) + _encoded(len(value)) + value


def copy_with_additions(reader: Reader, additions: Mapping[Span, bytes], target: BinaryIO) -> None:
    """Write the whole file, with fields added at the end of these messages, however deep they lie."""
    replaced: list[tuple[Span, bytes]] = []

    def growth(message: Span, inside: list[Span]) -> int:
        """`inside` is in the file's order."""
        grown, starts = 0, [one.start for one in inside]
        for _, value in reader.fields(message) if inside else ():
            if isinstance(value, int):
                continue
            if held := inside[bisect.bisect_left(starts, value.start) : bisect.bisect_right(starts, value.end)]:
                size, more = value.end - value.start, growth(value, [one for one in held if one != value])
                old_length, new_length = _encoded(size), _encoded(size + more)
                replaced.append((Span(value.start - len(old_length), value.start), new_length))
                grown += more + len(new_length) - len(old_length)
        if message in additions:
            replaced.append((Span(message.end, message.end), additions[message]))
        return grown + len(additions.get(message, b""))

    growth(reader.whole, sorted(additions))
    position = 0
    for span, data in [*sorted(replaced, key=lambda one: one[0]), (Span(reader.whole.end, reader.whole.end), b"")]:
        for start in range(position, span.start, _LONGEST_TEXT):
            target.write(reader.data(Span(start, min(span.start, start + _LONGEST_TEXT))))
        target.write(data)
        position = span.end


def _as_span(value: Span | int) -> Span:
    if isinstance(value, int):
        raise Malformed("a number stands where a message belongs")
    return value


def as_integer(value: Span | int) -> int:
    if not isinstance(value, int):
        raise Malformed("a message stands where a number belongs")
    return value
