"""The image classifiers, described without importing torch. The task gives their channels and classes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from pipeline import ConfigError, Model, Spec
from stages.arguments.options import ShareBelowOne
from stages.vision.layout import IMAGE_AXES

if TYPE_CHECKING:
    import torch

_WIDTHS = {
    0.5: (24, 48, 96, 192, 1024),
    1.0: (24, 116, 232, 464, 1024),
    1.5: (24, 176, 352, 704, 1024),
    2.0: (24, 244, 488, 976, 2048),
}


class _Classifier(Model):
    def check(self, spec: Spec) -> None:
        if tuple(spec.axes) != IMAGE_AXES or not spec.extras.get("stacked"):
            hint = "use the task `classify`, without `stack: false`"
            raise ConfigError(f"{type(self).__name__} takes one image, and gives classes", hint=hint, field="model")


class ShuffleNetV2(_Classifier):
    """ShuffleNetV2, optionally with squeeze-excitation and residual connections in its basic units."""

    scale: float = 0.5
    """Of the widths: 0.5, 1, 1.5 or 2."""
    units: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] = (3, 7, 3)
    """The basic units of each stage, after its downsampling unit."""
    se: bool = True
    residual: bool = True

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.scale not in _WIDTHS:
            raise ConfigError(f"there is no scale {self.scale:g}", hint="use 0.5, 1, 1.5 or 2", field="scale")
        return self

    def build(self, spec: Spec) -> torch.nn.Module:
        from stages.vision.networks import ShuffleNet

        classes = len(spec.extras["classes"])
        return ShuffleNet(spec.shape[0], classes, _WIDTHS[self.scale], self.units, self.se, self.residual)


class SmallCNN(_Classifier):
    """Blocks of a 3x3 convolution, 2x2 max pooling, batch norm and ReLU; then two linear layers."""

    widths: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (16, 32, 64)
    """The channels of each block."""
    hidden: PositiveInt = 64
    dropout: ShareBelowOne = 0.0

    def build(self, spec: Spec) -> torch.nn.Module:
        from stages.vision.networks import ConvNet

        return ConvNet(spec.shape, len(spec.extras["classes"]), **dict(self))
