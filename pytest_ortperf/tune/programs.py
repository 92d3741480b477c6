"""Programs that stand alone: one builds a candidate's session, and one makes a variant again."""

import ast
import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from pytest_ortperf.config.project import relative_name
from pytest_ortperf.config.providers import CPU, TENSORRT
from pytest_ortperf.domain.text import one_line
from pytest_ortperf.environments.providers import binder_for, session_spec
from pytest_ortperf.environments.virtualenvs import TENSORRT_LIBRARIES
from pytest_ortperf.measure.subjects import Subject
from pytest_ortperf.tune.variants import Variant
from pytest_ortperf.worker.messages import SessionSpec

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
    model = sys.argv[1] if len(sys.argv) > 1 else MODEL
    if not os.path.exists(model):
        sys.exit(f"{model} isn't here. Run this at the project's root, or give the model's path after it.")
    session = create_session(model)
    print("Running on", session.get_providers()[0])
"""
_FIND = """\
HERE = os.path.dirname(os.path.abspath(__file__))


def find(from_here, from_the_root):
    '''Where this folder has been moved, as a CI job's artifact is, the project must be the working folder.'''
    path = os.path.normpath(os.path.join(HERE, from_here))
    return path if os.path.exists(path) else from_the_root

""".replace("'''", '"""')
_TRY_FEED = """\
    with np.load(os.path.join(HERE, "inputs.npz")) as saved:
        feed = {{name: saved[f"arr_{{index}}"] for index, name in enumerate({names!r})}}
    for output, value in zip(session.get_outputs(), run(session, feed)):
        print(output.name, getattr(value, "shape", type(value).__name__))
"""


@dataclass(frozen=True)
class Home:
    """Where a program lies, so that it can name files without this machine's paths."""

    root: Path
    folder: Path | None = None
    """None for a snippet, which is no file."""

    def expression_for(self, path: Path) -> str:
        from_the_root = relative_name(path, self.root)
        if self.folder is None:
            return repr(from_the_root or str(path))
        from_here = str(path)
        with contextlib.suppress(ValueError):  # on Windows, it may be on another drive
            from_here = Path(os.path.relpath(path, os.path.realpath(self.folder))).as_posix()
        return f"find({from_here!r}, {from_the_root or path.name!r})"


def session_source(subject: Subject, model: Path, home: Home, title: str, input_names: list[str] | None = None) -> str:
    """With `input_names`, the program also runs the inputs.npz beside it."""
    spec = session_spec(subject.runtime, subject.provider, subject.options, subject.threads, subject.env)
    lines = [f"# {one_line(title)}", f"# Measured on {subject.runtime.label}.", "import os", "import sys", ""]
    lines.append('os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")')
    for name, value in subject.env.items():
        lines.append(f"os.environ.pop({name!r}, None)" if value is None else f"os.environ[{name!r}] = {value!r}")

    lines.append("")
    if input_names is not None:
        lines.append("import numpy as np")
    lines.append("import onnxruntime as ort")
    if spec["plugin"]:
        lines.append(f"import {spec['plugin']} as plugin")
    lines.append("")
    if home.folder:
        lines.append(_FIND)
    lines.append(f"MODEL = {home.expression_for(model)}")
    if spec["plugin"]:
        lines += ["", "ort.register_execution_provider_library(plugin.__name__, plugin.get_library_path())"]

    lines += ["", "", "def create_session(model=MODEL):"]
    lines += [f"    {line}" for line in _body_of_create_session(subject, spec, home)]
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


def _body_of_create_session(subject: Subject, spec: SessionSpec, home: Home) -> list[str]:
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
    for library in spec["custom_ops"]:
        body.append(f"options.register_custom_ops_library(os.path.abspath({home.expression_for(Path(library))}))")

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


# Making a variant again


_HEAD = """\
# Makes {name} again, as it was made with {runtime}.
#
#     python make_best.py [SOURCE [TARGET]]

"""
_MAKE = """

# The variant


{find}
SOURCE = {source}
TARGET = os.path.join(HERE, "variants", {name!r})
PREPARATION = {variant.preparation!r}
METHOD = {variant.method!r}
IN_FLOAT = [{in_float}]
# The inputs of each feed in calibration.npz.
CALIBRATION = {names!r}


def calibration_feeds():
    import numpy as np

    if not CALIBRATION:
        return []
    with np.load(os.path.join(HERE, "calibration.npz")) as saved:
        arrays = [saved[f"arr_{{index}}"] for index in range(len(saved.files))]
    starts = range(0, len(arrays), len(CALIBRATION))
    return [dict(zip(CALIBRATION, arrays[start:])) for start in starts]


if __name__ == "__main__":
    import logging
    import shutil
    import sys

    logging.disable(logging.WARNING)  # the tools log a line for every node
    source = sys.argv[1] if len(sys.argv) > 1 else SOURCE
    target = sys.argv[2] if len(sys.argv) > 2 else TARGET
    if not os.path.exists(source):
        sys.exit(f"{{source}} isn't here. Run this at the project's root, or give the model's path after it.")
    if os.path.exists(target) and os.path.samefile(source, target):
        sys.exit("The target is the source itself. Give it another name.")
    with tempfile.TemporaryDirectory() as folder:
        made = os.path.join(folder, "prepared.onnx")
        PREPARATIONS[PREPARATION](source, made)
        if METHOD:
            prepared, made = made, os.path.join(folder, "converted.onnx")
            convert(prepared, made, METHOD, IN_FLOAT, calibration_feeds())
        os.makedirs(os.path.dirname(os.path.abspath(target)), exist_ok=True)
        shutil.copyfile(made, target)
    print("Wrote", target)
"""
_FIRST_IMPORT = "import onnx\n"
_NO_TELEMETRY = 'os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")\n\n'


def variant_source(
    variant: Variant, reference: Path, name: str, home: Home, runtime: str, input_names: Sequence[str]
) -> str:
    """The very code that made it, and a call of that. `input_names` are those in the calibration.npz beside it."""
    tools = resources.files("pytest_ortperf.worker").joinpath("variants.py").read_text(encoding="utf-8")
    tools = tools.replace(_FIRST_IMPORT, _NO_TELEMETRY + _FIRST_IMPORT, 1)
    in_float = "".join(f"\n    {layer!r}," for layer in variant.in_float)
    call = _MAKE.format(
        find=_FIND,
        source=home.expression_for(reference),
        name=name,
        variant=variant,
        in_float=f"{in_float}\n" if in_float else "",
        names=list(input_names),
    )
    return _HEAD.format(name=one_line(name), runtime=runtime) + tools + call
