"""How often the gate for single shapes and branches fails, with nothing slower and with one of them slower.

    python benchmarks/feeds.py [TRIALS]

A model has a flag, and eight feeds of 1 to 128 rows. Each trial has new weights.
"""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from commands import pytest
from onnx import numpy_helper, parser

ROWS = (1, 2, 4, 8, 16, 32, 64, 128)
LAYERS, WIDTH = 20, 128


def model(seed, small_layers=LAYERS, else_layers=LAYERS):
    """Feeds of one row take a branch of their own, which stands for a kernel that only they use."""

    def layers(name, count):
        nodes = "".join(f"{name}{at + 1} = MatMul({f'{name}{at}' if at else 'x'}, w) " for at in range(count))
        return f"{name} () => (float[?, {WIDTH}] {name}{count}) {{ {nodes} }}"

    made = parser.parse_model(
        f"""<ir_version: 8, opset_import: ["": 17]> g (float[N, {WIDTH}] x, bool go) => (float[N, {WIDTH}] y) {{
            size = Size(x)
            is_small = Equal(size, row)
            y = If <then_branch = usual () => (float[?, {WIDTH}] z) {{
                z = If <then_branch = {layers("small", small_layers)},
                        else_branch = {layers("large", LAYERS)}> (is_small)
            }}, else_branch = {layers("other", else_layers)}> (go)
        }}"""
    )
    weight = np.linalg.qr(np.random.default_rng(seed).standard_normal((WIDTH, WIDTH)))[0].astype(np.float32)
    made.graph.initializer.extend(
        [numpy_helper.from_array(weight, "w"), numpy_helper.from_array(np.int64(WIDTH), "row")]
    )
    return made.SerializeToString()


def main(trials):
    changes = {
        "same cost": {},
        "one row, 26 layers for 20": {"small_layers": 26},
        "else branch, 26 layers for 20": {"else_layers": 26},
    }
    for title, change in changes.items():
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            for part in ("models", "feeds"):
                (folder / part).mkdir()
            (folder / "pyproject.toml").write_text('[tool.ortperf]\nmodels = "models"\ninputs = "feeds"\nthreads = 1')
            for rows in ROWS:
                np.savez(folder / f"feeds/{rows:03}.npz", x=np.ones((rows, WIDTH), np.float32))
            for step, (layers, flags) in enumerate((({}, ["--ort-max-time=0.01"]), (change, ["--ort-json=r.json"]))):
                for trial in range(trials):
                    (folder / f"models/{trial}.onnx").write_bytes(model([trial, step], **layers))
                pytest(folder, *flags)
            print(
                title, dict(Counter(case["verdict"] for case in json.loads((folder / "r.json").read_text())["cases"]))
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 60)
