"""Data that is stored nowhere, as a group of arrays: each stage is applied to the values as they are read.

A stage that only picks, moves or scales values offers a `view`, which the core carries out as it decodes. Any other
stage computes the rows that are asked for.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline.arrays import extents
from pipeline.arrays.boxes import BoxReader, Cost, Errand, Provider, Read, Wait, whole_box
from pipeline.arrays.groups import ArrayGroup
from pipeline.arrays.named import View
from pipeline.arrays.schema import Schema, as_ranges
from pipeline.arrays.transfers import Transfer, covering
from pipeline.cache.store import Store
from pipeline.execution.node import blaming
from pipeline.execution.readers import Computed, RowReader, room_for
from pipeline.storage.access import Storage
from pipeline.storage.mirror import range_reader
from pipeline.units import cores
from pipeline.zarr.chunking import Chunking

_MOST_COMPUTING = 8


@dataclass(frozen=True)
class Unstored:
    """All that it takes to read a stage's data, in any process."""

    title: str
    rows: RowReader
    chunk_rows: int
    """The rows in a chunk of a source in place. Without one this is 0, and the order is that of a stored copy."""

    def __call__(self, storage: Storage) -> ArrayGroup:
        return _Group(self, storage)


class _Group(ArrayGroup):
    ours = True

    def __init__(self, unstored: Unstored, storage: Storage) -> None:
        self._arguments, self.url = (unstored, storage), unstored.title
        schema, views = unstored.rows.schema, _Views(storage)
        self._group = schema.group(lambda name: views.of(unstored.rows, name).reader)
        self.attrs, self.sample_axis = self._group.attrs, schema.axis
        self.arrays = arrays = dict(self._group.arrays)
        known = {schema.axis: unstored.chunk_rows, **extents.source_chunks(schema.index.coords)}
        for name, form in Chunking.of(schema).formats.items():
            chunks = (known.get(dim) or length for dim, length in zip(arrays[name].dims, form.chunk, strict=True))
            arrays[name] = replace(arrays[name], chunks=tuple(chunks))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy opens the sources for itself."""
        return _Group, self._arguments

    def reader(self, name: str) -> BoxReader:
        return self._group.reader(name)


class _Views:
    """The views of one process. Each is made once, so that what several variables want of an array is read once."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._reader = storage, range_reader(storage)
        self._lock = threading.RLock()
        self._views: dict[tuple[int, str], View] = {}
        self._computing: dict[int, _Computing] = {}
        self._rebound: dict[int, RowReader] = {}

    def of(self, rows: RowReader, name: str) -> View:
        with self._lock:
            if (id(rows), name) not in self._views:
                like = rows.schema.row_variables[name]
                view = self._own_view(rows, name) or View(_Output(self._computer(rows), name, like.dtype), like.dims)
                self._views[id(rows), name] = view.transposed(like.dims).astype(like.dtype)
            return self._views[id(rows), name]

    def _own_view(self, rows: RowReader, name: str) -> View | None:
        if isinstance(rows, Store):
            return View(rows.array(name, self._reader), rows.schema.row_variables[name].dims)
        assert isinstance(rows, Computed)
        work = rows.computation
        if "view" not in vars(type(work.stage)):  # a subclass may compute otherwise than the view that it inherits
            return None
        inputs = {field: functools.partial(self.of, source) for field, source in work.inputs.items()}
        with blaming(work.stage, work.name):
            return work.stage.view(name, inputs, rows.schema.template, replace(work.context, storage=self._storage))

    def _computer(self, rows: RowReader) -> _Computing:
        assert isinstance(rows, Computed)
        if id(rows) not in self._computing:
            self._computing[id(rows)] = _Computing(self._with_viewed_inputs(rows))
        return self._computing[id(rows)]

    def _with_viewed_inputs(self, rows: Computed) -> Computed:
        work = rows.computation
        inputs = {field: self._rebind(source) for field, source in work.inputs.items()}
        context = replace(work.context, storage=self._storage)
        return Computed(replace(work, inputs=inputs, context=context), rows.schema)

    def _rebind(self, rows: RowReader) -> RowReader:
        """The same rows, read through views if that computes nothing. Else one pass computes all that they rest on."""
        if id(rows) not in self._rebound:
            viewed = _ViewedRows(rows.schema, {name: self.of(rows, name).reader for name in rows.schema.row_variables})
            computes = any(isinstance(provider, _Computing) for provider in viewed.errand(range(1))[0].transfers)
            if computes and isinstance(rows, Computed):
                self._rebound[id(rows)] = self._with_viewed_inputs(rows)
            else:
                self._rebound[id(rows)] = viewed
        return self._rebound[id(rows)]


