"""Three pipelines, as a user's project would hold them. Each does 40 equal parts of work, so 44 cost 10% more."""

import shutil

BASE, SLOWER = 40, 44
SOURCES = {
    "python": """
import collections, random, re

rng = random.Random(SEED)
TEXTS = [" ".join(f"Word{rng.randrange(300)}," for _ in range(250)) for _ in range(8)]

def load():
    pass

def handle():
    found = 0
    for index in range(PARTS):
        words = [word.lower() for word in re.findall(r"\\w+", TEXTS[index % 8])]
        found += len(sorted(collections.Counter(words).items(), key=lambda item: -item[1]))
    return found
""",
    "numpy": """
import numpy as np

PICTURE = np.random.default_rng(SEED).integers(0, 255, (128, 128, 3), np.uint8)

def load():
    pass

def handle():
    for _ in range(PARTS):
        scaled = (PICTURE.astype(np.float32) / 255 - 0.45) / 0.22
        planes = np.ascontiguousarray(scaled.transpose(2, 0, 1))
        scores = np.exp(planes - planes.max()).sum(axis=0)
    return scores.size
""",
    # One request can't be split into equal parts. Its slowdown is a busy wait for a share of the time that it took.
    "minilm": """
import time
import numpy as np, onnxruntime, tokenizers

TEXT = f"Where is the nearest station, and when does train {SEED % 10} leave?"

def load():
    global tokenizer, session
    settings = tokenizers.Tokenizer.from_file("minilm/tokenizer.json")
    settings.padding = None
    tokenizer = settings.compile()
    session = onnxruntime.InferenceSession("minilm/model.onnx", providers=["CPUExecutionProvider"])

def handle():
    began = time.perf_counter()
    ids = np.array([tokenizer.encode(TEXT).ids], np.int64)
    (states,) = session.run(None, {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids})
    embedding = states[0].mean(axis=0)
    end = began + (time.perf_counter() - began) * PARTS / 40
    while time.perf_counter() < end:
        pass
    return (embedding / np.linalg.norm(embedding)).size
""",
}
TEST = """
import {name}

def test_{name}(benchmark):
    {name}.load()
    assert benchmark({name}.handle)
"""


def write(folder, pipeline, index, parts, seed, edit):
    """`edit` gives the file other bytes, and code that is never called."""
    name = f"{pipeline}_{index}"
    unused = "".join(f"\ndef helper_{number}(): return {'x' * number!r}\n" for number in range(edit * (1 + seed % 7)))
    (folder / f"{name}.py").write_text(f"PARTS, SEED = {parts}, {seed}\n{unused}{SOURCES[pipeline]}")
    (folder / f"test_{name}.py").write_text(TEST.format(name=name))
    shutil.rmtree(folder / "__pycache__", ignore_errors=True)
