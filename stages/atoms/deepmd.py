"""`format: deepmd`: systems as they lie on disk, in npy sets, raw text, or the same tree inside an HDF5 file."""

from __future__ import annotations

import bisect
import contextlib
import functools
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline import ArrayInfo, DataError, Entry, Storage, serial, suggest, urls
from stages.atoms.table import MIXED_TYPES, AtomReader, Frames, System
from stages.sources import npy, ranges
from stages.sources.files import match
from stages.sources.hdf5 import calling_hdf5, opened
from stages.sources.reader import damaged
from stages.sources.text import decode, lines

ALWAYS_READ = ("coord", "box", MIXED_TYPES)
_TYPES, _TYPE_MAP = "type.raw", "type_map.raw"
_HDF5, _PARTS = (".hdf5", ".h5"), (".raw", ".npy")
_GROUP = re.compile(r"(.*\.(?:hdf5|h5))#(.*)", re.IGNORECASE)
_SPELLINGS = {"atom_dipole": "atomic_dipole", "atomic_ener": "atom_ener", "atomic_pref": "atom_pref"}
_SPELLINGS |= {"atom_polarizability": "atomic_polarizability"}
_USUAL_LABELS = ("energy", "force", "virial")
_REMEMBERED_FILES = 1 << 16


class DeePMD(AtomReader):
    """One system, a list, or a tree of them; `file.hdf5#/group` names a group of an HDF5 file."""

    set_prefix: str = "set"
    """The folders of a system's frames are `<set_prefix>.*`."""
    ignore: tuple[str, ...] = ()
    """Quantities that are not read, such as `hessian`."""

    @classmethod
    def recognises(cls, head: bytes, name: str) -> bool:
        return name in (_TYPES, _TYPE_MAP, "box.raw", "coord.raw", "energy.raw", "force.raw", "virial.raw")

    def units(self, storage: Storage, pattern: str) -> list[Entry]:
        if group := _GROUP.fullmatch(pattern):
            inner, files = group[2].strip("/"), match(storage, group[1])
            return [Entry(f"{f.url}#/{inner}", 0, f"{f.size} {f.version}", True) if inner else f for f in files]
        matched = match(storage, pattern)
        if any(entry.is_folder for entry in matched):  # `data/*` also matches the notes and scripts beside the systems
            matched = [entry for entry in matched if entry.is_folder or entry.url.endswith((*_HDF5, *_PARTS))]
        return [unit for entry in matched for unit in _units(storage, entry)]

    def in_keys(self, storage: Storage, units: Sequence[Entry]) -> Sequence[Entry]:
        return [_in_keys(storage, unit) for unit in units]

    @contextlib.contextmanager
    def systems(self, storage: Storage, entry: Entry) -> Iterator[Sequence[System]]:
        group = _GROUP.fullmatch(entry.url)
        if entry.is_folder and not group:
            yield [self._in_folder(storage, entry)]
            return
        stored = storage.stat(group[1]) if group else entry
        if group and f"{stored.size} {stored.version}" != entry.version:
            raise _changed()
        with opened(storage, stored) as file:
            with calling_hdf5():
                systems = self._in_file(file, urls.redact(stored.url), group[2].strip("/") if group else "")
            yield systems

    def _in_folder(self, storage: Storage, entry: Entry) -> System:
        below = _own_files(entry.url, storage.walk(entry.url))
        if _version(entry.url, below) != entry.version:
            raise _changed()
        files = {file.url[len(entry.url) + 1 :]: file for file in below}
        return self._system(
            urls.redact(entry.url),
            list(files),
            lambda path: _words(storage, files[path]),
            lambda path: _from_file(storage, files[path]),
        )

    def _in_file(self, file: Any, name: str, group: str) -> list[System]:
        if group and not hasattr(file.get(group), "visit"):
            raise DataError(f"it has no group '{group}'", hint=suggest(group, file, "groups at its root"))
        paths: list[str] = []
        (file[group] if group else file).visit(lambda path: paths.append(f"/{group}/{path}".replace("//", "/")))
        roots = _roots(paths, lambda root: f"{name}#{root}")
        if not roots:
            raise DataError(f"it has no {_TYPES}, so it holds no DeePMD system", hint="narrow `url` to leave it out")
        paths.sort()
        return [
            self._system(
                f"{name}#{root}".removesuffix("#"),
                [path[len(root) + 1 :] for path in paths[_below(paths, root)]],
                functools.partial(_words_of_dataset, file[root or "/"]),
                functools.partial(_from_dataset, file[root or "/"]),
            )
            for root in roots
        ]

    def _system(
        self, name: str, paths: Sequence[str], words: Callable[[str], Sequence[str]], frames: Callable[[str], Frames]
    ) -> System:
        """From the paths below its root. `words` reads a short text among them, and `frames` describes an array."""
        types = _types(name, words)
        type_map = (words(_TYPE_MAP) or None) if _TYPE_MAP in paths else None
        if type_map and types.max() >= len(type_map):
            raise _invalid(name, f"has the type {types.max()} in {_TYPES}, which {_TYPE_MAP} does not name")
        files = self._sets(paths)
        if not files:
            prefixes = sorted({path.partition(".")[0] for path in paths if path.endswith("/coord.npy")})
            hint = f"add `set_prefix: {prefixes[0]}` to the format" if prefixes else None
            raise _invalid(name, f"has neither {self.set_prefix}.*/coord.npy nor coord.raw", hint)
        for label in filter(self._wants, _USUAL_LABELS):
            stray = next((path for path in (f"{label}.raw", f"{label}.npy") if path in paths), None)
            if stray and not any(label in quantities for quantities in files.values()):
                warnings.warn(f"the system {name} has {stray}, which is not read: no set has {label}.npy", stacklevel=1)
        periodic = "nopbc" not in paths or list(words("nopbc")) in (["False"], ["0"])
        sets = []
        unfit: dict[str, str] = {}
        for place, quantities in files.items():
            if "coord" not in quantities:
                raise _invalid(name, f"has no coord{place}")
            if periodic and "box" not in quantities:
                raise _invalid(name, f"has no box{place}, and no nopbc file")
            if MIXED_TYPES in quantities and not type_map:
                raise _invalid(name, f"has {MIXED_TYPES}, but no {_TYPE_MAP}")
            wanted = {key: path for key, path in quantities.items() if self._wants(key) and (periodic or key != "box")}
            arrays, faults = self._set(name, len(types), wanted, frames)
            sets.append(arrays)
            unfit |= faults
        return System(name, types, type_map, (periodic,) * 3, sets, unfit=unfit)

    def _set(
        self, system: str, atoms: int, paths: Mapping[str, str], frames: Callable[[str], Frames]
    ) -> tuple[dict[str, Frames], dict[str, str]]:
        """The quantities of one set; and those that cannot be read, but that nobody has asked for, with the cause."""

        def fitted(key: str, count: int | None) -> Frames:
            stored = frames(paths[key])
            if (found := _by_frame(stored, key, count, atoms)) is None:
                shape = f"{count} frames of {atoms} atoms" if count else f"{atoms} atoms"
                raise _invalid(
                    system, f"has {stored.count} rows of {stored.width} in {paths[key]}, which is not {shape}"
                )
            return found

        arrays = {"coord": fitted("coord", None)}
        faults = {}
        for key in [key for key in paths if key != "coord"]:
            try:
                arrays[key] = fitted(key, arrays["coord"].count)
            except DataError as error:
                if self.quantities or key in (*ALWAYS_READ, *_USUAL_LABELS):
                    raise
                faults[key] = error.message
        return arrays, faults

    def _wants(self, quantity: str) -> bool:
        return quantity in ALWAYS_READ or (quantity in (self.quantities or [quantity]) and quantity not in self.ignore)

    def _sets(self, paths: Sequence[str]) -> dict[str, dict[str, str]]:
        """The file of each quantity, by where it lies. Raw text counts only where it has not been converted."""
        sets: dict[str, dict[str, str]] = {}
        raw: dict[str, str] = {}
        for path in sorted(paths, key=urls.natural_key):
            folder, _, file = path.rpartition("/")
            stem, _, ending = file.rpartition(".")
            if file.startswith("."):
                continue
            if folder.startswith(f"{self.set_prefix}.") and "/" not in folder and ending == "npy":
                sets.setdefault(f".npy in {folder}", {})[_SPELLINGS.get(stem, stem)] = path
            elif not folder and ending == "raw" and file not in (_TYPES, _TYPE_MAP):
                raw[_SPELLINGS.get(stem, stem)] = path
        return sets or ({".raw": raw} if raw else {})


