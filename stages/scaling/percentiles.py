"""Percentiles of data that come in parts. Counts of rounded values add up exactly, in whatever order they come."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

Counts = NDArray[np.float64]
"""Three lines: the number of a level, a value, and how often that level has it. They ascend by level and value."""

_BITS = 13
"""Values keep this many significant bits, which is four digits."""
_WHOLE_BITS = 16
"""Whole numbers of up to this many bits, such as a camera's, stay exact."""
_BLOCK = 1 << 22


def count(variable: xr.Variable, keep: Collection[str]) -> Counts:
    """Over every axis but those in `keep`, whose steps are the levels. Only finite values count."""
    kept = [axis for axis, dim in enumerate(variable.dims) if dim in keep]
    values = np.moveaxis(variable.values, kept, range(len(kept)))
    parts = [np.empty((3, 0))]
    for level, place in enumerate(np.ndindex(values.shape[: len(kept)])):
        flat = values[place].reshape(-1)
        for start in range(0, len(flat), _BLOCK):
            block = flat[start : start + _BLOCK]
            found, counts = np.unique(_rounded(block[np.isfinite(block)]), return_counts=True)
            parts.append(np.stack([np.full(len(found), level), found, counts], dtype=np.float64))
    return merge(*parts)


def merge(*parts: Counts) -> Counts:
    joined = np.concatenate(parts, axis=1)
    joined = joined[:, np.lexsort((joined[1], joined[0]))]
    firsts = np.flatnonzero((np.diff(joined[:2], prepend=np.nan) != 0).any(axis=0))
    return np.vstack([joined[:2, firsts], np.add.reduceat(joined[2], firsts)])


def percentiles(counts: Counts, wanted: Sequence[float], levels: Sequence[int]) -> NDArray[np.float64]:
    """As numpy's, with the shape `(wanted, *levels)`. A level without values has NaN."""
    found = np.full((len(wanted), math.prod(levels)), np.nan)
    by_level = np.split(counts, np.flatnonzero(np.diff(counts[0])) + 1, axis=1) if counts.size else []
    for own in by_level:
        ends = np.cumsum(own[2])
        ranks = np.array(wanted) / 100 * (ends[-1] - 1)
        below, above = (own[1, np.searchsorted(ends, rank, "right")] for rank in (np.floor(ranks), np.ceil(ranks)))
        found[:, int(own[0, 0])] = below + (above - below) * (ranks % 1)
    return found.reshape(len(wanted), *levels)


def _rounded(values: NDArray[Any]) -> NDArray[Any]:
    fractions, exponents = np.frexp(values.astype(np.result_type(values.dtype, np.float32)))
    bits = np.where(exponents <= _WHOLE_BITS, np.maximum(exponents, _BITS), _BITS)
    return np.asarray(np.ldexp(np.rint(np.ldexp(fractions, bits)), exponents - bits))
