"""The `ortperf` command. It imports nearly nothing until it can catch Ctrl-C."""

import sys


def main(words: list[str] | None = None) -> int:
    """Exits as pytest does: 1 for a failure, 4 for bad usage, and 130 when interrupted."""
    try:
        from pytest_ortperf.cli.commands import run

        return run(sys.argv[1:] if words is None else words)
    except KeyboardInterrupt:
        return 130
