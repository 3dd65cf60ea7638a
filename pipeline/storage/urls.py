"""URLs as plain strings: an absolute path for a local file, `scheme://...` for anything else."""

from __future__ import annotations

import os
import re
from pathlib import Path

_REMOTE = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://|::)")


def is_local(url: str) -> bool:
    return not _REMOTE.match(url)


def scheme(url: str) -> str:
    return "file" if is_local(url) else url.partition(":")[0]


def absolute(url: str | os.PathLike[str], base: str | Path = ".") -> str:
    """The canonical spelling of a URL. A relative path starts at `base`."""
    text = os.fspath(url).removeprefix("file://")
    if is_local(text):
        return os.path.abspath(os.path.join(base, os.path.expanduser(text)))
    return text if text.endswith("://") else text.rstrip("/")


def contains(folder: str, url: str) -> bool:
    """Whether `url` is `folder` or lies below it."""
    return url == folder or url.startswith(folder if folder.endswith("/") else folder + "/")


def redact(url: str) -> str:
    """A URL fit for messages and manifests: without its password or signed query."""
    if is_local(url):
        return url
    url = re.sub(r"(?<=://)[^/@]*@", "", url)
    return url.partition("?")[0] if scheme(url) in ("http", "https") else url


def natural_key(url: str) -> list[tuple[str, int]]:
    """Sorts `run_2` before `run_10`."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d*)", url)]
