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

    As in NNI, `LightningEvaluator(trainer, data_module)` will do too. `bind_model` then takes a LightningModule.

    Args:
        module: `bind_model` replaces its network, the attribute `network`; or all of it, if given a LightningModule.
        data: A LightningDataModule. `data_module` is NNI's name for it.
        trainer: A Trainer that has not run yet, or its arguments. It has the configured `max_steps` and `max_epochs`.
        dummy_input: By default the module's `example_input_array`.
    """

    def __init__(
        self,
        module: Any = None,
        data: Any = None,
        trainer: Any = None,
        *,
        data_module: Any = None,
        network: str = "model",
        dummy_input: Any = None,
    ) -> None:
        super().__init__()
        # Its two packages' classes do not mix.
        bases = type(trainer if module is None else module).__mro__
        old = any(base.__module__.startswith("pytorch_lightning.") for base in bases)
        try:
            self._lightning = importlib.import_module("pytorch_lightning" if old else "lightning.pytorch")
        except ImportError as error:
            raise ConfigError("Lightning is not installed", hint="pip install 'chunkline[lightning]'") from error
        if isinstance(module, self._lightning.Trainer):  # NNI's order: trainer, data_module, dummy_input
            dummy_input = trainer if dummy_input is None else dummy_input
            module, trainer = None, module
        self._module, self._network, self._dummy_input = module, network, dummy_input
        self._data = data if data_module is None else data_module
        self._template = self._template_of(trainer)
        if module is not None and not isinstance(module, self._lightning.LightningModule):
            hint = "give (module, data_module, trainer), or (trainer, data_module)"
            raise ConfigError(f"a {type(module).__name__} is neither a LightningModule nor a Trainer", hint=hint)

    @property
    def can_evaluate(self) -> bool:
        module = self._model if isinstance(self._model, self._lightning.LightningModule) else self._original
        return self._defines(module, "test_step") or self._defines(module, "validation_step")

    @property
    def _original(self) -> Any:
        """The module whose optimizers are rebuilt: the one that was given, or else the bound one."""
        return self.model if self._module is None else self._module

    def get_dummy_input(self) -> Any:
        example = self._original.example_input_array if self._dummy_input is None else self._dummy_input
        if example is None:
            raise ConfigError("there is no input for tracing", hint="give LightningEvaluator a dummy_input")
        return example

    def _check_binding(self, model: torch.nn.Module, names: Mapping[str, str]) -> None:
        whole = isinstance(model, self._lightning.LightningModule)
        if not whole and self._module is None:
            hint = "bind a LightningModule, or give one to the evaluator: LightningEvaluator(module, data, trainer)"
            raise ConfigError(f"a Trainer cannot train a plain {type(model).__name__}", hint=hint)
        if not whole and not isinstance(getattr(self._module, self._network, None), torch.nn.Module):
            hint = "name the attribute that holds its network, with network=, or bind a LightningModule"
            raise ConfigError(f"{type(self._module).__name__} has no module '{self._network}'", hint=hint)

    def _train(self, model: torch.nn.Module, max_steps: int | None, max_epochs: int | None) -> None:
        limits = {"max_steps": max_steps or -1, "max_epochs": max_epochs or -1} if max_steps or max_epochs else {}
        trainer, original = self._trainer(**limits), self._original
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
            yield model, {} if self._module is None else self._names, contextlib.nullcontext
            return
        module, network = self._module, self._network
        before = functools.partial(_replaced, module, network, getattr(module, network))
        with _replaced(module, network, model):
            yield module, {f"{network}.{old}": f"{network}.{new}" for old, new in self._names.items()}, before

    def _defines(self, module: Any, method: str) -> bool:
        return getattr(type(module), method) is not getattr(self._lightning.LightningModule, method)

    def _template_of(self, trainer: Any) -> Any:
        """What each call's Trainer is made from: arguments, or a copy of a Trainer that its owner may still use."""
        if trainer is None or isinstance(trainer, Mapping):
            return dict(trainer or {})
        if not isinstance(trainer, self._lightning.Trainer):
            raise ConfigError(f"`trainer` is a {type(trainer).__name__}", hint="give a Trainer, or its arguments")
        if trainer.lightning_module is not None:
            hint = "make the evaluator before the Trainer's first `fit`, or give it a new Trainer"
            raise ConfigError("the Trainer has run already, and would go on from where it stopped", hint=hint)
        return _copied(trainer)

    def _trainer(self, **limits: int) -> Any:
        if isinstance(self._template, dict):
            callbacks = copy.deepcopy(self._template.get("callbacks"))  # early stopping must not remember the last call
            options = {**self._template, **limits, "callbacks": callbacks, "num_sanity_val_steps": 0}
            return self._lightning.Trainer(**options)
        trainer = _copied(self._template)
        trainer.num_sanity_val_steps = 0
        if limits:
            trainer.fit_loop.max_epochs = limits["max_epochs"]
            trainer.fit_loop.epoch_loop.max_steps = limits["max_steps"]
        return trainer


def _copied(trainer: Any) -> Any:
    """All copies write to the same loggers."""
    return copy.deepcopy(trainer, {id(logger): logger for logger in trainer.loggers})


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
