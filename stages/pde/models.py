"""The models for fields on regular grids, described without importing torch."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field

from pipeline import ConfigError, Geometry, Model, Spec, limits, suggest
from stages.tensors.ports import FieldModel, Ports

if TYPE_CHECKING:
    import torch


class _GridModel(Model):
    any_resolution: ClassVar[bool] = True

    periodic: bool | tuple[str, ...] = False
    """Whether the domain wraps round: along every axis, or along those named, such as `[lon]`."""

    def _wraps(self, sides: Collection[str]) -> tuple[bool, ...]:
        if isinstance(self.periodic, bool):
            return (self.periodic,) * len(sides)
        return tuple(axis in self.periodic for axis in sides)

    def _check_periodic(self, sides: Collection[str], spec: Spec) -> None:
        if isinstance(self.periodic, tuple) and (unknown := [axis for axis in self.periodic if axis not in sides]):
            hint = suggest(unknown[0], sides, "grid's axes")
            raise ConfigError(f"there is no axis '{unknown[0]}'", hint=hint, field="model.periodic")
        geometry = Geometry.of(spec)
        for axis, wraps in zip(sides, self._wraps(sides), strict=True):
            if wraps and geometry and geometry.crop.get(axis, math.inf) < geometry.grid.get(axis, 0):
                hint = "leave it out of `periodic`: crops and tiles run on round a periodic axis by themselves"
                raise ConfigError(f"a crop of '{axis}' does not wrap round", hint=hint, field="model.periodic")


class _Surrogate(_GridModel, FieldModel):
    def check(self, spec: Spec) -> None:
        ports = Ports.of(spec)
        ports.check_plain_grid(type(self).__name__)
        super().check(spec)
        self._check_periodic(ports.sides, spec)
        self._check_grid(ports.sides)

    def _check_grid(self, sides: dict[str, int]) -> None:
        raise NotImplementedError


class FNO(_Surrogate):
    """A Fourier neural operator in 1 to 3 dimensions. It takes any resolution."""

    modes: limits.Width | Annotated[tuple[limits.Width, ...], Field(min_length=1)] = 12
    """Wavenumbers below this are kept, as far as the grid has them. One number, or one an axis."""
    width: limits.Width = 32
    depth: limits.Layers = 4

    def _check_grid(self, sides: dict[str, int]) -> None:
        if isinstance(self.modes, tuple) and len(self.modes) != len(sides):
            message = f"`modes` has {len(self.modes)} numbers for the axes {list(sides)}"
            raise ConfigError(message, hint="give one number, or one an axis", field="model.modes")

    def network(self, given: int, wanted: int, sides: dict[str, int], spec: Spec) -> torch.nn.Module:
        from stages.pde.networks.fourier import FourierOperator

        modes = self.modes if isinstance(self.modes, tuple) else [self.modes] * len(sides)
        return FourierOperator(given, wanted, list(sides.values()), modes, self.width, self.depth, self._wraps(sides))


class UNet(_Surrogate):
    """A U-Net in 1 to 3 dimensions. Other resolutions are resampled to its own; trained on crops, it takes any size."""

    width: limits.Width = 32
    """Channels at the finest level. Each level below has twice as many."""
    depth: limits.Layers = 3
    """How often the grid is halved."""
    norm: Literal["group", "none"] = "group"
    """Group norm takes statistics of the whole sample. Without it, tiles that overlap enough equal the whole grid."""

    def takes_any_extent(self, spec: Spec) -> bool:
        geometry = Geometry.of(spec)
        return bool(geometry and geometry.crop)

    def _check_grid(self, sides: dict[str, int]) -> None:
        for dim, length in sides.items():
            if length < 2**self.depth:
                message = f"the {length} cells of '{dim}' cannot be halved {self.depth} times"
                raise ConfigError(message, hint="lower `depth`", field="model.depth")

    def network(self, given: int, wanted: int, sides: dict[str, int], spec: Spec) -> torch.nn.Module:
        from stages.pde.networks.layers import Layers
        from stages.pde.networks.unet import UNetwork

        layers = Layers(len(sides), self._wraps(sides))
        grid = None if self.takes_any_extent(spec) else list(sides.values())
        return UNetwork(given, wanted, grid, self.width, self.depth, layers, normalized=self.norm == "group")


class Autoencoder(_GridModel):
    """A convolutional autoencoder in 1 to 3 dimensions, for `autoencode`. The defaults are LFDM's blocks."""

    width: limits.Width = 64
    """Channels at the full resolution. Each halving doubles them."""
    depth: limits.Layers = 2
    """How often the grid is halved."""
    blocks: limits.LayersOrZero = 6
    """Residual blocks at the start of the decoder."""
    latent_channels: limits.Width | None = None
    """Narrow the latents to this many channels. Without it they have `width * 2**depth`, and seldom compress."""
    shortcut: bool = False
    """Add a linear map beside the encoder and the decoder, with which short runs get much further."""

    def check(self, spec: Spec) -> None:
        if "layouts" not in spec.extras or "targets" in spec.extras:
            raise ConfigError("Autoencoder serves the task `autoencode`", field="model")
        ports = Ports.of(spec)
        ports.check_plain_grid(type(self).__name__)
        self._check_periodic(ports.sides, spec)
        for dim, length in ports.sides.items():
            if length % 2**self.depth:
                message = f"the {length} cells of '{dim}' cannot be halved {self.depth} times"
                hint = f"lower `depth`, or `select` a multiple of {2**self.depth} cells"
                raise ConfigError(message, hint=hint, field="model.depth")

    def latent_shape(self, spec: Spec) -> tuple[int, ...]:
        """`(channel, *grid)` of one frame's latents."""
        factor = 2**self.depth
        sides = [length // factor for length in Ports.of(spec).sides.values()]
        return self.latent_channels or self.width * factor, *sides

    def build(self, spec: Spec) -> torch.nn.Module:
        from stages.pde.networks.autoencoder import ConvolutionalAutoencoder
        from stages.pde.networks.layers import Layers

        grid = spec.extras["grid"]
        layers = Layers(len(grid), self._wraps(grid))
        return ConvolutionalAutoencoder(
            layers, spec.shape[0], self.width, self.depth, self.blocks, self.latent_channels, self.shortcut
        )
