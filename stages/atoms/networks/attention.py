"""`se_atten`: networks that all types share, and attention between an atom's neighbours."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline import devices
from stages.atoms.networks.geometry import Atoms
from stages.atoms.networks.layers import Linear
from stages.atoms.networks.smooth import Features, Standardized, contract

if TYPE_CHECKING:
    from stages.atoms.neighbors import Neighborhood

_FADED_LOGIT = -20.0
"""What the logit of a neighbour tends to at the cutoff, in the smooth form."""
_MOST_PAIRS = 1024
"""Taken at a time on a CPU, so that arrays stay in its caches and their memory is reused."""


def _unit(x: Tensor) -> Tensor:
    """Unlike those of `normalize`, its second derivatives are cheap, and finite in empty slots."""
    return x * (x * x).sum(-1, keepdim=True).clamp(min=1e-24).rsqrt()


class AttentionLayer(nn.Module):
    def __init__(self, width: int, hidden: int, temperature: float, ln_eps: float) -> None:
        super().__init__()
        self.inward, self.outward = Linear(width, 3 * hidden), Linear(hidden, width)
        self.norm, self.temperature = nn.LayerNorm(width, ln_eps, dtype=torch.float64), temperature

    def forward(self, x: Tensor, fade: Tensor | None, bias: Tensor, gate: Tensor) -> Tensor:
        """`x` is `(atom, slot, width)`. `fade` and `bias` change the logits, and `gate` the weights."""
        query, key, value = _unit(self.inward(x).unflatten(-1, (3, -1))).unbind(-2)
        logits = (query * self.temperature) @ key.mT
        if fade is not None:
            logits = (logits - _FADED_LOGIT) * fade
        updated: Tensor = self.norm(x + self.outward(((logits + bias).softmax(-1) * gate) @ value))
        return updated


class Attention(Standardized):
    """The descriptor `se_atten`, whose fields the keyword arguments are."""

    def __init__(
        self,
        lists: Neighborhood,
        rcut_smth: float,
        mean: Tensor,
        std: Tensor,
        embed: Callable[[int], nn.Module],
        *,
        width: int,
        axis_neuron: int,
        type_one_side: bool,
        strip: bool,
        smooth: bool,
        tebd_dim: int,
        attn: int,
        attn_layer: int,
        attn_dotr: bool,
        temperature: float,
        ln_eps: float,
    ) -> None:
        """`embed` makes an embedding network of `width` outputs, for a given number of inputs."""
        super().__init__(lists, rcut_smth, mean, std)
        self.axis_neuron, self.type_one_side, self.attn_dotr = axis_neuron, type_one_side, attn_dotr
        self.width, self.smooth = width, smooth
        type_inputs = tebd_dim * (1 if type_one_side else 2)
        self.types = nn.Parameter(Linear(len(lists.type_map), tebd_dim).weight.data)
        self.embedding = embed(1 if strip else 1 + type_inputs)
        self.type_embedding = embed(type_inputs) if strip else None
        self.layers = nn.ModuleList(AttentionLayer(width, attn, temperature, ln_eps) for _ in range(attn_layer))

    def forward(self, atoms: Atoms) -> dict[int, Features]:
        found = {}
        for kind, rows in atoms.by_type.items():
            if self.type_embedding is not None and not self.layers:
                found[kind] = self.described(kind, self._sums_by_type(atoms, kind, self.type_embedding))
                continue
            size = max(_MOST_PAIRS // sum(self.lists.sel), 1) if self.std.is_cpu else rows.stop
            groups = [slice(start, min(start + size, rows.stop)) for start in range(rows.start, rows.stop, size)]
            found[kind] = Features.joined([self._features(atoms, kind, group) for group in groups], 0)
        return found

    def _features(self, atoms: Atoms, kind: int, rows: slice) -> Features:
        environment, matrix = self.surroundings(atoms, kind, rows, slice(None))
        atoms.start(matrix, environment, lambda gradient: self.pull(environment, kind, gradient))
        real, weights, radial = environment.real, environment.weights.to(matrix), matrix[0, :, :, None]
        others = atoms.all_types[environment.others].where(real, len(self.types))
        if self.smooth:
            switch = atoms.start(environment.switch.to(matrix, copy=True), environment, environment.pull_switch)
            fade = gate = switch[:, :, None] * switch[:, None]
            bias = weights.log()
        else:
            fade, gate = None, real[:, :, None].to(matrix)
            # Not minus infinity, which would give NaN for an atom without neighbours.
            bias = (~real[:, None]).to(matrix) * (torch.finfo(matrix.dtype).min / 2)
        if self.type_embedding is None:
            x = self.embedding(torch.cat([radial, functional.embedding(others, self.pairs(kind))], -1))
        else:
            typed = functional.embedding(others, self.type_embedding(self.pairs(kind)))
            x = self.embedding(radial) * (1 + (typed * switch[:, :, None] if self.smooth else typed))
        if self.layers and self.attn_dotr:
            directions = _unit(matrix[1:].permute(1, 2, 0))
            gate = gate * (directions @ directions.mT)
        for layer in self.layers:
            x = layer(x, fade, bias, gate)
        return self.described(kind, (matrix * weights).transpose(0, 1) @ x)

    def _sums_by_type(self, atoms: Atoms, kind: int, type_embedding: nn.Module) -> Tensor:
        """RᵀG without attention, where G = g(s) (1 + t) and only t depends on the neighbour's type.

        The sums of g over all neighbours, and over those of each type, are as fast as those of `se_e2_a`.
        """
        environment, matrix = self.surroundings(atoms, kind, atoms.by_type[kind], slice(None))
        others = atoms.all_types[environment.others].where(environment.real, len(self.types))
        elements = [element for element in atoms.host_types.unique().tolist() if element >= 0]
        present = devices.send(elements if self.smooth else [*elements, len(self.types)], others.device)
        of_type = (others == present[:, None, None]).to(matrix)
        faded = of_type * environment.switch.to(matrix) if self.smooth else of_type
        shares = torch.cat([torch.ones_like(matrix[:1]), faded])[:, None]

        def pull(of_radial: Tensor, of_factors: Tensor) -> Tensor:
            of_factors = of_factors.unflatten(0, (-1, 4))
            first, rest = (of_factors * shares).sum(0).split([1, 3])
            pairs = self.pull(environment, kind, torch.cat([first + of_radial, rest]))
            if not self.smooth:
                return pairs
            return pairs + environment.pull_switch(((of_factors[1:] * matrix).sum(1) * of_type).sum(0))

        sums = self.embedded_sums(atoms, environment, self.embedding, matrix[:1], (shares * matrix).flatten(0, 1), pull)
        typed = functional.pad(type_embedding(self.pairs(kind))[present], (0, 0, 1, 0), value=1.0)
        return (sums.reshape(len(sums), -1, 4, self.width) * typed[:, None]).sum(1)

    @property
    def attention_layers(self) -> list[AttentionLayer]:
        return [layer for layer in self.layers if isinstance(layer, AttentionLayer)]

    def pairs(self, kind: int) -> Tensor:
        """What the networks are told of each type of neighbour, and last of an empty slot, which has no type."""
        pairs = functional.pad(self.types, (0, 0, 0, 1))
        return pairs if self.type_one_side else torch.cat([pairs, self.types[kind].expand_as(pairs)], -1)

    def described(self, kind: int, sums: Tensor) -> Features:
        """The features of atoms of one type, from the sums of RᵀG over their slots."""
        found = contract(sums / sum(self.lists.sel), self.axis_neuron)
        own = self.types[kind].expand(len(sums), -1)
        return Features(torch.cat([found.invariant, own], -1), found.equivariant)
