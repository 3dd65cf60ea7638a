"""How a store is cut into partitions and chunks. Both depend on a row's size, never on the number of rows."""

from __future__ import annotations

import math
from dataclasses import dataclass

from pipeline.arrays.schema import Schema
from pipeline.errors import DataError
from pipeline.zarr.shards import ShardFormat

CHUNK_BYTES = 1 << 17
"""About what an inner chunk holds: small enough to shuffle finely and to decode within the CPU's cache."""
_LARGEST_CHUNK = CHUNK_BYTES * 3 // 2
_THINNEST_BAND = 8
_WIDE_GRID = 128  # a shorter last axis holds channels or a patch, not longitudes


@dataclass(frozen=True)
class Chunking:
    partition_rows: int
    formats: dict[str, ShardFormat]
    """One for each variable that runs along the sample axis."""

    @classmethod
    def of(cls, schema: Schema) -> Chunking:
        rows = schema.partition_rows
        widest = max((math.prod(v.shape[1:]) * v.dtype.itemsize for v in schema.row_variables.values()), default=1)
        formats = {}
        for name, variable in schema.row_variables.items():
            if variable.dtype.kind not in "biufc" or 0 in variable.shape[1:] or "/" in name:
                raise DataError(
                    f"'{name}' ({variable.dtype}, {dict(variable.sizes)}) cannot be stored",
                    hint="a variable along the sample axis holds numbers, has no empty axis and no / in its name",
                )
            row = _row_chunk(variable.shape[1:], variable.dtype.itemsize)
            # Narrow variables are read with the widest, so their chunks span few more rows than its do.
            own = max(math.prod(row) * variable.dtype.itemsize, widest // 16, 1)
            chunk_rows = _divisor(rows, CHUNK_BYTES // own) if row == variable.shape[1:] else 1
            padded = (-(-length // step) * step for length, step in zip(variable.shape[1:], row, strict=True))
            dtype = variable.dtype.newbyteorder("=")
            formats[name] = ShardFormat(dtype, (rows, *padded), (chunk_rows, *row), schema.index.codec)
        return cls(rows, formats)


def partitions(size: int, rows: int) -> list[range]:
    return [range(start, min(start + rows, size)) for start in range(0, size, rows)]


def _row_chunk(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    """Cut a large row along its outer axes first, so that a chunk is one stretch of the row's memory.

    A large grid is first cut into thin bands of latitude, so that a crop decodes little that it does not hold.
    """
    chunk = list(shape)
    if len(shape) > 1 and shape[-2] * shape[-1] * itemsize > _LARGEST_CHUNK and shape[-1] >= _WIDE_GRID:
        line = math.prod(shape) // shape[-2] * itemsize
        chunk[-2] = _even_step(shape[-2], max(CHUNK_BYTES // line, _THINNEST_BAND))
    for axis, length in enumerate(shape):
        inner = math.prod(chunk[axis + 1 :]) * itemsize
        if chunk[axis] * inner <= _LARGEST_CHUNK:
            break
        chunk[axis] = _even_step(length, max(CHUNK_BYTES // inner, 1))
    return tuple(chunk)


def _even_step(length: int, most: int) -> int:
    """A step of at most `most` that leaves the last chunk of an axis little or nothing to pad."""
    even = _divisor(length, most)
    return even if 3 * even > 2 * most else -(-length // -(-length // most))


def _divisor(number: int, limit: int) -> int:
    """The largest divisor of `number` that is at most `limit`."""
    return next(d for d in range(max(min(limit, number), 1), 0, -1) if number % d == 0)
