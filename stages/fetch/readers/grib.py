"""GRIB 1 and 2, through ecCodes. Every message gets a place in some variable, or is the subject of an error."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field as Default

from pipeline import ArrayInfo, DataError, Entry, Storage, times
from stages.fetch.readers import grib_codes, grib_messages
from stages.fetch.readers.grib_codes import decoding
from stages.fetch.readers.grib_messages import Field
from stages.sources import ranges
from stages.sources.reader import Box, Contents, Reader, damaged

_KEYS = ("cfVarName", "shortName", "paramId", "name", "units", "gridType", "typeOfLevel", "stepType", "md5GridSection")
_PRODUCT = ("discipline", "parameterCategory", "parameterNumber", "indicatorOfParameter")
_SECONDS = {"units": "seconds since 1970-01-01", "standard_name": "time"}
_PLACES = {"latitude": {"units": "degrees_north"}, "longitude": {"units": "degrees_east"}}
_PLACES |= {"area": {"long_name": "from the lengths of the grid's rows"}}
_TIME_UNIT_KEYS = ("indicatorOfUnitOfTimeRange", "indicatorOfUnitForTimeRange")
_OVER_A_PERIOD = ("accum", "avg", "max", "min")
_TELLING = """
    scaledValueOfSecondFixedSurface bottomLevel scaledValueOfFirstFixedSurface topLevel typeOfSecondFixedSurface
    stepRange dataDate dataTime hdate dataType expver constituentType aerosolType directionNumber frequencyNumber
    scaledValueOfFirstSize scaledValueOfFirstWavelength scaledValueOfCentralWaveNumber channel tileIndex
    typeOfStatisticalProcessing typeOfEnsembleForecast derivedForecast clusterIdentifier quantile forecastMonth
    productDefinitionTemplateNumber typeOfGeneratingProcess generatingProcessIdentifier centre subCentre discipline
    parameterCategory parameterNumber
