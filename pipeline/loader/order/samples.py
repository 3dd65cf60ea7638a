"""Which samples exist. A sample is a first row, an offset in time within it, and a crop's origin."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.arrays import extents
from pipeline.arrays.boxes import Ints
from pipeline.arrays.sampling import Sampling
from pipeline.arrays.timeline import Timeline
from pipeline.conventions import axes
from pipeline.errors import ConfigError, suggest
from pipeline.loader.order.favoured import Places
from pipeline.loader.variables import Variable, Variables


@dataclass(frozen=True)
class CropAxis:
    dim: str
    size: int
    length: int
    wraps: bool
    """Whether a crop may run past its end, and on from its start."""

    @property
    def origins(self) -> int:
        """The places at which a crop can start."""
        return self.length if self.wraps else self.length - self.size + 1


@dataclass(frozen=True, eq=False)
class Samples:
    axis: str
    window_axis: str
    sampling: Sampling
    starts: Ints
    """The first row of every valid sample, ascending."""
    offsets: Ints
    """Where time lies inside a row, the first step of every valid window; else just 0."""
    crop: tuple[CropAxis, ...]
    """A position on all but the last is a *band*, which has as many crops as fit along the last: its *columns*."""

    @property
    def inside(self) -> bool:
        """Whether windows lie inside rows."""
        return self.window_axis != self.axis

    @property
    def span(self) -> int:
        return self.sampling.span

    @property
    def columns(self) -> int:
        """Crops in a band."""
        return self.crop[-1].length // self.crop[-1].size if self.crop else 1

    @property
    def bands(self) -> tuple[int, ...]:
        """Bands along each other crop axis: as many as make an epoch draw grid area / crop area crops."""
        counts: list[int] = []
        share = self.crop[-1].length / self.crop[-1].size / self.columns if self.crop else 1.0
        for axis in self.crop[:-1]:
            share *= axis.length / axis.size
            counts.append(min(max(round(share), 1), axis.length - axis.size + 1))
            share /= counts[-1]
        return tuple(counts)

    @property
    def rows(self) -> range:
        """From the first row that a sample holds to the last."""
        return range(int(self.starts[0]), int(self.starts[-1]) + (1 if self.inside else self.span))

    @cached_property
    def frames(self) -> Ints:
        return np.array(self.sampling.frames or [0])

    @cached_property
    def runs(self) -> list[tuple[int, int, int]]:
        """The window's unbroken runs of frames: each one's distance from the first step, length and position."""
        edges = [0, *(np.flatnonzero(np.diff(self.frames) != 1) + 1).tolist(), len(self.frames)]
        return [(int(self.frames[start]), stop - start, start) for start, stop in itertools.pairwise(edges)]

    def is_windowed(self, variable: Variable) -> bool:
        """Whether a sample of a variable has an axis of frames."""
        return bool(self.sampling.frames) and self.window_axis in variable.sizes

    def shape_of(self, variable: Variable) -> tuple[int, ...]:
        """The shape of one sample of a variable."""
        sizes = {**variable.sizes, **{axis.dim: axis.size for axis in self.crop if axis.dim in variable.sizes}}
        rest = [size for dim, size in sizes.items() if dim not in (self.axis, self.window_axis)]
        return (len(self.frames), *rest) if self.is_windowed(variable) else tuple(rest)

    def order_text(self) -> str:
        """The window and the crops, in the words that released checkpoints' signatures were made from."""
        frames, stride = self.sampling.frames, self.sampling.stride
        window = f"Window(frames={frames}, stride={stride})" if frames else "None"
        crops = [f"CropAxis(dim={a.dim!r}, size={a.size}, length={a.length}, wraps={a.wraps})" for a in self.crop]
        return f"{window}, ({', '.join(crops)}{',' if len(crops) == 1 else ''})"

    def __len__(self) -> int:
        return len(self.starts) * len(self.offsets) * math.prod(self.bands) * self.columns


