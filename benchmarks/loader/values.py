"""The values of each workload, as a function of their place.

Stores are written from this function and batches are checked against it, so a check passes through no zarr reader.
"""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.loader.workloads import Workload

Floats = NDArray[np.float32]

REAL_VALUES = Path(__file__).resolve().parents[2] / "catalogs/data/A1B_north_america.nc"
CLASSES = 10
_TILE = (24, 48)
_PATTERN_BYTES = 64_000_000


def statistics(workload: Workload) -> tuple[Floats, Floats]:
    """The mean and the standard deviation of each wanted level, shaped to broadcast over a sample."""
    levels = np.array(workload.wanted_levels, np.float32)[:, None, None]
    return 15 + levels, 10 + levels / 4


def anemoi_names(workload: Workload) -> list[str]:
    return [f"v{level:03}" for level in range(workload.level_count)]


class Noise:
    """Smooth fields with a red spectrum. Each is its own blend of two patterns, which is quicker than a transform."""

    def __init__(self, workload: Workload) -> None:
        self._workload, rng = workload, np.random.default_rng(0)
        height, width = workload.shape[-2:]
        count = min(_PATTERN_BYTES // (4 * height * width), 1024)
        wave = np.hypot(np.fft.fftfreq(height)[:, None] * height, np.fft.rfftfreq(width) * width)
        noise = rng.standard_normal((count, *wave.shape, 2), np.float32).view(np.complex64)[..., 0]
        self._patterns = np.fft.irfft2(noise * (1 + wave).astype(np.float32) ** -2, (height, width), norm="forward")
        fields = workload.shape[0] * workload.level_count
        self._first = rng.integers(0, count, fields)
        self._second = (self._first + rng.integers(1, count, fields)) % count
        self._angles = rng.uniform(0, 2 * np.pi, (fields, 1, 1)).astype(np.float32)

    def fields(self, variable: str, numbers: NDArray[np.int64]) -> Floats:
        """A field's number is `row * level_count + level`."""
        angles, levels = self._angles[numbers], numbers % self._workload.level_count
        blend = self._patterns[self._first[numbers]] * (10 * np.cos(angles))
        blend += self._patterns[self._second[numbers]] * (10 * np.sin(angles))
        blend += (15 + levels).astype(np.float32)[:, None, None]
        return blend


class Mosaics:
    """Each field is tiled with random steps of a real variable, so it compresses as that variable does."""

    def __init__(self, workload: Workload, path: Path) -> None:
        import xarray as xr

        self._workload = workload
        with xr.open_dataset(path, decode_times=False) as data:
            steps = max(data.data_vars.values(), key=lambda array: array.size).values
        if steps.ndim != 3 or np.less(steps.shape[1:], _TILE).any() or not np.isfinite(steps).all():
            raise SystemExit(f"{path}: its largest variable must be (time, y, x), of {_TILE} or more, with no gaps")
        self._tiles = steps[:, : _TILE[0], : _TILE[1]].astype(np.float32)
        across = np.floor_divide(workload.shape[-2:], _TILE)
        size = (len(workload.variables), workload.shape[0], *across)
        self._picks = np.random.default_rng(0).integers(0, len(steps), size)

    def fields(self, variable: str, numbers: NDArray[np.int64]) -> Floats:
        tiles = self._tiles[self._picks[self._workload.variables.index(variable), numbers]]
        return tiles.transpose(0, 1, 3, 2, 4).reshape(len(numbers), *self._workload.shape[-2:])


Values = Noise | Mosaics


def values_of(workload: Workload, real_values: Path) -> Values:
    return Mosaics(workload, real_values) if workload.source == "real" else Noise(workload)


def check(workload: Workload, values: Values, probes: list[dict[str, Any]]) -> None:
    """Raises ValueError unless the points that a worker took from its batch are the right ones."""
    for probe in probes:
        (row, top, left), level = probe["start"], workload.wanted_levels[probe["level"]]
        if probe["dtype"] != "float32" or math.prod(probe["shape"]) != math.prod(workload.sample_shape[1:]):
            raise ValueError(f"a frame is {probe['dtype']}{probe['shape']}, not float32{workload.sample_shape[1:]}")
        if workload.labels and probe["label"] != row % CLASSES:
            raise ValueError(f"row {row} has the label {probe['label']}")
        number = (row + probe["frame"]) * workload.level_count + level
        field = values.fields(probe["variable"], np.array([number]))[0]
        # Longitudes go round, and so may a crop.
        expected = field[top + np.array(probe["ys"]), (left + np.array(probe["xs"])) % field.shape[1]]
        if workload.in_place:
            mean, deviation = (figures[probe["level"]].item() for figures in statistics(workload))
            expected = (expected.astype(np.float64) - mean) / deviation
        if not np.allclose(probe["values"], expected, rtol=0, atol=1e-5 if workload.in_place else 0):
            raise ValueError(f"'{probe['variable']}' has wrong values in row {row + probe['frame']}, level {level}")
