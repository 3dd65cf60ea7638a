"""Writing one image so that its field's library opens it on top of its source.

Each writer is given the image tile by tile, and none holds it whole: where a library wants one array, that is a file
mapped into memory.
"""

from __future__ import annotations

import colorsys
import copy
import itertools
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from pipeline import axes
from stages.sources.placement import CHANNEL, Placement

FormatName = Literal["geotiff", "nifti", "ome_zarr", "tiff", "png"]
Tiles = Iterable[tuple[tuple[slice, ...], NDArray[Any]]]
"""Boxes of a `Raster`, each with its values."""

_BLOCK, _GDAL_CACHE_BYTES = 256, 1 << 26
_CHUNK = {"z": 32, "y": 256, "x": 256}
_OME_AXES = {axes.TIME: ("t", "time"), CHANNEL: ("c", "channel"), **{dim: (dim, "space") for dim in "zyx"}}
_GOLDEN_RATIO = 0.618  # as a step of hue, it keeps any number of colours apart


@dataclass(frozen=True)
class Raster:
    """What is to be written. Its axes are `channel` and then those of the placement."""

    name: str
    placement: Placement
    channels: int
    dtype: np.dtype[Any]
    missing: float
    """The value wherever nothing is predicted."""
    classes: Sequence[int] = ()
    """Of a mask."""

    @property
    def sizes(self) -> dict[str, int]:
        return {CHANNEL: self.channels, **self.placement.shape}

    def header(self, format: str) -> Mapping[str, Any]:
        """The source's, if that has this format."""
        return self.placement.header if self.placement.format == format else {}


@dataclass(frozen=True)
class ImageFormat:
    suffix: str
    write: Callable[[Raster, Tiles, Path], None]
    library: tuple[str, str] | None = None
    """The module that it needs, and the extra which installs that."""
    sides: Sequence[str] = (axes.TIME, "z", "y", "x")
    marks_missing: bool = False
    """Whether it can say which whole number means no data."""


