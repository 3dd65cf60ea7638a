"""Cutting the last axes of an array into tokens, and back. For numpy and torch alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

from pipeline import ConfigError

Array = TypeVar("Array", bound=Any)


def to_tokens(array: Array, size: Sequence[int]) -> Array:
    """With size `(h, w)`, shape `(..., H, W)` becomes `(..., H/h, W/w, h, w)`; likewise for any number of axes."""
    lead = array.ndim - len(size)
    shape = list(array.shape[:lead])
    for length, step in zip(array.shape[lead:], size, strict=True):
        if length % step:
            raise ConfigError(f"tokens of {step} do not divide an axis of {length}", hint=dividing_sizes(length))
        shape += [length // step, step]
    order = [*range(lead), *range(lead, len(shape), 2), *range(lead + 1, len(shape), 2)]
    tokens: Array = _permute(array.reshape(shape), order)
    return tokens


def from_tokens(tokens: Array, axes: int) -> Array:
    """The exact inverse of `to_tokens` over `axes` axes."""
    lead = tokens.ndim - 2 * axes
    order = [*range(lead), *(lead + i + half for i in range(axes) for half in (0, axes))]
    lengths = [tokens.shape[lead + i] * tokens.shape[lead + axes + i] for i in range(axes)]
    array: Array = _permute(tokens, order).reshape([*tokens.shape[:lead], *lengths])
    return array


def dividing_sizes(length: int) -> str:
    return "sizes that divide it: " + ", ".join(str(size) for size in range(1, length + 1) if not length % size)


def _permute(array: Any, order: Sequence[int]) -> Any:
    return array.permute(*order) if hasattr(array, "permute") else array.transpose(order)
