"""Sparing a run the import of `dask.array`, which takes longer than all else that a cached run does."""

from __future__ import annotations

import contextlib
import sys
from typing import Any


def defer_dask_array() -> None:
    """xarray imports `dask.array` merely to ask whether an index is a Dask array. None is, until it is imported.

    This reaches into xarray, so only the command calls it, and it does nothing where xarray has changed.
    """
    with contextlib.suppress(ImportError, AttributeError):
        from xarray.namedarray import pycompat

        known: dict[Any, Any] = pycompat._cached_duck_array_modules
        describe = pycompat.DuckArrayModule

        class Deferred:
            def __getattr__(self, name: str) -> Any:
                if name == "type" and not hasattr(sys.modules.get("dask.array"), "Array"):
                    return ()
                known["dask"] = describe("dask")
                return getattr(known["dask"], name)

        known.setdefault("dask", Deferred())
