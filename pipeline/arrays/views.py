"""Views: arrays that hold no values, and rewrite each transfer for the arrays beneath them."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.arrays.boxes import Box, BoxReader, Errand, Fetched, Ints, OneJob, Provider, Read, whole_box
from pipeline.arrays.transfers import Arithmetic, Transfer, cells, core_casts, in_memory
from pipeline.conventions.packing import Packing
from pipeline.core.tables import Job, Run, Target

_KEPT_READ_BYTES = 1 << 17


class Steps:
    """Which step of an array each step of a view's axis is. It holds them as evenly spaced stretches."""

    def __init__(self, positions: Ints | Sequence[int]) -> None:
        positions = np.asarray(positions, np.int64)
        gaps = np.diff(positions)
        bends = [*(np.flatnonzero(np.diff(gaps)) + 1).tolist(), len(gaps)]
        self._edges = [0]
        self._lines: list[tuple[int, int]] = []
        while (first := self._edges[-1]) < len(positions):
            gap = int(gaps[first]) if first < len(gaps) else 0
            self._lines.append((int(positions[first]), gap or 1))
            self._edges.append((bends[bisect.bisect_right(bends, first)] if gap else first) + 1)

    @property
    def are_in_place(self) -> bool:
        """Whether each step of the view is the same step of the array."""
        return self._lines == [(0, 1)]

    def of(self, run: Run) -> Iterator[Run]:
        """A run of the view, as runs of the array."""
        while run.count:
            number = bisect.bisect_right(self._edges, run.start) - 1
            (position, gap), edge = self._lines[number], self._edges[number]
            part, run = _cut(run, self._edges[number + 1])
            part = Run(position + (part.start - edge) * gap, part.count, part.step * gap, *part[3:])
            if gap < 0:
                last = _after(part, part.count - 1)
                part = Run(last.start, part.count, -part.step, last.out, -part.out_step, last.figure, -part.figure_step)
            yield part


class Rearranged(BoxReader):
    """Some steps of an array, with its axes in any order.

    For each axis of the array, `axes` has the view's axis, and `steps` which steps that shows (None for all).
    Where the view has no such axis, `axes` has None, and `steps` the one step that is shown.
    The view repeats the array along any further axes that it has.
    """

    def __init__(self, array: BoxReader, axes: Sequence[int | None], steps: Sequence[Steps | None] = ()) -> None:
        self._array, self.dtype = array, array.dtype
        self._sources: list[tuple[int | None, Steps | None]] = list(itertools.zip_longest(axes, steps))
        self._used = set(axes) - {None}
        # Each view costs time for each variable of each block, so two in a row become one where they can.
        if isinstance(array, Rearranged) and array._only_drops_and_turns(len(axes)):
            self._array = array._array
            self._sources = [(None, shown) if axis is None else self._sources[axis] for axis, shown in array._sources]
        first = Run(0, 1, 1, 0, 0)
        self._fixed = [[*shown.of(first)] if shown and axis is None else [first] for axis, shown in self._sources]

    def _only_drops_and_turns(self, axis_count: int) -> bool:
        is_whole = all(shown is None for axis, shown in self._sources if axis is not None)
        return is_whole and len(self._used) == axis_count

    def ask(self, transfer: Transfer, errand: Errand) -> None:
        axes: list[Sequence[Run]] = [*self._fixed]
        for own, (axis, steps) in enumerate(self._sources):
            if axis is not None:
                runs = transfer.axes[axis]
                axes[own] = [part for run in runs for part in steps.of(run)] if steps else runs
        if len(transfer.axes) == len(self._used):
            self._array.ask(Transfer(axes, transfer.out, transfer.arithmetic), errand)
            return
        further = [_singly(runs) for axis, runs in enumerate(transfer.axes) if axis not in self._used]
        for places in itertools.product(*further):
            first = axes[0]
            for place in places:
                first = [run._replace(out=run.out + place.out, figure=run.figure + place.figure) for run in first]
            self._array.ask(Transfer([first, *axes[1:]], transfer.out, transfer.arithmetic), errand)


class Joined(BoxReader):
    """Arrays of one type, end to end along an axis."""

    def __init__(self, arrays: Sequence[BoxReader], lengths: Sequence[int], axis: int = 0) -> None:
        self._arrays, self._axis, self.dtype = arrays, axis, arrays[0].dtype
        self._edges = list(itertools.accumulate(lengths, initial=0))

    def ask(self, transfer: Transfer, errand: Errand) -> None:
        by_array: dict[int, list[Run]] = {}
        for run in transfer.axes[self._axis]:
            while run.count:
                number = bisect.bisect_right(self._edges, run.start) - 1
                part, run = _cut(run, self._edges[number + 1])
                by_array.setdefault(number, []).append(part._replace(start=part.start - self._edges[number]))
        for number, runs in by_array.items():
            axes = [*transfer.axes[: self._axis], runs, *transfer.axes[self._axis + 1 :]]
            self._arrays[number].ask(Transfer(axes, transfer.out, transfer.arithmetic), errand)


