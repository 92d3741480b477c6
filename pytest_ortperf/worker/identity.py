"""Which onnxruntime this interpreter has, and what is installed around it."""

from __future__ import annotations

import glob
import hashlib
import importlib
import os
import platform
import sys
from typing import Any

import numpy as np
import onnxruntime as ort


def _distributions() -> dict[str, tuple[str, str]]:
    """Name -> version and metadata folder. Listing folders is far quicker than importlib.metadata."""
    found: dict[str, tuple[str, str]] = {}
    for entry in sys.path:
        for pattern in ("onnxruntime*", "nvidia_*", "tensorrt*"):
            for folder in sorted(glob.glob(os.path.join(glob.escape(entry), pattern + ".dist-info"))):
                name, _, version = os.path.basename(folder)[: -len(".dist-info")].partition("-")
                found.setdefault(name.replace("_", "-").lower(), (version, folder))
    return found


def _record(folder: str) -> list[str]:
    try:
        with open(os.path.join(folder, "RECORD"), errors="replace") as file:
            return file.readlines()
    except OSError:
        return []


def _own_build(folder: str | None) -> str | None:
    """Tells apart builds that share a version number. None for a release from an index."""
    if folder and not os.path.exists(os.path.join(folder, "direct_url.json")):
        return None
    lines = sorted(line for line in _record(folder) if ".so" in line or ".pyd" in line) if folder else []
    return hashlib.sha256(("".join(lines) or ort.get_build_info()).encode()).hexdigest()[:12]


def describe() -> dict[str, Any]:
    installed = _distributions()
    wheels = [
        name
        for name, (_, folder) in installed.items()
        if name.startswith("onnxruntime")
        and any(line.startswith("onnxruntime/__init__.py") for line in _record(folder))
    ]
    name = (getattr(ort, "package_name", "") or (wheels or ["onnxruntime"])[0]).replace("_", "-")
    version, folder = installed.get(name, (ort.__version__, None))
    if not version.startswith(ort.__version__):  # shadowed, by PYTHONPATH or another wheel
        version, folder = ort.__version__, None
    plugins = {}
    for distribution, (plugin_version, _) in installed.items():
        if distribution.startswith("onnxruntime-ep-"):
            module = distribution.replace("-", "_")
            try:
                provider = importlib.import_module(module).get_ep_name()
            except Exception:
                continue
            plugins[provider] = {"distribution": distribution, "version": plugin_version, "module": module}
    return {
        "distribution": name,
        "version": version,
        "build": _own_build(folder),
        "providers": ort.get_available_providers(),
        "plugins": plugins,
        "wheels": {wheel: installed[wheel][0] for wheel in wheels},
        "libraries": {
            library: library_version
            for library, (library_version, _) in installed.items()
            if not library.startswith("onnxruntime") and library != "nvidia-ml-py"
        },
        "python": platform.python_version(),
        "numpy": np.__version__,
        "folder": os.path.dirname(ort.__file__),
    }
