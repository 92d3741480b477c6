"""Fixtures that stand in for an accelerator."""

from types import SimpleNamespace

import pytest

from pytest_ortperf.config.providers import TENSORRT
from pytest_ortperf.environments import availability, sessions, tensorrt
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.measure.subjects import Inspection
from pytest_ortperf.targets.model.subject import ModelSubject


@pytest.fixture
def accelerator(project, script, monkeypatch):
    """A provider that is found here. Its sessions are the CPU's, since there is no other."""
    monkeypatch.setattr(Machine, "found_providers", lambda machine, spec: [sessions.CPU, TENSORRT])
    state = SimpleNamespace(status=availability.Status("works"), looks=[])
    monkeypatch.setattr(
        availability.Availability,
        "status",
        lambda self, runtime, provider, *rest: state.status if provider == TENSORRT else availability.Status("works"),
    )
    real = sessions.session_spec
    monkeypatch.setattr(sessions, "session_spec", lambda runtime, provider, *rest: real(runtime, sessions.CPU, *rest))
    monkeypatch.setattr(tensorrt, "with_engine_cache", lambda spec, environment, *folders: (spec, environment))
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
