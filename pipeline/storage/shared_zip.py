"""A zip file that many threads may read."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, BinaryIO

from fsspec.implementations.zip import ZipFileSystem

_LARGE_MEMBER = 1 << 24


class SharedZip(ZipFileSystem):  # type: ignore[misc]
    """Reads take turns. In Python 3.12 a member seeks from where any thread left the file, and gives others' bytes."""

    def __init__(self, open_file: Callable[[], BinaryIO]) -> None:
        super().__init__(open_file())
        self._open_file, self._turn = open_file, threading.Lock()
        self.ls("")  # this fills the index, in which a second thread would meanwhile miss members

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **options: Any) -> Any:
        if self.size(path) > _LARGE_MEMBER:  # opening the file again costs less than making the others wait
            return ZipFileSystem(self._open_file()).cat_file(path, start, end, **options)
        with self._turn:
            return super().cat_file(path, start, end, **options)
