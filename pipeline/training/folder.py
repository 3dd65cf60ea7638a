"""A model's folder: weights as safetensors, and all else as JSON."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

from pipeline.arrays import serial
from pipeline.arrays.group import FORMAT
from pipeline.errors import ConfigError, DataError
from pipeline.graph.job import JobContext
from pipeline.storage import urls
from pipeline.storage.access import Storage
from pipeline.training.parts import Model
from pipeline.training.task import Spec

if TYPE_CHECKING:
    import torch

WEIGHTS = "model.safetensors"
DESCRIPTION = "model.json"
PARTS = "parts.json"
CHAIN = "chain.json"
CATALOG = "catalog.yaml"
RUN = "run.json"
LOG = "metrics.jsonl"


def save_model(context: JobContext, weights: Mapping[str, torch.Tensor], spec: Spec) -> None:
    import safetensors.torch

    context.write(WEIGHTS, safetensors.torch.save(detached(weights)))
    description = {"format": FORMAT, "spec": dataclasses.asdict(spec), "recipe": context.recipe}
    context.write(DESCRIPTION, serial.dumps(description))


def detached(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Copies on the CPU. safetensors refuses tensors that share memory, as tied weights do."""
    return {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in weights.items()}


def read_spec(storage: Storage, folder: str) -> Spec | None:
    text = storage.read_if_present(f"{folder}/{DESCRIPTION}")
    return None if text is None else Spec(**serial.loads(text)["spec"])


def load_weights(module: torch.nn.Module, storage: Storage, folder: str, field: str | None = None) -> None:
    import safetensors.torch

    url = f"{folder}/{WEIGHTS}"
    try:
        module.load_state_dict(safetensors.torch.load(storage.read(url)))
    except safetensors.SafetensorError as error:
        raise DataError(f"{urls.redact(url)} is damaged: {error}", hint="train it again with --force") from error
    except RuntimeError as error:
        faults = [line.strip() for line in str(error).splitlines()[1:]]
        raise ConfigError(
            f"the weights in {urls.redact(folder)} do not fit the model: {' '.join(faults[:3])}",
            hint="give the model the fields, and the data the shape, that it was trained with",
            field=field,
        ) from error


def restore_model(model: Model, storage: Storage, folder: str) -> tuple[torch.nn.Module, Spec]:
    """Build a model as it was built for training, with its trained weights, ready to evaluate."""
    if (spec := read_spec(storage, folder)) is None:
        raise DataError(f"{urls.redact(folder)} holds no {DESCRIPTION}", hint="train the model again with --force")
    module = model.build(spec)
    load_weights(module, storage, folder)
    return module.eval(), spec
