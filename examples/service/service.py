"""A small embedding service: text in, a unit vector out."""

import functools
import zlib
from pathlib import Path

import numpy as np
import onnxruntime

MODEL = Path(__file__).parents[1] / "models" / "encoder.onnx"
VOCABULARY = 200
PAD_TO = 8


@functools.cache
def session():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(MODEL, options, providers=["CPUExecutionProvider"])


def tokenize(text):
    ids = [1 + zlib.crc32(word.encode()) % (VOCABULARY - 1) for word in text.lower().split()]
    return np.pad(np.array([ids], np.int64), [(0, 0), (0, max(0, PAD_TO - len(ids)))])


def embed(text):
    (embedding,) = session().run(None, {"input_ids": tokenize(text)})[0]
    return embedding / np.linalg.norm(embedding)