@dataclass(frozen=True, eq=False)
class RowSamples(Samples):
    """Samples whose number and places differ from row to row. Every array has an entry for each of `starts`."""

    extents: Ints
    """Each row's real length, with a column for each axis of `crop`."""
    row_windows: Ints
    """How many of `offsets` each row is long enough for."""
    places: Places | None

    @cached_property
    def strata(self) -> Ints:
        """Into how many equal shares each row's origins are cut along each axis. A sample draws from one of each.

        They make an epoch draw a row's area / crop area crops, and none is longer than the crop.
        """
        counts, owed = np.empty_like(self.extents), np.ones(len(self.starts))
        for i, axis in enumerate(self.crop):
            room = np.maximum(self.extents[:, i] / axis.size, 1)
            counts[:, i] = np.maximum(np.rint(owed * room), -(-self.origins[:, i] // axis.size))
            owed *= room / counts[:, i]
        return counts

    @cached_property
    def origins(self) -> Ints:
        """At how many places a crop can start, by row and axis."""
        lost = np.array([0 if axis.wraps else axis.size - 1 for axis in self.crop], np.int64)
        return np.asarray(np.maximum(self.extents - lost, 1))

    @cached_property
    def edges(self) -> Ints:
        """The number of each row's first sample, and then that of all."""
        return np.append(0, np.cumsum(self.row_windows * self.strata.prod(axis=1)))

    def order_text(self) -> str:
        shapes = hashlib.sha256(np.append(self.extents, self.row_windows).astype("<i8").tobytes()).hexdigest()
        favour = self.sampling.favour
        return f"{super().order_text()}, {shapes}, {favour and (favour.variable, favour.share, favour.ignore)}"

    def __len__(self) -> int:
        return int(self.edges[-1])


def find_samples(variables: Variables, split: str | None, sampling: Sampling) -> Samples:
    axis = variables.axis
    rows = np.flatnonzero(_rows_of(variables.group.labels(axes.SPLIT, axis), split, variables.sizes[axis]))
    offsets = np.zeros(1, np.int64)
    if sampling.frames:
        timeline = variables.timeline(rows)
        if variables.inside:
            offsets = _window_starts(timeline, np.arange(timeline.edges[-1]), sampling, "a trajectory")
        elif sampling.span > 1 and timeline.label is None and axes.has_independent_rows(axis, variables.sizes):
            raise ConfigError(
                f"windows run along time, but the rows along '{axis}' are not steps of time",
                hint="leave `window` out, or name the time axis `time`",
            )
        else:
            rows = _window_starts(timeline, rows, sampling, f"split '{split}'" if split else "the data")
    samples = Samples(axis, variables.window_axis, sampling, rows, offsets, _crop_axes(variables, sampling.crop))
    lengths = extents.in_group(variables.group, variables.sizes)
    has_extents = extents.axes_in(variables.group) & {*sampling.crop}
    is_by_row = sampling.favour or has_extents or samples.window_axis in lengths
    return _by_row(samples, variables, lengths) if is_by_row else samples


def _by_row(samples: Samples, variables: Variables, lengths: Mapping[str, Ints]) -> RowSamples:
    sampling, rows, dims = samples.sampling, samples.starts, [axis.dim for axis in samples.crop]
    if sampling.frames and not samples.inside:
        message = f"windows along '{samples.axis}' would span rows of unequal shape"
        raise ConfigError(message, hint="leave `window` out")
    windows = np.full(len(rows), len(samples.offsets))
    if samples.window_axis in lengths:
        windows = np.searchsorted(samples.offsets, lengths[samples.window_axis][rows] - samples.span, "right")
        if not windows.any():
            raise ConfigError(f"a sample spans {samples.span} steps, and no row has so many", hint="shorten the sample")
        rows, windows = rows[windows > 0], windows[windows > 0]
    own = np.empty((len(rows), len(dims)), np.int64)
    for column, axis in enumerate(samples.crop):
        own[:, column] = lengths[axis.dim][rows] if axis.dim in lengths else axis.length
    places = Places(sampling.favour, variables, dims) if sampling.favour else None
    return RowSamples(
        samples.axis, samples.window_axis, sampling, rows, samples.offsets, samples.crop, own, windows, places
    )


def _rows_of(splits: NDArray[Any] | None, split: str | None, size: int) -> NDArray[np.bool_]:
    if split is None:
        return np.ones(size, bool)
    if not isinstance(split, str):
        raise ConfigError(f"split is the name of one split, and cannot be {split!r}", hint="None takes every row")
    if splits is None:
        raise ConfigError(
            f"the data has no splits, so no split '{split}'", hint="add a `split` stage, or leave `split` out"
        )
    splits = np.char.decode(splits) if splits.dtype.kind == "S" else splits
    chosen = np.asarray(splits == split)
    if not chosen.any():
        raise ConfigError(
            f"the data has no split '{split}'", hint=suggest(split, set(map(str, splits)) - {""}, "splits")
        )
    return chosen


def _window_starts(timeline: Timeline, steps: Ints, sampling: Sampling, where: str) -> Ints:
    """Those of `steps` at which a window starts."""
    starts = timeline.starts(sampling.span, sampling.stride)
    starts = starts[np.isin(starts, steps, kind="table")]
    if not len(starts):
        longest = timeline.remaining(steps).max(initial=-1) + 1
        raise ConfigError(
            f"a sample spans {sampling.span} steps, but the longest unbroken stretch of {where} has {longest}",
            hint="shorten the sample, or give the split more steps; no window crosses a gap in time",
        )
    return starts


def _crop_axes(variables: Variables, crop: Mapping[str, int]) -> tuple[CropAxis, ...]:
    group, lengths = variables.group, variables.sizes
    free = [dim for dim in lengths if dim not in (variables.axis, variables.window_axis)]
    for dim, size in crop.items():
        if dim not in free:
            raise ConfigError(f"'{dim}' cannot be cropped", hint=suggest(dim, free, "axes that can"), field="crop")
        if not isinstance(size, int | np.integer) or not 1 <= size <= lengths[dim]:
            raise ConfigError(f"a crop of {size} does not fit the {lengths[dim]} steps of '{dim}'", field="crop")
    cropped = []
    for dim in free:
        if dim in crop:
            labels = group.labels(dim, dim)
            wraps = labels is not None and axes.is_periodic(dim, group.axis_attrs(dim), labels)
            cropped.append(CropAxis(dim, int(crop[dim]), lengths[dim], wraps))
    return tuple(sorted(cropped, key=lambda axis: axis.wraps))  # an axis that wraps is the one cut into columns
