"""`fetch`: source files, decoded and joined into one dataset."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from pydantic import Field, PositiveInt

from pipeline import (
    Codec,
    ConfigError,
    Context,
    DataError,
    DataStage,
    Index,
    Role,
    Schema,
    Storage,
    Surveyor,
    Url,
    axes,
    serial,
    suggest,
)
from stages.fetch import formats
from stages.fetch.header import Choices, read_values
from stages.fetch.join import Joined, join
from stages.fetch.scan import File, scan


@dataclass(frozen=True)
class _Survey:
    joined: Joined
    schema: Schema
    template_digest: str

    def overlaps(self, rows: range) -> Iterator[tuple[File, range, int]]:
        """The files that hold some rows: each with its own numbers for them, and their place among `rows`."""
        starts = self.joined.starts
        for i in range(bisect.bisect_right(starts, rows.start) - 1, bisect.bisect_left(starts, rows.stop)):
            first, last = max(rows.start, int(starts[i])), min(rows.stop, int(starts[i + 1]))
            yield self.joined.files[i], range(first - starts[i], last - starts[i]), first - rows.start


class Fetch(DataStage):
    """Reads netCDF or zarr into physical values, with NaN where they are missing."""

    url: Annotated[Url | Annotated[tuple[Url, ...], Field(min_length=1)], Role.PICKS_ROWS]
    """A file, a zarr group, a glob, or a list of those; a path or any fsspec URL."""
    variables: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """By default, every numeric variable that is neither a coordinate nor a helper such as bounds."""
    along: str | None = None
    """The sample axis. By default `sample` or `trajectory`, else `time`, else the first axis."""
    gaps: Annotated[Literal["refuse", "allow"], Role.PICKS_ROWS] = "refuse"
    """Whether steps of time may be missing."""
    fill_value: float | Literal["none"] | None = None
    """A stored value that means "missing" though the files do not say so. `none`: a zarr 2 fill of 0 is data."""
    float64: Annotated[tuple[str, ...], Role.UNORDERED] = ()
    """Variables that must stay float64 all the way into batches, such as energies."""
    immutable: Annotated[bool, Role.OPERATIONAL] = False
    """Promises that the source never changes: it is listed once, and later plans do not touch it."""
    partition_rows: PositiveInt | None = None
    """Rows in a partition, here and downstream. By default as many as make 32 to 64 MB."""
    codec: Codec = "lz4"
    """The compression of this store and those downstream."""

    def survey(self, surveyor: Surveyor) -> _Survey:
        patterns = [self.url] if isinstance(self.url, str) else self.url
        joined = join(scan(patterns, self._choices, surveyor, self.immutable), allow_gaps=self.gaps == "allow")
        template, first = joined.template.copy(), joined.files[0].header
        for name in self.float64:
            if name not in template.data_vars:
                hint = suggest(name, map(str, template.data_vars), "variables")
                raise ConfigError(f"there is no variable '{name}'", hint=hint, field="float64")
            template[name] = template[name].astype(np.float64).assign_attrs({axes.FLOAT64: 1})
        index = Index(first.axis, int(joined.starts[-1]), joined.labels, self.partition_rows, self.codec)
        # The files' own attributes are left out of the digest: they hold each file's history.
        return _Survey(joined, Schema(index, template.assign_attrs(first.attrs)), serial.digest(template))

    def output_index(self, context: Context) -> Index:
        return _found(context).schema.index

    def output_template(self, context: Context) -> xr.Dataset:
        return _found(context).schema.template

    def identify_rows(self, rows: range, context: Context) -> Any:
        found, parts = _found(context), []
        for file, own, _ in found.overlaps(rows):
            versions = [version for start, stop, version in file.versions if start < own.stop and own.start < stop]
            parts.append([file.name, file.header.template, own.start, own.stop, versions])
        return [found.template_digest, parts]

    def source_versions(self, context: Context) -> Mapping[str, str]:
        files = _found(context).joined.files
        return {file.name: serial.digest([file.header.template, file.header.rows, file.versions]) for file in files}

    def compute(self, rows: range, inputs: Mapping[str, xr.Dataset], context: Context) -> xr.Dataset:
        found = _found(context)
        values = {name: np.empty((len(rows), *v.shape[1:]), v.dtype) for name, v in found.schema.row_variables.items()}
        for file, own, place in found.overlaps(rows):
            with formats.naming(file.entry):
                self._read(
                    context.storage,
                    found,
                    file,
                    own,
                    {n: v[place : place + len(own)] for n, v in values.items()},
                )
        return found.schema.assemble(rows, values)

    def _read(self, storage: Storage, found: _Survey, file: File, rows: range, out: Mapping[str, NDArray[Any]]) -> None:
        header, entry = file.header, file.entry
        flips = dict.fromkeys(found.joined.flips[header.template], slice(None, None, -1))
        try:
            with formats.READERS[header.format](storage, entry) as reader:
                for name, target in out.items():
                    info = reader.arrays[name]
                    dims = [header.renames.get(dim, dim) for dim in info.dims]
                    box = tuple(
                        slice(rows.start, rows.stop) if dim == header.axis else part
                        for dim, part in zip(dims, info.whole, strict=True)
                    )
                    variable = xr.Variable(dims, read_values(reader, name, box, self._choices))
                    variable = variable.isel(flips, missing_dims="ignore")
                    target[...] = variable.transpose(*found.schema.row_variables[name].dims).values
        finally:
            # Otherwise the new values would be cached under the old file's fingerprint.
            if not entry.is_folder and storage.stat(entry.url) != entry:
                raise DataError("it has changed since the run was planned", hint="run again once it is complete")

    @property
    def _choices(self) -> Choices:
        return Choices(self.variables, self.along, self.fill_value)


def _found(context: Context) -> _Survey:
    found: _Survey = context.survey
    return found
