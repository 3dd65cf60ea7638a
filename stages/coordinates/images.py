"""The labels of rows that hold images, and the way back from those rows to images that have a place in the world.

For each axis, `extent_` is a row's real length, `corner_` is where it starts in its image, and `spacing_` is the size
of a cell. `placement` holds the image's shape, affine transform, projection and header, as JSON.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from pipeline import ConfigError, DataError, Index, Schema, extents
from stages.sources.placement import Placement

NAME, PLACEMENT = "image_name", "placement"
CORNER, EXTENT, SPACING = "corner_", "extent_", "spacing_"
"""Each is followed by the name of an axis."""

Area = Annotated[dict[Literal["x", "y", "z"], tuple[float, float]], Field(min_length=1)]


@dataclass(frozen=True)
class Image(extents.Whole):
    placement: Placement


def images_of(schema: Schema, rows: NDArray[np.int64] | None = None) -> list[Image]:
    """The images that some rows are of. There are none if the data are no images."""
    for name, label in schema.index.coords.items():
        dim, length = label.attrs.get(extents.EXTENT_OF), label.attrs.get(extents.PADDED_TO)
        if dim is not None and (schema.template.sizes.get(dim) != length or name != EXTENT + dim):
            raise ConfigError(
                f"a stage has changed the axis '{dim}' since the images were read, so their cells cannot be placed",
                hint="leave the axes of space as fetch gives them",
            )
    return placed(schema.index, rows)


def placed(index: Index, rows: NDArray[np.int64] | None = None) -> list[Image]:
    """The same, by the rows' labels alone."""
    if PLACEMENT not in index.coords:
        return []
    texts, found = index.coords[PLACEMENT].values, []
    for whole in extents.wholes_of(index.coords, rows):
        placement = Placement.parse(str(texts[whole.rows[0]]))
        found.append(Image(whole.name, placement.shape, whole.rows, whole.corners, whole.extents, placement))
    return found


def label_of_tiles(index: Index) -> str | None:
    """The label that names each row's image, if the rows are tiles of more than one."""
    is_tiled = NAME in index.coords and extents.are_tiles(index.coords)
    return NAME if is_tiled and len(set(index.coords[NAME].values.tolist())) > 1 else None


def check_on_top(indexes: Mapping[str, Index]) -> None:
    """Rows of images that are put side by side must be of one place. The indexes are by their fields."""
    texts = {field: index.coords[PLACEMENT].values for field, index in indexes.items() if PLACEMENT in index.coords}
    for (first, ours), (field, theirs) in itertools.pairwise(texts.items()):
        for (a, b), row in {pair: row for row, pair in enumerate(zip(ours, theirs, strict=True))}.items():
            if difference := Placement.parse(a).difference(Placement.parse(b)):
                name, (what, one, other) = indexes[first].coords[NAME].values[row], difference
                message = f"{what} of '{name}' is {one} in one stage, but {other} in another"
                raise DataError(message, hint="resample one onto the other's grid", field=field)


def by_areas(index: Index, areas: Mapping[str, Area | Sequence[Area] | Literal["rest"]]) -> NDArray[np.int64]:
    """The number of the area that each row lies wholly in, or -1. `rest` takes the rows that touch no other."""
    low, high = _bounds(index)
    numbers, is_touched = np.full(index.size, -1), np.zeros(index.size, bool)
    for number, (name, given) in enumerate(areas.items()):
        if isinstance(given, str):
            continue
        for area in [given] if isinstance(given, Mapping) else given:
            if stray := area.keys() - low.keys():
                raise ConfigError(f"the images have no {min(stray)}", field=f"areas.{name}")
            limits = {dim: sorted(ends) for dim, ends in area.items()}
            inside = np.all([(a <= low[dim]) & (high[dim] <= b) for dim, (a, b) in limits.items()], axis=0)
            is_touched |= np.all([(a <= high[dim]) & (low[dim] <= b) for dim, (a, b) in limits.items()], axis=0)
            if (others := numbers[inside & (numbers >= 0) & (numbers != number)]).size:
                message = f"the areas of '{list(areas)[others[0]]}' and '{name}' overlap"
                raise ConfigError(message, hint="one of them may be `rest`", field=f"areas.{name}")
            numbers[inside] = number
    rests = [number for number, given in enumerate(areas.values()) if isinstance(given, str)]
    numbers[~is_touched] = rests[0] if rests else -1
    for number, name in enumerate(areas):
        if number not in numbers:
            spans = ", ".join(f"{dim} runs from {low[dim].min():.10g} to {high[dim].max():.10g}" for dim in low)
            hint = f"{spans}; a split takes whole rows, and `tile` on fetch makes those smaller"
            raise ConfigError(f"no image or tile lies wholly in the area of '{name}'", hint=hint, field=f"areas.{name}")
    if crossed := int((is_touched & (numbers < 0)).sum()):
        message = f"split: {crossed} of {index.size} rows lie across the border of an area, and are in no split"
        warnings.warn(f"{message}; a smaller `tile` on fetch loses less", stacklevel=1)
    return numbers


def _bounds(index: Index) -> tuple[dict[str, NDArray[np.float64]], dict[str, NDArray[np.float64]]]:
    """By the world's axis, the least and the most that the centres of each row's cells reach."""
    found = placed(index)
    if not found:
        hint = "for a grid with coordinates, fetch it `along` one of its axes, and split that by `ranges`"
        raise ConfigError("only images can be split by area", hint=hint, field="areas")
    if other := next((image for image in found if image.placement.crs != found[0].placement.crs), None):
        message = f"'{found[0].name}' and '{other.name}' have different projections, so an area means two places"
        raise ConfigError(message, hint=f"reproject them to one, or split by `group: {NAME}`", field="areas")
    dims = [dim for dim in "xyz" if dim in found[0].shape]
    low, high = ({dim: np.empty(index.size) for dim in dims} for _ in range(2))
    for image in found:
        ends = np.array(list(itertools.product((0, 1), repeat=len(dims)))).T[:, :, None]
        cells = {dim: image.corners[dim] + end * (image.extents[dim] - 1) for dim, end in zip(dims, ends, strict=True)}
        centres = image.placement.centres(cells)
        for dim in dims:
            low[dim][image.rows], high[dim][image.rows] = centres[dim].min(axis=0), centres[dim].max(axis=0)
    return low, high
