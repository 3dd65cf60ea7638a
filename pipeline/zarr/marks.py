"""What marks a zarr group as one of our stores, and the version of the format."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from pipeline.errors import DataError
from pipeline.storage import urls
from pipeline.storage.checksums import checksum

FORMAT = 1
"""Of caches, stores and model folders. A release reads every format up to its own."""
FORMAT_ATTR = "chunkline_format"
"""The group attribute that gives the format version of one of our stores."""
AXIS_ATTR = "chunkline_sample_axis"
SEAL_ATTR = "chunkline_seal"
REPAIR = "run `pipeline verify CATALOG --repair`; the next run then computes only what is damaged"


def damaged(url: str, cause: str, ours: bool = True) -> DataError:
    """The error for an object that is not as it was written."""
    return DataError(
        f"{urls.redact(url)} is damaged: {cause}", hint=REPAIR if ours else "copy or write the store again"
    )


def seal_group(metadata: Mapping[str, Any]) -> bytes:
    """The `zarr.json` of one of our stores: one of its attributes is the checksum of these very bytes.

    Attributes alone would not tell our stores, since xarray carries them into the copies that it writes, which may
    be packed and may leave chunks out. Any tool that copies or appends writes that file anew, and breaks the seal.
    """
    text = json.dumps({**metadata, "attributes": {**metadata["attributes"], SEAL_ATTR: ""}}).encode()
    return text.replace(_entry(""), _entry(f"{checksum(text):08x}"), 1)


def seal_holds(seal: str, text: bytes) -> bool:
    """Whether a `zarr.json` is, byte for byte, the one that was given this seal."""
    return seal == f"{checksum(text.replace(_entry(seal), _entry(''), 1)):08x}"


def is_written(key: str) -> bool:
    """Whether every one of our stores has the object that a reader asks for by this key. zarr probes for others."""
    return key == "zarr.json" or key.split("/")[1:2] == ["c"]


def without_marks(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    """A group's attributes, less those that describe the store rather than its data."""
    return {name: value for name, value in attrs.items() if name not in (FORMAT_ATTR, AXIS_ATTR, SEAL_ATTR)}


def _entry(seal: str) -> bytes:
    return f'"{SEAL_ATTR}": "{seal}"'.encode()
