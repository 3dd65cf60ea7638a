"""Giving a file's arrays the names and axes that the file leaves out, as `fetch`'s fields declare them."""

from __future__ import annotations

import dataclasses
import json
import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from pipeline import ArrayInfo, ConfigError, DataError, View, axes, files, quantities, suggest
from stages.coordinates import picks
from stages.fetch.images.canvas import Canvas
from stages.sources import sizes
from stages.sources.files import SPLIT_ORDER, file_name, split_in, stem, variable_of
from stages.sources.reader import SAMPLE, UNNAMED, Box, Contents, Undeclared, meaning

Tile = int | Mapping[str, int] | Literal["none"] | None

_SLICED = re.compile(r"(.*?)(?:\[(-?\d*):(-?\d*)\])?")


@dataclass(frozen=True)
class Choices:
    """The fields of `fetch` that decide how its files are read."""

    variables: Sequence[str] | None
    along: str | None
    fill_value: float | Sequence[float] | Literal["none"] | None
    dims: Sequence[str] | Mapping[str, Sequence[str]] | None
    coords: Mapping[str, str]
    stack: bool
    static: Sequence[str]
    attrs: Mapping[str, Mapping[str, Any]]
    units: Mapping[str, str]
    kinds: Mapping[str, quantities.Kind]
    weights: str | None
    patterns: Mapping[str, str]
    tile: Tile
    float64: Sequence[str]
    select: Mapping[str, picks.Pick]
    in_place: bool
    canvas: Canvas | None = None
    """No field: what the images have decided together, once all their headers are known."""

    @classmethod
    def of(cls, stage: Any) -> Choices:
        """A variable may be named as the file has it, `a/b`, or as it comes out, `a_b`."""
        given = cls(**{f.name: getattr(stage, f.name) for f in dataclasses.fields(cls) if f.name != "canvas"})
        return replace(
            given,
            static=tuple(map(flat, given.static)),
            attrs={flat(name): attrs for name, attrs in given.attrs.items()},
            units={flat(name): unit for name, unit in given.units.items()},
            kinds={flat(name): kind for name, kind in given.kinds.items()},
            weights=given.weights and flat(given.weights),
        )

    @property
    def names(self) -> set[str]:
        """The variables and axes that the fields speak of."""
        fields = (self.variables, self.select, self.static, self.attrs, self.units, self.float64, self.coords)
        labels = (text.partition("[")[0].strip() for text in self.coords.values())
        return {name for field in (*fields, labels, [self.along]) for name in field or () if name}


@dataclass(frozen=True)
class Array:
    """A view of stored numbers."""

    info: ArrayInfo
    read: Callable[[Box], NDArray[Any]]
    origin: str = ""
    """Its name in the file."""
    view: Callable[[], View] | None = None
    """Where the file is a chunked store. The names of its axes mean nothing."""

    @classmethod
    def of(cls, dim: str, values: NDArray[Any]) -> Array:
        return cls(ArrayInfo((dim,), values.shape, values.dtype, {}), lambda box: values[box].copy())

    def read_all(self) -> NDArray[Any]:
        return self.read(self.info.whole) if all(self.info.shape) else np.empty(self.info.shape, self.info.dtype)

    def named(self, dims: Sequence[str]) -> Array:
        return replace(self, info=replace(self.info, dims=tuple(dims)))

    def with_attrs(self, attrs: Mapping[str, Any]) -> Array:
        return replace(self, info=replace(self.info, attrs={**self.info.attrs, **attrs})) if attrs else self

    def at(self, axis: int, step: int = 0) -> Array:
        """One step of an axis, which is dropped."""

        def without(items: Any) -> Any:
            return items and (*items[:axis], *items[axis + 1 :])

        def read(box: Box) -> NDArray[Any]:
            return self.read((*box[:axis], slice(step, step + 1), *box[axis:])).squeeze(axis)

        old, view = self.info, self.view
        return Array(
            replace(old, dims=without(old.dims), shape=without(old.shape), chunks=without(old.chunks)),
            read,
            self.origin,
            view and (lambda: view().at(axis, step)),
        )

    def under(self, dim: str) -> Array:
        """With a new first axis of one step."""
        old, view = self.info, self.view
        info = replace(old, dims=(dim, *old.dims), shape=(1, *old.shape), chunks=old.chunks and (1, *old.chunks))
        widened = view and (lambda: View(view().reader, old.dims).transposed(info.dims))
        return Array(info, lambda box: self.read(box[1:])[None], self.origin, widened)

    def squeezed(self, rank: int) -> Array:
        """Without axes of one step, last first, while it has more than `rank`."""
        ones = [axis for axis, length in enumerate(self.info.shape) if length == 1]
        return self.at(ones[-1]).squeezed(rank) if len(self.info.shape) > rank and ones else self


