"""Memory for batches. Fresh pages cost more than the copy into them, so a batch's memory is used again."""

from __future__ import annotations

import math
import weakref
from collections import deque
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

_IDLE_BYTES = 16_000_000
_SMALL = 1 << 16  # malloc recycles these by itself
_MOST_IDLE = 32


class Recycler:
    """Arrays of one shape and type. Memory returns once the last tensor or view of it is gone, never before."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], pinned: bool) -> None:
        self._shape, self._dtype, self._pinned = shape, dtype, pinned
        self._size = size = math.prod(shape) * dtype.itemsize
        self._idle: deque[NDArray[Any]] = deque(maxlen=max(4, min(_MOST_IDLE, _IDLE_BYTES // max(size, 1))))

    def take(self, count: int) -> NDArray[Any]:
        """Room for `count` samples."""
        if self._pinned:  # torch recycles these, and knows when a copy to the GPU has finished with them
            dtype = torch.from_numpy(np.empty(0, self._dtype)).dtype
            return torch.empty((count, *self._shape[1:]), dtype=dtype, pin_memory=True).numpy()
        if self._size <= _SMALL:
            return np.empty((count, *self._shape[1:]), self._dtype)
        memory = self._idle.pop() if self._idle else np.empty(self._size, np.uint8)
        owner = np.frombuffer(memory.data, self._dtype)  # every view holds this very object until it is freed
        weakref.finalize(owner, self._idle.append, memory).atexit = False
        return owner.reshape(self._shape)[:count]


def as_tensor(array: NDArray[Any], start: int, stop: int) -> torch.Tensor:
    """Some samples of an array, uncopied. Unless it is pinned, saving or sending the tensor takes no others along."""
    if isinstance(array.base, torch.Tensor):
        return array.base[start:stop]
    return torch.from_numpy(array[start:stop])
