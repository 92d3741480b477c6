"""Builds of onnxruntime, their providers, and facts about this machine."""
