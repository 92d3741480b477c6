"""Fixtures that stand in for an accelerator."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from pytest_ortperf.config.providers import TENSORRT
from pytest_ortperf.environments import providers
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.measure.subjects import Inspection
from pytest_ortperf.system import host
from pytest_ortperf.targets.model.subject import ModelSubject
from tests import DATA


@pytest.fixture
def accelerator(project, script, monkeypatch):
    """A provider that is found here. Its sessions are the CPU's, since there is no other."""
    monkeypatch.setattr(Machine, "found_providers", lambda machine, spec: [providers.CPU, TENSORRT])
    state = SimpleNamespace(status=providers.ProviderStatus("works"), looks=[])
    monkeypatch.setattr(
        providers.Availability,
        "status",
        lambda self, runtime, provider, *rest: (
            state.status if provider == TENSORRT else providers.ProviderStatus("works")
        ),
    )
    real = providers.session_spec
    monkeypatch.setattr(providers, "session_spec", lambda runtime, provider, *rest: real(runtime, providers.CPU, *rest))
    monkeypatch.setattr(providers, "with_engine_cache", lambda spec, environment, *folders: (spec, environment))
    project.model()
    return state


@pytest.fixture
def placed(accelerator, monkeypatch):
    def look(subject, machine):
        accelerator.looks.append(subject)
        return Inspection(accelerator.placement(subject), 1234.0)

    accelerator.placement = lambda subject: {TENSORRT.full_name: {"Compiled": 1}}
    monkeypatch.setattr(ModelSubject, "inspect", look)
    return accelerator


@pytest.fixture
def driver(project, monkeypatch):
    """NVIDIA's, with one GPU and no NVML."""
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    source = DATA / "libcuda.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", project.outside / "libcuda.so.1", source], check=True, timeout=120)
    project.setenv(LD_LIBRARY_PATH=project.outside, STAND_IN_GPU="Stand-in A", STAND_IN_MODE=0)
    monkeypatch.setattr(host, "has_device_file", lambda vendor: True)
    monkeypatch.setitem(sys.modules, "pynvml", None)
    monkeypatch.setitem(sys.modules, "GPUtil", None)
