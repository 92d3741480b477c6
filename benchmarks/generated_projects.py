"""Many generated projects, each with one pull request, and the count of each outcome.

    python benchmarks/generated_projects.py [--count 500] [--first 0]

tests/generated_projects.py says what they are made of. No clock decides their verdicts, so several run at once.
"""

import collections
import concurrent.futures
import os

import script

from tests.generated_projects import Choices, GeneratedProject


def gate(seed):
    choices = Choices.drawn(seed)
    with script.temporary_folder() as folder:
        return choices, GeneratedProject(choices, folder).pull_request()


def main(arguments):
    seeds = range(arguments.first, arguments.first + arguments.count)
    counts = collections.Counter()
    faults = 0
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        for seed, (choices, outcome) in zip(seeds, pool.map(gate, seeds), strict=True):
            counts[choices.change, outcome.verdict] += 1
            print(f"{seed}: {outcome.verdict}: {choices}", flush=True)
            fault = outcome.fault(choices)
            if fault:
                faults += 1
                print(f"FAULT: {fault}\n{outcome.output}", flush=True)
    for (change, verdict), count in sorted(counts.items()):
        print(f"{change}, {verdict}: {count}")
    print(f"faults: {faults}")
    return 1 if faults else 0


if __name__ == "__main__":
    parser = script.Parser(__doc__)
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--first", type=int, default=0)
    parser.run(main, tiny=["--count 1"])
