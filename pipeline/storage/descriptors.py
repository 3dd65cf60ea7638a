"""The files that a process keeps open for reading. One budget serves all variables of all datasets."""

from __future__ import annotations

import os
import resource
import weakref
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_MOST = 1024
_FEWEST_FILES = 16


class OpenFile:
    """It is closed once it is neither kept nor read by any thread."""

    descriptor = -1

    def __init__(self, path: str) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        if self.descriptor >= 0:
            close(self.descriptor)


Files = dict[str, OpenFile]
_kept: weakref.WeakKeyDictionary[object, Files] = weakref.WeakKeyDictionary()
_reserved: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


def files_of(owner: object) -> Files:
    """Those that `owner` keeps, by path. It shares none, so that no later reader meets a file that was replaced."""
    return _kept.setdefault(owner, {})


def keep_open(owner: object, path: str) -> OpenFile:
    """Open a file and keep it. If the budget is spent, whoever keeps the most closes them all."""
    holdings = _values(_kept)
    if sum(map(len, holdings)) >= _budget():
        max(holdings, key=len).clear()
    file = files_of(owner)[path] = OpenFile(path)
    return file


def reserve(owner: object, count: int) -> bool:
    """Set some descriptors aside for as long as `owner` lives. False if the budget cannot spare them."""
    granted = count + _FEWEST_FILES <= _budget()
    if granted:
        _reserved[owner] = _reserved.get(owner, 0) + count
    return granted


def _budget() -> int:
    """Most of the process's limit is left to sockets, to torch and to the user."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    share = _MOST if limit == resource.RLIM_INFINITY else min(limit // 3, _MOST)
    return max(share - sum(_values(_reserved)), 1)


def _values(table: weakref.WeakKeyDictionary[object, T]) -> list[T]:
    """Another thread may add an owner meanwhile, which iterating over the table itself would not survive."""
    owners = [reference() for reference in table.keyrefs()]
    return [table[owner] for owner in owners if owner is not None]
