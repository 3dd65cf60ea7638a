"""Which samples exist. A sample is a first row, an offset in time within it, and a crop's origin."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.conventions import times
from pipeline.conventions.axes import SPLIT, TIME, closes_circle, is_longitude
from pipeline.errors import ConfigError, suggest
from pipeline.loader.order.shuffle import Ints
from pipeline.loader.variables import Source, Variable

_INDEPENDENT = {"case", "member", "number", "realization", "run", "sample", "simulation", "trajectory"}
_TIME_LIKE = {"frame", "frames", "lead", "lead_time", "step", "steps", "times", "timestep", "valid_time"}


@dataclass(frozen=True)
class Window:
    """The steps of time that one sample holds."""

    frames: tuple[int, ...]
    """Each step's distance from the first."""
    stride: int = 1

    @classmethod
    def of(cls, length: int | None, stride: int, step: int, lead: int | Sequence[int] | None) -> Window | None:
        leads = [whole("lead", ahead) for ahead in ([] if lead is None else np.ravel(lead))]
        length = None if length is None else whole("window", length)
        stride, step = whole("stride", stride), whole("step", step)
        if length is None and not leads:
            if stride != 1 or step != 1:
                raise ConfigError("`stride` and `step` space windows, but there is no `window`", hint="give window=1")
            return None
        history = [i * step for i in range(length or 1)]
        return cls((*history, *(history[-1] + ahead for ahead in leads)), stride)

    @property
    def span(self) -> int:
        return max(self.frames) + 1


@dataclass(frozen=True)
class CropAxis:
    dim: str
    size: int
    length: int
    wraps: bool
    """Whether it is a longitude that closes the circle."""


@dataclass(frozen=True, eq=False)
class Samples:
    axis: str
    window_axis: str
    window: Window | None
    starts: Ints
    """The first row of every valid sample, ascending."""
    offsets: Ints
    """Where time lies inside a row, the first step of every valid window; else just 0."""
    crop: tuple[CropAxis, ...]
    """The last axis is tiled with disjoint crops; each position on the others is a band."""

    @property
    def inside(self) -> bool:
        """Whether windows lie inside rows."""
        return self.window_axis != self.axis

    @property
    def span(self) -> int:
        return self.window.span if self.window else 1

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
        return np.array(self.window.frames if self.window else [0])

    @cached_property
    def runs(self) -> list[tuple[int, int, int]]:
        """The window's unbroken runs of frames: each one's distance from the first step, length and position."""
        edges = [0, *(np.flatnonzero(np.diff(self.frames) != 1) + 1).tolist(), len(self.frames)]
        return [(int(self.frames[start]), stop - start, start) for start, stop in itertools.pairwise(edges)]

    def shape_of(self, variable: Variable) -> tuple[int, ...]:
        """The shape of one sample of a variable."""
        sizes = {**variable.sizes, **{axis.dim: axis.size for axis in self.crop if axis.dim in variable.sizes}}
        rest = [size for dim, size in sizes.items() if dim not in (self.axis, self.window_axis)]
        return (len(self.frames), *rest) if self.window and self.window_axis in sizes else tuple(rest)

    def __len__(self) -> int:
        return len(self.starts) * len(self.offsets) * math.prod(self.bands) * self.columns


def whole(name: str, value: Any, least: int = 1) -> int:
    """An argument as a Python integer."""
    if not isinstance(value, int | np.integer) or value < least:
        raise ConfigError(f"{name} takes a whole number from {least}, not {value!r}", field=name)
    return int(value)


def find_samples(source: Source, split: str | None, window: Window | None, crop: Mapping[str, int]) -> Samples:
    axis, inside = source.axis, source.window_axis != source.axis
    splits = source.labels(SPLIT, axis)
    chosen = _rows_of(splits, split, source.sizes[axis])
    starts, offsets = np.flatnonzero(chosen), np.zeros(1, np.int64)
    if window and inside:
        everywhere = np.ones(source.sizes[source.window_axis], bool)
        cuts = [_time_breaks(source, source.window_axis, everywhere), *_own_time_breaks(source, starts)]
        offsets = _window_starts(everywhere, cuts, window, "a trajectory")
    elif window:
        if window.span > 1 and _time_labels(source, axis) is None and _are_independent(source):
            raise ConfigError(
                f"windows run along time, but the rows along '{axis}' are not steps of time",
                hint="leave `window` out, or name the time axis `time`",
            )
        groups = [labels for labels in (splits, source.labels("trajectory", axis)) if labels is not None]
        cuts = [_time_breaks(source, axis, chosen), *(labels[1:] != labels[:-1] for labels in groups)]
        starts = _window_starts(chosen, cuts, window, f"split '{split}'" if split else "the data")
    return Samples(axis, source.window_axis, window, starts, offsets, _crop_axes(source, crop))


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


