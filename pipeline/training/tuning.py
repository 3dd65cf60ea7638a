"""Fine-tuning: which weights a run starts with, which of them it trains, and at what rates.

Parameters are chosen by their names in `state_dict()`. A pattern is a shell's, such as `blocks.*.bias`, and the name
of a layer stands for all that lies in it.
"""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

from pipeline import limits
from pipeline.errors import ConfigError, suggest

if TYPE_CHECKING:
    import torch
    from torch import Tensor

Patterns = Annotated[tuple[str, ...], Field(min_length=1)]
Groups = dict[str, dict[str, bool | float | tuple[float, ...]]]
"""By pattern, the arguments of the optimizer that differ for those parameters."""

_WRAPPER_PREFIXES = ("module.", "_orig_mod.")  # what DDP and torch.compile put before every name
_WRAPPED_LAYER = ".base_layer."  # what LoRA puts into the names of a layer that it adapts
_MOST_LISTED = 6


class Init(BaseModel):
    """Which of the weights of `init_from` go where. What is left out keeps its fresh values, and is listed."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    rename: dict[str, str] = Field(default_factory=dict)
    """Parts of the stored names, and what replaces them, in this order. `^` stands for a name's start:
    `{"^": backbone., fc.: head.}`."""
    only: Patterns | None = None
    """Load just these of the model's tensors."""
    skip: tuple[str, ...] = ()
    """Load all but these, such as a new head."""
    strict: bool = True
    """False leaves out whatever is missing or has another shape, rather than refusing it."""

    @property
    def loads_all(self) -> bool:
        return self.strict and not self.only and not self.skip


class LoRA(BaseModel):
    """Trains a low-rank change to some layers, with peft. It is merged into their weights when the run ends.

    Besides these adapters, only what `init_from` did not load is trained, and what `train` names.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    layers: Patterns
    """The linear, convolutional and embedding layers to adapt, such as `"*.query"`."""
    rank: limits.Width = 8
    alpha: PositiveInt | None = None
    """The change is scaled by `alpha / rank`; by default by 1."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    train: tuple[str, ...] = ()
    """Further parameters to train in full."""


@dataclass(frozen=True)
class Leftovers:
    not_loaded: list[str]
    """The model's tensors that keep their fresh values."""
    unused: list[str]
    """The stored tensors that went nowhere."""

    def __str__(self) -> str:
        parts = [f"did not load {_listed(self.not_loaded)}"] if self.not_loaded else []
        parts += [f"did not use the stored {_listed(self.unused)}"] if self.unused else []
        return f"init_from {', and '.join(parts)}" if parts else ""


def load(module: torch.nn.Module, stored: Mapping[str, Tensor], init: Init | None, source: str) -> Leftovers:
    """Without `init`, the stored tensors must be exactly the model's."""
    import torch

    own, rules = module.state_dict(), init or Init()
    stored = _renamed(_unwrapped(stored, own), rules.rename, own)
    chosen = matching(rules.only, own, "init.only") if rules.only else list(own)
    skipped = set(matching(rules.skip, own, "init.skip"))
    chosen = [name for name in chosen if name not in skipped]
    # Batch norm's counter is absent from many published files, and changes no result.
    missing = [name for name in chosen if name not in stored and not name.endswith("num_batches_tracked")]
    reshaped = [
        name
        for name in chosen
        if name in stored and not torch.nn.parameter.is_lazy(own[name]) and stored[name].shape != own[name].shape
    ]
    loaded = {name: stored[name] for name in chosen if name in stored and name not in reshaped}
    unknown = [name for name in stored if name not in own]
    if not loaded or (rules.strict and (missing or reshaped)) or (init is None and unknown):
        faults = [f"Missing keys: {_listed(missing)}."] if missing else []
        faults += [f"Stored keys that the model lacks: {_listed(unknown)}."] if unknown else []
        faults += [f"{n} is stored as {tuple(stored[n].shape)}, not {tuple(own[n].shape)}." for n in reshaped[:3]]
        raise ConfigError(
            f"the weights in {source} do not fit the model: {' '.join(faults) or '`init` leaves nothing to load.'}",
            hint="build the model as it was trained; or load a part, as in `init: {skip: [head], rename: {old: new}}`",
            field="init" if init else "init_from",
        )
    module.load_state_dict(loaded, strict=False)
    fresh = [name for name in own if name not in loaded and not name.endswith("num_batches_tracked")]
    return Leftovers(fresh, [name for name in stored if name not in loaded])


