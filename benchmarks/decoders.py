"""Gates real exports of language models, and prints what each command found and how long it took.

    python benchmarks/decoders.py FOLDER

The exports are made in FOLDER unless they are there. That needs torch, optimum-onnx and onnxruntime-genai 0.11.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from commands import TIMEOUT_S, pytest
from onnx import helper, numpy_helper

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OPTIMUM = ("optimum.commands.optimum_cli", "export", "onnx")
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


def with_last_logits_only(source, target):
    """The exporter makes logits for every position of the prompt. Only the last is needed."""
    model = onnx.load(source)
    index, head = next((at, node) for at, node in enumerate(model.graph.node) if node.name == "/lm_head/MatMul")
    bounds = {"last_start": -1, "last_end": 2**30, "last_axis": 1}
    model.graph.initializer.extend(numpy_helper.from_array(np.array([value]), name) for name, value in bounds.items())
    source_name, head.input[0] = head.input[0], "last_position"
    model.graph.node.insert(index, helper.make_node("Slice", [source_name, *bounds], ["last_position"]))
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 1
    onnx.save(model, target)


def gate(folder, model, title, *flags):
    _, seconds = pytest(folder, f"--ort-model={model}", "--ort-threads=1", "--ort-json=report.json", *flags)
    (case,) = json.loads((folder / "report.json").read_text())["cases"]
    figures = f"first token {case['metrics']['first_token_ms']:.0f} ms, {case['metrics']['tokens_per_s']:.0f} tokens/s"
    print(f"{model}, {title}: {seconds:.0f} s, {case['verdict']}; {figures}. {case['message'].splitlines()[0]}")


def main(folder):
    folder.mkdir(exist_ok=True)
    (folder / "pyproject.toml").touch()
    for model, export in EXPORTS.items():
        path = folder / model
        if not path.exists():
            subprocess.run([sys.executable, "-m", *export, path.parent], check=True, timeout=TIMEOUT_S)
        (folder / "baselines" / f"{model}.json").unlink(missing_ok=True)
        gate(folder, model, "recording")
        gate(folder, model, "unchanged")
        gate(folder, model, "against itself", f"--ort-against={model}")
        if path.parent.name in ("gpt2", "smol"):
            with_last_logits_only(path, path.with_name("last.onnx"))
            gate(folder, model, "against the last logits only", f"--ort-against={path.with_name('last.onnx')}")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
