"""The evaluator over a user's own training function."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from pipeline.errors import ConfigError
from pipeline.hooks.evaluator import Evaluator
from pipeline.hooks.rebuilding import RecordedOptimizers


class FunctionEvaluator(Evaluator):
    """Drives `train(model, optimizers, criterion, schedulers, max_steps, max_epochs)`.

    Args:
        model: What `optimizers` and `schedulers` were made for. They are only recorded: `train` gets new
            ones, singly or in lists as they are given here.
        criterion: `train` must take its loss from the one that it is passed, which carries the patches.
        evaluate: Takes the model, and returns a number, or a dict with the entry `default`.
        max_steps, max_epochs: The configured limits, which `finetune` passes on.
    """

    def __init__(
        self,
        train: Callable[..., object],
        model: torch.nn.Module,
        optimizers: Any,
        criterion: Callable[..., torch.Tensor],
        schedulers: Any = None,
        *,
        evaluate: Callable[[torch.nn.Module], Any] | None = None,
        max_steps: int | None = None,
        max_epochs: int | None = None,
        dummy_input: Any = None,
    ) -> None:
        super().__init__()
        self._function, self._criterion, self._evaluation = train, criterion, evaluate
        self._recorded = RecordedOptimizers(model, [optimizers, schedulers])
        self._limits, self._dummy_input = (max_steps, max_epochs), dummy_input

    @property
    def can_evaluate(self) -> bool:
        return self._evaluation is not None

    def get_dummy_input(self) -> Any:
        if self._dummy_input is None:
            raise ConfigError("there is no input for tracing", hint="give FunctionEvaluator a dummy_input")
        return self._dummy_input

    def _check_binding(self, model: torch.nn.Module, names: Mapping[str, str]) -> None:
        self._recorded.build(model, names)

    def _train(self, model: torch.nn.Module, max_steps: int | None, max_epochs: int | None) -> None:
        (optimizers, schedulers), first = self._recorded.build(model, self._names)

        def criterion(*arguments: Any, **options: Any) -> torch.Tensor:
            return self._patched(self._criterion(*arguments, **options))

        limits = (max_steps, max_epochs) if max_steps or max_epochs else self._limits
        with self._around(first):
            self._function(model, optimizers, criterion, schedulers, *limits)

    def _evaluate(self, model: torch.nn.Module) -> Any:
        if self._evaluation is None:
            raise ConfigError("there is no way to evaluate", hint="give FunctionEvaluator an `evaluate` function")
        return self._evaluation(model)
