"""The entries of latencies.json: one for each candidate, and one for each file that didn't run."""

import hashlib
import math
import re
import statistics
from collections.abc import Callable
from pathlib import Path

from msgspec import Struct

from pytest_ortperf.domain.errors import OrtperfError
from pytest_ortperf.domain.evidence import figure_behind
from pytest_ortperf.domain.metrics import Metric
from pytest_ortperf.domain.results import LARGEST_DIFFERENCE
from pytest_ortperf.domain.statistics import quantile
from pytest_ortperf.domain.units import rounded
from pytest_ortperf.environments.machine import Machine
from pytest_ortperf.measure.alone import Needs, run_alone
from pytest_ortperf.measure.subjects import Subject
from pytest_ortperf.system import host
from pytest_ortperf.targets.model.subject import take_profiles
from pytest_ortperf.tune.files import RacedFile, name_from
from pytest_ortperf.tune.quality import Quality
from pytest_ortperf.tune.search import Tuning
from pytest_ortperf.tune.space import Candidate

# File systems allow 255 bytes, and a prefix and a suffix are added.
_LONGEST_NAME = 150


class CodeSnippet(Struct):
    execution_provider: str
    environment_variables: dict[str, str]
    code: str


class Entry(Struct, omit_defaults=True, kw_only=True):
    """One configuration in latencies.json. docs/tuner.md describes the fields."""

    name: str
    command: str
    avg: float | None = None
    median: float | None = None
    p90: float | None = None
    p95: float | None = None
    p99: float | None = None
    throughput: float | None = None
    low: float | None = None
    high: float | None = None
    configuration: str
    model: str | None = None
    label: str | None = None
    variant: str | None = None
    layers_in_float: list[str] = []
    size_bytes: int | None = None
    memory_bytes: int | None = None
    score: float | None = None
    differences: dict[str, float] = {}
    within_quality: bool | None = None
    quality_fault: str | None = None
    best_of_model: bool | None = None
    processes: int | None = None
    recommended: bool | None = None
    tied: bool | None = None
    defaults: bool | None = None
    within_limit: bool | None = None
    code_snippet: CodeSnippet | None = None
    cpu_usage: float | None = None
    gpu_usage: float | None = None
    memory_util: float | None = None
    profile_error: str | None = None
    result: str | None = None
    error: str | None = None


def file_stem(name: str) -> str:
    """A name that every file system takes. It is the candidate's `name` in latencies.json too."""
    plain = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)
    if len(plain) <= _LONGEST_NAME and plain == name.replace(":", "_"):
        return plain
    return f"{plain[:_LONGEST_NAME]}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:6]}"


def entries(tuning: Tuning, objective: str, command: Callable[[Candidate], str]) -> dict[Candidate, Entry]:
    """Fastest first, and then those that failed. Times are corrected for the machine's drift between heats."""
    by_candidate = {}
    for candidate in tuning.ranking.ranked():
        by_candidate[candidate] = _timed_entry(tuning, candidate, objective, command(candidate))
    for candidate, cause in tuning.ranking.failures.items():
        by_candidate[candidate] = Entry(
            name=_name_of(candidate),
            command=command(candidate),
            configuration=candidate.name,
            result="error",
            error=str(cause),
        )
    return by_candidate


def _name_of(candidate: Candidate) -> str:
    return file_stem(f"{candidate.model}-{candidate.name}" if candidate.model else candidate.name)


def _timed_entry(tuning: Tuning, candidate: Candidate, objective: str, command: str) -> Entry:
    ranking = tuning.ranking
    cost = ranking.cost_ms(candidate)
    observations = ranking.seen(candidate)
    times = sorted(time * cost / seen.cost_ms for seen in observations for time in seen.times_ms)
    margin = ranking.margin(candidate)
    bounds = [cost * math.exp(-margin), cost * math.exp(margin)]
    if objective == "throughput":
        bounds = [1000 / bound for bound in bounds]
    low, high = sorted(map(rounded, bounds))
    return Entry(
        name=_name_of(candidate),
        command=command,
        avg=rounded(cost if objective == "median" else statistics.fmean(times)),
        median=rounded(cost if objective == "median" else quantile(times, 0.5)),
        p90=rounded(quantile(times, 0.9)),
        p95=rounded(quantile(times, 0.95)),
        p99=rounded(cost) if objective == "p99" else None,
        throughput=rounded(1000 / cost) if objective == "throughput" else None,
        low=low,
        high=high,
        configuration=candidate.name,
        processes=len(observations),
        recommended=candidate == tuning.pick,
        tied=candidate in tuning.ties,
        defaults=candidate == tuning.defaults,
        within_limit=ranking.overshoot(candidate) == 1,
        best_of_model=tuning.best_of_files.get(candidate.model) == candidate,
    )


def add_quality(entry: Entry, quality: Quality) -> None:
    entry.score = quality.score
    entry.differences = {
        metric.value: rounded(min(difference.amount, LARGEST_DIFFERENCE))
        for metric, difference in quality.differences.items()
    }
    entry.within_quality = quality.fault is None
    entry.quality_fault = quality.fault


def add_file(entry: Entry, file: RacedFile, root: Path) -> None:
    entry.model = name_from(root, file.model)
    entry.label = file.label
    entry.size_bytes = file.files.size if file.files else None
    if file.variant:
        entry.variant = file.variant.name
        entry.layers_in_float = list(file.variant.in_float) if file.files else []


def entry_of_a_failed(file: RacedFile) -> Entry:
    return Entry(name=file_stem(file.label), command="", configuration="", result="error", error=file.error)


def code_snippet(subject: Subject, source: str) -> CodeSnippet:
    variables = {name: value for name, value in subject.env.items() if value is not None}
    return CodeSnippet(subject.provider.full_name, variables, source)


def add_usage(machine: Machine, subject: Subject, entry: Entry) -> None:
    """What it takes of the machine, when it runs by itself."""
    try:
        run = run_alone(machine, subject, Needs(is_brief=True))
    except OrtperfError as error:
        entry.profile_error = str(error)
        return
    figures = run.figures
    entry.cpu_usage = rounded(min(1, figures.get(Metric.CPU, 100) / 100 / host.usable_cores()))
    entry.gpu_usage = rounded(figures.get(Metric.GPU, 0) / 100)
    entry.memory_util = rounded(figures.get(Metric.MEMORY, 0) / host.total_memory())
    memory = figure_behind(Metric.MEMORY, [run])
    if memory in figures:
        entry.memory_bytes = int(figures[memory])


def profile(machine: Machine, subject: Subject, entry: Entry, profile_path: Path) -> list[list[object]]:
    """Returns a table of where the time goes."""
    try:
        nodes = take_profiles(machine, [subject], [profile_path], most_turns=1)[0].nodes
    except OrtperfError as error:
        entry.profile_error = str(error)
        return []
    slowest_first = sorted(nodes, key=lambda node: -statistics.median(node.turns_us))
    return [
        [node.name, node.op, node.provider, round(node.runs, 2), round(statistics.median(node.turns_us), 1)]
        for node in slowest_first
    ]
