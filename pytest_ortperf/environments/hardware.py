"""The machine class: what must be alike for stored times to hold."""

import platform
import re

from pytest_ortperf.domain.records import MachineClass
from pytest_ortperf.system import host

# Only those that choose kernels. The rest come and go with microcode and kernel updates.
_INSTRUCTION_SETS = (
    *("avx", "avx2", "fma", "avx_vnni", "avx512f", "avx512_vnni", "avx512_bf16", "avx512_fp16"),
    *("amx_bf16", "amx_int8", "asimd", "asimddp", "asimdhp", "i8mm", "bf16", "sve", "sve2", "sme"),
)


def platform_name() -> str:
    architecture = platform.machine().lower()
    architecture = {"amd64": "x86_64", "arm64": "aarch64"}.get(architecture, architecture)
    return f"{platform.system().lower()}-{architecture}"


def machine_class(gpu: str | None = None) -> MachineClass:
    model, flags = host.processor()
    return MachineClass(
        cpu=re.sub(r"\s*@\s*[\d.]+\s*[GM]Hz", "", " ".join(model.split())),
        instruction_sets=" ".join(name for name in _INSTRUCTION_SETS if name in flags),
        cores=host.usable_cores(),
        platform=platform_name(),
        gpu=gpu,
    )