@dataclass(frozen=True)
class _ViewedRows:
    schema: Schema
    readers: dict[str, BoxReader]

    def read(self, rows: range) -> xr.Dataset:
        errand, values = self.errand(rows)
        errand.run()
        return self.schema.assemble(rows, values)

    def errand(self, rows: range) -> tuple[Errand, dict[str, NDArray[Any]]]:
        errand, values = Errand(), room_for(self.schema, len(rows))
        for name, out in values.items():
            self.readers[name].ask(Transfer.of((slice(rows.start, rows.stop), *whole_box(out.shape[1:])), out), errand)
        return errand, values


class _Computing(Provider):
    """Computes whole rows of all of a stage's variables, a partition at most at a time."""

    def __init__(self, rows: Computed) -> None:
        self._rows = rows
        self._turns = threading.Semaphore(min(cores() + 1, _MOST_COMPUTING))  # each holds whole rows
        beneath = [provider for part in _leaves(rows, range(1)) for provider in part.transfers]
        self.reply_bytes = max((provider.reply_bytes for provider in beneath), default=0)
        self.is_remote = not beneath or any(provider.is_remote for provider in beneath)
        self.caveat = next((provider.caveat for provider in beneath if provider.caveat), None)

    def reads(self, transfers: Sequence[Transfer]) -> list[Read]:
        return [functools.partial(self._deliver, rows, transfers) for rows in self._ranges(transfers)]

    def cost(self, transfers: Sequence[Transfer]) -> Cost:
        return sum((part.cost() for rows in self._ranges(transfers) for part in _leaves(self._rows, rows)), Cost())

    def _ranges(self, transfers: Sequence[Transfer]) -> list[range]:
        wanted = covering([run for transfer in transfers for run in transfer.axes[0]], 1)
        step = self._rows.schema.partition_rows
        return [range(at, min(at + step, stop)) for start, stop in wanted for at in range(start, stop, step)]

    def _deliver(self, rows: range, transfers: Sequence[Transfer], wait: Wait) -> Sequence[Read]:
        wait()
        with self._turns:
            data = self._rows.read(rows)
            for transfer in transfers:
                values = data.variables[transfer.variable].values
                transfer.fill_from(values, [rows.start, *[0] * (values.ndim - 1)])
        return ()


class _Output(BoxReader):
    """One variable of a stage that computes."""

    def __init__(self, computing: _Computing, name: str, dtype: np.dtype[Any]) -> None:
        self._computing, self._name, self.dtype = computing, name, dtype

    def ask(self, transfer: Transfer, errand: Errand) -> None:
        self._computing.ask(replace(transfer, variable=self._name), errand)


def _leaves(reader: RowReader, rows: range) -> list[Errand]:
    """What computing some rows reads through views."""
    errands, seen, pending = [], set(), [(reader, rows)]
    while pending:
        reader, rows = pending.pop()
        if (id(reader), rows) in seen:
            continue
        seen.add((id(reader), rows))
        if isinstance(reader, Computed):
            for source, wanted in reader.computation.requests(rows):
                parts = as_ranges(wanted)
                pending += [(source, range(min(part[0], part[-1]), max(part[0], part[-1]) + 1)) for part in parts]
        elif isinstance(reader, _ViewedRows):
            errands.append(reader.errand(rows)[0])
    return errands
