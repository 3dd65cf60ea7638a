"""Files that a server did not take. They wait on a local disk, for this run or the next to send them."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import os
import time
import warnings

from pipeline.errors import StorageError
from pipeline.storage import local, outages, urls
from pipeline.storage.access import Storage

UNSENT_FOLDER = "PIPELINE_UNSENT_FOLDER"
_DEFAULT_FOLDER = "~/.cache/chunkline/unsent"
_PAUSE_SECONDS = 30.0


class Outbox:
    """Writes and deletes below one URL without waiting for an outage. A local URL is simply written to.

    Once a file waits, all later ones wait behind it, and nothing is deleted from the server. So the server never has
    a record without the files that it vouches for, and never loses an old checkpoint before it has the new one.
    """

    def __init__(self, storage: Storage, url: str) -> None:
        self._storage, self._url = storage, url
        home = urls.absolute(os.environ.get(UNSENT_FOLDER) or _DEFAULT_FOLDER)
        self._folder = f"{home}/{hashlib.sha256(urls.redact(url).encode()).hexdigest()[:32]}"
        self._is_holding = False
        self._doomed: collections.deque[str] = collections.deque()
        self._tried_at = 0.0

    def place_of(self, url: str) -> str:
        """Where the file or folder that was written last lies for now."""
        return self._path(url) if self._is_holding else url

    def write(self, url: str, data: bytes) -> None:
        if urls.is_local(url):
            self._storage.write(url, data)
            return
        refusal = None
        if not self._is_holding:
            try:
                with outages.briefly():
                    self._storage.write(url, data)
                return
            except StorageError as error:
                refusal, self._tried_at = error, time.monotonic()
        try:
            self._storage.write(self._path(url), data)
        except StorageError as error:
            warnings.warn(f"{error.message}, so the run waits for the server; set {UNSENT_FOLDER}", stacklevel=1)
            self.send()
            self._storage.write(url, data)
            return
        self._is_holding = True
        if refusal:
            kept = f"checkpoints are kept in {self._folder} until this run, or the next, can send them"
            warnings.warn(f"{refusal.message}; {kept}", stacklevel=1)

    def delete(self, url: str) -> None:
        if urls.is_local(url):
            self._storage.delete(url)
            return
        self._doomed.append(url)
        if self._is_holding:
            self._storage.delete(self._path(url))
            return
        try:
            with outages.briefly():
                self._delete_doomed()
        except StorageError as error:
            warnings.warn(f"{error.message}; that is tried again later", stacklevel=1)

    def retry(self) -> None:
        """Now and then, see whether the server takes what waits. It costs nothing where nothing does."""
        if self._is_holding and time.monotonic() - self._tried_at >= _PAUSE_SECONDS:
            with outages.briefly(), contextlib.suppress(StorageError):  # `write` has warned
                self.send()
            self._tried_at = time.monotonic()

    def send(self) -> None:
        """Send all that waits, also what an earlier run has left. It waits for an outage, as any request does."""
        if urls.is_local(self._url):
            return
        paths = [entry.url for entry in self._storage.walk(self._folder)] if os.path.isdir(self._folder) else []
        for path in sorted(paths, key=lambda path: path.endswith(".json")):  # the records go last
            if (data := self._storage.read_if_present(path)) is not None:  # or a racing run has sent it
                self._storage.write(self._url + path.removeprefix(self._folder), data)
                self._storage.delete(path)
        local.prune(self._folder)
        if paths:
            warnings.warn(f"the checkpoints that were kept in {self._folder} have been sent", stacklevel=1)
        self._is_holding = False
        self._delete_doomed()

    def _delete_doomed(self) -> None:
        while self._doomed:
            self._storage.delete(self._doomed[0])
            self._doomed.popleft()

    def _path(self, url: str) -> str:
        return self._folder + url.removeprefix(self._url)
