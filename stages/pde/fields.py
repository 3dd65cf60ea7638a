"""How the variables of a task lie on a grid."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Placed:
    """A variable's axes, by their positions within one sample."""

    grid: tuple[int | None, ...]
    """Where it has each axis of the grid; None for one that it lacks."""
    folded: Mapping[int, int]
    """The lengths of its other axes, which become channels."""

    @classmethod
    def on(cls, grid: Sequence[str], dims: Sequence[str], shape: Sequence[int]) -> Placed:
        folded = {axis: shape[axis] for axis, dim in enumerate(dims) if dim not in grid}
        return cls(tuple(dims.index(dim) if dim in dims else None for dim in grid), folded)

    @property
    def channels(self) -> int:
        return math.prod(self.folded.values())

    @property
    def order(self) -> list[int]:
        """Its axes with the channels first."""
        return [*self.folded, *(axis for axis in self.grid if axis is not None)]
