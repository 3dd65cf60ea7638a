"""Sparing a run the import of `dask.array`, which takes longer than all else that a cached run does."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

_NEWEST_CHECKED = (2026, 12)


def defer_dask_array() -> None:
    """xarray imports `dask.array` merely to ask whether an index is a Dask array. None is, until it is imported.

    xarray has no switch for that, so this replaces two of its private answers with equal, lazier ones. Only the
    command calls it, never the library, and a release of xarray that is newer than the tests have seen is left alone.
    """
    import xarray

    with contextlib.suppress(ImportError, AttributeError, ValueError):
        if tuple(map(int, xarray.__version__.split(".")[:2])) > _NEWEST_CHECKED:
            return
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
