"""`format: extxyz`: extended XYZ, parsed by ASE. Frames of one file with one formula are a system."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from pipeline import ConfigError, DataError, Entry, Role, Storage, limits, suggest, urls
from stages.atoms.table import MIXED_TYPES, AtomReader, Frames, System, is_atomic
from stages.sources import ranges
from stages.sources.files import expand, match
from stages.sources.reader import Contents, damaged
from stages.sources.text import lines

_ENDINGS = (".xyz", ".extxyz", ".xyz.gz", ".extxyz.gz")
_USUAL_KEYS = {"energy": ("energy",), "force": ("forces", "force"), "virial": ("virial",), "stress": ("stress",)}
_USUAL_KEYS |= {"dipole": ("dipole",), "atom_ener": ("energies",), "fparam": ("fparam",), "aparam": ("aparam",)}
_STRUCTURE = {"species", "pos", "Z", "Lattice", "Properties", "pbc"}
_SPELLINGS = {key.lower(): key for key in ("Lattice", "Properties", "pbc")}
_KEY = re.compile(r'"[^"]*"|(?<!\S)(\w+)(?=\s*=)')
_SIX_COMPONENTS = re.compile(r'(?<!\S)(stress)(\s*=\s*"\s*(?:[^\s"]+\s+){5}[^\s"]+\s*")', re.IGNORECASE)
_FROM_VOIGT = [0, 5, 4, 5, 1, 3, 4, 3, 2]


@dataclass(frozen=True)
class _Kind:
    """What consecutive frames share."""

    formula: tuple[tuple[str, int], ...]
    pbc: tuple[bool, bool, bool]
    widths: tuple[tuple[str, int], ...]
    """The values that a frame has of each numeric key."""
    columns: frozenset[str]
    """The keys that have values for each atom."""
    respelt: bool = False
    """Whether its cell or its columns are under a key in other letters, such as `lattice`."""


class ExtXYZ(AtomReader):
    """Extended XYZ files, gzipped or not, in Å and eV. Frames keep their order; a stress becomes a virial.

    It reads `energy`, `forces`, `virial`, `stress`, `dipole`, `energies`, `fparam` and `aparam`, in any case of
    letters. Any other key is read if `keys` names it, under a name that starts with `atom_` if it is a column.
    """

    keys: Annotated[dict[str, str], Role.UNORDERED] = Field(default_factory=dict)
    """The files' names for quantities: `{energy: REF_energy, force: REF_forces, stress: REF_stress}`."""

    @classmethod
    def recognises(cls, head: bytes, name: str) -> bool:
        return name.endswith(_ENDINGS)

    def units(self, storage: Storage, pattern: str) -> list[Entry]:
        files = []
        for entry in match(storage, pattern):
            below = expand(storage, [entry])
            files += [file for file in below if file.url.endswith(_ENDINGS) or not entry.is_folder]
        if not files:
            raise DataError(f"there is no .xyz file in {urls.redact(pattern)}", hint="check the path", field="url")
        return files

    def settle(self, storage: Storage, units: Sequence[Entry]) -> Self:
        """A label may be in some files only, but a key that none has is a slip."""
        settled = super().settle(storage, units)
        present: set[str] = set()
        for unit in units:
            if set(self.keys.values()) <= present:
                break
            present |= {key for kind, _ in _survey(storage, unit)[1] for key, _ in kind.widths}
        self._require(list(self.keys), present)
        return settled

    @contextlib.contextmanager
    def systems(self, storage: Storage, entry: Entry) -> Iterator[Sequence[System]]:
        edges, runs = _survey(storage, entry)
        self._check_keys(entry, {key for kind, _ in runs for key, _ in kind.widths})
        with ranges.unpacked(storage, entry) as (source, _):

            @functools.cache  # every quantity asks for the same frames
            def parsed(start: int, stop: int) -> list[dict[str, Any]]:
                text = source(int(edges[start]), int(edges[stop]))
                cuts = itertools.pairwise((edges[start : stop + 1] - edges[start]).tolist())
                return [_parse(text[low:high], number) for number, (low, high) in enumerate(cuts, start)]

            yield [self._system(urls.redact(entry.url), kind, frames, parsed) for kind, frames in runs]

    @contextlib.contextmanager
    def open(self, storage: Storage, entry: Entry) -> Iterator[Contents]:
        with super().open(storage, entry) as contents:
            kinds = {kind for kind, _ in _survey(storage, entry)[1]}
            read = {key for kind in kinds for key in self._sources({key for key, _ in kind.widths}).values()}
            usual = read - set(self.keys.values())
            respelt = any(key != key.lower() for key in usual) or any(kind.respelt for kind in kinds)
            corrections = ["some keys are read though they are in other letters"] if respelt else []
            yield replace(contents, corrections=corrections)

    def _require(self, names: Sequence[str], present: set[str]) -> None:
        for name, key in self.keys.items():
            if key not in present and name in names:
                raise DataError(
                    f"no frame has '{key}'", hint=suggest(key, present, "keys"), field=f"format.keys.{name}"
                )

    def _check_keys(self, entry: Entry, present: set[str]) -> None:
        self._require(("energy", "force"), present)
        read = set(self._sources(present).values())
        if not self.quantities and not {"energy", "force"} <= self._sources(present).keys() and present - read:
            warnings.warn(
                f"{urls.redact(entry.url)} lacks `energy` or `forces`, but has {', '.join(sorted(present - read))}: "
                "to read those, write `format: {use: extxyz, keys: {energy: ..., force: ...}}`",
                stacklevel=1,
            )

    def _sources(self, present: set[str]) -> dict[str, str]:
        """The key that each quantity comes from. A key that was named beats a usual one."""
        usual = {name: keys for name, keys in _USUAL_KEYS.items() if name != "virial" or "stress" not in self.keys}
        spelt = {name: [_respelt(present, key) for key in keys] for name, keys in usual.items()}
        options: dict[str, list[str | None]] = spelt | {name: [key] for name, key in self.keys.items()}
        return {name: key for name, keys in options.items() for key in reversed(keys) if key and key in present}

    def _system(self, file: str, kind: _Kind, frames: range, parsed: Any) -> System:
        """A run of alike frames. `parsed` gives the file's frames from one number up to another."""
        elements = [element for element, _ in kind.formula]
        atoms = sum(count for _, count in kind.formula)
        widths = dict(kind.widths)
        sources = self._sources(set(widths))

        def quantity(width: int, value: Any) -> Frames:
            def read(rows: slice) -> NDArray[Any]:
                return np.array([value(frame) for frame in parsed(frames.start + rows.start, frames.start + rows.stop)])

            return Frames(len(frames), width, read)

        arrays = {name: quantity(widths[key], functools.partial(_flat, key)) for name, key in sources.items()}
        for name, key in sources.items():
            if is_atomic(name) and arrays[name].width % atoms:
                raise DataError(f"'{key}' is not a column of frame {frames[0]}, so it cannot be {name}")
            if name in self.keys and key in kind.columns and not is_atomic(name):
                hint = "call it force, atom_ener, aparam, or a name of your own that starts with atom_"
                raise DataError(f"'{key}' is a column, so it cannot be {name}", hint=hint, field=f"format.keys.{name}")
        if arrays.pop("stress", None) and "virial" not in arrays and all(kind.pbc):
            arrays["virial"] = quantity(9, functools.partial(_virial, sources["stress"]))
        arrays["coord"] = quantity(3 * atoms, functools.partial(_flat, "positions"))
        arrays[MIXED_TYPES] = quantity(atoms, lambda frame: [elements.index(symbol) for symbol in frame["species"]])
        if any(kind.pbc):
            arrays["box"] = quantity(9, functools.partial(_flat, "Lattice"))
        formula = "".join(f"{element}{count if count > 1 else ''}" for element, count in sorted(kind.formula))
        types = np.repeat(np.arange(len(elements)), [count for _, count in kind.formula])
        return System(f"{file}#{formula}", types, elements, kind.pbc, [arrays], frames.start)


