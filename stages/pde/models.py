"""The models for fields on regular grids, described without importing torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import Field, NonNegativeInt, PositiveInt

from pipeline import ConfigError, Model, Spec
from stages.tensors.channels import CHANNEL, channels_of
from stages.tokenize import TOKEN
from stages.trained.outputs import Outputs

if TYPE_CHECKING:
    import torch


class _GridModel(Model):
    any_resolution: ClassVar[bool] = True

    periodic: bool = False
    """Whether the domain wraps round, along every axis."""

    def _sides(self, spec: Spec) -> dict[str, int]:
        """The grid that the task has found, which must be one that convolutions can take."""
        grid, name = list(spec.extras["grid"]), type(self).__name__
        if any(dim.endswith(TOKEN) for dim in grid):
            raise ConfigError(f"{name} takes a whole grid, not tokens", hint="leave `tokenize` out", field="input")
        if not 1 <= len(grid) <= 3:
            hint = "on fetch, give all variables' axes of space the same `dims`, and name any other `channel`"
            raise ConfigError(f"{name} takes a grid of 1 to 3 axes, not {grid}", hint=hint, field="model")
        return {dim: spec.extras["layouts"][spec.targets[0]][dim] for dim in grid}


class _Surrogate(_GridModel):
    """A network that steps fields on for `forecast`, or maps some fields to others for `supervised`."""

    gives: ClassVar[Outputs] = ()

    def check(self, spec: Spec) -> None:
        if not {"grid", "layouts", "targets"} <= spec.extras.keys():
            raise ConfigError(f"{type(self).__name__} serves the tasks `forecast` and `supervised`", field="model")
        sides = self._sides(spec)
        for name in () if _steps(spec) else spec.variables:
            dims = list(spec.extras["layouts"][name])
            # Folded into channels, such a field would train without a word, and lose all sense of place.
            if len(set(dims) - {CHANNEL}) >= len(sides) and not set(dims) & set(sides):
                raise ConfigError(
                    f"the input '{name}' lies on {dims}, and the targets on {list(sides)}",
                    hint="give their axes of space the same names, with `dims` on fetch",
                    field="task.inputs",
                )
        self._check_grid(sides)

    def build(self, spec: Spec) -> torch.nn.Module:
        from stages.pde.networks import wiring

        sides = self._sides(spec)
        grid = list(sides.values())
        if _steps(spec):
            history, channels = spec.shape[:2]
            network = self._network(history * channels + spec.extras.get("context", 0), channels, grid)
            return wiring.Stepping(network, spec.extras.get("change", [1.0] * channels))
        inputs, targets = ([spec.extras["layouts"][name] for name in own] for own in (spec.variables, spec.targets))
        given, wanted = (sum(channels_of(layout, list(sides)) for layout in own) for own in (inputs, targets))
        return wiring.Mapping(self._network(given, wanted, grid), inputs, targets, sides)

    def _check_grid(self, sides: dict[str, int]) -> None:
        raise NotImplementedError

    def _network(self, given: int, wanted: int, grid: list[int]) -> torch.nn.Module:
        raise NotImplementedError


class FNO(_Surrogate):
    """A Fourier neural operator in 1 to 3 dimensions, for `forecast` and `supervised`. It takes any resolution."""

    modes: PositiveInt | Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = 12
    """Wavenumbers below this are kept, as far as the grid has them. One number, or one an axis."""
    width: PositiveInt = 32
    depth: PositiveInt = 4

    def _check_grid(self, sides: dict[str, int]) -> None:
        if isinstance(self.modes, tuple) and len(self.modes) != len(sides):
            message = f"`modes` has {len(self.modes)} numbers for the axes {list(sides)}"
            raise ConfigError(message, hint="give one number, or one an axis", field="model.modes")

    def _network(self, given: int, wanted: int, grid: list[int]) -> torch.nn.Module:
        from stages.pde.networks.fourier import FourierOperator

        modes = self.modes if isinstance(self.modes, tuple) else [self.modes] * len(grid)
        return FourierOperator(given, wanted, grid, modes, self.width, self.depth, self.periodic)


class UNet(_Surrogate):
    """A U-Net in 1 to 3 dimensions, for `forecast` and `supervised`. Other resolutions are resampled to its own."""

    width: PositiveInt = 32
    """Channels at the finest level. Each level below has twice as many."""
    depth: PositiveInt = 3
    """How often the grid is halved."""

    def _check_grid(self, sides: dict[str, int]) -> None:
        for dim, length in sides.items():
            if length < 2**self.depth:
                message = f"the {length} cells of '{dim}' cannot be halved {self.depth} times"
                raise ConfigError(message, hint="lower `depth`", field="model.depth")

    def _network(self, given: int, wanted: int, grid: list[int]) -> torch.nn.Module:
        from stages.pde.networks.unet import UNetwork

        return UNetwork(given, wanted, grid, self.width, self.depth, self.periodic)


class Autoencoder(_GridModel):
    """A convolutional autoencoder in 1 to 3 dimensions, for `autoencode`. The defaults are LFDM's blocks."""

    width: PositiveInt = 64
    """Channels at the full resolution. Each halving doubles them."""
    depth: PositiveInt = 2
    """How often the grid is halved."""
    blocks: NonNegativeInt = 6
    """Residual blocks at the start of the decoder."""
    latent_channels: PositiveInt | None = None
    """Narrow the latents to this many channels. Without it they have `width * 2**depth`, and seldom compress."""
    shortcut: bool = False
    """Add a linear map beside the encoder and the decoder, with which short runs get much further."""

    def check(self, spec: Spec) -> None:
        if "layouts" not in spec.extras or "targets" in spec.extras:
            raise ConfigError("Autoencoder serves the task `autoencode`", field="model")
        for dim, length in self._sides(spec).items():
            if length % 2**self.depth:
                message = f"the {length} cells of '{dim}' cannot be halved {self.depth} times"
                hint = f"lower `depth`, or `select` a multiple of {2**self.depth} cells"
                raise ConfigError(message, hint=hint, field="model.depth")

    def latent_shape(self, spec: Spec) -> tuple[int, ...]:
        """`(channel, *grid)` of one frame's latents."""
        return self.latent_channels or self.width * 2**self.depth, *(n // 2**self.depth for n in spec.shape[1:])

    def build(self, spec: Spec) -> torch.nn.Module:
        from stages.pde.networks.autoencoder import ConvolutionalAutoencoder
        from stages.pde.networks.layers import Layers

        layers = Layers(len(spec.shape) - 1, self.periodic)
        return ConvolutionalAutoencoder(
            layers, spec.shape[0], self.width, self.depth, self.blocks, self.latent_channels, self.shortcut
        )


def _steps(spec: Spec) -> bool:
    return list(spec.axes[:2]) == ["history", CHANNEL]
