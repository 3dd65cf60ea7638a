"""The files and the environment variables that a user's code seems to read: any of its texts is taken for a name."""

from __future__ import annotations

import hashlib
import itertools
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline import secrets
from pipeline.arrays import serial
from pipeline.storage import urls
from pipeline.usercode.texts import Texts

_NAME = re.compile(r"[^\s\0][^\n\0]{0,1000}")
_OF_THE_LAUNCH = re.compile(r"(SLURM|MASTER|NCCL|CUDA|OMP|TORCHELASTIC)_.*|(.*_)?(RANK|WORLD_SIZE)|TMPDIR|PWD")
_READ_BYTES = 1 << 20
_MOST_FILES = 1000

Facts = dict[str, list[Any]]
"""By the text that names a file, a folder or (after a `$`) a variable: a file's size or None, and a digest."""


@dataclass(frozen=True)
class HiddenSettings:
    code: Texts
    given: frozenset[str]
    """The texts in the code's fields. Only these count where they name a whole folder."""
    project: str
    """The catalog's folder, if there is one."""
    cache: str

    def facts(self) -> Facts:
        """What the files and the variables hold now."""
        files = {name: _facts_of(path) for name, path in self._paths().items()}
        return files | {f"${name}": [None, serial.digest(value)] for name, value in self._variables().items()}

    def written_since(self, before: Facts) -> list[str]:
        """The files that have appeared or been appended to. Any other change may be the user's own edit."""
        return [name for name, path in self._paths().items() if _was_written(path, before.get(name))]

    def _variables(self) -> dict[str, str]:
        if not self.code.reads_environment:
            return {}
        names = sorted((self.code.texts | self.given) & os.environ.keys())
        return {n: os.environ[n] for n in names if not secrets.is_secret(n) and not _OF_THE_LAUNCH.fullmatch(n)}

    def _paths(self) -> dict[str, str]:
        written = set(filter(_may_be_path, self.code.texts))
        given = set(filter(_may_be_path, self.given))
        # A name may be put together, as in f"{self.region}.json".
        joined = {start + end for start in given for end in written if end.startswith((".", "/", "_"))}
        of_variables = set(filter(_may_be_path, self._variables().values()))
        file_names = given | {text for text in written | joined | of_variables if "." in text or "/" in text}

        homes = sorted(self.code.folders)
        bases = list(dict.fromkeys([Path.cwd(), *homes, Path(self.project), *(home.parent for home in homes)]))
        folders = _existing(sorted(given | {text for text in written if " " not in text}), bases, os.path.isdir)
        paths = _existing(sorted(file_names), [*bases, *map(Path, folders.values())], os.path.isfile)
        for name in sorted(given & folders.keys()):
            # Something always changes in the project, and around the cache.
            if not any(
                urls.contains(folders[name], os.path.abspath(inner)) for inner in (self.cache, *map(str, bases))
            ):
                paths[name] = folders[name]
        return {name: path for name, path in paths.items() if self._may_be_setting(name, path)}

    def _may_be_setting(self, name: str, path: str) -> bool:
        """Code is in the key already, unless a field names it. The kernel's files change by themselves."""
        is_code = path.endswith(".py") and name not in self.given
        is_kernels = path.startswith(("/proc/", "/sys/", "/dev/"))
        return not (is_code or is_kernels or urls.contains(self.cache, path))


def _may_be_path(text: str) -> bool:
    return bool(_NAME.fullmatch(text)) and urls.is_local(text)


def _existing(names: Collection[str], bases: Sequence[Path], exists: Callable[[str], bool]) -> dict[str, str]:
    """For each name, the first place where it is."""
    places = ((name, os.path.join(base, os.path.expanduser(name))) for base in reversed(bases) for name in names)
    return {name: os.path.abspath(place) for name, place in places if exists(place)}


def _facts_of(path: str) -> list[Any]:
    """A size and a digest. For a large file or a folder, the times stand in for most of the content."""
    try:
        if os.path.isdir(path):
            files = itertools.islice(_files_below(path), _MOST_FILES)
            return [None, serial.digest([[f[len(path) :], os.path.getsize(f), os.path.getmtime(f)] for f in files])]
        size = os.path.getsize(path)
        return [size, _digest_of_start(path, size), *([os.path.getmtime(path)] if size > _READ_BYTES else [])]
    except OSError:  # then the stage cannot read it either
        return [None, ""]


def _files_below(folder: str) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if name != "__pycache__")
        yield from (path for name in sorted(names) if os.path.isfile(path := os.path.join(parent, name)))


def _digest_of_start(path: str, size: int) -> str:
    with open(path, "rb") as file:
        return hashlib.sha256(file.read(min(size, _READ_BYTES))).hexdigest()[:32]


def _was_written(path: str, before: Sequence[Any] | None) -> bool:
    now = _facts_of(path)
    if before is None or before[0] is None or now[0] is None:
        return now != before
    return bool(now[0] > before[0] and _digest_of_start(path, before[0]) == before[1])
