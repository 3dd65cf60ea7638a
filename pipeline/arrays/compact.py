"""What is kept for every row of a long axis, in little memory: ten million rows may be a mere 80 MB of data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from xarray.backends import BackendArray
from xarray.core import indexing

BLOCK_ROWS = 1 << 18
"""The rows whose labels are spelt out at once. An axis of no more than these is held in the plain way."""


def blocks(rows: range) -> Iterator[slice]:
    parts = (rows[start : start + BLOCK_ROWS] for start in range(0, len(rows), BLOCK_ROWS))
    return (slice(part.start, part.stop, part.step) for part in parts)


def named_rows(axis: str, names: Sequence[str], numbers: NDArray[Any]) -> xr.Variable:
    """The labels `names[numbers]`. Those of a long axis are spelt out only as they are asked for."""
    texts = np.array(names, str)
    if len(numbers) <= BLOCK_ROWS:
        return xr.Variable(axis, texts[numbers])
    return xr.Variable(axis, indexing.LazilyIndexedArray(_NamedRows(texts, numbers)))


class _NamedRows(BackendArray):
    def __init__(self, names: NDArray[np.str_], numbers: NDArray[Any]) -> None:
        self._names, self._numbers = names, numbers
        self.shape, self.dtype = numbers.shape, names.dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        def spell(places: tuple[Any, ...]) -> NDArray[np.str_]:
            return np.asarray(self._names[self._numbers[places]])

        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, spell)

    def __deepcopy__(self, memo: Any) -> _NamedRows:
        return self  # it never changes


@dataclass(frozen=True, eq=False)
class Ranges(Sequence[range]):
    """Stretches of rows, of which a shuffled split has millions. As objects they would take 120 bytes each."""

    ends: NDArray[np.int64]
    """`(range, 2)`: the start and the stop. None is empty."""

    @overload
    def __getitem__(self, key: int) -> range: ...
    @overload
    def __getitem__(self, key: slice) -> Ranges: ...
    def __getitem__(self, key: int | slice) -> range | Ranges:
        return Ranges(self.ends[key]) if isinstance(key, slice) else range(*self.ends[key].tolist())

    def __iter__(self) -> Iterator[range]:
        return (range(*pair) for block in blocks(range(len(self))) for pair in self.ends[block].tolist())

    def __len__(self) -> int:
        return len(self.ends)
