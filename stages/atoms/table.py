"""What the atomistic formats share: systems of any sizes as one table of frames, padded along `atom`."""

from __future__ import annotations

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt, field_validator

from pipeline import ArrayInfo, DataError, Entry, Storage, axes, urls
from stages.sources.files import naming
from stages.sources.reader import Box, Contents, Reader, Undeclared

FRAME, ATOM, XYZ, VECTOR = "frame", "atom", "xyz", "vector"
SYSTEM, SET, NUMBER, ATOMS = "system", "set", "system_frame", "atoms"
"""The coordinates of a frame: its system, its set and its number within that, and its count of atoms."""
MIXED_TYPES, PBC = "real_atom_types", "pbc"
PARAMETERS = ("fparam", "aparam")
"""What a model may be told besides the positions: values of the frame, and values of each atom."""

_ARROW, _MATRIX = {XYZ: 3}, {VECTOR: 3, XYZ: 3}
_PER_FRAME: dict[str, dict[str, int]] = {"energy": {}, "box": _MATRIX, "virial": _MATRIX, "dipole": _ARROW}
_PER_ATOM: dict[str, dict[str, int]] = dict.fromkeys(("coord", "force", "spin", "force_mag", "atomic_dipole"), _ARROW)
_PER_ATOM |= {"atom_ener": {}, "atom_pref": {}, MIXED_TYPES: {}}
_KNOWN = {**_PER_FRAME, **_PER_ATOM, PBC: {VECTOR: 3}}
_MADE = {"type", "mask", "periodic", SYSTEM, SET, NUMBER, ATOMS, FRAME, ATOM, XYZ, VECTOR}
UNITS = {"coord": "angstrom", "box": "angstrom", "energy": "eV", "atom_ener": "eV", "force": "eV/angstrom"}
UNITS |= {"virial": "eV"}
_MOST_ELEMENTS_TRIED = 12


@dataclass(frozen=True)
class Frames:
    """One quantity of one set."""

    count: int
    width: int
    """The values of a frame."""
    read: Callable[[slice], NDArray[Any]]


@dataclass(frozen=True)
class System:
    """Consecutive frames with one count of atoms."""

    name: str
    types: NDArray[np.int64]
    type_map: Sequence[str] | None
    pbc: tuple[bool, bool, bool]
    sets: Sequence[Mapping[str, Frames]]
    first: int = 0
    """The number of its first frame in its file."""
    unfit: Mapping[str, str] = field(default_factory=dict)
    """Quantities that it has but that cannot be read, with the cause."""


