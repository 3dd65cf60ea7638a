"""Finding a source's files and reading their headers, each only once: they are noted in the cache."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import xarray as xr

from pipeline import DataError, Entry, Storage, Surveyor, axes, serial, urls
from stages.fetch.choosing import Chooser
from stages.fetch.declare import Choices
from stages.fetch.decoded import INDEPENDENT_AXES, DecodedFile, opened
from stages.fetch.file import File
from stages.fetch.formats import reader_of
from stages.fetch.header import Header, read_header, version_of
from stages.fetch.images.patterns import matching
from stages.fetch.notes import Notes, identity
from stages.sources.files import beside, expand, match, naming
from stages.sources.reader import Reader, Version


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
        notes = Notes(self.surveyor)
        if self.immutable and (files := notes.listing([own for group in patterns.values() for own in group])):
            return files, self.reader and notes.settled(self.reader)
        notes.forget_if_outdated()
        splits, are_units = self._list(patterns)
        entries, reader, units = list(splits), self.reader, ""
        if reader and are_units:
            in_keys = reader.in_keys(storage, entries)
            units = serial.digest(list(map(identity, in_keys)))
            reader = notes.settled(reader) if notes.units == units else reader.settle(storage, entries)
        else:
            in_keys = list(storage.in_keys(entries))
        notes.forget_unless_made_by(reader)
        settled = replace(self, reader=reader, units=units, in_keys=dict(zip(entries, in_keys, strict=True)))
        return settled._files(splits, notes), reader

    def _files(self, splits: Mapping[Entry, str], notes: Notes) -> list[File]:
        """The listed files with their headers. The notes are brought up to date."""
        found: dict[Entry, File] = {}
        try:
            self._look(list(splits), notes, found)
        except BaseException:  # one bad file among thousands, or Ctrl-C, must not cost the others' headers
            if not self.surveyor.forced and any(notes.axis_of(entry) is None for entry in found):
                lasting = [file for file in found.values() if self._is_versioned(file.entry)]
                notes.write(lasting, self.reader, self.units)
            raise
        files = [replace(found[entry], split=split) if split else found[entry] for entry, split in splits.items()]
        lasting = [file for file in files if self._is_versioned(file.entry)]
        has_news = any(notes.axis_of(file.entry) != file.header.axis for file in lasting)
        if has_news or notes.units != self.units or self.immutable or notes.has_listing:
            notes.write(lasting, self.reader, self.units, listing=files if self.immutable else ())
        return files

    def _list(self, patterns: Mapping[str, Sequence[str]]) -> tuple[dict[Entry, str], bool]:
        """Each file's split, and whether the files are the reader's own units."""
        storage = self.surveyor.storage
        are_units = False
        splits: dict[Entry, str] = {}
        for split, of_split in patterns.items():
            units = [self.reader.units(storage, pattern) if self.reader else None for pattern in of_split]
            if are_units := None not in units:
                entries = [entry for matched in units for entry in matched or ()]
            else:
                entries = expand(storage, [e for pattern in of_split for e in match(storage, pattern)])
                entries = matching(entries, self.choices.patterns) if self.choices.patterns else entries
            for entry in entries:
                if splits.setdefault(entry, split) != split:
                    raise DataError(f"{urls.redact(entry.url)} is in both '{splits[entry]}' and '{split}'", field="url")
        return splits, are_units

    def _is_versioned(self, entry: Entry) -> bool:
        """Whether a listing tells of every change to it, so that its header can be noted."""
        return not entry.is_folder or bool(self.units)

    def _look(self, entries: Sequence[Entry], notes: Notes, files: dict[Entry, File]) -> None:
        """Fill `files`, from the notes where they can."""
        storage = self.surveyor.storage
        templates = dict(notes.templates)  # one for all alike files: it may hold a land mask
        chooser = Chooser(storage, self.choices, self.reader, entries)

        def read(along: str | None, entry: Entry) -> None:
            file = self._read(entry, "" if self.units else chooser.format_of(entry), along)
            files[entry] = replace(file, template=templates.setdefault(file.header.template, file.template))

        for entry in entries:
            if (header := notes.header_of(entry)) is None:
                continue
            if _sources_stand(storage, entry, header) and notes.version_of(entry) == self._version(entry, header):
                versions = [(0, header.rows, notes.version_of(entry))]
                files[entry] = File(entry, self.in_keys[entry].url, header, templates[header.template], versions)
            else:
                notes.drop(entry)
        _each([entry for entry in entries if entry not in files], partial(read, self.choices.along))
        if self.choices.along is None:
            axis = _common_axis([files[entry].header.preferred for entry in entries])
            _each([entry for entry in entries if files[entry].header.axis != axis], partial(read, axis))

    def _read(self, entry: Entry, form: str, along: str | None) -> File:
        storage = self.surveyor.storage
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


def _common_axis(preferred: Sequence[str]) -> str:
    """The sample axis of a source. A file of static fields, such as a land mask, would prefer an axis of the grid."""
    for axis in (*INDEPENDENT_AXES, axes.TIME):
        if axis in preferred:
            return axis
    return next(filter(None, preferred), "")


def _with_first_name(header: Header, url: str, name: str) -> Header:
    """A label may be the file's path, as that of a system of atoms is. It stays as it was before the project moved."""
    if name == url or not urls.is_local(url):
        return header
    labels = dict(header.labels)
    for label, values in header.labels.items():
        if values.size and str(values[0]).startswith(url):
            labels[label] = np.array([name + t[len(url) :] if t.startswith(url) else t for t in values.tolist()], str)
    return replace(header, labels=labels)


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
