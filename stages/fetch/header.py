"""What one file holds, without its rows' values: its variables, its grid and its rows' labels."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import ArrayInfo, DataError, Entry, axes, grids, packing, serial, times
from stages.coordinates.indexes import narrowed
from stages.fetch import meaning
from stages.fetch.dates import Periods
from stages.fetch.declare import flat
from stages.fetch.decoded import DecodedFile
from stages.fetch.labels import numbers_steps
from stages.sources.reader import SAMPLE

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
    """Variables with one whole number or text a row, which a split may be stratified by. They are held compactly."""
    offered: Sequence[str]
    """All its data variables, asked for or not."""
    attrs: Mapping[str, Any]
    doubts: Sequence[str] = ()
    """Warnings about the values of its static variables."""
    chunk_rows: int = 1
    """The rows in a chunk of its largest variable. They can only be decoded together."""
    unused_attrs: Sequence[str] = ()
    """The names in `attrs` on fetch that it has no array for."""
    remarks: Sequence[str] = ()
    """What has been made of it, for `inspect`."""
    corrections: Sequence[str] = ()
    """Likewise, but these are in the digest of its template."""
    groups: Sequence[str] = ()
    """Groups in it that were not read."""
    periods: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """The shortest and the longest period that a step of each variable covers, in seconds."""
    lengths: NDArray[np.float64] | None = None
    """The seconds that each row covers, by the bounds of time."""
    fixed: Sequence[str] = ()
    """Coordinates that it repeats in every row, and that its template holds once."""
    scalars: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """Numbers that it has once, such as a viscosity, each with its attributes."""
    keys: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """The columns of a table that may hold the names of other files."""
    needs_key: Sequence[str] = ()
    """The message and the hint of the error that the table is, unless one of them does."""
    identities: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each axis without labels whose steps an array numbers, as `station_id` does: its name and its digest."""
    sources: Mapping[str, str] = field(default_factory=dict)
    """The versions of the files that it points at, by their paths from its folder."""
    missing_rows: Sequence[int] = ()
    """Those that it says have no values."""
    placement: str = ""
    """That of an image, as text."""
    image_chunks: Mapping[str, int] = field(default_factory=dict)
    """The shape of that image's chunks, if it has any."""
    colours: str = ""
    """Whether a picture is `grey` or has a `palette`, if it could be read as RGB."""


def read_header(decoded: DecodedFile, form: str, along: str | None) -> tuple[Header, xr.Dataset]:
    """A file's header, and its template: the decoded dataset without its rows."""
    names, used = decoded.variables, decoded.dims
    preferred = axes.sample_axis(decoded.info(name).dims for name in names) if used else ""
    in_file = {name for key, info in decoded.contents.arrays.items() for name in (key, *info.dims)} - {SAMPLE}
    if along not in used and axes.TIME in used and along in in_file:
        along = axes.TIME  # it was given by its name in the file
    axis = along or preferred
    found = _Arrays(decoded, axis)
    rows = found.count_rows()
    template = meaning.with_kinds(found.template(), decoded, decoded.choices.kinds)
    template = meaning.with_mesh(template, decoded, axis)
    template = meaning.with_mapping(template, decoded)
    template = meaning.with_areas(template, decoded, axis)
    spans = {name: list(span) for name, span in decoded.contents.periods.items() if name in template.data_vars}
    doubts = [*decoded.contents.doubts, *found.doubts]
    if periods := found.periods:
        for name in meaning.covering(template):
            spans[name] = [periods.seconds.min(), periods.seconds.max()]
            if periods.stamped_at_end:
                template.variables[name].attrs[times.STAMP] = "end"
        if periods.stray:
            doubts.append(f"{periods.stray} times lie outside their own bounds; steps are placed by their times")
    data = [decoded.info(name) for name in names if name in found.variables]
    corrections = meaning.corrections(template, decoded)
    origins = [decoded.origin(str(name)) for name in template.variables if name in decoded.names]
    sources = decoded.contents.sources(origins) if decoded.contents.sources else {}
    attrs = {key: value for key, value in serial.plain_attrs(decoded.contents.attrs).items() if key != "coordinates"}
    header = Header(
        format=form,
        preferred=preferred,
        axis=axis,
        rows=rows,
        template=template_digest(template, corrections),
        labels=found.labels,
        calendars=found.calendars,
        known=found.known,
        offered=decoded.offered,
        attrs=attrs,
        doubts=list(dict.fromkeys(doubts)),
        chunk_rows=_chunk_rows(data, axis),
        unused_attrs=decoded.unused_attrs,
        missing_rows=list(decoded.contents.missing_rows),
        remarks=decoded.remarks + [f"'{name}' is the same at every time, and is kept once" for name in found.fixed],
        corrections=corrections,
        groups=() if names and len(names) >= len(decoded.choices.variables or ()) else decoded.contents.groups(),
        periods=spans,
        lengths=periods.seconds if periods and axis == axes.TIME else None,
        fixed=found.fixed,
        scalars=_scalars(decoded, template, axis),
        keys=_keys(decoded),
        needs_key=[refusal.message, str(refusal.hint)] if (refusal := decoded.contents.needs_key) else (),
        identities=_identities(decoded, template, axis),
        sources={path: version_of(entry) for path, entry in sources.items()},
        placement=decoded.contents.placement.text if decoded.contents.placement else "",
        image_chunks=_image_chunks(data) if decoded.contents.placement else {},
        colours=decoded.contents.colours,
    )
    return header, template


