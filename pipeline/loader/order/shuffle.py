"""Random numbers and permutations as pure functions of a position.

They need no table and no state, so any step of an epoch is reached at once; and they are ours, so a
new numpy cannot change an experiment's order.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pipeline.arrays.boxes import Ints

Keys = NDArray[np.uint64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = 6


def mix(*parts: ArrayLike) -> Keys:
    """Hash integers, or arrays of them that broadcast, with SplitMix64's finaliser."""
    state = np.zeros(1, np.uint64)
    for part in parts:
        state = state + np.asarray(part).astype(np.uint64) + _GOLDEN
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return state


def below(keys: Keys, limits: ArrayLike) -> Ints:
    """A uniform integer in `[0, limit)` for each key."""
    return (keys % np.asarray(limits).astype(np.uint64)).astype(np.int64)


def permute(positions: Ints, sizes: ArrayLike, keys: Keys) -> Ints:
    """Where each position lands in the permutation of `range(size)` that its key names.

    A Feistel network over the next power of two, applied again while a value falls outside the range.
    """
    values = positions.astype(np.uint64)
    limits = np.broadcast_to(np.asarray(sizes).astype(np.uint64), values.shape)
    keys = np.broadcast_to(keys, values.shape)
    bits = np.maximum(np.frexp(limits - np.uint64(1))[1], 4).astype(np.uint64)
    pending = np.arange(len(values))
    while pending.size:
        values[pending] = _feistel(values[pending], bits[pending], keys[pending])
        pending = pending[values[pending] >= limits[pending]]
    return values.astype(np.int64)


def interleave(shares: NDArray[np.float64], seed: int, steps: range) -> tuple[Ints, Ints]:
    """For some steps of an endless run: the source that each draws from, and how often that was drawn before.

    A source's n-th draw is due at time (n + a random fraction) / share, and steps go by the time
    due: so the shares are exact over any long stretch, however small.
    """
    count = len(shares)
    low = np.maximum(np.floor((steps.start - count) * shares) - 1, 0).astype(np.int64)
    lengths = np.ceil((steps.stop + count) * shares).astype(np.int64) + 1 - low
    source = np.repeat(np.arange(count), lengths)
    nth = np.arange(len(source)) + (low - (np.cumsum(lengths) - lengths))[source]
    due = (nth + mix(seed, source, nth) / 2.0**64) / shares[source]
    skipped = steps.start - int(low.sum())
    chosen = np.argsort(due, kind="stable")[skipped : skipped + len(steps)]
    return source[chosen], nth[chosen]


class SmallPermutations:
    """A permutation of `range(size)` for each of many sizes, at a fifth of the cost of `permute`.

    Two affine maps modulo the size, with the reversal of a random prefix between them to break their pattern.
    """

    def __init__(self, sizes: Ints, keys: Keys) -> None:
        self._sizes = sizes
        self._shifts = [below(mix(keys, i), sizes) for i in range(3)]
        self._factors = []
        for i in range(2):
            factors = below(mix(keys, 3 + i), sizes)
            while (shared := np.gcd(factors, sizes) != 1).any():
                factors += shared
            self._factors.append(factors)

    def apply(self, which: Ints, positions: Ints) -> Ints:
        sizes, pivot = self._sizes[which], self._shifts[2][which]
        positions = (positions * self._factors[0][which] + self._shifts[0][which]) % sizes
        positions = np.where(positions <= pivot, pivot - positions, positions)
        return np.asarray((positions * self._factors[1][which] + self._shifts[1][which]) % sizes)


def _feistel(values: Keys, bits: Keys, keys: Keys) -> Keys:
    one, low_bits = np.uint64(1), bits >> np.uint64(1)
    halves = [values & ((one << low_bits) - one), values >> low_bits]
    shifts = [np.uint64(64) - low_bits, np.uint64(64) - (bits - low_bits)]
    for turn in range(_ROUNDS):
        keys = keys * _GOLDEN + one
        noise = (halves[1 - turn % 2] + keys) * np.uint64(0xBF58476D1CE4E5B9)
        noise = (noise ^ (noise >> np.uint64(32))) * np.uint64(0x94D049BB133111EB)
        halves[turn % 2] ^= noise >> shifts[turn % 2]
    return np.asarray((halves[1] << low_bits) | halves[0])
