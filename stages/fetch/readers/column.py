"""A column of text in about the memory that it takes in its file. As Python's strings it would take ten times that."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_SEPARATOR = "\x1f"
_SMALL_BYTES = 1 << 20
_STRING_BYTES = 64


@dataclass
class Column:
    """Cells in blocks, each joined into one text. Only one block at a time is taken apart."""

    _blocks: list[bytes | Sequence[str]] = field(default_factory=list)
    _size: int = 0

    @classmethod
    def of(cls, blocks: Iterable[Sequence[str]]) -> Column:
        column = cls()
        for cells in blocks:
            column.extend(cells)
        return column

    def extend(self, cells: Sequence[str]) -> None:
        joined = _SEPARATOR.join(cells)
        is_separable = joined.count(_SEPARATOR) == len(cells) - 1
        self._blocks.append(joined.encode(errors="surrogatepass") if is_separable else cells)
        self._size += len(cells)

    def blocks(self) -> Iterator[Sequence[str]]:
        return map(_cells, self._blocks)

    def distinct(self) -> Iterator[str]:
        """Every cell at least once, and at most once for each block."""
        return itertools.chain.from_iterable(map(set, self.blocks()))

    def after(self, cell: str) -> Column:
        """With one more cell on top."""
        return Column([[cell], *self._blocks], self._size + 1)

    @property
    def last(self) -> str:
        return _cells(self._blocks[-1])[-1]

    def converted(self, meanings: Callable[[set[str]], Mapping[str, Any]], dtype: DTypeLike) -> NDArray[Any]:
        """An array of what the cells mean. `meanings` is asked about the distinct cells of each block."""
        values, start = np.empty(self._size, dtype), 0
        for cells in self.blocks():
            values[start : start + len(cells)] = list(map(meanings(set(cells)).__getitem__, cells))
            start += len(cells)
        return values

    def texts(self, spelling: Callable[[str], str]) -> NDArray[Any]:
        """The cells, respelt. numpy pads each to the longest, so they are objects where that takes less memory."""
        spelt = Column.of(_respelt(cells, spelling) for cells in self.blocks())
        lengths = np.fromiter(map(len, spelt.distinct()), np.int32)
        padded = np.dtype((str, lengths.max(initial=1)))
        as_objects = 8 * self._size + _STRING_BYTES * len(lengths) + lengths.sum()
        is_padding_cheap = padded.itemsize * self._size <= max(as_objects, _SMALL_BYTES)
        return spelt.converted(lambda cells: {cell: cell for cell in cells}, padded if is_padding_cheap else object)

    def __iter__(self) -> Iterator[str]:
        return itertools.chain.from_iterable(self.blocks())

    def __len__(self) -> int:
        return self._size


def _cells(block: bytes | Sequence[str]) -> Sequence[str]:
    return block.decode(errors="surrogatepass").split(_SEPARATOR) if isinstance(block, bytes) else block


def _respelt(cells: Sequence[str], spelling: Callable[[str], str]) -> list[str]:
    spellings = {cell: spelling(cell).rstrip("\0") for cell in set(cells)}  # numpy's texts cannot end in a NUL
    return list(map(spellings.__getitem__, cells))
