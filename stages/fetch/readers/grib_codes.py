"""One GRIB message through ecCodes: what it is a field of, where its points lie, and its values."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline import ConfigError, DataError
from stages.sources.reader import damaged

_lock = threading.Lock()
_MISSING = 1e36
_MOST_POINTS, _MOST_PARALLELS = 1 << 28, 8000
_PROJECTIONS = {
    "lambert": "lambert_conformal_conic",
    "polar_stereographic": "polar_stereographic",
    "mercator": "mercator",
    "lambert_azimuthal_equal_area": "lambert_azimuthal_equal_area",
}
_UNTURNED = ("regular_ll", "reduced_ll", "regular_gg", "reduced_gg", "mercator")
_COMPONENT = re.compile(r"\b[uv][- ](wind )?component|\b[uv][- ]wind\b|eastward|northward", re.I)
# Code table 4.7: what is derived from an ensemble, and the power of the quantity's unit that it has.
_DERIVED = {0: ("mean", 1), 1: ("mean", 1), 2: ("spread", 1), 3: ("normalised_spread", 0), 4: ("spread", 1)}
_DERIVED |= {5: ("anomaly_index", 0), 6: ("mean", 1), 7: ("interquartile_range", 1), 8: ("minimum", 1)}
_DERIVED |= {9: ("maximum", 1), 10: ("variance", 2)}
_PLAIN_TEMPLATES = (0, 1, 8, 11)  # asking ecCodes for a key that a message lacks is slow
_DIFFERENCES = ("spread", "interquartile_range", "error")


class Keys:
    """A message's keys. One that it lacks is empty or 0."""

    def __init__(self, eccodes: Any, handle: Any) -> None:
        self.eccodes, self.handle = eccodes, handle

    def get(self, key: str, kind: type = str) -> Any:
        try:
            return self.eccodes.codes_get(self.handle, key, kind)
        except self.eccodes.KeyValueNotFoundError:
            return kind()

    def has(self, key: str) -> bool:
        return bool(self.eccodes.codes_is_defined(self.handle, key))

    def scaled(self, name: str) -> float | None:
        """A number that edition 2 stores as digits and a power of ten."""
        keys = f"scaledValueOf{name}", f"scaleFactorOf{name}"
        if not all(self.has(key) and not self.eccodes.codes_is_missing(self.handle, key) for key in keys):
            return None
        return float(f"{self.get(keys[0], int)}e{-self.get(keys[1], int)}")


@contextlib.contextmanager
def decoding(message: bytes) -> Iterator[Keys]:
    try:
        import eccodes
    except (ImportError, RuntimeError) as error:
        raise ConfigError("GRIB needs ecCodes", hint="pip install 'chunkline[grib]'") from error
    with _lock:  # not every build of ecCodes is safe for threads
        handle = None
        try:
            handle = eccodes.codes_new_from_message(message)
            yield Keys(eccodes, handle)
        except (eccodes.CodesInternalError, ValueError, OverflowError) as error:
            raise damaged(f"a message is damaged, or ecCodes cannot decode it: {error}") from error
        finally:
            if handle is not None:
                eccodes.codes_release(handle)


def level_of(keys: Keys, kind: str, edition: int) -> float:
    """ecCodes' own `level` is cut to a whole number on some kinds of level, and is in hectopascals for pressure."""
    level, exact = keys.get("level", float), keys.scaled("FirstFixedSurface") if edition == 2 else None
    if exact is not None and kind in ("isobaricInhPa", "isobaricLayer", "pressureFromGroundLayer"):
        exact = exact / 100 if abs(exact / 100 - level) < 1 else exact
    return float(exact if exact is not None and 1e-9 * abs(exact) < abs(exact - level) < 1 else level)


