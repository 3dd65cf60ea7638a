"""`neighbor_stats` measures how crowded the training frames are; `neighbor_list` stores each atom's neighbours."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Mapping
from typing import Annotated, Any, Self

import numpy as np
import xarray as xr
from pydantic import Field, model_validator

from pipeline import ConfigError, Context, DataError, Rows, Transform, limits
from stages.atoms.frames import Geometry, geometries, naming, repeats, type_map
from stages.atoms.neighbors import ATTRIBUTE, Neighborhood, neighborhoods
from stages.atoms.pairs import find_pairs
from stages.atoms.table import ATOM, VECTOR

_AUTO = re.compile(r"auto(?::(\d+\.?\d*))?")
_USUAL_RATIO = 1.1


def auto_sel(most: int, ratio: float) -> int:
    """Slots with some room to spare, as DeePMD rounds them."""
    return 4 * math.ceil(int(most * ratio) / 4)


class NeighborStats(Transform):
    """Finds the least distance between atoms and the most neighbours within `rcut`, and settles `sel`.

    The frames pass through, with the result in their attributes. Chain several for several cutoffs.
    """

    cheap = True

    rcut: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    """The cutoff, in Å."""
    sel: tuple[limits.WidthOrZero, ...] | limits.WidthOrZero | str = "auto"
    """An atom's slots for neighbours of each element. `auto:1.5` leaves 1.5 times the most found; `auto` 1.1 times."""
    by_type: bool = True
    """With false, all elements share the slots, as `se_atten` wants; then `sel` is one number."""
    name: Annotated[str, Field(pattern=r"^[A-Za-z]\w*$")] = "neighbors"
    """What descriptors call these lists."""
    skip: bool = False
    """Measure nothing, and trust `sel`. A model then has no least distance to be compressed by."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if isinstance(self.sel, str):
            if not _AUTO.fullmatch(self.sel):
                hint = "write auto, auto:1.5, or a number for each element"
                raise ConfigError(f"sel cannot be '{self.sel}'", hint=hint, field="sel")
            if self._ratio < 1:
                raise ConfigError(f"'{self.sel}' would drop neighbours", hint="give a ratio of 1 or more", field="sel")
            if self.skip:
                hint = "give `sel` as numbers, or remove `skip`"
                raise ConfigError("`sel: auto` needs the statistics, which `skip` leaves out", hint=hint, field="skip")
        elif not np.sum(self.sel):
            raise ConfigError("`sel` leaves no slot for any neighbour", hint="write `sel: auto`", field="sel")
        return self

    def fit_rows(self, context: Context) -> tuple[str, Rows] | None:
        found = super().fit_rows(context)
        assert found is not None and not isinstance(found[1], range)
        return (found[0], found[1][0][:1]) if self.skip else found  # one frame gives the type map

    def fit(self, data: xr.Dataset) -> dict[str, Any]:
        count = len(type_map(data))
        least = math.inf
        most = np.zeros(count, np.int64)  # neighbours of each element
        together = 0  # neighbours of all elements
        frames = [] if self.skip else geometries(data, self.sample_axis)
        for number, (coord, types, box, periodic) in enumerate(frames):
            with naming(data, number):
                pairs = find_pairs(coord, types, box, periodic, self.rcut, half=True)
            size = len(types) * count
            forwards = np.bincount(pairs.centre * count + types[pairs.other], minlength=size)
            backwards = np.bincount(pairs.other * count + types[pairs.centre], minlength=size)
            neighbors = (forwards + backwards).reshape(-1, count)  # (atom, element)
            most = np.maximum(most, neighbors.max(axis=0))
            together = max(together, int(neighbors.sum(axis=1).max()))
            least = min(least, float(pairs.distance.min(initial=math.inf)))
        if least == math.inf:
            least = min((_least_distance(frame, self.rcut) for frame in frames), default=least)
        return {"least": least, "most": most, "together": together}

    def merge_fits(self, a: Mapping[str, Any], b: Mapping[str, Any]) -> dict[str, Any]:
        most, together = np.maximum(a["most"], b["most"]), max(a["together"], b["together"])
        return {"least": min(a["least"], b["least"]), "most": most, "together": together}

    def finish_fit(self, summary: Mapping[str, Any], template: xr.Dataset) -> dict[str, Any]:
        measured = {} if self.skip else {**summary, "most": summary["most"].tolist()}
        return {"type_map": type_map(template), **measured}

    def fit_metrics(self, state: Mapping[str, Any]) -> dict[str, float]:
        found, names = self._neighborhood(state), state["type_map"]
        metrics: dict[str, float] = {} if found.min_distance is None else {"min_distance": found.min_distance}
        if not self.skip:
            metrics |= {f"max_neighbors/{name}": most for name, most in zip(names, state["most"], strict=True)}
            metrics["max_neighbors"] = state["together"]
        titles = [f"sel/{name}" for name in names] if self.by_type else ["sel"]
        return metrics | dict(zip(titles, found.sel, strict=True))

    def settled_fields(self) -> Mapping[str, Any]:
        sel = self._neighborhood(self.state).sel
        return {"sel": list(sel) if self.by_type else sel[0]}

    def output_template(self, context: Context) -> xr.Dataset | None:
        data = context.templates["input"]
        if context.state is None and "coord" not in context.templates.get("fit_on", data) and "coord" in data:
            return None  # a loaded model has the result of the fit, and none of its frames
        earlier = data.attrs.get(ATTRIBUTE, {})
        if self.name in earlier or self.name in data.variables:
            hint = "give each neighbor_stats a `name` of its own, and put one neighbor_list after them all"
            raise ConfigError(f"the data has '{self.name}' already", hint=hint, field="name")
        state = context.state or {"type_map": type_map(context.templates.get("fit_on", data))}
        found = self._neighborhood(state)
        names = [f"{name} " for name in found.type_map] if self.by_type else [""]
        for name, slots, most in zip(names, found.sel, found.max_neighbors or (), strict=False):
            if 0 < slots < most:
                warnings.warn(
                    f"sel is too small: it has {slots} slots, but an atom has {most} {name}neighbours within "
                    f"{self.rcut:g} Å, so the farthest are dropped and the energy is not smooth; use `sel: auto`",
                    stacklevel=1,
                )
        return _described(data, found, context.indexes["input"].axis)

    def apply(self, data: xr.Dataset) -> xr.Dataset:
        neighborhood = self._neighborhood(self.state)
        data = _described(data, neighborhood, self.sample_axis)
        if not (self.by_type and isinstance(self.sel, str)):
            return data
        for number, name in enumerate(neighborhood.type_map):
            if not neighborhood.sel[number] and (data["type"].values == number).any():
                message = (
                    f"no training atom has {name} as a neighbour, so `sel: auto` gives it no slot: none will see it"
                )
                warnings.warn(message, stacklevel=1)
        return data

    def invert(self, data: xr.Dataset) -> xr.Dataset:
        return data

    @property
    def _ratio(self) -> float:
        return float(str(self.sel).partition(":")[2] or _USUAL_RATIO)

    def _neighborhood(self, state: Mapping[str, Any]) -> Neighborhood:
        names = tuple(state["type_map"])
        most = None
        if "most" in state:
            most = tuple(state["most"]) if self.by_type else (state["together"],)
        if isinstance(self.sel, str):
            sel = tuple(auto_sel(count, self._ratio) for count in most or ())
            if most and not any(sel):
                message = f"no atom has a neighbour within {self.rcut:g} Å"
                raise ConfigError(message, hint="raise `rcut`, and check that positions are in Å", field="rcut")
        else:
            sel = (self.sel,) if isinstance(self.sel, int) else self.sel
            if len(sel) != len(names) and (self.by_type or len(sel) > 1):
                hint = "give one for each, in that order; or one for all, with `by_type: false`"
                raise ConfigError(f"sel is {list(sel)}, but the elements are {list(names)}", hint=hint, field="sel")
            sel = sel if self.by_type else (sum(sel),)
        least = state["least"] if state.get("least", math.inf) < math.inf else None
        return Neighborhood(self.name, self.rcut, names, sel, self.by_type, least, most)


class NeighborList(Transform):
    """Adds each atom's neighbours and their cell shifts, for every `neighbor_stats` before it.

    The variable `<name>` holds each neighbour's atom, or -1, with each element's nearest first. `<name>_shift` holds
    its image: the vector from atom i to it is `coord[j] - coord[i] + shift @ box`.
    """

    def output_template(self, context: Context) -> xr.Dataset | None:
        data = context.templates["input"]
        settled = all(own.sel for own in neighborhoods(data).values())
        return self.bound(context).apply(data) if settled else None

    def apply(self, data: xr.Dataset) -> xr.Dataset:
        frames = geometries(data, self.sample_axis)
        added: dict[str, Any] = {}
        for own in neighborhoods(data).values():
            shape = (len(frames), data.sizes[ATOM], sum(own.sel))
            index, shift = np.empty(shape, np.int32), np.empty((*shape, 3), np.int16)
            for number, frame in enumerate(frames):
                with naming(data, number):
                    index[number], shift[number] = own.lists(*frame)
            dims = (self.sample_axis, ATOM, f"{own.name}_slot")
            index_name, shift_name = own.variables
            added |= {index_name: (dims, index), shift_name: ((*dims, VECTOR), shift)}
        return data.assign(added)

    def invert(self, data: xr.Dataset) -> xr.Dataset:
        described = neighborhoods(data).values() if ATTRIBUTE in data.attrs else ()
        return data.drop_vars([name for own in described for name in own.variables], errors="ignore")


def _described(data: xr.Dataset, found: Neighborhood, axis: str) -> xr.Dataset:
    """With the neighbourhood in its attributes, and its types numbered as the training frames' are."""
    theirs, ours = type_map(data), list(found.type_map)
    if theirs != ours:
        types = data["type"].transpose(axis, ATOM)
        numbers = np.array([*(ours.index(name) if name in ours else -1 for name in theirs), -1], types.dtype)
        if (unknown := types.values[(types.values >= 0) & (numbers[types.values] < 0)]).size:
            raise DataError(f"the data has the element '{theirs[unknown[0]]}', and the training frames only {ours}")
        data = data.assign(type=types.copy(data=numbers[types.values]).assign_attrs(classes=ours))
    return data.assign_attrs({ATTRIBUTE: {**data.attrs.get(ATTRIBUTE, {}), found.name: found.as_dict()}})


def _least_distance(frame: Geometry, rcut: float) -> float:
    """Of a frame that has no pair within `rcut`. The search widens until it finds one."""
    _, types, box, periodic = frame
    if (types >= 0).sum() + repeats(box, periodic) < 2:  # an atom in a cell has its own images
        return math.inf
    while True:
        rcut *= 2
        distances = find_pairs(*frame, rcut).distance
        if distances.size:
            return float(distances.min())
