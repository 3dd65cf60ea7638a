"""`detail`: every sample's predictions and truth, kept until the task makes its files of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pipeline import JobContext, Prediction, Task, World

Arrays = dict[str, NDArray[Any]]


class Details:
    def __init__(self) -> None:
        self._batches: list[tuple[NDArray[Any], Arrays, Arrays]] = []

    def add(self, rows: Tensor, prediction: Prediction) -> None:
        self._batches.append((rows.numpy().copy(), _copied(prediction.predicted), _copied(prediction.truth)))

    def write(self, task: Task, context: JobContext, world: World) -> None:
        """All ranks call it, and the first writes. Samples come in the order of their rows."""
        batches = [batch for share in world.gather(self._batches) for batch in share]
        if world.rank:
            return
        rows, predicted, truth = zip(*batches, strict=True)
        order = np.argsort(np.concatenate(rows), kind="stable")
        index = context.data["data"].schema.index
        labels = {name: label.values for name, label in index.labels(np.concatenate(rows)[order]).items()}
        for name, text in task.detail_files(_joined(predicted, order), _joined(truth, order), labels).items():
            context.write(name, text.encode())


def _copied(tensors: Mapping[str, Tensor]) -> Arrays:
    return {name: tensor.detach().cpu().numpy().copy() for name, tensor in tensors.items()}


def _joined(batches: Sequence[Arrays], order: NDArray[Any]) -> Arrays:
    return {name: np.concatenate([batch[name] for batch in batches])[order] for name in batches[0]}
