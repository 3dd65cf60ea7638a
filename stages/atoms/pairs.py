"""The pairs of atoms within a cutoff, periodic images included, as vesin finds them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pipeline import ConfigError, DataError, limits

_OVERLAP = 1e-6  # Å
_FLAT = 1e-6


@dataclass(frozen=True)
class Pairs:
    """From `centre` to `other` is `coord[other] - coord[centre] + shift @ box`."""

    centre: NDArray[np.int64]
    other: NDArray[np.int64]
    shift: NDArray[np.int32]
    distance: NDArray[np.float64]


def find_pairs(
    coord: ArrayLike, types: ArrayLike, box: ArrayLike | None, periodic: ArrayLike, rcut: float, half: bool = False
) -> Pairs:
    """Of one configuration, leaving out atoms of a negative type. Without a box, or with NaN, nothing is periodic.

    Each pair comes in both directions; with `half`, in one.
    """
    real = np.flatnonzero(np.asarray(types) >= 0)
    points = np.asarray(coord, np.float64)[real]
    cell = np.full((3, 3), np.nan) if box is None else np.asarray(box, np.float64)
    wraps = np.broadcast_to(np.asarray(periodic, bool), 3) & ~np.isnan(cell).all()
    if (lost := real[~np.isfinite(points).all(axis=1)]).size:
        raise DataError(f"atom {lost[0]} has no finite position", hint="repair or remove the frame")
    if wraps.any() and not (np.isfinite(cell[wraps]).all() and np.linalg.svd(cell[wraps])[1].min() > _FLAT):
        raise DataError(
            f"the cell {cell.tolist()} has no volume", hint="correct it, or mark the system as not periodic"
        )
    if wraps.any():
        _check_reach(len(points), cell[wraps], rcut)
    finder = _vesin().NeighborList(cutoff=rcut, full_list=not half, n_threads=1)  # Dask has a task on each core
    centre, other, shift, distance = finder.compute(points, _completed(cell, wraps), wraps, "ijSd")
    pairs = Pairs(real[centre], real[other], shift, distance)
    if distance.size and distance[nearest := distance.argmin()] < _OVERLAP:
        message = f"atoms {pairs.centre[nearest]} and {pairs.other[nearest]} overlap"
        raise DataError(message, hint="repair or remove the frame; an atom on a face of the cell is listed only once")
    return pairs


def _check_reach(atoms: int, vectors: NDArray[np.float64], rcut: float) -> None:
    """A periodic cell has no end of neighbours. They are estimated by a cube around the cutoff's sphere."""
    neighbors = atoms * np.prod(2 * rcut / np.linalg.svd(vectors)[1])
    if neighbors > limits.NEIGHBORS:
        raise DataError(
            f"a cutoff of {rcut:g} gives each atom about {neighbors:.0e} neighbours, "
            f"and the limit is {limits.NEIGHBORS:,}",
            hint="lower `rcut`, and check that it and the cell are both in Å",
        )


def _completed(cell: NDArray[np.float64], wraps: NDArray[np.bool_]) -> NDArray[np.float64]:
    """A slab's or a wire's other vectors may be zero. They are never used, but the cell must have an inverse."""
    if wraps.all():
        return cell
    whole = np.where(wraps[:, None], cell, 0.0)
    whole[~wraps] = np.linalg.svd(whole)[2][wraps.sum() :]
    return whole


def _vesin() -> Any:
    try:
        import vesin
    except ImportError as error:
        raise ConfigError("neighbour lists need vesin", hint="pip install 'chunkline[atoms]'") from error
    return vesin
