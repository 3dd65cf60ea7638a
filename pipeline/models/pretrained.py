"""Weights to start a run from: those of a model's folder, of a file from elsewhere, or of the Hugging Face hub."""

from __future__ import annotations

import io
import json
import os
import pickle
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pipeline.errors import ConfigError, DataError
from pipeline.models.folder import WEIGHTS, ModelFolder
from pipeline.models.parts import Model
from pipeline.models.task import Spec
from pipeline.storage import urls
from pipeline.storage.access import Storage

if TYPE_CHECKING:
    from torch import Tensor

_FIELD = "init_from"
_TORCH_SUFFIXES = (".pth", ".pt", ".ckpt", ".bin", ".pth.tar")
_SHARD_INDEX = f"{WEIGHTS}.index.json"
_HUB_FILES = (WEIGHTS, _SHARD_INDEX, "pytorch_model.bin")
_HUB_NAME = re.compile(r"hf://(?P<repository>[^/@]+/[^/@]+)(@(?P<revision>[^/]+))?(/(?P<file>.+))?")
_WRAPPERS = ("state_dict", "model_state_dict", "model_state", "model")
"""Where checkpoints keep the weights, beside an optimizer's state."""


def version(storage: Storage, url: str) -> list[Any]:
    """Changes when the weights do. A hub's files are downloaded here, so that ranks without a network find them."""
    if urls.is_hub_model(url):
        # The hub's cache names each file by the digest of its content.
        return [os.path.basename(os.path.realpath(path)) for path in _download(url)]
    if _is_file(storage, url):
        [entry] = storage.in_keys([storage.stat(url)])
        return [entry.size, entry.version]
    return ModelFolder(storage, url).version(_FIELD)


def read(storage: Storage, url: str, model: Model) -> tuple[Mapping[str, Tensor], Spec | None]:
    """The tensors by name, and the spec that they were trained for if that is known."""
    if urls.is_hub_model(url):
        shards = [read(storage, path, model)[0] for path in _download(url)]
        return {name: tensor for shard in shards for name, tensor in shard.items()}, None
    if (own := model.read_weights(storage, url)) is not None:
        return own
    folder = ModelFolder(storage, url)
    if folder.is_file or not _is_file(storage, url):
        return folder.weights(), folder.spec_if_any()
    if not url.endswith(_TORCH_SUFFIXES):
        hint = f"give a file that ends in .safetensors, {', '.join(_TORCH_SUFFIXES)}, or a model's folder"
        raise ConfigError(f"this model cannot read weights from {urls.redact(url)}", hint=hint, field=_FIELD)
    return _state_dict(storage.read(url), urls.redact(url)), None


def _is_file(storage: Storage, url: str) -> bool:
    try:
        return not storage.stat(url).is_folder
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return False


def _state_dict(data: bytes, shown: str) -> dict[str, Tensor]:
    """What `torch.save` wrote. With `weights_only`, torch builds tensors and containers, and calls nothing else."""
    import torch

    resave = "where you trust the file, load it and save only the weights: torch.save(model.state_dict(), path)"
    try:
        found = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise anything
        if isinstance(error, pickle.UnpicklingError) and (name := re.search(r"GLOBAL (\S+)", str(error))):
            message = f"{shown} holds more than tensors ({name[1]}), and loading that could run any code"
            raise DataError(message, hint=resave, field=_FIELD) from None
        message = f"{shown} is damaged, or is not a state dict that torch.save wrote"
        raise DataError(message, hint=f"copy it again; or, {resave}", field=_FIELD) from error
    if isinstance(found, Mapping):
        found = next((found[key] for key in _WRAPPERS if isinstance(found.get(key), Mapping)), found)
    tensors = _flattened(found) if isinstance(found, Mapping) else {}
    if not tensors:
        raise DataError(f"{shown} holds no named tensors", hint=resave, field=_FIELD)
    return tensors


def _flattened(nested: Mapping[Any, Any], prefix: str = "") -> dict[str, Tensor]:
    """`{"encoder": {"weight": w}}` gives `{"encoder.weight": w}`. Whatever is no tensor is left out."""
    import torch

    found: dict[str, Tensor] = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            found |= _flattened(value, f"{prefix}{key}.")
        elif isinstance(value, torch.Tensor):
            found[f"{prefix}{key}"] = value
    return found


def _download(url: str) -> list[str]:
    """The local paths of a hub model's files of weights."""
    parts = _HUB_NAME.fullmatch(url)
    if parts is None:
        hint = "write hf://owner/name, hf://owner/name@revision or hf://owner/name/file"
        raise ConfigError(f"{url} does not name a model on the hub", hint=hint, field=_FIELD)
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError as error:
        hint = "pip install 'chunkline[finetune]'"
        raise ConfigError("models from the hub need huggingface_hub", hint=hint, field=_FIELD) from error

    def download(file: str) -> str:
        return str(hf_hub_download(parts["repository"], file, revision=parts["revision"]))

    wanted, cause = [parts["file"]] if parts["file"] else _HUB_FILES, None
    for file in wanted:
        try:
            path = download(file)
            if file != _SHARD_INDEX:
                return [path]
            with open(path, encoding="utf-8") as index:
                return [download(shard) for shard in sorted(set(json.load(index)["weight_map"].values()))]
        except (errors.EntryNotFoundError, errors.HfHubHTTPError, errors.HFValidationError) as error:
            cause = cause or error
    raise ConfigError(
        f"no {' or '.join(wanted)} could be had from {url}: {str(cause).strip().splitlines()[0]}",
        hint="check the name, or add the file's; a private model needs HF_TOKEN, and a first download the network",
        field=_FIELD,
    ) from cause
