"""Predictions for rows that are padded, or that are pieces of a larger whole, from a model of crops.

The tiles lie on the whole, as if it had never been cut or padded. A row is predicted from those that have a share in
it, which may reach into the rows around it:

    rows       |    0    |    1    |  2 ...|        dots are padding
    tiles      [  a  ] [  c  ] [  e ]
                   [  b  ] [  d  ]                  row 1 needs c, d and e

So there are no seams between rows, and no prediction depends on how the data was cut or on what else it holds.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from pipeline.arrays.boxes import Ints
from pipeline.arrays.extents import Whole
from pipeline.models.grid_task import Geometry, GridTask
from pipeline.models.task import Prediction, Step
from pipeline.models.tiles import Tiling

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    Tensors = Mapping[str, Tensor]


class Surroundings:
    def __init__(
        self,
        module: torch.nn.Module,
        task: GridTask,
        step: Step,
        wholes: Sequence[Whole],
        read: Callable[[int, Whole, Mapping[str, slice]], Tensors],
    ) -> None:
        """`read` gives a box of a whole as a batch of one sample, which stands for a row."""
        geometry = Geometry.of(step.spec)
        assert geometry is not None
        self._module, self._task, self._step, self._read, self._geometry = module, task, step, read, geometry
        self._tilings = task.tilings(geometry)
        self._pieces = {row: (whole, piece) for whole in wholes for piece, row in enumerate(whole.rows.tolist())}

    def predictions(self, rows: Ints) -> Iterator[Prediction]:
        """Shaped as the rows are. Padding is NaN, or negative in whole numbers."""
        for each in zip(*map(self._of_row, rows.tolist()), strict=True):
            yield replace(
                each[0],
                predicted=_joined([own.predicted for own in each]),
                truth=_joined([own.truth for own in each]),
                baselines={who: _joined([own.baselines[who] for own in each]) for who in each[0].baselines},
            )

    def _of_row(self, row: int) -> list[Prediction]:
        whole, piece = self._pieces[row]
        targets = [self._geometry.axes.get(name, ()) for name in self._step.spec.targets]
        box, kept = {}, {}
        for axis, corners in whole.corners.items():
            start = int(corners[piece])
            own = range(start, start + int(whole.extents[axis][piece]))
            if axis not in self._tilings:  # the model was trained on all of it, padding and all
                box[axis] = slice(start, start + self._geometry.grid.get(axis, len(own)))
            elif any(axis in axes for axes in targets):
                bounds = range(int(corners.min()), int((corners + whole.extents[axis]).max()))
                box[axis] = _covering(self._tilings[axis], bounds, own)
            else:  # what is said of a whole row must come from that row alone
                box[axis] = slice(own.start, own.stop)
            kept[axis] = slice(own.start - box[axis].start, own.stop - box[axis].start)
        predictions = self._task.predictions(self._module, self._read(row, whole, box), self._step)
        return [prediction.mapped(partial(self._as_row, kept)) for prediction in predictions]

    def _as_row(self, kept: Mapping[str, slice], name: str, tensor: Tensor) -> Tensor:
        """The part of a tensor that is `kept`, padded to the shape of a row."""
        axes = self._geometry.axes.get(name, [])
        box: list[Any] = [kept.get(axis, slice(None)) for axis in axes]
        part = tensor[..., *box]
        shape = list(part.shape)
        for dim, axis in enumerate(axes, start=-len(axes)):
            shape[dim] = self._geometry.grid.get(axis, shape[dim])
        if shape == list(part.shape):
            return part
        padded = part.new_full(shape, math.nan if part.is_floating_point() else -1)
        padded[tuple(map(slice, part.shape))] = part
        return padded


def _covering(tiling: Tiling, bounds: range, wanted: range) -> slice:
    """Along an axis of a whole: from the first to the last of the tiles that have a share in some points.

    Tiling just that stretch gives those same tiles, and at those points the same weights.
    """
    first, last = wanted[0] - bounds.start, wanted[-1] - bounds.start
    tiles = [
        own.points
        for own in tiling.stretches(len(bounds))
        if own.points[own.kept[0]] <= last and own.points[own.kept[-1]] >= first
    ]
    return slice(bounds.start + int(tiles[0][0]), bounds.start + int(tiles[-1][-1]) + 1)


def _joined(parts: Sequence[Tensors]) -> Tensors:
    import torch

    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]} if parts[1:] else parts[0]