def _flat(key: str, frame: Mapping[str, Any]) -> NDArray[np.float64]:
    return np.ravel(np.asarray(frame[key], np.float64))


def _virial(key: str, frame: Mapping[str, Any]) -> NDArray[np.float64]:
    stress = _flat(key, frame)
    if len(stress) not in (6, 9):
        raise DataError(f"'{key}' has {len(stress)} values, and a stress has 6 or 9")
    full = stress[_FROM_VOIGT] if len(stress) == 6 else stress
    return np.asarray(-abs(np.linalg.det(frame["Lattice"])) * full)


def _ase() -> Any:
    try:
        import ase.io.extxyz
    except ImportError as error:
        raise ConfigError("extended XYZ needs ASE", hint="pip install 'chunkline[ase]'") from error
    return ase


@functools.lru_cache(1 << 12)
def _survey(storage: Storage, entry: Entry) -> tuple[NDArray[np.int64], list[tuple[_Kind, range]]]:
    """Where each frame starts, and the runs of alike ones. No number of an atom is parsed."""
    starts: list[int] = []
    kinds: list[_Kind] = []
    end = 0
    seen: dict[_Kind, _Kind] = {}
    with ranges.unpacked(storage, entry, is_text=True) as (source, _):
        numbered = lines(source)
        for offset, line in numbered:
            word = _text(line).strip()
            if not word:
                continue
            count = int(word) if word.isascii() and word.isdigit() and len(word) < 100 else 0
            if not count:
                raise damaged(f"frame {len(starts)} should start with its count of atoms, not {line[:40].strip()!r}")
            if count > limits.AXIS_STEPS:
                raise damaged(f"frame {len(starts)} claims {count:,} atoms, and the limit is {limits.AXIS_STEPS:,}")
            body = list(itertools.islice(numbered, count + 1))
            if len(body) <= count:
                raise damaged(f"it is truncated: frame {len(starts)} has {max(len(body) - 1, 0)} of {count} atoms")
            with _in_frame(len(starts)):
                kind = _kind(_text(body[0][1]).strip(), [text for _, text in body[1:]])
            kinds.append(seen.setdefault(kind, kind))
            starts.append(offset)
            end = body[-1][0] + len(body[-1][1])
    if not starts:
        raise damaged("it holds no frames")
    cuts = [0, *(i for i in range(1, len(kinds)) if kinds[i] is not kinds[i - 1]), len(kinds)]
    return np.array([*starts, end]), [(kinds[start], range(start, stop)) for start, stop in itertools.pairwise(cuts)]