class _Arrays:
    """A file's variables and coordinates, each as its template holds it, and what its header keeps of their values."""

    def __init__(self, decoded: DecodedFile, axis: str) -> None:
        self._decoded, self._axis = decoded, axis
        self._lengths: dict[str, int] = {}
        self.variables: dict[str, xr.Variable] = {}
        self.labels: dict[str, NDArray[Any]] = {}
        self.calendars: dict[str, str] = {}
        self.known: dict[str, NDArray[Any]] = {}
        self.fixed: list[str] = []
        self.doubts: list[str] = []
        self.periods: Periods | None = None
        used = set(decoded.dims)
        coords = sorted(name for name in decoded.coords if decoded.variables and set(decoded.info(name).dims) <= used)
        for name in [*decoded.variables, *coords]:
            if (variable := self._read(name, name in coords)) is not None:
                self.variables[name] = variable

    def count_rows(self) -> int:
        if len(set(self._lengths.values())) > 1:
            lengths = ", ".join(f"{name} {length}" for name, length in self._lengths.items())
            raise DataError(
                f"its arrays disagree on the length of '{self._axis}': {lengths}",
                hint="it may be half written; else list the `variables` to read, or name their axes with `dims`",
            )
        return max(self._lengths.values(), default=0)

    def template(self) -> xr.Dataset:
        coords = dict(self.variables)
        data = {name: coords.pop(name) for name in self._decoded.variables if name in coords}
        try:
            return xr.Dataset(data, coords).transpose(self._axis, ..., missing_dims="ignore")
        except ValueError as error:  # about axes that contradict each other
            hint = "name each variable's axes with `dims`, or list the `variables`"
            raise DataError(str(error), hint=hint) from error

    def _read(self, name: str, is_coordinate: bool) -> xr.Variable | None:
        """None for an array that is left out."""
        decoded, axis = self._decoded, self._axis
        info, attrs = decoded.info(name), decoded.attrs(name)
        if info.dtype.kind == "S" and (info.dtype.itemsize == 1 or len(info.dims) != 1):
            return None
        if is_coordinate and (grid := meaning.fixed_grid(decoded, name, axis)) is not None:
            self.fixed.append(name)
            return grid
        has_rows = axis in info.dims
        if has_rows:
            self._lengths[name] = info.shape[info.dims.index(axis)]
        if is_coordinate and (not has_rows or len(info.dims) == 1):
            return self._coordinate(name, info.dims, attrs)
        if info.dtype.kind == "U":
            if not has_rows:
                return None
            self.known[name] = decoded.read_coordinate(name)[0]
            return xr.Variable(info.dims, np.empty(0, np.int64), attrs)
        return xr.Variable(info.dims, self._no_rows(name, info) if has_rows else self._static(name, info), attrs)

    def _coordinate(self, name: str, dims: tuple[str, ...], attrs: dict[str, Any]) -> xr.Variable | None:
        values, calendar = self._decoded.read_coordinate(name)
        if calendar:
            attrs = {key: value for key, value in attrs.items() if key not in ("units", "calendar")}
            if name == axes.TIME and values.ndim == 1:
                self.periods = meaning.periods_of(self._decoded, values)
            if name != self._axis and (missing := np.count_nonzero(values == times.MISSING)):
                if dims == (name,):
                    raise DataError(f"{missing} dates of '{name}' are missing")
                if self._decoded.contents.keys is not None:
                    self.doubts.append(f"the dates in '{name}' are left out, as some are blank")
                return None
        if self._axis not in dims:
            return xr.Variable(dims, times.from_ticks(values, calendar) if calendar else values, attrs)
        self.labels[name] = values
        if calendar:
            self.calendars[name] = calendar
        return xr.Variable(dims, np.empty(0), attrs)

    def _no_rows(self, name: str, info: ArrayInfo) -> NDArray[Any]:
        """An empty array of a variable's type and shape. One of a whole number a row is also read, into `known`."""
        box = tuple(slice(0, 0 if dim == self._axis else n) for dim, n in zip(info.dims, info.shape, strict=True))
        values = self._decoded.read(name, box)
        if len(info.dims) == 1 and values.dtype.kind in "biu" and len(self.known) < _MOST_KNOWN:
            tally: Counter[str] = Counter()
            column = self._decoded.read(name, info.whole, tally)
            if not +tally:  # else it is read with the rows, which reports it
                self.known[name] = narrowed(column)
        return values

    def _static(self, name: str, info: ArrayInfo) -> NDArray[Any]:
        if math.prod(info.shape) * info.dtype.itemsize > _LARGEST_STATIC:
            raise DataError(
                f"'{name}' {info.shape} lacks the sample axis '{self._axis}', and is too large for that",
                hint="name another sample axis with `along`, or fetch it in a stage of its own",
            )
        tally: Counter[str] = Counter()
        values = self._decoded.read_whole(name, tally)
        self.doubts += [f"{count:,} of {values.size:,} values of '{name}' {what}" for what, count in (+tally).items()]
        return values