def add_adapters(module: torch.nn.Module, lora: LoRA, fresh: Collection[str]) -> Callable[[], object]:
    """Changes the module in place. Returns the function that merges the adapters and makes it plain again."""
    import torch

    try:
        import peft
    except ImportError as error:
        raise ConfigError("LoRA needs peft", hint="pip install 'chunkline[finetune]'", field="lora") from error

    nn, layers = torch.nn, dict(module.named_modules())
    kinds = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding, nn.MultiheadAttention)
    # torch's attention reads the weight of its last layer without calling it, so it is adapted as a whole.
    inner = {f"{name}.out_proj" for name, layer in layers.items() if isinstance(layer, nn.MultiheadAttention)}
    adaptable = [name for name, layer in layers.items() if name and isinstance(layer, kinds) and name not in inner]
    adapted = matching(lora.layers, adaptable, "lora.layers", "layers that can be adapted")
    parameters = dict(module.named_parameters())
    names = [*fresh, *matching(lora.train, parameters, "lora.train")]
    trained = [parameters[name] for name in names if name in parameters and parameters[name].requires_grad]
    # Given a list, peft would also take every layer whose name merely ends in one of these.
    exactly = "|".join(name.replace(".", r"\.") for name in adapted)
    config = peft.LoraConfig(
        r=lora.rank, lora_alpha=lora.alpha or lora.rank, lora_dropout=lora.dropout, target_modules=exactly
    )
    tuner = peft.LoraModel(module, config, "default")
    for parameter in trained:
        parameter.requires_grad_(True)
    _hold_statistics(module, [parameter for parameter in module.parameters() if not parameter.requires_grad])
    merge: Callable[[], object] = tuner.merge_and_unload
    return merge


def freeze(module: torch.nn.Module, patterns: Sequence[str]) -> None:
    parameters = parameters_of(module)
    frozen = [parameters[name].requires_grad_(False) for name in matching(patterns, parameters, "freeze")]
    _hold_statistics(module, frozen)


def grouped(module: torch.nn.Module, given: list[Any], groups: Groups) -> list[dict[str, Any]]:
    """An optimizer's parameters, or torch's groups of them, divided further by the patterns that each matches.

    Where several match, all apply, and the later one wins. Those that match none come first.
    """
    names = {id(parameter): name for name, parameter in reversed(parameters_of(module).items())}
    found = []
    for group in given if given and isinstance(given[0], dict) else [{"params": given}]:
        members: dict[tuple[str, ...], list[Tensor]] = {}
        for parameter in group["params"]:
            patterns = tuple(pattern for pattern in groups if matches(names.get(id(parameter), ""), pattern))
            members.setdefault(patterns, []).append(parameter)
        for patterns in sorted(members, key=bool):
            changes = {key: value for pattern in patterns for key, value in groups[pattern].items()}
            found.append({**group, **changes, "params": members[patterns]})
    return found


def parameters_of(module: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    """By the names that they have without LoRA. A tied parameter is there under each of its names."""
    named = module.named_parameters(remove_duplicate=False)
    return {name.replace(_WRAPPED_LAYER, "."): parameter for name, parameter in named}


def matching(patterns: Iterable[str], names: Collection[str], field: str, kind: str = "names") -> list[str]:
    """The names that any pattern matches. A pattern that matches none is surely a mistake."""
    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            layers = {name.rpartition(".")[0] or name for name in names} if kind == "names" else names
            hint = suggest(pattern, sorted(layers), f"model's {kind}")
            raise ConfigError(f"'{pattern}' matches none of the model's {kind}", hint=hint, field=field)
    return [name for name in names if any(matches(name, pattern) for pattern in patterns)]


def matches(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f"{pattern}.*")


def _unwrapped(stored: Mapping[str, Tensor], own: Collection[str]) -> dict[str, Tensor]:
    # A safetensors file may hold the tensors of other models, under names with a slash.
    found = {name: tensor for name, tensor in stored.items() if name in own or "/" not in name}
    for prefix in (*_WRAPPER_PREFIXES, _WRAPPER_PREFIXES[0]):  # either may wrap the other
        if all(name.startswith(prefix) for name in found) and not found.keys() & set(own):
            found = {name.removeprefix(prefix): tensor for name, tensor in found.items()}
    return found


def _renamed(stored: dict[str, Tensor], rename: Mapping[str, str], own: Collection[str]) -> dict[str, Tensor]:
    for old, new in rename.items():
        if not any(old in f"^{name}" for name in stored):
            hint = f"they are {_listed(list(stored))}; the model's are {_listed(list(own))}"
            raise ConfigError(f"no stored name has '{old}' in it", hint=hint, field="init.rename")
        renamed: dict[str, Tensor] = {}
        for name, tensor in stored.items():
            changed = f"^{name}".replace(old, new).removeprefix("^")
            if changed in renamed:
                message = f"renaming '{old}' to '{new}' gives two tensors the name '{changed}'"
                raise ConfigError(message, hint="rename a longer part", field="init.rename")
            renamed[changed] = tensor
        stored = renamed
    return stored


def _hold_statistics(module: torch.nn.Module, frozen: Iterable[Tensor]) -> None:
    """A frozen batch norm keeps its running statistics too. Otherwise what it computes would still drift."""
    identities = set(map(id, frozen))
    for layer in module.modules():
        own = [id(parameter) for parameter in layer.parameters(recurse=False)]
        if getattr(layer, "track_running_stats", False) and own and identities.issuperset(own):
            layer.register_forward_pre_hook(_evaluate)


def _evaluate(layer: torch.nn.Module, inputs: Any) -> None:
    layer.training = False


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more
