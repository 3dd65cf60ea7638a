"""Finding a source's files and reading their headers, each only once: they are noted in the cache."""

from __future__ import annotations

import glob
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import xarray as xr

from pipeline import ConfigError, DataError, Entry, Storage, StorageError, Surveyor, serial, urls
from stages.fetch import formats
from stages.fetch.header import Choices, Header, read_header
from stages.fetch.zarr_store import Zarr


@dataclass(frozen=True)
class File:
    entry: Entry
    header: Header
    template: xr.Dataset
    versions: Sequence[tuple[int, int, str]]
    """Ranges of rows, each with a version that changes when they may have."""

    @property
    def name(self) -> str:
        return urls.redact(self.entry.url)


def scan(patterns: Sequence[str], choices: Choices, surveyor: Surveyor, immutable: bool) -> list[File]:
    """The files that match, in natural order."""
    storage = surveyor.storage
    text = storage.read_if_present(surveyor.notes)
    notes = serial.loads(text) if text else {"headers": {}, "templates": {}}
    if immutable and "listing" in notes:
        return [File(Entry(**e), Header(**h), notes["templates"][h["template"]], v) for e, h, v in notes["listing"]]
    entries = list({entry.url: entry for pattern in patterns for entry in _match(storage, pattern)}.values())

    def look(entry: Entry) -> File:
        if (noted := notes["headers"].get(_identity(entry))) is None:
            return _read(storage, entry, choices)
        header = Header(**noted)
        return File(entry, header, notes["templates"][header.template], [(0, header.rows, _version(entry))])

    unseen = [entry for entry in entries if _identity(entry) not in notes["headers"]]
    with ThreadPoolExecutor(1 if urls.is_local(entries[0].url) else 16) as pool:
        try:
            fresh = dict(zip(unseen, pool.map(look, unseen), strict=True))
        except BaseException:
            pool.shutdown(cancel_futures=True)
            raise
    files = [fresh.get(entry) or look(entry) for entry in entries]
    if immutable or "listing" in notes or any(not entry.is_folder for entry in unseen):
        _note(files, surveyor, immutable)
    return files


def _match(storage: Storage, pattern: str) -> list[Entry]:
    web = urls.scheme(pattern) in ("http", "https")
    if web and not glob.has_magic(pattern) and pattern.endswith(".zarr") and formats.is_zarr(storage, pattern):
        return [Entry(pattern, 0, "", is_folder=True)]  # a web server need not admit to having folders
    if entries := storage.glob(pattern):
        return entries
    hint = "check the path; in a catalog a relative one starts at its folder, in --set at the working directory"
    raise ConfigError(f"nothing matches {urls.redact(pattern)}", hint=hint, field="url")


def _read(storage: Storage, entry: Entry, choices: Choices) -> File:
    with formats.naming(entry):
        form = formats.detect(storage, entry)
        with formats.READERS[form](storage, entry) as reader:
            try:
                header, template = read_header(reader, form, choices)
            except ConfigError as error:
                error.message = f"in {urls.redact(entry.url)}, {error.message}"
                raise
            except ValueError as error:  # xarray's, about axes that contradict each other
                raise DataError(str(error)) from error
            if not isinstance(reader, Zarr):
                return File(entry, header, template, [(0, header.rows, _version(entry))])
            if urls.scheme(entry.url) in ("http", "https"):
                warnings.warn(
                    f"{urls.redact(entry.url)} cannot be listed, so a changed chunk will go unnoticed",
                    stacklevel=1,
                )
                return File(entry, header, template, [(0, header.rows, "unlisted")])
            stored = next((old for old, new in header.renames.items() if new == header.axis), header.axis)
            names = [
                str(name)
                for name, var in template.variables.items()
                if header.axis in var.dims and name not in header.labels
            ]
            return File(
                entry,
                header,
                template,
                reader.chunk_versions({n: reader.arrays[n].dims.index(stored) for n in names}),
            )


def _version(entry: Entry) -> str:
    return f"{entry.size} {entry.version}"


def _identity(entry: Entry) -> str:
    return f"{urls.redact(entry.url)} {_version(entry)}"


def _note(files: Sequence[File], surveyor: Surveyor, immutable: bool) -> None:
    headers = {_identity(file.entry): vars(file.header) for file in files if not file.entry.is_folder}
    notes: dict[str, object] = {
        "headers": headers,
        "templates": {file.header.template: file.template for file in files},
    }
    if immutable:
        notes["listing"] = [[vars(file.entry), vars(file.header), file.versions] for file in files]
    try:
        surveyor.storage.write(surveyor.notes, serial.dumps(notes))
    except StorageError as error:  # a read-only cache can still be planned against
        warnings.warn(f"the files' headers will be read again next time: {error.message}", stacklevel=1)
