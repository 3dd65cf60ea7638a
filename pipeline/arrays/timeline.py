"""Where the steps of an axis follow one another. No window and no halo reaches from one stretch into the next.

time        0  6 12 18 36 42 48 54  0  6
split       a  a  a  a  a  a  b  b  b  b
trajectory  1  1  1  1  1  1  1  1  2  2
stretch     0  0  0  0  1  1  2  2  3  3
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from pipeline.arrays.boxes import Ints
from pipeline.arrays.groups import ArrayGroup
from pipeline.conventions import axes, times


@dataclass(frozen=True, eq=False)
class Timeline:
    axis: str
    label: str | None
    """The coordinate that gives each step's time, if one does."""
    step: float | None
    """From one time to the next; in microseconds for dates and durations."""
    edges: Ints
    """The first step of each stretch, and then the axis's length."""

    @classmethod
    def of(
        cls, group: ArrayGroup, axis: str, size: int, step: float | None = None, judged_by: Ints | None = None
    ) -> Timeline:
        """Unless `step` is given, it is the usual one between the steps `judged_by`, or between all."""
        along = {name: info.attrs for name, info in group.arrays.items() if info.dims == (axis,)}
        label = axes.time_label(axis, along)
        broken = np.zeros(max(size - 1, 0), bool)
        ticks = group.labels(label, axis) if label else None
        if ticks is not None and ticks.dtype.kind in "iuf":
            ticks = ticks.astype(np.int64) if ticks.dtype.kind == "u" else ticks
            step = step or times.usual_step(ticks if judged_by is None else ticks[judged_by])
            broken |= times.breaks(ticks, step)
        for name in (axes.SPLIT, axes.TRAJECTORY):
            if (names := group.labels(name, axis)) is not None:
                broken |= names[1:] != names[:-1]
        return cls(axis, label, step, np.array([0, size])).cut(broken)

    def cut(self, broken: NDArray[np.bool_]) -> Timeline:
        """With further breaks. `broken` has a flag for each pair of neighbours."""
        return replace(self, edges=np.union1d(self.edges, np.flatnonzero(broken) + 1))

    def starts(self, span: int, stride: int) -> Ints:
        """The first step of each window of `span` steps. They are `stride` apart, from the start of each stretch."""
        counts = np.maximum((np.diff(self.edges) - span) // stride + 1, 0)
        earlier = np.cumsum(counts) - counts
        nth_in_stretch = np.arange(counts.sum()) - np.repeat(earlier, counts)
        return np.asarray(np.repeat(self.edges[:-1], counts) + nth_in_stretch * stride)

    def remaining(self, steps: Ints) -> Ints:
        """How many steps follow each of these within its stretch."""
        return np.asarray(self.edges[np.searchsorted(self.edges, steps, "right")] - 1 - steps)
