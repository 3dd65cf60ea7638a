"""CF packing: from the numbers in a file to physical values, with NaN where there are none."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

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

    @classmethod
    def of(cls, dtype: np.dtype[Any], attrs: Mapping[str, Any]) -> Packing:
        stored = dtype.newbyteorder("=") if dtype.kind in "iuf" else dtype
        if stored.kind not in "iuf":
            return cls(stored)
        signed = stored
        if stored.kind == "i" and str(attrs.get("_Unsigned", "")).lower() == "true":
            stored = np.dtype(f"u{stored.itemsize}")

        def numbers(name: str) -> NDArray[Any]:
            values = np.ravel(attrs.get(name, []))
            if values.dtype.kind in "US":
                values = values.astype(np.float64)
            return values.astype(signed).view(stored) if stored != signed and (values < 0).any() else values

        declared = [*numbers("_FillValue"), *numbers("missing_value")]
        if stored.kind == "f":
            # What netCDF returns for cells never written, whether or not the file says so.
            declared += [_NETCDF_FLOAT_FILL] if stored.itemsize >= 4 else []
            with np.errstate(over="ignore"):
                markers = [stored.type(value) for value in declared if not np.isnan(value)]
        else:
            limits = np.iinfo(stored)
            markers = [stored.type(value) for value in declared if limits.min <= value <= limits.max]
        scale, offset = (*numbers("scale_factor"), 1.0)[0], (*numbers("add_offset"), 0.0)[0]
        low = (*numbers("valid_range")[:1], *numbers("valid_min"), None)[0]
        high = (*numbers("valid_range")[1:], *numbers("valid_max"), None)[0]
        given = [limit for limit in (low, high) if limit is not None]
        valid = (-np.inf if low is None else float(low), np.inf if high is None else float(high))
        # CF gives the range in stored numbers, but NCEP and others give packed integers a physical one.
        physical = stored.kind != "f" and any(np.asarray(limit).dtype.kind == "f" for limit in given)
        unique = tuple(dict.fromkeys(markers))
        return cls(stored, float(scale), float(offset), unique, valid if given else None, physical)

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

    def decode(self, raw: NDArray[Any]) -> NDArray[Any]:
        """Physical values. May reuse the memory of `raw`."""
        if self.stored.kind not in "iuf":
            return raw
        raw = raw.astype(raw.dtype.newbyteorder("="), copy=False).view(self.stored)
        missing = [raw == marker for marker in self.markers]
        values = raw * np.float64(self.scale) + self.offset if self._scaled else raw
        if self.valid:
            judged = values if self.valid_is_physical else raw
            with np.errstate(over="ignore"):  # in the values' own type, or a limit of 0.1 excludes 0.1f
                low, high = np.array(self.valid, dtype=judged.dtype if judged.dtype.kind == "f" else None)
            missing.append((judged < low) | (judged > high))
        values = np.asarray(values, dtype=self.dtype)
        for mask in missing:
            if mask.any():
                values = values if values.flags.writeable else values.copy()
                values[mask] = np.nan
        return values
