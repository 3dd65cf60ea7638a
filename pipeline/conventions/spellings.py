"""The spellings of one unit. Two units are equal if their canonical spellings are."""

from __future__ import annotations

import re

_NAMES = {
    "K": "k kelvin kelvins degk deg_k degreek degree_k degrees_k degreesk degree_kelvin degrees_kelvin",
    "degC": "degc deg_c celsius degree_c degrees_c degreec degreesc degree_celsius degrees_celsius °c",
    "degF": "degf deg_f fahrenheit degree_f degrees_f degree_fahrenheit degrees_fahrenheit °f",
    "hPa": "hpa mb mbar millibar millibars",
    "Pa": "pa pascal pascals",
    "m": "meter meters metre metres",
    "kt": "kts knot knots",
    "%": "percent",
    "1": "(0_-_1) 0-1 fraction dimensionless",
}
_CANONICAL = {spelling: name for name, spellings in _NAMES.items() for spelling in spellings.split()}


def canonical_unit(unit: str) -> str:
    """`m/s`, `m s**-1` and `m s^-1` are all `m s-1`."""
    text = " ".join(unit.split())
    if name := _CANONICAL.get(text.lower().replace(" ", "_")):
        return name
    return re.sub(r" ?/ ?([A-Za-z]+)(\d?)", lambda m: f" {m[1]}-{m[2] or 1}", re.sub(r"\*\*|\^", "", text))
