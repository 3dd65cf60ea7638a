"""What a sample is. Training, evaluation and prediction all go by one `Sampling`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipeline import limits
from pipeline.errors import ConfigError


@dataclass(frozen=True)
class Favour:
    """Which crops are drawn more often: those that hold a cell of a mask's classes."""

    variable: str
    share: float = 1 / 3
    """Of all crops."""
    ignore: tuple[float, ...] = (0.0,)
    """The values that are no such class. Nor is NaN."""

    @classmethod
    def of(cls, given: Any) -> Favour:
        """From the name of the variable, or from a mapping of these fields."""
        hint = 'write favour={"variable": "labels", "share": 0.33, "ignore": [0]}'
        try:
            own = cls(given) if isinstance(given, str) else cls(**given)
            share, ignore = float(own.share), tuple(sorted(map(float, np.ravel(own.ignore))))
        except (TypeError, ValueError) as error:
            raise ConfigError(f"favour cannot be {given!r}", hint=hint, field="favour") from error
        if not 0 <= share <= 1:
            raise ConfigError(f"a share lies between 0 and 1, and cannot be {share}", hint=hint, field="favour")
        return cls(own.variable, share, ignore)


@dataclass(frozen=True)
class Sampling:
    """A sample is a row; or, with frames, a window of time. `window=2, step=3, lead=[1, 2]` gives these frames:

    step    0     1  2  3     4      5
    frame   seen        seen  ahead  ahead
    """

    variables: tuple[str, ...] | None = None
    """By default, all data along the sample axis."""
    seen: tuple[int, ...] = ()
    """How many steps after the sample's first each frame of its window lies."""
    ahead: tuple[int, ...] = ()
    """The same for its leads."""
    stride: int = 1
    """Steps from the start of one window to that of the next."""
    crop: Mapping[str, int] = field(default_factory=dict)
    along: str | None = None
    """The sample axis, where the usual rule would pick another."""
    favour: Favour | None = None

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Sampling:
        """From arguments of `ShardedDataset`, as `Task.sampling` gives them. Those about other things are left."""
        lead, window = arguments.get("lead"), arguments.get("window")
        leads = [] if lead is None else [whole("lead", ahead) for ahead in np.ravel(lead)]
        length = min(len(leads), 1) if window is None else whole("window", window)
        if length > limits.SAMPLE_FRAMES:
            raise ConfigError(f"window is {length:,}, and the limit is {limits.SAMPLE_FRAMES:,}", field="window")
        stride = whole("stride", arguments.get("stride", 1))
        step = whole("step", arguments.get("step", 1))
        if not length and (stride != 1 or step != 1):
            raise ConfigError("`stride` and `step` space windows, but there is no `window`", hint="give window=1")
        crop = arguments.get("crop") or {}
        if not isinstance(crop, Mapping):
            hint = 'write crop={"lat": 72, "lon": 72}'
            raise ConfigError(f"crop maps axes to sizes, and cannot be {crop!r}", hint=hint)
        names = arguments.get("variables")
        variables = None if names is None else (names,) if isinstance(names, str) else tuple(names)
        seen = tuple(range(0, length * step, step))
        ahead = tuple(seen[-1] + steps for steps in leads)
        favour = Favour.of(arguments["favour"]) if arguments.get("favour") else None
        if favour and (seen or not crop):
            hint = "give a `crop`, and no `window`; a `sampler` can favour whole rows"
            raise ConfigError("`favour` places crops within single rows", hint=hint, field="favour")
        return cls(variables, seen, ahead, stride, dict(crop), arguments.get("along"), favour)

    @property
    def frames(self) -> tuple[int, ...]:
        """Empty where a sample is a row, which has no axis of frames."""
        return self.seen + self.ahead

    @property
    def span(self) -> int:
        """The steps from a sample's first to its last."""
        return max(self.frames, default=0) + 1


def whole(name: str, value: Any, least: int = 1) -> int:
    """An argument as a Python integer."""
    if not isinstance(value, int | np.integer) or value < least:
        raise ConfigError(f"{name} takes a whole number from {least}, not {value!r}", field=name)
    return int(value)
