"""`ortperf init`: setting a project up.

Its files:

    command.py      what is to be written, and writing it
    survey.py       the tests and models that could be gated
    table.py        the settings in pyproject.toml
    installing.py   the commands that install the project in CI
    workflows.py    the CI files, made from those commands and templates/
"""

from pytest_ortperf.cli.init.command import define

__all__ = ["define"]
