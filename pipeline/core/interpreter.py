"""The core in numpy: what runs where nothing could be compiled, and what the compiled core is tested against."""

from __future__ import annotations

import contextlib
import ctypes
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
from pipeline.core.tables import Copy, File, Job, Layout, Run, Seats, Target


def select(job: Job) -> bytes:
    """The spans that its targets want any value of. Its source is not read."""
    _, _, spans, layout, targets = job
    rows = np.frombuffer(spans, np.int64).reshape(-1, 6)
    return rows[[number for number, _ in _wanted(rows, layout, targets)]].tobytes()


def decode(*jobs: Job) -> tuple[int, str] | None:
    """Decode those spans into the targets. Returns the offset of the first damaged one, and what is wrong with it."""
    for source, base, spans, layout, targets in jobs:
        rows = np.frombuffer(spans, np.int64).reshape(-1, 6)
        if isinstance(source, File):
            if problem := _decode_file(source, rows, layout, targets):
                return problem
            continue
        for number, moves in _wanted(rows, layout, targets):
            try:
                values = np.frombuffer(_decoded(source, base, rows[number].tolist(), layout), f"V{len(layout.fill)}")
            except ValueError as error:
                return int(rows[number, tables.OFFSET]), str(error)
            for first, shape, runs, target in moves:
                _move(values[first : first + math.prod(shape)].reshape(shape), runs, target)
    return None


def _decode_file(
    file: File, spans: NDArray[np.int64], layout: Layout, targets: tuple[Target, ...]
) -> tuple[int, str] | None:
    with contextlib.suppress(FileNotFoundError), open(file.path, "rb") as opened:
        whole = tables.table([0, os.fstat(opened.fileno()).st_size, *spans[0, tables.CHUNK :]])
        if problem := decode((opened.fileno(), 0, whole, layout, targets)):
            return problem
        file.changed_at[0] = os.fstat(opened.fileno()).st_mtime_ns
    return None


def gather(copies: Sequence[Copy], first: int, stop: int) -> None:
    """Copy samples `first:stop` out of some pools."""
    for pool, shape, origins, out in copies:
        pairs = np.frombuffer(shape, np.int64).reshape(-1, 2).tolist()
        runs, keys = iter(pairs[len(origins) :]), []
        for axis, ((length, count), origin) in enumerate(zip(pairs, origins, strict=False)):
            steps = np.concatenate([at + np.arange(n) for at, n in itertools.islice(runs, count)])
            starts = np.zeros(stop - first, np.int64) if origin is None else origin[first:stop]
            others = [other + 1 for other in range(len(origins)) if other != axis]
            keys.append(np.expand_dims((starts[:, None] + steps) % length, others))
        items = pool.view(out.dtype).reshape(*(length for length, _ in pairs[: len(origins)]), -1)
        out[first:stop] = items[tuple(keys)].reshape(out[first:stop].shape)


def _wanted(spans: NDArray[np.int64], layout: Layout, targets: Sequence[Target]) -> Iterator[tuple[int, list[Any]]]:
    """The number of each wanted span, and its moves: a box's first item and shape, a run an axis, and their target."""
    chunk, grid, origin = np.frombuffer(layout.axes, np.int64).reshape(-1, 3).T
    corners = origin + chunk * np.stack(np.unravel_index(spans[:, tables.CHUNK], grid), axis=-1)
    target_runs = [(target, _runs_of(target, len(chunk))) for target in targets]
    every = [run for _, axes in target_runs for run in axes[0]]
    low, high = min(run.start for run in every), max(run.start + run.count * run.step for run in every)
    for number in np.flatnonzero((corners[:, 0] < high) & (corners[:, 0] + chunk[0] > low)).tolist():
        first, size = (spans[number, tables.FIRST :] // len(layout.fill)).tolist()
        moves = [
            (start - first, shape, runs, target)
            for start, inside, shape in _boxes(first, first + size, chunk.tolist())
            for target, axes in target_runs
            for runs in itertools.product(*map(_clipped, axes, (corners[number] + inside).tolist(), shape))
        ]
        if moves:
            yield number, moves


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


def _boxes(first: int, stop: int, chunk: list[int]) -> Iterator[tuple[int, Any, list[int]]]:
    """A stretch of a chunk as boxes, each with its first item, corner and shape: the rest of a line, of a plane..."""
    strides = [math.prod(chunk[axis + 1 :]) for axis in range(len(chunk))]
    while first < stop:
        corner = np.unravel_index(first, chunk)
        axis = next(axis for axis, stride in enumerate(strides) if first % stride == 0 and first + stride <= stop)
        count = min(chunk[axis] - int(corner[axis]), (stop - first) // strides[axis])
        yield first, corner, [*[1] * axis, count, *chunk[axis + 1 :]]
        first += count * strides[axis]


def _runs_of(target: Target, axes: int) -> list[list[Run]]:
    numbers = np.frombuffer(target.runs, np.int64)
    runs = itertools.starmap(Run, numbers[axes:].reshape(-1, 7).tolist())
    return [list(itertools.islice(runs, count)) for count in numbers[:axes]]


def _clipped(runs: Sequence[Run], low: int, length: int) -> Iterator[Run]:
    """The parts of some runs that lie in a box, counted from the box's start."""
    for start, count, step, out, out_step, figure, figure_step in runs:
        first, end = max(-((start - low) // step), 0), min(-((start - low - length) // step), count)
        if first < end:
            out, figure = out + first * out_step, figure + first * figure_step
            yield Run(start + first * step - low, end - first, step, out, out_step, figure, figure_step)


def _move(box: NDArray[Any], runs: Sequence[Run], target: Target) -> None:
    out, item = target.out, np.dtype(f"V{target.out.itemsize}")
    values = box[tuple(slice(run.start, run.start + run.count * run.step, run.step) for run in runs)]
    if target.work != tables.BYTES:
        rows = [run.figure + run.figure_step * np.arange(run.count if run.figure_step else 1) for run in runs]
        values = _converted(values, sum(np.ix_(*rows)), target).view(item)
    start, steps = sum(run.out for run in runs), [run.out_step for run in runs]
    if not isinstance(out, Seats):
        _write(out.ctypes.data + start, steps, values)
        return
    across = [axis for axis, step in enumerate(steps) if step % out.sample_bytes == 0]
    inside = [step for step in steps if step % out.sample_bytes]
    values = np.moveaxis(values, across, range(len(across)))
    for index in np.ndindex(values.shape[: len(across)]):
        sample, at = divmod(
            start + sum(i * steps[axis] for i, axis in zip(index, across, strict=True)), out.sample_bytes
        )
        home, place = divmod(int(out.seats[sample]), 1 << 32)
        if home >= 0 and not out.homes[home]:
            raise IndexError("the plan does not fit the memory that it was given")
        if home >= 0:
            _write(int(out.homes[home]) + place * out.sample_bytes + at, inside, values[(*index, ...)])


def _write(address: int, steps: Sequence[int], values: NDArray[Any]) -> None:
    first = np.frombuffer(memoryview((ctypes.c_char * values.itemsize).from_address(address)), values.dtype)
    as_strided(first, values.shape, steps)[...] = values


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
