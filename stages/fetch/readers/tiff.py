"""TIFF, OME-TIFF and ImageJ's stacks, strip by strip or tile by tile, through tifffile."""

from __future__ import annotations

import contextlib
import re
import struct
from collections.abc import Callable, Iterator
from typing import Any, Literal
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt

from pipeline import ArrayInfo, ConfigError, DataError, Entry, Storage, axes
from stages.sources import ranges
from stages.sources.placement import CHANNEL, Placement, sides_of
from stages.sources.reader import UNNAMED, Box, Contents, ImageReader, damaged, damaged_on

_AXES = {"T": axes.TIME, "C": CHANNEL, "S": CHANNEL, "Z": "z", "Y": "y", "X": "x"}
_TAGS_OF_MAPS = {33550, 33922, 34264, 34735, 42113}
"""The pixel's size, tie points, the transform, the projection, and GDAL's value for no data."""
_MOST_TAGS = 4096


class Tiff(ImageReader):
    """A TIFF image or stack. An OME-TIFF or one of ImageJ's has its axes, channels and spacing."""

    pages: Literal["z", "channel", "time"] | None = None
    """What the pages of a stack are, where the file does not say. By default z, with a warning."""
    series: NonNegativeInt | None = None
    """Which image of a file that has several, from 0."""
    level: NonNegativeInt = 0
    """Which level of a pyramid. 0 is the finest."""

    @classmethod
    def recognises(cls, head: bytes, name: str) -> bool:
        return bool(re.match(rb"II[*+]\x00|MM\x00[*+]", head))

    @contextlib.contextmanager
    def open(self, storage: Storage, entry: Entry) -> Iterator[Contents]:
        try:
            import imagecodecs  # noqa: F401  (tifffile finds it by itself)
            import tifffile
        except ImportError as error:
            raise ConfigError("TIFF needs tifffile", hint="pip install 'chunkline[images]'") from error
        with storage.open(entry.url, entry.size) as file, contextlib.ExitStack() as stack:
            with damaged_on(Exception):  # tifffile and each codec have errors of their own
                tiff = stack.enter_context(tifffile.TiffFile(file, name="image.tif", _multifile=False))
                pixels = self._ome_pixels(tiff)
                full, image = self._chosen(tiff)
                _check_whole(tiff, image, entry.size)
                dims, doubts = self._dims(image.axes)
                info = ArrayInfo(dims, tuple(image.shape), np.dtype(image.dtype), {})
                spacing, unit = _spacing(tiff, pixels)
            if len(tiff.series) > 1 and self.series is None:
                doubts.append("only the first of its images is read; `series` in `format` chooses one")
            arrays, names = {UNNAMED: info}, _channel_names(image, pixels)
            if CHANNEL in dims and len(set(names)) == info.shape[dims.index(CHANNEL)] and all(names):
                arrays[CHANNEL] = ArrayInfo((CHANNEL,), (len(names),), np.array(names).dtype, {})
            coarser = {dim: a / b for dim, a, b in zip(dims, full.shape, image.shape, strict=True)}
            sizes = [spacing.get(dim, 1.0) * coarser.get(dim, 1.0) for dim in "xyz"]
            affine = (np.eye(3, 4) * [*sizes, 0]).tolist() if spacing else None
            placement = Placement("tiff", sides_of(dims, info.shape), affine, header={"unit": unit} if unit else {})
            read_values = _reader(tiff, image, ranges.of_file(storage, entry))

            def read(name: str, box: Box) -> NDArray[Any]:
                with damaged_on(Exception):
                    return np.array(names)[box] if name == CHANNEL else read_values(box)

            yield Contents(arrays, read, doubts=doubts, placement=placement)

    def _chosen(self, tiff: Any) -> tuple[Any, Any]:
        """The image at its full resolution, and at `level`."""
        if (self.series or 0) >= len(tiff.series):
            raise DataError(f"it has {len(tiff.series)} images, so no series {self.series or 0}", field="format")
        levels = tiff.series[self.series or 0].levels
        if self.level >= len(levels):
            raise DataError(f"it has {len(levels)} levels, so no level {self.level}", field="format")
        return levels[0], levels[self.level]

    def _ome_pixels(self, tiff: Any) -> ElementTree.Element | None:
        images = ElementTree.fromstring(tiff.ome_metadata).findall("{*}Image/{*}Pixels") if tiff.is_ome else []
        pixels = images[self.series or 0] if (self.series or 0) < len(images) else None
        if pixels is not None and len({own.text for own in pixels.findall("{*}TiffData/{*}UUID")}) > 1:
            hint = "convert the set to one OME-TIFF with bfconvert, or to OME-Zarr with bioformats2raw"
            raise DataError("its planes lie in several files", hint=hint)
        return pixels

    def _dims(self, letters: str) -> tuple[tuple[str, ...], list[str]]:
        if not {"Y", "X"} <= set(letters):
            raise damaged("it holds no image")
        dims = tuple(_AXES.get(letter, self.pages or "z") for letter in letters)
        if len(set(dims)) < len(dims):
            hint = "say what its pages are with `pages` in `format`, or save it as an OME-TIFF with axes among TCZYX"
            raise DataError(f"its axes are {letters}, of which two would have one meaning", hint=hint)
        is_guess = self.pages is None and not set(letters) <= set(_AXES)
        doubt = (
            "its pages are taken for z; say what they are with `format: {use: tiff, pages: z}` (or channel, or time)"
        )
        return dims, [doubt] if is_guess else []


