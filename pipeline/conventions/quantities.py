"""What kind of quantity a variable holds, which decides whether its values may be averaged.

The kind is an attribute of the variable, so it travels with the data through every stage and into its store.
"""

from __future__ import annotations

import math
import re
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from pipeline.conventions.axes import Attrs
from pipeline.errors import ConfigError, suggest

Kind = Literal["measurement", "class", "index", "direction"]
"""An amount; a code, a flag or a mask; the number of a node or a cell; an angle that wraps round."""

KIND = "quantity_kind"
CLASSES = "classes"
"""The attribute that lists the names behind a variable's class numbers."""
CLASS_VALUES, BACKGROUND = "class_values", "background"
"""The attributes of a predicted mask that list its classes, and those of them that mean that nothing is there."""

_NO_UNIT = re.compile(r"|1|-|~|none|n/?a|unitless|dimensionless|no ?units?|flags?|class\w*|categor\w*|codes?", re.I)
_CODE_UNIT = re.compile(r"\(?(code|flag) ?table.*|categor\w*|class(es)?|flags?|boolean|bit ?(field|mask)", re.I)
_CODE_NAME = re.compile(r"(.* )?(\w*status_flag|\w*quality_flag)|area_type|region|soil_type|land_cover(_lccs)?")
_CODE_WORDS = re.compile(r"\b(mask|flags?|class(es|ification)?|categor(y|ies)|land[ -]?(cover|use))\b", re.I)
_DIRECTION_NAME = re.compile(r"\w*(_(from|to)_direction(_at_\w+)?|azimuth_angle|_course|_orientation)|direction_of_\w+")
_ANGLE_UNIT = re.compile(r"deg(ree)?s?([ _]?t(rue)?)?|°|rad(ian)?s?", re.I)
_DIFFERENCE_NAME = re.compile(r"anomal|difference|_change|change_|depression|standard_error|_bias|_excess|_deficit")
_DIFFERENCE_WORDS = re.compile(
    r"anomal|differences?\b|depression|\bbias\b|\bspread\b|standard (deviation|error)|uncertainty|increment"
    r"|(temperature|diurnal) range",
    re.I,
)
_DIFFERENCE_METHOD = re.compile(r":\s*(standard_deviation|range)\b")


def kind_of(attrs: Attrs) -> Kind:
    """The kind of a decoded variable."""
    if "physical_units" in attrs:  # it has been scaled, whatever it was
        return "measurement"
    declared: Kind | None = attrs.get(KIND)
    if declared is not None and declared not in get_args(Kind):
        raise ConfigError(f"there is no `{KIND}` '{declared}'", hint=suggest(declared, get_args(Kind), "kinds"))
    return declared or recognise(attrs, np.dtype(np.float32))


def is_code(attrs: Attrs) -> bool:
    """Whether the values stand for things, so that nothing lies between two of them."""
    return kind_of(attrs) in ("class", "index")


def recognise(attrs: Attrs, stored: np.dtype[Any]) -> Kind:
    """The kind that a file's own metadata shows. A variable's name alone shows none."""
    units, name, words = (str(attrs.get(key, "")).strip() for key in ("units", "standard_name", "long_name"))
    if str(attrs.get("cf_role", "")).endswith("_connectivity") or "start_index" in attrs or "compress" in attrs:
        return "index"
    if CLASSES in attrs or _CODE_UNIT.fullmatch(units) or _CODE_NAME.fullmatch(name):
        return "class"
    is_spread = re.search("spread|deviation|error|difference|shear", f"{name} {words}", re.I)
    if _ANGLE_UNIT.fullmatch(units) and not is_spread and re.search(r"\bdirection\b|true", f"{words} {units}", re.I):
        return "direction"
    if _DIRECTION_NAME.fullmatch(name) and not _DIFFERENCE_METHOD.search(str(attrs.get("cell_methods", ""))):
        return "direction"
    # A measurement may list flags too, for the few values that mean land or no data. It is scaled, or has a unit.
    is_scaled = any(
        np.any(np.asarray(attrs.get(k, plain)) != plain) for k, plain in (("scale_factor", 1), ("add_offset", 0))
    )
    if is_scaled or not _NO_UNIT.fullmatch(units):
        return "measurement"
    has_flags = bool({"flag_values", "flag_masks", "flag_meanings"} & attrs.keys()) and "fraction" not in name
    if has_flags or name.endswith("_binary_mask") or (stored.kind in "iu" and _CODE_WORDS.search(words)):
        return "class"
    return "measurement"


def flags_differ(a: Attrs, b: Attrs) -> bool:
    """Whether two variables give one code different meanings."""
    ours, theirs = _flag_meanings(a), _flag_meanings(b)
    return any(theirs.get(code, meaning) != meaning for code, meaning in ours.items())


def _flag_meanings(attrs: Attrs) -> dict[Any, str]:
    codes = np.ravel(attrs.get("flag_values", [])).tolist()
    return dict(zip(codes, str(attrs.get("flag_meanings", "")).lower().split(), strict=False))


def is_difference(attrs: Attrs) -> bool:
    """Whether values are differences, which take no offset when a temperature changes its unit."""
    stated = re.search(r"temperature:\s*(difference|on_scale)", str(attrs.get("units_metadata", "")))
    if stated:
        return stated[1] == "difference"
    return bool(
        _DIFFERENCE_NAME.search(str(attrs.get("standard_name", "")))
        or _DIFFERENCE_WORDS.search(re.sub(r"(?i)bias[ -](corr|adj)", "", str(attrs.get("long_name", ""))))
        or _DIFFERENCE_METHOD.search(str(attrs.get("cell_methods", "")))
    )


def time_method(attrs: Attrs) -> str:
    """How a step's value came from its period, by `cell_methods`: `mean`, `sum`, `point`; empty if it is not said."""
    methods = re.sub(r"\(.*?\)", "", str(attrs.get("cell_methods", "")))
    found = re.findall(r"\b(?:\w*time\w*|t):\s*(?:\w+:\s*)*(\w+)", methods, re.I)
    return str(found[-1]).lower() if found else ""


def turn(attrs: Attrs) -> float:
    """A whole turn, in a direction's unit."""
    return 2 * math.pi if str(attrs.get("units", "")).lower().startswith("rad") else 360.0


def to_vectors(directions: NDArray[Any], attrs: Attrs) -> NDArray[np.complex128]:
    """Directions as points on the unit circle, which can be averaged."""
    return np.asarray(np.exp(directions.astype(np.float64) * (2j * math.pi / turn(attrs))))


def from_vectors(vectors: NDArray[Any], attrs: Attrs) -> NDArray[np.float64]:
    """Their directions, from 0 up to a turn. Opposite directions that cancel have none."""
    turns = np.round(np.angle(vectors) / (2 * math.pi), 7) % 1  # so that a hair short of north is north
    return np.where(np.abs(vectors) > 1e-7, turns * turn(attrs), np.nan)


def nearest_turn(directions: NDArray[Any], to: NDArray[Any], attrs: Attrs) -> NDArray[Any]:
    """The same directions, numbered so that they lie within half a turn of others."""
    whole = turn(attrs)
    return np.asarray(directions - whole * np.round(np.nan_to_num(directions - to) / whole))