def _invalid(system: str, cause: str, hint: str | None = None) -> DataError:
    return DataError(f"the system {system} {cause}", hint=hint or "complete it, or narrow `url` to leave it out")


def _types(system: str, words: Callable[[str], Sequence[str]]) -> NDArray[np.int64]:
    with contextlib.suppress(ValueError):
        given = np.array(words(_TYPES), float)
        if given.size and np.isfinite(given).all() and not (given % 1).any() and given.min() >= 0:
            return given.astype(np.int64)
    raise _invalid(system, f"needs a whole number from 0 for each atom in {_TYPES}")


def _units(storage: Storage, entry: Entry) -> list[Entry]:
    """The systems' folders and HDF5 files in or below a match."""
    if entry.is_folder and urls.split_chain(entry.url)[2]:
        message = f"{urls.redact(entry.url)} lies in an archive, where DeePMD's folders cannot be read"
        raise DataError(message, hint="unpack it", field="url")
    walked = storage.walk(entry.url) if entry.is_folder else []
    below = [file for file in walked if "/." not in file.url[len(entry.url) :]]
    paths = [file.url for file in below]
    is_set = f"{entry.url}/coord.npy" in paths and f"{entry.url}/{_TYPES}" not in paths
    if is_set or (not entry.is_folder and entry.url.endswith(_PARTS)):
        hint = f"give the folder that holds {_TYPES}"
        raise DataError(f"{urls.redact(entry.url)} is only a part of a system", hint=hint, field="url")
    if not entry.is_folder:
        return [entry]
    units = [
        Entry(root, 0, _version(root, _own_files(root, below[_below(paths, root)])), is_folder=True)
        for root in _roots(paths, urls.redact)
    ]
    units += [file for file in below if file.url.endswith(_HDF5)]
    if not units:
        raise DataError(
            f"there is no {_TYPES} in or below {urls.redact(entry.url)}", hint="check the path", field="url"
        )
    return sorted(units, key=lambda unit: urls.natural_key(unit.url))


