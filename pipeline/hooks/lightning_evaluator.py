"""The evaluator over Lightning's Trainer."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from pipeline.errors import ConfigError
from pipeline.hooks.evaluator import Evaluator
from pipeline.hooks.rebuilding import RecordedOptimizers


class LightningEvaluator(Evaluator):
    """Drives a LightningModule. Each call gets a fresh Trainer, without sanity validation.

    Args:
        module: `bind_model` replaces its network, the attribute `network`; or all of it, if given a LightningModule.
        data: A LightningDataModule.
        trainer: The Trainer's arguments, among them the configured `max_steps` and `max_epochs`.
        dummy_input: By default the module's `example_input_array`.
    """

    def __init__(
        self,
        module: Any,
        data: Any,
        trainer: Mapping[str, Any] | None = None,
        *,
        network: str = "model",
        dummy_input: Any = None,
    ) -> None:
        super().__init__()
        # Its two packages' classes do not mix.
        old = any(base.__module__.startswith("pytorch_lightning.") for base in type(module).__mro__)
        try:
            self._lightning = importlib.import_module("pytorch_lightning" if old else "lightning.pytorch")
        except ImportError as error:
            raise ConfigError("Lightning is not installed", hint="pip install 'chunkline[lightning]'") from error
        self._module, self._data, self._options, self._network = module, data, dict(trainer or {}), network
        self._dummy_input = dummy_input

    @property
    def can_evaluate(self) -> bool:
        module = self._model if isinstance(self._model, self._lightning.LightningModule) else self._module
        return self._defines(module, "test_step") or self._defines(module, "validation_step")

    def get_dummy_input(self) -> Any:
        example = self._module.example_input_array if self._dummy_input is None else self._dummy_input
        if example is None:
            raise ConfigError("there is no input for tracing", hint="give LightningEvaluator a dummy_input")
        return example

    def _check_binding(self, model: torch.nn.Module, names: Mapping[str, str]) -> None:
        whole = isinstance(model, self._lightning.LightningModule)
        if not whole and not isinstance(getattr(self._module, self._network, None), torch.nn.Module):
            hint = "name the attribute that holds its network, with network=, or bind a LightningModule"
            raise ConfigError(f"{type(self._module).__name__} has no module '{self._network}'", hint=hint)

    def _train(self, model: torch.nn.Module, max_steps: int | None, max_epochs: int | None) -> None:
        limits = {"max_steps": max_steps or -1, "max_epochs": max_epochs or -1} if max_steps or max_epochs else {}
        trainer, original = self._trainer(**limits), self._module
        configure = original.configure_optimizers
        with self._bound(model) as (module, names, before), contextlib.ExitStack() as stack:

            def configure_optimizers() -> Any:
                # Recorded only now, since it may ask the trainer for the length of the run.
                with _replaced(original, "_trainer", trainer), before():
                    recorded = RecordedOptimizers(original, configure())
                nest, first = recorded.build(module, names)
                stack.enter_context(self._around(first))
                return nest

            step, backward = module.training_step, module.manual_backward

            @functools.wraps(step)
            def training_step(*arguments: Any, **options: Any) -> Any:
                output = step(*arguments, **options)
                if isinstance(output, Mapping):
                    return {**output, "loss": self._patched(output["loss"])}
                return None if output is None else self._patched(output)

            def manual_backward(loss: torch.Tensor, *arguments: Any, **options: Any) -> None:
                backward(self._patched(loss), *arguments, **options)

            for patch in (configure_optimizers, training_step if module.automatic_optimization else manual_backward):
                vars(module)[patch.__name__] = patch
                stack.callback(vars(module).pop, patch.__name__)
            trainer.fit(module.train(), datamodule=self._data)

    def _evaluate(self, model: torch.nn.Module) -> Any:
        with self._bound(model) as (module, _, _):
            tests = self._defines(module, "test_step")
            trainer = self._trainer()
            results = (trainer.test if tests else trainer.validate)(module, datamodule=self._data, verbose=False)
        metrics = {name: value for result in results for name, value in result.items()}
        return next(iter(metrics.values())) if len(metrics) == 1 else metrics

    @contextlib.contextmanager
    def _bound(self, model: torch.nn.Module) -> Iterator[tuple[Any, Mapping[str, str], Any]]:
        """The LightningModule to run, its parameters' new names, and a context with the module as it was."""
        if isinstance(model, self._lightning.LightningModule):
            yield model, self._names, contextlib.nullcontext
            return
        module, network = self._module, self._network
        before = functools.partial(_replaced, module, network, getattr(module, network))
        with _replaced(module, network, model):
            yield module, {f"{network}.{old}": f"{network}.{new}" for old, new in self._names.items()}, before

    def _defines(self, module: Any, method: str) -> bool:
        return getattr(type(module), method) is not getattr(self._lightning.LightningModule, method)

    def _trainer(self, **limits: int) -> Any:
        callbacks = copy.deepcopy(self._options.get("callbacks"))  # early stopping must not remember the last call
        return self._lightning.Trainer(**{**self._options, **limits, "callbacks": callbacks, "num_sanity_val_steps": 0})


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
