"""The evaluator: lets a tool, such as a pruner, drive and watch training that it did not write."""

from __future__ import annotations

import contextlib
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pipeline.errors import ConfigError

if TYPE_CHECKING:
    import torch
    from torch import Tensor
    from torch.utils.hooks import RemovableHandle

Chore = Callable[[], object]


class Hook(ABC):
    """`factory` is given the hook's `buffer`, a list, and returns the callback that fills it."""

    def __init__(self, target: Any, name: str, factory: Callable[[list[Any]], Callable[..., Any]]) -> None:
        self.target, self.name, self.factory = target, name, factory
        self.buffer: list[Any] = []
        self._handle: RemovableHandle | None = None

    def register(self) -> None:
        if self._handle is not None:
            warnings.warn(f"the hook '{self.name}' is registered already", stacklevel=3)
        else:
            self._handle = self._attach(self.factory(self.buffer))

    def remove(self) -> None:
        if self._handle is not None:
            self._handle.remove()
        self._handle, self.buffer = None, []

    @abstractmethod
    def _attach(self, callback: Callable[..., Any]) -> Any: ...


class TensorHook(Hook):
    """On a tensor. The callback gets its gradient."""

    def _attach(self, callback: Callable[..., Any]) -> Any:
        return self.target.register_hook(callback)


class ForwardHook(Hook):
    """On a module. The callback gets the module, its inputs and its output."""

    def _attach(self, callback: Callable[..., Any]) -> Any:
        return self.target.register_forward_hook(callback)


class BackwardHook(Hook):
    """On a module. The callback gets the module, and the gradients of its inputs and of its outputs."""

    def _attach(self, callback: Callable[..., Any]) -> Any:
        return self.target.register_full_backward_hook(callback)


class Evaluator(ABC):
    """A step runs: forward, loss patches, backward, before-tasks, weight update, after-tasks.

    Each call of `train` or `finetune` starts with fresh optimizers and schedulers, made from their recipes.
    """

    def __init__(self) -> None:
        self._model: torch.nn.Module | None = None
        self._names: Mapping[str, str] = {}
        self._hooks: list[Hook] = []
        self._patches: list[Callable[[Tensor], Tensor]] = []
        self._before: list[Chore] = []
        self._after: list[Chore] = []

    @property
    def model(self) -> torch.nn.Module:
        if self._model is None:
            raise ConfigError("no model is bound", hint="call bind_model(model) first")
        return self._model

    def bind_model(self, model: torch.nn.Module, param_names_map: Mapping[str, str] | None = None) -> None:
        """Train this model from now on. The map gives the new name of each parameter that was renamed."""
        self.unbind_model()
        self._check_binding(model, param_names_map or {})
        self._model, self._names = model, dict(param_names_map or {})

    def unbind_model(self) -> None:
        self.revert_loss()
        self.revert_optimizer_step()
        self.remove_all_hooks()
        self._model = None

    def patch_loss(self, patch: Callable[[Tensor], Tensor]) -> None:
        """Differentiate `patch(loss)` instead of the mean loss. Later patches get what earlier ones return."""
        _ = self.model
        self._patches.append(patch)

    def revert_loss(self) -> None:
        self._patches = []

    def patch_optimizer_step(self, before: Sequence[Chore] = (), after: Sequence[Chore] = ()) -> None:
        """Call these around each step of the first optimizer."""
        _ = self.model
        self._before += before
        self._after += after

    def revert_optimizer_step(self) -> None:
        self._before, self._after = [], []

    def register_hooks(self, hooks: Iterable[Hook]) -> None:
        for hook in hooks:
            hook.register()
            if hook not in self._hooks:
                self._hooks.append(hook)

    def get_all_hooks(self) -> list[Hook]:
        return list(self._hooks)

    def remove_all_hooks(self) -> None:
        """Their buffers start afresh. Patches stay."""
        for hook in self._hooks:
            hook.remove()
        self._hooks = []

    def train(self, max_steps: int | None = None, max_epochs: int | None = None) -> None:
        """Train until a limit is reached. Giving either sets aside both of the configured ones."""
        if any(limit is not None and limit < 1 for limit in (max_steps, max_epochs)):
            raise ConfigError("max_steps and max_epochs are at least 1", hint="leave out the one that is no limit")
        self._train(self.model, max_steps, max_epochs)

    def finetune(self) -> None:
        """Train to the configured limits."""
        self.train()

    @property
    @abstractmethod
    def can_evaluate(self) -> bool:
        """Whether there is anything for `evaluate` to run."""

    def evaluate(self) -> float | tuple[float, dict[str, Any]]:
        """A number; or, where there are several metrics, the one named `default` and all of them."""
        metrics = self._evaluate(self.model)
        if not isinstance(metrics, Mapping):
            return float(metrics)
        if "default" not in metrics:
            hint = f"name one of them `default`; they are: {', '.join(metrics)}"
            raise ConfigError("the evaluation does not say which metric counts", hint=hint)
        return float(metrics["default"]), dict(metrics)

    @abstractmethod
    def get_dummy_input(self) -> Any:
        """An input of the model, for tracing."""

    def _check_binding(self, model: torch.nn.Module, names: Mapping[str, str]) -> None:  # noqa: B027
        """Raise `ConfigError` if the optimizers cannot be made for this model."""

    @abstractmethod
    def _train(self, model: torch.nn.Module, max_steps: int | None, max_epochs: int | None) -> None: ...

    @abstractmethod
    def _evaluate(self, model: torch.nn.Module) -> Any: ...

    def _patched(self, loss: Tensor) -> Tensor:
        for patch in self._patches:
            loss = patch(loss)
        return loss

    @contextlib.contextmanager
    def _around(self, optimizer: torch.optim.Optimizer) -> Iterator[None]:
        def do(chores: list[Chore]) -> None:
            for chore in chores:
                chore()

        def before(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
            if closure is None:
                return do(self._before)

            # Lightning runs the forward and backward passes inside the step, so the tasks must wait for them.
            def after_backward() -> Any:
                loss = closure()
                do(self._before)
                return loss

            return args[:1], {**kwargs, "closure": after_backward}

        with optimizer.register_step_pre_hook(before), optimizer.register_step_post_hook(lambda *_: do(self._after)):
            yield
