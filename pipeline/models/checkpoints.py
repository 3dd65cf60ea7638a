"""Checkpoints: tensors as safetensors, then the JSON that vouches for them. Without that, one does not exist.

Each attempt at a job writes into a folder of its own, and reads from those of all attempts. The log grows with the
run, so no checkpoint holds it. Each adds the new lines to its attempt's folder, and says how many parts there are:

    <attempt>/log/000000000.json    the lines up to the first checkpoint, with those of the attempts before
    <attempt>/log/000000001.json    the lines from there to the second
    <attempt>/step-000000200/       the second checkpoint, with `log_parts: 2`
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pipeline.arrays import serial
from pipeline.storage import urls
from pipeline.storage.access import Storage
from pipeline.storage.outbox import Outbox

if TYPE_CHECKING:
    import torch

CHECKPOINT = "checkpoint.json"
_PATH = re.compile(r"([^/]+)/step-(\d+)/[^/]+")
_FILE_BYTES = 1 << 29  # bounds the memory that writing takes
_LOG_READERS = 16


@dataclass(frozen=True, order=True)
class Checkpoint:
    step: int
    attempt: str

    @property
    def path(self) -> str:
        return f"{self.attempt}/step-{self.step:09d}"


class Checkpoints:
    def __init__(self, storage: Storage, url: str, attempt: str) -> None:
        self._storage, self._url, self._attempt = storage, url, attempt
        self._held: dict[Checkpoint, list[str]] = {}
        """The files of the checkpoints that are this attempt's to delete: its own, and those that it continues."""
        self.outbox = Outbox(storage, url)
        self._log_parts = self._log_lines = 0

    def save(self, step: int, steps: int, state: Any) -> str:
        """Store a loop's state at `step` of a run of `steps`. Returns where it lies."""
        log = state["progress"]["log"]
        if lines := log[self._log_lines :]:
            self.outbox.write(self._log_url(self._attempt, self._log_parts), serial.seal({"lines": lines}))
            self._log_parts += 1
            self._log_lines = len(log)
        checkpoint = Checkpoint(step, self._attempt)
        folder = f"{self._url}/{checkpoint.path}"
        attempts = sorted({self._attempt, *(held.attempt for held in self._held)})
        facts = {"step": step, "steps": steps, "attempts": attempts, "log_parts": self._log_parts}
        self._held[checkpoint] = write_state(self.outbox, folder, without_log(state), **facts)
        return self.outbox.place_of(folder)

    def newest(self, steps: int, any_length: bool) -> Any:
        """The furthest sound state that a run of `steps` passes through, with its log; None if there is none."""
        self.outbox.send()
        listed = self._list()
        for checkpoint, names in sorted(listed.items(), reverse=True):
            if checkpoint.step > steps or CHECKPOINT not in names:
                continue
            folder = f"{self._url}/{checkpoint.path}"
            try:
                body = _read_record(self._storage, folder)
                if not (any_length or body["steps"] == steps):
                    continue
                state = _state(self._storage, folder, body)
            except (FileNotFoundError, ValueError) as error:
                warnings.warn(f"skipping the damaged checkpoint {urls.redact(folder)}: {error}", stacklevel=1)
                continue
            if "log_parts" in body:  # earlier releases kept the log in the state
                state["progress"]["log"] = self._read_log(checkpoint.attempt, body["log_parts"])
            if body["steps"] == steps:  # a run of another length keeps its own
                # Not those further on, which the attempt may still be writing if it is racing this one.
                earlier = [other for other in sorted(listed) if other.step <= checkpoint.step]
                self._held = {other: listed[other] for other in earlier if other.attempt in body["attempts"]}
            return state
        return None

    def prune(self, keep: int, best: int | None) -> None:
        """Delete all that this attempt holds, but for the latest `keep` and the one at step `best`."""
        by_step = {checkpoint.step: checkpoint for checkpoint in self._held}  # of two at one step, the newer
        kept = {by_step.get(step) for step in [*sorted(by_step)[-keep:], best or 0]}
        for checkpoint in self._held.keys() - kept:
            folder = f"{self._url}/{checkpoint.path}"
            for name in sorted(self._held.pop(checkpoint), key=lambda name: name != CHECKPOINT):
                self.outbox.delete(f"{folder}/{name}")
            if urls.is_local(folder):
                with contextlib.suppress(OSError):
                    os.rmdir(folder)

    def _log_url(self, attempt: str, part: int) -> str:
        return f"{self._url}/{attempt}/log/{part:09d}.json"

    def _read_log(self, attempt: str, parts: int) -> list[dict[str, float]]:
        """A lost part costs its lines, and not the checkpoint."""

        def read(url: str) -> list[dict[str, float]]:
            try:
                return list(serial.unseal(self._storage.read(url))["lines"])
            except (FileNotFoundError, KeyError, TypeError, ValueError):
                warnings.warn(f"the log will lack some lines: {urls.redact(url)} is gone or damaged", stacklevel=1)
                return []

        with ThreadPoolExecutor(_LOG_READERS) as pool:
            found = pool.map(read, [self._log_url(attempt, part) for part in range(parts)])
            return [line for lines in found for line in lines]

    def _list(self) -> dict[Checkpoint, list[str]]:
        found: dict[Checkpoint, list[str]] = {}
        for entry in self._storage.walk(self._url):
            if match := _PATH.fullmatch(entry.url[len(self._url) + 1 :]):
                found.setdefault(Checkpoint(int(match[2]), match[1]), []).append(entry.url.rpartition("/")[2])
        return found


