"""What a local file's version is in keys: the one that it had when the cache first met that content under its name.

A time of modification says too much, since touching or copying a file changes it, and too little, since another file
may have the same. So the ledger keeps a digest of each content that a name has had. It reads a file again only when the
file's *signature* is new: its time, its inode and the inode's time of change, which no program can set back.

    the file                       signature   digest   version in keys
    as it was                      known       -        the same
    touched, copied or restored    new         known    the same
    edited or replaced             new         new      its time and its digest

The first version of a name is the time alone, as it was before there was a ledger.
"""

from __future__ import annotations

import os
import stat
import time
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import xxhash

from pipeline.arrays import serial
from pipeline.cache.cache import Cache
from pipeline.storage.entries import Entry

_TABLES = [f"files/{serial.digest(number)}.json" for number in range(64)]
_KEPT_SIGNATURES = 3  # a few copies of a file may be in use by turns
_READERS = 8
_BLOCK_BYTES = 1 << 20
_SAMPLE_BYTES, _BYTES_PER_SAMPLE, _MOST_SAMPLES = 1 << 12, 1 << 24, 64
_SAMPLED = "~"
"""It starts the digest of a file that was read only in a few places."""


class Content(NamedTuple):
    """One of the contents that a name has had."""

    size: int
    modified: str
    digest: str
    version: str
    signatures: list[str]


Table = dict[str, list[Content]]


@dataclass
class Allowance:
    """What one stage may still spend on files that the ledger has not met."""

    bytes: int
    """How much may be read whole. Further files are sampled."""
    files: int
    """How many may be looked at. Further files are known by their size and time alone."""


class Verdict(NamedTuple):
    version: str
    is_new: bool = False
    """Whether the ledger has not had this content."""
    is_doubtful: bool = False
    """Whether the file is no longer the one that was met, and only its size, time and samples say that it is equal."""


class _Question(NamedTuple):
    number: int
    entry: Entry
    name: str
    status: os.stat_result
    history: Sequence[Content]


class Ledger:
    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._tables: dict[str, Table] = {}
        self._changed: dict[str, set[str]] = {}
        """By table, the names whose contents are yet to be saved."""

    def judge(self, files: Sequence[tuple[Entry, str]], group: str, allowance: Allowance) -> list[Verdict]:
        """The versions of some files, each given with its name. A `group` shares one table, as a folder does."""
        verdicts, questions = [Verdict(entry.version) for entry, _ in files], []
        for number, (entry, name) in enumerate(files):
            history = self._table(_table_name(name, group)).get(name, [])
            allowance.files -= 1
            if (not history and allowance.files < 0) or (status := _status(entry.url)) is None:
                continue
            signature = _signature(status)
            if met := [own for own in history if own.size == entry.size and signature in own.signatures]:
                verdicts[number] = Verdict(met[-1].version)
            else:
                questions.append(_Question(number, entry, name, status, history))
        for question, digest in zip(questions, _digests(questions, allowance), strict=True):
            if digest:
                verdicts[question.number] = self._enter(question, digest, _table_name(question.name, group))
        return verdicts

    def save(self) -> None:
        """Add what is new to the tables, to which another run may have added meanwhile."""
        for table, names in list(self._changed.items()):
            stored = self._cache.get(table) or {}
            self._cache.put(table, {**stored, **{name: self._tables[table][name] for name in names}})
            del self._changed[table]
        self._tables.clear()  # they may be large, and a run lasts long after its plan

    def _enter(self, question: _Question, digest: str, table: str) -> Verdict:
        entry, is_sampled = question.entry, digest.startswith(_SAMPLED)
        history = self._table(table).setdefault(question.name, [])
        self._changed.setdefault(table, set()).add(question.name)
        for known in history:
            is_comparable = known.modified == entry.version or not is_sampled
            if is_comparable and (known.size, known.digest) == (entry.size, digest):
                known.signatures[:] = [*known.signatures, _signature(question.status)][-_KEPT_SIGNATURES:]
                return Verdict(known.version, is_doubtful=is_sampled)
        version = f"{entry.version} {digest}" if history else entry.version
        history.append(Content(entry.size, entry.version, digest, version, [_signature(question.status)]))
        return Verdict(version, is_new=True)

    def _table(self, name: str) -> Table:
        if name not in self._tables:
            stored = self._cache.get(name) or {}
            self._tables[name] = {file: [Content(*row) for row in rows] for file, rows in stored.items()}
        return self._tables[name]


def digest_of(path: str, whole: bool) -> str | None:
    """Hash all of a file, or 4 kB in every 16 MB of it. None if it cannot be read, which its reader will report."""
    hasher = xxhash.xxh3_128()
    try:
        with open(path, "rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            if whole or size <= _SAMPLE_BYTES:
                while block := file.read(_BLOCK_BYTES):
                    hasher.update(block)
                return hasher.hexdigest()
            count = min(1 + size // _BYTES_PER_SAMPLE, _MOST_SAMPLES)
            for number in range(count):
                middle = size * (2 * number + 1) // (2 * count)
                hasher.update(os.pread(file.fileno(), _SAMPLE_BYTES, middle - _SAMPLE_BYTES // 2))
    except OSError:
        return None
    return _SAMPLED + hasher.hexdigest()


def _digests(questions: Sequence[_Question], allowance: Allowance) -> list[str | None]:
    """A file is read as its name's earlier content was. Others are read whole if the allowance covers them all."""
    if not questions:
        return []
    ways = [_was_read_whole(question) for question in questions]
    unmet_bytes = sum(question.entry.size for question, way in zip(questions, ways, strict=True) if way is None)
    if is_affordable := unmet_bytes <= allowance.bytes:
        allowance.bytes -= unmet_bytes
    wholes = [is_affordable if way is None else way for way in ways]
    _outwait_tick(max(question.status.st_ctime_ns for question in questions))

    def read(reader: int) -> list[str | None]:
        return [digest_of(questions[n].entry.url, wholes[n]) for n in range(reader, len(questions), _READERS)]

    digests: list[str | None] = [None] * len(questions)
    with ThreadPoolExecutor(_READERS) as pool:
        for reader, share in enumerate(pool.map(read, range(min(_READERS, len(questions))))):
            digests[reader::_READERS] = share
    return digests


def _was_read_whole(question: _Question) -> bool | None:
    """How the file must be read to compare it with an earlier content of its name. None if there is no such content."""
    alike = [known for known in question.history if known.size == question.entry.size]
    if any(known.digest.startswith(_SAMPLED) and known.modified == question.entry.version for known in alike):
        return False
    return True if any(not known.digest.startswith(_SAMPLED) for known in alike) else None


def _outwait_tick(changed_ns: int) -> None:
    """A disk's clock moves in ticks. A file that is written again within one would keep its signature."""
    tick = 0.02 if changed_ns % 10**9 else 2.0
    time.sleep(min(max(changed_ns / 1e9 + tick - time.time(), 0), tick))


def _status(path: str) -> os.stat_result | None:
    """A plain file's status. What is gone has none, and nor has a pipe, which reading would empty."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status if stat.S_ISREG(status.st_mode) else None


def _signature(status: os.stat_result) -> str:
    return f"{status.st_mtime_ns:x} {status.st_ino:x} {status.st_ctime_ns:x}"


def _table_name(name: str, group: str) -> str:
    return _TABLES[zlib.crc32(os.fsencode(group or name.rpartition("/")[0])) % len(_TABLES)]