def _roots(paths: Sequence[str], show: Callable[[str], str]) -> list[str]:
    """The systems among some paths. Frames that belong to none are an error, rather than left out."""
    roots = {path.removesuffix(f"/{_TYPES}") for path in paths if path.endswith(f"/{_TYPES}")}
    for path in paths:
        if path.endswith(("/coord.npy", "/coord.raw")):
            owner = path.rsplit("/", 2 if path.endswith(".npy") else 1)[0]
            if path.removesuffix("/coord.npy") in roots:
                message = f"the system {show(path.removesuffix('/coord.npy'))} has coord.npy beside {_TYPES}"
                raise DataError(message, hint="move the .npy files into a folder set.000", field="url")
            if owner not in roots:
                raise DataError(f"the system {show(owner)} has no {_TYPES}", hint="add it", field="url")
    return sorted(roots, key=urls.natural_key)


def _below(ordered: Sequence[str], root: str) -> slice:
    """Where the paths below a folder lie among sorted ones."""
    return slice(bisect.bisect_left(ordered, f"{root}/"), bisect.bisect_left(ordered, f"{root}0"))  # "0" follows "/"


def _own_files(root: str, below: Sequence[Entry]) -> list[Entry]:
    """Those that a system may be read from: a log or a cache that is put beside them changes nothing."""

    def is_own(path: str) -> bool:
        return path.count("/") < 3 and "/." not in path and path.endswith((*_PARTS, "/nopbc"))

    return [file for file in below if is_own(file.url[len(root) :])]


def _version(root: str, files: Sequence[Entry]) -> str:
    return serial.digest([[file.url[len(root) :], file.size, file.version] for file in files])


def _in_keys(storage: Storage, unit: Entry) -> Entry:
    if not unit.is_folder or not urls.is_local(unit.url):
        return next(storage.in_keys([unit]))
    if group := _GROUP.fullmatch(unit.url):
        [file] = storage.in_keys([storage.stat(group[1])])
        return Entry(file.url + unit.url[len(group[1]) :], 0, f"{file.size} {file.version}", is_folder=True)
    folder, *files = storage.in_keys([unit, *_own_files(unit.url, storage.walk(unit.url))])
    return Entry(folder.url, 0, _version(folder.url, files), is_folder=True)


