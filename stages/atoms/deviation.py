"""How far potentials that were trained alike disagree, in the figures and the file of `dp model-devi`.

Where they disagree little, a frame is like the training data. Where they disagree much, it is likely unphysical.
Those between two thresholds are worth labelling.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pipeline import ConfigError
from stages.atoms.models import DeepPotential

if TYPE_CHECKING:
    from stages.atoms.frozen import Frozen

NAME = "model_devi.out"
COLUMNS = ("max_devi_v", "min_devi_v", "avg_devi_v", "max_devi_f", "min_devi_f", "avg_devi_f", "devi_e")
HEADER = f"#{'step':>11}" + "".join(f"{title:>19}" for title in COLUMNS) + "\n"


def too_few_models() -> ConfigError:
    hint = 'give several that differ in their seed; in a catalog, all of a sweep: ["model[*]"]'
    return ConfigError("a deviation needs at least two models", hint=hint, field="models")


def check_models(models: Sequence[Frozen]) -> None:
    if len(models) < 2:
        raise too_few_models()
    if not all(isinstance(model.recipe, DeepPotential) for model in models):
        raise ConfigError("a model gives dipoles, not forces", hint="give only potentials", field="models")


def check_trust(trust: Sequence[float]) -> None:
    if len(trust) != 2 or not 0 <= trust[0] < trust[1]:
        hint = "give the lower threshold and then the upper one, in eV/Å: [0.05, 0.15]"
        raise ConfigError(f"`trust` cannot be {list(trust)}", hint=hint, field="trust")


def deviation(results: Sequence[Mapping[str, NDArray[Any]]], relative: float | None = None) -> dict[str, float]:
    """Of the models' results for one frame. The energy's and the virial's are for each atom.

    An atom's deviation is the root mean square distance of its forces from their mean. With `relative`, that is
    divided by the mean force's length plus this number.
    """
    energies, forces, virials = (np.array([own[name] for own in results]) for name in ("energy", "force", "virial"))
    atoms = forces.shape[1]
    of_force = np.linalg.norm(forces.std(0), axis=-1)
    if relative is not None:
        of_force /= np.linalg.norm(forces.mean(0), axis=-1) + relative
    of_virial = virials.std(0) / atoms
    figures = [of_virial.max(), of_virial.min(), np.sqrt(np.square(of_virial).mean())]
    figures += [of_force.max(), of_force.min(), of_force.mean(), energies.std() / atoms]
    return dict(zip(COLUMNS, map(float, figures), strict=True))


def is_candidate(largest: Any, trust: Sequence[float]) -> Any:
    """Whether a frame with this `max_devi_f` is worth labelling."""
    return (trust[0] <= largest) & (largest < trust[1])


def line(step: int, figures: Mapping[str, float]) -> str:
    return f"{step:12d}" + "".join(f"{figures[name]:19.6e}" for name in COLUMNS) + "\n"
