"""Session options that bring a model's speed back, on a scripted clock."""

import pytest

from tests import graphs


def has_no_arena(load):
    return load["spec"]["attributes"].get("enable_cpu_mem_arena") is False


@pytest.fixture
def options_row(project, script):
    def run():
        project.write("old.onnx", graphs.costing(1.0, "32, 32"))
        project.write("model.onnx", graphs.costing(2.0, "32, 32"))
        ran = project.gate("--ort-against=old.onnx")
        assert ran.outcome == (1, "regressed", "replay")
        return next(row for row in ran.case["message"].splitlines() if row.startswith("options:"))

    return run


def test_an_option_that_brings_the_speed_back_is_named_with_its_interval(script, options_row):
    script.factor = lambda load, call: 0.5 if has_no_arena(load) else 1
    assert "mem_arena=false brings the model's speed back: with it, +0.0% [-" in options_row()


def test_one_lucky_process_names_no_option(script, options_row):
    script.factor = lambda load, call: 0.5 if load is next(filter(has_no_arena, script.loads), None) else 1
    row = options_row()
    assert "none of these brings the model's speed back" in row and "mem_arena=false" in row


def test_a_slowdown_that_has_gone_by_itself_names_no_option(script, options_row):
    script.factor = lambda load, call: 1 / load["cost"] if any(map(has_no_arena, script.loads)) else 1
    assert "none of these" in options_row()
