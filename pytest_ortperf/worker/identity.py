"""Which onnxruntime this interpreter has, and what is installed around it."""

from __future__ import annotations

import hashlib
import importlib
import importlib.metadata
import os
import platform
import re

import numpy as np
import onnxruntime as ort

from . import host
from .messages import PluginFacts, RuntimeFacts


def _distributions() -> dict[str, importlib.metadata.Distribution]:
    """onnxruntime's and NVIDIA's, by name. Of two with one name, the first on the path is the one in use."""
    found: dict[str, importlib.metadata.Distribution] = {}
    for distribution in importlib.metadata.distributions():
        # Parsing every package's metadata in full would take most of the time.
        field = re.search(r"(?m)^Name: *(\S+)", distribution.read_text("METADATA") or "")
        name = (field[1] if field else distribution.metadata["Name"] or "").replace("_", "-").lower()
        if name.startswith(("onnxruntime", "nvidia-", "tensorrt")):
            found.setdefault(name, distribution)
    return found


def _record_lines(distribution: importlib.metadata.Distribution) -> list[str]:
    return (distribution.read_text("RECORD") or "").splitlines(keepends=True)


def _own_build(distribution: importlib.metadata.Distribution | None) -> str | None:
    """Tells apart builds that share a version number. None for a release from an index."""
    if distribution and distribution.read_text("direct_url.json") is None:
        return None
    lines = (
        sorted(line for line in _record_lines(distribution) if ".so" in line or ".pyd" in line) if distribution else []
    )
    return hashlib.sha256(("".join(lines) or ort.get_build_info()).encode()).hexdigest()[:12]


def _plugins(installed: dict[str, importlib.metadata.Distribution]) -> dict[str, PluginFacts]:
    """A package's name doesn't give its module's: onnxruntime-ep-cuda13 has onnxruntime_ep_cuda."""
    plugins = {}
    for name, distribution in installed.items():
        for module in _plugin_modules(distribution) if name.startswith("onnxruntime-") else ():
            try:
                provider = importlib.import_module(module).get_ep_name()
            except Exception:
                continue
            plugins[provider] = PluginFacts(distribution=name, version=distribution.version, module=module)
    return plugins


def _plugin_modules(distribution: importlib.metadata.Distribution) -> list[str]:
    """Their text is read first, since other packages of onnxruntime's are slow to import."""
    files = [line.partition(",")[0] for line in _record_lines(distribution) if re.match(r"\w+/__init__\.py,", line)]
    return [
        file.partition("/")[0]
        for file in files
        if file != "onnxruntime/__init__.py" and "get_ep_name" in host.read(str(distribution.locate_file(file)))
    ]


def describe() -> RuntimeFacts:
    installed = _distributions()
    wheels = {
        name: distribution.version
        for name, distribution in sorted(installed.items())
        if any(line.startswith("onnxruntime/__init__.py") for line in _record_lines(distribution))
    }
    name = (getattr(ort, "package_name", "") or next(iter(wheels), "onnxruntime")).replace("_", "-")
    own = installed.get(name)
    if own and not own.version.startswith(ort.__version__):  # shadowed, by PYTHONPATH or another wheel
        own = None
    return RuntimeFacts(
        distribution=name,
        version=own.version if own else ort.__version__,
        build=_own_build(own),
        providers=ort.get_available_providers(),
        plugins=_plugins(installed),
        wheels=wheels,
        libraries={
            library: distribution.version
            for library, distribution in installed.items()
            if not library.startswith("onnxruntime") and library != "nvidia-ml-py"
        },
        python=platform.python_version(),
        numpy=np.__version__,
        folder=os.path.dirname(ort.__file__),
    )
