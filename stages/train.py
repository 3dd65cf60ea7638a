"""`train`: fits a model for a task."""

from __future__ import annotations

from pipeline import Optimizer, Training
from stages.optimizers import AdamW


class Train(Training):
    """Trains `model` for `task` on the training split of `input`, on `resources.ranks` ranks.

    Its folder holds `model.safetensors`, and the chain of stages before it with their fitted state.
    """

    optimizer: Optimizer = AdamW()
