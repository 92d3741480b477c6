"""What a finished search hands over.

There is an `Entry` of latencies.json for each candidate. A candidate can also be written as things to run: a Python
program, a command of the tuner, and the settings or markers that gate it.
"""

import ast
import hashlib
import math
import re
import statistics
from collections.abc import Callable, Mapping
from importlib import resources
from pathlib import Path

from msgspec import Struct

from pytest_ortperf.config.axes import RuntimeSpec
from pytest_ortperf.config.options import CUSTOM_OPS
from pytest_ortperf.config.providers import CPU, TENSORRT, Provider
from pytest_ortperf.config.settings import toml_lines
from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.statistics import quantile
from pytest_ortperf.domain.text import one_line
from pytest_ortperf.domain.units import rounded
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.environments.providers import binder_for, session_spec
from pytest_ortperf.environments.virtualenvs import TENSORRT_LIBRARIES
from pytest_ortperf.measure.alone import Needs, run_alone
from pytest_ortperf.measure.subjects import Subject
from pytest_ortperf.system import host
from pytest_ortperf.targets.model.subject import ModelSubject, take_profiles
from pytest_ortperf.tune.search import Tuning
from pytest_ortperf.tune.space import Candidate
from pytest_ortperf.worker.messages import SessionSpec

# A candidate as a Python program


_RUN = """
def run(session, feed):
    return session.run(None, feed)
"""
_RUN_BOUND = """
{source}


def run(session, feed):
    return {binder}(session, feed, {device!r}, {device_id})
"""
_MAIN = """
if __name__ == "__main__":
    session = create_session()
    print("Running on", session.get_providers()[0])
"""
_TRY_FEED = """\
    with np.load(os.path.join(os.path.dirname(os.path.abspath(__file__)), "inputs.npz")) as saved:
        feed = {{name: saved[f"arr_{{index}}"] for index, name in enumerate({names!r})}}
    for output, value in zip(session.get_outputs(), run(session, feed)):
        print(output.name, getattr(value, "shape", type(value).__name__))
"""


def python_source(subject: Subject, model: Path, title: str, input_names: list[str] | None) -> str:
    """A program that stands alone. With `input_names`, it also runs the inputs.npz beside it."""
    spec = session_spec(subject.runtime, subject.provider, subject.options, subject.threads, subject.env)
    lines = [f"# {one_line(title)}", f"# Measured on {subject.runtime.label}.", "import os", ""]
    lines.append('os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")')
    for name, value in subject.env.items():
        lines.append(f"os.environ.pop({name!r}, None)" if value is None else f"os.environ[{name!r}] = {value!r}")

    lines.append("")
    if input_names is not None:
        lines.append("import numpy as np")
    lines.append("import onnxruntime as ort")
    if spec["plugin"]:
        lines.append(f"import {spec['plugin']} as plugin")
    lines += ["", f"MODEL = {str(model)!r}"]
    if spec["plugin"]:
        lines += ["", "ort.register_execution_provider_library(plugin.__name__, plugin.get_library_path())"]

    lines += ["", "", "def create_session(model=MODEL):"]
    lines += [f"    {line}" for line in _body_of_create_session(subject, spec)]
    lines.append("")

    binder = binder_for(spec)
    if binder:
        source = _source_of(binder)
        lines.append(
            _RUN_BOUND.format(source=source, binder=binder, device=spec["device"], device_id=spec["device_id"])
        )
    else:
        lines.append(_RUN)
    lines.append(_MAIN if input_names is None else _MAIN + _TRY_FEED.format(names=input_names))
    return "\n".join(lines)


