"""Collects the tests that its arguments name, and saves their cases of code in a file. It runs as a main module."""

import pickle
import sys
from collections.abc import Generator
from pathlib import Path

import pytest


class Finder:
    def __init__(self, answer: Path) -> None:
        self._answer = answer

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        config.option.collectonly = True  # and not as an argument, since the sides get the same ones
        return (yield)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        from pytest_ortperf.plugin.code_items import test_of
        from pytest_ortperf.plugin.collection import IDENTITY
        from pytest_ortperf.targets.code.finding import FoundTest

        ours = [item for item in session.items if IDENTITY in item.stash and item.stash[IDENTITY].case.is_code]
        found = [FoundTest(item.nodeid, item.stash[IDENTITY].case, test_of(item)) for item in ours]
        self._answer.write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    sys.exit(pytest.main(sys.argv[2:], [Finder(Path(sys.argv[1]))]))
