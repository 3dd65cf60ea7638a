"""Which reader opens each file of a source. That depends on `fetch`'s fields and on the other files too."""

from __future__ import annotations

import re
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from pipeline import ArrayInfo, DataError, Entry, Storage, ZarrGroup, axes, urls
from stages.fetch import formats
from stages.fetch.declare import Choices
from stages.fetch.readers import anemoi, ome_zarr
from stages.fetch.readers.tables import Table
from stages.sources.files import naming
from stages.sources.reader import ImageReader, Reader

_UNNAMED_AXIS = "dim_0"
_OF_A_LEVEL = re.compile(rf"s?\d+(_dim_\d+)?|{_UNNAMED_AXIS}")
"""What plain zarr calls a pyramid's arrays, such as `0` or `s0`, and their axes."""


@dataclass(frozen=True)
class Chooser:
    storage: Storage
    choices: Choices
    named: Reader | None
    """The reader that `format` gives."""
    entries: Sequence[Entry]
    """All the files of the source."""
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def format_of(self, entry: Entry) -> str:
        """The name of a file's reader. It is empty for the one that `format` gives."""
        if self.named:
            may_differ = len(self.entries) > 1 and not entry.is_folder
            return self._other_format(entry, self.named) if may_differ else ""
        form = self._detect(entry)
        if form == "anemoi" and self._asks_for_anemois_arrays():
            return "zarr"
        if form == "ome_zarr":
            with self._lock:  # remote files are opened on many threads, and one answers for all
                return "zarr" if self._asks_for_levels() or self._images_are_arrays else form
        return form

    def _detect(self, entry: Entry) -> str:
        with naming(entry):
            return formats.detect(self.storage, entry)

    def _other_format(self, entry: Entry, named: Reader) -> str:
        """Arrays often come with a table of labels, or images with masks, and `format` can be meant for only one."""
        try:
            form = self._detect(entry)
        except DataError:
            return ""
        is_table = isinstance(formats.reader_named(form), Table)
        if isinstance(named, Table):
            return "" if is_table else form
        if is_table and entry.url.endswith((".csv", ".json")):
            return form
        return form if isinstance(named, ImageReader) and formats.is_other_image(form, named) else ""

    def _was_written_for_arrays(self, names: set[str], is_stored: Callable[[str], object]) -> bool:
        """Whether the fields look like those of a released catalog, which saw every store as plain zarr.

        They do if all their `names` are stored ones. Without any, they do if they give `fill_value`, which plain zarr
        needs as soon as an array holds a zero.
        """
        if self.choices.in_place or self.choices.kinds:  # the release had neither
            return False
        return all(map(is_stored, names)) if names else self.choices.fill_value is not None

    def _asks_for_anemois_arrays(self) -> bool:
        if self.choices.dims or anemoi.DATA in (self.choices.variables or ()):
            return True
        return self._was_written_for_arrays(self.choices.names - anemoi.SHARED_AXES, anemoi.STORED_NAMES.__contains__)

    def _asks_for_levels(self) -> bool:
        """Whether fields ask outright for a pyramid's arrays as they are stored."""
        wanted = self.choices.variables or ()
        names_a_level = "image" not in wanted and any(map(_OF_A_LEVEL.fullmatch, wanted))  # a mask may be named `0`
        return bool(self.choices.dims or self.choices.along or names_a_level)

    @cached_property
    def _images_are_arrays(self) -> bool:
        """Whether the OME-Zarr images make a dataset as plain zarr. Released catalogs read them so, and still must.

        They do if their shapes fit together, no field speaks of images, and either each has one level whose axes have
        names, or the fields were written for arrays.
        """
        if self.choices.patterns or self.choices.tile:
            return False
        for_arrays = self._was_written_for_arrays(self.choices.names, _OF_A_LEVEL.fullmatch)
        lengths: dict[str, int] = {}
        stores: dict[str, str] = {}
        for entry in self.entries:
            if not formats.is_image(form := self._detect(entry)):
                continue
            levels = self._levels(entry) if form == "ome_zarr" else {}
            is_one_named_level = len(levels) == 1 and all(_UNNAMED_AXIS not in info.dims for info in levels.values())
            if not levels or not (for_arrays or is_one_named_level):
                return False
            for level, info in levels.items():
                joined_along = None if self.choices.stack else axes.sample_axis([info.dims])
                for dim, length in zip(info.dims, info.shape, strict=True):
                    scope = f"{entry.url} {dim}" if dim == joined_along else dim  # stores may differ in their rows
                    if lengths.setdefault(scope, length) != length:
                        return False
                stores.setdefault(level, entry.url)
        wanted = self.choices.variables or self.choices.kinds
        if wanted and stores.keys().isdisjoint(wanted):
            return False
        first = urls.redact(next(iter(stores.values())))
        advice = "add `format: ome_zarr` to read such stores as images, or `format: zarr` to keep it so"
        warnings.warn(f"{first} is read as plain arrays, as earlier releases read it; {advice}", stacklevel=1)
        return True

    def _levels(self, entry: Entry) -> dict[str, ArrayInfo]:
        """The arrays that plain zarr would give for an image's levels; none unless it gives them all."""
        with naming(entry):
            names = ome_zarr.level_paths(self.storage, entry.url)
            arrays = ZarrGroup(self.storage, entry.url).arrays
            are_plain = all("/" not in name and name in arrays and arrays[name].dims for name in names)
            return {name: arrays[name] for name in names} if are_plain else {}
