"""Joining files across every axis but the sample axis. Whatever they disagree on is an error, never a guess."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import DataError, axes, grids, quantities, same_unit, times
from stages.coordinates import meshes
from stages.coordinates.matching import close, finest_step, order_like
from stages.fetch.file import File
from stages.sources.reader import Undeclared

Positions = NDArray[np.int64]
_MEMBER_AXES = ("number", "member", "realization", "ensemble")
_ONE_GRID = "files must share one grid; fetch the others in a stage of their own, then `regrid` and `merge` or `concat`"


@dataclass(frozen=True)
class Slab:
    """A variable, or those of its levels that the same files hold."""

    name: str
    part: Mapping[str, Positions]
    """Its steps on the axes that files are stacked along."""
    templates: frozenset[str]
    """The digests of the templates that have it."""
    title: str
    """For messages."""


@dataclass(frozen=True)
class Grid:
    template: xr.Dataset
    places: Mapping[str, Mapping[str, Positions]]
    """By template and axis: for each step of the joined axis, the file's own step, or -1."""
    slabs: Sequence[Slab]


def disagree(first: File, other: File, what: str, found: Sequence[Any], hint: str) -> DataError:
    return DataError(f"{what} is {found[0]} in {first.name}, but {found[1]} in {other.name}", hint=hint, field="url")


def join_grids(files: Sequence[File], axis: str) -> Grid:
    """`files` are in the order of their rows; the first sets the direction of each axis."""
    examples: dict[str, File] = {}
    for file in files:
        examples.setdefault(file.header.template, file)
    templates = _stack_scalars({key: f.template.drop_vars(list(f.header.labels)) for key, f in examples.items()}, axis)
    _check_mappings(examples)
    places: dict[str, dict[str, Positions]] = {key: {} for key in templates}
    variables: dict[str, xr.Variable] = {}
    sizes, stacked = {axis: 0}, {}
    for dim in dict.fromkeys(str(dim) for template in templates.values() for dim in template.dims if dim != axis):
        holders = {key: template for key, template in templates.items() if dim in template.dims}
        label, own = _join_axis(dim, holders, examples)
        sizes[dim] = len(next(iter(own.values())))
        if label is not None:
            variables[dim] = label
        for key, positions in own.items():
            places[key][dim] = positions
        if any((positions < 0).any() for positions in own.values()):
            kinds = np.unique(np.stack([p >= 0 for p in own.values()]), axis=1, return_inverse=True)[1].ravel()
            stacked[dim] = [np.flatnonzero(kinds == kind) for kind in dict.fromkeys(kinds.tolist())]
    data = list(dict.fromkeys(str(name) for template in templates.values() for name in template.data_vars))
    slabs = []
    for name in dict.fromkeys([*data, *(str(name) for template in templates.values() for name in template.coords)]):
        found = {key: template.variables[name] for key, template in templates.items() if name in template.variables}
        first = next(iter(found.values()))
        if name in variables:
            continue
        if name not in data:
            if not first.dims:
                if _holds_for_all(list(found.values()), len(templates)):
                    variables[name] = first
                continue
            if axis in first.dims and len(found) < len(templates):
                continue
            if name.startswith(grids.AREA) or name.endswith((grids.BELOW, grids.ABOVE)):
                found = {next(iter(found)): first}  # the files' coordinates agree, however each tells its areas
        _check_alike(name, found, examples, name in data)
        dtype = np.result_type(*(variable.dtype for variable in found.values()))
        values = np.empty([sizes[str(dim)] for dim in first.dims], dtype)
        if axis in first.dims:
            cut = [str(dim) for dim in first.dims if dim in stacked]
            for cell in itertools.product(*(stacked[dim] for dim in cut)):
                part = dict(zip(cut, cell, strict=True))
                owners = [key for key in found if all(places[key][dim][steps[0]] >= 0 for dim, steps in part.items())]
                title = "".join([f"'{name}'", *(f" at {d} {variables[d].values[s[0]]}" for d, s in part.items())])
                slabs.append(Slab(name, part, frozenset(owners), title))
        elif not _fill_static(name, values, found, places, examples, name in data):
            continue
        stamps = {times.STAMP: "end"} if any(times.STAMP in variable.attrs for variable in found.values()) else {}
        variables[name] = xr.Variable(first.dims, values, first.attrs | stamps)
    return Grid(xr.Dataset({name: variables.pop(name) for name in data}, variables), places, slabs)


