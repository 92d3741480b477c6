"""Making faster variants of a model, with onnxruntime's own tools.

A model is first prepared, by `simplify` or `fuse`. One of `METHODS` then lowers the precision of the prepared file.
Given a path, the tools write temporary files beside it, under fixed names. So they only ever get a loaded model.

This file needs only onnx, onnx-ir, sympy and onnxruntime. The tuner copies it into its results.
"""

from __future__ import annotations

import os
import tempfile
from collections import Counter
from collections.abc import Sequence
from typing import Any

import onnx
import onnxruntime as ort

Feeds = Sequence["dict[str, Any]"]
# The operators with weights that each method changes. Dynamic int8 leaves Conv alone, since ConvInteger is slow.
LAYERS = {
    "dynamic-int8": ("MatMul", "Gemm", "Attention", "LSTM", "Gather", "EmbedLayerNormalization"),
    "static-int8": ("MatMul", "Gemm", "Conv", "ConvTranspose"),
    "int4": ("MatMul",),
    "fp16": ("MatMul", "Gemm", "Attention", "Conv", "ConvTranspose"),
}
# Between layers, these lose next to nothing in int8, and save going to float and back.
_CHEAP_IN_INT8 = ("Relu", "Clip", "MaxPool", "AveragePool", "GlobalAveragePool", "Add", "Concat", "Flatten")
# onnxruntime fuses the rest by itself, whenever it loads a model.
_WORTH_FUSING = ("Attention", "MultiHeadAttention", "EmbedLayerNormalization", "SkipLayerNormalization")
# Scales for each channel came with this opset.
_LEAST_OPSET = 13


class NothingToDo(Exception):
    """The model has nothing that this step would change."""


def simplify(source: str, target: str) -> None:
    """Fold constants, and batch norms into their layers. That leaves the weights where the tools look for them."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    # Without a file of their own, weights that lay beside the source would still be looked for there.
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = os.path.join(folder, "model.onnx")
        ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])
        model = onnx.load(options.optimized_model_filepath)
    onnx.save(_with_named_nodes(model), target)


def fuse(source: str, target: str) -> None:
    """Make single operators of a transformer's attention and norms."""
    from onnxruntime.transformers.optimizer import optimize_by_fusion

    simplify(source, target)
    model = onnx.load(target)
    before = _count(model, _WORTH_FUSING)
    if _is_a_transformer(model):
        model = optimize_by_fusion(model, "bert").model
    if _count(model, _WORTH_FUSING) == before:
        raise NothingToDo("the tool found no transformer to fuse, and onnxruntime fuses the rest as it loads a model")
    onnx.save(_with_named_nodes(model), target)


def dynamic_int8(model: Any, target: str, in_float: Sequence[str], feeds: Feeds) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(
        model,
        target,
        op_types_to_quantize=list(LAYERS["dynamic-int8"]),
        per_channel=True,
        nodes_to_exclude=[*in_float, *(f"{name}_MatMul" for name in in_float)],  # the tool's name for what was a Gemm
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )


def static_int8(model: Any, target: str, in_float: Sequence[str], feeds: Feeds) -> None:
    """`feeds` show the range of each value."""
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    remaining = iter(feeds)

    class Reader(CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> dict[str, Any] | None:
            return next(remaining, None)

    nodes = [node.name for node in layers_of(model, "static-int8") if node.name not in in_float]
    # A transformer adds masks, and has a few huge values between its layers. Eight bits can't hold those.
    if not _is_a_transformer(model):
        nodes += _cheap_nodes_after(nodes, model, in_float)
    quantize_static(
        _with_opset(model),
        target,
        Reader(),
        per_channel=True,
        activation_type=QuantType.QUInt8,
        nodes_to_quantize=nodes,
        extra_options={
            "DefaultTensorType": onnx.TensorProto.FLOAT,
            # These can give floats at no cost, and are often the last layer, where 256 levels would make ties.
            "OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"],
        },
    )
    if in_float:
        onnx.save(_with_float_inputs(onnx.load(target), in_float, nodes), target)


