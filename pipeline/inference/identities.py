"""A number for each sample that its labels alone decide, so that its random draws are its own in any data."""

from __future__ import annotations

import hashlib

import numpy as np
from numpy.typing import NDArray

from pipeline.arrays.boxes import Ints
from pipeline.arrays.sampling import Sampling
from pipeline.arrays.schema import Schema
from pipeline.conventions import times
from pipeline.conventions.axes import SPLIT, TIME


class Identities:
    """A window is known by the last step that the model sees. Rows that no label tells apart are known by number."""

    def __init__(self, schema: Schema, sampling: Sampling) -> None:
        labels = {name: _plain(label.values) for name, label in sorted(schema.index.coords.items()) if name != SPLIT}
        main = [labels[name] for name in dict.fromkeys([schema.axis, TIME]) if name in labels]
        choices: list[list[list[object]]] = [main, list(labels.values()), [list(range(schema.index.size))]]
        for columns in choices:  # the first that tells all rows apart
            self._rows = list(zip(*columns, strict=True))
            if len(set(self._rows)) == schema.index.size:
                break
        self._last_seen = max(sampling.seen, default=0)
        steps = schema.labels_along(schema.window_axis).get(schema.window_axis)
        self._steps = None if steps is None or schema.window_axis == schema.axis else _plain(steps.values)

    def of(self, rows: Ints, steps: Ints | None) -> NDArray[np.uint64]:
        """For the samples that start at these rows, or at these pairs of a row and a step within it."""
        if steps is None:
            names = [repr(self._rows[row + self._last_seen]) for row in rows.tolist()]
        else:
            seen = [self._steps[step] if self._steps else step for step in (steps + self._last_seen).tolist()]
            names = [repr((self._rows[row], step)) for row, step in zip(rows.tolist(), seen, strict=True)]
        return np.frombuffer(b"".join(hashlib.sha256(name.encode()).digest()[:8] for name in names), "<u8")


def _plain(labels: NDArray[np.generic]) -> list[object]:
    return list((times.to_ticks(labels)[0] if times.is_time(labels) else labels).tolist())
