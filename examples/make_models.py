"""Writes the two small models that the examples gate. Change one, run this, and watch the gate notice."""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

ENCODER_LAYERS = 4
random = np.random.default_rng(0)


def save(name, text, **shapes):
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    for key, shape in shapes.items():
        weight = random.standard_normal(shape, np.float32) / 8
        model.graph.initializer.append(numpy_helper.from_array(weight, key))
    onnx.save(model, Path(__file__).with_name("models") / name)


layers = "".join(f"m{i} = MatMul(h{i}, w{i}) h{i + 1} = Tanh(m{i}) " for i in range(ENCODER_LAYERS))
save(
    "encoder.onnx",
    f"""encoder (int64[batch_size, sequence_length] input_ids) => (float[batch_size, 64] embedding) {{
        h0 = Gather(table, input_ids)
        {layers}
        embedding = ReduceMean <axes = [1], keepdims = 0> (h{ENCODER_LAYERS})
    }}""",
    table=(200, 64),
    **{f"w{i}": (64, 64) for i in range(ENCODER_LAYERS)},
)
save(
    "classifier.onnx",
    """classifier (float[batch, 3, height, width] image) => (float[batch, 10] scores) {
        a = Conv <strides = [2, 2]> (image, first)
        b = Relu(a)
        c = Conv <strides = [2, 2]> (b, second)
        d = GlobalAveragePool(c)
        e = Flatten(d)
        scores = MatMul(e, head)
    }""",
    first=(16, 3, 3, 3),
    second=(32, 16, 3, 3),
    head=(32, 10),
)
