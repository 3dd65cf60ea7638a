"""Where an image lies in the world, with all that it takes to write a mask on top of it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline import axes

CHANNEL = "channel"
SIDES = (axes.TIME, "z", "y", "x")
"""The axes along which images may differ in length, and may be cut into tiles."""
_FROM_CENTRES = ("nifti", "ome_zarr")
"""The formats whose transforms start at the centre of the first cell, rather than at its corner."""
UNTURNED = [[0, 1], [1, 1], [2, 1]]
"""The `undo` of a NIfTI whose axes were neither swapped nor flipped."""
_SAME_PLACE = 0.02  # of a cell. Programs round a transform differently, and a real shift is half a cell or more.


@dataclass(frozen=True)
class Placement:
    """Each row of images carries that of its whole image, as JSON in the coordinate `placement`."""

    format: str
    shape: Mapping[str, int]
    """The lengths of those of `SIDES` that it has."""
    affine: Sequence[Sequence[float]] | None = None
    """The rows of a matrix that takes `(x, y, 1)` or `(x, y, z, 1)` to the world, by the format's own convention."""
    crs: str | None = None
    """A map's projection: a code such as `EPSG:32633`, or else WKT."""
    header: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else the format says of its axes."""

    @classmethod
    def parse(cls, text: str) -> Placement:
        return cls(**json.loads(text))

    @property
    def text(self) -> str:
        return json.dumps(vars(self), separators=(",", ":"))

    @property
    def spacing(self) -> dict[str, float]:
        """The size of a cell along each axis of space, in the world's unit. It is 1 where that is not known."""
        sizes = np.linalg.norm(np.array(self.affine)[:, :-1], axis=0).tolist() if self.affine else []
        known = dict(zip("xyz", sizes, strict=False))
        return {dim: known.get(dim, 1.0) for dim in self.shape if dim != axes.TIME}

    def centres(self, cells: Mapping[str, Any]) -> dict[str, NDArray[np.float64]]:
        """The world's x, y and z of the centres of some cells. Without a transform, the world counts cells too."""
        matrix = np.array(self.affine) if self.affine else np.eye(3, 4)
        half = 0.0 if self.affine and self.format in _FROM_CENTRES else 0.5
        places = np.broadcast_arrays(*(cells.get(dim, 0) + half for dim in "xyz"[: matrix.shape[1] - 1]), 1)
        return dict(zip("xyz", np.tensordot(matrix, places, 1), strict=False))

    def difference(self, other: Placement) -> tuple[str, Any, Any] | None:
        """What keeps two images from lying on top of each other, and how each of them has it.

        An image that says nothing of its place, as a PNG mask does, lies wherever the other one does.
        """
        if self.shape != other.shape:
            return "the shape", _shown(self.shape), _shown(other.shape)
        before = [own.header.get("resized_from", own.shape) for own in (self, other)]
        if before[0] != before[1]:
            return "the shape", _shown(before[0]), _shown(before[1])
        if self.crs and other.crs and not _same_projection(self.crs, other.crs):
            return "the projection", self.crs[:60], other.crs[:60]
        if not (self.affine and other.affine):
            turns = [own.header.get("undo", UNTURNED) != UNTURNED for own in (self, other)]
            words = ["turned by `orientation` in `format`" if is_turned else "as stored" for is_turned in turns]
            return ("the order of the cells", words[0], words[1]) if any(turns) else None
        ends = np.meshgrid(*([0, length] for length in self.shape.values()))
        ours, theirs = (own.centres(dict(zip(self.shape, ends, strict=True))) for own in (self, other))
        apart = np.sqrt(sum((ours[dim] - theirs[dim]) ** 2 for dim in ours.keys() & theirs.keys()))
        if np.max(apart) <= _SAME_PLACE * min(self.spacing.values()):
            return None
        return "the transform", np.round(self.affine, 9).tolist(), np.round(other.affine, 9).tolist()


def sides_of(dims: Sequence[str], shape: Sequence[int]) -> dict[str, int]:
    """The `shape` of an array's placement. A single plane has no z, and a single moment no time."""
    sizes = dict(zip(dims, map(int, shape), strict=True))
    return {dim: sizes[dim] for dim in SIDES if dim in ("y", "x") or sizes.get(dim, 1) > 1}


def _shown(shape: Mapping[str, int]) -> str:
    return f"({', '.join(f'{dim} {length}' for dim, length in shape.items())})"


def _same_projection(a: str, b: str) -> bool:
    if a == b:
        return True
    import pyproj

    return bool(pyproj.CRS(a).equals(pyproj.CRS(b), ignore_axis_order=True))
