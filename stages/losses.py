"""Losses at each point."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pipeline import Loss

if TYPE_CHECKING:
    from torch import Tensor


class SquaredError(Loss):
    """Its mean is the MSE."""

    def pointwise(self, predicted: Tensor, target: Tensor) -> Tensor:
        from torch.nn.functional import mse_loss

        return mse_loss(predicted, target, reduction="none")


class AbsoluteError(Loss):
    """Its mean is the MAE."""

    def pointwise(self, predicted: Tensor, target: Tensor) -> Tensor:
        return (predicted - target).abs()
