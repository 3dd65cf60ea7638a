"""`se_atten`: networks that all types share, and attention between an atom's neighbours."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn import functional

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
    def __init__(self, width: int, hidden: int, temperature: float) -> None:
        super().__init__()
        self.inward, self.outward = Linear(width, 3 * hidden), Linear(hidden, width)
        self.norm, self.temperature = nn.LayerNorm(width, dtype=torch.float64), temperature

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
        smooth: bool,
        tebd_dim: int,
        attn: int,
        attn_layer: int,
        attn_dotr: bool,
        temperature: float,
    ) -> None:
        """`embed` makes an embedding network of `width` outputs, for a given number of inputs."""
        super().__init__(lists, rcut_smth, mean, std)
        self.axis_neuron, self.type_one_side, self.attn_dotr = axis_neuron, type_one_side, attn_dotr
        type_inputs = tebd_dim * (1 if type_one_side else 2)
        self.types = nn.Parameter(Linear(len(lists.type_map), tebd_dim).weight.data)
        self.embedding = embed(1 if smooth else 1 + type_inputs)
        self.type_embedding = embed(type_inputs) if smooth else None
        self.layers = nn.ModuleList(AttentionLayer(width, attn, temperature) for _ in range(attn_layer))

    def forward(self, atoms: Atoms) -> dict[int, Features]:
        found = {}
        for kind, rows in atoms.by_type.items():
            size = max(_MOST_PAIRS // sum(self.lists.sel), 1) if self.std.is_cpu else rows.stop
            groups = [slice(start, min(start + size, rows.stop)) for start in range(rows.start, rows.stop, size)]
            found[kind] = Features.joined([self._features(atoms, kind, group) for group in groups], 0)
        return found

    def _features(self, atoms: Atoms, kind: int, rows: slice) -> Features:
        environment, matrix = self.surroundings(atoms, kind, rows, slice(None))
        atoms.start(matrix, environment, lambda gradient: self.pull(environment, kind, gradient))
        real, weights, radial = environment.real, environment.weights.to(matrix), matrix[0, :, :, None]
        others = atoms.all_types[environment.others].where(real, len(self.types))
        pairs = functional.pad(self.types, (0, 0, 0, 1))  # an empty slot has no type
        if not self.type_one_side:
            pairs = torch.cat([pairs, self.types[kind].expand_as(pairs)], -1)
        if self.type_embedding is None:
            x = self.embedding(torch.cat([radial, functional.embedding(others, pairs)], -1))
            fade, gate = None, real[:, :, None].to(matrix)
            # Not minus infinity, which would give NaN for an atom without neighbours.
            bias = (~real[:, None]).to(matrix) * (torch.finfo(matrix.dtype).min / 2)
        else:
            switch = atoms.start(environment.switch.to(matrix, copy=True), environment, environment.pull_switch)
            typed = functional.embedding(others, self.type_embedding(pairs))
            x = self.embedding(radial) * (1 + typed * switch[:, :, None])
            fade = gate = switch[:, :, None] * switch[:, None]
            bias = weights.log()
        if self.layers and self.attn_dotr:
            directions = _unit(matrix[1:].permute(1, 2, 0))
            gate = gate * (directions @ directions.mT)
        for layer in self.layers:
            x = layer(x, fade, bias, gate)
        found = contract((matrix * weights).transpose(0, 1) @ x / sum(self.lists.sel), self.axis_neuron)
        own = self.types[kind].expand(len(x), -1)
        return Features(torch.cat([found.invariant, own], -1), found.equivariant)
