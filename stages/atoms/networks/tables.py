"""Compression: tables of quintics in place of the embedding networks.

An embedding's columns are smooth functions of one number, and so span far fewer directions than there are columns.
The tables hold those directions alone, and the fitting networks' first layers are rewritten to take them.
`se_atten_v2` has one table for all types, and leaves its fitting network as it is.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from pipeline import DataError
from stages.atoms.networks.attention import Attention
from stages.atoms.networks.geometry import fading
from stages.atoms.networks.heads import Fitted
from stages.atoms.networks.layers import Layer
from stages.atoms.networks.smooth import Features, Smooth, Standardized, parts_of, side_by_side

_COARSE = 10
"""How much longer the pieces are beyond the least distance of the training frames."""
_NEGLIGIBLE = 1e-8
"""A direction is dropped if it adds less than this to any value of an embedding, or to any slope."""
_NEGLIGIBLE_BEYOND = 1e-4
"""The same for the long pieces, which only a collision reaches."""
_NOISE = 1e-11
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

    noise = _NOISE

    def __init__(self, original: Smooth) -> None:
        lists, moments = original.lists, (original.mean, original.std)
        super().__init__(lists, original.smooth_from, *moments, [], original.width, original.axis_neuron, ())
        self.slots = original.slots
        self.tables = nn.ModuleDict({f"{kind}_{other}": Table() for kind, other in self.slots})
        self.directions = nn.ParameterList(nn.Parameter(torch.empty(0), requires_grad=False) for _ in lists.sel)
        """`(direction, width)` for each type."""

    def _width(self, kind: int) -> int:
        return len(self.directions[kind])

    def embedding(self, kind: int, other: int) -> Table:
        table = self.tables[f"{kind}_{other}"]
        assert isinstance(table, Table)
        return table

    def _features(self, kind: int, sums: Tensor) -> Features:
        if not self.axis_neuron:
            return super()._features(kind, sums)
        whole = sums @ self.directions[kind]
        return Features((sums.mT @ whole[:, :, : self.axis_neuron]).flatten(1), whole[:, 1:])


def install_tables(model: Fitted, shapes: Mapping[str, Sequence[int]]) -> None:
    """Give a model the form of its compressed self, whose tensors have these shapes, so that they can be loaded."""
    parts = [Tabulated(part) if isinstance(part, Smooth) else part for part in parts_of(model.descriptor)]
    for part in parts:
        if isinstance(part, Attention):
            part.embedding, part.noise = Table(), _NOISE
    model.descriptor = side_by_side(parts)
    for name, tensor in model.state_dict(keep_vars=True).items():
        tensor.data = torch.zeros(shapes[name], dtype=torch.float64)


def tabulate(model: Fitted, step: float, extrapolate: float) -> dict[str, float]:
    """Compress a model in place. Returns the largest error of a table, between the knots of its fine pieces."""
    dtype = next(model.parameters()).dtype
    originals = parts_of(model.double().descriptor)
    parts = [Tabulated(part) if isinstance(part, Smooth) else part for part in originals]
    smooth = [
        (a, b) for a, b in zip(originals, parts, strict=True) if isinstance(a, Smooth) and isinstance(b, Tabulated)
    ]
    errors = [0.0, *(_fill_shared(part, step, extrapolate) for part in parts if isinstance(part, Attention))]
    for kind in range(len(smooth[0][0].lists.sel) if smooth else 0):
        # With a skip connection, the first layer must keep its input as it is; and so must one that all types share.
        first = model.network(kind).get_submodule("0") if kind in model.types and not model.shared else None
        narrow = first is not None and not (isinstance(first, Layer) and first.copies)
        for original, part in smooth:
            errors += _fill(part, original, kind, step, extrapolate, narrow)
        if first is not None and narrow:
            _fold(first.get_parameter("weight"), [part for _, part in smooth], kind)
    model.descriptor = side_by_side(parts)
    model.to(dtype)
    return {"table_error": max(errors)}


class _Samples:
    """An embedding network at the knots that some types of centre need. The knots are in the standardised s."""

    def __init__(
        self, network: nn.Module, descriptor: Standardized, kinds: Sequence[int], step: float, extrapolate: float
    ) -> None:
        lists, mean, std = descriptor.lists, descriptor.mean[kinds, 0], descriptor.std[kinds, 0]
        assert lists.min_distance is not None
        u = min(max((lists.min_distance - descriptor.smooth_from) / (lists.rcut - descriptor.smooth_from), 0), 1)
        most = fading(u) / lists.min_distance
        low = math.floor((-mean / std).min())
        high = max(math.ceil(((most - mean) / std).max()), 1)
        fine = math.ceil((high - low) / step)
        coarse = math.ceil(high * (extrapolate - 1) / (_COARSE * step))
        counts = torch.cat([torch.arange(fine), fine + _COARSE * torch.arange(coarse + 1)])
        self._network, self._step, self._fine = network, step, fine
        self._knots = low + step * counts.double()
        self._values = _derivatives(network, self._knots)
        importance = torch.where(counts <= fine, 1.0, _NEGLIGIBLE / _NEGLIGIBLE_BEYOND)[:, None, None]
        self.watched = (self._values[:, :2] * importance).flatten(0, 1)
        """Rows that the table's directions must span."""

    def fill(self, table: Table, shared: Tensor) -> float:
        """Make a table give the network's values along the directions `shared`. Returns its largest error."""
        knots, own = self._knots, _directions(self.watched)
        lengths = knots.diff()[:, None, None] ** torch.arange(3)[:, None]
        ends = torch.cat([self._values[:-1] * lengths, self._values[1:] * lengths], 1)
        table.grid = knots.new_tensor([knots[0], self._step, self._fine])
        table.pieces, table.mixing = knots.new_tensor(_HERMITE) @ ends @ own.T, own @ shared.T
        between = knots[: self._fine, None] + self._step / 2
        return float((table(between) @ shared - self._network(between)).abs().max())


@torch.no_grad()
def _fill(part: Tabulated, original: Smooth, kind: int, step: float, extrapolate: float, narrow: bool) -> list[float]:
    """Make the tables of one type of centre; with `narrow`, in as few directions as will do. Returns their errors."""
    others = [other for centre, other in original.slots if centre == kind]
    samples = [_Samples(original.embedding(kind, other), original, [kind], step, extrapolate) for other in others]
    shared = _directions(torch.cat([own.watched for own in samples])) if narrow and others else torch.eye(part.width)
    shared = shared.double()
    part.directions[kind].data = shared
    return [own.fill(part.embedding(kind, other), shared) for other, own in zip(others, samples, strict=True)]


@torch.no_grad()
def _fill_shared(part: Attention, step: float, extrapolate: float) -> float:
    """Replace the one embedding that all types share by a table. Returns its error."""
    samples = _Samples(part.embedding, part, list(range(len(part.types))), step, extrapolate)
    table = Table()
    part.embedding, part.noise = table, _NOISE
    return samples.fill(table, torch.eye(part.width).double())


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
