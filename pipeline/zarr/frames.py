"""The blocks of a large chunk. Public stores keep all levels in one chunk, so a few levels are only a few blocks.

A blosc frame is a header of 16 bytes, the offset of each block, and the blocks, each of which decodes alone.
"""

from __future__ import annotations

import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.core import tables
from pipeline.zarr.encoding import Encoding

Spans = NDArray[np.int64]

_HEADER = struct.Struct("<4BIII")  # two versions, flags, item size; bytes decoded, in a block, and stored
_STORED_RAW, _NOT_SPLIT = 0x2, 0x10
_LARGE_CHUNK = 1 << 20  # a smaller one is read whole, which spares the request for its offsets
_RAW_BLOCK = 1 << 17
_USUAL_SMALLEST_BLOCK = 1 << 15


def has_blocks(encoding: Encoding) -> bool:
    """Whether parts of a chunk can be read alone, and are worth it."""
    is_one_piece = encoding.flags & (tables.CHECKSUM | tables.SHUFFLED)
    return encoding.codec in (tables.RAW, tables.BLOSC) and not is_one_piece and encoding.chunk_bytes > _LARGE_CHUNK


def head_bytes(encoding: Encoding, head: Any = b"") -> int:
    """How much of a chunk's start `blocks_of` needs: a guess, or the truth if that much of it is given."""
    block = _HEADER.unpack_from(head)[5] if len(head) >= _HEADER.size else _USUAL_SMALLEST_BLOCK
    return _HEADER.size + (4 * -(-encoding.chunk_bytes // max(block, 128)) if encoding.codec == tables.BLOSC else 0)


def blocks_of(encoding: Encoding, head: Any, offset: int, length: int, chunk: int) -> Spans:
    """The span of each block of a chunk, in the order of their values. Raises ValueError on damage."""
    size = encoding.chunk_bytes
    if encoding.codec == tables.RAW:
        return _raw_blocks(size, offset, length, chunk)
    if len(head) < _HEADER.size:
        raise ValueError("a chunk is cut short")
    version, codec_version, flags, item_size, decoded, block, stored = _HEADER.unpack_from(head)
    if (decoded, stored) != (size, length) or not item_size:
        raise ValueError("a chunk is cut short, or has the wrong size")
    if flags & _STORED_RAW:
        return _raw_blocks(size, offset + _HEADER.size, length - _HEADER.size, chunk)
    if block < 128 * item_size or block % encoding.dtype.itemsize or block >= size:
        return np.array([[offset, length, chunk, tables.BLOSC, 0, size]], np.int64)
    spans = _even_blocks(size, block, chunk)
    table_end = _HEADER.size + 4 * len(spans)
    starts = np.frombuffer(head, "<u4", len(spans), _HEADER.size).astype(np.int64)
    as_stored = np.argsort(starts)  # a writer with threads leaves them in any order
    spans[as_stored, tables.LENGTH] = np.diff(starts[as_stored], append=length)
    if starts.min() < table_end or spans[:, tables.LENGTH].min() < 1:
        raise ValueError("a chunk gives one of its blocks an impossible place")
    spans[:, tables.OFFSET] = offset + starts
    kind = int.from_bytes(bytes([version, codec_version, flags, item_size]), "little")
    spans[:, tables.CODEC] = tables.BLOSC_BLOCK | kind << 8
    if size % block:  # the short last block is never split by byte, and alone it must say so
        spans[-1, tables.CODEC] |= _NOT_SPLIT << 24
    return spans


def _raw_blocks(size: int, offset: int, length: int, chunk: int) -> Spans:
    if length != size:
        raise ValueError("a chunk has the wrong size")
    spans = _even_blocks(size, _RAW_BLOCK, chunk)
    spans[:, tables.OFFSET], spans[:, tables.LENGTH] = offset + spans[:, tables.FIRST], spans[:, tables.SIZE]
    return spans


def _even_blocks(size: int, block: int, chunk: int) -> Spans:
    firsts = np.arange(0, size, block)
    spans = np.zeros((len(firsts), 6), np.int64)
    spans[:, tables.CHUNK], spans[:, tables.CODEC] = chunk, tables.RAW
    spans[:, tables.FIRST], spans[:, tables.SIZE] = firsts, np.minimum(size - firsts, block)
    return spans
