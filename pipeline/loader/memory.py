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
    """Tensors of one shape and type. Memory returns once the last tensor or view of it is gone, never before."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], pinned: bool) -> None:
        self._shape, self._dtype, self._pinned = shape, dtype, pinned
        size = math.prod(shape) * dtype.itemsize
        self._idle: deque[NDArray[Any]] = deque(maxlen=max(4, min(_MOST_IDLE, _IDLE_BYTES // max(size, 1))))

    def take(self, count: int) -> tuple[NDArray[Any], torch.Tensor]:
        """Room for `count` samples: as an array to fill, and as the tensor to hand over."""
        if self._pinned:  # torch recycles these, and knows when a copy to the GPU has finished with them
            dtype = torch.from_numpy(np.empty(0, self._dtype)).dtype
            tensor = torch.empty((count, *self._shape[1:]), dtype=dtype, pin_memory=True)
            return tensor.numpy(), tensor
        memory = self._idle.pop() if self._idle else np.empty(self._shape, self._dtype)
        owner = memory[:count]  # the tensor's storage holds this very object until it is freed
        if memory.nbytes > _SMALL:
            weakref.finalize(owner, self._idle.append, memory).atexit = False
        return owner, torch.from_numpy(owner)
