"""MiniLM's files, from the hub. A tiny run gets a stand-in with the same inputs and output, and downloads nothing."""

import json
import shutil

import script

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
FLOAT, INT8 = "onnx/model.onnx", "onnx/model_quantized.onnx"
TOKENIZER_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")

STAND_IN_MODEL = """
<ir_version: 8, opset_import: ["": 17]>
g (int64[batch, sequence] input_ids, int64[batch, sequence] attention_mask, int64[batch, sequence] token_type_ids)
    => (float[batch, sequence, 384] last_hidden_state) {
    last_hidden_state = Gather(table, input_ids)
}
"""
STAND_IN_TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "Whitespace"},
    "model": {"type": "WordLevel", "vocab": {"[UNK]": 0, "station": 1}, "unk_token": "[UNK]"},
}


def download(repository, name, target):
    from huggingface_hub import hf_hub_download

    shutil.copy(hf_hub_download(repository, name), target)


def write(name, path):
    """`name` is that of a file in MiniLM's repository."""
    if not script.IS_TINY:
        download(REPOSITORY, name, path)
    elif name.endswith(".onnx"):
        _write_stand_in_model(name, path)
    else:
        path.write_text(json.dumps(STAND_IN_TOKENIZER if name == "tokenizer.json" else {}))
    return path


def _write_stand_in_model(name, path):
    import numpy as np
    import onnx.parser

    model = onnx.parser.parse_model(STAND_IN_MODEL)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((32, 384), np.float32), "table"))
    model.doc_string = name
    onnx.save(model, path)


def add_to(project):
    """In a folder that git ignores, as a downloaded model usually is."""
    (project / "minilm").mkdir()
    write(FLOAT, project / "minilm/model.onnx")
    write("tokenizer.json", project / "minilm/tokenizer.json")
    (project / ".gitignore").write_text("minilm/\n")