def flat(name: str) -> str:
    """An array's name as a variable's. zarr would take either kind of slash for a folder."""
    name = name.strip("/").replace("/", "_").replace("\\", "_")
    return f"_{name}" if name in files.RESERVED_NAMES else name


def declare(contents: Contents, choices: Choices, url: str, samples_first: bool) -> dict[str, Array]:
    """The file's arrays, with a name for every axis."""
    arrays = {}
    for origin, info in contents.arrays.items():
        name = flat(origin) or variable_of(url, choices.stack)
        arrays[name] = Array(info, partial(_read, contents, origin), origin, _view(contents, origin))
    if len(arrays) < len(contents.arrays):
        kept = {array.origin for array in arrays.values()}
        lost = next(name for name in contents.arrays if name not in kept)
        raise DataError(
            f"'{lost}' and another array would both be the variable '{flat(lost)}'",
            hint="rename one in the file, or read one group with `format: {use: hdf5, group: ...}` on fetch",
        )
    for name, array in arrays.items():
        if not choices.variables or {name, split_in(name)[1]} & set(map(flat, choices.variables)):
            sizes.check_array(name, array.info)
    stack = choices.stack and not any(SAMPLE in array.info.dims for array in arrays.values())
    if not stack:
        arrays = _join_splits(arrays)
    sources = {axis: _SLICED.fullmatch(text.strip()) for axis, text in choices.coords.items()}
    labels = {axis: (flat(m[1]), m[2], m[3]) for axis, m in sources.items() if m}
    data = {name: array for name, array in arrays.items() if name not in {source for source, *_ in labels.values()}}
    data = _name_axes(data, choices, samples_first, stack)
    lengths = {dim: n for array in data.values() for dim, n in zip(array.info.dims, array.info.shape, strict=True)}
    for axis, (source, start, stop) in labels.items():
        if axis in lengths:  # a file of labels has none of the others' axes
            if source not in arrays:
                hint = suggest(source, arrays, "arrays")
                raise ConfigError(f"there is no array '{source}'", hint=hint, field=f"coords.{axis}")
            part = slice(int(start) if start else None, int(stop) if stop else None)
            data[axis] = _coordinate(arrays[source], axis, lengths[axis], part, choices)
    if stack:
        axis = choices.along or SAMPLE
        fixed = {name for name, array in data.items() if array.info.dims == (name,) or name in choices.static}
        data = {name: array if name in fixed else array.under(axis) for name, array in data.items()}
        data[axis] = Array.of(axis, np.array([stem(file_name(url))]))
    return {
        name: array.with_attrs({**choices.attrs.get(flat(array.origin), {}), **choices.attrs.get(name, {})})
        for name, array in data.items()
    }


def _read(contents: Contents, name: str, box: Box) -> NDArray[Any]:
    info = contents.arrays[name]
    sizes.check_values(f"'{name}' {info.shape}", math.prod(part.stop - part.start for part in box), info)
    return contents.read(name, box)


def _view(contents: Contents, name: str) -> Callable[[], View] | None:
    store, info = contents.store, contents.arrays[name]
    if store is None or not info.dims or info.dtype.kind not in "biufc":
        return None
    return lambda: View(store.reader(name), info.dims)


