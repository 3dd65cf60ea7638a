"""The one writer of zarr groups: a stage's store, predictions, a climatology and scores are all laid out alike."""

from __future__ import annotations

import itertools
import json
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline.conventions import times
from pipeline.conventions.axes import SPLIT
from pipeline.storage.access import Storage
from pipeline.storage.checksums import checksum
from pipeline.zarr.cases import check_cases
from pipeline.zarr.files import check_names, strict_attrs
from pipeline.zarr.marks import AXIS_ATTR, FORMAT, FORMAT_ATTR, seal_group
from pipeline.zarr.shards import ShardFormat

_LABEL_CHUNK_ROWS = 1 << 18
_REQUESTS = 8
_METADATA = "zarr.json"


@dataclass(frozen=True)
class WrittenShard:
    size: int
    digest: int
    as_given: bool
    """False if another run's shard stands, with other values: the stage is not deterministic."""


@dataclass(frozen=True, eq=False)
class GroupWriter:
    """A zarr group whose large arrays are written shard by shard, by any number of processes, and then finished by one.

    Every chunk is written with its checksum, so a reader takes one that is missing or changed for damage.
    """

    storage: Storage
    url: str
    data: xr.Dataset
    """The whole group. The values of its large arrays are not read, so they may be a broadcast zero."""
    formats: Mapping[str, ShardFormat] = field(default_factory=dict)
    """One for each large array."""
    sample_axis: str | None = None

    def __post_init__(self) -> None:
        check_names(self.data.variables)
        check_cases(self.url, self.data.variables)

    def write(
        self, name: str, corner: Sequence[int], values: NDArray[Any], encoded: Callable[[], None] = lambda: None
    ) -> WrittenShard:
        """Write the shard whose first axes start at `corner`, unless another run has written it soundly.

        It is encoded as it is written, so that its chunks never leave the processor's cache. `encoded` is then called.
        """
        form = self.formats[name]
        url = f"{self.url}/{name}/{form.key(*form.place_of(corner))}"
        sizes: list[int] = []
        checks: list[bytes] = []

        def pieces() -> Iterator[bytes]:
            del sizes[:], checks[:]  # a request may be tried again
            for chunk, check in form.encode(values):
                sizes.append(len(chunk) + len(check))
                checks.append(check)
                yield from (chunk, check)
            encoded()

        if not self.storage.create_from(url, pieces):
            there = self.storage.read(url)
            if (digest := form.digest(there)) is not None:
                return WrittenShard(len(there), digest, digest == checksum(b"".join(checks)))
            self.storage.write(url, b"".join(pieces()))
        return WrittenShard(sum(sizes), checksum(b"".join(checks)), True)

    def begin(self) -> None:
        """Describe the large arrays ahead of their shards, so that another attempt can take those over."""
        for name in self.formats:
            self.storage.write(f"{self.url}/{name}/{_METADATA}", self._array_metadata(name))

    def take_over(self, url: str, corner: Sequence[int], any_length: bool = False) -> bool:
        """Copy every shard whose first axes start at `corner` from a group like this one, if it has all, undamaged.

        With `any_length`, that group may have more or fewer rows.
        """
        keys = []
        for name, form in self.formats.items():
            theirs = self.storage.read_if_present(f"{url}/{name}/{_METADATA}")
            ignored = {"shape": None} if any_length else {}
            if theirs is None or json.loads(theirs) | ignored != json.loads(self._array_metadata(name)) | ignored:
                return False
            starts = [range(0, length, step) for length, step in zip(self.data[name].shape, form.shard, strict=True)]
            for rest in itertools.product(*starts[len(corner) :]):
                keys.append(f"{name}/{form.key(*form.place_of([*corner, *rest]))}")
                shard = self.storage.read_if_present(f"{url}/{keys[-1]}")
                if shard is None or form.digest(shard) is None:
                    return False
        for key in keys:
            self.storage.copy(f"{url}/{key}", f"{self.url}/{key}")
        return True

    def finish(self, is_committed: Callable[[], bool] = lambda: False) -> dict[str, bytes]:
        """Write all but the shards; last the group's own metadata, which lets zarr open it. Returns what stands.

        Where another run has written other bytes, they are replaced, unless that run `is_committed`.
        """

        def settle(key: str) -> bytes:
            url, ours = f"{self.url}/{key}", objects[key]
            if self.storage.create(url, ours):
                return ours
            there = self.storage.read(url)
            if there == ours or is_committed():
                return there
            self.storage.write(url, ours)
            return ours

        objects = self._small_objects()
        objects |= {f"{name}/{_METADATA}": self._array_metadata(name) for name in self.formats}
        members = [key for key in objects if key != _METADATA]
        objects[_METADATA] = self._group_metadata({key: objects[key] for key in members})
        with ThreadPoolExecutor(_REQUESTS) as pool:
            standing = dict(zip(members, pool.map(settle, members), strict=True))
        return {**standing, _METADATA: settle(_METADATA)}

    def _small_objects(self) -> dict[str, bytes]:
        """Coordinates and whatever else has no format, as xarray encodes them."""
        from zarr.codecs import Crc32cCodec, ZstdCodec
        from zarr.storage import MemoryStore

        small, axis = self.data.drop_vars(list(self.formats)).copy(), self.sample_axis
        is_long = small.sizes.get(axis, 0) > _LABEL_CHUNK_ROWS
        encoding: dict[Any, dict[str, Any]] = {}
        for name, variable in small.variables.items():
            variable.attrs = strict_attrs(variable.attrs)
            encoding[name] = {**variable.encoding, "compressors": (ZstdCodec(level=3), Crc32cCodec())}
            if variable.dims == (axis,):
                encoding[name]["chunks"] = (min(variable.size, _LABEL_CHUNK_ROWS),)
            if is_long and axis in variable.dims:
                encoding[name] |= _time_encoding(variable)
        buffers: dict[str, Any] = {}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            options: dict[str, Any] = {"zarr_format": 3, "consolidated": False, "write_empty_chunks": True}
            store = MemoryStore(buffers)
            first = small.isel({axis: slice(_LABEL_CHUNK_ROWS)}) if is_long else small
            _with_standard_text(first).to_zarr(store, encoding=encoding, **options)
            # Encoding takes many times the memory of the labels, so a long axis goes chunk by chunk.
            labels = small.drop_vars([name for name, own in small.variables.items() if axis not in own.dims])
            for start in range(_LABEL_CHUNK_ROWS, small.sizes.get(axis, 0), _LABEL_CHUNK_ROWS):
                more = labels.isel({axis: slice(start, start + _LABEL_CHUNK_ROWS)})
                _with_standard_text(more).to_zarr(store, append_dim=axis, **options)
        return {key: bytes(buffer.to_bytes()) for key, buffer in buffers.items()}

    def _array_metadata(self, name: str) -> bytes:
        variable = self.data.variables[name]
        dims, attrs = tuple(map(str, variable.dims)), strict_attrs(variable.attrs)
        return json.dumps(self.formats[name].metadata(variable.shape, dims, attrs)).encode()

    def _group_metadata(self, members: Mapping[str, bytes]) -> bytes:
        attrs = {**strict_attrs(self.data.attrs), FORMAT_ATTR: FORMAT}
        if self.sample_axis:
            attrs[AXIS_ATTR] = self.sample_axis
        if labels := sorted(str(name) for name in self.data.coords if name not in self.data.dims):
            attrs["coordinates"] = " ".join(labels)
        suffix = f"/{_METADATA}"
        arrays = {key.removesuffix(suffix): json.loads(members[key]) for key in sorted(members) if key.endswith(suffix)}
        consolidated = {"kind": "inline", "must_understand": False, "metadata": arrays}
        group = {"zarr_format": 3, "node_type": "group", "attributes": attrs, "consolidated_metadata": consolidated}
        return seal_group(group)


def _with_standard_text(data: xr.Dataset) -> xr.Dataset:
    """Only text of variable length is standard zarr."""
    data = data.copy()
    for name, variable in list(data.variables.items()):
        if variable.dtype.kind == "U" or name == SPLIT:
            data[name] = variable.astype(object)
    return data


def _time_encoding(variable: xr.Variable) -> dict[str, str]:
    """A unit that holds all of its dates or durations. xarray would choose one that fits the first chunk alone."""
    if variable.dtype.kind not in "MmO":
        return {}
    values = variable.values
    if values.dtype == object:
        return {"units": times.TICK_UNITS, "dtype": "int64"} if times.is_time(values) else {}
    is_fine = np.datetime_data(values.dtype)[0] == "ns" and (values.view(np.int64) % 1000).any()
    unit = "nanoseconds" if is_fine else "microseconds"
    return {"units": f"{unit} since 1970-01-01" if values.dtype.kind == "M" else unit, "dtype": "int64"}
