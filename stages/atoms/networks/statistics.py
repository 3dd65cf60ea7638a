"""What a model is standardised by, from a few frames of each training system."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stages.atoms.networks.geometry import Atoms, Environment

if TYPE_CHECKING:
    from stages.atoms.neighbors import Neighborhood

_LEAST_STD = 0.01
_STD_OF_ABSENT_TYPE = 0.1


def first_frames(batches: Iterator[Mapping[str, Tensor]], count: int) -> Iterator[Mapping[str, Tensor]]:
    """That many of each system. Systems come in turn, so all have had theirs when one comes once too often."""
    seen = Counter[int]()
    for batch in batches:
        system = _system_of(batch)
        if seen[system] >= count:
            return
        yield {name: values[: count - seen[system]] for name, values in batch.items()}
        seen[system] += len(batch["type"])


def _system_of(batch: Mapping[str, Tensor]) -> int:
    return int(batch["group"][0]) if "group" in batch else 0


def _deviation(variance: NDArray[np.float64], count: NDArray[np.float64]) -> NDArray[np.float64]:
    """A standard deviation that is safe to divide by, even for a type that no frame has."""
    return np.where(count > 0, np.sqrt(np.maximum(variance, _LEAST_STD**2)), _STD_OF_ABSENT_TYPE)


class Moments(Protocol):
    """Takes a descriptor's `mean` and `std`, for each type of centre, from some batches."""

    def add(self, batch: Mapping[str, Tensor]) -> None: ...

    def result(self) -> dict[str, Any]: ...


class MatrixMoments:
    """Of the environment matrix, for each type of centre. Empty slots count."""

    def __init__(self, lists: Neighborhood, smooth_from: float) -> None:
        self._lists, self._smooth_from = lists, smooth_from
        self._sums = np.zeros((len(lists.type_map), 3))

    def add(self, batch: Mapping[str, Tensor]) -> None:
        atoms = Atoms(batch, range(len(self._sums)))
        blocks = [slots for slots in self._lists.slots if slots.start < slots.stop]
        for kind, rows in atoms.by_type.items():
            self._sums[kind, 0] += (rows.stop - rows.start) * sum(self._lists.sel)
            for slots in blocks:
                radial = Environment(atoms, rows, self._lists, slots, self._smooth_from).matrix(1)
                self._sums[kind, 1:] += float(radial.sum()), float(radial.square().sum())

    def result(self) -> dict[str, Any]:
        count = self._sums[:, :1]
        mean, square = (self._sums[:, 1:] / np.maximum(count, 1)).T
        # The squares of the three other columns add up to that of the first.
        variance = np.stack([square - mean**2, *[square / 3] * 3], 1)
        std = _deviation(variance, count)
        return {"mean": [[value, 0.0, 0.0, 0.0] for value in mean.tolist()], "std": std.tolist()}


class FeatureMoments:
    """Of each feature that a descriptor gives, for each type of centre."""

    def __init__(self, descriptor: torch.nn.Module, types: int, features: int) -> None:
        self._descriptor = descriptor
        self._counts, self._sums = np.zeros((types, 1)), np.zeros((2, types, features))

    def add(self, batch: Mapping[str, Tensor]) -> None:
        for kind, features in self._descriptor(Atoms(batch, range(len(self._counts)))).items():
            values = features.invariant.detach().numpy()
            self._counts[kind] += len(values)
            self._sums[:, kind] += values.sum(0), np.square(values).sum(0)

    def result(self) -> dict[str, Any]:
        mean, square = self._sums / np.maximum(self._counts, 1)
        return {"mean": mean.tolist(), "std": _deviation(square - mean**2, self._counts).tolist()}


class ParameterMoments:
    """Of `fparam` or `aparam`."""

    def __init__(self, name: str) -> None:
        self._name, self._values = name, list[Tensor]()

    def add(self, batch: Mapping[str, Tensor]) -> None:
        values = batch[self._name].double()
        self._values.append(values[batch["type"] >= 0] if values.ndim == 3 else values.clone())

    def result(self) -> list[list[float]]:
        std, mean = torch.std_mean(torch.cat(self._values), 0, correction=0)
        return [mean.tolist(), std.clamp(min=_LEAST_STD).tolist()]


class MeanEnergies:
    """Of each system; and of each composition, where a system has several."""

    def __init__(self, types: int) -> None:
        self._types, self._energies = types, dict[tuple[int, ...], list[float]]()

    def add(self, batch: Mapping[str, Tensor]) -> None:
        if "energy" not in batch:
            return
        energies = batch["energy"] - batch.get("modifier_energy", 0)
        counts = (batch["type"][:, :, None] == torch.arange(self._types)).sum(1)
        system = _system_of(batch)
        for composition, energy in zip(counts.tolist(), energies.tolist(), strict=True):
            if np.isfinite(energy):
                self._energies.setdefault((system, *composition), []).append(energy)

    def bias(self, fixed: Mapping[int, float], rcond: float) -> list[float]:
        """Each type's energy, by the least-squares fit of least norm."""
        bias: NDArray[np.float64] = np.zeros(self._types)
        bias[list(fixed)] = list(fixed.values())
        free = [kind for kind in range(self._types) if kind not in fixed]
        if self._energies and free:
            counts = np.array([key[1:] for key in self._energies], float)
            means = np.array([np.mean(energies) for energies in self._energies.values()])
            bias[free] = np.linalg.lstsq(counts[:, free], means - counts @ bias, rcond=rcond)[0]
        return [float(value) for value in bias]
