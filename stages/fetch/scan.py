"""Finding a source's files and reading their headers, each only once: they are noted in the cache."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import DataError, Entry, Listing, Storage, StorageError, Surveyor, axes, serial, urls
from stages.fetch import formats, packed
from stages.fetch.declare import Choices
from stages.fetch.decoded import INDEPENDENT_AXES, DecodedFile, opened
from stages.fetch.header import Header, read_header, version_of
from stages.fetch.images.patterns import matching
from stages.fetch.readers import anemoi, ome_zarr
from stages.fetch.readers.tables import Table
from stages.sources.files import beside, expand, match, naming
from stages.sources.reader import ImageReader, Reader, Version

_NOTES_FORMAT = 6
_OLDEST_LISTING_FORMAT = 4


@dataclass(frozen=True)
class File:
    entry: Entry
    known_as: str
    """Its name in keys, which a move does not change."""
    header: Header
    template: xr.Dataset
    versions: Sequence[Version]
    split: str = ""
    """The split that `url` puts it in."""
    listings: Mapping[str, Listing] = field(default_factory=dict)
    """Of the arrays of a chunked store."""
    written: NDArray[np.bool_] | None = None
    """For each row of such a store, whether any chunk of it is there."""

    @cached_property
    def name(self) -> str:
        return urls.identity(self.entry.url)

    def versions_of(self, rows: range | NDArray[np.int64]) -> list[str]:
        """The versions that cover some rows. A zarr group has one for each chunk, so they are searched."""
        if len(self.versions) == 1:
            return [self.versions[0][2]]
        covering: set[int] = set()
        lows, highs = np.array([[rows[0]], [rows[-1]]]) if isinstance(rows, range) else (rows, rows)
        for length, (starts, numbers) in self._by_length.items():
            firsts, stops = np.searchsorted(starts, lows - length, "right"), np.searchsorted(starts, highs, "right")
            for first, stop in set(zip(firsts.tolist(), stops.tolist(), strict=True)):
                covering.update(numbers[first:stop].tolist())
        return [self.versions[number][2] for number in sorted(covering)]

    @cached_property
    def _by_length(self) -> dict[int, NDArray[np.int64]]:
        groups: dict[int, list[tuple[int, int]]] = {}
        for number, (start, stop, _) in enumerate(self.versions):
            if stop > start:
                groups.setdefault(stop - start, []).append((start, number))
        return {length: np.array(sorted(pairs)).T.copy() for length, pairs in groups.items()}


@dataclass(frozen=True)
class Scanner:
    surveyor: Surveyor
    choices: Choices
    reader: Reader | None
    immutable: bool
    units: str = ""
    """A digest of the units, where the reader has found its own."""
    in_keys: Mapping[Entry, Entry] = field(default_factory=dict)
    """What stands for each listed entry."""

    def scan(self, patterns: Mapping[str, Sequence[str]]) -> tuple[list[File], Reader | None]:
        """The files that match each split's patterns, in natural order, and the reader as it settled on them."""
        storage = self.surveyor.storage
        text = None if self.surveyor.forced else storage.read_if_present(self.surveyor.notes)
        notes: dict[str, Any] = {}
        with contextlib.suppress(ValueError, KeyError, TypeError):  # damaged notes are made again
            notes = serial.unseal(text) if text else {}
        # An immutable source may be gone by now, so a listing from an earlier release must still serve.
        is_noted = self.immutable and "listing" in notes and _OLDEST_LISTING_FORMAT <= notes["format"] <= _NOTES_FORMAT
        if is_noted and (files := _recall(storage, notes, [own for group in patterns.values() for own in group])):
            return files, self.reader and type(self.reader).model_validate(notes["reader"])
        if notes.get("format") != _NOTES_FORMAT:
            notes = {"headers": {}, "templates": {}}
        splits, gathered = self._list(patterns)
        reader = self.reader
        keyed = list(reader.in_keys(storage, list(splits)) if reader and gathered else storage.in_keys(splits))
        units = serial.digest(list(map(_identity, keyed))) if gathered else ""
        if reader and gathered:
            known = notes.get("units") == units
            reader = type(reader).model_validate(notes["reader"]) if known else reader.settle(storage, list(splits))
        settled = replace(self, reader=reader, units=units, in_keys=dict(zip(splits, keyed, strict=True)))
        if notes.get("reader", {}) != _options(reader):  # it has settled otherwise, and reads every file otherwise
            notes = {"headers": {}, "templates": {}}
        by_entry: dict[Entry, File] = {}
        try:
            settled._look(list(splits), notes, by_entry)
        except BaseException:  # one bad file among thousands, or Ctrl-C, must not cost the others' headers
            if not self.surveyor.forced and any(_identity(entry) not in notes["headers"] for entry in by_entry):
                replace(settled, immutable=False)._note(list(by_entry.values()))
            raise
        files = [replace(by_entry[entry], split=split) if split else by_entry[entry] for entry, split in splits.items()]
        fresh = any(
            settled._is_versioned(f.entry) and notes["headers"].get(_identity(f.entry), {}).get("axis") != f.header.axis
            for f in files
        )
        if fresh or notes.get("units", "") != units or self.immutable or "listing" in notes:
            settled._note(files)
        return files, reader

    def _list(self, patterns: Mapping[str, Sequence[str]]) -> tuple[dict[Entry, str], bool]:
        """Each file's split, and whether the files are the reader's own units."""
        storage = self.surveyor.storage
        gathered = False
        splits: dict[Entry, str] = {}
        for split, of_split in patterns.items():
            units = [self.reader.units(storage, pattern) if self.reader else None for pattern in of_split]
            if gathered := None not in units:
                entries = [entry for matched in units for entry in matched or ()]
            else:
                entries = expand(storage, [e for pattern in of_split for e in match(storage, pattern)])
                entries = matching(entries, self.choices.patterns) if self.choices.patterns else entries
            for entry in entries:
                if splits.setdefault(entry, split) != split:
                    raise DataError(f"{urls.redact(entry.url)} is in both '{splits[entry]}' and '{split}'", field="url")
        return splits, gathered

    def _is_versioned(self, entry: Entry) -> bool:
        """Whether a listing tells of every change to it, so that its header can be noted."""
        return not entry.is_folder or bool(self.units)

    def _look(self, entries: Sequence[Entry], notes: Mapping[str, Any], files: dict[Entry, File]) -> None:
        """Fill `files`, from the notes where they can."""
        templates = dict(notes["templates"])  # one for all alike files: it may hold a land mask

        def read(along: str | None, entry: Entry) -> None:
            file = self._read(entry, along, mixed=len(entries) > 1)
            files[entry] = replace(file, template=templates.setdefault(file.header.template, file.template))

        for entry in entries:
            if not (noted := notes["headers"].get(_identity(entry))):
                continue
            header, version = packed.recalled(noted), notes.get("versions", {}).get(_identity(entry))
            if _sources_stand(self.surveyor.storage, entry, header) and version == self._version(entry, header):
                whole = [(0, header.rows, version)]
                files[entry] = File(entry, self.in_keys[entry].url, header, templates[header.template], whole)
            else:
                del notes["headers"][_identity(entry)]
        _each([entry for entry in entries if entry not in files], partial(read, self.choices.along))
        if self.choices.along is None:  # a file of static fields, such as a land mask, would prefer an axis of the grid
            wishes = dict.fromkeys(files[entry].header.preferred for entry in entries)
            axis = next(filter(wishes.__contains__, (*INDEPENDENT_AXES, axes.TIME, *filter(None, wishes))), "")
            _each([entry for entry in entries if files[entry].header.axis != axis], partial(read, axis))

    def _read(self, entry: Entry, along: str | None, mixed: bool) -> File:
        storage = self.surveyor.storage
        form = ""
        if self.reader is None:
            with naming(entry):
                form = formats.detect(storage, entry)
            if form == "anemoi" and anemoi.DATA in (self.choices.variables or ()):
                form = "zarr"  # its one array is asked for as it is stored
            if form == "ome_zarr" and _asks_for_arrays(self.choices):
                form = "zarr"
            is_alone = not (mixed or self.choices.patterns)
            if form == "ome_zarr" and is_alone and ome_zarr.is_also_plain_zarr(storage, entry.url):
                form = "zarr"
                advice = "add `format: ome_zarr` to read it as an image, or `format: zarr` to keep it so"
                warnings.warn(f"{urls.redact(entry.url)} has one level, and is read as arrays; {advice}", stacklevel=1)
        elif mixed and not entry.is_folder and not self.units:
            # Arrays often come with a table of labels, and `format` can be meant for only one of the two.
            with contextlib.suppress(DataError):
                form = formats.detect(storage, entry)
            tabular = form and isinstance(formats.reader_named(form), Table)
            other_kind = (
                not tabular if isinstance(self.reader, Table) else tabular and entry.url.endswith((".csv", ".json"))
            )
            if isinstance(self.reader, ImageReader) and formats.is_other_image(form, self.reader):
                other_kind = True
            form = form if other_kind else ""
        reader = reader_of(form, self.reader)
        known_as = self.in_keys[entry].url
        with naming(entry):
            entry = reader.pinned(storage, entry)
        if self.immutable and not self._is_versioned(entry):  # nothing shows that a copy of it holds the same
            known_as = storage.name_in_keys(entry.url)
        with opened(reader, storage, entry, self.choices, along) as decoded:
            header, template = read_header(decoded, form, along)
            header = _with_first_name(header, entry.url, storage.name_in_keys(entry.url))
            file = File(entry, known_as, header, template, self._versions(entry, decoded, header, template))
            if (store := decoded.contents.store) is None:
                return file
            written = store.written_rows(decoded.row_axes(header.axis, template, header.labels), header.rows)
            return replace(file, listings=store.listings, written=written)

    def _versions(self, entry: Entry, decoded: DecodedFile, header: Header, template: xr.Dataset) -> Sequence[Version]:
        if self._is_versioned(entry):
            return [(0, header.rows, self._version(entry, header))]
        if self.immutable:  # a public archive may have millions of chunks
            return [(0, header.rows, "immutable")]
        if decoded.contents.versions:
            return decoded.contents.versions(decoded.row_axes(header.axis, template, header.labels))
        listed = self.surveyor.storage.walk(entry.url)
        pairs = zip(listed, self.surveyor.storage.in_keys(listed, entry.url), strict=True)
        return [(0, header.rows, serial.digest([[e.url[len(entry.url) :], version_of(own)] for e, own in pairs]))]

    def _version(self, entry: Entry, header: Header) -> str:
        """The one version of all a file's rows, which covers the files that it points at."""
        storage, sources = self.surveyor.storage, dict(header.sources)
        for path in sources:
            if urls.is_local(url := beside(entry.url, path)) and storage.exists(url):
                sources[path] = version_of(next(storage.in_keys([storage.stat(url)])))
        behind = f" {serial.digest(sorted(sources.items()))}" if sources else ""
        return version_of(self.in_keys.get(entry, entry)) + behind

    def _note(self, files: Sequence[File]) -> None:
        notes: dict[str, Any] = {
            "format": _NOTES_FORMAT,
            "reader": _options(self.reader),
            "units": self.units,
            "headers": {_identity(f.entry): packed.noted(f.header) for f in files if self._is_versioned(f.entry)},
            "versions": {_identity(f.entry): f.versions[0][2] for f in files if self._is_versioned(f.entry)},
            "templates": {file.header.template: file.template for file in files},
        }
        if self.immutable:
            notes["listing"] = [
                [
                    {**vars(f.entry), "url": f.name},
                    packed.noted(f.header) if f.entry.is_folder else None,
                    f.versions,
                    f.split,
                ]
                for f in files
            ]
            notes["names"] = [[self.surveyor.storage.name_in_keys(f.entry.url), f.known_as] for f in files]
        try:
            self.surveyor.storage.write(self.surveyor.notes, serial.seal(notes))
        except StorageError as error:  # a read-only cache can still be planned against
            warnings.warn(f"the files' headers will be read again next time: {error.message}", stacklevel=1)


