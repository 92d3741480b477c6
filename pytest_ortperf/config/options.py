"""Session and provider options: their names, their values, and what they mean to onnxruntime.

An option is kept as two texts, a key and a value. `parse_key` and `parse_value` give each one spelling, and the other
functions expect that spelling.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from pytest_ortperf.config import providers
from pytest_ortperf.domain import units
from pytest_ortperf.domain.errors import UsageError, did_you_mean
from pytest_ortperf.domain.evidence import Rate

CUSTOM_OPS = "custom_ops"
TEXT_SIZES = {"prompt_tokens": 131_072, "new_tokens": 4_096}
"""Each with its largest value."""
_LONGEST_IDLE_MS = 10_000
_LOWEST_RATE = 0.1
_LEVELS = {
    "disable": "ORT_DISABLE_ALL",
    "basic": "ORT_ENABLE_BASIC",
    "extended": "ORT_ENABLE_EXTENDED",
    "layout": "ORT_ENABLE_LAYOUT",
    "all": "ORT_ENABLE_ALL",
}
_MODES = {"sequential": "ORT_SEQUENTIAL", "parallel": "ORT_PARALLEL"}
_SPELLINGS = {
    "opt_level": {
        **{name: name for name in _LEVELS},
        **{constant.lower(): name for name, constant in _LEVELS.items()},
        **dict.fromkeys(("none", "off", "disabled", "0"), "disable"),
        "1": "basic",
        "2": "extended",
        "3": "all",
        "99": "all",
    },
    "execution_mode": {
        **{name: name for name in _MODES},
        **{constant.lower(): name for name, constant in _MODES.items()},
    },
}
_SWITCHES = ("spinning", "flush_denormals", "mem_arena", "mem_pattern", "io_binding")
_NAMES = (*_SPELLINGS, "inter_threads", *_SWITCHES, CUSTOM_OPS, "idle", "rate", *TEXT_SIZES)
_OTHER_NAMES = {
    **dict.fromkeys(("graph_optimization_level", "optimization_level"), "opt_level"),
    **dict.fromkeys(("enable_cpu_mem_arena", "cpu_mem_arena", "memory_arena", "arena"), "mem_arena"),
    **dict.fromkeys(("enable_mem_pattern", "memory_pattern"), "mem_pattern"),
    **dict.fromkeys(("custom_op_library", "custom_op_libraries"), CUSTOM_OPS),
    "inter_op_num_threads": "inter_threads",
}
_ENTRY_PREFIXES = ("session.", "ep.", "optimization.", "mlas.")
_TENSORRT_SWITCH = re.compile(
    r"tensorrt\.trt_\w*(_enable|_fallback|_log|force_\w+|dump_\w+|_native_calibration_table|_hw_compatible)"
)
# Whole words of a key, so that `trt_profile_min_shapes` names no file and `directml.` no folder.
_NAMES_A_PLACE = re.compile(
    r"(?<![a-z])(\w*paths?|files?|filename|dirs?|directory|folder|librar(y|ies)|libs?|dump|debug|prefix|load_config"
    r"|context_enable|table_name|compute_stream|device_id)(?![a-z])"
)
_PLAIN_VALUE = re.compile(r"[\w:;,+ -]{0,200}|\d+\.\d+|\d+(\.\d+)?(%|/s)", re.ASCII)


def parse_key(text: str, what: str) -> str:
    """A session entry as it is, a provider's option under the provider's short name, or one of our own names."""
    key = text.strip()
    if key.startswith(_ENTRY_PREFIXES):
        return key
    prefix, _, rest = key.partition(".")
    provider = providers.lookup(prefix) if rest else None
    if provider:
        return f"{provider.name}.{rest}"

    name = key.lower().replace("-", "_")
    name = _OTHER_NAMES.get(name, name)
    if name in _NAMES:
        return name
    if name in ("threads", "intra_threads", "intra_op_num_threads"):
        raise UsageError(f"{what}: threads are an axis of their own. Use --ort-threads or ort_threads.")
    raise UsageError(
        f"{what}: unknown option {key!r}.{did_you_mean(name, _NAMES)} Options: {', '.join(_NAMES)}, "
        "any session.* entry, or a provider's own, such as cuda.device_id."
    )


def parse_value(key: str, value: object, what: str) -> str:
    """One spelling for each value, so that ids and recipes don't depend on how it was typed."""
    what = f"{what} {key}"
    if key in _SPELLINGS:
        text = str(value).strip().lower().rpartition(".")[2]  # onnxruntime's own enums too
        if text not in _SPELLINGS[key]:
            choices = list(dict.fromkeys(_SPELLINGS[key].values()))
            raise UsageError(
                f"{what}: unknown value {str(value)!r}.{did_you_mean(text, choices)} Use {', '.join(choices)}."
            )
        return _SPELLINGS[key][text]
    if key in _SWITCHES:
        return str(units.parse_switch(value, what)).lower()
    if key == "idle":
        return _pause(value, what)
    if key == "rate":
        return _rate(value, what)
    if key in TEXT_SIZES:
        count = units.parse_count(value, what)
        if count > TEXT_SIZES[key]:
            raise UsageError(f"{what}: {count:,} is more than the limit of {TEXT_SIZES[key]:,}. Lower it.")
        return str(count)
    if key == "inter_threads":
        return str(units.parse_thread_count(value, what, least=0))
    if key.endswith(".device_id"):
        return str(units.parse_count(value, what, least=0))
    if _TENSORRT_SWITCH.fullmatch(key):
        return str(units.parse_switch(value, what))  # TensorRT throws on "1"

    lowered = str(value).lower()
    if lowered in ("true", "false") and not key.startswith("openvino."):
        return "1" if lowered == "true" else "0"
    return lowered if isinstance(value, bool) else str(value).strip()


