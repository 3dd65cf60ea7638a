"""Figures and durations, as both the terminal's tables and the report write them."""

from __future__ import annotations


def format_number(value: float | None) -> str:
    if value is None:
        return "nan"
    counts = isinstance(value, int) or (1000 <= abs(value) < 1e7 and not value % 1)
    return f"{int(value):,}" if counts else f"{value:.5g}"


def format_seconds(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.{2 if seconds < 1 else 1}f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60} min"