def _holds_for_all(scalars: Sequence[xr.Variable], count: int) -> bool:
    """Whether a scalar coordinate is kept: it describes a map or a mesh, or all `count` templates agree on it."""
    first = scalars[0]
    if grids.is_mapping(first.attrs) or meshes.is_part(first):
        return True
    return len(scalars) == count and all(close(first.values, other.values) for other in scalars)


def _check_mappings(files: Mapping[str, File]) -> None:
    mapped = [file for file in files.values() if grids.mappings(file.template)]
    for file in mapped[1:]:
        if difference := grids.mapping_difference(mapped[0].template, file.template):
            hint = "their x and y are different places; reproject them to one, or fetch each in a stage of its own"
            raise disagree(mapped[0], file, "the grid mapping", difference, hint)


def _can_stack(name: str, attrs: Mapping[Any, Any]) -> bool:
    return axes.is_level(name, attrs) or name in (*_MEMBER_AXES, "step", axes.TIME)


def _stack_scalars(templates: dict[str, xr.Dataset], axis: str) -> dict[str, xr.Dataset]:
    """Where files of one level or member each give it as a single number, make it an axis."""
    seen: dict[tuple[str, str], set[float]] = {}
    for template in templates.values():
        for name, coord in template.coords.items():
            if not coord.dims and coord.dtype.kind in "iuf" and _can_stack(str(name), coord.attrs) and name != "step":
                for variable in [key for key, array in template.data_vars.items() if axis in array.dims]:
                    seen.setdefault((str(name), str(variable)), set()).add(float(np.float32(coord)))
    varying = [pair for pair, values in seen.items() if len(values) > 1]
    for key, template in templates.items():
        for name in dict.fromkeys(name for name, _ in varying if name in template.coords and not template[name].dims):
            grown = {
                variable: template.variables[variable].set_dims([axis, name, *template[variable].dims[1:]])
                for own, variable in varying
                if own == name and variable in template
            }
            label = {name: template.variables[name].set_dims([name])} if grown else {}
            templates[key] = template = template.drop_vars([name, *grown]).assign(grown).assign_coords(label)
    return templates


def _join_axis(
    dim: str, templates: Mapping[str, xr.Dataset], files: Mapping[str, File]
) -> tuple[xr.Variable | None, dict[str, Positions]]:
    labels = {key: template.variables[dim] for key, template in templates.items() if dim in template.variables}
    lead = next(iter(labels or templates))
    ours, size = labels.get(lead), templates[lead].sizes[dim]
    _check_alike(dim, labels, files, units_matter=ours is not None and axes.is_level(dim, ours.attrs))
    places = {}
    for key, template in templates.items():
        if ours is not None and key in labels:
            order = order_like(ours.values, labels[key].values)
        else:
            order = np.arange(size) if template.sizes[dim] == size else None
        if order is not None:
            places[key] = order
        elif ours is not None and len(labels) == len(templates) and _can_stack(dim, ours.attrs):
            return _union(dim, labels)
        elif ours is None or template.sizes[dim] != size:
            raise disagree(files[lead], files[key], f"the length of '{dim}'", (size, template.sizes[dim]), _ONE_GRID)
        else:
            a, b = ours.values, labels[key].values
            step = next((i for i in range(size) if not close(a[i], b[i])), int(np.argmax(a != b)))
            raise disagree(files[lead], files[key], f"step {step} of '{dim}'", (a[step], b[step]), _ONE_GRID)
    return ours, places


