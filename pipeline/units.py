"""Sizes, durations, counts and settings, as users write and read them."""

from __future__ import annotations

import json
import os
import re
from typing import Any

from pipeline.errors import ConfigError

CORES = "CHUNKLINE_CORES"
"""The environment variable by which a job that runs beside others is told its share."""
_SIZE = re.compile(r"\s*(\d+\.?\d*(?:e\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_bytes(size: int | str) -> int:
    """`"256MB"` is 256 x 10^6 bytes and `"256MiB"` is 256 x 2^20."""
    match = _SIZE.fullmatch(str(size))
    if not match or float(match[1]) <= 0:
        raise ConfigError(f"{size!r} is not a size", hint="write it like 512MB, 2GB or 1GiB")
    power = " kmgt".index((match[2] or " ").lower())
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def seconds_from_environment(name: str, default: float) -> float:
    """A time limit that an environment variable overrides."""
    text = os.environ.get(name, str(default))
    if not re.fullmatch(r"\d+\.?\d*", text) or not float(text):
        raise ConfigError(f"{name} is '{text}'", hint="give a positive number of seconds")
    return float(text)


def format_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.5 or unit == "TB":
            break
        size /= 1000
    return f"{size:.3g} {unit}" if size < 999.5 else f"{size:,.0f} {unit}"


def format_seconds(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.{2 if seconds < 1 else 1}f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60} min"


def format_number(value: float | None) -> str:
    if value is None:
        return "nan"
    counts = isinstance(value, int) or (1000 <= abs(value) < 1e7 and not value % 1)
    return f"{int(value):,}" if counts else f"{value:.5g}"


def format_setting(value: Any) -> str:
    """Plain data as a catalog would have it: `{lat: [20, 60], unit: K}`."""
    return json.dumps(value, ensure_ascii=False).replace('"', "")


def format_minute(moment: str) -> str:
    """An ISO 8601 time, to the minute."""
    return moment[:16].replace("T", " ")


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def cores() -> int:
    """The cores that this process may use."""
    if CORES in os.environ:
        return int(os.environ[CORES])
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
