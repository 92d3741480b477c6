"""The command line of every script, and its `--tiny` run.

A tiny run only shows that a script still works. Three things make it small:

1. The script gives `Parser.run` command lines with the least counts. They run in a temporary folder.
2. `size` picks the small value of each constant that has no flag.
3. commands.py gives the gate and the tuner next to no time, and minilm.py puts a stand-in in place of the hub's model.
"""

import argparse
import contextlib
import os
import shlex
import signal
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TINY_VARIABLE = "BENCHMARKS_TINY"  # tells the neighbour and the crowd
# Known before the arguments are parsed, so that a module's constants can depend on it.
IS_TINY = "--tiny" in sys.argv[1:] or TINY_VARIABLE in os.environ
TINY_NOTICE = "A tiny run only shows that the script works. Its figures mean nothing."

# Some scripts borrow models and projects from tests/.
sys.path.insert(1, str(ROOT))


def size(full, *, tiny):
    return tiny if IS_TINY else full


@contextlib.contextmanager
def temporary_folder():
    with tempfile.TemporaryDirectory() as name:
        yield Path(name).resolve()


class Parser(argparse.ArgumentParser):
    def __init__(self, description=None, **options):
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(description=description, formatter_class=formatter, allow_abbrev=False, **options)

    def run(self, main, *, tiny):
        """Call `main` with the arguments, and exit with what it returns. `tiny` has the command lines of a tiny run."""
        self.add_argument("--tiny", action="store_true", help="only show that the script works; takes nothing else")
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        # Python's own handling would skip the `finally` blocks that end the busy neighbours.
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
        if "--tiny" not in sys.argv[1:]:  # as also when a tiny run starts a script itself
            sys.exit(main(self.parse_args()))

        if sys.argv[1:] != ["--tiny"]:
            self.error("--tiny takes no other arguments, so that its figures can't get among real ones")
        os.environ[TINY_VARIABLE] = "1"
        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # or its threads spin in every process that imports numpy
        print(TINY_NOTICE, flush=True)
        for line in tiny:
            with temporary_folder() as folder, contextlib.chdir(folder):
                status = main(self.parse_args(shlex.split(line)))
            if status:
                sys.exit(status)

    def add_names(self, name, choices):
        """Any number of `choices`. With none, it is all of them."""

        def known(word):
            if word not in choices:
                raise argparse.ArgumentTypeError(f"{word!r} is not one of {', '.join(choices)}")
            return word

        self.add_argument(name, nargs="*", type=known, default=list(choices), help=", ".join(choices))
