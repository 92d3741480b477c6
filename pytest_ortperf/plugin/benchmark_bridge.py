"""Our cases in pytest-benchmark's table and files.

It has no public way to take samples from outside, so its private session is used, here and nowhere else.
"""

from types import SimpleNamespace

import pytest

from pytest_ortperf.domain.documents import to_json
from pytest_ortperf.plugin.execution import SentResult


def add_case(config: pytest.Config, nodeid: str, sent: SentResult) -> str | None:
    """Returns a notice if pytest-benchmark's internals aren't as we know them."""
    session = getattr(config, "_benchmarksession", None)
    is_off = config.getoption("benchmark_disable", False) and not config.getoption("benchmark_enable", False)
    if session is None or is_off or not sent.samples_ns:
        return None
    case = sent.case
    try:
        from pytest_benchmark.stats import Metadata

        fixture = SimpleNamespace(
            name=sent.name,
            fullname=nodeid,
            group=sent.group,
            param=sent.name.partition("[")[2].removesuffix("]"),
            params={
                "model": case.model,
                "provider": case.provider,
                "threads": case.threads,
                **case.axes,
                **sent.parameters,
            },
            extra_info={
                key: to_json(getattr(case, key)) for key in ("id", "verdict", "method", "ratio", "provider", "runtime")
            }
            | sent.extra_info,
            cprofile_stats=None,
            has_error=False,
        )
        options = {
            "disable_gc": case.sessions is None,
            "timer": "perf_counter",
            "min_rounds": 1,
            "max_time": 0,
            "min_time": 0,
            "warmup": True,
        }
        entry = Metadata(fixture, iterations=1, options=options)
        for sample in sent.samples_ns:
            entry.update(sample / 1e9)
        entry.as_dict()
        session.benchmarks.append(entry)
    except (ImportError, AttributeError, TypeError) as error:
        return f"This version of pytest-benchmark can't list our cases ({error}). The gate is not affected."
    return None


def remove_case(config: pytest.Config, nodeid: str) -> None:
    listed = getattr(getattr(config, "_benchmarksession", None), "benchmarks", [])
    listed[:] = [entry for entry in listed if getattr(entry, "fullname", None) != nodeid]
