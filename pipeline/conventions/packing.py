"""CF packing: from the numbers in a file to physical values, with NaN where there are none."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import DataError

ATTRIBUTES = frozenset(
    {
        "_FillValue",
        "_Unsigned",
        "add_offset",
        "missing_value",
        "scale_factor",
        "valid_max",
        "valid_min",
        "valid_range",
    }
)
"""Attributes that describe stored numbers. They are spent by decoding, and must not outlive it."""

_NETCDF_FLOAT_FILL = 9.969209968386869e36
_USUAL_MARKERS = (-999, -9999, -99999, -999.9, -9999.9, 9999, 99999, -32767, -32768, -2147483647)
_HUGE = 9e19
_BLOCK = 1 << 18
_MOST_FLAGS = 9
_NONE = np.zeros(0)
_NUMBER = re.compile(r"([-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?))(?:u?[bsl]|[fd])?", re.I)


@dataclass(frozen=True)
class Packing:
    """How one variable of one file is packed."""

    stored: np.dtype[Any]
    scale: float = 1.0
    offset: float = 0.0
    markers: tuple[Any, ...] = ()
    """Stored values that mean "missing"."""
    valid: tuple[float, float] | None = None
    valid_is_physical: bool = False
    fill_is_declared: bool = True
    """Whether the file itself names netCDF's default fill as a marker."""
    range_is_ambiguous: bool = False
    """Whether a range that is taken as physical could count stored numbers as well."""

    @classmethod
    def of(cls, dtype: np.dtype[Any], attrs: Mapping[str, Any]) -> Packing:
        stored = dtype.newbyteorder("=") if dtype.kind in "iuf" else dtype
        if stored.kind not in "iuf":
            return cls(stored)
        signed = stored
        if stored.kind in "iu" and (kind := {"true": "u", "false": "i"}.get(str(attrs.get("_Unsigned")).lower())):
            stored = np.dtype(f"{kind}{stored.itemsize}")

        def numbers(name: str) -> NDArray[Any]:
            if name not in attrs:
                return _NONE
            values = np.ravel(attrs[name])
            return _numbers_in(name, values) if values.dtype.kind in "USO" else values

        def unsigned(values: NDArray[Any]) -> NDArray[Any]:
            """Stored numbers only: a scale, an offset or a physical limit keeps its sign."""
            if stored == signed or not ((values < 0) | (values > np.iinfo(stored).max)).any():
                return values
            return values.astype(np.int64).astype(stored)

        def limits_in(name: str) -> NDArray[Any]:
            values = numbers(name)
            return values if values.dtype.kind == "f" else unsigned(values)

        declared = [*unsigned(numbers("_FillValue")), *unsigned(numbers("missing_value"))]
        told = any(math.isclose(value, _NETCDF_FLOAT_FILL, rel_tol=1e-5) for value in declared)
        if stored.kind == "f":
            # What netCDF returns for cells never written, whether or not the file says so.
            declared += [_NETCDF_FLOAT_FILL] if stored.itemsize >= 4 else []
            with np.errstate(over="ignore"):
                markers = [stored.type(value) for value in declared if not np.isnan(value)]
        else:
            limits = np.iinfo(stored)
            markers = [stored.type(value) for value in declared if limits.min <= value <= limits.max and value % 1 == 0]
        scale = next(iter(numbers("scale_factor")), 1.0)
        offset = next(iter(numbers("add_offset")), 0.0)
        low = next(iter([*limits_in("valid_range")[:1], *limits_in("valid_min")]), None)
        high = next(iter([*limits_in("valid_range")[1:], *limits_in("valid_max")]), None)
        given = [limit for limit in (low, high) if limit is not None]
        valid = (-np.inf if low is None else float(low), np.inf if high is None else float(high))
        # CF gives the range in stored numbers, but NCEP and others give packed integers a physical one.
        physical = stored.kind != "f" and any(np.asarray(limit).dtype.kind == "f" for limit in given)
        may_be_stored = physical and (scale, offset) != (1, 0) and _fits_type(given, stored)
        if may_be_stored and _only_fits_stored(valid, float(scale), float(offset), stored):
            physical = may_be_stored = False
        unique = tuple(dict.fromkeys(markers))
        return cls(stored, float(scale), float(offset), unique, valid if given else None, physical, told, may_be_stored)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The narrowest type that holds the decoded values."""
        if self.stored.kind not in "iu" or not (self._scaled or self.markers or self.valid):
            return self.stored
        # float32 serves while its rounding, at the far end of the range, stays below half a packing step.
        reach = abs(self.offset) + abs(self.scale) * 2.0 ** (8 * self.stored.itemsize)
        fits = self.stored.itemsize <= 2 and reach * 2.0**-23 <= abs(self.scale)
        return np.dtype(np.float32 if fits else np.float64)

    @property
    def _scaled(self) -> bool:
        return self.scale != 1 or self.offset != 0

    @property
    def resolution(self) -> float:
        """The step between the values that packed integers can stand for; 0 for any others."""
        return abs(self.scale) if self.stored.kind in "iu" and self._scaled else 0.0

    def decode(self, raw: NDArray[Any], tally: Counter[str] | None = None) -> NDArray[Any]:
        """Physical values. May reuse the memory of `raw`.

        `tally` counts the values that a user should hear of, by a phrase that says what they are.
        """
        if self.stored.kind not in "iuf":
            return raw
        raw = raw.astype(raw.dtype.newbyteorder("="), copy=False).view(self.stored)
        # A marker beyond the extremes is not there, and its mask would be a quarter of the data in fresh memory.
        extremes = _extremes(raw)
        inside = [bool(extremes) and extremes[0] <= marker <= extremes[1] for marker in self.markers]
        missing = [raw == m if there else np.zeros((), bool) for m, there in zip(self.markers, inside, strict=True)]
        values = raw
        if self._scaled:
            values = self._unpack(raw, np.dtype(np.float64) if self.valid_is_physical else self.dtype)
        if self.valid:
            judged = values if self.valid_is_physical else raw
            with np.errstate(over="ignore"):  # in the values' own type, or a limit of 0.1 excludes 0.1f
                low, high = np.array(self.valid, dtype=judged.dtype if judged.dtype.kind == "f" else None)
            missing.append((judged < low) | (judged > high))
        hits = [mask for mask in missing if mask.any()]
        if tally is not None:
            self._count(raw, missing if hits else [], extremes, tally)
            self._count_possible_flags(raw, missing, tally)
        values = np.asarray(values, dtype=self.dtype)
        for mask in hits:
            values = values if values.flags.writeable else values.copy()
            values[mask] = np.nan
        return values

    def _unpack(self, raw: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Computed in float64 and rounded once, without a float64 copy of the whole."""
        values = np.empty(raw.shape, dtype)
        source, target = raw.reshape(-1), values.reshape(-1)
        for start in range(0, raw.size, _BLOCK):
            block = source[start : start + _BLOCK].astype(np.float64)
            block *= self.scale
            block += self.offset
            with np.errstate(over="ignore"):  # a marker may leave the range, and is masked next
                target[start : start + _BLOCK] = block
        return values

    def _count(
        self, raw: NDArray[Any], masks: list[NDArray[np.bool_]], extremes: tuple[Any, ...], tally: Counter[str]
    ) -> None:
        if masks:
            marked = np.zeros(raw.shape, bool)
            for marker, mask in zip(self.markers, masks, strict=False):
                marked |= mask
                if not self.fill_is_declared and np.isclose(marker, _NETCDF_FLOAT_FILL):
                    tally["were never written (netCDF's default fill), and are now missing"] += int(mask.sum())
            if self.valid:
                tally["lie outside its valid range, and are now missing"] += int((masks[-1] & ~marked).sum())
            raw = raw[~(marked | masks[-1])]
            extremes = _extremes(raw)
        if raw.itemsize == 1:  # data in single bytes reaches its type's limits
            return
        for extreme in set(extremes):
            if self._looks_like_marker(extreme):
                same = raw == extreme
                rest = raw[~same & np.isfinite(raw)].astype(np.float64)
                # Packed data reaches its type's limits by design, but then it has neighbours there.
                apart = not rest.size or np.abs(rest - float(extreme)).min() > 0.1 * np.ptp(rest)
                if apart and not (self._scaled and self.markers):
                    phrase = f"are {extreme!s}, which looks like a missing-value marker that the file does not declare"
                    tally[f"{phrase}; if it is one, add `fill_value: {extreme!s}` on fetch"] += int(same.sum())

    def _count_possible_flags(self, raw: NDArray[Any], masks: list[NDArray[np.bool_]], tally: Counter[str]) -> None:
        """A few distinct stored numbers above a range that was taken as physical suggest that it counts stored ones."""
        if not (self.range_is_ambiguous and self.valid):
            return
        low, high = self.valid
        kept = raw[~np.logical_or.reduce(np.broadcast_arrays(raw != raw, *masks))]
        beyond = int(((kept < low) | (kept > high)).sum())
        if 0 < 2 * beyond <= kept.size and 0 < len(np.unique(kept[kept > high])) < _MOST_FLAGS:
            phrase = "would be invalid if its valid range, which is written in floats, counted stored numbers"
            tally[f"{phrase}; if it does, give it in whole numbers with `attrs` on fetch"] += beyond

    def _looks_like_marker(self, value: Any) -> bool:
        if self.stored.kind == "f":
            return bool(_HUGE <= abs(float(value)) < np.inf or np.isclose(value, _USUAL_MARKERS, rtol=1e-7).any())
        limits = np.iinfo(self.stored)
        return int(value) in (*_USUAL_MARKERS, limits.max, limits.min or limits.max)