def product_of(keys: Keys, edition: int) -> str:
    """What the values are, where that is not the quantity itself: `spread`, `probability_below_273`."""
    is_plain = edition == 1 or keys.get("productDefinitionTemplateNumber", int) in _PLAIN_TEMPLATES
    if not is_plain and keys.has("probabilityType"):
        lower, upper = (
            f"{keys.scaled(limit) or 0:g}".replace(".", "p").replace("-", "minus")
            for limit in ("LowerLimit", "UpperLimit")
        )
        events = {0: f"below_{lower}", 1: f"above_{upper}", 2: f"from_{lower}_to_{upper}", 3: f"above_{lower}"}
        events |= {4: f"below_{upper}", 5: f"of_{lower}"}
        kind = keys.get("probabilityType", int)
        return f"probability_{events.get(kind, f'type{kind}_{lower}_{upper}')}"
    if not is_plain and keys.has("derivedForecast"):
        code = keys.get("derivedForecast", int)
        return _DERIVED.get(code, (f"derived{code}", 1))[0]
    if not is_plain and keys.has("percentileValue"):
        return f"percentile_{keys.get('percentileValue', int)}"
    if edition == 2 and keys.get("typeOfGeneratingProcess", int) in (6, 7):
        return "error"
    return {"es": "spread", "ses": "spread", "taes": "spread"}.get(keys.get("dataType"), "")


def product_attrs(product: str, name: str, units: str) -> dict[str, Any]:
    """The attributes in which a product differs from its quantity. An ensemble's mean is still that quantity."""
    if product in ("", "mean") or (product.startswith("probability") and units == "%" and "probab" in name.lower()):
        return {}
    words, power = product.replace("_", " "), dict(_DERIVED.values()).get(product, 1)
    attrs = {"GRIB_product": words, "long_name": f"{name}: {words}"}
    if product.startswith("probability"):
        return attrs | {"units": "%", "long_name": f"{name}: {words} {units}"}
    if product in _DIFFERENCES and units == "K":
        attrs["units_metadata"] = "temperature: difference"
    return attrs | {"units": ("1", units, f"({units})2")[power]}


def runs_along_grid(keys: Keys, name: str, grid: str) -> bool:
    """Whether it is a vector's component along the grid's x or y, and those are not east and north."""
    # ecCodes calls this flag `uvRelativeToGrid`, but not for the polar stereographic grids of GRIB 2.
    is_flagged = keys.get("resolutionAndComponentFlags", int) & 0b1000
    return grid not in _UNTURNED and bool(_COMPONENT.search(name)) and bool(is_flagged)


