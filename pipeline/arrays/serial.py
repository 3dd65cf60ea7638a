"""Small values as JSON: plain data, numpy arrays and xarray objects. Nothing stored is ever unpickled."""

from __future__ import annotations

import base64
import hashlib
import itertools
import json
import math
import re
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline.conventions import times

_TAG = "$"
_SEAL = re.compile(rb',"crc32":"([0-9a-f]{8})"}')
_SEAL_BYTES = 20


def dumps(value: Any) -> bytes:
    return json.dumps(encode(value), separators=(",", ":"), allow_nan=False).encode()


def loads(text: bytes) -> Any:
    return json.loads(text, object_hook=_decode)


def seal(record: Any) -> bytes:
    """JSON whose last entry is the checksum of the rest: a flipped digit in a fitted mean would still parse."""
    text = dumps(record)
    return b"".join([memoryview(text)[:-1], b',"crc32":"%08x"}' % zlib.crc32(text)]) if text[:2] == b'{"' else text


def unseal(text: bytes) -> Any:
    """Raises ValueError on damage."""
    if seal := _SEAL.fullmatch(text[-_SEAL_BYTES:]):
        text = text[:-_SEAL_BYTES] + b"}"
        if zlib.crc32(text) != int(seal[1], 16):
            raise ValueError("it fails its checksum")
    return loads(text)


def digest(value: Any) -> str:
    """A 128-bit name for a value. The order of mappings counts."""
    return hashlib.sha256(dumps(value)).hexdigest()[:32]


def digest_of_list(items: Iterable[Any]) -> str:
    """The `digest` of a list of plain JSON values that is too long to hold."""
    hasher, pending, comma = hashlib.sha256(b"["), iter(items), ""
    while some := list(itertools.islice(pending, 1 << 12)):
        hasher.update((comma + json.dumps(some, separators=(",", ":"))[1:-1]).encode())
        comma = ","
    hasher.update(b"]")
    return hasher.hexdigest()[:32]


def encode(value: Any) -> Any:
    """A value as JSON types. Tuples come back as lists and numpy scalars as Python's."""
    if value is None or isinstance(value, str | bool | int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {_TAG: "float", "value": repr(float(value))}
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    if isinstance(value, np.generic):
        return encode(value.item()) if value.dtype.kind in "biufU" else _encode_array(np.asarray(value))
    if isinstance(value, np.ndarray):
        return _encode_array(value)
    if isinstance(value, xr.Variable):
        parts = {"dims": value.dims, "data": value.values, "attrs": plain_attrs(value.attrs)}
        return {_TAG: "variable", **encode(parts)}
    if isinstance(value, xr.DataArray):
        return {_TAG: "dataarray", "name": value.name, "data": encode(value.to_dataset(name="values_"))}
    if isinstance(value, xr.Dataset):
        data_vars = {name: value.variables[name] for name in value.data_vars}
        coords = {name: value.variables[name] for name in sorted(value.coords, key=str)}
        parts = {"data_vars": data_vars, "coords": coords, "attrs": plain_attrs(value.attrs)}
        return {_TAG: "dataset", **encode(parts)}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and key != _TAG for key in value):
            return {key: encode(item) for key, item in value.items()}
        return {_TAG: "pairs", "items": encode(list(value.items()))}
    raise TypeError(f"a {type(value).__name__} cannot be stored; use numbers, text, lists, dicts or arrays")


def plain_attrs(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    """Attributes as the JSON types that zarr stores."""

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist() if value.dtype.kind not in "Mm" else value.astype(str).tolist()
        if isinstance(value, bytes):
            return value.decode(errors="backslashreplace")  # a byte that is not UTF-8 is spelt out: \xb0
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if isinstance(value, Mapping):
            return plain_attrs(value)
        return value if value is None or isinstance(value, str | bool | int | float) else str(value)

    return {str(name): plain(value) for name, value in attrs.items()}


def _encode_array(values: NDArray[Any]) -> dict[str, Any]:
    if values.dtype == object and times.is_time(values):
        ticks, calendar = times.to_ticks(values)
        return {_TAG: "cftime", "calendar": calendar, "ticks": _encode_array(ticks)}
    if values.dtype.kind in "OTU":
        items = values.ravel().tolist()
        if not all(isinstance(item, str) for item in items):
            raise TypeError("an array of Python objects cannot be stored; use numbers, dates or text")
        return {_TAG: "text", "shape": list(values.shape), "data": items}
    data = base64.b64encode(values.tobytes()).decode()
    return {_TAG: "array", "dtype": values.dtype.str, "shape": list(values.shape), "data": data}


def _decode(item: dict[str, Any]) -> Any:
    match item.get(_TAG):
        case "float":
            return float(item["value"])
        case "array":
            data = bytearray(base64.b64decode(item["data"]))
            return np.frombuffer(data, item["dtype"]).reshape(item["shape"])
        case "text":
            return np.array(item["data"], dtype=str).reshape(item["shape"])
        case "cftime":
            return times.cftime_from_ticks(item["ticks"], item["calendar"])
        case "variable":
            return xr.Variable(item["dims"], item["data"], item["attrs"])
        case "dataarray":
            return item["data"]["values_"].rename(item["name"])
        case "dataset":
            return xr.Dataset(item["data_vars"], item["coords"], item["attrs"])
        case "pairs":
            return {tuple(key) if isinstance(key, list) else key: value for key, value in item["items"]}
    return item
