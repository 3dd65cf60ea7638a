"""Samples that are decoded straight to their seats in future batches, which are then all the pool that there is.

The order is known beforehand, so it is drawn as far as a piece's last step before the piece is read. The bundles
that are being filled stand in a ring of *homes*. A bundle that is complete leaves its home to a later one.

    a piece's samples   | a | b | c | d |       its seats: (2, 0), (0, 1), (3, 0), (1, 1)
    homes               | . b | . d | a . | c . |

A piece's samples are numbered as the cells of a lattice: by their row, and then by their crop along each axis.
"""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.arrays.boxes import Ints
from pipeline.arrays.transfers import Transfer
from pipeline.core.tables import Copy, Run, Seats
from pipeline.loader.order.blocks import Blocks
from pipeline.loader.order.lanes import Order
from pipeline.loader.order.schedule import Bundle, Piece, Stretch, schedule
from pipeline.loader.pool.columns import wrapped
from pipeline.loader.pool.holding import START, Holding, Load
from pipeline.loader.pool.memory import Recycler
from pipeline.loader.variables import Variable, Variables

_SMALLEST_SAMPLE = 512  # bytes, for each variable; smaller ones are gathered sooner than their seats are found
_MOST_GROWTH = 1.05
_UNWANTED = -1


def can_seat(variables: Variables, blocks: Blocks) -> bool:
    if blocks.resident or blocks.windows_overlap or blocks.lattice is None:
        return False
    sizes = [math.prod(blocks.samples.shape_of(v)) * v.dtype.itemsize for v in variables.pooled]
    # A slot holds once what its crops share, such as a variable that lacks their axes.
    shares_much = int(blocks.counts.max()) * sum(sizes) > _MOST_GROWTH * blocks.slot_bytes
    return not shares_much and min(sizes) > 0 and sum(sizes) >= _SMALLEST_SAMPLE * len(sizes)


