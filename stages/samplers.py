"""Samplers that any field can use."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field

from pipeline import ConfigError, Population, Role, Sampler, limits, suggest


class Weighted(Sampler):
    """Draws groups of samples in set proportions, such as classes equally often. Batches mix the groups.

    Each group goes through its own shuffled passes, so a rare one repeats sooner. Batches carry each
    sample's `group`, counted in the sorted order of the labels.
    """

    by: str
    """A coordinate or variable with one label a row."""
    weights: Annotated[dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]], Role.UNORDERED] = Field(
        default_factory=dict
    )
    """Each label's weight; 1 for those left out. A class is named by its number."""
    steps: limits.Samples | None = None
    """The steps of an epoch. By default as many as hold every sample once."""

    def groups(self, population: Population) -> NDArray[np.int64]:
        return np.unique(population.label(self.by), return_inverse=True)[1]

    def epoch(self, population: Population, number: int) -> Sequence[ArrayLike]:
        names, size = [str(name) for name in np.unique(population.label(self.by))], population.batch_size
        assert isinstance(size, int)
        if unknown := sorted(self.weights.keys() - names):
            message = f"no sample has the {self.by} '{unknown[0]}'"
            raise ConfigError(message, hint=suggest(unknown[0], names, "labels"), field="sampler.weights")
        if not any(shares := [self.weights.get(name, 1.0) for name in names]):
            raise ConfigError("every weight is 0", hint="raise one", field="sampler.weights")
        count = (self.steps or -(-len(population) // size)) * size
        drawn = population.draw(shares, 1, range(number * count, (number + 1) * count))
        return list(np.concatenate(drawn).reshape(-1, size))
