"""The sizes beyond which input is refused. docs/limits.md states them.

A slip in a catalog or a damaged header can ask for more memory than any machine has. Each limit is far above what real
work needs, and is checked before anything of that size is made.
"""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from pipeline.errors import DataError
from pipeline.units import format_bytes

AXIS_STEPS = 500_000_000
"""Along any axis of a source, and so also its rows."""
CHUNKS = 500_000_000
"""In one array of a chunked store."""
GENERATED_REFERENCES = 10_000_000
TILES = 1_000_000
"""Of one image."""
PIECE_BYTES = 32 * 10**9
"""Of whatever must be in memory at once: a row, a partition, a chunk, a coordinate, or a file that is loaded whole."""
BATCH_SAMPLES = 10_000_000
SAMPLE_FRAMES = 100_000
PROCESSES = 10_000
_WIDTH, _LAYERS = 100_000, 1000
REGRID_STEPS = 1_000_000
PERIOD_YEARS = 1000
NEIGHBORS = 1_000_000
"""Of an atom."""
TEXT_FOLD, TEXT_BYTES = 100, 64_000_000
"""Compressed text may unpack to so many times its size, and so many bytes besides."""

# The types of fields. pydantic enforces them, and the catalog's schema shows them.
Samples = Annotated[int, Field(gt=0, le=BATCH_SAMPLES)]
"""The samples of a batch, the rows of a partition, or the steps that a sampler draws at once."""
Frames = Annotated[int, Field(gt=0, le=SAMPLE_FRAMES)]
"""The steps of time in a sample."""
Width = Annotated[int, Field(gt=0, le=_WIDTH)]
"""The size of something along one axis: a layer, a token, an ensemble."""
WidthOrZero = Annotated[int, Field(ge=0, le=_WIDTH)]
Layers = Annotated[int, Field(gt=0, le=_LAYERS)]
LayersOrZero = Annotated[int, Field(ge=0, le=_LAYERS)]
Processes = Annotated[int, Field(gt=0, le=PROCESSES)]
"""Ranks, workers or threads."""


def check_bytes(size: int, what: str, hint: str) -> None:
    """Refuse to hold something in memory that is beyond the limit."""
    if size > PIECE_BYTES:
        raise DataError(f"{what} takes {format_bytes(size)}, and the limit is {format_bytes(PIECE_BYTES)}", hint=hint)
