"""The measured process. It needs only Python 3.9, numpy and onnxruntime."""
