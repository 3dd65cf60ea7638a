"""Predictions for images, as files like those that the images came from: `files/<variable>/<image>.<suffix>`."""

from __future__ import annotations

import importlib.util
import math
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline import (
    ArrayGroup,
    ArrayInfo,
    ConfigError,
    JobContext,
    World,
    ZarrGroup,
    events,
    extents,
    files,
    quantities,
)
from stages.coordinates.images import Image
from stages.predict.image_formats import FORMATS, FormatName, Raster, Tiles

FOLDER = "files"


def check_files(images: Sequence[Image], format: FormatName | None) -> None:
    """Refuse what could not be written, before anything is predicted."""
    if format and not images:
        hint = "remove it: the predictions are a zarr, and `write` makes netCDF of that"
        raise ConfigError("only what was fetched from image files can be written as such", hint=hint, field="format")
    if repeated := [name for name, count in Counter(image.name for image in images).items() if count > 1]:
        hint = "rename one of the files, or add `format: none`"
        raise ConfigError(f"two images are called '{repeated[0]}', and would share a file", hint=hint, field="format")
    for image in images:
        name = format or _usual_format(image)
        if odd := [dim for dim in image.placement.shape if dim not in FORMATS[name].sides]:
            message = f"'{image.name}' has the axis '{odd[0]}', which {name} cannot hold"
            raise ConfigError(message, hint="choose ome_zarr, nifti or tiff", field="format")
    for name in {format or _usual_format(image) for image in images}:
        if (library := FORMATS[name].library) and not importlib.util.find_spec(library[0]):
            hint = f"pip install 'chunkline[{library[1]}]'"
            raise ConfigError(f"writing {name} needs {library[0]}", hint=hint, field="format")


def write_files(images: Sequence[Image], format: FormatName | None, context: JobContext, world: World) -> int:
    """From the finished store in a job's folder, whose rows the `images` number. All ranks call it.

    Every variable that lies on the images' grid is written. Returns how many files that makes.
    """
    group, count = ZarrGroup(context.storage, context.folder), 0
    marked = [info.attrs for info in group.arrays.values() if extents.EXTENT_OF in info.attrs]
    grid = {attrs[extents.EXTENT_OF]: attrs[extents.PADDED_TO] for attrs in marked}
    variables = {
        name: info
        for name, info in group.arrays.items()
        if grid.items() <= set(zip(info.dims, info.shape, strict=True))
    }
    for number in range(world.rank, len(images), world.size):
        image = images[number]
        for variable, info in variables.items():
            name = format or _usual_format(image)
            if name == "png" and _number_type(info) not in (np.uint8, np.uint16):  # it holds only masks
                name = "tiff"
            raster, kind = _describe(image, info, name), FORMATS[name]
            with tempfile.TemporaryDirectory() as folder:
                draft = Path(folder, f"draft{kind.suffix}")
                kind.write(raster, _tiles(image, group, variable, raster), draft)
                files.upload(draft, f"{context.folder}/{FOLDER}/{variable}/{image.name}{kind.suffix}", context.storage)
            count += 1
        world.emit(events.Progress(context.name, "files", min(number + world.size, len(images)), len(images)))
    return sum(world.gather(count))


def _usual_format(image: Image) -> FormatName:
    source: Any = image.placement.format
    return source if source in FORMATS else "png" if source == "picture" else "ome_zarr"


def _describe(image: Image, info: ArrayInfo, format: FormatName) -> Raster:
    sizes = dict(zip(info.dims[1:], info.shape[1:], strict=True))
    channels = math.prod(size for dim, size in sizes.items() if dim not in image.placement.shape)
    dtype, classes = _number_type(info), info.attrs.get(quantities.CLASS_VALUES, ())
    if not classes:
        return Raster(image.name, image.placement, channels, dtype, math.nan)
    # Where a format cannot mark a number as missing, viewers would paint it, so the background stands in.
    background = () if FORMATS[format].marks_missing else info.attrs.get(quantities.BACKGROUND, ())
    return Raster(image.name, image.placement, channels, dtype, [*background, np.iinfo(dtype).max][0], classes)


def _number_type(info: ArrayInfo) -> np.dtype[Any]:
    """For a mask, the narrowest whose greatest number is no class, and so is free to mean no data."""
    if not (classes := info.attrs.get(quantities.CLASS_VALUES)):
        return np.dtype(np.result_type(info.dtype, np.float32))
    return np.dtype(np.result_type(np.min_scalar_type(min(classes)), np.min_scalar_type(abs(max(classes)) + 1)))


def _tiles(image: Image, group: ArrayGroup, variable: str, raster: Raster) -> Tiles:
    dims, sides = group.arrays[variable].dims[1:], list(image.placement.shape)
    for tile in range(len(image.rows)):
        starts = {dim: int(image.corners[dim][tile]) for dim in sides}
        box = {dim: slice(start, start + int(image.extents[dim][tile])) for dim, start in starts.items()}
        values: NDArray[Any] = np.moveaxis(
            image.read(group, variable, box), [dims.index(dim) for dim in sides], range(-len(sides), 0)
        )
        if raster.classes:  # the store marks what is missing by a number below all classes
            values = np.where(values >= min(raster.classes), values, raster.missing)
        yield (slice(None), *box.values()), values.reshape(-1, *values.shape[-len(sides) :]).astype(raster.dtype)
