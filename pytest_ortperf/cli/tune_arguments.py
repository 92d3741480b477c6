"""The arguments of `ortperf tune`, with those of the 2019 perf-test tool that it descends from."""

import argparse
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_ortperf.cli.context import add_flags, given_flags
from pytest_ortperf.domain import units
from pytest_ortperf.domain.errors import UsageError, did_you_mean
from pytest_ortperf.domain.text import read_json

_OBJECTIVES = ("median", "p99", "throughput")
# name: short flag, help
_OF_2019 = {
    "model": (None, "the same as MODEL"),
    "result": (None, "the folder for the results (default: ortperf-result)"),
    "execution_provider": ("-e", "the same as --eps"),
    "mode": ("-m", "fixed measuring of every candidate: times or duration"),
    "repeated_times": ("-r", "calls for each candidate, in the mode times (default: 20)"),
    "duration_times": ("-t", "seconds for each candidate, in the mode duration (default: 10)"),
    "threadpool_size": ("-x", "inter-op threads of the parallel executor"),
    "num_threads": ("-n", "the most intra-op threads to try"),
    "top_n": ("-s", "how many get a profile and code (default: 5)"),
    "optimization_level": ("-o", "0 to 3: disable, basic, extended, all"),
    "config": (None, "accepted, and has no effect"),
}


@dataclass(frozen=True)
class TuneArguments:
    model: str
    flags: dict[str, Any]
    result: Path
    objective: str
    latency_limit_ms: float | None
    calls: int | None
    duration_s: float | None
    most_threads: int | None
    top: int
    notes: list[str]


def define_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_path", nargs="?", metavar="MODEL|TEST_ID")
    parser.add_argument("--objective", default="median", metavar="|".join(_OBJECTIVES))
    parser.add_argument("--latency-limit", metavar="20ms", help="the p99 that a configuration must keep under")
    add_flags(
        parser,
        *("eps", "env", "option", "dim", "shape", "inputs", "seed", "runtime", "offline", "timeout"),
        threads="intra-op threads to choose from (default: any)",
        callers="concurrent callers, for the objective throughput (default: searched)",
        max_time="a budget in seconds for the whole search",
        tolerance="outputs=1%: how far a configuration's outputs may be from the CPU defaults'",
    )
    group = parser.add_argument_group("as in the 2019 perf-test tool")
    for name, (short, text) in _OF_2019.items():
        group.add_argument(*filter(None, [short, f"--{name}"]), metavar=name.split("_")[-1].upper(), help=text)
    group.add_argument(
        "-P",
        "--parallel",
        nargs="?",
        const="true",
        metavar="BOOL",
        help="try the parallel executor on any graph; false: never",
    )
    group.add_argument(
        "--input_json", type=Path, metavar="FILE", help="a JSON object with these keys; flags win over it"
    )


def _from_json(path: Path) -> dict[str, Any]:
    loaded = read_json(path, "Correct that line.")
    if not isinstance(loaded, dict):
        raise UsageError(f'{path} must hold one object, like {{"model": "model.onnx"}}.')
    known = [*_OF_2019, "duration_time", "parallel"]
    for key in loaded.keys() - known:
        raise UsageError(f"{path}: unknown key {key!r}.{did_you_mean(key, known)} Keys: {', '.join(known)}.")
    return {"duration_times" if key == "duration_time" else key: value for key, value in loaded.items()}


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_as_text, value))
    return (
        "" if value is None else str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
    )


def read_arguments(arguments: argparse.Namespace) -> TuneArguments:
    typed = {key: getattr(arguments, key) for key in (*_OF_2019, "parallel")}
    if typed["parallel"] and typed["parallel"].lower().endswith((".onnx", ".ort")):  # -P model.onnx
        arguments.model_path, typed["parallel"] = typed["parallel"], "true"
    sources = (_from_json(arguments.input_json) if arguments.input_json else {}, typed)
    old = {key: text for source in sources for key, value in source.items() if (text := _as_text(value))}
    if not (model := arguments.model_path or old.get("model")):
        raise UsageError("Name the model to tune, or a test: ortperf tune model.onnx.")
    objective = arguments.objective.lower()
    if objective not in _OBJECTIVES:
        raise UsageError(
            f"--objective: unknown objective {objective!r}.{did_you_mean(objective, _OBJECTIVES)} Use "
            f"{', '.join(_OBJECTIVES)}."
        )
    mode = old.get(
        "mode", "times" if "repeated_times" in old else "duration" if "duration_times" in old else ""
    ).lower()
    if mode not in ("", "times", "duration"):
        raise UsageError(
            f"--mode: unknown mode {mode!r}.{did_you_mean(mode, ('times', 'duration'))} Use times or duration."
        )
    if mode and objective == "throughput":
        raise UsageError(
            "Fixed measuring times one caller, so it can't rank by throughput. Drop --mode, or --objective."
        )
    # One number is a bound, as it was in that tool. A list or a word is taken as --threads takes it.
    most_threads = int(old.pop("num_threads")) if re.fullmatch(r"[0-9]{1,9}", old.get("num_threads", "")) else 0
    return TuneArguments(
        model=model,
        flags=_with_2019_flags(given_flags(arguments), old),
        result=Path(old.get("result", "ortperf-result")).expanduser(),
        objective=objective,
        latency_limit_ms=units.parse_ms(arguments.latency_limit, "--latency-limit")
        if arguments.latency_limit
        else None,
        calls=units.parse_count(old.get("repeated_times", 20), "--repeated_times") if mode == "times" else None,
        duration_s=units.parse_seconds(old.get("duration_times", 10), "--duration_times")
        if mode == "duration"
        else None,
        most_threads=most_threads or None,
        top=units.parse_count(old.get("top_n", 5), "--top_n"),
        notes=["--config has no effect: onnxruntime is installed, not built."] if "config" in old else [],
    )


def _with_2019_flags(flags: dict[str, Any], old: dict[str, str]) -> dict[str, Any]:
    options = []
    if "optimization_level" in old:
        options.append(f"opt_level={old['optimization_level']}")
    if old.get("threadpool_size", "0") not in ("0", "-1"):
        options.append(f"inter_threads={old['threadpool_size']}")
    if "parallel" in old:
        options.append("execution_mode=sequential" + ",parallel" * units.parse_switch(old["parallel"], "--parallel"))
    added = {
        "option": options,
        "eps": [old["execution_provider"]] if "execution_provider" in old else [],
        "threads": [old["num_threads"]] if old.get("num_threads", "-1") != "-1" else [],
    }
    return flags | {key: [*flags.get(key, []), *values] for key, values in added.items() if values}