def _name_axes(arrays: Mapping[str, Array], choices: Choices, samples_first: bool, stack: bool) -> dict[str, Array]:
    """Arrays with a name for each axis: as `dims` says, or as the file does, or else by the format's custom."""
    given, wanted = choices.dims, {flat(name) for name in choices.variables or ()}
    by_name = {flat(name): dims for name, dims in given.items()} if isinstance(given, Mapping) else {}
    common = None if isinstance(given, Mapping) else given
    named, rest = {}, {}
    for name, array in arrays.items():
        unnamed = UNNAMED in array.info.dims or (common and array.info.dims[:1] == ("dim_0",))
        if dims := by_name.get(name) or (common if unnamed else None):
            dims = [dim for dim in dims if not (stack and dim == (choices.along or SAMPLE))]
            if len((fitted := array.squeezed(len(dims))).info.shape) == len(dims):
                if name in dims and len(dims) > 1:
                    raise ConfigError(f"'{name}' is an array, so it cannot name an axis too", field="dims")
                named[name] = fitted.named(dims)
                continue
            if name in by_name:
                raise ConfigError(f"'{name}' has the shape {array.info.shape}, which is not {dims}", field="dims")
        if not unnamed:
            named[name] = array
        elif array.info.dtype.kind in "biufcU" or name == "group" or name in wanted:
            rest[name] = array
    coordinates = {name for name in rest if name in ("group", axes.SPLIT) and rest[name].info.dtype.kind in "OU"}
    rest = {name: array for name, array in rest.items() if not wanted or name in wanted | coordinates}
    lead = next((array.info for name, array in named.items() if arrays[name] is not array), None)  # named by `dims`
    several = any(array.info.shape[0] > 1 for array in [*rest.values(), *named.values()] if array.info.shape)
    for name, array in rest.items():
        info, column = array.info, array.squeezed(1)
        if info.dims[0] != UNNAMED and info.dims[0] != "dim_0":  # only its inner axes lack names
            named[name] = array.named([dim or f"{name}_dim_{i}" for i, dim in enumerate(info.dims)])
        elif np.prod(info.shape) == 1 and several and not stack and name not in coordinates:
            continue  # a parameter, such as a viscosity, which the header notes
        elif (
            lead
            and lead.dims
            and column.info.shape == lead.shape[:1]
            and _counts_rows(name, lead, wanted | coordinates, samples_first)
        ):
            named[name] = column.named(lead.dims[:1])
        elif samples_first and not (common and lead):
            first = [] if stack else [common[0] if common else choices.along or SAMPLE]
            inner = [f"{name}_dim_{i + stack}" for i in range(len(first), len(info.shape))]
            named[name] = array.named([*first, *inner])
        elif name in wanted or not (lead or any(array.info.dims for array in named.values())):
            raise _axes_wanted(arrays)
        elif common or not given:
            message = f"'{name}' {info.shape} is left out: it has no axes; name them in `dims`, or list `variables`"
            warnings.warn(message, stacklevel=1)
    return named


def _counts_rows(name: str, lead: ArrayInfo, wanted: set[str], samples_first: bool) -> bool:
    """Whether a vector as long as the first axis runs along it, rather than along another of that length."""
    return samples_first or name in wanted or lead.shape.count(lead.shape[0]) == 1


def _coordinate(array: Array, axis: str, length: int, part: slice, choices: Choices) -> Array:
    name, vector = array.origin, array.squeezed(1)
    steps = range(vector.info.shape[-1])[part] if vector.info.shape else range(0)
    if len(vector.info.shape) not in (1, 2) or len(steps) != length:
        longer = len(vector.info.shape) == 1 and len(steps) == length + 1
        fields = {"coords": {**choices.coords, axis: f"{name}[:-1]"}} if longer else {}
        raise Undeclared(
            f"'{name}' has {len(steps)} labels, but the axis '{axis}' has {length} steps",
            hint=f'if the last label is spare, as in PDEBench, write `coords: {{{axis}: "{name}[:-1]"}}` on fetch'
            if longer
            else "check the order of `dims`, or take part of the labels, as in name[1:]",
            fields=fields,
        )

    def read(box: Box) -> NDArray[Any]:
        *outer, _ = vector.info.whole
        rows = np.atleast_2d(vector.read((*outer, slice(steps.start + box[0].start, steps.start + box[0].stop))))
        if (other := np.flatnonzero((rows != rows[0]).any(axis=1))).size:
            hint = "leave it out of `coords`, and give it `dims` of its own"
            raise DataError(f"'{name}' is not one axis: it differs between its rows 0 and {other[0]}", hint=hint)
        return np.array(rows[0])

    return Array(ArrayInfo((axis,), (length,), array.info.dtype, array.info.attrs), read, name)


