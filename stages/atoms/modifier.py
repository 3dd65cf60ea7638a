"""`dipole_charge`: the part of the labels that long-range electrostatics explains, computed once."""

from __future__ import annotations

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from pipeline import ConfigError, Context, Trained
from stages.atoms.charges import Charges
from stages.atoms.frames import by_frame, configurations, naming, type_map
from stages.atoms.models import DeepDipole
from stages.atoms.table import ATOM, attrs_of, axes_of
from stages.atoms.tasks import MODIFIED
from stages.trained.transform import ModelTransform


class DipoleCharge(ModelTransform, Charges):
    """Adds `modifier_energy`, `modifier_force` and `modifier_virial`: an Ewald sum over atoms and dipoles' tips.

    The task `potential` then fits the rest of each label, and adds these to what it predicts.
    """

    model: Trained
    """A stage that trained a `deep_dipole`."""

    def check_model(self) -> None:
        if not isinstance(self.model.training.model, DeepDipole):
            hint = "name a train stage whose model is `deep_dipole`"
            raise ConfigError("the model gives no dipoles", hint=hint, field="model")

    def output_template(self, context: Context) -> xr.Dataset:
        data = context.templates["input"]
        type_map(data)
        if "box" not in data:
            raise ConfigError("an Ewald sum needs periodic frames, and the data has no `box`", field="input")
        if MODIFIED["energy"] in data:
            raise ConfigError("the data has a modifier already", hint="keep one `dipole_charge`", field="input")
        return self.bound(context).apply(data)

    def apply(self, data: xr.Dataset) -> xr.Dataset:
        axis = self.sample_axis
        layouts = {name: {axis: data.sizes[axis], **axes_of(name, data.sizes[ATOM])} for name in MODIFIED}
        arrays = {name: np.full(list(sizes.values()), np.nan) for name, sizes in layouts.items()}
        if data.sizes[axis]:
            self._fill(arrays, data)
        added = {MODIFIED[name]: (tuple(sizes), arrays[name], attrs_of(name)) for name, sizes in layouts.items()}
        return data.assign(added)

    def invert(self, data: xr.Dataset) -> xr.Dataset:
        return data.drop_vars(list(MODIFIED.values()), errors="ignore")

    def _fill(self, arrays: dict[str, NDArray[np.float64]], data: xr.Dataset) -> None:
        from stages.atoms.frozen import Modifier

        modifier = Modifier.of(self)
        real = by_frame(data, self.sample_axis, "type") >= 0
        for row, atoms in enumerate(configurations(data, self.sample_axis)):
            with naming(data, row):
                found = modifier(atoms)
            arrays["energy"][row] = found["energy"]
            arrays["virial"][row] = found["virial"]
            arrays["force"][row, real[row]] = found["force"]
