"""The arguments of `ortperf tune`. It also takes those of the 2019 perf-test tool that it descends from."""

import argparse
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytest_ortperf.cli.context import add_flags, given_flags
from pytest_ortperf.config.project import absolute
from pytest_ortperf.config.rules import limit_pairs
from pytest_ortperf.domain import units
from pytest_ortperf.domain.errors import UsageError, did_you_mean
from pytest_ortperf.domain.text import read_json
from pytest_ortperf.tune.quality import DEFAULT_LIMIT, Scorer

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
    """A model's path, or a test's id."""
    other_models: list[str]
    variants: bool
    scorer: Scorer | None
    measure_only: bool
    flags: dict[str, Any]
    """The gate's, with those that the arguments of 2019 stand for."""
    result: Path | None
    """None if nothing is to be written."""
    objective: str
    latency_limit_ms: float | None
    calls: int | None
    duration_s: float | None
    most_threads: int | None
    top: int
    """How many of the best get a profile and code."""
    notes: list[str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models", nargs="*", metavar="MODEL|TEST_ID", help="further models are raced against the first, the reference"
    )
    parser.add_argument("--variants", action="store_true", help="also race fused and quantised variants of it")
    parser.add_argument(
        "--score", metavar="FILE:FUNCTION", help="your measure of quality: it takes a session, and more is better"
    )
    parser.add_argument(
        "--measure-only",
        action="store_true",
        help="time what the flags name beside the defaults; pick nothing, and write only with --result",
    )
    parser.add_argument("--objective", default="median", metavar="|".join(_OBJECTIVES))
    parser.add_argument("--latency-limit", metavar="20ms", help="the p99 that a configuration must keep under")
    add_flags(
        parser,
        *("eps", "env", "option", "dim", "shape", "inputs", "seed", "runtime", "offline", "timeout"),
        threads="intra-op threads to choose from (default: any)",
        callers="concurrent callers, for the objective throughput (default: searched)",
        max_time="a budget in seconds for the whole search",
        tolerance="score=1%, or argmax, cosine or outputs: how much quality may be lost (default: outputs=1%)",
    )

    group = parser.add_argument_group("as in the 2019 perf-test tool")
    for name, (short, text) in _OF_2019.items():
        spellings = [short, f"--{name}"] if short else [f"--{name}"]
        group.add_argument(*spellings, metavar=name.split("_")[-1].upper(), help=text)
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


def read_arguments(arguments: argparse.Namespace) -> TuneArguments:
    if arguments.parallel and arguments.parallel.lower().endswith((".onnx", ".ort")):  # -P model.onnx
        arguments.models.append(arguments.parallel)
        arguments.parallel = "true"
    of_2019 = _arguments_of_2019(arguments)
    typed = [arguments.model, *arguments.models] if arguments.model else arguments.models
    model, *other_models = typed or [of_2019.get("model", "")]
    if not model:
        raise UsageError("Name the model to tune, or a test: ortperf tune model.onnx.")

    objective = arguments.objective.lower()
    if objective not in _OBJECTIVES:
        raise UsageError(
            f"--objective: unknown objective {objective!r}.{did_you_mean(objective, _OBJECTIVES)} Use "
            f"{', '.join(_OBJECTIVES)}."
        )
    mode = _fixed_mode(of_2019)
    if mode and objective == "throughput":
        raise UsageError(
            "Fixed measuring times one caller, so it can't rank by throughput. Drop --mode, or --objective."
        )

    # One number is a bound, as it was in that tool. A list or a word is taken as --threads takes it.
    most_threads = None
    if re.fullmatch(r"[0-9]{1,9}", of_2019.get("num_threads", "")):
        most_threads = int(of_2019.pop("num_threads")) or None
    flags = _with_2019_flags(given_flags(arguments), of_2019)
    scorer = _take_scorer(arguments.score, flags)
    if arguments.measure_only and arguments.variants:
        raise UsageError("--measure-only makes no variants. Name their files after the model, or drop it.")
    writes = "result" in of_2019 or not arguments.measure_only

    latency_limit_ms = calls = duration_s = None
    if arguments.latency_limit:
        latency_limit_ms = units.parse_ms(arguments.latency_limit, "--latency-limit")
    if mode == "times":
        calls = units.parse_count(of_2019.get("repeated_times", 20), "--repeated_times")
    if mode == "duration":
        duration_s = units.parse_seconds(of_2019.get("duration_times", 10), "--duration_times")
    return TuneArguments(
        model=model,
        other_models=other_models,
        variants=arguments.variants,
        scorer=scorer,
        measure_only=arguments.measure_only,
        flags=flags,
        result=_result_folder(of_2019.get("result", "ortperf-result")) if writes else None,
        objective=objective,
        latency_limit_ms=latency_limit_ms,
        calls=calls,
        duration_s=duration_s,
        most_threads=most_threads,
        top=units.parse_count(of_2019.get("top_n", 5), "--top_n"),
        notes=["--config has no effect: onnxruntime is installed, not built."] if "config" in of_2019 else [],
    )


