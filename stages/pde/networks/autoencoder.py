"""The convolutional autoencoder."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from pipeline import ConfigError
from stages.pde.networks.layers import Layers, cosines


class ConvolutionalAutoencoder(nn.Module):
    """A stem and blocks that halve the grid; residual blocks; blocks that double it, and a linear output.

    A clip, `(batch, channel, frames, *grid)`, goes through it frame by frame, and its latents keep that axis.
    """

    def __init__(
        self, layers: Layers, channels: int, width: int, depth: int, blocks: int, latent: int | None, shortcut: bool
    ) -> None:
        super().__init__()
        widths, self.factor = [width * 2**level for level in range(depth + 1)], 2**depth

        def unit(given: int, wanted: int, size: int) -> list[nn.Module]:
            return [layers.conv(given, wanted, size), layers.batch_norm(wanted), nn.ReLU()]

        self.encoder = nn.Sequential(
            *unit(channels, width, 7),
            *(layer for a, b in itertools.pairwise(widths) for layer in (*unit(a, b, 3), layers.halve())),
            *([layers.conv(widths[-1], latent, 1)] if latent else []),
        )
        self.decoder = nn.Sequential(
            *([layers.conv(latent, widths[-1], 1)] if latent else []),
            *(_Residual(layers, widths[-1]) for _ in range(blocks)),
            *(
                layer
                for a, b in itertools.pairwise(reversed(widths))
                for layer in (nn.Upsample(scale_factor=2), *unit(a, b, 3))
            ),
            layers.conv(width, channels, 7),
        )
        self.linear, self.dimensions = None, layers.dimensions
        if shortcut:
            self.linear = _Linear(layers, channels, latent or widths[-1], self.factor)
            # Training starts from the linear maps, and the deep path learns what those leave.
            for last in (self.decoder[-1], *([self.encoder[-1]] if latent else [])):
                for parameter in last.parameters():
                    nn.init.zeros_(parameter)

    def encode(self, fields: Tensor) -> Tensor:
        if fields.ndim == 3 + self.dimensions:
            return _by_frame(self.encode, fields)
        if any(n % self.factor for n in fields.shape[2:]):
            message = f"the autoencoder cannot shrink a grid of {tuple(fields.shape[2:])} by {self.factor}"
            raise ConfigError(message, hint=f"give a grid whose sides are multiples of {self.factor}")
        latents: Tensor = self.encoder(fields)
        return latents + self.linear.down(fields) if self.linear else latents

    def decode(self, latents: Tensor) -> Tensor:
        if latents.ndim == 3 + self.dimensions:
            return _by_frame(self.decode, latents)
        fields: Tensor = self.decoder(latents)
        return fields + self.linear.up(latents) if self.linear else fields

    def forward(self, fields: Tensor) -> Tensor:
        return self.decode(self.encode(fields))


def _by_frame(function: Callable[[Tensor], Tensor], clips: Tensor) -> Tensor:
    frames = function(clips.transpose(1, 2).flatten(0, 1))
    return frames.reshape(-1, clips.shape[2], *frames.shape[1:]).transpose(1, 2)


class _Residual(nn.Module):
    """Pre-activation: the norm and the ReLU come before each convolution."""

    def __init__(self, layers: Layers, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            *(layer for _ in range(2) for layer in (layers.batch_norm(width), nn.ReLU(), layers.conv(width, width, 3)))
        )

    def forward(self, state: Tensor) -> Tensor:
        change: Tensor = self.branch(state)
        return state + change


class _Linear(nn.Module):
    """Linear maps between fields and latents, in which each latent cell meets its own patch and those around it."""

    def __init__(self, layers: Layers, channels: int, latent: int, factor: int) -> None:
        super().__init__()
        self.dimensions, self.factor, folded = layers.dimensions, factor, channels * factor**layers.dimensions
        # A linear map could not make up for the step that padding with zeros puts at the walls.
        self.gather = layers.conv(folded, latent, 5, "replicate")
        self.spread = layers.conv(latent, folded, 5, "replicate")
        # They start as a block cosine transform that keeps each patch's longest waves, channel by channel.
        waves = cosines(factor)
        orders = sorted(itertools.product(range(factor), repeat=layers.dimensions), key=sum)
        patches = [functools.reduce(torch.kron, (waves[:, k].contiguous() for k in order)) for order in orders]
        basis = torch.stack([torch.kron(one, patch) for patch in patches for one in torch.eye(channels)])[:latent]
        gain = math.sqrt(factor**layers.dimensions)  # which makes the first a mean
        with torch.no_grad():
            for parameter in self.parameters():
                parameter.zero_()
            gather, spread = (conv.get_parameter("weight").flatten(2) for conv in (self.gather, self.spread))
            centre = gather.shape[2] // 2
            gather[: len(basis), :, centre], spread[:, : len(basis), centre] = basis / gain, basis.T * gain

    def down(self, fields: Tensor) -> Tensor:
        for axis in range(2, 2 + self.dimensions):
            fields = fields.unflatten(axis, (-1, self.factor)).movedim(axis + 1, 2).flatten(1, 2)
        latents: Tensor = self.gather(fields)
        return latents

    def up(self, latents: Tensor) -> Tensor:
        fields: Tensor = self.spread(latents)
        for axis in reversed(range(2, 2 + self.dimensions)):
            fields = fields.unflatten(1, (-1, self.factor)).movedim(2, axis + 1).flatten(axis, axis + 1)
        return fields