def _geotiff(raster: Raster, tiles: Tiles, path: Path) -> None:
    import rasterio
    from rasterio.enums import Resampling
    from rasterio.windows import Window

    placement = raster.placement
    count, height, width = raster.sizes.values()
    profile = {"count": count, "height": height, "width": width, "dtype": raster.dtype, "nodata": raster.missing}
    profile |= {"tiled": True, "blockxsize": _BLOCK, "blockysize": _BLOCK, "compress": "deflate", "bigtiff": "if_safer"}
    if placement.format == "geotiff" and placement.affine:
        profile |= {"transform": rasterio.Affine(*placement.affine[0], *placement.affine[1]), "crs": placement.crs}
    with warnings.catch_warnings(), rasterio.Env(GDAL_CACHEMAX=_GDAL_CACHE_BYTES):
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        with rasterio.open(path, "w", driver="GTiff", **profile) as file:
            for (_, rows, columns), values in tiles:
                file.write(values, window=Window.from_slices(rows, columns))
            halvings = range(1, (max(height, width) // (2 * _BLOCK)).bit_length())
            file.build_overviews([2**level for level in halvings], Resampling.nearest)


def _nifti(raster: Raster, tiles: Tiles, path: Path) -> None:
    import nibabel

    header = raster.header("nifti")
    with _whole(raster, tiles, path) as values:
        volume = _arranged(values, list(raster.sizes), ["x", "y", "z", axes.TIME, CHANNEL])
        if header:  # its axes were turned when it was read
            volume = nibabel.orientations.apply_orientation(volume, np.array(header["undo"]))
        if axes.TIME not in raster.sizes:
            volume = volume[:, :, :, 0]
        if raster.channels == 1:
            volume = volume[..., 0]
        if len(header.get("shape", raster.placement.shape)) == 2 and volume.ndim == 3:
            volume = volume[:, :, 0]
        is_large = max(volume.shape) > np.iinfo(np.int16).max
        kind: Any = nibabel.Nifti2Image if header.get("version") == 2 or is_large else nibabel.Nifti1Image
        spacing = [raster.placement.spacing.get(dim, 1.0) for dim in "xyz"]
        image = kind(volume, None if header else np.diag([*spacing, 1]), dtype=raster.dtype)
        if header:
            image.header["pixdim"][1:4] = header["zooms"]
            image.header.set_xyzt_units(header["units"])
            image.header.set_qform(header["qform"], header["qform_code"])
            image.header.set_sform(header["sform"] and np.array(header["sform"]), header["sform_code"])
        if raster.classes:
            image.header.set_intent("label")
        image.to_filename(path)


def _ome_zarr(raster: Raster, tiles: Tiles, path: Path) -> None:
    """With the axes of the source, and its levels from the one that was read to the coarsest."""
    import zarr

    header, sizes = raster.header("ome_zarr"), raster.sizes
    described = dict(zip(header.get("dims", ()), header.get("axes", ()), strict=True))
    dims = [dim for dim in _OME_AXES if dim in {*described, "y", "x"} or sizes.get(dim, 1) > 1]
    named = [described.get(dim) or dict(zip(("name", "type"), _OME_AXES[dim], strict=True)) for dim in dims]
    levels = _pyramid(raster, dims)
    datasets = [{"path": str(n), "coordinateTransformations": level.transforms} for n, level in enumerate(levels)]
    attrs: dict[str, Any] = {"multiscales": [{"name": raster.name, "axes": named, "datasets": datasets}]}
    if raster.classes:
        colours = [{"label-value": int(own), "rgba": _rgba(own)} for own in raster.classes if own != raster.missing]
        attrs["image-label"] = {"colors": colours}
    layout: dict[str, Any] = {"chunk_key_encoding": {"name": "v2", "separator": "/"}}
    if str(header.get("version", "")) >= "0.5":
        group = zarr.create_group(path, zarr_format=3, attributes={"ome": {"version": "0.5", **attrs}})
        layout = {"dimension_names": [axis["name"] for axis in named]}
    else:
        for part in (attrs["multiscales"][0], attrs.get("image-label", {})):
            part["version"] = "0.4"
        group = zarr.create_group(path, zarr_format=2, attributes=attrs)
    layout |= {"dtype": raster.dtype, "fill_value": raster.missing}
    arrays = []
    for number, level in enumerate(levels):
        chunks = tuple(min(_CHUNK.get(dim, 1), length) for dim, length in zip(dims, level.shape, strict=True))
        arrays.append(group.create_array(str(number), shape=tuple(level.shape), chunks=chunks, **layout))
    for box, values in tiles:
        parts = dict(zip(sizes, box, strict=True))
        arrays[0][tuple(parts.get(dim, slice(None)) for dim in dims)] = _arranged(values, list(sizes), dims)
    for number in range(1, len(levels)):
        _thin_out(arrays[number - 1], levels[number].nearest_in(levels[number - 1]), arrays[number])


@dataclass(frozen=True)
class _Level:
    """One level of a pyramid. Along each axis, the centre of the cell `i` lies at `shift + i * scale`."""

    shape: list[int]
    scale: list[float]
    shift: list[float]

    @property
    def transforms(self) -> list[dict[str, Any]]:
        return [{"type": "scale", "scale": self.scale}, {"type": "translation", "translation": self.shift}]

    def nearest_in(self, finer: _Level) -> list[NDArray[np.int64]]:
        """Along each axis, the cell of a finer level that is nearest to each of its own. Of two, it is the first."""
        cells = []
        for axis, length in enumerate(self.shape):
            centres = self.shift[axis] + np.arange(length) * self.scale[axis]
            places = (centres - finer.shift[axis]) / finer.scale[axis]
            nearest = np.ceil(places.round(6) - 0.5).astype(np.int64)
            cells.append(nearest.clip(0, finer.shape[axis] - 1))
        return cells


def _pyramid(raster: Raster, dims: Sequence[str]) -> list[_Level]:
    header = raster.header("ome_zarr")

    def by_dim(values: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(header.get("dims", ()), values, strict=True))

    scales = by_dim(header.get("scale", ())) or raster.placement.spacing
    shifts = by_dim(header.get("translation", ()))
    finest = _Level(
        [raster.sizes.get(dim, 1) for dim in dims],
        [float(scales.get(dim, 1)) for dim in dims],
        [float(shifts.get(dim, 0)) for dim in dims],
    )
    levels = [finest]
    for outline in header.get("coarser", ()):
        lengths, scales, shifts = map(by_dim, outline)
        level = copy.deepcopy(finest)
        for axis, dim in enumerate(dims):
            if dim in ("z", "y", "x"):
                level.shape[axis], level.shift[axis] = lengths[dim], shifts[dim]
                is_stated = scales[dim] != finest.scale[axis]  # versions before 0.4 give no level a scale
                level.scale[axis] = scales[dim] if is_stated else finest.scale[axis] * finest.shape[axis] / lengths[dim]
        levels.append(level)
    return levels


def _thin_out(finer: Any, cells: Sequence[NDArray[np.int64]], coarser: Any) -> None:
    """Fill one zarr array, chunk by chunk, with some cells of another. Classes cannot be averaged."""
    starts = [range(0, length, step) for length, step in zip(coarser.shape, coarser.chunks, strict=True)]
    for corner in itertools.product(*starts):
        box = tuple(slice(start, start + step) for start, step in zip(corner, coarser.chunks, strict=True))
        coarser[box] = finer.oindex[tuple(along[part] for along, part in zip(cells, box, strict=True))]


def _tiff(raster: Raster, tiles: Tiles, path: Path) -> None:
    import tifffile

    dims = [dim for dim in _OME_AXES if dim in ("y", "x") or raster.sizes.get(dim, 1) > 1]
    metadata: dict[str, Any] = {"axes": "".join(_OME_AXES[dim][0] for dim in dims).upper()}
    if unit := raster.header("tiff").get("unit"):
        for dim, size in raster.placement.spacing.items():
            metadata |= {f"PhysicalSize{dim.upper()}": size, f"PhysicalSize{dim.upper()}Unit": unit}
    with _whole(raster, tiles, path) as values:
        planes, is_large = _arranged(values, list(raster.sizes), dims), values.nbytes > 1 << 31
        tifffile.imwrite(
            path, planes, bigtiff=is_large, ome=True, photometric="minisblack", compression="zlib", metadata=metadata
        )


def _png(raster: Raster, tiles: Tiles, path: Path) -> None:
    from PIL import Image

    with _whole(raster, tiles, path) as values:
        image = Image.fromarray(values[0])
        if sides := raster.header("picture").get("resized_from"):
            image = image.resize((sides["x"], sides["y"]), Image.Resampling.NEAREST)
        if image.mode == "L":  # the numbers stay, and can be told apart by eye
            image.putpalette([part for number in range(256) for part in (_rgba(number)[:3] if number else [0, 0, 0])])
        image.save(path)


FORMATS: dict[FormatName, ImageFormat] = {
    "geotiff": ImageFormat(".tif", _geotiff, ("rasterio", "geotiff"), ("y", "x"), marks_missing=True),
    "nifti": ImageFormat(".nii.gz", _nifti, ("nibabel", "nifti")),
    "ome_zarr": ImageFormat(".ome.zarr", _ome_zarr),
    "tiff": ImageFormat(".ome.tif", _tiff, ("tifffile", "images")),
    "png": ImageFormat(".png", _png, ("PIL", "images"), ("y", "x")),
}


@contextmanager
def _whole(raster: Raster, tiles: Tiles, path: Path) -> Iterator[NDArray[Any]]:
    with tempfile.TemporaryFile(dir=path.parent) as file:
        values = np.memmap(file, raster.dtype, "w+", shape=tuple(raster.sizes.values()))
        if raster.missing != 0:
            values[...] = raster.missing
        for box, part in tiles:
            values[box] = part
        yield values


def _arranged(values: NDArray[Any], given: Sequence[str], wanted: Sequence[str]) -> NDArray[Any]:
    """A view with other axes. Those that come or go have the length 1."""
    kept = [dim for dim in given if dim in wanted]
    values = values[tuple(slice(None) if dim in kept else 0 for dim in given)]
    values = values.transpose([kept.index(dim) for dim in wanted if dim in kept])
    return values[tuple(slice(None) if dim in kept else None for dim in wanted)]


def _rgba(number: int) -> list[int]:
    return [*(round(255 * part) for part in colorsys.hsv_to_rgb(number * _GOLDEN_RATIO % 1, 0.75, 1)), 255]
