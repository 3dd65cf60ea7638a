"""Losses of one prediction, and of an ensemble of them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Self

from numpy.typing import ArrayLike
from pydantic import Field, PositiveFloat, model_validator

from pipeline import ConfigError, Loss, Spec, devices

if TYPE_CHECKING:
    from torch import Tensor

_LEAST_SPREAD = 1e-6


class SquaredError(Loss):
    """Its mean is the MSE; for an ensemble, that of its mean."""

    def pointwise(self, predicted: Tensor, target: Tensor) -> Tensor:
        from torch.nn.functional import mse_loss

        return mse_loss(predicted, target, reduction="none")


class AbsoluteError(Loss):
    """Its mean is the MAE; for an ensemble, that of its mean."""

    def pointwise(self, predicted: Tensor, target: Tensor) -> Tensor:
        return (predicted - target).abs()


class RelativeSquaredError(SquaredError):
    """The MSE over the target's mean square, both of the global batch."""

    def total(self, predicted: Tensor, target: Tensor) -> tuple[Tensor, Tensor | float]:
        return super().total(predicted, target)[0], target.nan_to_num(0.0, 0.0, 0.0).square().sum()


class EnsembleLoss(Loss):
    """A loss that sees every member. Define `of_members`. One prediction is an ensemble of one."""

    weighted: bool = False
    """Weigh each point by its area: the source's `area_weight`, else the cosine of its latitude."""

    def of_members(self, members: Tensor, target: Tensor) -> Tensor:
        """The loss at each point of `target`, given `(member, *target.shape)`."""
        raise NotImplementedError(f"{type(self).__name__} must define of_members")

    def pointwise(self, predicted: Tensor, target: Tensor) -> Tensor:
        return self.of_members(predicted[None], target)

    def total(self, predicted: Tensor, target: Tensor) -> tuple[Tensor, Tensor | float]:
        return total(self, predicted[None], target)


class EnsembleSquaredError(EnsembleLoss):
    """The mean of the members' squared errors."""

    def of_members(self, members: Tensor, target: Tensor) -> Tensor:
        return (members - target).square().mean(0)


class WeightedSquaredError(EnsembleSquaredError):
    """The members' squared errors, weighted by area."""

    weighted: bool = True


class StatisticalLoss(EnsembleLoss):
    """Puts the target on the peak of the ensemble's bell, and keeps that narrow: `(exp(-z²/2) - 1)² + √std`."""

    def of_members(self, members: Tensor, target: Tensor) -> Tensor:
        mean, spread = _moments(members)
        return (-0.5 * ((target - mean) / spread).square()).expm1().square() + spread.sqrt()


class StatisticalAreaLoss(EnsembleLoss):
    """`0.2 erf((target - mean) / std²)² + √std`."""

    def of_members(self, members: Tensor, target: Tensor) -> Tensor:
        mean, spread = _moments(members)
        return 0.2 * ((target - mean) / spread.square()).erf().square() + spread.sqrt()


class GaussianCRPS(EnsembleLoss):
    """The CRPS of a normal distribution with the members' mean and standard deviation."""

    def of_members(self, members: Tensor, target: Tensor) -> Tensor:
        mean, spread = _moments(members)
        z = (target - mean) / spread
        density = (-0.5 * z.square()).exp() / math.sqrt(2 * math.pi)
        return spread * (z * (z / math.sqrt(2)).erf() + 2 * density - 1 / math.sqrt(math.pi))


class KernelCRPS(EnsembleLoss):
    """The CRPS of the members themselves. For one member it is the absolute error."""

    fair: bool = True
    """Unbiased for members that are independent draws. It spreads fixed heads too far: train those without."""

    def of_members(self, members: Tensor, target: Tensor) -> Tensor:
        import torch

        count, errors = len(members), members - target
        pairs = count * (count - 1 if self.fair and count > 1 else count)
        # Among all distances between pairs, the i-th smallest member is added i times and taken off count - 1 - i
        # times. Sorting finds that sum without the square of the members in memory, and passes gradients on.
        net = torch.arange(1 - count, count, 2, dtype=errors.dtype, device=errors.device) / pairs
        ordered = errors.movedim(0, -1).contiguous().sort().values
        return errors.abs().mean(0) - (ordered * net).sum(-1)


