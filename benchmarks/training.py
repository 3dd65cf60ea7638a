"""A training step against a bare torch loop on the same model, with its data in RAM.

Both take the same number of steps of the same size, in turns. A step lasts from one forward pass to the next.
A shared machine's speed drifts within seconds, so the turns are short, and each is compared with its neighbour.
"""

from __future__ import annotations

import itertools
import tempfile
import time
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np
import torch
import xarray as xr

from benchmarks.tables import print_table
from pipeline import JobContext, Outcome, World, events, launch, run
from pipeline.training.fit import FitSettings, fit
from pipeline.training.settings import settings_from
from stages import Normalize, Train

ROUNDS, STEPS, BATCH, SIDE, WIDTH = 24, 20, 16, 32, 32


class Net(torch.nn.Sequential):
    starts: ClassVar[list[float]] = []

    def __init__(self) -> None:
        conv = partial(torch.nn.Conv2d, kernel_size=3, padding=1)
        super().__init__(conv(2, WIDTH), torch.nn.GELU(), conv(WIDTH, WIDTH), torch.nn.GELU(), conv(WIDTH, 1))

    def forward(self, history: torch.Tensor) -> torch.Tensor:
        self.starts.append(time.perf_counter())
        return super().forward(history.flatten(1, 2))


def _bare(frames: torch.Tensor, batch_size: int, world: World) -> None:
    model: torch.nn.Module = Net()
    if world.size > 1:
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for rows in torch.randint(len(frames) - 2, (STEPS, batch_size // world.size)):
        batch = frames[rows[:, None] + torch.arange(3)]
        loss = torch.nn.functional.mse_loss(model(batch[:, :2]), batch[:, 2])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def _race(stage: Train, context: JobContext, world: World) -> Outcome:
    frames = torch.from_numpy(xr.open_zarr(context.data["input"].url).u.values)[:, None]
    settings = settings_from(stage, FitSettings)
    times: dict[str, list[list[float]]] = {"ours": [], "bare": []}
    for number in range(ROUNDS):
        fresh = replace(context, checkpoints=f"{context.checkpoints}-{number}")
        turns = [("ours", partial(fit, settings, fresh)), ("bare", partial(_bare, frames, stage.batch_size))]
        for who, train in turns[:: 1 if number % 2 else -1]:
            Net.starts.clear()
            train(world)
            times[who].append([b - a for a, b in itertools.pairwise(Net.starts[2:])])
    ours, bare = (np.mean(found, axis=1) for found in times.values())
    return Outcome({"ours": float(ours.mean()), "bare": float(bare.mean()), "ratio": float(np.median(ours / bare))})


class Race(Train):
    """Both loops in the same processes, so that they share whatever the machine does to them."""

    def run(self, context: JobContext, emit: events.Listener) -> Outcome:
        context.write("run.json", b"{}")
        return launch(partial(_race, self, context), self.resources, emit)


def main() -> None:
    values = np.random.default_rng(0).normal(size=(2000, SIDE, SIDE)).astype("float32")
    data = Normalize(input=xr.Dataset({"u": (("time", "y", "x"), values)}))
    rows = []
    for ranks in (1, 2):
        stage = Race(
            input=data,
            task={"use": "forecast", "history": 2},
            model=Net,
            batch_size=BATCH * ranks,
            steps=STEPS,
            resources={"ranks": ranks, "threads": 1, "device": "cpu"},
        )
        with tempfile.TemporaryDirectory() as cache:
            found = run(stage, cache=cache).metrics
        ours, bare = found["ours"] * 1e3, found["bare"] * 1e3
        rows.append([str(ranks), f"{bare:.1f} ms", f"{ours:.1f} ms", f"{found['ratio']:.2f}x"])
    print_table(["Ranks", "Bare loop", "chunkline", "Ratio"], rows, labels=0)


if __name__ == "__main__":
    main()
