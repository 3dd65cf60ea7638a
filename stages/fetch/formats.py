"""From a file's content to the name of its format, and from that name to its reader."""

from __future__ import annotations

import codecs
import contextlib
import functools
import importlib.metadata
import re
import warnings
import zlib
from typing import Any

from pipeline import DataError, Entry, Storage, urls
from stages.fetch.readers import anemoi, ome_zarr
from stages.fetch.readers.geotiff import GeoTiff
from stages.fetch.readers.grib import Grib
from stages.fetch.readers.hdf5 import NetCDF4
from stages.fetch.readers.icechunk import Icechunk
from stages.fetch.readers.idx import Idx
from stages.fetch.readers.kerchunk import Kerchunk
from stages.fetch.readers.matlab import Matlab
from stages.fetch.readers.netcdf3 import NetCDF3
from stages.fetch.readers.nifti import Nifti
from stages.fetch.readers.npy import Npy, Npz
from stages.fetch.readers.picture import Picture
from stages.fetch.readers.pytorch import Torch
from stages.fetch.readers.tables import Csv, Json
from stages.fetch.readers.tiff import Tiff, is_a_map
from stages.fetch.readers.zarr_group import Zarr
from stages.sources.files import ICECHUNK, file_name, is_zarr, other_store, zarr_attrs
from stages.sources.ranges import GZIP, of_file
from stages.sources.reader import Reader, unread

_BINARY: dict[str, type[Reader]] = {"netcdf3": NetCDF3, "matlab": Matlab, "netcdf4": NetCDF4, "npy": Npy, "npz": Npz}
_BINARY |= {"torch": Torch, "idx": Idx, "grib": Grib}
_TEXT: dict[str, type[Reader]] = {"kerchunk": Kerchunk, "json": Json, "csv": Csv}
_STORES: dict[str, type[Reader]] = {"zarr": Zarr, "anemoi": anemoi.Anemoi, "icechunk": Icechunk}
_STORES |= {"ome_zarr": ome_zarr.OmeZarr}
_IMAGES: dict[str, type[Reader]] = {"nifti": Nifti, "tiff": Tiff, "geotiff": GeoTiff, "picture": Picture}
_UNPACKS = (Npy, Idx, Json, Csv, Nifti)
_HEAD = 4096
_WORLD_FILES = (".tfw", ".tifw", ".pgw", ".jgw", ".wld")
_FOREIGN = {
    rb".{128}DICM": "a DICOM image",
    rb"NRRD000": "an NRRD volume",
    rb".{208}MAP [\x44\x11][\x41\x44\x11]\x00\x00": "an MRC volume",
    rb"\x00\x00\x00\x0cjP  ": "a JPEG 2000 image",
    rb"GIF8[79]a.{0,16}\x00": "a GIF image",
    rb"RIFF....(WAVE|WEBP|AVI )": "a WAV, WebP or AVI file",
    rb"SIMPLE  = ": "a FITS file",
    rb"\x0e\x03\x13\x01": "an HDF4 file",
    rb"BUFR...[\x02-\x04]": "a BUFR file",
    rb"PAR1\x15": "a Parquet table",
    rb"ARROW1\x00\x00": "an Arrow or Feather table",
    rb"SQLite format 3\x00": "an SQLite database or GeoPackage",
    rb"PK\x03\x04.{26}(\[Content_Types\]\.xml|_rels/|docProps/|xl/)|\xd0\xcf\x11\xe0": "an Excel or Office file",
    rb"\x00\x00\x27\x0a\x00{20}": "a shapefile",
    rb"LASF.{0,16}\x00": "a LAS point cloud",
    rb"root\x00": "a ROOT file",
    rb"\s*(<\?xml[^>]*>\s*)?(<!--.*?-->\s*)?<VTKFile|# vtk DataFile": "a VTK file",
    rb"\s*<\?xml.{0,300}<Xdmf": "an XDMF file",
    rb"\$MeshFormat": "a Gmsh mesh",
    rb"ply\r?\nformat ": "a PLY mesh",
    ICECHUNK: "part of an Icechunk repository",
}
_ARCHIVES = {
    rb".{257}ustar[\x00 ]": "a tar archive",
    rb"BZh\d1AY&SY": "compressed with bzip2",
    rb"\xfd7zXZ\x00": "compressed with xz",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd",
    rb"7z\xbc\xaf": "a 7-Zip archive",
}
_UNKNOWN_HINT = "download it again, narrow `url` to leave it out, or name its reader with `format`"


