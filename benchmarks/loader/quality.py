"""What the block shuffle costs in accuracy, on data sorted by class with a buffer of a tenth of it.

The same is measured in place, on another tool's store whose chunks are each longer than the buffer.
"""

from __future__ import annotations

import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr

from pipeline import ShardedDataset, run
from stages import Fetch, Normalize

SEEDS = 8
# The batch, the epochs, and the copies of each image. A large batch needs more rows before its lanes share blocks.
CASES = ((32, 5, 1), (256, 1, 20))
LONG_CHUNKS = 4


def accuracy(test: tuple[torch.Tensor, torch.Tensor], seed: int, epochs: int, **order: Any) -> tuple[float, float]:
    """Held-out accuracy of a small network, and the mean number of classes in a batch."""
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(784, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10))
    data, classes = ShardedDataset(seed=seed, **order), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(data))
    for epoch in range(epochs):
        data.set_epoch(epoch)
        for batch in data:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
            optimizer.step()
            schedule.step()
            classes.append(len(batch["label"].unique()))
    return float((model(test[0]).argmax(1) == test[1]).float().mean()), statistics.mean(classes)


def main() -> None:
    torch.set_num_threads(1)
    table = np.loadtxt(Path(__file__).parents[1] / "data/mnist_5k.csv.gz", delimiter=",", dtype=np.int64)
    images, labels, held_out = table[:, :-1].astype(np.float32), table[:, -1], np.arange(len(table)) % 5 == 0
    print("| Batch | Order | Accuracy (%) | Classes in a batch |\n|--:|---|--:|--:|")
    for batch, epochs, copies in CASES:
        rows = np.tile(np.flatnonzero(~held_out), copies)
        rows = rows[np.argsort(labels[rows], kind="stable")]
        train = xr.Dataset({"image": (("sample", "pixel"), images[rows]), "label": ("sample", labels[rows])})
        with tempfile.TemporaryDirectory() as cache:
            result = run(Normalize(input=train), cache=cache)
            scaled = (images[held_out] - result.metrics["image/mean"]) / result.metrics["image/std"]
            test = torch.from_numpy(scaled).float(), torch.from_numpy(labels[held_out])
            long_chunks = {"image": {"chunks": (len(rows) // LONG_CHUNKS, images.shape[1])}}
            train.to_zarr(f"{cache}/long.zarr", zarr_format=2, encoding=long_chunks)
            in_place = Normalize(input=Fetch(url=f"{cache}/long.zarr", in_place=True))
            tenth = train.nbytes // 10
            orders: dict[str, dict[str, Any]] = {
                "Full shuffle": {"url": result.url},
                "Buffer of a tenth": {"url": result.url, "buffer": tenth},
                f"The same, in place on {LONG_CHUNKS} chunks": {"url": in_place, "buffer": tenth, "cache": cache},
                "None": {"url": result.url, "shuffle": False},
            }
            for name, order in orders.items():
                found = [accuracy(test, seed, epochs, batch_size=batch, **order) for seed in range(SEEDS)]
                scores, classes = zip(*found, strict=True)
                spread = f"{100 * statistics.mean(scores):.1f} ± {100 * statistics.stdev(scores):.1f}"
                print(f"| {batch} | {name} | {spread} | {statistics.mean(classes):.1f} |")


if __name__ == "__main__":
    main()