def _with_float_inputs(model: Any, in_float: Sequence[str], in_int8: Sequence[str]) -> Any:
    """The tool gives a layer in float a rounded input. onnxruntime would then round its weights too, and coarsely."""
    producers = {output: node for node in model.graph.node for output in node.output}
    for index, node in reversed(list(enumerate(model.graph.node))):
        producer = producers.get(node.input[0]) if node.name in in_float else None
        if producer is None or producer.op_type != "DequantizeLinear":
            continue
        exact = producers[producer.input[0]].input[0]
        if exact in producers and producers[exact].name in in_int8:
            # No exact value exists. onnxruntime doesn't look past a sum of one term.
            copy = f"input of {node.name}"
            model.graph.node.insert(index, onnx.helper.make_node("Sum", [node.input[0]], [copy], copy))
            node.input[0] = copy
        else:
            node.input[0] = exact
    return model


def _cheap_nodes_after(layers: Sequence[str], model: Any, in_float: Sequence[str]) -> list[str]:
    """None beside a layer in float, whose input or output would otherwise be rounded all the same."""
    float_inputs = {name for node in model.graph.node if node.name in in_float for name in node.input}
    cheap = []
    int8_values: set[str] = set()
    float_values: set[str] = set()
    for node in model.graph.node:
        follows_int8 = int8_values.intersection(node.input) and not float_values.intersection(node.input)
        # Relu and Clip become part of the layer before them, so they round nothing more.
        feeds_a_float_layer = node.output[0] in float_inputs and node.op_type not in ("Relu", "Clip")
        if node.name in in_float:
            float_values.update(node.output)
        elif node.name in layers:
            int8_values.update(node.output)
        elif node.op_type in _CHEAP_IN_INT8 and follows_int8 and not feeds_a_float_layer:
            int8_values.update(node.output)
            cheap.append(node.name)
    return cheap


def int4(model: Any, target: str, in_float: Sequence[str], feeds: Feeds) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    # At accuracy level 4, the products are worked out in int8.
    quantizer = MatMulNBitsQuantizer(model, block_size=32, accuracy_level=4, nodes_to_exclude=list(in_float))
    quantizer.process()
    quantizer.model.save_model_to_file(target)


def fp16(model: Any, target: str, in_float: Sequence[str], feeds: Feeds) -> None:
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    halved = OnnxModel(convert_float_to_float16(model, keep_io_types=True, node_block_list=list(in_float)))
    halved.topological_sort()  # the casts were put at the end
    onnx.save(halved.model, target)


PREPARATIONS = {"simplify": simplify, "fuse": fuse}
METHODS = {"dynamic-int8": dynamic_int8, "static-int8": static_int8, "int4": int4, "fp16": fp16}


def convert(source: str, target: str, method: str, in_float: Sequence[str], feeds: Feeds) -> None:
    """`source` has been prepared. The layers named in `in_float` are left as they are."""
    model = onnx.load(source)
    if not layers_of(model, method):
        where = " outside If, Loop and Scan, which aren't looked into" if _count(model, ("If", "Loop", "Scan")) else ""
        raise NothingToDo(f"it has no {' or '.join(LAYERS[method])} with float32 weights{where}")
    METHODS[method](model, target, in_float, feeds)


def layers_of(model: Any, method: str) -> list[Any]:
    """The nodes with float weights that this method would change."""
    weights = {
        weight.name
        for weight in model.graph.initializer
        if weight.data_type == onnx.TensorProto.FLOAT and len(weight.dims) > 1
    }
    return [node for node in model.graph.node if node.op_type in LAYERS[method] and weights.intersection(node.input)]


def _is_a_transformer(model: Any) -> bool:
    """Its attention is a softmax before the last layer. A classifier has one only at its end."""
    operators = [node.op_type for node in model.graph.node]
    return "Softmax" in operators and "MatMul" in operators[operators.index("Softmax") :]


def _count(model: Any, operators: Sequence[str]) -> int:
    return sum(node.op_type in operators for node in model.graph.node)


def _with_opset(model: Any) -> Any:
    opset = max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    return model if opset >= _LEAST_OPSET else onnx.version_converter.convert_version(model, _LEAST_OPSET)


def _with_named_nodes(model: Any) -> Any:
    """A layer is kept in float by its name, so each needs one of its own."""
    uses = Counter(node.name for node in model.graph.node)
    for node in model.graph.node:
        if not node.name or uses[node.name] > 1:
            node.name = f"{node.op_type} of {node.output[0]}"
    return model
