"""Upgrades of released packages: one ordinary benchmark test, recorded on one release and run on another.

    python benchmarks/packages.py [PACKAGE ...]

Each package gets an environment of its own, so this needs a package index. A tiny run upgrades a stand-in, from two
wheels that it writes.
"""

import os

import commands
import minilm
import script

from tests.generated_projects import write_wheel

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
FROM_THE_HUB = {
    "fastembed": (minilm.REPOSITORY, (minilm.FLOAT, *minilm.TOKENIZER_FILES)),
    "piper-tts": ("rhasspy/piper-voices", (VOICE, f"{VOICE}.json")),
}
STAND_IN = "stand_in"
STAND_IN_TEST = "import stand_in\n\ndef test_it(benchmark):\n    benchmark(stand_in.work)\n"


def stand_in_upgrade(folder):
    """In the form of the others. uv is pointed at its wheels, here and where the gate installs the old one."""
    for count, release in enumerate(("1.0", "2.0"), 1000):
        write_wheel(folder / "wheels", STAND_IN, release, {"stand_in.py": f"def work(): return sum(range({count}))"})
    os.environ.update(UV_FIND_LINKS=str(folder / "wheels"), UV_OFFLINE="1")
    return "1.0", "2.0", [], STAND_IN_TEST


def upgrade(package, folder):
    first, second, others, test = stand_in_upgrade(folder) if package == STAND_IN else UPGRADES[package]
    project = commands.new_project(folder / "project")
    (project / "test_it.py").write_text(test)
    (project / ".gitignore").write_text("models/\n.cache/\n__pycache__/\n")
    commands.git(project, "init")
    repository, names = FROM_THE_HUB.get(package, (None, ()))
    for name in names:
        minilm.download(repository, name, project / "models")

    python = commands.new_environment(folder, "[cpu]")
    for release in (first, second):
        commands.install(folder, python, f"{package}=={release}", *others)
        commands.pytest(project, "--ort-code", "--ort-json=report.json", python=python)
    (case,) = commands.reported_cases(project)
    print(f"{package} {first} to {second}: {case['verdict']}. {commands.first_line(case)}", flush=True)


def main(arguments):
    for package in arguments.packages:
        with script.temporary_folder() as folder:
            upgrade(package, folder)


if __name__ == "__main__":
    parser = script.Parser(__doc__)
    parser.add_names("packages", script.size(UPGRADES, tiny=[STAND_IN]))
    parser.run(main, tiny=[STAND_IN])
