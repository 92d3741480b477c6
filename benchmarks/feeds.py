"""How often the gate for single shapes and branches fails, with nothing slower and with one of them slower.

    python benchmarks/feeds.py [TRIALS]

A model has a flag, and eight feeds of 1 to 128 rows. Each trial has new weights.
"""

import commands
import numpy as np
import script
from onnx import numpy_helper
from onnx.parser import parse_model

ROWS = script.size((1, 2, 4, 8, 16, 32, 64, 128), tiny=(1, 2))
LAYERS = 20
WIDTH = 128
CHANGES = {
    "same cost": {},
    "one row, 26 layers for 20": {"small_layers": 26},
    "else branch, 26 layers for 20": {"else_layers": 26},
}


def model(seed, small_layers=LAYERS, else_layers=LAYERS):
    """Feeds of one row take a branch of their own, which stands for a kernel that only they use."""

    def layers(name, count):
        nodes = "".join(f"{name}{at + 1} = MatMul({f'{name}{at}' if at else 'x'}, w) " for at in range(count))
        return f"{name} () => (float[?, {WIDTH}] {name}{count}) {{ {nodes} }}"

    made = parse_model(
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


def try_change(folder, change, trials):
    for part in ("models", "feeds"):
        (folder / part).mkdir()
    (folder / "pyproject.toml").write_text('[tool.ortperf]\nmodels = "models"\ninputs = "feeds"\nthreads = 1')
    for rows in ROWS:
        np.savez(folder / f"feeds/{rows:03}.npz", x=np.ones((rows, WIDTH), np.float32))

    def write_models(version, layers):
        for trial in range(trials):
            (folder / f"models/{trial}.onnx").write_bytes(model([trial, version], **layers))

    write_models(0, {})
    commands.gate(folder, "--ort-max-time=0.01")
    write_models(1, change)
    cases, _ = commands.gate(folder)
    return commands.tally(cases)


def main(arguments):
    for title in script.size(CHANGES, tiny=["same cost"]):
        with script.temporary_folder() as folder:
            print(title, try_change(folder, CHANGES[title], arguments.trials))


if __name__ == "__main__":
    parser = script.Parser(__doc__)
    parser.add_argument("trials", nargs="?", type=int, default=60)
    parser.run(main, tiny=["1"])
