"""Finding the layers of a model that lose most when their precision is lowered.

Converting the whole model once for each layer would take minutes. So each layer is cut out, converted by itself, and
run on what it gets in the float model. The error that it makes is added to its output there, which shows how much of
that error reaches the model's outputs.
"""

from __future__ import annotations

from typing import Any, Callable

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper

from . import variants

_NO_ERROR = np.zeros((), np.float32)


def losses(source: str, method: str, feeds: variants.Feeds, heartbeat: Callable[[], None]) -> dict[str, float]:
    """For each layer's name, the squared error of the outputs, as a share of their own squares."""
    model = onnx.load(source)
    layers = variants.layers_of(model, method)
    weights = {weight.name: weight for weight in model.graph.initializer}
    results = [output.name for output in model.graph.output]
    used = {name for layer in layers for name in (*layer.input, layer.output[0]) if name and name not in weights}
    watched = sorted(used | set(results))

    session = _session(_with_errors_added(model, layers, watched).SerializeToString())
    no_errors = {_error_of(layer): _NO_ERROR for layer in layers}
    runs = [dict(zip(watched, session.run(watched, {**feed, **no_errors}))) for feed in feeds]

    found = {}
    for layer in layers:
        given = [{name: run[name] for name in layer.input if name in run} for run in runs]
        onnx.save(_cut_out(model, layer, weights, given[0]), "layer.onnx")
        variants.convert("layer.onnx", "converted.onnx", method, [], given)
        converted = _session("converted.onnx")

        found[layer.name] = 0.0
        for feed, run, inputs in zip(feeds, runs, given):
            error = converted.run(None, inputs)[0] - run[layer.output[0]]
            disturbed = session.run(results, {**feed, **no_errors, _error_of(layer): error})
            found[layer.name] += sum(_loss(run[name], value) for name, value in zip(results, disturbed))
        heartbeat()
    return found


def _session(model: str | bytes) -> Any:
    options = ort.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # two sessions are alive at once
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _error_of(layer: Any) -> str:
    return f"error of {layer.name}"


def _with_errors_added(model: Any, layers: list[Any], watched: list[str]) -> Any:
    """A copy with an input for each layer, which is added to that layer's output. It gives out all `watched`."""
    changed = onnx.ModelProto()
    changed.CopyFrom(model)
    graph = changed.graph
    names = {layer.name for layer in layers}
    del graph.node[:]
    for node in model.graph.node:
        graph.node.append(node)
        if node.name in names:
            exact = f"exact {node.output[0]}"
            graph.node[-1].output[0] = exact
            graph.node.append(helper.make_node("Add", [exact, _error_of(node)], [node.output[0]]))
            graph.input.append(helper.make_tensor_value_info(_error_of(node), onnx.TensorProto.FLOAT, None))

    results = {output.name for output in graph.output}
    graph.output.extend(helper.make_empty_tensor_value_info(name) for name in watched if name not in results)
    return changed


def _cut_out(model: Any, layer: Any, weights: dict[str, Any], given: dict[str, Any]) -> Any:
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.ndim)
        for name, value in given.items()
    ]
    output = helper.make_tensor_value_info(layer.output[0], onnx.TensorProto.FLOAT, None)
    its_weights = [weights[name] for name in dict.fromkeys(layer.input) if name in weights]
    graph = helper.make_graph([layer], "layer", inputs, [output], its_weights)
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=max(4, model.ir_version))


def _loss(expected: Any, actual: Any) -> float:
    """At most 1, which is also the loss of an output that has changed its shape."""
    if not isinstance(expected, np.ndarray) or expected.size == 0:
        return 0.0
    if expected.shape != actual.shape:
        return 1.0
    if expected.dtype.kind != "f":
        return float(np.mean(expected != actual))
    is_finite = np.isfinite(expected)
    wanted = expected[is_finite].astype(np.float64)
    share = np.sum((actual[is_finite] - wanted) ** 2) / max(np.sum(wanted**2), 1e-30)
    return float(share) if share < 1 else 1.0
