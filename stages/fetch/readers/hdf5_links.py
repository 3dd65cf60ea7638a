"""HDF5 files that point at others: virtual datasets, external links, and values in raw files.

HDF5 would follow them itself, but it reads a missing source as zeros, can reach no file that is not on a local disk,
and does not say which files it has read. So they are followed here.
"""

from __future__ import annotations

import contextlib
import math
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline import DataError, Entry, Storage, urls
from stages.sources.files import beside, naming
from stages.sources.hdf5 import opened
from stages.sources.ranges import outer_index
from stages.sources.reader import Box

_DEEPEST = 8
_PAGE, _ALIGNED_BYTES = 4096, 1 << 20
Steps = list[NDArray[np.int64]]


@dataclass(frozen=True)
class _Part:
    """The part of a virtual dataset that one source fills."""

    file: str
    dataset: str
    steps: Steps
    """Along each axis of the virtual dataset."""
    selection: Any
    """In the source."""


class Links:
    """The files that one file leads to. Each is known by its path from that file's folder."""

    def __init__(self, storage: Storage, entry: Entry, stack: contextlib.ExitStack) -> None:
        self._storage, self.entry, self._stack = storage, entry, stack
        self._paths: dict[int, str] = {}
        self._linked: dict[str, Any] = {}
        self._entries: dict[str, Entry] = {}
        self.doubts: list[str] = []

    def keep(self, item: Any) -> None:
        """Hold an object for as long as the file is open."""
        self._stack.callback(id, item)

    def get(self, parent: Any, path: str, depth: int = 0) -> Any:
        """The group or dataset at a path; None if there is none."""
        import h5py

        item = parent.file if path.startswith("/") else parent
        for key in [key for key in path.split("/") if key not in ("", ".")]:
            link = item.get(key, getlink=True) if isinstance(item, h5py.Group) else None
            if isinstance(link, h5py.ExternalLink):
                item = self._follow(item, key, link, depth)
            else:
                item = None if link is None else item.get(key)
        if not getattr(item, "is_virtual", False):
            return item
        # h5py keeps the dataset's properties on it. Were they still open at exit, as a traceback may leave them,
        # HDF5 would crash as it shuts down.
        self._stack.callback(vars(item).pop, "_dcpl", None)
        if not urls.is_local(self.entry.url) and _is_unlimited(item):
            hint = "copy it and its sources to a local disk"
            raise DataError(
                f"the virtual dataset '{path}' grows with its sources, so its length is not known", hint=hint
            )
        return item

    def is_group(self, parent: Any, key: str) -> bool:
        import h5py

        if isinstance(parent.get(key, getlink=True), h5py.HardLink):
            return parent.get(key, getclass=True) is h5py.Group
        return isinstance(self.get(parent, key), h5py.Group)

    def sources(self, datasets: Iterable[Any]) -> dict[str, Entry]:
        """Every other file that was linked to, or that these datasets' values lie in. Each is checked."""
        for dataset in datasets:
            self._check(dataset, 0)
        return dict(self._entries)

    def read(self, dataset: Any, box: Box, depth: int = 0) -> NDArray[Any]:
        if not dataset.is_virtual:
            return self._read_raw(dataset, box) if dataset.external else _stored(dataset, box)
        out = np.full([part.stop - part.start for part in box], dataset.fillvalue, dataset.dtype)
        for part in _parts(dataset):
            inside = [np.flatnonzero((own >= b.start) & (own < b.stop)) for own, b in zip(part.steps, box, strict=True)]
            if not all(map(len, inside)):
                continue
            with self._source(dataset, part, depth) as (source, steps):
                block = self._block(source, steps, part, inside, depth)
            places = [own[chosen] - b.start for own, chosen, b in zip(part.steps, inside, box, strict=True)]
            out[outer_index(places)] = block
        return out

    def _block(self, source: Any, steps: Steps, part: _Part, inside: Steps, depth: int) -> NDArray[Any]:
        """A part's values at some of its steps. They pair with the source's in C order, whatever the two shapes."""
        ours, theirs = ([axis for axis, own in enumerate(side) if len(own) > 1] for side in (part.steps, steps))
        is_alike = [len(part.steps[axis]) for axis in ours] == [len(steps[axis]) for axis in theirs]
        if is_alike:
            for own, other in zip(ours, theirs, strict=True):
                steps[other] = steps[other][inside[own]]
        box = tuple(slice(int(own[0]), int(own[-1]) + 1) for own in steps)
        block: NDArray[Any] = self.read(source, box, depth + 1)[outer_index([own - own[0] for own in steps])]
        if is_alike:
            return block.reshape([len(own) for own in inside])
        return np.asarray(block.reshape([len(own) for own in part.steps])[outer_index(inside)])

    def _raw_files(self, dataset: Any) -> list[tuple[Entry, int, range]]:
        """For each file that holds a dataset's bytes: where they start in it, and which of the dataset's they are."""
        found, start, hint = [], 0, "put that file, whole, beside it"
        for name, offset, size in dataset.external:
            held = range(start, min(start + size, dataset.nbytes))
            if not held:
                break
            entry = self._find(dataset, name)[1]
            if entry is None or entry.size < offset + len(held):
                fault = "is not there" if entry is None else "is too short"
                raise DataError(f"the dataset '{dataset.name}' has values in {name}, which {fault}", hint=hint)
            found.append((entry, offset, held))
            start = held.stop
        return found

    def _read_raw(self, dataset: Any, box: Box) -> NDArray[Any]:
        rows, row_bytes = box[0] if box else slice(0, 1), math.prod(dataset.shape[1:]) * dataset.dtype.itemsize
        content = bytearray()
        for entry, offset, held in self._raw_files(dataset):
            start, stop = max(rows.start * row_bytes, held.start), min(rows.stop * row_bytes, held.stop)
            if start < stop:
                content += self._storage.read(entry.url, offset + start - held.start, offset + stop - held.start)
        values = np.frombuffer(content, dataset.dtype)
        return values.reshape(-1, *dataset.shape[1:])[:, *box[1:]] if box else values.reshape(())

    def _check(self, dataset: Any, depth: int) -> None:
        if getattr(dataset, "external", None):
            self._raw_files(dataset)
        if not getattr(dataset, "is_virtual", False):
            return
        parts = _parts(dataset)
        for part in parts:
            with self._source(dataset, part, depth) as (source, _):
                self._check(source, depth + 1)
        unmapped = dataset.size - sum(math.prod(map(len, part.steps)) for part in parts)
        if unmapped > 0 and not np.isnan(dataset.fillvalue):
            self.doubts.append(
                f"{unmapped:,} values of the virtual dataset '{dataset.name}' have no source, and read as "
                f"{dataset.fillvalue}; if they are missing, add `fill_value: {dataset.fillvalue}` on fetch"
            )

    @contextlib.contextmanager
    def _source(self, dataset: Any, part: _Part, depth: int) -> Iterator[tuple[Any, Steps]]:
        """The dataset that a part comes from, and the steps of it."""
        whose = f"the virtual dataset '{dataset.name}'"
        if depth > _DEEPEST:
            raise DataError(f"{whose} is among its own sources", hint="write it again")
        with contextlib.ExitStack() as stack:
            file = dataset.file if part.file == "." else self._open(dataset, part.file, stack)
            if file is None:
                hint = "put that file beside it; if it is this file under an earlier name, give it that name back"
                raise DataError(f"{whose} has values in {part.file}, which is not there", hint=hint)
            source = self.get(file, part.dataset)
            if getattr(source, "shape", None) is None:
                hint = "restore that file, or write the virtual dataset again"
                raise DataError(f"{whose} has values in '{part.dataset}' of {part.file}, which has none", hint=hint)
            steps = _steps(part.selection, source.shape)
            fits = len(steps) == source.ndim and all(
                own.size and own[-1] < n for own, n in zip(steps, source.shape, strict=True)
            )
            if not fits or math.prod(map(len, steps)) != math.prod(map(len, part.steps)):
                hint = "that file may be half written; else write the virtual dataset again"
                raise DataError(f"{whose} does not fit '{part.dataset}' {source.shape} in {part.file}", hint=hint)
            yield source, steps

    def _follow(self, parent: Any, key: str, link: Any, depth: int) -> Any:
        name = f"{self._path_of(parent)} {link.filename}"
        if name not in self._linked:
            self._linked[name] = self._open(parent, link.filename, self._stack)
        file = self._linked[name]
        item = None if file is None or depth > _DEEPEST else self.get(file, link.path, depth + 1)
        if item is None:
            self.doubts.append(
                f"'{key}' is left out: it is a link to '{link.path}' in {link.filename}, which is not there"
            )
            self._entries.setdefault(posixpath.basename(link.filename), Entry("", 0, ""))
        return item

    def _open(self, holder: Any, written: str, stack: contextlib.ExitStack) -> Any:
        """The HDF5 file that `holder` names; None if it is not there."""
        path, entry = self._find(holder, written)
        if entry is None:
            return None
        with naming(entry):
            file = stack.enter_context(opened(self._storage, entry))
        self._paths[hash(file.id.fileno)] = path
        return file

    def _find(self, holder: Any, written: str) -> tuple[str, Entry | None]:
        """The file that `holder` names: where it says, or else beside it, as after a move."""
        folder, written = posixpath.dirname(self._path_of(holder)), written.replace("\\", "/")
        stated = [written] if urls.is_local(self.entry.url) or not posixpath.isabs(written) else []
        for path in [posixpath.normpath(posixpath.join(folder, own)) for own in (*stated, posixpath.basename(written))]:
            try:
                entry = self._entries.get(path) or self._storage.stat(beside(self.entry.url, path))
            except FileNotFoundError:
                continue
            if entry.url:
                self._entries[path] = entry
                return path, entry
        return written, None

    def _path_of(self, item: Any) -> str:
        return self._paths.get(hash(item.id.fileno), "")


