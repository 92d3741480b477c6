"""Fixed environment variables in a baseline.

A baseline is committed, so it must hold no secret. It is not trusted, so it must not make us load or run anything.
"""

import hashlib
import re
from pathlib import Path

from pytest_ortperf.domain.records import MachineEntry

UNSET = ""
"""The recorded value of a variable that the case removes from its environment."""

_SECRET_NAME = re.compile(r"(TOKEN|SECRET|PASS|PASSWD|PASSWORD|PWD|KEY|CREDENTIALS?|AUTH)(_|$)", re.IGNORECASE)
_WORD_OR_NUMBERS = re.compile(r"[A-Za-z0-9]{1,12}|-?[0-9]{1,6}([.,][0-9]{1,6}){0,8}")
# The settings of numerical libraries have longer values, such as KMP_AFFINITY=granularity=fine,compact.
_TUNING_NAME = re.compile(r"(ORT|OMP|GOMP|KMP|MKL|OPENBLAS|DNNL|ONEDNN|MALLOC|CUDA|CUDNN|CUBLAS|TRT|NVIDIA)_\w+")
_TUNING_VALUE = re.compile(r"[\w,:={}() -]{1,64}", re.ASCII)
_LOADS_CODE = re.compile(
    r"^(LD|DYLD|GLIBC|VK|OCL)_|^PYTHON(?!(HASHSEED|MALLOC|OPTIMIZE)$)|^PYTEST|^COV|TELEMETRY"
    r"|PATH|HOME|DIR|FILE|CONF|LIB|PRELOAD|PLUGIN|MODULES|LAYER|DRIVER|TOOL|INJECT|SHELL|COMSPEC|COMMAND|BROWSER",
    re.IGNORECASE,
)
# These choose the hardware. Like a device id, they come from today's configuration on both sides.
_CHOOSES_A_DEVICE = re.compile(r"\w+_VISIBLE_DEVICES|CUDA_DEVICE_ORDER")


def _digest(value: str) -> str:
    return "#" + hashlib.sha256(value.encode(errors="replace")).hexdigest()[:6]


def is_digest(recorded: str) -> bool:
    return recorded.startswith("#")


def _is_plain(name: str, value: str) -> bool:
    return bool(_WORD_OR_NUMBERS.fullmatch(value) or (_TUNING_NAME.fullmatch(name) and _TUNING_VALUE.fullmatch(value)))


def recorded_form(name: str, value: str | None, root: Path) -> str:
    """The value itself if it can't be a path or a secret. Else a digest, which still shows a change."""
    if value is None:
        return UNSET
    if _is_plain(name, value) and not _SECRET_NAME.search(name):
        return value
    # A path inside the project must read the same in every checkout.
    return _digest(value.replace(str(root), "<root>"))


def is_replayed(name: str) -> bool:
    return not _CHOOSES_A_DEVICE.fullmatch(name)


def may_come_from_a_baseline(name: str, recorded: str, root: Path) -> bool:
    """Whether the old side may be started with this recorded value."""
    if not re.fullmatch(r"\w+", name, re.ASCII) or _LOADS_CODE.search(name):
        return False
    # Workers start in the project's root, where even a plain word can name a file.
    return recorded == UNSET or (_is_plain(name, recorded) and not (root / recorded).exists())


def recorded_in(entry: MachineEntry) -> dict[str, str]:
    return {key[1:]: value for key, value in entry.context.items() if key.startswith("$") and is_replayed(key[1:])}