def _body_of_create_session(subject: Subject, spec: SessionSpec) -> list[str]:
    body = []
    libraries = subject.runtime.facts.libraries
    if spec["preload"] and libraries:
        body.append("ort.preload_dlls()")
    if subject.provider == TENSORRT and libraries.keys() & TENSORRT_LIBRARIES:
        body.append("import tensorrt_libs  # which loads them")

    body.append("options = ort.SessionOptions()")
    for name, value in spec["attributes"].items():
        if isinstance(value, list):  # a member of an enum
            body.append(f"options.{name} = ort.{'.'.join(value)}")
        else:
            body.append(f"options.{name} = {value!r}")
    body += [f"options.add_session_config_entry({key!r}, {value!r})" for key, value in spec["entries"].items()]
    body += [f"options.register_custom_ops_library({path!r})" for path in spec["custom_ops"]]

    if spec["plugin"]:
        body += [
            "devices = [device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name()]",
            f"options.add_provider_for_devices([devices[{spec['device_id']}]], {spec['providers'][0][1]!r})",
            "session = ort.InferenceSession(model, options)",
        ]
    else:
        providers = [(name, options) if options else name for name, options in spec["providers"]]
        body.append(f"session = ort.InferenceSession(model, options, providers={providers!r})")

    if subject.provider.is_accelerator:
        complaint = f"{subject.provider.full_name} isn't in use. This was tuned on {subject.runtime.label}."
        body += [f"if session.get_providers()[0] == {CPU.full_name!r}:", f"    raise RuntimeError({complaint!r})"]
    body.append("return session")
    return body


def _source_of(binder: str) -> str:
    """The very function that was timed, without its types. Its module imports onnxruntime, so it is only read."""
    module = ast.parse(resources.files("pytest_ortperf.worker").joinpath("bound.py").read_bytes())
    function = next(node for node in module.body if isinstance(node, ast.FunctionDef) and node.name == binder)
    function.returns = None
    for argument in function.args.args:
        argument.annotation = None
    return ast.unparse(function)


# A candidate as flags, settings and markers


def flags(candidate: Candidate, usual: Mapping[str, str]) -> list[str]:
    """The tuner's flags that leave only this candidate's axes. `usual` has the options that it leaves alone."""
    words = [f"--eps={candidate.provider.name}", f"--threads={candidate.threads or 'default'}"]
    for kind, settings in (("option", dict(usual) | candidate.settings("option")), ("env", candidate.settings("env"))):
        words += [f"--{kind}={key}=" + value.replace(",", "\\,") for key, value in settings.items()]
    if candidate.callers > 1:
        words.append(f"--callers={candidate.callers}")
    return words


def gate_settings(
    candidate: Candidate,
    subject: Subject,
    model: str,
    dims: dict[str, int],
    shapes: dict[str, str],
    inputs: list[Path],
    objective: str,
    latency_limit_ms: float | None,
) -> str:
    """The lines of pyproject.toml that gate this configuration."""
    options = {key: value.splitlines() if key == CUSTOM_OPS else value for key, value in subject.options.items()}
    settings = {
        "models": [model],
        "eps": [candidate.provider.name],
        "threads": [candidate.threads or "default"],
        "runtime": _runtime_setting(candidate.runtime),
        "callers": candidate.callers if candidate.callers > 1 else None,
        "inputs": [path.as_posix() for path in inputs],
        "option": options,
        "env": {name: value or "" for name, value in subject.env.items()},
        "dim": dims,
        "shape": shapes,
    }
    if objective != "median":
        settings["tolerance"] = {objective: "10%"}
    if latency_limit_ms:
        number = f"{latency_limit_ms:f}".rstrip("0").rstrip(".")
        settings["budget"] = {"p99": f"{number}ms"}
    return toml_lines("[tool.ortperf]", settings).rstrip()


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


# The entries of latencies.json


# File systems allow 255 bytes, and a prefix and a suffix are added.
_LONGEST_NAME = 150


class CodeSnippet(Struct):
    execution_provider: str
    environment_variables: dict[str, str]
    code: str


