"""What a worker runs to get a stage's rows: read its store, or compute them from its inputs' readers.

A chain of computed readers is fusion. Readers pickle, and carry no array data but static variables.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline.arrays import extents
from pipeline.arrays.schema import PARTITION_BYTES, Index, Rows, Schema, as_ranges
from pipeline.errors import DataError
from pipeline.execution.node import blaming
from pipeline.graph.data import Context, DataStage


class RowReader(Protocol):
    @property
    def schema(self) -> Schema: ...

    def read(self, rows: range) -> xr.Dataset:
        """Consecutive rows, in memory that the caller may change."""


class Pass:
    """One read through fused stages. Where they branch and merge again, rows that several need are computed once.

    It first counts all that `requests` will ask for, so that nothing is held for longer than it is needed. A span
    that lies within another, as it does where only one branch has a halo, is cut from that one.
    """

    def __init__(self, requests: Iterable[tuple[RowReader, Rows]]) -> None:
        self._covers: dict[tuple[int, range], range] = {}
        self._wanted: Counter[tuple[int, range]] = Counter()
        self._held: dict[tuple[int, range], xr.Dataset] = {}
        pending = list(requests)
        while pending:
            reader = max((reader for reader, _ in pending), key=_depth)  # all its consumers have asked by now
            spans = [span for other, rows in pending if other is reader for span in _spans(reader.schema, rows)]
            pending = [(other, rows) for other, rows in pending if other is not reader]
            cover = range(0)
            for span in sorted(spans, key=lambda span: (span.start, -span.stop)):
                if span.stop > cover.stop:
                    cover = span
                    pending += reader.requests(span) if isinstance(reader, Computed) else []
                self._covers[id(reader), span] = cover
                self._wanted[id(reader), cover] += 1

    def read(self, reader: RowReader, rows: Rows) -> xr.Dataset:
        """Any rows, in the order given."""
        schema, parts = reader.schema, as_ranges(rows)
        if len(parts) == 1 and parts[0].step == 1:
            return self._read_span(reader, parts[0])
        wanted = np.fromiter(itertools.chain(*parts), np.int64)
        values = room_for(schema, len(wanted))
        for span in _spans(schema, rows):
            places = np.flatnonzero((wanted >= span.start) & (wanted < span.stop))
            data = self._read_span(reader, span)
            for name, out in values.items():
                out[places] = data.variables[name].values[wanted[places] - span.start]
        return schema.assemble(wanted, values)

    def _read_span(self, reader: RowReader, span: range) -> xr.Dataset:
        cover = self._covers.get((id(reader), span), span)
        key = id(reader), cover
        if (data := self._held.pop(key, None)) is None:
            data = reader.within(cover, self) if isinstance(reader, Computed) else reader.read(cover)
        self._wanted[key] -= 1
        if self._wanted[key] > 0:
            self._held[key] = data
        if span != cover:
            data = data.isel({reader.schema.axis: slice(span.start - cover.start, span.stop - cover.start)})
        return data.copy(deep=True) if key in self._held else data


def read_rows(reader: RowReader, rows: Rows) -> xr.Dataset:
    """Any rows, in the order given."""
    return Pass([(reader, rows)]).read(reader, rows)


def _depth(reader: RowReader) -> int:
    return reader.depth if isinstance(reader, Computed) else 0


def _spans(schema: Schema, rows: Rows) -> Sequence[range]:
    """The ranges to read for some rows. Near ones are read together, at most a partition at a time."""
    parts = as_ranges(rows)
    if not parts or (len(parts) == 1 and parts[0].step == 1):
        return parts
    wanted = np.unique(np.fromiter(itertools.chain(*parts), np.int64))
    groups = np.split(wanted, np.flatnonzero(np.diff(wanted // schema.partition_rows)) + 1)
    return [range(int(group[0]), int(group[-1]) + 1) for group in groups]


def room_for(schema: Schema, count: int) -> dict[str, NDArray[Any]]:
    """An array for each variable along the sample axis, to hold this many rows."""
    return {name: np.empty((count, *like.shape[1:]), like.dtype) for name, like in schema.row_variables.items()}


@dataclass(frozen=True)
class Computation:
    """A stage with all that it needs to compute any of its rows."""

    name: str
    stage: DataStage
    index: Index
    context: Context
    inputs: Mapping[str, RowReader]

    def requests(self, rows: range) -> list[tuple[RowReader, Rows]]:
        """What `compute` reads for these rows."""
        with blaming(self.stage, self.name):
            return [(self.inputs[name], wanted) for name, wanted in self.stage.rows_needed(rows, self.context).items()]

    def compute(self, rows: range, this_pass: Pass | None = None) -> xr.Dataset:
        this_pass = this_pass or Pass(self.requests(rows))
        with blaming(self.stage, self.name):
            needs = self.stage.rows_needed(rows, self.context)
            inputs = {name: this_pass.read(self.inputs[name], wanted) for name, wanted in needs.items()}
            output = self.stage.compute(rows, inputs, self.context)
            self._check_rows(rows, output)
            if rows.start == 0:
                self.stage.verify(rows, inputs, output, self.context)
            return output

    def pieces(self, rows: range) -> list[range]:
        """The rows, halved until each piece's input fits in memory: a mean makes tiny rows of huge ones."""
        whole = self._input_bytes(rows)
        if len(rows) < 2 or whole <= 2 * PARTITION_BYTES:
            return [rows]
        halves = rows[: len(rows) // 2], rows[len(rows) // 2 :]
        if min(map(self._input_bytes, halves)) > 0.8 * whole:  # each half would read nearly all of it again
            return [rows]
        return [piece for half in halves for piece in self.pieces(half)]

    def _input_bytes(self, rows: range) -> int:
        return sum(sum(map(len, as_ranges(wanted))) * reader.schema.row_bytes for reader, wanted in self.requests(rows))

    def _check_rows(self, rows: range, output: xr.Dataset) -> None:
        axis = self.index.axis
        found = output.sizes.get(axis, 0) if isinstance(output, xr.Dataset) else None
        if found != len(rows):
            got = f"a {type(output).__name__}" if found is None else f"{found} rows of '{axis}'"
            raise DataError(
                f"compute gave {got} for rows {rows.start}:{rows.stop}", hint="return a Dataset of those rows"
            )
        for name, label in self.index.labels(rows).items():
            if name in output.variables and not _same_labels(output.variables[name], label):
                raise DataError(
                    f"it changed the coordinate '{name}', which keys are built on before any data is read",
                    hint="give the new labels another name, or declare them in DataStage.output_index",
                )


@dataclass(frozen=True)
class Computed:
    """Computes rows and holds them to the schema, so that they equal what a store would give back."""

    computation: Computation
    schema: Schema

    def read(self, rows: range) -> xr.Dataset:
        return read_rows(self, rows)

    @cached_property
    def depth(self) -> int:
        """The most fused stages between a store or a source and its rows, itself included."""
        return 1 + max(map(_depth, self.computation.inputs.values()), default=0)

    def requests(self, rows: range) -> list[tuple[RowReader, Rows]]:
        """What `within` reads for these rows."""
        return [request for piece in self.computation.pieces(rows) for request in self.computation.requests(piece)]

    def within(self, rows: range, this_pass: Pass) -> xr.Dataset:
        with blaming(self.computation.stage, self.computation.name):
            pieces = self.computation.pieces(rows)
            if len(pieces) == 1:
                return self.schema.assemble(rows, self._values(rows, this_pass))
            values = room_for(self.schema, len(rows))
            for piece in pieces:
                for name, part in self._values(piece, this_pass).items():
                    values[name][piece.start - rows.start : piece.stop - rows.start] = part
            return self.schema.assemble(rows, values)

    def _values(self, rows: range, this_pass: Pass) -> dict[str, NDArray[Any]]:
        output = self.computation.compute(rows, this_pass)

        def mismatch(what: str) -> DataError:
            return DataError(
                f"rows {rows.start}:{rows.stop} {what}",
                hint="the variables, their types and all that is not along the sample axis must not vary with the rows",
            )

        template = self.schema.template
        if odd := (set(output.variables) - set(self.schema.index.coords)) ^ set(template.variables):
            raise mismatch(f"and the stage's schema differ in having {sorted(map(str, odd))}")
        values = {}
        lengths = {dim: own[rows.start : rows.stop] for dim, own in self.schema.extents.items()}
        for name, expected in template.variables.items():
            found = output.variables[name]
            if set(found.dims) != set(expected.dims):
                raise mismatch(f"give '{name}' the axes {found.dims}, not {expected.dims}")
            found = found.transpose(*expected.dims)
            if self.schema.axis not in expected.dims:
                if not found.equals(expected):
                    raise mismatch(f"give the static '{name}' other values than the first rows do")
            elif found.shape[1:] != expected.shape[1:] or found.dtype != expected.dtype:
                raise mismatch(
                    f"give '{name}' rows of {found.dtype} {found.shape[1:]}, not {expected.dtype} {expected.shape[1:]}"
                )
            else:
                values[str(name)] = np.require(found.values, requirements=["C", "W"])
                extents.blank(values[str(name)], expected.dims, lengths)  # a stage such as `fill` writes there too
        return values


def _same_labels(a: xr.Variable, b: xr.Variable) -> bool:
    return a.dims == b.dims and bool(a.to_base_variable().equals(b.to_base_variable()))
