"""Activation checkpointing: some blocks keep only their inputs, and run again in the backward pass."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pipeline.errors import ConfigError
from pipeline.training import tuning

_FIELD = "activation_checkpointing"
_LISTS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
Buffers = list[tuple[nn.Module, str, Tensor]]


@contextlib.contextmanager
def recomputed(model: nn.Module, patterns: bool | Sequence[str]) -> Iterator[None]:
    """Inside the block, the layers that the patterns name are checkpointed; with `True`, the model's blocks.

    The model's classes, names and results stay as they are.
    """
    layers = {name: layer for name, layer in model.named_modules() if name and _can_run(layer)}
    if isinstance(patterns, bool):
        names = [name for name, layer in layers.items() if _is_block(layer, model.get_submodule(_parent(name)))]
    else:
        names = tuning.matching(patterns, layers, _FIELD, "layers")
    if not names:
        hint = f"name its layers, as in `{_FIELD}: [encoder, decoder]`"
        raise ConfigError("the model has no list of blocks to run again", hint=hint, field=_FIELD)
    outermost = [layers[name] for name in names if not any(name.startswith(f"{other}.") for other in names)]
    with contextlib.ExitStack() as stack:
        for layer in outermost:
            stack.enter_context(_checkpointed(layer))
        yield


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _can_run(layer: nn.Module) -> bool:
    return type(layer).forward is not nn.Module.forward


def _is_block(layer: nn.Module, parent: nn.Module) -> bool:
    """One of torch's single layers has no inner results to spare."""
    is_single = type(layer).__module__.startswith("torch.") and not any(True for _ in layer.children())
    return isinstance(parent, _LISTS) and not is_single and any(True for _ in layer.parameters())


@contextlib.contextmanager
def _checkpointed(layer: nn.Module) -> Iterator[None]:
    own = vars(layer).get("forward")  # shared batch norm has put one there
    has_state = any(True for _ in layer.buffers())
    # torch.compile cannot follow the exchange of buffers.
    run = torch.compiler.disable(_with_state) if has_state else _without_state
    vars(layer)["forward"] = partial(run, layer, layer.forward)
    try:
        yield
    finally:
        del vars(layer)["forward"]
        vars(layer).update({"forward": own} if own else {})


def _without_state(layer: nn.Module, forward: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    return _checkpoint(layer, forward, arguments, named)


def _with_state(layer: nn.Module, forward: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    """The second run gets copies of the buffers as the first found them, so batch norm counts each batch once."""
    if not torch.is_grad_enabled():
        return forward(*arguments, **named)
    before = [(part, name, own.clone()) for part in layer.modules() for name, own in part.named_buffers(recurse=False)]
    contexts = contextlib.nullcontext(), _Replaced(before)
    return _checkpoint(layer, forward, arguments, named, context_fn=lambda: contexts)


def _checkpoint(
    layer: nn.Module, forward: Callable[..., Any], arguments: Sequence[Any], named: Mapping[str, Any], **options: Any
) -> Any:
    """torch replays a GPU's random numbers only if it finds a tensor of that GPU among the positional arguments.

    So the named ones are passed by position too, and a parameter stands in for tensors that lie inside objects.
    """
    count, names = len(arguments), list(named)

    def run(_: Tensor | None, *values: Any) -> Any:
        return forward(*values[:count], **dict(zip(names, values[count:], strict=True)))

    parameter = next(layer.parameters(), None)
    return checkpoint(run, parameter, *arguments, *named.values(), use_reentrant=False, **options)


class _Replaced:
    """Puts copies in the place of some buffers. Training on forces enters it once for each derivative."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._displaced: Buffers = []

    def __enter__(self) -> None:
        self._displaced = [(part, name, part.get_buffer(name)) for part, name, _ in self._buffers]
        for part, name, values in self._buffers:
            setattr(part, name, values.clone())

    def __exit__(self, *_: object) -> None:
        for part, name, values in self._displaced:
            setattr(part, name, values)
