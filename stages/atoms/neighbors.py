"""`Neighborhood`: which neighbours of each atom a model sees, in which slots."""

from __future__ import annotations

import dataclasses
import itertools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike, NDArray

from pipeline import ConfigError, DataError
from stages.atoms.pairs import find_pairs

ATTRIBUTE = "neighborhoods"
_FARTHEST_IMAGE = np.iinfo(np.int16).max


@dataclass(frozen=True)
class Neighborhood:
    """What `neighbor_stats` has settled. It travels in the data's attributes, and from there into a model's folder."""

    name: str
    rcut: float
    type_map: tuple[str, ...]
    sel: tuple[int, ...]
    """The slots of each element; without `by_type`, of all together. Empty until `auto` has been resolved."""
    by_type: bool = True
    min_distance: float | None = None
    """Of the training frames; None where they have not been measured, or hold no pair of atoms."""
    max_neighbors: tuple[int, ...] | None = None
    """The most that a training atom has, counted as `sel` is."""

    @property
    def variables(self) -> tuple[str, str]:
        """The names of its lists in a dataset: the neighbours, and their shifts."""
        return self.name, f"{self.name}_shift"

    @property
    def slots(self) -> list[slice]:
        """Where the slots of each element lie in an atom's list."""
        ends = itertools.accumulate(self.sel, initial=0)
        return [slice(start, stop) for start, stop in itertools.pairwise(ends)]

    def lists(
        self, coord: ArrayLike, types: ArrayLike, box: ArrayLike | None, periodic: ArrayLike = True
    ) -> tuple[NDArray[np.int32], NDArray[np.int16]]:
        """Each atom's neighbours `(atom, slot)`, with -1 in empty slots, and their shifts `(atom, slot, 3)`.

        The vector from atom i to a neighbour j is `coord[j] - coord[i] + shift @ box`. Each element has
        its own `sel` slots, filled nearest first; neighbours that do not fit are left out, with a warning
        if those of every training frame did fit.

        Args:
            coord: `(atom, 3)`, in Å. Atoms may lie outside the cell.
            types: `(atom,)`, by `type_map`. An atom of a negative type has no neighbours, and is none.
            box: The cell's vectors as rows. None or NaN for a configuration that is not periodic.
            periodic: Whether it repeats; one flag, or one for each vector.
        """
        kinds, sel = np.asarray(types), np.array(self.sel)
        if kinds.max(initial=0) >= len(self.type_map):
            raise DataError(f"there is an atom of type {kinds.max()}, and the type map is {list(self.type_map)}")
        pairs = find_pairs(coord, kinds, box, periodic, self.rcut)
        if np.abs(pairs.shift).max(initial=0) > _FARTHEST_IMAGE:
            raise DataError(f"its atoms lie more than {_FARTHEST_IMAGE} cells apart", hint="wrap them into the cell")
        # A block is the slots that one atom has for one element.
        block = pairs.centre * len(sel) + (kinds[pairs.other] if self.by_type else 0)
        # Stable, so that equal distances, as in a crystal, come in one order on every processor.
        order = np.argsort(block * (2 * self.rcut) + pairs.distance, kind="stable")
        block = block[order]
        centre, kind = np.divmod(block, len(sel))
        place_in_block = np.arange(len(block)) - _starts(np.bincount(block))[block]
        fits = place_in_block < sel[kind]
        self._warn_of(np.unique(kind[~fits]).tolist())
        width = int(sel.sum())
        places = (centre * width + _starts(sel)[kind] + place_in_block)[fits]
        kept = order[fits]
        index = np.full(len(kinds) * width, -1, np.int32)
        shift = np.zeros((len(kinds) * width, 3), np.int16)
        index[places] = pairs.other[kept]
        shift[places] = pairs.shift[kept]
        return index.reshape(len(kinds), width), shift.reshape(len(kinds), width, 3)

    def _warn_of(self, overfull: list[int]) -> None:
        """Held-out frames and dynamics may be more crowded than any training frame. `neighbor_stats` warns of those."""
        for kind in overfull:
            if self.max_neighbors and (slots := self.sel[kind]) >= max(self.max_neighbors[kind], 1):
                element = f"{self.type_map[kind]} " if self.by_type else ""
                warnings.warn(
                    f"an atom has more {element}neighbours within {self.rcut:g} Å than its {slots} slots, which "
                    "were enough for the training frames; the farthest are left out, so the energy is not smooth. "
                    "Train with a larger `sel`",
                    stacklevel=1,
                )

    def as_dict(self) -> dict[str, Any]:
        return {name: list(v) if isinstance(v, tuple) else v for name, v in dataclasses.asdict(self).items()}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Neighborhood:
        plain: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()}
        return cls(**plain)


def _starts(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """Where each of some stretches starts, if they lie end to end."""
    return np.cumsum(lengths) - lengths


def neighborhoods(data: xr.Dataset) -> dict[str, Neighborhood]:
    """By name, those that the `neighbor_stats` stages before a dataset have described."""
    if not (described := data.attrs.get(ATTRIBUTE)):
        hint = "put `{use: neighbor_stats, rcut: 6.0}` and then `{use: neighbor_list}` before the train stage"
        raise ConfigError("the data has no neighbour statistics", hint=hint, field="input")
    return {name: Neighborhood.from_dict(fields) for name, fields in described.items()}


def list_name(number: int) -> str:
    """What the lists of a model from DeePMD are called, in the order that its descriptors need them."""
    return f"neighbors_{number + 1}" if number else "neighbors"
