import pytest


@pytest.fixture
def explained(project):
    def run(old, new, *flags):
        project.write("old.onnx", old)
        project.write("model.onnx", new)
        ran = project.gate("--ort-against=old.onnx", *flags)
        assert ran.outcome == (1, "regressed", "replay")
        first_line = ran.case["message"].splitlines()[0]
        assert ran.text.count(first_line) == 1
        return first_line, ran.case["explanation"]

    return run
