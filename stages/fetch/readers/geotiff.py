"""GeoTIFF and COG, window by window, through rasterio."""

from __future__ import annotations

import contextlib
import functools
import io
import math
from collections.abc import Iterator
from typing import IO, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PrivateAttr

from pipeline import ArrayInfo, ConfigError, DataError, Entry, PipelineError, Storage, urls
from stages.sources.placement import CHANNEL, Placement
from stages.sources.reader import UNNAMED, Box, Contents, ImageReader, damaged

# GDAL would keep decoded blocks in a twentieth of the memory, and look for files beside this one, which no key covers.
_GDAL = {"GDAL_CACHEMAX": 1 << 26, "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR"}
_REMOTE_NAME = "image.tif"


class GeoTiff(ImageReader):
    """A map image, with its scale applied and NaN where it has no data. Bands without names are numbered from 1."""

    overview: NonNegativeInt = 0
    """Which of the file's smaller copies to read, from 1. With 0, the full resolution. Those copies may be averages, so
    a mask that `kinds` declares takes the nearest values of its full resolution instead."""

    _is_mask: bool = PrivateAttr(default=False)

    def for_masks(self) -> Self:
        if not self.overview:
            return self
        reader = self.model_copy()
        reader._is_mask = True
        return reader

    @contextlib.contextmanager
    def open(self, storage: Storage, entry: Entry) -> Iterator[Contents]:
        with _datasets(storage, entry, self.overview, self._is_mask) as (dataset, source):
            stored = np.dtype("complex64" if dataset.dtypes[0] == "complex_int16" else dataset.dtypes[0])
            attrs = {"units": dataset.units[0]} if dataset.units[0] and len(set(dataset.units)) == 1 else {}
            # One `Packing` says neither a mask nor a scale for each band, so those are applied here.
            flags = {flag.name for flag in dataset.mask_flag_enums[0]}
            has_mask = "per_dataset" in flags and "nodata" not in flags
            is_unpacked = has_mask or len(set(zip(dataset.scales, dataset.offsets, strict=True))) > 1
            dtype = np.result_type(stored, np.float32) if is_unpacked else stored
            attrs |= {} if is_unpacked else _packing(dataset)
            bands = _band_names(dataset)

            def read(name: str, box: Box) -> NDArray[Any]:
                if name == CHANNEL:
                    return bands[box]
                numbers = list(range(box[0].start + 1, box[0].stop + 1))
                sides = zip(box[1:], source.shape, dataset.shape, strict=True)
                window = tuple((part.start * full / own, part.stop * full / own) for part, full, own in sides)
                shape = tuple(part.stop - part.start for part in box)
                values = source.read(numbers, window=window, out_shape=shape, masked=is_unpacked)
                if not is_unpacked:
                    return np.asarray(values)
                if "alpha" in flags:  # GDAL masks every band but the alpha band itself
                    values[:, source.read_masks(1, window=window, out_shape=shape[1:]) == 0] = np.ma.masked
                scales, offsets = (np.array(own)[box[0], None, None] for own in (dataset.scales, dataset.offsets))
                return np.asarray((values * scales + offsets).astype(dtype).filled(np.nan))

            arrays = {
                UNNAMED: ArrayInfo((CHANNEL, "y", "x"), (dataset.count, *dataset.shape), dtype, attrs),
                CHANNEL: ArrayInfo((CHANNEL,), bands.shape, bands.dtype, {}),
            }
            doubts = ["it is placed by control points, which are not kept"] if dataset.gcps[0] else []
            yield Contents(arrays, read, doubts=doubts, placement=_placement(dataset))


def _packing(dataset: Any) -> dict[str, Any]:
    attrs = {} if dataset.nodata is None or math.isnan(dataset.nodata) else {"_FillValue": dataset.nodata}
    scale, offset = dataset.scales[0], dataset.offsets[0]
    return attrs if (scale, offset) == (1, 0) else attrs | {"scale_factor": scale, "add_offset": offset}


def _band_names(dataset: Any) -> NDArray[Any]:
    names = dataset.descriptions
    return np.array(names) if all(names) and len(set(names)) == len(names) else np.arange(1, dataset.count + 1)


def _placement(dataset: Any) -> Placement:
    transform, crs = dataset.transform, dataset.crs
    affine = None if transform.is_identity else [list(transform[:3]), list(transform[3:6])]
    code = crs.to_authority(confidence_threshold=100) if crs else None
    projection = ":".join(code) if code else crs.to_wkt() if crs else None
    return Placement("geotiff", {"y": dataset.height, "x": dataset.width}, affine, projection)


@contextlib.contextmanager
def _datasets(storage: Storage, entry: Entry, overview: int, is_mask: bool) -> Iterator[tuple[Any, Any]]:
    """The image at that overview, and the one that its values are taken from."""
    try:
        import rasterio
    except ImportError as error:
        raise ConfigError("GeoTIFF needs rasterio", hint="pip install 'chunkline[geotiff]'") from error
    failures: list[PipelineError] = []

    def opener(path: str, mode: str = "rb") -> IO[bytes]:
        if path != _REMOTE_NAME:
            raise FileNotFoundError(path)
        return _Watched(storage.open(entry.url, entry.size), failures)

    where = {"fp": entry.url} if urls.is_local(entry.url) else {"fp": _REMOTE_NAME, "opener": opener}
    open_file = functools.partial(rasterio.open, driver="GTiff", **where)
    try:
        with rasterio.Env(**_GDAL):
            if overview:
                with open_file() as full:
                    if (count := len(full.overviews(1))) < overview:
                        hint = "lower `overview`, or add some with gdaladdo"
                        raise DataError(f"it has {count} overviews, so no overview {overview}", hint=hint)
            with (
                open_file(**({"overview_level": overview - 1} if overview else {})) as dataset,
                open_file(OVERVIEW_LEVEL="NONE") if is_mask else contextlib.nullcontext(dataset) as source,
            ):
                yield dataset, source
    except rasterio.errors.RasterioError as error:
        raise damaged(f"GDAL cannot read it: {error.__cause__ or error}") from error
    finally:
        if failures:
            raise failures[0]


class _Watched(io.BytesIO):
    """A remote file. GDAL would take a request that fails for the file's end, so the error is kept for afterwards."""

    def __init__(self, file: IO[bytes], failures: list[PipelineError]) -> None:
        self._file, self._failures = file, failures

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def tell(self) -> int:
        return self._file.tell()

    def read(self, size: int | None = -1) -> bytes:
        try:
            return b"" if self._failures else self._file.read(-1 if size is None else size)
        except FileNotFoundError:
            self._failures.append(DataError("it has gone since the run was planned", hint="run again"))
        except PipelineError as error:
            self._failures.append(error)
        return b""
