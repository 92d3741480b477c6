"""A harmless edit that every test meets, in two real projects, over a plain pytest-benchmark run of them.

    python benchmarks/real_projects.py [--rounds 3] [PROJECT ...]

Each project is its installed package, copied into a new repository. It needs `faster-whisper` and `rapidocr`.
A tiny run takes `markdown_it`, which the tests need anyway.
"""

import importlib.util
import shutil
import statistics

import commands
import script

TESTS = {
    "faster_whisper": """
import numpy as np, pytest
from faster_whisper.vad import collect_chunks, get_speech_timestamps

def sound(seconds):
    return np.random.default_rng(0).normal(0, 0.1, 16_000 * seconds).astype(np.float32)

@pytest.mark.parametrize("seconds", [5, 60])
def test_detection(benchmark, seconds):
    benchmark(get_speech_timestamps, sound(seconds))

def test_chunks(benchmark):
    chunks = [{"start": start, "end": start + 8000} for start in range(0, 60 * 16_000, 16_000)]
    benchmark(collect_chunks, sound(60), chunks)
""",
    "rapidocr": """
import numpy as np, pytest
from PIL import Image, ImageDraw
from rapidocr import RapidOCR

def picture(size, text):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).multiline_text((10, 10), text, fill="black", font_size=28, spacing=20)
    return np.array(image)

@pytest.fixture(scope="session")
def engine():
    return RapidOCR()

def test_page(benchmark, engine):
    assert benchmark(engine, picture((400, 170), "Where is\\nthe nearest\\nstation?"), use_det=True).txts

def test_line(benchmark, engine):
    assert benchmark(engine, picture((320, 48), "the nearest station"), use_det=False).txts
""",
}
TINY_TESTS = {
    "markdown_it": """
from markdown_it import MarkdownIt

def test_line(benchmark):
    assert benchmark(MarkdownIt().render, "Where is the *nearest* station?")
""",
}
PROJECTS = script.size(TESTS, tiny=TINY_TESTS)


def new_project(package, folder):
    (installed,) = importlib.util.find_spec(package).submodule_search_locations
    shutil.copytree(installed, folder / package, ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "pyproject.toml").write_text("[tool.ortperf]\ncode = true\n")
    (folder / "test_speed.py").write_text(PROJECTS[package])
    commands.commit(folder)
    with (folder / package / "__init__.py").open("a") as file:
        file.write("\nEDITED = True\n")


def measure(package, folder, rounds):
    new_project(package, folder)
    commands.plain_seconds(folder, "--benchmark-disable")  # which compiles it
    ratios = []
    all_cases = []
    for _ in range(rounds):
        plain_s = commands.plain_seconds(folder)
        cases, seconds = commands.gate(folder, "--ort-changed", "--ort-base=HEAD")
        ratios.append(seconds / plain_s)
        all_cases += cases
    figures = f"{statistics.median(ratios):.1f}x ({min(ratios):.1f} to {max(ratios):.1f}) of {plain_s:.1f} s"
    print(f"{package}: {figures}, {commands.tally(all_cases)}", flush=True)


def main(arguments):
    for package in arguments.projects:
        with script.temporary_folder() as folder:
            measure(package, folder, arguments.rounds)


if __name__ == "__main__":
    parser = script.Parser(__doc__)
    parser.add_names("projects", PROJECTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.run(main, tiny=["--rounds 1"])
