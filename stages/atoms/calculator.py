"""A trained potential as a calculator for ASE."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pipeline import ConfigError, DataError, Storage, urls
from stages.atoms import deviation
from stages.atoms.frames import Configuration
from stages.atoms.frozen import Frozen
from stages.atoms.models import DeepPotential
from stages.atoms.table import PARAMETERS

try:
    from ase.calculators import calculator
except ImportError as error:
    raise ConfigError("ASE is not installed", hint="pip install 'chunkline[ase]'") from error

Path = str | os.PathLike[str]
_TO_VOIGT = [0, 4, 8, 5, 2, 1]


class Calculator(calculator.Calculator):
    """Energies, forces and stress; or, of a dipole model, `dipole` and each atom's, `dipoles`.

    Args:
        url: A frozen file, a `.dp` file, or the folder of a `train`, `freeze` or `compress` stage. It imports the
            code that the model names, so load only what you trust. Of a list, as in LAMMPS, the first gives the
            results, and all together give `get_deviation`.
        storage: fsspec options by URL prefix.
        fparam: The model's frame parameters. `calculator.set(fparam=...)` changes them.
        aparam: Its atom parameters, `(atom, value)`.
    """

    discard_results_on_any_change = True

    def __init__(
        self,
        url: Path | Sequence[Path],
        *,
        storage: Mapping[str, Mapping[str, Any]] | None = None,
        device: str = "cpu",
        fparam: ArrayLike | None = None,
        aparam: ArrayLike | None = None,
    ) -> None:
        super().__init__(fparam=fparam, aparam=aparam)  # type: ignore[no-untyped-call]
        given = [url] if isinstance(url, str | os.PathLike) else list(url)
        self.models = [Frozen.read(Storage(storage), urls.absolute(own)).on(device) for own in given]
        if len(given) != 1:
            deviation.check_models(self.models)
        self.model = self.models[0]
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
        found = self.model(self._configuration(own))
        if "energy" not in found:
            self.results = {"dipole": found["dipole"], "dipoles": found["atomic_dipole"]}
            return
        energy = float(found["energy"])
        results = {"energy": energy, "free_energy": energy, "forces": found["force"], "energies": found["atom_ener"]}
        if own.cell.rank == 3:
            results["stress"] = (-found["virial"] / own.get_volume()).flat[_TO_VOIGT]
        self.results = {name: value for name, value in results.items() if name in self.implemented_properties}

    def get_deviation(self, atoms: Any, relative: float | None = None) -> dict[str, float]:
        """How far the models disagree on these atoms, by the columns of `model_devi.out`, such as `max_devi_f`.

        With `relative`, each atom's deviation is divided by the length of its mean force plus this.
        """
        deviation.check_models(self.models)
        configuration = self._configuration(atoms)
        return deviation.deviation([model(configuration) for model in self.models], relative)

    def _configuration(self, atoms: Any) -> Configuration:
        if not len(atoms):
            raise DataError("there are no atoms")
        box = np.array(atoms.cell) if atoms.pbc.any() else None
        return Configuration(atoms.positions, atoms.get_chemical_symbols(), box, atoms.pbc, self._given(len(atoms)))

    def _given(self, atoms: int) -> dict[str, NDArray[np.float64]]:
        """The parameters that the user has set, in the shapes that the model takes."""
        found = {}
        for name in PARAMETERS:
            given = self.parameters[name]
            count = self.model.recipe.parameters.get(name, 0)
            shape = (count,) if name == "fparam" else (atoms, count)
            if (size := 0 if given is None else np.size(given)) != np.prod(shape):
                hint = f"pass `{name}` with the shape {shape}" if count else f"leave `{name}` out"
                raise ConfigError(f"the model takes {np.prod(shape)} values of `{name}`, not {size}", hint=hint)
            if count:
                found[name] = np.asarray(given, np.float64).reshape(shape)
        return found


class DeviationLog:
    """Attach it to ASE's dynamics, and it writes a line of `model_devi.out` each time that it is called.

    Args:
        dynamics: Its atoms have a `Calculator` of several models.
        file: It is started afresh, unless the dynamics have taken steps already.
        trust: Two thresholds in eV/Å. `candidates` gets a copy of each frame whose `max_devi_f` lies between them.
        relative: As for `get_deviation`.
    """

    def __init__(
        self,
        dynamics: Any,
        file: Path = deviation.NAME,
        *,
        trust: Sequence[float] | None = None,
        relative: float | None = None,
    ) -> None:
        deviation.check_models(getattr(dynamics.atoms.calc, "models", ()))
        if trust is not None:
            deviation.check_trust(trust)
        self._dynamics, self._file, self._trust, self._relative = dynamics, file, trust, relative
        self.candidates: list[Any] = []
        self._write(deviation.HEADER, "a" if dynamics.nsteps else "w")

    def __call__(self) -> None:
        atoms, step = self._dynamics.atoms, self._dynamics.nsteps
        figures = atoms.calc.get_deviation(atoms, self._relative)
        self._write(deviation.line(step, figures), "a")
        if self._trust is not None and deviation.is_candidate(figures["max_devi_f"], self._trust):
            self.candidates.append(atoms.copy())
            self.candidates[-1].info |= {"step": step, "max_devi_f": figures["max_devi_f"]}

    def _write(self, text: str, mode: str) -> None:
        with open(self._file, mode, encoding="utf-8") as file:
            file.write(text)
