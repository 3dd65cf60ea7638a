"""The container: an HDF5 file whose attribute `json` holds a tree of records.

Below a key `@variables`, each entry is the name of one of the file's datasets, or null. Here they are arrays.
"""

from __future__ import annotations

import io
import itertools
import json
from collections.abc import Callable
from typing import Any

import h5py
import numpy as np

from pipeline import DataError
from stages.sources.hdf5 import SIGNATURE, calling_hdf5

Record = dict[str, Any]
VARIABLES = "@variables"


def dumps(tree: Record) -> bytes:
    buffer, numbers = io.BytesIO(), itertools.count()
    with calling_hdf5(), h5py.File(buffer, "w") as file:
        named = _with_variables(
            tree, lambda array: file.create_dataset(f"variable_{next(numbers):04d}", data=array).name
        )
        file.attrs["json"] = json.dumps(named, separators=(",", ":"))
    return buffer.getvalue()


def loads(data: bytes) -> Record:
    hint = "make one with `dp convert-backend model.pth model.dp`"
    if not data.startswith(SIGNATURE):
        raise DataError("it is not an HDF5 file, as a .dp file is", hint=hint)
    with calling_hdf5(), h5py.File(io.BytesIO(data), "r") as file:
        if "json" not in file.attrs:
            raise DataError("it is an HDF5 file, but holds no model of deepmd-kit", hint=hint)
        tree: Record = _with_variables(json.loads(file.attrs["json"]), lambda name: np.asarray(file[name][()]))
    return tree


def _with_variables(node: Any, change: Callable[[Any], Any], inside: bool = False) -> Any:
    if isinstance(node, dict):
        return {key: _with_variables(value, change, inside or key == VARIABLES) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return [_with_variables(item, change, inside) for item in node]
    return change(node) if inside and node is not None else node
