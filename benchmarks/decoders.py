"""Gates real exports of language models, and prints what each command found and how long it took.

    python benchmarks/decoders.py FOLDER

The exports are made in FOLDER unless they are there. That needs torch, optimum-onnx and onnxruntime-genai 0.11.
"""

import subprocess
import sys
from pathlib import Path

import commands
import numpy as np
import onnx
import script
from onnx import helper, numpy_helper

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIMUM = ("optimum.commands.optimum_cli", "export", "onnx")
HEAD = "/lm_head/MatMul"
EXPORTS = {
    "gpt2/model.onnx": (*OPTIMUM, "-m", "distilbert/distilgpt2", "--task=text-generation-with-past"),
    "smol/model.onnx": (*OPTIMUM, "-m", SMOL, "--task=text-generation-with-past"),
    "gqa/model.onnx": (
        *("onnxruntime_genai.models.builder", "-m", SMOL, "-p", "fp32", "-e", "cpu"),
        *("--extra_options", "hf_token=false", "-o"),
    ),
    "whisper/decoder_model_merged.onnx": (
        *(*OPTIMUM, "-m", "openai/whisper-tiny"),
        "--task=automatic-speech-recognition-with-past",
    ),
}


def export(model, path):
    if not script.IS_TINY:
        subprocess.run([sys.executable, "-m", *EXPORTS[model], path.parent], check=True, timeout=commands.TIMEOUT_S)
        return
    from tests import decoders

    stand_in = decoders.plain(every_position=True)
    stand_in.graph.node[-1].name = HEAD
    path.parent.mkdir()
    onnx.save(stand_in, path)


def with_last_logits_only(source, target):
    """The exporter makes logits for every position of the prompt. Only the last is needed."""
    model = onnx.load(source)
    index, head = next((at, node) for at, node in enumerate(model.graph.node) if node.name == HEAD)
    bounds = {"last_start": -1, "last_end": 2**30, "last_axis": 1}
    model.graph.initializer.extend(numpy_helper.from_array(np.array([value]), name) for name, value in bounds.items())
    model.graph.node.insert(index, helper.make_node("Slice", [head.input[0], *bounds], ["last_position"]))
    head.input[0] = "last_position"
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 1
    onnx.save(model, target)


def gate(folder, model, title, *flags):
    (case,), seconds = commands.gate(folder, f"--ort-model={model}", "--ort-threads=1", *flags)
    figures = f"first token {case['metrics']['first_token_ms']:.0f} ms, {case['metrics']['tokens_per_s']:.0f} tokens/s"
    print(f"{model}, {title}: {seconds:.0f} s, {case['verdict']}; {figures}. {commands.first_line(case)}")


def main(arguments):
    folder = arguments.folder.resolve()
    folder.mkdir(exist_ok=True)
    (folder / "pyproject.toml").touch()
    for model in script.size(EXPORTS, tiny=["gpt2/model.onnx"]):
        path = folder / model
        if not path.exists():
            export(model, path)
        (folder / "baselines" / f"{model}.json").unlink(missing_ok=True)
        gate(folder, model, "recording")
        if not script.IS_TINY:
            gate(folder, model, "unchanged")
            gate(folder, model, "against itself", f"--ort-against={model}")
        if path.parent.name in ("gpt2", "smol"):
            with_last_logits_only(path, path.with_name("last.onnx"))
            gate(folder, model, "against the last logits only", f"--ort-against={path.with_name('last.onnx')}")


if __name__ == "__main__":
    parser = script.Parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.run(main, tiny=["exports"])
