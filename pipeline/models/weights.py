"""Reading trained weights and their spec: from a model's folder, a checkpoint's, or a safetensors file.

A file alone has the spec in its metadata, and may hold the tensors of other models under names with a slash.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pipeline.arrays import serial
from pipeline.errors import ConfigError, DataError
from pipeline.models.folder import CHECKPOINT, DESCRIPTION, WEIGHTS
from pipeline.models.parts import Model
from pipeline.models.task import Spec
from pipeline.storage import urls
from pipeline.storage.access import Storage
from pipeline.zarr.marks import FORMAT

if TYPE_CHECKING:
    import torch

_SUFFIX = ".safetensors"


def identify_weights(storage: Storage, source: str) -> list[Any]:
    """The version of the weights that `init_from` names by a URL."""
    for url in (_weights(source), f"{source}/{CHECKPOINT}"):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            entry = storage.stat(url)
            return [entry.size, entry.version]
    raise ConfigError(
        f"{urls.redact(source)} holds no {WEIGHTS}",
        hint=f"give a train stage's name, the `url` that a run reported for one, a checkpoint or a {_SUFFIX} file",
        field="init_from",
    )


def read_spec(storage: Storage, source: str) -> Spec | None:
    if source.endswith(_SUFFIX):
        with _reading(source):
            size = int.from_bytes(storage.read(source, 0, 8), "little")
            header = json.loads(storage.read(source, 8, min(8 + size, storage.stat(source).size)))
        text = header.get("__metadata__", {}).get("spec")
        return None if text is None else Spec(**serial.loads(text))
    if (text := storage.read_if_present(f"{source}/{DESCRIPTION}")) is None:
        state = _checkpoint(storage, source)
        return Spec(**state["spec"]) if state else None
    with _reading(f"{source}/{DESCRIPTION}"):
        record = serial.loads(text)
    if record["format"] > FORMAT:
        message = f"the model {urls.redact(source)} has format {record['format']}; this release reads up to {FORMAT}"
        raise DataError(message, hint="upgrade chunkline")
    return Spec(**record["spec"])


def _weights(source: str) -> str:
    return source if source.endswith(_SUFFIX) else f"{source}/{WEIGHTS}"


def _checkpoint(storage: Storage, source: str) -> Any:
    from pipeline.models.checkpoints import read_state

    if source.endswith(_SUFFIX) or storage.read_if_present(f"{source}/{CHECKPOINT}") is None:
        return None
    with _reading(source):
        return read_state(storage, source)


@contextlib.contextmanager
def _reading(url: str) -> Iterator[None]:
    import safetensors

    try:
        yield
    except (safetensors.SafetensorError, ValueError) as error:
        raise DataError(f"{urls.redact(url)} is damaged: {error}", hint="train it again with --force") from error


def load_weights(module: torch.nn.Module, storage: Storage, folder: str, field: str | None = None) -> None:
    import safetensors.torch

    if state := _checkpoint(storage, folder):
        weights = state["model"]
    else:
        with _reading(_weights(folder)):
            weights = safetensors.torch.load(storage.read(_weights(folder)))
    own = module.state_dict()
    try:
        module.load_state_dict({name: tensor for name, tensor in weights.items() if name in own or "/" not in name})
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
