"""Reading text files, and showing text that we didn't write."""

import json
import os
import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from pytest_ortperf.domain.errors import UsageError

MOST_LISTED = 3
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_PLAIN_ON_WINDOWS = re.compile(r"[\w=./\\:+-]+", re.ASCII)
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# A URL's user and password, or a token in their place. A password may hold any character, even a slash or an @.
_CREDENTIALS = re.compile(r"(?<=://)(?:[^\s/:@]*:(?!\d+/)\S*|(?!git@)[^\s/:@]+)@")
_QUERY = re.compile(r"(://[^\s?]*\?)[^\s'\"#]+")
# How a line gives a command to GitHub Actions, and how any text gives one to GitHub, Azure Pipelines or TeamCity.
_GITHUB_COMMAND = re.compile(r"(?m)^(\s*):(?=:)")
_SERVICE_COMMAND = re.compile(r"##(?=(vso|teamcity)?\[)", re.IGNORECASE)


def decode(data: bytes, name: object, encoding: str) -> str:
    """`name` says which file it is, for the message."""
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        raise UsageError(
            f"{name} is not valid {error.encoding.upper()}: see byte {error.start:,}. Save it as UTF-8."
        ) from None


def json_text(data: bytes, name: object) -> str:
    """The text of a JSON file, in any of the encodings that `json.loads` takes."""
    return decode(data, name, json.detect_encoding(data))


def read_bytes(path: Path, limit_bytes: int = 256 << 20) -> bytes:
    try:
        if path.stat().st_size > limit_bytes:
            raise UsageError(
                f"{path} is larger than the limit of {limit_bytes >> 20} MiB. Check that it is the right file."
            )
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"Can't read {path}: {error.strerror}. Check the path and its permissions.") from None


def read_json(path: Path, remedy: str) -> object:
    """`remedy` is the advice for a file that isn't JSON."""
    try:
        return json.loads(json_text(read_bytes(path), path))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}. {remedy}") from None


def one_line(text: str) -> str:
    """Text that can't move the cursor or start a line of its own."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def inert(text: str) -> str:
    """Lines that neither a terminal nor a CI service takes for a command."""
    lines = "\n".join(map(one_line, text.split("\n")))
    return _SERVICE_COMMAND.sub("## ", _GITHUB_COMMAND.sub(r"\1: ", lines))


def inert_line(text: str) -> str:
    return inert(one_line(text))


def without_secrets(text: str) -> str:
    """With the credentials and the query of each URL hidden. A signed URL has its secret in the query."""
    return _QUERY.sub(r"\1***", _CREDENTIALS.sub("***@", text))


def last_lines(output: str, count: int = 6, width: int = 700) -> str:
    """The end of another program's output, without its colours."""
    lines = [line.strip() for line in _COLOUR.sub("", output).splitlines() if line.strip()]
    return "\n".join(one_line(without_secrets(line)[-width:]) for line in lines[-count:])


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(names: Sequence[str]) -> str:
    """The first few, and how many more there are."""
    more = f" and {len(names) - MOST_LISTED:,} more" if len(names) > MOST_LISTED else ""
    return ", ".join(names[:MOST_LISTED]) + more


def shell_command(words: Iterable[str]) -> str:
    """A command to show to the user. It holds no secret and no control character."""
    return " ".join(map(_windows_word if os.name == "nt" else _posix_word, map(without_secrets, words)))


def _posix_word(word: str) -> str:
    if not _CONTROL.search(word):
        return shlex.quote(word)
    escaped = word.replace("\\", "\\\\").replace("'", "\\'")
    return "$'" + _CONTROL.sub(lambda match: "".join(f"\\{byte:03o}" for byte in os.fsencode(match[0])), escaped) + "'"


def _windows_word(word: str) -> str:
    """Double quotes are the only ones that both cmd and PowerShell take."""
    if _PLAIN_ON_WINDOWS.fullmatch(word):
        return word
    # A doubled quote stands for one in both. A program's own parser wants backslashes before a quote doubled.
    return '"' + re.sub(r'(\\+)(?="|$)', r"\1\1", one_line(word)).replace('"', '""') + '"'
