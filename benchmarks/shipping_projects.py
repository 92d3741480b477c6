"""Three real models, each in a project with real inputs and a measure of its quality.

Each function fills a project, and returns the tuner's flags. The inputs in samples/ and the data of a score are apart.
"""

import importlib
import importlib.util
import inspect
import json
import random
import shutil
from pathlib import Path

import minilm
import numpy as np
import onnx
import planted
from onnx import TensorProto, helper, numpy_helper

MODEL = "models/model.onnx"
SAMPLES = 48
WITH_A_SCORE = ["--inputs=samples", "--score=quality.py:score", "--tolerance=score=1%"]
DOCUMENTED = (
    *("argparse", "ast", "asyncio", "calendar", "codecs", "collections", "contextlib", "decimal", "difflib", "doctest"),
    *("email.utils", "functools", "inspect", "ipaddress", "logging", "os", "pickle", "platform", "pydoc", "random"),
    *("shutil", "socket", "statistics", "subprocess", "tarfile", "tempfile", "threading", "traceback", "turtle"),
    *("typing", "unittest", "urllib.parse", "urllib.request", "zipfile"),
)


def save_samples(project, feeds):
    (project / "samples").mkdir()
    for index, feed in enumerate(feeds):
        np.savez(project / "samples" / f"{index}.npz", **feed)


def docstrings():
    """The first paragraph and the rest, of the standard library's longer docstrings, in a fixed shuffled order."""
    found = {}
    for name in DOCUMENTED:
        if importlib.util.find_spec(name) is None or (name == "turtle" and not importlib.util.find_spec("_tkinter")):
            continue
        for member in vars(importlib.import_module(name)).values():
            text = inspect.getdoc(member) if inspect.isfunction(member) or inspect.isclass(member) else None
            first, _, rest = (text or "").partition("\n\n")
            if len(rest) > 100:
                found[" ".join(first.split())] = " ".join(rest.split())
    pairs = sorted(found.items())
    random.Random(0).shuffle(pairs)
    return pairs


RETRIEVAL = """
import json
import numpy as np
from tokenizers import Tokenizer

tokenizer = Tokenizer.from_file("tokenizer.json").compile()

def feed(text):
    encoded = tokenizer.encode(text)
    ids = np.array([[token for token, used in zip(encoded.ids, encoded.attention_mask) if used][:96]])
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}

def embed(session, texts):
    vectors = np.array([session.run(None, feed(text))[0][0].mean(axis=0) for text in texts])
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

def score(session):
    "The mean reciprocal rank of a docstring's body, when its summary is the query."
    queries, documents = zip(*json.load(open("pairs.json")))
    similarity = embed(session, queries) @ embed(session, documents).T
    ranks = (similarity >= similarity.diagonal()[:, None]).sum(axis=1)
    return float(np.mean(1 / ranks))
"""


