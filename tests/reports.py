"""Report documents for the renderers' tests."""

import json

from pytest_ortperf.domain.documents import from_json
from pytest_ortperf.domain.results import Report
from tests import FORMAT_1

HOSTILE = '=1+1 </script><img src=x onerror="document.title=1"> | `a` \\| [x](y) @all\n::error::x,\x1b[31m'


def document(count=1, name="model"):
    """A real report's first case, `count` times over; every tenth has failed."""
    report = json.loads((FORMAT_1 / "report.json").read_text())
    case = report["cases"][0]
    cases = []
    for index in range(count):
        model, threads = f"{name}{index // 4}.onnx", 2 ** (index % 4)
        failed = index % 10 == 9 or count == 1
        ratio, verdict = 1 + index / 1000, "regressed" if failed else "ok"
        cases.append(
            case
            | {"id": f"{model}[cpu-t{threads}]", "model": model, "threads": str(threads), "thread_count": threads}
            | {
                "verdict": verdict,
                "failed": failed,
                "accepted": False,
                "ratio": ratio,
                "comparisons": {"median": case["comparisons"]["median"] | {"ratio": ratio, "verdict": verdict}},
            }
            | {"message": f"{name} is slower\n{case['message']}", "notes": [name], "baseline": f"{model}.json"}
        )
    return from_json(report | {"cases": cases}, Report)