def _join_splits(arrays: dict[str, Array]) -> dict[str, Array]:
    """`x_train` and `x_test` in one file become `x`, with the coordinate `split`."""
    groups: dict[str, dict[str, Array]] = {}
    for name, array in arrays.items():
        split, bare = split_in(name)
        if split and array.info.dims[:1] == (UNNAMED,):
            groups.setdefault(bare or "data", {})[split] = array
    layouts = {tuple((s, parts[s].info.shape[0]) for s in SPLIT_ORDER if s in parts) for parts in groups.values()}
    kinds = [{(a.info.shape[1:], a.info.dtype, meaning(a.info.attrs)) for a in p.values()} for p in groups.values()]
    alike = all(len(own) == 1 for own in kinds)
    if len(layouts) != 1 or len(layout := layouts.pop()) < 2 or not alike or set(groups) & set(arrays):
        return arrays
    splits, counts = zip(*layout, strict=True)
    starts = np.cumsum([0, *counts]).tolist()

    def read(parts: Mapping[str, Array], box: Box) -> NDArray[Any]:
        own = [slice(*np.clip([box[0].start - s, box[0].stop - s], 0, n)) for s, n in zip(starts, counts, strict=False)]
        return np.concatenate(
            [parts[s].read((o, *box[1:])) for s, o in zip(splits, own, strict=True) if o.stop > o.start]
        )

    used = {id(array) for parts in groups.values() for array in parts.values()}
    joined = {name: array for name, array in arrays.items() if id(array) not in used}
    for name, parts in groups.items():
        info = parts[splits[0]].info
        joined[name] = Array(replace(info, shape=(starts[-1], *info.shape[1:])), partial(read, parts), name)
    return {**joined, axes.SPLIT: Array.of(UNNAMED, np.repeat(splits, counts))}


def _axes_wanted(arrays: Mapping[str, Array]) -> Undeclared:
    """Axes are never guessed in silence, but the error may show a guess for the user to check."""
    numeric = {array.origin or name: array for name, array in arrays.items() if array.info.dtype.kind in "biufc"}
    widest = max(numeric, key=lambda name: np.prod(numeric[name].info.shape))
    vectors = {
        name: array.squeezed(1).info.shape[-1]
        for name, array in numeric.items()
        if name != widest and array.info.shape and re.search(r"(^|/)(t|time|[xyz])([-_]coord\w*)?$", name)
    }
    dims, coords = _guess_axes(numeric[widest].info.shape, vectors)
    fields: dict[str, Any] = {"dims": dims, **({"coords": coords} if coords else {})}
    held = ", ".join(f"{name} {array.info.shape}" for name, array in list(numeric.items())[:8])
    guess = " and ".join(f"`{key}: {json.dumps(value)}`" for key, value in fields.items())
    hint = f"name them on fetch; check this guess for '{widest}': {guess}"
    return Undeclared(f"it has no names for its axes: {held}", hint=hint, fields=fields)


def _guess_axes(shape: Sequence[int], vectors: Mapping[str, int]) -> tuple[list[str], dict[str, str]]:
    """`dims` and `coords` for an array, from the lengths of the vectors that are named like coordinates."""
    unused = dict(vectors)
    dims: list[str] = []
    coords: dict[str, str] = {}
    for position, length in enumerate(shape):
        fitting = [name for spare in (0, 1) for name in unused if unused[name] == length + spare]
        if position == 0 and (not fitting or len(shape) > len(vectors)):
            dims.append(SAMPLE)
        elif fitting:
            letter = fitting[0].rpartition("/")[2][0]
            dims.append(axes.TIME if letter == "t" else letter)
            coords[dims[-1]] = fitting[0] + ("[:-1]" if unused.pop(fitting[0]) > length else "")
        elif position == len(shape) - 1 and length <= 8:
            dims.append("channel")
        else:
            dims.append(f"axis_{position}")
    return dims, coords
