"""Settings that this build of onnxruntime would ignore without a word."""

import functools
import mmap
import re
from collections.abc import Iterator
from pathlib import Path

from pytest_ortperf.config.matrix import Case
from pytest_ortperf.domain import notes
from pytest_ortperf.environments.builds import Runtime

_OPENMP_PREFIXES = ("OMP_", "KMP_", "GOMP_", "MKL_")


def _binaries(folder: str) -> Iterator[mmap.mmap]:
    for path in Path(folder, "capi").glob("*onnxruntime_p*"):
        if path.suffix in (".so", ".pyd", ".dll") and 0 < path.stat().st_size < 150e6:
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                yield data


@functools.cache
def _mentions(folder: str, text: str) -> bool | None:
    found = [data.find(text.encode() + b"\0") >= 0 for data in _binaries(folder)]
    return any(found) if found else None


@functools.cache
def _session_keys(folder: str) -> list[str]:
    return [key.decode() for data in _binaries(folder) for key in re.findall(rb"session\.[a-z_.0-9]{3,60}", data)]


def ineffective_settings(case: Case, runtime: Runtime) -> Iterator[notes.Note]:
    folder = runtime.facts.folder
    for name in case.env:
        if name.startswith(_OPENMP_PREFIXES) and case.provider.name != "dnnl":
            if not _mentions(folder, "GOMP_parallel") and not _mentions(folder, "__kmpc_fork_call"):
                yield notes.NoOpenMp(name, runtime.label)
        elif name == "ORT_INTRA_OP_NUM_THREADS" and case.threads != "default":
            yield notes.ThreadVariableIgnored(name)
    for key in case.options:
        if key.startswith("session.") and _mentions(folder, key) is False:
            yield notes.UnknownOption(key, runtime.label, _session_keys(folder))
        elif key.startswith("cpu."):
            yield notes.CpuOptionIgnored(key)
    if "inter_threads" in case.options and case.options.get("execution_mode") != "parallel":
        yield notes.InterThreadsIgnored()
