"""Listings that miss no folder silently.

Python's `glob` and fsspec's `walk` both take a folder that they cannot list for an empty one.
"""

from __future__ import annotations

import errno
import fnmatch
import functools
import glob
import os
import warnings
from collections.abc import Callable
from typing import Any

Handler = Callable[[OSError], None]
"""It is told why a folder could not be listed, and may raise."""


def raise_unless_absent(error: OSError) -> None:
    """A folder that does not exist counts as empty. Any other failure is raised."""
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise error


def warn_if_forbidden(error: OSError) -> None:
    """A pattern may sweep over folders that are not the user's, such as `lost+found`. Those get a warning."""
    if isinstance(error, PermissionError):
        warnings.warn(f"a folder cannot be searched, so any files in it are left out: {error}", stacklevel=1)
    else:
        raise_unless_absent(error)


def report_to(handler: Handler, system: Any) -> None:
    """Make a file system's `find` and `glob` report every folder. Their own `on_error` reaches only the topmost."""
    method = "_walk" if system.async_impl else "walk"
    setattr(system, method, functools.partial(getattr(system, method), on_error=handler))


def local_matches(pattern: str) -> list[str]:
    """The paths on a disk that match. The folders that exist are taken literally, brackets and all."""
    root = pattern
    while not os.path.isdir(root):
        root = os.path.dirname(root)
    *parents, last = os.path.relpath(pattern, root).split("/")
    folders = [root]
    for name in parents:
        folders = [path for folder in folders for path in _matches_in(folder, name, with_files=False)]
    return [path for folder in folders for path in _matches_in(folder, last, with_files=True) if path != root]


def _matches_in(folder: str, name: str, with_files: bool) -> list[str]:
    """What one part of a pattern matches. `**` is the folder itself and all that lies below, but for hidden names."""
    try:
        if not glob.has_magic(name):
            path = os.path.join(folder, name)
            os.lstat(path)
            return [path]
        with os.scandir(folder) as listing:
            visible = [item for item in listing if name.startswith(".") or not item.name.startswith(".")]
    except OSError as error:
        # A link that points to itself holds nothing. One that leads back to a parent would repeat files.
        leads_nowhere = error.errno == errno.ELOOP and not os.path.exists(os.path.realpath(folder))
        if not leads_nowhere:
            warn_if_forbidden(error)
        return []
    items = [item for item in visible if with_files or _may_be_folder(item)]
    if name != "**":
        return [item.path for item in items if fnmatch.fnmatch(item.name, name)]
    found = [folder]
    for item in items:
        below = _matches_in(item.path, name, with_files) if _may_be_folder(item) else []
        found += below or [item.path]
    return found


def _may_be_folder(item: os.DirEntry[str]) -> bool:
    """A link is not followed here, so that only listing it can fail."""
    return item.is_symlink() or item.is_dir()