def _pause(value: object, what: str) -> str:
    """In whole milliseconds where that is exact, and else in microseconds."""
    is_zero = re.fullmatch(r"0(\.0*)? ?(us|ms|s)?", str(value).strip())
    ms = 0.0 if is_zero else units.parse_ms(value, what)
    if ms > _LONGEST_IDLE_MS:
        raise UsageError(f"{what}: {value} is more than the limit of {_LONGEST_IDLE_MS // 1000}s. Shorten it.")
    microseconds = round(ms * 1000)
    return f"{microseconds}us" if microseconds % 1000 else f"{microseconds // 1000}ms"


def _rate(value: object, what: str) -> str:
    """Calls per second, or a share of what a version can serve."""
    if str(value).strip().endswith("%"):
        share = units.parse_fraction(value, what)
        if not 0 < share < 1:
            raise UsageError(f"{what}: {value} of what a version can serve is no rate to compare at. Use 1% to 99%.")
        return f"{share * 100:g}%"
    try:
        per_s = units.parse_rate(value, what)
    except UsageError:
        raise UsageError(f"{what}: can't read {str(value)!r}. Write it like 80/s, or like 70%.") from None
    if per_s < 1 and str(value).strip()[-1].isdigit():
        raise UsageError(f"{what}: {value} needs its unit. Did you mean {per_s * 100:g}% or {per_s:g}/s?")
    if per_s < _LOWEST_RATE:
        raise UsageError(f"{what}: {value} is less than the limit of {_LOWEST_RATE}/s. For rare calls, use idle.")
    return f"{per_s:.10g}/s"


def rate_of(options: Mapping[str, str]) -> Rate | None:
    text = options.get("rate")
    if text is None:
        return None
    if idle_ns(options):
        raise UsageError("The options idle and rate both say when calls are made. Keep one of them.")
    if text.endswith("%"):
        return Rate(share=float(text.removesuffix("%")) / 100)
    return Rate(per_s=float(text.removesuffix("/s")))


def idle_ns(options: Mapping[str, str]) -> int:
    pause = options.get("idle", "0ms")
    return int(pause[:-2]) * (1000 if pause.endswith("us") else 1_000_000)


def provider_of(key: str) -> str | None:
    """The short name of the provider whose option this is. None for an option of the session."""
    if "." not in key or key.startswith(_ENTRY_PREFIXES):
        return None
    return key.partition(".")[0]


def is_portable(key: str, value: str) -> bool:
    """Whether a baseline may carry this option. None may name a file, a library or a device."""
    if key == CUSTOM_OPS or _NAMES_A_PLACE.search(key.lower()):
        return False
    return _PLAIN_VALUE.fullmatch(value) is not None


class SessionSettings(NamedTuple):
    attributes: dict[str, int | bool | str | list[str]]
    """Of `SessionOptions`. A member of an enum is the name of its type and its own."""
    entries: dict[str, str]


def session_settings(options: Mapping[str, str], threads: int | None) -> SessionSettings:
    attributes: dict[str, int | bool | str | list[str]] = {"intra_op_num_threads": threads} if threads else {}
    entries = {}
    for key, value in options.items():
        on = value == "true"
        if key == "opt_level":
            attributes["graph_optimization_level"] = ["GraphOptimizationLevel", _LEVELS[value]]
        elif key == "execution_mode":
            attributes["execution_mode"] = ["ExecutionMode", _MODES[value]]
        elif key == "inter_threads":
            attributes["inter_op_num_threads"] = int(value)
        elif key == "mem_arena":
            attributes["enable_cpu_mem_arena"] = on
        elif key == "mem_pattern":
            attributes["enable_mem_pattern"] = on
        elif key == "spinning":
            entries["session.intra_op.allow_spinning"] = str(int(on))
            entries["session.inter_op.allow_spinning"] = str(int(on))
        elif key == "flush_denormals":
            entries["session.set_denormal_as_zero"] = str(int(on))
    entries |= {key: value for key, value in options.items() if key.startswith(_ENTRY_PREFIXES)}
    return SessionSettings(attributes, entries)