def _changed() -> DataError:
    hint = "run again once it is complete; with `immutable: true`, add --force for this stage"
    return DataError("it has changed since the run was planned", hint=hint)


def _by_frame(stored: Frames, key: str, count: int | None, atoms: int) -> Frames | None:
    """An array with a row for each of `count` frames, or None if it does not fit. Positions give that count.

    As in DeePMD, only the number of its values matters: they may lie in one flat row, or in a row for each atom.
    """
    size = stored.count * stored.width
    if count is None:
        count = size // (3 * atoms)
        if size % (3 * atoms) or count not in (1, stored.count):
            return None
    if not size or size % count or (key == MIXED_TYPES and size != count * atoms):
        return None
    width = size // count
    if stored.count == count:
        return stored
    if count == stored.width and count not in (1, 3) and width > 1:  # DeePMD would misread a frame in each column
        return None

    def read(rows: slice) -> NDArray[Any]:
        start, stop = rows.start * width, rows.stop * width
        first, skipped = divmod(start, stored.width)
        values = stored.read(slice(first, -(-stop // stored.width)))
        return np.ravel(values)[skipped : skipped + stop - start].reshape(-1, width)

    return Frames(count, width, read)


@functools.lru_cache(_REMEMBERED_FILES)
def _words(storage: Storage, file: Entry) -> tuple[str, ...]:
    return tuple(decode(storage.read(file.url), errors="backslashreplace").split())


@functools.lru_cache(_REMEMBERED_FILES)
def _from_file(storage: Storage, file: Entry) -> Frames:
    source, name = ranges.of_file(storage, file), urls.redact(file.url)
    if file.url.endswith(".raw"):
        return _from_text(source, name)
    try:
        info, place = npy.describe(source)
    except DataError as error:
        error.message = f"{name}: {error.message}"
        raise
    if place.start + place.span(info.shape) > file.size:
        raise damaged(f"{name} is truncated")
    return _numbers(name, info, lambda box: place.read(source, box))


def _from_text(source: ranges.Bytes, name: str) -> Frames:
    """One frame a line. Only where each starts is kept."""
    starts = []
    width = end = 0
    for offset, line in lines(source):
        end = offset + len(line)
        if numbers := _text(line).partition("#")[0].strip():
            starts.append(offset)
            width = width or len(numbers.split())
    edges = np.array([*starts, end])

    def read(rows: slice) -> NDArray[Any]:
        try:
            frames = source(int(edges[rows.start]), int(edges[rows.stop])).splitlines()
            table = np.loadtxt(list(map(_text, frames)), ndmin=2)
            return table.reshape(rows.stop - rows.start, width)
        except ValueError as error:
            where = f"frames {rows.start} to {rows.stop - 1} of {name}"
            raise damaged(f"{where} are not lines of {width} numbers: {str(error).partition(';')[0]}") from error

    return Frames(len(starts), width, read)


def _text(line: bytes) -> str:
    return line.decode("utf-8-sig", "backslashreplace")  # a comment may be in any encoding


def _words_of_dataset(group: Any, path: str) -> list[str]:
    return [_text(word) if isinstance(word, bytes) else str(word) for word in np.ravel(group[path][()]).tolist()]


def _from_dataset(group: Any, path: str) -> Frames:
    dataset = group[path]

    def read(box: tuple[slice, ...]) -> NDArray[Any]:
        with calling_hdf5():
            return np.asarray(dataset[box])

    return _numbers(dataset.name, ArrayInfo(("",) * dataset.ndim, dataset.shape, dataset.dtype, {}), read)


def _numbers(name: str, info: ArrayInfo, read: Callable[[tuple[slice, ...]], NDArray[Any]]) -> Frames:
    if info.dtype.kind not in "biuf":
        raise DataError(f"{name} holds {info.dtype}, not real numbers", hint="convert it, or move it out of the system")
    if not info.shape:
        return Frames(1, 1, lambda _: read(()))
    return Frames(info.shape[0], math.prod(info.shape[1:]), lambda rows: read((rows, *info.whole[1:])))
