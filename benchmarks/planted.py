"""Models whose cost is known by construction: equal layers in series, so 44 cost 10% more than 40."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

FAMILIES = ("matrix", "convolution", "loop", "memory")
BASE = 40
SQUEEZENET = Path(onnx.__file__).parent / "backend/test/data/light/light_squeezenet.onnx"


class _Builder:
    """New weights and new names for every seed."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.nodes = []
        self.weights = []

    def name(self):
        return "n" + self.random.bytes(int(self.random.integers(4, 16))).hex()

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), self.name()))
        return self.weights[-1].name

    def weight(self, *shape, fan_in):
        return self.constant(self.random.standard_normal(shape, np.float32) * np.float32(1.2 / fan_in**0.5))

    def node(self, op, *inputs, **attributes):
        self.nodes.append(helper.make_node(op, inputs, [self.name()], self.name(), **attributes))
        return self.nodes[-1].output[0]

    def dense(self, value, width):
        return self.node("Tanh", self.node("MatMul", value, self.weight(width, width, fan_in=width)))

    def residual(self, value, channels):
        """A block of a ResNet."""

        def convolved(value):
            weight = self.weight(channels, channels, 3, 3, fan_in=36 * channels)
            return self.node("Conv", value, weight, pads=[1] * 4)

        return self.node("Relu", self.node("Add", value, convolved(self.node("Relu", convolved(value)))))

    def encoder(self, value, width):
        """A block of a transformer, with heads of 64."""

        def product(value, rows=width, columns=width):
            return self.node("MatMul", value, self.weight(rows, columns, fan_in=rows))

        def heads(order):
            split = self.node("Reshape", product(value), self.constant(np.int64([0, 0, -1, 64])))
            return self.node("Transpose", split, perm=order)

        def added(first, second):
            return self.node("LayerNormalization", self.node("Add", first, second), self.weight(width, fan_in=1))

        scores = self.node("Softmax", self.node("MatMul", heads([0, 2, 1, 3]), heads([0, 2, 3, 1])))
        mixed = self.node("Transpose", self.node("MatMul", scores, heads([0, 2, 1, 3])), perm=[0, 2, 1, 3])
        attended = added(value, product(self.node("Reshape", mixed, self.constant(np.int64([0, 0, -1])))))
        hidden = self.node("Relu", product(attended, columns=4 * width))
        return added(attended, product(hidden, rows=4 * width))

    def loop(self, value, shape, trips):
        outer = self.nodes
        self.nodes = []
        carried, condition = self.name(), self.name()
        outputs = [_flag(self.node("Identity", condition)), _floats(self.dense(carried, shape[-1]), shape)]
        inputs = [helper.make_tensor_value_info(self.name(), TensorProto.INT64, []), _flag(condition)]
        body = helper.make_graph(self.nodes, self.name(), [*inputs, _floats(carried, shape)], outputs)
        self.nodes = outer
        return self.node("Loop", trips, self.constant(True), value, body=body)

    def model(self, shape, output):
        graph = helper.make_graph(self.nodes, self.name(), [_floats("x", shape)], [_floats(output, None)], self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def _floats(name, shape):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)


def _flag(name):
    return helper.make_tensor_value_info(name, TensorProto.BOOL, [])


def build(family, layers, seed):
    """`stalling` is `loop` with one call in ten, at random, six times as long. `tiny` takes about 10 µs.

    `wide`, `resnet` and `transformer` have enough work for a GPU.
    """
    builder = _Builder(seed)
    value = "x"
    if family == "convolution":
        shape = [1, 32, 28, 28]
        for _ in range(layers):
            value = builder.node("Conv", value, builder.weight(32, 32, 3, 3, fan_in=288), pads=[1] * 4)
            value = builder.node("Tanh", value)
    elif family in ("loop", "stalling"):
        shape = [192, 128]
        trips = builder.constant(np.int64(layers))
        if family == "stalling":
            rare = builder.node("Less", builder.node("RandomUniform", shape=[1]), builder.constant(np.float32(0.1)))
            trips = builder.node("Where", rare, builder.constant(np.int64(6 * layers)), trips)
        value = builder.loop(value, shape, trips)
    elif family == "resnet":
        shape = [8, 64, 56, 56]
        for _ in range(layers):
            value = builder.residual(value, shape[1])
    elif family == "transformer":
        shape = [8, 128, 384]
        for _ in range(layers):
            value = builder.encoder(value, shape[-1])
    elif family == "branches":
        # Each product is too small to be worth splitting between threads, but the branches can run at once.
        shape = [24, 64]
        ends = []
        for _ in range(8):
            ends.append("x")
            for _ in range(layers):
                ends[-1] = builder.dense(ends[-1], shape[-1])
        value = builder.node("Sum", *ends)
    else:
        # Forty of the memory family's weights come to 20 MB, each read once a call.
        shape = {"matrix": [192, 128], "memory": [1, 352], "tiny": [1, 16], "wide": [4096, 256]}[family]
        for _ in range(layers):
            value = builder.dense(value, shape[-1])
    return builder.model(shape, value)


def write(path, family, layers, seed):
    onnx.save(build(family, layers, seed), path)
    return path


def write_product(path, rows, width):
    """One matrix product, whose load and first call are short enough to show any step that only one side takes."""
    builder = _Builder(0)
    product = builder.node("MatMul", "x", builder.weight(width, width, fan_in=width))
    onnx.save(builder.model([rows, width], product), path)


def resave(source, path, seed):
    """The same model with other bytes: every node renamed, and a note added."""
    model = onnx.load(source)
    builder = _Builder(seed)
    for node in model.graph.node:
        node.name = builder.name()
    model.doc_string = builder.name()
    onnx.save(model, path)