def _union(dim: str, labels: Mapping[str, xr.Variable]) -> tuple[xr.Variable, dict[str, Positions]]:
    """Every step that some file has. That each variable has them all, in every row, is checked later."""
    every, kinds = np.unique(np.concatenate([label.values for label in labels.values()]), return_inverse=True)
    new = np.array([True, *(not close(a, b) for a, b in itertools.pairwise(every))])
    if every.dtype.kind == "f":
        new[1:] |= np.diff(every) > min(finest_step(label.values) for label in labels.values()) / 4
    steps, values = (np.cumsum(new) - 1)[kinds], every[new]
    if next((label.values[0] > label.values[1] for label in labels.values() if label.size > 1), False):
        steps, values = len(values) - 1 - steps, values[::-1]
    places, start = {}, 0
    for key, label in labels.items():
        places[key] = np.full(len(values), -1)
        places[key][steps[start : start + label.size]] = np.arange(label.size)
        start += label.size
    return xr.Variable(dim, values, next(iter(labels.values())).attrs), places


def _check_alike(name: str, found: Mapping[str, xr.Variable], files: Mapping[str, File], units_matter: bool) -> None:
    lead = next(iter(found), "")
    for key, theirs in found.items():
        ours = found[lead]
        if set(ours.dims) != set(theirs.dims):
            hint = "files must share their axes; name the sample axis with `along`"
            raise disagree(files[lead], files[key], f"the layout of '{name}'", (ours.dims, theirs.dims), hint)
        products = [variable.attrs.get("GRIB_product", "the quantity itself") for variable in (ours, theirs)]
        if products[0] != products[1]:
            hint = "fetch each in a stage of its own, then `rename` and `merge` them"
            raise disagree(files[lead], files[key], f"'{name}'", products, hint)
        if quantities.flags_differ(ours.attrs, theirs.attrs):
            meanings = [f"{own.attrs['flag_values']} for '{own.attrs['flag_meanings']}'" for own in (ours, theirs)]
            hint = "fetch each in a stage of its own, and give both the same codes with `derive`"
            raise disagree(files[lead], files[key], f"the coding of '{name}'", meanings, hint)
        a, b = (str(variable.attrs.get("units", "")).strip() for variable in (ours, theirs))
        if units_matter and not same_unit(a, b) and (ours.dims != (name,) or (a and b)):
            shown = [f"'{unit}'" if unit else "not given" for unit in (a, b)]
            fields: dict[str, Any]
            if a and b:
                fields = {"units": {name: a}}
                hint = f"on fetch, add `units: {{{name}: {a}}}` to convert them"
            else:
                fields = {"attrs": {name: {"units": a or b}}}
                hint = f"if they are the same, add `attrs: {{{name}: {{units: {a or b}}}}}` on fetch"
            message = disagree(files[lead], files[key], f"the unit of '{name}'", shown, "").message
            raise Undeclared(message, hint=hint, fields=fields)


def _fill_static(
    name: str,
    out: NDArray[Any],
    found: Mapping[str, xr.Variable],
    places: Mapping[str, Mapping[str, Positions]],
    files: Mapping[str, File],
    is_data: bool,
) -> bool:
    """Put a static variable together. False for a coordinate that only some steps have."""
    lead, dims = next(iter(found)), [str(dim) for dim in next(iter(found.values())).dims]
    filled = np.zeros(out.shape, bool)
    for key, variable in found.items():
        there = [np.flatnonzero(places[key][dim] >= 0) for dim in dims]
        own = np.ix_(*(places[key][dim][steps] for dim, steps in zip(dims, there, strict=True)))
        values, target = variable.transpose(*dims).values[own], np.ix_(*there)
        both = filled[target]
        # Each file may have packed it into 16 bits by a scale of its own.
        slack = np.ptp(np.nan_to_num(values)) * 2.0**-14 if is_data and values.dtype.kind == "f" else 0.0
        if not close(out[target][both], values[both], slack):
            hint = "leave it out of `variables`" if is_data else _ONE_GRID
            raise DataError(
                f"the static '{name}' differs between {files[lead].name} and {files[key].name}", hint=hint, field="url"
            )
        out[target], filled[target] = np.where(both, out[target], values), True
    if is_data and not filled.all():
        raise DataError(f"the static '{name}' in {files[lead].name} lacks levels that other files have", field="url")
    return bool(filled.all())
