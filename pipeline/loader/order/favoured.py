"""The places that favoured crops are drawn around: a sample of the cells of each class, in each row.

A row is searched when its first favoured crop is drawn. What is found depends on its values alone, so every rank
finds the same.
"""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipeline.arrays.boxes import Box, Ints
from pipeline.arrays.groups import ArrayGroup
from pipeline.arrays.sampling import Favour, Sampling
from pipeline.errors import ConfigError, DataError
from pipeline.loader.order.shuffle import Keys, below, mix
from pipeline.loader.variables import Variables
from pipeline.units import cores

_SLAB_CELLS = 1 << 22
_FEWEST_PLACES, _CELLS_A_PLACE = 256, 1 << 14
_MOST_CLASSES = 256
_MOST_THREADS = 8

_found: weakref.WeakKeyDictionary[ArrayGroup, dict[Any, list[Ints]]] = weakref.WeakKeyDictionary()
"""A run makes several datasets of one group, and they search it once."""


@dataclass
class _Thinned:
    """Every `stride`-th of the cells that were added. The stride is odd, lest it keep step with a shape's lines."""

    most: int
    seen: int = 0
    stride: int = 1
    cells: Ints = field(default_factory=lambda: np.empty(0, np.int64))

    def add(self, cells: Ints) -> None:
        self.cells = np.append(self.cells, cells[-self.seen % self.stride :: self.stride])
        self.seen += len(cells)
        while len(self.cells) > self.most:
            self.cells, self.stride = self.cells[::3].copy(), 3 * self.stride


class Places:
    def __init__(self, favour: Favour, variables: Variables, dims: Sequence[str]) -> None:
        """`dims` are the cropped axes."""
        self.share, self._favour, self._dims = favour.share, favour, dims
        try:
            self._variables = Variables(variables.group, Sampling((favour.variable,), along=variables.axis))
        except ConfigError as error:
            error.field = "favour"
            raise
        self._variable = self._variables.pooled[0]
        if absent := [dim for dim in dims if dim not in self._variable.sizes]:
            message = f"'{favour.variable}' does not lie along the cropped axis '{absent[0]}', so it marks no places"
            raise ConfigError(message, hint="name a mask on the grid of the crops", field="favour")
        self._sizes = dict(list(self._variable.sizes.items())[1:])

    def draw(self, rows: Ints, extents: Ints, keys: Keys) -> Ints:
        """A place in each of these rows, with a column for each cropped axis as in `extents`; -1 if it has none.

        The classes that a row has are equally likely, so that a small one is seen as often as a large one.
        """
        known = _found.setdefault(self._variables.group, {})
        question = self._favour.variable, self._favour.ignore, tuple(self._dims)
        new = {row: own for row, own in zip(rows.tolist(), extents, strict=True) if (question, row) not in known}
        with ThreadPoolExecutor(min(cores(), _MOST_THREADS)) as pool:
            known.update(zip([(question, row) for row in new], pool.map(self._search, new, new.values()), strict=True))
        cells = np.full(len(rows), -1)
        draws = (below(mix(keys, number), 1 << 62).tolist() for number in range(2))
        for number, (row, which_class, which_cell) in enumerate(zip(rows.tolist(), *draws, strict=True)):
            if classes := known[question, row]:
                own = classes[which_class % len(classes)]
                cells[number] = own[which_cell % len(own)]
        places = dict(zip(self._sizes, np.unravel_index(cells.clip(min=0), tuple(self._sizes.values())), strict=True))
        return np.where(cells[:, None] < 0, -1, np.stack([places[dim] for dim in self._dims], axis=1))

    def _search(self, row: int, extents: Ints) -> list[Ints]:
        """For each class in a row, some of its cells, as flat indices into the row."""
        lengths = list((self._sizes | dict(zip(self._dims, extents.tolist(), strict=True))).values())
        reader, most = self._variables.reader(self._variable), max(_FEWEST_PLACES, math.prod(lengths) // _CELLS_A_PLACE)
        classes: dict[float, _Thinned] = {}
        for box in _slabs(lengths):
            values = reader.read((slice(row, row + 1), *box))[0]
            is_marked = values == values
            for ignored in self._favour.ignore:
                is_marked &= values != ignored
            marked = values[is_marked]
            places = [along + part.start for along, part in zip(np.nonzero(is_marked), box, strict=True)]
            cells, present = np.ravel_multi_index(places, tuple(self._sizes.values())), np.unique(marked).tolist()
            if len(classes.keys() | present) > _MOST_CLASSES:
                raise DataError(
                    f"row {row} of '{self._favour.variable}' has over {_MOST_CLASSES} values, so they are no classes",
                    hint="`derive` a mask from it, such as `labels > 0`, and favour that",
                )
            for value in present:
                classes.setdefault(value, _Thinned(most)).add(cells[marked == value])
        return [classes[value].cells for value in sorted(classes)]


def _slabs(lengths: Sequence[int]) -> Iterator[Box]:
    """Boxes that cover an array in its own order, and are small enough to hold."""
    steps = [max(_SLAB_CELLS // math.prod(lengths[axis + 1 :]), 1) for axis in range(len(lengths))]
    along = [
        [slice(start, min(start + step, length)) for start in range(0, length, step)]
        for length, step in zip(lengths, steps, strict=True)
    ]
    return itertools.product(*along)