class Seating(Holding):
    def __init__(
        self, variables: Variables, blocks: Blocks, count: int, recyclers: Mapping[str, Recycler], longest: int
    ) -> None:
        super().__init__(variables, blocks, count, recyclers, longest)
        samples = blocks.samples
        rows = 1 if samples.sampling.frames and not samples.inside else blocks.extents[samples.axis]
        self._lattice = (rows, *(blocks.lattice or ()))
        self._places = self._recyclers[0].room
        self._columns = [_Column(variable, blocks, self._lattice, self._places) for variable in variables.pooled]
        self._homes: deque[list[NDArray[Any]]] = deque()
        """The arrays of the bundles that are being filled, in their order."""
        self._addresses = np.zeros((len(self._columns), 0), np.int64)
        """Of those, by variable and by place in the ring."""
        self._taken = self._bundle_count = 0

    def plan(self, order: Order, steps: range, lanes: range) -> Iterator[Load | Bundle]:
        bundle_steps = self._longest * steps.step
        needed = -(-order.longest_use // bundle_steps) + 1
        affordable = -(-self.count * int(self.blocks.counts.max()) // self._places)
        self._taken, self._bundle_count = 0, -(-len(steps) // self._longest)
        ring = min(max(needed, affordable), self._bundle_count)
        self._addresses = np.zeros((len(self._columns), ring), np.int64)
        for recycler in self._recyclers:
            recycler.expect(ring)
        for home in range(ring):
            self._open_home(home)

        homes = list(self._addresses)
        for item in self._seated(schedule(order, steps, lanes, self._longest), steps):
            if isinstance(item, Bundle):
                yield item
                continue
            piece, seats, origins = item
            # The piece's last bundle gets its home when the one that is a whole ring earlier has been made.
            last_bundle = (min(piece.last_step, steps[-1]) - steps.start) // bundle_steps
            free_after = steps.start + (last_bundle - ring + 1) * bundle_steps - 1 if last_bundle >= ring else START
            columns = zip(self._columns, homes, strict=True)
            yield Load(free_after, self._reads([own.transfer(piece, origins, seats, at) for own, at in columns]))

    def take(self, bundle: Bundle) -> tuple[list[NDArray[Any]], list[Copy]]:
        ring = self._addresses.shape[1]
        if self._taken + ring < self._bundle_count:
            self._open_home(self._taken % ring)
        else:
            self._addresses[:, self._taken % ring] = 0
        self._taken += 1
        return self._homes.popleft(), []

    def end_pass(self) -> None:
        self._addresses[:] = 0
        self._homes.clear()

    def _open_home(self, home: int) -> None:
        self._homes.append([recycler.take(self._places) for recycler in self._recyclers])
        self._addresses[:, home] = [array.ctypes.data for array in self._homes[-1]]

    def _seated(self, stretches: Iterator[Stretch], steps: range) -> Iterator[tuple[Piece, Ints, list[Any]] | Bundle]:
        """The bundles, each after its new pieces. A piece has its seats, and for each crop axis its crops' origins."""
        cells, crop_counts = math.prod(self._lattice), self._lattice[1:]
        seats = np.empty((0, cells), np.int64)
        origins = [np.empty((0, count), np.int64) for count in crop_counts]
        waiting: deque[Piece | Bundle] = deque()
        for stretch in stretches:
            seats = stretch.carried_on(seats, np.full((len(stretch.new), cells), _UNWANTED))
            seats.reshape(-1)[stretch.piece * cells + self._cells(stretch)] = self._seats(stretch, steps)
            for i, count in enumerate(crop_counts):
                origins[i] = stretch.carried_on(origins[i], np.full((len(stretch.new), count), _UNWANTED))
                origins[i][stretch.piece, stretch.samples.nth_crop[:, i]] = stretch.samples.origin[:, i]
            for bundle in stretch.bundles(self._longest):
                waiting += [*stretch.new[bundle.new.start : bundle.new.stop], bundle]

            # The pieces at the head of the queue that are drawn to their end are just those that will leave it next.
            undrawn = math.inf if stretch.steps[-1] == steps[-1] else stretch.steps[-1] + steps.step
            place = 0
            while waiting and (isinstance(waiting[0], Bundle) or waiting[0].last_step < undrawn):
                if isinstance(item := waiting.popleft(), Bundle):
                    yield item
                else:
                    yield item, seats[place].copy(), [along[place].tolist() for along in origins]
                    place += 1

    def _cells(self, stretch: Stretch) -> Ints:
        """Each sample's number in its piece."""
        cell = stretch.samples.row - stretch.corners[self.blocks.samples.axis][stretch.piece]
        for i, count in enumerate(self._lattice[1:]):
            cell = cell * count + stretch.samples.nth_crop[:, i]
        return cell

    def _seats(self, stretch: Stretch, steps: range) -> Ints:
        """Each sample's seat."""
        starts = np.array(stretch.edges[: -1 : self._longest])
        first_bundle = steps.index(stretch.steps[0]) // self._longest
        homes = (first_bundle + np.arange(len(starts))) % self._addresses.shape[1]
        sizes = np.diff(starts, append=stretch.edges[-1])
        seats: Ints = np.repeat((homes << 32) - starts, sizes) + np.arange(stretch.edges[-1])
        return seats


class _Column:
    """How one variable's part of a piece is laid into the cells of the lattice."""

    def __init__(self, variable: Variable, blocks: Blocks, lattice: Sequence[int], places: int) -> None:
        samples, dtype = blocks.samples, variable.delivered
        shape = samples.shape_of(variable)
        sample_bytes = math.prod(shape) * dtype.itemsize
        self._described = places, sample_bytes, dtype.itemsize, dtype
        self._rows_dim = None if samples.is_windowed(variable) and not samples.inside else samples.axis
        sample_dims = [dim for dim in variable.sizes if dim != self._rows_dim]
        strides = dict(zip(sample_dims, _strides(shape, dtype.itemsize), strict=True))
        self._row_stride, *crop_strides = _strides(lattice, sample_bytes)

        dims = list(variable.sizes)
        self._whole = [[Run(0, size, 1, 0, strides.get(dim, 0))] for dim, size in variable.sizes.items()]
        self._window = None
        if samples.is_windowed(variable):
            self._window = dims.index(samples.window_axis), samples.window_axis, samples.runs
        self._crops = [
            (i, dims.index(axis.dim), axis, crop_strides[i]) for i, axis in enumerate(samples.crop) if axis.dim in dims
        ]
        # A variable that lacks a cropped axis is the same in every crop along it.
        lacking = [i for i, axis in enumerate(samples.crop) if axis.dim not in dims]
        distances = [range(0, lattice[1 + i] * crop_strides[i], crop_strides[i]) for i in lacking]
        self._repeats = list(map(sum, itertools.product(*distances)))

    def transfer(self, piece: Piece, origins: Sequence[list[int]], seats: Ints, homes: Ints) -> Transfer:
        axes = self._whole.copy()
        if self._rows_dim:
            rows = piece.box[self._rows_dim]
            axes[0] = [Run(rows.start, rows.stop - rows.start, 1, 0, self._row_stride)]
        if self._window:
            number, dim, frames = self._window
            start, stride = piece.box[dim].start, axes[number][0].out_step
            axes[number] = [Run(start + distance, count, 1, at * stride, stride) for distance, count, at in frames]
        for i, number, axis, crop_stride in self._crops:
            crops = [(at, axis.size, nth * crop_stride) for nth, at in enumerate(origins[i]) if at != _UNWANTED]
            axes[number] = wrapped(crops, axis.length, axes[number][0].out_step)
        if len(self._repeats) > 1:
            axes[0] = [run._replace(out=run.out + distance) for distance in self._repeats for run in axes[0]]
        return Transfer(axes, Seats(seats, homes, *self._described))


def _strides(shape: Sequence[int], item_bytes: int) -> list[int]:
    return [math.prod(shape[axis + 1 :]) * item_bytes for axis in range(len(shape))]
