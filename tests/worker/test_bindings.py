"""IO binding, on the CPU's real sessions."""

import threading

import numpy as np
import onnxruntime as ort
import pytest

from pytest_ortperf.worker import sessions
from tests import graphs

SPEC = {"io_binding": True, "device": "cpu", "device_id": 0, "graph_per_feed": False}
FEED = {"x": np.array([1, -2], np.float32)}
ONE_AND_MINUS_TWO = [0x3F80, 0xC000]


@pytest.fixture
def session():
    model = graphs.parsed("g (float[2] x) => (bfloat16[2] y, float[2] z) { y = Cast <to = 16> (x) z = Neg(x) }")
    return ort.InferenceSession(model.SerializeToString())


def test_a_bfloat16_output_is_read(session):
    call = sessions.Call(session, FEED, SPEC)
    outputs = call.named(call.run())
    assert outputs["y"].data.view("<u2").tolist() == ONE_AND_MINUS_TWO
    assert outputs["z"].tolist() == [-1, 2]


def test_a_devices_pointer_is_never_read_as_the_hosts(session):
    class OnADevice(ort.OrtValue):
        def device_name(self):
            return "cuda"

        def data_ptr(self):
            raise AssertionError("this would crash")

    packed, _ = sessions.runner(session, SPEC)(FEED)
    assert sessions.from_ort_value(OnADevice(packed._ortvalue)).data.view("<u2").tolist() == ONE_AND_MINUS_TWO


def test_callers_share_no_binding_and_do_not_wait_for_each_other(session, monkeypatch):
    both_have_begun = threading.Barrier(2, timeout=60)
    bindings, waits = [], []
    monkeypatch.setattr(ort.IOBinding, "bind_output", lambda *arguments: None)
    monkeypatch.setattr(ort.IOBinding, "synchronize_outputs", lambda binding: waits.append(binding))

    def run(session, binding, options=None):
        bindings.append(binding)
        if threading.current_thread() is not threading.main_thread():
            both_have_begun.wait()

    monkeypatch.setattr(ort.InferenceSession, "run_with_iobinding", run)
    call = sessions.Call(session, FEED, SPEC | {"device": "cuda"})
    for _ in range(2):
        callers = [threading.Thread(target=call.run_beside_others) for _ in range(2)]
        for caller in callers:
            caller.start()
        for caller in callers:
            caller.join()
    assert (len(bindings), len(set(bindings)), waits) == (4, 2, [])
    call.run()
    assert waits == bindings[-1:]


@pytest.mark.parametrize("device", ["webgpu", "dml"])
def test_a_device_that_takes_one_run_at_a_time_is_not_bound_during_a_run(session, monkeypatch, device):
    steps = []

    def bind(*arguments):
        steps.append("bind")

    def run(session, binding, options=None):
        if not steps.count("run"):
            steps.append("run")
            second.start()
            second.join(timeout=0.2)
        steps.append("ran")

    monkeypatch.setattr(ort.IOBinding, "bind_output", bind)
    monkeypatch.setattr(ort.InferenceSession, "run_with_iobinding", run)
    call = sessions.Call(session, FEED, SPEC | {"device": device})
    second = threading.Thread(target=call.run_beside_others)
    steps.clear()
    call.run_beside_others()
    second.join()
    assert steps == ["bind", "bind", "run", "ran", "ran"]
