"""Predictions row by row, from a model that takes crops of several rows: those of one huge image, say."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from pipeline.arrays.boxes import Ints
from pipeline.arrays.schema import Index
from pipeline.errors import ConfigError
from pipeline.models.grid_task import Geometry, GridTask, PredictionMosaic
from pipeline.models.task import Prediction, Step
from pipeline.models.tiles import Stretch

if TYPE_CHECKING:
    import torch
    from torch import Tensor


class Bands:
    """A band is one tile along the sample axis, and whole along the others. Only the latest few are held.

    Bands lie on a fixed lattice in each unbroken stretch of rows, so none crosses a split, and a row's prediction
    does not depend on which rows are asked for with it.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        task: GridTask,
        step: Step,
        index: Index,
        read: Callable[[Ints], Mapping[str, Tensor]],
    ) -> None:
        """`read` gives some rows as a batch."""
        geometry = Geometry.of(step.spec)
        assert geometry is not None and geometry.along is not None
        self._module, self._task, self._step, self._read = module, task, step, read
        self._geometry, self._axis = geometry, geometry.along
        tiling, edges = task.tilings(geometry)[self._axis], [0, *index.seams.tolist(), index.size]
        self._bands = [
            Stretch(start + stretch.points, stretch.weights)
            for start, stop in itertools.pairwise(edges)
            for stretch in tiling.stretches(stop - start)
        ]
        self._first, self._last = np.array([band.points[band.kept[[0, -1]]] for band in self._bands]).T
        self._held: dict[int, list[Prediction]] = {}

    def predictions(self, rows: Ints) -> Iterator[Prediction]:
        """As a task that predicts from single rows would give them."""
        wanted, order = np.unique(rows, return_inverse=True)
        gathered = PredictionMosaic(self._geometry, {self._axis: len(wanted)})
        for number in np.flatnonzero((self._last >= wanted[0]) & (self._first <= wanted[-1])).tolist():
            band = self._bands[number]
            # In the result, a row's place is that among the wanted ones.
            part = Stretch(np.searchsorted(wanted, band.points), band.weights * np.isin(band.points, wanted))
            if not part.weights.any():
                continue
            predictions = self._held.get(number) or self._run(band.points)
            if self._last[number] > wanted[-1]:  # the next call will most likely go on from here
                self._held[number] = predictions
            for prediction in predictions:
                gathered.add(prediction, slice(None), {self._axis: part})
        self._held = {n: held for n, held in self._held.items() if self._first[n] <= wanted[-1] < self._last[n]}
        for prediction in gathered.predictions():
            yield prediction.mapped(partial(self._by_row, order))

    def _run(self, rows: Ints) -> list[Prediction]:
        axes = self._geometry.axes
        batch = {
            name: tensor[None] if self._axis in axes.get(name, ()) else tensor[:1]
            for name, tensor in self._read(rows).items()
        }
        return list(self._task.predictions(self._module, batch, self._step))

    def _by_row(self, order: Ints, name: str, tensor: Tensor) -> Tensor:
        axes = self._geometry.axes.get(name, [])
        if self._axis not in axes:
            message = f"'{name}' is predicted for a whole crop, and not for each of its rows"
            raise ConfigError(message, hint=f"crop other axes than '{self._axis}'", field="task.crop")
        return tensor[0].movedim(-len(axes), 0)[order.tolist()]
