"""Arrays that name the steps of an axis, such as stations. Classic netCDF can store text only as characters."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline import ArrayInfo, axes, times
from stages.fetch.declare import Array
from stages.sources.reader import Box

_NAMING = re.compile(r"(.*[_ ])?(ids?|codes?)|\w*names?|(station|stn|site)s?_?(ids?)?", re.I)
_NUMBERING = re.compile(r"(.*[_ ])?ids?|(station|stn|site|gauge)s?_?(ids?|codes?|n[or]|num(ber)?)?|comid", re.I)


def as_text(array: Array) -> Array | None:
    """An array as one text for each step of its first axis; None if it is no such thing."""
    info = array.info
    if info.dtype.kind not in "OSTU" or len(info.dims) != 1 + (info.dtype == "S1" and len(info.dims) == 2):
        return None

    def read(box: Box) -> NDArray[Any]:
        if len(info.dims) == 1:
            return array.read(box).astype(object)
        rows = np.ascontiguousarray(array.read((*box, slice(0, info.shape[1]))))
        return np.array([row.tobytes().partition(b"\0")[0].strip() for row in rows], object)

    return Array(ArrayInfo(info.dims[:1], info.shape[:1], np.dtype(object), info.attrs), read, array.origin)


def from_characters(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """The arrays of characters that label an axis other than time, as text."""
    found = {}
    for name, array in arrays.items():
        if array.info.dtype != "S1" or not all(array.info.shape) or not (text := as_text(array)):
            continue
        (dim,) = text.info.dims
        is_time = dim.lower() == axes.TIME or (dim in arrays and times.is_cf_time(arrays[dim].info.attrs))
        if not is_time and (name == dim or len(array.info.dims) == 2):
            found[name] = text
    return found


def identifiers(arrays: Mapping[str, Array], dims: Collection[str]) -> dict[str, str]:
    """For each of these axes that has no coordinate of its own, the array that names its steps."""
    found: dict[str, str] = {}
    for name, array in sorted(arrays.items(), key=lambda item: "cf_role" not in item[1].info.attrs):
        info = array.info
        if len(info.dims) == 1 and info.dims[0] in dims and info.dims[0] not in arrays and _identifies(name, info):
            found.setdefault(info.dims[0], name)
    return found


def _identifies(name: str, info: ArrayInfo) -> bool:
    has_role = str(info.attrs.get("cf_role", "")).endswith("_id")
    return has_role or (info.dtype.kind in "OSTU" and bool(_NAMING.fullmatch(name)))


def numbers_steps(name: str, info: ArrayInfo) -> bool:
    """Whether a vector gives each station a number of its own, by its name alone."""
    return info.dtype.kind in "iu" and bool(_NUMBERING.fullmatch(name))
