"""Reading frames from a job's input, and writing zarr groups into its folder."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import Labeller, Storage, StoredData, ZarrGroup, axes
from stages.arguments.variables import row_data

Ints = NDArray[np.int64]
_REQUESTS = 16
_GAP_BYTES, _RUN_BYTES = 1 << 17, 1 << 24


class FrameReader:
    """Any rows of a store, or any steps within rows."""

    def __init__(self, stored: StoredData, storage: Storage) -> None:
        self.stored, self._group = stored, ZarrGroup(storage, stored.url)

    @property
    def quantities(self) -> list[str]:
        """The variables that have numbers in every row."""
        return [name for name, own in row_data(self.stored.schema).items() if own.dtype.kind in "biuf"]

    def read(self, name: str, rows: Ints, steps: Ints | None = None, along: str = axes.TIME) -> NDArray[Any]:
        """A variable at each of `rows`, or at each pair of a row and a step `along` another axis."""
        variable = self.stored.schema.row_variables[name]
        time = variable.get_axis_num(along) if steps is not None and along in variable.dims else None
        out = np.empty((len(rows), *(n for i, n in enumerate(variable.shape) if i not in (0, time))), variable.dtype)

        def fill(run: Ints) -> None:
            chosen = (rows >= run[0]) & (rows <= run[-1])
            box = [slice(int(run[0]), int(run[-1]) + 1), *(slice(0, length) for length in variable.shape[1:])]
            if steps is None or time is None:
                out[chosen] = self._group.read(name, tuple(box))[rows[chosen] - run[0]]
                return
            box[time] = slice(int(steps[chosen].min()), int(steps[chosen].max()) + 1)
            block = np.moveaxis(self._group.read(name, tuple(box)), time, 1)
            out[chosen] = block[rows[chosen] - run[0], steps[chosen] - box[time].start]

        unique = np.unique(rows)
        # Reading through a short gap costs less than another request, but no run may grow without bound.
        row_bytes = max(math.prod(variable.shape[1:]) * variable.dtype.itemsize, 1)
        apart = (np.diff(unique) > 1 + _GAP_BYTES // row_bytes) | (np.diff(unique * row_bytes // _RUN_BYTES) > 0)
        runs = np.split(unique, np.flatnonzero(apart) + 1)
        fill(runs[0])  # alone, since it opens the array
        with ThreadPoolExecutor(_REQUESTS) as pool:
            list(pool.map(fill, runs[1:]))
        return out

    def labelled(self, samples: Labeller, frame: int, names: Iterable[str]) -> dict[str, xr.DataArray]:
        """A frame of some samples as this store has it, in physical units."""
        samples, arrays = samples.on(self.stored.schema, self.stored.chain), {}
        for name in names:
            values = self.read(name, *samples.places(frame)).astype(np.float64)
            dims = [d for d in self.stored.schema.template[name].dims if samples.steps is None or d != axes.TIME]
            for dim, points in (samples.box or {}).items():
                values = values.take(points, dims.index(dim)) if dim in dims else values
            arrays[name] = values
        return samples.arrays(frame, arrays)


class GroupWriter:
    """A zarr group whose large arrays are written box by box, by any number of ranks.

    Each rank describes the same group, and one calls `write_description`. A box must be whole shards.
    """

    def __init__(
        self, storage: Storage, url: str, data: xr.Dataset, layouts: Mapping[str, Mapping[str, Any]] | None = None
    ) -> None:
        """`layouts` has the `chunks`, and any `shards`, of the large arrays. Their values in `data` are not read."""
        import dask.array
        import zarr
        from zarr.codecs import BloscCodec, Crc32cCodec

        self._storage, self._url = storage, url
        self._objects: dict[str, Any] = {}
        data, layouts, store = data.copy(), layouts or {}, zarr.storage.MemoryStore(self._objects)
        for name, layout in layouts.items():
            like = data.variables[name]
            # One lazy chunk, since a graph with a task for each of millions would cost more than the work.
            like.data = dask.array.empty(like.shape, dtype=like.dtype, chunks=-1)
            like.encoding |= {**layout, "compressors": [BloscCodec(cname="lz4", shuffle="shuffle"), Crc32cCodec()]}
        # Text of a fixed width is no standard type of zarr 3.
        data = data.assign_coords(
            {n: v.astype(object) for n, v in data.coords.variables.items() if v.dtype.kind == "U"}
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Consolidated metadata")  # it is written once, and cannot go stale
            data.to_zarr(store, zarr_format=3, compute=False, safe_chunks=False, write_empty_chunks=True)
        self._description = dict(self._objects)
        self._arrays = {
            name: zarr.open_array(store, path=name).with_config({"write_empty_chunks": True}) for name in layouts
        }
        self._objects.clear()

    def write_description(self) -> None:
        """The metadata, and all arrays that have no layout. The group's own metadata comes last."""
        self._put({key: value for key, value in self._description.items() if key != "zarr.json"})
        self._put({"zarr.json": self._description["zarr.json"]})

    def write(self, name: str, corner: Sequence[int], values: NDArray[Any]) -> None:
        box = tuple(slice(start, start + length) for start, length in zip(corner, values.shape, strict=True))
        self._arrays[name][box] = values
        self._put(self._objects)
        self._objects.clear()

    def take_over(self, url: str, corner: Sequence[int]) -> bool:
        """Copy every shard whose first axes start at `corner` from a group like this one, if it has all, undamaged."""
        from zarr.buffer.cpu import Buffer

        keys = []
        for name, array in self._arrays.items():
            shard = array.shards or array.chunks
            starts = [range(0, length, size) for length, size in zip(array.shape, shard, strict=True)]
            for rest in itertools.product(*starts[len(corner) :]):
                places = list(zip((*corner, *rest), shard, strict=True))
                keys.append(f"{name}/{array.metadata.encode_chunk_key(tuple(at // size for at, size in places))}")
                if (data := self._storage.read_if_present(f"{url}/{keys[-1]}")) is None:
                    return False
                self._objects[keys[-1]] = Buffer.from_bytes(data)
                try:
                    array[tuple(slice(at, at + size) for at, size in places)]  # which tests the checksums
                except ValueError:
                    return False
                finally:
                    self._objects.clear()
        for key in keys:
            self._storage.copy(f"{url}/{key}", f"{self._url}/{key}")
        return True

    def _put(self, objects: Mapping[str, Any]) -> None:
        with ThreadPoolExecutor(_REQUESTS) as pool:
            list(pool.map(lambda key: self._storage.write(f"{self._url}/{key}", objects[key].to_bytes()), objects))
