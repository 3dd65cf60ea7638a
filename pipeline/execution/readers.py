"""What a worker runs to get a stage's rows: read its store, or compute them from its inputs' readers.

A chain of computed readers is fusion. Readers pickle, and carry no array data but static variables.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline.arrays.schema import PARTITION_BYTES, Index, Rows, Schema, as_ranges
from pipeline.errors import DataError
from pipeline.execution.node import blaming
from pipeline.graph.data import Context, DataStage


class Reader(Protocol):
    @property
    def schema(self) -> Schema: ...

    def read(self, rows: range) -> xr.Dataset:
        """Consecutive rows, in memory that the caller may change."""


def read_rows(reader: Reader, rows: Rows) -> xr.Dataset:
    """Any rows, in the order given. Near ones are read together, at most a partition at a time."""
    schema, parts = reader.schema, as_ranges(rows)
    if len(parts) == 1 and parts[0].step == 1:
        return reader.read(parts[0])
    wanted = np.fromiter((row for part in parts for row in part), np.int64)
    values = {name: np.empty((len(wanted), *v.shape[1:]), v.dtype) for name, v in schema.row_variables.items()}
    groups = wanted // schema.partition_rows
    for group in np.unique(groups):
        places = np.flatnonzero(groups == group)
        first, last = int(wanted[places].min()), int(wanted[places].max())
        data = reader.read(range(first, last + 1))
        for name, out in values.items():
            out[places] = data.variables[name].values[wanted[places] - first]
    return schema.assemble(wanted, values)


@dataclass(frozen=True)
class Computation:
    """A stage with all that it needs to compute any of its rows."""

    name: str
    stage: DataStage
    index: Index
    context: Context
    inputs: Mapping[str, Reader]

    def compute(self, rows: range) -> xr.Dataset:
        with blaming(self.stage, self.name):
            needs = self.stage.rows_needed(rows, self.context)
            inputs = {name: read_rows(self.inputs[name], wanted) for name, wanted in needs.items()}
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
        needs = self.stage.rows_needed(rows, self.context)
        return sum(sum(map(len, as_ranges(needs[name]))) * self.inputs[name].schema.row_bytes for name in needs)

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
        with blaming(self.computation.stage, self.computation.name):
            pieces = self.computation.pieces(rows)
            if len(pieces) == 1:
                return self.schema.assemble(rows, self._values(rows))
            shapes = self.schema.row_variables.items()
            values = {name: np.empty((len(rows), *v.shape[1:]), v.dtype) for name, v in shapes}
            for piece in pieces:
                for name, part in self._values(piece).items():
                    values[name][piece.start - rows.start : piece.stop - rows.start] = part
            return self.schema.assemble(rows, values)

    def _values(self, rows: range) -> dict[str, NDArray[Any]]:
        output = self.computation.compute(rows)

        def mismatch(what: str) -> DataError:
            return DataError(
                f"rows {rows.start}:{rows.stop} {what}",
                hint="the variables, their types and all that is not along the sample axis must not vary with the rows",
            )

        template = self.schema.template
        if odd := (set(output.variables) - set(self.schema.index.coords)) ^ set(template.variables):
            raise mismatch(f"and the stage's schema differ in having {sorted(map(str, odd))}")
        values = {}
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
        return values


def _same_labels(a: xr.Variable, b: xr.Variable) -> bool:
    return a.dims == b.dims and bool(a.to_base_variable().equals(b.to_base_variable()))
