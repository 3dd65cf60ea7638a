"""What samples are grouped by: their labels, a table's columns, and the units of the bootstrap."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import ConfigError, Schema, axes, suggest, times
from stages.coordinates.indexes import by_class, part_of
from stages.evaluate.bootstrap import Confidence
from stages.evaluate.ledger import Unit
from stages.trained.stores import FrameReader, Ints

REGION = "region"
_MOST_UNITS = 4096
Grouping = str | tuple[str, ...]


def names_in(by: Iterable[Grouping]) -> list[str]:
    """The labels that some groupings use. Only in a crossed one does `region` stand for the regions."""
    groupings = ([own] if isinstance(own, str) else [name for name in own if name != REGION] for own in by)
    return list(dict.fromkeys(name for names in groupings for name in names))


def check_labels(names: Iterable[str], schema: Schema, field: str, of_rows: bool = False) -> None:
    """Refuse a name that is no label of a row, nor of a step within it. `time.season` is part of a label."""
    labels = {"row" if name == "sample" else name: label for name, label in schema.index.coords.items()}
    if not of_rows:
        labels |= schema.labels_along(schema.window_axis)
    known = [*labels, *_columns(schema)]
    for name in names:
        whole, _, part = name.partition(".")
        is_part = whole in labels and part_of(labels[whole].values[:1], part) is not None
        if name not in known and not is_part:
            parts = ["time.month", "time.season", "time.year"] if axes.TIME in labels else []
            hint = suggest(name, [*known, *parts], "labels")
            raise ConfigError(f"the samples have no label '{name}'", hint=hint, field=field)


def _columns(schema: Schema) -> list[str]:
    return [name for name, own in schema.row_variables.items() if own.ndim == 1]


class Labelling:
    """Finds the labels of a store's samples. So many `rows` are scored, and windows may lie `inside` them."""

    def __init__(
        self, reader: FrameReader, by: Sequence[Grouping], confidence: Confidence | None, rows: int, inside: bool
    ) -> None:
        self._reader, self._schema, self._confidence = reader, reader.stored.schema, confidence
        self._by = [name for name in names_in(by) if name in _columns(self._schema)]
        labels = self._schema.index.coords.get(self._schema.axis)
        self._labels = None if labels is None else labels.values
        is_time = self._labels is not None and times.is_time(self._labels)
        is_time = is_time or (self._schema.time_axis == self._schema.axis and not inside)
        self.in_sequence = is_time and not (confidence and confidence.group)
        self._together = 1 << ((rows - 1) // _MOST_UNITS).bit_length()
        """So many rows are one unit, which bounds the ledger."""

    def columns(self, rows: Ints) -> dict[str, NDArray[Any]]:
        """Those of `by` that are variables, and so are not among the arrays' coordinates."""
        return {name: self._values(name, rows) for name in self._by}

    def units(self, rows: Ints) -> list[Unit] | None:
        """Each row's unit of the bootstrap. It goes by its label, so that two evaluations call it by one name."""
        if self._confidence is None:
            return None
        if self._confidence.group:
            return list(map(str, self._values(self._confidence.group, rows).tolist()))
        if self._labels is None or self._together > 1:
            return list((rows // self._together).tolist())
        labels = self._labels[rows]
        if times.is_time(labels):
            return list(times.to_ticks(labels)[0].tolist())
        return list((labels if labels.dtype.kind in "iuf" else labels.astype(str)).tolist())

    def _values(self, name: str, rows: Ints) -> NDArray[Any]:
        if name in _columns(self._schema):
            return by_class(self._reader.read(name, rows), self._schema.template[name].attrs.get("classes"))
        whole, _, part = name.partition(".")
        coords: dict[str, xr.Variable] = self._schema.index.labels(rows)
        if name in coords or name == "row":
            return coords.get(name, coords.get("sample", xr.Variable("row", rows))).values
        return np.asarray(part_of(coords[whole].values, part, coords[whole].attrs))