def _are_independent(source: Source) -> bool:
    """Whether rows without times are runs or images, by their axis's name or because time lies elsewhere."""
    others = {dim.lower() for dim in source.sizes if dim != source.axis}
    return source.axis.lower() in _INDEPENDENT or (source.axis not in (TIME, "t") and bool(others & _TIME_LIKE))


def _time_labels(source: Source, dim: str) -> NDArray[Any] | None:
    dated = [name for name, array in source.arrays.items() if array.dims == (dim,) and times.is_cf_time(array.attrs)]
    names = [TIME, *([dim] if dim in dated else []), "valid_time", *dated, "t"]
    return next((labels for name in names if (labels := source.labels(name, dim)) is not None), None)


def _time_breaks(source: Source, dim: str, chosen: NDArray[np.bool_]) -> NDArray[np.bool_]:
    labels = _time_labels(source, dim)
    if labels is None or labels.dtype.kind not in "iufm":
        return np.zeros(len(chosen) - 1, bool)
    labels = labels.astype(np.int64) if labels.dtype.kind in "um" else labels
    # The step is that of the split's own rows, so that rows added to another split change nothing here.
    return times.breaks(labels, times.usual_step(labels[chosen]))


def _own_time_breaks(source: Source, rows: Ints) -> list[NDArray[np.bool_]]:
    """Where each trajectory has times of its own, the gaps that they all share."""
    info = source.arrays.get(TIME)
    if info is None or info.dims != (source.axis, source.window_axis):
        return []
    labels = source.group.read(TIME, info.whole)[rows].astype(np.float64)
    first = times.breaks(labels[0])
    for row, own in zip(rows, labels, strict=True):
        if not np.array_equal(times.breaks(own), first):
            raise ConfigError(
                f"the times of rows {rows[0]} and {row} have their gaps in different places",
                hint="resample the trajectories to even steps, or read each group of them as a dataset of its own",
            )
    return [first]


def _window_starts(chosen: NDArray[np.bool_], cuts: list[NDArray[np.bool_]], window: Window, where: str) -> Ints:
    """The first step of each window that lies wholly within one unbroken stretch of chosen steps."""
    broken = np.logical_or.reduce([*cuts, chosen[1:] != chosen[:-1]])
    edges = np.concatenate([[0], np.flatnonzero(broken) + 1, [len(chosen)]])
    firsts, lengths = edges[:-1][chosen[edges[:-1]]], np.diff(edges)[chosen[edges[:-1]]]
    counts = np.maximum((lengths - window.span) // window.stride + 1, 0)
    if not counts.any():
        raise ConfigError(
            f"a window spans {window.span} steps, but the longest unbroken stretch of {where} has {lengths.max()}",
            hint="shorten the window, or give the split more steps; no window crosses a gap in time",
        )
    within = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.asarray(np.repeat(firsts, counts) + within * window.stride, dtype=np.int64)


def _crop_axes(source: Source, crop: Mapping[str, int]) -> tuple[CropAxis, ...]:
    if not isinstance(crop, Mapping):
        raise ConfigError(f"crop maps axes to sizes, and cannot be {crop!r}", hint='write crop={"lat": 72, "lon": 72}')
    free = [dim for dim in source.sizes if dim not in (source.axis, source.window_axis)]
    for dim, size in crop.items():
        if dim not in free:
            raise ConfigError(f"'{dim}' cannot be cropped", hint=suggest(dim, free, "axes that can"), field="crop")
        if not isinstance(size, int | np.integer) or not 1 <= size <= source.sizes[dim]:
            raise ConfigError(f"a crop of {size} does not fit the {source.sizes[dim]} steps of '{dim}'", field="crop")
    found = [
        CropAxis(dim, int(crop[dim]), source.sizes[dim], _closes_circle(source, dim)) for dim in free if dim in crop
    ]
    return tuple(sorted(found, key=lambda axis: axis.wraps))  # the axis that wraps is the one tiled


def _closes_circle(source: Source, dim: str) -> bool:
    labels = source.labels(dim, dim)
    if labels is None or len(labels) < 2 or labels.dtype.kind not in "iuf":
        return False
    return is_longitude(dim, source.arrays[dim].attrs) and closes_circle(labels)