def detect(storage: Storage, entry: Entry) -> str:
    """The name of the reader for a file."""
    if entry.is_folder:
        return _detect_store(storage, entry.url)
    head = storage.read(entry.url, 0, min(entry.size, _HEAD)) if entry.size else b""
    if len(head) > _HEAD:
        raise DataError("its server does not honour range requests", hint="download the file, and fetch the copy")
    name, zipped = file_name(entry.url), head.startswith(GZIP)
    if zipped:
        with contextlib.suppress(zlib.error):
            head = zlib.decompressobj(wbits=31).decompress(head, _HEAD)
    if not head:
        raise DataError("it is empty", hint=_UNKNOWN_HINT)
    # Text is the least certain, so other packages' readers are asked before it. They may also take over images.
    foreign = _foreign(head)
    if name.lower().endswith(_WORLD_FILES):
        foreign = unread("a world file", "put it into its image, as with `gdal_translate in.png out.tif`")
    images = {form: reader for form, reader in _IMAGES.items() if reader.recognises(head, name)}
    first, last = ({}, images) if foreign or images else (_BINARY, _TEXT)
    for readers in (lambda: first, _plugins, lambda: last):
        for form, reader in readers().items():
            if reader.recognises(head, name):
                if zipped and form in _BINARY | _IMAGES and reader not in _UNPACKS:
                    raise DataError(f"it is gzipped {form}, which cannot be read in parts", hint="gunzip it")
                return "geotiff" if reader is Tiff and is_a_map(of_file(storage, entry)) else form
    raise foreign or _unknown(head, entry.url)


def _detect_store(storage: Storage, url: str) -> str:
    try:
        attrs = zarr_attrs(storage, url)
    except ValueError:  # the reader of zarr says what is wrong with it
        return "zarr"
    if anemoi.variable_names(attrs):
        return "anemoi"
    if ome_zarr.is_ome(attrs):
        return "ome_zarr"
    if attrs or is_zarr(storage, url):
        return "zarr"
    return other_store(storage, url) or "zarr"


def _unknown(head: bytes, url: str) -> DataError:
    """The error for a file that no reader has recognised."""
    is_markup = head.lstrip(codecs.BOM_UTF8 + b" \t\r\n").startswith(b"<")
    if is_markup and re.search(rb"<html|<!doctype html|<error\b", head[:1024], re.I):
        return DataError("it is a web page, such as a login or an error, and not data", hint=_UNKNOWN_HINT)
    if root := re.match(rb"\s*<\?xml.*?<([A-Za-z][\w:.-]*)", head, re.S):
        return unread(f"XML with the root <{root[1].decode()}>")
    if head[:1] == b"\x80" and head[1:2] in b"\x02\x03\x04\x05":
        return DataError("it is a pickle, which can run any code", hint="where you trust it, save it with np.savez")
    if head.startswith(b"PK\x03\x04"):
        return DataError("it is a zip file", hint=f"unpack it, or write zip://::{urls.redact(url)}")
    hint = (
        f'if it should be of a known format, {_UNKNOWN_HINT}; to add a reader, see "Your own format" in docs/sources.md'
    )
    return DataError(f"its format is not known (it starts with {head[:12]!r})", hint=hint)


def _foreign(head: bytes) -> DataError | None:
    """The error for a format that its first bytes show, and that no built-in reader is for."""
    for signature, form in _FOREIGN.items():
        if re.match(signature, head, re.S):
            return unread(form)
    for signature, form in _ARCHIVES.items():
        if re.match(signature, head, re.S):
            return unread(form, "unpack it")
    return None


def is_image(form: str) -> bool:
    return form in _IMAGES or form == "ome_zarr"


def is_other_image(form: str, named: Reader) -> bool:
    """Whether a file is an image that the named reader is not for, as a PNG mask beside a GeoTIFF is."""
    kinds = (Tiff, GeoTiff) if "tiff" in form else _IMAGES.get(form)  # either of those two reads any TIFF
    return kinds is not None and not isinstance(named, kinds)


def reader_named(form: str) -> Reader:
    built_in: dict[str, type[Reader]] = {**_BINARY, **_IMAGES, **_TEXT, **_STORES}
    reader: Reader = (built_in.get(form) or _plugins()[form])()
    return reader


def reader_of(form: str, named: Reader | None) -> Reader:
    """The reader of a file whose header has this `format`. `named` is the one that `format` on fetch gives."""
    return reader_named(form) if form or named is None else named


@functools.cache
def _plugins() -> dict[str, Any]:
    """The readers of other packages and of the fields, by name."""
    readers = {}
    for point in importlib.metadata.entry_points(group=f"chunkline.{Reader.entry_points}"):
        if point.value.startswith("stages.fetch."):
            continue
        try:
            readers[point.name] = point.load()
        except ImportError as error:
            warnings.warn(f"the reader '{point.name}' cannot be loaded: {error}", stacklevel=1)
    return readers
