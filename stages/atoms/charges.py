"""The settings of an Ewald sum, which the stage `dipole_charge` and a frozen model share."""

from __future__ import annotations

from pydantic import FiniteFloat, PositiveFloat

from stages.arguments.options import Options


class Charges(Options):
    sys_charge_map: tuple[FiniteFloat, ...]
    """The charge of each element's atoms, in e, in the order of the dipole model's type map."""
    model_charge_map: tuple[FiniteFloat, ...]
    """The charge at the tip of the dipole, for each of the dipole model's `elements`, in that order too."""
    ewald_beta: PositiveFloat = 0.4
    """One over the width of the charges, in 1/Å."""
    ewald_h: PositiveFloat = 1.0
    """The spacing in Å that the wave vectors resolve."""
