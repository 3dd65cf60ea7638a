"""The network behind `graph_network`. Its states are `(point, batch, width)`, so that an edge moves one long row."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from stages.tensors.graphs import Edges, Graphs


class Graph(nn.Module):
    """Edges on a module's device. They are no buffers, which DDP would send to every rank at every step."""

    def __init__(self, edges: Edges) -> None:
        super().__init__()
        self.count = edges.count
        self.senders, self.receivers = torch.tensor(edges.senders), torch.tensor(edges.receivers)
        self.features = torch.tensor(edges.features).float()
        # With these, a receiver's sum is as large however many senders it has.
        self.shares = torch.tensor(np.bincount(edges.receivers)[edges.receivers, None] ** -0.5).float()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """torch calls this to move a module to a device."""
        self.senders, self.receivers = fn(self.senders), fn(self.receivers)
        self.features, self.shares = fn(self.features), fn(self.shares)
        return self


class Exchange(nn.Module):
    """One round of messages. Each is the sender's state, filtered by where that lies as seen from the receiver."""

    def __init__(self, width: int, features: int) -> None:
        super().__init__()
        self.message = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))
        self.filter = nn.Sequential(nn.Linear(features, width), nn.SiLU(), nn.Linear(width, width))
        self.update = nn.Sequential(nn.Linear(2 * width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width))

    def forward(self, graph: Graph, sending: Tensor, receiving: Tensor) -> Tensor:
        filters = self.filter(graph.features) * graph.shares
        messages = self.message(sending).index_select(0, graph.senders) * filters[:, None]
        received = messages.new_zeros(graph.count, *messages.shape[1:]).index_add_(0, graph.receivers, messages)
        updated: Tensor = receiving + self.update(torch.cat([receiving, received.to(receiving.dtype)], dim=-1))
        return updated


class EncodeProcessDecode(nn.Module):
    """Encodes the points onto fewer nodes, passes messages among those, and decodes them onto the points again."""

    def __init__(self, given: int, wanted: int, graphs: Graphs, width: int, depth: int) -> None:
        super().__init__()
        self.points, self.down, self.nodes, self.up = map(Graph, (graphs.points, graphs.down, graphs.nodes, graphs.up))
        features = graphs.points.features.shape[1]
        self.embed = nn.Linear(given, width)
        self.encoder = nn.ModuleList(Exchange(width, features) for _ in range(2))
        self.processor = nn.ModuleList(Exchange(width, features) for _ in range(depth))
        self.decoder = Exchange(width, features)
        self.head = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, wanted))

    def forward(self, fields: Tensor) -> Tensor:
        points = self.embed(fields.flatten(2).permute(2, 0, 1))
        points = self.encoder[0](self.points, points, points)
        nodes = self.encoder[1](self.down, points, points.new_zeros(self.down.count, *points.shape[1:]))
        for exchange in self.processor:
            nodes = exchange(self.nodes, nodes, nodes)
        found: Tensor = self.head(self.decoder(self.up, nodes, points))
        return torch.unflatten(found.permute(1, 2, 0), 2, fields.shape[2:])
