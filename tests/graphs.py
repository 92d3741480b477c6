"""Small ONNX models for the tests."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper, parser


def parsed(text, opset=17, ir_version=8, **weights):
    """A model in ONNX's text syntax, with these arrays as its weights."""
    model = parser.parse_model(f'<ir_version: {ir_version}, opset_import: ["": {opset}, "ai.onnx.ml": 3]> {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items())
    return model


def ones(*shape):
    return np.ones(shape, np.float32)


def costing(cost, shape="batch, 4", input_name="x", scale=1.0, note=""):
    """Under a script, a call takes `cost` milliseconds."""
    text = f"g (float[{shape}] {input_name}) => (float[{shape}] y) {{ y = Mul({input_name}, w) }}"
    model = parsed(text, w=np.float32(scale))
    model.doc_string = f"cost={cost};{note}"
    return model


def layers(count, width=96, rows=64, seed=0, widened=None, activation="Tanh"):
    """Equal layers in series, with new weights and names for each seed."""
    random, nodes, weights, value, size = np.random.default_rng(seed), [], [], "x", width
    for index in range(count):
        wide = width * 24 if index == widened else width
        name = f"n{seed}_{index}"
        weights.append(
            numpy_helper.from_array(random.standard_normal((size, wide), np.float32) / size**0.5, f"{name}w")
        )
        nodes.append(helper.make_node("MatMul", [value, f"{name}w"], [f"{name}m"], f"{name}_product"))
        nodes.append(helper.make_node(activation, [f"{name}m"], [name], f"{name}_activation"))
        value, size = name, wide
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [rows, width])] for name in ("x", value)]
    graph = helper.make_graph(nodes, "g", *ends, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def looping(trips, width=96):
    return parsed(
        f"""g (float[64, {width}] x) => (float[64, {width}] y) {{
            y = Loop(trips, yes, x) <body = b (int64 i, bool c, float[M, N] v) => (bool d, float[M, N] u) {{
                d = Identity(c)
                u = MatMul(v, w)
            }}>
        }}""",
        trips=np.int64(trips),
        yes=np.array(True),
        w=ones(width, width) / width,
    )


def convolving(extra=""):
    """`extra` is nodes from `p` to `q`."""
    return parsed(
        f"""g (float[1, 3, 16, 16] x) => (float[1, 8, 8, 8] y) {{
            c = Conv <pads = [1, 1, 1, 1]> (x, w)
            p = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (c)
            {extra or "q = Sigmoid(p)"}
            y = Tanh(q)
        }}""",
        w=np.random.default_rng(0).standard_normal((8, 3, 3, 3), np.float32) / 9,
    )


def with_cost(cost, model):
    model.doc_string = f"cost={cost};"
    return model


def stream():
    """Its inputs are Silero's. The state counts the calls."""
    return parsed(
        """g (float[?, 576] input, float[2, ?, 128] state) => (float[?, 576] output, float[?, ?, ?] stateN) {
            output = Relu(input)
            stateN = Add(state, one)
        }""",
        one=np.float32(1),
    )


def branching(cost=1.0, products=0, condition="go", inputs="bool go"):
    chain = "".join(f"e{index + 1} = MatMul(e{index}, w) " for index in range(products))
    text = f"""g (float[64, 96] x, {inputs}) => (float[64, 96] y) {{
        total = ReduceSum <keepdims = 0> (x)
        positive = Greater(total, zero)
        [pick] y = If <
            then_branch = t () => (float[64, 96] a) {{ a = MatMul(x, w) }},
            else_branch = e () => (float[64, 96] b) {{ e0 = MatMul(x, w) {chain} b = Relu(e{products}) }}
        > ({condition})
    }}"""
    return with_cost(cost, parsed(text, w=ones(96, 96) / 96, zero=np.float32(0)))


def choosing(second_arm):
    text = f"g (bool[8, 8] pick, float[8, 8] x) => (float[8, 8] y) {{ z = {second_arm}(x) y = Where(pick, x, z) }}"
    return parsed(text)


def save_external(model, path, one_file=True):
    for old in path.parent.glob("*.data"):
        old.unlink()  # onnx would append to it
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(
        model,
        path,
        save_as_external_data=True,
        all_tensors_to_one_file=one_file,
        location="weights.data",
        size_threshold=0,
    )
    return path