"""
"""Keys in which messages of one name, time, member and level may differ."""


@dataclass(frozen=True)
class _Message:
    field: Field
    keys: dict[str, str]
    reference: int
    valid: int
    level: float
    number: int
    period: float
    """The seconds that a sum, a mean or an extreme covers; else 0."""
    along_grid: bool


class Grib(Reader):
    """Variables are `(time, [step], [number], [level], *grid)`, named as cfgrib names them.

    A name that stands for several kinds of level, step, grid or product gets each as a suffix.

    It reads editions 1 and 2 in any scanning mode, and needs `chunkline[grib]`. Spherical harmonics are refused, and
    so are two messages that differ for one field. The attributes `GRIB_level`, `GRIB_product` and
    `GRIB_uvRelativeToGrid` mark a variable's only level, a probability or spread, and a wind along the grid, which is
    not turned.
    """

    where: dict[str, tuple[str, ...]] = Default(default_factory=dict)
    """Read only messages with these values of ecCodes keys: `{typeOfLevel: isobaricInhPa}`."""
    time: Literal["valid", "reference"] | None = None
    """What `time` is; `reference` adds the axis `step`. By default `valid`, unless forecasts share valid times."""
    holes: Literal["refuse", "missing"] = "refuse"
    """What a combination of time, member and level without a message is."""

    @classmethod
    def recognises(cls, head: bytes, name: str) -> bool:
        start = head.find(b"GRIB", 0, 128)  # a bulletin's heading may come first
        return start >= 0 and head[start + 7 : start + 8] in (b"\x01", b"\x02")

    @contextlib.contextmanager
    def open(self, storage: Storage, entry: Entry) -> Iterator[Contents]:
        yield _contents(self, storage, entry)


@functools.lru_cache(maxsize=32)
def _contents(reader: Grib, storage: Storage, entry: Entry) -> Contents:
    """Kept, because a file is opened for every partition, and its index takes a pass over its messages."""
    with storage.open(entry.url, entry.size) as file:
        source = ranges.of_stream(file)
        described = (_describe(field, source, reader) for field in grib_messages.fields(source, entry.size))
        messages = [message for message in described if message]
        if not messages:
            raise DataError(f"no message has {reader.where}" if reader.where else "it holds no GRIB message")
        examples = {message.keys["md5GridSection"]: message.field for message in reversed(messages)}
        order = list(dict.fromkeys(message.keys["md5GridSection"] for message in messages))
        grids = {
            key: grib_codes.grid_of(examples[key].message(source), f"_{i}" if i else "") for i, key in enumerate(order)
        }
    variables = _variables(messages, order)
    cube = _Cube(reader, variables, grids, ranges.of_file(storage, entry))
    stamped = [name for name in variables if times.STAMP in cube.arrays[name].attrs]
    lengths = {name: [message.period for message in variables[name]] for name in stamped}
    periods = {name: (min(own), max(own)) for name, own in lengths.items()}
    doubts = [
        f"'{name}' is not the quantity itself, but its {product}"
        for name, own in variables.items()
        if (product := cube.arrays[name].attrs.get("GRIB_product")) and own[0].keys["product"] not in name
    ]
    remarks = list(_remarks(list(grids.values()), messages))
    attrs = {"coordinates": " ".join(cube.coords)}
    return Contents(cube.arrays, cube.read, attrs, doubts=doubts, remarks=remarks, periods=periods)


def _remarks(grids: Sequence[grib_codes.Grid], messages: Sequence[_Message]) -> Iterator[str]:
    if any(grid.by_columns or grid.alternating for grid in grids):
        yield "the points are scanned by columns or in alternate directions, and come out in rows"
    if any(grid.backwards for grid in grids):
        yield "the projected grid is scanned westwards or southwards, and its latitudes and longitudes follow that"
    if fractional := next((message for message in messages if message.level % 1), None):
        yield f"levels keep their fractions, as {fractional.keys['typeOfLevel']} {fractional.level:g} does"


class _Cube:
    """Messages laid out along axes."""

    def __init__(
        self,
        reader: Grib,
        variables: dict[str, list[_Message]],
        grids: dict[str, grib_codes.Grid],
        source: ranges.Bytes,
    ) -> None:
        self._holes, self._source = reader.holes, source
        self.arrays: dict[str, ArrayInfo] = {}
        self.coords: dict[str, NDArray[Any]] = {}
        self._cells: dict[str, dict[tuple[Any, ...], list[Field]]] = {}
        self._grids = {name: grids[own[0].keys["md5GridSection"]] for name, own in variables.items()}
        shared = any(
            len({(m.valid, m.number, m.level) for m in own})
            < len({(m.valid, m.number, m.level, m.reference) for m in own})
            for own in variables.values()
        )
        by_reference = reader.time == "reference" or (reader.time is None and shared)
        starts = {name: [m.reference if by_reference else m.valid for m in own] for name, own in variables.items()}
        self._axis("time", "", list(itertools.chain(*starts.values())), _SECONDS)
        singles: dict[str, set[Any]] = {}
        for name, own in variables.items():
            keys = own[0].keys
            steps = [(m.valid - m.reference) / 3600 for m in own]
            along: dict[str, Sequence[Any]] = {"time": starts[name]}
            if by_reference:
                along[self._axis("step", name, steps, {"units": "hours"})] = steps
            attrs = _attrs(own[0], by_reference)
            extra: dict[str, list[float]] = {
                "number": [m.number for m in own],
                keys["typeOfLevel"]: [m.level for m in own],
            }
            for dim, values in extra.items():
                if len(set(values)) > 1:
                    along[self._axis(dim, name, values, {} if dim == "number" else {"axis": "Z"})] = values
                else:
                    singles.setdefault(dim, set()).add(values[0])
            self._cells[name] = {}
            for message, place in zip(own, zip(*along.values(), strict=True), strict=True):
                self._cells[name].setdefault(place, []).append(message.field)
            grid, lengths = grids[keys["md5GridSection"]], [len(self.coords[dim]) for dim in along]
            chunks = (*[1] * len(along), *grid.shape)
            self.arrays[name] = ArrayInfo((*along, *grid.dims), (*lengths, *grid.shape), np.dtype("f4"), attrs, chunks)
        for dim, found in singles.items():  # so that files of one level or member each can be stacked
            if dim not in self.coords and len(found) == 1:
                self._add(dim, (), np.array(found.pop()), {} if dim == "number" else {"axis": "Z"})
        for name, own in variables.items():  # where no coordinate tells a variable's only level
            dim, info = own[0].keys["typeOfLevel"], self.arrays[name]
            if len({m.level for m in own}) == 1 and (dim not in self.coords or self.coords[dim].ndim):
                self.arrays[name] = replace(info, attrs={**info.attrs, "GRIB_level": own[0].level})
        for number, grid in enumerate(grids.values()):
            if grid.mapping:
                self._add(f"crs_{number}" if number else "crs", (), np.array(0, np.int32), dict(grid.mapping))
            for name, (dims, points) in grid.coords.items():
                self._add(name, dims, points, dict(_PLACES[name.partition("_")[0]]))

    def read(self, name: str, box: Box) -> NDArray[Any]:
        if name in self.coords:
            return np.array(self.coords[name][box])
        info, depth = self.arrays[name], len(next(iter(self._cells[name])))
        out = np.full([part.stop - part.start for part in box], np.nan, np.float32)
        for position in np.ndindex(out.shape[:depth]):
            place = tuple(self.coords[d][p.start + i].item() for d, p, i in zip(info.dims, box, position, strict=False))
            messages = [field.message(self._source) for field in self._cells[name].get(place, [])]
            decoded = list(map(grib_codes.values_of, messages))
            if decoded and all(np.array_equal(decoded[0], other, equal_nan=True) for other in decoded[1:]):
                out[position] = self._grids[name].arrange(decoded[0])[box[depth:]]
            elif decoded or self._holes == "refuse":
                shown = (np.datetime64(place[0], "s"), *place[1:])
                at = ", ".join(f"{dim} {value}" for dim, value in zip(info.dims, shown, strict=False))
                choose = "choose messages with `format: {use: grib, where: {KEY: VALUE}}`"
                if decoded:
                    raise DataError(
                        f"{len(decoded)} messages differ on '{name}' at {at}", hint=_choice_between(messages)
                    )
                hint = f"on fetch, accept NaN with `format: {{use: grib, holes: missing}}`, or {choose}"
                raise DataError(f"no message holds '{name}' at {at}", hint=hint)
        return out

    def _axis(self, dim: str, variable: str, values: Sequence[Any], attrs: dict[str, Any]) -> str:
        labels = np.unique(values)
        labels = labels[::-1] if dim.startswith("isobaric") else labels  # from the ground up
        if dim in self.coords and not np.array_equal(self.coords[dim], labels):
            dim = f"{dim}_{variable}"
        self._add(dim, (dim,), labels, attrs)
        return dim

    def _add(self, name: str, dims: tuple[str, ...], values: NDArray[Any], attrs: dict[str, Any]) -> None:
        self.coords[name], self.arrays[name] = values, ArrayInfo(dims, values.shape, values.dtype, attrs)


def _attrs(message: _Message, by_reference: bool) -> dict[str, Any]:
    """Those of the variable that a message belongs to."""
    keys = message.keys
    attrs: dict[str, Any] = {"long_name": keys["name"], "units": keys["units"]}
    attrs |= {f"GRIB_{key}": keys[key] for key in ("shortName", "paramId", "typeOfLevel", "stepType", "gridType")}
    attrs |= grib_codes.product_attrs(keys["product"], keys["name"], keys["units"])
    if keys["stepType"] in _OVER_A_PERIOD and not by_reference:
        attrs[times.STAMP] = "end"
    if message.along_grid:
        attrs["GRIB_uvRelativeToGrid"] = 1
    return attrs


def _variables(messages: Sequence[_Message], grids: Sequence[str]) -> dict[str, list[_Message]]:
    """The messages by variable. Where one name stands for several kinds, what tells them apart is added to it."""
    kinds: dict[str, dict[tuple[str, ...], list[_Message]]] = {}
    for message in messages:
        keys = message.keys
        kind = (
            keys["typeOfLevel"],
            keys["stepType"],
            f"grid{grids.index(keys['md5GridSection'])}",
            keys["paramId"],
            keys["product"],
        )
        kinds.setdefault(keys["variable"], {}).setdefault(kind, []).append(message)
    variables = {}
    for name, by_kind in kinds.items():
        differs = [len(set(values)) > 1 for values in zip(*by_kind, strict=True)]
        for parts, found in by_kind.items():
            suffixes = filter(None, itertools.compress(parts, differs))
            variables["_".join([name, *suffixes])] = found
    return variables


def _describe(field: Field, source: ranges.Bytes, reader: Grib) -> _Message | None:
    with decoding(field.message(source, values=False)) as message:
        get = message.get
        if field.edition == 2 and any(get(key, int) not in grib_messages.TIME_UNITS for key in _TIME_UNIT_KEYS):
            raise damaged(
                f"the message at byte {field.parts[0][0]:,} has a damaged header: its unit of time is not one"
            )

        def seconds(date: str, time: str) -> int:
            day, clock = f"{get(date, int):08}", get(time, int)
            midnight = np.datetime64(f"{day[:4]}-{day[4:6]}-{day[6:]}", "s")
            return int(midnight.astype(np.int64) + clock // 100 * 3600 + clock % 100 * 60)

        if any(get(key) not in wanted for key, wanted in reader.where.items()):
            return None
        keys = {key: get(key) for key in _KEYS} | {"product": grib_codes.product_of(message, field.edition)}
        names = (keys[key] for key in ("cfVarName", "shortName") if keys[key] not in ("unknown", "~", ""))
        keys["variable"] = next(names, None) or "_".join(["parameter", *filter(None, map(get, _PRODUCT))])
        instants = seconds("dataDate", "dataTime"), seconds("validityDate", "validityTime")
        level = grib_codes.level_of(message, keys["typeOfLevel"], field.edition)
        number = get("number", int)
        period = 0.0
        if keys["stepType"] in _OVER_A_PERIOD and (end := get("endStep", float)):  # steps are in the file's own unit
            period = round((instants[1] - instants[0]) * (1 - get("startStep", float) / end), 3)
        along_grid = grib_codes.runs_along_grid(message, keys["name"], keys["gridType"])
        return _Message(field, keys, *instants, level, number, period, along_grid)


def _choice_between(messages: Sequence[bytes]) -> str:
    """How to choose one of several messages that have the same place, by the keys in which they differ."""
    found: dict[str, list[str]] = {key: [] for key in _TELLING.split()}
    for message in messages:
        with decoding(message) as keys:
            for key, values in found.items():
                values.append(keys.get(key))
    differing = {key: list(dict.fromkeys(values)) for key, values in found.items() if len(set(values)) > 1}
    if not differing:
        return "their keys agree, so remove one; or on fetch, choose with `format: {use: grib, where: {KEY: VALUE}}`"
    told = "; ".join(f"{key} is {' or '.join(values[:4])}" for key, values in list(differing.items())[:3])
    key, values = next(iter(differing.items()))
    return f"{told}. On fetch, choose messages with `format: {{use: grib, where: {{{key}: [{values[0]}]}}}}`"