def _is_unlimited(dataset: Any) -> bool:
    return any(_unlimited_axis(source.vspace) is not None for source in dataset.virtual_sources())


def _unlimited_axis(selection: Any) -> int | None:
    from h5py import h5s

    if selection.get_select_type() != h5s.SEL_HYPERSLABS or not selection.is_regular_hyperslab():
        return None
    _, _, counts, blocks = selection.get_regular_hyperslab()
    return next((axis for axis, pair in enumerate(zip(counts, blocks, strict=True)) if h5s.UNLIMITED in pair), None)


def _parts(dataset: Any) -> list[_Part]:
    """A source whose name has `%b` stands for one numbered source for each block."""
    parts = []
    for vspace, file, name, selection in dataset.virtual_sources():
        steps, axis = _steps(vspace, dataset.shape), _unlimited_axis(vspace)
        if axis is None or "%b" not in file + name:
            parts.append(_Part(file.replace("%%", "%"), name, steps, selection))
            continue
        block = vspace.get_regular_hyperslab()[3][axis]
        for number in range(len(steps[axis]) // block):
            own = [*steps[:axis], steps[axis][number * block : (number + 1) * block], *steps[axis + 1 :]]
            parts.append(_Part(file.replace("%b", str(number)), name.replace("%b", str(number)), own, selection))
    return parts


def _steps(selection: Any, shape: Sequence[int]) -> Steps:
    """A selection as the steps that it takes along each axis. An unlimited one ends with the dataset."""
    from h5py import h5s

    if selection.get_select_type() == h5s.SEL_ALL:
        return [np.arange(length) for length in shape]
    if selection.get_select_type() != h5s.SEL_HYPERSLABS or not selection.is_regular_hyperslab():
        raise DataError("a virtual dataset in it maps points that are no regular block", hint="save it as a plain one")
    found = []
    for start, stride, count, block, length in zip(*selection.get_regular_hyperslab(), shape, strict=False):
        if h5s.UNLIMITED in (count, block):
            steps = np.arange(start, length)
            found.append(steps if block == h5s.UNLIMITED else steps[(steps - start) % stride < block])
        else:
            found.append(np.add.outer(start + stride * np.arange(count), np.arange(block)).ravel())
    return found


def _stored(dataset: Any, box: Box) -> NDArray[Any]:
    """Many numbers are read into memory that starts on a page.

    numpy's starts 16 bytes into one, and from a file's aligned data to there AMD's processors copy five times slower.
    """
    shape = [len(range(*part.indices(length))) for part, length in zip(box, dataset.shape, strict=False)]
    size = math.prod(shape) * dataset.dtype.itemsize
    if dataset.dtype.kind not in "iuf" or size < _ALIGNED_BYTES:
        return np.asarray(dataset[box or ...])
    memory = np.empty(size + _PAGE, np.uint8)
    out: NDArray[Any] = memory[-memory.ctypes.data % _PAGE :][:size].view(dataset.dtype).reshape(shape)
    dataset.read_direct(out, box)
    return out
