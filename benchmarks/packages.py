"""Upgrades of released packages: one ordinary benchmark test, recorded on one release and run on another.

    python benchmarks/packages.py [PACKAGE ...]

Each package gets an environment of its own, so this needs a package index.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import commands

PICTURE = """
from PIL import Image, ImageDraw

def picture(size, text):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).multiline_text((10, 10), text, fill="black", font_size=28, spacing=20)
    return image
"""
# package: the first release, the second, what else it needs, and the test
UPGRADES = {
    "fastembed": (
        *("0.7.4", "0.8.0", []),
        """
from fastembed import TextEmbedding

def test_it(benchmark):
    model = TextEmbedding("sentence-transformers/all-MiniLM-L6-v2", specific_model_path="models")
    benchmark(lambda: list(model.embed(["Where is the station?"])))
""",
    ),
    "magika": (
        *("0.5.1", "0.6.1", []),
        """
import inspect, textwrap
from magika import Magika

def test_it(benchmark):
    benchmark(Magika().identify_bytes, inspect.getsource(textwrap).encode())
""",
    ),
    "faster-whisper": (
        *("1.2.1", "1.1.1", ["requests"]),
        """
import numpy as np
from faster_whisper.vad import get_speech_timestamps

def test_it(benchmark):
    benchmark(get_speech_timestamps, np.random.default_rng(0).normal(0, 0.1, 80_000).astype(np.float32))
""",
    ),
    "piper-tts": (
        *("1.3.0", "1.8.0", []),
        """
from piper import PiperVoice, SynthesisConfig

def test_it(benchmark):
    voice, steady = PiperVoice.load("models/en_US-ljspeech-medium.onnx"), SynthesisConfig(noise_w_scale=0)
    benchmark(lambda: list(voice.synthesize("Where is the station?", steady)))
""",
    ),
    "rapidocr-onnxruntime": (
        *("1.3.25", "1.4.4", []),
        PICTURE
        + """
import numpy as np
from rapidocr_onnxruntime import RapidOCR

def test_it(benchmark):
    benchmark(RapidOCR(), np.array(picture((400, 170), "Where is\\nthe nearest\\nstation?")))
""",
    ),
    "ddddocr": (
        *("1.5.6", "1.6.1", []),
        PICTURE
        + """
import ddddocr

def test_it(benchmark):
    benchmark(ddddocr.DdddOcr(show_ad=False).classification, picture((120, 50), "k7x2"))
""",
    ),
}
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
TOKENIZER = ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
FROM_THE_HUB = {
    "fastembed": ("Xenova/all-MiniLM-L6-v2", ("onnx/model.onnx", *TOKENIZER)),
    "piper-tts": ("rhasspy/piper-voices", (VOICE, f"{VOICE}.json")),
}


def run(*command, folder):
    subprocess.run(command, cwd=folder, check=True, capture_output=True, timeout=commands.TIMEOUT_S)


def upgrade(package, folder):
    from huggingface_hub import hf_hub_download

    first, second, others, test = UPGRADES[package]
    project, python = commands.new_project(folder / "project"), folder / "venv/bin/python"
    (project / "test_it.py").write_text(test)
    (project / ".gitignore").write_text("models/\n.cache/\n__pycache__/\n")
    repository, names = FROM_THE_HUB.get(package, (None, ()))
    for name in names:
        shutil.copy(hf_hub_download(repository, name), project / "models")
    uv, ours = (sys.executable, "-m", "uv"), f"{Path(__file__).resolve().parents[1]}[cpu]"
    run(*uv, "venv", "venv", folder=folder)
    run("git", "init", folder=project)
    for release in (first, second):
        run(*uv, "pip", "install", f"--python={python}", ours, f"{package}=={release}", *others, folder=folder)
        commands.pytest(project, "--ort-code", "--ort-json=report.json", python=python)
    (case,) = json.loads((project / "report.json").read_text())["cases"]
    print(f"{package} {first} to {second}: {case['verdict']}. {case['message'].splitlines()[0]}", flush=True)


if __name__ == "__main__":
    for name in sys.argv[1:] or UPGRADES:
        with tempfile.TemporaryDirectory() as temporary:
            upgrade(name, Path(temporary))
