"""An embedding network as a Chebyshev series, equal to it but for rounding.

The network is a smooth function of one number. Its values at a hundred or so nodes therefore fix it on a whole
interval, and it need not be run on each of a frame's tens of thousands of pairs. The series is a linear function of
those values, so the parameters get their gradients through it.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

_NODES = (64, 128, 256, 512, 1024)
_LEAST_TERMS = 16
_SPARE_TERMS = 8
"""The last coefficients, which must be negligible for the series to count as converged."""
_PAIRS_FOR_EACH_NODE = 4
"""With fewer, running the network on the pairs is as fast."""
_NEGLIGIBLE = {torch.float64: 1e-14, torch.float32: 1e-9}


@dataclass(frozen=True)
class Series:
    """Embeddings of some values `(atom, slot)`, as `basis @ coefficients`."""

    basis: Tensor
    """`(atom, slot, term)`"""
    coefficients: Tensor
    """`(term, width)`"""
    derivative: Tensor
    """Turns a series' coefficients into those of its slope."""

    def project(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Sums of the basis and of its slope, with weights `(atom, column, term)`, as `(atom, column, slot)`."""
        values, slopes = (torch.cat([weights, weights @ self.derivative], 1) @ self.basis.mT).chunk(2, 1)
        return values, slopes


def expand(network: torch.nn.Module, x: Tensor, noise: float = 0.0) -> Series | None:
    """The series on the range of `x`; None if it does not converge in fewer terms than would pay, as for ReLU.

    `noise` is the network's own relative error, if it has more than rounding. A GPU gets no series: it would have to
    stop at each test of convergence, and it runs the network on all pairs at once.
    """
    if not x.is_cpu:
        return None
    low, high = (float(end) for end in torch.aminmax(x))
    half = max((high - low) / 2, 0.5)  # a short interval would magnify noise in slopes
    middle = low + half
    for count in _NODES:
        if count * _PAIRS_FOR_EACH_NODE > x.numel():
            break
        nodes, transform, derivative = _rule(count)
        coefficients = transform @ network(middle + half * nodes)
        sizes = coefficients.detach().abs().amax(1)
        needed = (sizes > max(_NEGLIGIBLE[x.dtype], noise) * sizes.max()).nonzero()
        terms = max(int(needed[-1]) + 1 if len(needed) else 0, _LEAST_TERMS)
        if terms <= count - _SPARE_TERMS:
            slopes = derivative[:terms, :terms] / half
            return Series(_polynomials((x - middle) / half, terms), coefficients[:terms].to(x), slopes.to(x))
    return None


def _signs(count: int) -> Tensor:
    """The basis is T0, T1, -T2, -T3, T4, ...: with these signs, the recurrence takes one operation a term."""
    return 1.0 - 2 * (torch.arange(count, dtype=torch.float64) // 2 % 2)


def _polynomials(x: Tensor, terms: int) -> Tensor:
    basis = x.new_empty(terms, *x.shape)
    basis[0], basis[1] = 1, x
    rows = basis.unbind()
    for k in range(2, terms):
        torch.addcmul(rows[k - 2], rows[k - 1], x, value=2 if k % 2 else -2, out=rows[k])
    return basis.permute(1, 2, 0)


@functools.cache
def _rule(count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The nodes in [-1, 1], the map from values there to coefficients, and that from those to the slope's."""
    k, signs = torch.arange(count), _signs(count)
    # Reduced as integers: the rounding of a large angle would hide the smallest coefficients.
    cosines = (torch.outer(k, 2 * k + 1) % (4 * count)).double().mul(math.pi / (2 * count)).cos()
    doubled = torch.where(k > 0, 2.0, 1.0).double()
    gap = k[:, None] - k
    derivative = ((gap > 0) & (gap % 2 == 1)) * torch.outer(k * signs, doubled * signs)
    transform = (signs * doubled / count)[:, None] * cosines
    return cosines[1, :, None], transform, derivative