def detached(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Copies on the CPU. safetensors refuses tensors that share memory, as tied weights do."""
    return {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in weights.items()}


def without_log(state: Mapping[str, Any]) -> dict[str, Any]:
    return {**state, "progress": {**state["progress"], "log": []}}


def write_state(outbox: Outbox, folder: str, state: Any, **facts: Any) -> list[str]:
    """Write one checkpoint, with some facts in its record. Returns the names of its files."""
    import safetensors.torch

    tensors: dict[str, torch.Tensor] = {}
    skeleton = _flatten(state, tensors)
    files = {}
    for number, part in enumerate(_parts(tensors)):
        name, data = f"tensors-{number}.safetensors", safetensors.torch.save(detached(part))
        outbox.write(f"{folder}/{name}", data)
        files[name] = hashlib.sha256(data).hexdigest()
    body = {**facts, "files": files, "state": skeleton}
    outbox.write(f"{folder}/{CHECKPOINT}", serial.dumps({"digest": serial.digest(body), "body": body}))
    return [*files, CHECKPOINT]


def read_state(storage: Storage, folder: str) -> Any:
    """What one checkpoint holds. Raises ValueError on damage."""
    return _state(storage, folder, _read_record(storage, folder))


def _read_record(storage: Storage, folder: str) -> Any:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        record = serial.loads(storage.read(f"{folder}/{CHECKPOINT}"))
        if serial.digest(record["body"]) == record["digest"]:
            return record["body"]
    raise ValueError(f"{CHECKPOINT} does not match its digest")


def _state(storage: Storage, folder: str, body: Any) -> Any:
    import safetensors.torch

    tensors: dict[str, torch.Tensor] = {}
    for name, digest in body["files"].items():
        data = storage.read(f"{folder}/{name}")
        if hashlib.sha256(data).hexdigest() != digest:
            raise ValueError(f"{name} does not match its digest")
        tensors |= safetensors.torch.load(data)
    return _unflatten(body["state"], tensors.__getitem__)


def _parts(tensors: dict[str, torch.Tensor]) -> Iterator[dict[str, torch.Tensor]]:
    part: dict[str, torch.Tensor] = {}
    size = 0
    for name, tensor in tensors.items():
        if part and size + tensor.nbytes > _FILE_BYTES:
            yield part
            part, size = {}, 0
        part[name], size = tensor, size + tensor.nbytes
    yield part


def _flatten(value: Any, tensors: dict[str, torch.Tensor]) -> Any:
    """Nested state as plain data that keeps its containers' types, with its tensors moved to `tensors`."""
    import torch

    if isinstance(value, torch.Tensor):
        tensors[name := str(len(tensors))] = value
        return {"tensor": name}
    if isinstance(value, dict):
        kind = "counter" if isinstance(value, collections.Counter) else "dict"
        return {kind: [[key, _flatten(item, tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [_flatten(item, tensors) for item in value]}
    return value


def _unflatten(value: Any, tensor: Callable[[str], torch.Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    [(kind, content)] = value.items()
    if kind == "tensor":
        return tensor(content)
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(_unflatten(item, tensor) for item in content)
    found = {key: _unflatten(item, tensor) for key, item in content}
    return collections.Counter(found) if kind == "counter" else found
