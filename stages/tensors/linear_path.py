"""A forecaster with a ridge regression beside it, for small grids.

There, most of what can be predicted is linear, with other weights at each point, and lies in differences between
neighbours that are tiny beside the field's range. Gradient descent is slow to find those, and a network that has
them has long since learnt its few samples by heart. So that part is solved in closed form, and the network learns
only what is left. In the end, its correction is scaled by as much of it as surely holds on the validation split.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from stages.tensors import ridge

Example = tuple[Tensor, Tensor | None, Tensor]
"""A batch's history and context as the model gets them, and the truth, with NaN where there is none."""


class LinearPath(nn.Module):
    centre: Tensor
    weights: Tensor
    bias: Tensor
    share: Tensor
    fitted: Tensor
    any_extent = False

    def __init__(self, network: nn.Module, inputs: int, outputs: int) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("centre", torch.zeros(inputs))
        self.register_buffer("weights", torch.zeros(inputs, outputs))
        self.register_buffer("bias", torch.zeros(outputs))
        self.register_buffer("share", torch.ones(()))
        self.register_buffer("fitted", torch.tensor(False))

    def forward(self, history: Tensor, context: Tensor | None = None) -> Tensor:
        regressed, correction, departures = self._parts(history, context)
        predicted = regressed + self.share * correction
        return predicted if departures is None else predicted[:, None] + departures

    def fit(self, training: Iterable[Example], validation: Iterable[Example]) -> None:
        """Weights that came with `init_from` are kept, since the network has learnt to correct just those."""
        self.share.fill_(1)
        if self.fitted:
            return
        features, changes, groups = self._table(training)
        held_features, held_changes, _ = self._table(validation)
        centre = features.mean(axis=0)
        scale = np.ones(len(centre), np.float32)
        for group in np.unique(groups):  # so that units do not decide which input matters
            scale[groups == group] = ridge.spread(features[:, groups == group] - centre[groups == group])
        regression = ridge.Ridge((features - centre) / scale)
        held_scores = regression.scores((held_features - centre) / scale)
        channels = range(changes.shape[1])
        fits = [regression.fit(changes[:, channel], held_scores, held_changes[:, channel]) for channel in channels]
        weights = regression.of_features(np.concatenate([fit.weights for fit in fits], axis=1)) / scale[:, None]
        self.centre.copy_(torch.from_numpy(centre))
        self.weights.copy_(torch.from_numpy(weights))
        self.bias.copy_(torch.from_numpy(np.concatenate([fit.mean for fit in fits])))
        self.fitted.fill_(True)

    @torch.no_grad()
    def weigh_network(self, validation: Iterable[Example]) -> float:
        """Set the share of the correction, from 0 to 1: that of the least squared error, less two standard errors.

        A validation split of a small data set is short, and would otherwise reward a correction for its luck.
        """
        parts = []
        for history, context, truth in validation:
            regressed, correction, _ = self._parts(history, context)
            known = truth.isfinite()
            products = torch.stack([correction * (truth - regressed), correction.square()]).where(known, 0)
            parts.append(products.flatten(2).double().sum(2))
        agreements, sizes = torch.cat(parts, dim=1)
        best = agreements.sum() / sizes.sum()
        standard_error = (agreements - best * sizes).square().sum().sqrt() / sizes.sum()
        self.share.copy_((best - 2 * standard_error).nan_to_num(0.0).clamp(0, 1))
        return float(self.share)

    def _parts(self, history: Tensor, context: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """The regression's forecast; the network's correction; and, of an ensemble, each member's own."""
        found = self.network(history) if context is None else self.network(history, context)
        mean = found.mean(1) if found.ndim == history.ndim else found
        last = _last(history, mean.shape[1])
        with torch.autocast(history.device.type, enabled=False):  # the differences that matter are below half precision
            change = (_features(history, context) - self.centre) @ self.weights + self.bias
        departures = found - mean[:, None] if found.ndim == history.ndim else None
        return last + change.view(last.shape), mean - last, departures

    def _table(self, examples: Iterable[Example]) -> tuple[ridge.Floats, ridge.Floats, np.ndarray]:
        """The features, the changes `(sample, channel, point)`, and a number for each feature's channel."""
        features, changes = [], []
        room = ridge.most_samples(*self.weights.shape)
        for history, context, truth in examples:
            features.append(_features(history, context).cpu())
            changes.append((truth - _last(history, truth.shape[1])).flatten(2).cpu())
            room -= len(history)
            if room <= 0:
                break
        steps, channels, *grid = history.shape[1:]
        groups = np.full(len(self.centre), channels)  # the context is one group
        groups[: history[0].numel()] = np.tile(np.arange(channels).repeat(math.prod(grid)), steps)
        return torch.cat(features).numpy(), torch.cat(changes).numpy(), groups


def _features(history: Tensor, context: Tensor | None) -> Tensor:
    return torch.cat([part.flatten(1).float() for part in (history, context) if part is not None], dim=1)


def _last(history: Tensor, outputs: int) -> Tensor:
    """What each output is a change from: the last step, and 0 for a diagnostic channel."""
    last = history[:, -1]
    return torch.cat([last, last.new_zeros(last.shape[0], outputs - last.shape[1], *last.shape[2:])], dim=1)
