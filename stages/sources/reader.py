"""The interface of a file format."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray

from pipeline import ArrayInfo, Component, DataError, Entry, PipelineError, Storage, packing
from stages.sources.chunked import ChunkedStore
from stages.sources.chunked import Version as Version
from stages.sources.placement import Placement

Box = tuple[slice, ...]

SAMPLE = "sample"
"""The name of an axis of independent samples."""
POINTERS = ("coordinates", "bounds", "grid_mapping", "cell_measures")
"""The attributes by which an array names others."""
UNNAMED = ""
"""The name of an axis that the file does not name, or of an array that is to be named after its file."""


@dataclass(frozen=True)
class Contents:
    """One open file, as named arrays of stored numbers. Decoding, selecting and joining are done for it."""

    arrays: Mapping[str, ArrayInfo]
    read: Callable[[str, Box], NDArray[Any]]
    """Part of an array, as it is stored. Every slice has a start and a stop."""
    attrs: Mapping[str, Any] = field(default_factory=dict)
    versions: Callable[[Mapping[str, int]], Sequence[Version]] | None = None
    """For a folder whose rows change separately; it is given each array's row axis."""
    doubts: Sequence[str] = ()
    """What a user should be warned of, such as parts of the file that are left out."""
    remarks: Sequence[str] = ()
    """What has been made of the file, for `inspect`."""
    corrections: Sequence[str] = ()
    """Traits of the file that an earlier release read otherwise. They enter its key, so their words must stay."""
    groups: Callable[[], Sequence[str]] = tuple
    """Lists other groups in the file, for a hint where the variables that are asked for are not in this one."""
    periods: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """For sums and means over time that have no bounds: the shortest and the longest period, in seconds."""
    sources: Callable[[Sequence[str]], Mapping[str, Entry]] | None = None
    """For a file that points at others: those behind some arrays, by their paths from its folder."""
    keys: Mapping[str, NDArray[Any]] | None = None
    """For a table: the columns that may turn out to hold the names of other files."""
    needs_key: DataError | None = None
    """For a table that cannot be read unless one of them does: the error."""
    store: ChunkedStore | None = None
    """For a format whose chunks can be read one by one, wherever they lie."""
    missing_rows: Sequence[int] = ()
    """Those that the file itself says have no values. They are left out, and leave gaps."""
    placement: Placement | None = None
    """For an image, which is a sample of a shape of its own. Its array is `UNNAMED`, with axes among time, channel,
    z, y and x. An array `channel` may name the channels, and any others are masks of the same shape."""
    colours: Literal["grey", "palette", ""] = ""
    """For a picture of one channel that could be read as RGB: what that channel is."""
    in_colour: Callable[[], Contents] | None = None
    """That picture as RGB."""

    @classmethod
    def of(cls, arrays: Mapping[str, NDArray[Any]], dims: Mapping[str, Sequence[str]] | None = None) -> Self:
        """Arrays that are in memory. Those without an entry in `dims` have unnamed axes."""
        named = dims or {}
        infos = {
            name: ArrayInfo(tuple(named.get(name, [UNNAMED] * array.ndim)), array.shape, array.dtype, {})
            for name, array in arrays.items()
        }
        return cls(infos, lambda name, box: np.array(arrays[name][box]))


class Reader(Component):
    """A file format, which `format:` names. Its fields are the format's options. Define `open`."""

    entry_points: ClassVar[str] = "readers"
    samples_first: ClassVar[bool] = False
    """Whether, by the format's custom, the first of an array's unnamed axes counts samples."""
    in_place: ClassVar[bool] = False
    """Whether its `Contents` have a `store`, hold no handle, and so can be read in place."""

    def open(self, storage: Storage, entry: Entry) -> AbstractContextManager[Contents]:
        """Open a file, reading as little as will describe it. Raise `DataError` for a damaged one."""
        raise NotImplementedError(f"{type(self).__name__} must define open(self, storage, entry)")

    @classmethod
    def recognises(cls, head: bytes, name: str) -> bool:
        """Whether a file of this name, which starts with these bytes once un-gzipped, has this format."""
        return False

    def pinned(self, storage: Storage, entry: Entry) -> Entry:
        """What `open` is given throughout a run. A format that keeps versions puts one of them in `version`."""
        return entry

    def units(self, storage: Storage, pattern: str) -> Sequence[Entry] | None:
        """For a format that finds its own units, such as folders: those in or below what a pattern of `url`
        matches. The `version` of each must change whenever anything in it does."""
        return None

    def in_keys(self, storage: Storage, units: Sequence[Entry]) -> Sequence[Entry]:
        """What stands for each unit in keys. Make a version of several files from `storage.in_keys` of those."""
        return list(storage.in_keys(units))

    def settle(self, storage: Storage, units: Sequence[Entry]) -> Self:
        """The reader to open `units` with, whose fields may be filled in from all of them.

        It is noted in the cache, and asked for again only when a unit has changed.
        """
        return self


class ImageReader(Reader):
    """A format whose `Contents` have a `placement`. Where `format` names one, files of the others are still read."""

    def for_masks(self) -> Self:
        """The reader for a variable that `kinds` declares a class, whose values must stay just as they are."""
        return self


def meaning(attrs: Mapping[str, Any]) -> str:
    """The attributes that say what stored numbers stand for. Arrays must agree on them to be decoded as one."""
    keys = sorted(key for key in attrs if key in packing.ATTRIBUTES or key == "units")
    return ", ".join(f"{key}={' '.join(map(str, np.ravel(attrs[key]).tolist()))}" for key in keys)


def damaged(cause: str) -> DataError:
    return DataError(cause, hint="download or write the file again")


@contextmanager
def damaged_on(*errors: type[Exception]) -> Iterator[None]:
    """Within the block, these errors of a library mean that the file is damaged."""
    try:
        yield
    except (PipelineError, FileNotFoundError, MemoryError):
        raise
    except errors as error:
        raise damaged(f"it is truncated or damaged: {error}") from error


def unread(form: str, remedy: str = "convert it to netCDF, zarr or .npy") -> DataError:
    """For a sound file in a format that has no reader."""
    return DataError(
        f"it is {form}, a format that there is no reader for",
        hint=f"{remedy}; or add a reader: derive from stages.Reader, and name it in `format` "
        '("Your own format" in docs/sources.md)',
    )


class Undeclared(DataError):
    """Data that can be read once fields of `fetch` say how. `inspect` proposes `fields`."""

    def __init__(self, message: str, *, hint: str = "", fields: Mapping[str, Any] | None = None) -> None:
        super().__init__(message, hint=hint, field="url")
        self.fields = dict(fields or {})
