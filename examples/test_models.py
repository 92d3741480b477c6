"""Run with `pytest examples`. The baselines are in baselines/examples/."""

import numpy as np
import pytest

ENCODER = "examples/models/encoder.onnx"
CLASSIFIER = "examples/models/classifier.onnx"


@pytest.mark.ort_model(ENCODER)
@pytest.mark.ort_eps("cpu")
@pytest.mark.ort_dims(batch_size=[1, 8], sequence_length=128)
def test_encoder(ortperf):
    result = ortperf()
    assert result.outputs["embedding"].shape[-1] == 64


@pytest.mark.ort_model(CLASSIFIER)
@pytest.mark.ort_eps("cpu")
@pytest.mark.ort_threads(1)
@pytest.mark.ort_options(opt_level=["basic", "all"])
@pytest.mark.ort_gate(tolerance="8%", budget={"p95": "200ms", "size": "1MB"})
def test_classifier_on_two_sizes_of_picture(ortperf):
    ortperf(inputs=[{"image": np.full((1, 3, side, side), 0.5)} for side in (160, 224)])


@pytest.mark.ort_model(CLASSIFIER)
@pytest.mark.ort_eps("cuda", "tensorrt")
def test_classifier_runs_on_a_gpu(ort_session, ort_inputs):
    assert ort_session.run(None, ort_inputs)[0].shape == (1, 10)
