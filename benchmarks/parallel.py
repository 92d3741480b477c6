"""False alarms and speed-up under `-n 2`, on one-thread cases of the same cost.

python benchmarks/parallel.py
"""

import statistics
import tempfile
from pathlib import Path

import commands
import planted

MODELS, RUNS = 40, 3

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        project, alarms, speed_ups = commands.new_project(Path(temporary)), [], []
        for variant in range(RUNS + 1):
            for index in range(MODELS):
                planted.write(
                    project / f"models/{index}.onnx", planted.FAMILIES[index % 4], planted.BASE, [2000, index, variant]
                )
            cases, together = commands.ours(project, [1], "-n2", "--max-worker-restart=0")
            if variant:
                alarms += [case["failed"] for case in cases]
                speed_ups.append(commands.ours(project, [1])[1] / together)
    print(f"-n 2: {sum(alarms)} false alarms in {len(alarms)}; {statistics.median(speed_ups):.2f}x as fast", speed_ups)
