"""Files as one dataset, cut to a selection.

Files may divide the data by rows, by variable and by level, in any mixture:

                     January    February
    t at 500 hPa   | a_01.nc  | a_02.nc  |    two slabs, in one sequence of files
    u at 500 hPa   |          |          |
    t at 850 hPa   | b_winter.nc         |    one slab, in another sequence

`grid.py` joins every axis but the sample axis, and so finds the slabs. `rows.py` lines the sequences up along the
sample axis. `reading.py` then reads some rows of each slab from its sequence.
"""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import ConfigError, DataError, axes, grids, quantities, suggest
from stages.coordinates import meshes, picks
from stages.coordinates.indexes import narrowed
from stages.coordinates.periods import stamp_of
from stages.fetch import reconcile, unwritten
from stages.fetch.declare import Choices, flat
from stages.fetch.file import File
from stages.fetch.grid import Grid, Positions, Slab, join_grids
from stages.fetch.rows import (
    FileSequence,
    JoinedRows,
    Overlap,
    check_complete,
    check_gaps,
    in_order,
    join_rows,
    positions,
)
from stages.sources.reader import Undeclared


@dataclass(frozen=True)
class Joined:
    template: xr.Dataset
    rows: JoinedRows
    slabs: Sequence[Sequence[Slab]]
    """For each sequence, those that are read from its files."""
    places: Mapping[str, Mapping[str, Positions]]
    """By template and axis: for each selected step, the file's own step, or -1."""
    steps: Mapping[str, Positions]
    """The selected steps of each axis that the selection names, other than the sample axis."""
    known: Mapping[str, NDArray[Any]]
    """Variables of one value a row, which the headers hold. Whole numbers may be narrower than in the template."""
    attrs: Mapping[str, Any]
    """Those of the first file, without its history."""
    varying: Collection[str]
    """Those of `attrs` that the files of other samples have otherwise."""
    remarks: Sequence[str]
    """What has been made of the files together, for `inspect`."""


def join(files: Sequence[File], choices: Choices, overlap: Overlap, allow_gaps: bool) -> Joined:
    _check_names(files, choices)
    files = reconcile.with_moving_grids([file for file in files if file.template.data_vars])
    if not files:
        raise ConfigError("`variables` lists none that has an axis", hint="add one", field="variables")
    axis = next((f.header.axis for f in files if f.header.axis in f.template.dims), "")
    keyed = reconcile.with_keys(files, axis)
    remarks = [
        f"a column of {before.name} holds the files' names, and is its key"
        for before, after in zip(files, keyed, strict=True)
        if before is not after
    ]
    files = keyed
    for doubt, name in {doubt: file.name for file in reversed(files) for doubt in file.header.doubts}.items():
        warnings.warn(f"{name}: {doubt}", stacklevel=1)
    if not axis:
        names = {str(dim) for file in files for dim in file.template.dims}
        hint = suggest(str(choices.along), names, "axes") + "; where each file is one sample, add `stack: true`"
        raise ConfigError(f"there is no axis '{choices.along}'", hint=hint, field="along")
    static = [file for file in files if file.header.axis not in file.template.dims]
    if not (filled := [file for file in files if file.header.rows]):
        raise DataError(f"{files[0].name} has no steps along '{axis}'", field="url")
    filled = in_order([file for file in filled if file.template.data_vars], axis)

    reconcile.check_identities([*filled, *static])
    grid = join_grids([*filled, *static], axis)
    grid = replace(grid, template=_with_weights(grid.template, axis, choices))
    if (stamp := stamp_of(grid.template.data_vars.variables.values())) and axes.TIME in grid.template.coords:
        grid.template.variables[axes.TIME].attrs |= stamp

    along = {axis, "split", *(name for file in filled for name in file.header.labels)}
    inner = {name: pick for name, pick in choices.select.items() if name not in along}
    template, steps = picks.cut(grid.template, inner, "select", also=along & {axis})
    groups = _group(grid, steps)
    sequences = [
        FileSequence.of(slabs[0].title, [file for file in filled if file.header.template in owners])
        for owners, slabs in groups.items()
    ]
    if empty := next((sequence for sequence in sequences if not sequence.files), None):
        hint = "add the missing files, or `select` the levels that every variable has"
        raise DataError(f"no file has {empty.variable}, though other variables have that step", hint=hint, field="url")
    rows = join_rows(sequences, axis, overlap, allow_gaps)
    if stamp and axes.TIME in rows.labels:
        rows.labels[axes.TIME].attrs |= stamp
    outer = {name: pick for name, pick in choices.select.items() if name in along}
    rows = _selected(rows, outer, allow_gaps, choices.in_place)

    template, known = _known(template, rows, list(groups.values()))
    slabs = [[slab for slab in own if slab.name not in known] for own in groups.values()]
    places = {key: {d: own[steps[d]] if d in steps else own for d, own in p.items()} for key, p in grid.places.items()}
    used = {id(file): file for sequence in rows.sequences for file in sequence.used_files()}
    reconcile.check_periods(list(used.values()), rows)
    reconcile.check_dated_rows(rows)

    taken = {*map(str, template.variables), *map(str, template.dims), *rows.labels}
    parameters = reconcile.parameters(rows, choices.variables, taken)
    template = template.assign({name: column[:0] for name, column in parameters.items()})
    known |= {name: column.values for name, column in parameters.items()}
    varying, labels = reconcile.varying_attrs(rows)
    labels = {name: label for name, label in labels.items() if name not in {*taken, *parameters}}
    rows = replace(rows, labels=rows.labels | labels)
    remarks += [
        f"each file has '{name}' once, and it becomes a value for each of its rows" for name in [*parameters, *labels]
    ]
    attrs = {k: v for k, v in rows.sequences[0].file_of(0).header.attrs.items() if not reconcile.VOLATILE.search(k)}
    return Joined(template, rows, slabs, places, steps, known, attrs, varying, remarks)