@dataclass(frozen=True)
class Grid:
    """Rows and columns where the points make some; else they stay a list, each with its place."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    coords: dict[str, tuple[tuple[str, ...], NDArray[Any]]]
    mapping: dict[str, str] = field(default_factory=dict)
    by_columns: bool = False
    alternating: bool = False
    backwards: bool = False
    """Whether it is projected, and scanned westwards or southwards."""

    def arrange(self, values: NDArray[Any]) -> NDArray[Any]:
        """From the order in the message to rows that all run one way."""
        if values.size != np.prod(self.shape):
            raise damaged(f"a message is damaged: it has {values.size:,} values for a grid of {self.shape}")
        lines = values.reshape(self.shape[::-1] if self.by_columns else self.shape)
        if self.alternating:
            lines[1::2] = lines[1::2, ::-1]
        return lines.T if self.by_columns else lines


def grid_of(message: bytes, suffix: str) -> Grid:
    with decoding(message) as keys:
        kind, count = keys.get("gridType"), keys.get("numberOfPoints", int)
        if kind == "sh":
            hint = (
                "convert it to a grid, or on fetch choose other messages: `format: {use: grib, where: {gridType: ...}}`"
            )
            raise DataError("it holds spherical harmonics, which are not values on a grid", hint=hint)
        _check_count(keys, count)
        rows, columns = keys.get("Nj", int), keys.get("Ni", int)
        by_columns, alternating = (
            bool(keys.get(key, int)) for key in ("jPointsAreConsecutive", "alternativeRowScanning")
        )
        if rows * columns != count:
            if alternating:
                raise DataError(
                    "its rows differ in length and run in alternate directions", hint="convert it to a regular grid"
                )
            dims = (f"values{suffix}",)
            places = () if kind == "unstructured_grid" else zip(("latitude", "longitude"), _places(keys), strict=True)
            listed = {name + suffix: (dims, own) for name, own in places}
            return Grid(dims, (count,), dict(listed))
        mapping = (
            {"grid_mapping_name": _PROJECTIONS[kind], "proj4": keys.get("projString")} if kind in _PROJECTIONS else {}
        )
        backwards = bool(mapping and (keys.get("iScansNegatively", int) or not keys.get("jScansPositively", int)))
        if backwards:
            lat, lon = _projected_places(keys, rows, columns)
        else:
            for key, is_set in (("jPointsAreConsecutive", by_columns), ("alternativeRowScanning", alternating)):
                if is_set:
                    keys.eccodes.codes_set(keys.handle, key, 0)
            lat, lon = (own.reshape(rows, columns) for own in _places(keys))
    north, east = f"latitude{suffix}", f"longitude{suffix}"
    if (lat == lat[:, :1]).all() and (lon == lon[:1]).all():
        plane, coords = (north, east), {north: ((north,), lat[:, 0]), east: ((east,), lon[0])}
        return Grid(plane, (rows, columns), dict(coords), mapping, by_columns, alternating, backwards)
    plane = (f"y{suffix}", f"x{suffix}")
    planes = {north: (plane, lat), east: (plane, lon)}
    return Grid(plane, (rows, columns), dict(planes), mapping, by_columns, alternating, backwards)


def _check_count(keys: Keys, count: int) -> None:
    """ecCodes would allocate whatever a damaged grid section asks for."""
    if not 0 < count <= _MOST_POINTS or count != keys.eccodes.codes_get_size(keys.handle, "values"):
        raise damaged(f"a message is damaged: its grid has {count:,} points, and its data does not")
    if keys.get("gridType").endswith("_gg") and not 0 < keys.get("N", int) <= _MOST_PARALLELS:
        raise damaged(f"a message is damaged: its Gaussian grid has {keys.get('N', int):,} rows to the equator")


def _places(keys: Keys) -> list[NDArray[Any]]:
    return [keys.eccodes.codes_get_array(keys.handle, name) for name in ("latitudes", "longitudes")]


def _projected_places(keys: Keys, rows: int, columns: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """ecCodes lays every projected grid out to the east and north of its first point, however it is scanned."""
    import pyproj

    def first(*names: str) -> float:
        return float(next(keys.get(name, float) for name in names if keys.has(name)))

    projection = pyproj.Proj(keys.get("projString"))
    x, y = projection(first("longitudeOfFirstGridPointInDegrees"), first("latitudeOfFirstGridPointInDegrees"))
    dx = first("DxInMetres", "DiInMetres", "xDirectionGridLengthInMetres")
    dy = first("DyInMetres", "DjInMetres", "yDirectionGridLengthInMetres")
    eastings = x + np.arange(columns) * (-dx if keys.get("iScansNegatively", int) else dx)
    northings = y + np.arange(rows) * (dy if keys.get("jScansPositively", int) else -dy)
    across, up = np.meshgrid(eastings, northings)
    lon, lat = projection(across, up, inverse=True)
    return lat, lon % 360


def values_of(message: bytes) -> NDArray[Any]:
    with decoding(message) as keys:
        _check_count(keys, keys.get("numberOfPoints", int))
        keys.eccodes.codes_set(keys.handle, "missingValue", _MISSING)  # the default, 9999, is a plausible height
        values = keys.eccodes.codes_get_values(keys.handle)
    return np.where(values == _MISSING, np.nan, values)
