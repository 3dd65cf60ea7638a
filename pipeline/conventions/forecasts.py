"""How CF labels a forecast. `dated` says whether times are dates; any others keep the units in `source`."""

from __future__ import annotations

from typing import Any

from pipeline.conventions.axes import FLOAT64, Attrs

INITIAL, LEAD = "init_time", "lead"
MEMBERS_SUFFIX, PROBABILITY_SUFFIX = "_members", "_probability"
"""An ensemble's members lie beside their mean, and the probabilities beside a class, under its name with these."""
TIME_NAMES = ("forecast_reference_time", "forecast_period", "time")
MEMBER_NAME = "realization"
UNTRUE = (FLOAT64, "actual_range", "valid_range", "valid_min", "valid_max", "least_significant_digit", "precision")
"""Attributes of the source that need not hold for a prediction."""


def initial_time(dated: bool, source: Attrs) -> dict[str, Any]:
    return {"long_name": "initial time", **({"standard_name": "forecast_reference_time"} if dated else _units(source))}


def valid_time(dated: bool, source: Attrs) -> dict[str, Any]:
    return {"long_name": "valid time", **({"standard_name": "time"} if dated else _units(source))}


def lead(is_duration: bool) -> dict[str, Any]:
    return {"standard_name": "forecast_period"} if is_duration else {"long_name": "lead in steps", "units": "1"}


def member() -> dict[str, Any]:
    return {"standard_name": MEMBER_NAME, "units": "1"}


def _units(source: Attrs) -> dict[str, Any]:
    return {"units": source["units"]} if "units" in source else {}