def _comment(line: str) -> dict[str, Any]:
    """A frame's second line. Its usual keys count in any case of letters, and a stress may have six components."""
    if not line:
        return {}
    # ASE insists on nine components under this name, and knows the others in one spelling only.
    line = _SIX_COMPONENTS.sub(r"\1_voigt\2", line)
    line = _KEY.sub(lambda key: _SPELLINGS.get(key[1].lower(), key[1]) if key[1] else key[0], line)
    info: dict[str, Any] = _ase().io.extxyz.key_val_str_to_dict(line)
    for key in [key for key in info if key.lower() == "stress_voigt"]:
        info[key.removesuffix("_voigt")] = info.pop(key)[_FROM_VOIGT].reshape(3, 3)
    return info


def _respelt(present: Collection[str], usual: str) -> str | None:
    """The key that is a usual one, though it may be `Energy` for `energy`."""
    return usual if usual in present else min((key for key in present if key.lower() == usual), default=None)


def _kind(comment: str, atoms: Sequence[bytes]) -> _Kind:
    """What a frame is like, from its second line and the lines of its atoms."""
    ase = _ase()
    info = _comment(comment)
    words = str(info.get("Properties", "species:S:1:pos:R:3")).split(":")
    triples = zip(words[0::3], words[1::3], words[2::3], strict=True)
    columns = {name: (form, int(width)) for name, form, width in triples}
    places = dict(zip(columns, itertools.accumulate((width for _, width in columns.values()), initial=0), strict=False))
    if "pos" not in columns or not columns.keys() & {"Z", "species"}:
        raise ValueError("its Properties lack `pos`, or both `species` and `Z`")
    if len(atoms[-1].split()) < (wanted := sum(width for _, width in columns.values())):
        raise ValueError(f"its last atom has fewer than {wanted} columns")
    place = places.get("Z", places.get("species", 0))
    counts = Counter[str]()
    for word, count in Counter(line.split(None, place + 1)[place] for line in atoms).items():
        counts[ase.data.chemical_symbols[int(word)] if "Z" in places else word.decode().capitalize()] += count
    widths = {key: np.size(value) for key, value in info.items() if np.asarray(value).dtype.kind in "iuf"}
    widths |= {name: width * len(atoms) for name, (form, width) in columns.items() if form in "RI"}
    x, y, z = np.broadcast_to(info.get("pbc", "Lattice" in info), 3).astype(bool).tolist()
    if (x or y or z) and "Lattice" not in info:
        raise ValueError("it is periodic, but has no Lattice")
    respelt = any(_SPELLINGS.get(key.lower(), key) != key for key in _KEY.findall(comment))
    labels = tuple((key, width) for key, width in widths.items() if key not in _STRUCTURE)
    return _Kind(tuple(counts.items()), (x, y, z), labels, frozenset(columns), respelt)


def _parse(text: bytes, number: int) -> dict[str, Any]:
    with _in_frame(number):
        atoms = _ase().io.read(io.StringIO(_text(text), newline=None), 0, "extxyz", properties_parser=_comment)
    values = {**atoms.info, **atoms.arrays, **(atoms.calc.results if atoms.calc else {})}
    in_file = {key: values[name] for name, key in _ase().io.extxyz.PROPERTY_NAME_MAP.items() if name in values}
    return {**in_file, **values, "species": atoms.get_chemical_symbols(), "Lattice": atoms.cell.array}


def _text(data: bytes) -> str:
    """A comment may be in any encoding. Its odd bytes are kept apart, and not as backslashes, which ASE would drop."""
    return data.decode("utf-8-sig", "surrogateescape")


@contextlib.contextmanager
def _in_frame(number: int) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except (ValueError, KeyError, IndexError, OSError, AssertionError) as error:
        cause = f"{error} is not known" if isinstance(error, KeyError) else str(error)
        raise DataError(f"frame {number} is not extended XYZ: {cause}", hint="repair or remove it") from error
