"""Local files as keys know them, whatever has moved, copied or touched them: by `Places` and the `Ledger` together."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from pipeline.cache.cache import Cache
from pipeline.cache.ledger import Allowance, Ledger, digest_of
from pipeline.cache.places import Places, folder_of, rebased
from pipeline.storage import urls
from pipeline.storage.access import Storage
from pipeline.storage.entries import Entry
from pipeline.units import parse_bytes

DIGEST_SIZE = "PIPELINE_DIGEST_SIZE"
MOST_FILES = 200_000
_BATCH = 10_000
_KEPT_WITNESSES = 4


class Sources:
    """All that one plan learns of local files."""

    def __init__(self, cache: Cache) -> None:
        self.cache, self.places, self.ledger = cache, Places(cache), Ledger(cache)
        self.storages: list[StageStorage] = []

    def save(self) -> None:
        """It must precede any result whose key rests on it."""
        while self.storages:
            self.storages.pop().leave_witnesses()
        self.ledger.save()
        self.places.save()


class StageStorage(Storage):
    """The storage that one stage is planned with.

    `named` are the URLs in its fields. A source that `tracks` its files has only their contents in its key, so a copy
    of their folder will do. Any other stage may go by a path itself, which keeps its name only within the `project`.
    """

    def __init__(self, sources: Sources, named: Iterable[str], project: str, tracks: bool) -> None:
        self._plain = sources.cache.storage
        vars(self).update(vars(self._plain))  # its connections too
        self._places, self._ledger, self._tracks = sources.places, sources.ledger, tracks
        self._allowance = Allowance(parse_bytes(os.environ.get(DIGEST_SIZE, "4GB")), MOST_FILES)
        self._names: dict[str, str] = {}
        """The name in keys of each path in the stage's fields."""
        self._folders: dict[str, str] = {}
        """The names of the folders that its files lie in or below."""
        self._largest: dict[str, Entry] = {}
        """For each of those folders, its largest file with a new content."""
        for url in filter(urls.is_local, named):
            folder = folder_of(url)
            if tracks:
                self._folders[folder] = self._places.of_folder(folder, url)
                self._names[url] = rebased(url, folder, self._folders[folder])
            else:
                self._names[url] = self._places.of_field(url, project)
                self._folders[folder] = os.path.normpath(f"{self._names[url]}/{os.path.relpath(folder, url)}")
        sources.storages.append(self)

    def __eq__(self, other: object) -> bool:
        """Readers keep what they have parsed by storage and file, and planning must spare the run that work."""
        return self._plain is (other._plain if isinstance(other, StageStorage) else other)

    def __hash__(self) -> int:
        return hash(self._plain)

    def renamed(self, part: Any) -> Any:
        """Plain data, with the name of each path of the stage's fields in place of the path."""
        if isinstance(part, Mapping):
            return {key: self.renamed(inner) for key, inner in part.items()}
        if isinstance(part, list):
            return [self.renamed(inner) for inner in part]
        return self._names.get(part, part) if isinstance(part, str) else part

    def name_in_keys(self, url: str) -> str:
        if not urls.is_local(url):
            return super().name_in_keys(url)
        folder = self._folder_around(url)
        return rebased(url, folder, self._folders[folder])

    def url_named(self, name: str) -> str:
        for folder, own in self._folders.items():
            for known_as in (own, self._places.table("copies").get(own, own)):
                if urls.contains(known_as, name):
                    return rebased(name, known_as, folder)
        return name

    def in_keys(self, entries: Iterable[Entry], group: str = "") -> Iterator[Entry]:
        stream = iter(entries)
        while batch := list(itertools.islice(stream, _BATCH)):
            yield from self._batch_in_keys(batch, group)

    def leave_witnesses(self) -> None:
        """Note a large file of each folder, by which a copy of the folder is recognised."""
        for folder, entry in self._largest.items():
            table, name = self._places.table("witnesses"), self._original(folder)
            witness = [entry.url[len(folder) :], entry.size, digest_of(entry.url, whole=False)]
            others = [other for other in table.get(name, []) if other[0] != witness[0]]
            table[name] = [*others, witness][-_KEPT_WITNESSES:]

    def _batch_in_keys(self, entries: Sequence[Entry], group: str) -> list[Entry]:
        names = [self._name_of_content(entry.url) for entry in entries]
        versions = [entry.version for entry in entries]
        files = [n for n, entry in enumerate(entries) if urls.is_local(entry.url) and not entry.is_folder]
        named = [(entries[n], names[n]) for n in files]
        verdicts = self._ledger.judge(named, self._name_of_content(group) if group else "", self._allowance)
        for number, verdict in zip(files, verdicts, strict=True):
            versions[number] = verdict.version
            if verdict.is_new and self._tracks:
                self._offer_witness(entries[number])
        if doubted := [entry for (entry, _), verdict in zip(named, verdicts, strict=True) if verdict.is_doubtful]:
            warnings.warn(
                f"files in {self._folder_around(doubted[0].url)} were copied, replaced or given other permissions, and "
                "are too much to read whole. Their sizes, times and samples are the same, so they count as unchanged; "
                "if they are not, use --force",
                stacklevel=1,
            )
        return [Entry(names[n], entry.size, versions[n], entry.is_folder) for n, entry in enumerate(entries)]

    def _offer_witness(self, entry: Entry) -> None:
        folder = self._folder_around(entry.url)
        if entry.size > self._largest.setdefault(folder, entry).size:
            self._largest[folder] = entry

    def _name_of_content(self, url: str) -> str:
        if not urls.is_local(url) or not self._tracks:
            return self.name_in_keys(url)
        folder = self._folder_around(url)
        return rebased(url, folder, self._original(folder))

    def _original(self, folder: str) -> str:
        """The name of the folder that this one is a copy of; else its own.

        One file decides. A mistake does no harm, since every file is then compared with the one whose name it takes.
        """
        copies, name = self._places.table("copies"), self._folders[folder]
        if name not in copies:
            witnesses = ((other, own) for other, all_own in self._places.table("witnesses").items() for own in all_own)
            copies[name] = next((other for other, witness in witnesses if _holds(folder, *witness)), name)
        return str(copies[name])

    def _folder_around(self, path: str) -> str:
        """The one of `_folders` that holds a path. A file that no field names adds its own folder."""
        folder = path
        while folder and folder not in self._folders:
            folder = folder.rpartition("/")[0]
        if not folder:
            folder = os.path.dirname(path)
            self._folders[folder] = self._places.of_folder(folder, path)
        return folder


def _holds(folder: str, place: str, size: int, digest: str) -> bool:
    path = folder + place
    return os.path.isfile(path) and os.path.getsize(path) == size and digest_of(path, whole=False) == digest
