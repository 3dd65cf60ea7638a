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
        from xarray.namedarray import pycompat, utils

        known: dict[Any, Any] = pycompat._cached_duck_array_modules
        describe = pycompat.DuckArrayModule

        class Deferred:
            def __getattr__(self, name: str) -> Any:
                if name == "type" and not hasattr(sys.modules.get("dask.array"), "Array"):
                    return ()
                known["dask"] = describe("dask")
                return getattr(known["dask"], name)

        if "dask" not in known:
            known["dask"] = Deferred()
            is_collection = utils.is_dask_collection  # it imports the rest of Dask, to the same end
            vars(utils)["is_dask_collection"] = lambda x: hasattr(x, "__dask_graph__") and is_collection(x)