def template_digest(template: xr.Dataset, corrections: Sequence[str]) -> str:
    return serial.digest([template, *corrections] if corrections else template)


def version_of(entry: Entry) -> str:
    return f"{entry.size} {entry.version}"


def _scalars(decoded: DecodedFile, template: xr.Dataset, axis: str) -> dict[str, list[Any]]:
    """Files that follow each other in time have counters and versions of this shape, which count only if asked for."""
    wanted, found = set(map(flat, decoded.choices.variables or ())), {}
    for origin, info in decoded.contents.arrays.items():
        name = flat(origin)
        if math.prod(info.shape) != 1 or info.dtype.kind not in "biuf" or any(info.dims) or name in template.variables:
            continue
        is_helper = grids.is_mapping(info.attrs) or "cf_role" in info.attrs or times.is_cf_time(info.attrs)
        if name and not is_helper and (name in wanted if wanted else axis != axes.TIME):
            stored = np.array(decoded.contents.read(origin, info.whole))
            value = packing.Packing.of(info.dtype, info.attrs).decode(stored)
            attrs = {key: own for key, own in serial.plain_attrs(info.attrs).items() if key not in packing.ATTRIBUTES}
            found[name] = [value.item(), attrs]
    return found


def _keys(decoded: DecodedFile) -> dict[str, NDArray[Any]]:
    if not decoded.choices.stack and decoded.contents.needs_key:
        raise decoded.contents.needs_key
    columns = (decoded.contents.keys or {}) if decoded.choices.stack else {}
    return {
        flat(name): np.datetime_as_string(cells, "auto") if cells.dtype.kind == "M" else cells
        for name, cells in columns.items()
    }


def _identities(decoded: DecodedFile, template: xr.Dataset, axis: str) -> dict[str, list[str]]:
    unlabelled = set(template.dims) - set(template.coords) - {axis}
    found = {}
    for name in decoded.names:
        info = decoded.info(name)
        if len(info.dims) == 1 and info.dims[0] in unlabelled and numbers_steps(name, info):
            found[info.dims[0]] = [name, serial.digest(decoded.read_coordinate(name)[0].astype(np.float64))]
    return found


def _image_chunks(arrays: Sequence[ArrayInfo]) -> dict[str, int]:
    return next((dict(zip(info.dims, info.chunks, strict=True)) for info in arrays if info.chunks), {})


def _chunk_rows(arrays: Sequence[ArrayInfo], axis: str) -> int:
    largest = max((info for info in arrays if axis in info.dims), key=lambda info: math.prod(info.shape), default=None)
    if largest is None or not largest.chunks:
        return 1
    position = largest.dims.index(axis)
    return int(min(largest.chunks[position], largest.shape[position]))
