"""A trained potential as a calculator for ASE."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pipeline import ConfigError, DataError, Storage, urls
from stages.atoms.frozen import Configuration, Frozen
from stages.atoms.models import DeepPotential

try:
    from ase.calculators import calculator
except ImportError as error:
    raise ConfigError("ASE is not installed", hint="pip install 'chunkline[ase]'") from error


class Calculator(calculator.Calculator):
    """Energies, forces and stress; or, of a dipole model, `dipole` and each atom's, `dipoles`.

    Args:
        url: A frozen file, or the folder of a `train`, `freeze` or `compress` stage. It imports the code
            that the model names, so load only what you trust.
        storage: fsspec options by URL prefix.
        fparam: The model's frame parameters. `calculator.set(fparam=...)` changes them.
        aparam: Its atom parameters, `(atom, value)`.
    """

    discard_results_on_any_change = True

    def __init__(
        self,
        url: str | os.PathLike[str],
        *,
        storage: Mapping[str, Mapping[str, Any]] | None = None,
        device: str = "cpu",
        fparam: ArrayLike | None = None,
        aparam: ArrayLike | None = None,
    ) -> None:
        super().__init__(fparam=fparam, aparam=aparam)  # type: ignore[no-untyped-call]
        self.model = Frozen.read(Storage(storage), urls.absolute(url))
        for frozen in (self.model, *([self.model.modifier.dipoles] if self.model.modifier else [])):
            frozen.module.to(device).requires_grad_(False)
        self.implemented_properties = ["dipole", "dipoles"]
        if isinstance(self.model.recipe, DeepPotential):
            # The long-range energy belongs to no one atom.
            each = [] if self.model.modifier else ["energies"]
            self.implemented_properties = ["energy", "free_energy", "forces", "stress", *each]

    def calculate(
        self,
        atoms: Any = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Sequence[str] = tuple(calculator.all_changes),
    ) -> None:
        super().calculate(atoms, properties, system_changes)  # type: ignore[no-untyped-call]
        own: Any = self.atoms
        if not len(own):
            raise DataError("there are no atoms")
        box = np.array(own.cell) if own.pbc.any() else None
        found = self.model(
            Configuration(own.positions, own.get_chemical_symbols(), box, own.pbc, self._given(len(own)))
        )
        if "energy" not in found:
            self.results = {"dipole": found["dipole"], "dipoles": found["atomic_dipole"]}
            return
        energy = float(found["energy"])
        results = {"energy": energy, "free_energy": energy, "forces": found["force"], "energies": found["atom_ener"]}
        if own.cell.rank == 3:
            results["stress"] = (-found["virial"] / own.get_volume()).flat[[0, 4, 8, 5, 2, 1]]
        self.results = {name: value for name, value in results.items() if name in self.implemented_properties}

    def _given(self, atoms: int) -> dict[str, NDArray[np.float64]]:
        recipe, found = self.model.recipe, {}
        wanted = recipe.parameters if isinstance(recipe, DeepPotential) else {}
        for name in ("fparam", "aparam"):
            given, count = self.parameters[name], wanted.get(name, 0)
            shape = (count,) if name == "fparam" else (atoms, count)
            if (size := 0 if given is None else np.size(given)) != np.prod(shape):
                hint = f"pass `{name}` with the shape {shape}" if count else f"leave `{name}` out"
                raise ConfigError(f"the model takes {np.prod(shape)} values of `{name}`, not {size}", hint=hint)
            if count:
                found[name] = np.asarray(given, np.float64).reshape(shape)
        return found
