"""DeePMD systems as they lie on disk: npy sets, raw text, or the same tree inside an HDF5 file."""

from __future__ import annotations

import contextlib
import functools
import io
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline import DataError, Entry, Storage, urls
from stages.fetch import ranges
from stages.fetch.reader import damaged
from stages.fetch.readers import npy
from stages.fetch.readers.hdf5 import calling_hdf5, opened

TYPES, TYPE_MAP, MIXED_TYPES = "type.raw", "type_map.raw", "real_atom_types"


@dataclass(frozen=True)
class Frames:
    """One quantity of one set."""

    count: int
    width: int
    dtype: np.dtype[Any]
    read: Callable[[slice], NDArray[Any]]


@dataclass(frozen=True)
class System:
    name: str
    types: NDArray[np.int64]
    type_map: Sequence[str] | None
    periodic: bool
    sets: Sequence[Mapping[str, Frames]]

    @property
    def frames(self) -> int:
        return sum(own["coord"].count for own in self.sets)


@contextlib.contextmanager
def systems_in(storage: Storage, entry: Entry, set_prefix: str) -> Iterator[list[System]]:
    """The system that is a folder, or every system in an HDF5 file."""
    name = urls.redact(entry.url)
    if entry.is_folder:
        files = {file.url[len(entry.url) + 1 :]: file for file in storage.walk(entry.url)}

        def words(path: str) -> list[str]:
            return storage.read(files[path].url).decode("utf-8-sig", errors="replace").split()

        yield [_system(name, list(files), words, lambda path: _from_file(storage, files[path]), set_prefix)]
        return
    import h5py

    with opened(storage, entry, h5py) as file:
        with calling_hdf5():
            paths: list[str] = []
            file.visit(paths.append)
            roots = sorted(
                (p.removesuffix(TYPES) for p in paths if f"/{p}".endswith(f"/{TYPES}")), key=urls.natural_key
            )
            if not roots:
                raise DataError(f"it has no {TYPES}, so it holds no DeePMD system")
            found = [
                _system(
                    f"{name}#/{root}".removesuffix("/").removesuffix("#"),
                    [path[len(root) :] for path in paths if path.startswith(root)],
                    functools.partial(_words_of_dataset, file, root),
                    functools.partial(_from_dataset, file, root),
                    set_prefix,
                )
                for root in roots
            ]
        yield found


def _system(
    name: str, paths: Sequence[str], words: Callable[[str], list[str]], frames: Callable[[str], Frames], prefix: str
) -> System:
    def invalid(cause: str) -> DataError:
        return DataError(f"the system {name} {cause}", hint="complete it, or narrow `url` to leave it out")

    try:
        types = np.array(words(TYPES), float).astype(np.int64)
    except ValueError:
        raise invalid(f"has something other than numbers in {TYPES}") from None
    type_map = words(TYPE_MAP) if TYPE_MAP in paths else None
    if not types.size or types.min() < 0 or (type_map is not None and types.max() >= len(type_map)):
        raise invalid(f"has no types in {TYPES}, or types that {TYPE_MAP} does not name")
    sets: dict[str, dict[str, Frames]] = {}
    for path in sorted(paths, key=urls.natural_key):
        folder, _, file = path.partition("/")
        if folder.startswith(f"{prefix}.") and file.endswith(".npy") and "/" not in file:
            sets.setdefault(folder, {})[file.removesuffix(".npy")] = frames(path)
    if not sets:
        raw = [path for path in paths if path.endswith(".raw") and "/" not in path and path not in (TYPES, TYPE_MAP)]
        sets["its folder"] = {path.removesuffix(".raw"): frames(path) for path in raw}
    periodic = "nopbc" not in paths or words("nopbc") in (["False"], ["0"])
    for folder, own in sets.items():
        for needed in ["coord", *(["box"] if periodic else [])]:
            if needed not in own:
                raise invalid(f"has no {needed} in {folder}" + (", and no nopbc file" if needed == "box" else ""))
        if not periodic:
            own.pop("box", None)
        count, rest = divmod(own["coord"].count * own["coord"].width, 3 * len(types))
        for key, found in own.items():
            if rest or not count or (found.count != count and (count != 1 or found.width != 1)):
                raise invalid(
                    f"has {found.count} rows of {found.width} in {key} of {folder}, "
                    f"for {len(types)} atoms and {count} frames"
                )
            if found.count != count:  # one frame, saved flat
                own[key] = Frames(1, found.count, found.dtype, functools.partial(_whole, found))
        if MIXED_TYPES in own and type_map is None:
            raise invalid(f"has {MIXED_TYPES}, but no {TYPE_MAP}")
    return System(name, types, type_map, periodic, list(sets.values()))


def _whole(frames: Frames, rows: slice) -> NDArray[Any]:
    return frames.read(slice(0, frames.count))


def _from_file(storage: Storage, file: Entry) -> Frames:
    if file.url.endswith(".raw"):
        table = _text(storage, file)
        return Frames(len(table), table.shape[1], table.dtype, table.__getitem__)
    source = ranges.of_file(storage, file)
    info, place = npy.describe(source)
    if not info.shape or place.start + place.span(info.shape) > file.size:
        raise damaged(f"{urls.redact(file.url)} is truncated, or holds no frames")
    width = int(np.prod(info.shape[1:]))
    return Frames(info.shape[0], width, info.dtype, lambda rows: place.read(source, (rows, *info.whole[1:])))


@functools.lru_cache(maxsize=16)
def _text(storage: Storage, file: Entry) -> NDArray[Any]:
    try:
        with warnings.catch_warnings(action="ignore"):  # of an empty file, which fails as a system
            return np.loadtxt(io.BytesIO(storage.read(file.url)), ndmin=2, encoding="utf-8-sig")
    except ValueError as error:
        raise damaged(f"{urls.redact(file.url)} is not a table of numbers: {error}") from error


def _words_of_dataset(file: Any, root: str, path: str) -> list[str]:
    return [
        word.decode() if isinstance(word, bytes) else str(word) for word in np.ravel(file[root + path][()]).tolist()
    ]


def _from_dataset(file: Any, root: str, path: str) -> Frames:
    dataset = file[root + path]

    def read(rows: slice) -> NDArray[Any]:
        with calling_hdf5():
            return np.asarray(dataset[rows])

    return Frames(dataset.shape[0], int(np.prod(dataset.shape[1:])), dataset.dtype, read)
