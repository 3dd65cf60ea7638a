"""`dipole_charge`: the part of the labels that long-range electrostatics explains, computed once."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
import xarray as xr
from pydantic import model_validator

from pipeline import ConfigError, Context, Trained, axes
from stages.atoms.charges import Charges
from stages.atoms.models import DeepDipole
from stages.atoms.neighbor_stages import configurations, naming, type_map
from stages.atoms.table import ATOM, UNITS, VECTOR, XYZ
from stages.atoms.tasks import MODIFIED
from stages.trained.transform import ModelTransform

_LAYOUTS = {"energy": (), "force": (ATOM, XYZ), "virial": (VECTOR, XYZ)}


class DipoleCharge(ModelTransform, Charges):
    """Adds `modifier_energy`, `modifier_force` and `modifier_virial`: an Ewald sum over atoms and dipoles' tips.

    The task `potential` then fits the rest of each label, and adds these to what it predicts.
    """

    model: Trained
    """A stage that trained a `deep_dipole`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not isinstance(self.model.training.model, DeepDipole):
            hint = "name a train stage whose model is `deep_dipole`"
            raise ConfigError("the model gives no dipoles", hint=hint, field="model")
        return self

    def output_template(self, context: Context) -> xr.Dataset:
        data = context.templates["input"]
        type_map(data)
        if "box" not in data:
            raise ConfigError("an Ewald sum needs periodic frames, and the data has no `box`", field="input")
        if MODIFIED["energy"] in data:
            raise ConfigError("the data has a modifier already", hint="keep one `dipole_charge`", field="input")
        return self.bound(context).apply(data)

    def apply(self, data: xr.Dataset) -> xr.Dataset:
        axis, sizes = self.sample_axis, {VECTOR: 3, XYZ: 3, **data.sizes}
        arrays = {name: np.full([sizes[dim] for dim in (axis, *dims)], np.nan) for name, dims in _LAYOUTS.items()}
        if sizes[axis]:
            self._fill(arrays, data)
        added = {
            MODIFIED[name]: ((axis, *dims), arrays[name], {"units": UNITS[name], axes.FLOAT64: 1})
            for name, dims in _LAYOUTS.items()
        }
        return data.assign(added)

    def invert(self, data: xr.Dataset) -> xr.Dataset:
        return data.drop_vars(list(MODIFIED.values()), errors="ignore")

    def _fill(self, arrays: dict[str, Any], data: xr.Dataset) -> None:
        from stages.atoms.frozen import Configuration, Modifier

        modifier, names = Modifier.of(self), type_map(data)
        for row, (coord, types, box, periodic) in enumerate(configurations(data, self.sample_axis)):
            real = types >= 0
            with naming(data, row):
                found = modifier(Configuration(coord[real], [names[kind] for kind in types[real]], box, periodic))
            arrays["energy"][row], arrays["virial"][row] = found["energy"], found["virial"]
            arrays["force"][row, real] = found["force"]
