"""A model's folder: weights as safetensors, and all else as JSON."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

from pipeline.arrays import serial
from pipeline.arrays.group import FORMAT
from pipeline.graph.job import JobContext
from pipeline.storage.access import Storage
from pipeline.training.parts import Model, Spec

if TYPE_CHECKING:
    import torch

WEIGHTS = "model.safetensors"
DESCRIPTION = "model.json"
CHAIN = "chain.json"
LOG = "metrics.jsonl"


def save_model(context: JobContext, module: torch.nn.Module, spec: Spec) -> None:
    import safetensors.torch

    # Cloned, because safetensors refuses tensors that share memory, as tied weights do.
    weights = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in module.state_dict().items()}
    context.write(WEIGHTS, safetensors.torch.save(weights))
    description = {"format": FORMAT, "spec": dataclasses.asdict(spec), "recipe": context.recipe}
    context.write(DESCRIPTION, serial.dumps(description))
    context.write(CHAIN, serial.dumps({"steps": context.data["input"].chain.records}))


def restore_model(model: Model, storage: Storage, folder: str) -> tuple[torch.nn.Module, Spec]:
    """Build a model as it was built for training, with its trained weights, ready to evaluate."""
    import safetensors.torch

    spec = Spec(**serial.loads(storage.read(f"{folder}/{DESCRIPTION}"))["spec"])
    module = model.build(spec)
    module.load_state_dict(safetensors.torch.load(storage.read(f"{folder}/{WEIGHTS}")))
    return module.eval(), spec
