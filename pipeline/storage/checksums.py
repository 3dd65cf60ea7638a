"""CRC-32C, as zarr's codec of that name stores it: four bytes after the data that it covers."""

from __future__ import annotations

import google_crc32c
import numpy as np
from numpy.typing import NDArray

_OF_SEALED_DATA = 0x48674BC7
"""The checksum of any data that is followed by its own. It spares slicing the two apart."""


def checksum(data: bytes | NDArray[np.uint8]) -> int:
    return int(google_crc32c.value(data))


def seal_of(data: bytes) -> bytes:
    """The bytes that follow the data."""
    return checksum(data).to_bytes(4, "little")


def is_sealed(data: bytes | NDArray[np.uint8]) -> bool:
    """Whether data ends with the checksum of what comes before."""
    return len(data) >= 4 and checksum(data) == _OF_SEALED_DATA
