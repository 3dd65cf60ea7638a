"""`fetch`: source files, decoded and joined into one dataset."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
import xarray as xr
from pydantic import Field, PositiveInt

from pipeline import (
    Codec,
    ConfigError,
    Context,
    DataStage,
    Role,
    Schema,
    Storage,
    Surveyor,
    Url,
    View,
    Views,
    axes,
    limits,
    quantities,
    serial,
)
from stages.arguments.variables import check_variables
from stages.coordinates import picks
from stages.coordinates.indexes import PERIOD_LENGTH, SourceIndex
from stages.fetch.declare import Choices
from stages.fetch.file import File
from stages.fetch.formats import reader_of
from stages.fetch.images.layout import lay_out
from stages.fetch.images.patterns import check as check_patterns
from stages.fetch.join import Joined, join
from stages.fetch.reading import Reading
from stages.fetch.reconcile import period_lengths
from stages.fetch.rows import Overlap
from stages.fetch.scan import Scanner
from stages.fetch.survey import Survey
from stages.sources.reader import ImageReader, Reader

Urls = Url | Annotated[tuple[Url, ...], Field(min_length=1)]
_COSTLY_BYTES = 10**9


class Fetch(DataStage):
    """Reads files of any known format into physical values, with NaN where they are missing.

    A folder stands for the files and zarr groups below it, without hidden files, documents, and a `.gz` beside its
    unpacked copy. Grids that differ only in direction or by rounding are joined. A file with one date and no axis for
    it is one row. A number that each file has once, such as a viscosity, is given to each of its rows if it differs
    between files of samples, or if `variables` lists it.

    An axis of dates is named `time`, in any CF calendar. Dates beside the axis, as in WRF and NEMO, become that axis.
    Times that all just miss round ones are rounded. ERA5's `expver` axis is folded, final data first. Radians of
    latitude and longitude become degrees.

    A map projection and a UGRID mesh's connectivity are kept as coordinates. Cells' areas become the coordinate
    `area_weight`, unless cos(latitude) misplaces under 1% of the weight (0.1% on a map). Units are converted by
    UDUNITS, and a difference of temperatures without an offset.

    In names, a slash or a backslash becomes `_`, and a name that no zarr array can have gets `_` in front. In netCDF
    and HDF5, a byte that is not UTF-8 is spelt out, so that different labels stay different.
    """

    url: Annotated[Urls | Annotated[dict[str, Urls], Field(min_length=1)], Role.PICKS_ROWS]
    """A file, a folder, a glob, or a list of those; a path or any fsspec URL. Or those by split: `{train: ...}`."""
    format: Reader | None = None
    """The reader, with its options. By default it is found from each file's content."""
    variables: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """By default, every numeric variable that is neither a coordinate nor a helper such as bounds."""
    select: Annotated[dict[str, picks.Pick], Role.PICKS_ROWS] = Field(default_factory=dict)
    """Steps by axis, as in the `select` stage. The rest is not read."""
    along: str | None = None
    """The sample axis. By default `sample` or `trajectory`, else `time`, else the first axis."""
    roles: Annotated[dict[str, axes.AxisRole], Role.PICKS_ROWS] = Field(default_factory=dict)
    """What axes mean, where their names mislead: `{step: window, band: level, x: periodic, height: spatial}`."""
    dims: tuple[str, ...] | dict[str, tuple[str, ...]] | None = None
    """The names of axes that the files do not name: for all arrays of that rank, or by variable."""
    coords: dict[str, str] = Field(default_factory=dict)
    """The array that labels each axis, or part of it: `{time: "t-coordinate[:-1]"}`."""
    stack: bool = False
    """Whether each file is one sample, named after it."""
    patterns: dict[str, str] = Field(default_factory=dict)
    """For images, how the paths of each variable end: `{image: "{name}_0000", mask: "{name}_seg"}`. Files of one
    `{name}` are one sample, and any other field is a label: `{label}/{name}`. By default a folder is a variable."""
    tile: PositiveInt | dict[str, PositiveInt] | Literal["none"] | None = None
    """Cut images into rows of at most this size, along all axes of space or by axis. By default they are cut
    if one has more than 2^25 cells or 2^26 values."""
    static: Annotated[tuple[str, ...], Role.UNORDERED] = ()
    """Variables that never change, though the files give them a time, such as a land mask."""
    gaps: Annotated[Literal["refuse", "allow"], Role.PICKS_ROWS] = "refuse"
    """Whether steps of time may be missing or uneven."""
    overlap: Annotated[Overlap, Role.PICKS_ROWS] = "refuse"
    """Which file wins where a step is repeated with other values. Equal values are always kept once."""
    fill_value: float | tuple[float, ...] | Literal["none"] | None = None
    """Stored values that mean "missing" though the files do not say so. `none`: a zarr 2 fill of 0 is data."""
    units: dict[str, str] = Field(default_factory=dict)
    """Convert variables to these units, file by file: `{t2m: K}`."""
    attrs: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Attributes to set before decoding, where the files' are wrong: `{time: {calendar: noleap}}`."""
    kinds: Annotated[dict[str, quantities.Kind], Role.PICKS_ROWS] = Field(default_factory=dict)
    """What variables are, where their metadata does not say: `{mask: class, corners: index, wdir: direction}`."""
    weights: str | None = None
    """A static variable that says how much each point counts in scores and losses, in place of its area."""
    float64: Annotated[tuple[str, ...], Role.UNORDERED] = ()
    """Variables that must stay float64 all the way into batches, such as energies."""
    in_place: bool = False
    """Store nothing, and read a chunked store where it lies. Later stages are applied as it is read."""
    immutable: Annotated[bool, Role.OPERATIONAL] = False
    """Promises that the source never changes: it is listed once, and later plans do not touch it."""
    partition_rows: limits.Samples | None = None
    """Rows in a partition, here and downstream. By default as many as make 32 to 64 MB."""
    codec: Codec = "lz4"
    """The compression of this store and those downstream."""

    @classmethod
    def inspect(cls, given: Mapping[str, Any], storage: Storage) -> dict[str, Any]:
        """What a source holds, what looks wrong with it, and fields that read it; for `pipeline inspect`."""
        from stages.fetch.inspection import inspect

        return inspect(cls, given, storage)

    def survey(self, surveyor: Surveyor) -> Survey:
        by_split = self.url if isinstance(self.url, dict) else {"": self.url}
        globs = {split: [own] if isinstance(own, str) else own for split, own in by_split.items()}
        choices = Choices.of(self)
        check_patterns(self.patterns)
        files, reader = Scanner(surveyor, choices, self.format, self.immutable).scan(globs)
        files, canvas = lay_out(files, choices)
        choices = replace(choices, canvas=canvas)
        if canvas and (cut := sorted(self.select.keys() & canvas.shape.keys())):
            hint = f"cut them with `tile`, and select those by `corner_{cut[0]}`"
            raise ConfigError(f"each image has an axis '{cut[0]}' of its own", hint=hint, field=f"select.{cut[0]}")
        if self.in_place:
            self._check_in_place(files, reader)
        joined = join(files, choices, self.overlap, self.gaps == "allow")
        template = self._template(joined, choices, reader)
        index = self._index(joined, template)
        # What is passed on must be in the digest, so a file's history is left out of both.
        template.attrs = dict(joined.attrs)
        layout = serial.digest([template, sorted(joined.steps.items())] if joined.steps else template)
        template.attrs = {key: value for key, value in joined.attrs.items() if key not in joined.varying}
        schema = Schema(index, template).with_roles(self.roles)
        if declared := schema.declared_roles:  # a role that was guessed anyway is in no key
            layout = serial.digest([layout, sorted(declared.items())])
        if not self.in_place:
            _check_row(files, schema)
            _warn_of_long_chunks(files, schema)
        return Survey(files, Reading(joined, choices, reader), schema, layout)

    def _template(self, joined: Joined, choices: Choices, reader: Reader | None) -> xr.Dataset:
        """That of the joined files, with marks on the variables that stay float64 and on those that tasks classify."""
        template = joined.template.copy()
        check_variables(self.float64, template, "float64")
        for name in self.float64:
            template[name] = template[name].astype(np.float64).assign_attrs({axes.FLOAT64: 1})
        if isinstance(reader, ImageReader) and reader.for_masks() is not reader:
            self._check_masks_are_declared(template)
        for name, harm in self._labels:  # only where it changes a result, and so belongs in the key
            if name in template.data_vars and name not in choices.kinds and _would_suffer(template[name], harm):
                template[name] = template[name].assign_attrs({quantities.KIND: "class"})
        return template

    def _index(self, joined: Joined, template: xr.Dataset) -> SourceIndex:
        rows, known = joined.rows, dict(joined.known)
        if (lengths := period_lengths(rows)) is not None:
            known[PERIOD_LENGTH] = lengths
        index = SourceIndex(rows.axis, rows.size, rows.labels, self.partition_rows, self.codec, known, _grid(template))
        texts = {name: template[name].attrs.get(quantities.CLASSES) for name in known if name in template}
        return replace(index, classes={name: classes for name, classes in texts.items() if classes})

    def _check_masks_are_declared(self, template: xr.Dataset) -> None:
        """The files are read before it is known what a task takes for its labels."""
        for name in sorted({name for name, _ in self._labels} - self.kinds.keys()):
            if name in template.data_vars and template[name].ndim > 1:
                message = f"'{name}' is used as a mask, and `format` would convert or interpolate its values"
                raise ConfigError(message, hint=f"add `kinds: {{{name}: class}}`", field="format")

    def _check_in_place(self, files: Sequence[File], reader: Reader | None) -> None:
        if self.cache:
            raise ConfigError("`in_place` stores nothing, but `cache` is true", hint="keep one of them", field="cache")
        for file in files:
            if file.header.rows and not (own := reader_of(file.header.format, reader)).in_place:
                raise ConfigError(
                    f"{file.name} cannot be read in place: {type(own).__name__} files have no index of their chunks "
                    "that the loader could use",
                    hint="leave out `in_place` to copy it; or, for netCDF and HDF5, fetch kerchunk references to it",
                    field="in_place",
                )

    def rows_in_place(self, context: Context) -> int:
        if not self.in_place:
            return 0
        return max(file.header.chunk_rows for file in _survey(context).files if file.header.rows)

    def view(self, name: str, inputs: Views, template: xr.Dataset, context: Context) -> View | None:
        return _survey(context).reading.view(context.storage, name)

    def output_index(self, context: Context) -> SourceIndex:
        index = _survey(context).schema.index
        assert isinstance(index, SourceIndex)
        return index

    def output_template(self, context: Context) -> xr.Dataset:
        return _survey(context).schema.template

    def identify_rows(self, rows: range, context: Context) -> Any:
        survey, parts = _survey(context), []
        for file, places, own in survey.reading.compact_parts(rows):
            if places is None or isinstance(own, range):
                parts.append([file.known_as, file.header.template, own[0], own[-1] + 1, file.versions_of(own)])
                continue
            plain = len(own) == 1 or ((np.diff(own) == 1).all() and (np.diff(places) == 1).all())
            pattern = [] if plain else [serial.digest([places, own])]
            span = int(own.min()), int(own.max()) + 1
            parts.append([file.known_as, file.header.template, *span, file.versions_of(own), *pattern])
        return [survey.layout, parts]

    def source_versions(self, context: Context) -> Mapping[str, str]:
        files = _survey(context).files
        return {f.known_as: serial.digest([f.header.template, f.header.rows, f.versions]) for f in files}

    def compute(self, rows: range, inputs: Mapping[str, xr.Dataset], context: Context) -> xr.Dataset:
        survey = _survey(context)
        values, model = survey.reading.read(context.storage, rows), survey.schema.row_variables
        return survey.schema.assemble(rows, {n: v.astype(model[n].dtype, copy=False) for n, v in values.items()})


