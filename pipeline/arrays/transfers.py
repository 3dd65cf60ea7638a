"""A transfer: which values of an array are wanted, where in memory they go, and what happens to them on the way."""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline import core
from pipeline.core import tables
from pipeline.core.tables import Layout, Run, Seats, Target
from pipeline.errors import DataError

_CODES = {dtype: code for code, dtype in enumerate(tables.TYPES)} | {np.dtype(bool): tables.TYPES.index(np.dtype("u1"))}
_pack_run = struct.Struct(f"{len(Run._fields)}q").pack
_FEW_FIGURES = 1024
_F4, _F8 = np.dtype("f4"), np.dtype("f8")


@dataclass(frozen=True, eq=False)
class Arithmetic:
    """What the core can compute while it copies. `Target` has the order of the steps."""

    work: np.dtype[Any]
    markers: tuple[float, ...] = ()
    scale: float = 1.0
    offset: float = 0.0
    figures: NDArray[Any] | None = None

    @property
    def unpacks(self) -> bool:
        return bool(self.markers) or (self.scale, self.offset) != (1, 0)

    @functools.cached_property
    def arguments(self) -> tuple[Any, ...]:
        """The last fields of a `Target`."""
        figures: Any = b"" if self.figures is None else self.figures.reshape(-1)
        if len(figures) <= _FEW_FIGURES:  # the core gets at bytes far sooner than at an array
            figures = bytes(figures)
        return self.scale, self.offset, np.array(self.markers, np.float64).tobytes(), figures


@dataclass(slots=True)
class Transfer:
    """Every combination of the steps of its runs. A view of an array rewrites it for the array beneath."""

    axes: Sequence[Sequence[Run]]
    out: NDArray[Any] | Seats
    arithmetic: Arithmetic | None = None
    variable: str = ""
    """Which is meant, where one provider serves several."""

    @classmethod
    def of(cls, box: Sequence[slice], out: NDArray[Any]) -> Transfer:
        """Of a box, into an array of its shape."""
        pairs = zip(box, out.strides, strict=True)
        return cls([[Run(part.start, part.stop - part.start, 1, 0, stride)] for part, stride in pairs], out)

    def target(self, stored: np.dtype[Any]) -> Target:
        """For values that are decoded to this type."""
        runs, out = tables.table(map(len, self.axes)), self.out.dtype
        for along in self.axes:
            runs += b"".join(itertools.starmap(_pack_run, along))
        if self.arithmetic:
            work = self.arithmetic.work
            return Target(runs, self.out, _CODES[stored], _CODES[work], _CODES[out], *self.arithmetic.arguments)
        if stored == out:
            return Target(runs, self.out, tables.BYTES, tables.BYTES, tables.BYTES)
        work = _F4 if out.kind != "i" and out != _F8 and np.can_cast(stored, _F4) else _F8
        return Target(runs, self.out, _CODES[stored], _CODES[work], _CODES[out])

    def fill_from(self, values: NDArray[Any], corner: Sequence[int]) -> None:
        """Carry out as much of it as lies in a box of the array, which is in memory."""
        usable = self.arithmetic or core_casts(values.dtype.newbyteorder("="), self.out.dtype)
        values = np.ascontiguousarray(values, values.dtype.newbyteorder("=") if usable else self.out.dtype)
        try:
            problem = core.engine().decode((*in_memory(values, corner), (self.target(values.dtype),)))
        except OverflowError as error:
            raise too_large(f"an array whose largest magnitude is {np.nanmax(np.abs(values)):g}") from error
        assert problem is None, problem

    def through_memory(self, dtype: np.dtype[Any]) -> tuple[Transfer, NDArray[Any], Transfer]:
        """As one that packs the wanted values side by side in new memory, that memory, and one from there on."""
        memory = np.empty([sum(run.count for run in runs) for runs in self.axes], dtype)
        there: list[list[Run]] = []
        onward: list[list[Run]] = []
        for runs, stride in zip(self.axes, memory.strides, strict=True):
            placed = list(zip(itertools.accumulate((run.count for run in runs), initial=0), runs, strict=False))
            there.append([Run(run.start, run.count, run.step, at * stride, stride) for at, run in placed])
            onward.append([run._replace(start=at, step=1) for at, run in placed])
        return Transfer(there, memory), memory, Transfer(onward, self.out, self.arithmetic)


def in_memory(values: NDArray[Any], corner: Sequence[int]) -> tuple[Any, int, Any, Layout]:
    """All of a job but its targets, for a box of an array that lies in memory in C's order."""
    axes = tables.table(itertools.chain(*zip(values.shape, itertools.repeat(1), corner, strict=False)))
    spans = tables.table([0, values.nbytes, 0, tables.RAW, 0, values.nbytes])
    return values.reshape(-1).view(np.uint8), 0, spans, Layout(axes, 0, bytes(values.itemsize))


def too_large(place: str) -> DataError:
    return DataError(f"{place}: a value is too large for float16", hint="normalize the data, or use bfloat16")


def core_casts(stored: np.dtype[Any], out: np.dtype[Any]) -> bool:
    """Whether the core can deliver values of one type as another."""
    if stored == out:
        return stored.kind in "biufcV" and stored.itemsize <= 16
    if stored not in _CODES or out not in _CODES or stored.kind == "V":
        return False
    return (
        out.kind == "f"
        or out == tables.BFLOAT16
        or (out.kind == "i" and stored.itemsize < out.itemsize >= 4 and stored.kind != "f")
    )


def covering(runs: Sequence[Run], cell: int) -> list[tuple[int, int]]:
    """Ascending ranges that hold the steps, if an axis is cut into cells. They skip the cells that hold none."""
    ranges = []
    for start, count, step, *_ in runs:
        stop = start + (count - 1) * step + 1
        ranges += [(start, stop)] if step <= cell else [(at, at + 1) for at in range(start, stop, step)]
    ranges.sort()
    joined = ranges[:1]
    for start, stop in ranges[1:]:
        if start // cell <= (joined[-1][1] - 1) // cell + 1:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        else:
            joined.append((start, stop))
    return joined


def cells(runs: Sequence[Run], cell: int) -> Sequence[int]:
    """The numbers of the cells that hold the steps."""
    if len(runs) == 1 and runs[0].step == 1:
        return range(runs[0].start // cell, (runs[0].start + runs[0].count - 1) // cell + 1)
    return [number for start, stop in covering(runs, cell) for number in range(start // cell, -(-stop // cell))]