class Entry(Struct, omit_defaults=True, kw_only=True):
    """One configuration in latencies.json. docs/tuner.md describes the fields."""

    name: str
    command: str
    avg: float | None = None
    median: float | None = None
    p90: float | None = None
    p95: float | None = None
    p99: float | None = None
    throughput: float | None = None
    low: float | None = None
    high: float | None = None
    configuration: str
    processes: int | None = None
    recommended: bool | None = None
    tied: bool | None = None
    defaults: bool | None = None
    within_limit: bool | None = None
    code_snippet: CodeSnippet | None = None
    cpu_usage: float | None = None
    gpu_usage: float | None = None
    memory_util: float | None = None
    profile_error: str | None = None
    result: str | None = None
    error: str | None = None


def file_stem(name: str) -> str:
    """A name that every file system takes. It is the candidate's `name` in latencies.json too."""
    plain = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)
    if len(plain) <= _LONGEST_NAME and plain == name.replace(":", "_"):
        return plain
    return f"{plain[:_LONGEST_NAME]}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:6]}"


def entries(tuning: Tuning, objective: str, command: Callable[[Candidate], str]) -> dict[Candidate, Entry]:
    """Best first. Times are corrected for the machine's drift from one heat to the next."""
    ranking = tuning.ranking
    by_candidate = {}
    for candidate in ranking.ranked():
        cost = ranking.cost_ms(candidate)
        observations = ranking.seen(candidate)
        times = sorted(time * cost / seen.cost_ms for seen in observations for time in seen.times_ms)
        margin = ranking.margin(candidate)
        bounds = [cost * math.exp(-margin), cost * math.exp(margin)]
        if objective == "throughput":
            bounds = [1000 / bound for bound in bounds]
        low, high = sorted(map(rounded, bounds))
        by_candidate[candidate] = Entry(
            name=file_stem(candidate.name),
            command=command(candidate),
            avg=rounded(cost if objective == "median" else statistics.fmean(times)),
            median=rounded(quantile(times, 0.5)),
            p90=rounded(quantile(times, 0.9)),
            p95=rounded(quantile(times, 0.95)),
            p99=rounded(cost) if objective == "p99" else None,
            throughput=rounded(1000 / cost) if objective == "throughput" else None,
            low=low,
            high=high,
            configuration=candidate.name,
            processes=len(observations),
            recommended=candidate == tuning.pick,
            tied=candidate in tuning.ties,
            defaults=candidate == tuning.defaults,
            within_limit=ranking.overshoot(candidate) == 1,
        )
    for candidate, cause in ranking.failures.items():
        by_candidate[candidate] = Entry(
            name=file_stem(candidate.name),
            command=command(candidate),
            configuration=candidate.name,
            result="error",
            error=str(cause),
        )
    return by_candidate


def code_snippet(subject: Subject, model: Path, candidate: Candidate) -> CodeSnippet:
    variables = {name: value for name, value in subject.env.items() if value is not None}
    return CodeSnippet(candidate.provider.full_name, variables, python_source(subject, model, candidate.name, None))


def look_closer(machine: Machine, subject: ModelSubject, entry: Entry, profile_path: Path) -> list[list[object]]:
    """Adds to the entry the share of the machine that it uses. Returns a table of where the time goes."""
    try:
        figures = run_alone(machine, subject, Needs(is_brief=True)).figures
        nodes = take_profiles(machine, [subject], [profile_path], most_turns=1)[0].nodes
    except OrtperfError as error:
        entry.profile_error = str(error)
        return []
    entry.cpu_usage = rounded(min(1, figures.get(Metric.CPU, 100) / 100 / host.usable_cores()))
    entry.gpu_usage = rounded(figures.get(Metric.GPU, 0) / 100)
    entry.memory_util = rounded(figures.get(Metric.MEMORY, 0) / host.total_memory())

    slowest_first = sorted(nodes, key=lambda node: -statistics.median(node.turns_us))
    return [
        [node.name, node.op, node.provider, round(node.runs, 2), round(statistics.median(node.turns_us), 1)]
        for node in slowest_first
    ]