def _extremes(raw: NDArray[Any]) -> tuple[Any, ...]:
    return (np.fmin.reduce(raw, axis=None), np.fmax.reduce(raw, axis=None)) if raw.size else ()


def _numbers_in(name: str, texts: NDArray[Any]) -> NDArray[np.float64]:
    """The numbers in an attribute that is written as text, such as `0, 100` or `-999.f`."""
    items = texts.tolist()
    text = " ".join(item.decode(errors="backslashreplace") if isinstance(item, bytes) else str(item) for item in items)
    words = [word for word in re.split(r"[\s,;()\[\]]+|(?<=\d)\s*(?:to|-)\s*(?=[-\d])", text) if word and word != "to"]
    if text.strip().lower() in ("none", "n/a", "na", "null"):
        words = []
    found = [_NUMBER.fullmatch(word) for word in words]
    most = {"valid_range": 2, "missing_value": len(found)}.get(name, 1)
    if not all(found) or len(found) not in (0, most):
        raise DataError(
            f"its attribute {name} is the text '{text}', and not {'two numbers' if most == 2 else 'a number'}",
            hint=f"on fetch, correct it with `attrs: {{VARIABLE: {{{name}: ...}}}}`",
        )
    return np.array([float(match[1]) for match in found if match])


def _fits_type(limits: list[Any], stored: np.dtype[Any]) -> bool:
    return all(float(limit).is_integer() and np.iinfo(stored).min <= limit <= np.iinfo(stored).max for limit in limits)


def _only_fits_stored(valid: tuple[float, float], scale: float, offset: float, stored: np.dtype[Any]) -> bool:
    """Whether a range in floats makes sense for the stored numbers alone.

    As a physical range it would lie far beyond what the packing can hold. That also happens where a writer has
    fitted the scale to each file's values, but then the scale is no round number, or the range is a sliver of the type.
    """
    limits = np.iinfo(stored)
    low, high = sorted(limit * scale + offset for limit in (limits.min, limits.max))
    margin = (high - low) / 2
    beyond = any(not low - margin <= limit <= high + margin for limit in valid if np.isfinite(limit))
    is_round = np.isclose(float(f"{scale:.2g}"), scale, rtol=1e-6, atol=0)
    is_wide = min(valid[1], limits.max) - max(valid[0], limits.min) >= (limits.max - limits.min) / 64
    return bool(beyond and is_round and is_wide)
