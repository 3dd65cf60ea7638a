"""Graphs in which stages branch, merge again, or occur twice. These count calls; none of them times."""

from collections import Counter
from typing import ClassVar

import numpy as np
import pytest
from helpers import weather

from pipeline import Transform, run
from stages import Merge, Normalize, Rename


class Counted(Transform):
    """Adds to each variable in place, which a shared input must survive."""

    calls: ClassVar[Counter] = Counter()
    cheap = True
    name: str
    halo: int = 0

    def apply(self, data):
        self.calls[self.name] += 1
        data["air"].values += 1
        return data[["air"]]


def diamonds(count, halo):
    stage = weather(16)
    for i in range(count):
        left, right = Counted(input=stage, name=f"left {i}"), Counted(input=stage, name=f"right {i}", halo=halo)
        stage = Merge(of=[left, Rename(input=right, names={"air": "other"})], cache=False)
    return stage


@pytest.mark.slow
@pytest.mark.parametrize("halo", [0, 1])
def test_fused_diamonds_cost_no_more_than_their_number(cache, halo):
    Counted.calls.clear()
    merged = run(diamonds(12, halo), cache=cache).open()
    np.testing.assert_allclose(merged.air, weather(16).air + 12, rtol=1e-6)
    np.testing.assert_array_equal(merged.air, merged.other)
    # Each later stage's first rows are computed once to learn its form, and each time checked by halves.
    assert max(Counted.calls.values()) < 100 < 2**12


@pytest.mark.parametrize("which", [0, 1])
def test_either_of_two_equal_stages_can_be_forced(cache, which):
    data = weather(8)
    twins = [Normalize(input=data, cache=True) for _ in range(2)]
    both = Merge(of=[twins[0], Rename(input=twins[1], names={"air": "other"})])
    run(both, cache=cache)
    scaled = run(both, cache=cache, force=twins[which]).stages["normalize"]
    assert (scaled.status, scaled.reason) == ("ran", "forced")
