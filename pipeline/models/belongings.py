"""What makes a model's folder whole: the user's code that defines it, and the files that its fields name.

A saved component names both by the paths that they had where it was trained. `pack` copies them into the folder, and
`Belongings.unpack` points a description at those copies.
"""

from __future__ import annotations

import hashlib
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

from pipeline.arrays import serial
from pipeline.errors import ConfigError, DataError
from pipeline.storage import urls
from pipeline.storage.access import Storage
from pipeline.usercode import files, modules

CODE, FILES = "code", "files"
_CONSENT = "read it, and if you trust it, give `trust_code: true` (in Python, trust_code=True)"


def pack(storage: Storage, folder: str, described: Any, named: Sequence[str], cache: str) -> dict[str, Any]:
    """Copy the code of some descriptions, and the `named` files, into a folder. Returns the record of that."""
    record: dict[str, Any] = _pack_code(storage, folder, described)
    for number, url in enumerate(dict.fromkeys(named)):
        place = f"{FILES}/{number}"
        for match in storage.glob(url):
            parent = match.url.rstrip("/").rpartition("/")[0]
            for entry in storage.walk(match.url) if match.is_folder else [match]:
                if urls.contains(cache, url) or not urls.contains(cache, entry.url):
                    # Not a link, through which a later edit of the user's file would change the model.
                    storage.write(f"{folder}/{place}{entry.url[len(parent) :]}", storage.read(entry.url))
            record.setdefault(FILES, {})[urls.identity(url)] = f"{place}/{url.rstrip('/').rpartition('/')[2]}"
    return record


def _pack_code(storage: Storage, folder: str, described: Any) -> dict[str, Any]:
    sources: dict[Path, bytes] = {}
    for use in _uses(described):
        if (name := use.rpartition(":")[0]).endswith(".py"):
            try:
                sources |= files.hash_file(Path(name)).sources
            except (ConfigError, OSError, SyntaxError) as error:
                warnings.warn(f"the model's folder cannot carry {name}: {error}", stacklevel=1)
    if not sources:
        return {}
    roots = [root for root in modules.hashed_roots if any(file.is_relative_to(root) for file in sources)]
    top = Path(os.path.commonpath([*roots, *(file.parent for file in sources)]))
    places = {path: Path(CODE, path.relative_to(top)).as_posix() for path in (*sources, *roots)}
    for file, source in sources.items():
        storage.write(f"{folder}/{places[file]}", source)
    return {
        CODE: {str(file): [places[file], hashlib.sha256(source).hexdigest()] for file, source in sources.items()},
        "roots": [places[root] for root in roots],
    }


def _uses(described: Any) -> Iterator[str]:
    if isinstance(described, Mapping) and isinstance(described.get("use"), str):
        yield described["use"]
    if isinstance(described, Mapping | list):
        for part in described.values() if isinstance(described, Mapping) else described:
            yield from _uses(part)


@dataclass(frozen=True, eq=False)
class Belongings:
    """Those of one folder. Its code is run only if it is `trusted`."""

    storage: Storage
    folder: str
    record: Mapping[str, Any]
    trusted: bool
    classes: Mapping[str, Any]
    """By name, those that the caller has supplied itself."""

    def unpack(self, described: Any) -> Any:
        """The description with the folder's files in place of the paths that they had, and likewise its code."""
        if isinstance(described, list):
            return [self.unpack(item) for item in described]
        if isinstance(described, dict):
            return {key: self._code(item) if key == "use" else self.unpack(item) for key, item in described.items()}
        place = self.record.get(FILES, {}).get(urls.identity(described)) if isinstance(described, str) else None
        return str(self._on_disk(place)) if place else described

    def _code(self, use: Any) -> Any:
        source, _, name = str(use).rpartition(":")
        if not source or name.rpartition(".")[2] in self.classes:
            return use
        carried = self.record.get(CODE, {}).get(source)
        if carried and self.trusted and not self._code_is_unchanged_here:
            with modules.aside():
                roots = [self._on_disk(root) for root in self.record["roots"]]
                module = modules.load(str(self._on_disk(carried[0])), self._on_disk(CODE), roots)
            return reduce(getattr, name.split("."), module)
        file = source if source.endswith(".py") else source.replace(".", "/")
        lies_inside = urls.contains(os.path.realpath(self.folder), os.path.realpath(file))
        is_there = os.path.exists(file) or os.path.exists(f"{file}.py")
        if not self.trusted and ((carried and not is_there) or (lies_inside and is_there)):
            place = urls.redact(f"{self.folder}/{carried[0]}") if carried else file
            raise ConfigError(f"{name} is code that came with the model, in {place}", hint=_CONSENT, field="trust_code")
        return use

    @cached_property
    def _code_is_unchanged_here(self) -> bool:
        """Then it is imported from where it always was, which the program may have done already."""
        digests = {Path(file): digest for file, (_, digest) in self.record[CODE].items()}
        return all(f.is_file() and hashlib.sha256(f.read_bytes()).hexdigest() == own for f, own in digests.items())

    def _on_disk(self, place: str) -> Path:
        if Path(place).parts[0] not in (CODE, FILES) or ".." in Path(place).parts:
            raise DataError(f"the model {urls.redact(self.folder)} names '{place}', which lies outside its folder")
        return self._disk_folder / place

    @cached_property
    def _disk_folder(self) -> Path:
        """Python imports only from a disk, so a remote folder's belongings are downloaded, once for each version."""
        if urls.is_local(self.folder):
            return Path(self.folder)
        entries = [entry for part in (CODE, FILES) for entry in self.storage.walk(f"{self.folder}/{part}")]
        version = serial.digest([[urls.identity(entry.url), entry.size, entry.version] for entry in entries])
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "chunkline", "models", version)
        for entry in entries:
            name = entry.url[len(self.folder) + 1 :]
            if ".." not in Path(name).parts and not (home / name).exists():
                self.storage.write(str(home / name), self.storage.read(entry.url))
        return home
