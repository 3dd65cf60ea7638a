"""The network behind `multi_field_transformer`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipeline import Spec, devices
from stages.tensors import forcings
from stages.weather.embedding import Embedded, Embedding
from stages.weather.fields import layouts
from stages.weather.samples import Tokens


@dataclass(frozen=True)
class Sizes:
    """What all fields' branches share. `MultiFieldTransformer` explains each setting."""

    encoder: int
    decoder: int
    heads: int
    dropout: float
    members: int
    tail: int
    reach: int


class Attention(nn.Module):
    """From some tokens to those of several sources together, each of its own width."""

    def __init__(self, width: int, sources: Sequence[int], heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.out = nn.Linear(width, width), nn.Linear(width, width)
        self.sources = nn.ModuleList(nn.Linear(source, 2 * width) for source in sources)

    def forward(self, tokens: Tensor, sources: Sequence[Tensor], real: Tensor | None = None) -> Tensor:
        joined = torch.cat([project(source) for project, source in zip(self.sources, sources, strict=True)], 1)
        key, value = joined.unflatten(-1, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)
        query = self.query(tokens).unflatten(-1, (self.heads, -1)).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(
            query, key, value, None if real is None else real[:, None, None]
        )
        attended: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return attended


class Layer(nn.Module):
    """Self-attention, cross-attention and a feed-forward layer, each normalised before and added to its input."""

    def __init__(self, width: int, sources: Sequence[int], heads: int, dropout: float) -> None:
        super().__init__()
        self.own = Attention(width, [width], heads)
        self.cross = Attention(width, sources, heads) if sources else None
        self.feed = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.dropout = nn.Dropout(dropout)

    def forward(self, tokens: Tensor, sources: Sequence[Tensor], real: Tensor | None = None) -> Tensor:
        """`sources` are normalised already. `real` is false for tokens that only fill the batch up."""
        normal = _normalized(tokens)
        tokens = tokens + self.dropout(self.own(normal, [normal], real))
        if self.cross is not None:
            tokens = tokens + self.dropout(self.cross(_normalized(tokens), sources))
        return torch.add(tokens, self.dropout(self.feed(_normalized(tokens))))


class Heads(nn.Module):
    """Independent heads, computed together: from `(token, width)` to `(member, token, point)`."""

    def __init__(self, members: int, width: int, hidden: int, points: int) -> None:
        super().__init__()
        # The last layer starts small: the members lie near the first guess, yet each on a side of its own.
        shapes = [(width, 1.0)] * hidden + [(points, 0.1)]
        self.weights = nn.ParameterList(gain * torch.randn(members, width, n) / width**0.5 for n, gain in shapes)
        self.biases = nn.ParameterList(torch.zeros(members, 1, n) for n, _ in shapes)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens.expand(len(self.biases[0]), -1, -1)
        for number, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            tokens = torch.baddbmm(bias, functional.gelu(tokens) if number else tokens, weight)
        return tokens


class Decoder(nn.Module):
    """One target's wanted tokens, from its own encoding and those of the fields that it attends to."""

    def __init__(self, sizes: Sizes, widths: Sequence[int], embedding: Embedding) -> None:
        super().__init__()
        width, self.size = widths[0], embedding.size
        self.layers = nn.ModuleList(Layer(width, widths, sizes.heads, sizes.dropout) for _ in range(sizes.decoder))
        self.heads = Heads(sizes.members, width, sizes.tail, math.prod(self.size))
        # Weights for each point's own steps around it, which need not squeeze through the width.
        self.stencil = nn.Parameter(torch.zeros(width + 1, len(embedding.offsets)))

    def forward(self, encoded: Tensor, sources: Sequence[Tensor], embedded: Embedded, wanted: Tensor) -> Tensor:
        # Samples differ in how many tokens they want. Those come first, and others fill up to the most.
        flags, device = devices.on_host(wanted), encoded.device
        order = flags.byte().argsort(dim=1, descending=True, stable=True)[:, : max(int(flags.sum(1).max()), 1)]
        tokens = encoded.take_along_dim(devices.send(order[..., None], device), 1)
        real = devices.send(flags.gather(1, order), device)
        for layer in self.layers:
            tokens = layer(tokens, sources, real)
        tokens = _normalized(devices.chosen(tokens, real))
        weights = tokens @ self.stencil[1:] / tokens.shape[1] ** 0.5 + self.stencil[0]
        guess, scale, differences = (
            devices.chosen(values, wanted) for values in (embedded.guess, embedded.scale, embedded.differences)
        )
        departure = self.heads(tokens) + (weights[..., None] * differences).sum(1)
        return torch.unflatten(guess + scale * departure, -1, self.size)


class Network(nn.Module):
    """Maps each field's `Tokens` to `(member, wanted token, *size)` for each target."""

    def __init__(self, spec: Spec, widths: Sequence[int], attended: Sequence[Sequence[str]], sizes: Sizes) -> None:
        """`widths` and `attended` give each variable's width, and the other variables that it looks at."""
        super().__init__()
        # Parts are kept by number, since a variable's name need not be one that a module may have.
        self.names, self.targets = list(spec.variables), [list(spec.variables).index(name) for name in spec.targets]
        self.attended = [list(map(self.names.index, others)) for others in attended]
        channels = forcings.count(spec.extras["forcings"])
        embeddings = []
        for (name, layout), width in zip(layouts(spec).items(), widths, strict=True):
            change = spec.extras.get("change", {}).get(name, [1.0] * len(layout.levels))
            embeddings.append(Embedding(layout, change, width, sizes.reach, channels))
        sources = [[widths[other] for other in others] for others in self.attended]
        self.embeddings = nn.ModuleList(embeddings)
        self.encoders = nn.ModuleList(
            Layer(width, others, sizes.heads, sizes.dropout)
            for _ in range(sizes.encoder)
            for width, others in zip(widths, sources, strict=True)
        )
        self.decoders = nn.ModuleList(Decoder(sizes, [widths[i], *sources[i]], embeddings[i]) for i in self.targets)

    def forward(self, fields: Mapping[str, Tokens]) -> dict[str, Tensor]:
        embedded = [embed(fields[name]) for embed, name in zip(self.embeddings, self.names, strict=True)]
        tokens = [own.vectors for own in embedded]
        for first in range(0, len(self.encoders), len(tokens)):
            normal = list(map(_normalized, tokens))
            tokens = [
                self.encoders[first + i](own, [normal[other] for other in self.attended[i]])
                for i, own in enumerate(tokens)
            ]
        normal, found = list(map(_normalized, tokens)), {}
        for decode, i in zip(self.decoders, self.targets, strict=True):
            sources, wanted = [normal[other] for other in (i, *self.attended[i])], fields[self.names[i]].wanted
            flat = devices.alike(lambda mask: mask.flatten(1), wanted)
            found[self.names[i]] = decode(tokens[i], sources, embedded[i], flat)
        return found


def _normalized(tokens: Tensor) -> Tensor:
    """A layer norm without a scale and shift of its own, which the linear layer after it has already."""
    return functional.layer_norm(tokens, tokens.shape[-1:])
