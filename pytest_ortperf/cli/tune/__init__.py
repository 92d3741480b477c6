"""`ortperf tune`: finding the fastest configuration of a model or of a test's code, and the file to ship.

Its files:

    arguments.py  what was typed
    tuned.py      what differs between model files and a test's code
    command.py    setting up the search of the `tune` package, and running it
    outcome.py    what a finished search prints and writes
    folder.py     the folder of the results, in which only an earlier search's files are replaced
"""

from pytest_ortperf.cli.tune.command import define

__all__ = ["define"]
