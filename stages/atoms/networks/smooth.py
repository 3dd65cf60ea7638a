"""The smooth-edition descriptors `se_e2_a` and `se_e2_r`, and what all descriptors share."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from stages.atoms.networks import series
from stages.atoms.networks.geometry import Atoms, Environment

if TYPE_CHECKING:
    from stages.atoms.neighbors import Neighborhood

RADIAL_SCALE = 1 / 5  # DeePMD's


@dataclass(frozen=True)
class Features:
    """What a descriptor makes of the atoms of one type."""

    invariant: Tensor
    """`(atom, feature)`"""
    equivariant: Tensor
    """`(atom, 3, vector)`: vectors that turn with the frame."""

    @classmethod
    def joined(cls, parts: Sequence[Features], dim: int) -> Features:
        invariant, equivariant = [part.invariant for part in parts], [part.equivariant for part in parts]
        return cls(torch.cat(invariant, dim), torch.cat(equivariant, dim))


class Standardized(nn.Module):
    """A descriptor on one neighbour list. Called with `Atoms`, it gives `Features` for each type that is there."""

    mean: Tensor
    std: Tensor
    noise = 0.0
    """The relative error of the embeddings."""

    def __init__(self, lists: Neighborhood, smooth_from: float, mean: Tensor, std: Tensor) -> None:
        """`mean` and `std` are `(type, column)`, with the one column or the four that the descriptor sees."""
        super().__init__()
        self.lists, self.smooth_from = lists, smooth_from
        self.register_buffer("mean", mean, persistent=False)  # the spec keeps them
        self.register_buffer("std", std, persistent=False)

    def surroundings(self, atoms: Atoms, kind: int, rows: slice, slots: slice) -> tuple[Environment, Tensor]:
        """The environment of some atoms of one type, and its standardised matrix, as `(column, atom, slot)`."""
        environment = Environment(atoms, rows, self.lists, slots, self.smooth_from)
        matrix = environment.matrix(self.std.shape[1]).to(self.std.dtype)
        return environment, (matrix - self.mean[kind, :, None, None]) / self.std[kind, :, None, None]

    def pull(self, environment: Environment, kind: int, gradient: Tensor) -> Tensor:
        return environment.pull_matrix(gradient / self.std[kind, :, None, None])

    def embedded_sums(
        self,
        atoms: Atoms,
        environment: Environment,
        embedding: nn.Module,
        radial: Tensor,
        factors: Tensor,
        pull: Callable[[Tensor, Tensor], Tensor],
    ) -> Tensor:
        """The sums over an atom's slots of each of `factors` times the embedding of `radial`.

        `radial` is `(1, atom, slot)`, `factors` `(factor, atom, slot)` and the result `(atom, factor, width)`.
        `pull` turns the gradients of the two into that of the environment's vectors.
        """
        weighted = factors * environment.weights.to(factors)
        expansion = series.expand(embedding, radial[0], self.noise)
        if expansion is None:
            both = atoms.start(torch.cat([radial, weighted]), environment, lambda own: pull(own[:1], own[1:]))
            embedded: Tensor = embedding(both[0, :, :, None])
            return both[1:].transpose(0, 1) @ embedded

        def pull_moments(gradient: Tensor) -> Tensor:
            values, slopes = (part.transpose(0, 1) for part in expansion.project(gradient))
            return pull((slopes * weighted).sum(0, keepdim=True), values)

        # Summing over the slots comes first, and involves no parameter.
        moments = atoms.start(weighted.transpose(0, 1) @ expansion.basis, environment, pull_moments)
        return moments @ expansion.coefficients


def contract(sums: Tensor, axis_neuron: int) -> Features:
    """The descriptor A A[:axis_neuron]ᵀ, from Aᵀ as `(atom, 4, width)`."""
    return Features((sums.mT @ sums[:, :, :axis_neuron]).flatten(1), sums[:, 1:])


class Smooth(Standardized):
    """`se_e2_a`; or without `axis_neuron`, `se_e2_r`."""

    def __init__(
        self,
        lists: Neighborhood,
        smooth_from: float,
        mean: Tensor,
        std: Tensor,
        embeddings: Sequence[nn.Module],
        width: int,
        axis_neuron: int | None,
        excluded: Collection[tuple[int, int]],
    ) -> None:
        """`embeddings` has one network for each type of neighbour, or that many for each type of centre in turn."""
        super().__init__(lists, smooth_from, mean, std)
        self.embeddings, self.width, self.axis_neuron = nn.ModuleList(embeddings), width, axis_neuron
        self.slots = {
            (kind, other): lists.slots[other]
            for kind, other in itertools.product(range(len(lists.sel)), repeat=2)
            if lists.sel[other] and not {(kind, other), (other, kind)} & set(excluded)
        }
        """Those of each pair of types, centre and neighbour, that interact."""

    def embedding(self, kind: int, other: int) -> nn.Module:
        return self.embeddings[(kind * len(self.lists.sel) + other) % len(self.embeddings)]

    def forward(self, atoms: Atoms) -> dict[int, Features]:
        found = {}
        for kind, rows in atoms.by_type.items():
            sums = self.std.new_zeros(rows.stop - rows.start, self.std.shape[1], self._width(kind))
            for other in range(len(self.lists.sel)):
                if (kind, other) in self.slots:
                    sums = sums + self._sums(atoms, kind, other)
            found[kind] = self._features(kind, sums / sum(self.lists.sel))
        return found

    def _width(self, kind: int) -> int:
        return self.width

    def _features(self, kind: int, sums: Tensor) -> Features:
        if self.axis_neuron:
            return contract(sums, self.axis_neuron)
        return Features(sums[:, 0] * RADIAL_SCALE, sums.new_zeros(len(sums), 3, 0))

    def _sums(self, atoms: Atoms, kind: int, other: int) -> Tensor:
        """RᵀG over the slots of one type of neighbour. `se_e2_r` sums G itself."""
        environment, matrix = self.surroundings(atoms, kind, atoms.by_type[kind], self.slots[kind, other])

        def pull(of_radial: Tensor, of_factors: Tensor) -> Tensor:
            if not self.axis_neuron:
                return self.pull(environment, kind, of_radial)
            first, rest = of_factors.split([1, 3])
            return self.pull(environment, kind, torch.cat([first + of_radial, rest]))

        factors = matrix if self.axis_neuron else torch.ones_like(matrix)
        return self.embedded_sums(atoms, environment, self.embedding(kind, other), matrix[:1], factors, pull)


class Joined(nn.Module):
    """`hybrid`: the features of several descriptors, side by side."""

    def __init__(self, parts: Sequence[nn.Module]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)

    def forward(self, atoms: Atoms) -> dict[int, Features]:
        found = [part(atoms) for part in self.parts]
        return {kind: Features.joined([part[kind] for part in found], -1) for kind in atoms.by_type}


def side_by_side(parts: Sequence[nn.Module]) -> nn.Module:
    """One descriptor of several. `parts_of` takes it apart again."""
    return Joined(parts) if len(parts) > 1 else parts[0]


def parts_of(descriptor: nn.Module) -> list[nn.Module]:
    return list(descriptor.parts) if isinstance(descriptor, Joined) else [descriptor]
