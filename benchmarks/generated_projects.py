"""Many generated projects, each with one pull request, and the count of each outcome.

    python benchmarks/generated_projects.py [--count 500] [--first 0]

tests/generated_projects.py says what they are made of. No clock decides their verdicts, so several run at once.
"""

import argparse
import collections
import concurrent.futures
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.generated_projects import Choices, GeneratedProject


def gate(seed):
    choices = Choices.drawn(seed)
    with tempfile.TemporaryDirectory() as folder:
        return choices, GeneratedProject(choices, folder).pull_request()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--first", type=int, default=0)
    arguments = parser.parse_args()
    seeds = range(arguments.first, arguments.first + arguments.count)
    counts, faults = collections.Counter(), 0
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        for seed, (choices, outcome) in zip(seeds, pool.map(gate, seeds), strict=True):
            counts[choices.change, outcome.verdict] += 1
            fault = outcome.fault(choices)
            faults += fault is not None
            print(f"{seed}: {outcome.verdict}: {choices}", flush=True)
            if fault:
                print(f"FAULT: {fault}\n{outcome.output}", flush=True)
    for (change, verdict), count in sorted(counts.items()):
        print(f"{change}, {verdict}: {count}")
    print(f"faults: {faults}")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
