"""Compression: tables of quintics in place of the embedding networks.

An embedding's columns are smooth functions of one number, and so span far fewer directions than there are columns.
The tables hold those directions alone, and the fitting networks' first layers are rewritten to take them.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from pipeline import DataError
from stages.atoms.networks.heads import Fitted
from stages.atoms.networks.layers import Layer
from stages.atoms.networks.smooth import RADIAL_SCALE, Features, Joined, Smooth

_COARSE = 10
"""How much longer the pieces are beyond the least distance of the training frames."""
_NEGLIGIBLE = 1e-8
"""A direction is dropped if it adds less than this to any value of an embedding, or to any slope."""
_NEGLIGIBLE_BEYOND = 1e-4
"""The same for the long pieces, which only a collision reaches."""
_HERMITE = [  # a quintic's coefficients, from its value and two derivatives at 0, and then at 1
    [1, 0, 0, 0, 0, 0],
    [0, 1, 0, 0, 0, 0],
    [0, 0, 0.5, 0, 0, 0],
    [-10, -6, -1.5, 10, -4, 0.5],
    [15, 8, 1.5, -15, 7, -1],
    [-6, -3, -0.5, 6, -3, 0.5],
]


class Table(nn.Module):
    """One embedding, for one type of centre. `install_tables` or `tabulate` gives the buffers their shapes."""

    grid: Tensor
    """The first knot, the fine step, and the number of fine pieces."""
    pieces: Tensor
    """`(piece, power, direction)`"""
    mixing: Tensor
    """From its directions to those that the centre's embeddings share."""

    def __init__(self) -> None:
        super().__init__()
        for name in ("grid", "pieces", "mixing"):
            self.register_buffer(name, torch.empty(0, dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        first, step, fine = self.grid.tolist()
        place = (x - first) / step
        place = place.where(place <= fine, fine + (place - fine) / _COARSE)
        if place.max() > len(self.pieces):
            hint = "compress with a larger `extrapolate`, or use the model as it was trained"
            raise DataError("two atoms are closer than the compressed model's tables reach", hint=hint)
        piece = place.detach().floor().clamp(0, len(self.pieces) - 1)
        value, *lower = self.pieces[piece[..., 0].long()].to(x).unbind(-2)[::-1]
        for coefficient in lower:
            value = value * (place - piece) + coefficient
        return value @ self.mixing.to(x)


class Tabulated(Smooth):
    """A smooth descriptor whose features are in the `directions` of each type of centre."""

    noise = 1e-11

    def __init__(self, original: Smooth) -> None:
        lists, moments = original.lists, (original.mean, original.std)
        super().__init__(lists, original.smooth_from, *moments, [], original.width, original.axis_neuron, ())
        self.slots = original.slots
        self.tables = nn.ModuleDict({f"{kind}_{other}": Table() for kind, other in self.slots})
        self.directions = nn.ParameterList(nn.Parameter(torch.empty(0), requires_grad=False) for _ in lists.sel)
        """`(direction, width)` for each type."""

    def _width(self, kind: int) -> int:
        return len(self.directions[kind])

    def embedding(self, kind: int, other: int) -> nn.Module:
        return self.tables[f"{kind}_{other}"]

    def _features(self, kind: int, sums: Tensor) -> Features:
        whole = sums @ self.directions[kind]
        if not self.axis_neuron:
            return Features(sums[:, 0] * RADIAL_SCALE, sums.new_zeros(len(sums), 3, 0))
        return Features((sums.mT @ whole[:, :, : self.axis_neuron]).flatten(1), whole[:, 1:])


def install_tables(model: Fitted, shapes: Mapping[str, Sequence[int]]) -> None:
    """Give a model the form of its compressed self, whose tensors have these shapes, so that they can be loaded."""
    _replace_descriptors(model, [Tabulated(part) for part in _descriptors(model)])
    for name, tensor in model.state_dict(keep_vars=True).items():
        tensor.data = torch.zeros(shapes[name], dtype=torch.float64)


def tabulate(model: Fitted, step: float, extrapolate: float) -> dict[str, float]:
    """Compress a model in place. Returns the largest error of a table, between the knots of its fine pieces."""
    dtype = next(model.parameters()).dtype
    originals = _descriptors(model.double())
    parts, errors = [Tabulated(part) for part in originals], [0.0]
    for kind in range(len(originals[0].lists.sel)):
        # With a skip connection, the first layer must keep its input as it is.
        first = model.network(kind).get_submodule("0") if kind in model.types else None
        narrow = first is not None and not (isinstance(first, Layer) and first.copies)
        for original, part in zip(originals, parts, strict=True):
            errors += _fill(part, original, kind, step, extrapolate, narrow)
        if first is not None and narrow:
            _fold(first.get_parameter("weight"), parts, kind)
    _replace_descriptors(model, parts)
    model.to(dtype)
    return {"table_error": max(errors)}


def _descriptors(model: Fitted) -> list[Smooth]:
    parts = model.descriptor.parts if isinstance(model.descriptor, Joined) else [model.descriptor]
    return [part for part in parts if isinstance(part, Smooth)]


def _replace_descriptors(model: Fitted, parts: Sequence[Tabulated]) -> None:
    model.descriptor = Joined(parts) if len(parts) > 1 else parts[0]


@torch.no_grad()
def _fill(part: Tabulated, original: Smooth, kind: int, step: float, extrapolate: float, narrow: bool) -> list[float]:
    knots, fine = _knots(original, kind, step, extrapolate)
    lengths = knots.diff()[:, None, None] ** torch.arange(3)[:, None]
    importance = torch.where(torch.arange(len(knots)) <= fine, 1.0, _NEGLIGIBLE / _NEGLIGIBLE_BEYOND)[:, None, None]
    others = [other for centre, other in original.slots if centre == kind]
    sampled = {other: _derivatives(original.embedding(kind, other), knots) for other in others}
    watched = {other: (values[:, :2] * importance).flatten(0, 1) for other, values in sampled.items()}
    shared = _directions(torch.cat(list(watched.values()))) if narrow and others else torch.eye(part.width).double()
    part.directions[kind].data, errors = shared, []
    for other, values in sampled.items():
        table, own = part.tables[f"{kind}_{other}"], _directions(watched[other])
        ends = torch.cat([values[:-1] * lengths, values[1:] * lengths], 1)
        table.grid = knots.new_tensor([knots[0], step, fine])
        table.pieces, table.mixing = knots.new_tensor(_HERMITE) @ ends @ own.T, own @ shared.T
        between = knots[:fine, None] + step / 2
        errors.append(float((table(between) @ shared - original.embedding(kind, other)(between)).abs().max()))
    return errors


def _knots(descriptor: Smooth, kind: int, step: float, extrapolate: float) -> tuple[Tensor, int]:
    """In the standardised s, and how many of the pieces are fine ones."""
    lists, mean, std = descriptor.lists, float(descriptor.mean[kind, 0]), float(descriptor.std[kind, 0])
    assert lists.min_distance is not None
    u = min(max((lists.min_distance - descriptor.smooth_from) / (lists.rcut - descriptor.smooth_from), 0), 1)
    most = (u**3 * (u * (15 - 6 * u) - 10) + 1) / lists.min_distance
    low, high = math.floor(-mean / std), max(math.ceil((most - mean) / std), 1)
    fine, coarse = math.ceil((high - low) / step), math.ceil(high * (extrapolate - 1) / (_COARSE * step))
    counts = torch.cat([torch.arange(fine), fine + _COARSE * torch.arange(coarse + 1)])
    return low + step * counts.double(), fine


def _derivatives(network: nn.Module, x: Tensor) -> Tensor:
    """Its values, slopes and curvatures, as `(point, 3, width)`."""
    found = torch.stack([x, torch.ones_like(x), torch.zeros_like(x)])[:, :, None]
    for layer in network.children():
        assert isinstance(layer, Layer)
        found = layer.derivatives(found)
    return found.transpose(0, 1)


def _directions(rows: Tensor) -> Tensor:
    """Orthonormal rows that span these, but for what is negligible."""
    left, sizes, right = torch.linalg.svd(rows, full_matrices=False)
    needed = (left.abs().amax(0) * sizes * right.abs().amax(1) > _NEGLIGIBLE).nonzero()
    kept: Tensor = right[: int(needed[-1]) + 1 if len(needed) else 1]
    return kept.contiguous()


def _fold(weight: nn.Parameter, parts: Sequence[Tabulated], kind: int) -> None:
    """Rewrite a first layer for features in fewer directions. Its rows for `fparam` and `aparam` stay."""
    sizes = [part.width * (part.axis_neuron or 1) for part in parts]
    *blocks, rest = weight.data.split([*sizes, len(weight) - sum(sizes)])
    folded = [
        (part.directions[kind].data @ block.reshape(part.width, -1)).reshape(-1, weight.shape[1])
        for part, block in zip(parts, blocks, strict=True)
    ]
    weight.data = torch.cat([*folded, rest])
