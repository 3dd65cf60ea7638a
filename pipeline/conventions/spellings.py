"""Units. UDUNITS knows their algebra; this module adds the spellings that files use and it does not know."""

from __future__ import annotations

import functools
import math
import re

_NAMES = {
    "K": "k kelvin kelvins degk deg_k degreek degree_k degrees_k degreesk degree_kelvin degrees_kelvin °k",
    "degC": "degc deg_c celsius degree_c degrees_c degreec degreesc degree_celsius degrees_celsius °c"
    " ℃ deg_celsius deg._c centigrade degrees_centigrade",
    "degF": "degf deg_f fahrenheit degree_f degrees_f degree_fahrenheit degrees_fahrenheit °f",
    "hPa": "hpa mb mbar millibar millibars hectopascal hectopascals",
    "Pa": "pa pascal pascals",
    "m": "meter meters metre metres",
    "kt": "kts knot knots",
    "%": "percent",
    "psu": "psu",
    "1": "(0_-_1) 0-1 fraction dimensionless unitless",
}
_CANONICAL = {spelling: name for name, spellings in _NAMES.items() for spelling in spellings.split()}
_SUPERSCRIPTS = str.maketrans("⁻⁰¹²³⁴⁵⁶⁷⁸⁹\u2212", "-0123456789-")


def canonical_unit(unit: str) -> str:
    """`m/s`, `m s**-1` and `m s^-1` are all `m s-1`."""
    text = " ".join(unit.split())
    if name := _CANONICAL.get(text.lower().replace(" ", "_")):
        return name
    return re.sub(r" ?/ ?([A-Za-z]+)(\d?)", lambda m: f" {m[1]}-{m[2] or 1}", re.sub(r"\*\*|\^", "", text))


def same_unit(a: str, b: str) -> bool:
    """Whether two units are one, as `J kg-1` and `m2/s2` are."""
    return linear_conversion(a, b) == (1, 0)


@functools.lru_cache(maxsize=1024)
def linear_conversion(source: str, target: str) -> tuple[float, float] | None:
    """The scale and offset that take values from one unit to another; None where there are none."""
    if canonical_unit(source) == canonical_unit(target):
        return 1.0, 0.0
    if not source.strip() or not target.strip():
        return None
    import cf_units

    try:
        with cf_units.suppress_errors():
            ours, theirs = (cf_units.Unit(_for_udunits(unit)) for unit in (source, target))
            offset, one, far = (float(ours.convert(value, theirs)) for value in (0.0, 1.0, 2.0**20))
    except ValueError:
        return None
    scale = (far - offset) / 2.0**20
    is_angle = ["rad" in unit.definition for unit in (ours, theirs)]  # to UDUNITS an angle is a plain number
    if is_angle[0] != is_angle[1] or not math.isclose(one, offset + scale, rel_tol=1e-9, abs_tol=1e-12 * abs(scale)):
        return None
    if math.isclose(scale, 1, rel_tol=1e-12):
        scale = 1.0
    return (scale, round(offset, 12)) if math.isfinite(scale) else None


def _for_udunits(unit: str) -> str:
    """Word by word, since to UDUNITS `mb` is a millibarn and `Kg` is nothing."""
    text = " ".join(unit.translate(_SUPERSCRIPTS).split())
    text = _CANONICAL.get(text.lower().replace(" ", "_"), text)
    words = {"mb": "hPa", "hpa": "hPa", "pa": "Pa", "kg": "kg", "kts": "knot", "w": "W", "hrs": "h", "ppmv": "ppm"}
    text = re.sub(r"[A-Za-z_]+", lambda word: words.get(word[0].lower(), word[0]) if word[0] != "pA" else word[0], text)
    return f"1{text}" if text.startswith("/") else text
