"""Which reader opens each file of a source. That depends on `fetch`'s fields and on the other files too."""

from __future__ import annotations

import re
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from pipeline import DataError, Entry, Storage, ZarrGroup, axes, urls
from stages.fetch import formats
from stages.fetch.declare import Choices
from stages.fetch.readers import anemoi, ome_zarr
from stages.fetch.readers.tables import Table
from stages.sources.files import naming
from stages.sources.reader import ImageReader, Reader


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
        if form == "anemoi" and anemoi.DATA in (self.choices.variables or ()):
            return "zarr"  # its one array is asked for as it is stored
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

    def _asks_for_levels(self) -> bool:
        """Whether fields speak of a pyramid's arrays as they are stored, whose names are such as `0` or `s0`."""
        names_a_level = any(re.fullmatch(r"s?\d+", name) for name in self.choices.variables or ())
        return bool(self.choices.dims or self.choices.along or names_a_level)

    @cached_property
    def _images_are_arrays(self) -> bool:
        """Whether the OME-Zarr images make a dataset as plain zarr. Released catalogs read them so, and still must.

        They do if each has one level whose axes have names, their shapes fit together, and no field speaks of images.
        """
        if self.choices.patterns or self.choices.tile:
            return False
        lengths: dict[str, int] = {}
        levels: dict[str, str] = {}
        for entry in self.entries:
            if not formats.is_image(form := self._detect(entry)):
                continue
            with naming(entry):
                level = ome_zarr.only_level(self.storage, entry.url) if form == "ome_zarr" else None
                info = ZarrGroup(self.storage, entry.url).arrays.get(level) if level else None
            if not level or not info or not info.dims or info.dims[0] == "dim_0":
                return False
            joined_along = None if self.choices.stack else axes.sample_axis([info.dims])
            for dim, length in zip(info.dims, info.shape, strict=True):
                if dim != joined_along and lengths.setdefault(dim, length) != length:
                    return False
            levels.setdefault(level, entry.url)
        wanted = self.choices.variables or self.choices.kinds
        if wanted and levels.keys().isdisjoint(wanted):
            return False
        first = urls.redact(next(iter(levels.values())))
        advice = "add `format: ome_zarr` to read such stores as images, or `format: zarr` to keep it so"
        warnings.warn(f"{first} has one level, and is read as arrays; {advice}", stacklevel=1)
        return True
