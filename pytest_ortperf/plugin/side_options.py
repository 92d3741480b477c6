"""The user's command applies to every pytest that we start, so that their own options reach the tests.

The parts of it that are named here don't. They start other processes, slow the code down, write the files of the real
run, or choose tests by what earlier runs did.
"""

import os
from collections.abc import Generator
from typing import Any

import pytest

_SWITCHED_OFF = (
    *("lf", "failedfirst", "newfirst", "stepwise", "stepwise_skip", "stepwise_reset", "cacheclear"),
    *("usepdb", "trace", "setupshow", "doctestmodules", "forked", "distload", "looponfail", "memray", "profile"),
    "json_report",
)
_UNSET = (
    *("splits", "group", "log_cli_level", "xmlpath", "htmlpath", "report_log", "allure_report_dir"),
    *("debug", "pastebin"),
    *("benchmark_save", "benchmark_autosave", "benchmark_json", "benchmark_compare_fail", "benchmark_cprofile"),
)
_OVERRIDDEN: dict[str, Any] = {
    **dict.fromkeys(_SWITCHED_OFF, False),
    **dict.fromkeys(_UNSET),
    **dict.fromkeys(("numprocesses", "timeout", "reruns"), 0),
    **{name: [] for name in ("tx", "px", "cov_source", "benchmark_compare", "benchmark_histogram")},
    "dist": "no",
    "capture": "no",
    "no_cov": True,
    "log_file": os.devnull,
    "benchmark_enable": True,
}
# Names that a project's own options are likely to have as well. They are overridden only beside the named option.
_ONLY_BESIDE = {"timeout": "timeout_method", "profile": "profile_svg", "group": "splits"}
# These write pytest's record of failed and new tests.
_UNWANTED_PLUGINS = ("lfplugin", "nfplugin")


class SideOptions:
    """A plugin that overrides those options, in a side or a finder."""

    def __init__(self, folder: str, **more: object) -> None:
        """`folder` is for this process's own files. `more` are further options to override."""
        self._values = {**_OVERRIDDEN, "basetemp": os.path.join(folder, "tmp"), **more}
        self.had_coverage = False
        """Whether the user's own run measures coverage."""

    def _override(self, options: Any) -> None:
        self.had_coverage |= bool(getattr(options, "cov_source", None))
        for name, value in self._values.items():
            if hasattr(options, name) and hasattr(options, _ONLY_BESIDE.get(name, name)):
                setattr(options, name, value)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, None, None]:
        self._override(early_config.known_args_namespace)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, object, object]:
        self._override(config.option)
        return (yield)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        for name in _UNWANTED_PLUGINS:
            plugin = session.config.pluginmanager.get_plugin(name)
            if plugin:
                session.config.pluginmanager.unregister(plugin)
