"""The core in numpy: what runs where nothing could be compiled, and what the compiled core is tested against."""

from __future__ import annotations

import itertools
import math
import os
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import google_crc32c
import numpy as np
from numcodecs import blosc, zstd
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from pipeline.core import tables
from pipeline.core.tables import Layout, Run, Target


def decode(
    source: Any, base: int, spans: NDArray[np.int64], layout: Layout, targets: Sequence[Target]
) -> tuple[int, str] | None:
    """Decode spans into the targets. `source` is a file's descriptor, or the bytes of an object from its byte `base`.

    Returns the number of the first damaged span, and what is wrong with it.
    """
    chunk, grid, origin = np.frombuffer(layout.axes, np.int64).reshape(-1, 3).T
    item = np.dtype(f"V{len(layout.fill)}")
    for number, span in enumerate(spans.tolist()):
        try:
            values = np.frombuffer(_decoded(source, base, span, layout), item)
        except ValueError as error:
            return number, str(error)
        corner = origin + chunk * np.unravel_index(span[tables.CHUNK], grid)
        for inside, box in _boxes(values, span[tables.FIRST] // item.itemsize, chunk.tolist()):
            for target in targets:
                _scatter(box, (corner + inside).tolist(), target)
    return None


def gather(
    pool: NDArray[Any], shape: bytes, origins: list[Any], first: int, out: NDArray[Any], out_is_large: bool
) -> None:
    """Fill `out` with samples from the pool, from the sample numbered `first`.

    `shape` has the length and the number of runs of each leading axis of the pool, and then each run's distance from
    a sample's origin and its length. `origins` has each axis's origins, or None for 0. Every axis wraps round.
    """
    pairs = np.frombuffer(shape, np.int64).reshape(-1, 2).tolist()
    runs, keys = iter(pairs[len(origins) :]), []
    for axis, ((length, count), origin) in enumerate(zip(pairs, origins, strict=False)):
        steps = np.concatenate([at + np.arange(n) for at, n in itertools.islice(runs, count)])
        starts = np.zeros(len(out), np.int64) if origin is None else origin[first : first + len(out)]
        others = [other + 1 for other in range(len(origins)) if other != axis]
        keys.append(np.expand_dims((starts[:, None] + steps) % length, others))
    out[...] = pool.reshape(*(length for length, _ in pairs[: len(origins)]), -1)[tuple(keys)].reshape(out.shape)


def _decoded(source: Any, base: int, span: Sequence[int], layout: Layout) -> bytes:
    offset, length, _, codec, _, size = span
    item_size = len(layout.fill)
    if codec == tables.ABSENT:
        return layout.fill * (size // item_size)
    if not 0 < length <= 2 * size + 65536:
        raise ValueError("a chunk has an impossible length")
    if isinstance(source, int):
        data = os.pread(source, length, max(offset, 0))
    else:
        data = np.frombuffer(source, np.uint8)[offset - base : offset - base + length].tobytes()
    if len(data) < length or offset < base:
        raise ValueError("a chunk is cut short")
    if layout.flags & tables.CHECKSUM:
        data, checksum = data[:-4], data[-4:]
        if google_crc32c.value(data).to_bytes(4, "little") != checksum:
            raise ValueError("a chunk fails its checksum")
    try:
        data = _decompressed(data, codec, size)
    except (RuntimeError, ValueError, struct.error, zlib.error):
        data = b""
    if len(data) != size:
        raise ValueError("a chunk cannot be decompressed to its size")
    octets = np.frombuffer(data, np.uint8)
    items = octets.reshape(item_size, -1).T if layout.flags & tables.SHUFFLED else octets.reshape(-1, item_size)
    return (items[:, ::-1] if layout.flags & tables.SWAPPED else items).tobytes()


def _decompressed(data: bytes, codec: int, size: int) -> bytes:
    if codec & 255 == tables.BLOSC_BLOCK:  # a block decodes alone, so a header and one offset make a frame of it
        data, codec = struct.pack("<5I", codec >> 8, size, size, len(data) + 20, 20) + data, tables.BLOSC
    if codec == tables.BLOSC:
        return bytes(blosc.decompress(data)) if struct.unpack_from("<4xI4xI", data) == (size, len(data)) else b""
    if codec == tables.ZSTD:
        return bytes(zstd.decompress(data, bytearray(size)))
    if codec == tables.DEFLATE:
        stream = zlib.decompressobj(zlib.MAX_WBITS | 32)
        data = stream.decompress(data, size + 1)
        return data if stream.eof else b""
    return data


def _boxes(values: NDArray[Any], first: int, chunk: list[int]) -> Iterator[tuple[Any, NDArray[Any]]]:
    """A stretch of a chunk as boxes, each with its corner: the rest of a line, the rest of a plane, and so on."""
    strides = [math.prod(chunk[axis + 1 :]) for axis in range(len(chunk))]
    while len(values):
        corner = np.unravel_index(first, chunk)
        axis = next(axis for axis, stride in enumerate(strides) if first % stride == 0 and stride <= len(values))
        count = min(chunk[axis] - int(corner[axis]), len(values) // strides[axis]) * strides[axis]
        yield corner, values[:count].reshape(*[1] * axis, -1, *chunk[axis + 1 :])
        values, first = values[count:], first + count


def _scatter(box: NDArray[Any], corner: list[int], target: Target) -> None:
    numbers = np.frombuffer(target.runs, np.int64)
    runs = itertools.starmap(Run, numbers[box.ndim :].reshape(-1, 7).tolist())
    clipped = [
        [part for run in itertools.islice(runs, count) if (part := _clipped(run, low, length)).count > 0]
        for count, low, length in zip(numbers.tolist(), corner, box.shape, strict=False)
    ]
    out = target.out.view(f"V{target.out.itemsize}")
    for parts in itertools.product(*clipped):
        values = box[tuple(slice(run.start, run.start + run.count * run.step, run.step) for run in parts)]
        if target.work != tables.BYTES:
            rows = sum(np.ix_(*(run.figure + run.figure_step * np.arange(n) for run, n in _varying(parts))))
            values = _converted(values, rows, target).view(out.dtype)
        strides = sum(run.out for run in parts), *(run.out_step for run in parts)
        as_strided(out, (2, *values.shape), strides)[1] = values


def _varying(runs: Sequence[Run]) -> list[tuple[Run, int]]:
    """Each run with its number of different rows of figures."""
    return [(run, run.count if run.figure_step else 1) for run in runs]


def _clipped(run: Run, low: int, length: int) -> Run:
    """The part of a run that lies in a box, counted from the box's start."""
    first, end = max(-((run.start - low) // run.step), 0), min(-((run.start - low - length) // run.step), run.count)
    out, figure = run.out + first * run.out_step, run.figure + first * run.figure_step
    return run._replace(start=run.start + first * run.step - low, count=end - first, out=out, figure=figure)


@np.errstate(all="ignore")
def _converted(stored: NDArray[Any], rows: Any, target: Target) -> NDArray[Any]:
    work, out = tables.TYPES[target.work], tables.TYPES[target.out_type]
    values = stored.view(tables.TYPES[target.stored]).astype(work)
    for marker in np.frombuffer(target.markers, np.float64).astype(work):
        values[values == marker] = np.nan
    if (target.scale, target.offset) != (1, 0):
        values = (values.astype(np.float64) * target.scale + target.offset).astype(work)
    if len(target.figures):
        figures = np.frombuffer(target.figures, work).reshape(-1, 3)[rows]
        values = (values - figures[..., 0] - figures[..., 1]) / figures[..., 2]
    if out.itemsize > 2:
        return values.astype(out)
    values = values.astype(np.float32)
    if out == tables.BFLOAT16:
        bits = values.view(np.uint32)
        return np.where(np.isnan(values), 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    if (np.isinf(values.astype(out)) & np.isfinite(values)).any():
        raise OverflowError("a value is too large for float16")
    return values.astype(out)
