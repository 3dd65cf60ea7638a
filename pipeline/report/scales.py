"""Axes: a range that covers some values, and round numbers to mark along it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.floating[Any]]
Ticks = list[tuple[float, str]]

_LARGEST = 1e200  # with its margins, a range must not overflow
_FINEST = 1e-12  # a range narrower than this share of its values is rounding noise
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    ticks: Ticks
    log: bool = False

    def share(self, values: Any) -> Any:
        """0 at `low`, and 1 at `high`."""
        if self.log:
            return (np.log10(values) - math.log10(self.low)) / (math.log10(self.high) - math.log10(self.low))
        return (values - self.low) / (self.high - self.low)


def drawable(values: Values, log: bool = False) -> NDArray[np.bool_]:
    values = values.astype(np.float64)
    return (values > 1 / _LARGEST) & (values < _LARGEST) if log else np.abs(values) < _LARGEST


def covering(values: Values, *, log: bool = False, count: int = 5, margin: float = 0.04) -> Scale:
    """A scale with about `count` ticks, and a margin around the values. Zero needs none."""
    values = values[drawable(values, log)]
    if not values.size:
        return Scale(0, 1, [])
    low, high = float(values.min()), float(values.max())
    if log:
        room = (high**margin / low**margin) if high > low * (1 + _FINEST) else 2.0
        return Scale(low / room, high * room, _log_ticks(low / room, high * room, count), log=True)
    size = max(abs(low), abs(high))
    room = (high - low) * margin if high - low > max(size * _FINEST, 1 / _LARGEST) else max(size / 10, 1 / _LARGEST)
    low, high = (low and low - room, high and high + room) if size > 1 / _LARGEST else (-1, 1)
    return Scale(low, high, round_ticks(low, high, count))


def stepped(values: Values, *, log: bool = False, count: int = 6) -> Scale:
    """Like `covering`. Where the values are few and evenly spaced, as leads are, the ticks lie on them."""
    scale, known = covering(values, log=log, count=count, margin=0.03), np.unique(values[drawable(values)])
    gaps = np.diff(known)
    if log or not 0 < len(known) <= 4 * count or not np.allclose(gaps, gaps[:1], atol=0):
        return scale
    every = math.ceil(len(known) / (count + 2))
    kept = known[every - 1 if known[0] else 0 :: every].tolist()
    ticks = [(value, _label(value)) for value in kept]
    legible = len({label for _, label in ticks}) == len(ticks) and sum(len(label) for _, label in ticks) <= 5 * count
    return replace(scale, ticks=ticks) if legible else scale


def round_ticks(low: float, high: float, count: int) -> Ticks:
    """Multiples of 1, 2 or 5 times a power of ten, with just the digits that tell them apart."""
    rough = (high - low) / count
    power = math.floor(math.log10(rough))
    factor = next(factor for factor in (1, 2, 5, 10) if factor * 1.4 * 10.0**power >= rough)
    step, last_digit = factor * 10.0**power, power + (factor == 10)
    values = [step * i for i in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]
    first_digit = math.floor(math.log10(max(abs(low), abs(high))))
    if -4 <= first_digit < 7 or first_digit - last_digit > 3:
        return [(value, _minus(f"{value:,.{min(max(0, -last_digit), 16)}f}")) for value in values]
    return [(value, _label(value)) for value in values]


def _log_ticks(low: float, high: float, count: int) -> Ticks:
    powers = range(math.floor(math.log10(low)), math.floor(math.log10(high)) + 1)
    for factors, fewest in (((1,), 3), ((1, 3), 5), ((1, 2, 5), 3)):
        values = [value for power in powers for factor in factors if low <= (value := factor * 10.0**power) <= high]
        if len(values) >= fewest:
            values = values[:: math.ceil(len(values) / (count + 2))]
            plain = values[0] >= 1e-3 and values[-1] <= 1e5
            return [(value, _label(value) if plain else _scientific(value)) for value in values]
    return round_ticks(low, high, count - 1)


def _label(value: float) -> str:
    return _minus(f"{value:,.7g}") if not value or 1e-4 <= abs(value) < 1e7 else _scientific(value)


def _scientific(value: float) -> str:
    digits, _, power = f"{value:.3e}".partition("e")
    digits, raised = digits.rstrip("0").rstrip("."), f"10{str(int(power)).translate(_RAISED)}"
    return raised if digits == "1" else f"{_minus(digits)}\N{MULTIPLICATION SIGN}{raised}"


def _minus(label: str) -> str:
    return label.replace("-", "\N{MINUS SIGN}")
