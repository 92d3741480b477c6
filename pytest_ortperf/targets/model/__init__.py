"""An ONNX model as a target: its files, its inputs, its old versions and its operators."""
