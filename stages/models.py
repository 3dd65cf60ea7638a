"""The built-in models, described without importing torch."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Self

from pydantic import PositiveInt, model_validator

from pipeline import ConfigError, Model, Spec
from stages.arguments.options import ShareBelowOne, check_heads
from stages.tokenize import PATCH
from stages.trained.outputs import Outputs

if TYPE_CHECKING:
    import torch

_MOST_UNTOKENIZED_POINTS = 1024


class TokenTransformer(Model):
    """A transformer over a grid's tokens, for `forecast`. It predicts the change from the last step.

    On a small grid that was not tokenized, each point is a token.
    """

    width: PositiveInt = 64
    depth: PositiveInt = 2
    heads: PositiveInt = 4
    dropout: ShareBelowOne = 0.0
    members: PositiveInt = 1
    """With several it is an ensemble of heads, to be trained with a loss such as `kernel_crps`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_heads(self.width, self.heads, "width")
        return self

    @property
    def gives(self) -> Outputs:
        return ("members",) if self.members > 1 else ()

    def check(self, spec: Spec) -> None:
        if list(spec.axes[:2]) != ["history", "channel"]:
            raise ConfigError("token_transformer takes the input of the `forecast` task", field="model")
        points = math.prod(spec.shape[2:])
        if points > _MOST_UNTOKENIZED_POINTS and not any(axis.endswith(PATCH) for axis in spec.axes):
            message = f"token_transformer would attend over all {points:,} points of the grid"
            raise ConfigError(message, hint="put a `tokenize` stage before this one", field="input")

    def build(self, spec: Spec) -> torch.nn.Module:
        from stages.tensors.transformer import ChangeTransformer

        history, channels, *grid = spec.shape
        patch = math.prod(spec.sizes[axis] for axis in spec.axes if axis.endswith(PATCH))
        change = spec.extras.get("change", [1.0] * channels)
        context = spec.extras.get("context", 0)
        return ChangeTransformer(history, math.prod(grid) // patch, patch, change, context, **dict(self))
