"""The interface of a file format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Self

from numpy.typing import NDArray

from pipeline import ArrayInfo, Entry, Storage


class Reader(ABC):
    """One open file, as named arrays of stored numbers. Decoding and joining are done for it."""

    arrays: Mapping[str, ArrayInfo]
    attrs: Mapping[str, Any]

    @abstractmethod
    def __init__(self, storage: Storage, entry: Entry) -> None:
        """Open the file and read its header, but no data."""

    @classmethod
    @abstractmethod
    def recognises(cls, head: bytes) -> bool:
        """Whether a file that starts with these bytes has this format."""

    @abstractmethod
    def read(self, name: str, box: tuple[slice, ...]) -> NDArray[Any]:
        """Part of an array, as it is stored. Every slice has a start and a stop."""

    def close(self) -> None:  # noqa: B027
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
