"""The model `multi_field_transformer`, described without importing torch."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field, PositiveInt, model_validator

from pipeline import ConfigError, Model, Role, Spec, limits, suggest
from stages.arguments.options import Options, ShareBelowOne, check_heads
from stages.trained.outputs import Outputs
from stages.weather.fields import INFO_WIDTH, layouts

if TYPE_CHECKING:
    import torch

_MOST_TOKENS = 50_000
Width = Annotated[limits.Width, Field(gt=INFO_WIDTH)]


class Branch(Options):
    """One field's own part of the network."""

    width: Width | None = None
    attends: tuple[str, ...] | None = None
    """The other fields that it looks at. By default a target looks at all, and any other field at none."""


class MultiFieldTransformer(Model):
    """A transformer for each field, coupled by cross-attention, and an ensemble of heads; for `masked_tokens`.

    It predicts the departure from a first guess, which is interpolated between the nearest known steps.
    """

    width: Width = 128
    """Of a token's embedding, of which 16 are for its info."""
    encoder: limits.LayersOrZero = 2
    """Layers over all tokens."""
    decoder: limits.LayersOrZero = 2
    """Layers over the tokens to predict, which look back at the encoders."""
    heads: PositiveInt = 4
    """Of attention."""
    dropout: ShareBelowOne = 0.0
    members: limits.Width = 16
    tail: limits.LayersOrZero = 0
    """Hidden layers in each member's head."""
    reach: limits.LayersOrZero = 4
    """A token is embedded with its differences to this many steps before and after it."""
    fields: Annotated[dict[str, Branch], Role.UNORDERED] = Field(default_factory=dict)
    """What differs, by field."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        widths = {"width": self.width, **{f"fields.{name}.width": own.width for name, own in self.fields.items()}}
        for field, width in widths.items():
            check_heads(width or self.width, self.heads, field)
        return self

    def width_of(self, name: str) -> int:
        return self.fields.get(name, Branch()).width or self.width

    def attended_by(self, name: str, spec: Spec) -> list[str]:
        given = self.fields.get(name, Branch()).attends
        chosen = (spec.variables if name in spec.targets else ()) if given is None else given
        return [other for other in spec.variables if other in chosen and other != name]

    @property
    def gives(self) -> Outputs:
        return ("members",) if self.members > 1 else ()

    def check(self, spec: Spec) -> None:
        if "fields" not in spec.extras:
            raise ConfigError("multi_field_transformer takes the input of the `masked_tokens` task", field="model")
        for owner, branch in self.fields.items():
            for name in (owner, *(branch.attends or ())):
                if name not in spec.variables:
                    hint = suggest(name, spec.variables, "fields")
                    raise ConfigError(f"the task has no field '{name}'", hint=hint, field=f"model.fields.{owner}")
        heard = set(spec.targets)
        for _ in range(self.encoder + bool(self.decoder)):  # each layer carries news one field further
            heard |= {other for name in heard for other in self.attended_by(name, spec)}
        for name, layout in layouts(spec).items():
            if name not in heard:
                hint = "add it to a target's `attends`, or take it out of the task's `fields`"
                raise ConfigError(f"no prediction could depend on '{name}'", hint=hint, field="model")
            if (count := len(layout.levels) * math.prod(layout.counts)) > _MOST_TOKENS:
                message = f"multi_field_transformer would attend over {count:,} tokens of '{name}'"
                raise ConfigError(message, hint="give the task a `crop`, or a larger `token`", field="task")

    def build(self, spec: Spec) -> torch.nn.Module:
        from stages.weather.network import Network, Sizes

        widths = [self.width_of(name) for name in spec.variables]
        attended = [self.attended_by(name, spec) for name in spec.variables]
        sizes = Sizes(self.encoder, self.decoder, self.heads, self.dropout, self.members, self.tail, self.reach)
        return Network(spec, widths, attended, sizes)
