"""Code that runs several models, of which more than one is replaced."""

import pytest

from tests import code_projects as code
from tests import graphs

PIPELINE = """
import numpy as np, onnxruntime

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
sessions = [onnxruntime.InferenceSession(name, options) for name in ("find.onnx", "turn.onnx", "read_v1.onnx")]

def work():
    for session in sessions:
        session.run(None, {"x": np.ones((64, 96), np.float32)})
    return 42
"""


@pytest.mark.extended
def test_the_models_that_were_replaced_are_named(project):
    code.start_on_the_real_clock(project, code=PIPELINE)
    for name in ("find", "turn", "read_v1"):
        project.write(f"{name}.onnx", graphs.layers(2))
    project.commit()
    project.write("find.onnx", graphs.layers(12))
    project.write("read_v2.onnx", graphs.layers(24))
    project.write("app.py", PIPELINE.replace("read_v1", "read_v2"))
    ran = code.against_head(project, separately=True)
    assert ran.outcome == code.REGRESSED, ran.text
    first_line, *rows = ran.case["message"].splitlines()
    assert "2 models were replaced: read_v1.onnx by read_v2.onnx (" in first_line
    assert "find.onnx (" in first_line and "turn.onnx" not in first_line
    assert any(row.startswith("model:   in find.onnx, 10 more ") for row in rows)
    assert not ran.case["explanation"]["operators"]
