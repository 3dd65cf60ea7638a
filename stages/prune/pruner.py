"""Ranking, cutting and fine-tuning weights, over any evaluator."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from pipeline import ConfigError, Evaluator, PipelineError, TensorHook, suggest, tuning


class Pruner:
    """Prunes the model that `evaluator` is bound to. A weight that is zero stays so.

    It takes all its decisions from weights and from the gradients of whole batches, which every rank has alike.
    """

    def __init__(self, evaluator: Evaluator, include: Sequence[str] = (), exclude: Sequence[str] = ()) -> None:
        self._evaluator, self._weights = evaluator, choose(evaluator.model, include, exclude)

    def counts(self) -> dict[str, tuple[int, int]]:
        """The weights of each parameter, and how many of them are zero."""
        return {name: (w.numel(), w.numel() - int(w.count_nonzero())) for name, w in self._weights.items()}

    def magnitudes(self) -> dict[str, Tensor]:
        """The squares of the weights."""
        return {name: _squared(weight) for name, weight in self._weights.items()}

    def sensitivities(self, batches: int) -> dict[str, Tensor]:
        """The sum of `(weight * gradient)^2` over some batches, for those that get a gradient. Nothing is learnt."""
        evaluator, model, sums = self._evaluator, self._evaluator.model, dict[str, Tensor]()
        start = {name: tensor.clone() for name, tensor in model.state_dict().items()}

        def measure() -> None:
            for name, weight in self._weights.items():
                if weight.grad is not None:
                    change = (weight.detach() * weight.grad.conj()).real.double()
                    sums[name] = change.square_().add_(sums.get(name, 0))

        evaluator.patch_optimizer_step(before=[measure], after=[partial(model.load_state_dict, start)])
        try:
            with _without_chance(model):
                evaluator.train(max_steps=batches)
        finally:
            evaluator.revert_optimizer_step()
            model.load_state_dict(start)
        if blind := [name for name in self._weights if name not in sums]:
            names = f"'{blind[0]}'" + (f" and {len(blind) - 1} more" if blind[1:] else "")
            warnings.warn(f"the first optimizer has no gradient for {names}, so magnitude ranks those", stacklevel=1)
        return sums

    def cut(
        self, scores: Mapping[str, Tensor], sparsity: float, scope: Literal["relative", "global", "layer"] = "relative"
    ) -> None:
        """Zero the weights with the lowest scores. A parameter without scores is ranked alone, by magnitude."""
        together = [] if scope == "layer" else [name for name in self._weights if name in scores]
        groups = [together, *([name] for name in self._weights if name not in together)]
        for names in filter(None, groups):
            weights = [self._weights[name].detach() for name in names]
            ranked = []
            for name, weight in zip(names, weights, strict=True):
                own = (scores[name] if name in scores else _squared(weight)).flatten().cpu()
                own = _relative(own) if scope == "relative" else own
                ranked.append(own.masked_fill(weight.flatten().cpu() == 0, -1))
            lowest = _lowest(torch.cat(ranked), sparsity)
            for weight, gone in zip(weights, lowest.split([w.numel() for w in weights]), strict=True):
                weight.masked_fill_(gone.view(weight.shape).to(weight.device), 0)
        if empty := [name for name, (size, zeros) in self.counts().items() if zeros == size]:
            remedy = "use another `scope`, a lower `sparsity`, or `exclude`"
            warnings.warn(f"'{empty[0]}' has no weight left ({len(empty)} layers in all); {remedy}", stacklevel=1)

    def finetune(self) -> None:
        """Train to the evaluator's configured limits, with the zeros held."""
        evaluator, masks = self._evaluator, {name: weight.detach() == 0 for name, weight in self._weights.items()}

        def hold() -> None:
            for name, weight in self._weights.items():
                weight.detach().masked_fill_(masks[name], 0)

        def without(mask: Tensor, _: list[Any]) -> Any:
            return lambda gradient: None if gradient is None else gradient.masked_fill(mask, 0)

        # Masked gradients keep pruned weights out of clipping, and out of the updates of every optimizer but
        # those that mix coordinates. `hold` is for them.
        trained = {name: weight for name, weight in self._weights.items() if weight.requires_grad}
        evaluator.register_hooks(TensorHook(w, name, partial(without, masks[name])) for name, w in trained.items())
        evaluator.patch_optimizer_step(after=[hold])
        try:
            evaluator.finetune()
        finally:
            evaluator.revert_optimizer_step()
            evaluator.remove_all_hooks()
        hold()


def choose(model: torch.nn.Module, include: Sequence[str], exclude: Sequence[str]) -> dict[str, Tensor]:
    """The parameters to prune: those that the patterns name, else the matrices and kernels that are trained."""
    parameters: dict[str, Tensor] = dict(model.named_parameters())

    def matching(patterns: Sequence[str], field: str) -> set[str]:
        found: set[str] = set()
        for pattern in patterns:
            own = tuning.matching([pattern], parameters, field, "parameters")
            # A layer's biases and scales are meant only where they are named in full.
            found |= {n for n in own if field == "exclude" or n == pattern or _is_matrix(n, parameters[n])}
        return found

    usual = {name for name, tensor in parameters.items() if tensor.requires_grad and _is_matrix(name, tensor)}
    names = (matching(include, "include") if include else usual) - matching(exclude, "exclude")
    if not names:
        hint = f"name some in `include`; {suggest('', parameters, 'parameters')}"
        raise ConfigError("there is no weight to prune", hint=hint, field="exclude" if exclude else "include")
    return {name: tensor for name, tensor in parameters.items() if name in names}


def _is_matrix(name: str, tensor: Tensor) -> bool:
    own = name.rpartition(".")[2]
    wide = sum(size > 1 for size in tensor.shape) > 1  # a scale or a token may have axes of one, to broadcast
    return tensor.ndim > 1 and "bias" not in name and (wide or "weight" in own)


def _squared(weight: Tensor) -> Tensor:
    return weight.detach().abs().double().square()


def _relative(scores: Tensor) -> Tensor:
    """Each score over the sum of itself and all higher ones (Lee et al., 2021), so every layer's highest is 1."""
    ordered, order = scores.sort(stable=True)
    rest = ordered.flip(0).cumsum(0).flip(0)
    return torch.empty_like(scores).scatter_(0, order, ordered / rest.masked_fill(rest == 0, 1))


def _lowest(scores: Tensor, share: float) -> Tensor:
    """A mask of exactly that share, rounded up. Among equal scores the first are taken."""
    if not scores.isfinite().all():
        raise PipelineError("some weights' importance is not finite", hint="check the model and its data for NaN")
    count = max(math.ceil(round(share * len(scores), 6)), 1)
    threshold = scores.kthvalue(count).values
    mask: Tensor = scores < threshold
    mask[(scores == threshold).nonzero()[: count - int(mask.sum()), 0]] = True
    return mask


@contextlib.contextmanager
def _without_chance(model: torch.nn.Module) -> Iterator[None]:
    """Dropout and a batch's own statistics would make gradients depend on the ranks, so those layers evaluate.

    The rest must go on training: a model of forces, for one, keeps its graph only then.
    """
    nn = torch.nn
    kinds = (nn.modules.batchnorm._NormBase, nn.modules.dropout._DropoutNd, nn.MultiheadAttention, nn.RReLU)
    layers = [layer for layer in model.modules() if isinstance(layer, kinds)]
    for layer in layers:
        vars(layer.eval())["train"] = lambda mode=True, layer=layer: layer  # the loop sets the mode for each epoch
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["train"]
        for layer in layers:
            layer.train(model.training)
