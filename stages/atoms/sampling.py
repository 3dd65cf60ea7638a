"""`systems`: each batch comes from one system, with DeePMD's batch sizes and probabilities."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field, model_validator

from pipeline import ConfigError, Population, Sampler, events, limits
from stages.atoms.table import ATOMS, SET, SYSTEM, run_starts

AUTO_BATCH = re.compile(r"auto(:[1-9]\d*)?")
_BLOCK = re.compile(r"\s*(\d+):(\d+):(\d*\.?\d+(?:e[-+]?\d+)?)\s*", re.IGNORECASE)
_BY_SIZE, _UNIFORM = "prob_sys_size", "prob_uniform"
_USUAL_ATOMS = 32


def auto_batch(text: str, atoms: int) -> int:
    """The frames that `auto` or `auto:N` means for a system."""
    return -(-int(text.partition(":")[2] or _USUAL_ATOMS) // atoms)


class Systems(Sampler):
    """Each step draws one system, and then its next shuffled frames. Systems count from 0, in the order of the rows.

    `batch_size` is a number of frames, one number for each system, or `auto:N`: as many frames as hold
    N atoms, 32 for plain `auto`. A system's batch count is the sum over its sets of frames // batch, at least 1 each.
    """

    auto_prob: str = _BY_SIZE
    """`prob_sys_size`: in proportion to batch counts. `prob_uniform`: all alike. `prob_sys_size;0:2:0.2;2:5:0.8`:
    systems 0 and 1 share the weight 0.2 by their batch counts, and systems 2 to 4 the weight 0.8."""
    sys_probs: tuple[Annotated[float, Field(allow_inf_nan=False)], ...] | None = None
    """Each system's probability, instead. Negative entries share what is left by their batch counts."""
    steps: limits.Samples | None = None
    """The steps of an epoch, after which a run validates. By default the sum of the batch counts."""
    scale: limits.Width = 1
    """Multiplies what `auto` gives: the global batch that DeePMD has on this many workers."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._blocks()
        if self.sys_probs is not None:
            if self.auto_prob != _BY_SIZE:
                raise ConfigError("both `sys_probs` and `auto_prob` are given", hint="keep one", field="sys_probs")
            total = sum(p for p in self.sys_probs if p >= 0)
            rest_is_shared = total < 1 and any(p < 0 for p in self.sys_probs)
            if not (math.isclose(total, 1, abs_tol=1e-8) or rest_is_shared):
                hint = "make them add up to 1, or write -1 for systems that share the rest"
                raise ConfigError(f"the probabilities add up to {total:.10g}", hint=hint, field="sys_probs")
        return self

    def check(self, population: Population) -> None:
        groups = self.groups(population)
        self.plan(population, groups)

    def groups(self, population: Population) -> NDArray[np.int64]:
        names = population.label(SYSTEM)
        starts = run_starts(names)
        numbers: dict[Any, int] = {}
        runs = [numbers.setdefault(name, len(numbers)) for name in names[starts].tolist()]
        return np.repeat(runs, np.diff(starts, append=len(names)))

    def epoch(self, population: Population, number: int) -> Sequence[ArrayLike]:
        assert population.groups is not None
        sizes, counts, probabilities = self.plan(population, population.groups)
        steps = self.steps or int(counts.sum())
        return population.draw(probabilities, sizes, range(number * steps, (number + 1) * steps))

    def summary(self, population: Population) -> events.Table:
        groups = self.groups(population)
        sizes, counts, probabilities = self.plan(population, groups)
        firsts = np.unique(groups, return_index=True)[1]
        return {
            "system": population.label(SYSTEM)[firsts].tolist(),
            "atoms": population.label(ATOMS)[firsts].tolist(),
            "frames": np.bincount(groups).tolist(),
            "batch": sizes.tolist(),
            "batches": counts.tolist(),
            "probability": probabilities.tolist(),
        }

    def plan(
        self, population: Population, groups: NDArray[np.int64]
    ) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.float64]]:
        """Each system's batch size, batch count and probability."""
        sets = population.label(SET)
        starts = run_starts(groups, sets)
        # `system` and `frames` have an entry for each set. A split may have cut a set into several runs.
        (system, _), set_of_run = np.unique([groups[starts], sets[starts]], axis=1, return_inverse=True)
        frames = np.bincount(set_of_run.ravel(), np.diff(starts, append=len(groups))).astype(np.int64)
        atoms = np.zeros(system[-1] + 1, np.int64)
        atoms[groups[starts]] = population.label(ATOMS)[starts]
        sizes = self._sizes(population.batch_size, atoms)
        counts = np.bincount(system, np.maximum(frames // sizes[system], 1)).astype(np.int64)
        return sizes, counts, self._probabilities(counts)

    def _sizes(self, given: int | Sequence[int] | str, atoms: NDArray[np.int64]) -> NDArray[np.int64]:
        if isinstance(given, str):
            if not AUTO_BATCH.fullmatch(given):
                hint = "write a number of frames, a list of them, `auto` or `auto:N` for at least N atoms"
                raise ConfigError(f"batch_size cannot be '{given}'", hint=hint, field="batch_size")
            return np.array([auto_batch(given, count) * self.scale for count in atoms.tolist()])
        if self.scale > 1:
            hint = "remove it: a number is the global batch already"
            raise ConfigError("`scale` is for `batch_size: auto`", hint=hint, field="sampler.scale")
        if not isinstance(given, int):
            _check_length("batch_size", given, len(atoms))
        return np.broadcast_to(given, atoms.shape)

    def _probabilities(self, counts: NDArray[np.int64]) -> NDArray[np.float64]:
        if self.sys_probs is not None:
            _check_length("sampler.sys_probs", self.sys_probs, len(counts))
            given = np.array(self.sys_probs)
            sharing = counts * (given < 0)
            fixed = given.clip(0)
            rest = max(1 - fixed.sum(), 0)
            return np.asarray(fixed + rest * sharing / max(sharing.sum(), 1))
        if self.auto_prob == _UNIFORM:
            return np.full(len(counts), 1 / len(counts))
        weights = np.zeros(len(counts))
        for start, stop, weight in self._blocks() or [(0, len(counts), 1.0)]:
            if stop > len(counts):
                message = f"auto_prob names the systems {start}:{stop}, but {len(counts)} are trained on"
                raise ConfigError(message, hint="they count from 0, and the end is left out", field="sampler.auto_prob")
            weights[start:stop] = weight * counts[start:stop] / counts[start:stop].sum()
        return np.asarray(weights / weights.sum())

    def _blocks(self) -> list[tuple[int, int, float]]:
        """The first system, the end and the weight of each block that `auto_prob` lists."""
        style, *parts = self.auto_prob.split(";")
        matches = [_BLOCK.fullmatch(part) for part in parts]
        if not all(matches) or (style != _BY_SIZE and self.auto_prob != _UNIFORM):
            hint = f"write {_BY_SIZE}, {_UNIFORM}, or {_BY_SIZE};first:end:weight;first:end:weight"
            raise ConfigError(f"auto_prob cannot be '{self.auto_prob}'", hint=hint, field="auto_prob")
        blocks = sorted((int(match[1]), int(match[2]), float(match[3])) for match in matches if match)
        any_empty = any(start >= stop for start, stop, _ in blocks)
        any_overlap = any(stop > start for (_, stop, _), (start, _, _) in itertools.pairwise(blocks))
        if any_empty or any_overlap or (blocks and not any(weight for _, _, weight in blocks)):
            hint = "each first:end holds at least one system and none of another's, and some weight is above 0"
            raise ConfigError(f"the blocks of '{self.auto_prob}' do not fit together", hint=hint, field="auto_prob")
        return blocks


def _check_length(field: str, given: Sequence[Any], systems: int) -> None:
    if len(given) != systems:
        message = f"{field.rpartition('.')[2]} has {len(given)} entries, but {systems} systems are trained on"
        raise ConfigError(message, hint="give one for each, in the order of `url`", field=field)
