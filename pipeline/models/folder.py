"""A model's folder: weights as safetensors, and all else as JSON. Only `ModelFolder` knows its files."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import xarray as xr

from pipeline.arrays import serial
from pipeline.conventions.axes import AxisRole
from pipeline.errors import ConfigError, DataError
from pipeline.graph.chain import Chain
from pipeline.graph.stage import Stage
from pipeline.models import coverage
from pipeline.models.belongings import CODE, FILES
from pipeline.models.checkpoints import CHECKPOINT, detached, read_state
from pipeline.models.parts import Model
from pipeline.models.task import Spec
from pipeline.storage import urls
from pipeline.storage.access import Storage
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
_STEPS = "steps"
_DESCRIBING = (PARTS, CHAIN, CATALOG, _STEPS, CODE, FILES)
_SUFFIX = ".safetensors"


@dataclasses.dataclass(frozen=True, eq=False)
class Parts:
    """What rebuilds a model without its catalog. Components are spelled as a catalog spells them."""

    task: Mapping[str, Any]
    model: Mapping[str, Any]
    code: Mapping[str, Any]
    """The identity of the task's code and of the model's."""
    steps: Sequence[Mapping[str, Any]]
    """The transforms before the model."""
    seed: int
    axis: str
    template: xr.Dataset
    """The model's input, with no rows."""
    time_step: float | None
    roles: Mapping[str, AxisRole] = dataclasses.field(default_factory=dict)
    """Those that the source declared for its axes."""
    source: xr.Dataset | None = None
    """The first transform's input, with no rows."""
    first_label: xr.Dataset | None = None
    """The label of the first row, as a coordinate."""
    batch_size: int = 32
    """How many samples are known to fit in memory at once."""
    belongings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The record of the user's code and files that the folder carries."""
    never_known: xr.Dataset | None = None
    """By target, the points of a frame that had no truth in any row of training."""

    def never_known_in(self, template: xr.Dataset) -> dict[str, xr.Variable]:
        """Those points, if some data has the same grid."""
        masks = {str(name): mask.variable for name, mask in (self.never_known or {}).items()}
        return coverage.on_grid(masks, self.template, template)