class Tiled(BoxReader):
    """An array with one axis cut into two: the tile, and the step within a tile of `size` steps."""

    def __init__(self, array: BoxReader, axis: int, size: int) -> None:
        self._array, self._axis, self._size, self.dtype = array, axis, size, array.dtype

    def ask(self, transfer: Transfer, errand: Errand) -> None:
        tiles, steps = transfer.axes[self._axis : self._axis + 2]
        runs = [
            Run(
                tile.start * self._size + start,
                count,
                step,
                tile.out + out,
                out_step,
                tile.figure + figure,
                figure_step,
            )
            for tile in _singly(tiles)
            for start, count, step, out, out_step, figure, figure_step in steps
        ]
        axes = [*transfer.axes[: self._axis], runs, *transfer.axes[self._axis + 2 :]]
        self._array.ask(Transfer(axes, transfer.out, transfer.arithmetic), errand)


class Cut(BoxReader):
    """Boxes of an array, as the rows along a new first axis. Beyond its box a row is NaN.

    `corners` and `lengths` have, for some of the array's axes, where each box starts and how long it is.
    """

    def __init__(self, array: BoxReader, corners: Mapping[int, Ints], lengths: Mapping[int, Ints]) -> None:
        self._array, self._corners, self._lengths, self.dtype = array, corners, lengths, array.dtype

    def ask(self, transfer: Transfer, errand: Errand) -> None:
        for row in _singly(transfer.axes[0]):
            axes = list(transfer.axes[1:])
            axes[0] = [run._replace(out=run.out + row.out, figure=run.figure + row.figure) for run in axes[0]]
            for axis, lengths in self._lengths.items():
                length, corner = int(lengths[row.start]), int(self._corners[axis][row.start])
                parts = [_cut(run, max(length, run.start)) for run in axes[axis]]
                if beyond := [run for _, run in parts if run.count]:
                    padding = Transfer([*axes[:axis], beyond, *axes[axis + 1 :]], transfer.out, transfer.arithmetic)
                    Fetched(self._padding, self.dtype).ask(padding, errand)
                axes[axis] = [run._replace(start=run.start + corner) for run, _ in parts if run.count]
                if not axes[axis]:
                    break
            else:
                self._array.ask(Transfer(axes, transfer.out, transfer.arithmetic), errand)

    def _padding(self, box: Box) -> NDArray[Any]:
        return np.full([part.stop - part.start for part in box], np.nan, self.dtype)


class Mapped(BoxReader):
    """A function of each value by itself. It costs a pass over memory, which `Converted` does not."""

    def __init__(
        self, array: BoxReader, function: Callable[[NDArray[Any]], NDArray[Any]], dtype: np.dtype[Any]
    ) -> None:
        self._array, self._function, self.dtype = array, function, dtype

    def ask(self, transfer: Transfer, errand: Errand) -> None:
        there, memory, onward = transfer.through_memory(self._array.dtype)
        self._array.ask(there, errand)
        errand.afterwards.append(functools.partial(self._finish, memory, onward))

    def _finish(self, values: NDArray[Any], onward: Transfer) -> None:
        onward.fill_from(self._function(values).astype(self.dtype, copy=False), [0] * values.ndim)


class Converted(BoxReader):
    """Arithmetic that the core does as it decodes. Every step is rounded just as it is in a stored copy."""

    def __init__(self, array: BoxReader, arithmetic: Arithmetic, dtype: np.dtype[Any]) -> None:
        self._array, self._arithmetic, self.dtype = array, arithmetic, dtype
        shape = () if arithmetic.figures is None else arithmetic.figures.shape[:-1]
        self._figure_steps = {axis: math.prod(shape[axis + 1 :]) for axis, length in enumerate(shape) if length > 1}
        self._joined: dict[Arithmetic | None, Arithmetic] = {None: arithmetic}

    def ask(self, transfer: Transfer, errand: Errand) -> None:
        own, later = self._arithmetic, transfer.arithmetic
        if not self._is_one_pass(transfer):
            Mapped(self, np.asarray, self.dtype).ask(transfer, errand)
            return
        if later and later not in self._joined:
            self._joined[later] = replace(own, figures=later.figures)
        axes = list(transfer.axes)
        for axis, step in self._figure_steps.items():
            axes[axis] = [Run(*run[:5], run.start * step, run.step * step) for run in axes[axis]]
        self._array.ask(Transfer(axes, transfer.out, self._joined[later]), errand)

    def _is_one_pass(self, transfer: Transfer) -> bool:
        """Whether the core can do this view's arithmetic and the transfer's own together, to the same result."""
        own, later = self._arithmetic, transfer.arithmetic
        if later:
            return own.figures is None and not later.unpacks and self.dtype == own.work == later.work
        return self.dtype == own.work or transfer.out.itemsize <= self.dtype.itemsize


