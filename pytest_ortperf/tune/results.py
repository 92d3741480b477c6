"""A finished search as a document, with a closer look at the best few."""

import ast
import hashlib
import math
import re
import statistics
from collections.abc import Callable, Mapping
from importlib import resources
from pathlib import Path

from msgspec import Struct

from pytest_ortperf.config.options import CUSTOM_OPS
from pytest_ortperf.config.providers import CPU, TENSORRT, Provider
from pytest_ortperf.config.settings import lines_of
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

# A configuration as things to run: Python, a tuner command, and settings for the gate.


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
    lines += ["", *(["import numpy as np"] if input_names is not None else []), "import onnxruntime as ort"]
    lines += [
        *([f"import {spec['plugin']} as plugin"] if spec["plugin"] else []),
        "",
        f"MODEL = {str(model)!r}",
    ]
    body = ["ort.preload_dlls()"] if spec["preload"] and subject.runtime.facts.libraries else []
    if subject.provider == TENSORRT and subject.runtime.facts.libraries.keys() & TENSORRT_LIBRARIES:
        body.append("import tensorrt_libs  # which loads them")
    body.append("options = ort.SessionOptions()")
    for name, item in spec["attributes"].items():
        body.append(f"options.{name} = " + (f"ort.{'.'.join(item)}" if isinstance(item, list) else repr(item)))
    body += [f"options.add_session_config_entry({key!r}, {value!r})" for key, value in spec["entries"].items()]
    body += [f"options.register_custom_ops_library({path!r})" for path in spec["custom_ops"]]
    if spec["plugin"]:
        lines += ["", "ort.register_execution_provider_library(plugin.__name__, plugin.get_library_path())"]
        body += [
            "devices = [device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name()]",
            f"options.add_provider_for_devices([devices[{spec['device_id']}]], {spec['providers'][0][1]!r})",
            "session = ort.InferenceSession(model, options)",
        ]
    else:
        providers = [(name, own) if own else name for name, own in spec["providers"]]
        body.append(f"session = ort.InferenceSession(model, options, providers={providers!r})")
    if subject.provider.is_accelerator:
        complaint = f"{subject.provider.full_name} isn't in use. This was tuned on {subject.runtime.label}."
        body += [f"if session.get_providers()[0] == {CPU.full_name!r}:", f"    raise RuntimeError({complaint!r})"]
    body.append("return session")
    lines += ["", "", "def create_session(model=MODEL):", *(f"    {line}" for line in body), ""]
    binder = binder_for(spec)
    lines.append(_RUN_BOUND.format(**{**spec, "binder": binder}, source=_source_of(binder)) if binder else _RUN)
    lines.append(_MAIN + ("" if input_names is None else _TRY_FEED.format(names=input_names)))
    return "\n".join(lines)


def _source_of(binder: str) -> str:
    """The very function that was timed, without its types. Its module imports onnxruntime, so it is only read."""
    module = ast.parse(resources.files("pytest_ortperf.worker").joinpath("bound.py").read_bytes())
    function = next(node for node in module.body if isinstance(node, ast.FunctionDef) and node.name == binder)
    function.returns = None
    for argument in function.args.args:
        argument.annotation = None
    return ast.unparse(function)


def flags(candidate: Candidate, usual: Mapping[str, str]) -> list[str]:
    """The tuner's flags that leave only this candidate's axes. `usual` has the options that it leaves alone."""
    words = [f"--eps={candidate.provider.name}", f"--threads={candidate.threads or 'default'}"]
    for kind, settings in (("option", dict(usual) | candidate.settings("option")), ("env", candidate.settings("env"))):
        words += [f"--{kind}={key}=" + value.replace(",", "\\,") for key, value in settings.items()]
    return words + ([f"--callers={candidate.callers}"] if candidate.callers > 1 else [])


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
    runtime = candidate.runtime
    limit = latency_limit_ms and f"{latency_limit_ms:f}".rstrip("0").rstrip(".") + "ms"
    settings = {
        "models": [model],
        "eps": [candidate.provider.name],
        "threads": [candidate.threads or "default"],
        "runtime": (not runtime.eps and runtime.name)
        if runtime.name
        else (runtime.install or runtime.python) and str(runtime),
        "callers": candidate.callers > 1 and candidate.callers,
        "inputs": [path.as_posix() for path in inputs],
        "option": {key: one.splitlines() if key == CUSTOM_OPS else one for key, one in subject.options.items()},
        "env": {name: value or "" for name, value in subject.env.items()},
        "dim": dims,
        "shape": shapes,
        "tolerance": objective != "median" and {objective: "10%"},
        "budget": limit and {"p99": limit},
    }
    return lines_of("[tool.ortperf]", settings).rstrip()


def gate_markers(candidate: Candidate, subject: Subject, own: Provider) -> str:
    """The markers that force this configuration on a test's code, which chooses the provider `own`."""
    lines = [f"ort_eps({candidate.provider.name!r})"] if candidate.provider != own or own.is_accelerator else []
    lines += [f"ort_threads({subject.threads})"] if subject.threads else []
    lines += [f"ort_options({dict(subject.options)!r})"] if subject.options else []
    lines += [f"ort_env(**{candidate.settings('env')!r})"] if candidate.settings("env") else []
    return "\n".join(f"@pytest.mark.{line}" for line in lines)


# A finished search as a document, with a closer look at the best few.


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
    ranking, found = tuning.ranking, {}
    for candidate in ranking.ranked():
        cost, seen = ranking.cost_ms(candidate), ranking.seen(candidate)
        times = sorted(time * cost / one.cost_ms for one in seen for time in one.times_ms)
        bounds = (cost * math.exp(sign * ranking.margin(candidate)) for sign in (-1, 1))
        low, high = sorted(rounded(1000 / one if objective == "throughput" else one) for one in bounds)
        found[candidate] = Entry(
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
            processes=len(seen),
            recommended=candidate == tuning.pick,
            tied=candidate in tuning.ties,
            defaults=candidate == tuning.defaults,
            within_limit=ranking.overshoot(candidate) == 1,
        )
    for candidate, cause in ranking.failures.items():
        found[candidate] = Entry(
            name=file_stem(candidate.name),
            command=command(candidate),
            configuration=candidate.name,
            result="error",
            error=str(cause),
        )
    return found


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
    timed = sorted(((statistics.median(node.turns_us), node) for node in nodes), key=lambda pair: -pair[0])
    return [[node.name, node.op, node.provider, round(node.runs, 2), round(time, 1)] for time, node in timed]
