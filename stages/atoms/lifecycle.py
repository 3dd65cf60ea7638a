"""`freeze` and `compress`: a trained model as one file, and a faster one."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import Field, model_validator

from pipeline import (
    ConfigError,
    JobContext,
    ModelFolder,
    ModelFormat,
    Outcome,
    Storage,
    Trained,
    Training,
    Url,
    events,
    urls,
)
from stages.atoms.descriptors import ByType, SeAtten
from stages.atoms.models import AtomicModel

if TYPE_CHECKING:
    from stages.atoms.frozen import Frozen

_KINKED = ("relu", "relu6")
_INSTEAD = "use `freeze`; se_e2_a, se_e2_r, and se_atten_v2 with `attn_layer: 0` can be compressed"


class Freeze(Trained):
    """Writes one `model.safetensors` with the weights, statistics, type map, catalog and any modifier's model.

    The stage is a model like any other, for `evaluate`, `predict` or `init_from`.
    """

    input: Trained | Url
    """A stage that left a model; or such a stage's folder, a frozen file, or a `.dp` file."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        stage: Any = self.input
        while isinstance(stage, Freeze):
            stage = stage.input
        if isinstance(stage, Trained) and not stage.reads_when_planned:
            self._check_model(stage.training.model)
        return self

    @property
    def training(self) -> Training:
        if isinstance(self.input, str):
            hint = "use it with the ASE calculator, or give its path to `init_from`"
            raise ConfigError(f"the model from {urls.redact(self.input)} has no train stage here", hint=hint)
        return self.input.training

    def identify_sources(self, storage: Storage) -> Any:
        if not isinstance(self.input, str):
            return None
        converted = ModelFormat.opened(storage, self.input)  # its URL is a digest of the file
        return converted.url if converted else ModelFolder(storage, self.input).version("input")

    def run(self, context: JobContext, emit: events.Listener) -> Outcome:
        from stages.atoms.frozen import Frozen

        source = self.input if isinstance(self.input, str) else context.folders["input"]
        frozen, metrics = self._changed(Frozen.read(context.storage, source))
        weights = frozen.dumps()
        folder = ModelFolder(context.storage, context.folder)
        folder.copy_parts(ModelFormat.opened(context.storage, source) or ModelFolder(context.storage, source))
        folder.save_model(weights, frozen.spec, context.recipe)
        return Outcome({**metrics, "bytes": len(weights)})

    def _check_model(self, model: Any) -> None:
        if not isinstance(model, AtomicModel):
            hint = "name a stage that trained a deep_potential or a deep_dipole; `export` takes other models"
            raise ConfigError("the model is not one of atoms", hint=hint, field="input")

    def _changed(self, frozen: Frozen) -> tuple[Frozen, dict[str, float]]:
        """The model to write, and figures of how it was made."""
        return frozen, {}


class Compress(Freeze):
    """Freezes a model with tables of quintics in place of its embedding networks. It reads no data."""

    step: Annotated[float, Field(ge=1e-4, le=1)] = 0.01
    """The length of a piece, in the standardised s(r), down to the training frames' least distance."""
    extrapolate: Annotated[float, Field(ge=2, le=100)] = 5.0
    """Pieces ten times as long go on to this many times that bound."""

    @model_validator(mode="after")
    def _check_once(self) -> Self:
        if isinstance(self.input, Compress):
            raise _compressed_already()
        return self

    def _check_model(self, model: Any) -> None:
        super()._check_model(model)
        for part in model.descriptor.parts:
            if not isinstance(part, ByType | SeAtten):
                raise ConfigError(f"{type(part).__name__} has no embedding to tabulate", hint=_INSTEAD, field="input")
            if isinstance(part, SeAtten) and part.attn_layer:
                message = "attention mixes an atom's neighbours, so it cannot be tabulated"
                raise ConfigError(message, hint=_INSTEAD, field="input")
            if isinstance(part, SeAtten) and part.tebd_input_mode == "concat":
                message = "the embedding of se_atten takes the types too, so it cannot be tabulated"
                raise ConfigError(message, hint=_INSTEAD, field="input")
            if part.activation_function in _KINKED:
                message = f"polynomials cannot follow the kinks of {part.activation_function}"
                raise ConfigError(message, hint="use `freeze`, or train the descriptor with tanh", field="input")

    def _changed(self, frozen: Frozen) -> tuple[Frozen, dict[str, float]]:
        from stages.atoms.networks.tables import tabulate

        self._check_model(frozen.recipe)
        if "tables" in frozen.spec.extras:
            raise _compressed_already()
        if any(part.lists(frozen.spec).min_distance is None for part in frozen.recipe.descriptor.parts):
            hint = "remove `skip` from `neighbor_stats`"
            raise ConfigError("the model does not know its data's least distance", hint=hint, field="input")
        metrics = tabulate(frozen.module, self.step, self.extrapolate)
        shapes = {name: list(tensor.shape) for name, tensor in frozen.module.state_dict().items()}
        return replace(frozen, spec=replace(frozen.spec, extras={**frozen.spec.extras, "tables": shapes})), metrics


def _compressed_already() -> ConfigError:
    return ConfigError("the model is compressed already", hint="name the one that it was made from", field="input")
