"""A pytest plugin that fails when an ONNX model gets slower. Every module here is private."""
