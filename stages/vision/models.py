"""Networks that classify images or regress on them, described without importing torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field, model_validator

from pipeline import ConfigError, Spec, limits
from stages.arguments.options import ShareBelowOne
from stages.tensors.ports import ChannelModel, Ports

if TYPE_CHECKING:
    import torch

_WIDTHS = {
    0.5: (24, 48, 96, 192, 1024),
    1.0: (24, 116, 232, 464, 1024),
    1.5: (24, 176, 352, 704, 1024),
    2.0: (24, 244, 488, 976, 2048),
}


class _Classifier(ChannelModel):
    """From an image to a few numbers: a classifier's logits, or the targets of a regression."""

    def check(self, spec: Spec) -> None:
        ports = Ports.of(spec)
        if ports.wants_fields:
            message = f"{type(self).__name__} gives a few numbers for an image, and the task wants fields on its grid"
            hint = "use `unet`; or, in a task of your own, give their axes in `spec.extras['outputs']`"
            raise ConfigError(message, hint=hint, field="model")
        ports.check_plain_grid(type(self).__name__, range(2, 3))
        ports.check(spec)

    def build(self, spec: Spec) -> torch.nn.Module:
        ports = Ports.of(spec)
        network = self._network([ports.given, *ports.sides.values()], ports.wanted)
        return network if spec.extras.get("stacked") else ports.wired(network)  # `classify` gives it an image as it is

    def _network(self, shape: list[int], outputs: int) -> torch.nn.Module:
        raise NotImplementedError


class ShuffleNetV2(_Classifier):
    """ShuffleNetV2, optionally with squeeze-excitation and residual connections in its basic units."""

    scale: float = 0.5
    """Of the widths: 0.5, 1, 1.5 or 2."""
    units: tuple[limits.LayersOrZero, limits.LayersOrZero, limits.LayersOrZero] = (3, 7, 3)
    """The basic units of each stage, after its downsampling unit."""
    se: bool = True
    residual: bool = True

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.scale not in _WIDTHS:
            raise ConfigError(f"there is no scale {self.scale:g}", hint="use 0.5, 1, 1.5 or 2", field="scale")
        return self

    def _network(self, shape: list[int], outputs: int) -> torch.nn.Module:
        from stages.vision.networks import ShuffleNet

        return ShuffleNet(shape[0], outputs, _WIDTHS[self.scale], self.units, self.se, self.residual)


class SmallCNN(_Classifier):
    """Blocks of a 3x3 convolution, 2x2 max pooling, batch norm and ReLU; then two linear layers."""

    widths: Annotated[tuple[limits.Width, ...], Field(min_length=1)] = (16, 32, 64)
    """The channels of each block."""
    hidden: limits.Width = 64
    dropout: ShareBelowOne = 0.0

    def _network(self, shape: list[int], outputs: int) -> torch.nn.Module:
        from stages.vision.networks import ConvNet

        return ConvNet(shape, outputs, self.widths, self.hidden, self.dropout)
