"""Reading the words of the `ortperf` command, and running what they name.

Each command is the module of its name in this package. Its `define` adds its arguments to a parser, and sets `run` to
a function that takes them. That returns the exit status, or None for 0.
"""

import argparse
import importlib
import sys
from importlib.metadata import version
from typing import NoReturn

from pytest_ortperf.domain.errors import OrtperfError, UsageError
from pytest_ortperf.domain.text import inert

_COMMANDS = {
    "init": "set a project up: its settings, its baselines and its CI workflow",
    "doctor": "check this machine: runtimes, providers, cores, and the smallest slowdown it can catch",
    "runtimes": "prepare, list or remove the cached builds of onnxruntime",
    "baselines": "list, diff, accept, propose, merge or prune baselines",
    "tune": "find the fastest configuration of a model or of a test's code, and the model file to ship",
    "capture": "run a Python program, and save a sample of what it feeds its models",
    "report": "make Markdown, HTML, CSV or GitLab's code quality report from JSON reports",
    "comment": "in CI, keep one comment on the pull request up to date with a report",
    "history": "each case's latency over the git history of its baseline",
    "bisect": "find the commit, or the release of a package, that slowed a model or a test",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def run(words: list[str]) -> int:
    parser = _parser_for(words)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        arguments = parser.parse_args(words or ["--help"])
        return int(arguments.run(arguments) or 0)
    except BrokenPipeError:
        return 0
    except (OrtperfError, OSError) as error:
        print(inert(f"ortperf: {error}"), file=sys.stderr)
        return 4 if isinstance(error, UsageError) else 1


def _parser_for(words: list[str]) -> argparse.ArgumentParser:
    """Only the command that the words name is imported, which keeps start-up fast."""
    parser = _Parser(prog="ortperf", description="What pytest-ortperf does outside a test run.")
    parser.add_argument("--version", action="version", version=f"pytest-ortperf {version('pytest-ortperf')}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, text in _COMMANDS.items():
        sentence = text[0].upper() + text[1:] + "."
        subparser = commands.add_parser(name, help=text, description=sentence, allow_abbrev=False)
        if words and words[0] == name:
            importlib.import_module(f"{__package__}.{name}").define(subparser)
    return parser
