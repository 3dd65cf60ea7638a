"""`simulate`: trajectories of PDEBench's two-dimensional diffusion-reaction equation."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from pydantic import Field, FiniteFloat, NonNegativeInt

from pipeline import Context, DataError, DataStage, Index, Role, axes, limits

Floats = NDArray[np.float64]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]

SAMPLE, VARIABLE = "sample", "data"
DIMS = (SAMPLE, axes.TIME, "x", "y", "channel")
_REACTION_RATE = 64.0  # bounds 3 u^2, the reaction's fastest rate, for noise within 4.6 deviations


class Simulate(DataStage):
    """Solves `u' = du Lap(u) + u - u^3 - k - v` and `v' = dv Lap(v) + u - v` on [-1, 1]^2, without flux at the walls.

    The output is `data(sample, time, x, y, channel)`, as `fetch` gives PDEBench's file; channel 0 is u. Each
    trajectory starts from standard normal noise, seeded by its label. The defaults are the published ones.
    """

    samples: Annotated[int, Field(gt=0, le=limits.AXIS_STEPS), Role.PICKS_ROWS]
    """How many trajectories. Raising it computes only the new ones."""
    seed: Annotated[NonNegativeInt, Role.PICKS_ROWS] = 0
    """The first trajectory's seed and label; the others count on from it."""
    cells: Annotated[limits.Width, Field(ge=2)] = 128
    """Along each side."""
    duration: Positive = 5.0
    frames: Annotated[limits.Frames, Field(ge=2)] = 101
    """Evenly spaced, from the initial state to `duration`."""
    du: Annotated[FiniteFloat, Field(ge=0)] = 1e-3
    dv: Annotated[FiniteFloat, Field(ge=0)] = 5e-3
    k: FiniteFloat = 5e-3
    max_step: Positive | None = None
    """The solver's longest step of time. It never exceeds the time scale of the fastest mode."""
    partition_rows: limits.Samples | None = None
    """Trajectories that a worker solves at a time. By default as many as make 32 to 64 MB."""

    def output_index(self, context: Context) -> Index:
        labels = xr.Variable(SAMPLE, np.arange(self.seed, self.seed + self.samples))
        return Index(SAMPLE, self.samples, {SAMPLE: labels}, self.partition_rows)

    def output_template(self, context: Context) -> xr.Dataset:
        return self.compute(range(0), {}, context)

    def identify_rows(self, rows: range, context: Context) -> Any:
        return None  # the labels are the seeds

    def compute(self, rows: range, inputs: Mapping[str, xr.Dataset], context: Context) -> xr.Dataset:
        values = np.empty((len(rows), self.frames, self.cells, self.cells, 2), np.float32)
        for out, row in zip(values, rows, strict=True):
            out[:] = self.solve(np.random.default_rng(self.seed + row).standard_normal((2, self.cells, self.cells)))
        centres = ((np.arange(self.cells) + 0.5) * 2 / self.cells - 1).astype(np.float32)
        coords = {axes.TIME: np.linspace(0, self.duration, self.frames, dtype=np.float32), "x": centres, "y": centres}
        return xr.Dataset({VARIABLE: (DIMS, values)}, coords, {"source": "simulated by chunkline"})

    def solve(self, initial: Floats) -> Floats:
        """From `(channel, x, y)` to `(time, x, y, channel)`, by five-point finite volumes and classic Runge-Kutta."""
        interval = self.duration / (self.frames - 1)
        fastest = 8 * max(self.du, self.dv) * (self.cells / 2) ** 2 + _REACTION_RATE
        steps = math.ceil(interval / min(1 / fastest, self.max_step or math.inf) - 1e-9)
        dt, state = interval / steps, np.array(initial, np.float64)
        frames = np.empty((self.frames, *state.shape))
        frames[0] = state
        with np.errstate(over="ignore", invalid="ignore"):
            for number in range(1, self.frames):
                for _ in range(steps):
                    a = self._rates(state)
                    b = self._rates(state + dt / 2 * a)
                    c = self._rates(state + dt / 2 * b)
                    state += dt / 6 * (a + 2 * (b + c) + self._rates(state + dt * c))
                if not np.isfinite(state).all():
                    message = f"the solution blew up before t = {number * interval:g}"
                    raise DataError(message, hint=f"set `max_step` well below {dt:.2g}", field="max_step")
                frames[number] = state
        return np.moveaxis(frames, 1, -1)

    def _rates(self, state: Floats) -> Floats:
        rates = np.zeros_like(state)
        # Each inner face gives to one cell what it takes from the other, and the walls have no term.
        flux = state[:, 1:] - state[:, :-1]
        rates[:, :-1] += flux
        rates[:, 1:] -= flux
        flux = state[:, :, 1:] - state[:, :, :-1]
        rates[:, :, :-1] += flux
        rates[:, :, 1:] -= flux
        rates *= np.array([self.du, self.dv])[:, None, None] * (self.cells / 2) ** 2
        u, v = state
        rates += u - v
        rates[0] -= u * u * u + self.k
        return rates