def cast(array: BoxReader, dtype: np.dtype[Any]) -> BoxReader:
    if array.dtype == dtype:
        return array
    if dtype.kind == "f" and dtype.itemsize >= 4 and core_casts(array.dtype, dtype):
        return Converted(array, Arithmetic(np.result_type(array.dtype, dtype)), dtype)
    return Mapped(array, np.asarray, dtype)


def unpacked(array: BoxReader, packing: Packing) -> BoxReader:
    """The physical values of stored numbers."""
    if packing == Packing(array.dtype, fill_is_declared=packing.fill_is_declared):
        return array
    # A float cannot tell a marker of 64 bits from its neighbours.
    too_wide = array.dtype.kind in "iu" and array.dtype.itemsize == 8
    if packing.valid or packing.stored != array.dtype or packing.dtype.itemsize not in (4, 8) or too_wide:
        return Mapped(array, packing.decode, packing.dtype)
    arithmetic = Arithmetic(packing.dtype, tuple(map(float, packing.markers)), packing.scale, packing.offset)
    return Converted(array, arithmetic, packing.dtype)


def standardized(array: BoxReader, centre: NDArray[Any], spread: NDArray[Any], dtype: np.dtype[Any]) -> BoxReader:
    """`(array - centre) / spread`, where those two have the array's number of axes, and broadcast against it."""
    work = np.result_type(array.dtype, dtype)
    centre, spread = np.broadcast_arrays(centre, spread)
    coarse = centre.astype(work)  # the centre is taken off in two parts, so that its rounding is not lost
    figures = np.stack([coarse, (centre - coarse).astype(work), spread.astype(work)], axis=-1)
    return Converted(array, Arithmetic(work, figures=figures), dtype)


class Kept(Provider):
    """A small array, such as labels, whose rows are kept once they are read. That spares a request for each block."""

    def __init__(
        self, array: BoxReader, dtype: np.dtype[Any], shape: tuple[int, ...], rows: range, chunk_rows: int
    ) -> None:
        self._array, self._rows, self.dtype = array, rows, dtype
        self._values = np.empty((len(rows), *shape[1:]), dtype)
        self.source = in_memory(self._values, [rows.start, *[0] * len(shape[1:])])
        self._step = max(_KEPT_READ_BYTES // (self._values[0].nbytes * chunk_rows), 1) * chunk_rows
        self._known: set[int] = set()
        self._locks: dict[int, threading.Lock] = {}

    def reads(self, transfers: Sequence[Transfer]) -> list[Read]:
        needed = {cell for transfer in transfers for cell in cells(transfer.axes[0], self._step)}
        return [_KeptRead(self, needed, tuple(transfer.target(self.dtype) for transfer in transfers))]

    def learn(self, needed: set[int]) -> None:
        for cell in needed - self._known:
            self._learn(cell)

    def _learn(self, cell: int) -> None:
        with self._locks.setdefault(cell, threading.Lock()):
            if cell not in self._known:
                rows = self._rows
                start, stop = max(cell * self._step, rows.start), min((cell + 1) * self._step, rows.stop)
                out = self._values[start - rows.start : stop - rows.start]
                self._array.read_into((slice(start, stop), *whole_box(out.shape[1:])), out)
                self._known.add(cell)


@dataclass(slots=True)
class _KeptRead(OneJob):
    kept: Kept
    cells: set[int]
    targets: tuple[Target, ...]

    def job(self) -> Job:
        self.kept.learn(self.cells)
        return *self.kept.source, self.targets


def _after(run: Run, count: int) -> Run:
    """What is left of a run after some of its steps."""
    start, left, step, out, out_step, figure, figure_step = run
    return Run(
        start + count * step,
        left - count,
        step,
        out + count * out_step,
        out_step,
        figure + count * figure_step,
        figure_step,
    )


def _singly(runs: Sequence[Run]) -> list[Run]:
    """For each step of some runs, a run that starts with it."""
    return [_after(run, i) for run in runs for i in range(run.count)]


def _cut(run: Run, edge: int) -> tuple[Run, Run]:
    """The steps of a run before an edge, and the others."""
    count = min(-((run.start - edge) // run.step), run.count)
    return Run(run.start, count, *run[2:]), _after(run, count)
