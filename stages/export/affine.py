"""Transforms as tensor operations, found by probing them.

Transforms are xarray code, which cannot be traced. But most only move values and scale each one, and such
a map shows itself in its answers to a few inputs. The result is checked against the real thing.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_LARGE = 2.0**30  # dwarfs any offset, so that float32's rounding of that does not blur the scale
_BASE = 256


class Affine(torch.nn.Module):
    """`output[i] = scale[i] * input[source[i]] + shift[i]`, over the last axes. Padding has a NaN shift."""

    source: Tensor
    scale: Tensor
    shift: Tensor

    def __init__(self, function: Callable[[NDArray[Any]], NDArray[Any]], shape: tuple[int, ...]) -> None:
        super().__init__()
        size, self.axes = math.prod(shape), len(shape)
        with np.errstate(all="ignore"):
            shift = function(np.zeros(shape)).astype(np.float64)
            scale = (function(np.full(shape, _LARGE)) - shift) / _LARGE
            source = np.zeros(shift.shape)
            # Each output tells which input it came from, a digit at a time, since float32 holds few.
            for power in range(math.ceil(math.log(max(size, 2), _BASE))):
                digits = (np.arange(size) // _BASE**power % _BASE).reshape(shape)
                found = (function(digits * _LARGE) - shift) / (scale * _LARGE)
                source += np.nan_to_num(np.rint(found), posinf=0, neginf=0).clip(0, _BASE) * _BASE**power
        self.register_buffer("source", torch.as_tensor(source.clip(0, size - 1), dtype=torch.int64))
        self.register_buffer("scale", torch.as_tensor(scale))
        self.register_buffer("shift", torch.as_tensor(shift))

    def forward(self, values: Tensor) -> Tensor:
        flat = values.flatten(-self.axes) if self.axes else values.unsqueeze(-1)
        picked = flat.index_select(-1, self.source.flatten()).reshape(*flat.shape[:-1], *self.source.shape)
        return (picked * self.scale + self.shift).to(values.dtype if values.is_floating_point() else torch.float32)
