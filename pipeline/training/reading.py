"""What a plan says of training on data in place."""

from __future__ import annotations

from typing import Any

from pipeline.arrays.groups import ArrayGroup
from pipeline.arrays.sampling import Sampling
from pipeline.loader.cost import epoch_cost
from pipeline.units import format_bytes

_NOTABLE_WASTE = 4


def reading_entries(
    group: ArrayGroup, sampling: Sampling, split: str | None, batch_size: int, buffer: int
) -> dict[str, Any]:
    found = epoch_cost(group, sampling, split, batch_size, buffer)
    cost, waste = found.cost, found.cost.decoded / found.wanted
    epoch = {
        "bytes": round(cost.bytes),
        "requests": round(cost.requests),
        "waste": round(waste, 2),
        "once": found.is_once,
    }
    advice = list(found.caveats)
    if waste >= _NOTABLE_WASTE:
        decoded, wanted = format_bytes(round(cost.decoded)), format_bytes(round(found.wanted))
        advice.append(
            f"the source's chunks do not suit these samples: an epoch decodes {decoded} to use {wanted}, which is "
            f"{waste:,.0f} times as much; a copy would spare that, so leave out `in_place` on fetch"
        )
    return {"epoch_reads": epoch, **({"advice": "; ".join(advice)} if advice else {})}
