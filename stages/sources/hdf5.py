"""Opening and calling HDF5 safely, from any thread and on any storage."""

from __future__ import annotations

import contextlib
import gc
import threading
import traceback
from collections.abc import Iterator
from typing import Any

from pipeline import DataError, Entry, Storage, urls
from stages.sources.reader import damaged

SIGNATURE = b"\x89HDF\r\n\x1a\n"
_lock = threading.RLock()


@contextlib.contextmanager
def calling_hdf5() -> Iterator[None]:
    """Call HDF5, which serves one thread at a time, with the garbage collector paused.

    HDF5 holds its lock while it waits for fsspec's I/O thread. Were that thread to collect an h5py
    object, it would wait for the lock, for ever.
    """
    with _lock:
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        except FileNotFoundError:
            raise
        except OSError as error:
            if "filter" in str(error) or "plugin" in str(error):
                hint = "if it uses a compression plugin, install hdf5plugin and point HDF5_PLUGIN_PATH at it"
                raise DataError(f"a chunk is damaged or cannot be unpacked: {error}", hint=hint) from error
            raise damaged(f"it is truncated or damaged: {error}") from error
        except (KeyError, RuntimeError) as error:  # h5py raises these for a damaged group or dataset
            if "h5py" not in traceback.extract_tb(error.__traceback__)[-1].filename:
                raise
            raise damaged(f"it is damaged: {error.args[0]}") from error
        finally:
            if collecting:
                gc.enable()


@contextlib.contextmanager
def opened(storage: Storage, entry: Entry) -> Iterator[Any]:
    """The file, as h5py presents it."""
    import h5py

    # HDF5 reads a local file faster by its path than through a Python file.
    local = urls.is_local(entry.url)
    with contextlib.nullcontext(entry.url) if local else storage.open(entry.url, entry.size) as path_or_file:
        with calling_hdf5():
            file = h5py.File(path_or_file, "r")
        try:
            yield file
        finally:
            with calling_hdf5():
                file.close()