def embedder(project):
    minilm.write(minilm.FLOAT, project / MODEL)
    minilm.write("tokenizer.json", project / "tokenizer.json")
    pairs = docstrings()
    (project / "pairs.json").write_text(json.dumps(pairs[SAMPLES : SAMPLES + 250]))
    (project / "quality.py").write_text(RETRIEVAL)
    quality = {}
    exec(RETRIEVAL.replace("tokenizer.json", str(project / "tokenizer.json")), quality)
    texts = [pair[index // 2 % 2] for index, pair in enumerate(pairs[:SAMPLES])]
    save_samples(project, map(quality["feed"], texts))
    return WITH_A_SCORE


READING = """
import itertools
import numpy as np

def score(session):
    "The share of lines that are read without a fault, spaces aside."
    characters = ["", *session.get_modelmeta().custom_metadata_map["character"].splitlines(), " "]
    lines = np.load("lines.npz")
    right = 0
    for picture, text in zip(lines["pictures"], lines["texts"]):
        classes = session.run(None, {"x": picture})[0][0].argmax(axis=1)
        read = "".join(characters[index] for index, _ in itertools.groupby(classes))
        right += read.replace(" ", "") == text.replace(" ", "")
    return right / len(lines["texts"])
"""


def recogniser(project):
    """RapidOCR's, on lines of docstrings that are drawn in grey on grey, with noise."""
    from PIL import Image, ImageDraw, ImageFont

    package = Path(importlib.util.find_spec("rapidocr_onnxruntime").origin).parent
    shutil.copy(next(package.glob("models/*_rec_*.onnx")), project / MODEL)
    generator = np.random.default_rng(0)

    def picture(text):
        """Cut out and padded as RapidOCR does it."""
        font = ImageFont.load_default(int(generator.integers(34, 39)))
        width = min(320, round(font.getlength(text)) + 12)
        image = Image.new("RGB", (width, 48), tuple(generator.integers(170, 256, 3).tolist()))
        ImageDraw.Draw(image).text((6, 2), text, tuple(generator.integers(0, 90, 3).tolist()), font)
        pixels = np.asarray(image, np.float32) + generator.normal(0, 4, (48, width, 3))
        padded = np.pad(pixels / 127.5 - 1, [(0, 0), (0, 320 - width), (0, 0)])
        return padded.transpose(2, 0, 1)[None].astype(np.float32)

    texts = [body[:15].strip() for _, body in docstrings()[: SAMPLES + 100]]
    save_samples(project, ({"x": picture(text)} for text in texts[:SAMPLES]))
    np.savez(project / "lines.npz", pictures=list(map(picture, texts[SAMPLES:])), texts=texts[SAMPLES:])
    (project / "quality.py").write_text(READING)
    return WITH_A_SCORE


def classifier(project):
    """timm's ResNet-18, on crops of scikit-image's photographs. They have no labels, so the classes are compared."""
    from huggingface_hub import hf_hub_download
    from PIL import Image
    from safetensors.numpy import load_file
    from skimage import data

    onnx.save(resnet18(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))), project / MODEL)
    photographs = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket(), data.stereo_motorcycle()[0]]
    generator = random.Random(0)

    def crop(photograph):
        height, width, _ = photograph.shape
        side = generator.randint(height * 2 // 3, height)
        top, left = generator.randint(0, height - side), generator.randint(0, width - side)
        pixels = np.asarray(Image.fromarray(photograph[top : top + side, left : left + side]).resize((224, 224)))
        normalised = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        return {"x": normalised.transpose(2, 0, 1)[None].astype(np.float32)}

    save_samples(project, (crop(photographs[index % len(photographs)]) for index in range(SAMPLES)))
    return ["--inputs=samples", "--tolerance=argmax=5%"]


def resnet18(weights):
    """As torch exports it. Building it here spares the benchmarks torch."""
    nodes = []

    def node(operator, name, *inputs, **attributes):
        nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def conv(value, name, norm, stride=1):
        pads = [weights[f"{name}.weight"].shape[-1] // 2] * 4
        value = node("Conv", name, value, f"{name}.weight", strides=[stride] * 2, pads=pads)
        statistics = [f"{norm}.{kind}" for kind in ("weight", "bias", "running_mean", "running_var")]
        return node("BatchNormalization", norm, value, *statistics)

    value = node("Relu", "relu", conv("x", "conv1", "bn1", stride=2))
    value = node("MaxPool", "pool", value, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{layer}.{index}" for layer in range(1, 5) for index in range(2)):
        shrinks = f"{block}.downsample.0.weight" in weights
        inner = node("Relu", f"{block}.relu1", conv(value, f"{block}.conv1", f"{block}.bn1", stride=1 + shrinks))
        inner = conv(inner, f"{block}.conv2", f"{block}.bn2")
        if shrinks:
            value = conv(value, f"{block}.downsample.0", f"{block}.downsample.1", stride=2)
        value = node("Relu", f"{block}.relu2", node("Add", f"{block}.add", inner, value))
    value = node("Flatten", "flat", node("GlobalAveragePool", "mean", value))
    node("Gemm", "logits", value, "fc.weight", "fc.bias", transB=1)

    graph = helper.make_graph(
        nodes,
        "resnet18",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 3, 224, 224])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 1000])],
        [numpy_helper.from_array(array, name) for name, array in weights.items() if array.dtype == np.float32],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def stand_in(project):
    """For a tiny run."""
    planted.write(project / MODEL, "tiny", 2, 0)
    save_samples(project, ({"x": np.full((1, 16), index + 1, np.float32)} for index in range(2)))
    (project / "quality.py").write_text("def score(session):\n    return 1\n")
    return WITH_A_SCORE


PROJECTS = {"minilm": embedder, "rapidocr": recogniser, "resnet": classifier, "stand-in": stand_in}
