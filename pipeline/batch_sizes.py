"""What a batch size may be. Both the loader and a plan, which must not import torch, check it."""

from __future__ import annotations

from pipeline import limits
from pipeline.errors import ConfigError

BatchSize = int | tuple[int, ...] | str
"""A number of samples; or a list or text, such as `auto`, for a sampler that gives it a meaning."""


def check_plain(batch_size: BatchSize) -> int:
    """A batch size that needs no sampler to mean something."""
    if not isinstance(batch_size, int):
        shown = list(batch_size) if isinstance(batch_size, tuple) else f"'{batch_size}'"
        hint = "give a whole number; `auto` and lists are for a `sampler` that takes them, such as `systems`"
        raise ConfigError(f"batch_size cannot be {shown}", hint=hint, field="batch_size")
    return batch_size


def check_batch_size(batch_size: int, ranks: int) -> None:
    """Refuse a global batch that the ranks cannot share equally."""
    if batch_size < 1:
        raise ConfigError(f"batch_size must be at least 1, not {batch_size}", field="batch_size")
    if batch_size > limits.BATCH_SAMPLES:
        raise ConfigError(
            f"batch_size is {batch_size:,}, and the limit is {limits.BATCH_SAMPLES:,}", field="batch_size"
        )
    if batch_size % ranks:
        below = batch_size - batch_size % ranks
        sizes = " or ".join(str(size) for size in (below, below + ranks) if size)
        worlds = ", ".join(str(count) for count in range(1, min(batch_size, 4 * ranks) + 1) if not batch_size % count)
        raise ConfigError(
            f"batch_size {batch_size} is global, and cannot be shared equally by {ranks} ranks",
            hint=f"use a batch_size of {sizes}, or one of these numbers of ranks: {worlds}",
            field="batch_size",
        )
