"""What a `fetch` stage notes in the cache, so that no file's header is read twice.

A header is noted under its file's name and version. Of an immutable source the listing is noted too, so that later
plans need not touch the source at all.
"""

from __future__ import annotations

import contextlib
import warnings
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import Entry, StorageError, Surveyor, serial, urls
from stages.fetch.file import File
from stages.fetch.header import Header, version_of
from stages.sources.reader import Reader

_FORMAT = 6
_OLDEST_LISTING_FORMAT = 4
"""An immutable source may be gone by now, so a listing from an earlier release must still serve."""
_BY_ROW = ("labels", "known", "keys")
_FEWEST_BYTES = 1 << 12


class Notes:
    """They are read once. A stage that is forced has none."""

    def __init__(self, surveyor: Surveyor) -> None:
        self._storage, self._url = surveyor.storage, surveyor.notes
        self._notes: dict[str, Any] = {}
        if not surveyor.forced and (text := self._storage.read_if_present(self._url)):
            with contextlib.suppress(ValueError, KeyError, TypeError):  # damaged notes are made again
                self._notes = serial.unseal(text)

    def forget_if_outdated(self) -> None:
        if self._notes.get("format") != _FORMAT:
            self._notes = {}

    def forget_unless_made_by(self, reader: Reader | None) -> None:
        """A reader that has settled on other options reads every file otherwise."""
        if self._notes.get("reader", {}) != _options(reader):
            self._notes = {}

    @property
    def units(self) -> str:
        """The digest of the units that the reader has found for itself; empty if it has not."""
        return str(self._notes.get("units", ""))

    @property
    def templates(self) -> Mapping[str, xr.Dataset]:
        """By their digests."""
        return dict(self._notes.get("templates", {}))

    @property
    def has_listing(self) -> bool:
        return "listing" in self._notes

    def settled(self, reader: Reader) -> Reader:
        """The reader with the options that it has settled on."""
        return type(reader).model_validate(self._notes["reader"])

    def header_of(self, entry: Entry) -> Header | None:
        note = self._note_on(entry)
        return _recalled(note) if note else None

    def axis_of(self, entry: Entry) -> str | None:
        """The sample axis that a file's header was read for; None if that is not noted."""
        return self._note_on(entry).get("axis")

    def version_of(self, entry: Entry) -> str:
        """That of all a file's rows."""
        return str(self._notes.get("versions", {}).get(identity(entry), ""))

    def drop(self, entry: Entry) -> None:
        del self._notes["headers"][identity(entry)]

    def listing(self, patterns: Sequence[str]) -> list[File]:
        """The files of an immutable source. The notes hold no password or signature, so those come from `patterns`.

        It is empty if none is noted, or if the files have moved with their project and are there to be listed again.
        """
        notes = self._notes
        if not self.has_listing or not _OLDEST_LISTING_FORMAT <= notes["format"] <= _FORMAT:
            return []
        whole_urls = {urls.identity(pattern): pattern for pattern in patterns}
        hosts = {_host(urls.redact(pattern)): _host(pattern) for pattern in patterns if "://" in pattern}
        names = notes.get("names") or [[fields["url"]] * 2 for fields, *_ in notes["listing"]]
        files = []
        for (fields, note, versions, split), (place, known_as) in zip(notes["listing"], names, strict=True):
            name, host = fields["url"], _host(fields["url"])
            entry = Entry(**{**fields, "url": whole_urls.get(name) or hosts.get(host, host) + name[len(host) :]})
            header = _recalled(note or self._note_on(entry))
            if urls.is_local(name) and (url := self._storage.url_named(place)) != name:
                if self._storage.exists(url):
                    return []
                entry = replace(entry, url=url)
            files.append(File(entry, known_as, header, notes["templates"][header.template], versions, split))
        return files

    def write(self, files: Sequence[File], reader: Reader | None, units: str, listing: Sequence[File] = ()) -> None:
        """Replace the notes. `files` are those whose versions tell of every change to them."""
        notes: dict[str, Any] = {
            "format": _FORMAT,
            "reader": _options(reader),
            "units": units,
            "headers": {identity(file.entry): _noted(file.header) for file in files},
            "versions": {identity(file.entry): file.versions[0][2] for file in files},
            "templates": {file.header.template: file.template for file in listing or files},
        }
        if listing:
            notes["listing"] = list(map(_listed, listing))
            notes["names"] = [[self._storage.name_in_keys(file.entry.url), file.known_as] for file in listing]
        try:
            self._storage.write(self._url, serial.seal(notes))
        except StorageError as error:  # a read-only cache can still be planned against
            warnings.warn(f"the files' headers will be read again next time: {error.message}", stacklevel=1)

    def _note_on(self, entry: Entry) -> Mapping[str, Any]:
        note: Mapping[str, Any] = self._notes.get("headers", {}).get(identity(entry), {})
        return note


def identity(entry: Entry) -> str:
    return f"{urls.identity(entry.url)} {version_of(entry)}"


def _host(url: str) -> str:
    return "/".join(url.split("/")[:3])


def _options(reader: Reader | None) -> dict[str, Any]:
    return reader.model_dump(mode="json", exclude_defaults=True) if reader else {}


def _listed(file: File) -> list[Any]:
    """A folder's header is noted here, as it may be nowhere else."""
    header = _noted(file.header) if file.entry.is_folder else None
    return [{**vars(file.entry), "url": file.name}, header, file.versions, file.split]


def _noted(header: Header) -> dict[str, Any]:
    """Its arrays with a value for each of many rows are compressed."""
    packed = {field: {name: _pack(own) for name, own in getattr(header, field).items()} for field in _BY_ROW}
    return vars(header) | packed


def _recalled(note: Mapping[str, Any]) -> Header:
    arrays = {field: {name: _unpack(own) for name, own in note.get(field, {}).items()} for field in _BY_ROW}
    return Header(**{**note, **arrays})


def _pack(values: NDArray[Any]) -> Any:
    if values.dtype == object:
        numbers = {text: number for number, text in enumerate(dict.fromkeys(values))}
        return {"texts": list(numbers), "numbers": _pack(np.fromiter(map(numbers.__getitem__, values), np.int32))}
    if values.nbytes < _FEWEST_BYTES:
        return values
    steps = np.ascontiguousarray(values)
    if values.dtype.kind == "i":  # times and counters go in even steps; a difference that overflows comes back too
        steps = steps.copy()
        np.subtract(values[1:], values[:-1], out=steps[1:])
    return {"dtype": values.dtype.str, "zlib": np.frombuffer(zlib.compress(steps.view(np.uint8).data, 1), np.uint8)}


def _unpack(note: Any) -> NDArray[Any]:
    if isinstance(note, np.ndarray):
        return note
    if "texts" in note:
        return np.asarray(np.array(note["texts"], object)[_unpack(note["numbers"])])
    steps = np.frombuffer(zlib.decompress(note["zlib"]), note["dtype"])
    return np.cumsum(steps, dtype=steps.dtype.type) if steps.dtype.kind == "i" else steps.copy()
