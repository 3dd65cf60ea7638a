"""What one file holds, without its rows' values: its variables, its grid and its rows' labels."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import ArrayInfo, DataError, axes, serial, times
from stages.fetch.decoded import DecodedFile

_MOST_KNOWN = 8
_LARGEST_STATIC = 1 << 29


@dataclass(frozen=True)
class Header:
    format: str
    """The name of the reader that was detected; empty where `format` names it."""
    preferred: str
    """The sample axis that the file would have alone."""
    axis: str
    """The sample axis that it was read for. A file without that axis has no rows, only static variables."""
    rows: int
    template: str
    """The digest of the file's template, which thousands of files may share."""
    labels: Mapping[str, NDArray[Any]]
    """Coordinates along the sample axis; dates as ticks."""
    calendars: Mapping[str, str]
    known: Mapping[str, NDArray[Any]]
    """Variables with one whole number or text a row, which a split may be stratified by."""
    offered: Sequence[str]
    """All its data variables, asked for or not."""
    attrs: Mapping[str, Any]
    doubts: Sequence[str] = ()
    """Warnings about the values of its static variables."""
    chunk_rows: int = 1
    """The rows in a chunk of its largest variable. They can only be decoded together."""
    unused_attrs: Sequence[str] = ()
    """The names in `attrs` on fetch that it has no array for."""


def read_header(decoded: DecodedFile, form: str, along: str | None) -> tuple[Header, xr.Dataset]:
    """A file's header, and its template: the decoded dataset without its rows."""
    names, used = decoded.variables, decoded.dims
    preferred = axes.sample_axis(decoded.info(name).dims for name in names) if used else ""
    if along not in used and axes.TIME in used and along in decoded.contents.arrays:
        along = axes.TIME  # it was given by its name in the file
    axis = along or preferred
    coords = sorted(name for name in decoded.coords if names and set(decoded.info(name).dims) <= set(used))
    variables, labels, calendars, known, lengths = {}, {}, {}, {}, {}
    doubts = list(decoded.contents.doubts)
    for name in [*names, *coords]:
        info, attrs = decoded.info(name), decoded.attrs(name)
        if info.dtype.kind == "S" and (info.dtype.itemsize == 1 or len(info.dims) != 1):
            continue
        if axis in info.dims:
            lengths[name] = info.shape[info.dims.index(axis)]
        if name in coords and (axis not in info.dims or len(info.dims) == 1):
            values, calendar = decoded.read_coordinate(name)
            if calendar:
                attrs = {key: value for key, value in attrs.items() if key not in ("units", "calendar")}
                if name != axis and (values == times.MISSING).any():
                    if info.dims == (name,):
                        raise DataError(f"{np.count_nonzero(values == times.MISSING)} dates of '{name}' are missing")
                    continue
            if axis in info.dims:
                labels[name], values = values, np.empty(0)
                if calendar:
                    calendars[name] = calendar
            elif calendar:
                values = times.from_ticks(values, calendar)
        elif info.dtype.kind == "U":
            if axis not in info.dims:
                continue
            known[name], values = decoded.read_coordinate(name)[0], np.empty(0, np.int64)
        elif axis in info.dims:
            empty = tuple(slice(0, 0) if dim == axis else part for dim, part in zip(info.dims, info.whole, strict=True))
            values = decoded.read(name, empty)
            if info.dims == (axis,) and values.dtype.kind in "biu" and len(known) < _MOST_KNOWN:
                column = decoded.read(name, info.whole, tally := Counter[str]())
                if not +tally:  # else it is read with the rows, which reports it
                    known[name] = column
        elif math.prod(info.shape) * info.dtype.itemsize > _LARGEST_STATIC:
            hint = "name another sample axis with `along`, or fetch it in a stage of its own"
            raise DataError(
                f"'{name}' {info.shape} lacks the sample axis '{axis}', and is too large for that", hint=hint
            )
        else:
            values = decoded.read_whole(name, tally := Counter[str]())
            doubts += [f"{count:,} of {values.size:,} values of '{name}' {what}" for what, count in (+tally).items()]
        variables[name] = xr.Variable(info.dims, values, attrs)
    if len(set(lengths.values())) > 1:
        raise DataError(
            f"its arrays disagree on the length of '{axis}': {', '.join(f'{k} {n}' for k, n in lengths.items())}",
            hint="it may be half written; else list the `variables` to read, or name their axes with `dims`",
        )
    data = {name: variables.pop(name) for name in names if name in variables}
    try:
        template = xr.Dataset(data, variables).transpose(axis, ..., missing_dims="ignore")
    except ValueError as error:  # about axes that contradict each other
        raise DataError(str(error), hint="name each variable's axes with `dims`, or list the `variables`") from error
    attrs = {key: value for key, value in serial.plain_attrs(decoded.contents.attrs).items() if key != "coordinates"}
    header = Header(
        format=form,
        preferred=preferred,
        axis=axis,
        rows=max(lengths.values(), default=0),
        template=serial.digest(template),
        labels=labels,
        calendars=calendars,
        known=known,
        offered=decoded.offered,
        attrs=attrs,
        doubts=doubts,
        chunk_rows=_chunk_rows([decoded.info(name) for name in data], axis),
        unused_attrs=decoded.unused_attrs,
    )
    return header, template


def _chunk_rows(arrays: Sequence[ArrayInfo], axis: str) -> int:
    largest = max((info for info in arrays if axis in info.dims), key=lambda info: math.prod(info.shape), default=None)
    if largest is None or not largest.chunks:
        return 1
    return int(min(largest.chunks[position := largest.dims.index(axis)], largest.shape[position]))
