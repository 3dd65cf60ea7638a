"""The network behind `token_transformer`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from stages.tensors.wiring import tendencies


class Block(nn.Module):
    """Self-attention and a feed-forward layer, each normalised before and added to its input."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attended = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.feed = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            nn.Dropout(dropout),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.project(tokens).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(query, key, value)
        tokens = tokens + self.attended(mixed.transpose(1, 2).flatten(2))
        return torch.add(tokens, self.feed(tokens))


class FieldTransformer(nn.Module):
    """Maps `(batch, channel, *tokens, *patch)` to the like, with other channels."""

    def __init__(
        self, given: int, wanted: int, tokens: int, patch: int, width: int, depth: int, heads: int, dropout: float
    ) -> None:
        super().__init__()
        self.tokens, self.patch = tokens, patch
        self.embed = nn.Linear(given * patch, width)
        self.position = nn.Parameter(0.02 * torch.randn(tokens, width))
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(depth)), nn.LayerNorm(width))
        self.head = nn.Linear(width, wanted * patch)

    def forward(self, fields: Tensor) -> Tensor:
        tokens = fields.reshape(*fields.shape[:2], self.tokens, self.patch).transpose(1, 2).flatten(2)
        output: Tensor = self.head(self.blocks(self.embed(tokens) + self.position))
        output = output.unflatten(-1, (-1, self.patch)).transpose(1, 2)
        return output.reshape(*output.shape[:2], *fields.shape[2:])


class ChangeTransformer(FieldTransformer):
    """Maps `(batch, history, channel, *tokens, *patch)` to the next `(batch, channel, *tokens, *patch)`.

    It sees the history's `tendencies`, and gives the change from the last step. Untrained, it is persistence.
    Channels of `diagnostics` follow the others, and are no change from anything.
    """

    any_extent = False
    change: Tensor

    def __init__(
        self,
        history: int,
        tokens: int,
        patch: int,
        change: Sequence[float],
        context: int,
        width: int,
        depth: int,
        heads: int,
        dropout: float,
        members: int,
        diagnostics: int,
    ) -> None:
        given, wanted = history * len(change) + context, members * (len(change) + diagnostics)
        super().__init__(given, wanted, tokens, patch, width, depth, heads, dropout)
        self.members = members
        self.register_buffer("change", torch.tensor(change, dtype=torch.float32).view(-1, 1, 1))
        # Each point's own history, which need not squeeze through the width.
        self.local = nn.Parameter(torch.zeros(history, len(change), 1, 1))
        # And its own answer to the context: sunshine warms land and not the sea.
        self.response = nn.Parameter(torch.zeros(context, len(change), tokens, patch)) if context else None
        nn.init.zeros_(self.head.bias)
        nn.init.zeros_(self.head.weight)
        if members > 1:  # equal members would get equal gradients
            nn.init.normal_(self.head.weight, std=0.1 * width**-0.5)

    def forward(self, history: Tensor, context: Tensor | None = None) -> Tensor:
        frames = history.reshape(*history.shape[:3], self.tokens, self.patch)
        last = frames[:, -1:]
        features = tendencies(frames[:, :-1], last, self.change)
        seen = features.flatten(1, 2)
        direct = (features * self.local).sum(1, keepdim=True)
        if context is not None and self.response is not None:
            context = context.reshape(*context.shape[:2], self.tokens, self.patch)
            seen = torch.cat([seen, context], dim=1)
            direct = direct + (context[:, :, None] * self.response).sum(1, keepdim=True)
        output = torch.unflatten(super().forward(seen), 1, (self.members, -1))
        step, diagnosed = output.tensor_split([len(self.change)], dim=2)
        predicted: Tensor = torch.cat([last + self.change * (step + direct), diagnosed], dim=2)
        predicted = predicted.reshape(*predicted.shape[:3], *history.shape[3:])
        return predicted if self.members > 1 else predicted[:, 0]
