"""Masks: which tokens a model must predict, and what it is shown in their place. Draws are numpy's, by sample."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveInt

from pipeline import Component, ConfigError, suggest
from stages.arguments.options import Share
from stages.weather.fields import FieldLayout

Flags = NDArray[np.bool_]


@dataclass(frozen=True)
class Draw:
    """What befalls one field of one sample. Arrays are `(level, time, lat, lon)`, in tokens."""

    selected: Flags
    zeroed: Flags
    noised: Flags
    fade: NDArray[Any]
    """The share of its values that each noised token loses, in flat order."""
    noise: NDArray[Any]
    """Standard normal values for each noised token, `(token, *size)`."""
    coarsening: NDArray[Any]
    """The factor by which resolution is lost; 1 for none."""

    @classmethod
    def zeroing(cls, selected: Flags, layout: FieldLayout) -> Draw:
        none = np.zeros((0, *layout.token), np.float32)
        return cls(selected, selected, np.zeros_like(selected), np.zeros(0), none, np.ones(selected.shape))

    @property
    def spoiled(self) -> Flags:
        """The selected tokens that the model is not shown as they are."""
        return self.zeroed | self.noised | (self.coarsening > 1)


class Mask(Component):
    """Hides whole slices of time. A slice is the fewest steps that hold whole tokens of every field."""

    entry_points: ClassVar[str] = "masks"

    def hidden(self, slices: int) -> list[int]:
        """The slices, of so many, that it may hide. Raise `ConfigError` if they do not suit it."""
        raise NotImplementedError(f"{type(self).__name__} must define hidden")

    def check(self, fields: Mapping[str, FieldLayout]) -> None:
        """Raise `ConfigError` if it cannot serve these fields, which are those that it will be drawn for."""

    def share(self, name: str, slices: int) -> float:
        """The share of a field's tokens that it selects on average."""
        return len(self.hidden(slices)) / slices

    def draw(self, name: str, layout: FieldLayout, slices: int, seed: Sequence[int]) -> Draw:
        """`seed` is the sample's own number, then the field's."""
        selected = np.zeros((len(layout.levels), *layout.counts), bool)
        slice_of_token = np.arange(layout.counts[0]) // (layout.counts[0] // slices)
        selected[:, np.isin(slice_of_token, self.hidden(slices))] = True
        return Draw.zeroing(selected, layout)


class ForecastMask(Mask):
    """Hides the last slices of time."""

    slices: PositiveInt = 2

    def hidden(self, slices: int) -> list[int]:
        if self.slices >= slices:
            raise ConfigError(
                f"the forecast mask hides {self.slices} slices of time, and the window has only {slices}",
                hint="lengthen `window`, which includes the hidden steps, or lower the mask's `slices`",
                field="mask",
            )
        return list(range(slices - self.slices, slices))


class InterpolationMask(Mask):
    """Hides slices of time between others."""

    slices: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] | None = None
    """Counted from 0; by default the middle one."""

    def hidden(self, slices: int) -> list[int]:
        chosen = sorted(set(self.slices or [slices // 2]))
        if chosen[0] == 0 or chosen[-1] >= slices - 1:
            raise ConfigError(
                f"the interpolation mask hides {chosen} of the slices 0 to {slices - 1}, and needs one on either side",
                hint="lengthen `window`, or choose other `slices`",
                field="mask",
            )
        return chosen


class BertMask(Mask):
    """Selects tokens at random on each level, and spoils them in three independent ways.

    Each figure is for all fields, or by field; one that is not named then has the default.
    """

    rate: Share | dict[str, Share] = 0.5
    """The share that is selected is drawn evenly between 0 and this."""
    zero: Share | dict[str, Share] = 0.9
    """The chance that a selected token is zeroed."""
    noise: Share | dict[str, Share] = 0.2
    """The chance that it becomes `(1 - u) x + 0.1 s e`, for a uniform `u`, a normal `e`, and the spread `s` of the
    sample's tokens."""
    coarsen: Share | dict[str, Share] = 0.05
    """The chance that it loses up to half of its resolution."""
    synchronized: bool = False
    """Make the same draws for every field, level by level."""

    def hidden(self, slices: int) -> list[int]:
        return list(range(slices))

    def check(self, fields: Mapping[str, FieldLayout]) -> None:
        for figure in (self.rate, self.zero, self.noise, self.coarsen):
            if isinstance(figure, dict) and (unknown := [name for name in figure if name not in fields]):
                hint = suggest(unknown[0], fields, "fields that are")
                raise ConfigError(f"'{unknown[0]}' is no field that is masked", hint=hint, field="task.mask")
        if self.synchronized and len({tuple(layout.token) for layout in fields.values()}) > 1:
            hint = "give the masked fields one `token` size"
            raise ConfigError("tokens of different sizes cannot be synchronized", hint=hint, field="task.mask")

    def share(self, name: str, slices: int) -> float:
        return self._figure("rate", name) / 2

    def draw(self, name: str, layout: FieldLayout, slices: int, seed: Sequence[int]) -> Draw:
        generator = np.random.default_rng(seed[:1] if self.synchronized else seed)
        shape, count = (len(layout.levels), *layout.counts), math.prod(layout.counts)
        # All that a level needs is drawn before the next level's, so that fields with fewer levels keep in step.
        dice = generator.random((shape[0], 7, count))
        chosen = np.ceil((1 - dice[:, 0, :1]) * self._figure("rate", name) * count)
        selected = (dice[:, 1].argsort().argsort() < chosen).reshape(shape)
        zero, noise, coarsen, fade, factor = dice[:, 2:].swapaxes(0, 1).reshape(5, *shape)
        noised = selected & (noise < self._figure("noise", name))
        return Draw(
            selected,
            selected & (zero < self._figure("zero", name)),
            noised,
            fade[noised],
            generator.standard_normal((int(noised.sum()), *layout.token), np.float32),
            np.where(selected & (coarsen < self._figure("coarsen", name)), 2 - factor, 1.0),
        )

    def _figure(self, which: str, name: str) -> float:
        given = getattr(self, which)
        return float(given.get(name, BertMask.model_fields[which].default) if isinstance(given, dict) else given)