class Mix(EnsembleLoss):
    """The weighted mean of several losses. Each is weighted by latitude if it or the mix says so."""

    of: Annotated[tuple[Loss, ...], Field(min_length=1)]
    weights: tuple[PositiveFloat, ...] | None = None
    """One for each loss; by default they are equal."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.weights is not None and len(self.weights) != len(self.of):
            message = f"there are {len(self.weights)} weights for {len(self.of)} losses"
            raise ConfigError(message, hint="give one for each", field="weights")
        for term in self.of:
            if not _is_mean_over_points(term):
                message = f"{type(term).__name__} is no mean over points, so it cannot be mixed"
                raise ConfigError(message, hint="use it alone", field="of")
        return self

    def with_spec(self, spec: Spec) -> Self:
        return super().with_spec(spec).model_copy(update={"of": tuple(term.with_spec(spec) for term in self.of)})

    def of_members(self, members: Tensor, target: Tensor, relative_area: Tensor | None = None) -> Tensor:
        """`relative_area`, whose mean is 1, weighs the terms that ask for it."""
        weights = self.weights or [1.0] * len(self.of)
        first, *others = (
            _at_each_point(term, members, target, relative_area) * (weight / sum(weights))
            for term, weight in zip(self.of, weights, strict=True)
        )
        return sum(others, first)


def check(loss: Loss, has_latitude: bool) -> None:
    """Refuse a loss that the data cannot serve."""
    if needs_area(loss) and not has_latitude:
        raise ConfigError(
            "the loss is weighted by latitude, and the task has no latitudes to give it",
            hint="use a loss without weights, or `forecast` or `supervised` on a grid with an axis `lat`",
            field="task.loss",
        )


def needs_area(loss: Loss) -> bool:
    return _is_weighted(loss) or (isinstance(loss, Mix) and any(map(needs_area, loss.of)))


def total(
    loss: Loss,
    members: Tensor,
    target: Tensor,
    area: ArrayLike | None = None,
    *,
    usual_area: Tensor | None = None,
    channels: Sequence[float] | None = None,
) -> tuple[Tensor, Tensor | float]:
    """The sum of any loss over the points whose target is finite, and the count that makes it a mean.

    Args:
        members: `(member, *target.shape)`. A loss that is no `EnsembleLoss` sees their mean.
        area: The weight of each point, to be broadcast against the target.
        usual_area: Its mean over each sample, where the target's first axis is not the samples. A mix of weighted
            and unweighted losses has only one count, so its weighted terms take the area relative to this.
        channels: The weight of each step of the target's second axis.
    """
    members = members.to(target.dtype)
    if not isinstance(loss, EnsembleLoss) and (channels is None or not _is_mean_over_points(loss)):
        predicted = members[0] if len(members) == 1 else members.mean(0)
        return loss.total(predicted, target) if channels is None else _by_channel(loss, predicted, target, channels)
    check(loss, area is not None)
    if len(members) == 1 and _needs_spread(loss):
        raise ConfigError(
            "the statistical loss has no gradient for a model of one member, which has no spread",
            hint="give the model more `members`, or use another loss",
            field="task.loss",
        )
    known = target.isfinite()
    weights, relative_area = known, None
    if _is_weighted(loss):
        weights = known * devices.send(area, known.device)
    elif needs_area(loss):
        areas = known * devices.send(area, known.device)
        if usual_area is None:
            inner = tuple(range(1, known.ndim))
            usual_area = areas.sum(inner, keepdim=True) / known.sum(inner, keepdim=True).clamp(min=1)
        relative_area = areas / usual_area.where(usual_area > 0, 1)
    if channels is not None:
        weights = weights * devices.send(channels, target.device, target.dtype).view(-1, *[1] * (target.ndim - 2))
    # Masked before the loss as well as after it, since 0 * NaN in a gradient is NaN.
    losses = _at_each_point(loss, members.where(known, 0), target.where(known, 0), relative_area)
    return (losses.where(known, 0) * weights).sum(), weights.sum()


def summed(parts: Iterable[tuple[Tensor, Tensor | float]]) -> tuple[Tensor, Tensor | float]:
    """The sum and the count of several parts of one loss together."""
    totals, counts = zip(*parts, strict=True)
    return sum(totals[1:], totals[0]), sum(counts[1:], counts[0])


def _by_channel(
    loss: Loss, predicted: Tensor, target: Tensor, weights: Sequence[float]
) -> tuple[Tensor, Tensor | float]:
    """For a loss that looks at whole fields: the channels of each weight together."""
    parts = []
    for weight in sorted(set(weights) - {0}):
        chosen = devices.send([channel for channel, own in enumerate(weights) if own == weight], target.device)
        own_total, count = loss.total(predicted[:, chosen], target[:, chosen])
        parts.append((weight * own_total, weight * count))
    return summed(parts)


def _at_each_point(loss: Loss, members: Tensor, target: Tensor, relative_area: Tensor | None = None) -> Tensor:
    if relative_area is not None and _is_weighted(loss):
        return _at_each_point(loss, members, target) * relative_area
    if relative_area is not None and isinstance(loss, Mix):
        return loss.of_members(members, target, relative_area)
    if isinstance(loss, EnsembleLoss):
        return loss.checked(loss.of_members(members, target), target)
    return loss.checked(loss.pointwise(members.mean(0), target), target)


def _is_mean_over_points(loss: Loss) -> bool:
    return type(loss).total in (Loss.total, EnsembleLoss.total)


def _is_weighted(loss: Loss) -> bool:
    return isinstance(loss, EnsembleLoss) and loss.weighted


def _needs_spread(loss: Loss) -> bool:
    if isinstance(loss, Mix):
        return all(map(_needs_spread, loss.of))
    return isinstance(loss, StatisticalLoss | StatisticalAreaLoss)


def _moments(members: Tensor) -> tuple[Tensor, Tensor]:
    """The mean, and the standard deviation with a floor. That is put under the root, whose slope at 0 is infinite."""
    mean = members.mean(0)
    variance = (members - mean).square().sum(0) / max(len(members) - 1, 1)
    return mean, variance.clamp(min=_LEAST_SPREAD**2).sqrt()
