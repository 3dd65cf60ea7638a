"""How much of the globe a rectilinear grid covers: all the way round, in pieces, or up to the poles."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
HOLE = 2.5
"""A step that is this many times as long as those beside it is a hole."""


def unwrapped(longitudes: NDArray[Any]) -> Floats:
    """Without jumps of a turn. Those of a grid in several pieces come from west to east."""
    stretches = pieces(longitudes)[0]
    if len(stretches) == 1:
        return np.unwrap(longitudes.astype(np.float64), period=360)
    eastwards = np.concatenate([points for points, _ in stretches])
    return eastwards - 360 if eastwards[-1] > 360 else eastwards


def pieces(longitudes: NDArray[Any]) -> tuple[list[tuple[Floats, NDArray[np.intp]]], bool]:
    """The stretches that longitudes cover, each with its rising points and their columns; and whether it is the globe.

    A step that is far longer than those on either side of it is a hole, which nothing is interpolated across.
    """
    _, columns = np.unique(np.round(longitudes.astype(np.float64) % 360, 6) % 360, return_index=True)
    points = longitudes[columns].astype(np.float64) % 360
    points = np.where(points > 360 - 1e-6, 0, points)
    steps = np.diff(points, append=points[0] + 360)
    holes = steps > HOLE * np.maximum(np.roll(steps, 1), np.roll(steps, -1))
    widest = int(steps.argmax())
    # Between the two ends of the stored axis, a step need be only a little longer than the others.
    if len(steps) < 2 or (_is_seam(columns, widest) and steps[widest] >= 1.5 * np.delete(steps, widest).max()):
        holes[widest] = True
    if not holes.any():
        return [(points, columns)], True
    first = (widest + 1) % len(points)
    points = np.concatenate([points[first:], points[:first] + 360])
    cuts = np.flatnonzero(np.roll(holes, -first))[:-1] + 1
    return list(zip(np.split(points, cuts), np.split(np.roll(columns, -first), cuts), strict=True)), False


def has_inner_hole(longitudes: NDArray[Any]) -> bool:
    """Whether two longitudes that are stored side by side have a hole between them, as in 0..100, 260..350."""
    stretches, is_global = pieces(longitudes)
    return not is_global and (len(stretches) > 1 or bool((np.abs(np.diff(stretches[0][1])) > 1).any()))


def _is_seam(columns: NDArray[np.intp], step: int) -> bool:
    """Whether a step on the circle leads from one end of the stored axis to the other."""
    return abs(int(columns[step]) - int(columns[(step + 1) % len(columns)])) == len(columns) - 1


def open_poles(lat: NDArray[Any], lon: NDArray[Any]) -> list[float]:
    """The poles that a global grid stops less than a row short of, as a Gaussian one does."""
    if len(lat) < 2 or len(lon) < 2 or lat.dtype.kind not in "iuf" or not pieces(lon)[1]:
        return []
    rows = np.sort(lat.astype(np.float64))
    ends = {-90.0: rows[:2], 90.0: rows[:-3:-1]}
    return [
        pole for pole, (outer, inner) in ends.items() if 1e-4 < 90 - np.sign(pole) * outer < 0.9 * abs(outer - inner)
    ]