def _selected(rows: JoinedRows, where: Mapping[str, picks.Pick], allow_gaps: bool, in_place: bool) -> JoinedRows:
    """The rows that `select` picks and that have values. Every variable must have them all."""
    chosen = picks.rows(rows.axis, rows.size, rows.labels, where, "select") if where else positions(rows.size)
    if not allow_gaps and not picks.is_list(where.get(rows.axis)):
        check_gaps(rows, range(chosen.min(), chosen.max() + 1))
    chosen = unwritten.with_values(rows, chosen, in_place, allow_gaps)
    if where or len(chosen) < rows.size:
        rows = rows.take(chosen)
    check_complete(rows)
    return rows


def _with_weights(template: xr.Dataset, axis: str, choices: Choices) -> xr.Dataset:
    """With the weights of the grid's points, and without the variables that were read only for those."""
    template = grids.with_geometry(grids.with_measures(template, axis), axis)
    if (name := choices.weights) is not None:
        if name not in template.variables or axis in template[name].dims or template[name].dtype.kind not in "biuf":
            static = [str(n) for n, own in template.variables.items() if own.ndim and axis not in own.dims]
            hint = suggest(name, static, "static variables") + "; one that never changes can be declared `static`"
            raise ConfigError(f"there are no weights '{name}' that hold for all rows", hint=hint, field="weights")
        template = grids.with_own_weights(template, template.variables[name], f"'{name}'")
    wanted = set(map(flat, choices.variables or map(str, template.data_vars)))
    return template.drop_vars([name for name in template.data_vars if name not in wanted])


