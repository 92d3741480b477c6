"""How a build of onnxruntime is asked for."""

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pytest_ortperf.config.project import absolute
from pytest_ortperf.domain.errors import UsageError, did_you_mean


@dataclass(frozen=True)
class RuntimeSpec:
    """Things to install, or an interpreter. With neither, the interpreter that we run in."""

    install: tuple[str, ...] = ()
    python: Path | None = None
    name: str | None = None
    eps: tuple[str, ...] = ()
    """Providers, by short name, that always run on this runtime."""

    def __str__(self) -> str:
        return self.name or str(self.python or " ".join(self.install) or "this environment")


CURRENT = RuntimeSpec()


def parse_runtime(value: object, what: str, base: Path, named: Mapping[str, RuntimeSpec]) -> RuntimeSpec:
    if isinstance(value, list) and value:
        return RuntimeSpec(install=tuple(_installable(str(item), what, base) for item in value))
    text = str(value).strip()
    if text in named:
        return named[text]
    if re.fullmatch(r"\d+\.\d+(\.\d+)?", text):
        text = f"onnxruntime=={text}" + (".*" if text.count(".") == 1 else "")
    path = absolute(text, base)
    if text.endswith(".whl") or (re.match(r"(?i)(onnxruntime|ort)[^/\\]*$", text) and not os.path.isdir(path)):
        return RuntimeSpec(install=(_installable(text, what, base),))
    for python in (path, path / "bin/python", path / "Scripts/python.exe", shutil.which(text)):
        if python and os.path.isfile(python):
            return RuntimeSpec(python=Path(python))
    raise UsageError(
        f"{what}: {text!r} is no requirement, wheel, interpreter or named runtime."
        f"{did_you_mean(text, named)} Write it like onnxruntime==1.21.0 or .venv-old/bin/python."
    )


def _installable(text: str, what: str, base: Path) -> str:
    if text.endswith(".whl") and "://" not in text:
        if not absolute(text, base).is_file():
            raise UsageError(f"{what}: there is no wheel at {absolute(text, base)}. Check the path.")
        return str(absolute(text, base))
    from packaging.requirements import InvalidRequirement, Requirement

    try:
        return str(Requirement(text))
    except InvalidRequirement:
        raise UsageError(f"{what}: {text!r} is not a requirement. Write it like onnxruntime==1.21.0.") from None
