"""Reading text as people save it, and showing text that we didn't write."""

import codecs
import os
import re
import shlex
import subprocess
from collections.abc import Iterable
from pathlib import Path

from pytest_ortperf.domain.errors import UsageError

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def decode(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark; else Windows' "ANSI"."""
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif data[1:2] == b"\0":
        encoding = "utf-16-le"
    elif data[:1] == b"\0":
        encoding = "utf-16-be"
    else:
        encoding = "utf-8"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
    return text.lstrip("\ufeff")


def read_text(path: Path, limit_bytes: int = 256 << 20) -> str:
    try:
        if path.stat().st_size > limit_bytes:
            raise UsageError(
                f"{path} is larger than the limit of {limit_bytes >> 20} MiB. Check that it is the right file."
            )
        return decode(path.read_bytes())
    except OSError as error:
        raise UsageError(f"Can't read {path}: {error.strerror}. Check the path and its permissions.") from None


def one_line(text: str) -> str:
    """Text that can't move the cursor or start a line of its own."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def last_lines(output: str, count: int = 6, width: int = 700) -> str:
    """The end of another program's output, without its colours."""
    lines = [line.strip() for line in _COLOUR.sub("", output).splitlines() if line.strip()]
    return "\n".join(one_line(line[-width:]) for line in lines[-count:])


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def shell_command(words: Iterable[str]) -> str:
    return subprocess.list2cmdline(list(words)) if os.name == "nt" else shlex.join(words)
