"""A configuration as things to run: Python, a tuner command, and settings for the gate."""

import ast
from collections.abc import Mapping
from importlib import resources
from pathlib import Path

from pytest_ortperf.config.options import CUSTOM_OPS
from pytest_ortperf.config.providers import CPU, TENSORRT, Provider
from pytest_ortperf.config.toml import lines_of
from pytest_ortperf.domain.text import one_line
from pytest_ortperf.environments.sessions import binder_for, session_spec
from pytest_ortperf.environments.virtualenvs import TENSORRT_LIBRARIES
from pytest_ortperf.measure.subjects import Subject
from pytest_ortperf.tune.space import Candidate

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
