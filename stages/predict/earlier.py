"""Rows that an earlier result of the same model has already: yesterday's forecasts.

A row is known by a digest of its labels and of the very values that the model is given for it. So it is found again
wherever it lies now, and also where its source file has been written anew with a day more.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import ArrayGroup, Index, JobContext, Sampling, Schema, World, ZarrGroup, serial
from stages.predict.rows import DIGEST_BYTES, digests_url, read_digests
from stages.trained.stores import Ints

_READ_BYTES = 1 << 23


def row_digests(
    common: Any,
    schema: Schema,
    group: ArrayGroup,
    sampling: Sampling,
    known: Sequence[str],
    rows: Ints,
    identities: NDArray[np.uint64],
    world: World,
) -> NDArray[np.void]:
    """For the samples that start at `rows`, on all ranks. `common` is whatever else decides every one of them."""
    along_rows = schema.window_axis == schema.axis and sampling.frames
    share, common = np.array_split(np.arange(len(rows)), world.size)[world.rank], serial.digest(common).encode()
    hashers = [hashlib.sha256(common + identities[number].tobytes()) for number in share]
    for name in sampling.variables or schema.row_variables:
        if name not in schema.row_variables and name not in schema.index.coords:
            continue  # it is the same for all rows, and so in `common`
        frames = np.array((sampling.frames if name in known else sampling.seen) if along_rows else [0])
        of_row = _digests_of(name, schema, group, np.unique(rows[share, None] + frames))
        for hasher, row in zip(hashers, rows[share].tolist(), strict=True):
            hasher.update(b"".join(of_row[row + frame] for frame in frames.tolist()))
    own = b"".join(hasher.digest()[:DIGEST_BYTES] for hasher in hashers)
    return np.frombuffer(b"".join(world.gather(own)), f"V{DIGEST_BYTES}")


def _digests_of(name: str, schema: Schema, group: ArrayGroup, rows: Ints) -> dict[int, bytes]:
    """Of a variable in each of some rows; or of a label, such as a viscosity, which a task may read too."""
    if name in schema.index.coords:
        labels = Index(schema.axis, schema.index.size, {name: schema.index.coords[name]})
        return {row: labels.digest(range(row, row + 1)).encode() for row in rows.tolist()}
    at_once, found = max(_READ_BYTES // schema.row_bytes, 1), {}
    for first in range(0, len(rows), at_once):
        piece = rows[first : first + at_once]
        for row, values in zip(piece.tolist(), group.take(name, {schema.axis: piece}), strict=True):
            found[row] = hashlib.sha256(values.tobytes()).digest()
    return found


class Earlier:
    """Of the job's earlier results, the one that has the most of the rows."""

    def __init__(self, context: JobContext, blank: xr.Dataset, digests: NDArray[np.void]) -> None:
        self.url, self.places = "", np.full(len(digests), -1)
        """Where it has each row; -1 where it does not."""
        self.size, self._storage = 0, context.storage
        self._group: ZarrGroup | None = None
        for url in context.earlier:
            if (theirs := read_digests(context.storage, digests_url(url, blank))) is None:
                continue
            place_of = {digest: place for place, digest in enumerate(theirs.tolist())}
            places = np.array([place_of.get(digest, -1) for digest in digests.tolist()])
            if np.count_nonzero(places >= 0) > np.count_nonzero(self.places >= 0):
                self.url, self.places, self.size = url, places, len(theirs)

    def read(self, name: str, place: int, inner: Sequence[slice]) -> NDArray[Any]:
        """One row, cut by `inner` along its next axes."""
        self._group = self._group or ZarrGroup(self._storage, self.url)
        rest = self._group.arrays[name].whole[1 + len(inner) :]
        return np.asarray(self._group.read(name, (slice(place, place + 1), *inner, *rest))[0])
