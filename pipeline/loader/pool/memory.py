"""Memory for batches. Fresh pages cost more than the copy into them, so a batch's memory is used again."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pipeline.core.tables import BFLOAT16
from pipeline.loader.pool.columns import aligned

_KEPT_BYTES = 16_000_000
_SMALL = 1 << 16  # malloc recycles these by itself
_FEWEST_KEPT, _MOST_KEPT = 5, 32


class Recycler:
    """Arrays of one shape and type. Memory returns once the last tensor or view of it is gone, never before."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], pinned: bool) -> None:
        self._shape, self._pinned, self._is_bfloat16 = shape, pinned, dtype == BFLOAT16
        self._dtype = np.dtype(np.int16) if self._is_bfloat16 else dtype
        self._size = size = math.prod(shape) * dtype.itemsize
        self.room = shape[0]
        """The most samples that an array holds."""
        self._kept = max(_FEWEST_KEPT, min(_MOST_KEPT, _KEPT_BYTES // max(size, 1)))
        self._lent: deque[tuple[weakref.ref[NDArray[Any]], memoryview]] = deque(maxlen=self._kept)
        """The oldest first. Finalizers would do too, but so many of them set off the collector's full passes."""

    def expect(self, count: int) -> None:
        """So many arrays will be in use at once, beside those on their way to the consumer."""
        self._lent = deque(self._lent, maxlen=self._kept + count)

    def take(self, count: int) -> NDArray[Any]:
        """Room for `count` samples."""
        if self._pinned:  # torch recycles these, and knows when a copy to the GPU has finished with them
            dtype = torch.from_numpy(np.empty(0, self._dtype)).dtype
            return torch.empty((count, *self._shape[1:]), dtype=dtype, pin_memory=True).numpy()
        if self._size <= _SMALL:
            return np.empty((count, *self._shape[1:]), self._dtype)
        memory = self._free_memory()
        owner = np.frombuffer(memory, self._dtype)  # every view holds this very object until it is freed
        self._lent.append((weakref.ref(owner), memory))
        return owner.reshape(self._shape)[:count]

    def _free_memory(self) -> memoryview:
        for place, (owner, memory) in zip(range(self._kept), self._lent, strict=False):
            if owner() is None:
                del self._lent[place]
                return memory
        return aligned((self._size,), np.dtype(np.uint8)).data

    def tensors(self, array: NDArray[Any], edges: Sequence[int]) -> Iterable[torch.Tensor]:
        """What `take` gave, cut into batches."""
        tensors = cut(array, edges)
        return [tensor.view(torch.bfloat16) for tensor in tensors] if self._is_bfloat16 else tensors


def cut(array: NDArray[Any], edges: Sequence[int]) -> Iterable[torch.Tensor]:
    """An array as batches, uncopied. Saving or sending an unpinned one takes no others along."""
    parts = map(slice, edges, edges[1:])
    if isinstance(array.base, torch.Tensor):
        return map(array.base.__getitem__, parts)
    return map(torch.from_numpy, map(array.__getitem__, parts))
