"""DeePMD's residual networks, with its initial weights."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from stages.atoms.skips import Skips, skip_copies

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "gelu": partial(functional.gelu, approximate="tanh"),  # DeePMD's two are both the approximation
    "gelu_tf": partial(functional.gelu, approximate="tanh"),
    "relu": torch.relu,
    "relu6": functional.relu6,
    "softplus": functional.softplus,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
}


class Linear(nn.Module):
    """`x @ weight + bias`, over the last axis."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs, dtype=torch.float64) / (inputs + outputs) ** 0.5)
        self.bias = nn.Parameter(torch.randn(outputs, dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight.to(x.dtype).T, self.bias.to(x.dtype))


class Layer(Linear):
    """An activated layer, which adds `copies` of its input side by side, and may scale the rest by a learned `step`."""

    def __init__(self, inputs: int, outputs: int, activation: str, copies: int, step: float | None) -> None:
        super().__init__(inputs, outputs)
        self.activation, self.copies = ACTIVATIONS[activation], copies
        noise = 0.001 * torch.randn(outputs, dtype=torch.float64)
        self.step = nn.Parameter(step + noise) if step and copies else None

    def forward(self, x: Tensor) -> Tensor:
        return self._joined(self.activation(super().forward(x)), x)

    def derivatives(self, x: Tensor) -> Tensor:
        """The output's value, slope and curvature along some curve, from the input's. Both are `(3, point, width)`."""
        inner, slope, curvature = x @ self.weight
        with torch.enable_grad():
            inner = (inner + self.bias).detach().requires_grad_()
            value = self.activation(inner)
            (first,) = torch.autograd.grad(value.sum(), inner, create_graph=True)
            (second,) = torch.autograd.grad(first.sum(), inner)
        return self._joined(torch.stack([value, first * slope, second * slope**2 + first * curvature]), x)

    def _joined(self, y: Tensor, x: Tensor) -> Tensor:
        if self.step is not None:
            y = y * self.step
        if not self.copies:
            return y
        return y + (x if self.copies == 1 else torch.cat([x, x], -1))


def embedding_network(inputs: int, widths: Sequence[int], activation: str, resnet_dt: bool) -> nn.Sequential:
    """All of deepmd-kit's backends place its skip connections as torch does."""
    return nn.Sequential(*_layers([inputs, *widths], "torch", activation, 1.0 if resnet_dt else None))


def fitting_network(
    sizes: Sequence[int], skips: Skips, outputs: int, activation: str, resnet_dt: bool
) -> nn.Sequential:
    """`sizes` has the width of the input, and then those of the hidden layers."""
    hidden = _layers(sizes, skips, activation, 0.1 if resnet_dt else None)
    return nn.Sequential(*hidden, Linear(sizes[-1], outputs))


def _layers(sizes: Sequence[int], skips: Skips, activation: str, step: float | None) -> list[Layer]:
    shapes = zip(itertools.pairwise(sizes), skip_copies(sizes, skips), strict=True)
    return [Layer(inputs, outputs, activation, copies, step) for (inputs, outputs), copies in shapes]
