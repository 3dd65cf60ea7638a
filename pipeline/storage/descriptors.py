"""The files that a process keeps open for reading. One budget serves all variables of all datasets."""

from __future__ import annotations

import os
import resource
import weakref
from collections.abc import Callable
from typing import Any

_MOST = 1024


class OpenFile(int):
    """A descriptor that is closed once it is neither kept nor being read. It can stand for a `Part` too."""

    start = 0

    @property
    def data(self) -> Any:
        return self

    @property
    def version(self) -> str:
        """As a listing would give it now."""
        status = os.fstat(self)
        return str(status.st_mtime_ns) if status.st_nlink else "replaced"

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self)


Files = dict[str, OpenFile]
_kept: weakref.WeakKeyDictionary[object, Files] = weakref.WeakKeyDictionary()


def files_of(owner: object) -> Files:
    """Those that `owner` keeps, by path. It shares none, so that no later reader meets a file that was replaced."""
    return _kept.setdefault(owner, {})


def keep_open(owner: object, path: str) -> OpenFile:
    """Open a file and keep it. If the budget is spent, whoever keeps the most closes them all."""
    # Another thread may add an owner meanwhile, which iterating over the table itself would not survive.
    owners = [reference() for reference in _kept.keyrefs()]
    holdings = [_kept[holder] for holder in owners if holder is not None]
    if sum(map(len, holdings)) >= budget():
        max(holdings, key=len).clear()
    file = files_of(owner)[path] = OpenFile(os.open(path, os.O_RDONLY))
    return file


def budget() -> int:
    """Most of the process's limit is left to sockets, to torch and to the user."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return _MOST if limit == resource.RLIM_INFINITY else min(limit // 3, _MOST)