def _take_scorer(typed: str | None, flags: dict[str, Any]) -> Scorer | None:
    """The score's limit is taken out of `flags`, since the gate knows no such metric."""
    pairs = limit_pairs(flags.pop("tolerance", []))
    limits = [units.parse_fraction(limit, "--tolerance score") for name, limit in pairs if name.lower() == "score"]
    others = [f"{name}={limit}" if name else limit for name, limit in pairs if name.lower() != "score"]
    if others:
        flags["tolerance"] = others
    if typed is None:
        if limits:
            raise UsageError("--tolerance score needs a function that gives the score. Add --score FILE:FUNCTION.")
        return None

    file, _, function = typed.replace("::", ":").strip().rpartition(":")
    if not file.endswith(".py") or not function.isidentifier():
        raise UsageError(f"--score: can't read {typed!r}. Name a file and a function, like quality.py:accuracy.")
    path = absolute(file, Path.cwd())
    if not path.is_file():
        near = did_you_mean(path.name, [neighbour.name for neighbour in path.parent.glob("*.py")])
        raise UsageError(f"--score: {path} doesn't exist.{near} Check the path.")
    return Scorer(typed, path, function, Path.cwd(), limits[-1] if limits else DEFAULT_LIMIT)


def _result_folder(typed: str) -> Path:
    try:
        return Path(typed).expanduser()
    except RuntimeError:
        raise UsageError(f"--result: the home folder in {typed} isn't known. Write the whole path.") from None


def _arguments_of_2019(arguments: argparse.Namespace) -> dict[str, str]:
    """Those that aren't empty, as text. What is typed wins over --input_json."""
    from_json = _from_json(arguments.input_json) if arguments.input_json else {}
    typed = {key: getattr(arguments, key) for key in (*_OF_2019, "parallel")}
    given = {}
    for key, value in (*from_json.items(), *typed.items()):
        text = _as_text(value)
        if text:
            given[key] = text
    return given


def _from_json(path: Path) -> dict[str, Any]:
    loaded = read_json(path, "Correct that line.")
    if not isinstance(loaded, dict):
        raise UsageError(f'{path} must hold one object, like {{"model": "model.onnx"}}.')
    known = [*_OF_2019, "duration_time", "parallel"]
    for key in loaded:
        if key not in known:
            raise UsageError(f"{path}: unknown key {key!r}.{did_you_mean(key, known)} Keys: {', '.join(known)}.")
    return {"duration_times" if key == "duration_time" else key: value for key, value in loaded.items()}


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, list):
        return ",".join(map(_as_text, value))
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).strip()


def _fixed_mode(of_2019: dict[str, str]) -> str | None:
    """`times` or `duration`. None leaves it to the search how long each candidate is measured."""
    if "mode" in of_2019:
        mode = of_2019["mode"].lower()
        if mode not in ("times", "duration"):
            raise UsageError(
                f"--mode: unknown mode {mode!r}.{did_you_mean(mode, ('times', 'duration'))} Use times or duration."
            )
        return mode
    if "repeated_times" in of_2019:
        return "times"
    return "duration" if "duration_times" in of_2019 else None


def _with_2019_flags(flags: dict[str, Any], of_2019: dict[str, str]) -> dict[str, Any]:
    merged = dict(flags)

    def add(flag: str, value: str) -> None:
        merged[flag] = [*merged.get(flag, []), value]

    if "optimization_level" in of_2019:
        add("option", f"opt_level={of_2019['optimization_level']}")
    if of_2019.get("threadpool_size", "0") not in ("0", "-1"):
        add("option", f"inter_threads={of_2019['threadpool_size']}")
    if "parallel" in of_2019:
        tries_parallel = units.parse_switch(of_2019["parallel"], "--parallel")
        add("option", "execution_mode=sequential,parallel" if tries_parallel else "execution_mode=sequential")
    if "execution_provider" in of_2019:
        add("eps", of_2019["execution_provider"])
    if of_2019.get("num_threads", "-1") != "-1":
        add("threads", of_2019["num_threads"])
    return merged