class AtomReader(Reader):
    """A label that a system lacks is NaN, and so is padding. Define `systems`.

    `type` numbers each atom by `type_map`, with -1 for padding, where `mask` is false. The rows of `box`
    are the cell's vectors, and are NaN where a frame is not periodic. Atoms keep their order, and are not wrapped
    into the cell. A quantity of another name is taken to be per atom if that starts with `atom_` or `atomic_`.
    """

    version: ClassVar[int] = 2

    type_map: tuple[str, ...] | None = None
    """The elements, in the order of their numbers. By default all that the systems name, as they first appear."""
    atoms: PositiveInt | None = None
    """The length of `atom`. By default that of the largest system."""
    quantities: dict[str, PositiveInt] | None = None
    """What to read, with the values that each has for a frame or an atom. By default all that any system has."""
    labeled: tuple[str, ...] | None = None
    """The elements that `atomic_dipole` is about, where it is saved for some atoms only. Their count usually tells."""

    @field_validator("type_map")
    @classmethod
    def _check_names(cls, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
        if names and len(set(names)) < len(names):
            raise ValueError("it names an element twice")
        return names or None

    def systems(self, storage: Storage, entry: Entry) -> AbstractContextManager[Sequence[System]]:
        """Open one of the reader's units, and describe the systems in it."""
        raise NotImplementedError

    def settle(self, storage: Storage, units: Sequence[Entry]) -> Self:
        def describe(unit: Entry) -> list[System]:
            with naming(unit), self.systems(storage, unit) as own:
                return list(own)

        with ThreadPoolExecutor(1 if urls.is_local(units[0].url) else 16) as pool:
            systems = [system for own in pool.map(describe, units) for system in own]
        unnamed = [system for system in systems if system.type_map is None]
        if not self.type_map and 0 < len(unnamed) < len(systems):
            hint = "add one, or say what its numbers mean with `format: {use: deepmd, type_map: [...]}`"
            raise DataError(f"the system {unnamed[0].name} has no type_map.raw, but others do", hint=hint, field="url")
        slabs = any(any(system.pbc) != all(system.pbc) for system in systems)
        settled = self.model_copy(
            update={
                "type_map": self.type_map or elements_of(systems),
                "atoms": self.atoms or max(len(system.types) for system in systems),
                "quantities": (self.quantities or _widths(systems)) | ({PBC: 3} if slabs else {}),
            }
        )
        for system in systems:
            settled._check(system)
        return settled

    @contextlib.contextmanager
    def open(self, storage: Storage, entry: Entry) -> Iterator[Contents]:
        if not (self.type_map and self.atoms and self.quantities):
            name = type(self).__name__.lower()
            message = "it belongs to systems of atoms, which are read together"
            raise Undeclared(message, hint=f"add `format: {name}` on fetch", fields={"format": name})
        with self.systems(storage, entry) as systems:
            runs = [run for system in systems for run in _runs(system)]
            edges = np.cumsum([0, *(run.quantities["coord"].count for run in runs)])

            def info(sizes: Mapping[str, int], dtype: type, **attrs: Any) -> ArrayInfo:
                return ArrayInfo((FRAME, *sizes), (int(edges[-1]), *sizes.values()), np.dtype(dtype), attrs)

            arrays = {}
            for name in sorted(self.quantities, key=lambda name: (name != "coord", name)):
                sizes = self._axes(name)
                arrays[name] = info(sizes, bool) if name == PBC else info(sizes, np.float64, **attrs_of(name))
            arrays["type"] = info({ATOM: self.atoms}, np.int32, classes=list(self.type_map))
            arrays |= {"mask": info({ATOM: self.atoms}, bool), "periodic": info({}, bool), SYSTEM: info({}, object)}
            arrays |= dict.fromkeys((SET, NUMBER, ATOMS), info({}, np.int32))

            def read(name: str, box: Box) -> NDArray[Any]:
                start, stop = box[0].start, box[0].stop
                out = np.empty((stop - start, *arrays[name].shape[1:]), arrays[name].dtype)
                for i in range(int(np.searchsorted(edges, start, "right")) - 1, int(np.searchsorted(edges, stop))):
                    low, high = max(start, int(edges[i])), min(stop, int(edges[i + 1]))
                    self._fill(out[low - start : high - start], name, runs[i], slice(low - edges[i], high - edges[i]))
                return out[(slice(None), *box[1:])]

            yield Contents(arrays, read, {"coordinates": " ".join((SYSTEM, SET, NUMBER, ATOMS))})

    def _axes(self, name: str) -> dict[str, int]:
        assert self.atoms and self.quantities, "the reader must be settled"
        return axes_of(name, self.atoms, self.quantities[name])

    def _check(self, system: System) -> None:
        """Find what would fail later, while the run is planned."""
        count = len(system.types)
        if count > (self.atoms or 0):
            message = f"the system {system.name} has {count} atoms, but `atoms` is {self.atoms}"
            raise DataError(message, hint="raise it, or leave it out", field="format")
        for own in system.sets:
            if MIXED_TYPES not in own or system.types.any():  # in a mixed-type system they are all 0, and mean nothing
                self._renumber(system, system.types)
            for name in own.keys() & (self.quantities or {}).keys():
                self._check_width(system, name, own[name].width, is_mixed=MIXED_TYPES in own)

    def _check_width(self, system: System, name: str, width: int, is_mixed: bool) -> None:
        each = math.prod(size for dim, size in self._axes(name).items() if dim != ATOM)
        wanted = each * len(system.types) if is_atomic(name) else each
        if width == wanted:
            return
        may_cover_some_atoms = name.startswith("atomic_") and width % each == 0 and not is_mixed
        if not may_cover_some_atoms:
            message = f"the system {system.name} has {width} values of {name} a frame, not {wanted}"
            hint = f"correct it, or list what to read in the format's `quantities`: {self.quantities}"
            raise DataError(message, hint=hint, field="url")
        self._covered(system, name, width // each)

    def _fill(self, out: NDArray[Any], name: str, run: _Run, rows: slice) -> None:
        """Write some rows of one set into `out`, with their padding."""
        system, stored = run.system, run.quantities
        count = len(system.types)
        facts = {SYSTEM: system.name, SET: run.set, ATOMS: count, "periodic": any(system.pbc), PBC: system.pbc}
        if name in facts:
            out[...] = facts[name]
        elif name == NUMBER:
            out[...] = run.first + np.arange(rows.start, rows.stop)
        elif name in ("type", "mask"):
            given = stored[MIXED_TYPES].read(rows).reshape(len(out), count) if MIXED_TYPES in stored else system.types
            types = np.full(out.shape, -1)
            types[:, :count] = self._renumber(system, given)
            out[...] = types if name == "type" else types >= 0
        elif name not in stored:
            out[...] = np.nan
        elif is_atomic(name):
            values = stored[name].read(rows).reshape(len(out), -1, *out.shape[2:])
            labelled = slice(count) if values.shape[1] == count else self._covered(system, name, values.shape[1])
            out[...] = np.nan
            out[:, labelled] = values
        else:
            out[...] = stored[name].read(rows).reshape(out.shape)

    def _renumber(self, system: System, stored: NDArray[Any]) -> NDArray[np.int64]:
        """A system's types, numbered by the reader's type map instead of its own."""
        ours = list(self.type_map or ())
        theirs = list(system.type_map or ours)
        types = stored.astype(np.int64)
        if (types != stored).any():
            raise DataError(f"the system {system.name} has types that are not whole numbers", field="url")
        for number in np.unique(types[types >= 0]).tolist():
            if number >= len(theirs) or theirs[number] not in ours:
                element = f"'{theirs[number]}'" if number < len(theirs) else f"number {number}"
                raise DataError(
                    f"the system {system.name} has the element {element}, and the type map is {ours}",
                    hint="add it to `type_map`",
                    field="format",
                )
        numbers = np.array([ours.index(name) if name in ours else -1 for name in theirs])
        return np.where(types >= 0, numbers[types.clip(0)], -1)

    def _covered(self, system: System, name: str, count: int) -> NDArray[np.int64]:
        """The atoms that a label of some elements only is about."""
        names = np.array(system.type_map or self.type_map)[system.types]
        elements = np.unique(names).tolist()
        choices: list[Sequence[str]] = [self.labeled] if self.labeled else []
        if not choices and len(elements) <= _MOST_ELEMENTS_TRIED:
            choices = [own for size in range(1, len(elements)) for own in itertools.combinations(elements, size)]
        fitting = [found for own in choices if len(found := np.flatnonzero(np.isin(names, own))) == count]
        if len(fitting) != 1:
            message = f"the system {system.name} has {name} for {count} of its {len(names)} atoms"
            hint = "say which elements those are, as in `format: {use: deepmd, labeled: [O]}`"
            raise DataError(message, hint=hint, field="format")
        return fitting[0]


@dataclass(frozen=True)
class _Run:
    """One set of a system, and the number of its first frame there."""

    system: System
    set: int
    first: int
    quantities: Mapping[str, Frames]


def _runs(system: System) -> list[_Run]:
    firsts = itertools.accumulate((own["coord"].count for own in system.sets), initial=system.first)
    return [_Run(system, i, first, own) for i, (first, own) in enumerate(zip(firsts, system.sets, strict=False))]


def is_atomic(name: str) -> bool:
    return name in _PER_ATOM or name == "aparam" or name.startswith(("atom_", "atomic_"))


def axes_of(name: str, atoms: int, width: int = 1) -> dict[str, int]:
    """The axes of a quantity after `frame`. `width` counts only where the name does not tell the shape."""
    sizes = _KNOWN.get(name, {f"{name}_value": width})
    return {ATOM: atoms, **sizes} if is_atomic(name) else sizes


def attrs_of(name: str) -> dict[str, Any]:
    return {axes.FLOAT64: 1, "units": UNITS[name]} if name in UNITS else {axes.FLOAT64: 1}


def elements_of(systems: Sequence[System]) -> tuple[str, ...]:
    """All that the systems name, as they first appear. Where none is named, their numbers stand for them."""
    names = dict.fromkeys(name for system in systems for name in system.type_map or ())
    count = max((int(system.types.max()) + 1 for system in systems), default=0)
    return tuple(names or map(str, range(count)))


def run_starts(*labels: NDArray[Any]) -> NDArray[np.int64]:
    """The first row, and each row where any of some labels changes, such as the system."""
    changes = np.logical_or.reduce([label[1:] != label[:-1] for label in labels])
    return np.flatnonzero(np.append(True, changes))


def _widths(systems: Sequence[System]) -> dict[str, int]:
    """Every quantity that a table can hold, with its values for a frame or an atom."""
    found = _widths_found(systems)
    unfit = {name: cause for system in systems for name, cause in system.unfit.items()}
    for name, cause in unfit.items():
        found.pop(name, None)
        warnings.warn(f"'{name}' is left out: {cause}", stacklevel=1)
    widths = {}
    for name, seen in found.items():
        width = next(iter(seen))
        if name in _MADE:
            cause = "its name is taken"
        elif len(seen) > 1 or width < 1 or width != int(width):
            sizes = " and ".join(f"{size:g} in {system}" for size, system in itertools.islice(seen.items(), 2))
            cause = f"its values for each {ATOM if is_atomic(name) else FRAME} are {sizes}"
        else:
            widths[name] = int(width)
            continue
        if name in PARAMETERS:
            hint = f"give every system as many; or, if the model does not take it, add `ignore: [{name}]` to the format"
            raise DataError(f"'{name}' cannot be read: {cause}", hint=hint, field="url")
        warnings.warn(f"'{name}' is left out: {cause}", stacklevel=1)
    return widths


def _widths_found(systems: Sequence[System]) -> dict[str, dict[float, str]]:
    """For each quantity, the widths that it comes in, each with the first system that has it."""
    found: dict[str, dict[float, str]] = {}
    for system in systems:
        for name, frames in itertools.chain.from_iterable(own.items() for own in system.sets):
            if name in _KNOWN:
                width: float = math.prod(_KNOWN[name].values())
            else:
                width = frames.width / (len(system.types) if is_atomic(name) else 1)
            found.setdefault(name, {}).setdefault(width, system.name)
    found.pop(MIXED_TYPES, None)
    return found
