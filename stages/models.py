"""The built-in models, described without importing torch."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, ClassVar, Self

from pydantic import PositiveInt, model_validator

from pipeline import ConfigError, Geometry, Mesh, Spec, limits
from stages.arguments.options import ShareBelowOne, check_heads
from stages.tensors.ports import FieldModel, Forecaster, Ports
from stages.tokenize import PATCH
from stages.trained.outputs import Outputs

if TYPE_CHECKING:
    import torch

_MOST_UNTOKENIZED_POINTS = 1024


class TokenTransformer(Forecaster):
    """A transformer over a grid's tokens. For `forecast`, it predicts the change from the last step.

    On a small grid that was not tokenized, each point is a token; give it `linear: true` there.
    """

    width: limits.Width = 64
    depth: limits.Layers = 2
    heads: PositiveInt = 4
    dropout: ShareBelowOne = 0.0
    members: limits.Width = 1
    """With several it is an ensemble of heads, to be trained with a loss such as `kernel_crps`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_heads(self.width, self.heads, "width")
        return self

    @property
    def gives(self) -> Outputs:
        return ("members",) if self.members > 1 else ()

    def check(self, spec: Spec) -> None:
        super().check(spec)
        ports = Ports.of(spec)
        if self.members > 1 and ports.form != "steps":
            raise ConfigError("only `forecast` takes an ensemble", hint="remove it", field="model.members")
        points = math.prod(ports.sides.values())
        if points > _MOST_UNTOKENIZED_POINTS and not any(axis.endswith(PATCH) for axis in ports.sides):
            message = f"token_transformer would attend over all {points:,} points of the grid"
            raise ConfigError(message, hint="put a `tokenize` stage before this one", field="input")

    def build_network(self, spec: Spec) -> torch.nn.Module:
        from stages.tensors.transformer import ChangeTransformer, FieldTransformer

        ports = Ports.of(spec)
        patch = math.prod(size for axis, size in ports.sides.items() if axis.endswith(PATCH))
        tokens = math.prod(ports.sides.values()) // patch
        layers = self.width, self.depth, self.heads, self.dropout
        if ports.form != "steps":
            return ports.wired(FieldTransformer(ports.given, ports.wanted, tokens, patch, *layers))
        history, channels = spec.shape[:2]
        change = spec.extras.get("change", [1.0] * channels)
        context, diagnostics = spec.extras.get("context", 0), ports.wanted - channels
        return ChangeTransformer(history, tokens, patch, change, context, *layers, self.members, diagnostics)


class GraphNetwork(FieldModel):
    """Encodes the points onto a coarser graph, passes messages on that, and decodes. It is plain torch.

    The graph's edges are the sides of a mesh's cells, or those of a regular grid's, which wrap round the globe. Points
    without cells, such as stations or a reduced Gaussian grid, are joined to their nearest neighbours on the sphere.
    """

    needs_mesh: ClassVar[bool] = True

    width: limits.Width = 32
    depth: limits.Layers = 4
    """Rounds of messages on the coarser graph."""
    coarsen: PositiveInt = 4
    """About so many points make one of its nodes."""
    neighbors: limits.Width = 6
    """Those of a point that has no cells."""
    tendencies: bool = True
    """In a forecast, show the earlier steps as differences to the last, and start out as persistence."""

    def check(self, spec: Spec) -> None:
        super().check(spec)
        if Geometry.displacing(spec):
            message = "the graph stays where it is, and `augment` moves the data"
            raise ConfigError(message, hint="keep only `noise` and `erase`", field="task.augment")

    def network(self, given: int, wanted: int, sides: dict[str, int], spec: Spec) -> torch.nn.Module:
        from stages.tensors.graphs import Graphs
        from stages.tensors.message_passing import EncodeProcessDecode

        graphs = Graphs.of(Mesh.of(spec), self.neighbors, self.coarsen)
        return EncodeProcessDecode(given, wanted, graphs, self.width, self.depth)
