"""A candidate as the flags that measure it again, and as the settings or markers that gate it."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytest_ortperf.config.axes import RuntimeSpec
from pytest_ortperf.config.matrix import Case
from pytest_ortperf.config.options import CUSTOM_OPS
from pytest_ortperf.config.project import relative_name
from pytest_ortperf.config.providers import Provider
from pytest_ortperf.config.settings import Settings, toml_lines
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.text import decode, read_bytes
from pytest_ortperf.domain.units import format_fraction
from pytest_ortperf.measure.subjects import Subject
from pytest_ortperf.tune.space import Candidate


def flags(candidate: Candidate, usual: Mapping[str, str]) -> list[str]:
    """The tuner's flags that leave only this candidate's axes. `usual` has the options that it leaves alone."""
    words = [f"--eps={candidate.provider.name}", f"--threads={candidate.threads or 'default'}"]
    for kind, settings in (("option", dict(usual) | candidate.settings("option")), ("env", candidate.settings("env"))):
        words += [f"--{kind}={key}=" + value.replace(",", "\\,") for key, value in settings.items()]
    if candidate.callers > 1:
        words.append(f"--callers={candidate.callers}")
    return words


def model_entry(
    model: str, candidate: Candidate, subject: Subject, case: Case, settings: Settings, usual: Mapping[str, str]
) -> dict[str, Any]:
    """The settings that run this candidate on the workload of `case`. `usual` has the options that it leaves alone."""
    # What the project sets for all its models would hold for this one too.
    reset = {key: usual[key] for key in settings.file_axes.options if key in usual}
    options = {key: value.splitlines() if key == CUSTOM_OPS else value for key, value in subject.options.items()}
    return {
        "path": model,
        "eps": [candidate.provider.name],
        "threads": [candidate.threads or "default"],
        "runtime": _runtime_setting(candidate.runtime),
        "callers": candidate.callers if candidate.callers > 1 else None,
        "inputs": [relative_name(path, settings.root) or path.as_posix() for path in case.rules.inputs],
        "option": reset | options,
        "env": {name: value or "" for name, value in subject.env.items()},
        "dim": dict(case.dims),
        "shape": {name: "x".join(map(str, shape)) for name, shape in case.rules.shape.items()},
    }


def entry_of_shapes(feed: Mapping[str, Any]) -> dict[str, Any]:
    """For a file that the reference's inputs, dims and shapes don't fit. `feed` is one that it was timed on."""
    shapes = {name: "x".join(map(str, value.shape)) for name, value in feed.items() if getattr(value, "ndim", 0)}
    return {"inputs": None, "dim": None, "shape": shapes}


def limits_entry(objective: str, latency_limit_ms: float | None, on_outputs: Mapping[Metric, float]) -> dict[str, Any]:
    """The settings that gate what was tuned for."""
    tolerance = {metric.value: format_fraction(limit, digits=6) for metric, limit in on_outputs.items()}
    if objective != "median":
        tolerance[objective] = "10%"
    budget = {}
    if latency_limit_ms:
        budget["p99"] = f"{latency_limit_ms:f}".rstrip("0").rstrip(".") + "ms"
    return {"tolerance": tolerance, "budget": budget}


def lines_to_add(entry: Mapping[str, Any], root: Path) -> str | None:
    """For the end of pyproject.toml. None if it is written so that no entry can follow."""
    path = root / "pyproject.toml"
    text = decode(read_bytes(path), path, "utf-8-sig") if path.is_file() else ""
    # TOML can't extend a list that was written on one line. So the key's other spelling may be needed.
    for key in ("models", "model"):
        lines = toml_lines(f"[[tool.ortperf.{key}]]", entry).rstrip()
        try:
            tomllib.loads(f"{text}\n{lines}")
        except tomllib.TOMLDecodeError:
            continue
        return lines
    return None


def _runtime_setting(runtime: RuntimeSpec) -> str | None:
    """None where the gate finds it by itself: this environment, or a runtime that its provider is tied to."""
    if runtime.name:
        return None if runtime.eps else runtime.name
    return str(runtime) if runtime.install or runtime.python else None


def gate_markers(candidate: Candidate, subject: Subject, own_provider: Provider) -> str:
    """The markers that force this configuration on a test's code, which by itself chooses `own_provider`."""
    markers = []
    if candidate.provider != own_provider or own_provider.is_accelerator:
        markers.append(f"ort_eps({candidate.provider.name!r})")
    if subject.threads:
        markers.append(f"ort_threads({subject.threads})")
    if subject.options:
        markers.append(f"ort_options({dict(subject.options)!r})")
    if candidate.settings("env"):
        markers.append(f"ort_env(**{candidate.settings('env')!r})")
    return "\n".join(f"@pytest.mark.{marker}" for marker in markers)
