"""Quantities as people type and read them."""

import math
import os
import re
from decimal import Decimal

from pytest_ortperf.domain.errors import UsageError

DERIVED = "~"
"""Stands before an old figure that was worked out from the new one and the measured change."""
MOST_THREADS = 1024
"""For counts that the cores don't bound. It is twice the hardware threads of a large server."""
_QUANTITY = re.compile(r"\+?(\d+(?:[.,]\d*)?|\.\d+)(e[+-]?\d+)?\s*(\D*)", re.IGNORECASE | re.ASCII)
_MILLISECONDS = {"ns": 1e-6, "us": 1e-3, "µs": 1e-3, "μs": 1e-3, "ms": 1.0, "s": 1e3, "sec": 1e3, "min": 6e4}
_SECONDS = {"": 1.0, "ms": 1e-3, "s": 1.0, "sec": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}
_BYTES = {"b": 1.0, "kb": 1e3, "mb": 1e6, "gb": 1e9, "kib": 2.0**10, "mib": 2.0**20, "gib": 2.0**30}
_RATES = {"": 1.0, "/s": 1.0, "calls/s": 1.0, "tokens/s": 1.0, "tok/s": 1.0, "qps": 1.0, "rps": 1.0}


def _split(value: object, what: str, example: str) -> tuple[float, str]:
    text = " ".join(str(value).split())
    match = _QUANTITY.fullmatch(text)
    # 1,500 is one and a half in one country and fifteen hundred in the next.
    if not match or re.fullmatch(r"[1-9]\d*,\d{3}", match[1]):
        raise UsageError(f"{what}: can't read {text!r}. Write it like {example}.")
    number = float(match[1].replace(",", ".") + (match[2] or ""))
    if not math.isfinite(number):
        raise UsageError(f"{what}: {text!r} is too large. Write it like {example}.")
    return number, match[3].lower()


def _positive(value: object, what: str, units: dict[str, float], example: str) -> float:
    number, unit = _split(value, what, example)
    if unit not in units:
        known = ", ".join(name for name in units if name and name.isascii())
        raise UsageError(f"{what}: {str(value)!r} needs one of the units {known}, as in {example}.")
    if number == 0:
        raise UsageError(f"{what} must be more than zero, as in {example}.")
    return number * units[unit]


def parse_fraction(value: object, what: str) -> float:
    """`5%` as 0.05. A bare number could mean either, so it is refused."""
    number, unit = _split(value, what, "5%")
    if unit == "%":
        return number / 100
    if unit:
        raise UsageError(f"{what}: {str(value)!r} is not a percentage. Write it like 5%; a budget takes a time.")
    guess = f"{number * 100:g}% or {number:g}%" if 0 < number < 1 else f"{number:g}%"
    raise UsageError(f"{what}: {value} needs its unit. Did you mean {guess}?")


def parse_ms(value: object, what: str) -> float:
    return _positive(value, what, _MILLISECONDS, "20ms")


def parse_seconds(value: object, what: str) -> float:
    return _positive(value, what, _SECONDS, "30s")


def parse_bytes(value: object, what: str) -> float:
    return _positive(value, what, _BYTES, "500MB")


def parse_rate(value: object, what: str) -> float:
    return _positive(value, what, _RATES, "200/s")


def parse_count(value: object, what: str, least: int = 1) -> int:
    text = str(value).strip()
    # Commas part the values of a list, so 1,024 arrives here as 1 and 024.
    if re.fullmatch(r"0[0-9]{2}", text):
        raise UsageError(
            f"{what}: {text!r} looks like the end of a number such as 1,{text}. A comma separates values, "
            f"so write that as 1{text}."
        )
    if not re.fullmatch(r"[0-9]{1,18}", text) or int(text) < least:
        raise UsageError(f"{what}: {text!r} is not a whole number of {least} or more.")
    return int(text)


def parse_thread_count(value: object, what: str, least: int = 1) -> int:
    count = parse_count(value, what, least)
    if count > MOST_THREADS:
        raise UsageError(f"{what}: {count:,} is more than the limit of {MOST_THREADS:,} threads. Lower it.")
    return count


def parse_switch(value: object, what: str) -> bool:
    text = str(value).strip().lower()
    if text in ("1", "true", "yes", "on"):
        return True
    if text in ("0", "false", "no", "off"):
        return False
    raise UsageError(f"{what}: {str(value)!r} is neither true nor false.")


def time_unit(ms: float) -> tuple[str, float]:
    """The unit that suits this time, and how many of it make a millisecond."""
    if ms < 0.1:
        # Windows pipes text in a legacy code page, and a log that is read as UTF-8 then garbles the "µ".
        return "us" if os.name == "nt" else "µs", 1e3
    return ("ms", 1.0) if ms < 1e4 else ("s", 1e-3)


def _with_three_digits(value: float, least_decimals: int) -> str:
    """With fewer, an old and a new figure would visibly disagree with the change that is printed beside them."""
    decimals = 3 if 0 < abs(value) < 1 else 2 if abs(value) < 10 else 1 if abs(value) < 100 else 0
    return f"{value:,.{max(decimals, least_decimals)}f}"


def format_ms(ms: float, like: float | None = None) -> str:
    """`like` picks the unit, so that a table can keep to one."""
    unit, scale = time_unit(abs(ms) if like is None else like)
    return f"{_with_three_digits(ms * scale, 2)} {unit}"


def format_bytes(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{_with_three_digits(size / scale, 0)} {unit}"
    return f"{size:.0f} B"


def format_rate(per_second: float) -> str:
    return f"{_with_three_digits(per_second, 1)}/s"


def format_fraction(fraction: float, digits: int = 4) -> str:
    """As a percentage with so many significant digits, or with all those before the point."""
    percent = fraction * 100
    if not 1e-9 <= abs(percent) < 1e12:  # nobody counts so many zeros, and an output may differ by any amount
        return f"{percent:.{digits}g}%"
    if abs(percent) >= 10 ** (digits - 1):
        return f"{percent:.0f}%"
    return f"{Decimal(f'{percent:.{digits}g}'):f}%"


def format_change(ratio: float, low: float | None = None, high: float | None = None) -> str:
    """`+12.4% [+9.1, +15.8]`, or a factor where a percentage would be hard to read."""
    if low == high:  # a size is exact
        low = high = None
    if ratio >= 10:
        return f"{ratio:,.1f}x" + ("" if low is None or high is None else f" [{low:,.1f}, {high:,.1f}]")
    interval = "" if low is None or high is None else f" [{(low - 1) * 100:+.1f}, {(high - 1) * 100:+.1f}]"
    return f"{(ratio - 1) * 100:+.1f}%{interval}"


def rounded(value: float) -> float:
    """Five significant digits: more would be noise in a file that people review."""
    return float(f"{value:.5g}")
