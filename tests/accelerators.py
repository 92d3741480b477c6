"""Fixtures that stand in for an accelerator."""

from types import SimpleNamespace

import pytest

from pytest_ortperf.config.providers import TENSORRT
from pytest_ortperf.environments import providers
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.measure.subjects import Inspection
from pytest_ortperf.targets.model.subject import ModelSubject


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
