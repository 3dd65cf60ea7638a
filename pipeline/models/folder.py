"""A model's folder: weights as safetensors, and all else as JSON."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from pipeline.arrays import serial
from pipeline.graph.job import JobContext
from pipeline.models.task import Spec
from pipeline.zarr.marks import FORMAT

if TYPE_CHECKING:
    import torch

WEIGHTS = "model.safetensors"
DESCRIPTION = "model.json"
PARTS = "parts.json"
CHAIN = "chain.json"
CATALOG = "catalog.yaml"
RUN = "run.json"
LOG = "metrics.jsonl"
CHECKPOINT = "checkpoint.json"


def save_model(context: JobContext, weights: Mapping[str, torch.Tensor], spec: Spec) -> None:
    import safetensors.torch

    context.write(WEIGHTS, safetensors.torch.save(detached(weights)))
    description = {"format": FORMAT, "spec": dataclasses.asdict(spec), "recipe": context.recipe}
    context.write(DESCRIPTION, serial.dumps(description))


def detached(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Copies on the CPU. safetensors refuses tensors that share memory, as tied weights do."""
    return {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in weights.items()}


def save_log(context: JobContext, lines: Iterable[Mapping[str, float]]) -> None:
    """A figure that is not finite is null."""
    plain = ({name: value if math.isfinite(value) else None for name, value in line.items()} for line in lines)
    context.write(LOG, "".join(json.dumps(line) + "\n" for line in plain).encode())
