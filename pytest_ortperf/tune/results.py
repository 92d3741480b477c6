"""A finished search as a document, with a closer look at the best few."""

import hashlib
import math
import re
import statistics
from collections.abc import Callable
from pathlib import Path

from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.domain.results import Json
from pytest_ortperf.domain.units import format_change, format_ms, rounded
from pytest_ortperf.environments.lab import Lab
from pytest_ortperf.measure.alone import Needs, quantile, run_alone
from pytest_ortperf.system import host
from pytest_ortperf.targets.model.operators.profiles import take_profiles
from pytest_ortperf.tune import code
from pytest_ortperf.tune.measuring import WorkerTrack
from pytest_ortperf.tune.search import Tuning
from pytest_ortperf.tune.space import Candidate

_LONGEST_NAME = 150


def file_stem(name: str) -> str:
    """A name that every file system takes. It is the candidate's `name` in latencies.json too."""
    plain = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)
    if len(plain) <= _LONGEST_NAME and plain == name.replace(":", "_"):
        return plain
    return f"{plain[:_LONGEST_NAME]}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:6]}"


def entries(tuning: Tuning, objective: str, command: Callable[[Candidate], str]) -> dict[Candidate, Json]:
    """Best first. Times are corrected for the machine's drift from one heat to the next."""
    standings, found = tuning.standings, {}
    for candidate in standings.ranked():
        cost, seen = standings.cost_ms(candidate), standings.seen(candidate)
        times = sorted(time * cost / one.cost_ms for one in seen for time in one.times_ms)
        figures = {"avg": cost if objective == "median" else statistics.fmean(times), "median": quantile(times, 0.5)}
        figures |= {name: quantile(times, share) for name, share in (("p90", 0.9), ("p95", 0.95))}
        figures |= (
            {"p99": cost} if objective == "p99" else {"throughput": 1000 / cost} if objective == "throughput" else {}
        )
        found[candidate] = {
            "name": file_stem(candidate.name),
            "command": command(candidate),
            **{name: rounded(value) for name, value in figures.items()},
            "configuration": candidate.name,
            "processes": len(seen),
            "recommended": candidate == tuning.pick,
            "tied": candidate in tuning.ties,
            "defaults": candidate == tuning.defaults,
            "within_limit": standings.overshoot(candidate) == 1,
        }
    for candidate, cause in standings.failures.items():
        found[candidate] = {
            "name": file_stem(candidate.name),
            "command": command(candidate),
            "configuration": candidate.name,
            "result": "error",
            "error": cause,
        }
    return found


def code_snippet(track: WorkerTrack, candidate: Candidate) -> Json:
    subject = track.subject(candidate)
    return {
        "execution_provider": candidate.provider.full_name,
        "environment_variables": {name: value for name, value in subject.env.items() if value is not None},
        "code": code.python_source(subject, candidate.name, None),
    }


def look_closer(
    lab: Lab, track: WorkerTrack, candidate: Candidate, profile_path: Path
) -> tuple[Json, list[list[object]]]:
    """Utilisation, each as a share of the whole, and a table of where the time goes."""
    subject = track.subject(candidate)
    try:
        figures = run_alone(lab, subject, Needs(), long=False).figures
        nodes = take_profiles(lab, [subject], [profile_path])[0].nodes
    except OrtperfError as error:
        return {"profile_error": str(error)}, []
    usage = {
        "cpu_usage": rounded(min(1, figures.get("cpu_percent", 100) / 100 / host.usable_cores())),
        "gpu_usage": rounded(figures.get("gpu_percent", 0) / 100),
        "memory_util": rounded(figures.get("memory_bytes", 0) / host.total_memory()),
    }
    timed = sorted(((statistics.median(node.turns_us), node) for node in nodes), key=lambda pair: -pair[0])
    return usage, [[node.name, node.op, node.provider, round(node.runs, 2), round(time, 1)] for time, node in timed]


def conclusion(tuning: Tuning, objective: str) -> list[str]:
    standings, pick, gain = tuning.standings, tuning.pick, tuning.gain
    lines = ["Interrupted: this is the best so far."] if tuning.interrupted else []
    lines += ["The time budget ended the search early."] if tuning.out_of_time else []
    if pick is None:
        return [*lines, "No configuration ran."]
    sign, cost = -1 if objective == "throughput" else 1, standings.cost_ms(pick)
    figure = f"{1000 / cost:,.1f} calls/s" if objective == "throughput" else f"{objective} {format_ms(cost)}"
    lines.append(f"Best: {pick.name}, {figure}.")
    if standings.overshoot(pick) > 1:
        lines.append(
            f"No configuration met the latency limit; this one is closest, at {standings.overshoot(pick):.2f} times it."
        )
    if gain:
        change = format_change(math.exp(sign * gain.estimate), *sorted(math.exp(sign * bound) for bound in gain[1:]))
        opening = (
            "Against onnxruntime's defaults"
            if tuning.beats_defaults
            else "Nothing beats onnxruntime's defaults for certain. Against them"
        )
        lines.append(f"{opening}, in fresh processes: {objective} {change}.")
    elif pick == tuning.defaults:
        lines.append("Nothing beats onnxruntime's defaults.")
    else:
        lines.append("Its gain over onnxruntime's defaults is not confirmed.")
    if tuning.ties:
        lines.append(
            f"It ties with {', '.join(one.name for one in tuning.ties[:4])}{', ...' * (len(tuning.ties) > 4)}."
        )
    return lines
