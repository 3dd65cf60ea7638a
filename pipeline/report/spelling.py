"""Figures and durations, as both the terminal's tables and the report write them."""

from __future__ import annotations


def format_number(value: float | None) -> str:
    return "nan" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.5g}"


def format_seconds(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds:.{2 if seconds < 1 else 1}f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60:,} h {minutes % 60} min"
