"""The reciprocal part of an Ewald sum: the energy of Gaussian charges in a periodic cell."""

from __future__ import annotations

import math

import torch
from torch import Tensor

COULOMB = 14.39964535475697
"""In eV Å."""


def reciprocal_energy(coord: Tensor, charge: Tensor, box: Tensor, beta: float, spacing: float) -> Tensor:
    """In eV, for positions `(charge, 3)` in Å. The rows of `box` are the cell's vectors."""
    inverse = torch.linalg.inv(box)
    halves = [-(-math.ceil(length / spacing) // 2) for length in box.detach().norm(dim=1).tolist()]
    indexes = [torch.arange(-half, half + 1).to(box) for half in halves]
    # A phase is a product over the three axes, so no array is as large as wave vectors times charges.
    x, y, z = (
        torch.exp(2j * math.pi * torch.outer(k, own)) for k, own in zip(indexes, (coord @ inverse).T, strict=True)
    )
    structure = ((x * charge)[:, None] * y).flatten(0, 1) @ z.T
    squares = (torch.cartesian_prod(*indexes) @ inverse.T).square().sum(1)
    power = torch.view_as_real(structure.flatten()).square().sum(1)
    squares, power = squares[squares > 0], power[squares > 0]
    total = (torch.exp(-((math.pi / beta) ** 2) * squares) / squares * power).sum()
    energy: Tensor = COULOMB / (2 * math.pi * torch.linalg.det(box).abs()) * total
    return energy
