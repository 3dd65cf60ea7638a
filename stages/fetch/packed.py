"""A header's arrays as they are noted in the cache. Those with a value for each of many rows are compressed."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stages.fetch.header import Header

_BY_ROW = ("labels", "known", "keys")
_FEWEST_BYTES = 1 << 12


def noted(header: Header) -> dict[str, Any]:
    packed = {field: {name: _pack(own) for name, own in getattr(header, field).items()} for field in _BY_ROW}
    return vars(header) | packed


def recalled(note: Mapping[str, Any]) -> Header:
    arrays = {field: {name: _unpack(own) for name, own in note.get(field, {}).items()} for field in _BY_ROW}
    return Header(**{**note, **arrays})


def _pack(values: NDArray[Any]) -> Any:
    if values.dtype == object:
        numbers = {text: number for number, text in enumerate(dict.fromkeys(values))}
        return {"texts": list(numbers), "numbers": _pack(np.fromiter(map(numbers.__getitem__, values), np.int32))}
    if values.nbytes < _FEWEST_BYTES:
        return values
    steps = np.ascontiguousarray(values)
    if values.dtype.kind == "i":  # times and counters go in even steps; a difference that overflows comes back too
        steps = steps.copy()
        np.subtract(values[1:], values[:-1], out=steps[1:])
    return {"dtype": values.dtype.str, "zlib": np.frombuffer(zlib.compress(steps.view(np.uint8).data, 1), np.uint8)}


def _unpack(note: Any) -> NDArray[Any]:
    if isinstance(note, np.ndarray):
        return note
    if "texts" in note:
        return np.asarray(np.array(note["texts"], object)[_unpack(note["numbers"])])
    steps = np.frombuffer(zlib.decompress(note["zlib"]), note["dtype"])
    return np.cumsum(steps, dtype=steps.dtype.type) if steps.dtype.kind == "i" else steps.copy()
