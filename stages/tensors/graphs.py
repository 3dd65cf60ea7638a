r"""From a mesh to the graphs that `graph_network` passes messages along.

    points      o---o---o---o---o---o      the sides of the cells; else each point's neighbours
                 \ /     \ /     \ /       down: from each point to its node; up: also to the points next to it
    nodes         O-------O-------O        two nodes are joined where any of their points are

So messages between nodes reach far in few steps, and still keep to the mesh: none crosses a headland.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pipeline import ConfigError, Mesh, grids

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Edges:
    senders: Ints
    receivers: Ints
    features: Floats
    """`(edge, feature)`: the direction of the sender, the logarithm of its distance, and whether there is one."""
    count: int
    """How many receivers there are."""


@dataclass(frozen=True)
class Graphs:
    points: Edges
    down: Edges
    nodes: Edges
    up: Edges

    @classmethod
    def of(cls, mesh: Mesh, neighbors: int, coarsen: int) -> Graphs:
        """Every point and every node is among its own senders."""
        places = _places(mesh)
        every = np.arange(len(places))
        pairs = neighbor_pairs(mesh, neighbors)
        pairs = _distinct(np.concatenate([pairs, pairs[:, ::-1], np.stack([every, every], axis=1)]))
        node_of = _clusters(places, coarsen)
        sizes = np.bincount(node_of)
        centres = np.stack([np.bincount(node_of, column) for column in places.T], axis=1) / sizes[:, None]
        down = np.stack([every, node_of], axis=1)
        up = _distinct(np.stack([node_of[pairs[:, 0]], pairs[:, 1]], axis=1))
        return cls(
            points=_edges(mesh, pairs, places, places),
            down=_edges(mesh, down, places, centres),
            nodes=_edges(mesh, _distinct(node_of[pairs]), centres, centres),
            up=_edges(mesh, up, centres, places),
        )


def neighbor_pairs(mesh: Mesh, neighbors: int) -> Ints:
    """`(pair, 2)`: the points that lie next to each other, in either order or in both."""
    if mesh.connectivity is not None:
        sides, cells = _sides(mesh.connectivity)
        return sides if mesh.location == "node" else _sharing(sides, cells)
    # Near a pole, a point of a regular grid has all its nearest on its own latitude. Its cells join the latitudes.
    if len(mesh.axes) > 1 or mesh.periodic:
        return _lattice(mesh)
    return _nearest(_places(mesh), neighbors)


def _places(mesh: Mesh) -> Floats:
    """Where straight lines measure distance: on the sphere, unit vectors."""
    return grids.on_sphere(*mesh.coordinates.T) if mesh.spherical else mesh.coordinates


def _sides(cells: Ints) -> tuple[Ints, Ints]:
    """The two nodes of each side of each cell, and that cell."""
    following = np.roll(cells, -1, axis=1)
    following = np.where(following < 0, cells[:, :1], following)  # a cell with fewer corners closes sooner
    is_side = cells >= 0
    return np.stack([cells[is_side], following[is_side]], axis=1), np.nonzero(is_side)[0]


def _sharing(sides: Ints, cells: Ints) -> Ints:
    """The cells that have a side in common."""
    sides = np.sort(sides, axis=1)
    order = np.lexsort(sides.T)
    same = (sides[order[1:]] == sides[order[:-1]]).all(axis=1)
    return np.stack([cells[order[1:]][same], cells[order[:-1]][same]], axis=1)


def _lattice(mesh: Mesh) -> Ints:
    """The points that are corners of one cell of a regular grid."""
    shape = list(mesh.axes.values())
    places, pairs = np.indices(shape).reshape(len(shape), -1), []
    lengths, wraps = np.array(shape)[:, None], np.array([axis in mesh.periodic for axis in mesh.axes])[:, None]
    for step in itertools.product((-1, 0, 1), repeat=len(shape)):
        moved = places + np.array(step)[:, None]
        inside = (wraps | ((moved >= 0) & (moved < lengths))).all(axis=0)
        pairs.append(np.stack([np.flatnonzero(inside), np.ravel_multi_index(moved[:, inside], shape, "wrap")], axis=1))
    return np.concatenate(pairs)


def _nearest(places: Floats, neighbors: int) -> Ints:
    try:
        from scipy.spatial import KDTree
    except ImportError as error:
        hint = "pip install 'chunkline[graph]'"
        raise ConfigError("finding the points' neighbours needs scipy", hint=hint, field="model") from error

    # Points at one place, such as a pole, would be all of each other's neighbours. The first stands for them.
    scale = np.ptp(places, axis=0).max() or 1.0
    rounded = np.round(places / scale, 9) + 0.0  # which makes one of 0 and -0
    distinct, first, place_of = np.unique(rounded, return_index=True, return_inverse=True, axis=0)
    candidates = min(2 * neighbors + 1, len(distinct))
    distances, found = KDTree(distinct).query(distinct, list(range(1, candidates + 1)))
    # Of neighbours that are equally near, the same ones are taken on any machine: the weights depend on it.
    nearest = np.take_along_axis(found, np.lexsort((found, distances.round(7)))[:, : neighbors + 1], axis=1)
    senders = first[nearest[place_of.ravel()]]
    return np.stack([senders.ravel(), np.arange(len(places)).repeat(senders.shape[1])], axis=1)


def _clusters(places: Floats, size: int) -> Ints:
    """The node of each point. Each round halves every cluster across its longest side, so dense parts get more."""
    if size == 1:
        return np.arange(len(places))
    node_of = np.zeros(len(places), np.int64)
    for _ in range(max(round(math.log2(len(places) / size)), 0)):
        counts = np.bincount(node_of)
        starts = np.cumsum(counts) - counts
        grouped = places[np.argsort(node_of, kind="stable")]
        longest = (np.maximum.reduceat(grouped, starts) - np.minimum.reduceat(grouped, starts)).round(9).argmax(axis=1)
        order = np.lexsort((places[np.arange(len(places)), longest[node_of]].round(9), node_of))
        rank = np.empty_like(order)
        rank[order] = np.arange(len(order))
        in_upper_half = 2 * (rank - starts[node_of]) >= counts[node_of]
        node_of = np.unique(2 * node_of + in_upper_half, return_inverse=True)[1]
    return node_of


def _edges(mesh: Mesh, pairs: Ints, sending: Floats, receiving: Floats) -> Edges:
    senders, receivers = pairs.T
    offsets = sending[senders] - receiving[receivers]
    if mesh.spherical:  # as the receiver sees it: so far east, and so far north
        x, y, z = receiving[receivers].T
        lon, lat = np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))
        outward = offsets[:, 0] * np.cos(lon) + offsets[:, 1] * np.sin(lon)
        east = offsets[:, 1] * np.cos(lon) - offsets[:, 0] * np.sin(lon)
        offsets = np.stack([east, offsets[:, 2] * np.cos(lat) - outward * np.sin(lat)], axis=1)
    else:
        for column, axis in enumerate(mesh.names):
            if axis in mesh.periodic:  # the shorter way round
                period = np.ptp(mesh.coordinates[:, column]) * mesh.axes[axis] / (mesh.axes[axis] - 1)
                offsets[:, column] = (offsets[:, column] + period / 2) % period - period / 2
    lengths = np.linalg.norm(offsets, axis=1, keepdims=True)
    apart = lengths > 1e-9 * lengths.max()
    usual = np.median(lengths[apart]) if apart.any() else 1.0
    lengths = np.where(apart, lengths, usual)
    features = np.concatenate([offsets * apart / lengths, np.log(lengths / usual), apart], axis=1)
    return Edges(senders, receivers, features, len(receiving))


def _distinct(pairs: Ints) -> Ints:
    """Each pair once, sorted by its receiver."""
    base = int(pairs.max()) + 1
    receivers, senders = np.divmod(np.unique(pairs[:, 1] * base + pairs[:, 0]), base)
    return np.stack([senders, receivers], axis=1)
