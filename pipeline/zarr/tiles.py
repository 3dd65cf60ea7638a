"""Copying a box out of chunks that lie side by side in memory, in as few strided copies as they allow."""

from __future__ import annotations

import functools
import itertools
from typing import Any

from numpy.typing import NDArray

from pipeline.arrays.boxes import Box

Bounds = tuple[tuple[int, int], ...]
"""A box as pairs, which can be hashed."""


def bounds_of(box: Box) -> Bounds:
    return tuple([(part.start, part.stop) for part in box])


def interleave(chunks: NDArray[Any]) -> NDArray[Any]:
    """From shape `(*chunks, *chunk)` to tiles: every axis split in two, the chunk and the place within it."""
    axes = chunks.ndim // 2
    return chunks.transpose([axis + half for axis in range(axes) for half in (0, axes)])


def copy_box(tiles: NDArray[Any], bounds: Bounds, out: NDArray[Any]) -> None:
    for stored, placed in _copies(bounds, tiles.shape[1::2]):
        source = tiles[stored]
        out[placed].reshape(source.shape)[...] = source  # splitting axes never copies, whatever the strides


@functools.lru_cache(maxsize=1024)
def _copies(bounds: Bounds, chunk: tuple[int, ...]) -> list[tuple[Box, Box]]:
    axes = [stretches(start, stop, step) for (start, stop), step in zip(bounds, chunk, strict=True)]
    return [
        (tuple([index for part in parts for index in part[:2]]), tuple([part[2] for part in parts]))
        for parts in itertools.product(*axes)
    ]


@functools.lru_cache(maxsize=8192)
def stretches(first: int, last: int, step: int) -> list[tuple[slice, slice, slice]]:
    """Steps `first:last` as a head, whole chunks and a tail: each as chunks, part of a chunk, part of the steps."""
    found, start = [], first
    while start < last:
        number, within = divmod(start, step)
        count = 0 if within else (last - start) // step
        stop = start + count * step if count else min(last, start - within + step)
        inside = slice(within, step if count else within + stop - start)
        found.append((slice(number, number + (count or 1)), inside, slice(start - first, stop - first)))
        start = stop
    return found


def touched(bounds: Bounds, chunk: tuple[int, ...]) -> Box:
    """The chunks that a box touches."""
    return tuple([slice(start // step, -(-stop // step)) for (start, stop), step in zip(bounds, chunk, strict=True)])
