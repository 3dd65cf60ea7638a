"""What the loaders are asked to deliver.

A *stored* workload is read from a copy, which each loader may chunk as suits it. An *in place* workload is read by all
of them from one store in a public dataset's layout, and is normalized on the way.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

BUDGET = 256_000_000
TOLERANCE = 1.5
"""How many times its budget a loader may add to its idle process."""
PRESSURES = (50, 100, 150, 200, 250, 300, 400, 500, 600, 700, 850, 925, 1000)
THREE_LEVELS = tuple(PRESSURES.index(pressure) for pressure in (250, 500, 850))


@dataclass(frozen=True)
class Workload:
    name: str
    source: str
    """Names the values. Workloads with one source share their stores."""
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    """Of each variable: rows, perhaps levels, and the two axes of a field."""
    batch: int
    variables: tuple[str, ...] = ("x",)
    window: int | None = None
    crop: int | None = None
    labels: bool = False
    chunk_rows: int | None = None
    """The rows in a chunk of the public store, for a workload that is read in place."""
    levels: tuple[int, ...] | None = None
    """Positions of the wanted levels, if not all."""
    budget: int = BUDGET
    scale: float = 1.0

    @property
    def in_place(self) -> bool:
        return self.chunk_rows is not None

    @property
    def frames(self) -> int:
        return self.window or 1

    @property
    def level_count(self) -> int:
        return math.prod(self.shape[1:-2])

    @property
    def wanted_levels(self) -> list[int]:
        return list(self.levels or range(self.level_count))

    @property
    def sample_shape(self) -> tuple[int, ...]:
        """Of one variable."""
        levels = [len(self.wanted_levels)] if len(self.shape) == 4 else []
        field = (self.crop, self.crop) if self.crop else self.shape[-2:]
        return (self.frames, *levels, *field)

    @property
    def samples(self) -> int:
        """In an epoch, which has each window of each tile once."""
        tiles = math.prod(size // self.crop for size in self.shape[-2:]) if self.crop else 1
        return (self.shape[0] - self.frames + 1) * tiles

    @property
    def wanted_bytes(self) -> int:
        """Of all the values that an epoch draws on, decoded."""
        return 4 * len(self.variables) * self.shape[0] * len(self.wanted_levels) * math.prod(self.shape[-2:])

    @property
    def memory_limit(self) -> int:
        return round(TOLERANCE * self.budget)

    @property
    def arguments(self) -> dict[str, Any]:
        """Those of `ShardedDataset`."""
        crop = dict.fromkeys(self.dims[-2:], self.crop) if self.crop else None
        return {"window": self.window, "crop": crop, "batch_size": self.batch, "buffer": self.budget}

    def draw(self, rng: np.random.Generator, batches: int) -> NDArray[np.int64]:
        """Samples from anywhere, as `(batches, batch, 3)`: the first row, and the field's first point."""
        choices = [self.shape[axis] - self.sample_shape[axis] + 1 for axis in (0, -2, -1)]
        return rng.integers(0, choices, (batches, self.batch, 3))

    def box(self, row: int, y: int, x: int) -> tuple[slice | list[int], ...]:
        """The index of the sample that starts there."""
        levels = [list(self.levels) if self.levels else slice(None)] if len(self.shape) == 4 else []
        height, width = self.sample_shape[-2:]
        return (slice(row, row + self.frames), *levels, slice(y, y + height), slice(x, x + width))

    def scaled(self, scale: float) -> Workload:
        """With about this share of the bytes, and the same budget: a public layout's fields shrink, others' rows."""
        if self.in_place:
            shape = (*self.shape[:-1], max(round(self.shape[-1] * scale), 2))
        else:
            shape = (max(round(self.shape[0] * scale), 24), *self.shape[1:])
        return replace(self, shape=shape, scale=scale)


_GRID = ("time", "level", "latitude", "longitude")
_COARSE = Workload(
    "1.5deg", "1.5deg", ("time", "level", "longitude", "latitude"), (1200, 13, 240, 121), 8, window=3, chunk_rows=8
)
# One sample of all its levels is 162 MB, and one chunk 54 MB, so it needs a larger budget.
_FINE = Workload("0.25deg", "0.25deg", _GRID, (48, 13, 721, 1440), 1, window=3, chunk_rows=1, budget=4 * BUDGET)
_ANEMOI = Workload("anemoi", "anemoi", ("time", "variable", "ensemble", "cell"), (80, 101, 1, 40_320), 1, ("data",))

WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("windows", "windows", _GRID, (4096, 8, 64, 128), 16, window=4),
        Workload("real", "real", ("time", *_GRID[2:]), (3000, 96, 144), 16, tuple("abcdef"), window=4),
        Workload("small", "small", ("sample", *_GRID[1:]), (327_680, 1, 28, 28), 256, labels=True),
        Workload("crops", "crops", _GRID, (240, 4, 360, 720), 16, window=6, crop=72),
        replace(_COARSE, name="1.5deg-3", levels=THREE_LEVELS),
        replace(_COARSE, name="1.5deg-all"),
        replace(_FINE, name="0.25deg-3", levels=THREE_LEVELS, budget=3 * BUDGET // 2),
        replace(_FINE, name="0.25deg-all"),
        replace(_ANEMOI, window=3, chunk_rows=1, budget=2 * BUDGET),
    )
}
