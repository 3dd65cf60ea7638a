"""`format: deepmd`: systems of any sizes as one table of frames, padded along `atom`."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt

from pipeline import ArrayInfo, DataError, Entry, Storage, axes, urls
from stages.atoms.systems import MIXED_TYPES, TYPE_MAP, TYPES, System, systems_in
from stages.fetch.reader import Box, Contents, Reader

FRAME, ATOM, XYZ = "frame", "atom", "xyz"
_VECTOR, _MATRIX = {XYZ: 3}, {"vector": 3, XYZ: 3}
_PER_FRAME: dict[str, dict[str, int]] = {"energy": {}, "box": _MATRIX, "virial": _MATRIX, "dipole": _VECTOR}
_PER_ATOM: dict[str, dict[str, int]] = dict.fromkeys(("coord", "force", "spin", "force_mag", "atomic_dipole"), _VECTOR)
_PER_ATOM |= {"atom_ener": {}, "atom_pref": {}, "atom_dipole": _VECTOR}
_UNITS = {"coord": "angstrom", "box": "angstrom", "energy": "eV", "atom_ener": "eV", "force": "eV/angstrom"}
_UNITS |= {"virial": "eV"}


class DeePMD(Reader):
    """One system, a list, or a tree of them. A label that a system lacks is NaN, and so is padding.

    `type` numbers each atom by `type_map`, with -1 for padding, where `mask` is false. `periodic` and
    the coordinate `system` describe each frame. The rows of `box` are the cell's vectors.
    """

    type_map: tuple[str, ...] | None = None
    """The elements, in the order of their numbers. By default all that the systems name, as they first appear."""
    atoms: PositiveInt | None = None
    """The length of `atom`. By default that of the largest system."""
    quantities: dict[str, int] | None = None
    """What to read, with the values that each has for a frame or an atom. By default all that any system has."""
    set_prefix: str = "set"

    def gather(self, storage: Storage, found: Sequence[Entry]) -> tuple[Self, list[Entry]]:
        units = [unit for entry in found for unit in _units(storage, entry)]
        names: dict[str, None] = {}
        atoms, widths, unnamed, most = 0, dict[str, int](), None, 0
        for unit in units:
            with systems_in(storage, unit, self.set_prefix) as systems:
                for system in systems:
                    names |= dict.fromkeys(system.type_map or ())
                    atoms, most = max(atoms, len(system.types)), max(most, int(system.types.max()))
                    unnamed = unnamed or (system.name if system.type_map is None else None)
                    for name, frames in (item for own in system.sets for item in own.items()):
                        widths.setdefault(name, frames.width // len(system.types) if _is_atomic(name) else frames.width)
        if unnamed and names and self.type_map is None:
            hint = "add one, or say what its numbers mean with `format: {use: deepmd, type_map: [...]}`"
            raise DataError(f"the system {unnamed} has no {TYPE_MAP}, but others do", hint=hint, field="url")
        widths.pop(MIXED_TYPES, None)
        type_map = self.type_map or tuple(names) or tuple(map(str, range(most + 1)))
        settled = {"type_map": type_map, "atoms": self.atoms or atoms, "quantities": self.quantities or widths}
        return self.model_copy(update=settled), units

    @contextlib.contextmanager
    def open(self, storage: Storage, entry: Entry) -> Iterator[Contents]:
        with systems_in(storage, entry, self.set_prefix) as systems:
            count, atoms = sum(system.frames for system in systems), self.atoms or 0
            if large := next((system for system in systems if len(system.types) > atoms), None):
                raise DataError(f"the system {large.name} has {len(large.types)} atoms, but `atoms` is {atoms}")

            def info(sizes: Mapping[str, int], dtype: type, **attrs: Any) -> ArrayInfo:
                return ArrayInfo((FRAME, *sizes), (count, *sizes.values()), np.dtype(dtype), attrs)

            arrays = {
                name: info(
                    self._axes(name),
                    np.float64,
                    **{axes.FLOAT64: 1},
                    **({"units": _UNITS[name]} if name in _UNITS else {}),
                )
                for name in sorted(self.quantities or (), key=lambda name: (name != "coord", name))
            }
            arrays["type"] = info({ATOM: atoms}, np.int32, classes=list(self.type_map or ()))
            arrays |= {"mask": info({ATOM: atoms}, bool), "periodic": info({}, bool), "system": info({}, object)}
            yield Contents(arrays, functools.partial(self._read, systems, arrays), {"coordinates": "system"})

    def _axes(self, name: str) -> dict[str, int]:
        width = (self.quantities or {})[name]
        own = {**_PER_FRAME, **_PER_ATOM}.get(name, {f"{name}_value": width})
        return {ATOM: self.atoms or 0, **own} if _is_atomic(name) else own

    def _read(self, systems: Sequence[System], arrays: Mapping[str, ArrayInfo], name: str, box: Box) -> NDArray[Any]:
        info, start = arrays[name], 0
        out = np.empty((box[0].stop - box[0].start, *info.shape[1:]), info.dtype)
        for system in systems:
            for own in system.sets:
                first, stop = max(box[0].start, start), min(box[0].stop, start + own["coord"].count)
                if first < stop:
                    target = out[first - box[0].start : stop - box[0].start]
                    self._fill(target, name, system, own, slice(first - start, stop - start))
                start += own["coord"].count
        return out[(slice(None), *box[1:])]

    def _fill(self, out: NDArray[Any], name: str, system: System, own: Mapping[str, Any], rows: slice) -> None:
        count = len(system.types)
        if name in ("system", "periodic"):
            out[...] = system.name if name == "system" else system.periodic
        elif name in ("type", "mask"):
            types = np.full(out.shape, -1)
            stored = own[MIXED_TYPES].read(rows).reshape(len(out), count) if MIXED_TYPES in own else system.types
            types[:, :count] = self._renumber(system, stored.astype(np.int64))
            out[...] = types if name == "type" else types >= 0
        else:
            out[...] = np.nan
            if name in own:
                values = own[name].read(rows).reshape(len(out), -1)
                target = out[:, :count] if _is_atomic(name) else out
                if _is_atomic(name) and values.size < target.size:
                    target[:, _covered(system, name, values.shape[1] // math.prod(out.shape[2:]))] = values.reshape(
                        len(out), -1, *out.shape[2:]
                    )
                elif values.size == target.size:
                    target[...] = values.reshape(target.shape)
                else:
                    raise DataError(
                        f"the system {system.name} has {values.shape[1]} values of {name} a frame, not {target[0].size}"
                    )

    def _renumber(self, system: System, types: NDArray[np.int64]) -> NDArray[np.int64]:
        ours = list(self.type_map or ())
        theirs = list(system.type_map or ours)
        for number in np.unique(types[types >= 0]).tolist():
            if number >= len(theirs) or theirs[number] not in ours:
                element = f"'{theirs[number]}'" if number < len(theirs) else f"number {number}"
                raise DataError(
                    f"the system {system.name} has the element {element}, and the type map is {ours}",
                    hint="add it to `type_map`",
                )
        numbers = np.array([ours.index(name) if name in ours else -1 for name in theirs])
        return np.where(types >= 0, numbers[types], -1)


def _is_atomic(name: str) -> bool:
    return name in _PER_ATOM or name == "aparam"


def _covered(system: System, name: str, count: int) -> NDArray[np.bool_]:
    """The atoms that a label of some elements only is about, where just one choice of elements fits."""
    elements, sizes = np.unique(system.types, return_counts=True)
    choices = [[bool(bits >> i & 1) for i in range(len(elements))] for bits in range(1, 2 ** min(len(elements), 12))]
    fitting = [choice for choice in choices if sizes[choice].sum() == count]
    if len(fitting) != 1 or len(elements) > 12 or "dipole" not in name:
        hint = "save it for every atom, or leave it out of `variables`"
        raise DataError(f"the system {system.name} has {name} for {count} of its {len(system.types)} atoms", hint=hint)
    return np.isin(system.types, elements[fitting[0]])


def _units(storage: Storage, entry: Entry) -> list[Entry]:
    """The systems' folders and HDF5 files in or below a match."""
    if not entry.is_folder:
        return [entry]
    below = storage.walk(entry.url)
    folders = {file.url.removesuffix(f"/{TYPES}") for file in below if file.url.endswith(f"/{TYPES}")}
    for file in below:
        owner = file.url.rsplit("/", 2 if file.url.endswith(".npy") else 1)[0]
        if file.url.endswith(("/coord.npy", "/coord.raw")) and owner not in folders:
            raise DataError(f"the system {urls.redact(owner)} has no {TYPES}", hint="add it", field="url")
    units = [Entry(url, 0, "", is_folder=True) for url in folders]
    units += [file for file in below if file.url.endswith((".hdf5", ".h5"))]
    if not units:
        raise DataError(f"there is no {TYPES} in or below {urls.redact(entry.url)}", hint="check the path", field="url")
    return sorted(units, key=lambda unit: urls.natural_key(unit.url))
