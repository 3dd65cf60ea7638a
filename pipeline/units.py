"""Sizes, durations and counts, as users write and read them."""

from __future__ import annotations

import os
import re

from pipeline.errors import ConfigError

BatchSize = int | tuple[int, ...] | str
"""A number of samples; or a list or text, such as `auto`, for a sampler that gives it a meaning."""

_SIZE = re.compile(r"\s*(\d+\.?\d*(?:e\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_bytes(size: int | str) -> int:
    """`"256MB"` is 256 x 10^6 bytes and `"256MiB"` is 256 x 2^20."""
    match = _SIZE.fullmatch(str(size))
    if not match or float(match[1]) <= 0:
        raise ConfigError(f"{size!r} is not a size", hint="write it like 512MB, 2GB or 1GiB")
    power = " kmgt".index((match[2] or " ").lower())
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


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


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def cores() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def check_plain(batch_size: BatchSize) -> int:
    """A batch size that needs no sampler to mean something."""
    if not isinstance(batch_size, int):
        shown = list(batch_size) if isinstance(batch_size, tuple) else f"'{batch_size}'"
        hint = "give a whole number; `auto` and lists are for a `sampler` that takes them, such as `systems`"
        raise ConfigError(f"batch_size cannot be {shown}", hint=hint, field="batch_size")
    return batch_size


def check_batch_size(batch_size: int, ranks: int) -> None:
    """Refuse a global batch that the ranks cannot share equally."""
    if batch_size < 1:
        raise ConfigError(f"batch_size must be at least 1, not {batch_size}", field="batch_size")
    if batch_size % ranks:
        below = batch_size - batch_size % ranks
        sizes = " or ".join(str(size) for size in (below, below + ranks) if size)
        worlds = ", ".join(str(count) for count in range(1, min(batch_size, 4 * ranks) + 1) if not batch_size % count)
        raise ConfigError(
            f"batch_size {batch_size} is global, and cannot be shared equally by {ranks} ranks",
            hint=f"use a batch_size of {sizes}, or one of these numbers of ranks: {worlds}",
            field="batch_size",
        )
