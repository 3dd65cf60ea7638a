"""Rows of unequal shape. Each is padded at the far end of an axis, and a label of the rows holds its real length.

    extent_x    x ->
    3           4 7 1 . .
    5           2 2 9 0 3
    2           8 6 . . .

Padding is NaN, so whatever skips missing values skips it too. A row may also be one tile of a *whole* that is too
large for a row. Further labels then name that whole, and say where in it the row starts.

The labels are known by their attributes, which travel with the data through every stage and into its store.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pipeline.arrays.boxes import Ints
from pipeline.arrays.groups import ArrayGroup
from pipeline.errors import ConfigError

if TYPE_CHECKING:
    import xarray as xr

EXTENT_OF = "extent_of"
"""The attribute that names the axis whose real lengths a label holds."""
PADDED_TO = "padded_to"
"""The attribute that holds that axis's own length."""
CHUNKED_BY = "chunked_by"
"""The attribute that holds the length of the source's chunks along it, if that source is read in place."""
CORNER_OF = "corner_of"
"""The attribute that names the axis along which a label holds where each row starts in its whole."""
NAMES_WHOLES = "names_wholes"
"""The attribute of the label that holds the name of each row's whole."""


@dataclass(frozen=True)
class Whole:
    """An image or a volume, and the rows that hold it."""

    name: str
    shape: Mapping[str, int]
    rows: Ints
    corners: Mapping[str, Ints]
    """By axis, where each of those rows starts."""
    extents: Mapping[str, Ints]

    def read(self, group: ArrayGroup, variable: str, box: Mapping[str, slice]) -> NDArray[Any]:
        """Part of a variable, across any tiles, as floats. It is NaN wherever none of `rows` lies."""
        info = group.arrays[variable]
        sizes = {**dict(zip(info.dims, info.shape, strict=True)), **self.shape}
        wanted = {dim: box.get(dim, slice(0, sizes[dim])) for dim in info.dims[1:]}
        dtype = np.result_type(info.dtype, np.float32)
        out = np.full([part.stop - part.start for part in wanted.values()], np.nan, dtype)
        corners = {dim: corner for dim, corner in self.corners.items() if dim in wanted}
        starts = {dim: np.maximum(corner, wanted[dim].start) for dim, corner in corners.items()}
        stops = {dim: np.minimum(self.corners[dim] + self.extents[dim], wanted[dim].stop) for dim in starts}
        for tile in np.flatnonzero(np.logical_and.reduce([starts[dim] < stops[dim] for dim in starts])):
            source, target = dict(wanted), dict.fromkeys(wanted, slice(None))
            for dim, corner in corners.items():
                start, stop = int(starts[dim][tile]), int(stops[dim][tile])
                source[dim] = slice(start - int(corner[tile]), stop - int(corner[tile]))
                target[dim] = slice(start - wanted[dim].start, stop - wanted[dim].start)
            row = int(self.rows[tile])
            out[tuple(target.values())] = group.read(variable, (slice(row, row + 1), *source.values()))[0]
        return out


def wholes_of(labels: Mapping[Any, xr.Variable], rows: Ints | None = None) -> list[Whole]:
    """Those that some rows belong to, in the order of their first rows. There are none where no label names them."""
    names: list[str] = next((label.values.tolist() for label in labels.values() if NAMES_WHOLES in label.attrs), [])
    corners, lengths = (
        {str(label.attrs[key]): label.values for label in labels.values() if key in label.attrs}
        for key in (CORNER_OF, EXTENT_OF)
    )
    members: dict[tuple[str, int], list[int]] = {}
    seen = Counter[tuple[Any, ...]]()
    for row, place in enumerate(zip(names, *(own.tolist() for own in corners.values()), strict=False)):
        seen[place] += 1  # a second row at one corner is of another whole, which has the same name
        members.setdefault((place[0], seen[place]), []).append(row)
    is_chosen = np.ones(len(names), bool) if rows is None else np.isin(np.arange(len(names)), rows)
    found = []
    for (name, _), every in members.items():
        if (chosen := np.array(every)[is_chosen[every]]).size:
            shape = {dim: int((corners[dim][every] + lengths[dim][every]).max()) for dim in corners}
            starts, sizes = ({dim: column[dim][chosen] for dim in corners} for column in (corners, lengths))
            found.append(Whole(name, shape, chosen, starts, sizes))
    return found


def still_true(labels: Mapping[Any, xr.Variable], sizes: Mapping[Any, int]) -> dict[Any, xr.Variable]:
    """The labels, less the corners and extents along any axis that a stage has since cut short or taken apart."""
    padded = {own.attrs[EXTENT_OF]: own.attrs[PADDED_TO] for own in labels.values() if EXTENT_OF in own.attrs}
    changed = {dim for dim, length in padded.items() if sizes.get(dim) != length}
    return {n: own for n, own in labels.items() if own.attrs.get(EXTENT_OF, own.attrs.get(CORNER_OF)) not in changed}


def are_tiles(labels: Mapping[Any, xr.Variable]) -> bool:
    """Whether any row is only a part of its whole."""
    return any(label.values.any() for label in labels.values() if CORNER_OF in label.attrs)


def of(labels: Mapping[Any, xr.Variable], sizes: Mapping[Any, int]) -> dict[str, Ints]:
    """Each row's real length, for the axes among `sizes` along which some row is padded."""
    return _padded([(label.attrs, label.values) for label in labels.values() if EXTENT_OF in label.attrs], sizes)


def in_group(group: ArrayGroup, sizes: Mapping[str, int]) -> dict[str, Ints]:
    """The same, for the rows of a group of arrays."""
    marked = {name: info for name, info in group.arrays.items() if EXTENT_OF in info.attrs}
    return _padded([(info.attrs, group.read(name, info.whole)) for name, info in marked.items()], sizes)


def axes_in(group: ArrayGroup) -> set[str]:
    """The axes along which the rows of a group have lengths of their own, padded or not."""
    return {str(info.attrs[EXTENT_OF]) for info in group.arrays.values() if EXTENT_OF in info.attrs}


def source_chunks(labels: Mapping[Any, xr.Variable]) -> dict[str, int]:
    """By axis, the length of the chunks that rows are cut from, where those are read in place."""
    return {own.attrs[EXTENT_OF]: own.attrs[CHUNKED_BY] for own in labels.values() if CHUNKED_BY in own.attrs}


def blank(values: NDArray[Any], dims: Sequence[Hashable], lengths: Mapping[str, Ints]) -> None:
    """Write NaN into the padding of some rows, which lie along the first axis. Whole numbers are left as they are."""
    if values.dtype.kind not in "fc":
        return
    for axis, dim in enumerate(dims):
        for row, length in enumerate(lengths.get(str(dim), ())):
            values[row].swapaxes(0, axis - 1)[length:] = np.nan


def _padded(labels: Sequence[tuple[Mapping[Any, Any], NDArray[Any]]], sizes: Mapping[Any, int]) -> dict[str, Ints]:
    found = {}
    for attrs, lengths in labels:
        dim, full = str(attrs[EXTENT_OF]), int(attrs[PADDED_TO])
        if dim not in sizes or (lengths >= full).all():
            continue
        if sizes[dim] != full:
            raise ConfigError(
                f"the samples differ in their lengths along '{dim}', and are padded to {full}; with {sizes[dim]} steps "
                "it is no longer known where each of them ends",
                hint="leave that axis whole, and `crop` it in the task",
            )
        found[dim] = lengths.astype(np.int64)
    return found