@dataclasses.dataclass(frozen=True)
class ModelFolder:
    """Weights and a spec can also be read from a checkpoint's folder, or from a safetensors file.

    Such a file has the spec in its metadata, and may hold the tensors of other models under names with a slash.
    """

    storage: Storage
    url: str

    @property
    def is_file(self) -> bool:
        return self.url.endswith(_SUFFIX)

    @property
    def weights_url(self) -> str:
        return self.url if self.is_file else f"{self.url}/{WEIGHTS}"

    def version(self, field: str) -> list[Any]:
        """Changes when the weights do. `field` is the stage's field that names them."""
        for url in (self.weights_url, f"{self.url}/{CHECKPOINT}"):
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                [entry] = self.storage.in_keys([self.storage.stat(url)])
                return [entry.size, entry.version]
        hint = "give a train stage's name, the `url` that a run reported for one, a checkpoint, a file of weights, "
        hint += "or a model on the Hugging Face hub as hf://owner/name"
        raise ConfigError(f"{urls.redact(self.url)} holds no {WEIGHTS}", hint=hint, field=field)

    def holds_model(self) -> bool:
        """Whether it has any file of one, though it may have lost others."""
        return not self.is_file and any(self.storage.exists(f"{self.url}/{n}") for n in (PARTS, DESCRIPTION, WEIGHTS))

    def spec(self) -> Spec:
        """What the model was built for. A later format is refused here, so read it before the other files."""
        record = self._record(DESCRIPTION)
        if record["format"] > FORMAT:
            formats = f"has format {record['format']}; this release reads up to {FORMAT}"
            raise DataError(f"the model {urls.redact(self.url)} {formats}", hint="upgrade chunkline")
        return Spec(**record["spec"])

    def spec_if_any(self) -> Spec | None:
        """Weights from elsewhere may come without one."""
        if self.is_file:
            text = self.metadata().get("spec")
            return None if text is None else Spec(**serial.loads(text.encode()))
        if self.storage.exists(f"{self.url}/{DESCRIPTION}"):
            return self.spec()
        state = self._checkpoint()
        return Spec(**state["spec"]) if state else None

    def metadata(self) -> dict[str, str]:
        """The texts in the header of the file of weights."""
        with self._reading(url := self.weights_url):
            size = int.from_bytes(self.storage.read(url, 0, 8), "little")
            header = json.loads(self.storage.read(url, 8, min(8 + size, self.storage.stat(url).size)))
        return dict(header.get("__metadata__", {}))

    def parts(self) -> Parts:
        return Parts(**self._record(PARTS))

    def chain(self) -> tuple[list[dict[str, Any]], str | None]:
        """The `records` and the `start` of the chain before the model. See `save_chain`."""
        record = self._record(CHAIN)
        return record["steps"], record["start"]

    def catalog(self) -> str:
        """The resolved catalog that the model was trained from."""
        with self._reading(url := f"{self.url}/{CATALOG}"):
            return self.storage.read(url).decode()

    def restore(self, model: Model) -> tuple[torch.nn.Module, Spec]:
        """Build a model as it was built for training, with its trained weights, ready to evaluate."""
        spec = self.spec_if_any() or self.spec()
        module = model.build(spec)
        self._load_weights(module)
        return module.eval(), spec

    def weights(self) -> dict[str, torch.Tensor]:
        import safetensors.torch

        if state := self._checkpoint():
            return dict(state["model"])
        with self._reading(self.weights_url):
            return safetensors.torch.load(self.storage.read(self.weights_url))

    def _load_weights(self, module: torch.nn.Module) -> None:
        weights = self.weights()
        wanted = module.state_dict()
        try:
            module.load_state_dict({name: w for name, w in weights.items() if name in wanted or "/" not in name})
        except RuntimeError as error:
            faults = [line.strip() for line in str(error).splitlines()[1:]]
            raise ConfigError(
                f"the weights in {urls.redact(self.url)} do not fit the model: {' '.join(faults[:3])}",
                hint="give the model the fields, and the data the shape, that it was trained with",
            ) from error

    def save_model(self, weights: Mapping[str, torch.Tensor] | bytes, spec: Spec, recipe: Mapping[str, Any]) -> None:
        """`weights` is a module's state, or a finished safetensors file. `recipe` is that of the job."""
        import safetensors.torch

        self._write(WEIGHTS, weights if isinstance(weights, bytes) else safetensors.torch.save(detached(weights)))
        self._write(DESCRIPTION, serial.dumps({"format": FORMAT, "spec": dataclasses.asdict(spec), "recipe": recipe}))

    def save_parts(self, parts: Parts, catalog: str) -> None:
        self._write(CATALOG, catalog.encode())
        self._write(PARTS, serial.dumps(vars(parts)))

    def save_chain(self, chain: Chain) -> None:
        """Write the steps' records, and copy the folders that they read, so that the model needs no other.

        A record's `inputs` has the step's further inputs by field: the path of each copy, or null for data.
        """
        records = []
        for number, ((name, step), record) in enumerate(zip(chain.steps, chain.records, strict=True)):
            others = [field for field, value in step if isinstance(value, Stage) and field not in ("input", "fit_on")]
            places: dict[str, str | None] = dict.fromkeys(others)
            for field, source in chain.folders.get(name, {}).items():
                places[field] = place = f"{_STEPS}/{number}/{field}"
                for entry in self.storage.walk(source):
                    self.storage.copy(entry.url, f"{self.url}/{place}{entry.url[len(source) :]}")
            records.append({**record, "inputs": places} if places else record)
        self._write(CHAIN, serial.dumps({"steps": records, "start": chain.start}))

    def copy_parts(self, source: ModelFolder) -> None:
        """Take from another model all that `load_model` reads besides the weights and the spec."""
        if not source.is_file:
            self._copy(source, describing=True)

    def copy_training(self, source: ModelFolder) -> None:
        """Take from another model all that `copy_parts` does not: what its training left."""
        self._copy(source, describing=False)

    def run(self) -> dict[str, Any]:
        """The record of when, where and on what the model was trained."""
        return dict(json.loads(self.storage.read_if_present(f"{self.url}/{RUN}") or b"{}"))

    def add_to_run(self, facts: Mapping[str, Any]) -> None:
        self._write(RUN, json.dumps({**self.run(), **facts}, indent=2).encode())

    def save_log(self, lines: Iterable[Mapping[str, float]]) -> None:
        """A figure that is not finite is null."""
        plain = ({name: value if math.isfinite(value) else None for name, value in line.items()} for line in lines)
        self._write(LOG, "".join(json.dumps(line) + "\n" for line in plain).encode())

    def _copy(self, source: ModelFolder, describing: bool) -> None:
        for entry in self.storage.walk(source.url):
            name = entry.url[len(source.url) + 1 :]
            if (name.partition("/")[0] in _DESCRIBING) == describing:
                self._write(name, self.storage.read(entry.url))

    def _write(self, name: str, data: bytes) -> None:
        self.storage.write(f"{self.url}/{name}", data)

    def _record(self, name: str) -> Any:
        with self._reading(url := f"{self.url}/{name}"):
            return serial.loads(self.storage.read(url))

    def _checkpoint(self) -> Any:
        if self.is_file or not self.storage.exists(f"{self.url}/{CHECKPOINT}"):
            return None
        with self._reading(self.url):
            return read_state(self.storage, self.url)

    @contextlib.contextmanager
    def _reading(self, url: str) -> Iterator[None]:
        import safetensors

        try:
            yield
        except FileNotFoundError as error:
            hint = "run its catalog again, which makes what is lost; then publish or copy the model again"
            lost = error.filename or url
            raise DataError(f"{urls.redact(lost)} is missing", hint=hint) from error
        except (safetensors.SafetensorError, ValueError) as error:
            hint = "if it is a copy, copy it again; otherwise run its stage again with --force"
            raise DataError(f"{urls.redact(url)} is damaged: {error}", hint=hint) from error


def restore_model(model: Model, storage: Storage, folder: str) -> tuple[torch.nn.Module, Spec]:
    """Build a model as it was built for training, with its trained weights, ready to evaluate."""
    return ModelFolder(storage, folder).restore(model)
