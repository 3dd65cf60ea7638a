"""Ridge regression whose penalty is chosen on held-out samples. One eigendecomposition serves all penalties.

The baseline `linear` of `evaluate` is such a regression, and so is the path that `linear: true` adds to a model.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]

MOST_VALUES = 1 << 28
"""The most values in all the samples that it is fitted on. They are held in float32, and for a moment twice."""
_LARGEST_MATRIX = 8192
_PENALTIES = np.logspace(-7, 2, 37)  # as shares of the largest eigenvalue
_COLUMNS_AT_ONCE = 4096


class Fit(NamedTuple):
    """Some targets are predicted as `mean + scores @ weights`."""

    mean: Floats
    weights: Floats


class Ridge:
    """The principal directions of the centred training features X, from the smaller of X'X and XX'."""

    def __init__(self, features: Floats) -> None:
        self._wide = features if features.shape[1] > len(features) else None
        thin = features if self._wide is not None else features.T
        gram = np.zeros((len(thin), len(thin)))
        for first in range(0, thin.shape[1], _COLUMNS_AT_ONCE):
            part = thin[:, first : first + _COLUMNS_AT_ONCE].astype(np.float64)
            gram += part @ part.T
        eigenvalues, vectors = np.linalg.eigh(gram)
        kept = eigenvalues > eigenvalues[-1] * 1e-9  # the others are rounding
        self._eigenvalues: Floats = eigenvalues[kept]
        self._vectors = vectors[:, kept].astype(np.float32)
        self._lengths = np.sqrt(self._eigenvalues).astype(np.float32)
        self._training_scores = features @ self._vectors if self._wide is None else self._vectors * self._lengths

    def scores(self, features: Floats) -> Floats:
        """Some samples' coordinates along the directions."""
        if self._wide is None:
            return features @ self._vectors
        return np.asarray((features @ self._wide.T) @ self._vectors / self._lengths)

    def fit(self, targets: Floats, held_scores: Floats, held_targets: Floats) -> Fit:
        """Fit the training samples' targets, with the penalty that is best on the held-out ones. Any may be NaN."""
        mean, eigenvalues = column_means(targets), self._eigenvalues
        products = self._training_scores.T @ np.nan_to_num(targets - mean)
        penalties, errors = _PENALTIES * eigenvalues.max(initial=0), []
        for penalty in penalties:
            predicted = mean + (held_scores / (eigenvalues + penalty)).astype(np.float32) @ products
            errors.append(np.nansum(np.square(predicted - held_targets)))
        best = float(penalties[np.argmin(errors)])
        return Fit(mean, (products / (eigenvalues + best)[:, None]).astype(np.float32))

    def of_features(self, weights: Floats) -> Floats:
        """The weights of the scores, as weights of the features themselves."""
        if self._wide is None:
            return self._vectors @ weights
        return np.asarray(self._wide.T @ (self._vectors @ (weights / self._lengths[:, None])))


def most_samples(features: int, targets: int) -> int:
    """How many samples fit in its memory, and leave its matrix small enough."""
    fitting = MOST_VALUES // (features + targets)
    return min(fitting, _LARGEST_MATRIX) if features > _LARGEST_MATRIX else fitting


def column_means(values: Floats) -> Floats:
    counts = np.maximum(np.isfinite(values).sum(axis=0), 1)
    return np.asarray(np.nansum(values, axis=0, dtype=np.float64) / counts, np.float32)


def spread(centred: Floats) -> float:
    """The root mean square of the known values, or 1 where that is 0, so that it can be divided by."""
    count = max(np.isfinite(centred).sum(), 1)
    return math.sqrt(np.nansum(np.square(centred), dtype=np.float64) / count) or 1.0