def _would_suffer(label: xr.DataArray, harm: str) -> bool:
    is_scaled = label.dtype.kind == "f" or (label.dtype.kind in "iu" and label.ndim > 1)
    return not quantities.is_code(label.attrs) and (harm == "averaged" or (harm == "scaled" and is_scaled))


def _grid(template: xr.Dataset) -> dict[str, Any]:
    numeric = {str(d): template[d] for d in template.dims if d in template.coords and template[d].dtype.kind in "iuf"}
    tests = {"latitude": axes.is_latitude, "longitude": axes.is_longitude}
    return {word: own.values for word, test in tests.items() for dim, own in numeric.items() if test(dim, own.attrs)}


def _check_row(files: Sequence[File], schema: Schema) -> None:
    hint = "`select` less, name another sample axis with `along`, or read it `in_place`"
    limits.check_bytes(schema.row_bytes, f"{files[0].name}: one step of '{schema.axis}'", hint)


def _warn_of_long_chunks(files: Sequence[File], schema: Schema) -> None:
    """Each partition decodes all of every chunk that it touches."""
    file = max(files, key=lambda file: file.header.chunk_rows)
    together, rows = min(file.header.chunk_rows, schema.index.size), schema.partition_rows
    if together >= 4 * rows and schema.index.size * schema.row_bytes >= _COSTLY_BYTES:
        warnings.warn(
            f"the chunks of {file.name} span {together:,} rows and a partition {rows:,}, so each chunk is read "
            f"{together // rows:,} times; `partition_rows: {together}` on fetch avoids that, with partitions of "
            f"{together * schema.row_bytes / 1e9:.1f} GB, of which a worker holds about three",
            stacklevel=1,
        )


def _survey(context: Context) -> Survey:
    survey: Survey = context.survey
    return survey
