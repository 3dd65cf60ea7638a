"""A zip file that many threads may read."""

from __future__ import annotations

import threading
import zipfile
from collections.abc import Callable
from typing import Any, BinaryIO

from fsspec.implementations.zip import ZipFileSystem

from pipeline.storage import urls

_LARGE_MEMBER = 1 << 24


class SharedZip(ZipFileSystem):  # type: ignore[misc]
    """Reads take turns. In Python 3.12 a member seeks from where any thread left the file, and gives others' bytes."""

    def __init__(self, open_file: Callable[[], BinaryIO]) -> None:
        super().__init__(open_file())
        _rename_members(self.zip)
        self._open_file, self._turn = open_file, threading.Lock()
        self.ls("")  # this fills the index, in which a second thread would meanwhile miss members

    def glob(self, path: str, **options: Any) -> Any:
        """A pattern that fits no unpacked name may be meant for the names as they are spelt in the zip file."""
        return super().glob(path, **options) or ZipFileSystem(self._open_file()).glob(path, **options)

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **options: Any) -> Any:
        if self.size(path) > _LARGE_MEMBER:  # opening the file again costs less than making the others wait
            own = ZipFileSystem(self._open_file())
            _rename_members(own.zip)
            return own.cat_file(path, start, end, **options)
        with self._turn:
            return super().cat_file(path, start, end, **options)


def _rename_members(archive: zipfile.ZipFile) -> None:
    """Give each member its unpacked name. Otherwise a pattern would miss it, and a chunk would seem to be absent."""
    for member in archive.filelist:
        is_folder = member.filename.endswith(("/", "\\"))
        member.filename = urls.unpacked_name(member.filename) + ("/" if is_folder else "")
    archive.filelist = [member for member in archive.filelist if member.filename != "/"]
    archive.NameToInfo = {member.filename: member for member in archive.filelist}
