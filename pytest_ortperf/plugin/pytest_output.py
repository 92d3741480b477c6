"""Adjustments to what pytest itself prints about our cases."""

from collections.abc import Mapping
from typing import Any


def start_line_of_a_hub_model(reporter: Any, nodeid: str) -> None:
    """pytest takes an id for a path, and would print hf://owner as hf:/owner."""
    if "://" not in nodeid or "::" in nodeid or reporter.showlongtestinfo or not reporter.showfspath:
        return
    reporter.write_ensure_prefix(f"{nodeid} ")
    reporter.currentfspath = reporter.config.rootpath / nodeid


def prints_failures(reporter: Any) -> bool:
    return reporter.config.option.tbstyle not in ("no", "line") and not reporter.no_summary


def shorten_failures(reporter: Any, verdicts: Mapping[str, str]) -> None:
    """In CI, pytest's list of failed tests would repeat each whole message. `verdicts` is by node id.

    This is for the summary alone. JUnit and other plugins have had the reports by then.
    """
    for report in reporter.stats.get("failed", ()):
        crash = getattr(report.longrepr, "reprcrash", None)
        if crash and report.when == "call" and report.nodeid in verdicts:
            crash.message = f"{verdicts[report.nodeid]} (details {'above' if prints_failures(reporter) else 'below'})"