def _check_names(files: Sequence[File], choices: Choices) -> None:
    offered = {name for file in files for name in file.header.offered}
    elsewhere, form = None, files[0].header.format
    is_in_url = files[0].entry.is_folder and form not in ("icechunk", "kerchunk")
    if groups := files[0].header.groups:
        option = f"`format: {{use: {form or 'netcdf4'}, group: {groups[0]}}}`"
        if is_in_url:
            option = f"a `url` that ends in /{groups[0]}" + ("" if form else ", or with the `group` of its `format`")
        elsewhere = f"it has variables in the groups {', '.join(groups[:5])}; on fetch, choose one with {option}"
    if not offered:
        fields = {"format": {"use": form or "netcdf4", "group": groups[0]}} if groups and not is_in_url else {}
        where = " outside its groups" if groups else ""
        raise Undeclared(
            f"{files[0].name} holds no numeric variable with an axis{where}", hint=elsewhere or "", fields=fields
        )
    templates = {file.header.template: file.template for file in files}.values()
    # These come out though they are no data variables of a file, so listing them is no mistake.
    besides = {name for file in files for name in (*file.header.scalars, *file.header.calendars.keys() - {"time"})}
    besides |= {str(n) for template in templates for n, own in template.coords.variables.items() if meshes.is_part(own)}
    present = offered | {str(name) for template in templates for name in template.variables}
    dims = {str(dim) for template in templates for dim in template.dims}
    dated = any("time" in file.header.calendars for file in files)  # then an axis may have been renamed
    unused = [name for name in choices.attrs if all(name in file.header.unused_attrs for file in files)]
    by_name = choices.dims if isinstance(choices.dims, Mapping) else ()
    for field, names, known in (
        ("variables", choices.variables or (), offered | besides),
        ("kinds", choices.kinds, offered),
        ("static", choices.static, offered),
        ("dims", by_name, present),
        ("units", choices.units, present),
        ("attrs", unused, present),
        ("coords", choices.coords, dims),
    ):
        for name in names:
            if flat(name) not in known and not (field == "coords" and dated):
                noun = "axis" if field == "coords" else "data variable"
                hint = suggest(name, known, "axes" if field == "coords" else "variables")
                hint += f"; {elsewhere}" if elsewhere else ""
                raise ConfigError(f"there is no {noun} '{name}' in {files[0].name}", hint=hint, field=field)


def _group(grid: Grid, steps: Mapping[str, Positions]) -> dict[frozenset[str], list[Slab]]:
    """The slabs that the selection touches, with its numbering, by the templates that have them."""
    groups: dict[frozenset[str], list[Slab]] = {}
    for slab in grid.slabs:
        part = {
            dim: np.flatnonzero(np.isin(steps[dim], own)) if dim in steps else own for dim, own in slab.part.items()
        }
        if all(own.size for own in part.values()):
            groups.setdefault(slab.templates, []).append(Slab(slab.name, part, slab.templates, slab.title))
    return groups


def _check_classes(name: str, classes: Sequence[str], blanks: int) -> None:
    spellings: dict[str, str] = {}
    for text in classes:
        if (other := spellings.setdefault(text.casefold().rstrip("."), text)) != text:
            warnings.warn(f"'{name}' has both '{other}' and '{text}', which are taken for two classes", stacklevel=1)
    if blanks:
        warnings.warn(f"'{name}' is blank in {blanks} rows, which get the class -1", stacklevel=1)


def _known(
    template: xr.Dataset, rows: JoinedRows, slabs: Sequence[Sequence[Slab]]
) -> tuple[xr.Dataset, dict[str, NDArray[Any]]]:
    known = {}
    for sequence, own in zip(rows.sequences, slabs, strict=True):
        for name in [slab.name for slab in own if not slab.part]:
            parts = [file.header.known.get(name) for file in sequence.files]
            if any(part is not None and part.dtype.kind in "UO" for part in parts):
                if (values := sequence.column(parts)) is None:
                    raise DataError(f"'{name}' is text in some files and numbers in others", field="url")
                # From every row, so that a class has one number whichever rows are selected.
                classes = sorted({str(text) for part in parts if part is not None for text in set(part)} - {""})
                numbers = {text: number for number, text in enumerate(["", *classes], start=-1)}
                known[name] = narrowed(np.fromiter(map(numbers.__getitem__, values), np.int32, len(values)))
                _check_classes(name, classes, int((known[name] < 0).sum()))
                template = template.assign({name: template[name].assign_attrs({quantities.CLASSES: classes})})
            elif not sequence.repeats.size and (values := sequence.column(parts)) is not None:
                known[name] = values if template[name].dtype.kind == "i" else values.astype(template[name].dtype)
    return template, known