def is_a_map(source: ranges.Bytes) -> bool:
    """Whether a TIFF's first page has any tag of GeoTIFF. That decides which library is needed, so it uses none."""
    head = source(0, 16)
    order, is_big = "<" if head.startswith(b"II") else ">", b"+" in head[2:4]
    offset, counter, tag_bytes = ("8xQ", "Q", 20) if is_big else ("4xI", "H", 12)
    with contextlib.suppress(struct.error):  # its reader says what is wrong with it
        (start,) = struct.unpack_from(order + offset, head)
        (count,) = struct.unpack_from(order + counter, source(start, start + 8))
        start += struct.calcsize(counter)
        tags = source(start, start + min(count, _MOST_TAGS) * tag_bytes)
        return any(code in _TAGS_OF_MAPS for (code,) in struct.iter_unpack(f"{order}H{tag_bytes - 2}x", tags))
    return False


def _check_whole(tiff: Any, image: Any, size: int) -> None:
    """tifffile gives what it can find of a file that was cut short, and zeros for planes that it cannot."""
    planes = (tiff.imagej_metadata or {}).get("images", 0)
    promised = (tiff.shaped_metadata or [{}])[0].get("shape")
    full = tiff.series[0]
    is_short = planes * full.keyframe.size > full.size or (promised and np.prod(promised) > full.size)
    if image.dataoffset is not None:
        is_short = is_short or image.dataoffset + image.nbytes > size
    else:
        is_short = is_short or any(page is None for page in image.pages)
    last = tiff.pages.next_page_offset
    tiff.filehandle.seek(last or 0)
    if is_short or last is None or any(tiff.filehandle.read(tiff.tiff.offsetsize)):
        raise damaged("it is truncated: some of its planes are not there")


def _reader(tiff: Any, image: Any, source: ranges.Bytes) -> Callable[[Box], NDArray[Any]]:
    import zarr
    from zarr.storage import WrapperStore

    class InParts(WrapperStore[Any]):
        """Newer zarrs ask for some rows of a tile, where tifffile gives only whole ones."""

        async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
            whole = await super().get(key, prototype)
            return whole if whole is None or byte_range is None else whole[byte_range.start : byte_range.end]

    if image.dataoffset is not None:  # it lies uncompressed in one piece, which may be one strip of any size
        place = ranges.Strided.packed(image.dataoffset, np.dtype(image.dtype).newbyteorder(tiff.byteorder), image.shape)
        return lambda box: place.read(source, box)
    return lambda box: np.asarray(zarr.open_array(InParts(image.aszarr(level=0)), mode="r")[box])


def _spacing(tiff: Any, pixels: ElementTree.Element | None) -> tuple[dict[str, float], str]:
    """The size of a cell by axis, and its unit. Other files' resolution is that of a printer."""
    if pixels is not None:
        given = {dim: pixels.get(f"PhysicalSize{dim.upper()}") for dim in "xyz"}
        sizes = {dim: float(size) for dim, size in given.items() if size}
        return sizes, pixels.get("PhysicalSizeXUnit", "\N{MICRO SIGN}m") if sizes else ""
    if unit := (tiff.imagej_metadata or {}).get("unit"):
        across, down = tiff.pages.first.resolution
        return {"x": 1 / across, "y": 1 / down, "z": float(tiff.imagej_metadata.get("spacing", 1))}, str(unit)
    return {}, ""


def _channel_names(image: Any, pixels: ElementTree.Element | None) -> list[str]:
    if "S" in image.axes and image.keyframe.photometric.name in ("RGB", "YCBCR"):
        return list("RGBA"[: image.shape[image.axes.index("S")]])
    return [] if pixels is None else [channel.get("Name", "") for channel in pixels.findall("{*}Channel")]
