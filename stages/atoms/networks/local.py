"""`loc_frame`: each atom sees its neighbours in axes of its own.

The x axis points at one neighbour, and a second one lies in the xy plane. A near neighbour at distance r gives the
features (1/r, z/r², x/r², y/r²), a far one 1/r alone, and an empty slot zeros.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline import DataError, devices
from stages.atoms.networks.geometry import Atoms, Environment, may_check
from stages.atoms.networks.smooth import Features

if TYPE_CHECKING:
    from stages.atoms.neighbors import Neighborhood

Axis = tuple[list[int], int]
"""The slots that an axis's neighbour is chosen from, and its place among those by distance."""
_OPPOSITE = -1 + 1e-4
"""Below this cosine between its two neighbours, an atom takes the next one for its second axis."""
_PARALLEL = 1e-12


class LocalFrames(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        lists: Neighborhood,
        mean: Tensor,
        std: Tensor,
        near: list[int],
        far: list[int],
        axes: Sequence[Sequence[Axis]],
    ) -> None:
        """`mean` and `std` are `(type, feature)`. `near` and `far` are slots, and `axes` has two for each type."""
        super().__init__()
        self.lists, self.near, self.far, self.axes = lists, near, far, axes
        self.register_buffer("mean", mean, persistent=False)  # the spec keeps them
        self.register_buffer("std", std, persistent=False)

    def forward(self, atoms: Atoms) -> dict[int, Features]:
        found = {}
        for kind, rows in atoms.by_type.items():
            vectors, real = self._vectors(atoms, rows)
            inverse = vectors.square().sum(-1).rsqrt() * real
            x, y, z = self._axes(kind, vectors, inverse.detach())
            near_slots, far_slots = (devices.send(own, real.device, torch.long) for own in (self.near, self.far))
            turned = vectors[:, near_slots] @ torch.stack([z, x, y], -1)
            near = inverse[:, near_slots, None]
            features = torch.cat([torch.cat([near, turned * near**2], -1).flatten(1), inverse[:, far_slots]], 1)
            scaled = (features.to(self.std.dtype) - self.mean[kind]) / self.std[kind]
            found[kind] = Features(scaled, scaled.new_zeros(len(scaled), 3, 0))
        return found

    def _vectors(self, atoms: Atoms, rows: slice) -> tuple[Tensor, Tensor]:
        """To the neighbours in all slots, as `(atom, slot, 3)`, and which slots are filled."""
        vectors, real = [], []
        for slots, count in zip(self.lists.slots, self.lists.sel, strict=True):
            if count:
                environment = Environment(atoms, rows, self.lists, slots, 0.0)
                own = atoms.start(environment.vectors.clone(), environment, lambda gradient: gradient)
                unused = (0, count - own.shape[2])
                vectors.append(functional.pad(own, unused))
                real.append(functional.pad(environment.real, unused))
        filled = torch.cat(real, 1)
        return torch.cat(vectors, 2).where(filled, 1.0).permute(1, 2, 0), filled

    def _axes(self, kind: int, vectors: Tensor, inverse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Three unit vectors for each atom."""
        (slots, place), (second_slots, second_place) = self.axes[kind]
        places = torch.zeros_like(inverse[:, 0], dtype=torch.long)
        x = self._towards(kind, vectors, inverse, slots, places + place)
        second = self._towards(kind, vectors, inverse, second_slots, places + second_place)
        opposite = (x * second).sum(-1) < _OPPOSITE
        if not opposite.is_cpu or opposite.any():
            second = self._towards(kind, vectors, inverse, second_slots, opposite.long() + second_place)
        across = second - (x * second).sum(-1, keepdim=True) * x
        parallel = across.square().sum(-1) < _PARALLEL
        y = self._direction(across, parallel, kind, "lies on one line with the two neighbours")
        return x, y, torch.linalg.cross(x, y)

    def _towards(self, kind: int, vectors: Tensor, inverse: Tensor, slots: list[int], places: Tensor) -> Tensor:
        """The direction of each atom's neighbour that has its place, by distance, among some slots."""
        among = devices.send(slots, places.device, torch.long)
        nearness, order = inverse[:, among].sort(dim=1, descending=True, stable=True)
        each, within = torch.arange(len(places), device=places.device), places.clamp(max=len(slots) - 1)
        lacking = (places >= len(slots)) | (nearness[each, within] == 0)
        towards = vectors[:, among][each, order[each, within]]
        return self._direction(towards, lacking, kind, "lacks one of the neighbours")

    def _direction(self, vectors: Tensor, undefined: Tensor, kind: int, cause: str) -> Tensor:
        if may_check(self, undefined) and undefined.any():
            message = f"an atom of {self.lists.type_map[kind]} {cause} that `axis_rule` takes its axes from"
            raise DataError(message, hint="choose other neighbours, or use se_e2_a, which needs no axes")
        return functional.normalize(vectors, dim=-1).masked_fill(undefined[:, None], torch.nan)
