"""Which layers of a network add their input to their output. deepmd-kit's backends have different rules for that."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Literal, get_args

Skips = Literal["equal", "torch", "tensorflow"]
SKIPS: tuple[Skips, ...] = get_args(Skips)


def skip_copies(sizes: Sequence[int], rule: Skips) -> list[int]:
    """How many copies of its input each layer adds, side by side. `sizes` starts with the width of the first input.

    A layer that is as wide as its input adds one. By the rule `torch`, a layer that is twice as wide adds two. By the
    rule `tensorflow`, the first layer adds none.
    """
    ratios = (1, 2) if rule == "torch" else (1,)
    copies = [outputs // inputs if outputs / inputs in ratios else 0 for inputs, outputs in itertools.pairwise(sizes)]
    if rule == "tensorflow" and copies:
        copies[0] = 0
    return copies
