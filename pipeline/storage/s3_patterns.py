"""The objects and folders on S3 that match a pattern.

fsspec's `glob` does not serve: it takes a folder whose listing fails, as a throttled one does, for an empty folder.
"""

from __future__ import annotations

import glob
import re
from collections.abc import Iterator, Mapping
from typing import Any

from fsspec.utils import glob_translate

from pipeline.storage import s3

Found = dict[str, Mapping[str, Any]]
"""By URL, what a listing says of each."""

_FOLDER = {"type": "directory"}


def matches(call: s3.Call, pattern: str) -> Found:
    """It goes down a level at a time, and lists only the folders that can hold a match."""
    scheme, _, bucket, *names = pattern.rstrip("/").split("/")
    reached = f"{scheme}//{bucket}"
    found: Found = {reached: _FOLDER}
    for depth, name in enumerate(names):
        folders = [url for url, info in found.items() if info is _FOLDER]
        if "**" in name:
            below = {url: info for folder in folders for url, info in _all_below(call, folder)}
            return _matching(below, "/".join([reached, *names[depth:]]))
        reached = f"{reached}/{name}"
        if glob.has_magic(name) or depth == len(names) - 1:
            start = "" if s3.is_express(pattern) else re.split(r"[*?\[]", name)[0]
            found = _matching({url: info for folder in folders for url, info in _inside(call, folder, start)}, reached)
        else:
            found = {f"{folder}/{name}": _FOLDER for folder in folders}
    return found


def _matching(found: Found, pattern: str) -> Found:
    """A final `**` matches the folder that it starts in too."""
    wanted, ending = re.compile(glob_translate(pattern)), "/" if pattern.endswith("/**") else ""
    return {url: info for url, info in found.items() if wanted.match(url + ending if info is _FOLDER else url)}


def _inside(call: s3.Call, folder: str, start: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """What lies directly in a folder, and has a name that starts so."""
    bucket = "/".join(folder.split("/")[:3])
    for page in s3.pages(call, folder, "/", start):
        for item in page.get("Contents", ()):
            if not item["Key"].endswith("/"):
                yield f"{bucket}/{item['Key']}", {**item, "size": item["Size"]}
        for item in page.get("CommonPrefixes", ()):
            yield f"{bucket}/{item['Prefix'].removesuffix('/')}", _FOLDER


def _all_below(call: s3.Call, folder: str) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Every object below a folder, and the folders that each lies in, down from that one."""
    bucket = "/".join(folder.split("/")[:3])
    for page in s3.pages(call, folder):
        for item in page.get("Contents", ()):
            url = f"{bucket}/{item['Key']}"
            if not url.endswith("/"):
                yield url, {**item, "size": item["Size"]}
            while len(url := url.rpartition("/")[0]) >= len(folder):
                yield url, _FOLDER
