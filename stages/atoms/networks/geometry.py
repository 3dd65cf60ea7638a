"""From a batch to the surroundings of its atoms, and from gradients back to forces and virials.

Autograd never sees positions. A descriptor starts its graph at some array that it computed from them, and says how
that array's gradient becomes the gradient of each pair's vector. That rule is linear and holds no parameter, so
training on forces differentiates twice through the networks alone.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import Tensor

from pipeline import devices

if TYPE_CHECKING:
    from stages.atoms.neighbors import Neighborhood

Values = TypeVar("Values", float, Tensor)


def fading(u: Values) -> Values:
    """DeePMD's switch. It falls smoothly from 1 to 0, as `u` goes from 0 at `rcut_smth` to 1 at `rcut`."""
    return u**3 * (u * (15 - 6 * u) - 10) + 1


def may_check(network: torch.nn.Module, values: Tensor) -> bool:
    """Training on a GPU does not stop to check values. Bad ones must make the loss NaN: the loop then runs their
    samples again, as in a validation, and that raises the error."""
    return values.is_cpu or not network.training


class Atoms:
    """The atoms of a batch that a model answers for: no padding, and those of one type together."""

    def __init__(self, batch: Mapping[str, Tensor], types: Collection[int]) -> None:
        self.batch = batch
        self.frames, self.padded = batch["type"].shape
        self.all_types = batch["type"].flatten().long()
        self.host_types = devices.on_host(batch["type"]).flatten()
        places = {kind: (self.host_types == kind).nonzero()[:, 0] for kind in types}
        self.places = devices.send(torch.cat(list(places.values())), self.all_types.device)
        """Where each lies along the batch's frames and atoms, flattened."""
        self.frame = self.places // self.padded
        self.types = self.all_types[self.places]
        ends = itertools.accumulate(map(len, places.values()))
        self.by_type = {k: slice(end - len(p), end) for (k, p), end in zip(places.items(), ends, strict=True) if len(p)}
        self.coord = batch["coord"].double().flatten(0, 1).nan_to_num().T.contiguous()
        self.box = batch["box"].double().nan_to_num() if "box" in batch else None
        self._starts: list[tuple[Tensor, Environment, Callable[[Tensor], Tensor]]] = []

    def start(self, values: Tensor, environment: Environment, pull: Callable[[Tensor], Tensor]) -> Tensor:
        """Begin autograd's graph at `values`. `pull` turns their gradient into that of the environment's vectors."""
        self._starts.append((values.requires_grad_(), environment, pull))
        return values

    def derivatives(self, energy: Tensor, *, virial: bool, create_graph: bool) -> dict[str, Tensor]:
        """`force` as `(frame, atom, 3)` and `virial` as `(frame, 3, 3)`, of the sum of `energy`."""
        force, strain = torch.zeros_like(self.coord), self.coord.new_zeros(self.frames, 3, 3)
        starts = [values for values, _, _ in self._starts]
        gradients = torch.autograd.grad(energy.sum(), starts, create_graph=create_graph) if starts else ()
        for gradient, (_, environment, pull) in zip(gradients, self._starts, strict=True):
            pairs, rows = pull(gradient), environment.rows
            force = force.scatter_add(1, self.places[rows].expand(3, -1), pairs.sum(2))
            force = force.scatter_add(1, environment.others.flatten().expand(3, -1), -pairs.flatten(1))
            if virial:
                own = environment.vectors.transpose(0, 1) @ pairs.permute(1, 2, 0)
                strain = strain.index_add(0, self.frame[rows], own, alpha=-1)
        return {"force": force.T.reshape(self.frames, self.padded, 3), **({"virial": strain} if virial else {})}

    def spread(self, values: Tensor) -> Tensor:
        """A value for each of these atoms as `(frame, atom, ...)`, with zeros for the others."""
        flat = values.new_zeros(self.frames * self.padded, *values.shape[1:])
        return flat.index_copy(0, self.places, values).view(self.frames, self.padded, *values.shape[1:])


class Environment:
    """Some slots of a neighbour list, for some `rows` of the atoms. Arrays are `(..., atom, slot)`, in float64.

    Of the slots that are empty for all these atoms, one is kept, and `weights` makes it count for the rest.
    """

    def __init__(self, atoms: Atoms, rows: slice, lists: Neighborhood, slots: slice, smooth_from: float) -> None:
        self.rows = rows
        places, frame = atoms.places[rows], atoms.frame[rows]
        index, shift = (atoms.batch[name].flatten(0, 1)[:, slots] for name in lists.variables)
        index = index.index_select(0, places)
        count = index.shape[1]
        listed = index if index.is_cpu else _slots_on_host(atoms, rows, lists, slots)
        width = min(int((listed.amax(0) >= 0).sum()) + 1, count)
        self.weights = atoms.coord.new_ones(width)
        self.weights[-1] += count - width
        self.real = index[:, :width] >= 0
        self.others = index[:, :width].clamp(min=0) + (frame * atoms.padded)[:, None]
        vectors = atoms.coord.gather(1, self.others.flatten().expand(3, -1)).view(3, -1, width)
        vectors -= atoms.coord[:, places, None]
        if atoms.box is not None:
            cells = shift[:, :width].index_select(0, places).double()
            vectors += (atoms.box[frame].mT @ cells.mT).transpose(0, 1)
        self.vectors = vectors
        # An empty slot is a neighbour at the cutoff, where every value and slope is zero.
        distance = vectors.square().sum(0).sqrt().where(self.real, lists.rcut)
        self._inverse = distance.reciprocal()
        span = lists.rcut - smooth_from
        u = ((distance - smooth_from) / span).clamp(0, 1)
        self.switch: Tensor = fading(u)
        self._switch_slope: Tensor = (u * (1 - u)).square() * (-30 / span)
        self._radial, self._directions = self.switch * self._inverse, vectors * self._inverse

    def matrix(self, columns: int) -> Tensor:
        """The first column of R, s(r), alone or with the three others, s(r) d/r."""
        radial = self._radial[None]
        return radial if columns == 1 else torch.cat([radial, radial * self._directions])

    def pull_matrix(self, gradient: Tensor) -> Tensor:
        """The gradient of the vectors, from that of `matrix`."""
        slope = (self._switch_slope - self._radial) * self._inverse
        if len(gradient) == 1:
            return gradient * (slope * self._directions)
        radial, angular = gradient[:1], gradient[1:]
        across = self._radial * self._inverse
        along = radial * slope + (angular * self._directions).sum(0) * (slope - across)
        return along * self._directions + angular * across

    def pull_switch(self, gradient: Tensor) -> Tensor:
        return gradient * (self._switch_slope * self._directions)


def _slots_on_host(atoms: Atoms, rows: slice, lists: Neighborhood, slots: slice) -> Tensor:
    neighbors = devices.on_host(atoms.batch[lists.variables[0]]).flatten(0, 1)
    return neighbors[:, slots].index_select(0, devices.on_host(atoms.places)[rows])