def reader_of(form: str, named: Reader | None) -> Reader:
    return formats.reader_named(form) if form or named is None else named


def unchanged(storage: Storage, entry: Entry) -> bool:
    return entry.is_folder or version_of(storage.stat(entry.url)) == version_of(entry)


def _with_first_name(header: Header, url: str, name: str) -> Header:
    """A label may be the file's path, as that of a system of atoms is. It stays as it was before the project moved."""
    if name == url or not urls.is_local(url):
        return header
    labels = dict(header.labels)
    for label, values in header.labels.items():
        if values.size and str(values[0]).startswith(url):
            labels[label] = np.array([name + t[len(url) :] if t.startswith(url) else t for t in values.tolist()], str)
    return replace(header, labels=labels)


def _asks_for_arrays(choices: Choices) -> bool:
    """Whether fields speak of a pyramid's arrays as they are stored, whose names are numbers such as `0` or `s0`."""
    return bool(choices.dims or choices.along or any(re.fullmatch(r"s?\d+", name) for name in choices.variables or ()))


def _options(reader: Reader | None) -> dict[str, Any]:
    return reader.model_dump(mode="json", exclude_defaults=True) if reader else {}


def _recall(storage: Storage, notes: Mapping[str, Any], patterns: Sequence[str]) -> list[File]:
    """The noted listing. It holds no password or signature, so those come from the patterns.

    It is empty if the files have moved with their project, and are there to be listed again.
    """
    whole = {urls.identity(pattern): pattern for pattern in patterns}
    hosts = {"/".join(urls.redact(p).split("/")[:3]): "/".join(p.split("/")[:3]) for p in patterns if "://" in p}
    files = []
    names = notes.get("names") or [[fields["url"]] * 2 for fields, *_ in notes["listing"]]
    for (fields, noted, versions, split), (place, known_as) in zip(notes["listing"], names, strict=True):
        name, host = fields["url"], "/".join(fields["url"].split("/")[:3])
        entry = Entry(**{**fields, "url": whole.get(name) or hosts.get(host, host) + name[len(host) :]})
        header = packed.recalled(noted or notes["headers"][_identity(entry)])
        if urls.is_local(name) and (url := storage.url_named(place)) != name:
            if storage.exists(url):
                return []
            entry = replace(entry, url=url)
        files.append(File(entry, known_as, header, notes["templates"][header.template], versions, split))
    return files


def _each(entries: Sequence[Entry], read: Callable[[Entry], None]) -> None:
    if not entries or urls.is_local(entries[0].url):
        for entry in entries:
            read(entry)
        return
    pool = ThreadPoolExecutor(16)
    try:
        list(pool.map(read, entries))
    finally:
        pool.shutdown(cancel_futures=True)


def _sources_stand(storage: Storage, entry: Entry, header: Header) -> bool:
    for path, version in header.sources.items():
        try:
            source = storage.stat(beside(entry.url, path))
        except FileNotFoundError:
            source = Entry("", 0, "")
        if version_of(source) != version:
            return False
    return True


def _identity(entry: Entry) -> str:
    return f"{urls.identity(entry.url)} {version_of(entry)}"
