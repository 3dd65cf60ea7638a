"""The conversions between units that need no physics."""

from __future__ import annotations

from pipeline import DataError, canonical_unit

# Each unit as a scale and an offset that lead to the first of its kind.
_KINDS: list[dict[str, tuple[float, float]]] = [
    {"K": (1, 0), "degC": (1, 273.15), "degF": (5 / 9, 459.67 * 5 / 9)},
    {"Pa": (1, 0), "hPa": (100, 0), "kPa": (1e3, 0), "bar": (1e5, 0), "atm": (101325, 0)},
    {"m": (1, 0), "mm": (1e-3, 0), "cm": (1e-2, 0), "km": (1e3, 0), "ft": (0.3048, 0)},
    {"m s-1": (1, 0), "cm s-1": (1e-2, 0), "km h-1": (1 / 3.6, 0), "kt": (1852 / 3600, 0)}
    | {"mm s-1": (1e-3, 0), "mm h-1": (1e-3 / 3600, 0), "mm day-1": (1e-3 / 86400, 0)},
    {"1": (1, 0), "%": (1e-2, 0), "kg kg-1": (1, 0), "g kg-1": (1e-3, 0)},
]


def conversion(name: str, source: str, target: str) -> tuple[float, float]:
    """The scale and offset that take a variable from one unit to another."""
    a, b = canonical_unit(source), canonical_unit(target)
    if a == b:
        return 1.0, 0.0
    for kind in _KINDS:
        if a in kind and b in kind:
            return kind[a][0] / kind[b][0], (kind[a][1] - kind[b][1]) / kind[b][0]
    raise DataError(
        f"'{name}' cannot be converted from {f'{source!r}' if source else 'no unit'} to '{target}'",
        hint=f"correct its unit with `attrs: {{{name}: {{units: ...}}}}` on fetch, or convert it with a `derive` stage",
        field="units",
    )
