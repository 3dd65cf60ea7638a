"""The stores that the loaders read. Each is written on first use, and kept."""

from __future__ import annotations

import functools
import math
import os
import shutil
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import servers
from benchmarks.loader.values import CLASSES, REAL_VALUES, Values, anemoi_names, statistics, values_of
from benchmarks.loader.workloads import PRESSURES, Workload

_SLAB_BYTES, _CACHE_BYTES = 16_000_000, 500_000
_SOURCE_LAYOUTS = {"windows": "4", "real": "4", "small": "2048", "crops": "6x4x72x72"}


class Stores:
    """All the stores of one source, which hold the same values."""

    def __init__(self, data: Path, workload: Workload, real_values: Path = REAL_VALUES) -> None:
        self.workload, self._real_values = workload, real_values
        self.folder = data / (f"real-{real_values.stem}" if workload.source == "real" else workload.source)

    @functools.cached_property
    def values(self) -> Values:
        return values_of(self.workload, self._real_values)

    @functools.cached_property
    def ours(self) -> Path:
        """The public store, or what `fetch` writes by default."""
        if self.workload.in_place:
            return self.plain()
        from pipeline import run
        from stages import Fetch

        source = self.plain(_SOURCE_LAYOUTS[self.workload.source])
        return Path(run(Fetch(url=str(source), immutable=True), cache=self.folder / "cache").url)

    def plain(self, layout: str | None = None) -> Path:
        """The public store, or a zarr 3 group with `fetch`'s codec and no checksums.

        A layout is the start of a chunk's shape and perhaps the rows of a shard, as in `4` or `3x4x24x48-in-24`.
        """
        path = self.folder / f"{layout or 'public'}.zarr"
        if not path.exists():
            print(f"writing {path}", file=sys.stderr)
            partial = path.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            with warnings.catch_warnings(action="ignore"):  # that zarr 3's consolidated metadata is not standard
                self._write(partial, layout or str(self.workload.chunk_rows))
            partial.rename(path)
        return path

    def _write(self, path: Path, layout: str) -> None:
        import numcodecs
        import tensorstore
        import zarr

        workload = self.workload
        group = zarr.create_group(path, zarr_format=2 if workload.in_place else 3)
        sizes, _, shard_rows = layout.partition("-in-")
        chunks = tuple(map(int, sizes.split("x")))
        chunks += workload.shape[len(chunks) :]
        shards = (int(shard_rows), *workload.shape[1:]) if shard_rows else None
        codec = numcodecs.Blosc() if workload.in_place else zarr.codecs.BloscCodec(cname="lz4", shuffle="shuffle")
        for name in workload.variables:
            options = {"chunks": chunks, "shards": shards, "compressors": codec, "fill_value": np.nan}
            array = _create(group, name, workload.dims, shape=workload.shape, dtype="f4", **options)
            if not workload.in_place:  # zarr-python takes minutes over small chunks
                spec = {"driver": "zarr3", "kvstore": f"file://{path}/{name}", "context": {"file_io_sync": False}}
                array = tensorstore.open(spec).result()
            self._fill(array, name, (shards or chunks)[0])
        if workload.source == "anemoi":
            _describe_as_anemoi(group, workload)
        else:
            _add_coordinates(group, workload)
            zarr.consolidate_metadata(path)

    def _fill(self, array: Any, name: str, object_rows: int) -> None:
        shape, levels = self.workload.shape, self.workload.level_count
        step = object_rows * max(_SLAB_BYTES // (4 * object_rows * math.prod(shape[1:])), 1)
        slab = np.empty((step * levels, *shape[-2:]), np.float32)
        at_once = max(_CACHE_BYTES // slab[0].nbytes, 1)
        for start in range(0, shape[0], step):
            stop = min(start + step, shape[0])
            numbers = np.arange(start * levels, stop * levels)
            for first in range(0, len(numbers), at_once):
                fields = self.values.fields(name, numbers[first : first + at_once])
                slab[first : first + len(fields)] = fields
            array[start:stop] = slab[: len(numbers)].reshape(-1, *shape[1:])


def _create(
    group: Any, name: str, dims: Sequence[str], attributes: dict[str, str] | None = None, **options: Any
) -> Any:
    if group.metadata.zarr_format == 2:
        options = {"fill_value": None, **options}
        return group.create_array(name, attributes={**(attributes or {}), "_ARRAY_DIMENSIONS": list(dims)}, **options)
    return group.create_array(name, attributes=attributes, dimension_names=dims, **options)


def _add_coordinates(group: Any, workload: Workload) -> None:
    for dim, size in zip(workload.dims, workload.shape, strict=True):
        if dim == "time":
            attributes = {"units": "hours since 2000-01-01", "calendar": "proleptic_gregorian"}
            _create(group, dim, [dim], attributes, data=6 * np.arange(size))
        elif dim == "level":
            _create(group, dim, [dim], data=np.array(PRESSURES[:size]))
        elif dim == "latitude":
            rising = workload.dims[-1] == dim  # as in WeatherBench 2's two layouts
            _create(group, dim, [dim], data=np.linspace(-90, 90, size) * (1 if rising else -1))
        elif dim == "longitude":
            _create(group, dim, [dim], data=np.arange(size) * 360 / size)
    if workload.labels:
        _create(group, "label", workload.dims[:1], data=np.arange(workload.shape[0]) % CLASSES, chunks=(32_768,))


def _describe_as_anemoi(group: Any, workload: Workload) -> None:
    rows, cells = workload.shape[0], workload.shape[-1]
    dates = np.datetime64("2000-01-01", "s") + np.arange(rows) * np.timedelta64(6, "h")
    _create(group, "dates", ["time"], data=dates, fill_value=0)
    _create(group, "latitudes", ["cell"], data=np.linspace(89, -89, cells))
    _create(group, "longitudes", ["cell"], data=np.arange(cells) * 1.875 % 360)
    mean, deviation = (figures.ravel().astype(np.float64) for figures in statistics(workload))
    figures = {"mean": mean, "stdev": deviation, "minimum": mean - 9 * deviation, "maximum": mean + 9 * deviation}
    for name, values in figures.items():
        _create(group, name, ["variable"], data=values)
    group.attrs.update(
        variables=anemoi_names(workload),
        start_date=str(dates[0]),
        end_date=str(dates[-1]),
        frequency="6h",
        missing_dates=[],
        ensemble_dimension=1,
        field_shape=[cells],
        flatten_grid=True,
        resolution="O96",
        version="0.20",
    )


def files_of(folder: Path) -> list[str]:
    return [os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names]


def stored_bytes(store: Path) -> int:
    return sum(map(os.path.getsize, files_of(store)))


def warm(folder: Path) -> None:
    """Brings a folder into the page cache, from which the other stores may have pushed it."""
    with open(os.devnull, "wb") as nowhere:
        for path in files_of(folder):
            with open(path, "rb", buffering=0) as file:
                while os.sendfile(nowhere.fileno(), file.fileno(), None, 1 << 30):
                    pass


def url_of(store: Path, data: Path) -> str:
    return f"s3://{servers.BUCKET}/{store.relative_to(data)}"


def upload(store: Path, data: Path, endpoint: str) -> str:
    """Copies a store to MinIO, unless it is there."""
    import s3fs

    system, url = s3fs.S3FileSystem(endpoint_url=endpoint, use_listings_cache=False), url_of(store, data)
    if not system.exists(f"{url}.uploaded"):
        print(f"uploading {store}", file=sys.stderr)
        system.makedirs(servers.BUCKET, exist_ok=True)
        files = files_of(store)
        system.put(files, [f"{url}/{os.path.relpath(file, store)}" for file in files], batch_size=8)
        system.pipe_file(f"{url}.uploaded", b"")
    return url
